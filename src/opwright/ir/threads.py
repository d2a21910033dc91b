"""A thread's place in the grid, and how the threads of a workgroup cooperate: barriers, shuffles and reductions.

A workgroup (`group`) is CUDA's thread block, and a subgroup is its warp. A lane group is a power of two of consecutive
threads, which may be part of a warp or several warps.
"""

from collections.abc import Callable, Sequence

from opwright.ir import builder
from opwright.ir.arithmetic import bitcast, cast
from opwright.ir.arrays import shared
from opwright.ir.control import when
from opwright.ir.nodes import Value
from opwright.ir.types import arithmetic_type, i32, u32

#: Kernels are launched with fewer workgroups than this.
MAX_GROUPS = 1 << 30

#: Merges two partial results, each a tuple of values.
Combine = Callable[[Sequence[Value], Sequence[Value]], Sequence[Value]]


def group_id() -> Value:
    return builder.narrow(builder.pure("group_id", i32, 1, ()), 0, MAX_GROUPS - 1)


def group_size() -> int:
    return builder.current().group_size


def thread_id() -> Value:
    size = builder.current().group_size
    if size == 1:
        return builder.constant(0, i32)
    return builder.narrow(builder.pure("thread_id", i32, 1, ()), 0, size - 1)


def barrier() -> None:
    """Wait for the whole workgroup. What it wrote to shared arrays before is visible after."""
    if builder.current().group_size > 1:
        builder.append("barrier")


def brief() -> None:
    """A hint that this kernel is small and short. The next may start beside it at once, to load its weights."""
    builder.current().is_brief = True


def shuffle_xor(x: Value, mask: int) -> Value:
    """`x` as thread `thread_id() ^ mask` has it. The mask is below the subgroup size, and all its threads take part."""
    if x.dtype.itemsize == 8:
        return bitcast(shuffle_xor(bitcast(x, u32), mask), x.dtype)
    word = cast(x, arithmetic_type(x.dtype))
    return cast(builder.append("shuffle_xor", word.dtype, word.lanes, (word,), mask), x.dtype)


def reduce_lane_group(values: Sequence[Value], combine: Combine, size: int) -> Sequence[Value]:
    """Combine partial results over each lane group of `size` threads. All of them get the result.

    It is a butterfly of shuffles within a warp, and goes through shared memory beyond. The whole workgroup must call
    this together. `combine` must be commutative, so that all get the same bits.
    """
    subgroup = min(builder.capabilities().subgroup_size, size)
    values = _butterfly(values, combine, subgroup)
    while subgroup < size:
        values, subgroup = _reduce_through_shared(values, combine, subgroup, size)
    return values


def sum_lane_group(values: Sequence[Value], size: int) -> Sequence[Value]:
    """The sum of each value over the lane group."""
    return reduce_lane_group(values, lambda a, b: [x + y for x, y in zip(a, b)], size)


def any_thread(condition: Value) -> Value:
    """Whether the condition holds in some thread of the workgroup. All must call this. It may guard a barrier."""
    if group_size() == 1:
        return condition
    flag = shared(i32, 1)
    with when(thread_id() == 0):
        flag[0] = 0
    barrier()
    with when(condition):
        flag[0] = 1
    barrier()
    found = flag[0] != 0
    barrier()  # the next iteration of a loop may clear the flag
    return found


def _butterfly(values: Sequence[Value], combine: Combine, size: int) -> Sequence[Value]:
    for step in range(size.bit_length() - 1):
        values = combine(values, [shuffle_xor(value, 1 << step) for value in values])
    return values


def _reduce_through_shared(
    values: Sequence[Value], combine: Combine, part: int, size: int
) -> tuple[Sequence[Value], int]:
    """Given one result in each run of `part` threads, merge neighbouring runs. Returns the new length of a run."""
    thread = thread_id()
    subgroup = min(builder.capabilities().subgroup_size, part)
    count = min(size // part, max(subgroup, 16))
    kinds = [(arithmetic_type(value.dtype), group_size() // part * value.lanes) for value in values]
    spare = builder.current().spare
    arrays = [spare[kind].pop() if spare.get(kind) else shared(*kind) for kind in kinds]
    with when(thread % part == 0):
        for array, value in zip(arrays, values):
            array.store(thread // part * value.lanes, value)
    barrier()

    def read(slot: Value) -> Sequence[Value]:
        return [cast(array.load(slot * value.lanes, value.lanes), value.dtype) for array, value in zip(arrays, values)]

    first = thread // (part * count) * count
    if 4 < count <= subgroup:
        merged = _butterfly(read(first + thread % count), combine, count)
    else:
        merged = read(first)
        for slot in range(1, count):
            merged = combine(merged, read(first + slot))
    # The next iteration of a loop may write the arrays again, so there is a barrier. After it they are free for the
    # next reduction, which is worth a barrier in any case if small subgroups make them large.
    if len(builder.current().blocks) > 1 or builder.capabilities().subgroup_size < 8:
        barrier()
        for kind, array in zip(kinds, arrays):
            spare.setdefault(kind, []).append(array)
    return merged, part * count
