"""What both flavours of SPIR-V share: arithmetic and control flow. A flavour adds arguments, memory and threads."""

from abc import ABC, abstractmethod
from typing import ClassVar

from opwright.backends.spirv.codes import LoopControl, MemorySemantics, Scope, StorageClass
from opwright.backends.spirv.module import Id, Instruction, Module
from opwright.errors import KernelError
from opwright.ir import Array, DType, Kernel, Value, boolean, f16, u32
from opwright.ir.nodes import walk

#: The opcode for floats, signed integers, unsigned integers and bools.
_OPCODES = {
    "add": ("FAdd", "IAdd", "IAdd"),
    "sub": ("FSub", "ISub", "ISub"),
    "mul": ("FMul", "IMul", "IMul"),
    "div": ("FDiv", "SDiv", "UDiv"),
    "rem": ("", "", "UMod"),
    "neg": ("FNegate",),
    "and": ("", "BitwiseAnd", "BitwiseAnd", "LogicalAnd"),
    "or": ("", "BitwiseOr", "BitwiseOr", "LogicalOr"),
    "xor": ("", "BitwiseXor", "BitwiseXor", "LogicalNotEqual"),
    "shl": ("", "ShiftLeftLogical", "ShiftLeftLogical"),
    "shr": ("", "ShiftRightArithmetic", "ShiftRightLogical"),
    "lt": ("FOrdLessThan", "SLessThan", "ULessThan"),
    "le": ("FOrdLessThanEqual", "SLessThanEqual", "ULessThanEqual"),
    "eq": ("FOrdEqual", "IEqual", "IEqual"),
    "ne": ("FUnordNotEqual", "INotEqual", "INotEqual"),
}
_COLUMNS = {"float": 0, "int": 1, "uint": 2, "bool": 3}
_FUNCTIONS = {"abs": "fabs", "mad": "fma"} | {name: name for name in ("fma", "sqrt", "floor", "ceil", "trunc", "rint")}


def uses_subgroups(kernel: Kernel) -> bool:
    return any(value.op == "shuffle_xor" or value.op.startswith("mma_") for value in walk(kernel.body))


