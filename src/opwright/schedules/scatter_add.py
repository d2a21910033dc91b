"""Deterministic scatter-add."""

from opwright import ir
from opwright.compiler import primitives
from opwright.ir import DType, Value
from opwright.ir.types import arithmetic_type
from opwright.kernels import tuning
from opwright.kernels.core.sources import At, Source, Stored
from opwright.kernels.sort.keys import position
from opwright.schedules.indices import in_order, place_at
from opwright.tensors.dtypes import plain_dtype
from opwright.tensors.tensor import Tensor

#: The rows that share an index are neighbours once sorted. Blocks of this many are summed first, then blocks of
#: those, and so on. So no thread adds many rows, however often one index comes.
_BLOCK = 16


def scatter_add(rows: Tensor, indices: Tensor, extent: int, wraps: bool) -> Tensor:
    """[outer, indices, inner] gives [outer, extent, inner]."""
    outer, n, inner = rows.shape
    wide = arithmetic_type(plain_dtype(rows.dtype))
    places, keys = in_order(indices.reshape(1, n), extent, wraps)
    halvings = primitives.number(n.bit_length(), ir.i32)
    starts = primitives.indexed(_start, (extent + 1,), places, keys, halvings, dtype=ir.i32)
    levels = [rows]
    while levels[-1].shape[1] > 2 * _BLOCK:
        shape = (outer, levels[-1].shape[1] // _BLOCK, inner)
        span = primitives.number(_BLOCK ** len(levels), ir.i32)
        operands = (levels[-1], places, keys, span, len(levels) == 1)
        levels.append(primitives.each(_block, shape, *operands, shape=shape, dtype=wide, vectors=True, work=_BLOCK))
    parts = tuning.SCATTER_ADD_VECTORS.on(rows.device.capabilities)
    parts = parts if inner % (parts * 128) == 0 else 1
    domain, given = (outer, extent, inner // parts), (starts, keys, (parts,), *levels)
    shape = (outer, extent, inner)
    work = 1 + n // extent
    return primitives.each(_total, domain, *given, shape=shape, dtype=rows.dtype, vectors=True, work=work)


def _start(at: At, places: Source | None, keys: Source, halvings: Source) -> Value:
    """How many of the places lie below this one."""
    n = keys.shape[1]
    below = ir.Variable(0, at[0].lanes)
    for halving in ir.loop(halvings[()]):
        trial = below.value + (1 << (halvings[()] - 1 - halving))
        less = place_at(places, keys, 0, ir.assume(ir.minimum(trial, n) - 1, 0)) < at[0]
        below.value = ir.where((trial <= n) & less, trial, below.value)
    return below.value


def _term(at: At, rank: Value, rows: Source, keys: Source | None, wide: DType) -> Value:
    """One of the sorted rows, or without `keys` the sum of a block."""
    rank = ir.assume(rank, 0)
    return ir.cast(rows[at[0], rank if keys is None else position(keys[0, rank]), at[2]], wide)


def _block(at: At, out: Stored, rows: Source, places: Source | None, keys: Source, span: Source, sorts: bool) -> None:
    """A block is only ever used if all its `span` rows share a place, so the others stay unwritten."""
    total = ir.Variable(ir.cast(0, out.dtype), at[2].lanes)
    first = at[1] * span[()]
    with ir.when(place_at(places, keys, 0, first) == place_at(places, keys, 0, first + span[()] - 1)):
        for i in ir.loop(_BLOCK, unroll=4):
            total.value = total.value + _term(at, at[1] * _BLOCK + i, rows, keys if sorts else None, out.dtype)
        out[at] = total.value


def _total(at: At, out: Stored, starts: Source, keys: Source, spread: tuple[int], *levels: Source) -> None:
    """Each level gives the two ends of the run, and leaves its whole blocks to the next."""
    wide = arithmetic_type(out.dtype)
    (parts,) = spread
    places = [(*at[:2], at[2] + part * (out.shape[2] // parts)) for part in range(parts)]
    totals = [ir.Variable(ir.cast(0, wide), at[2].lanes) for _ in places]
    low, high = (ir.assume(starts[at[1] + end], 0) for end in (0, 1))
    with ir.when(low < high):
        for rows in levels:
            first = (low + _BLOCK - 1) // _BLOCK
            last = first if rows is levels[-1] else ir.maximum(high // _BLOCK, first)
            skipped = (last - first) * _BLOCK
            sums = [ir.Variable(ir.cast(0, wide), at[2].lanes) for _ in places]
            for i in ir.loop(low, high - skipped, unroll=int(parts == 1)):
                rank = ir.where(i < first * _BLOCK, i, i + skipped)
                for place, each in zip(places, sums):
                    each.value += _term(place, rank, rows, keys if rows is levels[0] else None, wide)
            for total, each in zip(totals, sums):
                total.value += each.value
            low, high = first, last
    for place, total in zip(places, totals):
        out[place] = total.value
