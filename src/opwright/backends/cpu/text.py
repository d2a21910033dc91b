"""Writes the text of one LLVM function. An operand is passed as its type, a space and its name."""

from collections.abc import Sequence
from itertools import count


def vector(scalar: str, lanes: int) -> str:
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


def _type_of(operand: str) -> str:
    return operand[: operand.index(">") + 1] if operand.startswith("<") else operand.partition(" ")[0]


class Function:
    def __init__(self, declarations: set[str]) -> None:
        self.declarations = declarations
        self._locals: list[str] = []
        self._lines: list[str] = []
        self._numbers = count()

    def line(self, text: str) -> None:
        self._lines.append(text)

    def emit(self, text: str) -> str:
        name = f"%v{next(self._numbers)}"
        self._lines.append(f"{name} = {text}")
        return name

    def label(self) -> str:
        return f"block{next(self._numbers)}"

    def local(self, kind: str) -> str:
        name = f"%local{len(self._locals)}"
        self._locals.append(f"{name} = alloca {kind}, align 64")
        return name

    def call(self, result: str, name: str, *operands: str) -> str:
        self.declarations.add(f"declare {result} @{name}({', '.join(map(_type_of, operands))})")
        text = f"call {result} @{name}({', '.join(operands)})"
        if result != "void":
            return self.emit(text)
        self.line(text)
        return ""

    def splat(self, scalar: str, lanes: int) -> str:
        kind = vector(_type_of(scalar), lanes)
        first = self.emit(f"insertelement {kind} poison, {scalar}, i32 0")
        return self.emit(f"shufflevector {kind} {first}, {kind} poison, <{lanes} x i32> zeroinitializer")

    def pack(self, scalars: Sequence[str]) -> str:
        kind = vector(_type_of(scalars[0]), len(scalars))
        result = "poison"
        for at, scalar in enumerate(scalars):
            result = self.emit(f"insertelement {kind} {result}, {scalar}, i32 {at}")
        return result

    def finish(self, signature: str) -> str:
        return "\n  ".join([signature + " {", *self._locals, *self._lines, "ret void"]) + "\n}"
