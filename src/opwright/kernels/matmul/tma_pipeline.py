"""Hopper's producer and consumer pipeline, which the wgmma GEMM and FlashAttention share.

Producer warps fill a ring of stages in shared memory, and consumer warpgroups multiply what is in them. Each stage has
two mbarriers: "full" ends a phase when its tiles have landed, and "empty" when every consumer has done with them.
"""

from collections.abc import Sequence
from typing import NamedTuple

from opwright import ir
from opwright.ir import Array, Int, Value, tma, wgmma
from opwright.kernels.conv.im2col_tma import Gather
from opwright.kernels.core.binding import bind
from opwright.kernels.core.launch import Arguments
from opwright.kernels.core.sources import At, Source, Stored
from opwright.kernels.matmul import tile_loaders
from opwright.kernels.matmul.half_operands import suits_tma
from opwright.kernels.matmul.operands import Matrix
from opwright.kernels.matmul.shared_tile import SharedTile

WARP = 32
#: Shared memory that a kernel keeps for its mbarriers.
MBARRIER_WORDS = 96
#: The registers of an SM, which its threads share.
_REGISTERS = 1 << 16


def tensor_map(stored: Stored, rows: int, arguments: Arguments) -> tma.TensorMap:
    """Its axes are those of `stored` in reverse, but for leading ones that are broadcast."""
    axes = [*(axis for axis, stride in enumerate(stored.strides[:-2]) if stride), -2, -1][::-1]
    array = arguments.buffer(stored.buffer, stored.dtype, stored.nbytes, stored.writable)
    extents = tuple(arguments.count(stored.shape[axis]) for axis in axes)
    return tma.TensorMap(array, extents, tuple(arguments.count(stored.strides[axis]) for axis in axes[1:]), rows)


class Loader(NamedTuple):
    """Fills swizzled tiles of [rows, columns] from the last axes of a source. Columns past its end are zeros.

    Stored halves go by TMA, which one thread starts. For anything else, all the threads of the producer warpgroup use
    `cp.async`, or failing that load, convert and store.
    """

    rows: int
    columns: int
    #: A tensor map and the leading axes that it has, or else the source.
    tensor: tma.TensorMap | None
    leading: tuple[int, ...]
    source: Source | None
    #: For a convolution's patches, which TMA gathers.
    gather: Gather | None = None

    @staticmethod
    def of(source: Source, rows: int, columns: int, arguments: Arguments, tma_allowed: bool = True) -> "Loader":
        if gather := Gather.of(source, rows, arguments):
            return Loader(rows, columns, gather.tensor, (), None, gather)
        if not (tma_allowed and isinstance(source, Stored) and source.dtype.is_half and suits_tma(source)):
            return Loader(rows, columns, None, (), bind(source, arguments))
        leading = tuple(axis for axis, stride in enumerate(source.strides[:-2]) if stride)[::-1]
        return Loader(rows, columns, tensor_map(source, rows, arguments), leading, None)

    @property
    def words(self) -> int:
        return self.rows * self.columns // 2

    def by_tma(self, outer: At, corner: tuple[Int, Int], index: Value, mbarrier: Value, row: int = 0) -> None:
        """Copy a box's rows to the tile's from `row` on."""
        assert self.tensor is not None
        for column in range(0, self.columns, wgmma.SWIZZLE_WIDTH):
            at = (corner[1] + column, corner[0], *(outer[axis] for axis in self.leading))
            at = self.gather.coordinates((*outer, at[1], at[0])) if self.gather else at
            tma.load(self.tensor, at, index + wgmma.operand_offset(row, column, self.rows), mbarrier)

    def by_threads(self, outer: At, corner: tuple[Int, Int], count: Int, shared: Array, index: Value) -> bool:
        """A row outside the first `count` repeats the nearest. Returns whether there were plain stores."""
        assert self.source is not None

        tile = SharedTile(shared, index, self.rows, self.columns, self.source.dtype)
        matrix = Matrix(self.source, outer, count)
        shape = (self.rows, self.columns)
        stores = tile_loaders.fill(matrix, corner, shape, wgmma.SWIZZLE_WIDTH, wgmma.WARPGROUP, shared, tile.word)
        tile_loaders.emit(stores)
        return bool(stores)


class Load(NamedTuple):
    """One tile of a stage."""

    outer: At
    #: Its first row and column, and how many of the source's rows exist.
    corner: tuple[Int, Int]
    rows: Int
    #: If TMA copies it in several boxes of equal height: the leading position and the first row of each.
    boxes: Sequence[tuple[At, Int]] = ()


