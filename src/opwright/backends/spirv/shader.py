"""The Shader flavour of SPIR-V, for Vulkan 1.2 and later.

A kernel's arguments lie at 8 bytes each in one uniform block, at set 0 and binding 0, and its buffers are addresses.
"""

from dataclasses import dataclass

from opwright.backends.spirv.codes import (
    GLSL_FUNCTIONS,
    AddressingModel,
    BuiltIn,
    Capability,
    Decoration,
    ExecutionMode,
    ExecutionModel,
    LoopControl,
    MemoryAccess,
    MemoryModel,
    Scope,
    StorageClass,
)
from opwright.backends.spirv.emitter import Emitter, uses_subgroups
from opwright.backends.spirv.module import Id, Module
from opwright.ir import Array, Capabilities, DType, Kernel, Value, bf16, boolean, f16, f32, i32, u16, u32, u64
from opwright.ir.facts import cannot_wrap
from opwright.ir.nodes import array_of, walk
from opwright.ir.scalarize import scalarize

_STORAGE = {"shared": StorageClass.Workgroup, "private": StorageClass.Function, "table": StorageClass.Private}
_NARROW_ACCESS = {1: Capability.StorageBuffer8BitAccess, 2: Capability.StorageBuffer16BitAccess}
_ROW_MAJOR, _COLUMN_MAJOR = 0, 1
_USE_A, _USE_B, _USE_ACCUMULATOR = 0, 1, 2
_FRAGMENT_ROLES = {
    "a": (_USE_A, _ROW_MAJOR),
    "a_transposed": (_USE_A, _COLUMN_MAJOR),
    "b": (_USE_B, _COLUMN_MAJOR),
    "b_transposed": (_USE_B, _ROW_MAJOR),
}
#: Which of a thread's elements of a 16 x 16 matrix is each of `mma.sync`'s, as NVIDIA's driver has them.
#: Vulkan promises no order, so `fragment_layout` tries these on the device before any kernel relies on them.
_BY_ROWS = (0, 1, 4, 5, 2, 3, 6, 7)
_ELEMENT_ORDERS = {_USE_A: _BY_ROWS, _USE_B: tuple(range(8)), _USE_ACCUMULATOR: _BY_ROWS}
_BFLOAT16_ENCODING = 0
_INFINITY, _ONE, _MINUS_ZERO = 0x7F800000, 0x3F800000, 0x80000000


@dataclass(frozen=True)
class Dialect:
    """What a shader depends on besides the capabilities. The tuples list the float widths that have a control."""

    nearest_even: tuple[int, ...] = ()
    keeps_subnormals: tuple[int, ...] = ()
    keeps_specials: tuple[int, ...] = ()
    #: The subgroup that kernels really get. Lowered capabilities may use less of it.
    subgroup_size: int = 1
    #: Lavapipe 22.3 compares an integer as unsigned if it can trace it back to a sign extension to 64 bits.
    hides_sign_extension: bool = False
    #: MoltenVK turns an exact add, subtraction or multiplication into a call of a Metal function that is not optimised.
    #: It leaves `Fma` alone, which an Apple GPU runs as fast, so that stands in for all three.
    only_fma: bool = False

    def full_subgroups(self, kernel: Kernel) -> bool:
        """Whether the kernel's pipeline must ask for full subgroups."""
        return kernel.group_size % self.subgroup_size == 0 and uses_subgroups(kernel)


def shader_module(kernel: Kernel, capabilities: Capabilities, dialect: Dialect) -> Module:
    """A module of one kernel, since a driver parses all of a module for each pipeline."""
    emitter = _ShaderEmitter(scalarize(kernel, capabilities), capabilities, dialect, dialect.full_subgroups(kernel))
    emitter.emit()
    return emitter.module


