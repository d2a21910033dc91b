"""The rules that every kernel must keep, checked before a back end sees it."""

from opwright.errors import KernelError
from opwright.ir.nodes import TMA, Kernel, Value, array_of, walk
from opwright.ir.target import Capabilities
from opwright.ir.types import f64


def verify(kernel: Kernel, capabilities: Capabilities) -> None:
    try:
        _check_limits(kernel, capabilities)
        _check_scopes(kernel.body, set(kernel.scalars))
        values = walk(kernel.body)
        for value in values:
            _check_instruction(value, capabilities)
        if any(value.op == "barrier" for value in values):
            _check_barriers(kernel.body)
    except KernelError as error:
        raise KernelError(f"{kernel.name}: {error}") from None


def _check_limits(kernel: Kernel, capabilities: Capabilities) -> None:
    if kernel.group_size > capabilities.max_group_size:
        raise KernelError(f"a group of {kernel.group_size} exceeds the device's {capabilities.max_group_size}")
    used = sum(-(-array.size * array.dtype.itemsize // 16) * 16 for array in kernel.arrays if array.space == "shared")
    if used > capabilities.shared_bytes:
        raise KernelError(f"{used} bytes of shared arrays exceed the device's {capabilities.shared_bytes}")


def _check_scopes(block: list[Value], visible: set[Value]) -> None:
    for value in block:
        for arg in value.args:
            if arg.op != "const" and arg not in visible:
                raise KernelError(f"{value.op} uses a value outside the loop or branch that made it: use a Variable")
        visible.add(value)
        if value.op in ("loop", "if"):
            _check_scopes(value.body, visible)
            _check_scopes(value.orelse, visible)
            visible.remove(value)
    visible.difference_update(block)


def _check_instruction(value: Value, capabilities: Capabilities) -> None:
    if value.op in ("div", "rem") and not value.dtype.is_float and value.args[1].low < 1:
        divisor = value.args[1]
        raise KernelError(
            f"an integer divisor in {divisor.low}..{divisor.high} is not provably positive: use maximum(divisor, 1)"
        )
    if value.dtype is f64 and not capabilities.float64:
        raise KernelError("the device has no float64")
    if value.op == "shuffle_xor" and value.attr >= capabilities.subgroup_size:
        raise KernelError(f"shuffle_xor with mask {value.attr} leaves the subgroup of {capabilities.subgroup_size}")
    if value.op.startswith("amx_") and not capabilities.amx:
        raise KernelError("the device has no AMX")
    if value.op.startswith("mma_") and capabilities.mma_shape is None:
        raise KernelError("the device has no MMA instruction")
    if value.op in ("mma_get", "mma_set", "mma_words") and not capabilities.mma_registers:
        raise KernelError("the layout of the device's MMA fragments is not known")
    if value.op.startswith(("mma_sync", "mma_pack", "async_")) and not capabilities.mma_sync:
        raise KernelError(f"the device has no {value.op} instruction")
    if value.op.startswith(("wgmma", *TMA)) and not capabilities.wgmma:
        raise KernelError("the device has no wgmma instruction")
    array = array_of(value)
    if array is None or value.op in ("prefetch", "claim", "wgmma"):
        return
    if value.op in ("store", "stream", "store_max", "store_add") and not array.writable:
        raise KernelError("it stores to an array that is not writable")
    index = value.args[0]
    reach = 1 if value.op == "gather" else value.lanes
    if array.space != "buffer" and (index.high < 0 or index.low + reach > array.size):
        raise KernelError(f"index {index.low}..{index.high} is outside a {array.space} array of {array.size}")


def _check_barriers(body: list[Value]) -> None:
    """A barrier that only some threads of a workgroup reach would hang, so none may depend on the thread."""
    varying: set[Value] = set()

    def visit(block: list[Value], divergent: bool) -> None:
        for value in block:
            private = (array := array_of(value)) is not None and array.space == "private"
            if value.op == "thread_id" or private or not varying.isdisjoint(value.args):
                varying.add(value)
            if value.op == "set" and (divergent or value in varying):
                varying.add(value.args[0])
            elif value.op == "barrier" and divergent:
                raise KernelError("a barrier lies in a loop or branch that depends on the thread")
            elif value.op in ("loop", "if"):
                visit(value.body + value.orelse, divergent or value in varying)

    count = -1
    while count != len(varying):  # a variable set late in a loop varies early in its next iteration
        count = len(varying)
        visit(body, False)
