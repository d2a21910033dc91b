"""The order in which to contract many tensors, two at a time: the cheapest if they are few, else a greedy one."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import combinations
from math import prod
from typing import NamedTuple

from opwright.sizes import typical

#: Every order is tried for this many operands.
_MOST_SEARCHED = 5
_Labels = frozenset[str]


class Step(NamedTuple):
    """Two operands, by position, are removed, and their product is appended. It has the `kept` labels."""

    first: int
    second: int
    kept: _Labels


def contraction_order(
    operands: Sequence[Iterable[str]], output: Iterable[str], extents: Mapping[str, int]
) -> list[Step]:
    """The operands and the output are given by their labels. Either greedy rule may mislead, so both are tried."""

    def size(labels: _Labels) -> int:
        return prod(typical(extents[label]) for label in labels)

    def growth(a: _Labels, b: _Labels, kept: _Labels) -> int:
        return size(kept) - size(a) - size(b)

    def work(a: _Labels, b: _Labels, kept: _Labels) -> int:
        return size(a | b)

    def search(terms: list[_Labels], rule: Callable[..., int]) -> tuple[int, list[Step]]:
        """The multiplications of the best order, and its steps."""
        if len(terms) == 1:
            return 0, []

        def others(first: int, second: int) -> list[_Labels]:
            return [term for at, term in enumerate(terms) if at not in (first, second)]

        def rank(step: Step) -> tuple[bool, int]:
            """Outer products come last."""
            a, b = terms[step.first], terms[step.second]
            return not a & b, rule(a, b, step.kept)

        def finished(step: Step) -> tuple[int, list[Step]]:
            cost, rest = search([*others(step.first, step.second), step.kept], rule)
            return cost + work(terms[step.first], terms[step.second], step.kept), [step, *rest]

        pairs = combinations(range(len(terms)), 2)
        steps = [Step(a, b, (terms[a] | terms[b]) & frozenset(output).union(*others(a, b))) for a, b in pairs]
        tried = steps if len(terms) <= _MOST_SEARCHED else [min(steps, key=rank)]
        return min(map(finished, tried), key=lambda found: found[0])

    terms = [frozenset(labels) for labels in operands]
    return min((search(terms, rule) for rule in (growth, work)), key=lambda found: found[0])[1]
