"""Each format as a GGUF file stores it.

An element is `d * scale * (code - zero) - dmin * minimum`. `d` and `dmin` are f16 and belong to the block;
`scale` and `minimum` take a byte or less and belong to a group within it. A format may lack any of them.
Codes are read by the unit of 32, in eight words of four.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from itertools import product
from typing import NamedTuple

from opwright.ir import DType, Value, bitcast, cast, f16, f32, mad, u8, u16, where
from opwright.quant import grids, readers
from opwright.quant.readers import Block, Codes, Factor

UNIT = 32
#: Elements that share a `raised` bit.
RUN = 8


def _whole(number: Value) -> Value:
    return cast(number, f32)


class Field(NamedTuple):
    """A group's scale or minimum."""

    read: Factor
    #: The bits that it takes on a device.
    bits: int = 8
    signed: bool = False
    #: The float that its integer stands for.
    meaning: Callable[[Value], Value] = _whole


@dataclass(frozen=True, eq=False, repr=False)
class Format:
    """A quantised dtype. It also compares equal to its name."""

    name: str
    #: Elements and bytes in a block.
    block: int
    bytes: int
    #: The bits that a code takes on a device.
    bits: int
    zero: float
    codes: Codes
    d_at: int | None
    dmin_at: int | None = None
    #: Elements that share a scale: 16 or 32.
    group: int = UNIT
    scale: Field | None = None
    minimum: Field | None = None
    #: The block holds `-dmin`.
    adds_minimum: bool = False
    #: `d` is cut into this many pieces, the lowest first. Each is the top of a 16-bit word.
    d_pieces: int = 1
    #: A non-linear format's codebook: the bits of a code index these values of `code - zero`.
    levels: Callable[[], Sequence[int]] | None = None
    #: A bit for each run of 8 elements, whose codes are then `4 * bits + raised`.
    raised: Factor | None = None
    #: Reading its codes needs `grids.points`.
    grid: bool = False
    #: In place of any other factors, a block begins with so many float32 for each group: a scale, and then a minimum.
    singles: int = 0
    #: A code is no integer but an FP8 number (E4M3).
    is_fp8: bool = False

    @cached_property
    def table(self) -> tuple[int, ...] | None:
        """The code for each value of the bits, if they are not the code itself."""
        return None if self.levels is None else tuple(int(level + self.zero) for level in self.levels())

    @property
    def top(self) -> int:
        """The largest code."""
        largest = (1 << self.bits) - 1
        return max(self.table) if self.table else 4 * largest + 1 if self.raised else largest

    @property
    def item(self) -> DType:
        """The widest integer to which every stored block is aligned."""
        return u8 if self.bytes % 2 else u16

    def f16_factors(self, block: Block) -> list[Value]:
        """The bits of `d` and `dmin`, of those that it has."""
        if self.d_at is None:
            return []
        width = 16 // self.d_pieces
        d = cast(0, u16)
        for piece in range(self.d_pieces):
            d = (block.short(self.d_at + 2 * piece) >> (16 - width) << (width * piece)) | d
        return [d] if self.dmin_at is None else [d, block.short(self.dmin_at) ^ (0x8000 * self.adds_minimum)]

    def __repr__(self) -> str:
        return self.name

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, str) and self.name == other)

    def __hash__(self) -> int:
        return hash(self.name)

    def __reduce__(self) -> tuple[object, tuple[str]]:
        return named, (self.name,)


def _midway(read: Factor, step: float) -> Field:
    """Four bits that stand for `(n + 1/2) * step`."""
    return Field(read, 4, meaning=lambda number: mad(_whole(number), step, step / 2))


def _top_nibbles(at: int, stride: int) -> Factor:
    return lambda block, group: block.byte(at + stride * group) >> 4


