"""The distinct rows of a matrix: a stable sort makes equal ones neighbours, and a prefix sum numbers the groups.

Rows of several elements first become single keys by prefix doubling: each round replaces every pair of neighbouring
columns by its rank among all such pairs.
"""

from typing import NamedTuple

from opwright import ir
from opwright.compiler import primitives
from opwright.ir import Value
from opwright.kernels.core.launch import ceil_div
from opwright.kernels.core.sources import At, Source, Stored
from opwright.kernels.sort.keys import ordinal_of, position
from opwright.schedules.compaction import nonzero_positions
from opwright.schedules.scan import prefix_sum
from opwright.schedules.top_k import sorted_keys
from opwright.tensors.tensor import Tensor


class Groups(NamedTuple):
    """Groups of equal rows, in ascending order."""

    #: Each group's first row, padded with -1.
    firsts: Tensor
    #: Each group's number of rows, padded with 0.
    counts: Tensor
    #: Each row's group.
    inverse: Tensor


def groups_of(rows: Tensor, size: int) -> Groups:
    """The first `size` groups of a matrix that is not empty. All NaNs are equal, and so are both zeros."""
    n, width = rows.shape
    while width > 1:
        ranks = _ranks(*_sorted(rows.reshape(n * width))).reshape(n, width)
        width = ceil_div(width, 2)
        rows = primitives.indexed(_pair, (n, width), ranks, dtype=ir.i64)
    keys, heads = _sorted(rows.reshape(n))
    starts = nonzero_positions(heads, size + 1)
    firsts = primitives.indexed(_first, (size,), starts, keys, dtype=ir.i64)
    counts = primitives.elementwise(_count, starts[:-1], starts[1:], n, dtype=ir.i64)
    return Groups(firsts, counts, _ranks(keys, heads))


def _sorted(x: Tensor) -> tuple[Tensor, Tensor]:
    """The sorted keys of a vector, and for each whether it begins a group."""
    keys = sorted_keys(x[None], x.size, False)[0]
    return keys, primitives.indexed(_is_head, x.shape, x, keys, dtype=ir.boolean)


def _is_head(at: At, x: Source, keys: Source) -> Value:
    """The key of an element of up to 32 bits holds its ordinal."""
    pair = (keys[at], keys[ir.maximum(at[0] - 1, 0)])
    own, before = (ordinal_of(x[position(key)], False) if x.dtype.itemsize == 8 else key >> 32 for key in pair)
    return (at[0] == 0) | (own != before)


def _ranks(keys: Tensor, heads: Tensor) -> Tensor:
    return primitives.each(_unsort, keys.shape, keys, prefix_sum(heads, 0, ir.i32), shape=keys.shape, dtype=ir.i64)


def _unsort(at: At, out: Stored, keys: Source, heads_so_far: Source) -> None:
    out[position(keys[at])] = heads_so_far[at] - 1


def _pair(at: At, ranks: Source) -> Value:
    """An odd last column is paired with itself."""
    row, column = at
    return (ranks[row, 2 * column] << 32) | ranks[row, ir.minimum(2 * column + 1, ranks.shape[1] - 1)]


def _first(at: At, starts: Source, keys: Source) -> Value:
    return ir.where(starts[at] < 0, -1, position(keys[ir.maximum(starts[at], 0)]))


def _count(start: Value, following: Value, n: Value) -> Value:
    return ir.where(start < 0, 0, ir.where(following < 0, n, following) - start)
