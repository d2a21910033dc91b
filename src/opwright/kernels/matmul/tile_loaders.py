"""Shared by the tensor core GEMMs: loading K tiles into shared memory, dequantisation, the epilogue store."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce
from itertools import product
from typing import NamedTuple

from opwright import ir
from opwright.ir import Array, Int, Value, async_copy
from opwright.kernels.core.sources import At, Quantized, Source
from opwright.kernels.matmul.operands import Matrix
from opwright.quant.formats import UNIT
from opwright.quant.packing import Packing, fp8_value
from opwright.sizes import gcd

#: The halves (f16 or bf16) in 16 bytes, which is what a thread loads or stores at once.
CHUNK = 8

#: Applies the epilogue to vectors of results and stores them. Each is (row, first column, value) within the tile.
Store = Callable[[Sequence[tuple[Value, Value, Value]]], None]
#: Emits one part of a pipeline's work. They are deferred so that they can be interleaved with MMAs.
Step = Callable[[], None]


def promotion_interval(k: Int) -> Value:
    """How much of a dense GEMM's K the tensor cores accumulate, before that is added to a second f32 accumulator.

    Tensor cores round towards zero, so the error of a sum of one sign grows linearly with its length, while the
    accuracy bound grows with the square root of K. The interval is 128, and doubles at K = 1,024, 4,096 and 16,384.
    """
    return reduce(Value.__mul__, (ir.where(ir.value_of(k) >= 1024 << step, 2, 1) for step in (0, 2, 4))) * 128


def f16_scale(largest_bits: Value) -> tuple[Value, Value]:
    """Given a magnitude's f32 bits: the power of two that brings it near the top of f16's range, and its reciprocal."""
    exponent = ir.clamp(largest_bits >> 23, 15, 254) - 14
    return ir.bitcast((254 - exponent) << 23, ir.f32), ir.bitcast(exponent << 23, ir.f32)


class Transfer(NamedTuple):
    """What one thread moves from global to shared memory: a chunk of halves, or a unit of quantised weights.

    `load` and `to_halves` are apart so that MMAs can hide the load's latency. The methods take `start`, the K at which
    the tile begins, which may lie past the end.
    """

    source: Source
    #: Its position on every axis but K.
    at: At
    #: Its place in the tile as that is stored, so the row counts along K if it is transposed. The row is
    #: `row + row_offset`, and a thread's transfers differ only in that constant.
    row: Value
    row_offset: int
    column: Value
    transposed: bool
    #: K is known to be a multiple of the tile's, so the last tile needs no zero fill.
    even_k: bool

    @property
    def chunks(self) -> int:
        """The chunks that it stores."""
        return UNIT // CHUNK if isinstance(self.source, Quantized) else 1

    def _k(self, start: Value) -> Value:
        return start + (self.row + self.row_offset if self.transposed else self.column)

    def in_bounds(self, start: Value) -> Value:
        return self._k(start) < ir.value_of(self.source.shape[-1])

    def load_dense(self, start: Value) -> Value:
        lanes = 1 if self.transposed else CHUNK
        k = ir.assume(ir.minimum(self._k(start), self.source.shape[-1] - lanes), 0)
        return ir.splat(self.source[(*self.at, ir.ramp(k, lanes))], CHUNK)

    def can_copy(self, start: Value) -> bool:
        """Whether `cp.async` can move it."""
        return ir.capabilities().mma_sync and self.chunks == 1 and async_copy.can_copy(self.load_dense(start))

    def load(self, start: Value) -> list[Value]:
        """The raw words."""
        if not isinstance(source := self.source, Quantized):
            return [ir.bitcast(self.load_dense(start), ir.u32)]
        # Past the end of K this loads the last unit again. That is harmless, since `x` is filled with zeros there.
        row = source.row(source.number(self.at))
        return row.load(ir.minimum(self._k(start) // UNIT, source.packing.units - 1))

    def to_halves(self, words: Sequence[Value], chunk: int, start: Value) -> Value:
        """One chunk of what `load` gave, as four words of two halves. Quantised weights become f16."""
        if isinstance(self.source, Quantized):
            return dequantize(self.source.packing, words, chunk * CHUNK)
        return words[0] if self.even_k else ir.where(self.in_bounds(start), words[0], 0)


def transfers(matrix: Matrix, first_row: Value, rows: int, tile_k: int, threads: int = 0) -> list[Transfer]:
    """This thread's share of a tile of [rows, tile_k]. Spare threads repeat the work of others.

    The whole workgroup takes part, unless `threads` says how many do.
    """
    source = matrix.source
    length = UNIT if isinstance(source, Quantized) else CHUNK
    height, width = (tile_k, rows) if matrix.transposed else (rows, tile_k)
    per_row = width // length
    even_k = ir.value_of(source.shape[-1]).multiple % tile_k == 0
    rows_at_once = gcd(height, (threads or ir.group_size()) // per_row)
    thread = ir.thread_id() % (rows_at_once * per_row)
    row, column = thread // per_row, thread % per_row
    if length == UNIT and per_row > 2:
        # Shared memory serves 16-byte stores 8 threads at a time. Two units of four rows have no bank conflict.
        row = thread // (4 * per_row) * 4 + thread // 2 % 4
        column = thread // 8 % (per_row // 2) * 2 + thread % 2

    def at(offset: int) -> At:
        if not matrix.transposed:
            return matrix.at(first_row + row + offset)
        first = ir.minimum(first_row + column * CHUNK, source.shape[-2] - CHUNK)
        return (*matrix.outer, ir.ramp(ir.assume(first, 0, None, CHUNK), CHUNK))

    return [
        Transfer(source, at(offset), row, offset, column * length, matrix.transposed, even_k)
        for offset in range(0, height, rows_at_once)
    ]


def fill(
    matrix: Matrix,
    corner: tuple[Int, Int],
    shape: tuple[int, int],
    width: int,
    threads: int,
    shared: Array,
    place: Callable[[Value, int, Value, int], Value],
) -> list[Step]:
    """Start to fill a tile in shared memory, in strips of `width` columns.

    It uses `cp.async` where it can. The rest it loads, and returns the steps that store it.
    `place(row, constant rows, column, constant columns)` is a chunk's index.
    """

    def store(transfer: Transfer, words: Sequence[Value], strip: int) -> None:
        for number in range(transfer.chunks):
            index = place(transfer.row, transfer.row_offset, transfer.column + number * CHUNK, strip)
            shared.store(index, transfer.to_halves(words, number, ir.value_of(corner[1] + strip)))

    own = transfers(matrix, ir.value_of(corner[0]), shape[0], width, threads)
    stores: list[Step] = []
    for strip, transfer in product(range(0, shape[1], width), own):
        start = ir.value_of(corner[1] + strip)
        transfer = transfer._replace(even_k=False)  # a whole strip may lie past the end
        if transfer.can_copy(start):
            index = place(transfer.row, transfer.row_offset, transfer.column, strip)
            async_copy.copy_async(shared, index, transfer.load_dense(start), transfer.in_bounds(start))
        else:
            stores.append(partial(store, transfer, transfer.load(start), strip))
    return stores


def join() -> None:
    """Wait until the whole workgroup's `fill`s have landed."""
    if ir.capabilities().mma_sync:
        async_copy.commit_copies()
        async_copy.wait_copies(0)
    ir.barrier()


