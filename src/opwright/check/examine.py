"""Runs one trial on each kind of value, and says what came of it."""

import traceback
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from opwright.check import trials, values
from opwright.check.calls import Call, Fault, Missing, Refused, Result, Unsupported
from opwright.check.judge import Element, Expectation, Verdict
from opwright.check.report import Outcome
from opwright.check.shrink import shrink
from opwright.check.subject import Subject
from opwright.check.trials import AnyOperator, Trial
from opwright.errors import Error

#: A small trial is filled with special values until it has had about this many.
_SPECIAL_ELEMENTS = 96
_MOST_SPECIAL_ROUNDS = 4


class Finding(NamedTuple):
    """What one filled call showed. It passed if there is no fault."""

    fault: str = ""
    worst: Element | None = None
    #: The largest error, as a share of its bound.
    share: float = 0.0
    difference: str = ""


class _NoReference(Exception):
    """The reference cannot make this call."""


def examine(subject: Subject, operator: AnyOperator, trial: Trial, seed: int, shrinks: bool) -> Outcome | None:
    """None if the runner made up a size that the operator does not have."""
    outcome = Outcome(trial, "passed", formats=trials.formats_of(trials.case_of(operator, trial)))
    call = trials.call_of(operator, trial, seed)
    rng = np.random.default_rng(trials.seed_of(seed, trial.name))
    try:
        if trial.size == "reject":
            fault = _reject(subject, call.filled("ordinary", rng), trials.case_of(operator, trial).error)
            return replace(outcome, status="failed", message=fault, call=repr(call)) if fault else outcome
        outcome = replace(outcome, variants=subject.variants(call, trial.resized))
        for number, filling in enumerate(_fillings(call)):
            filled = call.filled(filling, rng)
            found = _attempt(subject, filled, thorough=number == 0)
            if found.fault:
                if shrinks:
                    filled, found = _shrunk(subject, filled, found)
                outcome = replace(outcome, call=repr(filled), shrunk=shrinks, worst=found.worst)
                return replace(outcome, status="failed", message=found.fault)
            if found.difference:
                outcome = replace(outcome, status="differs", message=found.difference, call=repr(filled))
            outcome = replace(outcome, share=max(outcome.share, found.share))
        return outcome
    except Missing as error:
        return replace(outcome, status="not run", message=str(error))
    except Unsupported as error:
        return replace(outcome, status="unsupported", message=str(error))
    except (Refused, _NoReference) as error:
        return None if trial.resized else replace(outcome, status="failed", message=str(error), call=repr(call))
    except Exception as error:  # in a user's operator, say, which must not end the run
        return replace(outcome, status="failed", message=_described(error), call=repr(call))


