"""Transposes and horizontal sums in a CPU's registers, of as many vectors as each has lanes."""

from opwright import ir
from opwright.ir import Value


def transpose(vectors: list[Value]) -> list[Value]:
    """Swap ever smaller off-diagonal blocks."""
    lanes = block = len(vectors)
    while (block := block // 2) >= 1:
        lower = [lanes + at - block if at & block else at for at in range(lanes)]
        upper = [lanes + at if at & block else at + block for at in range(lanes)]
        pairs = ((vectors[row & ~block], vectors[row | block], upper if row & block else lower) for row in range(lanes))
        vectors = [ir.shuffle(first, positions, second) for first, second, positions in pairs]
    return vectors


def sum_each(vectors: list[Value]) -> Value:
    """A vector whose lane i is the sum of the lanes of `vectors[i]`."""
    lanes = len(vectors)
    while (half := len(vectors) // 2) >= 1:
        lower = [lanes + at - half if at & half else at for at in range(lanes)]
        pairs = zip(vectors[:half], vectors[half:])
        vectors = [ir.shuffle(a, lower, b) + ir.shuffle(a, [at + half for at in lower], b) for a, b in pairs]
    return vectors[0]
