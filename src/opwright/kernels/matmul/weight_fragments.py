"""Quantised weights as the A fragments of tensor cores: from global memory to registers, and dequantised there.

In an A fragment the four threads of a quad share two rows, and each holds every fourth pair of K. Here each loads and
dequantises a whole unit of 32 consecutive weights instead. `x` is laid out to match, which leaves the dot product as it
is.
"""

from collections.abc import Sequence

from opwright import ir
from opwright.ir import Capabilities, Int, Value
from opwright.ir.instructions import mad_f16x2, pick_bytes
from opwright.kernels.core.sources import Quantized
from opwright.kernels.matmul.operands import Matrix
from opwright.kernels.matmul.tile_loaders import CHUNK
from opwright.quant.formats import UNIT, Format
from opwright.quant.packing import Factors, Packing

#: The K that a warp takes in one step: a unit for each thread of a quad.
STEP_K = 4 * UNIT
#: A word of two f16 ones.
_ONES = 0x3C003C00
#: A byte under this one is the f16 `_BIAS + byte`.
_BIAS_BYTE = 0x64
_BIAS = 1024.0


class WeightLoader:
    """Loads this thread's unit of each of its rows into registers one step ahead."""

    def __init__(self, w: Matrix, rows: Sequence[Value], first_k: Int, stop: Int, stride: int) -> None:
        """`rows` has two for each fragment. The steps start at `first_k` and are `stride` apart."""
        assert isinstance(w.source, Quantized)
        self._packing = w.source.packing
        self._rows = [w.source.row(w.source.number(w.at(row))) for row in rows]
        self._last_unit = ir.assume(ir.minimum(stop // UNIT, self._packing.units) - 1, 0)
        self._stride = stride
        self._loaded = [[ir.Variable(word) for word in row.load(self._unit(first_k))] for row in self._rows]

    def _unit(self, k: Int) -> Value:
        """From `stop` on this is the last unit again, which must then meet zeros."""
        return ir.minimum(k // UNIT + ir.thread_id() % 4, self._last_unit)

    def advance(self, k: Int) -> list[list[Value]]:
        """Return each row's raw words for the step at `k`, and start to load the next."""
        loaded = [[word.value for word in words] for words in self._loaded]
        for registers, row in zip(self._loaded, self._rows):
            for register, word in zip(registers, row.load(self._unit(k + self._stride))):
                register.value = word
        return loaded

    def fragments(self, two_rows: Sequence[Sequence[Value]], chunk: int) -> list[Value]:
        """Dequantise one chunk of two rows, which makes two A fragments."""
        rows = [dequantize(self._packing, words, chunk * CHUNK) for words in two_rows]
        return [ir.pack([row[at + word] for word in range(2) for row in rows]) for at in (0, 2)]


def dequantize(packing: Packing, loaded: Sequence[Value], first: int) -> list[Value]:
    """The chunk of a loaded unit that starts at element `first`, as four words of two f16.

    A code becomes the mantissa of an f16, from which one instruction takes the bias and the zero point exactly. Another
    applies the scale. Each works on two weights.
    """
    form = packing.format
    factors = packing.factors(loaded)[first // form.group]
    words = packing.codes(loaded)[first // 4 : (first + CHUNK) // 4]
    if form.is_fp8:
        return [mad_f16x2(_from_fp8(pair), _twice(factors.scale), 0) for word in words for pair in _pairs(word, 0)]
    zero, rest = _whole_zero_point(form, factors)
    shift, scale, rest = (_twice(each) for each in (-_BIAS - zero, factors.scale, rest))
    biased = (pair for word in words for pair in _pairs(word, _BIAS_BYTE))
    return [mad_f16x2(mad_f16x2(pair, _ONES, shift), scale, rest) for pair in biased]


def crosses(capabilities: Capabilities) -> bool:
    """Whether each four elements along K go in the order 0, 2, 1, 3. A mask then makes a pair, with no byte picking."""
    return not capabilities.picks_bytes


def _pairs(word: Value, top: int) -> list[Value]:
    """Four codes as two words of two f16, whose high bytes are `top`."""
    if crosses(ir.capabilities()):
        return [(word >> by) & 0x00FF00FF | top * 0x01000100 for by in (0, 8)]
    return [pick_bytes(word, top, (at, 4, at + 1, 4)) for at in (0, 2)]


def _from_fp8(pair: Value) -> Value:
    """Two codes in the low bytes as two f16. Adding the sign bit to itself moves it to the top."""
    return (pair << 7) + ((pair << 7) & 0x40004000)


def _whole_zero_point(form: Format, factors: Factors) -> tuple[Value, Value]:
    """A whole `zero` and a `rest` with which a weight is `scale * (code - zero) + rest`.

    It is the code whose weight is nearest to 0. So the two terms never cancel, and rounding the scale and the rest to
    f16 leaves each weight a small relative error.
    """
    scale, minimum = factors
    if minimum is None:
        whole = round(form.zero)
        return ir.value_of(float(whole)), ir.value_of(0.0) if whole == form.zero else scale * (whole - form.zero)
    assert form.zero == 0
    ratio = ir.native("fmax", minimum * _rough_reciprocal(scale), 0.0)
    clamped = -ir.native("fmax", -ratio, -float(form.top))
    zero = (clamped + 2.0**23) - 2.0**23  # rounds to a whole number
    return zero, ir.mad(zero, scale, -minimum)


def _rough_reciprocal(x: Value) -> Value:
    """Within 0.3%: the bits are reflected, which negates the exponent, and one step of Newton's method follows."""
    guess = ir.bitcast(0x7EF311C7 - ir.bits_of(x), ir.f32)
    return guess * ir.mad(-x, guess, 2.0)


def _twice(x: Value) -> Value:
    return ir.bitcast(ir.splat(ir.cast(x, ir.f16), 2), ir.u32)
