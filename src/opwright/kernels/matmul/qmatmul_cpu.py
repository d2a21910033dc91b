"""Quantised GEMV and GEMM on a CPU, by int8 dot products (VNNI, or Arm's `sdot` and i8mm).

One launch quantises the activations. In the next, each task takes some blocks of weight rows, for one tile of tokens. A
block is as many interleaved rows as a vector has lanes, so each lane accumulates an output of its own and there is no
horizontal sum. A unit of weights is unpacked once for all the tile's tokens, which meet it several at a time.
"""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from math import prod
from typing import NamedTuple

from opwright import ir
from opwright.ir import Array, Int, Value
from opwright.kernels import tuning
from opwright.kernels.core import sources, views
from opwright.kernels.core.binding import bind
from opwright.kernels.core.launch import Arguments, Planner, ceil_div
from opwright.kernels.core.map import flat_id
from opwright.kernels.core.merge import branch_on_group
from opwright.kernels.core.sources import LINE_BYTES, Source, Stored
from opwright.kernels.matmul import activation_quantization
from opwright.kernels.matmul.activation_quantization import UNIT_WORDS, Starts, Unit
from opwright.kernels.matmul.expert_sort import Grouping
from opwright.kernels.matmul.siblings import Sibling
from opwright.kernels.reduce.row import Row, RowTiling
from opwright.quant.formats import UNIT
from opwright.sizes import ample, typical


def suits(m: int, siblings: Sequence[Sibling]) -> bool:
    """FP8 has no integer dot product, so with many tokens the float GEMM is faster."""
    is_fp8 = all(sibling.weights.packing.format.is_fp8 for sibling in siblings)
    return not is_fp8 or typical(m) <= tuning.QMATMUL_CPU_FP8_MAX_M


class _Form(NamedTuple):
    """How the quantised activations are stored."""

    #: The tokens that lie together, and those of them that the kernel multiplies at once. The last step is padded.
    interleave: int
    step: int
    starts: Starts | None
    paired: bool = False


