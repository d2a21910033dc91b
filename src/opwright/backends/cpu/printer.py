"""Prints kernels as LLVM text. Each is `void kernel(ptr arguments, i32 group)`, with 8 bytes to an argument."""

import struct
from collections.abc import Sequence

from opwright.backends.cpu import amx
from opwright.backends.cpu.dot import print_byte_pairs, print_dot, print_lookup, print_neon
from opwright.backends.cpu.host import Processor
from opwright.backends.cpu.text import Function, vector
from opwright.ir import Array, DType, Kernel, Value, boolean, f16, f32
from opwright.ir.facts import cannot_wrap
from opwright.ir.nodes import walk

_INTEGER = {"div": "{s}div", "rem": "{s}rem", "shr": "{a}shr", "lt": "icmp {s}lt", "le": "icmp {s}le"}
_INTEGER |= {"eq": "icmp eq", "ne": "icmp ne", **{op: op for op in ("add", "sub", "mul", "and", "or", "xor", "shl")}}
_FLOAT = {"lt": "fcmp olt", "le": "fcmp ole", "eq": "fcmp oeq", "ne": "fcmp une", "neg": "fneg"}
_FLOAT |= {op: f"f{op}" for op in ("add", "sub", "mul", "div")}
_INTRINSICS = {"abs": "fabs", "mad": "fmuladd", **{op: op for op in ("sqrt", "floor", "ceil", "trunc", "rint", "fma")}}


def print_module(kernels: Sequence[Kernel], processor: Processor) -> str:
    declarations: set[str] = set()
    functions = [_Printer(kernel, processor, declarations).text() for kernel in kernels]
    attributes = 'attributes #0 = { nounwind "min-legal-vector-width"="512" "prefer-vector-width"="512" }'
    return "\n".join([*functions, *sorted(declarations), attributes])


def _type(dtype: DType, lanes: int = 1) -> str:
    return vector({"float32": "float", "float64": "double"}.get(dtype.name, f"i{dtype.bits}"), lanes)


def _suffix(dtype: DType, lanes: int) -> str:
    return f"{f'v{lanes}' if lanes > 1 else ''}{'f' if dtype.is_float and not dtype.is_half else 'i'}{dtype.bits}"


def _literal(number: float, dtype: DType) -> str:
    if dtype is boolean:
        return "true" if number else "false"
    if not dtype.is_float or dtype.is_half:
        return str(number)
    if dtype is f32:
        (number,) = struct.unpack("f", struct.pack("f", number))
    return "0x" + struct.pack(">d", number).hex()