def _fillings(call: Call) -> Sequence[str]:
    open_sizes = [int(np.prod(x.data.shape)) for x in call.operands if x.data.special and not x.quantized]
    if not any(open_sizes):
        return values.FILLINGS[:1]
    if call.size > trials.LARGE:
        return values.LARGE_FILLINGS
    return (*values.FILLINGS, *["special"] * min(_SPECIAL_ELEMENTS // max(open_sizes), _MOST_SPECIAL_ROUNDS - 1))


def _described(error: Exception) -> str:
    place = traceback.extract_tb(error.__traceback__)[-1]
    where = "" if isinstance(error, Error) else f" (in {place.name}, {place.filename}:{place.lineno})"
    return f"it raised {type(error).__name__}: {error}{where}"


def _reject(subject: Subject, call: Call, wanted: type[Error]) -> str:
    try:
        subject.call(call)
    except wanted:
        return ""
    except Unsupported:
        raise
    except Exception as error:
        return f"{_described(error)}, and should raise {wanted.__name__}"
    return f"it accepted arguments for which it should raise {wanted.__name__}"


def _shrunk(subject: Subject, call: Call, found: Finding) -> tuple[Call, Finding]:
    def fails(smaller: Call) -> Finding | None:
        try:
            subject.variants(smaller, resized=True)  # another library may abort on what the operator refuses
            again = _attempt(subject, smaller, thorough=False)
        except Exception:
            return None
        return again if again.fault and (again.worst is None) == (found.worst is None) else None

    return shrink(call, found, fails)


def _attempt(subject: Subject, call: Call, thorough: bool) -> Finding:
    try:
        expectation = Expectation(call)
    except Exception as error:
        raise _NoReference(f"the reference failed: {_described(error)}") from None
    try:
        runs = subject.run(call, thorough)
        first = next(runs)
        found = _judged(subject, call, expectation, first)
        if found.fault:
            return found
        for later in runs:
            if where := _first_difference(first, later, payloads=True):
                return Finding(f"the same call gave other bits {where}: it races, or leaves or reads unwritten memory")
        return _against_unfused(subject, call, expectation, first) or found if call.fused else found
    except Fault as fault:
        return Finding(str(fault))


def _judged(subject: Subject, call: Call, expectation: Expectation, results: list[Result]) -> Finding:
    if call.fused and call.accuracy.copies:  # the arithmetic around it need not keep a NaN's payload
        results = [_with_payloads(result, wanted) for result, wanted in zip(results, expectation.results)]
    may_flush = subject.may_flush and (call.fused or not call.accuracy.copies)
    verdicts = expectation.judge(results, may_flush)
    if may_flush and any(verdict.wrong.any() for verdict in verdicts):
        flushed = Expectation(call, flushed=True).judge(results, may_flush)
        verdicts = [_excused(verdict, ~other.wrong) for verdict, other in zip(verdicts, flushed)]
    explained = ""
    for difference in subject.differences(call):
        with np.errstate(all="ignore"):
            where = difference.where(*expectation.args, **expectation.kwargs)
        remaining = [_differing(verdict, where) for verdict in verdicts]
        if any((old.wrong & where).any() or old.failed > new.failed for old, new in zip(verdicts, remaining)):
            verdicts = remaining
            explained = difference.text
    for number, verdict in enumerate(verdicts):
        if verdict.failed:
            return Finding(f"{_complaint(verdict)} (the bound: {call.accuracy.text})", verdict.worst(number))
    shares = (max(float(verdict.share.max(initial=0)), verdict.norm_share) for verdict in verdicts)
    return Finding(share=max(shares, default=0), difference=explained)


def _complaint(verdict: Verdict) -> str:
    if count := int(verdict.wrong.sum()):
        return f"{count:,} of {verdict.wrong.size:,} elements are wrong"
    return (
        f"the norm of the errors of {verdict.wrong.size:,} elements is {verdict.norm_share:.3g} times what is allowed"
    )


def _differing(verdict: Verdict, where: np.ndarray) -> Verdict:
    """The verdict without the elements that another library defines otherwise."""
    norm = verdict.norm and verdict.norm.without(np.broadcast_to(where, verdict.wrong.shape).reshape(-1))
    return _excused(verdict, where)._replace(norm=norm)


def _excused(verdict: Verdict, where: np.ndarray) -> Verdict:
    excused = verdict.wrong & where
    return verdict._replace(wrong=verdict.wrong & ~excused, share=np.where(excused.reshape(-1), 0, verdict.share))


def _with_payloads(result: Result, wanted: np.ndarray) -> Result:
    if not values.is_float(result.dtype) or wanted.dtype.kind not in "iu" or wanted.shape != result.stored.shape:
        return result
    wanted = wanted.astype(values.bits(result.stored).dtype).view(result.stored.dtype)
    both = np.isnan(values.decode(wanted, result.dtype)) & np.isnan(values.decode(result.stored, result.dtype))
    return Result(np.where(both, wanted, result.stored), result.dtype)


def _against_unfused(subject: Subject, call: Call, expectation: Expectation, fused: list[Result]) -> Finding | None:
    """Fusion may change the order of a sum, within the bound. Where there is no sum it must change nothing."""
    alone = replace(call, fused=False)
    unfused = next(subject.run(alone, thorough=False))
    if (found := _judged(subject, alone, expectation, unfused)).fault:
        return found._replace(fault=f"unfused, {found.fault}")
    only_maps = all(name.startswith("map.") for name in subject.variants(call) | subject.variants(alone))
    if only_maps and not subject.may_flush and (where := _first_difference(fused, unfused, payloads=False)):
        return Finding(f"fused and unfused results differ {where}")
    return None


def _first_difference(ours: list[Result], theirs: list[Result], payloads: bool) -> str:
    if [(x.dtype, x.stored.shape) for x in ours] != [(x.dtype, x.stored.shape) for x in theirs]:
        return "in dtype or shape"
    for a, b in zip(ours, theirs):
        differs = values.bits(a.stored) != values.bits(b.stored)
        if not payloads and values.is_float(a.dtype):
            differs &= ~(np.isnan(values.decode(a.stored, a.dtype)) & np.isnan(values.decode(b.stored, b.dtype)))
        if differs.any():
            return f"at {np.argwhere(differs)[0].tolist()}"
    return ""
