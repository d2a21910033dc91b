"""Complex arithmetic, roots of unity, and the transforms of a few values that are held in registers."""

import cmath
from collections.abc import Sequence
from dataclasses import dataclass

from opwright import ir
from opwright.ir import DType, Value, math

#: The primes that have a butterfly.
PRIMES = (2, 3, 5, 7, 11, 13)


@dataclass(frozen=True, eq=False)
class Complex:
    real: Value
    imag: Value

    def __add__(self, other: "Complex") -> "Complex":
        return Complex(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: "Complex") -> "Complex":
        return Complex(self.real - other.real, self.imag - other.imag)

    def __mul__(self, other: "Complex | complex") -> "Complex":
        real = ir.mad(self.real, other.real, -(self.imag * other.imag))
        return Complex(real, ir.mad(self.real, other.imag, self.imag * other.real))

    def scaled(self, factor: ir.Operand) -> "Complex":
        return Complex(self.real * factor, self.imag * factor)

    def plus_scaled(self, other: "Complex", factor: float) -> "Complex":
        return Complex(ir.mad(other.real, factor, self.real), ir.mad(other.imag, factor, self.imag))

    def times_minus_i(self) -> "Complex":
        return Complex(self.imag, -self.real)

    def part(self, number: Value) -> Value:
        return ir.where(number == 0, self.real, self.imag)


def root(k: Value, n: int, dtype: DType) -> Complex:
    """exp(-2 pi i k / n), for k from 0 to n. Whole quarter turns are taken off in integers, so no digits are lost."""
    k = ir.cast(k, ir.i32 if n < 1 << 28 else ir.i64)
    quarters = ir.cast(ir.rint(ir.cast(k, dtype) * (4 / n)), k.dtype)
    angle = ir.cast(4 * k - quarters * n, dtype) * (0.5 / n)
    cosine, sine = math.cospi(angle), math.sinpi(angle)
    odd = (quarters & 1) == 1
    real, imag = ir.where(odd, -sine, cosine), ir.where(odd, -cosine, -sine)
    opposite = (quarters & 2) == 2
    return Complex(ir.where(opposite, -real, real), ir.where(opposite, -imag, imag))


def butterfly(values: Sequence[Complex]) -> list[Complex]:
    """The transform of a power of two of values, or of an odd number."""
    n = len(values)
    if n % 2:
        return _odd(values)
    even, odd = butterfly(values[::2]), butterfly(values[1::2])
    for k in range(1, n // 2):
        odd[k] = odd[k].times_minus_i() if 4 * k == n else odd[k] * cmath.exp(-2j * cmath.pi * k / n)
    return [a + b for a, b in zip(even, odd)] + [a - b for a, b in zip(even, odd)]


def _odd(values: Sequence[Complex]) -> list[Complex]:
    """Terms j and n - j have conjugate roots, and so have results k and n - k, which saves three products in four."""
    n = len(values)
    half = range(1, n // 2 + 1)
    sums = [values[j] + values[n - j] for j in half]
    differences = [(values[j] - values[n - j]).times_minus_i() for j in half]
    results = [sum(sums, values[0])] * n
    for k in half:
        roots = [cmath.exp(2j * cmath.pi * (j * k % n) / n) for j in half]
        cosines, sines = values[0], differences[0].scaled(roots[0].imag)
        for term, each in zip(sums, roots):
            cosines = cosines.plus_scaled(term, each.real)
        for term, each in zip(differences[1:], roots[1:]):
            sines = sines.plus_scaled(term, each.imag)
        results[k], results[n - k] = cosines + sines, cosines - sines
    return results


def factors(n: int) -> list[int] | None:
    """The primes of a positive number from the least up, if each has a butterfly."""
    found = []
    for prime in PRIMES:
        while n % prime == 0:
            found.append(prime)
            n //= prime
    return found if n == 1 else None


def radices(n: int) -> list[int]:
    """The butterflies that make up a transform: as few as will do, of up to 16 values.

    With the odd ones first, the middle result meets no root of unity, and for a real signal is exactly real.
    """
    primes = factors(n) or []
    twos = primes.count(2)
    count = -(-twos // 4)
    return primes[twos:] + [1 << (twos + at) // count for at in range(count)] or [1]
