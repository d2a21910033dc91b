"""Mixture-of-experts routing: a counting sort of tokens by expert, then a grouped GEMM.

A token here is one row of the input with one expert id, so a token that visits two experts counts twice. A few tokens
run as one GEMV each. Many are sorted into tiles that each belong to one expert, whose weights are then read once for
a whole tile. Three tables describe the sort:

- the expert id of each tile;
- the sorted token ids, which say which token is in each row of each tile;
- the inverse permutation, which says in which row each token's result is.
"""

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
    experts, n, k = w.shape
    tokens = ids.size
    shape = (*ids.shape, n)
    ids = primitives.elementwise(_clamped, ids, experts, dtype=ir.i32).reshape(tokens)
    if tokens < experts * tuning.EXPERT_SORT_MIN_TOKENS:
        return primitives.matmul(x.reshape(tokens, 1, k), w, dtype, ids).reshape(shape)
    # An expert's last tile is half padding on average, so a tile holds about half of the average expert's tokens.
    fewest, most = tuning.EXPERT_TILE_ROWS.on(x.device.capabilities)
    tile_rows = min(max(floor_power(ceil_div(tokens, 2 * experts)), fewest), most)
    return _grouped_gemm(x.reshape(tokens, k), w, ids, tile_rows, dtype).reshape(shape)


def _clamped(index: Value, experts: Value) -> Value:
    return ir.clamp(ir.cast(index, ir.i64), 0, experts - 1)


def _grouped_gemm(x: Tensor, w: Tensor, ids: Tensor, tile_rows: int, dtype: DType) -> Tensor:
    experts = len(w)
    tokens = len(ids)
    one_hot = primitives.indexed(lambda at, ids: ids[at[1]] == at[0], (experts, tokens), ids, dtype=ir.boolean)
    counts = prefix_sum(one_hot, 1, ir.i64)  # [e, t] is how many of tokens 0 to t go to expert e
    expert_tiles = primitives.elementwise(lambda n: (n + tile_rows - 1) // tile_rows, counts[:, -1], dtype=ir.i32)
    tile_ends = prefix_sum(expert_tiles, 0, ir.i64)
    tiles = min(tokens, (tokens + experts * (tile_rows - 1)) // tile_rows)  # the most that any routing needs
    # None of these three reads another, so a GPU runs them as one launch.
    expert_ids = primitives.indexed(_expert_id, (tiles,), tile_ends, dtype=ir.i32)
    token_ids = primitives.indexed(_sorted_token_id, (tiles, tile_rows), tile_ends, counts, tile_rows, dtype=ir.i32)
    inverse = primitives.indexed(_inverse_permutation, (tokens,), ids, tile_ends, counts, tile_rows, dtype=ir.i32)
    sorted_x = gather_along(x, token_ids, 0, plain_dtype(x.dtype), wraps=False)
    sorted_out = primitives.matmul(sorted_x, w, dtype, expert_ids)
    return gather_along(sorted_out.reshape(tiles * tile_rows, -1), inverse, 0, dtype, wraps=False)


def _lower_bound(ascending: Source, outer: At, limit: Value) -> Value:
    """Binary search: how many elements of the ascending row `outer` lie below a limit."""
    size = ascending.shape[-1]
    count = ir.Variable(0, limit.lanes)
    for bit in ir.loop(ir.value_of(size).high.bit_length()):
        step = 1 << (ir.value_of(size).high.bit_length() - 1) >> bit
        with ir.when(step <= size):  # a step longer than the row cannot succeed, and would still wait for its load
            more = count.value + step
            below = (more <= size) & (ascending[(*outer, ir.clamp(more, 1, size) - 1)] < limit)
            count.value = ir.where(below, more, count.value)
    return count.value


def _first_tile(tile_ends: Source, expert: Value) -> Value:
    return ir.where(expert > 0, tile_ends[ir.maximum(expert - 1, 0)], 0)


def _expert_id(at: At, tile_ends: Source) -> Value:
    """Tiles that the routing leaves unused go to the last expert, and hold only padding."""
    return ir.minimum(_lower_bound(tile_ends, (), at[0] + 1), tile_ends.shape[0] - 1)


def _sorted_token_id(at: At, tile_ends: Source, counts: Source, tile_rows: Int) -> Value:
    """An expert's tile is padded with an out-of-range token id, so the gather gives zeros there."""
    expert = _expert_id(at, tile_ends)
    return _lower_bound(counts, (expert,), (at[0] - _first_tile(tile_ends, expert)) * tile_rows + at[1] + 1)


def _inverse_permutation(at: At, ids: Source, tile_ends: Source, counts: Source, tile_rows: Int) -> Value:
    return _first_tile(tile_ends, ids[at]) * tile_rows + counts[ids[at], at[0]] - 1
