"""The IQ formats that store 4 or 8 elements as one index into a codebook (a grid), and the `gguf` package's tables.

An index is looked up once, when a block is repacked, and becomes a small code for each element. Codes of signed
magnitudes rise with their value: the upper half of them are the positive ones.
"""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opwright.ir import Int, Value, where
from opwright.quant.readers import BYTE_ONES, NIBBLES, Block


def _described(name: str) -> Any:
    from gguf import quants  # slow to import, and most models need none of its tables

    return getattr(quants, name.upper())


def iq4_levels() -> list[int]:
    return list(_described("iq4_nl").kvalues)


def signed_levels(name: str, half: int) -> list[int]:
    """A grid's magnitudes with either sign. The largest also fills any codes that are left over."""
    sizes = sorted(_described(name).grid_map)
    sizes += sizes[-1:] * (half - len(sizes))
    return [-size for size in reversed(sizes)] + sizes


@cache
def points(name: str) -> NDArray[np.uint32]:
    """A word for each point, with the ranks of its first four values in the low nibbles and any others above them."""
    kind = _described(name)
    kind.init_grid()
    ranks = np.searchsorted(sorted(kind.grid_map), kind.grid.reshape(kind.grid_shape))
    at = np.arange(ranks.shape[1])
    return np.asarray((ranks << (8 * (at % 4) + 4 * (at // 4))).sum(1), np.uint32)


def _ranks(block: Block, point: Value, half: int = 0) -> Value:
    return (block.grid(point) >> (4 * half)) & NIBBLES


def _signed(ranks: Value, signs: Value, i: int, bits: int) -> Value:
    """Word i of a unit's codes, given the signs of its run of 8."""
    negative = (
        ((signs >> (4 * (i % 2))) & 0xF) * 0x00204081
    ) & BYTE_ONES  # the multiplication moves each bit to its own byte
    return (ranks | (BYTE_ONES << (bits - 1))) ^ (negative * ((1 << bits) - 1))


def _even_signs(bits: Value) -> Value:
    """Seven signs are stored, and the eighth makes the number of negative elements even."""
    seven = parity = bits & 0x7F
    for by in (4, 2, 1):
        parity = parity ^ (parity >> by)
    return seven | ((parity & 1) << 7)


def iq2_xxs(block: Block, unit: Value, i: int) -> Value:
    ranks = _ranks(block, block.byte(2 + 8 * unit + i // 2), i % 2)
    return _signed(ranks, _even_signs(block.word(6 + 8 * unit) >> (7 * (i // 2))), i, 3)


def iq2_xs(block: Block, unit: Value, i: int) -> Value:
    stored = block.short(2 + 8 * unit + 2 * (i // 2))
    return _signed(_ranks(block, stored & 0x1FF, i % 2), _even_signs(stored >> 9), i, 3)


def iq2_s(block: Block, unit: Value, i: int) -> Value:
    run = 4 * unit + i // 2
    point = block.byte(2 + run) | (block.field(66, 2, run) << 8)
    return _signed(_ranks(block, point, i % 2), block.byte(34 + run), i, 3)


def iq3_xxs(block: Block, unit: Value, i: int) -> Value:
    ranks = _ranks(block, block.byte(2 + 8 * unit + i))
    return _signed(ranks, _even_signs(block.word(66 + 4 * unit) >> (7 * (i // 2))), i, 4)


def iq3_s(block: Block, unit: Value, i: int) -> Value:
    point = block.byte(2 + 8 * unit + i) | (block.field(66, 1, 8 * unit + i) << 8)
    return _signed(_ranks(block, point), block.byte(74 + 4 * unit + i // 2), i, 4)


def iq1_s(block: Block, unit: Value, i: int) -> Value:
    """An element is -1, 0 or 1, plus or minus 1/8. A unit with the minus is mirrored, and its scale negated."""
    stored = block.short(34 + 2 * unit)
    point = block.byte(2 + 4 * unit + i // 2) | (((stored >> (3 * (i // 2))) & 7) << 8)
    ranks = _ranks(block, point, i % 2)
    return where(stored < 0x8000, ranks, 2 * BYTE_ONES - ranks)


def iq1_s_scale(block: Block, unit: Value) -> Value:
    stored = block.short(34 + 2 * unit)
    size = 2 * ((stored >> 12) & 7) + 1
    return where(stored < 0x8000, size, 0 - size)


def iq1_m(block: Block, unit: Value, i: int) -> Value:
    run = 4 * unit + i // 2
    return _ranks(block, block.byte(run) | ((block.field(32, 4, run) & 7) << 8), i % 2)


def iq1_m_raised(block: Block, run: Int) -> Value:
    """Whether the 1/8 is added, which here is chosen for each run of 8."""
    return (block.field(32, 4, run) >> 3) ^ 1


def iq1_m_scale(block: Block, group: Value) -> Value:
    return (block.short(48 + 2 * (group // 4)) >> (3 * (group % 4))) & 7
