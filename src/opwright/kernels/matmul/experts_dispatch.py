"""Picks the kernel for a mixture of experts' matmul, by the pairs that the average expert gets.

few                                         a GEMV for each pair
few, quantised and summed, on a GPU         one GEMV for each token, with its experts side by side
many, for tensor cores                      gemm_tensor_cores, which gathers and scatters rows itself
many, quantised, on a CPU                   gemm_amx_cpu or qmatmul_cpu, which do so too
any other                                   a batched GEMM, on sorted copies of the rows
"""

from collections.abc import Sequence

from opwright import ir
from opwright.ir.types import arithmetic_type
from opwright.kernels import tuning
from opwright.kernels.core import sources
from opwright.kernels.core.launch import Planner, ceil_div, floor_power
from opwright.kernels.core.sources import Epilogue, Quantized, Source
from opwright.kernels.matmul import (
    expert_sort,
    experts,
    gemm_amx_cpu,
    gemm_tensor_cores,
    qmatmul_cpu,
    qmatvec_gpu,
    split_k,
)
from opwright.kernels.matmul.dispatch import is_k_major, plan_matmuls, readable
from opwright.kernels.matmul.experts import Routing
from opwright.kernels.matmul.siblings import Sibling
from opwright.kernels.reduce.row import has_row_formula
from opwright.kernels.reduce.rows import materialize
from opwright.sizes import typical

_Matmuls = Sequence[tuple[Source, Epilogue]]


def plan_expert_matmuls(planner: Planner, x: Source, expert_ids: Source, matmuls: _Matmuls) -> None:
    """`x` is [tokens, K], each of the weights is [experts, N, K], and each result is [pairs, 1, N]."""
    routing = Routing.of(x, matmuls[0][0], expert_ids)
    if _are_few(planner, x, matmuls[0][0], routing):
        _plan_gemv_each(planner, x, routing, [(experts.routed(w, expert_ids), epilogue) for w, epilogue in matmuls])
    elif not _gathers(planner, x, matmuls[0][0]):
        _plan_on_sorted_copies(planner, x, routing, matmuls)
    elif not planner.capabilities.is_cpu:
        gemm_tensor_cores.plan_grouped(planner, x if is_k_major(x) else materialize(planner, x), routing, matmuls)
    elif all(gemm_amx_cpu.takes_quantized(planner, int(routing.average), w) for w, _ in matmuls):
        gemm_amx_cpu.plan_grouped(planner, x, routing, matmuls)
    else:
        grouping = expert_sort.plan_sort(planner, routing, tuning.QMATMUL_CPU_TILE_M)
        qmatmul_cpu.plan(planner, x, _quantized(matmuls), grouping)


def plan_combined_experts(
    planner: Planner, x: Source, expert_ids: Source, factors: Source, w: Source, epilogue: Epilogue
) -> None:
    """The result is [tokens, 1, N]: the sum of each token's products, each times its pair's factor."""
    routing = Routing.of(x, w, expert_ids)
    tokens, _, n = epilogue.target.shape
    joins = not planner.capabilities.is_cpu and routing.fan_out == 1 and not has_row_formula(x)
    if joins and isinstance(w, Quantized) and _are_few(planner, x, w, routing):
        joined = experts.side_by_side(w, expert_ids, tokens)
        rows = sources.reshape(experts.weighted(x, factors), (tokens, joined.shape[-1]))
        qmatvec_gpu.plan(planner, rows, [Sibling(joined, epilogue)])
        return
    target, products = sources.scratch(arithmetic_type(epilogue.result.dtype), (routing.pairs, 1, n))
    plan_expert_matmuls(planner, x, expert_ids, [(w, Epilogue.into(target))])
    split_k.plan_epilogue(planner, experts.combined(products, factors, tokens), epilogue)


def _quantized(matmuls: _Matmuls) -> list[Sibling]:
    return [Sibling(w, epilogue) for w, epilogue in matmuls if isinstance(w, Quantized)]


def _gathers(planner: Planner, x: Source, w: Source) -> bool:
    """Whether there is a grouped GEMM for these operands."""
    if planner.capabilities.is_cpu:
        return isinstance(w, Quantized)
    return gemm_tensor_cores.takes_grouped(planner, x, w)


def _are_few(planner: Planner, x: Source, w: Source, routing: Routing) -> bool:
    has = planner.capabilities
    gathers = _gathers(planner, x, w)
    if not isinstance(w, Quantized):
        return routing.average < tuning.EXPERT_DENSE_MIN_PAIRS["gathered" if gathers else "copied"]
    on_gpu = "simt" if not gathers else "mma.sync" if has.mma_sync else "cooperative matrices"
    return routing.average < tuning.EXPERT_QUANTIZED_MIN_PAIRS["simd" if has.is_cpu else on_gpu]


def _plan_gemv_each(planner: Planner, x: Source, routing: Routing, matmuls: _Matmuls) -> None:
    if siblings := _quantized(matmuls):
        (qmatmul_cpu if planner.capabilities.is_cpu else qmatvec_gpu).plan(planner, x, siblings)
        return
    tokens, k = x.shape
    repeated = sources.view(readable(planner, x), (tokens, routing.fan_out, k), (k, 0, 1))
    plan_matmuls(planner, sources.reshape(repeated, (routing.pairs, 1, k)), matmuls)


def _plan_on_sorted_copies(planner: Planner, x: Source, routing: Routing, matmuls: _Matmuls) -> None:
    # An expert's last tile is half padding on average, so a tile holds about half of the average expert's pairs.
    fewest, most = tuning.EXPERT_TILE_ROWS.on(planner.capabilities)
    rows = min(max(floor_power(ceil_div(typical(routing.pairs), 2 * typical(routing.experts))), fewest), most)
    places_target, places = sources.scratch(ir.i32, (routing.pairs,))
    grouping = expert_sort.plan_sort(planner, routing, rows, places_target)
    tile_experts = sources.view(grouping.tiles, (grouping.count,), (3,))
    results = [sources.scratch(each.result.dtype, (grouping.count, rows, w.shape[1])) for w, each in matmuls]
    batched = [(experts.routed(w, tile_experts), Epilogue.into(into)) for (w, _), (into, _) in zip(matmuls, results)]
    plan_matmuls(planner, materialize(planner, expert_sort.sorted_rows(readable(planner, x), grouping)), batched)
    for (w, epilogue), (_, result) in zip(matmuls, results):
        all_rows = sources.reshape(result, (grouping.count * rows, w.shape[1]))
        split_k.plan_epilogue(planner, expert_sort.unsorted_rows(all_rows, places), epilogue)
