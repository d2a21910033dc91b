"""The main loop of a skinny quantised GEMM with `mma.sync`, or with cooperative matrices that are laid out as its are.

The operands are swapped: weights are A, 16 rows to a fragment, and tokens are B, 8 to a fragment. Both go from global
memory straight to registers, so the loop has no shared memory and no barrier. `x` is stored in fragment order, and
warps that share it do so through the L1 cache. Split-K is first within the workgroup: `split_k` warps take interleaved
steps of K for the same rows of weights, and their sums are added in a fixed order.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from math import prod
from typing import Any, NamedTuple

from opwright import ir
from opwright.ir import Array, Capabilities, Int, Operand, Value, mma
from opwright.kernels import tuning
from opwright.kernels.core import views
from opwright.kernels.core.binding import bind
from opwright.kernels.core.formula import Formula
from opwright.kernels.core.launch import Arguments, Planner
from opwright.kernels.core.sources import At, Indexed, Source, Stored
from opwright.kernels.matmul.half_operands import are_few, scaled_to_f16
from opwright.kernels.matmul.operands import Matrix
from opwright.kernels.matmul.tile_loaders import CHUNK, Store
from opwright.kernels.matmul.weight_fragments import STEP_K, WeightLoader, crosses
from opwright.kernels.reduce.row import has_row_formula
from opwright.quant.formats import UNIT
from opwright.sizes import gcd

_WARP = 32
#: The rows of weights and the tokens of one `mma.sync`.
_ROWS = 16
_TOKENS = 8
_CHUNKS = UNIT // CHUNK
#: Words of padding after each row of accumulators in shared memory, against bank conflicts.
_PAD = 4


class Tiling(NamedTuple):
    #: The workgroup's tile: tokens, and rows of weights.
    m: int
    n: int
    #: The rows of weights that one warp takes.
    warp_n: int
    split_k: int
    #: The chunks by which the loads of `x` run ahead: 1, 2 or 4.
    x_depth: int

    @property
    def k(self) -> int:
        return self.split_k * STEP_K

    def threads(self, capabilities: Capabilities) -> int:
        return self.n // self.warp_n * self.split_k * _WARP

    @property
    def shared_words(self) -> int:
        return self.split_k * self.m * (self.n + _PAD)

    def converted(self, planner: Planner, x: Source) -> tuple[Source, Stored | None]:
        """`x` as `multiply` reads it, and the scales of its rows, unless it has scales that `multiply` applies."""
        *outer, k = x.shape
        is_long = k >= tuning.QGEMM_MMA_SYNC_MIN_SLICED_K and k % self.k == 0
        if not is_long or has_row_formula(x) or not are_few(planner.capabilities, x):
            stored, scales = scaled_to_f16(planner, x, STEP_K, _FragmentOrder)
            return _FragmentOrder(**vars(stored)), scales
        slices = Indexed(x.dtype, (*outer, self.split_k, k // self.split_k), Formula(_of_slice), (x, self.split_k))
        stored, scales = scaled_to_f16(planner, slices, STEP_K, _SlicesInFragmentOrder)
        stored = replace(stored, shape=x.shape, strides=views.contiguous_strides(x.shape))
        return _FragmentOrder(**vars(stored), slice_scales=scales), None

    def multiply(
        self, x: Matrix, w: Matrix, origin: tuple[Value, Value], shared: Array, lanes: int, store: Store
    ) -> None:
        """Compute and store the tile whose first M and N are `origin`. A split of K must be whole K tiles."""
        warp = ir.thread_id() // _WARP
        quad = ir.thread_id() % _WARP // 4
        k_slice = warp % self.split_k
        columns = [warp // self.split_k * self.warp_n + at + quad for at in range(0, self.warp_n, _ROWS // 2)]
        totals, scales = _main_loop(x, origin[0], w, [origin[1] + column for column in columns], k_slice, self)
        stride = self.n + _PAD
        for number, column in enumerate(columns):
            for first, pair, scale in zip(range(0, self.m, _TOKENS), totals[number // 2].pairs(number % 2), scales):
                rows = ir.ramp(k_slice * self.m + first + ir.thread_id() % 4 * 2, 2)
                shared[rows * stride + column] = ir.bitcast(pair if scale is None else pair * scale, ir.u32)
        ir.barrier()
        vectors = self.m * self.n // lanes
        whole, rest = divmod(vectors, ir.group_size())
        store([self._sum_slices(shared, at * ir.group_size() + ir.thread_id(), lanes) for at in range(whole)])
        with ir.when(ir.thread_id() < rest):
            store([self._sum_slices(shared, vectors - rest + ir.thread_id(), lanes)])

    def _sum_slices(self, shared: Array, number: Value, lanes: int) -> tuple[Value, Value, Value]:
        """The row, the first column and the value of one vector of the tile."""
        row = number // (self.n // lanes)
        column = number % (self.n // lanes) * lanes
        starts = ((k_slice * self.m + row) * (self.n + _PAD) + column for k_slice in range(self.split_k))
        return row, column, reduce(Value.__add__, (ir.bitcast(shared.load(at, lanes), ir.f32) for at in starts))


def tilings(capabilities: Capabilities, table: Mapping[Any, float]) -> dict[Tiling, float]:
    """Those of a table that fit the device, each with its time."""

    def fits(tiling: Tiling) -> bool:
        return (
            (capabilities.mma_sync or tiling.m % (2 * _TOKENS) == 0)
            and 4 * tiling.shared_words <= capabilities.shared_bytes
            and tiling.threads(capabilities) <= capabilities.max_group_size
        )

    times = {Tiling(*shape): time for shape, time in table.items()}
    return {tiling: time for tiling, time in times.items() if capabilities.mma_registers and fits(tiling)}


@dataclass(eq=False)
class _FragmentOrder(Stored):
    """Stored as [step][chunk][token][unit][8], so that a warp's load of B fragments is 512 consecutive bytes.

    An access must lie within one chunk.
    """

    #: [tokens..., slices of split-K]
    slice_scales: Stored | None = None

    def _children(self) -> Sequence[Source]:
        return () if self.slice_scales is None else (self.slice_scales,)

    def _bound_fields(self, arguments: Arguments) -> dict[str, Any]:
        return super()._bound_fields(arguments) | {
            "slice_scales": self.slice_scales and bind(self.slice_scales, arguments)
        }

    def __setitem__(self, at: Int | Sequence[Int], value: Operand) -> None:
        *outer, ks = self._position(at)
        if not crosses(ir.capabilities()):
            super().__setitem__(at, value)
            return
        values = ir.splat(ir.value_of(value), ks.lanes)
        if ks.lanes % 4 == 0:
            super().__setitem__(at, ir.shuffle(values, [_crossed(lane) for lane in range(ks.lanes)]))
            return
        for lane in range(ks.lanes):
            super().__setitem__((*outer, _crossed(ir.lane(ks, lane))), ir.lane(values, lane))

    def _offset(self, at: At) -> Value:
        k = ir.lane(at[-1], 0)
        first = self.chunk_start(at[:-1], k // STEP_K * _CHUNKS + k // CHUNK % _CHUNKS, k // UNIT % 4) + k % CHUNK
        return ir.ramp(ir.assume(first, 0, None, gcd(k.multiple, CHUNK)), at[-1].lanes)

    def chunk_start(self, token: At, chunk: Int, unit: Int) -> Value:
        """`chunk` counts along all of K, and `unit` within the step."""
        number = ir.cast(0, self.index)
        for position, extent in zip(token, self.shape):
            number = number * extent + position
        return (number * UNIT + unit * CHUNK) + ir.cast(chunk, self.index) * (prod(self.shape[:-1]) * UNIT)


class _SlicesInFragmentOrder(_FragmentOrder):
    """The same memory, written as [tokens..., slices, the K of a slice]."""

    def _offset(self, at: At) -> Value:
        *tokens, slices, length = self.shape
        whole = replace(_FragmentOrder(**vars(self)), shape=(*tokens, slices * length))
        return whole._offset((*at[:-2], _k_in_slice(at, slices)))


def _k_in_slice(at: At, slices: Int) -> Value:
    """Slices take turns at the steps. A vector lies within a step."""
    first = ir.lane(at[-1], 0)
    return at[-1] + (first // STEP_K * (slices - 1) + at[-2]) * STEP_K


def _of_slice(at: At, x: Source, slices: Int) -> Value:
    return x[(*at[:-2], _k_in_slice(at, slices))]


def _crossed(k: Any) -> Any:
    return k // 4 * 4 + k % 2 * 2 + k // 2 % 2


class _TokenLoader:
    """Keeps this thread's B fragments for the next few chunks in flight, in a ring of registers."""

    def __init__(self, x: Matrix, m0: Value, first_k: Value, tiling: Tiling) -> None:
        assert isinstance(x.source, _FragmentOrder)
        self._x = x.source
        self._tiling = tiling
        self._tokens = [x.at(m0 + at + ir.thread_id() % _WARP // 4) for at in range(0, tiling.m, _TOKENS)]
        self._slots = [[ir.Variable(words) for words in self._load(first_k, at)] for at in range(tiling.x_depth)]

    def _load(self, k: Value, chunk: int) -> list[Value]:
        """`chunk` counts on from the step at `k` into this warp's next."""
        step = ir.minimum((k + chunk // _CHUNKS * self._tiling.k) // STEP_K, self._x.shape[-1] // STEP_K - 1)
        starts = (self._x.chunk_start(at, step * _CHUNKS + chunk % _CHUNKS, ir.thread_id() % 4) for at in self._tokens)
        return [ir.bitcast(self._x.buffer.load(start, CHUNK), ir.u32) for start in starts]

    def take(self, k: Value, chunk: int) -> list[Value]:
        """Four words for each 8 tokens. They are zeros past the end of K."""
        slot = self._slots[chunk % len(self._slots)]
        loaded = [register.value for register in slot]
        for register, words in zip(slot, self._load(k, chunk + len(self._slots))):
            register.value = words
        size = self._x.shape[-1]
        return [ir.where(k < size, words, 0) for words in loaded] if size % self._tiling.k else loaded


class _Strip:
    """The accumulators of 16 rows of weights by all the tile's tokens."""

    def __init__(self, tokens: int) -> None:
        self._totals = [ir.Variable(0.0, 4) for _ in range(0, tokens, _TOKENS)]

    def mma(self, a: Value, bs: Sequence[Value]) -> None:
        for total, b in zip(self._totals, bs):
            total.value = mma.mma_sync(total.value, a, b, ir.f16)

    def pairs(self, row: int) -> list[Value]:
        """Of this thread's first or second row, a pair for each 8 tokens."""
        return [ir.shuffle(total.value, (2 * row, 2 * row + 1)) for total in self._totals]


class _CooperativeStrip:
    """The same on cooperative matrices, which take 16 tokens at a time."""

    def __init__(self, tokens: int) -> None:
        self._totals = [ir.MmaAccumulator() for _ in range(0, tokens, 2 * _TOKENS)]

    def mma(self, a: Value, bs: Sequence[Value]) -> None:
        for total, *b in zip(self._totals, bs[::2], bs[1::2]):
            total.mma(mma.fragment_of(a, ir.f16), mma.fragment_of(ir.concatenate(b), ir.f16, "b"))

    def pairs(self, row: int) -> list[Value]:
        return [pair for total in self._totals for pair in total.pairs()[row::2]]


def _main_loop(
    x: Matrix, m0: Value, w: Matrix, rows: Sequence[Value], k_slice: Value, tiling: Tiling
) -> tuple[list[_Strip | _CooperativeStrip], list[Value | None]]:
    """The sums, and the scales of this thread's pair of each 8 tokens."""
    first, stop = x.k_span or (0, x.source.shape[-1])
    own = k_slice * STEP_K
    weights = WeightLoader(w, rows, first + own, stop, tiling.k)
    tokens = _TokenLoader(x, m0, first + own, tiling)
    scales = [_pair_scales(x, m0 + at + ir.thread_id() % 4 * 2, k_slice) for at in range(0, tiling.m, _TOKENS)]
    strip = _Strip if ir.capabilities().mma_sync else _CooperativeStrip
    totals = [strip(tiling.m) for _ in rows[::2]]
    for start in ir.loop(first, stop, tiling.k, runs=True, unroll=0):
        loaded = weights.advance(start + own)
        for chunk in range(_CHUNKS):
            bs = tokens.take(start + own, chunk)
            for number, total in enumerate(totals):
                for half, a in enumerate(weights.fragments(loaded[2 * number : 2 * number + 2], chunk)):
                    total.mma(a, [ir.shuffle(b, (2 * half, 2 * half + 1)) for b in bs])
    return totals, scales


def _pair_scales(x: Matrix, first: Value, k_slice: Value) -> Value | None:
    assert isinstance(x.source, _FragmentOrder)
    scales = x.source.slice_scales
    return None if scales is None else ir.pack([scales[(*x.at(first + token), k_slice)] for token in range(2)])
