"""Rewrites a kernel for back ends without vectors.

What remains of them is the wide access: a `load` of 2 or 4 32-bit lanes that is read by `lane`, and a `store` of
such a `pack`. Its address is a multiple of its size.
"""

from dataclasses import replace
from functools import reduce
from math import gcd

from opwright.ir import builder
from opwright.ir.arithmetic import bitcast, bits_of, cast, where
from opwright.ir.arrays import Array
from opwright.ir.kernel import finish
from opwright.ir.nodes import TMA, Kernel, Value
from opwright.ir.target import Capabilities
from opwright.ir.types import UNSIGNED, DType, u32, u64
from opwright.ir.vectors import lane, pack

_ORDERED = frozenset(
    {"variable", "get", "set", "barrier", "shuffle_xor", "prefetch", "store_max", "store_add", "assume"}
)


def scalarize(kernel: Kernel, capabilities: Capabilities) -> Kernel:
    with builder.building(capabilities, kernel.group_size) as built:
        _Scalarizer().block(kernel.body)
    return finish(replace(kernel, body=built.blocks[0]))


class _Scalarizer:
    def __init__(self) -> None:
        self.lanes: dict[Value, list[Value]] = {}
        self.words: dict[int, Array] = {}

    def of(self, value: Value) -> list[Value]:
        if value.op == "const":
            return [builder.constant(value.attr, value.dtype)]
        return [value] if value.op == "param" else self.lanes[value]

    def block(self, block: list[Value]) -> None:
        for value in block:
            args = [self.of(arg) for arg in value.args]
            if value.op in ("loop", "if"):
                self.nested(value, args)
                continue
            self.lanes[value] = self.instruction(value, args)
            for scalar in self.lanes[value]:
                if scalar.op not in ("const", "param"):
                    builder.narrow(scalar, value.low, value.high, value.multiple)

    def nested(self, value: Value, args: list[list[Value]]) -> None:
        copy = builder.append(value.op, value.dtype, 1, tuple(arg[0] for arg in args), value.attr)
        builder.narrow(copy, value.low, value.high, value.multiple)
        copy.body = []
        copy.orelse = []
        self.lanes[value] = [copy]
        for source, target in ((value.body, copy.body), (value.orelse, copy.orelse)):
            with builder.current().inside(target):
                self.block(source)

    def instruction(self, value: Value, args: list[list[Value]]) -> list[Value]:
        op = value.op
        attr = value.attr
        match op:
            case "splat":
                return args[0] * value.lanes
            case "ramp":
                return [args[0][0] + builder.constant(offset, value.dtype) for offset in attr]
            case "pack":
                return [arg[0] for arg in args]
            case "lane":
                return [args[0][attr]]
            case "shuffle":
                return [(args[0] + args[1])[position] for position in attr]
            case "permute":
                return [_pick(args[0], position) for position in args[1]]
            case "all":
                return [reduce(Value.__and__, args[0])]
            case "bitcast" if value.lanes != len(args[0]):
                return _regroup(args[0], value.dtype)
            case "gather":
                return [_load(attr, index, 1) for index in args[0]]
            case "load":
                return self.load(attr, args[0][0], value.lanes)
            case "store":
                self.store(attr, args[0][0], args[1])
                return []
            case "mma_sync" | "mma_pack":
                wide = builder.append(op, value.dtype, value.lanes, tuple(x for arg in args for x in arg), attr)
                return [lane(wide, position) for position in range(wide.lanes)]
        if op.startswith(("wgmma", "async_", *TMA)):
            return [builder.append(op, args=tuple(scalar for arg in args for scalar in arg), attr=attr)]
        emit = builder.append if op in _ORDERED or op.startswith("mma_") else builder.pure
        return [emit(op, value.dtype, 1, lanes, attr) for lanes in (zip(*args) if args else [()])]

    def pieces(self, array: Array, index: Value, count: int) -> list[tuple[int, int, Array, Value]]:
        """Split an access into the widest aligned ones: the first lane and the lanes of each, its array and index."""
        size = array.stored.itemsize
        start = 0
        pieces = []
        while start < count:
            width = gcd(16, array.align, gcd(index.multiple, start) * size)
            width = min(width, 1 << (((count - start) * size).bit_length() - 1))
            if width <= size or width < 4 or (size != 4 and array.space != "buffer") or array.space == "private":
                pieces.append((start, 1, array, index + start))
            elif size == 4:
                pieces.append((start, width // size, array, index + start))
            else:
                words = self.words.setdefault(array.slot, array.view(u32))
                first = index * 2 if size == 8 else index >> (2 if size == 1 else 1)
                pieces.append((start, width // size, words, first + start * size // 4))
            start += pieces[-1][1]
        return pieces

    def load(self, array: Array, index: Value, count: int) -> list[Value]:
        scalars = []
        for _, lanes, source, at in self.pieces(array, index, count):
            wide = _load(source, at, lanes * array.stored.itemsize // source.stored.itemsize)
            scalars += _regroup([lane(wide, position) for position in range(wide.lanes)], array.stored)
        return scalars

    def store(self, array: Array, index: Value, scalars: list[Value]) -> None:
        for start, lanes, target, at in self.pieces(array, index, len(scalars)):
            wide = pack(_regroup(scalars[start : start + lanes], target.stored))
            builder.append("store", target.stored, wide.lanes, (at, wide), target)


def _load(array: Array, index: Value, lanes: int) -> Value:
    return (builder.append if array.writable else builder.pure)("load", array.stored, lanes, (index,), array)


def _pick(options: list[Value], position: Value) -> Value:
    result = options[0]
    for number, option in enumerate(options[1:], 1):
        result = where(position == number, option, result)
    return result


def _regroup(scalars: list[Value], dtype: DType) -> list[Value]:
    """The same bits as scalars of another size."""
    old = scalars[0].dtype.itemsize
    new = dtype.itemsize
    if old == new:
        return [bitcast(scalar, dtype) for scalar in scalars]
    word = u64 if 8 in (old, new) else u32
    words = [cast(bits_of(scalar), word) for scalar in scalars]
    if old > new:
        parts = [each >> (8 * shift) for each in words for shift in range(0, old, new)]
    else:
        runs = (words[start : start + new // old] for start in range(0, len(words), new // old))
        parts = [reduce(Value.__or__, (each << (8 * old * at) for at, each in enumerate(run))) for run in runs]
    return [bitcast(cast(part, UNSIGNED[new]), dtype) for part in parts]
