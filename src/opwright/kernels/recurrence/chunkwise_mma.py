"""The chunkwise gated delta rule (the WY representation of Gated DeltaNet) with warp-level MMA, for prompts.

One launch computes T and P for all chunks at once (`ut_transform.py`). A second walks the chunks. With S the state as
[values, keys], and V, U and O as [values, tokens], a chunk does this:

    U = (V - S K^T diag(from_start)) T^T
    O = S Q^T diag(from_start) + U P^T
    S = from_start[-1] S + U diag(to_end) K

Rows are independent, so a warp keeps 16 rows of S in its accumulators for the whole sequence. Every left factor is then
already in its registers, and the right ones come from shared memory, into which the next chunk is fetched meanwhile.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from opwright import ir
from opwright.ir import Array, Capabilities, Int, MmaAccumulator, Value, async_copy
from opwright.ir.mma import fragment_of
from opwright.kernels import tuning
from opwright.kernels.core import sources, views
from opwright.kernels.core.binding import bind
from opwright.kernels.core.launch import Planner, ceil_div
from opwright.kernels.core.sources import At, Stored
from opwright.kernels.core.views import Shape
from opwright.kernels.matmul import tile_loaders
from opwright.kernels.recurrence import chunk_tiles, ut_transform
from opwright.kernels.recurrence.chunk_tiles import SIDE, TOKENS, WARP, ChunkTiles, Split, SplitTile
from opwright.kernels.recurrence.problem import Recurrence
from opwright.sizes import ample, gcd, typical

#: With more keys, the state does not fit a warp's registers.
_MOST_KEYS = 128
#: Where each fragment of a chunk's tokens starts.
_HALVES = range(0, TOKENS, SIDE)


def suits(capabilities: Capabilities, shapes: Mapping[str, Shape]) -> bool:
    """Whether this form can compute a delta rule whose terms have these shapes, and is the faster one."""
    if not (capabilities.mma_registers and capabilities.mma_bf16):
        return False
    sequences, tokens, _, values = shapes["v"]
    keys = shapes["k"][-1]
    plain = shapes["q"] == shapes["k"] and shapes["k"][0] == sequences
    whole_fragments = keys <= _MOST_KEYS and keys % (2 * SIDE) == 0 and values % SIDE == 0
    words = _stages(capabilities) * sum(chunk_tiles.section_words(capabilities, keys)) + 2 * TOKENS
    fits = 4 * words <= capabilities.shared_bytes
    return plain and whole_fragments and fits and ample(tokens) >= tuning.DELTA_RULE_MMA_MIN_TOKENS


def _stages(capabilities: Capabilities) -> int:
    """Without `cp.async`, the next chunk waits in registers."""
    return 2 if capabilities.mma_sync else 1


def plan(planner: Planner, *operands: Any) -> None:
    problem = Recurrence.of(*operands)
    capabilities = planner.capabilities
    sequences, tokens, heads, values = problem.out.shape
    chunks = ceil_div(tokens, TOKENS)
    extents = zip((problem.terms["k"].shape[2], heads), chunk_tiles.section_words(capabilities, problem.keys))
    written, read = zip(*(sources.scratch(ir.u32, (sequences, count, chunks, words)) for count, words in extents))

    def launch(kernel: Callable[..., None], sections: Sequence[Stored], groups: int, size: int) -> None:
        arguments, bound = problem.bind(planner, *sections)
        spec = (bound, *(bind(section, arguments) for section in sections))
        planner.launch("tile recurrence", kernel, spec, arguments, groups, size)

    launch(ut_transform.kernel, written, sequences * heads * chunks, ut_transform.GROUP_SIZE)
    all_warps = sequences * heads * (values // SIDE)
    few, many = tuning.DELTA_RULE_MMA_WARPS[capabilities.mma_sync]
    wanted = few if typical(all_warps) <= few * capabilities.compute_units else many
    warps = gcd(values // SIDE, planner.group_size(wanted * WARP) // WARP)
    launch(_kernel, read, all_warps // warps, warps * WARP)


def _kernel(problem: Recurrence, shared_sections: Stored, own_sections: Stored) -> None:
    sequences, heads, chunks, _ = own_sections.shape
    rows = ir.group_size() // WARP * SIDE
    grid = (sequences, heads, ir.maximum(problem.out.shape[3] // rows, 1))
    sequence, head, block = views.unravel(ir.group_id(), grid)
    stages = _stages(ir.capabilities())
    words = chunk_tiles.section_words(ir.capabilities(), problem.keys)
    shared = ir.shared(ir.u32, stages * sum(words))

    def stage(chunk: Int) -> ChunkTiles:
        return ChunkTiles(shared, chunk % stages * sum(words), problem.keys)

    def fetch(chunk: Int) -> list[tile_loaders.Step]:
        number = ir.minimum(chunk, chunks - 1)
        places = ((sequence, problem.key_head(head)[0], number), (sequence, head, number))
        sections = zip((shared_sections, own_sections), places, stage(chunk).starts, words)
        return [step for section in sections for step in _fetch(shared, *section)]

    tile_loaders.emit(fetch(0))
    warp = _Warp(problem, (sequence, head), block * rows + ir.thread_id() // WARP * SIDE)
    for chunk in ir.loop(chunks, unroll=0):
        tile_loaders.join()
        stores = fetch(chunk + 1)
        warp.advance(stage(chunk), chunk * TOKENS)
        if stores:
            ir.barrier()
            tile_loaders.emit(stores)
    if ir.capabilities().mma_sync:
        tile_loaders.join()
    warp.save_state()


def _fetch(shared: Array, source: Stored, at: At, first: Int, words: int) -> Iterator[tile_loaders.Step]:
    """Start to copy a section. Yields the steps that store whatever had to be loaded into registers."""
    for word in chunk_tiles.copied_words(words):
        loaded = source[(*at, ir.ramp(word, 4))]
        if ir.capabilities().mma_sync:
            async_copy.copy_async(shared, first + word, source.buffer.view(ir.bf16).load(2 * loaded.args[0], 8))
        else:
            yield partial(shared.store, first + word, loaded)


class _Warp:
    """Sixteen rows of a head's state. In a fragment, a thread has the four pairs of neighbours that `_places` lists."""

    def __init__(self, problem: Recurrence, place: At, first_row: Value) -> None:
        self._problem = problem
        self._place = place
        self._first_row = first_row
        self._state = {key: MmaAccumulator() for key in range(0, problem.keys, SIDE)}
        for first, total in self._state.items():
            total.assign([problem.initial_state(place, ir.ramp(key, 2), row) for row, key in self._places(first)])

    def _places(self, first_column: Int) -> list[tuple[Value, Value]]:
        """The row and the first column of each pair."""
        row = self._first_row + ir.thread_id() % WARP // 4
        column = first_column + ir.thread_id() % 4 * 2
        return [(row + down, column + across) for across in (0, 8) for down in (0, 8)]

    def save_state(self) -> None:
        for first, total in self._state.items():
            for (row, key), pair in zip(self._places(first), total.pairs()):
                self._problem.save_state(0, self._place, ir.ramp(key, 2), row, pair)

    def advance(self, tiles: ChunkTiles, first_token: Value) -> None:
        values = [self._values(first_token + half) for half in _HALVES]
        recalled, outputs = self._read_state(tiles)
        errors = []
        for half, own, recall, output in zip(_HALVES, values, recalled, outputs):
            output.assign(self._decayed(output, tiles, tiles.from_start + half))
            errors.append(_left([a - b for a, b in zip(own, self._decayed(recall, tiles, tiles.from_start + half))]))
        updates = [MmaAccumulator() for _ in _HALVES]
        _add_triangular(updates, errors, tiles.t)
        _add_triangular(outputs, [_left(update.pairs()) for update in updates], tiles.p)
        self._write_state(tiles, updates)
        for half, output in zip(_HALVES, outputs):
            self._store(first_token + half, output)

    def _values(self, first_token: Value) -> list[Value]:
        """A fragment of V. Past the end, the last token comes again."""
        problem = self._problem

        def element(row: Value, token: Value) -> Value:
            return problem.read(self._place, ir.minimum(token, problem.out.shape[1] - 1), row, True)["v"]

        return [ir.pack([element(row, token), element(row, token + 1)]) for row, token in self._places(first_token)]

    def _read_state(self, tiles: ChunkTiles) -> tuple[list[MmaAccumulator], list[MmaAccumulator]]:
        """S K^T and S Q^T."""
        totals = [(MmaAccumulator(), tile, half) for tile in (tiles.k, tiles.q) for half in _HALVES]
        for key, state in self._state.items():
            left = _left(state.pairs())
            chunk_tiles.multiply([(total, left, tile.fragment(0, half, key, "b")) for total, tile, half in totals])
        products = [total for total, _, _ in totals]
        return products[: len(_HALVES)], products[len(_HALVES) :]

    def _write_state(self, tiles: ChunkTiles, updates: Sequence[MmaAccumulator]) -> None:
        decay = tiles.floats(tiles.from_start + TOKENS - 1)
        for state in self._state.values():
            state.assign([pair * decay for pair in state.pairs()])
        states = list(self._state.items())
        for half, update in zip(_HALVES, updates):
            left = _left(self._decayed(update, tiles, tiles.to_end + half))
            for some in (states[at : at + 4] for at in range(0, len(states), 4)):
                rights = [tiles.k.fragment(0, half, key, "b_transposed") for key, _ in some]
                chunk_tiles.multiply([(state, left, right) for (_, state), right in zip(some, rights)])

    def _decayed(self, total: MmaAccumulator, tiles: ChunkTiles, decays: Int) -> list[Value]:
        """A fragment's pairs, with each column times its token's element of a vector in shared memory."""
        return [pair * tiles.floats(word, 2) for pair, (_, word) in zip(total.pairs(), self._places(decays))]

    def _store(self, first_token: Value, output: MmaAccumulator) -> None:
        problem = self._problem
        sequence, head = self._place
        for (row, token), pair in zip(self._places(first_token), output.pairs()):
            for at in range(2):
                with ir.when(token + at < problem.out.shape[1]):
                    problem.out[sequence, token + at, head, row] = ir.lane(pair, at) * problem.scale[()]


def _left(pairs: Sequence[Value]) -> Split:
    """An accumulator's pairs as the left factor of another product."""
    return [fragment_of(words, ir.bf16) for words in chunk_tiles.split(pairs)]


def _add_triangular(totals: Sequence[MmaAccumulator], lefts: Sequence[Split], right: SplitTile) -> None:
    """Add the product with an upper triangular matrix."""
    for number, (row, left) in enumerate(zip(_HALVES, lefts)):
        rights = [right.fragment(0, row, column, "b_transposed") for column in _HALVES[number:]]
        chunk_tiles.multiply([(total, left, each) for total, each in zip(totals[number:], rights)])
