"""The table of translations from ATen operators to opwright's.

A translation takes the operator's arguments, with our tensors for PyTorch's, and its result is converted to the dtype
that PyTorch gives. Of several results, one that is seldom read may be a function that computes it. It may raise
`Unsupported`. It gets only the keyword arguments that it names, and may name these beside the operator's own:

- `dtype`, `is_complex` and `device`: those of its first result, where a complex number has the dtype of its parts;
- `place`: the type of PyTorch's device for it, "cpu" or "cuda";
- `shapes`: those of its results, with None for an extent that varies;
- `seed`: the call's seed, as a tensor, and a number that no other node of the graph has.
"""

from collections.abc import Callable, Sequence
from functools import cache
from inspect import signature
from typing import Any, NamedTuple, TypeVar

import opwright as ow

_F = TypeVar("_F", bound=Callable[..., Any])


class Unsupported(Exception):
    """These arguments have no translation. The text says which."""


class Pairs(NamedTuple):
    """A complex operand."""

    #: They have a last axis of 2: the real part and the imaginary.
    floats: ow.Tensor


class Translation(NamedTuple):
    function: Callable[..., Any]
    keywords: frozenset[str]


#: By an overload's name, as "max.dim", or else by the name of all of an operator's overloads, as "max".
TRANSLATIONS: dict[str, Translation] = {}
#: The same for nodes that take or give complex numbers.
COMPLEX_TRANSLATIONS: dict[str, Translation] = {}


def translates(names: str, table: dict[str, Translation] = TRANSLATIONS) -> Callable[[_F], _F]:
    def register(function: _F) -> _F:
        for name in names.split():
            table[name] = Translation(function, frozenset(signature(function).parameters))
        return function

    return register


@cache
def find(operator: Any, is_complex: bool = False) -> Translation | None:
    if not hasattr(operator, "overloadpacket") or operator._schema.is_mutable:
        return None
    table = COMPLEX_TRANSLATIONS if is_complex else TRANSLATIONS
    name = str(operator).removeprefix("aten.")
    return table.get(name) or table.get(name.rpartition(".")[0])


def cast(x: ow.Tensor, dtype: Any) -> ow.Tensor:
    return x if x.dtype == dtype else ow.cast(x, dtype)


def wide(x: ow.Tensor) -> ow.Tensor:
    """A 16-bit float as float32, in which PyTorch computes a formula of several steps."""
    return ow.cast(x, "float32") if x.dtype in ("float16", "bfloat16") else x


def is_float(dtype: Any) -> bool:
    return "float" in str(dtype)


def replaced(items: Sequence[Any], axis: int, item: Any) -> list[Any]:
    result = list(items)
    result[axis] = item
    return result


def along(x: ow.Tensor, axis: int, index: Any) -> ow.Tensor:
    """`x` with an integer or a slice as the index of one axis."""
    return x[(slice(None),) * (axis % x.ndim) + (index,)]


def moved(x: ow.Tensor, source: int, target: int) -> ow.Tensor:
    """NumPy's `moveaxis`."""
    order = list(range(x.ndim))
    order.insert(target % x.ndim, order.pop(source))
    return x.transpose(order)


def positions(extent: int, axis: int, rank: int, device: ow.Device) -> ow.Tensor:
    """0 to `extent` - 1 along one of `rank` axes."""
    return ow.arange(extent, device=device).reshape(replaced([1] * rank, axis, extent))
