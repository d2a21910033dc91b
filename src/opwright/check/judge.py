"""Judges each element of a result against the float64 reference, by its operator's bound."""

from collections.abc import Callable, Sequence
from functools import cached_property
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


class Verdict(NamedTuple):
    #: For each element, whether it is wrong, and its error over its bound.
    wrong: Array
    share: Array
    expected: Array
    got: Array
    dtype: str

    def worst(self, result: int) -> Element:
        at = int(np.argmax(np.where(self.wrong.reshape(-1), np.nan_to_num(self.share, nan=np.inf) + 1, 0)))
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

    @cached_property
    def _slacks(self) -> dict[int, list[Array]]:
        return {}

    def _slack(self, number: int, precision: int) -> Array:
        shape = self.results[number].shape
        if self.accuracy.slack is None:
            return np.zeros(1)
        if precision not in self._slacks:
            self._slacks[precision] = self._arrays(self.accuracy.slack, 2.0**-precision)
        slacks = self._slacks[precision]
        slack = np.broadcast_to(slacks[number if len(slacks) > 1 else 0], shape).reshape(-1)
        return np.where(np.isnan(slack), 0.0, slack)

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
        if values.is_float(dtype) and not (self.accuracy.copies and expected.dtype.kind in "iu"):
            expected = expected.astype(np.float64)
            got = values.decode(got, dtype)
            wrong, share = self._judge_reals(number, expected, got, dtype, may_flush)
        else:
            if values.is_float(dtype):
                got = values.bits(got)
                expected = expected.astype(got.dtype)
            elif dtype == "bool":
                got = values.bits(got)  # any byte but 0 and 1 is wrong
            wrong = got != expected
            if wrong.any():
                wrong &= np.isfinite(self._slack(number, _SINGLE.precision))
            share = np.where(wrong, np.inf, 0.0)
        return Verdict(wrong.reshape(result.stored.shape), share, expected, got, dtype)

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
        slack = self._slack(number, computed.precision)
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
