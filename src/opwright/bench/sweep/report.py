"""How a sweep's rows stand against the fastest peer of each."""

import bisect
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import geometric_mean
from typing import Any

from opwright.bench.results import Row

#: The ratios at which one bar of the distribution ends and the next begins.
_EDGES = (0.25, 0.5, 0.7, 0.8, 0.9, 1.0, 1.1, 1.25, 1.5, 2.0, 4.0)
_BARS = (f"<{_EDGES[0]:g}", *(f"{low:g}-{high:g}" for low, high in itertools.pairwise(_EDGES)), f">{_EDGES[-1]:g}")


@dataclass(frozen=True)
class Standing:
    """How many times as fast as the fastest peer opwright is, over one family or over "all"."""

    device: str
    family: str
    rows: int
    geometric_mean: float
    lowest: float
    #: The number of rows in each range of ratios.
    distribution: dict[str, int]


def standing(rows: Sequence[Row]) -> list[Standing]:
    ratios: dict[tuple[str, str], list[float]] = {}
    for whole in (False, True):
        for row in rows:
            if ratio := row.lowest_ratio():
                ratios.setdefault((row.device, "all" if whole else row.family), []).append(ratio)
    return [Standing(*key, len(each), geometric_mean(each), min(each), _counts(each)) for key, each in ratios.items()]


def _counts(ratios: Sequence[float]) -> dict[str, int]:
    bars = [_BARS[bisect.bisect_right(_EDGES, ratio)] for ratio in ratios]
    return {bar: bars.count(bar) for bar in _BARS}


def chart(report: Mapping[str, Any]) -> str:
    """Markdown with a Mermaid bar chart of the distribution on each device of a JSON report."""
    sweep = report["sweep"]
    charts = []
    for each in sweep["standings"]:
        if each["family"] == "all":
            device = f"{report['devices'][each['device']]['description']} ({each['device']})"
            bars = ", ".join(f'"{bar}"' for bar in each["distribution"])
            lines = [
                "```mermaid",
                "xychart-beta",
                f'    title "{device}, seed {sweep["seed"]}, {sweep["precision"]}"',
                f'    x-axis "Times as fast as the fastest peer" [{bars}]',
                '    y-axis "Workloads"',
                f"    bar {list(each['distribution'].values())}",
                "```",
            ]
            charts.append("\n".join(lines))
    return "\n\n".join(charts)
