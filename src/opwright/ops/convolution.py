"""Convolution, as a product whose operand is a view of the padded input."""

from collections.abc import Callable, Sequence
from functools import partial
from math import gcd, prod
from typing import Any

import numpy as np

from opwright import ir
from opwright.compiler import primitives
from opwright.errors import ArgumentTypeError
from opwright.ir import DType, Int, Value
from opwright.ir.types import arithmetic_type
from opwright.kernels.core import views
from opwright.kernels.core.formula import addressing
from opwright.kernels.core.launch import ceil_div
from opwright.kernels.core.sources import At, Source, Stored
from opwright.ops.creation import zeros
from opwright.ops.definition import FLOATS, Accuracy, Array, case, data, op
from opwright.ops.helpers.rules import accept, float_type, integer, require
from opwright.ops.helpers.windows import PerAxis, Planes, Window, both_sides, flattened, slid, window_of
from opwright.ops.padding import pad
from opwright.ops.products import SUM_TEXT, precisely, sum_slack
from opwright.tensors.tensor import Tensor, broadcast_to

#: A product reads its depth in vectors of up to this many elements, and none may span two taps.
_RUN = 16
#: With fewer outputs in a group, or fewer terms in a sum, a product would spend its time on padding.
_FEWEST_OUTPUTS, _FEWEST_TERMS = 4, 16
_SHORT_SUM = 256
#: On a GPU, a thin kernel of up to this many taps is unrolled.
_UNROLLED_TAPS = 81
#: If it is this many strides tall, a thread takes several rows of results. That is worth the loss of an epilogue.
_TALL, _ROWS = 4, 4


def operand_type(rank: int, x: Tensor, weight: Tensor, bias: Tensor | None, groups: int) -> DType:
    """Check what convolutions and their transposes share."""
    dtype = float_type(x=x, weight=weight)
    require(x.ndim in (rank + 1, rank + 2), f"x has shape {x.shape}, and must have {rank + 1} or {rank + 2} axes")
    require(weight.ndim == rank + 2, f"weight has shape {weight.shape}, and must have {rank + 2} axes")
    fits = integer("groups", groups) > 0 and len(weight) % groups == 0
    require(fits, f"groups is {groups}, and must be positive and divide the first extent of weight {weight.shape}")
    if bias is not None:
        accept("bias", bias, FLOATS)
    return dtype


def _require_bias(bias: Tensor | None, outputs: int) -> None:
    if bias is not None:
        require(bias.shape == (outputs,), f"bias has shape {bias.shape}, and must have {(outputs,)}")


def with_bias(sums: Tensor, bias: Tensor | None, dtype: DType) -> Tensor:
    """Round [batch, outputs, ...] to its dtype, after adding any bias."""
    if bias is None:
        return sums if sums.dtype is dtype else primitives.convert(sums, dtype)
    _require_bias(bias, sums.shape[1])
    return primitives.elementwise(
        lambda a, b: a + b, sums, bias.reshape(len(bias), *[1] * (sums.ndim - 2)), dtype=dtype
    )


