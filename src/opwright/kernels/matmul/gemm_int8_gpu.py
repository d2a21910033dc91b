"""Int8 GEMM and GEMV on a GPU, by `dp4a`: the SIMT GEMM or a row reduction, over words of four bytes along K.

An operand whose rows are aligned words already is used where it lies. Any other is packed by a launch of its own, which
for constant weights runs only once.
"""

from math import prod

from opwright import ir
from opwright.ir import Value
from opwright.kernels import tuning
from opwright.kernels.core import sources
from opwright.kernels.core.formula import Formula
from opwright.kernels.core.launch import Planner, ceil_div
from opwright.kernels.core.map import plan_each
from opwright.kernels.core.sources import At, Epilogue, Rowwise, Source, Stored
from opwright.kernels.matmul import gemm_int8, gemm_simt
from opwright.kernels.matmul.operands import broadcast_rows
from opwright.kernels.reduce.row import Row
from opwright.kernels.reduce.rows import plan_rows
from opwright.sizes import ample, divides


def plan(planner: Planner, x: Source, w: Source, epilogue: Epilogue) -> None:
    byte_range = (x.dtype.min, x.dtype.max)
    m = prod(x.shape[w.ndim - 2 : -1])
    x, w = _words(planner, x), _words(planner, w)
    if min(ample(m), ample(w.shape[-2])) > tuning.GEMV_GPU_MAX_M:
        gemm_simt.plan(planner, x, w, epilogue, ir.i32, (True, True), byte_range)
        return
    x, w = broadcast_rows(x, w)
    plan_rows(planner, Rowwise(ir.i32, x.shape[:-1], Formula(_dot_product), (x, w, byte_range)), epilogue)


def _dot_product(row: Row, x: Source, w: Source, byte_range: tuple[int, int]) -> Value:
    return row.sum(lambda at: ir.dot(0, [x[at]], [w[at]], *byte_range))


def _words(planner: Planner, source: Source) -> Source:
    *rows, k = source.shape
    shape = (*rows, ceil_div(k, 4))
    if (
        isinstance(source, Stored)
        and divides(4, k)
        and source.strides[-1] == 1
        and sources.aligned_lanes(source, -1) >= 4
    ):
        strides = (*(stride // 4 for stride in source.strides[:-1]), int(k > 4))
        return Stored(ir.i32, shape, source.buffer, strides)
    target, words = sources.scratch(ir.i32, shape)
    plan_each(planner, Formula(_pack), shape, (target, source, divides(4, k)), vectors=False)
    return words


def _pack(at: At, out: Stored, source: Source, whole: bool) -> None:
    *row, word = at
    if whole:
        four = source[(*row, ir.ramp(4 * word, 4))]
        out[at] = gemm_int8.word_of([ir.lane(four, place) for place in range(4)])
    else:
        out[at] = gemm_int8.padded_word(source, row, 4 * word, 4)
