"""The gradients of some operators, and a loss. They are ordinary operators: nothing is differentiated for you."""

from collections.abc import Sequence
from math import inf, isfinite, prod
from typing import Any

import numpy as np

from opwright import ir
from opwright.compiler import primitives
from opwright.errors import ArgumentTypeError
from opwright.ir import DType, Value, math
from opwright.ir.types import arithmetic_type
from opwright.kernels.core.sources import At, Source
from opwright.kernels.reduce.row import Row, Term
from opwright.ops.creation import full
from opwright.ops.definition import FLOATS, Accuracy, Array, Data, Random, case, data, literal, op, ordinary, underflow
from opwright.ops.helpers.pointwise import apply, binary, floating
from opwright.ops.helpers.rules import accept, axis_back, axis_last, axis_of, extents, real, require, result_type
from opwright.ops.reductions import mean, sum_error
from opwright.schedules.tiling import sum_of_tiles
from opwright.tensors.dtypes import promote
from opwright.tensors.tensor import Tensor, TensorLike


def _same_shape(**tensors: Tensor) -> DType:
    """The promoted dtype of two float tensors of rows, which have one shape."""
    dtype = promote([accept(name, x, FLOATS, 1) for name, x in tensors.items()])
    (first, a), (second, b) = tensors.items()
    require(a.shape == b.shape, f"{first} has shape {a.shape} and {second} {b.shape}, which must be equal")
    return dtype


def _widened(x: Source, wide: DType) -> Term:
    return lambda at: ir.cast(x[at], wide)


def _silu_terms(x: Array) -> tuple[Any, Any]:
    up, down = (1 / (1 + np.exp(sign * np.asarray(x, float))) for sign in (-1, 1))
    return up, np.where(np.isinf(x), 0, x * up * down)


def _silu_back(grad: Value, x: Value) -> Value:
    small = math.exp_nonpositive(-abs(x))
    large = 1.0 / (small + 1.0)
    bend = ir.where(small == 0.0, 0.0, x * small * large * large)
    return grad * (ir.where(x < 0.0, small * large, large) + bend)


@binary(
    lambda grad, x: grad * np.add(*_silu_terms(x)),
    Accuracy(
        "12 eps of the sum of the two terms' magnitudes, or 2^-118 |grad|",
        slack=lambda eps, grad, x: np.abs(grad) * (12 * eps * np.abs(_silu_terms(x)).sum(0) + 128 * underflow(eps)),
    ),
    "SILU_BACK",
    cases=[case(ordinary(1021), data(1021, within=(-110, 110)))],
)
def silu_back(grad: TensorLike, x: TensorLike) -> Tensor:
    """The gradient of `silu` at `x`: `grad * (s + x * s * (1 - s))`, where `s = sigmoid(x)`."""
    return floating(_silu_back, grad=grad, x=x)


def _softmax_back(row: Row, grad: Source, y: Source, scale: Source) -> Term:
    upstream = _widened(grad, scale.dtype)
    weight = _widened(y, scale.dtype)
    total = row.sum(lambda at: upstream(at) * weight(at))
    return lambda at: (upstream(at) - total) * weight(at) * scale[()]


def _softmax_slack(eps: float, grad: Array, y: Array, axis: int = -1, *, scale: float = 1.0) -> Any:
    total = np.abs(grad * y).sum(axis, keepdims=True)
    return eps * np.abs(scale * y) * (4 * np.abs(grad) + (4 + sum_error(y.shape[axis])) * total)


def _probabilities(*shape: int) -> Data:
    return data(*shape, within=(0, 2 / shape[-1]))


