"""The record of an operator: its function, and all that is needed to check it on any device."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, ParamSpec, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from opwright.errors import ArgumentError, ArgumentTypeError, Error
from opwright.ops import NAMES
from opwright.runtime.compiled import Eager
from opwright.tensors.dtypes import any_dtype

_P = ParamSpec("_P")
_R = TypeVar("_R")
Array = NDArray[Any]
#: A string, since importing numpy.random is slow.
Random: TypeAlias = "np.random.Generator"

FLOATS = ("float32", "float16", "bfloat16", "float64")
INTEGERS = ("int32", "int64", "int16", "int8", "uint8", "uint16", "uint32", "uint64")
NUMBERS = (*FLOATS, *INTEGERS)
PLAIN = (*NUMBERS, "bool")
#: Enough for an operator that only moves elements.
EVERY_WIDTH = (*FLOATS, "int32", "int8")


@dataclass(frozen=True)
class Fast:
    """What the "fast" precision mode adds to an operator's bounds."""

    text: str
    #: `slack(dtypes, *args, **kwargs)` is the added allowance, given the names of the tensors' dtypes in order.
    slack: Callable[..., Any]
    #: The same for the norm-wise bound. Without it, `slack` is added there too.
    norm: Callable[..., Any] | None = None


@dataclass(frozen=True)
class Accuracy:
    """How far each float element may lie from the reference. Integer and bool results must equal it.

    The bound is `ulps` units in the last place of the type that is computed in (float32, or float64 for float64),
    plus `slack`, plus half a unit of the result's type if that is narrower. With neither, a result must be the
    correctly rounded reference, with its sign of zero.

    `norm` bounds all the errors together. That is far tighter for long sums, whose rounding errors mostly cancel.
    """

    #: The bound in words, for the docs.
    text: str
    ulps: float = 0
    #: `slack(eps, *args, **kwargs)` is an absolute allowance for each element, given the reference's arguments
    #: and the unit roundoff of the type that is computed in. Where it is infinite, the element is unspecified.
    slack: Callable[..., Any] | None = None
    #: The result copies bits, NaN payloads and subnormals included. The reference is given the raw bits as integers.
    copies: bool = False
    #: `norm(eps, *args, **kwargs)` is a second allowance for each element. Any one error may exceed it, but the 2-norm
    #: of a result's errors may not exceed the 2-norm of these allowances. An infinite one leaves its element out.
    norm: Callable[..., Any] | None = None
    #: An operator without it runs in the "accurate" mode, whatever its caller's is.
    fast: Fast | None = None

    def in_fast_mode(self, dtypes: Sequence[str]) -> "Accuracy":
        if (fast := self.fast) is None:
            return self

        def plus(own: Callable[..., Any], added: Callable[..., Any]) -> Callable[..., Any]:
            def both(eps: float, *args: Any, **kwargs: Any) -> Any:
                first, second = own(eps, *args, **kwargs), added(dtypes, *args, **kwargs)
                return tuple(map(np.add, first, second)) if isinstance(first, tuple) else first + second

            return both

        slack = plus(self.slack or (lambda *args, **kwargs: 0.0), fast.slack)
        norm = self.norm and plus(self.norm, fast.norm or fast.slack)
        return Accuracy(f"{self.text}. In the fast mode, {fast.text}", self.ulps, slack, norm=norm)


COPY = Accuracy("bit-exact", copies=True)
EXACT = Accuracy("correctly rounded")


def ulps(count: float) -> Accuracy:
    return Accuracy(f"{count:g} ULP", count)


def float_limits(eps: float) -> "np.finfo[Any]":
    """The limits of the type that is computed in, for a `slack`, which is given only its unit roundoff."""
    return np.finfo(np.float32 if eps > 2.0**-30 else np.float64)


def underflow(eps: float) -> float:
    """What an exponential may lose where it is subnormal and counts as zero: 2^-125 in float32."""
    return 2 * float(float_limits(eps).tiny)


class Dequantized(np.ndarray[Any, Any]):
    """How a reference sees a quantised argument: as its decoded values, in an array of this class."""


@dataclass(frozen=True)
class Data:
    """A tensor argument of a case, which the runner fills in."""

    shape: tuple[int, ...]
    #: None stands for each of the operator's `dtypes` in turn. A quantised dtype gets random blocks.
    dtype: str | None = None
    #: `values(rng, shape)` gives its elements, or its stored bytes if it is quantised. Without it they are random,
    #: and the runner also tries special values such as NaN and the extremes, unless `special` is off.
    values: Callable[[Random, tuple[int, ...]], Any] | None = None
    special: bool = True
    #: It is passed as a `State`. The reference gets its first value.
    state: bool = False
    #: The range of its elements. They are then independent, as without `values`, so the runner may repeat or add some.
    within: tuple[float, float] | None = None


