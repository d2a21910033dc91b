"""The tensor: a strided view of device memory, or of a value in a function that is being traced.

Its methods are shorthand for functions of the layers that are built on it, so they call up, by way of `ow`. Only
`Tensor` and `State` may do that, and tests/test_layers.py lists what they reach.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

import numpy as np
from numpy.typing import NDArray

import opwright as ow
from opwright.backends.device import Device, Region
from opwright.errors import ArgumentError, ArgumentTypeError, not_a_tensor
from opwright.ir import DType
from opwright.kernels.core.views import same_sizes
from opwright.quant.formats import Format
from opwright.sizes import gcd
from opwright.tensors import layout as layouts
from opwright.tensors.layout import Layout, View
from opwright.tensors.storage import Storage

if TYPE_CHECKING:
    from opwright.compiler.trace import Node
    from opwright.tensors.dtypes import DTypeLike


TensorLike: TypeAlias = "Tensor | NDArray[Any] | float | int | bool"


def _forward(operator: str) -> Callable[[Tensor, TensorLike], Tensor]:
    return lambda self, other: NotImplemented if other is None else getattr(ow, operator)(self, other)


def _reflected(operator: str) -> Callable[[Tensor, TensorLike], Tensor]:
    return lambda self, other: getattr(ow, operator)(other, self)


class Tensor:
    """An array on a device. Make one with `ow.tensor`. Its elements never change, unless it views a `State`."""

    __slots__ = ("__weakref__", "_base", "_layout", "_offset", "_region")
    __array_ufunc__ = None  # so that `array + tensor` comes here

    def __init__(self, base: Storage | Node, layout: Layout = None, offset: int = 0) -> None:  # type: ignore[assignment]
        if type(layout) is not Layout:
            raise ArgumentTypeError("Tensor is not called directly: use ow.tensor(data)")
        self._base = base
        self._layout = layout
        self._offset = offset  # in bytes
        self._region: Region | None = (base.memory, offset) if type(base) is Storage else None

    @property
    def shape(self) -> tuple[int, ...]:
        return self._layout.shape

    @property
    def dtype(self) -> DType | Format:
        """It compares equal to its name, and to the NumPy dtype if there is one."""
        return self._layout.dtype

    @property
    def device(self) -> Device:
        return self._layout.device

    @property
    def ndim(self) -> int:
        return len(self._layout.shape)

    @property
    def size(self) -> int:
        return prod(self._layout.shape)

    @property
    def nbytes(self) -> int:
        """The bytes that a contiguous copy takes on its device."""
        return layouts.stored_bytes(self.dtype, self.shape, self.device)

    def numpy(self) -> NDArray[Any]:
        """A copy on the host. bfloat16 and quantised tensors come back as float32."""
        return ow.interchange.to_numpy(self)

    def numpy_later(self) -> Callable[[], NDArray[Any]]:
        """A function that gives what `numpy()` would now. On CUDA and Vulkan it waits for no work that comes later."""
        return ow.interchange.to_numpy_later(self)

    def item(self) -> Any:
        """The only element, as a Python number."""
        if self.size != 1:
            raise ArgumentError(f"a tensor of shape {self.shape} is not one number")
        return self.numpy().item()

    def to(self, device: Device | str) -> Tensor:
        """This tensor if it is on that device, else a copy there."""
        return ow.interchange.to_device(self, device)

    def astype(self, dtype: DTypeLike) -> Tensor:
        return ow.cast(self, dtype)

    def _view(self, view: View) -> Tensor:
        shape, strides, moved = view
        old = self._layout
        if same_sizes((*shape, *strides, moved), (*old.shape, *old.strides, 0)):
            return self
        if isinstance(old.dtype, Format):
            raise ArgumentTypeError(f"a {old.dtype} tensor has no views: take rows with ow.gather, or ow.dequantize it")
        moved = 0 if 0 in shape else moved * old.dtype.itemsize
        layout = Layout.of(old.dtype, shape, old.device, strides, gcd(old.align, moved), old.mutable)
        return Tensor(self._base, layout, self._offset + moved)

    def __getitem__(self, index: Any) -> Tensor:
        """A view, by integers, slices, None and `...`."""
        return self._view(layouts.indexed(self._layout, index))

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise ArgumentTypeError("a tensor cannot be changed: keep what changes in an ow.State")

    def transpose(self, *axes: int | Sequence[int]) -> Tensor:
        """A view with the axes in this order, or reversed."""
        return self._view(
            layouts.transposed(self._layout, layouts.integers("axes", axes[0] if len(axes) == 1 else axes))
        )

    @property
    def T(self) -> Tensor:
        return self.transpose()

    def reshape(self, *shape: int | Sequence[int]) -> Tensor:
        """A view if the strides allow one, else a copy. One extent may be -1."""
        new, strides = layouts.reshaped(self._layout, layouts.integers("shape", shape[0] if len(shape) == 1 else shape))
        return ow.interchange.copy(self).reshape(new) if strides is None else self._view((new, strides, 0))

    def __len__(self) -> int:
        if not self.shape:
            raise ArgumentTypeError("a tensor with no axes has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[at] for at in range(len(self)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ArgumentError("a tensor cannot become a NumPy array without a copy")
        return np.asarray(self.numpy(), dtype)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """For another library's `from_dlpack`, which gets this memory itself and must not write to it."""
        return ow.interchange.to_capsule(self, stream, max_version, dl_device, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return ow.interchange.dlpack_device(self)

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __repr__(self) -> str:
        about = f"shape={self.shape}, dtype={self.dtype}, device={self.device}"
        if self._region is None or isinstance(self.dtype, Format) or self.size > 1 << 24:
            return f"Tensor({about})"
        return f"Tensor({np.array2string(ow.interchange.peek(self), separator=', ', prefix='Tensor(')}, {about})"

    def __reduce__(self) -> tuple[Any, ...]:
        return ow.graph.pickling.reduce(self)

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def __pos__(self) -> Tensor:
        return self

    def __neg__(self) -> Tensor:
        return ow.negative(self)

    def __abs__(self) -> Tensor:
        return ow.abs(self)

    def __invert__(self) -> Tensor:
        return ow.invert(self)

    __add__ = _forward("add")
    __radd__ = _reflected("add")
    __sub__ = _forward("subtract")
    __rsub__ = _reflected("subtract")
    __mul__ = _forward("multiply")
    __rmul__ = _reflected("multiply")
    __truediv__ = _forward("divide")
    __rtruediv__ = _reflected("divide")
    __floordiv__ = _forward("floor_divide")
    __rfloordiv__ = _reflected("floor_divide")
    __mod__ = _forward("remainder")
    __rmod__ = _reflected("remainder")
    __pow__ = _forward("pow")
    __rpow__ = _reflected("pow")
    __matmul__ = _forward("matmul")
    __rmatmul__ = _reflected("matmul")
    __and__ = __rand__ = _forward("bitwise_and")
    __or__ = __ror__ = _forward("bitwise_or")
    __xor__ = __rxor__ = _forward("bitwise_xor")
    __lt__ = _forward("less")
    __le__ = _forward("less_equal")
    __gt__ = _forward("greater")
    __ge__ = _forward("greater_equal")
    __eq__ = _forward("equal")  # type: ignore[assignment]
    __ne__ = _forward("not_equal")  # type: ignore[assignment]
    __hash__ = object.__hash__


def broadcast_to(x: Tensor, shape: int | Sequence[int]) -> Tensor:
    """A view that repeats `x` to this shape, by NumPy's rule."""
    if not isinstance(x, Tensor):
        raise not_a_tensor("broadcast_to: x", x)
    if shape is x._layout.shape:
        return x
    return x._view(layouts.broadcast(x._layout, layouts.extents("shape", shape)))
