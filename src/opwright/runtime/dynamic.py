"""Decides which numbers of a call are run-time sizes (`sizes.py`), and finds a plan that was traced for others.

A call's *numbers* are its tensors' extents and strides, and its int arguments. Calls whose signatures differ only in
those are a *family*, and each plan of a family is a *variant*.
"""

from collections.abc import Callable, Sequence
from math import gcd
from typing import Any, NamedTuple

from opwright.errors import ArgumentTypeError, debug, require
from opwright.ir import DType
from opwright.runtime.plan import Plan
from opwright.sizes import Binding, Scope, is_size, typical
from opwright.tensors.layout import Layout

#: For each tensor among the arguments, a name for each axis whose extent varies, and None for the others.
#: A front end may also give a string for each int among them: its name, or "".
Axes = Sequence[Sequence[str | None] | None]

_MOST_VARIANTS = 32
#: A variant's tilings suit the sizes that it was traced for, so it serves only calls whose temporary memory is within
#: this factor of theirs. Below the least bytes all count as equal: launches then cost more than a poor tiling.
_REACH = 8
_LEAST_BYTES = 8 << 20
#: An open stride keeps this much of its divisibility, and with it the alignment of its rows.
_STRIDE_MULTIPLE = 16


def checked_axes(dynamic: Any) -> Axes | None:
    """`ow.compile`'s argument: None if every size is fixed."""
    if isinstance(dynamic, bool):
        return () if dynamic else None
    nests = (list, tuple)
    if isinstance(dynamic, nests) and all(
        names is None or (isinstance(names, nests) and all(isinstance(name, str | None) for name in names))
        for names in dynamic
    ):
        return [names and tuple(names) for names in dynamic]
    example = '[("batch", "length", None)]'
    raise ArgumentTypeError(f"compile: dynamic must be True, False or names of axes such as {example}, not {dynamic!r}")


def _has_numbers(part: Any) -> bool:
    """Whether a part of a signature is an int, or the layout of a tensor that is not quantised."""
    return isinstance(part.dtype, DType) if type(part) is Layout else type(part) is tuple and part[0] is int


def split(key: tuple[Any, ...]) -> tuple[tuple[Any, ...], tuple[int, ...]]:
    """A signature's family, and its numbers."""
    family: list[Any] = []
    numbers: list[int] = []
    for part in key:
        if not _has_numbers(part):
            family.append(part)
        elif type(part) is Layout:
            family.append((part.dtype.name, len(part.shape), part.device, part.align, part.mutable))
            numbers += part.shape + part.strides
        else:
            family.append(int)
            numbers.append(part[1])
    return tuple(family), tuple(numbers)


class Opened(NamedTuple):
    """A call with some of its numbers open."""

    scope: Scope
    #: Each of the call's numbers, as a `Size` or as itself.
    numbers: list[int]
    #: What to trace it on: a layout for each tensor and a number for each int, in order.
    stand_ins: list[Any]

    def pinned(self) -> set[int]:
        """The positions of the open numbers that tracing has limited to one value."""
        return {at for at, number in enumerate(self.numbers) if is_size(number) and number.low == number.high}


class Variant(NamedTuple):
    opened: Opened
    plan: Plan
    #: The rest of what tracing gave.
    traced: Any


class NeedsFixedSizes(Exception):
    """The function cannot be traced or planned on sizes, or else its arguments are wrong."""


