"""The chunkwise gated delta rule on a CPU, for prompts. A chunk is a few tokens, whose products fit the registers.

Let S be a column of the state at a chunk's start, G[i] the decay from there to token i, and D[i, j] that from token j:

    u[i]   = beta[i] (v[i] - G[i] k[i].S - sum(D[i, j] k[i].k[j] u[j] for j < i))
    out[i] = G[i] q[i].S + sum(D[i, j] q[i].k[j] u[j] for j <= i)
    S      = G[-1] S + sum(D[-1, j] k[j] u[j] for all j)

A task keeps its columns transposed, so that vectors run along them. The three products with S are then GEMM
microkernels, which pass over the state once a chunk and not once a token.
"""

from collections.abc import Iterator, Mapping, Sequence
from operator import add
from typing import Any, NamedTuple

from opwright import ir
from opwright.ir import Capabilities, Value
from opwright.kernels import tuning
from opwright.kernels.core import views
from opwright.kernels.core.launch import Planner
from opwright.kernels.core.sources import At
from opwright.kernels.core.views import Shape
from opwright.kernels.recurrence import recurrent_cpu
from opwright.kernels.recurrence.problem import Recurrence
from opwright.sizes import ample, typical


class _Tiling(NamedTuple):
    tokens: int
    #: The columns of a register tile, and of a task.
    width: int
    task_columns: int


def suits(capabilities: Capabilities, shapes: Mapping[str, Shape]) -> bool:
    """Whether this form can compute a delta rule whose terms have these shapes, and is the faster one."""
    _, tokens, _, values = shapes["v"]
    lanes = capabilities.vector_lanes
    whole_vectors = shapes["k"][-1] % lanes == 0 and values % (2 * lanes) == 0
    return whole_vectors and ample(tokens) >= tuning.DELTA_RULE_CPU_MIN_TOKENS