def data(
    *shape: int,
    dtype: str | None = None,
    within: tuple[float, float] | None = None,
    values: Callable[[Random, tuple[int, ...]], Any] | None = None,
    special: bool = True,
    state: bool = False,
) -> Data:
    """A tensor of this shape. `within` draws uniformly from low up to, but not including, high."""
    if within is not None:
        low, high = within
        whole = dtype in INTEGERS

        def values(rng: Random, shape: tuple[int, ...]) -> Any:
            return rng.integers(int(low), int(high), shape) if whole else rng.uniform(low, high, shape)

    return Data(shape, dtype, values, special and values is None, state, within)


def ordinary(*shape: int, dtype: str | None = None) -> Data:
    """A tensor of random elements, in which the runner tries no special values."""
    return data(*shape, dtype=dtype, special=False)


def literal(elements: Any, dtype: str | None = None) -> Data:
    """A tensor with these elements."""
    return Data(np.shape(elements), dtype, lambda rng, shape: np.array(elements), special=False)


class Case(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    #: These replace the operator's own for this case.
    accuracy: Accuracy | None = None
    dtypes: tuple[str, ...] | None = None
    #: What a rejected case must raise.
    error: type[Error] = ArgumentError

    def judged(self, accuracy: Accuracy) -> "Case":
        return self._replace(accuracy=accuracy)

    def only(self, *dtypes: str) -> "Case":
        return self._replace(dtypes=dtypes)

    def raises(self, error: type[Error]) -> "Case":
        return self._replace(error=error)


def case(*args: Any, **kwargs: Any) -> Case:
    """A call of the operator, with `data` or `literal` in place of each tensor."""
    return Case(args, kwargs)


@dataclass(frozen=True)
class Definition:
    #: NumPy code that shares nothing with the operator. It takes the same arguments, with float tensors as float64
    #: arrays and the others as they are, and returns an array or a tuple of them.
    reference: Callable[..., Any]
    accuracy: Accuracy
    cases: Sequence[Case]
    rejects: Sequence[Case] = ()
    dtypes: tuple[str, ...] = FLOATS
    #: The rows of ggml's operator table that it covers.
    ggml: tuple[str, ...] = field(default=())


class Operator(Eager[_P, _R]):
    definition: Definition


#: Every operator that has been defined, users' own included.
OPERATORS: dict[str, Operator[..., Any]] = {}


def _listed(name: str, items: Any, kind: type) -> list[Any]:
    if isinstance(items, Iterable) and not isinstance(items, str):
        found = list(items)
        if all(isinstance(item, kind) for item in found):
            return found
    what = "a list of ow.case(...)" if kind is Case else "a tuple of names"
    raise ArgumentTypeError(f"op: {name} must be {what}, not {items!r:.80}")


def op(
    *,
    reference: Callable[..., Any],
    accuracy: Accuracy,
    cases: Sequence[Case],
    rejects: Sequence[Case] = (),
    dtypes: tuple[str, ...] = FLOATS,
    ggml: tuple[str, ...] = (),
) -> Callable[[Callable[_P, _R]], Operator[_P, _R]]:
    """Define an operator from a function of tensors. It then runs, fuses and is checked on every back end."""
    cases, rejects = _listed("cases", cases, Case), _listed("rejects", rejects, Case)
    if not callable(reference):
        raise ArgumentTypeError(f"op: reference must be a function, not {reference!r}")
    if not isinstance(accuracy, Accuracy):
        raise ArgumentTypeError(f"op: accuracy must be an ow.Accuracy, such as ow.ulps(4), not {accuracy!r}")
    for dtype in _listed("dtypes", dtypes, object):
        any_dtype(dtype)

    def define(function: Callable[_P, _R]) -> Operator[_P, _R]:
        operator = Operator(function, precision=None if accuracy.fast else "accurate")
        operator.definition = Definition(reference, accuracy, cases, rejects, dtypes, ggml)
        name = function.__name__
        built_in = function.__module__.startswith("opwright.")
        OPERATORS[name if built_in or name not in NAMES else f"{function.__module__}.{name}"] = operator
        return operator

    return define
