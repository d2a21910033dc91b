"""Merge path: merges pairs of sorted runs in parallel.

Each thread writes a few consecutive keys of the result. A binary search tells it how many keys of either run come
before those, and it merges serially from there. Lengths are run-time values, so that all shapes share one kernel.
"""

from opwright import ir
from opwright.ir import Value
from opwright.kernels.core.sources import At, Source, Stored


def merge_path(at: At, out: Stored, keys: Source, per_thread: tuple[int], *sizes: Source) -> None:
    """Rows of `length` keys in runs of `run` become rows of `out_length` keys in runs of `out_run`.

    For top-k, `out_run` is less than two runs, and the largest keys are dropped.
    """
    length, run, out_length, out_run, search_steps = (ir.assume(size[()], 1) for size in sizes)
    start = ir.assume(ir.cast(at[0], length.dtype) * per_thread[0], 0, None, per_thread[0])
    row = start // out_length
    pair = start % out_length // out_run
    before = start % out_length % out_run
    end = (row + 1) * length
    left = row * length + pair * 2 * run
    right = ir.minimum(left + run, end)
    stop = ir.minimum(right + run, end)

    def head(place: Value, limit: Value) -> Value:
        return ir.where(place < limit, keys[ir.minimum(place, stop - 1)], ir.cast(ir.u64.max, ir.u64))

    # Of the `before` keys that precede this thread's, find how many come from the left run. `cursor` is the next there.
    cursor = ir.Variable(ir.maximum(left, left + before - (stop - right)))
    high = ir.minimum(left + before, right)
    diagonal = left + right + before  # the right run's cursor is this less the left one's
    for search_step in ir.loop(search_steps):
        trial = cursor.value + (1 << (search_steps - 1 - search_step))
        last = ir.clamp(trial - 1, left, ir.maximum(high - 1, left))
        taken = (trial <= high) & (keys[last] < keys[ir.clamp(diagonal - 1 - last, left, stop - 1)])
        cursor.value = ir.where(taken, trial, cursor.value)
    for written in ir.loop(per_thread[0], unroll=4):
        first = head(cursor.value, right)
        second = head(diagonal + written - cursor.value, stop)
        out[start + written] = ir.minimum(first, second)
        cursor.value = cursor.value + ir.cast(first < second, length.dtype)
