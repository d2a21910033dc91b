"""One call of an operator, with each tensor described in full and perhaps filled."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from opwright.check import values
from opwright.check.layouts import View
from opwright.compiler.precision import precision
from opwright.compiler.signature import leaves, rebuilt
from opwright.ops.definition import Accuracy, Array, Data, Operator
from opwright.quant.formats import ALL_FORMATS


@dataclass(frozen=True, eq=False)
class Operand:
    data: Data
    dtype: str
    layout: str = "contiguous"
    stored: Array | None = None

    @cached_property
    def view(self) -> View:
        return View(self.data.shape, self.layout)

    @property
    def quantized(self) -> bool:
        return self.dtype in ALL_FORMATS

    @property
    def elements(self) -> Array:
        assert self.stored is not None
        return self.view.conform(self.stored)

    def __repr__(self) -> str:
        layout = " state" if self.data.state else "" if self.layout == "contiguous" else f" {self.layout}"
        text = f"{self.dtype}[{', '.join(map(str, self.data.shape))}]{layout}"
        if self.stored is None or self.quantized or not 0 < self.stored.size <= 16:
            return text
        numbers = values.decode(self.elements, self.dtype).reshape(-1).tolist()
        return f"{text} {{{', '.join(f'{x:.9g}' if isinstance(x, float) else str(x) for x in numbers)}}}"


@dataclass(frozen=True, eq=False)
class Call:
    operator: Operator[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    accuracy: Accuracy
    #: It is compiled together with an operator before each tensor and one after each result.
    fused: bool = False
    fast: bool = False

    @cached_property
    def signature(self) -> str:
        """It is the same for calls that differ only in their elements."""
        arguments = self.arguments(lambda x: (Operand, x.data.shape, x.dtype, x.layout, x.data.state))
        return f"{id(self.operator)} {self.fused} {self.fast} {arguments}"

    @cached_property
    def operands(self) -> list[Operand]:
        return [item for item in leaves((self.args, self.kwargs)) if isinstance(item, Operand)]

    @property
    def mode(self) -> precision:
        return precision("fast" if self.fast else "accurate")

    @property
    def size(self) -> int:
        return sum(prod(operand.data.shape) for operand in self.operands)

    def arguments(self, convert: Callable[[Operand], Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments, with each operand converted in order."""
        return rebuilt((self.args, self.kwargs), lambda x: convert(x) if isinstance(x, Operand) else x)  # type: ignore[no-any-return]

    def changed(self, change: Callable[[Operand], Operand]) -> "Call":
        args, kwargs = self.arguments(change)
        return replace(self, args=args, kwargs=kwargs)

    def filled(self, filling: str, rng: np.random.Generator) -> "Call":
        return self.changed(lambda x: Operand(x.data, x.dtype, x.layout, values.fill(x.data, x.dtype, filling, rng)))

    def __repr__(self) -> str:
        arguments = [*map(repr, self.args), *(f"{name}={value!r}" for name, value in self.kwargs.items())]
        return f"{self.operator.__name__}({', '.join(arguments)})"


@dataclass(frozen=True, eq=False)
class Result:
    """A returned tensor. A quantised one is held as its float32 values."""

    stored: Array
    dtype: str


class Fault(Exception):
    """The subject broke a rule other than the bound."""


class Unsupported(Exception):
    """The subject says that it cannot make this call."""


class Missing(Exception):
    """The subject has nothing that stands for this operator."""


class Refused(Exception):
    """The operator's own rules do not allow these arguments."""
