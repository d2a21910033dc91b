"""Rotary position embedding (RoPE), with YaRN and M-RoPE.

A float32 angle is off by 0.03 at position 1e6. So a frequency is kept in turns (revolutions), as a 64-bit fixed-point
fraction. Its integer product with a position then overflows at whole turns, which is an exact range reduction.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import cycle, islice
from math import ceil, floor, inf, isfinite, log, nan, tau
from typing import Any

import numpy as np

from opwright import ir
from opwright.backends.device import Device
from opwright.compiler import primitives
from opwright.errors import ArgumentTypeError
from opwright.ir import DType, Value, math
from opwright.ir.types import arithmetic_type
from opwright.kernels.core.sources import At, Source
from opwright.ops.definition import FLOATS, Accuracy, Array, Data, case, data, literal, op, ordinary
from opwright.ops.helpers.rules import Indices, accept, as_indices, choice, extents, flag, integer, real, require
from opwright.tensors.host import from_host
from opwright.tensors.tensor import Tensor, broadcast_to

#: Divided by a factor in this range, a fixed-point frequency keeps enough bits.
_LEAST_FACTOR, _MOST_FACTOR = 2.0**-10, 2.0**60


@lru_cache(maxsize=64)
def _constants(numbers: tuple[int, ...], dtype: str, device: Device) -> Tensor:
    """Calls share this tensor, so that a trace sees one table for all its layers."""
    return from_host(np.array(numbers, dtype), device=device)


def _divided(frequency: Value, factor: Value) -> Value:
    """A fixed-point frequency over a float32: long division by its 24-bit mantissa, then a shift by its exponent."""
    bits = ir.bits_of(factor)
    mantissa = ir.cast((bits & 0x7FFFFF) | 0x800000, ir.u64)
    exponent = ir.cast((bits >> 23) & 0xFF, ir.i32) - 127
    quotient = ((frequency // mantissa) << 23) + ((frequency % mantissa) << 23) // mantissa
    return (quotient >> ir.clamp(exponent, 0, 63)) << ir.clamp(-exponent, 0, 63)


def _cos_sin(
    at: At, positions: Source, frequencies: Source, factors: Source | None, dtype: DType, section_ids: Source | None
) -> Value:
    """[..., tokens, 2, pairs]: the cosines and then the sines. A cosine is the sine of a quarter turn more."""
    *token, is_sine, pair = at
    token = token if section_ids is None else [section_ids[pair], *token]
    factor = None if factors is None else ir.cast(factors[pair], ir.f32)
    frequency = frequencies[pair] if factor is None else _divided(frequencies[pair], factor)
    position = ir.cast(ir.cast(positions[token], ir.i64), ir.u64)
    turns = ir.cast(position * frequency + (ir.cast(1 - is_sine, ir.u64) << 62), ir.i64)
    leading = turns if dtype is ir.f64 else ir.cast(turns >> 32, ir.i32)
    wave = math.sinpi(ir.cast(leading, dtype) * 2.0 ** (1 - dtype.bits))
    return wave if factor is None else ir.where((factor >= _LEAST_FACTOR) & (factor <= _MOST_FACTOR), wave, nan)


def _cos_sin_table(
    positions: Tensor, rates: list[float], factors: Any, section_ids: Sequence[int] | None, dtype: DType
) -> Tensor:
    """`rates` holds each pair's angle at position 1, and `section_ids` the row of `positions` that it reads."""
    numbers = (1.0,) * len(rates)
    device = positions.device
    if isinstance(factors, Sequence):
        numbers = tuple(real("each of factors", factor) for factor in factors)
        factors = None
        for factor in numbers:
            require(_LEAST_FACTOR <= factor <= _MOST_FACTOR, f"factors holds {factor}, which is outside [2^-10, 2^60]")
    elif factors is not None:
        accept("factors", factors, FLOATS[:3])
    factors_shape = (len(numbers),) if factors is None else factors.shape
    require(factors_shape == (len(rates),), f"factors has shape {factors_shape}, and must have {(len(rates),)}")
    turns = tuple(round(rate / factor / tau * 2**64) % 2**64 for rate, factor in zip(rates, numbers))
    rows = None if section_ids is None else _constants(tuple(section_ids), "int32", device)
    shape = (*positions.shape[rows is not None :], 2, len(rates))
    operands = (positions, _constants(turns, "uint64", device), factors, dtype, rows)
    return primitives.indexed(_cos_sin, shape, *operands, dtype=dtype)


