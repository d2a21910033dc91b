"""Merge sort of rows of keys, which for top-k keeps only the smallest of each run.

Short runs are sorted first: by rank on a CPU, and by a bitonic network on a GPU. They are then merged in pairs by merge
path, one launch for each doubling. While a GPU has threads to spare it does a multiway merge, which saves launches.
"""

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
    if not keys.device.capabilities.is_cpu:
        keys, run = _runs_on_gpu(keys, count, fused and keys.size >= tuning.SORT_GPU_MIN_FUSED_KEYS)
        return _merge_in_pairs(keys, rows, run, count, bitonic_gpu.KEYS_PER_THREAD)
    if count <= tuning.TOP_K_CPU_MAX_SELECTED:
        work = length * count // 4
        return primitives.each(select_smallest, (rows,), keys, shape=(rows, count), dtype=ir.u64, work=work)
    flat = (keys.size,)
    keys = primitives.each(rank_sort, flat, keys.reshape(-1), shape=flat, dtype=ir.u64, vectors=True)
    return _merge_in_pairs(keys, rows, RUN, count, RUN)


def _merge_in_pairs(keys: Tensor, rows: int, run: int, count: int, per_thread: int) -> Tensor:
    """Merge sorted runs of `run` keys until each row is one. A thread writes `per_thread` keys."""
    length = keys.size // rows
    index = ir.i32 if keys.size < INDEX_LIMIT else ir.i64
    while run < length:
        out_run, out_length = _merged_lengths(length, 2 * run, count, per_thread)
        sizes = [primitives.number(size, index) for size in (length, run, out_length, out_run, run.bit_length())]
        operands = (keys.reshape(-1), (per_thread,), *sizes)
        size = rows * out_length
        keys = primitives.each(merge_path, (size // per_thread,), *operands, shape=(size,), dtype=ir.u64)
        length, run = out_length, out_run
    return keys.reshape(rows, length)[:, :count]


def _merged_lengths(length: int, span: int, count: int, per_thread: int) -> tuple[int, int]:
    """The lengths of a run and of a row, once every `span` keys have become one run.

    A run keeps only its first `count` keys, rounded up to a multiple of `per_thread`.
    """
    run = min(span, ceil_div(count, per_thread) * per_thread)
    return run, length // span * run + min(length % span, run)


def _runs_on_gpu(keys: Tensor, count: int, fused: bool) -> tuple[Tensor, int]:
    """Rows of sorted runs, and the length of a run.

    A multiway merge searches every run for each key, so it is used only while that costs less than more launches.
    """
    rows, length = keys.shape
    capabilities = keys.device.capabilities
    block = min(ceil_power(length), bitonic_gpu.longest_block(capabilities))
    run, length = _merged_lengths(length, block, count, bitonic_gpu.KEYS_PER_THREAD)
    keys = primitives.template(
        bitonic_gpu.plan_blocks, (rows, length), keys, block, run, dtype=ir.u64, once=[0] * fused
    )
    while run < length:
        max_ways = min(
            tuning.SORT_GPU_SEARCHES_PER_UNIT * capabilities.compute_units // keys.size,
            bitonic_gpu.most_ways(capabilities),
        )
        if max_ways < 3:
            break
        runs = ceil_div(length, run)
        # Take the fewest launches that will do, and let each merge about the same number of runs.
        ways = ceil(runs ** (1 / ceil(log(runs - 0.5, max_ways))) - 1e-9)
        merged, length = _merged_lengths(length, ways * run, count, bitonic_gpu.KEYS_PER_THREAD)
        keys = primitives.template(bitonic_gpu.plan_merge, (rows, length), keys, run, ways, merged, dtype=ir.u64)
        run = merged
    return keys, run