def emit(steps: Iterable[Step]) -> None:
    for step in steps:
        step()


def dequantize(packing: Packing, loaded: Sequence[Value], first: int) -> Value:
    """The chunk of a loaded unit that starts at element `first`, as four words of two f16.

    This avoids the slow conversion from integer to float. A code is or-ed into the mantissa of a magic number, which
    gives the float `magic + code`, and one FMA then applies the scale and takes away the magic and the zero point.
    """
    form = packing.format
    scale, minimum = packing.factors(loaded)[first // form.group]
    words = packing.codes(loaded)[first // 4 : (first + CHUNK) // 4]
    if form.is_fp8:
        floats = ir.pack([fp8_value(word, byte) * scale for word in words for byte in range(4)])
        return ir.bitcast(ir.cast(floats, ir.f16), ir.u32)
    ones_bit, magic = (16, 128.0) if form.top < 128 else (8, 32768.0)
    offset = scale * -(magic + form.zero) - (0.0 if minimum is None else minimum)
    values = []
    for word in words:
        for shift in range(-ones_bit, 32 - ones_bit, 8):
            code = (word >> shift if shift >= 0 else word << -shift) & (0xFF << ones_bit)
            values.append(ir.mad(ir.bitcast(code | ir.bits_of(ir.value_of(magic)), ir.f32), scale, offset))
    return ir.bitcast(ir.cast(ir.pack(values), ir.f16), ir.u32)


def epilogue_store(
    shared: Array, shape: tuple[int, int, int], stride: int, lanes: int, max_batch: int, store: Store
) -> None:
    """Read accumulators back from shared memory in coalesced order, and hand them to `store`.

    `shape` is [split-K slices, rows, columns], and the slices are summed in a fixed order. A thread passes on up to
    `max_batch` vectors of `lanes` columns at a time.
    """
    slices, rows, columns = shape
    per_row = columns // lanes
    rounds = rows * per_row // ir.group_size()
    batch = max(count for count in range(1, max_batch + 1) if rounds % count == 0)

    def item(number: Value) -> tuple[Value, Value, Value]:
        row = number // per_row
        column = number % per_row * lanes
        loaded = (shared.load((k_slice * rows + row) * stride + column, lanes) for k_slice in range(slices))
        return row, column, reduce(Value.__add__, (ir.bitcast(words, ir.f32) for words in loaded))

    for start in ir.loop(0, rounds, batch):
        store([item((start + at) * ir.group_size() + ir.thread_id()) for at in range(batch)])
