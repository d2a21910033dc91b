"""The instructions of `ir/wgmma.py` as inline PTX: Hopper's `wgmma.mma_async`, and `cp.async`."""

from opwright.ir import Value, f16
from opwright.ir.wgmma import Form

PRELUDE = r"""
INLINE void copy_async(unsigned* to, const void* from, bool in_bounds) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :: "r"((unsigned)__cvta_generic_to_shared(to)), "l"(from), "r"(in_bounds ? 16 : 0) : "memory");
}
INLINE void fence_for_wgmma() {
#if __CUDA_ARCH__ == 900
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}
// The low word of a matrix descriptor: the address, and the offset between blocks of 64 columns, in units of 16 bytes.
INLINE unsigned descriptor_low(const unsigned* shared, int index, int rows) {
  return (((unsigned)__cvta_generic_to_shared(shared) & 0x3FFFF) >> 4) + (8 * rows << 16) + ((unsigned)index >> 2);
}
"""
#: The descriptor's high word: a stride of 1,024 bytes between groups of eight rows, and the 128-byte swizzle.
_DESCRIPTOR_HIGH = "0x40000040"


def _asm(text: str, outputs: str = "", inputs: str = "") -> str:
    return f'asm volatile("{text}" : {outputs} : {inputs} : "memory");'


def statement(value: Value, args: list[str], shared: str) -> str:
    """Any instruction but `async_copy`. `shared` is the name of the shared array."""
    match value.op:
        case "async_commit":
            return _asm("cp.async.commit_group;")
        case "async_wait":
            return _asm(f"cp.async.wait_group {value.attr};") + " fence_for_wgmma();"
        case "wgmma_wait":
            return _asm(f"wgmma.wait_group.sync.aligned {value.attr};")
        case "wgmma_fence_registers":  # so that the compiler reads no accumulator before the wait
            return _asm("", ", ".join(f'"+f"({name})' for name in args))
    return _wgmmas(args, shared, value.attr)


def _wgmmas(args: list[str], shared: str, form: Form) -> str:
    """One statement, so that the compiler puts nothing between the fence and the wgmmas."""
    _, dtype, columns, a_in_registers, transpose_a, b_rows, replace = form
    kind = "f16" if dtype is f16 else "bf16"
    count = columns // 2
    operands_per_step = 5 if a_in_registers else 2
    accumulator = ", ".join(f"%{number}" for number in range(count))
    lines = ["{ .reg .b64 a, b; .reg .pred yes, no; setp.eq.u32 yes, 0, 0; setp.ne.u32 no, 0, 0;"]
    lines.append("wgmma.fence.sync.aligned;")
    inputs = []
    for at in range(count, len(args), operands_per_step):
        *left, right = range(at, at + operands_per_step)
        inputs += [
            args[number] if a_in_registers else f"descriptor_low({shared}, {args[number]}, 8)" for number in left
        ]
        inputs.append(f"descriptor_low({shared}, {args[right]}, {b_rows or 8})")
        if not a_in_registers:
            lines.append(f"mov.b64 a, {{%{at}, {_DESCRIPTOR_HIGH}}};")
        lines.append(f"mov.b64 b, {{%{right}, {_DESCRIPTOR_HIGH}}};")
        a = f"{{{', '.join(f'%{number}' for number in left)}}}" if a_in_registers else "a"
        accumulates = "no" if replace and at == count else "yes"
        options = f"{accumulates}, 1, 1, {'' if a_in_registers else f'{transpose_a:d}, '}{b_rows > 0:d}"
        instruction = f"wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{kind}.{kind}"
        lines.append(f"{instruction} {{{accumulator}}}, {a}, b, {options};")
    lines.append("wgmma.commit_group.sync.aligned; }")
    outputs = ", ".join(f'"{"=" if replace else "+"}f"({name})' for name in args[:count])
    return _asm(" ".join(lines), outputs, ", ".join(f'"r"({text})' for text in inputs))
