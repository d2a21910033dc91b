"""Dot products of bytes on an x86 without VNNI, where `Capabilities.adds_byte_pairs`.

`pmaddubsw` multiplies unsigned bytes by signed ones, and adds each two products into 16 bits, with saturation. So a
word holds two sums, which stay that narrow while they fit. Each function multiplies the same codes by several rows of
words. The rows take turns, since a core that meets one row's chain of sums at a time leaves its multipliers idle.
"""

from collections.abc import Sequence

from opwright.ir import builder
from opwright.ir.arithmetic import cast, splat
from opwright.ir.nodes import Operand, Value
from opwright.ir.types import i32

Rows = Sequence[Sequence[Value]]


def words_that_fit(largest: float) -> int:
    """How many words' products a half can sum, if no code's magnitude is above `largest`."""
    return int(32767 // (2 * 127 * max(largest, 1)))


def dots(codes: Sequence[Value], rows: Rows, low: int, high: int) -> list[Value]:
    """As `instructions.dots`."""
    if high > 127:  # whole unsigned bytes would saturate, so each is split
        lower, upper = (dots([code >> by & 0x0F0F0F0F for code in codes], rows, 0, 15) for by in (0, 4))
        return [first + (second << 4) for first, second in zip(lower, upper)]
    run = words_that_fit(max(high, -low))
    totals = [cast(0, i32)] * len(rows)
    for at in range(0, len(codes), run):
        parts = narrow_dots([0] * len(rows), codes[at : at + run], [row[at : at + run] for row in rows], low < 0)
        totals = [total + part for total, part in zip(totals, parts)]
    return totals


def narrow_dots(starts: Sequence[Operand], codes: Sequence[Value], rows: Rows, signed: bool = False) -> list[Value]:
    """Each row's dot product plus both halves of its start. A half may wrap on the way, but must fit in the end."""
    sums = [cast(start, i32) for start in starts]
    for at, code in enumerate(codes):
        # The instruction takes unsigned codes, so their signs move to the other factors.
        magnitudes = _emit("sign_bytes", code, code) if signed else code
        for number, row in enumerate(rows):
            word = _emit("sign_bytes", row[at], code) if signed else row[at]
            sums[number] = _emit("dot_pairs", sums[number], magnitudes, word, chained=len(rows) > 1)
    return [_emit("add_halves", total) for total in sums]


def _emit(op: str, *operands: Value, chained: bool = False) -> Value:
    """These keep their order, and stay vectors even if all their lanes are equal, since they have no scalar form."""
    lanes = builder.capabilities().vector_lanes
    return builder.append(op, i32, lanes, tuple(splat(cast(x, i32), lanes) for x in operands), chained)
