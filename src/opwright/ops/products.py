"""Matrix multiplication."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np

from opwright import ir
from opwright.compiler import primitives
from opwright.errors import ArgumentTypeError
from opwright.ir import DType, Value
from opwright.ir.types import arithmetic_type
from opwright.ops.definition import (
    EXACT,
    FLOATS,
    NUMBERS,
    Accuracy,
    Array,
    Case,
    Data,
    Dequantized,
    Fast,
    Random,
    case,
    data,
    float_limits,
    op,
    ordinary,
)
from opwright.ops.helpers.rules import accept, broadcast_shapes, require
from opwright.quant.formats import FORMATS, IMPORTED, UNIT, Format
from opwright.quant.samples import COMMON, IMPORTED_KINDS, exact_blocks
from opwright.tensors.dtypes import promote
from opwright.tensors.tensor import Tensor, broadcast_to

_NARROW_FLOATS = ("float32", "float16", "bfloat16")
#: (M, K) of an 8B model's layers. A GPU takes its GEMV kernel for 1 row, a GEMM kernel for 20, and either for 8.
REAL_SIZES = [(rows, depth) for depth in (4096, 14336) for rows in (1, 8, 20)]
#: A correct result exceeds the norm-wise bound with a probability below exp(-_TAIL), which is 2e-9.
_TAIL = 20


def _matmul(x: Tensor, w: Tensor, dtype: DType) -> Tensor:
    if x.shape[-1] == 0:
        return primitives.indexed(lambda at: 0, (*x.shape[:-1], w.shape[-2]), dtype=dtype, device=x.device)
    return primitives.matmul(x, w, dtype)


def precisely(product: Callable[[Any, Any], Any], a: Array, b: Array) -> Any:
    """A reference's matmul. Float64 inputs get long doubles, or it would round as much as the result that it judges."""
    a, b = np.asarray(a), np.asarray(b)
    if any(x.dtype == np.float64 and not np.array_equal(x, x.astype(np.float32), equal_nan=True) for x in (a, b)):
        return product(a.astype(np.longdouble), b.astype(np.longdouble)).astype(np.float64)
    return product(a, b)


def sum_slack(eps: float, sizes: Array, terms: int) -> Any:
    """The bound of a sum of products, given the sum of their magnitudes."""
    limits = float_limits(eps)
    return np.where(sizes > limits.max, np.inf, (8 + 2 * np.sqrt(terms)) * eps * sizes + terms * float(limits.tiny))


SUM_TEXT = "(8 + 2 sqrt(terms)) eps of the sum of the terms' magnitudes, unless that overflows; a term may underflow"
#: The unit roundoff of each 16-bit dtype.
ROUNDOFF = {"float16": 2.0**-11, "bfloat16": 2.0**-8}


def largest_finite(x: Array) -> float:
    return float(np.abs(x[np.isfinite(x)]).max(initial=0))


def fast_sum(product: Callable[..., Any]) -> Fast:
    """The fast mode's bound of `product(a, b, ...)`, which is a sum of products of the first two tensors."""

    def slack(dtypes: Sequence[str], a: Array, b: Array, *args: Any, **options: Any) -> Any:
        halves = set(dtypes[:2]) & set(ROUNDOFF)
        if set(dtypes[:2]) == {"float32"}:
            pairs = (np.abs(a), np.full_like(b, 2.0**-126)), (np.full_like(a, 2.0**-126), np.abs(b))
            return sum(product(*pair, *args, **options) for pair in pairs)
        if len(halves) != 1 or not set(dtypes[:2]) <= {*halves, "float32"}:
            return 0.0
        a, b = np.abs(a), np.abs(b)
        sizes = product(a, b, *args, **options)
        terms = product(np.ones_like(a), np.ones_like(b), *args, **options)
        if "float32" not in dtypes[:2]:
            return terms * 2.0**-25 * sizes
        (half,) = halves
        floor = 2.0**-39 * largest_finite((a, b)[dtypes[0] == half]) + 2.0**-126
        floors = (a, np.full_like(b, floor)) if dtypes[0] == half else (np.full_like(a, floor), b)
        return (terms * 2.0**-25 + ROUNDOFF[half]) * sizes + product(*floors, *args, **options)

    return Fast(
        "a sum with a 16-bit operand adds terms / 2 eps of those magnitudes. A float32 operand beside it is rounded to"
        " its precision, and may be off by 2^-39 of its largest element. Of two float32 operands,"
        " subnormals may count as zero",
        slack,
    )


