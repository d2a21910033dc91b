"""Reports as one HTML page that loads nothing: a matrix of operators and dtypes, error plots, and the failures."""

from collections.abc import Sequence
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from opwright.check.markup import add
from opwright.check.report import Outcome, Report, cells, short_name, sorted_dtypes

_STYLE = """
body { font: 14px system-ui, sans-serif; margin: 2em; color: #222; background: #fff }
table { border-collapse: collapse }
th, td { padding: 1px 7px; border: 1px solid #ddd; text-align: center }
thead th { position: sticky; top: 0; background: #fff }
tbody th { text-align: left; font: 13px monospace }
pre { background: #f6f6f6; padding: 8px; white-space: pre-wrap; overflow-wrap: anywhere }
svg { display: block }
.passed { background: #d8f3dc; fill: #2b6cb0 }
.failed { background: #ffd0d0; fill: #c53030 }
.differs { background: #fff0c2; fill: #b7791f }
.unsupported, .not-run { background: #eee }
"""
_MARKS = {"passed": "\N{CHECK MARK}", "failed": "\N{BALLOT X}", "differs": "~", "unsupported": "-", "not run": "?"}
#: In a plot, in pixels: where an error of 0, an error at the bound and a failure lie.
_ZERO, _BOUND, _BEYOND = 6, 256, 280


def page(reports: Sequence[Report]) -> str:
    root = Element("html", lang="en")
    head, body = add(root, "head"), add(root, "body")
    add(head, "meta", charset="utf-8")
    add(head, "title", "opwright check")
    add(head, "style", _STYLE)
    add(body, "h1", "opwright check")
    legend = ", ".join(f"{mark} {status}" for status, mark in _MARKS.items())
    add(body, "p", f"{legend}. A plot has a dot for each trial, at its worst error. The dashed line is the bound.")
    for report in reports:
        add(body, "h2", f"{report.subject}: {report.description}")
        add(body, "p", f"{report.driver}. {report.summary} ({report.extent}, seed {report.seed}).")
        _matrix(add(body, "table"), report)
        for status, heading in (("failed", "Failures"), ("differs", "Differences of definition, which are not faults")):
            if outcomes := [outcome for outcome in report.outcomes if outcome.status == status]:
                add(body, "h3", heading)
            for outcome in outcomes:
                add(body, "pre", "\n".join([outcome.trial.name, *report.details(outcome)]), id=_anchor(report, outcome))
    return f"<!DOCTYPE html>\n{ElementTree.tostring(root, 'unicode', method='html')}\n"


def _anchor(report: Report, outcome: Outcome) -> str:
    return f"{report.subject}/{outcome.trial.name}"


def _matrix(table: Element, report: Report) -> None:
    dtypes = sorted_dtypes(dtype for outcome in report.outcomes for dtype in outcome.dtypes)
    heading, rows = add(add(table, "thead"), "tr"), add(table, "tbody")
    for text in ("operator", *map(short_name, dtypes), "error / bound"):
        add(heading, "th", text)
    for name, outcomes in report.by_operator().items():
        row = add(rows, "tr")
        standing = cells(outcomes)
        add(row, "th", name)
        for dtype in dtypes:
            if dtype not in standing:
                add(row, "td")
                continue
            status = standing[dtype]
            cell = add(row, "td", class_=status.replace(" ", "-"), title=f"{name} {dtype}: {status}")
            if status in ("failed", "differs"):
                first = next(x for x in outcomes if x.status == status and (dtype in x.dtypes or not x.dtypes))
                cell = add(cell, "a", href=f"#{_anchor(report, first)}")
            cell.text = _MARKS[status]
        _plot(add(add(row, "td"), "svg", width=_BEYOND + _ZERO, height=18, role="img"), outcomes)


def _plot(plot: Element, outcomes: list[Outcome]) -> None:
    add(plot, "path", d=f"M{_ZERO} 9H{_BOUND}", stroke="#ccc")
    add(plot, "path", d=f"M{_BOUND} 0v18", stroke="#c53030", stroke_dasharray="3 2")
    dots = {}  # one for each pixel, however many trials there are
    for outcome in outcomes:
        if outcome.status == "failed" or (outcome.status in ("passed", "differs") and outcome.dtypes):
            dots[_BEYOND if outcome.status == "failed" else round(_ZERO + outcome.share * (_BOUND - _ZERO))] = outcome
    for x, outcome in dots.items():
        dot = add(plot, "circle", cx=x, cy=9, r=3, opacity=0.7, class_=outcome.status)
        add(dot, "title", f"{outcome.trial.name}: {'failed' if x == _BEYOND else f'{outcome.share:.2f} of the bound'}")
