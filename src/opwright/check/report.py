"""What a run found."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from opwright.check.judge import Element
from opwright.check.trials import Trial
from opwright.ops.definition import PLAIN
from opwright.quant.formats import ALL_FORMATS
from opwright.system.console import command_line

FORMAT = 1
#: "differs" is a documented difference of definition in another library. "not run" is an operator that it lacks.
Status = Literal["passed", "failed", "differs", "unsupported", "not run"]
STATUSES: tuple[Status, ...] = ("passed", "failed", "differs", "unsupported", "not run")


@dataclass(frozen=True)
class Outcome:
    trial: Trial
    status: Status
    message: str = ""
    #: The call at fault, and whether it was made as small as it would go.
    call: str = ""
    shrunk: bool = False
    worst: Element | None = None
    #: The largest error, as a share of its bound.
    share: float = 0.0
    #: The quantised formats and the variants of templates that it used.
    formats: tuple[str, ...] = ()
    variants: frozenset[str] = frozenset()

    @property
    def dtypes(self) -> tuple[str, ...]:
        return () if self.trial.size == "reject" else tuple(dict.fromkeys((self.trial.dtype, *self.formats)))


@dataclass(repr=False)
class Report:
    """The outcome of each trial on one device or of one other library. Its text is a summary with each failure."""

    subject: str
    description: str
    driver: str
    seed: int
    #: "sample", "full", or "selection" for the trials that a pattern picked.
    extent: str
    #: The words of the command that made it, but for those that pick trials. Empty if no command can.
    command: tuple[str, ...] = ()
    outcomes: list[Outcome] = field(default_factory=list)

    def count(self, status: Status) -> int:
        return sum(outcome.status == status for outcome in self.outcomes)

    @property
    def failures(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.status == "failed"]

    @property
    def tested(self) -> int:
        return sum(outcome.status in ("passed", "failed", "differs") for outcome in self.outcomes)

    @property
    def passed(self) -> bool:
        """Something was tested, and nothing failed."""
        return self.tested > 0 and not self.failures

    def __bool__(self) -> bool:
        return self.passed

    def by_operator(self) -> dict[str, list[Outcome]]:
        groups: dict[str, list[Outcome]] = {}
        for outcome in self.outcomes:
            groups.setdefault(outcome.trial.operator, []).append(outcome)
        return groups

    def replay(self, outcome: Outcome) -> str:
        pattern = f"^{re.escape(outcome.trial.name)}$"
        if not self.command:
            return f"case={pattern!r}, seed={self.seed}"
        options = ["--seed", str(self.seed), "--op", outcome.trial.operator, "--case", pattern]
        return command_line([*self.command, *options])

    def details(self, outcome: Outcome) -> list[str]:
        lines = [outcome.message, outcome.call and f"input:  {outcome.call}"]
        if worst := outcome.worst:
            which = f" of result {worst.result}" * bool(worst.result)
            ulps = f", {worst.ulps or 0:.3g} ULP apart"
            lines.append(
                f"worst:  at {list(worst.position)}{which} expected {worst.expected}, got {worst.got}"
                + ulps * (worst.ulps is not None)
            )
        return [*filter(None, lines), f"replay: {self.replay(outcome)}"]

    def failure_text(self, outcome: Outcome) -> str:
        return "\n  ".join([f"FAILED {outcome.trial.name}", *self.details(outcome)])

    @property
    def summary(self) -> str:
        return ", ".join(f"{self.count(each):,} {each}" for each in STATUSES if each != "differs" or self.count(each))

    def __repr__(self) -> str:
        return "\n".join([*map(self.failure_text, self.failures), f"{self.subject}: {self.summary}"])

    def to_json(self) -> dict[str, Any]:
        about = {key: getattr(self, key) for key in ("subject", "description", "driver", "seed", "extent")}
        counts = {status: self.count(status) for status in STATUSES}
        return {**about, "counts": counts, "trials": list(map(self._entry, self.outcomes))}

    def _entry(self, outcome: Outcome) -> dict[str, Any]:
        entry: dict[str, Any] = {"name": outcome.trial.name, "operator": outcome.trial.operator}
        entry |= {"dtypes": outcome.dtypes, "status": outcome.status}
        if outcome.status == "passed":
            return {**entry, "share_of_bound": round(outcome.share, 4)}
        entry["message"] = outcome.message
        if outcome.status in ("failed", "differs"):
            entry |= {"input": outcome.call, "worst": outcome.worst and outcome.worst._asdict()}
            entry["replay"] = self.replay(outcome)
        return entry


def cells(outcomes: list[Outcome]) -> dict[str, Status]:
    """The standing of each dtype among one operator's outcomes. A reject that failed fails them all."""
    found: dict[str, Counter[Status]] = {}
    refuses = not any(outcome.status == "failed" and not outcome.dtypes for outcome in outcomes)
    for outcome in outcomes:
        for dtype in outcome.dtypes:
            found.setdefault(dtype, Counter())[outcome.status] += 1
    order: tuple[Status, ...] = ("failed", "differs", "passed", "unsupported", "not run")
    return {dtype: next(s for s in order if seen[s]) if refuses else "failed" for dtype, seen in found.items()}


def sorted_dtypes(names: Iterable[str]) -> list[str]:
    order = [*PLAIN, *ALL_FORMATS]
    return sorted(set(names), key=lambda name: (order.index(name) if name in order else len(order), name))


def short_name(dtype: str) -> str:
    return dtype.replace("float", "f").replace("uint", "u").replace("int", "i")