@op(
    reference=partial(precisely, np.matmul),
    accuracy=Accuracy(
        SUM_TEXT,
        slack=lambda eps, a, b: sum_slack(eps, np.abs(a) @ np.abs(b), a.shape[-1]),
        fast=fast_sum(np.matmul),
    ),
    dtypes=NUMBERS,
    ggml=("MUL_MAT",),
    cases=[
        case(data(5, 7), data(7, 3)),
        case(data(1, 100), data(100, 37)),
        case(data(37, 100), data(100)),
        case(data(19), data(19)),
        case(data(40), data(2, 40, 9)),
        case(data(2, 1, 13, 9), data(3, 9, 20)),
        case(data(3, 4, 50), data(50, 33)),
        case(data(150, 420), data(420, 140)).only("float32", "float16", "bfloat16", "int32"),
        case(data(2, 70, 72), data(2, 72, 150)).only("float16"),
        case(data(2, 67, 131), data(131, 45)).only("float16", "bfloat16"),
        case(data(20, 776, dtype="float32"), data(776, 24)).only("float16", "bfloat16"),
        case(data(24, 200), data(200, 40, dtype="float32")).only("float16", "bfloat16"),
        case(data(640, 512, dtype="float32"), data(512, 640)).only("float32", "bfloat16"),
        case(data(1, 70000), data(70000, 1)).only("float32"),
        case(data(6, 32, dtype="float16"), data(32, 8, dtype="float32")),
        case(data(3, 0), data(0, 4)),
        case(data(0, 3), data(3, 4)),
        case(data(32, 8192, within=(0, 1)), data(8192, 32, within=(0, 1))).only("float16"),  # all terms positive
    ],
    rejects=[
        case(data(2, 3), data(4, 5)),
        case(data(), data(3)),
        case(data(2, 2, 3), data(3, 3, 4)),
        case(data(2, 2, dtype="bool"), data(2, 2)).raises(ArgumentTypeError),
    ],
)
def matmul(a: Tensor, b: Tensor) -> Tensor:
    """NumPy's matrix product, with broadcast batches. It accumulates in 32 bits or more."""
    dtype = promote([accept("a", a, NUMBERS, 1), accept("b", b, NUMBERS, 1)])
    w = b[None] if b.ndim == 1 else b.transpose(*range(b.ndim - 2), -1, -2)
    require(a.shape[-1] == w.shape[-1], f"the inner extents of shapes {a.shape} and {b.shape} differ")
    x = a
    if w.ndim > 2:
        x = a[None] if a.ndim == 1 else a
        batch = broadcast_shapes(x.shape[:-2], w.shape[:-2])
        x, w = (broadcast_to(side, (*batch, *side.shape[-2:])) for side in (x, w))
    out = _matmul(x, w, dtype)
    return out[..., 0] if b.ndim == 1 else out[..., 0, :] if a.ndim == 1 and b.ndim > 2 else out


def _linear_reference(x: Array, w: Array, bias: Array | None = None) -> Any:
    return precisely(np.matmul, x, w.T) + (0 if bias is None else bias)


def _accumulation_slack(eps: float, x: Array, w: Array, bias: Array | None) -> Any:
    sizes = np.abs(x) @ np.abs(np.asarray(w)).T
    return sum_slack(eps, sizes, x.shape[-1]) + (0 if bias is None else 2 * eps * np.abs(bias))


def _steps(x: Array) -> Any:
    """For each activation, the step of its 8-bit code: 1/127 of the largest magnitude in its block."""
    return np.abs(x).reshape(*x.shape[:-1], -1, UNIT).max(-1).repeat(UNIT, -1) / 127


def linear_slack(eps: float, x: Array, w: Array, bias: Array | None = None) -> Any:
    slack = _accumulation_slack(eps, x, w, bias)
    if isinstance(w, Dequantized) and x.size:
        slack = slack + (_steps(x) / 2 + np.abs(x) / 1024 + 2.0**-120) @ np.abs(np.asarray(w)).T
    return slack


