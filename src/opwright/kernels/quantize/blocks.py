"""Kernels that quantise to ggml's block formats, and that repack stored blocks into the device's planes.

The encoders themselves are in `quant/`. A thread takes a block of 32, and on a GPU a lane group shares a K-quant's
super-block of 256. Formats that only round are encoded and repacked in one pass.
"""

from math import prod

from opwright import ir
from opwright.errors import KernelError, require
from opwright.ir import Int, Value
from opwright.kernels import tuning
from opwright.kernels.core import sources, views
from opwright.kernels.core.binding import bind_operands
from opwright.kernels.core.formula import Formula
from opwright.kernels.core.launch import Arguments, Planner, ceil_div
from opwright.kernels.core.map import lane_group_item, plan_each
from opwright.kernels.core.sources import At, Quantized, Source, Stored
from opwright.kernels.core.transpose import transpose
from opwright.kernels.core.views import Shape
from opwright.quant import encode, encode_iq, encode_k
from opwright.quant.formats import UNIT, Format
from opwright.quant.readers import Block

#: Formats whose scale follows from the block's extremes. The others search for theirs.
ROUNDED = {"q4_0": encode.q4_0, "q4_1": encode.q4_1, "q5_0": encode.q5_0, "q5_1": encode.q5_1, "q8_0": encode.q8_0}
_SEARCHED = {"q4_k": encode_k.q4_k, "q5_k": encode_k.q5_k, "q6_k": encode_k.q6_k, "iq4_nl": encode_iq.iq4_nl}
ENCODERS = ROUNDED | _SEARCHED


def require_whole(form: Format, shape: Shape, prefix: str = "") -> None:
    whole = len(shape) > 0 and shape[-1] % form.block == 0
    require(whole, f"{prefix}the last extent of shape {shape} must be a multiple of {form.block} for {form}")


def copy_word(at: At, out: Quantized, source: Quantized) -> None:
    """Copy packed weights as raw words. Both sides have the same shape and format."""
    out.buffer.view(ir.u32)[at[0]] = source.buffer.view(ir.u32)[at[0]]


def pack_unit(at: At, out: Quantized, stored: Source, *grid: Source) -> None:
    """Repack one unit of `stored`, which is [rows, blocks, items]. Rows of padding repeat the last row.

    An IQ format's codebook (its grid) is an operand, because a driver may take minutes to compile a constant array of
    thousands of words.
    """
    row, unit = at
    place = (ir.minimum(row, stored.shape[0] - 1), unit // (out.packing.format.block // UNIT))
    out.row(row).store(
        Block(lambda item: stored[(*place, item)], stored.dtype.itemsize, lambda point: grid[0][point]), unit
    )


def no_grid(point: Int) -> Value:
    raise KernelError("a format with a grid has no encoder")


def _elements(x: Source, row: Value, columns: Value) -> Value:
    return ir.splat(ir.cast(x[row, columns], ir.f32), columns.lanes)


def quantize_unit(at: At, out: Quantized, x: Source) -> None:
    """Encode one unit of each of a set of interleaved rows, in a format of `ROUNDED`, and store it repacked.

    The encoder's bytes stay in registers. Rows of padding repeat the last row.
    """
    form = out.packing.format
    ways = out.packing.interleave
    unit = at[1]
    stored: dict[int, Value] = {}

    def read(places: Value) -> Value:
        rows = [
            _elements(x, ir.minimum(at[0] * ways + way, x.shape[0] - 1), unit * UNIT + places) for way in range(ways)
        ]
        squares = zip(*(_split_vector(row, ways) for row in rows))
        return ir.concatenate([each for square in squares for each in transpose(list(square))]) if rows[1:] else rows[0]

    def write(offset: Int, value: Value) -> None:
        parts = [ir.bits_of(value), ir.bits_of(value) >> 8] if value.dtype is ir.f16 else _split_vector(value, ways)
        stored.update(enumerate((part & 0xFF for part in parts), ir.value_of(offset).attr))

    ROUNDED[form.name](read, write)
    block = Block(lambda item: stored[ir.value_of(item).attr], 1, no_grid)
    out.row(ir.ramp(at[0] * ways, ways)).store(block, unit)


def _split_vector(vector: Value, lanes: int) -> list[Value]:
    return [ir.shuffle(vector, range(at, at + lanes)) for at in range(0, vector.lanes, lanes)]


def plan_encoding(planner: Planner, out: Stored, x: Source, form: Format) -> None:
    """`x` is [rows, columns], and `out` [rows, blocks, 16-bit words]."""
    threads = 1 if form.block == UNIT else encode_k.threads_per_block(planner.capabilities)
    count = prod(out.shape[:-1])
    if threads == 1 or count == 0:
        plan_each(planner, Formula(_store_block), out.shape[:-1], (out, x, form), vectors=False)
        return
    arguments = Arguments(planner.capabilities, largest_offset=sources.largest_offset(out, x), divisibility=8)
    size = planner.group_size(tuning.QUANTIZE_GPU_GROUP_SIZE)
    spec = (*bind_operands((out, x, form), arguments), threads, arguments.count(count))
    planner.launch("encode", _encode_in_lane_groups, spec, arguments, ceil_div(count * threads, size), size)


def _store_block(at: At, out: Stored, x: Source, form: Format, live: Value | bool = True) -> None:
    def write(offset: Int, value: Value) -> None:
        shorts = ir.bitcast(value if value.dtype is ir.f16 else ir.cast(value, ir.u8), ir.u16)
        with ir.when(live):
            out[(*at, ir.ramp(offset // 2, shorts.lanes))] = shorts

    ENCODERS[form.name](lambda places: _elements(x, at[0], at[1] * form.block + places), write)


def _encode_in_lane_groups(out: Stored, x: Source, form: Format, threads: int, count: Value) -> None:
    block, live = lane_group_item(threads, count)
    _store_block(views.unravel(block, out.shape[:-1]), out, x, form, live)
