"""Run-time sizes: integers that one plan leaves open, so that it serves a range of batches, lengths and image sizes.

A function is traced and planned once, on `Size`s that carry the values of that call. Arithmetic on them is recorded, so
grids, scalars and offsets can be computed again for other values. A comparison gives the answer for the traced values,
and adds a *guard*: a range that the compared size must stay in. A plan serves every call for which its guards hold.
Whatever needs a plain int, such as `range`, *pins* the size: its range becomes that one value.

So code that knows nothing of this is still right. To make a plan serve more sizes, it chooses among equally correct
schedules by `typical`, and uses `least`, `most`, `gcd` and `same`. None of those adds a guard.

A size is kept as a polynomial, so that equal ones are one object however they were computed. Its variables, the
*atoms*, are the call's own sizes and the results of any other operation. Nothing is ever solved or proved.
"""

from __future__ import annotations

import math
import operator
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeGuard, TypeVar

_T = TypeVar("_T")
#: Each monomial, as the sorted numbers of its atoms, with its coefficient.
_Terms = dict[tuple[int, ...], int]
_Binary = Callable[[Any, Any], Any]
_AMPLE = 96


class Scope:
    """The sizes of one trace, and their guards."""

    def __init__(self) -> None:
        #: Each atom's function and arguments. A size of the call has no function, and its position for an argument.
        self.atoms: list[tuple[Callable[..., Any] | None, tuple[Any, ...]]] = []
        self.values: list[Any] = []
        self.guarded: list[Size] = []
        self._polynomials: dict[object, Size] = {}
        self._results: dict[object, Any] = {}

    def symbol(self, position: int, value: int, multiple: int = 1) -> Any:
        """A size that each call gives at this position among its numbers. It is known to be a multiple of something."""
        return self._atom(None, (position, multiple), value // multiple) * multiple

    def _atom(self, function: Callable[..., Any] | None, arguments: tuple[Any, ...], value: Any) -> Any:
        self.atoms.append((function, arguments))
        self.values.append(value)
        return self.polynomial({(len(self.atoms) - 1,): 1})

    def opaque(self, function: Callable[..., Any], *arguments: Any) -> Any:
        key = (function, *map(identity, arguments))
        if key not in self._results:
            self._results[key] = self._atom(function, arguments, function(*map(typical, arguments)))
        return self._results[key]

    def polynomial(self, terms: _Terms) -> Any:
        terms = {monomial: factor for monomial, factor in terms.items() if factor}
        if not any(terms):
            return terms.get((), 0)
        key = frozenset(terms.items())
        if key not in self._polynomials:
            self._polynomials[key] = Size(self, terms, _evaluated(terms, self.values))
        return self._polynomials[key]

    def combine(self, function: _Binary, a: Any, b: Any) -> Any:
        key = (function, identity(a), identity(b))
        found = self._results.get(key)
        if found is None:
            whole = isinstance(a, int) and isinstance(b, int) and function in _ON_TERMS
            terms = _ON_TERMS[function](self, _terms(a), _terms(b)) if whole else None
            found = self.opaque(function, a, b) if terms is None else self.polynomial(terms)
            self._results[key] = found
        return found

    def bind(self, numbers: Sequence[int]) -> Binding | None:
        """The sizes of a call that has these numbers. None if they cannot be computed."""
        binding = Binding()
        try:
            for function, arguments in self.atoms:
                value = function(*map(binding, arguments)) if function else numbers[arguments[0]] // arguments[1]
                binding.atoms.append(value)
        except (ArithmeticError, ValueError):
            return None
        return binding


class Binding:
    """Gives each size of a scope its value for one call. Anything else passes through."""

    def __init__(self) -> None:
        self.atoms: list[Any] = []
        self._known: dict[int, Any] = {}

    def __call__(self, item: Any) -> Any:
        if type(item) is not Size:
            return item
        if id(item) not in self._known:
            self._known[id(item)] = _evaluated(item.terms, self.atoms)
        return self._known[id(item)]

    def broken_guards(self, scope: Scope) -> Iterable[str]:
        for size in scope.guarded:
            value = self(size)
            if not size.low <= value <= size.high or value in size.excluded:
                bound = "low" if value < size.low else "high" if value > size.high else value
                yield f"{size.value} became {value} at {size.origins[bound]}"


def _evaluated(terms: _Terms, atoms: Sequence[Any]) -> Any:
    values = [math.prod([atoms[atom] for atom in monomial], start=factor) for monomial, factor in terms.items()]
    return sum(values[1:], values[0])


def _terms(item: Any) -> _Terms:
    return item.terms if type(item) is Size else {(): int(item)}


def _sum(scope: Scope, a: _Terms, b: _Terms, sign: int = 1) -> _Terms:
    return {monomial: a.get(monomial, 0) + sign * b.get(monomial, 0) for monomial in a | b}


def _product(scope: Scope, a: _Terms, b: _Terms) -> _Terms:
    terms: _Terms = {}
    for left, first in a.items():
        for right, second in b.items():
            monomial = tuple(sorted(left + right))
            terms[monomial] = terms.get(monomial, 0) + first * second
    return terms


def _divided(scope: Scope, a: _Terms, b: _Terms) -> tuple[_Terms, _Terms]:
    """Long division: a quotient, and the terms that it leaves. A divisor of several terms goes evenly or not at all."""
    atoms, divisor = max(b.items(), key=_degree)
    quotient: _Terms = {}
    rest: _Terms = {}
    left = dict(a)
    while left := {monomial: factor for monomial, factor in left.items() if factor}:
        monomial, factor = max(left.items(), key=_degree)
        if factor % divisor == 0 and Counter(atoms) <= Counter(monomial):
            term = {tuple(sorted((Counter(monomial) - Counter(atoms)).elements())): factor // divisor}
            quotient |= term
            left = _sum(scope, left, _product(scope, term, b), -1)
        elif len(b) > 1:
            return {}, a
        else:
            rest[monomial] = left.pop(monomial)
    return quotient, rest


def _degree(term: tuple[tuple[int, ...], int]) -> tuple[int, tuple[int, ...]]:
    """Orders terms so that a product's first term is the product of its factors' first terms."""
    return len(term[0]), term[0][::-1]


def _quotient(scope: Scope, a: _Terms, b: _Terms) -> _Terms:
    quotient, rest = _divided(scope, a, b)
    return _sum(scope, quotient, _of_rest(operator.floordiv, scope, rest, b))


def _remainder(scope: Scope, a: _Terms, b: _Terms) -> _Terms:
    return _of_rest(operator.mod, scope, _divided(scope, a, b)[1], b)


def _of_rest(function: _Binary, scope: Scope, rest: _Terms, b: _Terms) -> _Terms:
    divisor = scope.polynomial(b)
    if divisor == 0:
        raise ZeroDivisionError("integer division by zero")
    return _terms(computed(function, scope.polynomial(rest), divisor)) if rest else {}


_ON_TERMS: dict[_Binary, Callable[[Scope, _Terms, _Terms], _Terms]] = {
    operator.add: _sum,
    operator.sub: lambda scope, a, b: _sum(scope, a, b, -1),
    operator.mul: _product,
    operator.floordiv: _quotient,
    operator.mod: _remainder,
}


def _arithmetic(function: _Binary, reflected: bool = False) -> _Binary:
    def method(self: Size, other: Any) -> Any:
        a, b = plain(self), plain(other)
        if reflected:
            a, b = b, a
        if type(a) is not Size and type(b) is not Size:
            return function(a, b)
        return self.scope.combine(function, a, b) if isinstance(b if a is self else a, int | float) else NotImplemented

    return method


def _comparison(function: _Binary) -> _Binary:
    def method(self: Size, other: Any) -> Any:
        other = plain(other)
        if self.pinned:
            return function(self.value, other)
        if not isinstance(other, int | float):
            return NotImplemented
        if type(self.value) is float or isinstance(other, float):
            return bool(int(computed(_truth, function, self, other)))
        if not is_size(other):
            self.keep_on_its_side(function, other)
        elif type(difference := self.scope.combine(operator.sub, self, other)) is Size:
            difference.keep_on_its_side(function, 0)
        return function(self.value, typical(other))

    return method


def _truth(function: _Binary, a: Any, b: Any) -> int:
    return int(function(a, b))


class _Keying(threading.local):
    """Within `with keying`, the text of a size enters a kernel's key, and so pins it."""

    active = False

    def __enter__(self) -> None:
        self.active = True

    def __exit__(self, *_: object) -> None:
        self.active = False


keying = _Keying()


class Size:
    """An extent or an int argument of a function with `dynamic=`, or a number computed from such. Use it as an int.

    Arithmetic stays open to other values. A comparison limits the plan to the values that give the same answer, and
    whatever needs a plain int, such as `range` or `int`, limits it to this one.
    """

    __slots__ = ("excluded", "high", "low", "origins", "pinned", "scope", "terms", "value")

    def __init__(self, scope: Scope, terms: _Terms, value: Any) -> None:
        self.scope = scope
        self.terms = terms
        #: What it is in the call that is traced.
        self.value = value
        self.low: float = -math.inf
        self.high: float = math.inf
        self.excluded: set[int] = set()
        self.pinned = False
        #: The line of source that set "low", "high" and each excluded value.
        self.origins: dict[object, str] = {}

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance` takes it for an int. A real subclass would let C code read its value with no guard."""
        return type(self.value)

    def keep_on_its_side(self, comparison: _Binary, bound: int) -> None:
        """Guard that comparing it with `bound` always gives what it gives now."""
        if comparison not in (operator.eq, operator.ne):
            bound += comparison in (operator.le, operator.gt)  # the least value that is on the upper side
            self._narrow(*((bound, math.inf) if self.value >= bound else (-math.inf, bound - 1)))
        elif self.value == bound:
            self.pin()
        elif self.low <= bound <= self.high and bound not in self.excluded:
            self.excluded.add(bound)
            self._note(bound)

    def _narrow(self, low: float, high: float) -> None:
        if low > self.low:
            self.low = low
            self._note("low")
        if high < self.high:
            self.high = high
            self._note("high")

    def _note(self, bound: object) -> None:
        if not self.origins:
            self.scope.guarded.append(self)
        frame = sys._getframe()
        while frame.f_back and frame.f_globals is globals():
            frame = frame.f_back
        self.origins[bound] = f"{frame.f_code.co_filename}:{frame.f_lineno}"

    def pin(self) -> Any:
        self._narrow(self.value, self.value)
        self.pinned = True
        return self.value

    def bit_length(self) -> int:
        length: int = self.value.bit_length()
        if self.value <= 0:
            self.pin()
        else:
            self._narrow(1 << length - 1, (1 << length) - 1)
        return length

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(type(self.value), name):
            raise AttributeError(name)
        return getattr(self.pin(), name)

    def __hash__(self) -> int:
        """Our own tables are caches, which may miss. A user's set or dict must find an equal int, which pins it."""
        if sys._getframe(1).f_globals.get("__name__", "").startswith(("opwright.", "weakref")):
            return id(self)
        return hash(self.pin())

    def __repr__(self) -> str:
        return repr(self.pin() if keying.active else self.value)

    def __format__(self, spec: str) -> str:
        return format(self.pin() if keying.active else self.value, spec)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self.value), (self.pin(),)

    def __index__(self) -> int:
        return operator.index(self.pin())

    def __int__(self) -> int:
        return int(self.pin() if type(self.value) is int else math.trunc(self))

    def __float__(self) -> float:
        return float(self.pin())

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __neg__(self) -> Any:
        return self * -1

    def __pos__(self) -> Any:
        return self

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __invert__(self) -> Any:
        return -1 - self

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def _rounded(self, function: Callable[[Any], int]) -> Any:
        return self if type(self.value) is int else computed(function, self)

    def __floor__(self) -> Any:
        return self._rounded(math.floor)

    def __ceil__(self) -> Any:
        return self._rounded(math.ceil)

    def __trunc__(self) -> Any:
        return self._rounded(math.trunc)

    def __round__(self, digits: int | None = None) -> Any:
        return self._rounded(round) if digits is None else computed(round, self, digits)

    __add__, __radd__ = _arithmetic(operator.add), _arithmetic(operator.add, True)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, True)
    __mul__, __rmul__ = _arithmetic(operator.mul), _arithmetic(operator.mul, True)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv), _arithmetic(operator.truediv, True)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv), _arithmetic(operator.floordiv, True)
    __mod__, __rmod__ = _arithmetic(operator.mod), _arithmetic(operator.mod, True)
    __pow__, __rpow__ = _arithmetic(operator.pow), _arithmetic(operator.pow, True)
    __lshift__, __rlshift__ = _arithmetic(operator.lshift), _arithmetic(operator.lshift, True)
    __rshift__, __rrshift__ = _arithmetic(operator.rshift), _arithmetic(operator.rshift, True)
    __and__, __rand__ = _arithmetic(operator.and_), _arithmetic(operator.and_, True)
    __or__, __ror__ = _arithmetic(operator.or_), _arithmetic(operator.or_, True)
    __xor__, __rxor__ = _arithmetic(operator.xor), _arithmetic(operator.xor, True)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)


def is_size(item: object) -> TypeGuard[Size]:
    """Whether it is a `Size`, even if it is annotated as an int."""
    return type(item) is Size


def is_open(item: Any) -> bool:
    """Whether it may have another value on another call."""
    return type(item) is Size and not item.pinned


def is_product(size: int) -> bool:
    """Whether it is open, and grows faster than the sizes that it is made of."""
    return is_open(size) and any(len(monomial) > 1 or abs(n) > 1 for monomial, n in _terms(size).items() if monomial)


def plain(item: _T) -> _T:
    """A pinned size as its number, and anything else as it is."""
    return item.value if is_size(item) and item.pinned else item


def typical(item: _T) -> _T:
    """Its value in the call that is traced, with no guard. Only for choices that are right at every size."""
    return item.value if is_size(item) else item


def ample(size: int) -> int:
    """As `typical`, but never small for an open size: a tiling for large sizes does little harm to small ones."""
    return max(typical(size), _AMPLE) if is_open(size) else typical(size)


def identity(item: Any) -> object:
    """A key that is equal only for numbers that are equal on every call."""
    return id(item) if type(item) is Size else repr(item)


def same(a: Any, b: Any) -> bool:
    """Whether two numbers are known to be equal on every call."""
    return a is b or (not is_open(a) and not is_open(b) and typical(a) == typical(b))


def computed(function: Callable[..., _T], *arguments: Any) -> _T:
    """`function(*arguments)`, which is computed again for each call's sizes. It must give an int or a float."""
    for item in arguments:
        if is_open(item):
            return item.scope.opaque(function, *map(plain, arguments))  # type: ignore[no-any-return]
    return function(*map(plain, arguments))


def least(a: int, b: int) -> int:
    return a if a is b else computed(min, a, b)


def most(a: int, b: int) -> int:
    return a if a is b else computed(max, a, b)


def gcd(*numbers: int) -> int:
    """The greatest number that is known to divide them all, on every call."""
    if Size not in map(type, numbers):
        return math.gcd(*numbers)
    return math.gcd(*(factor for number in numbers for factor in _terms(plain(number)).values()))


def divides(divisor: int, number: int) -> bool:
    """Whether a positive number is known to divide another on every call."""
    return gcd(divisor, number) == divisor
