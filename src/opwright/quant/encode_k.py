"""Quantises float32 values to one super-block of a K-quant, searching for each group's scale and minimum.

The block's f16 factors are fixed first, so that every group has small factors which clip nothing. The search then
tries the integers near those, by the squared error after dequantisation. A trial is rejected if any element's error is
over one step of the first trial, which bounds the worst error. Each vector lane works on one group, and on a GPU the
groups are spread over eight threads.
"""

from collections.abc import Callable, Iterator, Sequence
from math import inf
from typing import NamedTuple

from opwright import ir
from opwright.ir import Capabilities, Int, Value
from opwright.ir.math.bits import magnitude_bits
from opwright.quant.encode import Read, Write, inverse, limited
from opwright.quant.formats import Q4_K, Q5_K, Q6_K, UNIT, Format


def threads_per_block(capabilities: Capabilities) -> int:
    """The neighbouring threads that must encode a block together. On a GPU each holds 32 elements in registers."""
    return 1 if capabilities.is_cpu else 8


def _thread_in_block() -> Value:
    return ir.thread_id() % threads_per_block(ir.capabilities())


def _share(count: int) -> tuple[Value, int]:
    """The first of this thread's share of some items, and how many it has."""
    each = count // threads_per_block(ir.capabilities())
    return _thread_in_block() * each, each


def _block_maximum(x: Value) -> Value:
    own = ir.reduce_lanes(x, ir.maximum)
    return ir.reduce_lane_group([own], lambda a, b: [ir.maximum(a[0], b[0])], threads_per_block(ir.capabilities()))[0]


def _by_group(x: Value) -> Callable[[Int], Value]:
    """Make every group's value known to all the block's threads."""
    array = (ir.private if ir.capabilities().is_cpu else ir.shared)(x.dtype, ir.group_size() * x.lanes)
    array.store(ir.thread_id() * x.lanes, x)
    ir.barrier()
    return lambda group: array[(ir.thread_id() - _thread_in_block()) * x.lanes + group]


class _Errors(NamedTuple):
    squared: Value
    worst: Value
    mean: Value


