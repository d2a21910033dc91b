"""Argument rules that operators share. The caller's name is put in front of their messages."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from opwright import ir
from opwright.compiler import primitives
from opwright.errors import ArgumentTypeError, not_a_tensor, require
from opwright.ir import DType
from opwright.ops.definition import FLOATS, PLAIN
from opwright.quant.formats import FORMATS, Format
from opwright.sizes import computed
from opwright.tensors.dtypes import promote
from opwright.tensors.host import from_host
from opwright.tensors.layout import axis_of, broadcast_shapes, extents, integer, integers
from opwright.tensors.state import State
from opwright.tensors.tensor import Tensor

__all__ = [
    "accept",
    "as_indices",
    "axis_back",
    "axis_last",
    "axis_of",
    "broadcast_shapes",
    "choice",
    "extents",
    "flag",
    "float_type",
    "in_type",
    "integer",
    "integers",
    "real",
    "require",
    "result_type",
    "tensor_of",
]

Indices: TypeAlias = Tensor | int | Sequence[Any]
INDICES = ("int32", "uint32", "int64")


def tensor_of(name: str, x: Any, dtypes: Sequence[str] = PLAIN, rank: int = 0) -> None:
    """Require a tensor of one of these dtypes, with at least `rank` axes.

    What takes every named block format also takes one that is described elsewhere.
    """
    if not isinstance(x, Tensor):
        raise not_a_tensor(name, x, "a Tensor or a NumPy array")
    if x.dtype.name not in dtypes and not (isinstance(x.dtype, Format) and FORMATS.keys() <= set(dtypes)):
        raise ArgumentTypeError(f"{name} is {x.dtype}, and must be one of {', '.join(dtypes)}")
    require(x.ndim >= rank, f"{name} has shape {x.shape}, and needs at least {rank} {'axis' if rank == 1 else 'axes'}")


def accept(name: str, x: Any, dtypes: Sequence[str] = PLAIN, rank: int = 0) -> DType:
    """As `tensor_of`, and return the dtype that its elements read as: float32 if it is quantised."""
    tensor_of(name, x, dtypes, rank)
    return x.dtype if isinstance(x.dtype, DType) else ir.f32


def as_indices(name: str, x: Any, beside: Tensor | State, rank: int = 0) -> Tensor:
    """A tensor of indices, which may also be given as an int or as nested lists of them."""
    if isinstance(x, int | list | tuple) and not isinstance(x, bool):
        x = from_host(x, dtype=None if np.size(np.array(x, object)) else "int64", device=beside.device)
    tensor_of(name, x, INDICES, rank)
    return x  # type: ignore[no-any-return]


def result_type(dtypes: Sequence[str], **operands: Any) -> DType:
    """The promoted dtype of operands that are Python numbers or tensors of these dtypes."""
    numbers = [x for x in operands.values() if x.__class__ in (bool, int, float)]
    found = [(accept(name, x, dtypes), x.ndim) for name, x in operands.items() if x.__class__ not in (bool, int, float)]
    return promote([dtype for dtype, rank in found if rank], [dtype for dtype, rank in found if not rank], numbers)


def float_type(**operands: Tensor) -> DType:
    """The promoted dtype of tensors that must be floats."""
    return promote([accept(name, x, FLOATS) for name, x in operands.items()])


def in_type(x: Tensor, dtype: DType) -> Tensor:
    """`x` itself if it has this dtype, where `primitives.convert` would copy it."""
    return x if x.dtype is dtype else primitives.convert(x, dtype)


def real(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise ArgumentTypeError(f"{name} must be a number, not {value!r}")
    require(isinstance(value, float) or -(1 << 1023) < value < 1 << 1023, f"{name} is too large for a float")
    return computed(float, value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, int) or value not in (0, 1):
        raise ArgumentTypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def choice(name: str, value: Any, options: Sequence[str]) -> None:
    require(value in options, f"{name} must be one of {', '.join(map(repr, options))}, not {value!r}")


def axis_last(x: Tensor, axis: int) -> Tensor:
    """A view with this axis moved to the end."""
    return x.transpose(*(other for other in range(x.ndim) if other != axis), axis)


def axis_back(x: Tensor, axis: int) -> Tensor:
    """Undo `axis_last`."""
    return x.transpose(*range(axis), x.ndim - 1, *range(axis, x.ndim - 1))


def require_floats(name: str, x: Tensor | None, shape: tuple[int, ...]) -> None:
    """An optional tensor of floats, of exactly this shape."""
    if x is not None:
        accept(name, x, FLOATS)
        require(x.shape == shape, f"{name} has shape {x.shape}, and must have {shape}")
