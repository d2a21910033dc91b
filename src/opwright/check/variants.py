"""Names the variants of templates, so that a sample can cover each."""

from typing import Any

from opwright.kernels.core.launch import Launch


def variant(launch: Launch) -> str:
    """The path that a launch takes through its template: its kernel, and each tuning choice as 0, 1 or "n" for more."""
    module = launch.body.__module__.rpartition(".")[2]
    choices = "".join(map(_choice, launch.spec))
    return f"{module}.{launch.body.__name__.lstrip('_')}:{choices}{'f' * launch.arguments.fixed}"


def _choice(item: Any) -> str:
    if item is None or isinstance(item, int):
        return "-" if item is None else "01n"[min(abs(item), 2)]
    return f"({''.join(map(_choice, item))})" if hasattr(item, "_fields") and _is_tuning(item) else ""


def _is_tuning(item: Any) -> bool:
    return type(item).__module__.startswith("opwright.kernels.")
