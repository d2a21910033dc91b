"""float32 times 16-bit numbers on tensor cores, as accurately as in float32.

A float32 is the exact sum of three bf16 parts, and an f16 of two. Every pair of parts is one item of a batched bf16
GEMM, and a last launch adds up their results, the smallest first.
"""

from itertools import product
from math import inf

from opwright import ir
from opwright.ir import Value
from opwright.kernels.core import sources, views
from opwright.kernels.core.formula import Formula
from opwright.kernels.core.launch import Planner
from opwright.kernels.core.map import plan_each
from opwright.kernels.core.sources import At, Epilogue, Indexed, Source, Stored
from opwright.kernels.matmul import gemm_tensor_cores, split_k

#: By dtype, the factor of each part. With these a part neither overflows nor loses bits among the subnormals.
_FACTORS = {"bfloat16": (1.0,), "float16": (1.0, 1.0), "float32": (1.0, 2.0**7, 2.0**16)}


def products(x: Source, w: Source) -> int:
    return len(_FACTORS[x.dtype.name]) * len(_FACTORS[w.dtype.name])


def plan(planner: Planner, x: Source, w: Source, epilogue: Epilogue) -> None:
    x_factors, w_factors = _FACTORS[x.dtype.name], _FACTORS[w.dtype.name]
    pairs = (len(x_factors), len(w_factors))
    target, partial = sources.scratch(ir.f32, (*pairs, *epilogue.target.shape))
    x_parts, w_parts = (_paired(_parts(planner, side), pairs, axis) for axis, side in enumerate((x, w)))
    gemm_tensor_cores.plan_dense(planner, x_parts, w_parts, Epilogue.into(target), ir.bf16)

    def total(at: At, partial: Source) -> Value:
        (_, leading), *rest = (
            (x_factors[i] * w_factors[j], partial[(i, j, *at)]) for i, j in product(*map(range, pairs))
        )
        correction = sum((value * (1 / factor) for factor, value in reversed(rest)), ir.value_of(0.0))
        # Where the leading parts gave an infinity, the others may have multiplied it by zero.
        return ir.where(abs(leading) < inf, leading + correction, leading)

    split_k.plan_epilogue(planner, Indexed(ir.f32, epilogue.target.shape, Formula(total), (partial,)), epilogue)


def _paired(parts: Source, pairs: tuple[int, int], axis: int) -> Source:
    """Parts along the first axis, broadcast against those of the other operand."""
    step, *strides = views.contiguous_strides(parts.shape)
    return sources.view(parts, (*pairs, *parts.shape[1:]), (step * (axis == 0), step * (axis == 1), *strides))


def _parts(planner: Planner, source: Source) -> Source:
    factors = _FACTORS[source.dtype.name]
    if len(factors) == 1:
        return sources.reshape(source, (1, *source.shape))

    def split(at: At, out: Stored, source: Source) -> None:
        value = ir.cast(source[at], ir.f32)
        # The leading part is truncated, as rounding could overflow. A NaN's payload might not survive that.
        leading = ir.where(value == value, ir.bitcast(ir.bits_of(value) & 0xFFFF0000, ir.f32), value)
        out[(0, *at)] = leading
        rest = ir.where(abs(value) < inf, value - leading, 0.0)
        for number, factor in enumerate(factors[1:], 1):
            out[(number, *at)] = part = ir.cast(rest * factor, ir.bf16)
            rest = rest - part * (1 / factor)

    target, parts = sources.scratch(ir.bf16, (len(factors), *source.shape))
    plan_each(planner, Formula(split), source.shape, (target, source))
    return parts
