"""Judges a result against the float64 reference, by its operator's element-wise and norm-wise bounds."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from opwright.check import values
from opwright.check.calls import Call, Fault, Operand, Result
from opwright.check.ulp.formats import FORMATS, Format
from opwright.compiler.signature import leaves
from opwright.ir import f64
from opwright.ops.definition import Array

_SINGLE = FORMATS["float32"]
_DOUBLE = Format(f64, 53, -1022)


class Element(NamedTuple):
    """The worst element of a result. The numbers are text, which keeps NaN and the sign of zero."""

    result: int
    position: tuple[int, ...]
    expected: str
    got: str
    #: In units of the result's type. None where that has no meaning.
    ulps: float | None


class NormWise(NamedTuple):
    """For each element, its error beyond its own rounding, and its allowance. Both are 0 where it is left out."""

    errors: Array
    allowances: Array

    @property
    def share(self) -> float:
        """The norm of the errors over its bound."""
        scale = max(self.errors.max(initial=0), self.allowances.max(initial=0))  # so that no square overflows
        if not self.errors.any():
            return 0.0
        with np.errstate(divide="ignore"):
            return float(np.linalg.norm(self.errors / scale) / np.linalg.norm(self.allowances / scale))

    def without(self, where: Array) -> "NormWise":
        return NormWise(np.where(where, 0.0, self.errors), np.where(where, 0.0, self.allowances))


class Verdict(NamedTuple):
    #: For each element, whether it is wrong, and its error over its bound.
    wrong: Array
    share: Array
    expected: Array
    got: Array
    dtype: str
    norm: NormWise | None = None

    @property
    def norm_share(self) -> float:
        return 0.0 if self.norm is None else self.norm.share

    @property
    def failed(self) -> bool:
        return bool(self.wrong.any()) or self.norm_share > 1

    def worst(self, result: int) -> Element:
        if self.norm is None or self.wrong.any():
            at = int(np.argmax(np.where(self.wrong.reshape(-1), np.nan_to_num(self.share, nan=np.inf) + 1, 0)))
        else:
            at = int(np.argmax(self.norm.errors))
        expected = self.expected[at : at + 1]
        got = self.got[at : at + 1]
        ulps = None
        position = tuple(map(int, np.unravel_index(at, self.wrong.shape)))
        texts = [_text(expected), _text(got)]
        if values.is_float(self.dtype) and got.dtype.kind == "u":
            reals = [values.decode(x.view(values.encode(0, self.dtype).dtype), self.dtype) for x in (expected, got)]
            texts = [f"{_text(real)} (bits {int(raw[0]):#x})" for real, raw in zip(reals, (expected, got))]
            expected, got = reals
        if values.is_float(self.dtype):
            with np.errstate(all="ignore"):
                error = float((np.abs(got - expected) / FORMATS.get(self.dtype, _DOUBLE).ulp(expected))[0])
            ulps = error if np.isfinite(error) else None
        return Element(result, position, texts[0], texts[1], ulps)


def _text(number: Array) -> str:
    return repr(number.item())


class Expectation:
    """What the reference says of a call. With `flushed`, subnormal inputs act as zero."""

    def __init__(self, call: Call, flushed: bool = False) -> None:
        self.accuracy = call.accuracy
        self._flushed = flushed
        self._allowances: dict[tuple[Callable[..., Any], int], list[Array]] = {}
        self.args, self.kwargs = call.arguments(self._argument)
        self.results = self._arrays(call.operator.definition.reference)

    def _argument(self, operand: Operand) -> Array:
        if self.accuracy.copies and values.is_float(operand.dtype):
            return np.array(values.bits(operand.elements))
        array = values.decode(operand.elements, operand.dtype)
        return _SINGLE.flush(array) if self._flushed and operand.dtype in ("float32", "bfloat16") else array

    def _arrays(self, function: Callable[..., Any], *before: Any) -> list[Array]:
        with np.errstate(all="ignore"):
            returned = function(*before, *self.args, **self.kwargs)
        return [np.asarray(item) for item in (leaves(returned) if isinstance(returned, tuple | list) else [returned])]

    def _allowance(self, function: Callable[..., Any] | None, number: int, precision: int) -> Array:
        """What the accuracy's `slack` or `norm` gives for each element of a result."""
        if function is None:
            return np.zeros(1)
        if (function, precision) not in self._allowances:
            self._allowances[function, precision] = self._arrays(function, 2.0**-precision)
        arrays = self._allowances[function, precision]
        array = np.broadcast_to(arrays[number if len(arrays) > 1 else 0], self.results[number].shape).reshape(-1)
        return np.where(np.isnan(array), 0.0, array)

    def judge(self, results: Sequence[Result], may_flush: bool = False) -> list[Verdict]:
        """With `may_flush`, a subnormal float32 or bfloat16 result may be zero."""
        found = [result.stored.shape for result in results]
        wanted = [array.shape for array in self.results]
        if found != wanted:
            raise Fault(f"it returned shapes {found}, and the reference {wanted}")
        with np.errstate(all="ignore"):
            return [self._judge(number, result, may_flush) for number, result in enumerate(results)]

    def _judge(self, number: int, result: Result, may_flush: bool) -> Verdict:
        expected = self.results[number].reshape(-1)
        got = result.stored.reshape(-1)
        dtype = result.dtype
        norm = None
        if values.is_float(dtype) and not (self.accuracy.copies and expected.dtype.kind in "iu"):
            expected = expected.astype(np.float64)
            got = values.decode(got, dtype)
            wrong, share = self._judge_reals(number, expected, got, dtype, may_flush)
            norm = self._judge_norm(number, expected, got, dtype, wrong)
        else:
            if values.is_float(dtype):
                got = values.bits(got)
                expected = expected.astype(got.dtype)
            elif dtype == "bool":
                got = values.bits(got)  # any byte but 0 and 1 is wrong
            wrong = got != expected
            if wrong.any():
                wrong &= np.isfinite(self._allowance(self.accuracy.slack, number, _SINGLE.precision))
            share = np.where(wrong, np.inf, 0.0)
        return Verdict(wrong.reshape(result.stored.shape), share, expected, got, dtype, norm)

    def _judge_norm(self, number: int, expected: Array, got: Array, dtype: str, wrong: Array) -> NormWise | None:
        """It leaves out what the element-wise bound settles: wrong, unspecified and non-finite elements."""
        if self.accuracy.norm is None:
            return None
        computed = _DOUBLE if dtype == "float64" else _SINGLE
        allowances = self._allowance(self.accuracy.norm, number, computed.precision)
        if np.isinf(allowances).all():
            return None
        rounding = self.accuracy.ulps * computed.ulp(expected) + computed.smallest_normal
        rounding = rounding + FORMATS.get(dtype, _DOUBLE).ulp(np.maximum(np.abs(got), np.abs(expected))) / 2
        errors = np.maximum(np.abs(got - expected) - rounding, 0)
        slack = self._allowance(self.accuracy.slack, number, computed.precision)
        return NormWise(errors, allowances).without(wrong | ~np.isfinite(errors + allowances + slack))

    def _judge_reals(
        self, number: int, expected: Array, got: Array, dtype: str, may_flush: bool
    ) -> tuple[Array, Array]:
        form = FORMATS.get(dtype)
        computed = _DOUBLE if dtype == "float64" else _SINGLE
        accuracy = self.accuracy
        rounded = expected if form is None else form.round(expected)
        right = ((got == rounded) & (np.signbit(got) == np.signbit(rounded))) | (np.isnan(got) & np.isnan(expected))
        if may_flush and dtype in ("float32", "bfloat16"):
            right |= (got == 0) & (np.abs(expected) < _SINGLE.smallest_normal)
        if right.all() or (accuracy.ulps == 0 and accuracy.slack is None):
            return ~right, np.where(right, 0.0, np.inf)
        slack = self._allowance(accuracy.slack, number, computed.precision)
        bound = accuracy.ulps * computed.ulp(expected) + slack
        if accuracy.slack is not None:  # an allowance cannot be finer than the numbers are
            bound = bound + (computed.smallest_normal if may_flush and computed is _SINGLE else computed.smallest)
        if form is not None:
            if form is not computed:
                bound = bound + form.ulp(np.minimum(np.abs(expected) + bound, form.overflow)) / 2
            got = np.clip(got, -form.overflow, form.overflow)
        error = np.abs(got - expected)
        close = (error <= bound) & np.isfinite(expected)
        if form is not None:  # an infinity stands for every number beyond it
            close |= (
                (np.abs(got) == form.overflow)
                & (np.sign(got) * expected + bound >= form.overflow)
                & np.isfinite(expected)
            )
        if accuracy.slack is None:  # without sums, a zero has one right sign
            close &= (got != 0) | (np.signbit(got) == np.signbit(expected))
        right |= np.isposinf(slack)
        share = np.where(right, 0.0, np.where(close, np.minimum(np.nan_to_num(error / bound), 1), error / bound))
        return ~(right | close), share
