"""Dense GEMV with a fused norm, for a small matrix such as a mixture of experts' router.

A workgroup computes one result, and normalises its token for itself. That repeats the norm for each row of weights,
which takes less time than a launch.
"""

from math import prod

from opwright import ir
from opwright.ir.types import arithmetic_type
from opwright.kernels import tuning
from opwright.kernels.core import sources, views
from opwright.kernels.core.binding import bind
from opwright.kernels.core.launch import Arguments, Planner, ceil_div, ceil_power
from opwright.kernels.core.map import lanes_for
from opwright.kernels.core.sources import Epilogue, Source
from opwright.kernels.reduce.row import Row, RowTiling, chunks, load_norm_weights, run_reductions
from opwright.sizes import typical


def plan(planner: Planner, x: Source, w: Source, epilogue: Epilogue) -> None:
    """`w` is [N, K]."""
    k = x.shape[-1]
    lanes = lanes_for(planner.capabilities, k, (x, w))
    fewest, most = tuning.GEMV_GPU_GROUP_SIZES  # with only one subgroup, Intel's SYCL runtime gives wrong sums
    threads = planner.group_size(min(max(ceil_power(ceil_div(typical(k), lanes)), fewest), most))
    arguments = Arguments(planner.capabilities, largest_offset=sources.largest_offset(x, w, epilogue), fixed=True)
    spec = (bind(x, arguments), bind(w, arguments), epilogue.bind(arguments), RowTiling.of(k, threads, lanes))
    planner.launch("matvec", _kernel, spec, arguments, prod(epilogue.target.shape), threads)


def _kernel(x: Source, w: Source, epilogue: Epilogue, tiling: RowTiling) -> None:
    *token, column = views.unravel(ir.group_id(), epilogue.target.shape)
    row = Row(tuple(token), x.shape[-1], tiling)
    if tiling.unrolled:  # weights do not depend on earlier kernels, so their loads go first
        list(chunks(Row((column,), row.size, tiling), w))
        load_norm_weights(x, Row((), row.size, tiling))
    run_reductions(row, x)
    dtype = arithmetic_type(epilogue.result.dtype)
    total = row.sum(lambda at: ir.cast(x[at], dtype) * ir.cast(w[column, at[-1]], dtype))
    with ir.when(ir.thread_id() == 0):
        epilogue.put((*token, column), total)
