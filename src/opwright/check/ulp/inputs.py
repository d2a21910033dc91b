"""The operands that a function is tried on, in batches."""

import zlib
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

from opwright.backends.builtin_math import Reals
from opwright.check.ulp.formats import Format, Stored
from opwright.check.ulp.functions import Function
from opwright.ir import f16, f32

#: The most elements in a batch.
BATCH = 1 << 19
_SAMPLE = 1 << 17
#: Batches of random operands in a full run, where there are too many to try them all.
_FULL_SAMPLES = 512

#: Operands of fdim, as float16 bits, whose difference shows how it was rounded.
FDIM_VECTORS = ((0x365F, 0xDC63), (0xA4A3, 0xF0E9), (0x1904, 0x9AB7), (0x6800, 0x0001))

_INTEGERS = (0, 1, 2, 3, 4, 5, 10, 11, 24, 25, 126, 127, 128, 149, 150, 254, 277, 300, 2**24 + 1, 2**31 - 2, 2**31 - 1)


class Plan(NamedTuple):
    total: int
    #: Whether these are all the operands that there are.
    exhaustive: bool
    batches: Iterator[list[Stored]]


def plan(function: Function, form: Format, full: bool, seed: int) -> Plan:
    kinds = function.operands
    bits = len(kinds) * form.dtype.bits
    if "i" not in kinds and bits <= (32 if full else 16):
        return Plan(1 << bits, True, every_pattern(len(kinds), form, range(0, 1 << bits, min(BATCH, 1 << bits))))
    special = _special_combinations(kinds, form)
    samples = _FULL_SAMPLES if full else 1

    def batches() -> Iterator[list[Stored]]:
        yield special
        random = np.random.default_rng([seed, zlib.crc32(function.name.encode())])
        for _ in range(samples):
            with np.errstate(all="ignore"):
                batch = _sample(kinds, form, random)
            yield batch

    return Plan(len(special[0]) + samples * _SAMPLE, False, batches())


def every_pattern(operands: int, form: Format, starts: range) -> Iterator[list[Stored]]:
    """Consecutive bit patterns of the operands: one batch from each start."""
    counter = np.arange(min(BATCH, starts.step), dtype=np.uint32)
    for start in starts:
        words = counter + np.uint32(start)
        yield [(words >> 16 if at else words).astype(form.word, copy=False) for at in reversed(range(operands))]


def _with_neighbours(form: Format, values: list[float], reach: int) -> Stored:
    bits = form.encode(np.array(values + [-value for value in values])).astype(np.int64)
    return np.unique((bits[:, None] + np.arange(-reach, reach + 1)).astype(form.word))


@cache
def special_values(form: Format, operands: int) -> Stored:
    """Zeros, infinities, NaNs, the ends of each range, ties and turning points. Fewer for more operands."""
    values = [0.0, form.smallest_normal, 1.0, 1.5, np.inf]
    if operands < 3:
        values += [np.nan, form.smallest_normal / 2, form.overflow / 2, form.overflow**0.5, form.smallest_normal**0.5]
        values += [0.25, 0.5, 2.0, 2.5, 3.0, 10.0, 100.0, np.pi / 2, np.pi]
        values += [2.0 ** (form.precision - step) for step in (0, 1, 2)] + [2.0**-form.precision, 2.0**31]
    if operands > 1:
        return _with_neighbours(form, values, 1)
    ends = (form.overflow, 2 * form.overflow, form.smallest_normal, form.smallest, form.smallest / 2)
    values += [float(log(end)) for log in (np.log, np.log2, np.log10) for end in ends]
    values += [2.0**exponent for exponent in range(-149, 128)] + [step / 4 for step in range(200)]
    values += [turns * np.pi / 2 for turns in range(4096)]
    return _with_neighbours(form, values, 2)


def _special_combinations(kinds: str, form: Format) -> list[Stored]:
    integers = np.unique(np.array([*_INTEGERS, *(-n for n in _INTEGERS), -(2**31)], np.int32))
    axes = [special_values(form, len(kinds)) if kind == "f" else integers for kind in kinds]
    if kinds == "ff" and form.dtype is f16:
        axes = [np.union1d(axis, np.array(extra, axis.dtype)) for axis, extra in zip(axes, zip(*FDIM_VECTORS))]
    return [grid.ravel() for grid in np.meshgrid(*axes)]


def _sample(kinds: str, form: Format, random: np.random.Generator) -> list[Stored]:
    """Random bits, which are mostly huge or tiny; then moderate numbers; then related operands."""
    count = _SAMPLE // 4

    def bits(count: int) -> Reals:
        return form.decode(random.integers(0, 1 << form.dtype.bits, count, form.word))

    def moderate() -> Reals:
        return random.normal(size=count) * 2.0 ** random.uniform(-3, 7, count)

    near_one = 1 + random.normal(size=count // 2) * 2.0 ** random.uniform(-form.precision, 0, count // 2)
    related = form.round(np.concatenate([near_one, np.abs(bits(count // 2))]))
    first = np.concatenate([bits(2 * count), form.round(moderate()), related])
    # With these exponents a power is neither 0 nor infinite.
    exponents = random.uniform(form.min_exponent - form.precision, 2 - form.min_exponent, count) / np.log2(related)
    if kinds == "f":
        wide = random.uniform(-1, 1, count) * 2.0 ** random.integers(0, 20, count)
        return [form.encode(np.concatenate([first[: 3 * count], near_one, wide[::2]]))]
    if kinds == "fi":
        parts = [random.integers(-(2**31), 2**31, count), random.integers(-300, 300, count), moderate() / 4, exponents]
        integers = np.clip(np.nan_to_num(np.concatenate(parts)), -(2**31), 2**31 - 1)
        return [form.encode(first), integers.astype(np.int32)]
    second = form.round(np.concatenate([bits(count), first[count : 2 * count] * moderate(), moderate(), exponents]))
    if kinds == "ff":
        return [form.encode(first), form.encode(second)]
    reach = 2 * form.precision + 4 if form.dtype is f32 else 3 * form.precision + 8
    scales = np.where(random.random(_SAMPLE) < 0.3, 1, 2.0 ** random.integers(-reach, reach, _SAMPLE))
    third = np.where(
        random.random(_SAMPLE) < 0.2, bits(_SAMPLE), first * second * scales * random.choice([-1, 1], _SAMPLE)
    )
    return [form.encode(first), form.encode(second), form.encode(third)]