@op(
    reference=lambda grad, y, axis=-1, scale=1.0: scale * y * (grad - (grad * y).sum(axis, keepdims=True)),
    accuracy=Accuracy(
        "|scale y| times: 4 eps of |grad|, plus min(12 + sqrt(n) / 2, 68) eps of sum |grad y|", slack=_softmax_slack
    ),
    ggml=("SOFT_MAX_BACK",),
    cases=[
        case(ordinary(2, 3, 67), _probabilities(2, 3, 67)),
        case(ordinary(5, 8), _probabilities(5, 8), 0, scale=-0.3),
        case(ordinary(600_001), _probabilities(600_001)).only("float32"),
    ],
    rejects=[
        case(data(2, 3), data(3)),
        case(data(3), data(3), scale=inf),
        case(data(3), data(3, dtype="int32")).raises(ArgumentTypeError),
    ],
)
def softmax_back(grad: Tensor, y: Tensor, axis: int = -1, *, scale: float = 1.0) -> Tensor:
    """The gradient for `x` of `y = softmax(x, axis, scale=scale)`, whatever its mask and sinks.

    It is `scale * y * (grad - sum(grad * y))`.
    """
    dtype = _same_shape(grad=grad, y=y)
    axis = axis_of(axis, y.ndim)
    require(isfinite(real("scale", scale)), f"scale is {scale}, and must be finite")
    operands = (axis_last(grad, axis), axis_last(y, axis), primitives.number(scale, dtype))
    return axis_back(primitives.rows(_softmax_back, *operands, dtype=dtype, reductions=1, keep=True), axis)


def _rms_back(row: Row, grad: Source, x: Source, eps: Source) -> Term:
    upstream = _widened(grad, eps.dtype)
    value = _widened(x, eps.dtype)
    squares, products = row.reduce(
        lambda at: (value(at) * value(at), value(at) * upstream(at)), lambda a, b: (a[0] + b[0], a[1] + b[1]), (0, 0)
    )
    power = squares / row.size + eps[()]
    along = products / row.size / power
    scale = math.rsqrt(power)
    return lambda at: (upstream(at) - value(at) * along) * scale


def _rms_terms(grad: Array, x: Array, eps: float = 1e-6) -> tuple[Any, Any]:
    root = np.sqrt(np.square(x).sum(-1, keepdims=True) / x.shape[-1] + eps)
    return grad / root, x * (x * grad).sum(-1, keepdims=True) / x.shape[-1] / root**3


def _rms_slack(unit: float, grad: Array, x: Array, eps: float = 1e-6) -> Any:
    direct, along = _rms_terms(np.abs(grad), np.abs(x), eps)
    return sum_error(x.shape[-1]) * unit * (direct + 3 * along)


@op(
    reference=lambda *args, **kwargs: np.subtract(*_rms_terms(*args, **kwargs)),
    accuracy=Accuracy("min(8 + sqrt(n) / 2, 64) eps of (|grad| + 3 |x| mean |x grad| / r^2) / r", slack=_rms_slack),
    ggml=("RMS_NORM_BACK",),
    cases=[
        case(ordinary(2, 3, 67), ordinary(2, 3, 67)),
        case(ordinary(5, 8), data(5, 8, within=(-0.1, 0.1)), eps=1e-2),
        case(ordinary(600_001), ordinary(600_001)).only("float32"),
    ],
    rejects=[case(data(), data()), case(data(2, 3), data(3)), case(data(3), data(3), -1.0)],
)
def rms_norm_back(grad: Tensor, x: Tensor, eps: float = 1e-6) -> Tensor:
    """The gradient for `x` of `rms_norm(x, eps=eps)`. If that had a weight, pass `grad * weight`.

    It is `(grad - x * mean(x * grad) / r^2) / r`, where `r^2 = mean(x^2) + eps`.
    """
    dtype = _same_shape(grad=grad, x=x)
    require(0 <= real("eps", eps) < inf, f"eps is {eps}, and must be finite and not negative")
    return primitives.rows(_rms_back, grad, x, primitives.number(eps, dtype), dtype=dtype, reductions=1, keep=True)


