"""Products of bytes with zero points. The GEMM multiplies the codes as they are, and its epilogue corrects the sums:

sum (x - zx)(w - zw) = sum x w - zx sum w - zw sum (x - zx)

The sums of constant weights are folded. A convolution is an implicit GEMM over an image that is padded with its zero
point. Thin filters subtract the zero points first, and are direct.
"""

from math import prod
from typing import Any, NamedTuple

from opwright import ir
from opwright.compiler import primitives
from opwright.ir import DType, Value
from opwright.kernels import tuning
from opwright.kernels.conv.window import Window
from opwright.kernels.core.formula import addressing
from opwright.kernels.core.sources import At, Source
from opwright.kernels.matmul.gemm_int8 import operand_types
from opwright.kernels.reduce.row import Row
from opwright.schedules import conv_direct
from opwright.schedules.channels_last import channels_to_end, channels_to_front
from opwright.schedules.conv_implicit_gemm import pixels_by_filters
from opwright.schedules.convolution import is_gemm
from opwright.schedules.padding import zero_padded
from opwright.sizes import typical
from opwright.tensors.dtypes import plain_dtype
from opwright.tensors.tensor import Tensor

#: So many products of signed bytes sum to at most 2^24.
_EXACT_TERMS = 1024


class Codes(NamedTuple):
    """Bytes, and the zero point that they count from. That broadcasts against them, and None is 0."""

    codes: Tensor
    zero: Tensor | None

    def centered(self) -> Tensor:
        """The codes less the zero point, as int16."""
        zero = 0 if self.zero is None else self.zero
        return primitives.elementwise(lambda code, zero: code - zero, self.codes, zero, dtype=ir.i16)

    def with_sign_of(self, dtype: DType) -> "Codes":
        """The same values as bytes of this type: codes and zero point both move by 128."""
        if self.codes.dtype is dtype:
            return self
        zero = 0 if self.zero is None else self.zero
        moved = (primitives.elementwise(_flipped, x, dtype=dtype, device=self.codes.device) for x in (self.codes, zero))
        return Codes(*moved)


@addressing
def _flipped(code: Value) -> Value:
    return code ^ 0x80


def _for_device(x: Codes, w: Codes) -> tuple[Codes, Codes]:
    types = operand_types(x.codes.device.capabilities, plain_dtype(x.codes.dtype), plain_dtype(w.codes.dtype))
    return x.with_sign_of(types[0]), w.with_sign_of(types[1])


def _sum(row: Row, x: Source) -> Value:
    return row.sum(lambda at: x[at])


def _row_sums(x: Tensor) -> Tensor:
    return primitives.rows(_sum, x, dtype=ir.i32, reductions=1, keep=False)[..., None]


def _less_product(total: Tensor, zero: Tensor | None, sums: Tensor | None) -> Tensor:
    if zero is None:
        return total
    return primitives.elementwise(lambda total, zero, sums: total - zero * sums, total, zero, sums, dtype=ir.i32)


def _as_row(column: Tensor) -> Tensor:
    """[..., N, 1] as [..., 1, N]."""
    return column if column.ndim < 2 else column.reshape(*column.shape[:-2], 1, column.shape[-2])


def _suits_tensor_cores(x: Tensor, w: Tensor) -> bool:
    """Through cooperative matrices they are no faster than `dp4a`."""
    rows = typical(prod(x.shape[w.ndim - 2 : -1]))
    large = typical(x.size * w.shape[-2]) >= tuning.GEMM_INT8_TENSOR_CORES_MIN_TERMS
    return large and rows >= tuning.GEMM_INT8_TENSOR_CORES_MIN_M and x.device.capabilities.mma_sync


def _by_floats(x: Tensor, w: Tensor) -> Tensor:
    """Signed bytes are exact in f16, and each slice of K has sums that are exact in float32."""
    x, w = (primitives.rearranged(primitives.convert(each, ir.f16), fuses=True) for each in (x, w))
    total: Any = 0
    for start in range(0, x.shape[-1], _EXACT_TERMS):
        part = primitives.matmul(*(each[..., start : start + _EXACT_TERMS] for each in (x, w)), dtype=ir.f32)  # type: ignore[misc,arg-type]
        total = primitives.elementwise(lambda part, total: ir.cast(part, ir.i32) + total, part, total, dtype=ir.i32)
    return total  # type: ignore[no-any-return]


