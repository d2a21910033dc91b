"""Arm's int8 matrix product (`smmla`), where `Capabilities.has_i8mm`. It does twice the work of `sdot`.

Each operand is two rows of 8 signed bytes, in a vector of four words. The result is the 2 x 2 matrix of their dot
products. So both operands of a GEMM are taken in pairs of rows, and the sums are sorted into plain rows at the end.
"""

from collections.abc import Sequence

from opwright.ir import builder
from opwright.ir.arithmetic import cast, splat
from opwright.ir.nodes import Operand, Value
from opwright.ir.types import i32
from opwright.ir.vectors import pack, shuffle

_LANES = 4


def multiply(total: Operand, a: Value, b: Value) -> Value:
    """`total` plus a0 b0, a0 b1, a1 b0 and a1 b1, where a0 and a1 are the rows of `a`."""
    return builder.append("i8mm", i32, _LANES, tuple(splat(cast(x, i32), _LANES) for x in (total, a, b)))


def rows_of(left: Value, right: Value) -> list[Value]:
    """The two rows of two results that lie side by side."""
    return [shuffle(left, (0, 1, 4, 5), right), shuffle(left, (2, 3, 6, 7), right)]


def dots(codes: Sequence[Value], rows: Sequence[Sequence[Value]]) -> list[Value]:
    """As `instructions.dots`, for even numbers of words and of rows, whose words are scalars.

    To pack those costs nothing if they were loaded as one vector: two words of a row, and then two of the next.
    """
    found = []
    for first, second in zip(rows[::2], rows[1::2]):
        left = right = cast(0, i32)
        for at in range(0, len(codes), 2):
            words = pack([*first[at : at + 2], *second[at : at + 2]])
            left = multiply(left, words, shuffle(codes[at], (0, 4, 1, 5), codes[at + 1]))
            right = multiply(right, words, shuffle(codes[at], (2, 6, 3, 7), codes[at + 1]))
        found += rows_of(left, right)
    return found
