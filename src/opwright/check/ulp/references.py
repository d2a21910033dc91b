"""Float64 references for the functions that NumPy lacks or defines in another way.

The reference of a correctly rounded function is exact, or rounded to odd, which any later rounding forgives.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opwright.backends.builtin_math import Reals
from opwright.check.ulp.formats import Format


def add(a: Reals, b: Reals) -> Reals:
    total = a + b
    part = total - a
    lost = (a - (total - part)) + (b - part)
    inexact = np.abs(lost) > 0
    too_large = inexact & (np.signbit(lost) != np.signbit(total))
    odd: Reals = ((total.view(np.int64) - too_large) | inexact).view(np.float64)
    return odd


def fdim(a: Reals, b: Reals) -> Reals:
    return np.where(a <= b, 0.0, add(a, -b))


def round_away(x: Reals) -> Reals:
    return np.where(np.abs(x) < 2.0**24, np.trunc(x + np.copysign(0.5, x)), x)


def maxmag(a: Reals, b: Reals) -> Reals:
    return np.select([np.abs(a) > np.abs(b), np.abs(a) < np.abs(b)], [a, b], np.fmax(a, b))


def minmag(a: Reals, b: Reals) -> Reals:
    return np.select([np.abs(a) < np.abs(b), np.abs(a) > np.abs(b)], [a, b], np.fmin(a, b))


def remquo(x: Reals, y: Reals) -> tuple[Reals, Reals]:
    size = np.abs(y)
    part = np.fmod(np.abs(x), 128 * size)  # short enough that float64 divides it without a false tie
    quotient = np.rint(part / size)
    rest = np.where(quotient == 0, part, part - quotient * size) * np.copysign(1, x)
    return rest, np.where(np.isnan(rest), 0.0, quotient * np.copysign(1, x) * np.copysign(1, y))


def fract(form: Format, x: Reals) -> tuple[Reals, Reals]:
    fraction = np.minimum(add(x, -np.floor(x)), 1 - 2.0**-form.precision)
    return np.where(np.isinf(x) | (x == 0), np.copysign(0, x), fraction), np.floor(x)


def frexp(x: Reals) -> tuple[Reals, Reals]:
    mantissa, exponent = np.frexp(x)
    return mantissa, np.where(np.isfinite(x), exponent, 0.0)


def ldexp(x: Reals, n: Reals) -> Reals:
    return np.ldexp(x, np.clip(n, -500, 500).astype(np.int32))


def logb(x: Reals) -> Reals:
    return np.select([x == 0, np.isfinite(x)], [-np.inf, np.frexp(x)[1] - 1.0], np.abs(x))


def ilogb(x: Reals) -> Reals:
    return np.nan_to_num(logb(x), nan=2**31 - 1, posinf=2**31 - 1, neginf=-(2**31))


def nextafter(form: Format, x: Reals, toward: Reals) -> Reals:
    size = np.abs(x)
    away = (toward > x) == (x > 0)
    inward = np.where(np.isinf(x), form.largest, size - form.ulp(x))
    stepped = np.copysign(np.where(away, size + form.ulp(size * (1 + 2.0**-40)), inward), x)
    cases = [np.isnan(x) | np.isnan(toward), x == toward, x == 0]
    return np.select(cases, [np.nan, toward, np.copysign(form.smallest, toward)], stepped)


def sinpi(x: Reals) -> Reals:
    whole = np.rint(x)
    return np.where(x == whole, x * 0, np.sin(np.pi * (x - whole)) * (1 - 2 * np.mod(whole, 2)))


def cospi(x: Reals) -> Reals:
    part = np.mod(np.abs(x), 2)
    return np.where(part < 0.25, np.cos(np.pi * part), np.abs(sinpi(part + 0.5)) * np.sign(np.abs(part - 1) - 0.5))


def powr(x: Reals, y: Reals) -> Reals:
    undefined = (x < 0) | np.isnan(x) | np.isnan(y) | ((y == 0) & ((x == 0) | np.isinf(x))) | ((x == 1) & np.isinf(y))
    return np.where(undefined, np.nan, np.power(np.abs(x), y))


def rootn(x: Reals, n: Reals) -> Reals:
    odd = np.mod(n, 2) == 1
    size = np.power(np.abs(x), 1 / n)
    return np.select([n == 0, odd, x < 0], [np.nan, np.copysign(size, x), np.nan], size)


def each(function: Callable[[float], float]) -> Callable[[Reals], Any]:
    return lambda x: np.fromiter(map(function, x.tolist()), np.float64, len(x))


def tgamma(x: Reals) -> Reals:
    pole = (x <= 0) & (x == np.floor(x))
    values = each(math.gamma)(np.where(pole, 1.0, np.minimum(x, 170.0)))
    return np.select([x == 0, pole, x > 170], [np.copysign(np.inf, x), np.nan, np.inf], values)