class _Groups:
    """A thread's groups, kept so that one vector holds an element of each."""

    def __init__(self, form: Format, read: Read) -> None:
        self.form = form
        self.first, self.count = _share(form.block // form.group)
        self._elements = self._keep(read)
        low, high, largest = (ir.Variable(first, self.count) for first in (inf, -inf, 0))
        for x in self._elements():
            low.value, high.value = ir.minimum(x, low.value), ir.maximum(x, high.value)
            largest.value = ir.maximum(magnitude_bits(x), largest.value)
        self.low = low.value
        self.high = high.value
        #: NaN if any element is.
        self.largest = ir.bitcast(_block_maximum(largest.value), ir.f32)

    def _keep(self, read: Read) -> Callable[[], Iterator[Value]]:
        size = self.form.group
        count = self.count
        if not ir.capabilities().is_cpu:
            whole = read(ir.ramp(self.first * size, count * size))
            return lambda: (ir.shuffle(whole, range(i, whole.lanes, size)) for i in range(size))
        kept = ir.private(ir.f32, count * size)
        for i in ir.loop(size):
            kept.store(i * count, read(ir.ramp(0, count) * size + i))
        return lambda: (kept.load(i * count, count) for i in ir.loop(size, unroll=4))

    def errors(self, step: Value, minimum: Value | None = None) -> _Errors:
        squared, worst, total = (ir.Variable(0.0, self.count) for _ in range(3))
        per_step = inverse(step)
        for element in self._elements():
            x = element if minimum is None else element + minimum
            error = ir.mad(_level(self.form, x, per_step), step, -x)
            squared.value, total.value = ir.mad(error, error, squared.value), total.value + error
            worst.value = ir.maximum(abs(error), worst.value)
        return _Errors(squared.value, worst.value, total.value * (1 / self.form.group))


class _Best:
    """For each group, the factors with the least squared error so far."""

    def __init__(self, factors: Sequence[Value], errors: _Errors, allowed: Value) -> None:
        self.factors = [ir.Variable(factor) for factor in factors]
        self._squared = ir.Variable(errors.squared)
        self._allowed = allowed

    def offer(self, factors: Sequence[Value], errors: _Errors) -> None:
        better = (errors.squared < self._squared.value) & (errors.worst <= self._allowed)
        for kept, new in zip((*self.factors, self._squared), (*factors, errors.squared)):
            kept.value = ir.where(better, new, kept.value)


def _level(form: Format, x: Value, per_step: Value) -> Value:
    return ir.rint(limited(x * per_step, -form.zero, form.top - form.zero))


def _stored_factor(write: Write, at: int, least: Value) -> Value:
    """Store a factor as an f16, rounded up, and return the rounded value."""
    half = ir.cast(least * (1 + 2.0**-11) + 2.0**-25, ir.f16)
    with ir.when(_thread_in_block() == 0):
        write(at, half)
    return ir.cast(half, ir.f32)


def _with_minimums(form: Format, read: Read, write: Write) -> Callable[[Int], Value]:
    """Store the factors, and return what gives this thread's share of a group's codes."""
    groups = _Groups(form, read)
    below_zero = ir.maximum(-groups.low, 0.0)
    dmin = _stored_factor(write, 2, _block_maximum(below_zero) * (1 / 63))
    first_minimum = limited(ir.ceil(below_zero * inverse(dmin)), 0, 63)
    span = groups.high + first_minimum * dmin
    widest = ir.where(groups.largest < inf, _block_maximum(span), groups.largest)
    d = _stored_factor(write, 0, widest * (1 / (form.top * 63)))
    first = limited(ir.ceil(span * inverse(d) * (1 / form.top)), 0, 63)
    best = _Best((first, first_minimum), groups.errors(first * d, first_minimum * dmin), first * d)
    for less in ir.loop(-1, 8):
        scale = limited(first - less, 0, 63)
        offset = ir.Variable((form.top * scale * d - groups.high + below_zero) * 0.5)  # centres the levels
        for _ in ir.loop(2):
            minimum = ir.rint(limited(offset.value * inverse(dmin), 0, 63))
            errors = groups.errors(scale * d, minimum * dmin)
            best.offer((scale, minimum), errors)
            offset.value = minimum * dmin + 2.0 * errors.mean  # overshoots, since codes that change undo a part
    scale, minimum = (factor.value for factor in best.factors)
    small = [_by_group(ir.cast(factor, ir.i32))(ir.ramp(0, 8)) for factor in (scale, minimum)]
    with ir.when(_thread_in_block() == 0):
        _write_six_bits(write, *small)
    per_step = _by_group(inverse(scale * d))
    offsets = _by_group(minimum * dmin)
    column, lanes = _share(UNIT)

    def codes(group: Int) -> Value:
        x = read(ir.ramp(group * UNIT + column, lanes))
        return ir.cast(_level(form, x + offsets(group), per_step(group)), ir.i32)

    return codes


def q4_k(read: Read, write: Write) -> None:
    codes = _with_minimums(Q4_K, read, write)
    column, _ = _share(UNIT)
    for pair in ir.loop(4):
        write(16 + UNIT * pair + column, codes(2 * pair) | (codes(2 * pair + 1) << 4))


def q5_k(read: Read, write: Write) -> None:
    codes = _with_minimums(Q5_K, read, write)
    column, lanes = _share(UNIT)
    fifth_bits = ir.Variable(0, lanes)
    for pair in ir.loop(4):
        low, high = codes(2 * pair), codes(2 * pair + 1)
        write(48 + UNIT * pair + column, (low & 0xF) | (high << 4))
        fifth_bits.value = fifth_bits.value | (((low >> 4) | (high >> 4 << 1)) << (2 * pair))
    write(16 + column, fifth_bits.value)


def _write_six_bits(write: Write, scales: Value, minimums: Value) -> None:
    late = [ir.shuffle(factors, range(4, 8)) for factors in (scales, minimums)]
    for which, factors in enumerate((scales, minimums)):
        write(4 + 4 * which, ir.shuffle(factors, range(4)) | (late[which] >> 4 << 6))
    write(12, (late[0] & 0xF) | (late[1] << 4))


def q6_k(read: Read, write: Write) -> None:
    groups = _Groups(Q6_K, read)
    d = _stored_factor(write, 208, groups.largest * (1 / (31 * 127)))
    sign = ir.where(groups.high > -groups.low, -1.0, 1.0)  # there is one more level on the negative side
    first = limited(ir.ceil(ir.maximum(groups.high, -groups.low) * inverse(d) * (1 / 31)), 0, 127)
    best = _Best((sign * first,), groups.errors(sign * first * d), first * d)
    for less in ir.loop(-4, 8):
        scale = sign * limited(first - less, 0, 127)
        best.offer((scale,), groups.errors(scale * d))
    scale = best.factors[0].value
    write(192 + groups.first, ir.cast(scale, ir.i32))
    per_step = _by_group(inverse(scale * d))
    size = Q6_K.group
    column, lanes = _share(Q6_K.group)

    def codes(group: Int) -> Value:
        return ir.cast(_level(Q6_K, read(ir.ramp(group * size + column, lanes)), per_step(group)), ir.i32) + Q6_K.zero

    for part in ir.loop(4):
        half = part // 2
        at = part % 2 * size + column
        quarters = [codes(8 * half + 2 * quarter + part % 2) for quarter in range(4)]
        for low in range(2):
            write(64 * half + 32 * low + at, (quarters[low] & 0xF) | (quarters[low + 2] << 4))
        write(128 + 32 * half + at, sum((x >> 4 << (2 * n) for n, x in enumerate(quarters)), ir.value_of(0)))
