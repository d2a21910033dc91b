"""Scaled dot-product attention, fused as in FlashAttention."""

from collections.abc import Callable, Sequence
from functools import wraps
from itertools import cycle
from typing import Any

import numpy as np

from opwright import ir
from opwright.compiler import primitives
from opwright.errors import ArgumentTypeError
from opwright.ir import DType, Value, math
from opwright.ir.types import arithmetic_type
from opwright.kernels.attention.paging import paged
from opwright.kernels.attention.problem import PLAIN_SCALES, scaled
from opwright.kernels.core.sources import At, Source, count_at
from opwright.ops.casting import dequantize
from opwright.ops.definition import FLOATS, Accuracy, Array, Case, Data, Fast, Random, case, data, literal, op, ordinary
from opwright.ops.helpers.rules import accept, as_indices, broadcast_shapes, flag, integer, real, require
from opwright.ops.products import REAL_SIZES, ROUNDOFF, distinct_activations, exact_weights, matmul
from opwright.ops.softmax import alibi_slopes, softmax
from opwright.quant.formats import FORMATS, Format
from opwright.tensors.dtypes import promote
from opwright.tensors.host import from_host
from opwright.tensors.tensor import Tensor, broadcast_to

MAX_DIM = 1024
MIN_BLOCK_SIZE = 16


