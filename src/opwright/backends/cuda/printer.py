"""CUDA C++ that needs no headers. Inline PTX stands in for what they would give."""

from typing import ClassVar

from opwright.backends.c_printer import CPrinter
from opwright.backends.cuda import tma, wgmma
from opwright.backends.device import padded_bytes
from opwright.ir import Array, DType, Kernel, Value, bf16, f16, f32, i32, i64, u32
from opwright.ir.nodes import EFFECTS, TMA, array_of, has_barrier, walk
from opwright.ir.tma import tensor_maps

PRELUDE = r"""
#define INLINE static __device__ __forceinline__
INLINE float widen(unsigned short h) { float f; asm("cvt.f32.f16 %0, %1;" : "=f"(f) : "h"(h)); return f; }
INLINE unsigned short narrow(float f) { unsigned short h; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(h) : "f"(f)); return h; }
INLINE unsigned short narrow_bf16(float f) {
  unsigned short h; asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(h) : "f"(f)); return h; }
INLINE float quick_exp2f(float x) { asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
INLINE float quick_reciprocalf(float x) { asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
INLINE int dot_s(int a, int b, int c) { asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b)); return c; }
INLINE int dot_u(int a, int b, int c) { asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b)); return c; }
INLINE int pick_bytes(int a, int b, int c) { asm("prmt.b32 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b)); return c; }
INLINE int mad_f16x2(int a, int b, int c) { asm("fma.rn.f16x2 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b)); return c; }
// A warp's 16 x 16 accumulator: two of mma.sync's 16 x 8, side by side.
struct Accumulator { float v[8]; };
template <bool TRANSPOSE> INLINE uint4 load_matrices(const unsigned* row) {
  unsigned at = (unsigned)__cvta_generic_to_shared(row);
  uint4 t;
  if (TRANSPOSE) asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                              : "=r"(t.x), "=r"(t.y), "=r"(t.z), "=r"(t.w) : "r"(at) : "memory");
  else asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                    : "=r"(t.x), "=r"(t.y), "=r"(t.z), "=r"(t.w) : "r"(at) : "memory");
  return t;
}
// Each thread of the warp gives the address of one row of a 16 x 16 fragment's four 8 x 8 quarters.
template <bool ACROSS_FIRST, bool TRANSPOSE> INLINE uint4 mma_load(const unsigned* tile, int stride) {
  int lane = threadIdx.x & 31, low = (lane >> 3) & 1, high = lane >> 4;
  int down = ACROSS_FIRST ? high : low, across = ACROSS_FIRST ? low : high;
  return load_matrices<TRANSPOSE>(tile + ((lane & 7) + 8 * down) * stride + 4 * across);
}
#define MMA_SYNC(NAME, T, KIND, R) \
  INLINE T##4 NAME(T c0, T c1, T c2, T c3, int a0, int a1, int a2, int a3, int b0, int b1) { \
    asm volatile("mma.sync.aligned." KIND " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
                 : R(c0), R(c1), R(c2), R(c3) : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1)); \
    return make_##T##4(c0, c1, c2, c3); }
#if __CUDA_ARCH__ >= 800
MMA_SYNC(mma_sync_float16, float, "m16n8k16.row.col.f32.f16.f16.f32", "+f")
#else
INLINE float4 mma_sync_float16(float c0, float c1, float c2, float c3, int a0, int a1, int a2, int a3, int b0, int b1) {
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%8}, {%0,%1,%2,%3};"
               "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%6,%7}, {%9}, {%0,%1,%2,%3};"
               : "+f"(c0), "+f"(c1), "+f"(c2), "+f"(c3) : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
  return make_float4(c0, c1, c2, c3);
}
#endif
MMA_SYNC(mma_sync_bfloat16, float, "m16n8k16.row.col.f32.bf16.bf16.f32", "+f")
MMA_SYNC(mma_sync_int8, int, "m16n8k32.row.col.s32.s8.s8.s32", "+r")
#define MMA_PACK(NAME, KIND) INLINE unsigned NAME(float low, float high) { \
  unsigned word; asm("cvt.rn." KIND ".f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low)); return word; }
MMA_PACK(mma_pack_float16, "f16x2")
MMA_PACK(mma_pack_bfloat16, "bf16x2")
template <auto MMA> INLINE void mma_m16n8k16(float* d, uint4 a, unsigned b0, unsigned b1) {
  float4 sum = MMA(d[0], d[1], d[2], d[3], a.x, a.y, a.z, a.w, b0, b1);
  d[0] = sum.x; d[1] = sum.y; d[2] = sum.z; d[3] = sum.w;
}
template <auto MMA> INLINE void mma_multiply(Accumulator& s, uint4 a, uint4 b) {
  mma_m16n8k16<MMA>(s.v, a, b.x, b.y);
  mma_m16n8k16<MMA>(s.v + 4, a, b.z, b.w);
}
INLINE void mma_add(Accumulator& s, const Accumulator& other) { for (int i = 0; i < 8; i++) s.v[i] += other.v[i]; }
INLINE void mma_store(float* tile, int stride, const Accumulator& s) {
  int lane = threadIdx.x & 31;
  float* at = tile + (lane >> 2) * stride + 2 * (lane & 3);
#pragma unroll
  for (int i = 0; i < 4; i++) *(float2*)(at + 8 * (i & 1) * stride + 4 * (i & 2)) = make_float2(s.v[2*i], s.v[2*i+1]);
}
"""

