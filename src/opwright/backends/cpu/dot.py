"""The packed integer dot product and the lookup of bytes, in each processor's own instructions."""

from opwright.backends.cpu.host import Processor
from opwright.backends.cpu.text import Function, vector
from opwright.errors import KernelError


def print_dot(out: Function, processor: Processor, args: list[str], lanes: int, bounds: tuple[int, int]) -> str:
    total = args[0]
    count = len(args) // 2
    low, high = bounds
    pairs = list(zip(args[1 : 1 + count], args[1 + count :]))
    if "dotprod" in processor.features and lanes == 4 and high < 128:
        return print_neon(out, "sdot", total, pairs)
    has_vnni = "avx512vnni" in processor.features or ("avxvnni" in processor.features and lanes == 8)
    if not has_vnni or lanes not in (8, 16) or low < 0:
        raise KernelError(f"this processor has no dot for {lanes} lanes of bytes in {low}..{high}")
    return _vnni(out, total, pairs, lanes)


def print_lookup(out: Function, processor: Processor, word: str, lanes: int, table: tuple[int, ...]) -> str:
    """x86 looks within each run of 16 bytes, so the table is repeated."""
    kind = vector("i8", 4 * lanes)
    entries = table * (4 * lanes // len(table))
    shuffle = {4: "x86.ssse3.pshuf.b.128", 8: "x86.avx2.pshuf.b", 16: "x86.avx512.pshuf.b.512"}[lanes]
    name = f"llvm.{shuffle if processor.is_x86 else 'aarch64.neon.tbl1.v16i8'}"
    constant = f"{kind} <{', '.join(f'i8 {entry}' for entry in entries)}>"
    found = out.call(kind, name, constant, f"{kind} {out.emit(f'bitcast {word} to {kind}')}")
    return out.emit(f"bitcast {kind} {found} to {vector('i32', lanes)}")


def print_neon(out: Function, instruction: str, total: str, pairs: list[tuple[str, str]]) -> str:
    """`sdot` or `smmla`, once for each pair of operands."""
    name = f"llvm.aarch64.neon.{instruction}.v4i32.v16i8"
    for pair in pairs:
        left, right = (f"<16 x i8> {out.emit(f'bitcast <4 x i32> {word} to <16 x i8>')}" for word in pair)
        total = out.call("<4 x i32>", name, f"<4 x i32> {total}", left, right)
    return total


def _vnni(out: Function, total: str, pairs: list[tuple[str, str]], lanes: int) -> str:
    words = vector("i32", lanes)
    for pair in pairs:
        total = out.call(words, f"llvm.x86.avx512.vpdpbusd.{32 * lanes}", *(f"{words} {x}" for x in (total, *pair)))
    return total


def print_byte_pairs(out: Function, op: str, args: list[str], lanes: int, chained: bool) -> str:
    """An instruction of `ir/byte_pairs.py`, on typed vectors of 8 or 16 words."""
    words, shorts, octets = (vector(f"i{bits}", 32 * lanes // bits) for bits in (32, 16, 8))
    pattern = "llvm.x86.avx2.{0}" if lanes == 8 else "llvm.x86.avx512.{1}.512"

    def seen_as(kind: str, operand: str) -> str:
        return f"{kind} {out.emit(f'bitcast {operand} to {kind}')}"

    if op == "add_halves":
        return out.call(
            words, pattern.format("pmadd.wd", "pmaddw.d"), seen_as(shorts, args[0]), f"{shorts} splat (i16 1)"
        )
    left, right = (seen_as(octets, operand) for operand in args[-2:])
    if op == "sign_bytes":
        signed = out.call(octets, "llvm.x86.avx2.psign.b", left, right) if lanes == 8 else _signed(out, left, right)
        return out.emit(f"bitcast {octets} {signed} to {words}")
    products = out.call(shorts, pattern.format("pmadd.ub.sw", "pmaddubs.w"), left, right)
    total = out.emit(f"add {seen_as(shorts, args[0])}, {products}")
    if chained:  # an empty instruction hides the sum, or LLVM would regroup it as a tree and run out of registers
        total = out.emit(f'call {shorts} asm "", "=v,0"({shorts} {total}) nounwind memory(none)')
    return out.emit(f"bitcast {shorts} {total} to {words}")


def _signed(out: Function, bytes_: str, signs: str) -> str:
    """AVX-512 has no `psignb`, but negates under a mask. Where a sign is zero, the byte is left as it is."""
    kind, _, name = bytes_.rpartition(" ")
    negative = out.emit(f"icmp slt {signs}, zeroinitializer")
    negated = out.emit(f"sub {kind} zeroinitializer, {name}")
    return out.emit(f"select {kind.replace('i8', 'i1')} {negative}, {kind} {negated}, {bytes_}")
