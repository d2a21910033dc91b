"""The discrete Fourier transform of any length, in O(n log n).

A length with small prime factors takes one Stockham pass, or a few if it does not fit in local memory. Any other is a
convolution with a chirp (Bluestein's algorithm), by transforms of a longer length that has small factors.

Signals are [outer, n, inner, parts], with one part if they are real and two if they are complex.
"""

from math import prod

from opwright import ir
from opwright.backends.device import Device
from opwright.compiler import primitives
from opwright.ir import DType, Value
from opwright.ir.types import arithmetic_type
from opwright.kernels import tuning
from opwright.kernels.core.launch import Planner, ceil_power
from opwright.kernels.core.sources import At, Source, Stored
from opwright.kernels.fft import fft_cpu, fft_gpu
from opwright.kernels.fft.butterflies import Complex, factors, root
from opwright.kernels.fft.problem import bound_pass
from opwright.sizes import same
from opwright.tensors.tensor import Tensor


def transform(x: Tensor, inverse: bool, scale: float, results: int, parts: int, dtype: DType) -> Tensor:
    """Gives [outer, results, inner, parts]: the first results, times `scale`. With one part, only the real one."""
    primes = factors(int(x.shape[1]))
    if primes is None:
        return _bluestein(x, inverse, scale, results, parts, dtype)
    outer, n, inner, _ = x.shape
    wide = arithmetic_type(dtype)
    lengths = _passes(primes, *_longest(x, wide))
    done = 1
    for length in lengths:
        rest = int(n) // (done * length)
        kept = results if len(lengths) == 1 else length
        shape = (outer, rest, kept, done * inner, parts if rest == 1 else 2)
        x = x.reshape(outer, length, rest * done * inner, x.shape[-1])
        operands = (x, primitives.number(scale if rest == 1 else 1.0, wide), (done, inverse))
        x = primitives.template(_plan, shape, *operands, dtype=dtype if rest == 1 else wide, once=[0])
        done *= length
    return x.reshape(outer, results if len(lengths) == 1 else n, inner, parts)[:, :results]


def _plan(planner: Planner, out: Stored, x: Source, scale: Source, options: tuple[int, bool]) -> None:
    family = fft_cpu if planner.capabilities.is_cpu else fft_gpu
    family.plan(planner, *bound_pass(planner, out, x, scale, *options), x.shape[0], x.shape[2])


def _longest(x: Tensor, dtype: DType) -> tuple[int, int]:
    """The longest transform of a single pass, and that of one pass among several."""
    if x.device.capabilities.is_cpu:
        return tuning.FFT_CPU_LENGTH, tuning.FFT_CPU_PASS_LENGTH
    capacity = fft_gpu.capacity(x.device.capabilities, dtype)
    strided = capacity // tuning.FFT_GPU_COLUMNS
    return capacity if same(x.shape[2], 1) else strided, strided


def _passes(primes: list[int], whole: int, longest: int) -> list[int]:
    """As few lengths as will do, of about one size."""
    lengths = [prod(primes)]
    while max(lengths) > (longest if len(lengths) > 1 else whole):
        lengths = [1] * (len(lengths) + 1)
        for prime in reversed(primes):
            lengths[lengths.index(min(lengths))] *= prime
    return sorted(lengths, key=lambda length: -(length & -length))  # so that later passes store whole vectors


def _chirp(at: At, n: tuple[int], size: tuple[int], sign: float, dtype: DType) -> Value:
    """exp(-i pi k^2 / n), where k is the distance from either end of a circle of `size`."""
    k = ir.cast(ir.assume(ir.minimum(at[1], size[0] - at[1]), 0), ir.i64)
    value = root(k * k % (2 * n[0]), 2 * n[0], dtype)
    return ir.where(k < n[0], Complex(value.real, value.imag * ir.cast(sign, dtype)).part(at[3]), 0)


def _product(at: At, x: Source, factor: Source) -> Value:
    """Of a signal, padded with zeros, and one number for each position."""
    outer, position, inner, part = at
    k = ir.minimum(position, x.shape[1] - 1)
    given = [ir.cast(x[outer, k, inner, each], factor.dtype) for each in (0, x.shape[3] - 1)]
    value = Complex(given[0], ir.where(x.shape[3] > 1, given[1], 0)) * Complex(factor[0, k, 0, 0], factor[0, k, 0, 1])
    return ir.where(position < x.shape[1], value.part(part), 0)


def _chirp_table(n: int, size: int, conjugate: bool, dtype: DType, device: Device) -> Tensor:
    operands = ((n,), (size,), -1.0 if conjugate else 1.0, dtype)
    return primitives.indexed(_chirp, (1, size, 1, 2), *operands, dtype=dtype, device=device)


def _bluestein(x: Tensor, inverse: bool, scale: float, results: int, parts: int, dtype: DType) -> Tensor:
    outer, n, inner, _ = x.shape
    n = int(n)
    wide = arithmetic_type(dtype)
    size = min(odd * ceil_power(-(-(2 * n - 1) // odd)) for odd in (1, 3, 5))
    chirp = _chirp_table(n, size, inverse, wide, x.device)
    response = transform(_chirp_table(n, size, not inverse, wide, x.device), False, 1 / size, size, 2, wide)
    shape = (outer, size, inner, 2)
    x = transform(primitives.indexed(_product, shape, x, chirp, dtype=wide), False, 1.0, size, 2, wide)
    x = transform(primitives.indexed(_product, shape, x, response, dtype=wide), True, scale, results, 2, wide)
    return primitives.indexed(_product, (outer, results, inner, parts), x, chirp, dtype=dtype)
