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
        return _neon(out, total, pairs)
    if "avx2" not in processor.features or lanes not in (8, 16) or low < 0:
        raise KernelError(f"this processor has no dot for {lanes} lanes of bytes in {low}..{high}")
    if "avx512vnni" in processor.features or ("avxvnni" in processor.features and lanes == 8):
        return _vnni(out, total, pairs, lanes)
    return _Pairwise(out, lanes).dot(total, pairs, high)


def print_lookup(out: Function, processor: Processor, word: str, lanes: int, table: tuple[int, ...]) -> str:
    """x86 looks within each run of 16 bytes, so the table is repeated."""
    kind = vector("i8", 4 * lanes)
    entries = table * (4 * lanes // len(table))
    shuffle = {4: "x86.ssse3.pshuf.b.128", 8: "x86.avx2.pshuf.b", 16: "x86.avx512.pshuf.b.512"}[lanes]
    name = f"llvm.{shuffle if processor.is_x86 else 'aarch64.neon.tbl1.v16i8'}"
    constant = f"{kind} <{', '.join(f'i8 {entry}' for entry in entries)}>"
    found = out.call(kind, name, constant, f"{kind} {out.emit(f'bitcast {word} to {kind}')}")
    return out.emit(f"bitcast {kind} {found} to {vector('i32', lanes)}")


def _neon(out: Function, total: str, pairs: list[tuple[str, str]]) -> str:
    for pair in pairs:
        left, right = (f"<16 x i8> {out.emit(f'bitcast <4 x i32> {word} to <16 x i8>')}" for word in pair)
        total = out.call("<4 x i32>", "llvm.aarch64.neon.sdot.v4i32.v16i8", f"<4 x i32> {total}", left, right)
    return total


def _vnni(out: Function, total: str, pairs: list[tuple[str, str]], lanes: int) -> str:
    words = vector("i32", lanes)
    for pair in pairs:
        total = out.call(words, f"llvm.x86.avx512.vpdpbusd.{32 * lanes}", *(f"{words} {x}" for x in (total, *pair)))
    return total


class _Pairwise:
    """With `pmaddubsw`, which adds two products into 16 bits and saturates. Sums stay that narrow while they fit."""

    def __init__(self, out: Function, lanes: int) -> None:
        self.out = out
        self.words = vector("i32", lanes)
        self.shorts = vector("i16", 2 * lanes)
        self.bytes = vector("i8", 4 * lanes)
        self.pattern = "llvm.x86.avx2.{0}" if lanes == 8 else "llvm.x86.avx512.{1}.512"

    def dot(self, total: str, pairs: list[tuple[str, str]], high: int) -> str:
        if high < 128:
            return self.add(total, pairs, high, 1)
        emit = self.out.emit
        nibbles = "splat (i32 252645135)"  # whole bytes would saturate, so each is split
        lower = [(emit(f"and {self.words} {code}, {nibbles}"), word) for code, word in pairs]
        shifted = [(emit(f"lshr {self.words} {code}, splat (i32 4)"), word) for code, word in pairs]
        upper = [(emit(f"and {self.words} {code}, {nibbles}"), word) for code, word in shifted]
        return self.add(self.add(total, lower, 15, 1), upper, 15, 16)

    def add(self, total: str, pairs: list[tuple[str, str]], high: int, weight: int) -> str:
        out = self.out
        run = 32767 // (2 * 127 * max(high, 1))
        for start in range(0, len(pairs), run):
            products = [self.products(*pair) for pair in pairs[start : start + run]]
            narrow = products[0]
            for product in products[1:]:
                narrow = out.emit(f"add {self.shorts} {narrow}, {product}")
            name = self.pattern.format("pmadd.wd", "pmaddw.d")
            wide = out.call(self.words, name, f"{self.shorts} {narrow}", f"{self.shorts} splat (i16 {weight})")
            total = out.emit(f"add {self.words} {total}, {wide}")
        return total

    def products(self, *pair: str) -> str:
        operands = (f"{self.bytes} {self.out.emit(f'bitcast {self.words} {word} to {self.bytes}')}" for word in pair)
        return self.out.call(self.shorts, self.pattern.format("pmadd.ub.sw", "pmaddubs.w"), *operands)
