"""What a sweep found."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from opwright.backends.builtin_math import Limit, Reals
from opwright.check.ulp.probes import Probe

FORMAT_VERSION = 1
#: `Result.profile` divides inputs by this many of their leading bits.
PROFILE_BITS = 10

Status = Literal["passed", "failed", "measured", "unsupported"]
STATUSES: tuple[Status, ...] = ("passed", "failed", "measured", "unsupported")


class Case(NamedTuple):
    """One element: the worst that is wrong, or the worst of all if none is."""

    wrong: bool
    #: In ULPs. It is infinite for a wrong NaN, infinity or sign of zero.
    error: float
    operands: tuple[float, ...]
    #: The operands as they were stored, in hexadecimal.
    bits: tuple[str, ...]
    results: tuple[float, ...]
    references: tuple[float, ...]
    #: The limit at this input in ULPs, if the limit depends on the input.
    limit: float | None = None


@dataclass
class Result:
    """One function in one type, at one vector width."""

    function: str
    dtype: str
    width: int = 1
    limit: Limit | None = None
    tested: int = 0
    exhaustive: bool = False
    failures: int = 0
    #: Close calls that mpmath decided.
    settled: int = 0
    #: None if every result was the rounded reference.
    worst: Case | None = None
    #: The largest error for each value of the first operand's leading bits.
    profile: Reals = field(default_factory=lambda: np.zeros(1 << PROFILE_BITS), repr=False)
    #: Likewise the largest finite limit, if the limit depends on the input. It is 0 where there is none.
    limit_profile: Reals = field(default_factory=lambda: np.zeros(1 << PROFILE_BITS), repr=False)

    @property
    def error(self) -> float:
        return self.worst.error if self.worst else 0.0

    @property
    def status(self) -> Status:
        if not self.tested:
            return "unsupported"
        return "measured" if self.limit is None else "failed" if self.failures else "passed"

    @property
    def limit_text(self) -> str:
        """With its value at the worst input, since an absolute limit is a vast number of ULPs near zero."""
        if self.worst is None or self.worst.limit is None:
            return str(self.limit or "none")
        return f"{self.limit} ({self.worst.limit:.3g} at the worst input)"

    def to_json(self) -> dict[str, Any]:
        names = ("function", "dtype", "width", "status", "tested", "exhaustive", "failures", "settled")
        worst = self.worst and {
            "operands": [*map(_number, self.worst.operands)],
            "bits": list(self.worst.bits),
            "results": [*map(_number, self.worst.results)],
            "references": [*map(_number, self.worst.references)],
            "limit": None if self.worst.limit is None else _number(self.worst.limit),
        }
        limit = self.limit and (self.limit.text or self.limit.ulps)
        ulp = _number(self.error) if self.tested else None
        return {**{name: getattr(self, name) for name in names}, "limit": limit, "ulp": ulp, "worst": worst}


@dataclass
class Report:
    device: str
    description: str
    driver: str
    native: bool
    full: bool
    seed: int
    probes: list[Probe]
    results: list[Result]

    @property
    def passed(self) -> bool:
        return not self.count("failed") and not any(probe.contradicts for probe in self.probes)

    def count(self, status: Status) -> int:
        return sum(result.status == status for result in self.results)

    def to_json(self) -> dict[str, Any]:
        names = ("device", "description", "driver", "native", "full", "seed", "passed")
        probes = [
            {"dtype": p.dtype, "claimed": p.claimed._asdict(), "found": p.found._asdict(), "contradicts": p.contradicts}
            for p in self.probes
        ]
        return {
            "format": FORMAT_VERSION,
            **{name: getattr(self, name) for name in names},
            "counts": {status: self.count(status) for status in STATUSES},
            "probes": probes,
            "results": [result.to_json() for result in self.results],
        }


def _number(x: float) -> float | str:
    """JSON has no infinity or NaN."""
    return x if math.isfinite(x) else str(x)
