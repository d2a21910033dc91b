"""Turns a Python function into a verified kernel."""

from collections.abc import Callable, Sequence

from opwright.errors import KernelError
from opwright.ir.arrays import Array
from opwright.ir.builder import building
from opwright.ir.nodes import EFFECTS, Kernel, Value, array_of, walk
from opwright.ir.target import Capabilities
from opwright.ir.types import DType
from opwright.ir.verify import verify


def buffer(slot: int, dtype: DType, *, writable: bool = False, align: int = 16, constant: bool = False) -> Array:
    """The kernel's buffer argument number `slot`."""
    array = Array("buffer", dtype, slot=slot, align=align, writable=writable)
    array.constant = constant
    return array


def scalar(slot: int, dtype: DType, low: int | None = None, high: int | None = None, multiple: int = 1) -> Value:
    """The kernel's scalar argument number `slot`, of 32 or 64 bits, with what the caller promises of it."""
    value = Value("param", dtype, attr=slot)
    value.low = dtype.min if low is None else low
    value.high = dtype.max if high is None else high
    value.multiple = multiple
    return value


def build_kernel(
    name: str,
    body: Callable[[], None],
    buffers: Sequence[Array],
    scalars: Sequence[Value],
    group_size: int,
    capabilities: Capabilities,
) -> Kernel:
    """Run `body`, and return the instructions that it emitted as a simplified, verified kernel."""
    with building(capabilities, group_size) as builder:
        body()
        if len(builder.blocks) != 1 or builder.left_a_loop:
            raise KernelError(f"{name}: a loop was left with break or return")
    kernel = finish(Kernel(name, list(buffers), list(scalars), [], group_size, builder.blocks[0], builder.is_brief))
    verify(kernel, capabilities)
    return kernel


def finish(kernel: Kernel) -> Kernel:
    """Remove dead code, and list the arrays that remain."""
    read = {value.args[0] for value in walk(kernel.body) if value.op == "get"}
    kernel.body = _live(kernel.body, set(), read)
    arrays = (array_of(value) for value in walk(kernel.body))
    kernel.arrays = list(dict.fromkeys(array for array in arrays if array and array.space != "buffer"))
    return kernel


def _live(block: list[Value], used: set[Value], read: set[Value]) -> list[Value]:
    kept: list[Value] = []
    for value in reversed(block):
        if value.op == "if" and value.args[0].op == "const":
            kept += reversed(_live(value.body if value.args[0].attr else value.orelse, used, read))
            continue
        if value.op in ("loop", "if"):
            value.orelse = _live(value.orelse, used, read)
            value.body = _live(value.body, used, read)
            needed = bool(value.body or value.orelse)
        elif value.op == "set":
            needed = value.args[0] in read
        else:
            needed = value.op in EFFECTS or value in used
        if needed:
            kept.append(value)
            used.update(value.args)
    return kept[::-1]