class Ring:
    """Stages that each hold one tile of every loader. A turn counts the uses of stages, from 0."""

    def __init__(self, shared: Array, first: int, mbarriers: int, stages: int, loaders: Sequence[Loader]) -> None:
        """The stages start at the word `first`, and their four words of mbarriers each at `mbarriers`."""
        self._shared = shared
        self._first = first
        self._mbarriers = mbarriers
        self._stages = stages
        self._loaders = loaders
        self._tma_bytes = sum(4 * loader.words for loader in loaders if loader.tensor)
        self.all_by_tma = all(loader.tensor for loader in loaders)

    def initialize(self, consumer_warps: int) -> None:
        """One thread calls this. A barrier must follow."""
        producers = (self._tma_bytes > 0) + (0 if self.all_by_tma else 2 * wgmma.WARPGROUP)
        for stage in range(self._stages):
            tma.init_mbarrier(self._mbarriers + 4 * stage, producers)
            tma.init_mbarrier(self._mbarriers + 4 * stage + 2, consumer_warps)

    def _full(self, turn: Value) -> Value:
        return self._mbarriers + 4 * (ir.assume(turn, 0) % self._stages)

    def _phase(self, turn: Value) -> Value:
        return ir.assume(turn, 0) // self._stages & 1

    def tiles(self, turn: Value) -> list[Value]:
        """The first word of each loader's tile."""
        words = [loader.words for loader in self._loaders]
        stage = self._first + ir.assume(turn, 0) % self._stages * sum(words)
        return [stage + sum(words[:number]) for number in range(len(words))]

    def fill(self, turn: Value, loads: Sequence[Load]) -> None:
        """The producer's part: wait until the stage is empty, and start to fill it."""
        full = self._full(turn)
        tiles = list(zip(self._loaders, loads, self.tiles(turn)))
        tma.wait(full + 2, self._phase(turn) ^ 1)
        if self._tma_bytes:
            with ir.when(ir.thread_id() % wgmma.WARPGROUP == 0):
                tma.arrive_expecting(full, self._tma_bytes)
                for loader, load, index in tiles:
                    if loader.tensor:
                        for number, (outer, row) in enumerate(load.boxes or [(load.outer, load.corner[0])]):
                            loader.by_tma(outer, (row, load.corner[1]), index, full, number * loader.tensor.rows)
        if not self.all_by_tma:
            stored = [each.by_threads(*load[:3], self._shared, index) for each, load, index in tiles if not each.tensor]
            if any(stored):
                tma.fence()
            tma.arrive_after_copies(full)
            tma.arrive(full)  # this one releases the plain stores

    def wait(self, turn: Value) -> list[Value]:
        """A consumer waits until the stage is full. Returns its `tiles`."""
        tma.wait(self._full(turn), self._phase(turn))
        if not self.all_by_tma:
            tma.fence()
        return self.tiles(turn)

    def release(self, turn: Value) -> None:
        """A consumer's wgmmas on the stage have finished."""
        with ir.when(ir.thread_id() % WARP == 0):
            tma.arrive(self._full(turn) + 2)


class Roles(NamedTuple):
    """A workgroup is its consumer warpgroups, and then the producer."""

    consumers: int
    #: The producer is one thread if TMA loads everything, and else a warpgroup.
    all_by_tma: bool

    @property
    def threads(self) -> int:
        """A lone consumer has registers enough. With more, a whole producer warpgroup can hand over its own."""
        return self.consumers * wgmma.WARPGROUP + (WARP if self.all_by_tma and self.consumers == 1 else wgmma.WARPGROUP)

    def warpgroup(self) -> Value:
        return tma.warp_uniform(ir.thread_id() // wgmma.WARPGROUP)

    def _producer_registers(self) -> int:
        return (40 if self.consumers == 2 else 32) if self.all_by_tma else 88 if self.consumers == 2 else 56

    def become_producer(self) -> Value:
        """Returns whether this thread takes part."""
        if self.consumers > 1:
            tma.set_registers(self._producer_registers(), more=False)
        return ir.thread_id() % wgmma.WARPGROUP == 0 if self.all_by_tma else ir.value_of(True)

    def become_consumer(self) -> None:
        if self.consumers > 1:
            at_launch = _REGISTERS // self.threads // 8 * 8
            spare = (at_launch - self._producer_registers()) // self.consumers // 8 * 8
            tma.set_registers(at_launch + spare, more=True)
