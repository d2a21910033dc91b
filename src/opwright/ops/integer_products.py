"""Exact products of 8-bit integers with zero points, as quantised networks use them."""

from typing import Any

import numpy as np

from opwright import ir
from opwright.errors import ArgumentTypeError
from opwright.ops.convolution import conv2d
from opwright.ops.creation import full, zeros
from opwright.ops.definition import EXACT, Array, Data, case, data, literal, op
from opwright.ops.helpers.rules import broadcast_shapes, integer, require, tensor_of
from opwright.ops.helpers.windows import Padding, PerAxis, window_of
from opwright.schedules import integer_products
from opwright.schedules.integer_products import Codes
from opwright.tensors.tensor import Tensor, broadcast_to

_BYTES = ("uint8", "int8")


def _zero_point(name: str, zero: Tensor | int | None, codes: Tensor) -> Tensor | None:
    """None if it is 0, and a tensor with no axes if it is one number."""
    if isinstance(zero, Tensor):
        tensor_of(name, zero, (codes.dtype.name,))
        return zero.reshape(()) if zero.size == 1 else zero
    return None if zero is None or integer(name, zero) == 0 else full((), zero, dtype=codes.dtype, device=codes.device)


def _beside(name: str, zero: Tensor | None, codes: Tensor, axis: int) -> Tensor | None:
    """A zero point that broadcasts against its matrices. A vector has one for each position along `axis`."""
    if zero is None or zero.ndim == 0:
        return zero
    given = zero.shape
    zero = zero[:, None] if zero.ndim == 1 and axis == -2 else zero[None] if zero.ndim == 1 else zero
    wanted = (*codes.shape[:-1], 1) if axis == -2 else (*codes.shape[:-2], 1, codes.shape[-1])
    fits = zero.ndim <= len(wanted) and all(n in (1, m) for n, m in zip(zero.shape[::-1], wanted[::-1]))
    require(fits, f"{name} has shape {given}, and must be one number, {(codes.shape[axis],)} or {wanted}")
    return zero


def _matmul_reference(a: Array, b: Array, a_zero_point: Any = None, b_zero_point: Any = None) -> Any:
    left, right = (np.asarray(0 if zero is None else zero, np.int64) for zero in (a_zero_point, b_zero_point))
    left = left[:, None] if left.ndim == 1 and a.ndim > 1 else left
    return np.matmul((a - left).astype(np.float64), (b - right).astype(np.float64)).astype(np.int64).astype(np.int32)


def _bytes(*shape: int, dtype: str | None = None) -> Data:
    """Every value of the type. They wrap round to it."""
    return data(*shape, dtype=dtype, within=(-128, 128) if dtype == "int8" else (0, 256)) if dtype else data(*shape)


@op(
    reference=_matmul_reference,
    accuracy=EXACT,
    dtypes=_BYTES,
    cases=[
        case(data(21, 100), _bytes(100, 37, dtype="int8"), data()),
        case(data(2, 1, 7, 9), data(3, 9, 20), data(2, 1, 7, 1), data(20)),
        case(data(70), _bytes(70, 48, dtype="uint8"), 3, 128),
        case(data(3, 20), data(20), data(3)),
        case(
            literal(np.full((8, 64), 255), "uint8"), literal(np.full((64, 16), -128), "int8")
        ),  # `pmaddubsw` saturates
        case(data(3, 0), data(0, 4)).only("int8"),
    ],
    rejects=[
        case(data(2, 3), data(4, 5)),
        case(data(2, 3), data(3, 5), data(3)),
        case(data(2, 3), data(3, 5), 256),
        case(data(2, 3, dtype="int32"), data(3, 5)).raises(ArgumentTypeError),
        case(data(2, 3), data(3, 5), data(dtype="float32")).raises(ArgumentTypeError),
    ],
)
def matmul_integer(
    a: Tensor, b: Tensor, a_zero_point: Tensor | int | None = None, b_zero_point: Tensor | int | None = None
) -> Tensor:
    """`(a - a_zero_point) @ (b - b_zero_point)` of int8 or uint8, exactly, as int32. Shapes are as for `matmul`.

    A zero point has its operand's dtype. It is one number, or one for each row of `a` or for each column of `b`.
    """
    tensor_of("a", a, _BYTES, 1)
    tensor_of("b", b, _BYTES, 1)
    x = a[None] if a.ndim == 1 else a
    y = b[:, None] if b.ndim == 1 else b
    require(x.shape[-1] == y.shape[-2], f"the inner extents of shapes {a.shape} and {b.shape} differ")
    x_zero = _beside("a_zero_point", _zero_point("a_zero_point", a_zero_point, a), x, -2)
    y_zero = _beside("b_zero_point", _zero_point("b_zero_point", b_zero_point, b), y, -1)
    batch = broadcast_shapes(x.shape[:-2], y.shape[:-2])
    if y.ndim > 2:
        x, y = (broadcast_to(side, (*batch, *side.shape[-2:])) for side in (x, y))
    if x.size == 0 or y.size == 0:
        out = zeros((*batch, x.shape[-2], y.shape[-1]), dtype=ir.i32, device=a.device)
    else:
        w = Codes(_transposed(y), None if y_zero is None else _transposed(y_zero))
        out = integer_products.multiply(Codes(x, x_zero), w)
    out = out[..., 0, :] if a.ndim == 1 else out
    return out[..., 0] if b.ndim == 1 else out


