"""Functions that are one instruction on most devices."""

from collections.abc import Sequence
from functools import reduce

from opwright.ir import builder, byte_pairs, i8mm
from opwright.ir.arithmetic import binary, bitcast, cast, emit, float_type, splat, where
from opwright.ir.nodes import Operand, Value
from opwright.ir.types import f16, f32, i32, u32


def sqrt(x: Operand) -> Value:
    return emit("sqrt", float_type(x), (x,))


def floor(x: Operand) -> Value:
    return emit("floor", float_type(x), (x,))


def ceil(x: Operand) -> Value:
    return emit("ceil", float_type(x), (x,))


def trunc(x: Operand) -> Value:
    return emit("trunc", float_type(x), (x,))


def rint(x: Operand) -> Value:
    """Round to the nearest integer, with ties to even."""
    return emit("rint", float_type(x), (x,))


def mad(a: Operand, b: Operand, c: Operand) -> Value:
    """`a * b + c` as fast as the device can: a float product may or may not be rounded before the sum."""
    if any(isinstance(x, float) or (isinstance(x, Value) and x.dtype.is_float) for x in (a, b, c)):
        return emit("mad", float_type(a, b, c), (a, b, c))
    return binary("mul", a, b) + c


def native(name: str, *operands: Operand) -> Value:
    """The device's own function of this C name, such as "exp2". Its accuracy is the driver's affair."""
    return emit("native", float_type(*operands), operands, attr=name)


def dot(total: Operand, codes: Sequence[Value], words: Sequence[Value], low: int, high: int) -> Value:
    """`total` plus the products of matching bytes of `codes` and `words`, four to a 32-bit word, as an int32.

    Each byte of `codes` lies in `low..high`, and is signed if `low` is negative. Each byte of `words` is signed
    and above -128, unless the range has all 256 values. The sum is exact: a back end whose instruction saturates must
    allow for that from the range.
    """
    operands = [cast(x, i32) for x in (total, *codes, *words)]
    has = builder.capabilities()
    uniform = all(x.lanes == 1 or x.op == "splat" for x in operands)
    # Equal lanes would fold to a scalar, and a CPU's instruction has no scalar form.
    if has.adds_byte_pairs and low >= 0 and not uniform:
        return operands[0] + byte_pairs.dots(operands[1 : 1 + len(codes)], [words], low, high)[0]
    if has.native_dot and not (has.is_cpu and uniform):
        lanes = max(x.lanes for x in operands)
        return builder.pure("dot", i32, lanes, tuple(splat(x, lanes) for x in operands), (low, high))
    result = operands[0]
    for code, word in zip(operands[1 : 1 + len(codes)], operands[1 + len(codes) :]):
        for byte in range(4):
            result = result + _byte(code, byte, low < 0) * _byte(word, byte, True)
    return result


def dots(codes: Sequence[Value], rows: Sequence[Sequence[Value]], low: int, high: int) -> list[Value]:
    """The `dot` of the same codes with each row of words, whose bytes are all above -128."""
    has = builder.capabilities()
    if has.adds_byte_pairs:
        return byte_pairs.dots(codes, rows, low, high)
    if has.has_i8mm and len(rows) % 2 == len(codes) % 2 == 0 and high < 128:
        return i8mm.dots(codes, rows)
    return [dot(0, codes, words, low, high) for words in rows]


def lookup(table: Sequence[int], word: Value) -> Value:
    """Each byte of a word replaced by that entry of a table of 2, 4, 8 or 16 bytes. No byte may lie past its end."""
    word = cast(word, u32)
    has = builder.capabilities()
    if has.native_lookup and word.lanes == has.vector_lanes and word.op != "splat":
        return builder.pure("lookup", u32, word.lanes, (word,), tuple(table))
    options = [cast(entry * 0x01010101, u32) for entry in table]
    for bit in range(len(table).bit_length() - 1):  # a tree of selects, one level for each bit of the index
        mask = ((word >> bit) & 0x01010101) * 0xFF
        options = [low ^ ((low ^ high) & mask) for low, high in zip(options[::2], options[1::2])]
    return options[0]


def lookup_pair(table: Sequence[int], first: Value, second: Value) -> tuple[Value, Value]:
    """`lookup` of two words in a table of 8 or 16 bytes. Some devices do both for little more than the cost of one."""
    if not builder.capabilities().picks_bytes:
        return lookup(table, first), lookup(table, second)
    words = _words(table)
    nibbles = cast(first | (second << 4), u32)
    within = nibbles & 0x77777777
    side = ((nibbles >> 1) & 0x44444444) | 0x32103210

    def four(by: int) -> Value:
        low, *high = (_pick_bytes(a, b, within >> by) for a, b in zip(words[::2], words[1::2]))
        return _pick_bytes(low, high[0], side >> by) if high else low

    mixed = four(0), four(16)
    return _pick_bytes(*mixed, 0x6420), _pick_bytes(*mixed, 0x7531)


def pick_bytes(a: Operand, b: Operand, positions: Sequence[int]) -> Value:
    """A word of four of the eight bytes of `a` and then `b`."""
    words = cast(a, u32), cast(b, u32)
    if builder.capabilities().picks_bytes:
        return _pick_bytes(*words, sum(position << 4 * at for at, position in enumerate(positions)))
    picked = (_byte(words[position // 4], position % 4, False) << 8 * at for at, position in enumerate(positions))
    return reduce(Value.__or__, picked)


def mad_f16x2(a: Operand, b: Operand, c: Operand) -> Value:
    """`a * b + c` of words that each hold two f16. The product may or may not be rounded."""
    if builder.capabilities().native_f16x2:
        return emit("mad_f16x2", u32, (a, b, c))
    return bitcast(cast(mad(*(cast(bitcast(cast(x, u32), f16), f32) for x in (a, b, c))), f16), u32)


def _pick_bytes(a: Value, b: Value, selector: Operand) -> Value:
    return emit("pick_bytes", u32, (a, b, selector))


def _words(table: Sequence[int]) -> list[Value]:
    return [cast(int.from_bytes(table[at : at + 4], "little"), u32) for at in range(0, len(table), 4)]


def pick(table: Sequence[int], position: Value) -> Value:
    """One entry of a table of 4, 8 or 16 bytes, with no access to memory."""
    words = _words(table)
    for bit in range(2, len(table).bit_length() - 1):
        words = [where(position & (1 << bit) != 0, high, low) for low, high in zip(words[::2], words[1::2])]
    return (words[0] >> (8 * (position & 3))) & 0xFF


def _byte(word: Value, byte: int, signed: bool) -> Value:
    return (word << (24 - 8 * byte)) >> 24 if signed else (word >> (8 * byte)) & 0xFF
