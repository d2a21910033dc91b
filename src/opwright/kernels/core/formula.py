"""A Python function as a part of a kernel's key."""

import zlib
from collections.abc import Callable
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any, NamedTuple, TypeVar

from opwright.errors import ArgumentTypeError
from opwright.ir import DType
from opwright.quant.formats import Format
from opwright.quant.packing import Packing
from opwright.sizes import is_size

#: Marks the key of a function from outside the package, whose globals the package's own digest does not cover.
FOREIGN = "<foreign>"
_CONSTANTS = (type(None), bool, int, float, str, DType, Format, Packing)
_seen_foreign: set[CodeType] = set()
_Function = TypeVar("_Function", bound=Callable[..., Any])


class Formula:
    """A function that emits kernel code.

    What it closes over is compiled into the kernel, and so must be a number, string, dtype, function or tuple.
    """

    __slots__ = ("function", "key")

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.key = describe(function)

    def __repr__(self) -> str:
        return self.key

    @property
    def cheap(self) -> bool:
        return hasattr(self.function, "addresses")

    @property
    def touches(self) -> dict[int, int]:
        return getattr(self.function, "touches", {})


def addressing(function: _Function) -> _Function:
    """Mark a formula that only picks an element. It is then computed where it is read, however often that is."""
    function.addresses = True  # type: ignore[attr-defined]
    return function


def touching(operand: int, elements: int = 1) -> Callable[[_Function], _Function]:
    """Mark a formula that reads or writes only this many elements of an operand at each position, as a gather does.

    `explain` then counts those, and not the whole operand.
    """

    def mark(function: _Function) -> _Function:
        function.touches = {operand: elements}  # type: ignore[attr-defined]
        return function

    return mark


class Strip(NamedTuple):
    """A GPU thread's share of a strip-mined formula: `length` neighbours along an axis, each a vector of `lanes`."""

    axis: int
    length: int
    lanes: int


def strip_mined(results: Callable[..., list[Any]]) -> Callable[..., Any]:
    """A formula whose neighbouring positions share loads, from `results(at, strip, *operands)`.

    That gives the values of a `Strip` from `at` on. Those past the end of the axis must be safe to compute, and are
    dropped. A large map on a GPU asks for whole strips, and every other kernel for strips of one.
    """

    def result(at: Any, strip: Strip, *operands: Any) -> Any:
        return results(at, strip._replace(length=1), *operands)[0]

    result.results = results  # type: ignore[attr-defined]
    return result


def describe(item: object, inside: tuple[object, ...] = ()) -> str:
    """Text that differs between any two constants that could give different kernels."""
    if isinstance(item, _CONSTANTS):
        return repr(item.pin() if is_size(item) else item)
    if isinstance(item, tuple):
        return f"({','.join(describe(each, inside) for each in item)})"
    if not isinstance(item, FunctionType):
        raise ArgumentTypeError(
            f"a formula may close over numbers, strings, dtypes, functions and tuples, not a {type(item).__name__}:"
            " pass tensors as operands"
        )
    if item in inside:
        return item.__qualname__
    held = (*(cell.cell_contents for cell in item.__closure__ or ()), *(item.__defaults__ or ()))
    held += tuple((item.__kwdefaults__ or {}).values())
    return _name(item.__code__, item.__module__) + (describe(held, (*inside, item)) if held else "")


@lru_cache(maxsize=4096)
def _name(code: CodeType, module: str | None) -> str:
    if (module or "").startswith("opwright."):
        place = zlib.crc32(repr(list(code.co_positions())).encode())  # tells apart two lambdas on one line
        return f"{module}.{code.co_qualname}@{place:x}"
    _seen_foreign.add(code)  # so that its id is never used again
    return f"{FOREIGN}{module}.{code.co_qualname}@{id(code):x}"