def _gathering(function: Callable[..., Any]) -> Callable[..., Any]:
    """Lets a function whose last two arguments are k and v take a block table."""

    @wraps(function)
    def gathered(*args: Any, block_table: Any = None, block_size: int = 64, **options: Any) -> Any:
        if block_table is None:
            return function(*args, **options)
        blocks = np.clip(block_table, 0, args[-1].shape[-2] // block_size - 1).astype(np.int64)
        slots = blocks.repeat(block_size, -1) * block_size + np.tile(np.arange(block_size), blocks.shape[-1])
        return function(*args[:-2], *(np.moveaxis(np.asarray(x)[:, slots], 0, -3) for x in args[-2:]), **options)

    return gathered


def _logits(
    q: Array,
    k: Array,
    *,
    mask: Any = None,
    causal: bool = False,
    scale: Any = None,
    length: Any = None,
    window: Any = None,
    max_bias: float = 0.0,
    softcap: Any = None,
) -> Array:
    keys = np.repeat(k, q.shape[-3] // k.shape[-3], -3)
    z = q @ keys.swapaxes(-1, -2) * (q.shape[-1] ** -0.5 if scale is None else scale)
    if softcap is not None:
        z = softcap * np.tanh(z / softcap)
    if mask is not None:
        heads = np.arange(1, q.shape[-3] + 1)[:, None, None]
        power = 2 ** int(np.log2(max(q.shape[-3], 1)))
        slopes = np.exp2(-max_bias / power * np.where(heads <= power, heads, heads - power - 0.5))
        z = np.where(mask, z, -np.inf) if mask.dtype == bool else z + slopes * mask
    count = k.shape[-2] if length is None else np.asarray(length).astype(np.int64)
    count = np.reshape(count, () if np.size(count) == 1 else (*np.shape(count), 1, 1, 1))
    key = np.arange(k.shape[-2])
    positions = count - q.shape[-2] + np.arange(q.shape[-2])[:, None]
    seen = (key <= positions if causal else key < count) & (window is None or key > positions - window)
    return np.where(seen, z, -np.inf)


def _probabilities(q: Array, k: Array, *, sinks: Any = None, **options: Any) -> Any:
    z = _logits(q, np.asarray(k), **options)
    sink = -np.inf if sinks is None else sinks[:, None, None]
    top = np.maximum(z.max(-1, keepdims=True, initial=-1e300), sink)
    weights = np.exp(z - top)
    total = weights.sum(-1, keepdims=True) + np.exp(sink - top)
    return weights / np.where(total == 0, 1, total)


def _for_each_head(q: Array, v: Array) -> Array:
    return np.repeat(np.asarray(v), q.shape[-3] // v.shape[-3], -3)


@_gathering
def _reference(q: Array, k: Array, v: Array, **options: Any) -> Any:
    return _probabilities(q, k, **options) @ _for_each_head(q, v)


def _product_sizes(q: Array, k: Array, options: dict[str, Any]) -> Array:
    plain: dict[str, Any] = {"mask": None, "softcap": None, "scale": abs(options.get("scale") or 0) or None}
    return _logits(np.abs(q), np.abs(np.asarray(k)), **options | plain)


def _relative_error(eps: float, q: Array, k: Array, *, sinks: Any = None, **options: Any) -> Any:
    """Of one term of a query's sum. An absolute error in a logit is a relative error in its probability."""
    mask = options.get("mask")
    sizes = _product_sizes(q, k, options)
    if mask is not None and mask.dtype != bool:
        sizes = sizes + np.where(np.isfinite(mask), np.abs(mask), 0)
    largest = sizes.max(-1, keepdims=True, initial=0)
    if sinks is not None:
        largest = np.maximum(largest, np.where(np.isfinite(sinks), np.abs(sinks), 0)[:, None, None])
    return (16 + 2 * np.sqrt(k.shape[-2]) + 8 * largest) * eps


@_gathering
def _slack(eps: float, q: Array, k: Array, v: Array, **options: Any) -> Any:
    return _relative_error(eps, q, k, **options) * _reference(q, k, np.abs(v), **options)


@_gathering
def _norm(eps: float, q: Array, k: Array, v: Array, **options: Any) -> Any:
    """The terms' own errors are independent, so they add in quadrature. The denominator's error scales the result."""
    p, values = _probabilities(q, k, **options), _for_each_head(q, v)
    return _relative_error(eps, q, k, **options) * (np.sqrt(p**2 @ values**2) + np.abs(p @ values))


def _fast_errors(dtypes: Sequence[str], q: Array, k: Array, *, sinks: Any = None, **options: Any) -> tuple[Any, float]:
    """What the fast mode adds to a term's relative error: from roundings to 16 bits, and from the one accumulator."""
    quantized = [name in FORMATS for name in dtypes[1:3]]
    halves = {"float16" if rounded else name for name, rounded in zip(dtypes[1:3], quantized)}
    if len(halves) > 1 or (half := halves.pop()) not in ROUNDOFF:
        return 0.0, 0.0
    largest = _product_sizes(q, k, options).max(-1, keepdims=True, initial=0)
    in_logits = 2 * largest * ((dtypes[0] != half) + quantized[0])
    return np.expm1((1 + quantized[1] + in_logits) * ROUNDOFF[half]), k.shape[-2] * 2.0**-25


@_gathering
def _fast_slack(dtypes: Sequence[str], q: Array, k: Array, v: Array, **options: Any) -> Any:
    return sum(_fast_errors(dtypes, q, k, **options)) * _reference(q, k, np.abs(v), **options)


@_gathering
def _fast_norm(dtypes: Sequence[str], q: Array, k: Array, v: Array, **options: Any) -> Any:
    p, values = _probabilities(q, k, **options), _for_each_head(q, v)
    return sum(_fast_errors(dtypes, q, k, **options)) * (np.sqrt(p**2 @ values**2) + np.abs(p @ values))


def _selecting(rng: Random, shape: tuple[int, ...]) -> Any:
    """Queries with one element of ±1, which select the keys whose code there is extreme. The first selects all keys."""
    q = np.eye(shape[-1])[rng.integers(shape[-1], size=shape[:-1])] * rng.choice([-1, 1], (*shape[:-1], 1))
    q[0, 0] = 0
    return q


def _real_size_cases() -> list[Case]:
    """In the exact cases logits are multiples of 1,024 and values are integers. So every weight is 0 or 1, every sum is
    exact, and only the final division rounds.
    """
    exact = Accuracy("exact sums, then 2 ULP for the division", 2, slack=lambda eps, *args, **options: 2.0**-40)
    cases = []
    for (queries, keys), dtypes in zip(REAL_SIZES, cycle([("q8_0", "q4_0"), ("q4_0", "q8_0")])):
        dim = 64 if keys == 4096 else 32
        k, v = (exact_weights(1, keys, dim, dtype=dtype) for dtype in dtypes)
        q = data(2, queries, dim, dtype="float32", values=_selecting)
        cases.append(case(q, k, v, scale=1024.0).judged(exact))
    for queries in (1, 20):
        k, v = ordinary(1, 4096, 32, dtype="q8_0"), ordinary(1, 4096, 32, dtype="q4_0")
        cases.append(case(distinct_activations(2, queries, 32), k, v, scale=0.05, causal=True))
    return cases


def _paged_cases() -> list[Case]:
    """The table repeats blocks, and has entries on both sides of the pool."""

    def table(*shape: int) -> Data:
        return data(*shape, dtype="int32", within=(-1, 10))

    lengths = literal([150, 0, 64], "int32")
    k, v = ordinary(2, 256, 64), ordinary(2, 256, 32)
    packed = ordinary(2, 256, 32, dtype="q8_0")
    blocks = {"block_table": table(3, 5), "block_size": 32, "length": lengths, "causal": True}
    return [
        case(ordinary(3, 2, 18, 8), ordinary(3, 1, 150, 8), ordinary(3, 1, 150, 8), length=lengths, causal=True),
        case(ordinary(3, 4, 1, 64), k, v, **blocks),
        case(ordinary(3, 4, 20, 64), k, v, **blocks, window=50, sinks=data(4, within=(0, 9))),
        case(_faint(3, 2, 17, 32), packed, packed, **blocks, softcap=2.0, mask=data(17, 160, dtype="bool")).only(
            "float32", "float64"
        ),
        case(
            *(ordinary(2, 8, 1, 64), k, v),
            block_table=data(2, 70, dtype="uint32", within=(0, 18)),
            block_size=16,
            length=literal([1101, 17], "uint32"),
        ).only("float16"),
    ]


def _wide_head_cases() -> list[Case]:
    """Gemma's heads, and latent attention's, in decode and in prefill."""
    blocks = {"block_table": literal([[3, 0, 2, 1], [1, 2, 0, 0]], "int32"), "length": literal([250, 70], "int32")}
    gemma = ordinary(1, 256, 256), ordinary(1, 256, 256)
    latent = ordinary(1, 256, 576), ordinary(1, 256, 512)
    cases = [
        case(ordinary(2, 2, 1, 256), *gemma, **blocks, causal=True, window=100, softcap=5.0),
        case(ordinary(2, 16, 1, 576), *latent, **blocks, causal=True),
        case(ordinary(2, 2, 16, 576), *latent, **blocks, causal=True),
    ]
    return [each.only("float16") for each in cases]


def _faint(*shape: int) -> Data:
    """Small queries, which keep the logits moderate against random quantised keys."""
    return data(*shape, within=(-0.01, 0.01))


def _hiding(rng: Random, shape: tuple[int, ...]) -> Array:
    """A float mask that hides 30% of the keys, and all of them from the first query."""
    mask = np.where(rng.random(shape) < 0.3, -np.inf, rng.normal(size=shape))
    mask[..., 0, :] = -np.inf
    return mask


def _score(
    at: At, product: Value, scale: Value, cap: Source | None, mask: Source | None, slopes: Source | None
) -> Value:
    """The logit, given q . k. With a soft cap, `scale` is already divided by it."""
    logit = product * scale if cap is None else math.tanh(product * scale) * cap[()]
    if mask is None:
        return logit
    if mask.dtype is ir.boolean:
        return ir.where(mask[at], logit, -np.inf)
    return logit + (mask[at] if slopes is None else mask[at] * slopes[at[-3]])


def _gathered(pool: Tensor, table: Tensor, block_size: int) -> Tensor:
    """A copy of each sequence's keys or values."""

    def element(at: At, pool: Source, table: Source, block_size: Any) -> Value:
        return paged(pool, table, block_size)[at]

    shape = (*table.shape[:-1], pool.shape[0], table.shape[-1] * block_size, pool.shape[-1])
    return primitives.indexed(element, shape, pool, table, block_size, dtype=ir.f64)


def _composed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    length: Tensor | None,
    sinks: Tensor | None,
    causal: bool,
    window: int | None,
    scale: float,
    *rest: Any,
) -> Tensor:
    """Unfused attention, which stores the logits. It serves float64, as the fused kernels accumulate in float32."""

    def logit(at: At, products: Source, length: Source | None, window: Any, scale: Source, *rest: Any) -> Value:
        queries, keys = products.shape[-2:]
        count = keys if length is None else count_at(length, at)
        last = count - queries + at[-2] if causal else count - 1
        seen = at[-1] <= last if window is None else (at[-1] <= last) & (at[-1] > last - window)
        return ir.where(seen, _score(at, products[at], scale[()], *rest), -np.inf)

    def live(at: At, v: Source, length: Source) -> Value:
        return ir.where(at[-2] < count_at(length, at), v[at], 0)

    *batch, heads, queries, dim = q.shape
    grouped = (*batch, k.shape[-3], heads // k.shape[-3] * queries)
    k, v = (dequantize(x) if isinstance(x.dtype, Format) else x for x in (k, v))
    keys = primitives.convert(k, ir.f64).transpose(*range(len(batch) + 1), -1, -2)
    products = matmul(q.reshape(*grouped, dim), keys).reshape(*batch, heads, queries, k.shape[-2])
    operands = (products, length, window, primitives.number(scale, ir.f64), *rest)
    weights = softmax(primitives.indexed(logit, products.shape, *operands, dtype=ir.f64), sinks=sinks)
    values = v if length is None else primitives.indexed(live, v.shape, v, length, dtype=ir.f64)
    return matmul(weights.reshape(*grouped, k.shape[-2]), values).reshape(*batch, heads, queries, v.shape[-1])


@op(
    reference=_reference,
    accuracy=Accuracy(
        "(16 + 2 sqrt(keys) + 8 times the logits' size) eps of the weighted mean of |v|. In norm, as much of |result|"
        " plus the 2-norm of the weighted values",
        slack=_slack,
        norm=_norm,
        fast=Fast(
            "with a 16-bit or quantised cache both add keys / 2 eps, and what it does to round q, k, v and the"
            " probabilities to the cache's 16 bits, which for a quantised one are float16",
            _fast_slack,
            _fast_norm,
        ),
    ),
    dtypes=FLOATS,
    ggml=("FLASH_ATTN_EXT",),
    cases=[
        case(ordinary(1, 1, 1), ordinary(1, 1, 1), ordinary(1, 1, 1)),
        case(ordinary(2, 3, 5), ordinary(2, 4, 5), ordinary(2, 4, 7), scale=0.7),
        case(ordinary(6, 1, 64), ordinary(2, 700, 64), ordinary(2, 700, 64), causal=True),
        case(ordinary(2, 4, 2, 80), ordinary(2, 4, 33, 80), ordinary(2, 4, 33, 80), causal=True),
        case(ordinary(6, 70, 32), ordinary(2, 150, 32), ordinary(2, 150, 32), causal=True),
        case(ordinary(2, 20, 16), ordinary(1, 9, 16), ordinary(1, 9, 16), causal=True),
        case(ordinary(2, 2, 40, 24), ordinary(1, 2, 130, 24), ordinary(1, 2, 130, 8)),
        case(
            ordinary(8, 1, 128, dtype="float32"),
            ordinary(2, 600, 128),
            ordinary(2, 600, 128),
            length=literal(130, "int32"),
        ),
        case(ordinary(4, 18, 16), ordinary(2, 64, 16), ordinary(2, 64, 16), causal=True, length=literal(70, "int64")),
        case(ordinary(4, 1, 16), ordinary(2, 300, 16), ordinary(2, 300, 16), length=literal(0, "int32")),
        case(ordinary(2, 33, 16), ordinary(2, 90, 16), ordinary(2, 90, 16), causal=True, window=20),
        case(
            ordinary(2, 3, 16),
            ordinary(2, 127, 16),
            ordinary(2, 127, 16),
            mask=data(3, 127, dtype="float16", values=_hiding),
        ),
        case(
            ordinary(2, 20, 8),
            ordinary(2, 128, 8),
            ordinary(2, 128, 8),
            mask=data(2, 20, 128, dtype="float32", values=_hiding),
        ),
        case(ordinary(2, 20, 8), ordinary(1, 30, 8), ordinary(1, 30, 8), mask=data(30, dtype="bool")),
        case(
            *(ordinary(6, 20, 16), ordinary(2, 40, 16), ordinary(2, 40, 16)),
            mask=data(20, 40, dtype="float16", values=_hiding),
            max_bias=8.0,
            sinks=literal([0.5, -np.inf, 30, -3, 2, 0], "float32"),
            softcap=1.5,
        ),
        case(ordinary(4, 1, 32), ordinary(2, 600, 32), ordinary(2, 600, 32), sinks=data(4, within=(0, 9))),
        case(_faint(4, 1, 64), ordinary(2, 70, 64, dtype="q8_0"), ordinary(2, 70, 32, dtype="q4_0"), causal=True),
        case(_faint(2, 2, 20, 32), ordinary(2, 1, 25, 32, dtype="q4_0"), ordinary(2, 1, 25, 8)).only(
            "float32", "float16"
        ),
        case(ordinary(2, 3, 8), ordinary(2, 0, 8), ordinary(2, 0, 8)),
        case(ordinary(2, 0, 8), ordinary(2, 3, 8), ordinary(2, 3, 8)),
        case(
            *(ordinary(3, 30, 64), ordinary(1, 1070, 64), ordinary(1, 1070, 64)),
            mask=data(30, 1070, dtype="float16", values=_hiding),
            sinks=data(3, within=(0, 9)),
        ).only("float16"),
        case(
            *(ordinary(4, 40, 128, dtype="float32"), ordinary(2, 200, 128), ordinary(2, 200, 128)),
            causal=True,
            length=literal(150, "int32"),
        ).only("float16"),
        case(ordinary(2, 24, 200), ordinary(1, 300, 200), ordinary(1, 300, 264), causal=True, window=90).only(
            "float16", "bfloat16"
        ),
        case(ordinary(2, 17, 20), ordinary(2, 70, 20), ordinary(2, 70, 6)).only("float16", "bfloat16"),
        *_paged_cases(),
        *_wide_head_cases(),
        *_real_size_cases(),
    ],
    rejects=[
        case(data(3, 2, 8), data(2, 2, 8), data(2, 2, 8)),
        case(data(2, 2, 8), data(2, 2, 4), data(2, 2, 8)),
        case(data(2, 2, 8), data(2, 3, 8), data(2, 2, 8)),
        case(data(2, 8), data(2, 8), data(2, 8)),
        case(data(1, 2, 8), data(1, 2, 8), data(1, 2, 8), mask=data(3, 2)),
        case(data(1, 2, 8), data(1, 2, 8), data(1, 2, 8), window=1),
        case(data(1, 2, 8), data(1, 2, 8), data(1, 2, 8), max_bias=8.0),
        case(data(1, 2, 8), data(1, 2, 8), data(1, 2, 8), softcap=0.0),
        case(data(2, 1, 2, 32), data(1, 2, 32, dtype="q8_0"), data(1, 2, 32)),
        case(data(1, 2, 8), data(1, 2, 8), data(1, 2, 8), sinks=data(2)),
        case(data(3, 1, 2, 8), data(1, 2, 8), data(1, 2, 8), length=literal([1, 2], "int32")),
        case(data(1, 2, 8), data(1, 48, 8), data(1, 48, 8), block_table=literal([0], "int32"), block_size=24),
        case(data(1, 2, 8), data(1, 48, 8), data(1, 48, 8), block_table=literal([0], "int32"), block_size=32),
        case(data(1, 2, 8), data(1, 1, 64, 8), data(1, 1, 64, 8), block_table=literal([0], "int32")),
        case(data(1, 2, 32, dtype="q8_0"), data(1, 2, 32), data(1, 2, 32)).raises(ArgumentTypeError),
        case(data(1, 2, 8), data(1, 2, 8), data(1, 2, 8), mask=data(2, 2, dtype="int32")).raises(ArgumentTypeError),
    ],
)
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    mask: Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    length: Tensor | int | None = None,
    window: int | None = None,
    max_bias: float = 0.0,
    sinks: Tensor | None = None,
    softcap: float | None = None,
    block_table: Tensor | None = None,
    block_size: int = 64,
) -> Tensor:
    """`softmax(scale * q @ k.T + mask) @ v` on [..., heads, tokens, dim], without storing the logits.

    Query head h reads key head `h // (query heads / key heads)`. The scale defaults to `1 / sqrt(dim)`. A float mask
    is added, and a bool mask keeps what is True. With Tq queries and Tk keys, causal query i sees keys 0 to
    Tk - Tq + i, or only the last `window` of those. A query that sees nothing gives zeros.

    `length` is an integer tensor that stands for Tk at run time, with one element or one for each sequence of the
    batch. `k` and `v` then give only the capacity, so one compiled call serves a whole cache. Keys from `length` on
    are never read. `k` and `v` may be quantised, and must then have the whole batch.

    With a `block_table` of [..., n] this is PagedAttention: `k` and `v` are [key heads, slots, dim], which the batch
    shares, and the capacity is `n * block_size`. Key j of sequence b lies in slot
    `block_table[b, j // block_size] * block_size + j % block_size`. `block_size` is a power of two from 16 up, and an
    entry outside the cache stands for the nearest block.

    `softcap` c turns each scaled product z into `c * tanh(z / c)`, before the mask. `max_bias` (ALiBi, which needs
    a float mask) and `sinks` are as in `softmax`. On a GPU's tensor cores, an infinity in `v` may give NaN.
    """
    dtype = accept("q", q, FLOATS, 3)
    for name, x in (("k", k), ("v", v)):
        stored = accept(name, x, (*FLOATS, *FORMATS), 3)
        dtype = dtype if isinstance(x.dtype, Format) else promote([dtype, stored])
    heads, queries, dim = q.shape[-3:]
    keys = k.shape[-2]
    shapes = f"shapes {q.shape}, {k.shape} and {v.shape}"
    require(k.shape[-1] == dim and k.shape[-3:-1] == v.shape[-3:-1], f"{shapes} do not fit [..., heads, tokens, dim]")
    require(k.shape[-3] > 0 and heads % k.shape[-3] == 0, f"in {shapes}, the key heads must divide the query heads")
    require(0 < dim <= MAX_DIM and v.shape[-1] <= MAX_DIM, f"in {shapes}, dim must be from 1 to {MAX_DIM}")
    causal = flag("causal", causal)
    scale = dim**-0.5 if scale is None else real("scale", scale)
    if block_table is None:
        batch = broadcast_shapes(q.shape[:-3], k.shape[:-3], v.shape[:-3])
        whole = all(x.shape[:-3] == batch for x in (k, v) if isinstance(x.dtype, Format))
        require(whole, f"in {shapes}, a quantised k or v must have the whole batch {batch}")
        k, v = (broadcast_to(x, (*batch, *x.shape[-3:])) for x in (k, v))
    else:
        block_table = _block_table(block_table, block_size, q, k, v)
        batch = block_table.shape[:-1]
        keys = block_table.shape[-1] * block_size
    q = broadcast_to(q, (*batch, *q.shape[-3:]))
    if mask is not None:
        accept("mask", mask, (*FLOATS, "bool"))
        mask = broadcast_to(mask, (*batch, heads, queries, keys))
    if length is not None:
        length = as_indices("length", length, q)
        fits = length.shape == batch or length.size == 1
        require(fits, f"length has shape {length.shape}, and must be one number or have the batch's shape {batch}")
        length = length if length.shape == batch else length.reshape(())
    if window is not None:
        require(causal and integer("window", window) > 0, f"window {window} must be positive, and needs causal=True")
        window = min(window, 1 << 30)  # no position lies further
    slopes = _slopes(max_bias, mask, q, arithmetic_type(dtype))
    cap = None
    if softcap is not None:
        require(1e-6 <= real("softcap", softcap) <= 1e30, f"softcap is {softcap}, and must be from 1e-6 to 1e30")
        scale = scale / softcap
        cap = primitives.number(softcap, dtype)
    if sinks is not None:
        accept("sinks", sinks, FLOATS)
        require(sinks.shape == (heads,), f"sinks has shape {sinks.shape}, and must have {(heads,)}, one for each head")
    if keys == 0:
        return primitives.indexed(lambda at: 0, (*q.shape[:-1], v.shape[-1]), dtype=dtype, device=q.device)
    if dtype is ir.f64:
        if block_table is not None:
            k, v = (_gathered(pool, block_table, block_size) for pool in (k, v))
        return _composed(q, k, v, length, sinks, causal, window, scale, cap, mask, slopes)
    if mask is not None and mask.dtype is ir.f64:
        mask = primitives.convert(mask, ir.f32)
    plain = cap is None and mask is None and PLAIN_SCALES[0] <= scale <= PLAIN_SCALES[1]
    score: tuple[Any, ...] = (scaled, scale) if plain else (_score, scale, cap, mask, slopes)
    return primitives.attend(
        q, k, v, length, sinks, causal, window, *score, dtype=dtype, table=block_table, block_size=block_size
    )


def _block_table(table: Tensor, block_size: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Checked against the cache, and broadcast with the batch of `q`."""
    table = as_indices("block_table", table, q, 1)
    valid = integer("block_size", block_size) >= MIN_BLOCK_SIZE and block_size.bit_count() == 1
    require(valid, f"block_size is {block_size}, and must be a power of two from {MIN_BLOCK_SIZE} up")
    shapes = f"k and v have shapes {k.shape} and {v.shape}"
    require(k.ndim == v.ndim == 3, f"{shapes}, and with a block_table must be [key heads, slots, dim]")
    slots = k.shape[1]
    require(slots > 0 and slots % block_size == 0, f"{shapes}, whose slots must be whole blocks of {block_size}")
    return broadcast_to(table, (*broadcast_shapes(q.shape[:-3], table.shape[:-1]), table.shape[-1]))


def _slopes(max_bias: float, mask: Tensor | None, q: Tensor, dtype: DType) -> Tensor | None:
    require(0 <= real("max_bias", max_bias) <= 100, f"max_bias is {max_bias}, and must be from 0 to 100")
    if max_bias == 0:
        return None
    require(mask is not None and mask.dtype is not ir.boolean, f"max_bias {max_bias} needs a float mask")
    return from_host(alibi_slopes(q.shape[-3], max_bias), dtype, q.device)
