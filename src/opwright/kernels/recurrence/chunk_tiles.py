"""What the two kernels of the chunkwise delta rule share: a chunk's matrices in shared memory, and their products.

A float32 is split into a high and a low bf16, which together keep 16 bits of it, over its whole range.
"""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

from opwright import ir
from opwright.ir import Array, Capabilities, Int, MmaAccumulator, Value
from opwright.ir.mma import Role, pack_pair
from opwright.kernels.matmul.shared_tile import SharedTile, tile_words

WARP = 32
#: A chunk's tokens: one for each thread of a warp.
TOKENS = WARP
#: The side of a fragment.
SIDE = 16
#: The parts to multiply, where 0 is the high one. The product of the two low ones is too small to count.
_TERMS = ((1, 0), (0, 1), (0, 0))

#: The high and the low part of a fragment.
Split = Sequence[Value]


class SplitTile(NamedTuple):
    high: SharedTile
    low: SharedTile

    def store(self, row: Value, column: Value, values: Sequence[Value]) -> None:
        """Write eight neighbours in a row."""
        pairs = [ir.pack(values[at : at + 2]) for at in range(0, 8, 2)]
        for tile, words in zip(self, split(pairs)):
            tile.array.store(tile.word(row, 0, column, 0), words)

    def fragment(self, row: Int, row_offset: int, column: int, role: Role) -> Split:
        return [tile.fragment(row, row_offset, 0, column, role) for tile in self]


class ChunkTiles:
    """One chunk of one head, from word `first` of a shared array. `ut_transform.py` defines the matrices.

    It has two sections, which are stored in global memory as they lie here. The first has Q and K, which several heads
    may share. The second has the head's own T, P and decays.
    """

    def __init__(self, array: Array, first: Int, keys: int) -> None:
        capabilities = ir.capabilities()

        def two_matrices(first: Int, columns: int) -> tuple[SplitTile, SplitTile]:
            words = tile_words(capabilities, TOKENS, columns)
            tiles = [SharedTile(array, first + at * words, TOKENS, columns, ir.bf16) for at in range(4)]
            return SplitTile(*tiles[:2]), SplitTile(*tiles[2:])

        words = section_words(capabilities, keys)
        self.array = array
        self.starts = (first, first + words[0])
        self.q, self.k = two_matrices(self.starts[0], keys)
        #: These two are stored transposed.
        self.t, self.p = two_matrices(self.starts[1], TOKENS)
        #: Where two vectors of float32 start: the decay from the chunk's start to each token, and from each to its end.
        self.from_start = first + sum(words) - 2 * TOKENS
        self.to_end = self.from_start + TOKENS

    def floats(self, index: Int, lanes: int = 1) -> Value:
        return ir.bitcast(self.array.load(index, lanes), ir.f32)

    def store_float(self, index: Int, value: Value) -> None:
        self.array.store(index, ir.bitcast(value, ir.u32))


def section_words(capabilities: Capabilities, keys: int) -> tuple[int, int]:
    return 4 * tile_words(capabilities, TOKENS, keys), 4 * tile_words(capabilities, TOKENS, TOKENS) + 2 * TOKENS


def copied_words(words: int) -> list[Value]:
    """Where this thread's runs of four words start, when a workgroup copies so many. Spare threads repeat the last."""
    return [ir.minimum(start + 4 * ir.thread_id(), words - 4) for start in range(0, words, 4 * ir.group_size())]


def split(pairs: Sequence[Value]) -> list[Value]:
    """Pairs of float32 as two vectors of words: their high parts, and their low ones."""
    high = [_rounded(pair) for pair in pairs]
    kept = [ir.bitcast(ir.pack([word << 16, word & 0xFFFF0000]), ir.f32) for word in high]
    return [ir.pack(high), ir.pack([_rounded(pair - part) for pair, part in zip(pairs, kept)])]


def _rounded(pair: Value) -> Value:
    """Two bf16 in a word. Without an instruction for that, ties are rounded up, which is quicker than to even."""
    if ir.capabilities().mma_sync:
        return pack_pair(pair, ir.bf16)
    bits = ir.where(pair == pair, ir.bits_of(pair) + 0x8000, ir.bits_of(pair))
    return (ir.lane(bits, 0) >> 16) | (ir.lane(bits, 1) & 0xFFFF0000)


def multiply(products: Sequence[tuple[MmaAccumulator, Split, Split]]) -> None:
    """Add `a b` to each accumulator. They take turns, so that an MMA need not wait for the one before."""
    for (a_part, b_part), (total, a, b) in product(_TERMS, products):
        total.mma(a[a_part], b[b_part])
