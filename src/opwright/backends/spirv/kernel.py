"""The Kernel flavour of SPIR-V, which OpenCL and Level Zero drivers take."""

from collections.abc import Sequence

from opwright.backends.device import symbol
from opwright.backends.spirv.codes import (
    OPENCL_FUNCTIONS,
    AddressingModel,
    BuiltIn,
    Capability,
    Decoration,
    ExecutionMode,
    ExecutionModel,
    MemoryAccess,
    MemoryModel,
    StorageClass,
)
from opwright.backends.spirv.emitter import Emitter, uses_subgroups
from opwright.backends.spirv.module import Id, Module
from opwright.ir import Array, Capabilities, DType, Kernel, Value, boolean, u8, u32, u64
from opwright.ir.scalarize import scalarize
from opwright.ir.types import UNSIGNED

_STORAGE = {
    "buffer": StorageClass.CrossWorkgroup,
    "shared": StorageClass.Workgroup,
    "private": StorageClass.Function,
    "table": StorageClass.UniformConstant,
}
_IMPORT = 1


def kernel_module(kernels: Sequence[Kernel], capabilities: Capabilities, subgroup_size: int) -> Module:
    """Kernels with shuffles get subgroups of this size, which is at least that of the capabilities."""
    module = Module((1, 2), "OpenCL.std", (AddressingModel.Physical64, MemoryModel.OpenCL))
    module.require(Capability.Addresses, Capability.Kernel)
    for kernel in kernels:
        _KernelEmitter(module, scalarize(kernel, capabilities), subgroup_size).emit()
    return module


