"""Linear recurrences on a GPU: a fused recurrent kernel, with the state in registers for the whole sequence.

A lane group takes a few columns of one head. Its threads divide the keys among them, and sum by shuffles. Occupancy is
too low to hide the latency of memory, so tokens are taken in batches whose terms are loaded one batch ahead.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from opwright import ir
from opwright.ir import Int, Value
from opwright.kernels import tuning
from opwright.kernels.core import views
from opwright.kernels.core.launch import Planner, ceil_div, ceil_power, floor_power
from opwright.kernels.core.map import lane_group_item
from opwright.kernels.core.sources import At
from opwright.kernels.recurrence.problem import BY_VALUE, Chunk, Recurrence, Terms, Tile
from opwright.sizes import gcd, typical


class _Tiling(NamedTuple):
    #: The size of a lane group, and the width of each thread's vectors of keys.
    threads: int
    key_lanes: int
    #: Columns that a lane group takes.
    width: int
    #: The tile is vectorised along its columns, and not along its keys.
    vector_columns: bool
    batch: int


def plan(planner: Planner, problem: Recurrence) -> None:
    capabilities = planner.capabilities
    keys = problem.keys
    sequences, tokens, heads, values = problem.out.shape
    size = planner.group_size(tuning.RECURRENCE_GPU_GROUP_SIZE)
    columns = sequences * heads * values
    threads = min(ceil_power(ceil_div(keys, 4)), 16 if keys <= 256 else 32, size)
    is_long = tokens >= 2 * tuning.RECURRENCE_GPU_BATCH and threads <= capabilities.subgroup_size
    # Over few tokens the state is most of the traffic, so vectors follow its last axis and a warp's accesses coalesce.
    vector_columns = problem.rule.keys_first and not is_long
    key_lanes = 1 if vector_columns else gcd(keys, 4)
    width = gcd(values, 4 if vector_columns or keys <= tuning.within_registers(capabilities, 128) else 2)
    per_sm = tuning.RECURRENCE_GPU_BATCHED_THREADS if is_long else tuning.RECURRENCE_GPU_THREADS
    wanted_threads = per_sm * capabilities.compute_units
    while not vector_columns and width > 1 and typical(columns) // width * threads < wanted_threads:
        width //= 2
    words = sum(width if name in BY_VALUE else ceil_div(x.shape[-1], threads) for name, x in problem.terms.items())
    # The state and the arithmetic need their registers in any case, so only the batch can give any up.
    registers = tuning.RECURRENCE_GPU_BATCH_REGISTERS - (tuning.FULL_REGISTERS - capabilities.thread_registers)
    tokens_that_fit = max(registers * 4 // (words * problem.out.dtype.itemsize), 1)
    batch = floor_power(min(tokens_that_fit, tuning.RECURRENCE_GPU_BATCH)) if is_long else 1
    arguments, bound = problem.bind(planner)
    spec = (bound, _Tiling(threads, key_lanes, width, vector_columns, batch), arguments.count(columns // width))
    planner.launch("recurrence", _kernel, spec, arguments, ceil_div(columns // width, size // threads), size)


class _RegisterTile(Tile):
    def __init__(self, problem: Recurrence, tiling: _Tiling, place: At, start: Value) -> None:
        threads, self.key_lanes, width, vector_columns, _ = tiling
        self.problem = problem
        self.place = place
        self.threads = threads
        self.columns = [ir.ramp(start, width)] if vector_columns else [start + at for at in range(width)]
        starts = [
            ir.thread_id() % threads * self.key_lanes + first
            for first in range(0, problem.keys, threads * self.key_lanes)
        ]
        #: A vector of keys past the end is clamped to the last one, and is skipped in the update.
        self.in_bounds = [first < problem.keys for first in starts]
        self.keys = [ir.ramp(ir.minimum(first, problem.keys - self.key_lanes), self.key_lanes) for first in starts]
        self.state = [
            [ir.Variable(problem.initial_state(place, key, column)) for column in self.columns] for key in self.keys
        ]
        self.terms: Sequence[Terms] = ()

    def read(self, token: Int) -> list[Terms]:
        """A token's terms by value, and then by key for each vector of keys."""
        read = self.problem.read
        place = self.place
        return [read(place, token, self.values, True), *(read(place, token, key, False) for key in self.keys)]

    def prefetch(self, token: Value) -> None:
        for index, by_value in ((self.columns[0], True), *((ir.lane(key, 0), False) for key in self.keys)):
            for _, source, at in self.problem.positions(self.place, token, index, by_value):
                source.prefetch(at)

    def chunks(self) -> Iterator[Chunk]:
        for key, in_bounds, terms, cells in zip(self.keys, self.in_bounds, self.terms, self.state):

            def write_back(state: Sequence[Value], cells: Sequence[ir.Variable] = cells) -> None:
                for cell, value in zip(cells, state):
                    cell.value = value

            with ir.when(in_bounds):
                yield Chunk(key, terms, [cell.value for cell in cells], write_back)

    def total(self, sums: Sequence[Value]) -> Value:
        if self.key_lanes > 1:
            sums = [ir.reduce_lanes(vector, lambda a, b: a + b) for vector in sums]
        return ir.pack(ir.sum_lane_group(sums, self.threads))

    def save(self, snapshot: Int, live: Value) -> None:
        for key, in_bounds, cells in zip(self.keys, self.in_bounds, self.state):
            with ir.when(live & in_bounds):
                for column, cell in zip(self.columns, cells):
                    self.problem.save_state(snapshot, self.place, key, column, cell.value)


