"""Mixture-of-experts routing."""

from opwright import ir
from opwright.compiler import primitives
from opwright.ir import DType, Int, Value
from opwright.kernels import tuning
from opwright.kernels.core.launch import ceil_div, floor_power
from opwright.kernels.core.sources import At, Source
from opwright.schedules.gather import gather_along
from opwright.schedules.scan import prefix_sum
from opwright.tensors.dtypes import plain_dtype
from opwright.tensors.tensor import Tensor


def expert_matmul(x: Tensor, w: Tensor, ids: Tensor, dtype: DType) -> Tensor:
    """`x[i] @ w[ids[i]].T` for each position i of `ids`. Nothing is empty, and an id out of range is clamped."""
    experts, outputs, depth = w.shape
    uses = ids.size
    shape = (*ids.shape, outputs)
    picks = primitives.elementwise(_clamped, ids, experts, dtype=ir.i32).reshape(uses)
    if uses < experts * tuning.EXPERT_SORT_MIN_TOKENS:
        return primitives.product(x.reshape(uses, 1, depth), w, dtype, picks).reshape(shape)
    # Each expert's last tile is half empty on average, so a tile is a fraction of its uses.
    fewest, most = tuning.EXPERT_TILE_ROWS.on(x.device.capabilities)
    height = min(max(floor_power(ceil_div(uses, 2 * experts)), fewest), most)
    return _grouped(x.reshape(uses, depth), w, picks, height, dtype).reshape(shape)


def _clamped(index: Value, experts: Value) -> Value:
    return ir.clamp(ir.cast(index, ir.i64), 0, experts - 1)


def _grouped(x: Tensor, w: Tensor, picks: Tensor, height: int, dtype: DType) -> Tensor:
    """Sort the uses into tiles of one expert each, so that its weights are read once for `height` of them."""
    experts, uses = len(w), len(picks)
    chosen = primitives.indexed(lambda at, picks: picks[at[1]] == at[0], (experts, uses), picks, dtype=ir.boolean)
    ranks = prefix_sum(chosen, 1, ir.i64)
    ends = prefix_sum(
        primitives.elementwise(lambda n: (n + height - 1) // height, ranks[:, -1], dtype=ir.i32), 0, ir.i64
    )
    tiles = min(uses, (uses + experts * (height - 1)) // height)  # however the uses fall
    # None of these three reads another, so a GPU runs them as one launch.
    owners = primitives.indexed(_owner, (tiles,), ends, dtype=ir.i32)
    members = primitives.indexed(_member, (tiles, height), ends, ranks, height, dtype=ir.i32)
    seats = primitives.indexed(_seat, (uses,), picks, ends, ranks, height, dtype=ir.i32)
    sums = primitives.product(gather_along(x, members, 0, plain_dtype(x.dtype), wraps=False), w, dtype, owners)
    return gather_along(sums.reshape(tiles * height, -1), seats, 0, dtype, wraps=False)


def _count_below(rising: Source, outer: At, limit: Value) -> Value:
    """How many of a rising row's elements lie below a limit."""
    size = rising.shape[-1]
    count = ir.Variable(0, limit.lanes)
    for bit in ir.loop(ir.value_of(size).high.bit_length()):
        step = 1 << (ir.value_of(size).high.bit_length() - 1) >> bit
        with ir.when(step <= size):  # each round waits for a load
            more = count.value + step
            below = (more <= size) & (rising[(*outer, ir.clamp(more, 1, size) - 1)] < limit)
            count.value = ir.where(below, more, count.value)
    return count.value


def _first_tile(ends: Source, expert: Value) -> Value:
    return ir.where(expert > 0, ends[ir.maximum(expert - 1, 0)], 0)


def _owner(at: At, ends: Source) -> Value:
    return ir.minimum(_count_below(ends, (), at[0] + 1), ends.shape[0] - 1)


def _member(at: At, ends: Source, ranks: Source, height: Int) -> Value:
    """A seat that no use takes gets one past the last, which reads as zeros."""
    expert = _owner(at, ends)
    return _count_below(ranks, (expert,), (at[0] - _first_tile(ends, expert)) * height + at[1] + 1)


def _seat(at: At, picks: Source, ends: Source, ranks: Source, height: Int) -> Value:
    return _first_tile(ends, picks[at]) * height + ranks[picks[at], at[0]] - 1
