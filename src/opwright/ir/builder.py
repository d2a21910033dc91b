"""Collects the instructions that Python code emits while a kernel is built.

Every instruction passes through here, so for speed it uses plain loops and comparisons, not `max` or generators.
"""

from __future__ import annotations

import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from math import lcm
from typing import TYPE_CHECKING, Any

from opwright.errors import KernelError
from opwright.ir import facts, nodes, simplify
from opwright.ir.target import Capabilities
from opwright.ir.types import DType, f32, i32, to_float32

if TYPE_CHECKING:
    from opwright.ir.nodes import Value


class Release(IntEnum):
    """What may be hoisted out of a block in which it is invariant. A load may leave only a loop that surely runs."""

    NOTHING = 0
    ARITHMETIC = 1
    LOADS = 2


class Builder:
    def __init__(self, capabilities: Capabilities, group_size: int) -> None:
        self.capabilities = capabilities
        self.group_size = group_size
        self.blocks: list[list[Value]] = [[]]
        #: For common subexpression elimination: the pure instructions of the open blocks, and each block's keys.
        self.known: dict[object, Value] = {}
        self.keys: list[list[object]] = [[]]
        self.releases = [Release.NOTHING]
        self.constants: dict[object, Value] = {}
        self.left_a_loop = self.is_brief = False
        #: Shared arrays that no thread reads any more, by their dtype and size.
        self.spare: dict[tuple[DType, int], list[Any]] = {}

    def outermost(self, op: str, args: tuple[Value, ...]) -> int:
        """The depth of the outermost open block in which a pure instruction may stand."""
        depth = len(self.blocks) - 1
        lowest = 0
        for arg in args:
            if arg.depth > lowest:
                lowest = arg.depth
        if depth <= lowest:
            return depth
        needed = Release.LOADS if op in ("load", "gather") else Release.ARITHMETIC
        while depth > lowest and self.releases[depth] >= needed:
            depth -= 1
        return depth

    @contextmanager
    def inside(self, block: list[Value], release: Release = Release.NOTHING) -> Iterator[None]:
        self.blocks.append(block)
        self.releases.append(release)
        self.keys.append([])
        try:
            yield
        except GeneratorExit:
            self.left_a_loop = True
            raise
        finally:
            self.blocks.pop()
            self.releases.pop()
            for key in self.keys.pop():
                self.known.pop(key, None)


class _Local(threading.local):
    builder: Builder | None = None


_local = _Local()


@contextmanager
def building(capabilities: Capabilities, group_size: int) -> Iterator[Builder]:
    outer = _local.builder
    _local.builder = builder = Builder(capabilities, group_size)
    try:
        yield builder
    finally:
        _local.builder = outer


def current() -> Builder:
    builder = _local.builder
    if builder is None:
        raise KernelError("the kernel language works only inside a formula or kernel that is being built")
    return builder


def capabilities() -> Capabilities:
    """What the device that this kernel is being built for can do."""
    return current().capabilities


def constant(number: float, dtype: DType, lanes: int = 1) -> Value:
    """A constant. Floats are rounded to the type and integers wrapped; a half is given by its bits."""
    if dtype.is_float and not dtype.is_half:
        number = to_float32(number) if dtype is f32 else float(number)
        key: object = (dtype.name, struct.pack("d", number))
    else:
        if type(number) is not int or not 0 <= number <= dtype.max or dtype.is_half:
            number = dtype.wrap(int(number))
        key = (dtype.name, number)
    constants = current().constants
    value = constants.get(key)
    if value is None:
        value = constants[key] = nodes.Value("const", dtype, attr=number)
        if not dtype.is_float:
            value.low = value.high = int(number)
            value.multiple = abs(value.low)
    return value if lanes == 1 else pure("splat", dtype, lanes, (value,))


def append(op: str, dtype: DType = i32, lanes: int = 1, args: tuple[Value, ...] = (), attr: Any = None) -> Value:
    """Emit an instruction whose place in the order matters."""
    value = nodes.Value(op, dtype, lanes, args, attr)
    blocks = current().blocks
    value.depth = len(blocks) - 1
    blocks[-1].append(value)
    return value


def pure(op: str, dtype: DType, lanes: int, args: tuple[Value, ...], attr: Any = None) -> Value:
    """Emit an instruction that depends only on its operands, or find a simpler value that equals it."""
    builder = current()
    key = (op, dtype.name, lanes, args, attr)
    if (found := builder.known.get(key)) is not None:
        return found
    value = simplify.rewrite(op, dtype, lanes, args, attr)
    if not dtype.is_float:
        low, high, multiple = facts.infer(op, dtype, args, attr)
        if value is None and low == high and op not in ("splat", "pack"):
            value = constant(low, dtype, lanes)
    depth = builder.outermost(op, args)
    if value is None:
        value = nodes.Value(op, dtype, lanes, args, attr)
        value.depth = depth
        block = builder.blocks[depth]
        block.insert(len(block) - (block is not builder.blocks[-1]), value)  # before the loop that is still open
    if not dtype.is_float and value.op not in ("const", "param"):
        narrow(value, low, high, multiple)
    if value.depth > depth:
        depth = min(value.depth, len(builder.keys) - 1)
    builder.known[key] = value
    builder.keys[depth].append(key)
    return value


def narrow(value: Value, low: int, high: int, multiple: int = 1) -> Value:
    """Add to what is known of a value. The facts must hold wherever the value can be used."""
    if low > value.low:
        value.low = low
    if high < value.high:
        value.high = high
    if multiple != 1:
        value.multiple = lcm(value.multiple, multiple)
    return value
