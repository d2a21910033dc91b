"""Measures results against their references, and decides which are wrong."""

import itertools
import threading
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from opwright.backends.builtin_math import Limit, Reals, Rounding
from opwright.check.ulp.formats import Format, Stored
from opwright.check.ulp.functions import Function
from opwright.ir import f32

Mask = NDArray[np.bool_]

#: A float64 reference is far closer than this many ULPs to the truth.
_DOUBT = 2.0**-18
_mpmath_lock = threading.Lock()


class Findings(NamedTuple):
    """What was found of each element."""

    #: In ULPs. A wrong NaN, infinity or sign of zero has an infinite error.
    errors: Reals
    wrong: Mask
    #: How many of them mpmath decided.
    settled: int = 0


@cache
def _context() -> Any:
    import mpmath

    context = mpmath.mp.clone()
    context.prec = 640  # enough to see x^2 beside 1, for the smallest x
    return context


class Judge(NamedTuple):
    function: Function
    form: Format
    #: With None, errors are measured and nothing is wrong.
    limit: Limit | None
    rounding: Rounding = "nearest"
    #: A subnormal operand may act as zero, and a subnormal result may be zero.
    flushes: bool = False
    #: A result that underflows to zero must keep its sign. No API asks this of a function that has a limit above 0.
    signed_underflow: bool = True

    def screen(self, operands: Sequence[Stored], results: Sequence[Stored]) -> Mask:
        """Which results are not the rounded reference. Most are, so this is where a long sweep spends its time."""
        differs = np.zeros(len(results[0]), bool)
        with np.errstate(all="ignore"):
            references = self.function.reference(self.form, map(self.form.decode, operands))
            for kind, result, reference in zip(self.function.results, results, references):
                if kind == "f" and self.form.dtype is f32 and self.rounding != "zero":
                    rounded = reference.astype(np.float32)
                    differs |= (rounded.view(np.uint32) != result) & ~(np.isnan(rounded) & np.isnan(result.view("f4")))
                else:
                    differs |= ~self._matches(kind, self.form.decode(result), reference)
        return differs

    def examine(self, operands: Sequence[Reals], results: Sequence[Reals]) -> Findings:
        with np.errstate(all="ignore"):
            references = self.function.reference(self.form, operands)
            errors, wrong, doubtful = self._measure(operands, results, references)
            if self.flushes:
                self._allow_flushed_operands(operands, results, errors, wrong, doubtful)
            # Once one result is clearly wrong, the close calls cannot change the verdict.
            close = np.flatnonzero(doubtful & ~(wrong & ~doubtful).any())
            for at in close:
                errors[at] = self._precise_error([x[at] for x in operands], [x[at] for x in results])
                wrong[at] = errors[at] > (self.limit or Limit()).ulps
        return Findings(errors, wrong, len(close))

    def limits(self, operands: Sequence[Reals]) -> Reals:
        """The limit at each of these inputs, in ULPs. It is infinite where there is none."""
        with np.errstate(all="ignore"):
            pairs = zip(self.function.results, self.function.reference(self.form, operands))
            limits: Reals = np.max([self._allowed(kind, operands, reference) for kind, reference in pairs], axis=0)
        return limits

    def _matches(self, kind: str, result: Reals, reference: Reals) -> Mask:
        if kind != "f":
            return np.equal(result, reference) if kind == "i" else np.equal(np.mod(result - reference, 128), 0)
        rounded = self.form.round(reference, self.rounding)
        return np.equal(result.view(np.int64), rounded.view(np.int64)) | (np.isnan(result) & np.isnan(rounded))

    def _errors(self, kind: str, result: Reals, reference: Reals, allowed: Reals) -> Reals:
        """Never 0 for a result that does not match."""
        form = self.form
        matches = self._matches(kind, result, reference)
        if kind != "f":
            return np.where(matches, 0.0, np.abs(result - reference))
        ulp = form.ulp(reference)
        errors = np.abs(np.clip(result, -form.overflow, form.overflow) - reference) / ulp
        errors[np.isnan(errors) | (errors == 0)] = np.inf
        if self.rounding == "zero":  # only what is correctly rounded has to stop short of infinity
            matches |= (allowed > 0) & np.isinf(result) & (result == form.round(reference))
        zeros = (result == 0) & (form.round(reference, self.rounding) == 0)
        if self.function.either_zero or (self.limit and not self.limit.special_values):
            matches |= zeros
        errors[zeros & (self.signed_underflow | (allowed == 0))] = np.inf
        if self.flushes:
            underflows = np.abs(reference) - allowed * ulp < form.smallest_normal
            matches |= underflows & (form.flush(result) == 0) & ((result == 0) | (reference == 0))
        return np.where(matches, 0.0, errors)

    def _allowed(self, kind: str, operands: Sequence[Reals], reference: Reals) -> Reals:
        """The limit for each result, in ULPs."""
        limit = self.limit or Limit()
        allowed = np.full(len(reference), float(limit.ulps))
        if limit.varying:
            ulp = self.form.ulp(reference) if kind == "f" else np.ones(len(reference))
            allowed = np.nan_to_num(limit.varying(ulp, reference, *operands) / ulp, nan=np.inf, posinf=np.inf)
        if not limit.special_values:
            ordinary = np.isfinite([self.form.round(reference), *operands]).all(axis=0)
            allowed[~ordinary] = np.inf
        return allowed

    def _measure(
        self, operands: Sequence[Reals], results: Sequence[Reals], references: Sequence[Reals]
    ) -> tuple[Reals, Mask, Mask]:
        """Each element's largest error, whether it is wrong, and whether float64 is too coarse to be sure."""
        count = len(results[0])
        worst = np.zeros(count)
        wrong = np.zeros(count, bool)
        doubtful = np.zeros(count, bool)
        clearly_wrong = wrong.copy()
        for kind, result, reference in zip(self.function.results, results, references):
            allowed = self._allowed(kind, operands, reference)
            errors = np.where(np.isinf(allowed), 0.0, self._errors(kind, result, reference, allowed))
            worst = np.maximum(worst, errors)
            if self.limit:
                close = self._is_close_call(errors, reference, self.limit)
                wrong |= errors > allowed
                clearly_wrong |= (errors > allowed) & ~close
                doubtful |= close
        return worst, wrong, doubtful & ~clearly_wrong

    def _is_close_call(self, errors: Reals, reference: Reals, limit: Limit) -> Mask:
        if not limit.ulps or limit.varying or not self.function.precisely:
            return np.zeros(len(errors), bool)
        close: Mask = np.abs(errors - limit.ulps) < _DOUBT
        large = np.flatnonzero((errors > limit.ulps / 2) & (errors < 2 * limit.ulps + _DOUBT))
        if not len(large):
            return close
        # The unit doubles at a power of two, so there it matters which side the truth is on.
        below, above = (self.form.ulp(reference[large] * (1 + side * 2.0**-44)) for side in (-1, 1))
        in_larger_unit = errors[large] * self.form.ulp(reference[large]) / above
        close[large] |= (below != above) & (in_larger_unit * 2 > limit.ulps) & (in_larger_unit < limit.ulps + _DOUBT)
        return close

    def _allow_flushed_operands(
        self, operands: Sequence[Reals], results: Sequence[Reals], errors: Reals, wrong: Mask, doubtful: Mask
    ) -> None:
        """Take the kindest reading of each subnormal operand: as itself, or as a zero of either sign."""
        subnormal = [(x != 0) & (self.form.flush(x) == 0) for x in operands]
        at = np.flatnonzero(np.any(subnormal, axis=0))
        readings = [
            [x[at], *(np.where(tiny[at], zero, x[at]) for zero in (0.0, -0.0))] for x, tiny in zip(operands, subnormal)
        ]
        for reading in itertools.product(*readings):
            other, other_wrong, _ = self._measure(
                reading, [x[at] for x in results], self.function.reference(self.form, reading)
            )
            doubtful[at] &= other >= errors[at]
            errors[at] = np.minimum(errors[at], other)
            wrong[at] &= other_wrong

    def _precise_error(self, operands: list[float], results: list[float]) -> float:
        """The error by mpmath, rounded up so that it exceeds a limit exactly when the true error does."""
        form = self.form
        worst = 0.0
        assert self.function.precisely
        if not all(np.isfinite(x) and x != 0 for x in operands):  # mpmath has no signed zero, and float64 is exact
            given, found = ([np.array([x]) for x in xs] for xs in (operands, results))
            return float(self._measure(given, found, self.function.reference(form, given))[0][0])
        with _mpmath_lock:
            mp = _context()
            truths = self.function.precisely(mp, *map(mp.mpf, operands))
            for result, truth in zip(results, truths if isinstance(truths, tuple) else (truths,)):
                mantissa, exponent = mp.frexp(abs(truth)) if truth else (0, form.min_exponent)
                exponent = max(exponent - 1 - (mantissa == 0.5), form.min_exponent)
                distance = abs(mp.mpf(min(max(result, -form.overflow), form.overflow)) - truth)
                error = mp.ldexp(distance, form.precision - 1 - exponent)
                worst = max(worst, float(error) if float(error) >= error else np.nextafter(float(error), np.inf))
        return float(worst)
