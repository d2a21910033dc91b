"""Positions that come from data: making them safe, and finding those that come twice."""

from math import prod

from opwright import ir
from opwright.compiler import primitives
from opwright.errors import require
from opwright.ir import DType, Int, Value
from opwright.kernels.core.formula import Formula
from opwright.kernels.core.launch import INDEX_LIMIT, Planner
from opwright.kernels.core.map import plan_each
from opwright.kernels.core.sources import At, Source, Stored
from opwright.kernels.reduce.row import Row
from opwright.schedules.ordering import LONGEST_ROW, first_positions, int32_of, position
from opwright.tensors.tensor import Tensor, broadcast_to

#: Up to this many pairs, comparing them all costs less than a sort: on a CPU, and on a GPU.
_CPU_PAIRS, _GPU_PAIRS = 1 << 16, 1 << 20
#: And so it does for lines of up to this length, however many there are.
_SHORT_LINE = 64
#: On a GPU, a table of every place takes at most one part in this many of the largest allocation.
_TABLE_SHARE = 64


def located(index: Value, extent: Int, wraps: bool) -> tuple[Value, Value]:
    """A position that is safe to use on an axis that is not empty, and whether the index names it."""
    extent = ir.value_of(extent)
    index = ir.cast(index, ir.i32 if index.dtype is ir.i32 and extent.dtype is ir.i32 else ir.i64)
    if wraps:
        index = ir.where(index < 0, index + extent, index)
    inside = (index >= 0) & (index < extent)
    return ir.assume(ir.cast(ir.where(inside, index, 0), extent.dtype), 0, extent.high - 1), inside


def _place(index: Value, extent: Int, wraps: bool) -> Value:
    """The position that an index names, or the extent if it names none."""
    place, inside = located(index, extent, wraps)
    return ir.where(inside, place, extent)


def _place_type(extent: int) -> DType:
    return ir.i32 if extent < INDEX_LIMIT else ir.i64


def in_order(lines: Tensor, extent: int, wraps: bool) -> tuple[Tensor | None, Tensor]:
    """Keys whose `position`s sort each line of a matrix of indices stably, after the places if no key can hold one."""
    require(lines.shape[1] <= LONGEST_ROW, f"there are {lines.shape[1]} indices, and may be at most {LONGEST_ROW}")
    places = primitives.elementwise(_place, lines, extent, wraps, dtype=_place_type(extent))
    return None if places.dtype is ir.i32 else places, first_positions(places, lines.shape[1], False)


def place_at(places: Source | None, keys: Source, line: Int, rank: Int) -> Value:
    """Of what `in_order` gives, the place that has this rank in its line."""
    key = keys[line, rank]
    return int32_of(key) if places is None else places[line, position(key)]


def _unless_later(row: Row, others: Source, lines: Source, extent: Source, wraps: bool) -> Value:
    own = _place(lines[row.index], extent[()], wraps)
    later = row.sum(lambda at: ir.cast((_place(others[at], extent[()], wraps) == own) & (at[-1] > at[-2]), ir.i32))
    return ir.where(later > 0, -1, own)


def _unless_next(at: At, out: Stored, places: Source | None, keys: Source) -> None:
    line, rank = at
    last = keys.shape[1] - 1
    place, following = (place_at(places, keys, line, each) for each in (rank, ir.minimum(rank + 1, last)))
    out[line, position(keys[at])] = ir.where((rank < last) & (following == place), -1, place)


def _sign(at: At, out: Stored, lines: Source, wraps: bool) -> None:
    """Each index in turn leaves its number at its place. The other places stay unwritten, and are never read."""
    for number in ir.loop(lines.shape[1]):
        out[at[0], _place(lines[at[0], number], out.shape[1] - 1, wraps)] = number


def _clear(at: At, out: Stored, lines: Source, wraps: bool) -> None:
    out[at[0], _place(lines[at], out.shape[1] - 1, wraps)] = 0


def _outbid(at: At, out: Stored, lines: Source, wraps: bool) -> None:
    out.store_max((at[0], _place(lines[at], out.shape[1] - 1, wraps)), at[1])


def _plan_signing(planner: Planner, out: Stored, lines: Source, wraps: bool) -> None:
    """What `_sign` leaves, with a thread for each index."""
    for formula in (_clear, _outbid):
        plan_each(planner, Formula(formula), lines.shape, (out, lines, wraps), vectors=False)


def _unless_overwritten(at: At, signed: Source, lines: Source, wraps: bool) -> Value:
    place = _place(lines[at], signed.shape[1] - 1, wraps)
    return ir.where(signed[at[0], place] == at[1], place, -1)


def last_places(lines: Tensor, extent: int, wraps: bool) -> Tensor:
    """The places that a matrix of indices names. One that comes again later in its line is put out of range."""
    count, n = lines.shape
    dtype = _place_type(extent)
    capabilities = lines.device.capabilities
    few = n <= _SHORT_LINE or count * n * n <= (_CPU_PAIRS if capabilities.is_cpu else _GPU_PAIRS)
    table = (count, extent + 1)
    signs = _SHORT_LINE < n <= LONGEST_ROW and extent <= n * n
    if signs and capabilities.is_cpu:
        signed = primitives.each(_sign, (count,), lines, wraps, shape=table, dtype=ir.i32, work=n)
    elif few:
        operands = (broadcast_to(lines[:, None], (count, n, n)), lines, primitives.number(extent, dtype), wraps)
        return primitives.rows(_unless_later, *operands, dtype=dtype, reductions=1, keep=False)
    elif signs and prod(table) * ir.i32.itemsize <= capabilities.max_allocation // _TABLE_SHARE:
        signed = primitives.template(_plan_signing, table, lines, wraps, dtype=ir.i32)
    else:
        ordered = in_order(lines, extent, wraps)
        return primitives.each(_unless_next, lines.shape, *ordered, shape=lines.shape, dtype=dtype)
    return primitives.indexed(_unless_overwritten, lines.shape, signed, lines, wraps, dtype=dtype)
