"""The panel instructions as PTX: Hopper's `wgmma`, and `cp.async`."""

from opwright.ir import Value

PRELUDE = r"""
INLINE void copy_async(unsigned* to, const void* from, bool wanted) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :: "r"((unsigned)__cvta_generic_to_shared(to)), "l"(from), "r"(wanted ? 16 : 0) : "memory");
}
INLINE float quick_exp2f(float x) { asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
// The low word of a matrix descriptor: its address and the 1,024 bytes of eight rows, in units of 16 bytes.
INLINE unsigned describe(const unsigned* panels, int index) {
  return (((unsigned)__cvta_generic_to_shared(panels) & 0x3FFFF) >> 4) + (64 << 16) + ((unsigned)index >> 2);
}
"""
#: The high word: the same stride, and rows of 128 bytes whose runs change places.
_LAYOUT = "0x40000040"


def _asm(text: str, outputs: str = "", inputs: str = "") -> str:
    return f'asm volatile("{text}" : {outputs} : {inputs} : "memory");'


def statement(value: Value, args: list[str], panels: str) -> str:
    """Any but `async_copy`. `panels` is the name of the shared array."""
    match value.op:
        case "async_commit":
            return _asm("cp.async.commit_group;")
        case "async_wait":
            return _asm(f"cp.async.wait_group {value.attr}; fence.proxy.async.shared::cta;")
        case "wgmma_wait":
            return _asm(f"wgmma.wait_group.sync.aligned {value.attr};")
        case "wgmma_fence_registers":  # so that the compiler reads no sum before the wait
            return _asm("", ", ".join(f'"+f"({name})' for name in args))
    return _products(args, panels, *value.attr[1:])


def _products(args: list[str], panels: str, columns: int, held: bool, transpose_b: bool, replace: bool) -> str:
    """One statement, so that the compiler puts nothing between the fence and the products."""
    count = columns // 2
    each = 5 if held else 2
    sums = ", ".join(f"%{number}" for number in range(count))
    lines = ["{ .reg .b64 a, b; .reg .pred yes, no; setp.eq.u32 yes, 0, 0; setp.ne.u32 no, 0, 0;"]
    lines.append("wgmma.fence.sync.aligned;")
    inputs = []
    for at in range(count, len(args), each):
        *left, right = range(at, at + each)
        inputs += [args[number] if held else f"describe({panels}, {args[number]})" for number in left]
        inputs.append(f"describe({panels}, {args[right]})")
        lines += [f"mov.b64 a, {{%{at}, {_LAYOUT}}};"] * (not held) + [f"mov.b64 b, {{%{right}, {_LAYOUT}}};"]
        a = f"{{{', '.join(f'%{number}' for number in left)}}}" if held else "a"
        options = f"{'no' if replace and at == count else 'yes'}, 1, 1, {'' if held else '0, '}{int(transpose_b)}"
        lines.append(f"wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.f16.f16 {{{sums}}}, {a}, b, {options};")
    lines.append("wgmma.commit_group.sync.aligned; }")
    outputs = ", ".join(f'"{"=" if replace else "+"}f"({name})' for name in args[:count])
    return _asm(" ".join(lines), outputs, ", ".join(f'"r"({text})' for text in inputs))
