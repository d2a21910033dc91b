"""Loops, branches and variables."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from math import gcd

from opwright.errors import KernelError
from opwright.ir import builder
from opwright.ir.arithmetic import cast, splat, value_of
from opwright.ir.builder import Release
from opwright.ir.nodes import Int, Operand, Value
from opwright.ir.types import boolean, i32, i64


class Variable:
    """A value that changes. It keeps the type and lanes of its first value; read and assign `.value`."""

    def __init__(self, first: Operand, lanes: int | None = None) -> None:
        first = value_of(first)
        first = splat(first, lanes or first.lanes)
        self._cell = builder.append("variable", first.dtype, first.lanes, (first,))

    @property
    def value(self) -> Value:
        return builder.append("get", self._cell.dtype, self._cell.lanes, (self._cell,))

    @value.setter
    def value(self, new: Operand) -> None:
        builder.append("set", args=(self._cell, splat(cast(new, self._cell.dtype), self._cell.lanes)))


def loop(start: Int, stop: Int | None = None, step: Int = 1, *, unroll: int = 1, runs: bool = False) -> Iterator[Value]:
    """A loop in the kernel, used like `range`: the Python body runs once, to record it. Do not `break` out of it.

    `runs` promises at least one iteration, so that loads which do not depend on the counter may be hoisted.
    `unroll` is a hint: 1 leaves it to the compiler, and 0 asks for none.
    """
    given = [value_of(x) for x in ((0, start, step) if stop is None else (start, stop, step))]
    if any(x.lanes > 1 or x.dtype.is_float for x in given) or given[2].low < 1:
        raise KernelError("a loop's bounds must be scalar integers, and its step provably positive")
    dtype = i64 if any(x.dtype.itemsize == 8 for x in given) else i32
    first, last, stride = (cast(x, dtype) for x in given)
    if first.high < last.low and first.low + stride.low >= last.high:
        yield first
        return
    counter = _block("loop", (first, last, stride), unroll)
    counter.dtype = dtype
    counter.multiple = gcd(first.multiple, stride.multiple)
    counter.low = first.low
    counter.high = max(first.low, (last.high - 1) // counter.multiple * counter.multiple)
    release = Release.LOADS if runs or first.high < last.low else Release.ARITHMETIC
    with builder.current().inside(counter.body, release):
        yield counter


def when(condition: Operand) -> AbstractContextManager[None]:
    """Run a `with` block only if a scalar condition holds."""
    condition = cast(condition, boolean)
    if condition.lanes > 1:
        raise KernelError("when() takes a scalar condition: use where(), any_lane() or all_lanes() on a vector")
    return builder.current().inside(_block("if", (condition,)).body)


def otherwise() -> AbstractContextManager[None]:
    """The other branch of the `when` block just before it."""
    block = builder.current().blocks[-1]
    if not block or block[-1].op != "if":
        raise KernelError("otherwise() must come straight after a when() block")
    return builder.current().inside(block[-1].orelse)


def choose(condition: Value, then: Callable[[], Value], other: Callable[[], Value]) -> Value:
    """The value of one of two functions. Unlike `where`, only the chosen one is computed."""
    if condition.op == "const":
        return then() if condition.attr else other()
    outer = builder.current().blocks[-1]
    with when(condition):
        first = then()
        result = _variable_before(outer, first)
        result.value = first
    with otherwise():
        result.value = other()
    return result.value


def sum_over(count: Int, term: Callable[[Value], Value]) -> Value:
    """The sum of `term(k)` for k below a scalar count, in order."""
    if isinstance(count, int) and count == 1:
        return term(value_of(0))
    outer = builder.current().blocks[-1]
    counter = _block("loop", (value_of(0), cast(count, i32), value_of(1)), 1)
    counter.low, counter.high = 0, max(0, counter.args[1].high - 1)
    with builder.current().inside(counter.body, Release.ARITHMETIC):
        value = term(counter)
        total = _variable_before(outer, value)
        total.value = total.value + value
    return total.value


def _block(op: str, args: tuple[Value, ...], attr: object = None) -> Value:
    value = builder.append(op, args=args, attr=attr)
    value.body, value.orelse = [], []
    value.depth += 1  # a counter belongs to its loop's body
    return value


def _variable_before(outer: list[Value], like: Value) -> Variable:
    """A variable of zeros, declared before the open block because its type was not known until now."""
    declarations: list[Value] = []
    with builder.current().inside(declarations):
        zero = builder.constant(0, like.dtype)
        variable = Variable(zero if like.lanes == 1 else builder.append("splat", like.dtype, like.lanes, (zero,)))
    outer[-1:-1] = declarations
    return variable
