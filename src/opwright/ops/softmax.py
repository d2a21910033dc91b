"""Softmax, with a scale, a mask, ALiBi slopes and sinks."""

from math import inf, isfinite
from typing import Any

import numpy as np

from opwright import ir
from opwright.compiler import primitives
from opwright.errors import ArgumentTypeError
from opwright.ir import Value, math
from opwright.ir.math import quick
from opwright.ir.types import arithmetic_type
from opwright.kernels.core.sources import At, Source, is_cheap
from opwright.kernels.reduce.row import Row, Term
from opwright.ops.definition import FLOATS, Accuracy, Array, Data, Random, case, data, literal, op, underflow
from opwright.ops.helpers.rules import accept, axis_back, axis_last, axis_of, real, require
from opwright.ops.reductions import sum_error
from opwright.tensors.host import from_host
from opwright.tensors.tensor import Tensor, broadcast_to

_MASKS = ("float16", "bfloat16", "float32")


def _row_max(row: Row, logit: Term, sink: Value | None = None) -> Value:
    """What to subtract from every logit. It is 0 for a row of -inf, whose exponentials are then zeros and not NaN."""
    row_max = row.max(logit) if sink is None else ir.maximum(row.max(logit), sink)
    return ir.where(row_max == -inf, 0.0, row_max)


def _softmax(
    row: Row,
    x: Source,
    scale: Source | None,
    mask: Source | None,
    repeats: tuple[bool, ...],
    slopes: Source | None,
    sinks: Source | None,
) -> Term:
    wide = arithmetic_type(x.dtype)

    def logit(at: At) -> Value:
        if mask is None:
            return ir.cast(x[at], wide) if scale is None else x[at] * scale[()]
        bias = mask[[i % n if repeated else i for i, n, repeated in zip(at, mask.shape, repeats)]]
        bias = bias if slopes is None else bias * slopes[at]
        return x[at] + bias if scale is None else ir.mad(x[at], scale[()], bias)

    z = logit if is_cheap(x) else row.keep(logit)
    sink = None if sinks is None else ir.cast(sinks[(*row.index, 0)], wide)
    row_max = _row_max(row, z, sink)
    weight = row.keep(lambda at: quick.exp_nonpositive(z(at) - row_max))
    total = row.sum(weight) if sink is None else row.sum(weight) + math.exp_nonpositive(sink - row_max)
    reciprocal = ir.where(total == 0.0, 0.0, 1.0 / total)
    return lambda at: weight(at) * reciprocal


def _broadcast_mask(mask: Tensor, shape: tuple[int, ...]) -> Tensor:
    """The mask, broadcast towards `shape`. An axis that only divides that of `shape` is left for a modulo."""
    accept("mask", mask, _MASKS)
    extents = (1,) * (len(shape) - mask.ndim) + mask.shape
    fits = len(extents) == len(shape) and all(m in (1, n) for m, n in zip(extents[-2:], shape[-2:]))
    require(
        fits and all(m == n or (m > 0 and n % m == 0) for m, n in zip(extents, shape)),
        f"mask has shape {mask.shape} and x {shape}: its last two extents must match or be 1, and the others divide",
    )
    return broadcast_to(mask, [n if m == 1 else m for m, n in zip(extents, shape)])


def alibi_slopes(heads: int, max_bias: float) -> list[float]:
    """What each head multiplies the mask by."""
    power = 1 << max(heads.bit_length() - 1, 0)
    return [2 ** (-max_bias * (h + 1 if h < power else h - power + 0.5) / power) for h in range(heads)]


def _per_head(values: Any, x: Array) -> Any:
    return np.reshape(values, (-1, 1, 1) if x.ndim > 2 else ())


