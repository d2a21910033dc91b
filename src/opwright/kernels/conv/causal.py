"""Causal depthwise conv1d, as in Mamba: [sequences, channels, tokens] in, and [sequences, tokens, channels] out."""

from functools import reduce
from operator import add
from typing import Any

from opwright import ir
from opwright.ir import DType, Int, Value
from opwright.kernels.core.map import last_vector
from opwright.kernels.core.sources import At, Source, Stored


def result(at: At, x: Source, weight: Source, fixed: tuple[int | None, DType]) -> Value:
    """`fixed` holds the number of taps if they are unrolled, or else None, and the accumulator's type."""
    return _dot(at, x, weight, *fixed)


def result_tile(
    at: At, out: Stored, x: Source, weight: Source, across: Int, fixed: tuple[int, int, int | None, DType]
) -> None:
    """Compute a tile with vectors along the tokens, transpose it in registers, and store it along the channels."""
    tokens, channels, taps, wide = fixed
    sequence, channel_block, row, column = at
    start = last_vector(row * tokens, out.shape[1], tokens)
    first = (channel_block * across + column) * channels
    rows = [_dot((sequence, ir.ramp(start, tokens), first + c), x, weight, taps, wide) for c in range(channels)]
    for token, vector in enumerate(_transposed([ir.splat(vector, tokens) for vector in rows])):
        out[sequence, start + token, ir.ramp(first, channels)] = vector


def single_token(at: At, out: Stored, x: Source, weight: Source, fixed: tuple[int, DType]) -> None:
    """A decoding step. Both operands are [channels * taps] in memory: multiply them, and sum each `taps` lanes."""
    taps, wide = fixed
    lanes = at[2].lanes
    run = ir.ramp(ir.lane(at[2], 0) * taps, lanes * taps)
    products = ir.splat(ir.cast(x[at[0], run], wide) * ir.cast(weight[run], wide), lanes * taps)
    out[at] = reduce(add, (ir.shuffle(products, range(tap, lanes * taps, taps)) for tap in range(taps)))


def _dot(at: At, x: Source, weight: Source, taps: int | None, wide: DType) -> Value:
    def term(tap: Any) -> tuple[Value, Value]:
        return ir.cast(x[at[0], at[2], at[1] + tap], wide), ir.cast(weight[at[2], tap], wide)

    if taps is None:
        return ir.sum_over(weight.shape[1], lambda tap: ir.mad(*term(tap), 0.0))
    total = ir.cast(0, wide)
    for tap in range(taps):
        total = ir.mad(*term(tap), total)
    return total


def _transposed(rows: list[Value]) -> list[Value]:
    """Transpose by interleaving. The number of rows is a power of two, and at most their number of lanes."""
    count = len(rows)
    lanes = rows[0].lanes
    half = len(rows) // 2
    zipped = [lane // 2 + lane % 2 * lanes for lane in range(lanes)]
    picks = (zipped, [at + lanes // 2 for at in zipped])
    for _ in range(count.bit_length() - 1):
        rows = [ir.shuffle(a, picked, b) for a, b in zip(rows[:half], rows[half:]) for picked in picks]
    return [ir.shuffle(row, range(at, at + count)) for row in rows for at in range(0, lanes, count)]