def _e2m1() -> list[int]:
    """Twice the floats with a sign, two bits of exponent and one of mantissa."""
    sizes = [bits if bits < 2 else (2 + bits % 2) << (bits // 2 - 1) for bits in range(8)]
    return sizes + [-size for size in sizes]


def _half_e8m0(bits: Value) -> Value:
    return bitcast(where(bits < 2, (bits + 1) << 21, (bits - 1) << 23), f32)


def _half_e4m3(bits: Value) -> Value:
    """As the top of an f16 it has the same subnormals, and an exponent that is 8 too low."""
    return cast(bitcast(cast(bits << 7, u16), f16), f32) * 128.0


_SIX_BITS = Field(readers.six_bits(0), signed=True), Field(readers.six_bits(1))
_IQ2_LEVELS = partial(grids.signed_levels, "iq2_xxs", 4)

# fmt: off
Q4_0 = Format("q4_0", 32, 18, bits=4, zero=8, codes=readers.nibbles(2), d_at=0)
Q4_1 = Format("q4_1", 32, 20, bits=4, zero=0, codes=readers.nibbles(4), d_at=0, dmin_at=2, adds_minimum=True)
Q5_0 = Format("q5_0", 32, 22, bits=5, zero=16, codes=readers.five_bits(2), d_at=0)
Q5_1 = Format("q5_1", 32, 24, bits=5, zero=0, codes=readers.five_bits(4), d_at=0, dmin_at=2, adds_minimum=True)
Q8_0 = Format("q8_0", 32, 34, bits=8, zero=128, codes=readers.q8_0, d_at=0)
Q2_K = Format(
    "q2_k", 256, 84, bits=2, zero=0, codes=readers.strips(16, 2), d_at=80, dmin_at=82, group=16,
    scale=Field(lambda block, group: block.byte(group), 4), minimum=Field(_top_nibbles(0, 1), 4),
)
Q3_K = Format(
    "q3_k", 256, 110, bits=3, zero=4, codes=readers.with_top_bit(readers.strips(32, 2), 2, 0), d_at=108, group=16,
    scale=Field(readers.q3_k_scale, signed=True),
)
Q4_K = Format(
    "q4_k", 256, 144, bits=4, zero=0, codes=readers.strips(16, 4), d_at=0, dmin_at=2,
    scale=_SIX_BITS[0], minimum=_SIX_BITS[1],
)
Q5_K = Format(
    "q5_k", 256, 176, bits=5, zero=0, codes=readers.with_top_bit(readers.strips(48, 4), 4, 16), d_at=0, dmin_at=2,
    scale=_SIX_BITS[0], minimum=_SIX_BITS[1],
)
Q6_K = Format(
    "q6_k", 256, 210, bits=6, zero=32, codes=readers.q6_k, d_at=208, group=16,
    scale=Field(readers.q6_k_scale, signed=True),
)
IQ1_S = Format(
    "iq1_s", 256, 50, bits=2, zero=0.875, codes=grids.iq1_s, grid=True, d_at=0,
    scale=Field(grids.iq1_s_scale, signed=True),
)
IQ1_M = Format(
    "iq1_m", 256, 56, bits=2, zero=4.5, codes=grids.iq1_m, grid=True, d_at=48, d_pieces=4, group=16,
    scale=_midway(grids.iq1_m_scale, 0.5), raised=grids.iq1_m_raised,
)
IQ2_XXS = Format(
    "iq2_xxs", 256, 66, bits=3, zero=43, codes=grids.iq2_xxs, grid=True, d_at=0,
    scale=_midway(_top_nibbles(9, 8), 0.25), levels=_IQ2_LEVELS,
)
IQ2_XS = Format(
    "iq2_xs", 256, 74, bits=3, zero=43, codes=grids.iq2_xs, grid=True, d_at=0, group=16,
    scale=_midway(readers.fields(66, 4), 0.25), levels=_IQ2_LEVELS,
)
IQ2_S = Format(
    "iq2_s", 256, 82, bits=3, zero=43, codes=grids.iq2_s, grid=True, d_at=0, group=16,
    scale=_midway(readers.fields(74, 4), 0.25), levels=_IQ2_LEVELS,
)
IQ3_XXS = Format(
    "iq3_xxs", 256, 98, bits=4, zero=62, codes=grids.iq3_xxs, grid=True, d_at=0,
    scale=_midway(_top_nibbles(69, 4), 0.5), levels=partial(grids.signed_levels, "iq3_xxs", 8),
)
#: Its levels are the odd numbers from -15 to 15, which need no table.
IQ3_S = Format(
    "iq3_s", 256, 110, bits=4, zero=7.5, codes=grids.iq3_s, grid=True, d_at=0,
    scale=_midway(readers.fields(106, 4), 4),
)
IQ4_NL = Format("iq4_nl", 32, 18, bits=4, zero=128, codes=readers.nibbles(2), d_at=0, levels=grids.iq4_levels)
IQ4_XS = Format(
    "iq4_xs", 256, 136, bits=4, zero=128, codes=readers.nibbles(8), d_at=0, levels=grids.iq4_levels,
    scale=Field(readers.iq4_xs_scale, signed=True),
)
TQ1_0 = Format("tq1_0", 256, 54, bits=2, zero=1, codes=readers.tq1_0, d_at=52)
TQ2_0 = Format("tq2_0", 256, 66, bits=2, zero=1, codes=readers.strips(0, 2), d_at=64)
MXFP4 = Format(
    "mxfp4", 32, 17, bits=4, zero=12, codes=readers.nibbles(1), d_at=None, levels=_e2m1,
    scale=Field(readers.fields(0, 8), meaning=_half_e8m0),
)
NVFP4 = Format(
    "nvfp4", 64, 36, bits=4, zero=12, codes=readers.nvfp4, d_at=None, levels=_e2m1, group=16,
    scale=Field(readers.nvfp4_scale, meaning=_half_e4m3),
)

FORMATS = {
    each.name: each
    for each in (
        Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS,
        IQ3_S, IQ4_NL, IQ4_XS, TQ1_0, TQ2_0, MXFP4, NVFP4,
    )
}
# fmt: on


@cache
def affine(bits: int, block: int, has_minimum: bool) -> Format:
    """Blocks for ONNX Runtime's, GPTQ's and AWQ's weights, whose codes fill each byte from its lowest bit.

    `block` is 16 or a multiple of 32. Without a minimum, the zero point is the middle code.
    """
    size, group = max(block, UNIT), min(block, UNIT)
    singles = 1 + has_minimum
    start = 4 * singles * (UNIT // group)
    name = f"affine{bits}_{block}_{singles}"
    zero = 0 if has_minimum else 1 << bits - 1
    codes = readers.in_order(start, bits)
    return Format(name, size, start + size * bits // 8, bits, zero, codes, d_at=None, group=group, singles=singles)


@cache
def fp8(block: int) -> Format:
    """A float32 scale, and then `block` bytes."""
    return Format(f"fp8_{block}", block, 4 + block, 8, 0, readers.in_order(4, 8), d_at=None, singles=1, is_fp8=True)


#: What the weights of quantised safetensors checkpoints become. These are no public dtypes, and have no encoders.
IMPORTED = {
    each.name: each
    for each in (
        *(affine(*settings) for settings in product((2, 4, 8), (32, 64, 128), (False, True))),
        *map(fp8, (32, 64, 128)),
    )
}
ALL_FORMATS = FORMATS | IMPORTED


def named(name: str) -> Format:
    return ALL_FORMATS[name]