def multiply(x: Codes, w: Codes) -> Tensor:
    """[batch..., M..., K] times [batch..., N, K], neither empty. A zero point has an extent of 1 along K."""
    as_floats = _suits_tensor_cores(x.codes, w.codes)
    x, w = (x.with_sign_of(ir.i8), w.with_sign_of(ir.i8)) if as_floats else _for_device(x, w)
    # The sums come first, since an epilogue can read only what is stored before its GEMM runs.
    w_sums = None if x.zero is None else _as_row(_row_sums(w.codes))
    x_sums = None if w.zero is None else _row_sums(x.centered())
    total = _by_floats(x.codes, w.codes) if as_floats else primitives.matmul(x.codes, w.codes, ir.i32)
    total = _less_product(total, x.zero, w_sums)
    return _less_product(total, None if w.zero is None else _as_row(w.zero), x_sums)


def convolve(x: Codes, w: Codes, groups: int, window: Window) -> Tensor:
    """As a float convolution, with the result's channels last in memory if the algorithm has them so.

    The zero point of `x` has no axes. That of `w` may also be [outputs, 1, ...].
    """
    outputs = len(w.codes)
    size = window.output_size(x.codes.shape[2:])
    shape = (x.codes.shape[0], outputs, *size)
    if not is_gemm(w.codes, groups, shape):
        return _direct(x, w.centered(), groups, window, shape)
    sums = _by_gemm(*_for_device(x, w), groups, window).reshape(groups, x.codes.shape[0], *size, -1)
    return channels_to_front(sums.transpose(*range(1, sums.ndim - 1), 0, -1).reshape(x.codes.shape[0], *size, outputs))


def _direct(x: Codes, weight: Tensor, groups: int, window: Window, shape: tuple[int, ...]) -> Tensor:
    if conv_direct.is_channels_last(x.codes, weight, window, wanted=True):
        image = channels_to_front(Codes(channels_to_end(x.codes), x.zero).centered())
        return conv_direct.convolve_channels_last(image, weight, None, window, shape, ir.i32)
    return conv_direct.convolve(x.centered(), weight, groups, window, shape, ir.i32)


def _by_gemm(x: Codes, w: Codes, groups: int, window: Window) -> Tensor:
    """The sums as [groups, pixels, outputs of a group]."""
    image = _padded(x, window)
    unpadded = window._replace(before=(0,) * len(window.kernel), after=(0,) * len(window.kernel))
    terms = prod(w.codes.shape[1:])
    w_sums = None if x.zero is None else _as_row(_row_sums(w.codes.reshape(groups, -1, terms)))
    w_zero = x_sums = None
    if w.zero is not None:
        w_zero = w.zero.reshape(groups, 1, -1) if w.zero.ndim else w.zero
        ones = primitives.indexed(_one, (groups, *w.codes.shape[1:]), dtype=w.codes.dtype, device=image.device)
        x_sums = pixels_by_filters(image, ones, groups, unpadded, ir.i32)
        x_sums = _less_product(x_sums, x.zero, primitives.elementwise(_same, terms, dtype=ir.i32, device=image.device))
    total = _less_product(pixels_by_filters(image, w.codes, groups, unpadded, ir.i32), x.zero, w_sums)
    return _less_product(total, w_zero, x_sums)


def _one(at: At) -> int:
    return 1


def _same(value: Value) -> Value:
    return value


def _padded(x: Codes, window: Window) -> Tensor:
    """The image with its channels last in memory, and its zero point in the padding."""
    if not any(window.before + window.after):
        return x.codes

    def toggled(image: Tensor) -> Tensor:
        """Done twice it changes no code, and done once it turns 0 into the zero point."""
        return image if x.zero is None else primitives.elementwise(lambda a, b: a ^ b, image, x.zero, dtype=image.dtype)

    widths = [(0, 0), *zip(window.before, window.after), (0, 0)]
    return channels_to_front(toggled(zero_padded(toggled(channels_to_end(x.codes)), widths)))
