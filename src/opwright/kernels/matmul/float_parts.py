"""Floats as sums of bf16 parts, so that tensor cores can multiply them as accurately as float32 does.

A float32 is the exact sum of three parts, and an f16 of two. A product of two numbers is then a sum of products of
their parts, of which those that fall below float32's precision are left out.
"""

from dataclasses import replace
from itertools import product
from math import inf

from opwright import ir
from opwright.ir import DType, Int
from opwright.kernels.core import sources
from opwright.kernels.core.formula import Formula
from opwright.kernels.core.launch import Planner, ceil_div
from opwright.kernels.core.map import plan_each
from opwright.kernels.core.sources import At, Source, Stored
from opwright.kernels.matmul.tile_loaders import CHUNK

#: By dtype, factors by which the parts may be stored so that none overflows or loses bits among the subnormals.
FACTORS = {ir.bf16: (1.0,), ir.f16: (1.0, 1.0), ir.f32: (1.0, 2.0**7, 2.0**16)}


def count(dtype: DType) -> int:
    return len(FACTORS[dtype])


def terms(left: int, right: int) -> list[tuple[int, int]]:
    """The pairs of parts to multiply, given how many each side has. The smallest come first."""
    return sorted((pair for pair in product(range(left), range(right)) if sum(pair) < 3), key=sum, reverse=True)


def split(
    planner: Planner, source: Source, factors: tuple[float, ...], rows: Source | None = None, last: int | None = None
) -> Stored:
    """The parts along a new first axis, each times its factor, and with aligned rows.

    `rows` is a run-time number of rows, for all of the batch or for each item. With `last`, only that many at their
    end are needed. No others are touched.
    """

    def write_parts(at: At, out: Stored, source: Source, rows: Source | None, last: Int | None) -> None:
        stop = source.shape[-2] if rows is None else ir.minimum(sources.count_at(rows, at), source.shape[-2])
        with ir.when((at[-2] < stop) & (last is None or at[-2] >= stop - last)):
            value = ir.cast(source[at], ir.f32)
            # The leading part is truncated, as rounding could overflow. A NaN's payload might not survive that.
            leading = ir.where(value == value, ir.bitcast(ir.bits_of(value) & 0xFFFF0000, ir.f32), value)
            out[(0, *at)] = leading
            rest = ir.where(abs(value) < inf, value - leading, 0.0)
            for number, factor in enumerate(factors[1:], 1):
                out[(number, *at)] = part = ir.cast(rest * factor, ir.bf16)
                rest = rest - part * (1 / factor)

    shape = (len(factors), *source.shape)
    padded = sources.scratch(ir.bf16, (*shape[:-1], ceil_div(shape[-1], CHUNK) * CHUNK))
    target, parts = (replace(each, shape=shape) for each in padded)
    plan_each(planner, Formula(write_parts), source.shape, (target, source, rows, last))
    return parts
