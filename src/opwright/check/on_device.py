"""Runs calls on one of opwright's devices, between guards and over poison."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

from opwright.backends.device import Device
from opwright.check.calls import Call, Fault, Operand, Refused, Result, Unsupported
from opwright.check.flips import between_flips, flipped
from opwright.check.layouts import GUARD_BYTES, POISONS, overrun, poisoned
from opwright.check.subject import About, Subject
from opwright.check.trials import MOST_ELEMENTS
from opwright.check.variants import variant
from opwright.compiler.signature import leaves
from opwright.errors import ArgumentError, ArgumentTypeError, Error, OutOfMemoryError
from opwright.interchange.packed import from_blocks
from opwright.ir import DType
from opwright.kernels.core.launch import Launch
from opwright.ops.definition import Array
from opwright.runtime.compiled import Compiled, Eager
from opwright.runtime.kernel_cache import kernel_cache_of
from opwright.runtime.plan import Plan
from opwright.tensors.dtypes import any_dtype
from opwright.tensors.layout import Layout
from opwright.tensors.state import State
from opwright.tensors.storage import Storage, allocator_of
from opwright.tensors.tensor import Tensor


class _Buffer(NamedTuple):
    storage: Storage
    #: What it held before the run, guards included.
    before: Array
    name: str
    writable: bool


class OnDevice(Subject):
    """opwright on a device. If `function` is given, it runs in place of the operator."""

    def __init__(self, device: Device, function: Callable[..., Any] | None = None) -> None:
        self.device = device
        self._function = function
        self.may_flush = device.float_mode.get("f32 subnormals", "kept") != "kept"
        self._plans: dict[str, Plan] = {}

    def about(self) -> About:
        return About(self.device.name, self.device.description, self.device.driver)

    def prepare(self, calls: Sequence[Call]) -> None:
        self._plans.clear()
        launches: list[Launch] = []
        for call in calls:
            with suppress(Exception):  # whatever goes wrong does so again in the trial at fault
                launches += self._plan(call).launches
        with suppress(Exception):
            kernel_cache_of(self.device).load(launches)

    def variants(self, call: Call, resized: bool = False) -> frozenset[str]:
        try:
            plan = self._plan(call)
        except Unsupported as error:
            if resized and isinstance(error.__cause__, OutOfMemoryError):
                raise Refused("its result would be too large") from None
            raise
        if resized and any(prod(output.layout.shape) > MOST_ELEMENTS for output in plan._outputs):
            raise Refused("its result would be too large")
        return frozenset(map(variant, plan.launches))

    def traffic(self, call: Call) -> int:
        return sum(launch.arguments.traffic for launch in self._plan(call).launches)

    def _callable(self, call: Call) -> Callable[..., Any]:
        function = self._function or call.operator
        if not call.operands and "device" not in call.kwargs and _takes_device(call.operator._function):
            function = partial(function, device=self.device)
        return partial(between_flips, function) if call.fused else function

    def _plan(self, call: Call) -> Plan:
        key = call.signature
        if key not in self._plans:
            function = self._callable(call)
            with self._limits(call), call.mode:
                args, kwargs = call.arguments(lambda operand: self._tensor(operand, None))
                unkept = Compiled(function)
                unkept._keeps_arena = False
                try:
                    plan = unkept._trace(args, kwargs).plan
                except (ArgumentError, ArgumentTypeError) as error:
                    self._require_float64(call, error)
                    raise Refused(str(error)) from error
            if not isinstance(plan, Plan):  # what another device computes says nothing of this one
                raise Unsupported("; ".join(plan.reasons) or "part of it runs on another device")
            self._plans[key] = plan
        return self._plans[key]

    def _require_float64(self, call: Call, error: Error | None = None) -> None:
        needed = any(operand.dtype == "float64" for operand in call.operands) or "has no float64" in str(error)
        if needed and not self.device.capabilities.float64:
            raise Unsupported("the device has no float64")

    @contextmanager
    def _limits(self, call: Call) -> Iterator[None]:
        self._require_float64(call)
        try:
            yield
        except OutOfMemoryError as error:
            raise Unsupported(str(error)) from error

    def _tensor(self, operand: Operand, storage: Storage | None) -> Tensor | State:
        """Without storage it has a layout alone, which is all that planning needs."""
        shape, state = operand.data.shape, operand.data.state
        whole = operand.quantized or state
        layout = Layout.of(any_dtype(operand.dtype), shape if whole else operand.view.block, self.device, mutable=state)
        block = Tensor(storage, layout, GUARD_BYTES)  # type: ignore[arg-type]
        return State._showing(block) if state else block if whole else operand.view.of_tensor(block)

    def _image(self, operand: Operand, poison: int) -> Array:
        if not operand.quantized:
            return operand.view.memory(operand.elements, poison)
        packed = from_blocks(operand.elements, operand.dtype, operand.data.shape, self.device)
        memory = poisoned(packed.nbytes, poison)
        if packed._region and packed.nbytes:
            self.device.read(packed._region, memory[GUARD_BYTES:-GUARD_BYTES])
        return memory

    def _buffer(self, before: Array, name: str, writable: bool) -> _Buffer:
        storage = allocator_of(self.device).allocate(before.size)
        self.device.write((storage.memory, 0), before)
        return _Buffer(storage, before, name, writable)

    def _upload(self, call: Call, poison: int) -> tuple[list[_Buffer], Any]:
        buffers: list[_Buffer] = []

        def upload(operand: Operand) -> Tensor | State:
            if call.fused and not operand.quantized and not operand.data.state:
                operand = replace(operand, stored=flipped(operand.elements, operand.dtype))
            buffers.append(self._buffer(self._image(operand, poison), f"input {len(buffers)}", operand.data.state))
            return self._tensor(operand, buffers[-1].storage)

        return buffers, call.arguments(upload)

    def run(self, call: Call, thorough: bool) -> Iterator[list[Result]]:
        plan = self._plan(call)
        with self._limits(call):
            if plan._program is None:
                plan.prepare()
            for poison in POISONS:
                buffers, arguments = self._upload(call, poison)
                fresh = [
                    self._buffer(poisoned(size, poison), "an output or scratch", True) for size in plan.fresh_bytes
                ]
                outputs = plan.run(_tensors(arguments), [buffer.storage for buffer in fresh], GUARD_BYTES)
                for buffer in buffers + fresh:
                    self._inspect(buffer, poison)
                yield self._download(call, outputs)
            if thorough:  # as a user calls it, now that it is known to stay inside its buffers
                function = self._callable(call)
                public = Compiled(function) if call.fused or self._function else function
                for _ in range(1 + call.fused):
                    _, (args, kwargs) = self._upload(call, POISONS[0])
                    with call.mode:
                        returned = public(*args, **kwargs)
                    yield self._download(call, _tensors(returned))

    def call(self, call: Call) -> None:
        with self._limits(call):
            _, (args, kwargs) = self._upload(call, POISONS[0])
            function = self._callable(call)
            self._download(call, _tensors((Eager(function) if self._function else function)(*args, **kwargs)))

    def _inspect(self, buffer: _Buffer, poison: int) -> None:
        after = np.empty_like(buffer.before)
        self.device.read((buffer.storage.memory, 0), after)
        if where := overrun(after, poison):
            raise Fault(f"it wrote up to {where} of {buffer.name}")
        if not buffer.writable and not np.array_equal(after, buffer.before):
            raise Fault(f"it changed {buffer.name}")

    def _download(self, call: Call, outputs: Sequence[Tensor]) -> list[Result]:
        results = []
        for tensor in outputs:
            dtype = tensor.dtype
            if isinstance(dtype, DType):
                stored = self._read(tensor, dtype)
                results.append(Result(flipped(stored, dtype.name) if call.fused else stored, dtype.name))
            else:
                results.append(Result(tensor.numpy(), "float32"))
        return results

    def _read(self, tensor: Tensor, dtype: DType) -> Array:
        """Download the bytes and apply the strides on the host, so that reading a view needs no kernel."""
        if tensor.size == 0 or tensor._region is None:
            return np.empty(tensor.shape, dtype.storage)
        strides = [stride * dtype.itemsize for stride in tensor._layout.strides]
        reach = [stride * (extent - 1) for stride, extent in zip(strides, tensor.shape)]
        below = -sum(step for step in reach if step < 0)
        memory = np.empty(sum(map(abs, reach)) + dtype.itemsize, np.uint8)
        self.device.read((tensor._region[0], tensor._region[1] - below), memory)
        return np.ndarray(tensor.shape, dtype.storage, memory, below, strides).copy()


def _tensors(nest: Any) -> list[Tensor]:
    return [item.value if type(item) is State else item for item in leaves(nest) if type(item) in (Tensor, State)]


def _takes_device(function: Callable[..., Any]) -> bool:
    return "device" in inspect.signature(function).parameters