def _scaled_table(at: At, table: Source, of_cosine: Source, of_sine: Source) -> Value:
    return table[at] * ir.where(at[-2] == 1, of_sine[()], of_cosine[()])


def _section_of_pairs(sections: Sequence[int], sectioning: str, pairs: int) -> list[tuple[int, int]]:
    """For each pair, the section that it belongs to and its number within that."""
    sizes = extents("sections", sections)
    require(any(sizes), f"sections is {sizes}, and must hold a pair")
    if sectioning == "interleaved":
        require(len(sizes) in (3, 4), f"sections is {sizes}, and must hold 3 or 4 to be interleaved")
        spare = 3 if len(sizes) == 4 else 0
        assigned = [(j % 3 if j // 3 < sizes[j % 3] else spare, j // 3) for j in range(min(sum(sizes), pairs))]
    else:
        assigned = [(section, j) for section, size in enumerate(sizes) for j in range(min(size, pairs))]
    return list(islice(cycle(assigned), pairs))


def _yarn_ramp(pairs: int, period: float, base: float, context: int, betas: Any, truncate: bool) -> list[float]:
    """YaRN's ramp: 1 for a pair that turns `betas[0]` times or more in the context, and 0 from `betas[1]` down."""
    require(integer("yarn_context", context) > 0, f"yarn_context is {context}, and must be positive")
    fits = isinstance(betas, Sequence) and len(betas) == 2 and all(0 < real("a beta", x) < inf for x in betas)
    require(fits and base > 1, f"YaRN needs two positive yarn_betas and a base above 1, not {betas} and {base}")
    low, high = (period / 2 * (log(context) - log(tau) - log(beta)) / log(base) for beta in betas)
    low, high = (floor(low), ceil(high)) if flag("yarn_truncate", truncate) else (low, high)
    low = max(low, 0)
    high = min(high, period - 1)
    return [1 - min(max((pair - low) / max(high - low, 0.001), 0), 1) for pair in range(pairs)]


def _rotated(x: Tensor, table: Tensor, offset: int, style: str, dtype: DType) -> Tensor:
    half = table.shape[-1]
    rotary_dims = 2 * half
    whole = 2 * half == x.shape[-1]

    def value(at: At, x: Source, table: Source) -> Value:
        j = at[-1] + -offset % rotary_dims if offset else at[-1]
        j = j if whole else j % rotary_dims
        if style == "pairs":
            partner = j ^ 1
            pair = j // 2
            first = (j & 1) == 0
        else:
            partner = (j + half) % rotary_dims
            pair = j % half
            first = j < half
        cos, sin = (table[(*at[:-2], which, pair)] for which in (0, 1))
        own = x[at]
        other = x[(*at[:-1], partner + offset if offset else partner)]
        result = ir.mad(own, cos, other * ir.where(first, -sin, sin))
        if whole:
            return result
        return ir.where(
            (at[-1] >= offset) & (at[-1] < offset + rotary_dims) if offset else at[-1] < rotary_dims, result, own
        )

    return primitives.indexed(value, x.shape, x, broadcast_to(table, (*x.shape[:-2], 2, half)), dtype=dtype, once=[0])


def _pairs(x: Array, dims: int | None = None, style: str = "pairs", offset: int = 0, **rest: Any) -> Any:
    places = np.arange(offset, x.shape[-1] if dims is None else offset + dims)
    return (places[::2], places[1::2]) if style == "pairs" else np.split(places, 2)


def _sectioned(positions: Array, count: int, sections: Any = None, sectioning: str = "blocks", **rest: Any) -> Any:
    """[..., tokens, 1, pairs] of positions, and each pair's power of 1 / base."""
    j = np.arange(count)
    if sections is None:
        return positions[..., None, None], j / count
    sector = j % sum(sections)
    ends = np.cumsum(sections)
    section = np.searchsorted(ends, sector, "right")
    if sectioning == "interleaved":
        section = np.where(sector < 3 * np.take(sections, sector % 3), sector % 3, 3 % len(sections))
    powers = 2 * (sector - (ends - sections)[section]) / count if sectioning == "vision" else j / count
    return np.moveaxis(positions[section], 0, -1)[..., None, :], powers


def _scaling(count: int, base: float = 10000.0, scale: float = 1.0, magnitude: float = 1.0, **options: Any) -> Any:
    """What multiplies each pair's frequency, and the result."""
    if options.get("yarn_context") is None:
        return scale, magnitude
    dims = count if options.get("sectioning") == "vision" else 2 * count
    wavelengths = options["yarn_context"] / np.array(options.get("yarn_betas", (32, 1)))
    ends = dims * np.log(wavelengths / (2 * np.pi)) / np.log(base**2)
    if options.get("yarn_truncate", True):
        ends = np.array([np.floor(ends[0]), np.ceil(ends[1])])
    low = max(ends[0], 0)
    high = min(ends[1], dims - 1)
    kept = np.interp(np.arange(count), [low, max(high, low + 0.001)], [options.get("yarn_mix", 1.0), 0])
    return kept + scale * (1 - kept), magnitude * (1 - np.log(scale) / 10)


def _reference(x: Array, positions: Array, *, factors: Any = None, backward: bool = False, **options: Any) -> Any:
    first, second = _pairs(x, **options)
    result = x.copy()
    a, b = x[..., first], x[..., second]
    positions, powers = _sectioned(positions, len(first), **options)
    scales, size = _scaling(len(first), **options)
    frequencies = options.get("base", 10000.0) ** -powers * scales / (1 if factors is None else np.array(factors))
    angles = positions * (-frequencies if backward else frequencies)
    cos, sin = size * np.cos(angles), size * np.sin(angles)
    result[..., first], result[..., second] = a * cos - b * sin, a * sin + b * cos
    return result


def _slack(eps: float, x: Array, positions: Array, *, factors: Any = None, **options: Any) -> Any:
    first, second = _pairs(x, **options)
    sizes = np.zeros_like(x)
    positions = _sectioned(positions, len(first), **options)[0]
    scales, size = _scaling(len(first), **options)
    # Frequencies are worked out in float64, in the reference too.
    drift = np.abs(positions * 2.0**-50) * np.maximum(scales, 1) / (1 if factors is None else np.minimum(factors, 1))
    pair = np.abs(x[..., first]) + np.abs(x[..., second])
    sizes[..., first] = sizes[..., second] = (6 * eps + drift) * abs(size) * pair
    return sizes


def _positions(*shape: int, dtype: str = "int32") -> Data:
    return data(*shape, dtype=dtype, within=(0, 5000))


@op(
    reference=_reference,
    accuracy=Accuracy(
        "(6 eps + 2^-50 |position| max(scale, 1) / min(factor, 1)) of the sum of the pair's magnitudes", slack=_slack
    ),
    ggml=("ROPE", "ROPE_BACK"),
    cases=[
        *(
            each
            for style in ("pairs", "halves")
            for each in (
                case(ordinary(5, 3, 64), _positions(5), style=style),
                case(ordinary(2, 3, 2, 80), _positions(2, 3, dtype="int64"), dims=32, base=5e5, style=style),
                case(ordinary(2, 4, 1, 23), _positions(4, dtype="uint32"), dims=10, style=style),
                case(ordinary(1, 1, 2), _positions(1), style=style),
                case(ordinary(6, 2, 20), literal([0, 1, -7, 10**6, 2**24 + 1, 2**31 - 1], "int32"), style=style),
            )
        ),
        case(ordinary(3, 2, 8), literal([3, 70000, 10**6], "int32"), factors=(1.0, 0.3, 8.0, 31.7)),
        case(ordinary(2, 2, 32), literal([3, 10**6], "int32"), factors=data(16, dtype="float32", within=(0.4, 9))),
        case(ordinary(2, 1, 8), literal([3, 10**6], "int32"), factors=literal([0.3, 1, 2**-10, 1e9], "float32")),
        case(ordinary(0, 2, 8), _positions(0)),
        case(ordinary(3, 2, 80), _positions(3), dims=32, offset=16, style="halves", backward=True),
        case(ordinary(3, 2, 23), _positions(3), dims=10, offset=6, scale=1.4, magnitude=0.7),
        case(
            ordinary(3, 2, 64),
            _positions(3),
            scale=0.25,
            yarn_context=4096,
            factors=data(32, dtype="float32", within=(1, 9)),
        ),
        case(
            ordinary(3, 2, 64),
            _positions(3),
            scale=1 / 32,
            yarn_context=512,
            yarn_betas=(16, 2),
            yarn_mix=0.7,
            yarn_truncate=False,
            backward=True,
        ),
        *(
            case(ordinary(2, 5, 2, 32), _positions(len(sections), 5), style="halves", sections=sections, sectioning=way)
            for way, sections in (("blocks", (4, 0, 3, 2)), ("interleaved", (7, 4, 5, 0)), ("vision", (8, 8)))
        ),
    ],
    rejects=[
        case(data(2, 8), _positions(2)),
        case(data(2, 1, 8), _positions(3)),
        case(data(2, 1, 7), _positions(2)),
        case(data(2, 1, 8), _positions(2), dims=10),
        case(data(2, 1, 8), _positions(2), style="neox"),
        case(data(2, 1, 8), _positions(2), base=0.0),
        case(data(2, 1, 4), _positions(2), factors=(1.0,)),
        case(data(2, 1, 4), _positions(2), factors=(1.0, 0.0)),
        case(data(2, 1, 8), _positions(2), dims=6, offset=4),
        case(data(2, 1, 8), _positions(2), scale=0.0),
        case(data(2, 1, 8), _positions(2), yarn_mix=0.5),
        case(data(2, 1, 8), _positions(2), yarn_context=0),
        case(data(2, 1, 8), _positions(3, 2), sections=(2, 2)),
        case(data(2, 1, 8), _positions(2, 2), sections=(0, 0)),
        case(data(2, 1, 8), _positions(2), sectioning="vision"),
        case(data(2, 1, 8), data(2, dtype="float32")).raises(ArgumentTypeError),
    ],
)
def rope(
    x: Tensor,
    positions: Indices,
    *,
    dims: int | None = None,
    base: float = 10000.0,
    style: str = "pairs",
    factors: Tensor | Sequence[float] | None = None,
    offset: int = 0,
    scale: float = 1.0,
    magnitude: float = 1.0,
    yarn_context: int | None = None,
    yarn_betas: Sequence[float] = (32.0, 1.0),
    yarn_mix: float = 1.0,
    yarn_truncate: bool = True,
    sections: Sequence[int] | None = None,
    sectioning: str = "blocks",
    backward: bool = False,
) -> Tensor:
    """Turn pair j of [..., tokens, heads, dim] by `position * scale * base^(-2j/dims) / factors[j]`.

    `positions` holds integers, as [tokens] or [..., tokens]. The `dims` elements from `offset` on are turned and
    multiplied by `magnitude`, and the others stay as they are. Of those, pair j is elements 2j and 2j + 1, or with
    style "halves" j and j + dims/2. `scale` lies in (0, 4]. A factor must lie in [2^-10, 2^60]; in a tensor, any other
    gives NaN. `backward` turns the other way, which gives the gradient for `x`.

    `yarn_context`, the length that a model was trained on, selects YaRN. Pairs that turn `yarn_betas[0]` times or more
    in that length are spared the share `yarn_mix` of the scaling, those that turn `yarn_betas[1]` times or fewer get
    it all, and a linear ramp lies between. `yarn_truncate` widens the ramp to whole pairs. `magnitude` is also
    multiplied by `1 - log(scale) / 10`.

    With `sections`, `positions` has a first axis with a position for each section, such as time, height and width.
    Each section takes that many pairs, and the pattern repeats. `sectioning` says which pairs:

    - "blocks" (M-RoPE): one section after another.
    - "interleaved": the first three take turns. A turn past a section's count goes to the fourth, or else the first.
    - "vision": as "blocks", but the i-th pair of each section has the frequency `base^(-4i/dims)`.
    """
    dtype = accept("x", x, FLOATS, 3)
    positions = as_indices("positions", positions, x, 1 if sections is None else 2)
    choice("style", style, ("pairs", "halves"))
    choice("sectioning", sectioning, ("blocks", "interleaved", "vision"))
    base = real("base", base)
    scale = real("scale", scale)
    magnitude = real("magnitude", magnitude)
    room = x.shape[-1] - integer("offset", offset)
    rotary_dims = room if dims is None else integer("dims", dims)
    require(offset >= 0, f"offset is {offset}, and must not be negative")
    require(
        0 < rotary_dims <= room and rotary_dims % 2 == 0,
        f"dims is {rotary_dims}, and must be even and from 2 to {room}",
    )
    require(1 <= base < inf, f"base is {base}, and must be finite and at least 1")
    require(0 < scale <= 4, f"scale is {scale}, and must lie in (0, 4]")  # so that a frequency is below one turn
    require(isfinite(magnitude), f"magnitude is {magnitude}, and must be finite")
    tokens = positions.shape[sections is not None :]
    fits = len(tokens) <= x.ndim - 2 and all(a in (1, b) for a, b in zip(tokens[::-1], x.shape[-3::-1]))
    require(fits and tokens[-1] == x.shape[-3], f"positions has shape {positions.shape}, and x has {x.shape}")

    half = rotary_dims // 2
    wide = arithmetic_type(dtype)
    section_ids = None
    steps = list(range(half))
    period = rotary_dims
    if sections is None:
        require(sectioning == "blocks", f"sectioning {sectioning!r} needs sections")
    else:
        section_ids, within = zip(*_section_of_pairs(sections, sectioning, half))
        count = len(extents("sections", sections))
        require(len(positions) == count, f"positions has shape {positions.shape}, and needs {count} rows for sections")
        if sectioning == "vision":
            steps = list(within)
            period = half
    scales = [scale] * half
    if yarn_context is None:
        unused = (yarn_betas, yarn_mix, yarn_truncate) == ((32, 1), 1, True)
        require(unused, "yarn_betas, yarn_mix and yarn_truncate need yarn_context")
    else:
        require(0 < real("yarn_mix", yarn_mix) <= 1, f"yarn_mix is {yarn_mix}, and must lie in (0, 1]")
        shares = _yarn_ramp(half, period, base, yarn_context, yarn_betas, yarn_truncate)
        scales = [scale + (1 - scale) * share * yarn_mix for share in shares]
        magnitude *= 1 - log(scale) / 10
    rates = [base ** (-2 * step / period) * each for step, each in zip(steps, scales)]
    table = _cos_sin_table(positions, rates, factors, section_ids, wide)
    if flag("backward", backward) or magnitude != 1:
        weights = (primitives.number(weight, wide) for weight in (magnitude, -magnitude if backward else magnitude))
        table = primitives.indexed(_scaled_table, table.shape, table, *weights, dtype=wide, once=[0])
    return _rotated(x, table, offset, style, dtype)