def _tiles(grad: Array, shape: Any) -> tuple[Array, tuple[int, ...]]:
    """For references: `grad` with each axis split into (tile, position), and which of the new axes count tiles."""
    shape = (1,) * (grad.ndim - len(shape)) + tuple(shape)
    split = [extent for whole, n in zip(grad.shape, shape) for extent in (whole // max(n, 1), n)]
    return grad.reshape(split), tuple(range(0, len(split), 2))


def _tile_reference(grad: Array, shape: Any) -> Any:
    return np.sum(*_tiles(grad, shape)).reshape(shape)


def _tile_slack(eps: float, grad: Array, shape: Any) -> Any:
    return sum_error(grad.size // max(prod(shape), 1)) * eps * _tile_reference(np.abs(grad), shape)


@op(
    reference=_tile_reference,
    accuracy=Accuracy("min(8 + sqrt(n) / 2, 64) eps of the sum of the terms' magnitudes", slack=_tile_slack),
    ggml=("REPEAT_BACK",),
    cases=[
        case(ordinary(4, 3, 74), (2, 3, 37)),
        case(ordinary(70, 6, 32), (3, 16)),
        case(ordinary(6, 40), (3, 1)),
        case(ordinary(0, 4), (2, 2)),
    ],
    rejects=[case(data(4), (3,)), case(data(4), (1, 4)), case(data(4), (0,)), case(data(4), (-2,))],
)
def tile_back(grad: Tensor, shape: int | Sequence[int]) -> Tensor:
    """The gradient of `tile`, and of broadcasting, for a tensor of this shape: the sum of the tiles of `grad`."""
    dtype = accept("grad", grad, FLOATS)
    wanted = extents("shape", shape)
    full_shape = (1,) * (grad.ndim - len(wanted)) + wanted
    fits = len(full_shape) == grad.ndim and all(m == n or (n and m % n == 0) for m, n in zip(grad.shape, full_shape))
    require(fits, f"shape is {wanted}, and each extent must divide that of grad, which has {grad.shape}")
    if grad.size == 0:
        return full(wanted, 0, dtype=dtype, device=grad.device)
    return sum_of_tiles(grad, full_shape, dtype).reshape(wanted)


def _shifted(row: Row, logits: Source, wide: DType) -> Term:
    """The logits less their largest. A row of -inf stays as it is."""
    logit = _widened(logits, wide)
    row_max = row.max(logit)
    return lambda at: logit(at) - ir.where(row_max == -inf, 0.0, row_max)


def _row_loss(row: Row, logits: Source, labels: Source, wide: DType) -> Value:
    z = _shifted(row, logits, wide)
    label = _widened(labels, wide)

    def terms(at: At) -> Sequence[Value]:
        return math.exp_nonpositive(z(at)), label(at), ir.where(label(at) == 0.0, 0.0, label(at) * z(at))

    total, mass, weighted = row.reduce(terms, lambda a, b: [x + y for x, y in zip(a, b)], (0, 0, 0))
    return mass * ir.where(total == 0.0, 0.0, math.log(total)) - weighted


def _log_probabilities(logits: Array) -> Any:
    total = np.logaddexp.reduce(logits - _largest(logits), -1, keepdims=True)
    return logits - _largest(logits) - np.where(np.isneginf(total), 0, total)


def _largest(logits: Array) -> Any:
    return np.nan_to_num(logits.max(-1, keepdims=True, initial=-np.inf), neginf=0)


def _loss_reference(logits: Array, labels: Array) -> Any:
    return -np.where(labels == 0, 0, labels * _log_probabilities(logits)).sum() / np.float64(prod(logits.shape[:-1]))


def _loss_slack(eps: float, logits: Array, labels: Array) -> Any:
    rows = prod(logits.shape[:-1])
    sizes = np.abs(labels)
    factor = 4 + sum_error(logits.shape[-1]) + sum_error(rows)
    return factor * eps * (_loss_reference(logits, sizes) + sizes.sum() / np.float64(rows))


def _logits(*shape: int) -> Data:
    return data(*shape, within=(-8, 8))


def _spiked(rng: Random, shape: tuple[int, ...]) -> Array:
    """Rows whose first and last elements dominate their sums, so that a kernel which skips either end fails."""
    x = rng.uniform(0, 2**-14, shape)
    x[..., [0, -1]] = 14
    return x


_LOSSES = [
    case(_logits(2, 3, 67), _probabilities(2, 3, 67)),
    case(literal([[0, -inf, 1, 200], [-inf] * 4, [3, 2, -300, 0]]), literal([[0.5, 0, 0, 0.5], [0] * 4, [0, 0, 1, 0]])),
    case(data(600_001, values=_spiked), data(600_001, values=_spiked)).only("float32"),
]
_BAD_LOSSES = [
    case(data(2, 3), data(3)),
    case(data(2, 0), data(2, 0)),
    case(data(2, 3), data(2, 3, dtype="int32")).raises(ArgumentTypeError),
]


def _loss_type(logits: Tensor, labels: Tensor) -> DType:
    dtype = _same_shape(logits=logits, labels=labels)
    require(logits.shape[-1] > 0, f"logits has shape {logits.shape}, and needs a class on its last axis")
    return dtype


@op(
    reference=_loss_reference,
    accuracy=Accuracy(
        "4 eps and the bounds of the two sums, of the mean over rows of sum(|labels| (1 - log_softmax))",
        slack=_loss_slack,
    ),
    ggml=("CROSS_ENTROPY_LOSS",),
    cases=_LOSSES,
    rejects=_BAD_LOSSES,
)
def cross_entropy_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """The mean over rows of `-sum(labels * log_softmax(logits))`. `labels` holds a probability for each logit.

    A label of 0 adds nothing, even where its logit is -inf.
    """
    dtype = _loss_type(logits, labels)
    wide = arithmetic_type(dtype)
    loss = mean(primitives.rows(_row_loss, logits, labels, wide, dtype=wide, reductions=2, keep=False))
    return loss if dtype is wide else primitives.convert(loss, dtype)


def _loss_back(row: Row, logits: Source, labels: Source, factor: Source) -> Term:
    z = _shifted(row, logits, factor.dtype)
    weight = row.keep(lambda at: math.exp_nonpositive(z(at)))
    total = row.sum(weight)
    reciprocal = ir.where(total == 0.0, 0.0, 1.0 / total)
    return lambda at: (weight(at) * reciprocal - labels[at]) * factor[()]


def _loss_back_reference(grad: Any, logits: Array, labels: Array) -> Any:
    return (np.exp(_log_probabilities(logits)) - labels) * grad / prod(logits.shape[:-1])


def _loss_back_slack(eps: float, grad: Any, logits: Array, labels: Array) -> Any:
    probabilities = np.exp(_log_probabilities(logits))
    drift = np.where(probabilities > 0, _largest(logits) - logits, 0)
    factor = 4 + sum_error(logits.shape[-1]) + drift + (probabilities * drift).sum(-1, keepdims=True)
    return (
        (eps * (factor * probabilities + 4 * np.abs(labels)) + underflow(eps)) * np.abs(grad) / prod(logits.shape[:-1])
    )


@op(
    reference=_loss_back_reference,
    accuracy=Accuracy("|grad| / rows times: the bound of softmax, plus 4 eps of each term", slack=_loss_back_slack),
    ggml=("CROSS_ENTROPY_LOSS_BACK",),
    cases=[each._replace(args=(grad, *each.args)) for grad, each in zip((ordinary(), 1.0, -0.3), _LOSSES)],
    rejects=[*(each._replace(args=(1.0, *each.args)) for each in _BAD_LOSSES), case(data(2), data(2), data(2))],
)
def cross_entropy_loss_back(grad: TensorLike, logits: Tensor, labels: Tensor) -> Tensor:
    """The gradient of `cross_entropy_loss` for `logits`, where each row of `labels` sums to 1.

    It is `grad * (softmax(logits) - labels) / rows`. `grad` is a number, or a tensor with no axes.
    """
    dtype = _loss_type(logits, labels)
    rows = prod(logits.shape[:-1])
    result_type(FLOATS, grad=grad)
    factor: Any
    if isinstance(grad, Tensor):
        require(grad.ndim == 0, f"grad has shape {grad.shape}, and must have no axes")
        factor = apply(lambda grad, rows: grad / rows, arithmetic_type(dtype), grad, rows)
    else:
        factor = primitives.number(real("grad", grad) / max(rows, 1), dtype)
    return primitives.rows(_loss_back, logits, labels, factor, dtype=dtype, reductions=2, keep=True)