def _quantization_noise(x: Array, w: Array) -> Any:
    """Allowances whose norm bounds the error that rounding the rows of `x` to 8 bits leaves in `x @ w.T`.

    Each activation's error is independent and uniform within half a step, so its variance is step^2 / 12. With C the
    covariance of the outputs' errors, their norm exceeds sqrt(trace C) + sqrt(2 t |C|) with probability below exp(-t).
    """
    variances = _steps(x) ** 2 / 12
    deviations = np.sqrt(variances @ (w**2).T)
    if not 0 < (total := np.linalg.norm(deviations)) < np.inf:
        return deviations
    scaled = w * np.sqrt(variances.max(0))
    repeats = max(Counter(row.tobytes() for row in x).values())  # equal rows have equal errors
    spectral_norm = repeats * np.linalg.eigvalsh(scaled @ scaled.T)[-1]
    return deviations * (1 + np.sqrt(2 * _TAIL * spectral_norm) / total)


def linear_norm(eps: float, x: Array, w: Array, bias: Array | None = None) -> Any:
    """Tensor cores round both operands to f16 instead. That noise is under a fifth of the 8-bit noise, except that
    equal activations all round the same way, which scales the result by up to 1 + 2^-11.
    """
    if not isinstance(w, Dequantized) or x.size == 0:
        return np.inf
    w = np.asarray(w)
    noise = _quantization_noise(x.reshape(-1, x.shape[-1]), w).reshape(*x.shape[:-1], -1)
    return noise + 2.0**-11 * np.abs(x @ w.T) + _accumulation_slack(max(eps, 2.0**-24), x, w, bias)


def _whole_activations(rng: Random, shape: tuple[int, ...]) -> Array:
    x = rng.integers(-127, 128, shape)
    x[..., ::UNIT] = 127
    return x


def _small_activations(rng: Random, shape: tuple[int, ...]) -> Array:
    """Integers from -3 to 3, and one ±127 in each block, which makes the step of its 8-bit codes 1."""
    blocks = rng.integers(-3, 4, shape).reshape(-1, UNIT)
    blocks[np.arange(len(blocks)), rng.integers(UNIT, size=len(blocks))] = rng.choice([-127, 127], len(blocks))
    return blocks.reshape(shape)


def distinct_activations(*shape: int) -> Data:
    """Normal values that the runner never broadcasts, since equal rows would loosen the norm-wise bound."""
    return data(*shape, dtype="float32", values=lambda rng, shape: rng.normal(size=shape))


def exact_activations(*shape: int) -> Data:
    """Activations that are exact in 8 bits and in f16. With `exact_weights` and K up to 14,336, the positive terms and
    the negative terms each sum to less than 2^24. So no accumulator rounds, in any order or rounding mode.
    """
    return data(*shape, dtype="float32", values=_small_activations)


def exact_weights(*shape: int, dtype: str) -> Data:
    """Weights that are integers of at most 11 bits, in a plain dtype or a common quantised one."""
    if dtype in FORMATS:
        return data(*shape, dtype=dtype, values=_whole_blocks(FORMATS[dtype], None))
    return data(*shape, dtype=dtype, values=lambda rng, shape: rng.integers(-63, 64, shape))