def _transposed(x: Tensor) -> Tensor:
    return x.transpose(*range(x.ndim - 2), -1, -2) if x.ndim else x


def _conv_reference(
    x: Array, weight: Array, x_zero_point: Any = None, weight_zero_point: Any = None, stride: Any = 1, padding: Any = 0,
    dilation: Any = 1, groups: int = 1,
) -> Any:  # fmt: skip
    left, right = (np.asarray(0 if zero is None else zero, np.float64) for zero in (x_zero_point, weight_zero_point))
    x = x - left.reshape(())
    weight = weight - right.reshape(-1, *[1] * (weight.ndim - 1))
    return conv2d.definition.reference(x, weight, None, stride, padding, dilation, groups).astype(np.int32)


@op(
    reference=_conv_reference,
    accuracy=EXACT,
    dtypes=_BYTES,
    cases=[
        case(data(2, 3, 10, 11), _bytes(20, 3, 3, 5, dtype="int8"), data(), None, (2, 1), ((1, 0), (2, 3))),
        case(data(1, 32, 40), data(12, 16, 3), 7, data(12), padding=2, dilation=2, groups=2),
        case(data(2, 16, 4, 3, 5), data(8, 16, 1, 1, 1), data(1), 5).only("uint8"),
        case(data(1, 9, 7, 18), data(9, 1, 3, 3), data(), data(9), padding="same", groups=9),
    ],
    rejects=[
        case(data(1, 2, 5), data(3, 4, 2)),
        case(data(1, 2, 5), data(3, 2, 2), data(2)),
        case(data(1, 2, 5), data(3, 2, 2), None, data(2)),
        case(data(2, 5), data(3, 2)),
        case(data(1, 2, 5, dtype="float32"), data(3, 2, 2)).raises(ArgumentTypeError),
    ],
)
def conv_integer(
    x: Tensor,
    weight: Tensor,
    x_zero_point: Tensor | int | None = None,
    weight_zero_point: Tensor | int | None = None,
    stride: PerAxis = 1,
    padding: Padding | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """The convolution of `x - x_zero_point` with `weight - weight_zero_point`, of int8 or uint8, exactly, as int32.

    Arguments are as for `conv2d`, over one to three axes, with a batch axis. The weight may have a zero point for
    each output channel. The result's channels may be last in memory, which is also the fastest layout for `x`.
    """
    tensor_of("x", x, _BYTES, 3)
    tensor_of("weight", weight, _BYTES)
    require(x.ndim <= 5 and weight.ndim == x.ndim, f"x {x.shape} and weight {weight.shape} must both have 3 to 5 axes")
    outputs, channels, *kernel = weight.shape
    fits = integer("groups", groups) > 0 and outputs % groups == 0
    require(fits, f"groups is {groups}, and must be positive and divide the first extent of weight {weight.shape}")
    require(x.shape[1] == channels * groups, f"x has {x.shape[1]} channels, and weight takes {channels * groups}")
    require(0 not in x.shape[2:], f"x has shape {x.shape}, and a convolved axis must not be empty")
    x_zero = _zero_point("x_zero_point", x_zero_point, x)
    w_zero = _zero_point("weight_zero_point", weight_zero_point, weight)
    if x_zero is not None:
        require(x_zero.ndim == 0, f"x_zero_point has shape {x_zero.shape}, and must be one number")
    if w_zero is not None and w_zero.ndim:
        require(w_zero.shape == (outputs,), f"weight_zero_point has shape {w_zero.shape}, not () or {(outputs,)}")
        w_zero = w_zero.reshape(outputs, *[1] * (x.ndim - 1))
    window = window_of(x.ndim - 2, kernel, stride, padding, dilation, named=True)
    if x.size == 0 or outputs == 0:
        return zeros((x.shape[0], outputs, *window.output_size(x.shape[2:])), dtype=ir.i32, device=x.device)
    return integer_products.convolve(Codes(x, x_zero), Codes(weight, w_zero), groups, window)
