"""The `options` of `torch.compile`."""

from typing import Any, NamedTuple

import opwright as ow
from opwright.compiler.precision import Mode, checked
from opwright.errors import ArgumentError, ArgumentTypeError, require

#: Inductor's modes choose CUDA graphs and tuning. Neither is a choice here, so all of them mean the same.
_MODES = (None, "default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


class Options(NamedTuple):
    #: Where graphs run. None is where their tensors are.
    device: ow.Device | None = None
    #: Whether an operator that has no translation may run in PyTorch.
    fallback: bool = True
    #: None is "fast" for a graph that multiplies 16-bit floats, and else "accurate".
    precision: Mode | None = None
    #: Whether the weights of an inference graph are constants for as long as they do not change.
    freeze: bool = True


def parse(options: dict[str, Any], mode: str | None) -> Options:
    require(mode in _MODES, f"mode is {mode!r}, and must be one of {', '.join(map(repr, _MODES[1:]))}")
    if unknown := [name for name in options if name not in Options._fields]:
        known = ", ".join(map(repr, Options._fields))
        raise ArgumentError(f"options has {', '.join(map(repr, unknown))}, and opwright knows only {known}")
    parsed = Options(**options)
    for name in ("fallback", "freeze"):
        if not isinstance(value := getattr(parsed, name), bool):
            raise ArgumentTypeError(f"the option {name!r} must be True or False, not {value!r}")
    if parsed.precision is not None:
        checked(parsed.precision)
    return parsed if parsed.device is None else parsed._replace(device=ow.device(str(parsed.device)))