class Family:
    def __init__(self) -> None:
        #: The numbers of the calls that were traced. Those that were equal in all of them become one size.
        self._history: list[tuple[int, ...]] = []
        self._variants: list[Variant] = []
        #: The function cannot be traced or planned on sizes.
        self.fixed = False

    def note(self, numbers: tuple[int, ...], variant: Variant | None) -> None:
        """Remember a call that was traced."""
        self._history = [*self._history[:1], *self._history[1:][-_MOST_VARIANTS:], numbers]
        if variant:
            self._variants = [variant, *self._variants[: _MOST_VARIANTS - 1]]

    def find(self, numbers: tuple[int, ...]) -> tuple[Variant, Binding, Plan] | None:
        """The oldest variant that serves a call, so that a size keeps the plan that it has had, and its bits."""
        misses = []
        for variant in reversed(self._variants):
            scope = variant.opened.scope
            binding = scope.bind(numbers)
            if binding is None or tuple(map(binding, variant.opened.numbers)) != numbers:
                misses.append("a size that it takes as fixed has changed")
            elif broken := next(iter(binding.broken_guards(scope)), None):
                misses.append(broken)
            elif _within_reach(plan := variant.plan.sized(binding), variant.plan):
                return variant, binding, plan
            else:
                misses.append("it was tuned for far other sizes")
        if misses:
            debug(f"no plan serves these sizes: {'; '.join(misses)}")
        return None

    def variant(self, key: tuple[Any, ...], axes: Axes, trace: Callable[[Opened], Any]) -> Variant | None:
        """Trace a call with as many sizes open as it allows. One that gets pinned is better compiled in."""
        fixed: set[int] = set()
        while opened := self._opened(key, split(key)[1], axes, fixed):
            traced = trace(opened)
            if not (pinned := opened.pinned()):
                return Variant(opened, traced.plan, traced)
            fixed |= pinned
        return None

    def _opened(self, key: tuple[Any, ...], numbers: tuple[int, ...], axes: Axes, fixed: set[int]) -> Opened | None:
        """Opens those that are named or have changed, but for the positions `fixed`. None if that leaves none."""
        opener = _Opener(self._history, numbers, fixed)
        names = (each for each in axes if not isinstance(each, str))
        int_names = (each or None for each in axes if isinstance(each, str))
        stand_ins: list[Layout | int] = []
        for part in key:
            if type(part) is Layout:
                declared = next(names, None)
                stand_ins.append(opener.layout(part, declared) if _has_numbers(part) else part)
            elif _has_numbers(part):
                stand_ins.append(opener.number(next(int_names, None)))
        return Opened(opener.scope, opener.numbers, stand_ins) if opener.scope.atoms and not self.fixed else None


def _within_reach(plan: Plan, traced: Plan) -> bool:
    smaller, larger = sorted(max(sum(each.arenas) + sum(each.fresh_bytes), _LEAST_BYTES) for each in (plan, traced))
    return larger <= _REACH * smaller


class _Opener:
    """Goes through a call's numbers in order. 0 and 1 stay fixed, since they mean emptiness and broadcasting."""

    def __init__(self, history: Sequence[tuple[int, ...]], numbers: tuple[int, ...], fixed: set[int]) -> None:
        self._fixed = fixed
        self.scope = Scope()
        self.numbers: list[int] = []
        self._values: list[tuple[int, ...]] = list(zip(*history, numbers))
        self._symbols: dict[object, int] = {}

    def number(self, name: str | None = None) -> int:
        self.numbers.append(self._symbol(len(self.numbers), name))
        return self.numbers[-1]

    def _symbol(self, position: int, name: str | None = None, is_stride: bool = False) -> int:
        values = self._values[position]
        if values[-1] in (0, 1) or position in self._fixed or (name is None and len(set(values)) == 1):
            return values[-1]
        multiple = gcd(_STRIDE_MULTIPLE, *values) if is_stride else 1
        key = (name, values[-1] if name else values, multiple)
        if key not in self._symbols:
            self._symbols[key] = self.scope.symbol(position, values[-1], multiple)
        return self._symbols[key]

    def layout(self, layout: Layout, names: Sequence[str | None] | None) -> Layout:
        rank = len(layout.shape)
        require(names is None or len(names) == rank, f"compile: dynamic names axes {names} of shape {layout.shape}")
        shape = tuple(self.number(name) for name in names or [None] * rank)
        strides = list(layout.strides)
        # A stride that spans a lower axis exactly is taken to do so at every size.
        spans = {1: 1}
        for axis in sorted(range(rank), key=lambda axis: abs(layout.strides[axis])):
            stride = layout.strides[axis]
            strides[axis] = spans[stride] if stride in spans else self._symbol(len(self.numbers) + axis, is_stride=True)
            span = strides[axis] * shape[axis]
            spans.setdefault(typical(span), span)
        self.numbers += strides
        return Layout.of(layout.dtype, shape, layout.device, tuple(strides), layout.align, layout.mutable)
