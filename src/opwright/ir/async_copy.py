"""`cp.async`, which copies 16 bytes to shared memory without passing through registers. It needs `mma_sync`."""

from opwright.ir import builder, ramps
from opwright.ir.arithmetic import cast
from opwright.ir.arrays import Array
from opwright.ir.nodes import Operand, Value
from opwright.ir.types import boolean


def _masked_load(value: Value) -> tuple[Value, Operand] | None:
    """The load and the condition, if the value is an aligned load of 16 bytes of halves, or else perhaps zeros."""
    if value.op == "select":
        condition, _, other = map(ramps.uniform, value.args)
        inner = _masked_load(value.args[1])
        if condition is None or inner is None or other is None or other.op != "const" or other.attr != 0:
            return None
        return inner[0], condition & inner[1]
    if value.op != "load" or not value.dtype.is_half or value.lanes != 8:
        return None
    aligned = value.attr.space == "buffer" and value.attr.align % 16 == 0 and value.args[0].multiple % 8 == 0
    return (value, True) if aligned else None


def can_copy(value: Value) -> bool:
    """Whether `copy_async` takes this value: an aligned load of 8 halves from a buffer, or `where(c, that, 0)`."""
    return _masked_load(value) is not None


def copy_async(array: Array, index: Value, value: Value, in_bounds: Operand = True) -> None:
    """`cp.async`: start to copy what `value` would load into shared memory, or zeros if it is not in bounds."""
    found = _masked_load(value)
    assert found is not None
    load, condition = found
    builder.append(
        "async_copy", args=(load.args[0], index, cast(in_bounds, boolean) & condition), attr=(load.attr, array)
    )


def commit_copies() -> None:
    """`cp.async.commit_group`: make one group of this thread's copies since the last commit."""
    builder.append("async_commit")


def wait_copies(pending: int) -> None:
    """Wait until at most `pending` groups of copies are in flight, and on Hopper fence for the async proxy.

    After a barrier, wgmmas then see the finished copies and this thread's plain stores.
    """
    builder.append("async_wait", attr=pending)
