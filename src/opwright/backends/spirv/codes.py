"""The numbers that the SPIR-V specification gives to what we emit, under its own names."""

from enum import IntEnum

# fmt: off
OPCODES = {
    "Extension": 10, "ExtInstImport": 11, "ExtInst": 12, "MemoryModel": 14, "EntryPoint": 15, "ExecutionMode": 16,
    "Capability": 17, "TypeVoid": 19, "TypeBool": 20, "TypeInt": 21, "TypeFloat": 22, "TypeVector": 23,
    "TypeArray": 28, "TypeStruct": 30, "TypePointer": 32, "TypeFunction": 33, "ConstantTrue": 41, "ConstantFalse": 42,
    "Constant": 43, "ConstantComposite": 44, "Function": 54, "FunctionParameter": 55, "FunctionEnd": 56,
    "Variable": 59, "Load": 61, "Store": 62, "AccessChain": 65, "PtrAccessChain": 67, "Decorate": 71,
    "MemberDecorate": 72, "CompositeConstruct": 80, "CompositeExtract": 81, "CompositeInsert": 82,
    "ConvertFToU": 109, "ConvertFToS": 110,
    "ConvertSToF": 111, "ConvertUToF": 112, "UConvert": 113, "SConvert": 114, "FConvert": 115, "ConvertUToPtr": 120,
    "Bitcast": 124, "FNegate": 127, "IAdd": 128, "FAdd": 129, "ISub": 130, "FSub": 131, "IMul": 132, "FMul": 133,
    "UDiv": 134, "SDiv": 135, "FDiv": 136, "UMod": 137, "LogicalNotEqual": 165, "LogicalOr": 166, "LogicalAnd": 167,
    "Select": 169, "IEqual": 170, "INotEqual": 171, "ULessThan": 176, "SLessThan": 177, "ULessThanEqual": 178,
    "SLessThanEqual": 179, "FOrdEqual": 180, "FUnordNotEqual": 183, "FOrdLessThan": 184, "FOrdLessThanEqual": 188,
    "ShiftRightLogical": 194, "ShiftRightArithmetic": 195, "ShiftLeftLogical": 196, "BitwiseOr": 197,
    "BitwiseXor": 198, "BitwiseAnd": 199, "ControlBarrier": 224, "AtomicIAdd": 234, "AtomicSMax": 238,
    "Phi": 245, "LoopMerge": 246,
    "SelectionMerge": 247, "Label": 248, "Branch": 249, "BranchConditional": 250, "Return": 253,
    "GroupNonUniformShuffleXor": 346,
    "SDot": 4450, "SUDot": 4452, "TypeCooperativeMatrixKHR": 4456, "CooperativeMatrixLoadKHR": 4457,
    "CooperativeMatrixStoreKHR": 4458, "CooperativeMatrixMulAddKHR": 4459, "SubgroupShuffleXorINTEL": 5574,
}

