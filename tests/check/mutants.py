"""Plants one fault at a time in a correct run of an operator, and finds the trial of the default sample that fails."""

from dataclasses import replace
from functools import cache
from math import prod
from typing import NamedTuple

import numpy as np

from opwright import backends
from opwright.check import trials, values
from opwright.check.calls import Refused, Result
from opwright.check.examine import examine
from opwright.check.judge import Expectation
from opwright.check.on_device import OnDevice
from opwright.check.report import Outcome
from opwright.check.runner import run_trials
from opwright.check.selection import Selection, find_operators
from opwright.check.support import built_in
from opwright.quant.formats import ALL_FORMATS

SCALE = 1 + 2.0**-10
BLOCK = 32
#: Whether a fault is active, given the number of elements in a call's largest input or result.
SIZES = {"small": lambda elements: elements <= 4096, "large": lambda elements: elements > 65536}
#: What a lost term counts as, where that is not zero.
NEUTRAL = {"all": 1, "prod": 1, "cumprod": 1}


def scaled(stored, dtype):
    """An integer has no small error, so the lowest bit of one is flipped."""
    if values.is_float(dtype):
        return values.encode(values.decode(stored, dtype) * SCALE, dtype)
    changed = stored.copy()
    changed.flat[stored.size // 2] ^= True
    return changed


def last_block_lost(stored, dtype, neutral=0):
    """The last 32 elements, or half of them all if that is fewer."""
    changed = stored.copy()
    changed.flat[-min(BLOCK, -(-stored.size // 2)) :] = values.encode(neutral, dtype)
    return changed


def shifted(stored, dtype):
    """Each element is the one before it, and the first is repeated."""
    flat = stored.reshape(-1)
    return np.concatenate([flat[:1], flat[:-1]]).reshape(stored.shape)


#: Each changes either a result or the largest input.
FAULTS = {
    "scaled result": scaled,
    "lost result block": last_block_lost,
    "shifted result": shifted,
    "lost input block": last_block_lost,
    "shifted input": shifted,
}


class Mutant(NamedTuple):
    fault: str
    size: str


class Mutated(OnDevice):
    """The CPU, with the fault that `mutant` names."""

    mutant = None

    def elements(self, call):
        shapes = [x.data.shape for x in call.operands] + [x.layout.shape for x in self._plan(call)._outputs]
        return max(map(prod, shapes), default=0)

    def run(self, call, thorough):
        fault = FAULTS[self.mutant.fault]
        if "input" in self.mutant.fault:
            yield next(super().run(self._misread(call, fault), False))
            return
        results = next(super().run(call, False))
        number = max(range(len(results)), key=lambda number: results[number].stored.size)
        if results[number].stored.size == 1 and fault is shifted:  # a single result can only be read from elsewhere
            results = next(super().run(self._misread(call, fault), False))
        elif results[number].stored.size:
            results[number] = Result(fault(results[number].stored, results[number].dtype), results[number].dtype)
        yield results

    def _misread(self, call, fault):
        """The call with the fault in its largest input. That is a quantised one only if there is no other."""
        filled = [x for x in call.operands if x.elements.size]
        target = max(filled, key=lambda x: (not x.quantized, x.elements.size), default=None)
        if target is None:
            return call
        if target.quantized:
            blocks = target.elements.view(f"V{ALL_FORMATS[target.dtype].bytes}")
            stored = (shifted(blocks, None) if fault is shifted else _zeroed_last(blocks)).view(np.uint8)
        elif fault is last_block_lost:
            stored = fault(target.elements, target.dtype, NEUTRAL.get(call.operator.__name__, 0))
        else:
            stored = fault(target.elements, target.dtype)
        return call.changed(lambda x: replace(x, stored=stored) if x is target else x)


def _zeroed_last(blocks):
    return np.concatenate([blocks.reshape(-1)[:-1], np.zeros(1, blocks.dtype)]).reshape(blocks.shape)


class _Planner:
    """Stands in for the workers of a run. It runs no kernel, and only learns which sizes are refused."""

    def __init__(self, subject, operators, seed):
        self.subject = subject
        self.operators = operators
        self.seed = seed

    def work(self, batches, survey):
        for trial in (trial for batch in batches for trial in batch):
            try:
                if trial.resized:
                    call = trials.call_of(self.operators[trial.operator], trial, self.seed)
                    self.subject.variants(call, True)
                    Expectation(call.filled("ordinary", np.random.default_rng(0)))
                yield Outcome(trial, "passed")
            except (Refused, ValueError, IndexError):
                yield None


@cache
def _whole_sample(seed):
    return Selection(seed).trials(find_operators(built_in()))


def default_sample(name, subject, seed):
    """The operator's trials in a check of all operators, without those that are added for variants of templates."""

    class Part(Selection):
        def trials(self, operators):
            return [trial for trial in _whole_sample(seed) if trial.operator == name and trial.size != "reject"]

    operators = find_operators([name])
    return [outcome.trial for outcome in run_trials(_Planner(subject, operators, seed), operators, Part(seed))]


def killers(name, seed=0):
    """For each mutant of an operator, the first trial that it fails, or None if it survives."""
    operator = find_operators([name])[name]
    subject = Mutated(backends.find_device("cpu"))
    calls = {trial: trials.call_of(operator, trial, seed) for trial in default_sample(name, subject, seed)}
    ordered = sorted(calls, key=lambda trial: (trial.dtype != "float32", calls[trial].size == 0, trial.fused))

    def kills(trial):
        if not SIZES[subject.mutant.size](subject.elements(calls[trial])):
            return False
        outcome = examine(subject, operator, trial, seed, shrinks=False)
        assert outcome.status == "passed" or outcome.worst, f"{trial.name} failed, but on no bound: {outcome.message}"
        return outcome.status == "failed"

    found = {}
    has_input = any(call.operands for call in calls.values())
    for mutant in (Mutant(fault, size) for fault in FAULTS for size in SIZES if has_input or "input" not in fault):
        subject.mutant = mutant
        found[mutant] = next(filter(kills, ordered), None)
    return found
