"""Assembles a SPIR-V module: its sections, and its types and constants, each declared once."""

import struct
from collections.abc import Iterator
from enum import Enum
from itertools import chain

from opwright.backends.spirv.codes import OPCODES, Capability, Decoration, StorageClass
from opwright.ir import DType, boolean, u32

_MAGIC = 0x07230203
_INTEGER_CAPABILITIES = {8: Capability.Int8, 16: Capability.Int16, 64: Capability.Int64}
_FLOAT_CAPABILITIES = {16: Capability.Float16, 64: Capability.Float64}


class Id(int):
    """The name of a result, as opposed to a literal number."""


#: The name of an opcode without "Op", then its operands.
Instruction = tuple[int | str, ...]


class Module:
    def __init__(self, version: tuple[int, int], library: str, models: tuple[int, int]) -> None:
        """`library` names the extended instructions, and `models` are the addressing and the memory model."""
        self.version = version
        self.entries: list[Instruction] = []
        self.modes: list[Instruction] = []
        self.annotations: list[Instruction] = []
        self.declarations: list[Instruction] = []
        self.code: list[Instruction] = []
        #: Ids of what is declared once for all kernels, by any key.
        self.known: dict[object, Id] = {}
        self._capabilities: set[Capability] = set()
        self._extensions: set[str] = set()
        self._last = 0
        self.library = self.new_id()
        self._preamble: list[Instruction] = [("ExtInstImport", self.library, library), ("MemoryModel", *models)]

    def new_id(self) -> Id:
        self._last += 1
        return Id(self._last)

    def require(self, *capabilities: Capability, extension: str = "") -> None:
        self._capabilities.update(capabilities)
        if extension:
            self._extensions.add(extension)

    def decorate(self, target: Id, decoration: Decoration, *operands: int | str) -> None:
        self.annotations.append(("Decorate", target, decoration, *operands))

    def declare(self, op: str, *operands: int) -> Id:
        """A type or a constant. A constant's first operand is its type."""
        key = (op, *operands)
        if (found := self.known.get(key)) is None:
            found = self.known[key] = self.new_id()
            before = 0 if op.startswith("Type") else 1
            self.declarations.append((op, *operands[:before], found, *operands[before:]))
        return found

    def type(self, dtype: DType, lanes: int = 1) -> Id:
        """Integer types have no sign, which lies in the instructions, and a half is its 16 bits."""
        key = (dtype.name, lanes)
        if key not in self.known:
            self.known[key] = self.declare("TypeVector", self.type(dtype), lanes) if lanes > 1 else self._scalar(dtype)
        return self.known[key]

    def _scalar(self, dtype: DType) -> Id:
        if dtype is boolean:
            return self.declare("TypeBool")
        if dtype.is_float and not dtype.is_half:
            return self.float_type(dtype.bits)
        if dtype.bits != 32:
            self.require(_INTEGER_CAPABILITIES[dtype.bits])
        return self.declare("TypeInt", dtype.bits, 0)

    def float_type(self, bits: int) -> Id:
        if bits != 32:
            self.require(_FLOAT_CAPABILITIES[bits])
        return self.declare("TypeFloat", bits)

    def pointer(self, storage: StorageClass, target: Id) -> Id:
        return self.declare("TypePointer", storage, target)

    def array(self, element: Id, size: int) -> Id:
        return self.declare("TypeArray", element, self.constant(size))

    def constant(self, number: float, dtype: DType = u32) -> Id:
        if dtype is boolean:
            return self.declare("ConstantTrue" if number else "ConstantFalse", self.type(dtype))
        if dtype.is_float and not dtype.is_half:
            bits = int.from_bytes(struct.pack("<f" if dtype.bits == 32 else "<d", number), "little")
        else:
            bits = int(number) % (1 << dtype.bits)
        return self.declare(
            "Constant", self.type(dtype), *((bits,) if dtype.bits < 64 else divmod(bits, 1 << 32)[::-1])
        )

    def variable(self, storage: StorageClass, target: Id, *initializer: Id) -> Id:
        """A variable outside any function."""
        pointer = self.pointer(storage, target)
        variable = self.new_id()
        self.declarations.append(("Variable", pointer, variable, storage, *initializer))
        return variable

    def _instructions(self) -> Iterator[Instruction]:
        return chain(
            (("Capability", capability) for capability in sorted(self._capabilities)),
            (("Extension", extension) for extension in sorted(self._extensions)),
            *(self._preamble, self.entries, self.modes, self.annotations, self.declarations, self.code),
        )

    def binary(self) -> bytes:
        words = [_MAGIC, self.version[0] << 16 | self.version[1] << 8, 0, self._last + 1, 0]
        for op, *operands in self._instructions():
            start = len(words)
            words.append(OPCODES[str(op)])
            for operand in operands:
                if isinstance(operand, str):
                    text = operand.encode()
                    words += memoryview(text + bytes(4 - len(text) % 4)).cast("I")
                else:
                    words.append(operand)
            words[start] |= (len(words) - start) << 16
        return struct.pack(f"={len(words)}I", *words)

    def text(self) -> str:
        """The instructions with their operands in the order of the binary form."""
        return "\n".join(" ".join([f"Op{op}", *map(_spelled, operands)]) for op, *operands in self._instructions())


def _spelled(operand: int | str) -> str:
    if isinstance(operand, Enum):
        return operand.name
    return f"%{int(operand)}" if isinstance(operand, Id) else repr(operand)