def _kernel(problem: Recurrence, tiling: _Tiling, items: Value) -> None:
    sequences, tokens, heads, values = problem.out.shape
    threads = tiling.threads
    item, live = lane_group_item(threads, items)
    sequence, head, tile_number = views.unravel(item, (sequences, heads, ir.maximum(values // tiling.width, 1)))
    tile = _RegisterTile(problem, tiling, (sequence, head), tile_number * tiling.width)

    def advance(first: Value, batch: Sequence[Sequence[Terms]]) -> None:
        results = []
        for by_value, *tile.terms in batch:
            results.append(problem.advance(tile, head, by_value))
        with ir.when(live & (ir.thread_id() % threads == 0)):
            for at, result in enumerate(results):
                problem.out[sequence, first + at, head, tile.values] = result

    batched: Int = 0
    if tiling.batch > 1:
        batched = ir.maximum(tokens - problem.snapshot_tokens, 0) // tiling.batch * tiling.batch
        prefetched = [[_variables(terms) for terms in tile.read(at)] for at in range(tiling.batch)]
        for first in ir.loop(0, batched, tiling.batch):
            # Each lane group of a head prefetches one token of a later batch, so that between them they cover it.
            later = first + tuning.RECURRENCE_GPU_PREFETCH_BATCHES * tiling.batch + tile_number % tiling.batch
            tile.prefetch(ir.minimum(later, tokens - 1))
            next_first = ir.assume(ir.minimum(first + tiling.batch, tokens - tiling.batch), 0)
            current = (map(_replace_terms, held, tile.read(next_first + at)) for at, held in enumerate(prefetched))
            advance(first, [list(terms) for terms in current])
    for token in problem.tokens(lambda snapshot: tile.save(snapshot, live), batched):
        advance(token, [tile.read(token)])


def _variables(terms: Terms) -> dict[str, ir.Variable]:
    return {name: ir.Variable(value) for name, value in terms.items()}


def _replace_terms(registers: dict[str, ir.Variable], new: Terms) -> Terms:
    """Put new terms in the registers, and return those that were there."""
    old = {name: variable.value for name, variable in registers.items()}
    for name, value in new.items():
        registers[name].value = value
    return old