def _whole_blocks(form: Format, fill: int | None) -> Callable[[Random, tuple[int, ...]], Array]:
    """Blocks whose weights have at most 11 bits, with random codes or with every code byte `fill`."""

    def blocks(rng: Random, shape: tuple[int, ...]) -> Array:
        size = (int(np.prod(shape)) // form.block, form.bytes)
        raw = rng.integers(0, 256, size, np.uint8) if fill is None else np.full(size, fill, np.uint8)
        return exact_blocks(form, raw, rng)

    return blocks


def _quantized_cases(form: Format) -> list[Case]:
    depth = 3 * form.block
    name = form.name
    if name not in COMMON:  # all formats share their templates, so one case for each template is enough
        w = data(20, depth, dtype=name, values=_whole_blocks(form, None))
        return [
            case(ordinary(depth), data(37, depth, dtype=name)).only("float32"),
            case(data(20, depth, dtype="float32", values=_whole_activations), w).judged(EXACT_SUM),
        ]
    cases = [
        case(ordinary(depth), data(37, depth, dtype=name)),
        case(ordinary(2, 3, 512), data(48, 512, dtype=name), data(48)),
        case(ordinary(70, depth), data(130, depth, dtype=name)),
    ]
    for rows, fill in ((1, None), (20, None), (1, 0xFF), (20, 0x80), (1, 0x7F), (20, 0)):
        largest = (lambda rng, shape: np.full(shape, 127)) if fill is not None else _whole_activations
        extent = form.block if fill is not None else depth  # keeps the accumulators below 2^24
        w = data(20, extent, dtype=name, values=_whole_blocks(form, fill))
        cases.append(case(data(rows, extent, dtype="float32", values=largest), w).judged(EXACT_SUM))
    return [each.only(*_NARROW_FLOATS) for each in cases]


def _imported_cases(form: Format) -> list[Case]:
    """Their float32 factors take a path of their own in each template, so a prompt's GEMM gets a case too."""
    depth = 3 * form.block
    return [*_quantized_cases(form), case(ordinary(140, depth), data(130, depth, dtype=form.name)).only("float32")]


#: Exact, but for the sign of a sum that is zero.
EXACT_SUM = Accuracy(EXACT.text, slack=lambda eps, *args: 0.0)


def _real_size_cases() -> list[Case]:
    """Exact cases show any lost or misplaced term. Random ones show rounding that is worse than it should be."""
    exact = [
        case(exact_activations(rows, depth), exact_weights(20, depth, dtype=dtype)).judged(EXACT_SUM)
        for sizes, dtypes in ((REAL_SIZES, cycle(COMMON)), (REAL_SIZES[1::2], ("float16", "bfloat16", "float32")))
        for (rows, depth), dtype in zip(sizes, dtypes)
    ]
    # The norm-wise bound tightens with the number of outputs. These have enough to tell truncation from rounding.
    random = [
        case(distinct_activations(rows, 4096), data(outputs, 4096, dtype=dtype))
        for rows, outputs, dtype in ((1, 256, "q4_0"), (8, 96, "q6_k"), (20, 64, "q4_k"))
    ]
    return exact + random


def _add(total: Value, bias: Value) -> Value:
    return total + bias


@op(
    reference=_linear_reference,
    accuracy=Accuracy(
        f"{SUM_TEXT}. With quantised weights each activation may also be off by 1/254 of the largest in its block of"
        " 32, and each term by 2^-10. In norm, those errors add as independent roundings to nearest do",
        slack=linear_slack,
        norm=linear_norm,
        fast=fast_sum(lambda x, w, bias=None: x @ w.T),
    ),
    ggml=("MUL_MAT",),
    cases=[
        case(data(7), data(3, 7)),
        case(data(1, 576), data(50, 576), data(50)),
        case(data(2, 9, 40), data(33, 40), data(33)),
        case(data(40, 200, dtype="float32"), data(70, 200)),
        case(data(2, 0), data(3, 0), data(3)),
        case(data(0, 32), data(4, 32, dtype="q8_0")).only("float32"),
        case(ordinary(1, 14336), data(8, 14336, dtype="q4_k")).only("float32"),
        *(each for form in FORMATS.values() for each in _quantized_cases(form)),
        *_real_size_cases(),
        *(each for name in IMPORTED_KINDS for each in _imported_cases(IMPORTED[name])),
    ],
    rejects=[
        case(data(2, 3), data(4, 5)),
        case(data(3), data(3)),
        case(data(2, 3), data(4, 3), data(3)),
        case(data(2, 3, dtype="int32"), data(4, 3)).raises(ArgumentTypeError),
        case(data(2, 32, dtype="q8_0"), data(4, 32)).raises(ArgumentTypeError),
    ],
)
def linear(x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ w.T + bias`, where `w` is [outputs, inputs].

    If `w` is quantised the result has the dtype of `x`, and the activations may be rounded to 8 bits.
    Such a matmul accumulates in float32, even for float64.
    """
    dtype = accept("x", x, FLOATS, 1)
    weights = accept("w", w, (*FLOATS, *FORMATS))
    quantized = isinstance(w.dtype, Format)
    require(w.ndim == 2 and x.shape[-1] == w.shape[1], f"w has shape {w.shape}, and must be [outputs, {x.shape[-1]}]")
    if quantized and dtype is ir.f64:
        return primitives.convert(linear(primitives.convert(x, ir.f32), w, bias), dtype)
    dtype = dtype if quantized else promote([dtype, weights])
    if bias is None:
        return _matmul(x, w, dtype)
    accept("bias", bias, FLOATS)
    require(bias.shape == w.shape[:1], f"bias has shape {bias.shape}, and must have {w.shape[:1]}")
    return primitives.elementwise(_add, _matmul(x, w, arithmetic_type(dtype)), bias, dtype=dtype)
