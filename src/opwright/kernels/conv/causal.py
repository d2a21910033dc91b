"""Causal depthwise conv1d, as in Mamba: [sequences, channels, tokens] in, and [sequences, tokens, channels] out."""

from functools import reduce
from operator import add
from typing import Any

from opwright import ir
from opwright.ir import DType, Int, Value
from opwright.kernels.core.map import last_vector
from opwright.kernels.core.sources import At, Source, Stored


def result(at: At, x: Source, weight: Source, fixed: tuple[int | None, DType]) -> Value:
    return _filtered(at, x, weight, *fixed)


def result_tile(
    at: At, out: Stored, x: Source, weight: Source, across: Int, fixed: tuple[int, int, int | None, DType]
) -> None:
    """Read along the tokens and write along the channels, as each lies in memory."""
    (tokens, channels, taps, wide), (sequence, band, row, column) = fixed, at
    start = last_vector(row * tokens, out.shape[1], tokens)
    first = (band * across + column) * channels
    rows = [_filtered((sequence, ir.ramp(start, tokens), first + c), x, weight, taps, wide) for c in range(channels)]
    for token, vector in enumerate(_transposed([ir.splat(vector, tokens) for vector in rows])):
        out[sequence, start + token, ir.ramp(first, channels)] = vector


def single_token(at: At, out: Stored, x: Source, weight: Source, fixed: tuple[int, DType]) -> None:
    """For one token, both operands are a plain run of channels times taps."""
    taps, wide = fixed
    lanes = at[2].lanes
    run = ir.ramp(ir.lane(at[2], 0) * taps, lanes * taps)
    products = ir.splat(ir.cast(x[at[0], run], wide) * ir.cast(weight[run], wide), lanes * taps)
    out[at] = reduce(add, (ir.shuffle(products, range(tap, lanes * taps, taps)) for tap in range(taps)))


def _filtered(at: At, x: Source, weight: Source, taps: int | None, wide: DType) -> Value:
    def term(tap: Any) -> tuple[Value, Value]:
        return ir.cast(x[at[0], at[2], at[1] + tap], wide), ir.cast(weight[at[2], tap], wide)

    if taps is None:
        return ir.sum_over(weight.shape[1], lambda tap: ir.mad(*term(tap), 0.0))
    total = ir.cast(0, wide)
    for tap in range(taps):
        total = ir.mad(*term(tap), total)
    return total


def _transposed(rows: list[Value]) -> list[Value]:
    """The columns of vectors, of which there are a power of two, and no more than each has lanes."""
    count = len(rows)
    lanes = rows[0].lanes
    half = len(rows) // 2
    zipped = [lane // 2 + lane % 2 * lanes for lane in range(lanes)]
    picks = (zipped, [at + lanes // 2 for at in zipped])
    for _ in range(count.bit_length() - 1):
        rows = [ir.shuffle(a, picked, b) for a, b in zip(rows[:half], rows[half:]) for picked in picks]
    return [ir.shuffle(row, range(at, at + count)) for row in rows for at in range(0, lanes, count)]
