"""Stores values in a state, plain or quantised, at positions that come from indices."""

from collections.abc import Callable

from opwright import ir
from opwright.compiler import primitives
from opwright.ir import Value
from opwright.kernels.core.formula import touching
from opwright.kernels.core.sources import At, Quantized, Source, Stored
from opwright.kernels.core.views import Shape
from opwright.kernels.quantize.blocks import no_grid
from opwright.ops.casting import cast
from opwright.ops.definition import FLOATS
from opwright.ops.helpers.rules import accept, require
from opwright.ops.quantization import stored_blocks
from opwright.quant.formats import UNIT, Format
from opwright.quant.readers import Block
from opwright.tensors.state import State
from opwright.tensors.tensor import Tensor, broadcast_to

#: Takes a value's position, the state's shape and the indices. Gives the value's place in the state, and whether that
#: is in range.
Target = Callable[[At, At, Source], tuple[At, Value]]


def values_to_write(values: Tensor, state: State, domain: Shape, whole_rows: bool) -> Tensor:
    """The values, converted and broadcast to `domain`. `whole_rows` says that the last axis is not indexed."""
    if not isinstance(state.dtype, Format):
        return broadcast_to(values if values.dtype is state.dtype else cast(values, state.dtype), domain)
    require(whole_rows, f"a {state.dtype} state is written in whole rows, so no index may move along its last axis")
    accept("what a quantised state is given", values, FLOATS)
    return broadcast_to(values, domain)


def write_at(target: Target, state: State, values: Tensor, indices: Tensor, whole_rows: bool) -> Tensor:
    """Store `values_to_write` at their targets, which must all differ. A quantised state is written by blocks."""

    @touching(0)
    def store(at: At, out: Stored, values: Source, indices: Source) -> None:
        place, inside = target(at, out.shape, indices)
        with ir.when(inside):
            out[place] = values[at]

    @touching(0, UNIT)
    def store_unit(at: At, out: Quantized, blocks: Source, indices: Source, *extents: Value) -> None:
        (*row, unit), inside = target(at, out.shape, indices)
        block = (_row_number(at[:-1], extents), unit // (out.packing.format.block // UNIT))
        with ir.when(inside):
            read = Block(lambda item: blocks[(*block, item)], blocks.dtype.itemsize, no_grid)
            out.row(_row_number(tuple(row), out.shape)).store(read, unit)

    if not isinstance(state.dtype, Format):
        return primitives.write(store, values.shape, state, values, indices, vectors=whole_rows, once=[0])
    if values.size == 0:
        return state.value
    blocks = stored_blocks(values.reshape(-1, values.shape[-1]), state.dtype)
    units = (*values.shape[:-1], values.shape[-1] // UNIT)
    return primitives.write(store_unit, units, state, blocks, indices, *units[:-1])


def _row_number(row: At, shape: At) -> Value:
    number = ir.cast(0, ir.i64)
    for position, extent in zip(row, shape):
        number = number * extent + position
    return number
