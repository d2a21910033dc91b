"""Operators whose results have a size that depends on the elements."""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from opwright.errors import ArgumentError
from opwright.ops.definition import OPERATORS, Operator
from opwright.ops.helpers.rules import integer, require
from opwright.tensors.tracing import active

_P = ParamSpec("_P")
_R = TypeVar("_R")


class _SizedByData(Operator[_P, _R]):
    unsized: Callable[..., _R]

    def __call__(self, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        if active.trace is not None or kwargs.get("size") is not None:
            return super().__call__(*args, **kwargs)
        kwargs.pop("size", None)
        try:
            return self.unsized(*args, **kwargs)
        except (AttributeError, IndexError, TypeError, ValueError) as error:
            failure = error
        kwargs["size"] = 0
        super().__call__(*args, **kwargs)  # so that a bad argument raises this operator's own error
        raise failure


def sized_by_data(unsized: Callable[..., Any]) -> Callable[[Operator[_P, _R]], Operator[_P, _R]]:
    """For an operator with the keyword `size`. An eager call without it goes to `unsized`, which may read tensors."""

    def decorate(operator: Operator[_P, _R]) -> Operator[_P, _R]:
        result: _SizedByData[_P, _R] = _SizedByData(operator._function, precision=operator._precision)
        result.definition = operator.definition
        result.unsized = unsized
        OPERATORS[result.__name__] = result
        return result

    return decorate


def checked_size(size: int | None) -> int:
    if size is None:
        raise ArgumentError("the result's size depends on the elements, so inside ow.compile it needs size=")
    require(integer("size", size) >= 0, f"size is {size}, and must not be negative")
    return size


def padded_size(count: int) -> int:
    """One of four sizes for each doubling, so that a new count seldom needs a new plan."""
    step = 1 << max(count.bit_length() - 3, 6)
    return max(-(-count // step), 1) * step
