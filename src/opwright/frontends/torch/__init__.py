"""The back end of `torch.compile(model, backend="opwright")`. PyTorch finds it through the package's entry point.

Dynamo hands over a graph of PyTorch calls. `capture` lowers it to ATen operators, `partition` cuts it where one is
lacking, and each `region` that is left becomes one compiled function, by the translations in `aten/`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from torch.fx import GraphModule

from opwright.errors import Error
from opwright.frontends.torch.capture import capture
from opwright.frontends.torch.floats import first_values, fix_steady_floats, release_floats
from opwright.frontends.torch.options import parse
from opwright.frontends.torch.partition import warned
from opwright.frontends.torch.weights import forget_weights

__all__ = ["backend"]


def backend(
    graph: GraphModule, inputs: Sequence[Any], *, options: dict[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """Compile one of Dynamo's graphs. docs/pytorch.md lists the options."""
    try:
        parsed = parse(options or {}, mode)
    except Error as error:
        return _refusing(error)
    fix_steady_floats(graph)
    function = capture(graph, inputs, parsed)
    release_floats()
    return function


def _reset() -> None:
    warned.clear()
    first_values.clear()
    forget_weights()


backend.reset = _reset  # type: ignore[attr-defined]  # `torch.compiler.reset` calls it


def _refusing(error: Error) -> Callable[..., NoReturn]:
    """Dynamo wraps or hides what a back end raises, so the error waits for the call."""

    def refuse(*_: object) -> NoReturn:
        raise error

    return refuse
