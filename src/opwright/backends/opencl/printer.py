"""OpenCL C 1.2. A kernel takes each buffer as a memory object and a byte offset, its scalars, and its first group."""

from collections.abc import Sequence
from typing import ClassVar

from opwright.backends.c_printer import CPrinter
from opwright.backends.device import symbol
from opwright.backends.opencl.dialect import Dialect
from opwright.errors import KernelError
from opwright.ir import Array, Capabilities, DType, Kernel, Value, f16
from opwright.ir.nodes import has_barrier, walk
from opwright.ir.scalarize import scalarize
from opwright.ir.types import UNSIGNED

_SPACES = {"buffer": "__global", "shared": "__local", "private": "__private", "table": "__constant"}
_ALIGNED = "__attribute__((aligned(16)))"
_BARRIER = "barrier(CLK_LOCAL_MEM_FENCE);"

#: The name of each table, by its type and its items. Kernels share them, because constant memory is small.
Tables = dict[tuple[str, str], str]


def print_program(kernels: Sequence[Kernel], capabilities: Capabilities, dialect: Dialect) -> str:
    tables: Tables = {}
    texts = [OpenClPrinter(scalarize(kernel, capabilities), capabilities, dialect, tables).text() for kernel in kernels]
    constants = [f"__constant {kind} {name}[] {_ALIGNED} = {{{items}}};" for (kind, items), name in tables.items()]
    return "\n\n".join([*constants, *texts])


class OpenClPrinter(CPrinter):
    types: ClassVar[dict[str, str]] = {
        "bool": "bool", "int8": "char", "int16": "short", "int32": "int", "int64": "long",
        "uint8": "uchar", "uint16": "ushort", "uint32": "uint", "uint64": "ulong",
        "float32": "float", "float64": "double",
    }  # fmt: skip
    long_suffix = "l"

    def __init__(self, kernel: Kernel, capabilities: Capabilities, dialect: Dialect, tables: Tables) -> None:
        super().__init__(kernel)
        self.capabilities = capabilities
        self.dialect = dialect
        for array in kernel.arrays:
            if array.space == "table":
                key = (self.type(array.stored), self.table_items(array))
                self.array_names[array] = tables.setdefault(key, f"table{len(tables)}")

    def open_kernel(self) -> None:
        kernel = self.kernel
        parameters = []
        for array in kernel.buffers:
            parameters.append(f"{self.pointer(array, 'char')}{' restrict' * array.constant} m{array.slot}")
            parameters.append(f"long o{array.slot}")
        parameters += [f"{self.type(scalar.dtype)} p{scalar.attr}" for scalar in kernel.scalars]
        self.line(f"__kernel __attribute__((reqd_work_group_size({kernel.group_size}, 1, 1))){self.subgroup()}")
        self.line(f"void {symbol(kernel.name)}({', '.join([*parameters, 'int first_group'])}) {{")
        for array in kernel.buffers:
            self.line(f"  {self.pointer(array, 'char')} b{array.slot} = m{array.slot} + o{array.slot};")
        for array, name in self.array_names.items():
            if array.space == "shared":
                self.line(f"  __local {self.type(array.stored)} {name}[{array.size}] {_ALIGNED};")
            elif array.space == "private":
                self.line(f"  {self.type(array.stored)} {name}[{array.size}];")

    def subgroup(self) -> str:
        if not any(value.op == "shuffle_xor" for value in walk(self.kernel.body)):
            return ""
        wanted = self.capabilities.subgroup_size
        for size in self.dialect.subgroup_sizes:
            if size >= wanted:
                return f" SUBGROUP({size})"
        raise KernelError(f"{self.kernel.name}: the driver has no subgroups of {wanted}")

    def special(self, value: Value, args: list[str]) -> str | None:
        features = self.dialect.features
        match value.op:
            case "group_id":
                return "first_group + (int)get_group_id(0)"
            case "thread_id":
                return "(int)get_local_id(0)"
            case "shuffle_xor":
                return f"as_{self.type(value.dtype)}(shuffle_xor(as_uint({args[0]}), {value.attr}u))"
            case "cast" if value.dtype is f16:
                return f"narrow({args[0]})"
            case "cast" if value.args[0].dtype is f16:
                return f"widen({args[0]})"
            case "neg" if self.dialect.hides:
                bits = UNSIGNED[value.dtype.itemsize]
                sign = self.hidden(self.literal(1 << (bits.bits - 1), bits), bits)
                return self.reinterpret(f"{self.reinterpret(args[0], value.dtype, bits)} ^ {sign}", bits, value.dtype)
            case "min" | "max":
                return self.hidden(f"{value.op}({self.hidden(args[0], value.dtype)}, {args[1]})", value.dtype)
            case "mul" if value.dtype.is_float and "multiply" in features:
                return f"multiply{value.dtype.bits}({args[0]}, {args[1]})"
            case "mad" if not self.dialect.fast_fma:
                return f"{args[0]} * {args[1]} + {args[2]}"
            case "dot":
                total = args[0]
                count = len(args) // 2
                for code, word in zip(args[1 : 1 + count], args[1 + count :]):
                    total = f"dot_{'s' if value.attr[0] < 0 else 'u'}({code}, {word}, {total})"
                return total
            case "barrier":
                self.line(_BARRIER)
                return ""
            case "if" if self.dialect.splits_branches and has_barrier(value.body) and has_barrier(value.orelse):
                for condition, block in ((args[0], value.body), (f"!{args[0]}", value.orelse)):
                    self.line(f"if ({condition}) {{")
                    self.block(block)
                    self.line(f"}} {_BARRIER}")
                return ""
            case "store_max" | "store_add":
                self.line(f"atomic_{value.op.removeprefix('store_')}(&{self.element(value.attr, args[0])}, {args[1]});")
                return ""
            case "prefetch":
                if "prefetch" in features and value.attr.space == "buffer":
                    self.line(f"fetch(&{self.element(value.attr, args[0])});")
                return ""
        return None

    def hidden(self, text: str, dtype: DType) -> str:
        kind = self.type(dtype)
        return f"({kind})({text} ^ ({kind})(first_group >> 31))" if self.dialect.hides else text

    def reinterpret(self, text: str, source: DType, target: DType) -> str:
        return f"as_{self.type(target)}({text})"

    def pointer(self, array: Array, element: str) -> str:
        return f"{'' if array.writable or array.space == 'table' else 'const '}{_SPACES[array.space]} {element}*"

    def make_vector(self, kind: str, items: list[str]) -> str:
        return f"({kind})({', '.join(items)})"