def _convolve(rank: int, x: Tensor, weight: Tensor, bias: Tensor | None, groups: int, *sliding: Any) -> Tensor:
    dtype = operand_type(rank, x, weight, bias, groups)
    if x.ndim == rank + 1:
        return _convolve(rank, x[None], weight, bias, groups, *sliding)[0]
    outputs, channels, *kernel = weight.shape
    wide = arithmetic_type(dtype)
    require(x.shape[1] == channels * groups, f"x has {x.shape[1]} channels, and weight takes {channels * groups}")
    require(0 not in x.shape[2:], f"x has shape {x.shape}, and a convolved axis must not be empty")
    window = window_of(rank, kernel, *sliding)
    shape = (len(x), outputs, *window.places(x.shape[2:]))
    if x.size == 0 or outputs == 0:
        sums = zeros(shape, dtype=wide, device=x.device)
    elif _is_thin(outputs // groups, channels * prod(kernel), prod(shape)):
        # The padding is an argument: a driver may fold a product with a constant zero, even of an infinite weight.
        unrolled = not x.device.capabilities.is_cpu and prod(kernel) <= _UNROLLED_TAPS
        grain = gcd(x.shape[-1], shape[-1], 4) if unrolled else 0
        operands = (weight, x.shape[1], outputs // groups, primitives.number(0, wide), (grain,), *flattened(x, window))
        if unrolled and rank == 2 and kernel[0] >= _TALL * window.stride[0] and window.dilation[0] == 1:
            _require_bias(bias, outputs)
            domain = (*shape[:2], ceil_div(shape[2], _ROWS), shape[3] // grain)
            operands = (bias, (grain,), *shape[1:], *operands)
            return primitives.each(_block, domain, *operands, shape=(prod(shape),), dtype=dtype).reshape(shape)
        sums = primitives.indexed(_direct, shape, *operands, dtype=wide)
    else:
        sums = _as_product(x, weight, groups, window, wide).reshape(shape)
    return with_bias(sums, bias, dtype)


def _is_thin(outputs: int, terms: int, results: int) -> bool:
    """Whether each result is best summed alone. A few long sums are not, as they would leave most threads idle."""
    return terms < _FEWEST_TERMS or (outputs < _FEWEST_OUTPUTS and terms <= max(results, _SHORT_SUM))


def _sums(
    at: At, rows: int, weight: Source, inputs: Int, share: Int, padding: Source, fixed: tuple[int], *operands: Any
) -> list[Value]:
    """The results at `at` and in the rows below. `fixed` holds the grain with which they may be swept, or 0."""
    image, output, *place = at
    channels = weight.shape[1]
    zero = padding[()]
    planes = Planes(*operands)
    lanes = max(i.lanes for i in at)
    column = place[-1]
    # Fused into another kernel, it may be given positions of any pattern.
    run = lanes == 1 or (column.op == "ramp" and column.attr == tuple(range(lanes)))
    grain = gcd(fixed[0], ir.lane(column, 0).multiple) if fixed[0] and run and all(i.lanes == 1 for i in at[:-1]) else 0
    totals = [ir.Variable(zero, lanes) for _ in range(rows)]
    for channel in ir.loop(channels):

        def add(total: Value, tap: Sequence[Int], element: Value, channel: Value = channel) -> Value:
            return ir.mad(element, ir.cast(weight[(output, channel, *tap)], zero.dtype), total)

        plane = image * inputs + output // share * channels + channel
        sums = [ir.cast(0, zero.dtype)] * rows
        if grain:
            for row, tap, element in planes.sweep(plane, tuple(place), rows, grain, zero):
                sums[row] = add(sums[row], tap, element)
        else:
            sums = [planes.reduce(plane, tuple(place), sums[0], zero, add)]
        for total, value in zip(totals, sums, strict=True):
            total.value += value
    return [total.value for total in totals]


def _direct(at: At, *operands: Any) -> Value:
    return _sums(at, 1, *operands)[0]


def _block(at: At, out: Stored, bias: Source | None, fixed: tuple[int], *operands: Any) -> None:
    """Rows of results that share what they read. `out` is flat."""
    (image, output, band, strip), (lanes,), (outputs, height, width, *rest) = at, fixed, operands
    sums = _sums((image, output, band * _ROWS, ir.ramp(strip * lanes, lanes)), _ROWS, *rest)
    sums = sums if bias is None else [total + bias[output] for total in sums]
    for row, total in enumerate(sums):
        first = ((ir.cast(image, out.index) * outputs + output) * height + band * _ROWS + row) * width + strip * lanes
        with ir.when(band * _ROWS + row < height):
            out[ir.ramp(ir.assume(first, 0, None, lanes), lanes)] = total


def _as_product(x: Tensor, weight: Tensor, groups: int, window: Window, dtype: DType) -> Tensor:
    """[batch, groups, outputs, places]. With channels last, a row of the kernel is one run of memory."""
    outputs, channels, *kernel = weight.shape
    rank = len(window.kernel)
    x = x.reshape(len(x), groups, channels, *x.shape[2:])
    weight = weight.reshape(groups, -1, channels, *kernel)
    x, weight = (each.transpose(0, 1, *range(3, 3 + rank), 2) for each in (x, weight))
    if prod(kernel) == prod(window.stride) == 1 and not any(window.before + window.after):
        patches = x.reshape(len(x), groups, -1, channels)
        weight = weight.reshape(groups, -1, channels)
    else:
        joined = kernel[-1] if window.dilation[-1] == 1 else 1
        live, run = joined * channels, ceil_div(joined * channels, _RUN) * _RUN
        weight = pad(weight, 0).reshape(groups, outputs // groups, -1, live)  # unlike a copy, this is stored
        weight = pad(weight, ((0, 0), (0, 0), (0, 0), (0, run - live))) if live < run else weight
        weight = weight.reshape(groups, outputs // groups, -1)
        places = window.places(x.shape[2:-1])
        after = list(window.after)
        after[-1] += ceil_div(run - live, channels)  # so that the last run may be read whole
        rows = pad(x, [(0, 0), (0, 0), *zip(window.before, after), (0, 0)])
        taps = window._replace(kernel=(*kernel[:-1], kernel[-1] // joined))
        operands = (rows.reshape(*rows.shape[:-2], -1), taps, (channels, live, run), *places)
        shape = (len(x), groups, prod(places), weight.shape[-1])
        patches = primitives.indexed(_patch, shape, *operands, dtype=x.dtype)
    return primitives.product(broadcast_to(weight, (len(x), *weight.shape)), patches, dtype)


@addressing
def _patch(at: At, rows: Source, window: Window, sizes: tuple[int, int, int], *places: Int) -> Value:
    (image, group, place, depth), (channels, live, run) = at, sizes
    corner = views.unravel(place, places)
    tap = views.unravel(depth // run, window.kernel)
    along = depth % run
    *outer, column = (i * s + k * d for i, s, k, d in zip(corner, window.stride, tap, window.dilation))
    element = rows[(image, group, *outer, column * channels + along)]
    return element if live == run else ir.where(along < live, element, 0)


def _reference(
    x: Array, weight: Array, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
) -> Any:
    if x.ndim < weight.ndim:
        return _reference(x[None], weight, bias, stride, padding, dilation, groups)[0]
    kernel = weight.shape[2:]
    rank = weight.ndim - 2
    if isinstance(padding, str):
        totals = np.multiply(dilation, np.subtract(kernel, 1)) * (padding == "same")
        pads = [(total // 2, total - total // 2) for total in totals]
    else:
        pads = both_sides(padding, rank)
    windows = slid(x, kernel, stride, pads, dilation)
    parts = []
    for patches, filters in zip(np.split(windows, groups, 1), np.split(weight, groups)):
        parts.append(precisely(partial(np.tensordot, axes=[[1, *range(-rank, 0)]] * 2), patches, filters))
    return np.moveaxis(np.concatenate(parts, -1) + (0 if bias is None else bias), -1, 1)


def _slack(reference: Callable[..., Any], eps: float, x: Array, weight: Array, *args: Any, **options: Any) -> Any:
    bias = args[0] if args else options.pop("bias", None)
    sizes = reference(np.abs(x), np.abs(weight), None if bias is None else np.abs(bias), *args[1:], **options)
    terms = prod(weight.shape[1:]) if reference is _reference else len(weight) * prod(weight.shape[2:])
    return sum_slack(eps, sizes, terms + (bias is not None))


def sum_accuracy(reference: Callable[..., Any]) -> Accuracy:
    return Accuracy(SUM_TEXT, slack=partial(_slack, reference))


@op(
    reference=_reference,
    accuracy=sum_accuracy(_reference),
    ggml=("CONV_1D_DW",),
    cases=[
        case(data(2, 16, 50), data(24, 16, 3), data(24), 2, 1),
        case(data(6, 37), data(6, 1, 4), padding="same", dilation=2, groups=6),
        case(data(1, 1, 1), data(1, 1, 1)),
        case(data(0, 2, 5), data(3, 2, 2)).only("float32"),
        case(data(1, 0, 5), data(3, 0, 2), data(3)).only("float32"),
    ],
    rejects=[
        case(data(1, 2, 5), data(3, 4, 2)),
        case(data(1, 2, 2), data(3, 2, 3)),
        case(data(1, 2, 0), data(3, 2, 1), padding=1),
        case(data(1, 2, 5), data(3, 1, 2), groups=2),
        case(data(1, 2, 5), data(3, 2, 2), data(2)),
        case(data(1, 2, 5), data(3, 2, 2), stride=0),
        case(data(1, 2, 5), data(3, 2, 2), stride=2, padding="same"),
        case(data(1, 2, 5), data(3, 2, 0)),
        case(data(1, 2, 5, dtype="int32"), data(3, 2, 2)).raises(ArgumentTypeError),
    ],
)
def conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """As `conv2d`, over one axis: `x` is [batch, channels, length]."""
    return _convolve(1, x, weight, bias, groups, stride, padding, dilation)


@op(
    reference=_reference,
    accuracy=sum_accuracy(_reference),
    ggml=("CONV_2D", "CONV_2D_DW"),
    cases=[
        case(data(2, 3, 19, 22), data(20, 3, 5, 7), data(20), (2, 3), (2, 1)),
        case(data(1, 32, 9, 13), data(40, 16, 3, 3), padding=2, dilation=(1, 2), groups=2).only("float16", "float32"),
        case(data(2, 24, 5, 7), data(9, 24, 1, 1)),
        case(data(1, 40, 4, 5), data(1, 40, 4, 4)).only("float32"),
        case(data(2, 5, 11, 37), data(5, 1, 3, 3), data(5), 1, 1, groups=5),
        case(data(4, 10, 35), data(4, 2, 2, 9), stride=2, padding="valid", groups=2),
        case(data(2, 3, 10, 12), data(3, 1, 5, 5), data(3), padding="same", groups=3).only("float16", "float32"),
        case(data(1, 4, 9, 7), data(2, 2, 4, 2), padding=(0, 1), groups=2).only("float32"),
        case(data(1, 2, 6, 16), data(2, 1, 3, 3), stride=2, padding=1, groups=2).only("float32"),
    ],
    rejects=[
        case(data(4, 4), data(1, 1, 2, 2)),
        case(data(1, 1, 4, 4), data(1, 1, 2)),
        case(data(1, 1, 4, 4), data(1, 1, 2, 2), padding=(1, 1, 1)),
        case(data(1, 1, 4, 4), data(1, 1, 2, 2), padding=-1),
        case(data(1, 1, 4, 4), data(1, 1, 2, 2), stride=1.5).raises(ArgumentTypeError),
    ],
)
def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """Cross-correlate [batch, channels, height, width] with [outputs, channels / groups, height, width].

    The batch axis may be left out. Padding is with zeros: a number, one for each axis, "same" or "valid".
    With as many `groups` as channels it is depthwise.
    """
    return _convolve(2, x, weight, bias, groups, stride, padding, dilation)


@op(
    reference=_reference,
    accuracy=sum_accuracy(_reference),
    ggml=("CONV_3D",),
    cases=[
        case(data(2, 4, 5, 6, 9), data(7, 4, 2, 3, 3), data(7), (1, 2, 1), (1, 0, 2), (2, 1, 1)),
        case(data(2, 4, 5, 18), data(2, 1, 3, 2, 3), padding="same", groups=2),
    ],
    rejects=[case(data(1, 4, 4), data(1, 1, 2, 2, 2))],
)
def conv3d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """As `conv2d`, over three axes: `x` is [batch, channels, depth, height, width]."""
    return _convolve(3, x, weight, bias, groups, stride, padding, dilation)
