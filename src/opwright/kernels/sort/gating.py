"""Top-k gating for a mixture of experts: scores, the choice of experts and their weights, in one launch.

A workgroup takes a token, and a thread an expert. An expert's rank is the number of keys that come before its own,
which it counts in shared memory. That is quadratic, but no thread waits for another's result. Among many experts the
best of each short run are found first, and only those are ranked against each other.
"""

from collections.abc import Callable, Iterator
from math import inf
from typing import NamedTuple

from opwright import ir
from opwright.ir import Array, Int, Value, math
from opwright.kernels.core import sources
from opwright.kernels.core.binding import bind_operands
from opwright.kernels.core.launch import Arguments, Planner, ceil_div, ceil_power
from opwright.kernels.core.sources import Source, Stored
from opwright.kernels.reduce.row import Row, RowTiling
from opwright.kernels.sort.keys import ordinal_of

#: Their scores and keys fit the shared memory of any device.
MAX_EXPERTS = 1024
#: Keeps a sum of sigmoids that have all underflowed from giving NaN.
_TINY_SUM = 1e-20
#: The experts in a run.
_RUN = 32


class Gating(NamedTuple):
    k: int
    sigmoid: bool
    normalize: bool
    groups: int
    kept_groups: int


def plan(planner: Planner, out: Stored, logits: Source, bias: Source | None, scale: float, rule: Gating) -> None:
    """`out` is [2, tokens, k]: the bits of the weights, and the ids."""
    tokens, experts = logits.shape
    operands = (out, logits, bias, scale)
    arguments = Arguments(planner.capabilities, largest_offset=sources.largest_offset(*operands))
    size = 1 if planner.capabilities.is_cpu else planner.group_size(max(32, ceil_power(int(experts))))
    spec = (*bind_operands(operands, arguments), rule, int(experts))
    planner.launch("sort", _kernel, spec, arguments, tokens, size)


def _shared_out(count: int) -> Iterator[Value]:
    """This thread's share of so many items."""
    for first in ir.loop(0, count, ir.group_size()):
        with ir.when(first + ir.thread_id() < count):
            yield ir.minimum(first + ir.thread_id(), count - 1)


