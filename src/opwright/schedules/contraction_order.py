"""The order in which to contract many tensors, two at a time: the cheapest if they are few, else a greedy one."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations
from math import prod
from typing import NamedTuple

from opwright.sizes import typical

#: Every order is tried for this many operands.
_MOST_SEARCHED = 5


class Step(NamedTuple):
    """Two operands, by position, are removed, and their product is appended. It has the `kept` labels."""

    first: int
    second: int
    kept: frozenset[str]


def contraction_order(
    operands: Sequence[Iterable[str]], output: Iterable[str], extents: Mapping[str, int]
) -> list[Step]:
    """The operands and the output are given by their labels."""

    def size(labels: frozenset[str]) -> int:
        return prod(typical(extents[label]) for label in labels)

    def search(terms: list[frozenset[str]]) -> tuple[int, list[Step]]:
        """The multiplications of the best order, and its steps."""
        if len(terms) == 1:
            return 0, []

        def others(first: int, second: int) -> list[frozenset[str]]:
            return [term for at, term in enumerate(terms) if at not in (first, second)]

        def growth(step: Step) -> tuple[bool, int]:
            a, b = terms[step.first], terms[step.second]
            return not a & b, size(step.kept) - size(a) - size(b)

        def finished(step: Step) -> tuple[int, list[Step]]:
            cost, rest = search([*others(step.first, step.second), step.kept])
            return cost + size(terms[step.first] | terms[step.second]), [step, *rest]

        pairs = combinations(range(len(terms)), 2)
        steps = [Step(a, b, (terms[a] | terms[b]) & frozenset(output).union(*others(a, b))) for a, b in pairs]
        tried = steps if len(terms) <= _MOST_SEARCHED else [min(steps, key=growth)]
        return min(map(finished, tried), key=lambda found: found[0])

    return search([frozenset(labels) for labels in operands])[1]
