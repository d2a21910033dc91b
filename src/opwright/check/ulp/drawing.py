"""Draws error against input as one SVG page, with a panel for each result."""

import math
from xml.etree import ElementTree

import numpy as np

from opwright.backends.builtin_math import Reals
from opwright.check.ulp.formats import FORMATS
from opwright.check.ulp.judge import Mask
from opwright.check.ulp.report import PROFILE_BITS, Report, Result

_COLUMNS = 3
_PANEL_WIDTH = 400
_PANEL_HEIGHT = 204
_HEADING = 68
#: The drawing area inside a panel.
_LEFT, _TOP, _WIDTH, _HEIGHT = 56, 36, 320, 124
_INK = "#222"
_GRID = "#999"
_GOOD = "#2b6cb0"
_BAD = "#c53030"
_HALF = 1 << (PROFILE_BITS - 1)
#: The bins of a profile, from -inf to +inf.
_ORDER = np.concatenate([np.arange(2 * _HALF - 1, _HALF - 1, -1), np.arange(_HALF)])
_STEP = _WIDTH / len(_ORDER)
#: The error at the foot of the vertical axis.
_FLOOR = 0.1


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
    _add(page, "text", "The largest error at each value of the first operand. Both axes are logarithmic.", x=12, y=40)
    if any(result.limit for result in results):
        legend = "The dashed line is the limit, clipped at the top. It has gaps at inputs for which there is none."
        _add(page, "text", legend, x=12, y=55)
    for number, result in enumerate(results):
        row, column = divmod(number, columns)
        corner = f"translate({column * _PANEL_WIDTH + _LEFT} {_HEADING + row * _PANEL_HEIGHT + _TOP})"
        _panel(_add(page, "g", transform=corner), result)
    return ElementTree.tostring(page, "unicode") + "\n"


def _panel(panel: ElementTree.Element, result: Result) -> None:
    errors = result.profile[_ORDER]
    limits = _limits(result)
    shown = np.array([*errors, np.median(limits), (result.worst and result.worst.limit) or 1, 1])
    ticks = _error_ticks(shown[np.isfinite(shown)].max())

    def height(ulps: Reals) -> Reals:
        return np.log(np.clip(ulps, _FLOOR, ticks[-1]) / _FLOOR) / np.log(ticks[-1] / _FLOOR) * _HEIGHT  # type: ignore[no-any-return]

    width = f" x{result.width}" if result.width > 1 else ""
    _add(panel, "text", f"{result.function} {result.dtype}{width}: {result.error:.3g} ULP, {result.status}", y=-20)
    _add(panel, "text", f"Limit: {result.limit_text}" if result.limit else "The API sets no limit", y=-7)
    _add(panel, "rect", width=_WIDTH, height=_HEIGHT, fill="none", stroke=_GRID)
    heights = height(errors)
    bars = "".join(f"M{(at + 0.5) * _STEP:.1f} {_HEIGHT}v-{heights[at]:.1f}" for at in np.flatnonzero(errors))
    _add(panel, "path", d=bars, stroke=_BAD if result.failures else _GOOD, stroke_width=0.6)
    if line := _line(_HEIGHT - height(limits), limits > 0):
        _add(panel, "path", d=line, fill="none", stroke=_INK, stroke_dasharray="4 3")
    for tick, y in zip(ticks, _HEIGHT - height(ticks)):
        _add(panel, "path", d=f"M0 {y:.1f}h-4", stroke=_GRID)
        _add(panel, "text", f"{tick:g}", x=-6, y=f"{y + 4:.1f}", text_anchor="end")
    _add(panel, "text", "ULPs", transform=f"translate(-44 {_HEIGHT / 2}) rotate(-90)", text_anchor="middle")
    _input_axis(panel, result.dtype)


def _limits(result: Result) -> Reals:
    """The limit in each bin, or 0 for none. A correctly rounded result is within half an ULP."""
    if result.limit is None or result.limit.varying:
        return result.limit_profile.take(_ORDER)
    return np.full(len(_ORDER), result.limit.ulps or 0.5)


def _error_ticks(largest: float) -> Reals:
    """At most five powers of ten, of which the last lies above `largest`."""
    decades = min(math.floor(math.log10(largest)) + 1, 300)
    step = math.ceil(decades / 4)
    return np.array([10.0**power for power in range(0, decades + step, step)])


def _line(ys: Reals, drawn: Mask) -> str:
    """A path through the bins that are drawn, with a gap wherever one is not."""
    commands = []
    for at in np.flatnonzero(drawn):
        joined = at > 0 and drawn[at - 1]
        commands.append(f"{'L' if joined else 'M'}{at * _STEP:.1f} {ys[at]:.1f}h{_STEP:.2f}")
    return "".join(commands)


def _input_axis(panel: ElementTree.Element, dtype: str) -> None:
    form = FORMATS[dtype]
    sizes = np.array([1e-2, 1, 1e3] if dtype == "float16" else [1e-19, 1, 1e19])
    ticks = np.concatenate([[-np.inf], -sizes[::-1], [0], sizes, [np.inf]])
    places = np.argsort(_ORDER)[form.encode(ticks) >> (form.dtype.bits - PROFILE_BITS)] * _STEP
    for tick, x in zip(ticks, places):
        _add(panel, "path", d=f"M{x:.1f} {_HEIGHT}v4", stroke=_GRID)
        _add(panel, "text", f"{tick:g}", x=f"{x:.1f}", y=_HEIGHT + 15, text_anchor="middle", font_size=9)
    _add(panel, "text", "input", x=_WIDTH / 2, y=_HEIGHT + 29, text_anchor="middle")