class _Keys:
    """Scores in shared memory, as integers of which the best is the least."""

    def __init__(self, count: int, multiple: int = 1) -> None:
        self._lanes = max(4, ir.capabilities().vector_lanes)
        multiple = max(multiple, self._lanes)
        self._padded = ceil_div(count, multiple) * multiple
        self.array = ir.shared(ir.u32, self._padded)
        for at in _shared_out(self._padded - count) if self._padded > count else ():
            self.array[count + at] = ir.u32.max

    def put(self, at: Value, score: Value) -> None:
        """The largest key is left for padding and for what is ruled out, which come even after NaN."""
        self.array[at] = ir.minimum(ordinal_of(score, descending=True), ir.cast(ir.u32.max - 1, ir.u32))

    def rank(self, at: Value, in_run: bool = False) -> Value:
        """Among all the keys, or those of its run. Of equal keys the first comes first."""
        own = self.array[at]
        before = ir.Variable(0, self._lanes)
        for offset in ir.loop(0, _RUN if in_run else self._padded, self._lanes, unroll=8):
            first = offset + (at // _RUN * _RUN if in_run else 0)
            keys = self.array.load(first, self._lanes)
            before.value += ir.cast((keys < own) | ((keys == own) & (ir.ramp(first, self._lanes) < at)), ir.i32)
        return ir.assume(ir.reduce_lanes(before.value, Value.__add__), 0)


def _kernel(out: Stored, logits: Source, bias: Source | None, scale: Value, rule: Gating, experts: int) -> None:
    token = ir.group_id()
    values = ir.shared(ir.f32, experts)
    for expert in _shared_out(experts):
        values[expert] = ir.cast(logits[token, expert], ir.f32)
    by_logit = bias is None and rule.kept_groups == rule.groups  # a score rises with its logit
    if by_logit and (rule.sigmoid or rule.normalize):
        chosen = _choose(experts, rule, lambda expert: values[expert])
        score = _scorer(values, chosen[0] if not rule.sigmoid else None, experts, rule)
    else:
        score = _scorer(values, None, experts, rule)

        def merit(expert: Value) -> Value:
            if by_logit:
                return values[expert]
            return score(expert) if bias is None else score(expert) + ir.cast(bias[expert], ir.f32)

        chosen = _choose(experts, rule, merit)
    for rank in _shared_out(rule.k):
        out[1, token, rank] = chosen[rank]
    weights = ir.shared(ir.f32, rule.k)
    for rank in _shared_out(rule.k):
        weights[rank] = score(chosen[rank])
    ir.barrier()
    for rank in _shared_out(rule.k):
        total = ir.sum_over(rule.k, lambda each: weights[each]) + _TINY_SUM if rule.normalize else 1.0
        out[0, token, rank] = ir.bitcast(weights[rank] / total * scale, ir.i32)


def _scorer(logits: Array, best: Value | None, experts: int, rule: Gating) -> Callable[[Value], Value]:
    """What gives an expert's score. Given the `best` expert, a softmax is left without its denominator."""
    if rule.sigmoid:
        return lambda expert: 1.0 / (1.0 + math.exp(-logits[expert]))
    if best is not None:
        return lambda expert: math.exp(logits[expert] - logits[best])
    ir.barrier()
    row = Row((), experts, RowTiling(ir.group_size(), 1))
    largest = row.max(lambda at: logits[at[0]])
    total = row.sum(lambda at: math.exp(logits[at[0]] - largest))
    return lambda expert: math.exp(logits[expert] - largest) / total


def _choose(experts: int, rule: Gating, merit: Callable[[Value], Value]) -> Array:
    """The k experts of the most merit, the best first."""
    in_runs = experts > 2 * _RUN and 2 * rule.k <= _RUN
    keys = _Keys(experts, _RUN if in_runs else 1)
    merits = ir.shared(ir.f32, experts) if rule.kept_groups < rule.groups else None
    for expert in _shared_out(experts):
        keys.put(expert, value := merit(expert))
        if merits is not None:
            merits[expert] = value
    ir.barrier()
    if merits is not None:
        _rule_out_groups(keys, merits, experts // rule.groups, rule)
    count, ids = experts, None
    if in_runs:
        runs = ceil_div(experts, _RUN)
        count = runs * rule.k
        keys, ids = _best_of_runs(keys, runs, rule.k)
    chosen = ir.shared(ir.i32, rule.k)
    for at in _shared_out(count):
        with ir.when((rank := keys.rank(at)) < rule.k):
            chosen[rank] = at if ids is None else ids[at]
    ir.barrier()
    return chosen


def _best_of_runs(keys: _Keys, runs: int, k: int) -> tuple[_Keys, Array]:
    """The keys and the ids of each run's k best. Equal keys stay in order."""
    best = _Keys(runs * k)
    ids = ir.shared(ir.i32, runs * k)
    for expert in _shared_out(runs * _RUN):
        with ir.when((rank := keys.rank(expert, in_run=True)) < k):
            best.array[expert // _RUN * k + rank] = keys.array[expert]
            ids[expert // _RUN * k + rank] = expert
    ir.barrier()
    return best, ids


def _rule_out_groups(keys: _Keys, merits: Array, size: int, rule: Gating) -> None:
    group_keys = _Keys(rule.groups)
    for group in _shared_out(rule.groups):
        group_keys.put(group, _sum_of_best_two(merits, group * size, size))
    ir.barrier()
    for expert in _shared_out(rule.groups * size):
        with ir.when(group_keys.rank(expert // size) >= rule.kept_groups):
            keys.array[expert] = ir.u32.max
    ir.barrier()


def _sum_of_best_two(merits: Array, first: Int, size: int) -> Value:
    best = ir.Variable(merits[first])
    second = ir.Variable(-inf if size > 1 else 0.0)
    for at in ir.loop(1, size, unroll=8) if size > 1 else ():
        second.value = ir.maximum(second.value, ir.minimum(best.value, merits[first + at]))
        best.value = ir.maximum(best.value, merits[first + at])
    return best.value + second.value