class _KernelEmitter(Emitter):
    functions = OPENCL_FUNCTIONS

    def __init__(self, module: Module, kernel: Kernel, subgroup_size: int) -> None:
        super().__init__(module, kernel)
        self.subgroup_size = subgroup_size

    def open_kernel(self) -> list[tuple[Id, Id]]:
        module = self.module
        kernel = self.kernel
        self.buffers = {array.slot: module.new_id() for array in kernel.buffers}
        self.ids.update((scalar, module.new_id()) for scalar in kernel.scalars)
        self.first_group = module.new_id()
        for array in kernel.arrays:
            self.arrays[array] = self.declare_array(array)
            module.decorate(self.arrays[array], Decoration.Alignment, 16)
        address = module.pointer(StorageClass.CrossWorkgroup, module.type(u8))
        return [
            *((address, parameter) for parameter in self.buffers.values()),
            *((module.type(scalar.dtype), self.ids[scalar]) for scalar in kernel.scalars),
            (module.type(u32), self.first_group),
        ]

    def declare_array(self, array: Array) -> Id:
        module = self.module
        if array.space == "table":
            variable = self.table(array, StorageClass.UniformConstant)
            module.decorate(variable, Decoration.Constant)
            return variable
        kind = module.array(module.type(array.stored), array.size)
        return self.local(kind) if array.space == "private" else module.variable(StorageClass.Workgroup, kind)

    def declare_entry(self, function: Id) -> None:
        module = self.module
        kernel = self.kernel
        module.entries.append(("EntryPoint", ExecutionModel.Kernel, function, symbol(kernel.name), *self.interface))
        module.modes.append(("ExecutionMode", function, ExecutionMode.ContractionOff))
        module.modes.append(("ExecutionMode", function, ExecutionMode.LocalSize, kernel.group_size, 1, 1))
        if uses_subgroups(kernel):
            module.require(Capability.SubgroupDispatch)
            module.modes.append(("ExecutionMode", function, ExecutionMode.SubgroupSize, self.subgroup_size))

    def special(self, value: Value, args: list[Id]) -> Id | None:
        match value.op:
            case "group_id":
                return self.op("IAdd", u32, self.built_in(BuiltIn.WorkgroupId), self.first_group)
            case "thread_id":
                return self.built_in(BuiltIn.LocalInvocationId)
            case "min" | "max":  # Intel's CPU compiler drops a bitwise negation that stands beside one
                name = f"{'s' if value.dtype.kind == 'int' else 'u'}_{value.op}"
                return self.hidden(
                    self.call(name, value.dtype, self.hidden(args[0], value.dtype), args[1]), value.dtype
                )
            case "neg":  # and takes a negated float that lives across a barrier to be the same in every thread
                word = UNSIGNED[value.dtype.itemsize]
                sign = self.hidden(self.module.constant(1 << (word.bits - 1), word), word)
                return self.op(
                    "Bitcast", value.dtype, self.op("BitwiseXor", word, self.op("Bitcast", word, args[0]), sign)
                )
            case "shuffle_xor":
                self.module.require(Capability.SubgroupShuffleINTEL, extension="SPV_INTEL_subgroups")
                return self.op("SubgroupShuffleXorINTEL", value.dtype, args[0], self.module.constant(value.attr))
        return None

    def assigned(self, variable: Value, value: Value) -> Id:
        """Intel's CPU compiler crashes on a loop that copies one variable to another, as in `a, b = b, a + b`."""
        source = value
        while source.op in ("assume", "bitcast", "cast"):
            source = source.args[0]
        copied = source.op == "get" and source.args[0] is not variable
        return self.hidden(self.id(value), value.dtype) if copied else self.id(value)

    def hidden(self, value: Id, dtype: DType) -> Id:
        """The value, through an xor with the first group's top bit, which no compiler can know to be 0."""
        word = UNSIGNED[dtype.itemsize]
        constant = self.module.constant
        never = self.op("SLessThan", boolean, self.first_group, constant(0))
        if dtype is boolean:
            return self.op("LogicalNotEqual", boolean, value, never)
        zero = self.op("Select", word, never, constant(1, word), constant(0, word))
        if self.module.type(dtype) == self.module.type(word):
            return self.op("BitwiseXor", word, value, zero)
        return self.op("Bitcast", dtype, self.op("BitwiseXor", word, self.op("Bitcast", word, value), zero))

    def built_in(self, which: BuiltIn) -> Id:
        module = self.module
        key = ("BuiltIn", which)
        kind = self.module.type(u64, 3)
        if key not in module.known:
            variable = module.known[key] = module.variable(StorageClass.Input, kind)
            module.require(Capability.Linkage)
            module.decorate(variable, Decoration.BuiltIn, which)
            module.decorate(variable, Decoration.Constant)
            module.decorate(variable, Decoration.LinkageAttributes, f"__spirv_BuiltIn{which.name}", _IMPORT)
        if module.known[key] not in self.interface:
            self.interface.append(module.known[key])
        return self.op("UConvert", u32, self.op("CompositeExtract", u64, self.op("Load", kind, module.known[key]), 0))

    def load(self, array: Array, index: Value, lanes: int) -> Id:
        pointer = self.pointer(array, index, lanes)
        size = lanes * array.stored.itemsize
        return self.op("Load", self.module.type(array.stored, lanes), pointer, MemoryAccess.Aligned, size)

    def store(self, array: Array, index: Value, stored: Value) -> None:
        pointer = self.pointer(array, index, stored.lanes)
        size = stored.lanes * array.stored.itemsize
        self.code.append(("Store", pointer, self.id(stored), MemoryAccess.Aligned, size))

    def pointer(self, array: Array, index: Value, lanes: int) -> Id:
        module = self.module
        storage = _STORAGE[array.space]
        base = self.buffers[array.slot] if array.space == "buffer" else self.arrays[array]
        kind = module.pointer(storage, module.type(array.stored))
        element = self.op("PtrAccessChain", kind, self.op("Bitcast", kind, base), self.convert(index, u64))
        if lanes == 1:
            return element
        return self.op("Bitcast", module.pointer(storage, module.type(array.stored, lanes)), element)
