"""The UT transform of the gated delta rule: what a chunk of tokens does, whatever state it starts from.

Let D[i, j] be the product of the decays of tokens j + 1 to i, and zero for j > i. A workgroup takes one chunk of one
head, and computes

    T = inverse(I + strictly_lower(diag(beta) (D * K K^T))) diag(beta)
    P = D * Q K^T

D is a running product, and never a quotient or a difference of logarithms. So no decay is too strong for it.
"""

from collections.abc import Sequence

from opwright import ir
from opwright.ir import MmaAccumulator, Value
from opwright.kernels.core import views
from opwright.kernels.core.sources import At, Stored
from opwright.kernels.recurrence import chunk_tiles
from opwright.kernels.recurrence.chunk_tiles import SIDE, TOKENS, WARP, ChunkTiles
from opwright.kernels.recurrence.problem import Recurrence

#: A warp for each quarter of K K^T and Q K^T.
GROUP_SIZE = 4 * WARP
#: The words in a row of those two, which lie in float32 where T and P will.
_STRIDE = TOKENS + 4


def kernel(problem: Recurrence, shared_sections: Stored, own_sections: Stored) -> None:
    """The sections are [sequences, heads, chunks, words]."""
    sequence, head, chunk = views.unravel(ir.group_id(), own_sections.shape[:3])
    words = chunk_tiles.section_words(ir.capabilities(), problem.keys)
    tiles = ChunkTiles(ir.shared(ir.u32, sum(words)), 0, problem.keys)
    gates = ir.shared(ir.f32, 2 * TOKENS)
    _load(problem, (sequence, head), chunk * TOKENS, tiles, gates)
    ir.barrier()
    key_head, is_first_reader = problem.key_head(head)
    with ir.when(is_first_reader):
        _save(tiles, 0, shared_sections, (sequence, key_head, chunk))
    _multiply_by_keys(tiles, problem.keys)
    ir.barrier()
    _transform(tiles, gates)
    ir.barrier()
    _save(tiles, 1, own_sections, (sequence, head, chunk))


def _load(problem: Recurrence, place: At, first: Value, tiles: ChunkTiles, gates: ir.Array) -> None:
    """`gates` gets the decays and then the betas. Past the end, the last token comes again, and changes nothing."""
    last = problem.out.shape[1] - 1
    token = first + ir.thread_id() % TOKENS
    decay = problem.read(place, ir.minimum(token, last), ir.value_of(0), False)["decay"]
    beta = problem.read(place, ir.minimum(token, last), ir.value_of(0), True)["beta"]
    runs = [
        _run_of_keys(start + ir.thread_id(), problem.keys) for start in range(0, TOKENS * problem.keys // 8, GROUP_SIZE)
    ]
    loaded = [problem.read(place, ir.minimum(first + row, last), ir.ramp(key, 8), False) for row, key in runs]
    for (row, key), terms in zip(runs, loaded):
        for tile, vector in ((tiles.q, terms["q"]), (tiles.k, terms["k"])):
            tile.store(row, key, [ir.lane(vector, at) for at in range(8)])
    with ir.when(ir.thread_id() < TOKENS):
        gates[token - first] = ir.where(token <= last, decay, 1.0)
        gates[token - first + TOKENS] = ir.where(token <= last, beta, 0.0)


def _run_of_keys(number: Value, keys: int) -> tuple[Value, Value]:
    """The row and the first key of a run of eight keys."""
    return number // (keys // 8), number % (keys // 8) * 8


def _save(tiles: ChunkTiles, section: int, target: Stored, at: At) -> None:
    words = chunk_tiles.section_words(ir.capabilities(), tiles.k.high.columns)[section]
    for word in chunk_tiles.copied_words(words):
        target[(*at, ir.ramp(word, 4))] = tiles.array.load(tiles.starts[section] + word, 4)


def _multiply_by_keys(tiles: ChunkTiles, keys: int) -> None:
    """Store K K^T, and below it Q K^T."""
    warp = ir.thread_id() // WARP
    row = warp // 2 * SIDE
    column = warp % 2 * SIDE
    totals = [MmaAccumulator(), MmaAccumulator()]
    for key in range(0, keys, SIDE):
        right = tiles.k.fragment(column, 0, key, "b")
        lefts = [tile.fragment(row, 0, key, "a") for tile in (tiles.k, tiles.q)]
        chunk_tiles.multiply([(total, left, right) for total, left in zip(totals, lefts)])
    for number, total in enumerate(totals):
        total.store(tiles.array, tiles.starts[1] + (number * TOKENS + row) * _STRIDE + column, _STRIDE)


def _transform(tiles: ChunkTiles, gates: ir.Array) -> None:
    """Thread j of the first warp makes column j of T, and that of the second warp column j of P."""
    warp = ir.thread_id() // WARP
    own = ir.thread_id() % WARP
    decays = [gates[token] for token in range(TOKENS)]
    column = [ir.Variable(0.0) for _ in range(TOKENS)]
    with ir.when(warp < 2):
        since_own = ir.value_of(1.0)
        for token, decay in enumerate(decays):
            since_own = ir.where(own < token, since_own * decay, 1.0)
            product = tiles.floats(tiles.starts[1] + (warp * TOKENS + token) * _STRIDE + own)
            column[token].value = ir.where(own <= token, product * since_own, 0.0)
        with ir.when(warp == 0):
            tiles.store_float(tiles.to_end + own, since_own)
            for token, element in enumerate(column):
                tiles.store_float(tiles.starts[1] + token * _STRIDE + own, element.value)
    with ir.when(warp == 2):
        until_own = ir.value_of(1.0)
        for token, decay in enumerate(decays):
            until_own = ir.where(own >= token, until_own * decay, until_own)
        tiles.store_float(tiles.from_start + own, until_own)
    ir.barrier()
    with ir.when(warp == 0):
        for element, solved in zip(column, _forward_substitution(tiles, gates, own)):
            element.value = solved
    ir.barrier()
    for number, tile in enumerate((tiles.t, tiles.p)):
        with ir.when(warp == number):
            for token in range(0, TOKENS, 8):
                tile.store(own, ir.value_of(token), [element.value for element in column[token : token + 8]])


def _forward_substitution(tiles: ChunkTiles, gates: ir.Array, column: Value) -> Sequence[Value]:
    """One column of T, given D * K K^T."""
    solved: list[Value] = []
    for token in range(TOKENS):
        rest = ir.where(column == token, 1.0, ir.value_of(0.0))
        for first in range(0, token, 4):
            factors = tiles.floats(tiles.starts[1] + token * _STRIDE + first, 4)
            for at, earlier in enumerate(solved[first : first + 4]):
                rest = ir.mad(-ir.lane(factors, at), earlier, rest)
        solved.append(gates[TOKENS + token] * rest)
    return solved
