"""Tiled transpose on a GPU, for a map whose operand is contiguous along another axis than its result.

A workgroup reads a tile with its threads along the operand's fastest axis, passes it through shared memory, and writes
it with its threads along the last axis. So both sides coalesce. The tile's rows run over all the axes but the last.
"""

from math import prod
from typing import NamedTuple

from opwright import ir
from opwright.ir import DType, Value
from opwright.ir.types import UNSIGNED
from opwright.kernels import tuning
from opwright.kernels.core import sources, views
from opwright.kernels.core.binding import bind
from opwright.kernels.core.launch import Arguments, Planner, ceil_div, ceil_power
from opwright.kernels.core.sources import VECTOR_BYTES, At, Elementwise, Epilogue, Indexed, Source, Stored
from opwright.sizes import ample, divides, gcd, typical


class _Tiling(NamedTuple):
    #: The axis along which the tile's rows follow one another.
    axis: int
    rows: int
    columns: int
    load_lanes: int
    store_lanes: int


def transposed_axis(source: Source) -> int | None:
    """The axis along which a large operand is contiguous in memory, or nearly so, if that is not the last."""
    most = max((typical(part.nbytes) for part in sources.parts(source) if isinstance(part, Stored)), default=0)
    for part, strides in sources.layouts(source):
        if 4 * typical(part.nbytes) >= most and strides and abs(strides[-1]) > 1:
            step, axis = min((abs(ample(stride)), axis) for axis, stride in enumerate(strides) if stride)
            if axis < source.ndim - 1 and step * part.dtype.itemsize <= VECTOR_BYTES:
                return axis
    return None


def plan(planner: Planner, target: Stored, source: Source, axis: int) -> None:
    staged = _staged(source)
    *outer, width = target.shape
    size = planner.group_size(tuning.MAP_GPU_GROUP_SIZE)
    word_bytes = _word(staged.dtype).itemsize
    # Two workgroups that each write part of one sector of memory are slow. Wider tiles have fewer such edges.
    ragged = not all(divides(VECTOR_BYTES, stride * target.dtype.itemsize) for stride in target.strides[:-1])
    thread_bytes, most_columns = tuning.TRANSPOSE_GPU_RAGGED_TILE if ragged else tuning.TRANSPOSE_GPU_TILE
    elements = size * thread_bytes // word_bytes
    while elements * word_bytes * 2 > planner.capabilities.shared_bytes:
        elements //= 2
    columns = min(ceil_power(ample(width)), most_columns, size)
    most_lanes = max(1, elements // size)
    addressed = any(isinstance(part, Indexed) for part in sources.parts(staged))
    load_lanes = 1 if addressed else gcd(outer[axis], most_lanes, sources.aligned_lanes(staged, axis))
    store_lanes = gcd(width, most_lanes, sources.aligned_lanes(target, -1))
    tiling = _Tiling(axis, elements // columns, columns, load_lanes, store_lanes)
    arguments = Arguments(planner.capabilities, largest_offset=sources.largest_offset(target, source), fixed=True)
    epilogue = Epilogue.after(staged, source, target).bind(arguments)
    spec = (bind(staged, arguments), epilogue, tiling, arguments.count(prod(outer), load_lanes))
    groups = ceil_div(prod(outer), tiling.rows) * ceil_div(width, columns)
    planner.launch("transpose", _kernel, spec, arguments, groups, size)


def _staged(source: Source) -> Source:
    """The part of a source that goes through shared memory. Operands that are not transposed are read after it."""
    if isinstance(source, Elementwise):
        arrays = [x for x in source.operands if isinstance(x, Source) and any(sources.layouts(x))]
        transposed = [x for x in arrays if transposed_axis(x) is not None]
        if len(transposed) == 1 < len(arrays):
            return _staged(transposed[0])
    return source


def _word(dtype: DType) -> DType:
    """What holds an element in shared memory."""
    return UNSIGNED[max(dtype.itemsize, 4)]


def _kernel(staged: Source, epilogue: Epilogue, tiling: _Tiling, rows: Value) -> None:
    axis, tile_rows, tile_columns, load_lanes, store_lanes = tiling
    *outer, width = staged.shape
    outer.append(outer.pop(axis))
    group = ir.cast(ir.group_id(), rows.dtype)
    tiles_across = ir.maximum(ceil_div(width, tile_columns), 1)
    first_row = ir.assume(group // tiles_across * tile_rows, 0, rows.high)
    first_column = group % tiles_across * tile_columns
    pitch = tile_rows + 1  # odd, so that a row's elements lie in different banks
    tile = ir.shared(_word(staged.dtype), tile_columns * pitch)

    def position(row: Value, column: Value, row_lanes: int, column_lanes: int) -> At:
        """A position past an edge is clamped, so loads need no mask."""
        *others, along = views.unravel(ir.assume(ir.minimum(first_row + row, rows - row_lanes), 0), outer)
        along = ir.ramp(ir.assume(along, 0, None, row_lanes), row_lanes)
        across = ir.ramp(ir.minimum(first_column + column, width - column_lanes), column_lanes)
        return (*others[:axis], along, *others[axis:], across)

    loads = views.deal_tile(tile_columns, tile_rows, load_lanes)
    values = [staged[position(row, column, load_lanes, 1)] for column, row in loads]
    for (column, row), value in zip(loads, values):
        tile[ir.ramp(column * pitch + row, load_lanes)] = _to_word(value)
    ir.barrier()
    stores = views.deal_tile(tile_rows, tile_columns, store_lanes)
    places = [position(row, column, 1, store_lanes) for row, column in stores]
    words = [tile[ir.ramp(column, store_lanes) * pitch + row] for row, column in stores]
    values = [epilogue.finish(at, _from_word(word, staged.dtype)) for at, word in zip(places, words)]
    for (row, column), at, value in zip(stores, places, values):
        with ir.when((first_row + row < rows) & (first_column + column < width)):
            epilogue.target[at] = value


def _to_word(value: Value) -> Value:
    return value if value.dtype is ir.boolean else ir.bits_of(value)


def _from_word(word: Value, dtype: DType) -> Value:
    return word != 0 if dtype is ir.boolean else ir.bitcast(ir.cast(word, UNSIGNED[dtype.itemsize]), dtype)
