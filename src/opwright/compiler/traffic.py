"""How much of each buffer a kernel moves, for `explain` and `profile`."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from math import prod

from opwright.compiler.fusion import Fused
from opwright.kernels.core.launch import Launch
from opwright.sizes import computed, typical

#: Among attention's operands, the length and the block table. With either it reads only a part of K and V.
_ATTENTION_LIMITS = (3, 6)


def discount(kernel: Fused, launches: Sequence[Launch]) -> None:
    """A launch counts each operand's full size. Subtract what a gather or a scatter does not touch."""
    root = kernel.roots[0]
    fractions = _fractions(kernel)
    for launch in launches:
        launch.reads_less = root.kind == "attention" and any(root.operands[at] is not None for at in _ATTENTION_LIMITS)
        arguments = launch.arguments
        arguments.nbytes = [
            computed(round, nbytes * fractions[ref.buffer]) if fractions.get(ref.buffer, 1) < 1 else nbytes
            for ref, nbytes in zip(arguments.refs, arguments.nbytes)
        ]


def _fractions(kernel: Fused) -> dict[Hashable, float]:
    """The fraction of each value that the kernel touches, passed down from its results to its operands."""
    fractions: dict[Hashable, float] = defaultdict(float, dict.fromkeys(kernel.results, 1))
    # For each inlined node, the elements in the views of it that are read.
    viewed: dict[Hashable, int] = defaultdict(int)
    for node in reversed(kernel.members):
        positions = prod(node.options.domain) if node.kind in ("each", "write") else node.size
        positions = min(typical(positions), viewed.get(node, typical(positions)))
        touches = node.formula.touches if node.formula else {}
        for at, operand in node.tensors():
            part = min(1, positions * touches[at] / max(typical(operand.size), 1)) if at in touches else 1
            fractions[operand._base] += min(fractions[node], 1) * part
            viewed[operand._base] += typical(operand.size)
    return fractions
