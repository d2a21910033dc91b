"""Merge sort."""

from math import ceil, log

from opwright import ir
from opwright.compiler import primitives
from opwright.kernels import tuning
from opwright.kernels.core.launch import INDEX_LIMIT, ceil_div, ceil_power
from opwright.kernels.sort import bitonic_gpu
from opwright.kernels.sort.keys import RUN
from opwright.kernels.sort.merge_path import merge_path
from opwright.kernels.sort.small_cpu import rank_sort, select_smallest
from opwright.tensors.tensor import Tensor


def smallest_keys(keys: Tensor, count: int, fused: bool = True) -> Tensor:
    """The `count` smallest of each row, in order. With `fused`, a GPU may compute the keys where it sorts them."""
    rows, length = keys.shape
    cpu = keys.device.capabilities.is_cpu
    if cpu and count <= tuning.TOP_K_CPU_MAX_SELECTED:
        return primitives.each(
            select_smallest, (rows,), keys, shape=(rows, count), dtype=ir.u64, work=length * count // 4
        )
    if cpu:
        flat = (keys.size,)
        run = RUN
        step = RUN
        keys = primitives.each(rank_sort, flat, keys.reshape(-1), shape=flat, dtype=ir.u64, vectors=True)
    else:
        keys, run = _runs_on_gpu(keys, count, fused and keys.size >= tuning.SORT_GPU_MIN_FUSED_KEYS)
        step = bitonic_gpu.HELD
        length = keys.shape[1]
    index = ir.i32 if keys.size < INDEX_LIMIT else ir.i64
    while run < length:
        merged, kept = _cut(length, 2 * run, count, step)
        sizes = [primitives.number(size, index) for size in (length, run, kept, merged, run.bit_length())]
        domain = (rows * kept // step,)
        keys = primitives.each(
            merge_path, domain, keys.reshape(-1), (step,), *sizes, shape=(rows * kept,), dtype=ir.u64
        )
        length, run = kept, merged
    return keys.reshape(rows, length)[:, :count]


def _cut(length: int, span: int, count: int, step: int) -> tuple[int, int]:
    """The lengths of a run and of a row, once each `span` keys are one run that keeps `count` in whole steps."""
    run = min(span, ceil_div(count, step) * step)
    return run, length // span * run + min(length % span, run)


def _runs_on_gpu(keys: Tensor, count: int, fused: bool) -> tuple[Tensor, int]:
    """Rows of sorted runs, and the length of one. They are merged for as long as launches cost more than work."""
    rows, length = keys.shape
    capabilities = keys.device.capabilities
    block = min(ceil_power(length), bitonic_gpu.longest_block(capabilities))
    run, length = _cut(length, block, count, bitonic_gpu.HELD)
    keys = primitives.template(
        bitonic_gpu.plan_blocks, (rows, length), keys, block, run, dtype=ir.u64, once=[0] * fused
    )
    while run < length:
        most = min(
            tuning.SORT_GPU_SEARCHES_PER_UNIT * capabilities.compute_units // keys.size,
            bitonic_gpu.most_ways(capabilities),
        )
        if most < 3:
            break
        runs = ceil_div(length, run)
        ways = ceil(runs ** (1 / ceil(log(runs - 0.5, most))) - 1e-9)  # the same in each of the fewest launches
        merged, length = _cut(length, ways * run, count, bitonic_gpu.HELD)
        keys = primitives.template(bitonic_gpu.plan_merge, (rows, length), keys, run, ways, merged, dtype=ir.u64)
        run = merged
    return keys, run
