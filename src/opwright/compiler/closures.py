"""Freezes a formula's closure when its operator is called. The formula runs later, when the kernel is built."""

from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

from opwright.kernels.core.formula import FOREIGN, Formula, describe


class _Callable(Formula):
    """A function among a formula's operands. Its own repr is an address, which must not enter a kernel's key."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def formula_of(function: Callable[..., Any], kind: type[Formula] = Formula) -> Formula:
    formula = kind(function)
    if FOREIGN in formula.key:  # a user's loop may assign to a variable that it closes over
        formula.function = _frozen(function, {})
    return formula


def constant(operand: Any) -> Any:
    """An operand that is not a tensor. Raises unless it can be a part of a kernel's key."""
    if isinstance(operand, FunctionType):
        return formula_of(operand, _Callable)
    if isinstance(operand, _Callable):
        return operand
    if type(operand) is tuple and any(isinstance(item, FunctionType | tuple) for item in operand):
        return tuple(map(constant, operand))
    describe(operand)
    return operand


def _frozen(item: Any, done: dict[FunctionType, FunctionType]) -> Any:
    if type(item) is tuple:
        return tuple(_frozen(each, done) for each in item)
    if not isinstance(item, FunctionType) or not item.__closure__:
        return item
    if item not in done:
        cells = tuple(CellType() for _ in item.__closure__)
        frozen = done[item] = FunctionType(item.__code__, item.__globals__, item.__name__, item.__defaults__, cells)
        frozen.__kwdefaults__ = item.__kwdefaults__
        for new, old in zip(cells, item.__closure__):
            new.cell_contents = _frozen(old.cell_contents, done)
    return done[item]