def plan(planner: Planner, x: Source, siblings: Sequence[Sibling], grouping: Grouping | None = None) -> None:
    """Weights with a batch are experts. They are routed, with one token to an item, unless there is a `grouping`."""
    capabilities = planner.capabilities
    tokens = prod(x.shape[:-1])
    rows = prod(siblings[0].epilogue.target.shape[:-1])
    starts = activation_quantization.starts_for(capabilities, [each.weights.packing.format for each in siblings])
    # An expert's tokens are gathered one by one.
    form = _Form(1, 1, starts) if siblings[0].weights.ndim > 2 else _form(capabilities, tokens, starts)
    tile_m = grouping.rows if grouping else form.interleave
    tiles = grouping.count if grouping else ceil_div(rows, tile_m)
    activations = _plan_quantize(planner, x, form)
    largest_offset = sources.largest_offset(activations, *(each for sibling in siblings for each in sibling))
    arguments = Arguments(capabilities, largest_offset=largest_offset, fixed=True)
    lanes = capabilities.vector_lanes
    block_bytes = lanes * max(sibling.weights.packing.row_bytes for sibling in siblings)
    blocks = [ceil_div(sibling.n, lanes) for sibling in siblings]
    min_blocks = tuning.QMATMUL_CPU_MIN_TASK_BYTES // (block_bytes * min(tokens, form.interleave))
    all_blocks = sum(blocks) * (typical(tiles) if siblings[0].weights.ndim > 2 else 1)
    per_task = max(1, min_blocks, all_blocks // (tuning.CPU_TASKS_PER_CORE * capabilities.compute_units))
    counts = [ceil_div(count, per_task) for count in blocks]
    bound = (bind(activations, arguments).buffer, tuple(sibling.bind(arguments) for sibling in siblings))
    tiling = _Tiling(tile_m, form, arguments.count(rows), int(rows // tokens), grouping and grouping.bind(arguments))
    sizes = (tiling, arguments.count(per_task), tuple(map(arguments.count, counts)))
    planner.launch("matvec" if tile_m == 1 else "matmul", _kernel, (*bound, *sizes), arguments, tiles * sum(counts))


def _form(capabilities: ir.Capabilities, tokens: int, starts: Starts | None) -> _Form:
    if tokens == 1:
        return _Form(1, 1, starts)
    paired = capabilities.has_i8mm
    tiles = tuning.QMATMUL_I8MM_TILES if paired else tuning.QMATMUL_CPU_TILES[capabilities.adds_byte_pairs]
    interleave = next((m for m in tiles if m >= ample(tokens)), tuning.QMATMUL_CPU_TILE_M)
    return _Form(interleave, tiles[interleave], starts, paired)


def _plan_quantize(planner: Planner, x: Source, form: _Form) -> Stored:
    tokens = prod(x.shape[:-1])
    words = ceil_div(tokens, form.interleave) * form.interleave * (x.shape[-1] // UNIT) * UNIT_WORDS
    target, activations = sources.scratch(ir.u32, (words,))
    arguments = Arguments(planner.capabilities, largest_offset=sources.largest_offset(x, target), fixed=True)
    # Four tokens fill whole cache lines of a unit, so tasks of that many write none in common.
    fours = ceil_div(tuning.QMATMUL_CPU_QUANTIZE_ELEMENTS, 4 * x.shape[-1])
    per_task = max(1, min(4 * fours, tuning.CPU_TASK_ELEMENTS // x.shape[-1]))
    spec = (bind(x, arguments), bind(target, arguments).buffer, form, arguments.count(tokens), per_task)
    padded = ceil_div(tokens, form.step) * form.step
    planner.launch("quantise rows", _quantize, spec, arguments, ceil_div(padded, per_task))
    return activations


def _layout(units: int, tile_m: int, tile: Int, token: Int) -> activation_quantization.Layout:
    """Within a tile of tokens the layout is [unit][token], which is the order in which the kernel reads it."""
    return lambda unit, part: ir.value_of(((tile * units + unit) * tile_m + token) * UNIT_WORDS + 4 * part)


def _paired_layout(units: int, tile_m: int, tile: Int, token: Int) -> activation_quantization.Layout:
    """Where the codes and the header of one token of a pair start."""
    pair = _layout(units, tile_m, tile, token - token % 2)
    return lambda unit, part: pair(unit, 2 * part) + token % 2 * (4 if part == 2 else 2)


def _quantize(x: Source, activations: Array, form: _Form, tokens: Value, per_task: int) -> None:
    """The padding repeats the last token."""
    first = flat_id(ir.cast(ir.group_id(), tokens.dtype) * per_task, tokens.dtype)
    padded = (tokens - 1) // form.step * form.step + form.step
    for token in ir.loop(first, ir.minimum(first + per_task, padded), runs=True):
        row = Row(views.unravel(ir.minimum(token, tokens - 1), x.shape[:-1]), x.shape[-1], RowTiling(1, UNIT))
        place = (x.shape[-1] // UNIT, form.interleave, token // form.interleave, token % form.interleave)
        layout = _paired_layout(*place) if form.paired else _layout(*place)
        activation_quantization.quantize_row(row, x, activations, layout, starts=form.starts, paired=form.paired)


class _Tiling(NamedTuple):
    #: The most tokens in a tile.
    m: int
    form: _Form
    #: Of the result.
    rows: Value
    fan_out: int
    grouping: Grouping | None


class _Tile:
    """A task's tokens: how many they are, their item of the weights, and where their activations and results lie."""

    def __init__(self, tiling: _Tiling, number: Int, units: int) -> None:
        self.form = tiling.form
        self.rows = tiling.rows
        self._tiling = tiling
        self._number = number
        self._units = units
        self._gathered = tile = tiling.grouping and tiling.grouping.tile(number)
        self.item = tile.expert if tile else number
        self.height = tile.height if tile else ir.clamp(tiling.rows - number * tiling.m, 1, tiling.m)
        if tile:
            self._starts = ir.private(ir.i64, tiling.m)
            for token in ir.loop(self.height):
                self._starts[token] = ir.cast(tile.token(token), ir.i64) * (units * UNIT_WORDS)

    def layout(self, token: Int) -> activation_quantization.Layout:
        if self._gathered:
            return lambda unit, part: self._starts[token] + ir.cast(unit * UNIT_WORDS, ir.i64) + 4 * part
        if self._tiling.m == 1:
            return _layout(self._units, 1, self._number // self._tiling.fan_out, 0)
        return _layout(self._units, self._tiling.m, ir.cast(self._number, ir.i64), token)

    def result_row(self, token: Value) -> Value:
        if self._gathered:
            return self._gathered.pair(token)
        return flat_id(self._number * self._tiling.m + token, self._tiling.rows.dtype)


def _kernel(
    activations: Array, siblings: tuple[Sibling, ...], tiling: _Tiling, per_task: Value, counts: tuple[Value, ...]
) -> None:
    lanes = ir.capabilities().vector_lanes
    tasks_per_tile = ir.assume(sum(counts[1:], counts[0]), 1)
    number = ir.group_id() // tasks_per_tile if tiling.m > 1 or siblings[0].weights.ndim > 2 else 0
    tile = _Tile(tiling, number, siblings[0].weights.packing.units)
    accumulators = ir.private(ir.f32, tiling.m * lanes)

    def run(sibling: Sibling, group: Value) -> None:
        first = flat_id(group * per_task, per_task.dtype)
        for block in ir.loop(first, ir.minimum(first + per_task, ceil_div(sibling.n, lanes)), runs=True):
            if tiling.m > 1:
                _claim_results(sibling, tile, block)
            (_gemv if tiling.m == 1 else _gemm)(activations, sibling, block, accumulators, tile)
            for token in ir.loop(tile.height):
                at = views.unravel(tile.result_row(token), sibling.epilogue.target.shape[:-1])
                _epilogue_store(sibling, at, block, accumulators, token)

    with ir.when(tile.height > 0) if tiling.grouping else nullcontext():
        branch_on_group(ir.group_id() % tasks_per_tile, counts, siblings, run)


def _claim_results(sibling: Sibling, tile: _Tile, block: Value) -> None:
    """Another core may hold their cache lines. A store that waited for one would hold up those to the accumulators."""
    epilogue = sibling.epilogue
    column = block * sibling.weights.packing.interleave
    for token in ir.loop(tile.height):
        at = (*views.unravel(tile.result_row(token), epilogue.target.shape[:-1]), column)
        epilogue.target.claim(at)
        epilogue.source.prefetch(at)


def _units(sibling: Sibling, item: Int, block: Value) -> Iterator[tuple[Value, list[Value]]]:
    """Loop over the units of a block of rows, and prefetch the next block meanwhile."""
    packing = sibling.weights.packing
    lanes = packing.interleave
    units_per_scale = packing.format.block // UNIT
    origin = ir.value_of(sibling.first_row(item))
    numbers = ir.ramp(block * lanes, lanes)
    if origin.multiple % lanes:  # an expert that starts within a block could read past the buffer's padding
        numbers = ir.minimum(numbers, sibling.n - 1)
    rows = sibling.weights.row(numbers + origin)
    block_bytes = packing.row_bytes * lanes
    block = block + origin // lanes
    # Most cores read several streams faster than one, so a large block is fetched from a few places at once.
    lines_per_unit = ceil_div(block_bytes, packing.units * LINE_BYTES)
    most_streams = 1 if ir.capabilities().prefers_one_stream else lines_per_unit
    streams = max(1, min(most_streams, block_bytes // tuning.QMATMUL_CPU_STREAM_BYTES))
    step_bytes = ceil_div(block_bytes, packing.units * streams)
    for outer in ir.loop(packing.units // units_per_scale):
        for position in ir.loop(units_per_scale):
            unit = outer * units_per_scale + position
            for stream in range(streams):
                for line in range(0, step_bytes, LINE_BYTES):
                    ahead = stream * packing.units * step_bytes + line
                    sibling.weights.buffer.prefetch((block + 1) * block_bytes + unit * step_bytes + ahead)
            yield unit, rows.load(unit, outer)


def _gemv(activations: Array, sibling: Sibling, block: Value, accumulators: Array, tile: _Tile) -> None:
    packing = sibling.weights.packing
    total = ir.Variable(0.0, packing.interleave)
    for unit, loaded in _units(sibling, tile.item, block):
        quantized = activation_quantization.load_unit(activations, tile.layout(0), unit)
        (total.value,) = activation_quantization.dot_units(
            [total.value], packing, loaded, [quantized], tile.form.starts
        )
    accumulators.store(0, total.value)


def _gemm(activations: Array, sibling: Sibling, block: Value, accumulators: Array, tile: _Tile) -> None:
    """The weights stay in registers and the accumulators in the L1 cache, so one loop serves any number of tokens."""
    packing = sibling.weights.packing
    lanes = packing.interleave
    _, step, starts, _ = tile.form
    for first in ir.loop(0, tile.height, step):
        for at in range(step):
            accumulators.store((first + at) * lanes, ir.splat(0.0, lanes))
    for first, unit, loaded in _steps(sibling, block, tile):
        tokens = [first + at for at in range(step)]
        quantized = _load_units(activations, tile, tokens, unit)
        totals = [accumulators.load(token * lanes, lanes) for token in tokens]
        for token, total in zip(tokens, activation_quantization.dot_units(totals, packing, loaded, quantized, starts)):
            accumulators.store(token * lanes, total)


def _load_units(activations: Array, tile: _Tile, tokens: Sequence[Value], unit: Value) -> list[Unit]:
    if tile.form.paired:
        pairs = (activation_quantization.load_pair(activations, tile.layout(token), unit) for token in tokens[::2])
        return [each for pair in pairs for each in pair]
    return [activation_quantization.load_unit(activations, tile.layout(token), unit) for token in tokens]


def _steps(sibling: Sibling, block: Value, tile: _Tile) -> Iterator[tuple[Value, Value, list[Value]]]:
    """Loop over each step's first token and each unit."""
    interleave, step, *_ = tile.form
    if interleave == step > 1:
        # One step has all the tokens, so its loop goes outside. It remains a loop because LLVM schedules the
        # accumulators' loads and stores badly if their places are constants.
        for first in ir.loop(0, ir.cast(tile.rows, ir.i64), step, runs=True):
            yield from ((first, *each) for each in _units(sibling, tile.item, block))
        return
    for unit, loaded in _units(sibling, tile.item, block):
        for first in ir.loop(0, ir.cast(tile.height, ir.i64), step):
            yield first, unit, loaded


def _epilogue_store(sibling: Sibling, at: tuple[Value, ...], block: Value, accumulators: Array, token: Value) -> None:
    lanes = sibling.weights.packing.interleave
    with ir.when(block < sibling.n // lanes):
        sibling.epilogue.put((*at, ir.ramp(block * lanes, lanes)), accumulators.load(token * lanes, lanes))
    if sibling.n % lanes:
        with ir.otherwise():
            for lane in ir.loop(sibling.n % lanes):
                sibling.epilogue.put((*at, block * lanes + lane), accumulators[token * lanes + lane])
