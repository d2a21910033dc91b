"""Products with quantised weights on a CPU. Each lane of a vector sums a row of weights of its own."""

from collections.abc import Iterator, Sequence
from math import prod

from opwright import ir
from opwright.ir import Array, Int, Value
from opwright.kernels.core import sources, views
from opwright.kernels.core.binding import bind
from opwright.kernels.core.launch import Arguments, Planner, ceil_div
from opwright.kernels.core.map import TASK_ELEMENTS, flat_id
from opwright.kernels.core.merge import branch_on_group
from opwright.kernels.core.sources import LINE_BYTES, Source
from opwright.kernels.matmul import activation_quantization
from opwright.kernels.matmul.activation_quantization import UNIT_WORDS
from opwright.kernels.matmul.siblings import Part
from opwright.kernels.reduce.row import Row, Walk
from opwright.quant.formats import UNIT

#: Rows of activations that each unpacked unit of weights is used for.
_TOKENS = 64
#: Bytes of weights in a task with one row of activations, at the least.
_TASK_BYTES = 1 << 15
#: Streams that are much nearer than a page to one another gain nothing.
_STREAM_BYTES = 3000


def plan(planner: Planner, x: Source, parts: Sequence[Part]) -> None:
    capabilities = planner.capabilities
    tokens = prod(x.shape[:-1])
    units = x.shape[-1] // UNIT
    # Weights with a batch axis change from item to item, so an item is a tile.
    tile = prod(x.shape[1:-1]) if parts[0].weights.ndim > 2 else 1 if tokens == 1 else _TOKENS
    tiles = ceil_div(tokens, tile)
    target, staged = sources.scratch(ir.u32, (tiles * tile * units * UNIT_WORDS,))

    arguments = Arguments(capabilities, largest_offset=sources.largest_offset(x, target), fixed=True)
    band = max(1, TASK_ELEMENTS // x.shape[-1])
    spec = (bind(x, arguments), bind(target, arguments).buffer, tile, arguments.count(tokens), band)
    planner.launch("quantise rows", _stage, spec, arguments, ceil_div(tokens, band))

    arguments = Arguments(
        capabilities,
        largest_offset=sources.largest_offset(staged, *(each for part in parts for each in part)),
        fixed=True,
    )
    lanes = capabilities.vector_lanes
    block_bytes = lanes * max(part.weights.packing.row_bytes for part in parts)
    blocks = [ceil_div(part.rows, lanes) for part in parts]
    band = max(1, _TASK_BYTES // (block_bytes * min(tokens, tile)), sum(blocks) // (16 * capabilities.compute_units))
    counts = [ceil_div(count, band) for count in blocks]
    bound = (bind(staged, arguments).buffer, tuple(part.bind(arguments) for part in parts))
    sizes = (tile, arguments.count(tokens), arguments.count(band), tuple(map(arguments.count, counts)))
    planner.launch("matvec" if tile == 1 else "matmul", _product, (*bound, *sizes), arguments, tiles * sum(counts))


def _place(units: int, tile: int, number: Int, token: Int) -> activation_quantization.Place:
    """Within a tile of tokens the layout is [unit][token], which is the order in which the product reads it."""
    return lambda unit, part: ir.value_of(((number * units + unit) * tile + token) * UNIT_WORDS + 4 * part)


def _stage(x: Source, staged: Array, tile: int, tokens: Value, band: int) -> None:
    first = flat_id(ir.cast(ir.group_id(), tokens.dtype) * band, tokens.dtype)
    for token in ir.loop(first, ir.minimum(first + band, tokens), runs=True):
        row = Row(views.unravel(token, x.shape[:-1]), x.shape[-1], Walk(1, UNIT))
        activation_quantization.stage(row, x, staged, _place(x.shape[-1] // UNIT, tile, token // tile, token % tile))


def _product(
    staged: Array, parts: tuple[Part, ...], tile: int, tokens: Value, band: Value, counts: tuple[Value, ...]
) -> None:
    lanes = ir.capabilities().vector_lanes
    per_tile = ir.assume(sum(counts[1:], counts[0]), 1)
    number = ir.group_id() // per_tile if tile > 1 or parts[0].weights.ndim > 2 else 0
    live = ir.clamp(tokens - number * tile, 1, tile)
    sums = ir.private(ir.f32, tile * lanes)

    def run(part: Part, group: Value) -> None:
        first = flat_id(group * band, band.dtype)
        for block in ir.loop(first, ir.minimum(first + band, ceil_div(part.rows, lanes)), runs=True):
            if tile == 1:
                _one_token(staged, part, block, sums, number)
            else:
                _many_tokens(staged, part, block, sums, number, tile, live)
            for token in ir.loop(live):
                _put(
                    part,
                    views.unravel(flat_id(number * tile + token, band.dtype), part.epilogue.target.shape[:-1]),
                    block,
                    sums,
                    token,
                )

    branch_on_group(ir.group_id() % per_tile, counts, parts, run)


def _units(part: Part, item: Int, block: Value) -> Iterator[tuple[Value, list[Value]]]:
    """Loop over the units of a block of rows, fetching the next block meanwhile."""
    packing = part.weights.packing
    lanes = packing.interleave
    inner = packing.format.block // UNIT
    origin = ir.value_of(part.first_row(item))
    numbers = ir.ramp(block * lanes, lanes)
    if origin.multiple % lanes:  # the last block may then reach past the rows that fill up the buffer
        numbers = ir.minimum(numbers, part.rows - 1)
    rows = part.weights.row(numbers + origin)
    block_bytes = packing.row_bytes * lanes
    block = block + origin // lanes
    # Memory serves several streams faster than one, so a large block is fetched from a few places at once.
    streams = max(1, min(ceil_div(block_bytes, packing.units * LINE_BYTES), block_bytes // _STREAM_BYTES))
    share = ceil_div(block_bytes, packing.units * streams)
    for outer in ir.loop(packing.units // inner):
        for position in ir.loop(inner):
            unit = outer * inner + position
            for stream in range(streams):
                for line in range(0, share, LINE_BYTES):
                    ahead = stream * packing.units * share + line
                    part.weights.buffer.prefetch((block + 1) * block_bytes + unit * share + ahead)
            yield unit, rows.load(unit, outer)


def _one_token(staged: Array, part: Part, block: Value, sums: Array, number: Int) -> None:
    packing = part.weights.packing
    total = ir.Variable(0.0, packing.interleave)
    for unit, loaded in _units(part, number, block):
        arguments = activation_quantization.load_unit(staged, _place(packing.units, 1, number, 0), unit)
        total.value = activation_quantization.mma(total.value, packing, loaded, arguments)
    sums.store(0, total.value)


def _many_tokens(staged: Array, part: Part, block: Value, sums: Array, number: Int, tile: int, live: Value) -> None:
    """The sums live in the first-level cache and the weights in registers, so any number of tokens is as good."""
    packing = part.weights.packing
    lanes = packing.interleave
    for token in ir.loop(live):
        sums.store(token * lanes, ir.splat(0.0, lanes))
    for unit, loaded in _units(part, number, block):
        for token in ir.loop(ir.cast(live, ir.i64)):
            arguments = activation_quantization.load_unit(
                staged, _place(packing.units, tile, ir.cast(number, ir.i64), token), unit
            )
            total = activation_quantization.mma(sums.load(token * lanes, lanes), packing, loaded, arguments)
            sums.store(token * lanes, total)


def _put(part: Part, at: tuple[Value, ...], block: Value, sums: Array, token: Value) -> None:
    lanes = part.weights.packing.interleave
    with ir.when(block < part.rows // lanes):
        part.epilogue.put((*at, ir.ramp(block * lanes, lanes)), sums.load(token * lanes, lanes))
    if part.rows % lanes:
        with ir.otherwise():
            for lane in ir.loop(part.rows % lanes):
                part.epilogue.put((*at, block * lanes + lane), sums[token * lanes + lane])