Capability = IntEnum("Capability", {
    "Shader": 1, "Addresses": 4, "Linkage": 5, "Kernel": 6, "Float16": 9, "Float64": 10, "Int64": 11, "Int16": 22,
    "Int8": 39, "SubgroupDispatch": 58, "GroupNonUniform": 61, "GroupNonUniformShuffle": 65,
    "StorageBuffer16BitAccess": 4433, "StorageBuffer8BitAccess": 4448, "DenormPreserve": 4464,
    "SignedZeroInfNanPreserve": 4466, "RoundingModeRTE": 4467, "VulkanMemoryModel": 5345,
    "PhysicalStorageBufferAddresses": 5347, "SubgroupShuffleINTEL": 5568, "DotProductInput4x8BitPacked": 6018,
    "DotProduct": 6019, "CooperativeMatrixKHR": 6022, "BFloat16TypeKHR": 5116, "BFloat16CooperativeMatrixKHR": 5118,
})
AddressingModel = IntEnum("AddressingModel", {"Physical64": 2, "PhysicalStorageBuffer64": 5348})
MemoryModel = IntEnum("MemoryModel", {"GLSL450": 1, "OpenCL": 2, "Vulkan": 3})
ExecutionModel = IntEnum("ExecutionModel", {"GLCompute": 5, "Kernel": 6})
ExecutionMode = IntEnum("ExecutionMode", {
    "LocalSize": 17, "ContractionOff": 31, "SubgroupSize": 35, "DenormPreserve": 4459,
    "SignedZeroInfNanPreserve": 4461, "RoundingModeRTE": 4462,
})
StorageClass = IntEnum("StorageClass", {
    "UniformConstant": 0, "Input": 1, "Uniform": 2, "Workgroup": 4, "CrossWorkgroup": 5, "Private": 6, "Function": 7,
    "PhysicalStorageBuffer": 5349,
})
Decoration = IntEnum("Decoration", {
    "Block": 2, "BuiltIn": 11, "Restrict": 19, "Constant": 22, "NonWritable": 24, "Binding": 33, "DescriptorSet": 34,
    "Offset": 35, "LinkageAttributes": 41, "NoContraction": 42, "Alignment": 44,
})
BuiltIn = IntEnum("BuiltIn", {
    "NumWorkgroups": 24, "WorkgroupId": 26, "LocalInvocationId": 27, "SubgroupId": 40, "SubgroupLocalInvocationId": 41,
})
Scope = IntEnum("Scope", {"Device": 1, "Workgroup": 2, "Subgroup": 3})
MemorySemantics = IntEnum("MemorySemantics", {"AcquireRelease": 8, "WorkgroupMemory": 256})
MemoryAccess = IntEnum("MemoryAccess", {
    "Aligned": 2, "MakePointerAvailable": 8, "MakePointerVisible": 16, "NonPrivatePointer": 32,
})
LoopControl = IntEnum("LoopControl", {"Unroll": 1, "PartialCount": 256})

#: The extended instructions, by their names in C.
GLSL_FUNCTIONS = {
    "rint": 2, "trunc": 3, "fabs": 4, "floor": 8, "ceil": 9, "sin": 13, "cos": 14, "tan": 15, "asin": 16, "acos": 17,
    "atan": 18, "sinh": 19, "cosh": 20, "tanh": 21, "asinh": 22, "acosh": 23, "atanh": 24, "atan2": 25, "pow": 26,
    "exp": 27, "log": 28, "exp2": 29, "log2": 30, "sqrt": 31, "rsqrt": 32, "u_min": 38, "s_min": 39, "u_max": 41,
    "s_max": 42, "fma": 50,
}
OPENCL_FUNCTIONS = {
    "acos": 0, "acosh": 1, "acospi": 2, "asin": 3, "asinh": 4, "asinpi": 5, "atan": 6, "atan2": 7, "atanh": 8,
    "atanpi": 9, "atan2pi": 10, "cbrt": 11, "ceil": 12, "copysign": 13, "cos": 14, "cosh": 15, "cospi": 16, "erfc": 17,
    "erf": 18, "exp": 19, "exp2": 20, "exp10": 21, "expm1": 22, "fabs": 23, "fdim": 24, "floor": 25, "fma": 26,
    "fmax": 27, "fmin": 28, "fmod": 29, "hypot": 32, "lgamma": 35, "log": 37, "log2": 38, "log10": 39, "log1p": 40,
    "logb": 41, "maxmag": 43, "minmag": 44, "nextafter": 47, "pow": 48, "powr": 50, "remainder": 51, "rint": 53,
    "round": 55, "rsqrt": 56, "sin": 57, "sinh": 59, "sinpi": 60, "sqrt": 61, "tan": 62, "tanh": 63, "tanpi": 64,
    "tgamma": 65, "trunc": 66, "s_max": 156, "u_max": 157, "s_min": 158, "u_min": 159,
}
# fmt: on