_FRAGMENT_ROLES = {"a": "false, false", "a_transposed": "true, true", "b": "true, false", "b_transposed": "false, true"}
_LAUNCH_NEXT = 'asm volatile("griddepcontrol.launch_dependents;");'
_REINTERPRET = {"float32": "__int_as_float", "float64": "__longlong_as_double"}


class CudaPrinter(CPrinter):
    types: ClassVar[dict[str, str]] = {
        "bool": "bool", "int8": "signed char", "int16": "short", "int32": "int", "int64": "long long",
        "uint8": "unsigned char", "uint16": "unsigned short", "uint32": "unsigned", "uint64": "unsigned long long",
        "float32": "float", "float64": "double",
    }  # fmt: skip
    long_suffix = "ll"

    def __init__(self, kernel: Kernel, overlap: bool, in_parts: bool = False) -> None:
        """`overlap` is programmatic dependent launch: it may start while the kernel before runs, and waits late.

        With `in_parts` its last argument is its first workgroup, so that its grid can be cut.
        """
        super().__init__(kernel)
        self.in_parts = in_parts
        #: The array of wgmma's operands. It comes first in shared memory, since the swizzle needs 1,024-byte alignment.
        self.swizzled = next((value.attr[0] for value in walk(kernel.body) if value.op == "wgmma"), None)
        self.maps = {id(each): f"map{number}" for number, each in enumerate(tensor_maps(kernel))}
        self.waits: set[Value] = set()
        self.hints = _hint_loads(kernel.body) if overlap else set()
        self.launches_next_at_once = overlap and kernel.is_brief
        self.waits_at_end = overlap and not _place_waits(kernel.body, self.waits, self.hints)

    def open_kernel(self) -> None:
        kernel = self.kernel
        # `__restrict__` lets the compiler move a load across the wait or a barrier. Only a constant buffer's may
        # cross the wait, and a kernel with barriers has put its loads where they hide the most latency.
        has_barriers = has_barrier(kernel.body)
        restricted = {array.slot for array in kernel.buffers if array.constant and not has_barriers}
        parameters = [f"char* {'__restrict__ ' * (array.slot in restricted)}b{array.slot}" for array in kernel.buffers]
        parameters += [f"{self.type(scalar.dtype)} p{scalar.attr}" for scalar in kernel.scalars]
        parameters += [f"const __grid_constant__ TensorMap {name}" for name in self.maps.values()]
        parameters += ["unsigned first_group"] * self.in_parts
        # Unless one block for each SM is enough, ptxas saves registers by sinking prefetched loads to their uses.
        tensor_cores = any(value.op in ("mma_multiply", "mma_sync", "wgmma") for value in walk(kernel.body))
        bounds = f"__launch_bounds__({kernel.group_size}{', 1' * tensor_cores})"
        self.line(f'extern "C" __global__ void {bounds} {kernel.name}({", ".join(parameters)}) {{')
        self.line("  extern __shared__ __align__(1024) char memory[];")
        if self.launches_next_at_once:
            self.line(_LAUNCH_NEXT)
        offset = 0
        for array, name in sorted(self.array_names.items(), key=lambda item: item[0] is not self.swizzled):
            kind = self.type(array.stored)
            if array.space == "shared":
                self.line(f"  {kind}* {name} = ({kind}*)(memory + {offset});")
                offset += padded_bytes(array.size, array.dtype)
            elif array.space == "private":
                self.line(f"  {kind} {name}[{array.size}];")
            else:
                self.line(f"  __align__(16) static const {kind} {name}[] = {{{self.table_items(array)}}};")

    def block(self, block: list[Value]) -> None:
        super().block(block)
        if self.waits_at_end and block is self.kernel.body:
            self.wait()  # every thread waits, so that a kernel's end implies the end of all before it

    def wait(self) -> None:
        self.line('asm volatile("griddepcontrol.wait;" ::: "memory");')
        self.line(_LAUNCH_NEXT)

    def statement(self, value: Value, args: list[str]) -> None:
        if value in self.waits:
            self.wait()
        super().statement(value, args)

    def special(self, value: Value, args: list[str]) -> str | None:
        match value.op:
            case "group_id":
                return "(first_group + blockIdx.x)" if self.in_parts else "blockIdx.x"
            case "thread_id":
                return "threadIdx.x"
            case "load" if value in self.hints:  # past L1, where a stale line would outlive the wait
                return f"__ldcg(&{self.element(value.attr, args[0])})"
            case "shuffle_xor":
                return f"__shfl_xor_sync(0xffffffffu, {args[0]}, {value.attr})"
            case "cast" if value.dtype is f16:
                return f"narrow({args[0]})"
            case "cast" if value.dtype is bf16:
                return f"narrow_bf16({args[0]})"
            case "cast" if value.args[0].dtype is f16:
                return f"widen({args[0]})"
            case "pick_bytes" | "mad_f16x2":
                return f"(unsigned){value.op}({', '.join(args)})"
            case "mma_sync" | "mma_pack":
                return f"{value.op}_{value.attr}({', '.join(args)})"
            case "sync_uniform":
                return f"__shfl_sync(0xffffffffu, {args[0]}, 0)"
            case "dot":
                total = args[0]
                count = len(args) // 2
                for code, word in zip(args[1 : 1 + count], args[1 + count :]):
                    total = f"dot_{'s' if value.attr[0] < 0 else 'u'}({code}, {word}, {total})"
                return total
        statement = self.own_statement(value, args)
        if statement is None:
            return None
        self.line(statement)
        return ""

    def own_statement(self, value: Value, args: list[str]) -> str | None:
        match value.op:
            case "barrier":
                return "__syncthreads();"
            case "store_add":
                return f"atomicAdd(&{self.element(value.attr, args[0])}, {args[1]});"
            case "store_max":
                return f"atomicMax(&{self.element(value.attr, args[0])}, {args[1]});"
            case "prefetch":
                return f'asm volatile("prefetch.global.L2 [%0];" :: "l"(&{self.element(value.attr, args[0])}));'
            case "mma_zero":
                return f"Accumulator {self.names[value]} = {{}};"
            case "mma_load":
                array, stride, role = value.attr
                address = f"(const unsigned*)&{self.element(array, args[0])}"
                by_rows = f"load_matrices<{role.endswith('transposed'):d}>({address})"
                load = f"mma_load<{_FRAGMENT_ROLES[role]}>({address}, {stride})" if stride else by_rows
                return f"uint4 {self.names[value]} = {load};"
            case "mma_words":
                return f"uint4 {self.names[value]} = make_uint4({', '.join(args)});"
            case "mma_get":
                return f"float {self.names[value]} = {args[0]}.v[{value.attr}];"
            case "mma_set":
                return f"{args[0]} = {{{{{', '.join(args[1:])}}}}};"
            case "mma_multiply":
                return f"mma_multiply<mma_sync_{value.args[1].dtype}>({', '.join(args)});"
            case "mma_add":
                return f"mma_add({', '.join(args)});"
            case "mma_store":
                return f"mma_store((float*)&{self.element(value.attr[0], args[0])}, {value.attr[1]}, {args[1]});"
            case "async_copy":
                source, target = map(self.element, value.attr, args)
                return f"copy_async(&{target}, &{source}, {args[2]});"
        shared = "" if self.swizzled is None else self.array_names[self.swizzled]
        if value.op.startswith(TMA):
            return tma.statement(value, args, shared, self.maps)
        return wgmma.statement(value, args, shared) if value.op.startswith(("wgmma", "async_")) else None

    def reinterpret(self, text: str, source: DType, target: DType) -> str:
        if target.is_float:
            return f"{_REINTERPRET[target.name]}({text})"
        return f"({self.type(target)}){'__float_as_int' if source is f32 else '__double_as_longlong'}({text})"

    def pointer(self, array: Array, element: str) -> str:
        return f"{'' if array.writable else 'const '}{element}*"

    def make_vector(self, kind: str, items: list[str]) -> str:
        return f"make_{kind}({', '.join(items)})"

    def function(self, name: str, dtype: DType) -> str:
        return f"{name}f" if dtype is f32 else name


def _hint_loads(body: list[Value]) -> set[Value]:
    """Loads of an index that only prefetches use. They need not wait, since a stale one merely wastes the hint."""
    values = walk(body)
    needed: set[Value] = set()
    for value in reversed(values):
        if value in needed or (value.op != "prefetch" and (value.op in EFFECTS or array_of(value) is not None)):
            needed.update(value.args)
    indices = (value for value in values if value.op == "load" and value.lanes == 1 and value.dtype in (i32, u32, i64))
    return {value for value in indices if value not in needed and _touches_live_memory(value, set())}


def _place_waits(block: list[Value], waits: set[Value], hints: set[Value]) -> bool:
    """Find the last places at which to wait for the kernel before. Returns whether every path then waits."""
    for value in (value for value in block if _touches_live_memory(value, hints)):
        if value.op != "if":
            waits.add(value)
            return True
        if all([_place_waits(value.body, waits, hints), _place_waits(value.orelse, waits, hints)]):
            return True
    return False


def _touches_live_memory(value: Value, hints: set[Value]) -> bool:
    arrays = (array_of(inner) for inner in walk([value]) if inner.op != "prefetch" and inner not in hints)
    return any(array is not None and array.space == "buffer" and not array.constant for array in arrays)
