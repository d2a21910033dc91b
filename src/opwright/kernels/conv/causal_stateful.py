"""Causal depthwise conv1d that keeps each sequence's last inputs in a slot of a pool, all in one launch.

A thread takes a strip of tokens for a vector of channels, with a sliding window in registers. Only a sequence's first
strip needs the pool, and the same thread then writes the new window there. So no thread reads what another writes.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from opwright import ir
from opwright.ir import DType, Int, Value
from opwright.kernels.core.bounds import bounds_checked
from opwright.kernels.core.sources import At, Source, Stored


class Tiling(NamedTuple):
    #: A strip's tokens. Unless there is only one strip, they are at least `taps - 1`.
    tokens: int
    lanes: int
    taps: int
    accumulator: DType


def strip(
    at: At,
    out: Stored,
    pool: Stored,
    x: Source,
    weight: Source,
    read: Source,
    write: Source,
    lengths: Source | None,
    activation: Callable[[Value], Value] | None,
    fixed: tuple[int, int, int, DType],
) -> None:
    """`x` and `out` are [sequences, tokens, channels], and `pool` is [slots, taps - 1, channels]."""
    tiling = Tiling(*fixed)
    sequence, number, vector = at
    channels = ir.ramp(vector * tiling.lanes, tiling.lanes)
    first = number * tiling.tokens
    tokens = x.shape[1]
    kept = tiling.taps - 1
    length = tokens if lengths is None else ir.cast(ir.clamp(ir.cast(lengths[sequence], ir.i64), 0, tokens), ir.i32)
    slot, has_past = bounds_checked(read[sequence], pool.shape[0], wraps=False)

    def widened(value: Value) -> Value:
        return ir.splat(ir.cast(value, tiling.accumulator), tiling.lanes)

    def new_input(token: Value) -> Value:
        return widened(x[sequence, ir.assume(ir.clamp(token, 0, tokens - 1), 0), channels])

    def earlier_input(row: int) -> Value:
        return ir.choose(
            number == 0,
            lambda: ir.where(has_past, widened(pool[slot, row, channels]), 0.0),
            lambda: new_input(first - kept + row),
        )

    weights = [widened(weight[channels, tap]) for tap in range(tiling.taps)]
    window = [new_input(first + offset) for offset in range(tiling.tokens)]
    window[:0] = map(earlier_input, range(kept))
    last_inputs = _last_inputs(window[:kept], new_input, length)
    for offset in range(tiling.tokens):
        total = widened(ir.value_of(0.0))
        for value, factor in zip(window[offset:], weights):
            total = ir.mad(value, factor, total)
        result = ir.where(first + offset < length, activation(total) if activation else total, 0.0)
        with ir.when(first + offset < tokens):
            out[sequence, first + offset, channels] = result
    target, is_written = bounds_checked(write[sequence], pool.shape[0], wraps=False)
    with ir.when(is_written & (number == 0)):
        for row, value in enumerate(last_inputs):
            pool[target, row, channels] = value


def _last_inputs(earlier: Sequence[Value], new_input: Callable[[Value], Value], length: Int) -> list[Value]:
    """The window after `length` tokens. With fewer tokens than it holds, it starts with some of the earlier ones."""
    rows = []
    for row in range(len(earlier)):
        place = ir.value_of(length + row)
        value = new_input(place - len(earlier))
        for old in range(row, len(earlier)):
            value = ir.where(place == old, earlier[old], value)
        rows.append(value)
    return rows
