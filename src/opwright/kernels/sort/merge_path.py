"""Merge path."""

from opwright import ir
from opwright.ir import Value
from opwright.kernels.core.sources import At, Source, Stored


def merge_path(at: At, out: Stored, keys: Source, steps: tuple[int], *sizes: Source) -> None:
    """Write a few keys of two merged runs. Rows of `length` in runs of `run` become rows of `kept` in `merged`."""
    length, run, kept, merged, halvings = (ir.assume(size[()], 1) for size in sizes)
    start = ir.assume(ir.cast(at[0], length.dtype) * steps[0], 0, None, steps[0])
    row, pair, before = start // kept, start % kept // merged, start % kept % merged
    end = (row + 1) * length
    left = row * length + pair * 2 * run
    right = ir.minimum(left + run, end)
    stop = ir.minimum(right + run, end)

    def head(place: Value, limit: Value) -> Value:
        return ir.where(place < limit, keys[ir.minimum(place, stop - 1)], ir.cast(ir.u64.max, ir.u64))

    # Of the keys before these, find how many come from the left run.
    a = ir.Variable(ir.maximum(left, left + before - (stop - right)))
    high = ir.minimum(left + before, right)
    both = left + right + before  # the sum of the places in the two runs
    for halving in ir.loop(halvings):
        trial = a.value + (1 << (halvings - 1 - halving))
        last = ir.clamp(trial - 1, left, ir.maximum(high - 1, left))
        taken = (trial <= high) & (keys[last] < keys[ir.clamp(both - 1 - last, left, stop - 1)])
        a.value = ir.where(taken, trial, a.value)
    for done in ir.loop(steps[0], unroll=4):
        first, second = head(a.value, right), head(both + done - a.value, stop)
        out[start + done] = ir.minimum(first, second)
        a.value = a.value + ir.cast(first < second, length.dtype)
