"""Duplicate indices."""

from math import prod

from opwright import ir
from opwright.compiler import primitives
from opwright.ir import Value
from opwright.kernels import tuning
from opwright.kernels.core.formula import Formula
from opwright.kernels.core.launch import Planner
from opwright.kernels.core.map import plan_each
from opwright.kernels.core.sources import At, Source, Stored
from opwright.kernels.reduce.row import Row
from opwright.kernels.sort.keys import LONGEST_ROW, position
from opwright.schedules.indices import in_order, place_at, place_of, place_type
from opwright.tensors.tensor import Tensor, broadcast_to


def last_places(lines: Tensor, extent: int, wraps: bool) -> Tensor:
    """The places that a matrix of indices names. One that comes again later in its line is put out of range."""
    count, n = lines.shape
    dtype = place_type(extent)
    capabilities = lines.device.capabilities
    few = n <= tuning.DUPLICATES_SHORT_LINE or count * n * n <= tuning.DUPLICATES_MAX_PAIRS.on(capabilities)
    table = (count, extent + 1)
    signs = tuning.DUPLICATES_SHORT_LINE < n <= LONGEST_ROW and extent <= n * n
    if signs and capabilities.is_cpu:
        signed = primitives.each(_sign, (count,), lines, wraps, shape=table, dtype=ir.i32, work=n)
    elif few:
        operands = (broadcast_to(lines[:, None], (count, n, n)), lines, primitives.number(extent, dtype), wraps)
        return primitives.rows(_unless_later, *operands, dtype=dtype, reductions=1, keep=False)
    elif signs and prod(table) * ir.i32.itemsize <= capabilities.max_allocation // tuning.DUPLICATES_GPU_TABLE_SHARE:
        signed = primitives.template(_plan_signing, table, lines, wraps, dtype=ir.i32)
    else:
        ordered = in_order(lines, extent, wraps)
        return primitives.each(_unless_next, lines.shape, *ordered, shape=lines.shape, dtype=dtype)
    return primitives.indexed(_unless_overwritten, lines.shape, signed, lines, wraps, dtype=dtype)


def _unless_later(row: Row, others: Source, lines: Source, extent: Source, wraps: bool) -> Value:
    own = place_of(lines[row.index], extent[()], wraps)
    later = row.sum(lambda at: ir.cast((place_of(others[at], extent[()], wraps) == own) & (at[-1] > at[-2]), ir.i32))
    return ir.where(later > 0, -1, own)


def _unless_next(at: At, out: Stored, places: Source | None, keys: Source) -> None:
    line, rank = at
    last = keys.shape[1] - 1
    place, following = (place_at(places, keys, line, each) for each in (rank, ir.minimum(rank + 1, last)))
    out[line, position(keys[at])] = ir.where((rank < last) & (following == place), -1, place)


def _sign(at: At, out: Stored, lines: Source, wraps: bool) -> None:
    """Each index in turn leaves its number at its place. The other places stay unwritten, and are never read."""
    for number in ir.loop(lines.shape[1]):
        out[at[0], place_of(lines[at[0], number], out.shape[1] - 1, wraps)] = number


def _clear(at: At, out: Stored, lines: Source, wraps: bool) -> None:
    out[at[0], place_of(lines[at], out.shape[1] - 1, wraps)] = 0


def _outbid(at: At, out: Stored, lines: Source, wraps: bool) -> None:
    out.store_max((at[0], place_of(lines[at], out.shape[1] - 1, wraps)), at[1])


def _plan_signing(planner: Planner, out: Stored, lines: Source, wraps: bool) -> None:
    """What `_sign` leaves, with a thread for each index."""
    for formula in (_clear, _outbid):
        plan_each(planner, Formula(formula), lines.shape, (out, lines, wraps), vectors=False)


def _unless_overwritten(at: At, signed: Source, lines: Source, wraps: bool) -> Value:
    place = place_of(lines[at], signed.shape[1] - 1, wraps)
    return ir.where(signed[at[0], place] == at[1], place, -1)
