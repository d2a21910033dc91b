"""Prints scalarized kernels in a language of the C family. A dialect subclasses `CPrinter`."""

import math
import struct
from abc import ABC, abstractmethod
from typing import ClassVar

from opwright.ir import Array, DType, Kernel, Value, boolean, f32, f64, u16
from opwright.ir.facts import cannot_wrap
from opwright.ir.nodes import array_of, walk
from opwright.ir.types import UNSIGNED

_OPERATORS = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "rem": "%", "and": "&", "or": "|", "xor": "^",
    "shl": "<<", "shr": ">>", "lt": "<", "le": "<=", "eq": "==", "ne": "!=",
}  # fmt: skip
_FUNCTIONS = {"abs": "fabs", "sqrt": "sqrt", "floor": "floor", "ceil": "ceil", "trunc": "trunc", "rint": "rint"}


def _punned(kernel: Kernel) -> dict[int, set[DType]]:
    """The writable buffers that are used as several types, which C would take for different memory."""
    types: dict[int, set[DType]] = {}
    for array in map(array_of, walk(kernel.body)):
        if array is not None and array.space == "buffer" and array.writable:
            types.setdefault(array.slot, set()).add(array.stored)
    return {slot: used for slot, used in types.items() if len(used) > 1}


class CPrinter(ABC):
    """Buffers are named b0, b1... and are byte pointers; scalars are p0, p1..."""

    #: The dialect's name for each type. Halves are printed as uint16.
    types: ClassVar[dict[str, str]]
    #: The suffix of a 64-bit integer literal.
    long_suffix: ClassVar[str]

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.lines: list[str] = []
        self.depth = 0
        self.names: dict[Value, str] = {}
        self.array_names = {array: f"{array.space}{number}" for number, array in enumerate(kernel.arrays)}
        self.punned = _punned(kernel)

    @abstractmethod
    def open_kernel(self) -> None:
        """Print the signature, its opening brace and the declarations of the arrays."""

    @abstractmethod
    def special(self, value: Value, args: list[str]) -> str | None:
        """The expression for an instruction that is the dialect's own, or None. A statement prints itself."""

    @abstractmethod
    def reinterpret(self, text: str, source: DType, target: DType) -> str:
        """The bits of a float as an integer of its size, or the reverse."""

    @abstractmethod
    def pointer(self, array: Array, element: str) -> str:
        """The type of a pointer into the array."""

    @abstractmethod
    def make_vector(self, kind: str, items: list[str]) -> str: ...

    def function(self, name: str, dtype: DType) -> str:
        return name

    def vector_type(self, dtype: DType, lanes: int) -> str:
        return f"{ {'float': 'float', 'int': 'int', 'uint': 'uint'}[dtype.kind] }{lanes}"

    def text(self) -> str:
        self.open_kernel()
        for dtype in sorted(set().union(*self.punned.values()), key=str):
            self.line(f"  typedef {self.type(dtype)} __attribute__((may_alias)) any_{dtype};")
        self.block(self.kernel.body)
        self.line("}")
        return "\n".join(self.lines)

    def line(self, text: str) -> None:
        self.lines.append("  " * self.depth + text)

    def type(self, dtype: DType, lanes: int = 1) -> str:
        return self.vector_type(dtype, lanes) if lanes > 1 else self.types[(u16 if dtype.is_half else dtype).name]

    def name(self, value: Value) -> str:
        if value.op == "const":
            return self.literal(value.attr, value.dtype)
        return f"p{value.attr}" if value.op == "param" else self.names[value]

    def literal(self, number: float, dtype: DType) -> str:
        if dtype is boolean:
            return "true" if number else "false"
        if dtype is f32 or dtype is f64:
            if math.isfinite(number):
                return f"({float(number).hex()}{'f' if dtype is f32 else ''})"
            bits = int.from_bytes(struct.pack("<f" if dtype is f32 else "<d", number), "little")
            unsigned = UNSIGNED[dtype.itemsize]
            return self.reinterpret(self.literal(bits, unsigned), unsigned, dtype)
        suffix = ("u" if dtype.kind == "uint" else "") + (self.long_suffix if dtype.itemsize == 8 else "")
        if dtype.itemsize < 4:
            return f"({self.type(dtype)})({number})"
        if number < 0:  # the lowest value has no positive literal to negate
            return f"({number + 1}{suffix} - 1)" if number == dtype.min else f"({number}{suffix})"
        return f"{number}{suffix}"

    def table_items(self, array: Array) -> str:
        def item(number: float) -> str:  # an initialiser may not reinterpret bits
            if math.isfinite(number):
                return self.literal(number, array.stored)
            return "(0.0f / 0.0f)" if math.isnan(number) else f"({math.copysign(1, number)}f / 0.0f)"

        return ", ".join(map(item, array.data))

    def element(self, array: Array, index: str, lanes: int = 1) -> str:
        """An element of an array, or a wide run of them, as something that can be read or assigned."""
        kind = f"any_{array.stored}" if array.writable and array.slot in self.punned else self.type(array.stored)
        base = self.array_names.get(array) or f"(({self.pointer(array, kind)})b{array.slot})"
        if lanes == 1:
            return f"{base}[{index}]"
        return f"*({self.pointer(array, self.type(array.stored, lanes))})({base} + {index})"

    def block(self, block: list[Value]) -> None:
        self.depth += 1
        for value in block:
            self.names[value] = f"v{len(self.names)}"
            self.statement(value, [self.name(arg) for arg in value.args])
        self.depth -= 1

    def statement(self, value: Value, args: list[str]) -> None:
        name = self.names[value]
        kind = self.type(value.dtype, value.lanes)
        if (text := self.special(value, args)) is not None:
            if text:
                self.line(f"{kind} {name} = {text};")
        elif value.op == "loop":
            if value.attr != 1:
                self.line(f"#pragma unroll {max(value.attr, 1)}")
            self.line(f"for ({kind} {name} = {args[0]}; {name} < {args[1]}; {name} += {args[2]}) {{")
            self.block(value.body)
            self.line("}")
        elif value.op == "if":
            self.line(f"if ({args[0]}) {{")
            self.block(value.body)
            if value.orelse:
                self.line("} else {")
                self.block(value.orelse)
            self.line("}")
        elif value.op == "store":
            self.line(f"{self.element(value.attr, args[0], value.lanes)} = {args[1]};")
        elif value.op == "set":
            self.line(f"{args[0]} = {args[1]};")
        else:
            self.line(f"{kind} {name} = {self.expression(value, args)};")

    def expression(self, value: Value, args: list[str]) -> str:
        op = value.op
        dtype = value.dtype
        if op in ("add", "sub", "mul", "shl") and dtype.kind == "int" and (op == "shl" or not cannot_wrap(value)):
            unsigned = self.type(UNSIGNED[dtype.itemsize])  # signed overflow is undefined in C
            return f"({self.type(dtype)})(({unsigned}){args[0]} {_OPERATORS[op]} ({unsigned}){args[1]})"
        if op in _OPERATORS:
            return f"{args[0]} {_OPERATORS[op]} {args[1]}"
        match op:
            case "variable" | "get" | "assume":
                return args[0]
            case "neg":
                return f"-{args[0]}"
            case "min" | "max":
                return f"{op}({args[0]}, {args[1]})"
            case "select":
                return f"{args[0]} ? {args[1]} : {args[2]}"
            case "bitcast" if not {dtype, value.args[0].dtype}.isdisjoint((f32, f64)):
                return self.reinterpret(args[0], value.args[0].dtype, dtype)
            case "cast" | "bitcast":
                return f"({self.type(dtype)}){args[0]}"
            case "load":
                return self.element(value.attr, args[0], value.lanes)
            case "lane":
                return f"{args[0]}.{'xyzw'[value.attr]}"
            case "pack":
                return self.make_vector(self.type(dtype, value.lanes), args)
        name = value.attr if op == "native" else "fma" if op in ("mad", "fma") else _FUNCTIONS[op]
        return f"{self.function(name, dtype)}({', '.join(args)})"