class Emitter(ABC):
    """Adds one scalarized kernel to a module.

    After its own arguments a kernel takes a uint32 that is added to `group_id`, so that a grid may be launched in
    parts and no part has groups to skip.
    """

    #: The numbers of the extended instructions.
    functions: ClassVar[dict[str, int]]

    def __init__(self, module: Module, kernel: Kernel) -> None:
        self.module = module
        self.kernel = kernel
        self.ids: dict[Value, Id] = {}
        self.arrays: dict[Array, Id] = {}
        #: The variables outside the function that its entry point must list.
        self.interface: list[Id] = []
        self.locals: list[Instruction] = []
        self.code: list[Instruction] = []

    @abstractmethod
    def open_kernel(self) -> list[tuple[Id, Id]]:
        """Declare the arrays and name the scalars. Returns the type and the id of each parameter of the function."""

    @abstractmethod
    def declare_entry(self, function: Id) -> None: ...

    @abstractmethod
    def special(self, value: Value, args: list[Id]) -> Id | None:
        """The result of an instruction that is the flavour's own, or None."""

    @abstractmethod
    def load(self, array: Array, index: Value, lanes: int) -> Id: ...

    @abstractmethod
    def store(self, array: Array, index: Value, stored: Value) -> None: ...

    @abstractmethod
    def pointer(self, array: Array, index: Value, lanes: int) -> Id:
        """To elements of a buffer."""

    def exact(self, result: Id) -> Id:
        """Forbid the driver to merge the float instruction that gave this result with another."""
        return result

    def assigned(self, variable: Value, value: Value) -> Id:
        """What to store when a variable is set to a value."""
        return self.id(value)

    def loop_control(self, loop: Value) -> tuple[int, ...]:
        start, stop, step = loop.args
        counted = all(arg.op == "const" for arg in loop.args)
        return (LoopControl.Unroll if counted and stop.low - start.low <= loop.attr * step.low else 0,)

    def emit(self) -> None:
        module = self.module
        parameters = self.open_kernel()
        self.block(self.kernel.body)
        void = module.declare("TypeVoid")
        function = module.new_id()
        signature = module.declare("TypeFunction", void, *(kind for kind, _ in parameters))
        module.code.append(("Function", void, function, 0, signature))
        module.code += [("FunctionParameter", *parameter) for parameter in parameters]
        module.code += [("Label", module.new_id()), *self.locals, *self.code, ("Return",), ("FunctionEnd",)]
        self.declare_entry(function)

    def op(self, name: str, kind: Id | DType, *operands: int) -> Id:
        result = self.module.new_id()
        self.code.append((name, kind if isinstance(kind, Id) else self.module.type(kind), result, *operands))
        return result

    def call(self, name: str, dtype: Id | DType, *operands: Id) -> Id:
        if name not in self.functions:
            raise KernelError(f"{self.kernel.name}: the device has no native function {name!r}")
        return self.op("ExtInst", dtype, self.module.library, self.functions[name], *operands)

    def local(self, kind: Id) -> Id:
        pointer = self.module.pointer(StorageClass.Function, kind)
        variable = self.module.new_id()
        self.locals.append(("Variable", pointer, variable, StorageClass.Function))
        return variable

    def table(self, array: Array, storage: StorageClass) -> Id:
        module = self.module
        kind = module.array(module.type(array.stored), array.size)
        items = [module.constant(number, array.stored) for number in array.data]
        return module.variable(storage, kind, module.declare("ConstantComposite", kind, *items))

    def id(self, value: Value) -> Id:
        if value.op == "const" and value not in self.ids:
            self.ids[value] = self.module.constant(value.attr, value.dtype)
        return self.ids[value]

    def block(self, block: list[Value]) -> None:
        for value in block:
            args = [self.id(arg) for arg in value.args]
            match value.op:
                case "loop":
                    self.loop(value, *args)
                case "if":
                    self.branch(value, *args)
                case "store":
                    self.store(value.attr, *value.args)
                case "store_max" | "store_add":
                    atomic = "AtomicSMax" if value.op == "store_max" else "AtomicIAdd"
                    scope, relaxed = self.module.constant(Scope.Device), self.module.constant(0)
                    self.op(atomic, value.dtype, self.pointer(value.attr, value.args[0], 1), scope, relaxed, args[1])
                case "set":
                    self.code.append(("Store", args[0], self.assigned(*value.args)))
                case "barrier":
                    order = MemorySemantics.AcquireRelease | MemorySemantics.WorkgroupMemory
                    operands = map(self.module.constant, (Scope.Workgroup, Scope.Workgroup, order))
                    self.code.append(("ControlBarrier", *operands))
                case "prefetch":
                    pass  # neither flavour has a hint that may point out of bounds
                case _:
                    self.ids[value] = self.special(value, args) or self.expression(value, args)

    def loop(self, loop: Value, start: Id, stop: Id, step: Id) -> None:
        before, header, body, again, after, following = (self.module.new_id() for _ in range(6))
        self.code += [("Branch", before), ("Label", before), ("Branch", header), ("Label", header)]
        counter = self.ids[loop] = self.op("Phi", loop.dtype, start, before, following, again)
        inside = self.op("SLessThan", boolean, counter, stop)
        self.code.append(("LoopMerge", after, again, *self.loop_control(loop)))
        self.code += [("BranchConditional", inside, body, after), ("Label", body)]
        self.block(loop.body)
        self.code += [("Branch", again), ("Label", again)]
        self.code += [("IAdd", self.module.type(loop.dtype), following, counter, step), ("Branch", header)]
        self.code.append(("Label", after))

    def branch(self, value: Value, condition: Id) -> None:
        then, other, after = (self.module.new_id() for _ in range(3))
        self.code += [("SelectionMerge", after, 0), ("BranchConditional", condition, then, other)]
        for label, block in ((then, value.body), (other, value.orelse)):
            self.code.append(("Label", label))
            self.block(block)
            self.code.append(("Branch", after))
        self.code.append(("Label", after))

    def expression(self, value: Value, args: list[Id]) -> Id:
        op, dtype = value.op, value.dtype
        if op in _OPCODES:
            return self.arithmetic(value, args)
        kind = self.module.type(dtype, value.lanes)
        match op:
            case "assume":
                return args[0]
            case "variable":
                variable = self.local(kind)
                self.code.append(("Store", variable, args[0]))
                return variable
            case "get":
                return self.op("Load", kind, args[0])
            case "load":
                return self.load(value.attr, value.args[0], value.lanes)
            case "lane":
                return self.op("CompositeExtract", kind, args[0], value.attr)
            case "pack":
                return self.op("CompositeConstruct", kind, *args)
            case "select":
                return self.op("Select", kind, *args)
            case "bitcast":
                return args[0] if kind == self.module.type(value.args[0].dtype) else self.op("Bitcast", kind, args[0])
            case "cast":
                return self.convert(value.args[0], dtype)
            case "min" | "max":
                return self.call(f"{'s' if dtype.kind == 'int' else 'u'}_{op}", dtype, *args)
            case "native":
                return self.call(value.attr, dtype, *args)
            case "mad" | "fma":
                return self.exact(self.call("fma", dtype, *args))
        if op not in _FUNCTIONS:
            raise KernelError(f"{self.kernel.name}: the device has no {op} instruction")
        return self.call(_FUNCTIONS[op], dtype, *args)

    def arithmetic(self, value: Value, args: list[Id]) -> Id:
        op = value.op
        dtype = value.dtype
        kind = value.args[0].dtype.kind
        if op in ("div", "rem") and kind == "int" and value.args[0].low >= 0:
            kind = "uint"  # the divisor is always positive
        if op == "rem" and kind == "int":  # Vulkan leaves OpSRem of a negative number undefined
            return self.op("ISub", dtype, args[0], self.op("IMul", dtype, self.op("SDiv", dtype, *args), args[1]))
        result = self.op(_OPCODES[op][_COLUMNS[kind]], dtype, *args)
        return self.exact(result) if dtype.is_float else result

    def convert(self, value: Value, target: DType) -> Id:
        source = value.dtype
        operand = self.id(value)
        if source is f16:
            return self.exact(self.op("FConvert", target, self.op("Bitcast", self.module.float_type(16), operand)))
        if target is f16:
            return self.op("Bitcast", target, self.exact(self.op("FConvert", self.module.float_type(16), operand)))
        if source.is_float and target.is_float:
            return self.exact(self.op("FConvert", target, operand))
        if source.is_float:
            return self.op("ConvertFToS" if target.kind == "int" else "ConvertFToU", target, operand)
        if target.is_float:
            return self.op("ConvertSToF" if source.kind == "int" else "ConvertUToF", target, operand)
        if source.bits == target.bits:
            return operand
        return self.op("SConvert" if value.low < 0 else "UConvert", target, operand)

    def mad32(self, a: Id, b: Id, c: Id) -> Id:
        return self.op("IAdd", u32, self.op("IMul", u32, a, b), c)
