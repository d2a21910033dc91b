"""Draws error against input as one SVG page, with a panel for each result."""

import math
from xml.etree import ElementTree

import numpy as np

from opwright.check.ulp.formats import FORMATS
from opwright.check.ulp.report import PROFILE_BITS, Report, Result

_COLUMNS = 3
_PANEL_WIDTH = 400
_PANEL_HEIGHT = 170
_HEADING = 52
#: The drawing area inside a panel.
_LEFT, _TOP, _WIDTH, _HEIGHT = 52, 24, 320, 112
_INK = "#222"
_GRID = "#999"
_GOOD = "#2b6cb0"
_BAD = "#c53030"


def _add(parent: ElementTree.Element, tag: str, text: str | None = None, **attributes: object) -> ElementTree.Element:
    named = {name.replace("_", "-"): str(value) for name, value in attributes.items()}
    element = ElementTree.SubElement(parent, tag, named)
    element.text = text and "".join(c for c in text if c.isprintable())  # XML cannot hold control characters
    return element


def plot(report: Report) -> str:
    results = [result for result in report.results if result.tested]
    columns = min(max(len(results), 2), _COLUMNS)
    width = columns * _PANEL_WIDTH
    height = _HEADING + math.ceil(len(results) / columns) * _PANEL_HEIGHT
    size = {"width": str(width), "height": str(height), "font-size": "11", "font-family": "sans-serif"}
    page = ElementTree.Element("svg", size, xmlns="http://www.w3.org/2000/svg", fill=_INK)
    _add(page, "rect", width=width, height=height, fill="white")
    whose = "Built-in functions" if report.native else "opwright's functions"
    _add(page, "text", f"{whose} on {report.device}: {report.description}", x=12, y=22, font_size=15)
    _add(page, "text", "Largest error in ULPs against the first operand. The dashed line is the limit.", x=12, y=40)
    for number, result in enumerate(results):
        row, column = divmod(number, columns)
        corner = f"translate({column * _PANEL_WIDTH + _LEFT} {_HEADING + row * _PANEL_HEIGHT + _TOP})"
        _panel(_add(page, "g", transform=corner), result)
    return ElementTree.tostring(page, "unicode") + "\n"


def _panel(panel: ElementTree.Element, result: Result) -> None:
    form = FORMATS[result.dtype]
    half = 1 << (PROFILE_BITS - 1)
    order = np.concatenate([np.arange(2 * half - 1, half - 1, -1), np.arange(half)])  # from -inf to +inf
    limit = result.limit.ulps if result.limit and not result.limit.varying else 0
    errors = result.profile[order]
    top = max(float(errors[np.isfinite(errors)].max(initial=0)), limit, 1)
    width = f" x{result.width}" if result.width > 1 else ""
    _add(panel, "text", f"{result.function} {result.dtype}{width}: {result.error:.3g} ULP, {result.status}", y=-7)
    _add(panel, "rect", width=_WIDTH, height=_HEIGHT, fill="none", stroke=_GRID)
    step = _WIDTH / len(order)
    heights = np.minimum(errors / top, 1) * _HEIGHT
    bars = "".join(f"M{(at + 0.5) * step:.1f} {_HEIGHT}v-{heights[at]:.1f}" for at in np.flatnonzero(errors))
    _add(panel, "path", d=bars, stroke=_BAD if result.failures else _GOOD, stroke_width=0.6)
    if limit:
        _add(panel, "path", d=f"M0 {_HEIGHT * (1 - limit / top):.1f}h{_WIDTH}", stroke=_BAD, stroke_dasharray="4 3")
    for share in (0, 0.5, 1):
        _add(panel, "text", f"{top * share:.3g}", x=-4, y=_HEIGHT * (1 - share) + 4, text_anchor="end")
    ticks = np.array([-np.inf, -1, 0, 1, np.inf])
    places = np.argsort(order)[form.encode(ticks) >> (form.dtype.bits - PROFILE_BITS)] * step
    for tick, x in zip(ticks, places):
        _add(panel, "path", d=f"M{x:.1f} {_HEIGHT}v4", stroke=_GRID)
        _add(panel, "text", f"{tick:g}", x=f"{x:.1f}", y=_HEIGHT + 15, text_anchor="middle")
