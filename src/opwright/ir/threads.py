"""A thread's place in the grid, and how the threads of a group work together."""

from collections.abc import Callable, Sequence

from opwright.ir import builder
from opwright.ir.arithmetic import bitcast, cast
from opwright.ir.arrays import shared
from opwright.ir.control import when
from opwright.ir.nodes import Value
from opwright.ir.types import arithmetic_type, i32, u32

#: Kernels are launched with fewer groups than this.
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
    """Wait for the whole group. What it wrote to shared arrays before is visible after."""
    if builder.current().group_size > 1:
        builder.append("barrier")


def shuffle_xor(x: Value, mask: int) -> Value:
    """`x` as thread `thread_id() ^ mask` has it. The mask is below the subgroup size, and all its threads take part."""
    if x.dtype.itemsize == 8:
        return bitcast(shuffle_xor(bitcast(x, u32), mask), x.dtype)
    word = cast(x, arithmetic_type(x.dtype))
    return cast(builder.append("shuffle_xor", word.dtype, word.lanes, (word,), mask), x.dtype)


def reduce_lane_group(values: Sequence[Value], combine: Combine, size: int) -> Sequence[Value]:
    """Merge partial results over each team of `size` consecutive threads, a power of two. All get the result.

    The whole group must call this together. `combine` must be commutative, so that all get the same bits.
    """
    subgroup = min(builder.capabilities().subgroup_size, size)
    values = _butterfly(values, combine, subgroup)
    while subgroup < size:
        values, subgroup = _across_parts(values, combine, subgroup, size)
    return values


def sum_lane_group(values: Sequence[Value], size: int) -> Sequence[Value]:
    """The sum of each value over the team."""
    return reduce_lane_group(values, lambda a, b: [x + y for x, y in zip(a, b)], size)


def any_thread(condition: Value) -> Value:
    """Whether the condition holds in some thread of the group, which must all call this. It may guard a barrier."""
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
    barrier()  # a loop may come round and clear it
    return found


def _butterfly(values: Sequence[Value], combine: Combine, size: int) -> Sequence[Value]:
    for step in range(size.bit_length() - 1):
        values = combine(values, [shuffle_xor(value, 1 << step) for value in values])
    return values


def _across_parts(values: Sequence[Value], combine: Combine, part: int, size: int) -> tuple[Sequence[Value], int]:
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
    # A loop may come round and write the arrays again. With small subgroups they are large, and worth reusing.
    if len(builder.current().blocks) > 1 or builder.capabilities().subgroup_size < 8:
        barrier()
        for kind, array in zip(kinds, arrays):
            spare.setdefault(kind, []).append(array)
    return merged, part * count
