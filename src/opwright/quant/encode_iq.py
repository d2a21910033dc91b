"""Quantises float32 values to one block of IQ4_NL, whose 16 levels are unevenly spaced.

Each lane tries a scale of its own, and then the one that best fits the levels so chosen. As in the K formats, the least
squared error after dequantisation wins, among the trials that put no element too far off.
"""

from collections.abc import Sequence
from itertools import pairwise
from math import inf

from opwright import ir
from opwright.ir import Value
from opwright.quant.encode import Read, Write, extreme, inverse, split_nibbles
from opwright.quant.formats import UNIT
from opwright.quant.grids import iq4_levels

#: Where each trial puts the element of largest magnitude: near the lowest level, or near the highest.
_TARGETS = (*range(-141, -105, 5), *range(96, 132, 5))


def _nearest(x: Value, answers: Sequence[float]) -> Value:
    """The answer that goes with the level nearest to x."""
    found = ir.value_of(answers[0])
    for (below, above), answer in zip(pairwise(iq4_levels()), answers[1:]):
        found = ir.where(x > (below + above) / 2, answer, found)
    return found


def _as_stored(scale: Value) -> Value:
    return ir.cast(ir.cast(scale, ir.f16), ir.f32)


def _search(block: ir.Array, largest: Value) -> Value:
    levels = [float(level) for level in iq4_levels()]
    lanes = len(_TARGETS)
    trial = ir.Variable(largest * ir.pack([ir.value_of(1 / target) for target in _TARGETS]))
    best = ir.Variable(largest * (1 / levels[0]), lanes)
    least = ir.Variable(inf, lanes)
    for _ in ir.loop(2):
        scale = _as_stored(trial.value)
        squared, worst, along, length = (ir.Variable(0.0, lanes) for _ in range(4))
        for i in ir.loop(UNIT):
            x = block[i]
            level = _nearest(x * inverse(scale), levels)
            error = ir.mad(level, scale, -x)
            squared.value, worst.value = ir.mad(error, error, squared.value), ir.maximum(abs(error), worst.value)
            along.value, length.value = ir.mad(level, x, along.value), ir.mad(level, level, length.value)
        better = (squared.value < least.value) & (worst.value <= abs(largest) * 0.125)
        best.value, least.value = ir.where(better, scale, best.value), ir.where(better, squared.value, least.value)
        trial.value = along.value / length.value
    winners = least.value == ir.reduce_lanes(least.value, ir.minimum)
    return ir.bitcast(ir.reduce_lanes(ir.where(winners, ir.bits_of(best.value), 0), ir.maximum), ir.f32)


def iq4_nl(read: Read, write: Write) -> None:
    x = read(ir.ramp(0, UNIT))
    block = ir.private(ir.f32, UNIT)
    block.store(0, x)
    scale = _search(block, extreme(x))
    write(0, ir.cast(scale, ir.f16))
    write(2, split_nibbles(_nearest(x * inverse(_as_stored(scale)), range(16))))