def _terms(x: Array, scale: float = 1.0, mask: Any = None, max_bias: float = 0.0) -> tuple[Any, Any]:
    if mask is None:
        return x * scale, 0.0
    mask = mask.reshape((1,) * (x.ndim - mask.ndim) + mask.shape)
    mask = np.tile(mask, [n // max(m, 1) for m, n in zip(mask.shape, x.shape)])
    heads = x.shape[-3] if x.ndim > 2 else 1
    power = 2 ** int(np.log2(max(heads, 1)))
    exponents = np.concatenate([np.arange(1, power + 1) / power, np.arange(1, 2 * power, 2) / (2 * power)])[:heads]
    return x * scale, _per_head(np.exp2(-max_bias * exponents), x) * mask


def _shifted(x: Array, axis: int, sinks: Any = None, **options: Any) -> tuple[Any, Any]:
    z = np.add(*_terms(x, **options))
    sink = -np.inf if sinks is None else _per_head(sinks, x)
    row_max = np.maximum(z.max(axis, keepdims=True, initial=-np.inf), sink)
    row_max = np.where(np.isneginf(row_max), 0, row_max)
    return z - row_max, sink - row_max


def _reference(x: Array, axis: int = -1, **options: Any) -> Any:
    z, sink = map(np.exp, _shifted(x, axis, **options))
    total = z.sum(axis, keepdims=True) + sink
    return z / np.where(total == 0, 1, total)


def _slack(eps: float, x: Array, axis: int = -1, *, sinks: Any = None, **options: Any) -> Any:
    y = _reference(x, axis, sinks=sinks, **options)
    scaled, bias = _terms(x, **options)
    rounded = 3 * (np.abs(scaled) + np.abs(bias)) if options else 0
    drift = np.where(y > 0, np.abs(_shifted(x, axis, sinks, **options)[0]) + rounded, 0)
    factor = sum_error(x.shape[axis]) + drift + (y * drift).sum(axis, keepdims=True)
    return factor * eps * y + underflow(eps)


def _logits(*shape: int, dtype: str | None = None) -> Data:
    return data(*shape, dtype=dtype, within=(-8, 8))


def _mask(*shape: int, dtype: str = "float32") -> Data:
    def values(rng: Random, shape: tuple[int, ...]) -> Array:
        mask = np.where(rng.random(shape) < 0.3, -np.inf, rng.normal(size=shape))
        return np.where(rng.random((*shape[:-1], 1)) < 0.2 * (mask.ndim > 1), -np.inf, mask)

    return data(*shape, dtype=dtype, values=values)


def _spiked(rng: Random, shape: tuple[int, ...]) -> Array:
    """Rows whose first and last elements dominate their sums, so that a kernel which skips either end fails."""
    x = rng.normal(size=shape)
    x[..., [0, -1]] = 14
    return x


_ROWS = [
    *(case(data(*shape)) for shape in ((1,), (3, 5), (2, 3, 67), (5, 128), (0, 4), (4, 0))),
    case(data(2, 9, 20), 1),
    case(data(3, 4), axis=0),
    case(data(3, 1025, within=(-200, 200))),
    *(case(literal(np.full(n, -np.inf))) for n in (127, 128)),
    case(data(2, 100_003, values=_spiked)).only("float32", "float16"),
    case(data(600_001, values=_spiked)).only("float32"),
]
_BAD_ROWS = [case(data()), case(data(2, 3), 2), case(data(3, dtype="int32")).raises(ArgumentTypeError)]


@op(
    reference=_reference,
    accuracy=Accuracy("min(8 + sqrt(n) / 2, 64) eps, plus the effect of rounding each logit, or 2^-125", slack=_slack),
    ggml=("SOFT_MAX",),
    cases=[
        *_ROWS,
        case(_logits(3, 37), scale=-0.3),
        *(case(_logits(2, 7, 37), mask=_mask(7, 37, dtype=dtype), scale=0.125) for dtype in _MASKS),
        case(_logits(4, 6, 3, 16), mask=_mask(2, 3, 1, 16)),
        case(_logits(5, 9), mask=_mask(5, 1)),
        case(_logits(2, 6, 4, 19), mask=_mask(4, 19, dtype="float16"), max_bias=8.0),
        case(_logits(3, 19), mask=_mask(19), max_bias=3.0, sinks=_logits(1)),
        case(_logits(2, 5, 4, 33), mask=_mask(4, 33), sinks=_logits(5, dtype="float32")),
        case(_logits(3, 2, 8), sinks=literal([-np.inf, 100, 0])),
        case(_logits(3, 10, 9), -2, mask=_mask(10, 9), max_bias=2.0, sinks=_logits(3)),
        case(_logits(12, 2, 3), 0, mask=_mask(4, 2, 3), max_bias=2.0),
        case(_logits(2, 1, 600_001), mask=_mask(600_001, dtype="float16"), sinks=_logits(2)).only("float32"),
        case(_logits(2, 300, 1024), mask=_mask(300, 1024), scale=0.5).only("float32"),
        case(_logits(0, 2, 3), mask=_mask(0, 2, 3), max_bias=1.0, sinks=_logits(0)),
    ],
    rejects=[
        *_BAD_ROWS,
        case(data(4, 6), mask=_mask(4, 3)),
        case(data(4, 6), mask=_mask(2, 6)),
        case(data(4, 2, 6), mask=_mask(3, 2, 6)),
        case(data(6), mask=_mask(1, 6)),
        case(data(4, 6), max_bias=8.0),
        case(data(3, 2, 6), sinks=data(2)),
        case(data(3, 2, 6), 0, sinks=data(3)),
        *(case(data(6), mask=data(6, dtype=dtype)).raises(ArgumentTypeError) for dtype in ("bool", "int32")),
    ],
)
def softmax(
    x: Tensor,
    axis: int = -1,
    *,
    scale: float = 1.0,
    mask: Tensor | None = None,
    max_bias: float = 0.0,
    sinks: Tensor | None = None,
) -> Tensor:
    """`exp(z) / sum(exp(z))` along an axis, where `z = scale * x + slope * mask`. A row of -inf gives zeros.

    The last two extents of the mask equal those of `x` or are 1. Each earlier one divides that of `x`, and repeats.
    Heads are axis -3, and below rank 3 there is one. A `max_bias` above 0 gives each head its ALiBi slope, which is
    otherwise 1. `sinks` holds one more logit for each head, which takes part in the sum alone.
    """
    dtype = accept("x", x, FLOATS, 1)
    axis = axis_of(axis, x.ndim)
    heads = x.shape[-3] if x.ndim > 2 else 1
    require(isfinite(real("scale", scale)), f"scale is {scale}, and must be finite")
    require(0 <= real("max_bias", max_bias) <= 100, f"max_bias is {max_bias}, and must be from 0 to 100")
    require(max_bias == 0 or mask is not None, f"max_bias {max_bias} needs a mask")

    def spread(per_head: Tensor) -> Tensor:
        return axis_last(broadcast_to(per_head[:, None, None] if x.ndim > 2 else per_head, x.shape), axis)

    if sinks is not None:
        accept("sinks", sinks, FLOATS)
        require(sinks.shape == (heads,), f"sinks has shape {sinks.shape}, and must have {(heads,)}, one for each head")
        require(axis != x.ndim - 3, f"sinks belong to heads, and axis {axis} runs across the heads")
        sinks = spread(sinks)
    slopes = spread(from_host(alibi_slopes(heads, max_bias), arithmetic_type(dtype), x.device)) if max_bias else None
    mask = None if mask is None else axis_last(_broadcast_mask(mask, x.shape), axis)
    rows = axis_last(x, axis)
    repeats = () if mask is None else tuple(m != n for m, n in zip(mask.shape, rows.shape))
    operands = (None if scale == 1 else primitives.number(scale, dtype), mask, repeats, slopes, sinks)
    return axis_back(primitives.rows(_softmax, rows, *operands, dtype=dtype, reductions=2, keep=True), axis)


def _log_reference(x: Array, axis: int = -1) -> Any:
    z = _shifted(x, axis)[0]
    total = np.exp(z).sum(axis, keepdims=True)
    return z - np.log(np.where(total == 0, 1, total))


def log_probabilities(row: Row, x: Source, masked: float = 0.0) -> Term:
    """`masked` is subtracted from a row of -inf."""

    def logit(at: At) -> Value:
        return ir.cast(x[at], arithmetic_type(x.dtype))

    row_max = _row_max(row, logit)

    def terms(at: At) -> tuple[Value, Value]:
        """The largest logits give ones, which are summed apart: beside them, a small sum of the rest would be lost."""
        z = logit(at) - row_max
        return ir.cast(z == 0.0, z.dtype), ir.where(z == 0.0, 0.0, quick.exp_nonpositive(z))

    ones, rest = row.reduce(terms, lambda a, b: (a[0] + b[0], a[1] + b[1]), (0, 0))
    log_total = ir.where(ones + rest == 0.0, masked, math.log1p(ones - 1.0 + rest))
    return lambda at: (logit(at) - row_max) - log_total


@op(
    reference=_log_reference,
    accuracy=Accuracy(
        "4 ULP, plus min(8 + sqrt(n) / 2, 64) eps", 4, lambda eps, x, axis=-1: sum_error(x.shape[axis]) * eps
    ),
    cases=_ROWS,
    rejects=_BAD_ROWS,
)
def log_softmax(x: Tensor, axis: int = -1) -> Tensor:
    """The logarithm of `softmax`, finite even where that underflows. A row of -inf stays as it is."""
    dtype = accept("x", x, FLOATS, 1)
    axis = axis_of(axis, x.ndim)
    return axis_back(primitives.rows(log_probabilities, axis_last(x, axis), dtype=dtype, reductions=2, keep=True), axis)