class _Printer(Function):
    def __init__(self, kernel: Kernel, processor: Processor, declarations: set[str]) -> None:
        super().__init__(declarations)
        self.kernel = kernel
        self.processor = processor
        self.names: dict[Value, str] = {}
        self.bases: dict[Array, str] = {}

    def text(self) -> str:
        kernel = self.kernel
        for number, array in enumerate(kernel.arrays):
            kind = f"[{array.size} x {_type(array.stored)}]"
            if array.space == "table":
                self.bases[array] = name = f"@{kernel.name}.table{number}"
                items = ", ".join(f"{_type(array.stored)} {_literal(item, array.stored)}" for item in array.data)
                self.declarations.add(f"{name} = private constant {kind} [{items}], align 64")
            else:
                self.bases[array] = self.local(kind)
        kinds = ["ptr"] * len(kernel.buffers) + [_type(scalar.dtype) for scalar in kernel.scalars]
        words = (self.emit(f"getelementptr i64, ptr %arguments, i32 {at}") for at in range(len(kinds)))
        loaded = [self.emit(f"load {kind}, ptr {word}") for kind, word in zip(kinds, words)]
        self.buffers = loaded[: len(kernel.buffers)]
        self.names.update(zip(kernel.scalars, loaded[len(kernel.buffers) :]))
        used = {value.op for value in walk(kernel.body)}
        uses_tiles = any(op.startswith("amx_") for op in used)
        if uses_tiles:
            amx.configure(self)
        self.block(kernel.body)
        if uses_tiles:
            amx.release(self)
        if "stream" in used and self.processor.is_x86:  # there, releasing a lock does not order such stores
            self.call("void", "llvm.x86.sse.sfence")
        return self.finish(f"define void @{kernel.name}(ptr %arguments, i32 %group) #0")

    def name(self, value: Value) -> str:
        return _literal(value.attr, value.dtype) if value.op == "const" else self.names[value]

    def typed(self, value: Value) -> str:
        return f"{_type(value.dtype, value.lanes)} {self.name(value)}"

    def block(self, block: list[Value]) -> None:
        for value in block:
            if value.op == "loop":
                self.loop(value)
            elif value.op == "if":
                self.branch(value)
            elif value.op.startswith("amx_"):
                amx.print_instruction(self, value, self.address(value.attr[0], value.args[0]) if value.args else None)
            else:
                self.names[value] = self.memory(value) or self.lanes(value) or self.arithmetic(value)

    def loop(self, value: Value) -> None:
        start, stop, step = map(self.name, value.args)
        kind = _type(value.dtype)
        cell = self.local(kind)
        body = self.label()
        end = self.label()
        self.line(f"store {kind} {start}, ptr {cell}")
        self.line(f"br i1 {self.emit(f'icmp slt {kind} {start}, {stop}')}, label %{body}, label %{end}")
        self.line(f"{body}:")
        self.names[value] = counter = self.emit(f"load {kind}, ptr {cell}")
        self.block(value.body)
        following = self.emit(f"add nsw {kind} {counter}, {step}")
        self.line(f"store {kind} {following}, ptr {cell}")
        self.line(f"br i1 {self.emit(f'icmp slt {kind} {following}, {stop}')}, label %{body}, label %{end}")
        self.line(f"{end}:")

    def branch(self, value: Value) -> None:
        then, other, end = self.label(), self.label(), self.label()
        self.line(f"br {self.typed(value.args[0])}, label %{then}, label %{other}")
        for label, block in ((then, value.body), (other, value.orelse)):
            self.line(f"{label}:")
            self.block(block)
            self.line(f"br label %{end}")
        self.line(f"{end}:")

    def address(self, array: Array, index: Value) -> str:
        base = self.buffers[array.slot] if array.space == "buffer" else self.bases[array]
        offset = self.typed(index)
        if index.dtype.kind == "uint" and index.high >= 1 << 31 and index.dtype.itemsize == 4:
            wide = vector("i64", index.lanes)  # LLVM takes every index as signed
            offset = f"{wide} {self.emit(f'zext {offset} to {wide}')}"
        return self.emit(f"getelementptr {_type(array.stored)}, ptr {base}, {offset}")

    def memory(self, value: Value) -> str | None:
        kind = _type(value.dtype, value.lanes)
        args = value.args
        size = value.dtype.itemsize
        match value.op:
            case "load":
                return self.emit(f"load {kind}, ptr {self.address(value.attr, args[0])}, align {size}")
            case "store":
                self.line(f"store {self.typed(args[1])}, ptr {self.address(value.attr, args[0])}, align {size}")
            case "stream":
                self.stream(self.typed(args[1]), self.address(value.attr, args[0]), size, value.lanes)
            case "store_max" | "store_add":
                kind = value.op.removeprefix("store_")
                self.emit(f"atomicrmw {kind} ptr {self.address(value.attr, args[0])}, {self.typed(args[1])} monotonic")
            case "gather":
                pointers = f"{vector('ptr', value.lanes)} {self.address(value.attr, args[0])}"
                mask = f"{vector('i1', value.lanes)} splat (i1 true)"
                name = f"llvm.masked.gather.{_suffix(value.dtype, value.lanes)}.v{value.lanes}p0"
                return self.call(kind, name, pointers, f"i32 {size}", mask, f"{kind} poison")
            case "prefetch" | "claim":  # into the L2 cache, which keeps more misses in flight than the L1
                pointer = f"ptr {self.address(value.attr, args[0])}"
                self.call("void", "llvm.prefetch.p0", pointer, f"i32 {int(value.op == 'claim')}", "i32 2", "i32 1")
            case "variable":
                cell = self.local(kind)
                self.line(f"store {self.typed(args[0])}, ptr {cell}")
                return cell
            case "get":
                return self.emit(f"load {kind}, ptr {self.name(args[0])}")
            case "set":
                self.line(f"store {self.typed(args[1])}, ptr {self.name(args[0])}")
            case _:
                return None
        return "none"

    def stream(self, vector: str, address: str, itemsize: int, lanes: int) -> None:
        """A non-temporal store faults unless it is aligned, and only the running kernel knows a buffer's address."""
        size = min(itemsize * lanes, 64)
        low_bits = self.emit(f"and i64 {self.emit(f'ptrtoint ptr {address} to i64')}, {size - 1}")
        aligned, other, end = self.label(), self.label(), self.label()
        self.line(f"br i1 {self.emit(f'icmp eq i64 {low_bits}, 0')}, label %{aligned}, label %{other}")
        for label, how in ((aligned, f"{size}, !nontemporal !{{i32 1}}"), (other, str(itemsize))):
            self.line(f"{label}:")
            self.line(f"store {'volatile ' * (label == other)}{vector}, ptr {address}, align {how}")  # or they merge
            self.line(f"br label %{end}")
        self.line(f"{end}:")

    def lanes(self, value: Value) -> str | None:
        kind = _type(value.dtype, value.lanes)
        args = value.args
        scalar = _type(value.dtype)
        match value.op:
            case "splat":
                return self.splat(self.typed(args[0]), value.lanes)
            case "ramp":
                offsets = ", ".join(f"{scalar} {value.dtype.wrap(offset)}" for offset in value.attr)
                return self.emit(f"add {kind} {self.splat(self.typed(args[0]), value.lanes)}, <{offsets}>")
            case "pack":
                return self.pack([self.typed(arg) for arg in args])
            case "lane":
                return self.emit(f"extractelement {self.typed(args[0])}, i32 {value.attr}")
            case "shuffle":
                mask = f"<{value.lanes} x i32> <{', '.join(f'i32 {lane}' for lane in value.attr)}>"
                return self.emit(f"shufflevector {self.typed(args[0])}, {self.typed(args[1])}, {mask}")
            case "permute":
                return self.permute(value)
            case "all":
                return self.call("i1", f"llvm.vector.reduce.and.v{args[0].lanes}i1", self.typed(args[0]))
        return None

    def each_lane(self, value: Value) -> list[str]:
        kind = _type(value.dtype)
        if value.lanes == 1:
            return [self.typed(value)]
        return [f"{kind} {self.emit(f'extractelement {self.typed(value)}, i32 {at}')}" for at in range(value.lanes)]

    def permute(self, value: Value) -> str:
        source, positions = value.args
        kind = _type(value.dtype, value.lanes)
        words = vector("i32", value.lanes)
        name = {8: ("avx2", "avx2.permd"), 16: ("avx512f", "avx512.permvar.si.512")}.get(value.lanes)
        if name and name[0] in self.processor.features and value.dtype.itemsize == 4:
            bits = self.emit(f"bitcast {self.typed(source)} to {words}")
            moved = self.call(words, f"llvm.x86.{name[1]}", f"{words} {bits}", self.typed(positions))
            return self.emit(f"bitcast {words} {moved} to {kind}")
        picked = (self.emit(f"extractelement {self.typed(source)}, {at}") for at in self.each_lane(positions))
        return self.pack([f"{_type(value.dtype)} {item}" for item in picked])

    def arithmetic(self, value: Value) -> str:
        op = value.op
        kind = _type(value.dtype, value.lanes)
        args = [self.typed(arg) for arg in value.args]
        match op:
            case "group_id":
                return "%group"
            case "assume":
                return self.name(value.args[0])
            case "select":
                return self.emit(f"select {', '.join(args)}")
            case "bitcast":
                return self.emit(f"bitcast {args[0]} to {kind}")
            case "cast":
                return self.cast(value)
            case "dot":
                return print_dot(self, self.processor, [self.name(arg) for arg in value.args], value.lanes, value.attr)
            case "i8mm":
                total, a, b = map(self.name, value.args)
                return print_neon(self, "smmla", total, [(a, b)])
            case "dot_pairs" | "add_halves" | "sign_bytes":
                return print_byte_pairs(self, op, args, value.lanes, value.attr)
            case "dot_bf16":
                pairs = (f"<32 x bfloat> {self.emit(f'bitcast {words} to <32 x bfloat>')}" for words in args[1:])
                return self.call(kind, "llvm.x86.avx512bf16.dpbf16ps.512", args[0], *pairs)
            case "lookup":
                return print_lookup(self, self.processor, args[0], value.lanes, value.attr)
            case "native":
                scalar = _type(value.dtype)
                name = value.attr + ("f" if value.dtype is f32 else "")
                results = [self.call(scalar, name, *lanes) for lanes in zip(*map(self.each_lane, value.args))]
                return results[0] if value.lanes == 1 else self.pack([f"{scalar} {result}" for result in results])
        source = value.args[0].dtype
        sign = "s" if source.kind == "int" else "u"
        if op in _INTRINSICS or op in ("min", "max"):
            name = _INTRINSICS.get(op, sign + op)
            return self.call(kind, f"llvm.{name}.{_suffix(value.dtype, value.lanes)}", *args)
        opcode = _FLOAT[op] if source.is_float else _INTEGER[op].format(s=sign, a="a" if sign == "s" else "l")
        if op in ("div", "rem") and not source.is_float and value.args[0].low >= 0:
            opcode = f"u{op}"
        elif op in ("add", "sub", "mul") and source.kind == "int" and cannot_wrap(value):
            opcode += " nsw"
        result = self.emit(f"{opcode} {', '.join([args[0], *map(self.name, value.args[1:])])}")
        in_range = op not in ("shl", "shr") or 0 <= value.args[1].low <= value.args[1].high < source.bits
        return result if in_range else self.emit(f"freeze {kind} {result}")

    def cast(self, value: Value) -> str:
        (operand,) = value.args
        target = value.dtype
        lanes = value.lanes
        source = operand.dtype
        kind = _type(target, lanes)
        text = self.typed(operand)
        halves = vector("half", lanes)
        if source is f16:
            return self.emit(f"fpext {halves} {self.emit(f'bitcast {text} to {halves}')} to {kind}")
        if target is f16:
            return self.emit(f"bitcast {halves} {self.emit(f'fptrunc {text} to {halves}')} to {kind}")
        if source.is_float and target.is_float:
            return self.emit(f"{'fptrunc' if target is f32 else 'fpext'} {text} to {kind}")
        if source.is_float:  # frozen, because out of range is poison, which even a select would pass on
            opcode = "fptosi" if target.kind == "int" else "fptoui"
            return self.emit(f"freeze {kind} {self.emit(f'{opcode} {text} to {kind}')}")
        if target.is_float:
            signed = source.kind == "int" or operand.high < 1 << (source.bits - 1)
            return self.emit(f"{'sitofp' if signed else 'uitofp'} {text} to {kind}")
        widen = "sext" if source.kind == "int" else "zext"
        opcode = "bitcast" if source.bits == target.bits else "trunc" if source.bits > target.bits else widen
        return self.emit(f"{opcode} {text} to {kind}")
