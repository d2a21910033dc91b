"""Finds how a device's own arithmetic rounds and treats subnormals, by running it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from opwright.backends.builtin_math import Builtins, FloatMode, Reals, Rounding
from opwright.check.ulp.formats import FORMATS, Format
from opwright.check.ulp.functions import FUNCTIONS
from opwright.check.ulp.runner import Runner


@dataclass(frozen=True)
class Probe:
    dtype: str
    claimed: FloatMode
    found: FloatMode

    @property
    def contradicts(self) -> bool:
        return any(claimed not in (None, found) for claimed, found in zip(self.claimed, self.found))


def probe(builtins: Builtins, runner: Runner) -> dict[str, Probe]:
    """A probe of each type that the device has arithmetic for."""
    forms = [form for form in FORMATS.values() if builtins.offers("multiply", form.dtype)]
    names = ("add", "subtract", "multiply", "divide", "sqrt")
    calls = [FUNCTIONS[name].call(form.dtype) for form in forms for name in names]
    launches = dict(zip(calls, builtins.compile(calls)))

    def observe(form: Format) -> Probe:
        def run(name: str, *operands: Reals) -> Reals:
            call = FUNCTIONS[name].call(form.dtype)
            return form.decode(runner.run(call, launches[call], [form.encode(x) for x in operands])[0])

        found = FloatMode(_rounding(form, run), "kept" if _keeps_subnormals(form, run) else "flushed")
        return Probe(form.dtype.name, builtins.claim(form.dtype), found)

    return {form.dtype.name: observe(form) for form in forms}


def _rounding(form: Format, run: Callable[..., Reals]) -> Rounding:
    """From odd and even numbers of both signs: sums at each quarter of their gap, and products with bits to drop."""
    gap = 2.0 ** (5 - form.precision)
    a, b = (grid.ravel() for grid in np.meshgrid([24, 24 + gap, -24, -24 - gap], np.arange(-3, 4) * gap / 4))
    c = form.round(np.linspace(1.1, 1.9, len(a)))
    got = np.concatenate([run("add", a, b), run("subtract", a, b), run("multiply", a, c)])
    exact = np.concatenate([a + b, a - b, a * c])
    modes: tuple[Rounding, ...] = ("nearest", "zero")
    return next((mode for mode in modes if np.array_equal(got, form.round(exact, mode))), "other")


def _keeps_subnormals(form: Format, run: Callable[..., Reals]) -> bool:
    """From a subnormal operand with a normal result, the reverse, and both. A flush leaves a zero."""
    tiny = form.smallest_normal * np.array([0.5, 1, 0.25])
    factors = np.array([4, 0.5, 2])
    trials = (("add", tiny, tiny), ("multiply", tiny, factors), ("divide", tiny, 1 / factors), ("sqrt", tiny))
    return all(run(*trial).all() for trial in trials)
