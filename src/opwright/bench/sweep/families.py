"""Which workloads a sweep has."""

import itertools
import zlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from opwright.bench.sweep import attention, convolution, memory_bound, products
from opwright.bench.sweep.drawing import Budget, Draw, Drawn
from opwright.compiler.precision import Mode

FAMILIES: dict[str, Callable[[Draw], Drawn]] = {
    "matmul": products.matmul,
    "linear": products.linear,
    "attention": attention.attention,
    "convolution": convolution.convolution,
    "reduction": memory_bound.reduction,
    "memory": memory_bound.memory,
}
#: Sizes are drawn this many times before the options are given up as having none that fit the budget.
_TRIES = 200


@dataclass(frozen=True)
class Sweep:
    seed: int = 0
    #: The families take turns, until there are this many workloads in all.
    count: int = 150
    families: tuple[str, ...] = tuple(FAMILIES)
    precision: Mode = "fast"

    def members(self) -> list[tuple[str, int]]:
        """Each workload's family, and its number there."""
        turns = ((family, number) for number in itertools.count() for family in self.families)
        return list(itertools.islice(turns, self.count))

    def draw(self, family: str, number: int, budget: Budget) -> Drawn:
        """A workload depends on neither the count nor the other families, so it can be run again in a smaller sweep."""
        key = [self.seed, zlib.crc32(family.encode()), number]
        sizes = np.random.default_rng(key)
        attempt = 0
        while True:
            options = np.random.default_rng([*key, 1 + attempt // _TRIES])
            drawn = FAMILIES[family](Draw(options, sizes, budget, self.precision == "fast"))
            stored = max(drawn.traffic, sum(operand.nbytes for operand in drawn.operands))
            if stored <= budget.most_bytes and budget.seconds[0] <= drawn.seconds(budget) <= budget.seconds[1]:
                return drawn
            attempt += 1
