"""Quantised GEMV and GEMM on a CPU, by int8 dot products (VNNI, or its like).

One launch quantises the activations. In the next, each task takes some blocks of weight rows, for one tile of tokens. A
block is as many interleaved rows as a vector has lanes, so each lane accumulates an output of its own and there is no
horizontal sum. A unit of weights is unpacked once, and used for all the tile's tokens.
"""

from collections.abc import Iterator, Sequence
from math import prod

from opwright import ir
from opwright.ir import Array, Int, Value
from opwright.kernels import tuning
from opwright.kernels.core import sources, views
from opwright.kernels.core.binding import bind
from opwright.kernels.core.launch import Arguments, Planner, ceil_div
from opwright.kernels.core.map import flat_id
from opwright.kernels.core.merge import branch_on_group
from opwright.kernels.core.sources import LINE_BYTES, Source
from opwright.kernels.matmul import activation_quantization
from opwright.kernels.matmul.activation_quantization import UNIT_WORDS
from opwright.kernels.matmul.siblings import Sibling
from opwright.kernels.reduce.row import Row, RowTiling
from opwright.quant.formats import UNIT


def plan(planner: Planner, x: Source, siblings: Sequence[Sibling]) -> None:
    capabilities = planner.capabilities
    tokens = prod(x.shape[:-1])
    units = x.shape[-1] // UNIT
    # Batched weights (experts) differ from item to item, so a tile of tokens is then one item of the batch.
    tile_m = prod(x.shape[1:-1]) if siblings[0].weights.ndim > 2 else 1 if tokens == 1 else tuning.QMATMUL_CPU_TILE_M
    tiles = ceil_div(tokens, tile_m)
    target, activations = sources.scratch(ir.u32, (tiles * tile_m * units * UNIT_WORDS,))

    arguments = Arguments(capabilities, largest_offset=sources.largest_offset(x, target), fixed=True)
    per_task = max(1, tuning.CPU_TASK_ELEMENTS // x.shape[-1])
    spec = (bind(x, arguments), bind(target, arguments).buffer, tile_m, arguments.count(tokens), per_task)
    planner.launch("quantise rows", _quantize, spec, arguments, ceil_div(tokens, per_task))

    largest_offset = sources.largest_offset(activations, *(each for sibling in siblings for each in sibling))
    arguments = Arguments(capabilities, largest_offset=largest_offset, fixed=True)
    lanes = capabilities.vector_lanes
    block_bytes = lanes * max(sibling.weights.packing.row_bytes for sibling in siblings)
    blocks = [ceil_div(sibling.n, lanes) for sibling in siblings]
    min_blocks = tuning.QMATMUL_CPU_MIN_TASK_BYTES // (block_bytes * min(tokens, tile_m))
    per_task = max(1, min_blocks, sum(blocks) // (tuning.CPU_TASKS_PER_CORE * capabilities.compute_units))
    counts = [ceil_div(count, per_task) for count in blocks]
    bound = (bind(activations, arguments).buffer, tuple(sibling.bind(arguments) for sibling in siblings))
    sizes = (tile_m, arguments.count(tokens), arguments.count(per_task), tuple(map(arguments.count, counts)))
    planner.launch("matvec" if tile_m == 1 else "matmul", _kernel, (*bound, *sizes), arguments, tiles * sum(counts))


def _layout(units: int, tile_m: int, tile: Int, token: Int) -> activation_quantization.Layout:
    """Within a tile of tokens the layout is [unit][token], which is the order in which the kernel reads it."""
    return lambda unit, part: ir.value_of(((tile * units + unit) * tile_m + token) * UNIT_WORDS + 4 * part)


def _quantize(x: Source, activations: Array, tile_m: int, tokens: Value, per_task: int) -> None:
    first = flat_id(ir.cast(ir.group_id(), tokens.dtype) * per_task, tokens.dtype)
    for token in ir.loop(first, ir.minimum(first + per_task, tokens), runs=True):
        row = Row(views.unravel(token, x.shape[:-1]), x.shape[-1], RowTiling(1, UNIT))
        layout = _layout(x.shape[-1] // UNIT, tile_m, token // tile_m, token % tile_m)
        activation_quantization.quantize_row(row, x, activations, layout)


def _kernel(
    activations: Array,
    siblings: tuple[Sibling, ...],
    tile_m: int,
    tokens: Value,
    per_task: Value,
    counts: tuple[Value, ...],
) -> None:
    lanes = ir.capabilities().vector_lanes
    tasks_per_tile = ir.assume(sum(counts[1:], counts[0]), 1)
    tile = ir.group_id() // tasks_per_tile if tile_m > 1 or siblings[0].weights.ndim > 2 else 0
    tile_tokens = ir.clamp(tokens - tile * tile_m, 1, tile_m)
    accumulators = ir.private(ir.f32, tile_m * lanes)

    def run(sibling: Sibling, group: Value) -> None:
        first = flat_id(group * per_task, per_task.dtype)
        for block in ir.loop(first, ir.minimum(first + per_task, ceil_div(sibling.n, lanes)), runs=True):
            if tile_m == 1:
                _gemv(activations, sibling, block, accumulators, tile)
            else:
                _gemm(activations, sibling, block, accumulators, tile, tile_m, tile_tokens)
            for token in ir.loop(tile_tokens):
                row = flat_id(tile * tile_m + token, per_task.dtype)
                at = views.unravel(row, sibling.epilogue.target.shape[:-1])
                _epilogue_store(sibling, at, block, accumulators, token)

    branch_on_group(ir.group_id() % tasks_per_tile, counts, siblings, run)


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
    # Memory serves several streams faster than one, so a large block is fetched from a few places at once.
    lines_per_unit = ceil_div(block_bytes, packing.units * LINE_BYTES)
    streams = max(1, min(lines_per_unit, block_bytes // tuning.QMATMUL_CPU_STREAM_BYTES))
    step_bytes = ceil_div(block_bytes, packing.units * streams)
    for outer in ir.loop(packing.units // units_per_scale):
        for position in ir.loop(units_per_scale):
            unit = outer * units_per_scale + position
            for stream in range(streams):
                for line in range(0, step_bytes, LINE_BYTES):
                    ahead = stream * packing.units * step_bytes + line
                    sibling.weights.buffer.prefetch((block + 1) * block_bytes + unit * step_bytes + ahead)
            yield unit, rows.load(unit, outer)


def _gemv(activations: Array, sibling: Sibling, block: Value, accumulators: Array, tile: Int) -> None:
    packing = sibling.weights.packing
    total = ir.Variable(0.0, packing.interleave)
    for unit, loaded in _units(sibling, tile, block):
        quantized = activation_quantization.load_unit(activations, _layout(packing.units, 1, tile, 0), unit)
        total.value = activation_quantization.dot_unit(total.value, packing, loaded, quantized)
    accumulators.store(0, total.value)


def _gemm(
    activations: Array, sibling: Sibling, block: Value, accumulators: Array, tile: Int, tile_m: int, tile_tokens: Value
) -> None:
    """The weights stay in registers and the accumulators in the L1 cache, so one loop serves any number of tokens."""
    packing = sibling.weights.packing
    lanes = packing.interleave
    for token in ir.loop(tile_tokens):
        accumulators.store(token * lanes, ir.splat(0.0, lanes))
    for unit, loaded in _units(sibling, tile, block):
        for token in ir.loop(ir.cast(tile_tokens, ir.i64)):
            layout = _layout(packing.units, tile_m, ir.cast(tile, ir.i64), token)
            quantized = activation_quantization.load_unit(activations, layout, unit)
            total = accumulators.load(token * lanes, lanes)
            total = activation_quantization.dot_unit(total, packing, loaded, quantized)
            accumulators.store(token * lanes, total)


def _epilogue_store(sibling: Sibling, at: tuple[Value, ...], block: Value, accumulators: Array, token: Value) -> None:
    lanes = sibling.weights.packing.interleave
    with ir.when(block < sibling.n // lanes):
        sibling.epilogue.put((*at, ir.ramp(block * lanes, lanes)), accumulators.load(token * lanes, lanes))
    if sibling.n % lanes:
        with ir.otherwise():
            for lane in ir.loop(sibling.n % lanes):
                sibling.epilogue.put((*at, block * lanes + lane), accumulators[token * lanes + lane])
