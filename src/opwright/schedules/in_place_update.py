"""Fused in-place update, as in a fused optimiser: one pass reads and writes several states."""

from collections.abc import Callable, Sequence
from typing import Any

from opwright import ir
from opwright.compiler import primitives
from opwright.ir import DType, Value
from opwright.kernels.core.sources import At
from opwright.sizes import gcd
from opwright.tensors.state import State
from opwright.tensors.tensor import Tensor


def update_in_place(
    rule: Callable[..., Sequence[Value]], wide: DType, states: Sequence[State], grad: Tensor, *settings: Any
) -> None:
    """Replace the elements of the states by `rule(*elements, grad, *settings)`, in one pass."""
    capabilities = grad.device.capabilities
    size = grad.size
    count = len(states)
    lanes = capabilities.vector_lanes if capabilities.is_cpu else 4  # a 16-byte access

    def store(at: At, *operands: Any) -> None:
        *sources, (width,) = operands
        place = ir.ramp(at[0] * width, width)
        elements = (ir.cast(x[place] if x.ndim else x[()], wide) for x in sources)
        for state, value in zip(sources[:count], rule(*elements)):
            state[place] = value

    flat = [state.value.reshape(size) for state in states]

    def snapshot(x: Any) -> Any:
        """Copy an operand that may be a view of a state, since the tail's launch runs after the first has written."""
        aliased = isinstance(x, Tensor) and any(primitives.may_alias(x, target) for target in flat)
        return primitives.convert(x, x.dtype) if aliased else x

    # The tail is a launch of its own. A CPU's map would overlap its last two vectors, and update some elements twice.
    vector_end = size - size % lanes
    grad = snapshot(grad).reshape(size)
    settings = tuple(map(snapshot, settings))
    for start, stop in ((0, vector_end), (vector_end, size)):
        if start < stop:
            width = gcd(stop - start, lanes)
            targets = [target[start:stop] for target in flat]
            operands = (grad[start:stop], *settings, (width,))
            primitives.write_views(store, ((stop - start) // width,), targets, *operands, once=[0])
