"""How a tensor core GEMM is divided among workgroups: the choice of a tiling and of split-K, and the order of tiles."""

from collections.abc import Mapping, Sequence
from itertools import product
from math import prod
from typing import NamedTuple, Protocol, TypeVar

from opwright import ir
from opwright.ir import Capabilities, Int, Value
from opwright.kernels import tuning
from opwright.kernels.core import views
from opwright.kernels.core.launch import Arguments, ceil_div
from opwright.kernels.core.map import flat_id
from opwright.kernels.core.sources import At, Source
from opwright.sizes import ample, is_open, typical

#: A split's share of K is a multiple of this. A tiling with a longer K tile takes only the splits that suit it.
_SPLIT_STEP = 128


class Tile(Protocol):
    @property
    def m(self) -> int: ...
    @property
    def n(self) -> int: ...
    @property
    def k(self) -> int: ...


_Tile = TypeVar("_Tile", bound=Tile)


class Sizes(NamedTuple):
    batch: tuple[int, ...]
    m: int
    #: Of each of the matmuls that share `x`.
    n: tuple[int, ...]
    k: int

    @staticmethod
    def of(x: Source, weights: Sequence[Source]) -> "Sizes":
        batch = weights[0].shape[:-2]
        return Sizes(batch, prod(x.shape[len(batch) : -1]), tuple(w.shape[-2] for w in weights), x.shape[-1])

    def typical(self) -> "Sizes":
        """What a tiling is chosen for."""
        return Sizes(tuple(map(typical, self.batch)), ample(self.m), tuple(map(ample, self.n)), typical(self.k))

    @property
    def terms(self) -> tuple[int, ...]:
        """As a `Launch` has them."""
        return (*self.batch, self.m, sum(self.n[1:], self.n[0]), self.k)

    def split_length(self, splits: int) -> int:
        return ceil_div(self.k, splits * _SPLIT_STEP) * _SPLIT_STEP

    def tiles(self, tile: Tile) -> int:
        return prod(self.batch) * ceil_div(self.m, tile.m) * sum(ceil_div(n, tile.n) for n in self.n)


def fastest(capabilities: Capabilities, sizes: Sizes, times: Mapping[_Tile, float]) -> tuple[_Tile, int]:
    """The tiling and the splits of K with which the busiest SM finishes first.

    `times` has the nanoseconds that an SM takes over 64 of a tile's K.
    """
    # A split must not be empty, which an open K could make it.
    counts = tuning.GEMM_SPLITS[:1] if is_open(sizes.k) else tuning.GEMM_SPLITS
    sizes = sizes.typical()

    def time(choice: tuple[_Tile, int]) -> float:
        tiling, splits = choice
        waves = ceil_div(sizes.tiles(tiling) * splits, capabilities.compute_units)
        steps = ceil_div(min(sizes.k, sizes.split_length(splits)), tiling.k) * tiling.k / 64
        main_loop = waves * (steps * times[tiling] + tiling.m * tiling.n * tuning.GEMM_RESULT_NS)
        partial_results = splits * prod(sizes.batch) * sizes.m * sum(sizes.n) / capabilities.compute_units
        combine = len(sizes.n) * tuning.GEMM_COMBINE_NS + partial_results * tuning.GEMM_PARTIAL_RESULT_NS
        return main_loop + combine * (splits > 1)

    splits = sorted({ceil_div(sizes.k, sizes.split_length(count)) for count in counts})
    choices = product(times, splits)
    return min((each for each in choices if each[1] == 1 or sizes.split_length(each[1]) % each[0].k == 0), key=time)


def grouped_order(number: Value, tiles_m: Value, tiles_n: Value, group_m: Int) -> tuple[Value, Value]:
    """The tile with this number, if they go down `group_m` tiles of M before each step along N."""
    first_m = number // tiles_n // group_m * group_m
    within = ir.assume(number - first_m * tiles_n, 0)
    height = ir.assume(ir.minimum(tiles_m - first_m, group_m), 1)
    return ir.assume(first_m + within % height, 0), within // height


class Place(NamedTuple):
    """A workgroup's share of the work."""

    #: The item of the batch, and the same after the split if there are splits, which is where results go.
    outer: At
    result_outer: At
    #: The flat number of `result_outer`.
    matrix: Value
    tile_m: Value
    tile_n: Value
    k_span: tuple[Int, Int]


class Grid(NamedTuple):
    """The sizes, as a kernel sees them. `tiles_n` is for each matmul, and those lie side by side along N."""

    batch: tuple[Int, ...]
    m: Value
    k: Int
    tiles_m: Value
    tiles_n: tuple[Value, ...]
    #: None without split-K.
    split_length: Value | None

    @staticmethod
    def of(sizes: Sizes, tile_m: int, tile_n: int, splits: int, arguments: Arguments) -> "Grid":
        return Grid(
            tuple(arguments.size(extent, outer=True) for extent in sizes.batch),
            arguments.count(sizes.m),
            arguments.size(sizes.k),
            arguments.count(ceil_div(sizes.m, tile_m)),
            tuple(arguments.count(ceil_div(n, tile_n)) for n in sizes.n),
            arguments.count(sizes.split_length(splits), _SPLIT_STEP) if splits > 1 else None,
        )

    def place(self, number: Value, group_m: int) -> Place:
        index = self.m.dtype
        tiles_n = ir.assume(sum(self.tiles_n[1:], self.tiles_n[0]), 1)
        tiles = ir.assume(self.tiles_m * tiles_n, 1)
        matrix, tile = ir.cast(number, index) // tiles, ir.cast(number, index) % tiles
        position = grouped_order(tile, self.tiles_m, tiles_n, group_m)
        if self.split_length is None:
            outer = views.unravel(matrix, self.batch) if self.batch else ()
            return Place(outer, outer, matrix, *position, (0, self.k))
        split, *rest = views.unravel(matrix, (max(tuning.GEMM_SPLITS), *self.batch))
        start = ir.assume(flat_id(split * self.split_length, index), multiple=_SPLIT_STEP)
        span = (start, ir.minimum(start + self.split_length, self.k))
        return Place(tuple(rest), (split, *rest), matrix, *position, span)
