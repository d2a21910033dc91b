"""Chooses the operators and the trials of a run."""

import difflib
import random
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from opwright.check import trials
from opwright.check.trials import AnyOperator, Trial
from opwright.errors import ArgumentError, require
from opwright.ops.definition import OPERATORS

#: The fused trial and the long row test templates that operators share. In a run of more operators than this, only
#: a seeded part of them get these two. Every operator gets its large trial.
_MANY_OPERATORS = 64
_SHARED_PART = 1 / 3


@dataclass(frozen=True)
class Selection:
    seed: int = 0
    full: bool = False
    #: Picks trials from the whole product, by name.
    pattern: str | None = None
    #: The part of each operator's sample to take, for tests on slow drivers. Variants are covered regardless.
    share: float = 1.0
    #: It is another library, with errors of its own and no fusion or fast mode, in which a trial compiles nothing.
    foreign: bool = False

    def __post_init__(self) -> None:
        require(type(self.seed) is int and self.seed >= 0, f"seed must be a whole number from 0 up, not {self.seed!r}")
        try:
            re.compile(self.pattern or "")
        except re.error as error:
            raise ArgumentError(f"case {self.pattern!r} is not a regular expression: {error}") from None

    @property
    def extent(self) -> str:
        return "selection" if self.pattern is not None else "full" if self.full else "sample"

    @property
    def covers_variants(self) -> bool:
        """Whether the run goes on to each variant of a template that its trials miss."""
        return self.extent == "sample" and not self.foreign

    def trials(self, operators: Mapping[str, AnyOperator]) -> list[Trial]:
        part = _SHARED_PART if len(operators) > _MANY_OPERATORS else 1.0
        chosen = (trial for name, operator in operators.items() for trial in self._of(name, operator, part))
        return [
            trial for trial in chosen if not (self.foreign and (trial.fused or trial.fast or trial.size == "reject"))
        ]

    def _of(self, name: str, operator: AnyOperator, shared_part: float) -> Iterable[Trial]:
        if self.extent != "sample":
            search = re.compile(self.pattern or "").search
            return (trial for trial in trials.product(name, operator) if search(trial.name))
        large = trials.large_trials(name, operator)[:1]
        sample = list(dict.fromkeys(trials.sample(name, operator, self.seed) + large))
        if self.foreign:
            return dict.fromkeys(trials.given(name, operator) + sample)
        return self._thinned(name, sample, large, shared_part)

    def _thinned(self, name: str, sample: list[Trial], large: list[Trial], shared_part: float) -> Iterator[Trial]:
        """The sample's `share`. That always has its first trial, and those that compile nothing."""
        rng = random.Random(trials.seed_of(self.seed, name))
        first = next((trial for trial in sample if trial.dtype != "float64"), None)
        for trial in sample:
            stays = rng.random() < self.share or trial is first or trial.size in ("reject", "last=0", "first=0")
            shared = (trial.fused or trial.size == trials.LONG_ROW) and trial not in large
            if stays and (not shared or random.Random(trials.seed_of(self.seed, trial.name)).random() < shared_part):
                yield trial


def find_operators(names: Iterable[str]) -> dict[str, AnyOperator]:
    """The operators of these names, or all of them if there are none."""
    names = list(names)
    for name in names:
        if name not in OPERATORS:
            near = difflib.get_close_matches(name, OPERATORS, 1) or difflib.get_close_matches(
                name.lower(), OPERATORS, 1
            )
            raise ArgumentError(f"unknown operator {name!r}" + "".join(f" (did you mean {each!r}?)" for each in near))
    return {name: OPERATORS[name] for name in names or sorted(OPERATORS)}
