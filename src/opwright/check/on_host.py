"""Runs calls through a function of NumPy arrays, which are real views between guards."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from opwright.check import values
from opwright.check.calls import Call, Fault, Missing, Operand, Result, Unsupported
from opwright.check.layouts import POISONS, overrun, poisoned
from opwright.check.subject import About, Difference, Subject
from opwright.compiler.signature import leaves
from opwright.ir.types import DTYPES
from opwright.ops.definition import Array


class BFloat16(np.ndarray[Any, Any]):
    """The bits of a bfloat16 array, as uint16."""


@dataclass(frozen=True)
class Blocks:
    """A quantised tensor, with the stored bytes of each row along the last axis."""

    stored: Array
    dtype: str
    shape: tuple[int, ...]


class Adapter(NamedTuple):
    """`function` takes the operator's arguments. It raises `NotImplementedError` for those that it does not support."""

    function: Callable[..., Any]
    differences: Sequence[Difference] = ()


class OnHost(Subject):
    def __init__(
        self, about: About, adapters: Mapping[str, Adapter], bfloat16: bool = False, quantized: bool = False
    ) -> None:
        """The adapters are by operator name. The flags say that they take and return `BFloat16` and `Blocks` too."""
        self._about = about
        self._adapters = adapters
        self._bfloat16 = bfloat16
        self._quantized = quantized

    def about(self) -> About:
        return self._about

    def variants(self, call: Call, resized: bool = False) -> frozenset[str]:
        if call.operator.__name__ not in self._adapters:
            raise Missing("there is no adapter for this operator")
        for operand in call.operands:
            if (operand.quantized and not self._quantized) or (operand.dtype == "bfloat16" and not self._bfloat16):
                raise Unsupported(f"NumPy has no {operand.dtype}")
        if resized:
            from opwright.backends import find_device
            from opwright.check.on_device import OnDevice

            OnDevice(find_device("cpu")).variants(call, resized)  # the operator's own rules say which sizes it has
        return frozenset()

    def differences(self, call: Call) -> Sequence[Difference]:
        return self._adapters[call.operator.__name__].differences

    def run(self, call: Call, thorough: bool) -> Iterator[list[Result]]:
        return (self._run(call, poison) for poison in POISONS)

    def call(self, call: Call) -> None:
        self._run(call, POISONS[0])

    def _run(self, call: Call, poison: int) -> list[Result]:
        memories: list[Array] = []

        def place(operand: Operand) -> Array | Blocks:
            if operand.quantized:
                memories.append(poisoned(0, poison))
                return Blocks(operand.elements, operand.dtype, operand.data.shape)
            memories.append(operand.view.memory(operand.elements, poison))
            array = operand.view.of_memory(memories[-1], operand.elements.dtype)
            return array.view(BFloat16) if operand.dtype == "bfloat16" else array

        args, kwargs = call.arguments(place)
        before = [memory.copy() for memory in memories]
        try:
            with np.errstate(all="ignore"):
                returned = self._adapters[call.operator.__name__].function(*args, **kwargs)
        except NotImplementedError as error:
            raise Unsupported(str(error) or "it is not implemented") from None
        for number, (operand, memory) in enumerate(zip(call.operands, memories)):
            if where := overrun(memory, poison):
                raise Fault(f"it wrote up to {where} of input {number}")
            if not operand.data.state and not np.array_equal(memory, before[number]):
                raise Fault(f"it changed input {number}")
        return list(map(_result, leaves(returned)))


def _result(item: Any) -> Result:
    if isinstance(item, Blocks):
        return Result(np.array(values.decode(item.stored, item.dtype), np.float32), "float32")
    array = np.array(item)
    dtype = "bfloat16" if isinstance(item, BFloat16) else array.dtype.name
    if dtype not in DTYPES:
        raise Fault(f"it returned {type(item).__name__} of {dtype}, which is not an array of real numbers")
    return Result(array.view(DTYPES[dtype].storage), dtype)