class _ShaderEmitter(Emitter):
    functions = GLSL_FUNCTIONS | {"fmax": 80, "quick_exp2": GLSL_FUNCTIONS["exp2"]}  # 80 is NMax, which ignores a NaN

    def __init__(self, kernel: Kernel, capabilities: Capabilities, dialect: Dialect, full_subgroups: bool) -> None:
        # Cooperative matrices need Vulkan's memory model, which other kernels can do without.
        self.has_mma = any(value.op.startswith("mma_") for value in walk(kernel.body))
        model = MemoryModel.Vulkan if self.has_mma else MemoryModel.GLSL450
        super().__init__(Module((1, 5), "GLSL.std.450", (AddressingModel.PhysicalStorageBuffer64, model)), kernel)
        self.mma_shape = capabilities.mma_shape or (0, 0, 0)
        self.dialect = dialect
        self.full_subgroups = full_subgroups
        self.widths = _shared_widths(kernel)

    def open_kernel(self) -> list[tuple[Id, Id]]:
        module = self.module
        kernel = self.kernel
        module.require(Capability.Shader, Capability.PhysicalStorageBufferAddresses)
        if self.has_mma:
            module.require(Capability.VulkanMemoryModel)
            module.require(Capability.CooperativeMatrixKHR, extension="SPV_KHR_cooperative_matrix")
        *arguments, self.first_group = self.load_arguments()
        if self.dialect.only_fma:
            self.one, self.minus_zero = (
                self.op("Bitcast", f32, self.hidden(module.constant(bits), u32)) for bits in (_ONE, _MINUS_ZERO)
            )
        self.addresses = {array.slot: address for array, address in zip(kernel.buffers, arguments)}
        self.ids.update(zip(kernel.scalars, arguments[len(kernel.buffers) :]))
        for array in kernel.arrays:
            self.arrays[array] = self.declare_array(array)
        self.interface += [variable for array, variable in self.arrays.items() if array.space != "private"]
        return []

    def load_arguments(self) -> list[Id]:
        module = self.module
        kernel = self.kernel
        dtypes = [u64] * len(kernel.buffers) + [scalar.dtype for scalar in kernel.scalars] + [u32]
        members = [module.type(dtype) for dtype in dtypes]
        variable = module.variable(StorageClass.Uniform, self.block_type(members, ()))
        module.decorate(variable, Decoration.DescriptorSet, 0)
        module.decorate(variable, Decoration.Binding, 0)
        self.interface.append(variable)
        pointers = (module.pointer(StorageClass.Uniform, member) for member in members)
        chains = [self.op("AccessChain", kind, variable, module.constant(at)) for at, kind in enumerate(pointers)]
        return [self.op("Load", member, chain) for member, chain in zip(members, chains)]

    def block_type(self, members: list[Id], decorations: tuple[Decoration, ...]) -> Id:
        """A structure whose members lie 8 bytes apart, each with these decorations."""
        module = self.module
        key = (tuple(members), decorations)
        if key not in module.known:
            block = module.known[key] = module.new_id()
            module.declarations.append(("TypeStruct", block, *members))
            module.decorate(block, Decoration.Block)
            for at in range(len(members)):
                module.annotations.append(("MemberDecorate", block, at, Decoration.Offset, 8 * at))
                module.annotations += [("MemberDecorate", block, at, decoration) for decoration in decorations]
        return module.known[key]

    def declare_array(self, array: Array) -> Id:
        module = self.module
        if array.space == "table":
            variable = self.table(array, StorageClass.Private)
            module.decorate(variable, Decoration.NonWritable)
            return variable
        width = self.widths.get(array, 1)
        kind = module.array(module.type(array.stored, width), -(-array.size // width))
        return self.local(kind) if array.space == "private" else module.variable(StorageClass.Workgroup, kind)

    def declare_entry(self, function: Id) -> None:
        module = self.module
        dialect = self.dialect
        module.entries.append(("EntryPoint", ExecutionModel.GLCompute, function, self.kernel.name, *self.interface))
        module.modes.append(("ExecutionMode", function, ExecutionMode.LocalSize, self.kernel.group_size, 1, 1))
        for name, widths in (
            ("RoundingModeRTE", dialect.nearest_even),
            ("DenormPreserve", dialect.keeps_subnormals),
            ("SignedZeroInfNanPreserve", dialect.keeps_specials),
        ):
            for width in widths:
                module.require(Capability[name])
                module.modes.append(("ExecutionMode", function, ExecutionMode[name], width))

    def exact(self, result: Id) -> Id:
        """`mad` gets the mark too. Without it a driver could reorder a chain of them, as in Cody-Waite reduction."""
        self.module.decorate(result, Decoration.NoContraction)
        return result

    def convert(self, value: Value, target: DType) -> Id:
        widens = value.dtype.kind == "int" and target.is_integer and value.dtype.bits < target.bits == 64
        if widens and value.low < 0 and self.dialect.hides_sign_extension:
            return self.sign_extended(value, target)
        if value.dtype is not f16 or _is_loaded(value):
            return super().convert(value, target)
        # NVIDIA's compiler drops a rounding to f16 and back, even if it is marked exact.
        bits = self.hidden(self.id(value), u16)
        return self.exact(self.op("FConvert", target, self.op("Bitcast", self.module.float_type(16), bits)))

    def hidden(self, word: Id, dtype: DType) -> Id:
        """The same integer, xor-ed with a zero that the driver's optimiser cannot see through."""
        zero = self.op("ShiftRightLogical", u32, self.first_group, self.module.constant(31))
        return self.op("BitwiseXor", dtype, word, zero if dtype is u32 else self.op("UConvert", dtype, zero))

    def as_fma(self, op: str, a: Id, b: Id) -> Id:
        """a * b - 0 or a * 1 + b, which round once. The constants are hidden, so even fast math cannot reorder it."""
        if op == "mul":
            return self.exact(self.call("fma", f32, a, b, self.minus_zero))
        return self.exact(self.call("fma", f32, a, self.one, b if op == "add" else self.op("FNegate", f32, b)))

    def sign_extended(self, value: Value, target: DType) -> Id:
        """OpSConvert by other means: zero-extend, flip the sign bit, and subtract it."""
        sign = self.module.constant(-value.dtype.min, target)
        wide = self.op("UConvert", target, self.id(value))
        return self.op("ISub", target, self.op("BitwiseXor", target, wide, sign), sign)

    def loop_control(self, loop: Value) -> tuple[int, ...]:
        control = super().loop_control(loop)
        return (LoopControl.PartialCount, loop.attr) if loop.attr > 1 and not control[0] else control

    def special(self, value: Value, args: list[Id]) -> Id | None:
        match value.op:
            case "group_id":
                row = self.built_in(BuiltIn.WorkgroupId, 1)
                width = self.built_in(BuiltIn.NumWorkgroups, 0)
                column = self.op("IAdd", u32, self.built_in(BuiltIn.WorkgroupId, 0), self.first_group)
                return self.mad32(row, width, column)
            case "thread_id" if self.full_subgroups:  # Vulkan does not promise how local ids fall into subgroups
                self.module.require(Capability.GroupNonUniform)
                size = self.module.constant(self.dialect.subgroup_size)
                lane = self.built_in(BuiltIn.SubgroupLocalInvocationId)
                return self.mad32(self.built_in(BuiltIn.SubgroupId), size, lane)
            case "thread_id":
                return self.built_in(BuiltIn.LocalInvocationId, 0)
            case "shuffle_xor":
                self.module.require(Capability.GroupNonUniformShuffle)
                scope = self.module.constant(Scope.Subgroup)
                mask = self.module.constant(value.attr)
                return self.op("GroupNonUniformShuffleXor", value.dtype, scope, args[0], mask)
            case "lt" | "le" | "eq" | "ne" if value.args[0].dtype.is_float:
                return self.compare(value, args)
            case "add" | "sub" | "mul" if value.dtype is f32 and self.dialect.only_fma:
                return self.as_fma(value.op, *args)
            case "div" | "rem" if value.dtype.bits == 64:
                # NVIDIA's compiler otherwise gives neighbouring divisions each other's results, in some of their uses.
                return self.hidden(self.arithmetic(value, args), u64)
            case "dot":
                return self.dot(value, args)
            case "mad_f16x2":
                pair = self.module.declare("TypeVector", self.module.float_type(16), 2)
                halves = (self.op("Bitcast", pair, arg) for arg in args)
                return self.op("Bitcast", u32, self.exact(self.call("fma", pair, *halves)))
        return self.cooperative_matrix(value, args) if value.op.startswith("mma_") else None

    def built_in(self, which: BuiltIn, *axis: int) -> Id:
        module = self.module
        key = ("BuiltIn", which)
        kind = module.type(u32, 3 if axis else 1)
        if key not in module.known:
            variable = module.known[key] = module.variable(StorageClass.Input, kind)
            module.decorate(variable, Decoration.BuiltIn, which)
            self.interface.append(variable)
        loaded = self.op("Load", kind, module.known[key])
        return self.op("CompositeExtract", u32, loaded, *axis) if axis else loaded

    def compare(self, value: Value, args: list[Id]) -> Id:
        """A driver that does not promise NaNs may assume that there are none, so they are found by their bits."""
        result = self.arithmetic(value, args)
        constant = self.module.constant
        if 32 in self.dialect.keeps_specials:
            return result
        for arg in dict.fromkeys(args):
            magnitude = self.op("BitwiseAnd", u32, self.op("Bitcast", u32, arg), constant(0x7FFFFFFF))
            is_nan = self.op("ULessThan", boolean, constant(_INFINITY), magnitude)
            result = self.op("Select", boolean, is_nan, constant(value.op == "ne", boolean), result)
        return result

    def dot(self, value: Value, args: list[Id]) -> Id:
        needs = (Capability.DotProduct, Capability.DotProductInput4x8BitPacked)
        self.module.require(*needs, extension="SPV_KHR_integer_dot_product")
        total = args[0]
        count = len(args) // 2
        packed = 0
        for code, word in zip(args[1 : 1 + count], args[1 + count :]):
            product = self.op("SDot" if value.attr[1] < 128 else "SUDot", i32, word, code, packed)
            total = self.op("IAdd", i32, total, product)
        return total

    def matrix_element(self, dtype: DType) -> Id:
        if dtype is not bf16:
            return self.module.float_type(dtype.bits)
        needs = (Capability.BFloat16TypeKHR, Capability.BFloat16CooperativeMatrixKHR)
        self.module.require(*needs, extension="SPV_KHR_bfloat16")
        return self.module.declare("TypeFloat", 16, _BFLOAT16_ENCODING)

    def matrix_type(self, use: int, dtype: DType = f32) -> Id:
        m, n, k = self.mma_shape
        shape = {_USE_A: (m, k), _USE_B: (k, n), _USE_ACCUMULATOR: (m, n)}[use]
        constants = map(self.module.constant, (Scope.Subgroup, *shape, use))
        return self.module.declare("TypeCooperativeMatrixKHR", self.matrix_element(dtype), *constants)

    def matrix_of(self, use: int, dtype: DType, elements: list[Id]) -> Id:
        """A cooperative matrix from this thread's elements, in the order of `mma.sync`."""
        kind = self.matrix_type(use, dtype)
        matrix = self.op("CompositeConstruct", kind, elements[0])
        for at, element in zip(_ELEMENT_ORDERS[use][1:], elements[1:]):
            matrix = self.op("CompositeInsert", kind, element, matrix, at)
        return matrix

    def cooperative_matrix(self, value: Value, args: list[Id]) -> Id:
        if value.op in ("mma_load", "mma_store"):
            return self.matrix_access(value, args)
        if value.op == "mma_words":
            half = self.matrix_element(value.dtype)
            pairs = [self.op("Bitcast", self.module.declare("TypeVector", half, 2), word) for word in args]
            elements = [self.op("CompositeExtract", half, pair, at) for pair in pairs for at in range(2)]
            return self.matrix_of(_FRAGMENT_ROLES[value.attr][0], value.dtype, elements)
        accumulator = self.matrix_type(_USE_ACCUMULATOR)
        variable = args[0] if args else self.local(accumulator)
        match value.op:
            case "mma_get":
                at = _ELEMENT_ORDERS[_USE_ACCUMULATOR][value.attr]
                return self.op("CompositeExtract", f32, self.op("Load", accumulator, variable), at)
            case "mma_zero":
                total = self.module.declare("ConstantComposite", accumulator, self.module.constant(0, f32))
            case "mma_set":
                total = self.matrix_of(_USE_ACCUMULATOR, f32, args[1:])
            case "mma_add":
                total = self.op("FAdd", accumulator, *(self.op("Load", accumulator, arg) for arg in args))
            case _:
                before = self.op("Load", accumulator, variable)
                total = self.op("CooperativeMatrixMulAddKHR", accumulator, args[1], args[2], before)
        self.code.append(("Store", variable, total))
        return variable

    def matrix_access(self, value: Value, args: list[Id]) -> Id:
        module = self.module
        array = value.attr[0]
        width = self.widths[array]
        pointer = self.element(array, args[0], width)
        stride = module.constant(value.attr[1] // width)
        if value.op == "mma_load":
            use, layout = _FRAGMENT_ROLES[value.attr[2]]
            operands = (pointer, module.constant(layout), stride, *self.access(array, MemoryAccess.MakePointerVisible))
            return self.op("CooperativeMatrixLoadKHR", self.matrix_type(use, value.dtype), *operands)
        total = self.op("Load", self.matrix_type(_USE_ACCUMULATOR), args[1])
        access = self.access(array, MemoryAccess.MakePointerAvailable)
        self.code.append(("CooperativeMatrixStoreKHR", pointer, total, module.constant(_ROW_MAJOR), stride, *access))
        return total

    def load(self, array: Array, index: Value, lanes: int) -> Id:
        kind = self.module.type(array.stored, lanes)
        pointers = self.pointers(array, index, lanes)
        access = self.access(array, MemoryAccess.MakePointerVisible, lanes)
        if len(pointers) == 1:
            return self.op("Load", kind, pointers[0], *access)
        return self.op("CompositeConstruct", kind, *(self.op("Load", array.stored, at, *access) for at in pointers))

    def store(self, array: Array, index: Value, stored: Value) -> None:
        pointers = self.pointers(array, index, stored.lanes)
        whole = self.id(stored)
        access = self.access(array, MemoryAccess.MakePointerAvailable, stored.lanes)
        for lane, pointer in enumerate(pointers):
            part = whole if len(pointers) == 1 else self.op("CompositeExtract", array.stored, whole, lane)
            self.code.append(("Store", pointer, part, *access))

    def access(self, array: Array, coherence: MemoryAccess, lanes: int = 1) -> tuple[int, ...]:
        """The memory operands of a load or a store."""
        if array.space == "buffer":
            return MemoryAccess.Aligned, lanes * array.stored.itemsize
        if array.space == "shared" and self.has_mma:
            return coherence | MemoryAccess.NonPrivatePointer, self.module.constant(Scope.Workgroup)
        return ()

    def pointers(self, array: Array, index: Value, lanes: int) -> list[Id]:
        """One pointer to all the lanes if the array's type allows, else one to each."""
        if array.space == "buffer":
            return [self.pointer(array, index, lanes)]
        first = self.convert(index, u32)
        if lanes == self.widths.get(array, 1):
            return [self.element(array, first, lanes)]
        others = [self.op("IAdd", u32, first, self.module.constant(lane)) for lane in range(1, lanes)]
        return [self.element(array, position, 1) for position in (first, *others)]

    def element(self, array: Array, index: Id, lanes: int) -> Id:
        module = self.module
        width = self.widths.get(array, 1)
        path = [index]
        if width > 1:
            path = [self.op("ShiftRightLogical", u32, index, module.constant(width.bit_length() - 1))]
            if lanes == 1:
                path.append(self.op("BitwiseAnd", u32, index, module.constant(width - 1)))
        kind = module.pointer(_STORAGE[array.space], module.type(array.stored, lanes))
        return self.op("AccessChain", kind, self.arrays[array], *path)

    def pointer(self, array: Array, index: Value, lanes: int) -> Id:
        """The address is worked out in integers, since an access chain takes no negative index."""
        module = self.module
        size = array.stored.itemsize
        extra = 0
        if size in _NARROW_ACCESS:
            module.require(_NARROW_ACCESS[size])
        while index.op == "add" and index.args[1].op == "const" and cannot_wrap(index):
            index, extra = index.args[0], extra + index.args[1].attr  # so that neighbours share one 64-bit address
        offset = self.op("IMul", u64, self.convert(index, u64), module.constant(size, u64))
        address = self.op("IAdd", u64, self.addresses[array.slot], offset)
        if extra:
            address = self.op("IAdd", u64, address, module.constant(extra * size, u64))
        # An output may be one of the inputs, so only what no kernel writes is known not to alias.
        promises = (Decoration.NonWritable,) * (not array.writable) + (Decoration.Restrict,) * array.constant
        kind = module.type(array.stored, lanes)
        storage = StorageClass.PhysicalStorageBuffer
        block = self.op("ConvertUToPtr", module.pointer(storage, self.block_type([kind], promises)), address)
        return self.op("AccessChain", module.pointer(storage, kind), block, module.constant(0))


def _shared_widths(kernel: Kernel) -> dict[Array, int]:
    """The lanes of each shared array's widest access. It is declared as such vectors, as pointers cannot be cast."""
    widths: dict[Array, int] = {}
    for value in walk(kernel.body):
        if (array := array_of(value)) is not None and array.space == "shared":
            widths[array] = max(widths.get(array, 1), 4 if value.op.startswith("mma_") else value.lanes)
    return widths


def _is_loaded(value: Value) -> bool:
    """Whether a half's bits come from memory, and not from a conversion in this kernel."""
    while value.op in ("bitcast", "lane", "shr") or (value.op == "cast" and value.dtype.is_integer):
        value = value.args[0]
    return value.op in ("load", "const")
