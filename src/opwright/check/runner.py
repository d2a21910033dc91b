"""Has the trials of a run examined in batches, and then each variant of a template that they missed."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import dropwhile
from typing import Protocol

from opwright.check import trials
from opwright.check.examine import examine
from opwright.check.report import Outcome
from opwright.check.selection import Selection
from opwright.check.subject import Subject
from opwright.check.trials import AnyOperator, Trial

#: Trials whose kernels are compiled together.
_BATCH_TRIALS = 32
#: Failures of one operator that a process shrinks. A replay shrinks any other.
_MOST_SHRUNK = 2
#: Of the operators that use the same set of templates, this many are searched for variants at every size.
_SURVEYED = 2
#: Trials that move fewer bytes than this are equally cheap, so the seed decides which of them stands for a variant.
_CHEAP_BYTES = 1 << 20

Progress = Callable[[int, int], None]


@dataclass
class Examiner:
    """Does the work of a run, in this process."""

    subject: Subject
    operators: Mapping[str, AnyOperator]
    seed: int
    _failures: Counter[str] = field(default_factory=Counter)

    def prepare(self, batch: Sequence[Trial]) -> None:
        calls = [trials.call_of(self.operators[x.operator], x, self.seed) for x in batch if x.size != "reject"]
        self.subject.prepare(calls + [replace(call, fused=False) for call in calls if call.fused])

    def examine(self, trial: Trial) -> Outcome | None:
        shrinks = self._failures[trial.operator] < _MOST_SHRUNK
        outcome = examine(self.subject, self.operators[trial.operator], trial, self.seed, shrinks)
        self._failures[trial.operator] += outcome is not None and outcome.status == "failed"
        return outcome

    def survey(
        self, skipped: Collection[str] = (), announce: Callable[[Trial], None] | None = None
    ) -> dict[str, Trial]:
        """The cheapest trial for each variant of each template, found by planning alone. Each is announced first."""
        found: dict[str, Trial] = {}
        costs: dict[str, int] = {}
        surveyed: Counter[frozenset[str]] = Counter()
        names = sorted(self.operators, key=lambda name: trials.seed_of(self.seed, f"{self.seed} {name}"))
        for name in (name for name in names if name not in skipped):
            own: set[str] = set()
            for trial in trials.survey(name, self.operators[name]):
                templates = frozenset(variant.partition(":")[0] for variant in own)
                if trial.resized and surveyed[templates] >= _SURVEYED:
                    break
                if announce:
                    announce(trial)
                with suppress(Exception):  # a size that it lacks, or a fault that its own trials show
                    call = trials.call_of(self.operators[name], trial, self.seed)
                    variants = self.subject.variants(call, True)
                    cost = max(self.subject.traffic(call), _CHEAP_BYTES)
                    own |= set() if trial.resized else variants
                    for variant in variants:
                        if variant not in found or cost < costs[variant]:
                            found[variant], costs[variant] = trial, cost
            surveyed[frozenset(variant.partition(":")[0] for variant in own)] += 1
            self.subject.prepare(())
        return found

    def work(self, batches: Sequence[Sequence[Trial]], survey: dict[str, Trial] | None) -> Iterator[Outcome | None]:
        if survey is not None:
            survey.update(self.survey())
        for batch in batches:
            self.prepare(batch)
            yield from map(self.examine, batch)


class Workforce(Protocol):
    def work(self, batches: Sequence[Sequence[Trial]], survey: dict[str, Trial] | None) -> Iterator[Outcome | None]:
        """An outcome or None for each trial, in any order. If `survey` is given, it is filled meanwhile."""


def run_trials(
    workforce: Workforce, operators: Mapping[str, AnyOperator], selection: Selection, progress: Progress | None = None
) -> list[Outcome]:
    """The outcomes in the order of the operators. A sample ends with each variant of a template that it missed."""
    chosen = selection.trials(operators)
    survey: dict[str, Trial] | None = {} if selection.covers_variants else None
    results: list[Outcome | None] = []

    def work(wanted: Sequence[Trial], survey: dict[str, Trial] | None) -> None:
        batches = [wanted[start : start + _BATCH_TRIALS] for start in range(0, len(wanted), _BATCH_TRIALS)]
        for result in workforce.work(batches, survey):
            results.append(result)
            if progress:
                progress(len(results), len(chosen))

    work(chosen, survey)
    while selection.extent == "sample" and (retries := list(_large_retries(chosen, results, operators))):
        chosen += retries
        work(retries, None)
    seen = {variant for result in results if result for variant in result.variants}
    tried = set(chosen)
    missed = {trial for variant, trial in (survey or {}).items() if variant not in seen and trial not in tried}
    if selection.covers_variants:
        missed |= set(_stand_ins(filter(None, results), operators)) - tried
    chosen += sorted(missed)
    work(sorted(missed), None)
    order = {name: number for number, name in enumerate(operators)}
    return sorted(filter(None, results), key=lambda outcome: (order[outcome.trial.operator], outcome.trial))


def _large_retries(
    tried: Collection[Trial], results: Iterable[Outcome | None], operators: Mapping[str, AnyOperator]
) -> Iterator[Trial]:
    """The next large trial of each operator that has refused the sizes of those that were tried."""
    refused = set(tried) - {outcome.trial for outcome in results if outcome}
    for name in sorted({trial.operator for trial in refused}):
        candidates = trials.large_trials(name, operators[name])
        remaining = list(dropwhile(refused.__contains__, candidates))
        if 0 < len(remaining) < len(candidates) and remaining[0] not in tried:
            yield remaining[0]


def _stand_ins(outcomes: Iterable[Outcome], operators: Mapping[str, AnyOperator]) -> Iterator[Trial]:
    """A float64 trial may be its case's only one, so on a device without float64 it runs in another dtype."""
    for trial in (each.trial for each in outcomes if each.status == "unsupported" and each.trial.dtype == "float64"):
        operator = operators[trial.operator]
        dtypes = trials.dtypes_of(operator, operator.definition.cases[trial.case])
        yield from [trial._replace(dtype=dtype) for dtype in dtypes if dtype != "float64"][:1]