def plan(planner: Planner, *operands: Any) -> None:
    problem = Recurrence.of(*operands)
    capabilities = planner.capabilities
    sequences, _, heads, values = problem.out.shape
    width = 2 * capabilities.vector_lanes
    balanced = typical(sequences) * heads * values // (tuning.RECURRENCE_CPU_TASKS * capabilities.compute_units)
    most = max(width, min(tuning.DELTA_RULE_CPU_STATE_ELEMENTS // problem.keys, balanced, values))
    task_columns = max(count for count in range(width, most + 1, width) if values % count == 0)
    arguments, bound = problem.bind(planner)
    spec = (bound, _Tiling(capabilities.vector_registers // 4, width, task_columns))
    planner.launch("chunk recurrence", _kernel, spec, arguments, sequences * heads * values // task_columns)


def _kernel(problem: Recurrence, tiling: _Tiling) -> None:
    sequences, tokens, heads, values = problem.out.shape
    grid = (sequences, heads, ir.maximum(values // tiling.task_columns, 1))
    sequence, head, block = views.unravel(ir.group_id(), grid)
    place = (sequence, head)
    state = ir.private(problem.out.dtype, tiling.task_columns * problem.keys)

    def tiles() -> Iterator[_Tile]:
        for offset in ir.loop(0, tiling.task_columns, tiling.width, runs=True):
            yield _Tile(state, offset * problem.keys, ir.ramp(block * tiling.task_columns + offset, tiling.width))

    for tile in tiles():
        for key in ir.loop(problem.keys):
            state[tile.row(key)] = problem.initial_state(place, key, tile.columns)
    for first in ir.loop(0, tokens, tiling.tokens, runs=True):
        chunk = _Chunk(problem, place, first, tiling.tokens)
        for token in ir.loop(first + tiling.tokens, first + 2 * tiling.tokens):
            recurrent_cpu.prefetch(problem, place, token, block * tiling.task_columns, tiling.task_columns)
        for tile in tiles():
            chunk.advance(tile)
    for tile in tiles():
        for key in ir.loop(problem.keys):
            problem.save_state(0, place, key, tile.columns, state[tile.row(key)])


class _Tile(NamedTuple):
    """A vector of columns, which lies in `state` as [keys, columns] from `start`."""

    state: ir.Array
    start: Value
    columns: Value

    def row(self, key: Value) -> Value:
        return ir.ramp(self.start + key * self.columns.lanes, self.columns.lanes)


class _Chunk:
    """What all columns share. Past the end, the last token comes again, and changes nothing."""

    def __init__(self, problem: Recurrence, place: At, first: Value, size: int) -> None:
        self._problem = problem
        self._place = place
        self._size = size
        self._tokens = [ir.minimum(first + at, problem.out.shape[1] - 1) for at in range(size)]
        self._exists = [first + at < problem.out.shape[1] for at in range(size)]
        #: Each token's row of `k` and of `q`.
        self._rows = {name: ir.private(problem.out.dtype, size * problem.keys) for name in "kq"}
        for key in self._key_vectors():
            for at, token in enumerate(self._tokens):
                terms = problem.read(place, token, key, False)
                for name, rows in self._rows.items():
                    rows[at * problem.keys + key] = terms[name]
        #: G, and D[-1].
        self._from_start: list[Value] = []
        self._to_end: list[Value] = []
        #: D * K K^T and D * Q K^T, a row for each token.
        self._overlaps: dict[str, list[list[Value]]] = {"k": [], "q": []}
        for at in range(size):
            self._add_token(at)

    def _key_vectors(self) -> Iterator[Value]:
        lanes = ir.capabilities().vector_lanes
        for key in ir.loop(0, self._problem.keys, lanes, runs=True):
            yield ir.ramp(key, lanes)

    def _term(self, name: str, token: int, key: Value) -> Value:
        return self._rows[name][token * self._problem.keys + key]

    def _zeros(self, count: int, lanes: int) -> list[ir.Variable]:
        return [ir.Variable(ir.cast(0.0, self._problem.out.dtype), lanes) for _ in range(count)]

    def _add_token(self, at: int) -> None:
        """D is a running product, and never a quotient. So no decay is too strong for it."""
        decay = self._problem.read(self._place, self._tokens[at], ir.value_of(0), False)["decay"]
        decay = ir.where(self._exists[at], decay, 1.0)
        self._from_start.append(self._from_start[-1] * decay if at else decay)
        self._to_end = [*(earlier * decay for earlier in self._to_end), ir.cast(1.0, decay.dtype)]
        sums = {name: self._zeros(at + (name == "q"), ir.capabilities().vector_lanes) for name in "kq"}
        for key in self._key_vectors():
            for name, totals in sums.items():
                for earlier, total in enumerate(totals):
                    total.value = ir.mad(self._term(name, at, key), self._term("k", earlier, key), total.value)
        for name, totals in sums.items():
            row = [ir.reduce_lanes(total.value, add) * since for total, since in zip(totals, self._to_end)]
            self._overlaps[name].append(row)

    def advance(self, tile: _Tile) -> None:
        problem = self._problem
        sequence, head = self._place
        updates: list[Value] = []
        for token, exists, recalled, overlaps in zip(
            self._tokens, self._exists, self._read_state(tile, "k"), self._overlaps["k"]
        ):
            terms = problem.read(self._place, token, tile.columns, True)
            error = terms["v"] - _plus_products(recalled, overlaps, updates)
            updates.append(ir.where(exists, terms["beta"] * error, 0.0))
        for token, exists, recalled, overlaps in zip(
            self._tokens, self._exists, self._read_state(tile, "q"), self._overlaps["q"]
        ):
            with ir.when(exists):
                result = _plus_products(recalled, overlaps, updates)
                problem.out[sequence, token, head, tile.columns] = result * problem.scale[()]
        decayed = [update * decay for update, decay in zip(updates, self._to_end)]
        for key in ir.loop(problem.keys):
            keys = [self._term("k", at, key) for at in range(self._size)]
            tile.state[tile.row(key)] = _plus_products(tile.state[tile.row(key)] * self._from_start[-1], keys, decayed)

    def _read_state(self, tile: _Tile, name: str) -> list[Value]:
        """G times the state's product with each token's `k` or `q`."""
        totals = self._zeros(self._size, tile.columns.lanes)
        for key in ir.loop(self._problem.keys):
            for at, total in enumerate(totals):
                total.value = ir.mad(self._term(name, at, key), tile.state[tile.row(key)], total.value)
        return [total.value * decay for total, decay in zip(totals, self._from_start)]


def _plus_products(total: Value, factors: Sequence[Value], vectors: Sequence[Value]) -> Value:
    for factor, vector in zip(factors, vectors):
        total = ir.mad(factor, vector, total)
    return total
