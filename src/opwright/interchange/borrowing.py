"""Runs compiled functions on the memory of a library that orders the work itself, with no copy and no wait.

DLPack waits for the device whenever shared memory is let go. A front end can do better: it makes our queue and its
library's wait for each other around a call, and has that library allocate the results.
"""

from collections.abc import Sequence
from math import gcd
from typing import Any, NamedTuple

from opwright.backends.device import ALIGNMENT, Device, Memory
from opwright.compiler import primitives
from opwright.compiler.trace import Node, Trace
from opwright.errors import require
from opwright.kernels.core.views import Shape, extremes
from opwright.runtime.compiled import Compiled, _signature
from opwright.runtime.plan import Plan
from opwright.runtime.segments import Segments
from opwright.tensors.dtypes import plain_dtype
from opwright.tensors.layout import Layout
from opwright.tensors.storage import Storage
from opwright.tensors.tensor import Tensor

#: An address is an offset into this.
_ADDRESS_SPACE = Memory(1 << 64, 0)


def borrow(address: int, dtype: str, shape: Shape, strides: Shape, device: Device, constant: bool = False) -> Tensor:
    """A tensor on memory that the caller keeps alive. If it is `constant`, what depends only on it may be folded."""
    layout = Layout.of(plain_dtype(dtype), shape, device, strides, gcd(16, address))
    offset = address % ALIGNMENT  # kernels assume aligned allocations. The bytes before it are not touched.
    memory = Memory(offset + layout.span()[1], address - offset)
    return Tensor(Storage(memory, memory if constant else None), layout, offset)


def is_whole(x: Tensor) -> bool:
    """Whether a traced tensor is all of a newly computed value, in row-major order."""
    base = x._base
    return isinstance(base, Node) and base.kind != "input" and x._layout.contiguous and x.size == base.size


def origin(x: Tensor) -> object:
    """The same object for all views of one value."""
    return x._base


def as_strided(flat: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> Tensor:
    """A view of a vector, with strides and an offset that count its elements."""
    low, high = extremes(tuple(shape), tuple(strides))
    inside = 0 in shape or (offset + low >= 0 and offset + high < flat.size)
    require(inside, f"as_strided: strides {tuple(strides)} from {offset} reach outside {flat.size} elements")
    (step,) = flat._layout.strides
    return flat._view((tuple(shape), tuple(step * stride for stride in strides), step * offset))


def check_indices(indices: Tensor, extent: int, message: str = "index {} is out of range") -> None:
    """Make the call raise `IndexError` unless every index lies in [0, extent)."""
    primitives.check_indices(indices, 0, extent - 1, message)


class OnAddresses(NamedTuple):
    """A plan for one signature, on a device whose memory has plain addresses."""

    plan: Plan
    #: Those of the results, which are row-major.
    shapes: list[Shape]

    def launch(self, addresses: Sequence[int]) -> None:
        """Takes the addresses of the tensors among the arguments, and then where the results go."""
        self.plan.launch([(_ADDRESS_SPACE, address) for address in addresses])


class Borrowing(Compiled[..., Any]):
    """A compiled function that can put its results in the other library's memory. It returns a list of tensors."""

    def on_addresses(self, *args: Any) -> OnAddresses | None:
        """The plan for these arguments. None if it spans devices, or if a result is not a buffer of its own."""
        key, tensors = _signature(args, {}, self._precision)
        plan = (self._plans.get(key) or self._remember(key, args, {})).plan
        if not isinstance(plan, Plan) or (layouts := plan.whole_results(len(tensors))) is None:
            return None
        devices = {plan.device, *(x.device for x in tensors)}
        whole = len(devices) == 1 and all(layout.contiguous for layout in layouts)
        return OnAddresses(plan, [layout.shape for layout in layouts]) if whole else None

    def _plan(self, trace: Trace, outputs: list[Tensor], prepare: bool) -> Plan | Segments:
        plan = super()._plan(trace, outputs, prepare=False)
        if isinstance(plan, Plan):
            plan.checks_early = True
        if prepare:
            plan.prepare()
        return plan
