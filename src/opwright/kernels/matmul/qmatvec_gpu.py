"""Quantised GEMV on a GPU, by int8 dot products (`dp4a`). This is the decode kernel, and is bound by memory bandwidth.

The grid has about one large workgroup on each SM for each tile of a few tokens, and each takes a contiguous range of
weight rows. It first quantises its tokens' activations into shared memory, with any fused norm, which saves a launch.
Lane groups of up to a warp then share rows: their threads take interleaved units along K, prefetched into registers one
iteration ahead, and sum by shuffles. A unit is unpacked once for all the tile's tokens. Activations that are too many
for that are quantised by a launch of their own.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from math import prod
from typing import NamedTuple

from opwright import ir
from opwright.ir import Array, Capabilities, Int, Value
from opwright.kernels import tuning
from opwright.kernels.core import sources, views
from opwright.kernels.core.binding import bind
from opwright.kernels.core.launch import Arguments, Planner, ceil_div, ceil_power, floor_power
from opwright.kernels.core.map import flat_id
from opwright.kernels.core.merge import branch_on_group
from opwright.kernels.core.sources import At, Source, Stored
from opwright.kernels.matmul import activation_quantization
from opwright.kernels.matmul.activation_quantization import GPU_LANES, UNIT_WORDS, Unit
from opwright.kernels.matmul.siblings import Sibling
from opwright.kernels.reduce.row import Row, RowTiling, has_row_formula, load_norm_weights
from opwright.quant.formats import UNIT
from opwright.sizes import typical

#: Loads a unit of activations, given its token's slot in the tile and its number.
_Activations = Callable[[int, Value], Unit]


class _Tiling(NamedTuple):
    #: The size of a lane group, whose threads share a row of weights.
    threads: int
    #: Rows that a lane group takes at once, and the tokens that share them.
    rows: int
    tokens: int
    #: Units that a thread takes from each row in one iteration.
    unroll: int
    #: For each sibling, its workgroups and the rows in each of them.
    groups_each: tuple[int, ...]
    group_rows: tuple[int, ...]


def max_m(capabilities: Capabilities) -> int:
    """The largest M for which this kernel beats the device's GEMM."""
    return int(tuning.for_device(capabilities, max_m_name(capabilities)))


def max_m_name(capabilities: Capabilities) -> str:
    if capabilities.mma_sync:
        return "QMATVEC_GPU_MAX_M_BESIDE_MMA_SYNC"
    return "QMATVEC_GPU_MAX_M_BESIDE_MMA_REGISTERS" if capabilities.mma_registers else "QMATVEC_GPU_MAX_M"


