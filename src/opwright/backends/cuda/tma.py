"""The instructions of `ir/tma.py` as inline PTX."""

from opwright.ir import Value

PRELUDE = r"""
struct __align__(64) TensorMap { unsigned long long opaque[16]; };
INLINE unsigned address_of(const unsigned* shared, int index) {
  return (unsigned)__cvta_generic_to_shared(shared) + 4 * index;
}
INLINE void mbarrier_wait(unsigned mbarrier, int parity) {
  asm volatile("{ .reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra AGAIN; }"
               :: "r"(mbarrier), "r"(parity) : "memory");
}
"""
_ON_MBARRIER = {
    "mbarrier_init": "mbarrier.init.shared::cta.b64 [%0], %1; fence.proxy.async.shared::cta;",
    "mbarrier_arrive": "mbarrier.arrive.shared::cta.b64 _, [%0];",
    "mbarrier_expect": "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;",
    "mbarrier_copies": "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];",
}


def _asm(text: str, *integers: str, tensor_map: str = "") -> str:
    inputs = [f'"r"({each})' for each in integers] + [f'"l"(&{tensor_map})'] * bool(tensor_map)
    return f'asm volatile("{text}" :: {", ".join(inputs)} : "memory");'


def _box(first: int, end: int, tensor_map: int) -> str:
    """The tensor map and the coordinates, by the numbers of their operands."""
    return f"[%{tensor_map}, {{{', '.join(f'%{number}' for number in range(first, end))}}}]"


def statement(value: Value, args: list[str], shared: str, maps: dict[int, str]) -> str:
    """`shared` names the shared array, and `maps` each tensor map by its identity."""
    index, *rest = args or [""]
    address = f"address_of({shared}, {index})"
    match value.op:
        case "tma_load":
            tensor = value.attr[1]
            end = 2 + len(tensor.extents)
            mode = ".im2col" * bool(tensor.pixels)
            kind = f"{end - 2}d.shared::cluster.global{mode}.mbarrier::complete_tx::bytes"
            # Any operands after the corner are the im2col mode's offsets, which go in 16-bit registers.
            offsets = range(end, len(args))
            narrowed = "".join(f".reg .u16 tap{at}; cvt.u16.u32 tap{at}, %{at}; " for at in offsets)
            taps = f", {{{', '.join(f'tap{at}' for at in offsets)}}}" * bool(offsets)
            text = f"{{ {narrowed}cp.async.bulk.tensor.{kind} [%0], {_box(2, end, len(args))}, [%1]{taps}; }}"
            return _asm(text, address, f"address_of({shared}, {rest[0]})", *rest[1:], tensor_map=maps[id(tensor)])
        case "tma_store":
            box = _box(1, len(args), len(args))
            text = f"cp.async.bulk.tensor.{len(rest)}d.global.shared::cta.bulk_group {box}, [%0];"
            return _asm(f"{text} cp.async.bulk.commit_group;", address, *rest, tensor_map=maps[id(value.attr[1])])
        case "tma_wait":
            return _asm(f"cp.async.bulk.wait_group.read {value.attr};")
        case "tma_fence":
            return _asm("fence.proxy.async.shared::cta;")
        case "mbarrier_wait":
            return f"mbarrier_wait({address}, {rest[0]});"
        case "sync_warp":
            return "__syncwarp();"
        case "sync_warpgroup":  # barrier 0 is the whole workgroup's
            return _asm("bar.sync %0, 128;", "1 + threadIdx.x / 128")
        case "sync_registers":
            return _asm(f"setmaxnreg.{'inc' if value.attr[1] else 'dec'}.sync.aligned.u32 {value.attr[0]};")
    return _asm(_ON_MBARRIER[value.op], address, *rest)
