"""Selection sort and rank sort: a CPU's two branch-free, vectorised sorts for a few keys."""

from opwright import ir
from opwright.kernels.core.sources import At, Source, Stored
from opwright.kernels.sort.keys import RUN


def select_smallest(at: At, out: Stored, keys: Source) -> None:
    """Selection sort: each pass over a row finds the smallest key that is at least `floor`.

    Subtracting `floor` makes the keys that are already taken wrap round to the largest numbers, so no mask is needed.
    """
    floor = ir.Variable(ir.cast(0, ir.u64))
    lanes = ir.capabilities().vector_lanes
    for rank in ir.loop(out.shape[1]):
        least = ir.Variable(ir.cast(ir.u64.max, ir.u64), lanes)
        for column in ir.loop(0, keys.shape[1], lanes, unroll=2):
            least.value = ir.minimum(least.value, keys[at[0], ir.ramp(column, lanes)] - floor.value)
        key = floor.value + ir.reduce_lanes(least.value, ir.minimum)
        next_floor = key + 1
        out[at[0], rank] = key
        floor.value = next_floor


def rank_sort(at: At, out: Stored, keys: Source) -> None:
    """Sort each `RUN` keys of a flat array. A key's place is the number of smaller keys in its run."""
    own = keys[at]
    first = ir.lane(at[0], 0) // RUN * RUN
    rank = ir.Variable(first, own.lanes)
    for other in ir.loop(RUN, unroll=8):
        rank.value = ir.where(keys[first + other] < own, rank.value + 1, rank.value)
    out[rank.value] = own