def plan(planner: Planner, x: Source, siblings: Sequence[Sibling]) -> None:
    """Consecutive items of a batch may share a row of `x`, as a token's experts do."""
    capabilities = planner.capabilities
    items = prod(siblings[0].weights.shape[:-2])
    m = prod(x.shape[siblings[0].weights.ndim - 2 : -1])
    fan_out = int(items * m // prod(x.shape[:-1]))
    units = x.shape[-1] // UNIT
    size, tiling = _choose(planner, typical(items), m, units, siblings)
    activations = None
    largest_offset = sources.largest_offset(x, *(each for sibling in siblings for each in sibling))
    shared_words = tiling.tokens * UNIT_WORDS * units + 16 * size // capabilities.subgroup_size
    fits = 4 * shared_words <= capabilities.shared_bytes
    stored, computed = tuning.QMATVEC_GPU_MAX_FUSED_ACTIVATIONS
    if not fits or tiling.tokens * x.shape[-1] > (stored if isinstance(x, Stored) or has_row_formula(x) else computed):
        activations = _plan_quantize(planner, x)
    arguments = Arguments(capabilities, largest_offset=largest_offset, fixed=True)
    inputs = bind(x, arguments) if activations is None else bind(activations, arguments).buffer
    bound = tuple(sibling.bind(arguments) for sibling in siblings)
    tiles = items * ceil_div(m, tiling.tokens)
    spec = (inputs, fits, bound, tiling, fan_out, arguments.size(m, outer=True), arguments.size(tiles, outer=True))
    terms = (items, m, sum(sibling.n for sibling in siblings), x.shape[-1])
    planner.launch("matvec", _kernel, spec, arguments, tiles * sum(tiling.groups_each), size, terms)


def _plan_quantize(planner: Planner, x: Source) -> Stored:
    """A workgroup takes a span of a token's activations, or all of them if they are normalised here."""
    tokens = prod(x.shape[:-1])
    k = x.shape[-1]
    whole_rows = has_row_formula(x)
    size = planner.group_size(min(ceil_power(max(64, k // GPU_LANES)), 1024) if whole_rows else 128)
    span = k if whole_rows else min(k, size * GPU_LANES)
    target, activations = sources.scratch(ir.u32, (tokens * k // UNIT * UNIT_WORDS,))
    arguments = Arguments(planner.capabilities, largest_offset=sources.largest_offset(x), fixed=True)
    spec = (bind(x, arguments), bind(target, arguments).buffer, span)
    planner.launch("quantise rows", _quantize, spec, arguments, tokens * ceil_div(k, span), size)
    return activations


def _choose(planner: Planner, items: int, m: int, units: int, siblings: Sequence[Sibling]) -> tuple[int, _Tiling]:
    """The workgroup's size and the tiling.

    The lane group is the widest that wastes little on padding K. Siblings share the SMs in proportion to their bytes.
    """
    tokens = 1 if planner.capabilities.slow_compiler else min(ceil_power(m), max(tuning.QMATVEC_GPU_TILES))
    full_size, in_flight, groups_per_unit = tuning.for_device(planner.capabilities, "QMATVEC_GPU_TILES")[tokens]
    widest = planner.capabilities.subgroup_size if planner.capabilities.subgroup_size > 1 else 8
    candidates = (threads for threads in (32, 16, 8, 4, 2, 1) if threads <= widest)
    padded_limit = tuning.QMATVEC_GPU_MAX_PADDING * units
    threads = next(count for count in candidates if ceil_div(units, count) * count <= padded_limit or count <= 4)
    costs = [sibling.item_bytes for sibling in siblings]
    groups = planner.capabilities.compute_units * groups_per_unit * (full_size // planner.group_size(full_size))
    shares = _shares(groups, costs) if items == 1 else _shares_of_an_item(groups, costs, items)
    group_rows = [ceil_div(sibling.n, share) for sibling, share in zip(siblings, shares)]
    useful_threads = max(64, max(group_rows) * threads, tokens * units * UNIT // GPU_LANES)
    size = planner.group_size(min(ceil_power(useful_threads), full_size))
    units_per_thread = ceil_div(units, threads)
    bits = max(sibling.weights.packing.format.bits for sibling in siblings)
    in_flight *= 2 if bits < 4 and tokens == 1 else 1
    rows_each = ceil_div(max(group_rows), size // threads)
    # Several tokens make the loads of activations the larger cost, so rows that share those come before unrolling.
    longest = in_flight + 1 if tokens == 1 else max(1, in_flight // ceil_power(rows_each))
    # Where `dp4a` is emulated, each unit that tokens share is held as 32 integers.
    if planner.capabilities.thread_registers < tuning.QMATVEC_GPU_SEVERAL_UNITS_REGISTERS[tokens > 1]:
        in_flight = longest = 1
    # The largest unrolling that pads a thread's units by at most an eighth.
    unrolls = range(min(units_per_thread, longest), 0, -1)
    unroll = next(count for count in unrolls if -units_per_thread % count <= units_per_thread // 8)
    rows = floor_power(max(1, min(in_flight // unroll, rows_each, threads)))
    groups_each = tuple(ceil_div(sibling.n, count) for sibling, count in zip(siblings, group_rows))
    return size, _Tiling(threads, rows, tokens, unroll, groups_each, tuple(group_rows))


def _shares(groups: int, costs: Sequence[int]) -> list[int]:
    return [max(1, groups * cost // sum(costs)) for cost in costs]


def _shares_of_an_item(groups: int, costs: Sequence[int], items: int) -> list[int]:
    """Each sibling's workgroups for one item of a batch, in the number of waves that ends soonest."""

    def time(shares: list[int]) -> int:
        longest = max(cost // share for cost, share in zip(costs, shares))
        return ceil_div(items * sum(shares), groups) * (longest + tuning.QMATVEC_GPU_START_BYTES)

    return min((_shares(waves * groups // items, costs) for waves in range(1, 9)), key=time)


def _layout(units: int, start: Int) -> activation_quantization.Layout:
    """The layout is [part][unit], so that neighbouring threads read neighbouring 16 bytes."""
    return lambda unit, part: ir.value_of(start + (part * units + unit) * 4)


def _quantize_row(x: Source, token: Value, threads: int, span: tuple[Int, int], activations: Array, start: Int) -> None:
    """`span` is the first column and the most that are taken."""
    width = x.shape[-1]
    first, length = span
    bounds = (first, ir.minimum(first + length, width)) if length < width else None
    tiling = RowTiling.of(length, threads, GPU_LANES, vectors=1)
    row = Row(views.unravel(token, x.shape[:-1]), width, tiling, bounds)
    if tiling.unrolled:
        load_norm_weights(x, Row((), width, tiling, bounds))
    warp_size = ir.capabilities().subgroup_size
    spare_warps = length < threads * GPU_LANES and warp_size >= 4 and width % (warp_size * GPU_LANES) == 0
    activation_quantization.quantize_row(row, x, activations, _layout(width // UNIT, start), spare_warps)


def _quantize(x: Source, activations: Array, span: int) -> None:
    spans = ceil_div(x.shape[-1], span)
    token = ir.group_id() // spans
    start = flat_id(token * (x.shape[-1] // UNIT * UNIT_WORDS), ir.i32)
    _quantize_row(x, token, ir.group_size(), (ir.group_id() % spans * span, span), activations, start)


class _TokenTile:
    """A workgroup's tokens, which belong to one item of the batch. Those past the item's end repeat its last."""

    def __init__(self, number: Value, size: int, m: Int, shape: Sequence[Int], fan_out: int) -> None:
        tiles = ir.assume((m + size - 1) // size, 1)
        self.size = size
        self.item = number // tiles
        self._first = number % tiles * size
        self._m = m
        self._shape = shape
        self._fan_out = fan_out

    def exists(self, slot: Int) -> Value:
        return self._first + slot < self._m

    def number(self, slot: Int) -> Value:
        """Its row of `x`."""
        return self._result_row(slot) // self._fan_out

    def _result_row(self, slot: Int) -> Value:
        return flat_id(self.item * self._m + ir.minimum(self._first + slot, self._m - 1), ir.i32)

    def at(self, slot: Int) -> At:
        return views.unravel(self._result_row(slot), self._shape)


def _fill_shared(array: Array, inputs: Source | Array, tile: _TokenTile, token_words: int) -> None:
    """A lane group quantises each token of the tile, or copies it if an earlier launch has done that."""
    threads = ir.group_size() // tile.size
    slot = ir.thread_id() // threads
    if isinstance(inputs, Source):
        _quantize_row(inputs, tile.number(slot), threads, (0, inputs.shape[-1]), array, slot * token_words)
        return
    own = ir.thread_id() % threads * 4
    places = [ir.minimum(own + first, token_words - 4) for first in range(0, token_words, threads * 4)]
    loaded = [inputs.load(tile.number(slot) * token_words + place, 4) for place in places]
    for first, place, words in zip(range(0, token_words, threads * 4), places, loaded):
        with ir.when(own + first < token_words):
            array.store(slot * token_words + place, words)


def _kernel(
    inputs: Source | Array,
    in_shared: bool,
    siblings: tuple[Sibling, ...],
    tiling: _Tiling,
    fan_out: int,
    m: Int,
    tiles: Int,
) -> None:
    """`inputs` is `x`, or its quantised units."""
    units = siblings[0].units
    tile = _TokenTile(ir.group_id() % tiles, tiling.tokens, m, siblings[0].epilogue.target.shape[:-1], fan_out)
    group = ir.assume(ir.group_id() // tiles, 0, sum(tiling.groups_each) - 1)
    token_words = units * UNIT_WORDS
    array = inputs if isinstance(inputs, Array) and not in_shared else ir.shared(ir.u32, tiling.tokens * token_words)
    places = [slot if in_shared else tile.number(slot) for slot in range(tiling.tokens)]
    layouts = [_layout(units, place * token_words) for place in places]

    def activation(slot: int, unit: Value) -> Unit:
        return activation_quantization.load_unit(array, layouts[slot], unit)

    def run(ranged: tuple[Sibling, int], number: Value) -> None:
        row_range = _RowRange(*ranged, number, tiling, tile)
        # Weights do not depend on earlier kernels, so their loads go first, and overlap the quantisation of `x`.
        prefetched = [[ir.Variable(word) for word in words] for words in row_range.load(0, 0)]
        if in_shared:
            _fill_shared(array, inputs, tile, token_words)
            row_range.load_epilogue()  # a compiler delays a load until it is needed, but not past a barrier
            ir.barrier()
        row_range.multiply(prefetched, activation)

    branch_on_group(group, tiling.groups_each, list(zip(siblings, tiling.group_rows)), run)


class _RowRange:
    """A workgroup's rows of one sibling's weights. Its lane groups take them `pass_rows` at a time."""

    def __init__(self, sibling: Sibling, rows: int, group: Value, tiling: _Tiling, tile: _TokenTile) -> None:
        self.sibling = sibling
        self.rows = rows
        self.tiling = tiling
        self.packing = sibling.weights.packing
        self.units = sibling.units
        self.outer = (tile.item,) * (sibling.weights.ndim - 2)
        self.first = flat_id(group * rows, ir.i32)
        self.stop = ir.minimum(self.first + rows, sibling.n)
        self.pass_rows = ir.group_size() // tiling.threads * tiling.rows
        self.step_units = tiling.threads * tiling.unroll
        #: For each result that this thread stores in a pass: its token, its row within the lane group's, and whether
        #: there is such a token.
        self.results: list[tuple[At, Value, Value]] = []
        for first in range(0, tiling.rows * tiling.tokens, tiling.threads):
            number = first + ir.thread_id() % tiling.threads
            slot = number // tiling.rows
            exists = (slot < tiling.tokens) & tile.exists(slot)
            self.results.append((tile.at(slot if tiling.tokens > 1 else 0), number % tiling.rows, exists))

    def _first_row(self, base: Int) -> Value:
        return self.first + base + ir.thread_id() // self.tiling.threads * self.tiling.rows

    def _units(self, base: Int) -> list[Value]:
        threads = self.tiling.threads
        return [base + threads * at + ir.thread_id() % threads for at in range(self.tiling.unroll)]

    def _clamped(self, unit: Value) -> Value:
        return ir.minimum(unit, self.units - 1)

    def load(self, row: Int, unit: Int) -> list[list[Value]]:
        rows = [(*self.outer, ir.minimum(self._first_row(row) + at, self.stop - 1)) for at in range(self.tiling.rows)]
        return [self.sibling.weights.unit(at, self._clamped(each)) for each in self._units(unit) for at in rows]

    def multiply(self, prefetched: list[list[ir.Variable]], activation: _Activations) -> None:
        tiling = self.tiling
        warp_size = ir.capabilities().subgroup_size
        warp_rows = warp_size // tiling.threads * tiling.rows
        for base in ir.loop(0, self.rows, self.pass_rows):
            # A warp with no rows left skips the pass, unless the reduction needs barriers for lack of shuffles.
            idle = self.first + base + ir.thread_id() // warp_size * warp_rows >= self.stop
            with ir.when(warp_size < tiling.threads or ~idle):
                totals = _reduce_scatter(self._dot_products(base, prefetched, activation), tiling.threads)
                for (at, exists), total in zip(self._places(base), totals):
                    with ir.when(exists):
                        self.sibling.epilogue.put(at, total)

    def _places(self, base: Int) -> Iterator[tuple[At, Value]]:
        """The position of each of this thread's results in a pass, and whether it exists."""
        for token, offset, exists in self.results:
            row = self._first_row(base) + offset
            yield (*token, ir.minimum(row, self.stop - 1)), exists & (row < self.stop)

    def load_epilogue(self) -> None:
        """With one pass, start the epilogue's loads, such as the residual's. Its own are common subexpressions."""
        epilogue = self.sibling.epilogue
        for at, _ in self._places(0) if self.rows <= self.pass_rows else ():
            epilogue.finish(at, ir.value_of(0.0))

    def _dot_products(self, base: Value, prefetched: list[list[ir.Variable]], activation: _Activations) -> list[Value]:
        """This thread's partial sums, by token and then by row."""
        totals = [[ir.Variable(0.0) for _ in range(self.tiling.rows)] for _ in range(self.tiling.tokens)]
        units = self.units
        for start in ir.loop(0, units, self.step_units):
            loaded = iter([[word.value for word in words] for words in prefetched])
            row_ends = start + self.step_units >= units
            # Prefetch for the next iteration, which may begin the next pass. Rows past the end are clamped.
            row = ir.where(row_ends, base + self.pass_rows, base)
            unit = ir.where(row_ends, 0, start + self.step_units)
            for registers, words in zip(prefetched, self.load(row, ir.assume(unit, 0))):
                for register, word in zip(registers, words):
                    register.value = word
            for wanted in self._units(start):
                rows = [next(loaded) for _ in range(self.tiling.rows)]
                for slot, token_totals in enumerate(totals):
                    quantized = activation(slot, self._clamped(wanted))
                    for total, words in zip(token_totals, rows):
                        added = activation_quantization.dot_unit(total.value, self.packing, words, quantized)
                        total.value = ir.where(wanted < units, added, total.value)
        return [total.value for token_totals in totals for total in token_totals]


def _reduce_scatter(totals: Sequence[Value], threads: int) -> Sequence[Value]:
    """Sum a power of two of values over each lane group, and deal them out. Returns this thread's.

    Thread t gets the sums t, t + `threads` and so on. Each shuffle halves the values that a thread still holds.
    """
    lane = ir.thread_id() % threads
    if threads > ir.capabilities().subgroup_size:
        sums = ir.sum_lane_group(totals, threads)
        runs = [list(enumerate(sums[at : at + threads])) for at in range(0, len(sums), threads)]
        totals = [reduce(lambda found, x: ir.where(lane == x[0], x[1], found), run[1:], run[0][1]) for run in runs]
    else:
        for mask in (1 << bit for bit in range(threads.bit_length() - 1)):
            odd = lane & mask != 0
            pairs = zip(totals[::2], totals[1::2] or totals)
            totals = [ir.where(odd, b, a) + ir.shuffle_xor(ir.where(odd, a, b), mask) for a, b in pairs]
    return totals
