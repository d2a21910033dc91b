"""Where the codes and the small factors lie in a stored block, for the formats that hold their codes outright.

A reader of codes gives word i of a unit of 32: four unsigned codes, one to a byte. A reader of factors gives the bits
of one group's.
"""

from collections.abc import Callable

from opwright.ir import Int, Value, cast, i8, i32, u32, where

BYTE_ONES = 0x01010101
NIBBLES = 0x0F0F0F0F
_PAIRS = 0x03030303


class Block:
    """Reads one stored block, given a reader of its items: 16-bit words, or bytes if its size is odd."""

    def __init__(self, item: Callable[[Int], Value], item_bytes: int, grid: Callable[[Int], Value]) -> None:
        self._item = item
        self._item_bytes = item_bytes
        #: Reads a point of the format's grid.
        self.grid = grid

    def short(self, at: Int) -> Value:
        """At an even offset, unless the items are bytes."""
        if self._item_bytes == 1:
            return self.byte(at) | (self.byte(at + 1) << 8)
        return cast(self._item(at // 2), u32)

    def word(self, at: Int) -> Value:
        return self.short(at) | (self.short(at + 2) << 16)

    def byte(self, at: Int) -> Value:
        if self._item_bytes == 1:
            return cast(self._item(at), u32)
        return (self.short(at) >> (8 * (at % 2))) & 0xFF

    def field(self, at: int, bits: int, number: Int) -> Value:
        """One of a run of fields that fill each byte from its lowest bit."""
        each = 8 // bits
        return (self.byte(at + number // each) >> (bits * (number % each))) & ((1 << bits) - 1)


Codes = Callable[[Block, Value, int], Value]
Factor = Callable[[Block, Value], Value]


def _split_nibbles(block: Block, at: Int, i: int) -> Value:
    """Sixteen bytes hold the first half of a unit in their low nibbles, and the second in their high ones."""
    return (block.word(at + 4 * (i % 4)) >> (4 * (i // 4))) & NIBBLES


def nibbles(at: int) -> Codes:
    return lambda block, unit, i: _split_nibbles(block, at + 16 * unit, i)


def in_order(at: int, bits: int) -> Codes:
    def codes(block: Block, unit: Value, i: int) -> Value:
        fields = [block.field(at, bits, 32 * unit + 4 * i + place) << 8 * place for place in range(4)]
        return fields[0] | fields[1] | fields[2] | fields[3]

    return codes


def five_bits(at: int) -> Codes:
    """A word of fifth bits, and then the nibbles."""

    def codes(block: Block, unit: Value, i: int) -> Value:
        fifth_bits = (block.word(at) >> (4 * i)) & 0xF
        return _split_nibbles(block, at + 4, i) | (
            (fifth_bits * 0x02040810) & 0x10101010
        )  # the multiplication moves each bit to its own byte

    return codes


def q8_0(block: Block, unit: Value, i: int) -> Value:
    return block.word(2 + 4 * i) ^ 0x80808080


def strips(at: int, bits: int) -> Codes:
    """Each run of 32 bytes holds several units, the first in the lowest bits of every byte."""
    each = 8 // bits
    mask = ((1 << bits) - 1) * BYTE_ONES
    return lambda block, unit, i: (block.word(at + 32 * (unit // each) + 4 * i) >> (bits * (unit % each))) & mask


def with_top_bit(low: Codes, bits: int, at: int) -> Codes:
    """Codes of `bits` bits, and one more from a strip."""
    return lambda block, unit, i: low(block, unit, i) | (strips(at, 1)(block, unit, i) << bits)


def q6_k(block: Block, unit: Value, i: int) -> Value:
    half, quarter = unit // 4, unit % 4
    low = block.word(64 * half + 32 * (quarter % 2) + 4 * i) >> (4 * (quarter // 2))
    high = block.word(128 + 32 * half + 4 * i) >> (2 * quarter)
    return (low & NIBBLES) | ((high & _PAIRS) << 4)


def tq1_0(block: Block, unit: Value, i: int) -> Value:
    """A byte is a fraction of five ternary digits. Runs of 32, 16 and 4 bytes give up one digit after another."""
    word = 8 * unit + i
    at = where(word < 40, word % 8, where(word < 60, 8 + word % 4, 12))
    digit = where(word < 40, word // 8, where(word < 60, word // 4 - 10, word % 4))
    power = where(digit == 4, 81, (0x1B090301 >> (8 * (digit & 3))) & 0xFF)
    stored = block.word(4 * at)
    even, odd = (((((stored >> by) & 0x00FF00FF) * power) & 0x00FF00FF) * 3 for by in (0, 8))
    return ((even >> 8) & 0x00030003) | (odd & 0x03000300)


def nvfp4(block: Block, unit: Value, i: int) -> Value:
    """Each group of 16 has eight bytes, with its first half in their low nibbles."""
    return (block.word(4 + 16 * unit + 8 * (i // 4) + 4 * (i % 2)) >> (4 * (i // 2 % 2))) & NIBBLES


def six_bits(which: int) -> Factor:
    """Twelve bytes hold 8 scales and 8 minimums. The last four of each borrow the top bits of the first four."""

    def factor(block: Block, group: Value) -> Value:
        early = block.byte(4 + 4 * which + group % 4)
        late = ((block.byte(12 + group % 4) >> (4 * which)) & 0xF) | (early >> 6 << 4)
        return where(group < 4, early & 0x3F, late)

    return factor


def fields(at: int, bits: int) -> Factor:
    return lambda block, group: block.field(at, bits, group)


def q3_k_scale(block: Block, group: Value) -> Value:
    low = (block.byte(96 + group % 8) >> (4 * (group // 8))) & 0xF
    high = (block.byte(104 + group % 4) >> (2 * (group // 4))) & 3
    return (low | (high << 4)) - 32


def q6_k_scale(block: Block, group: Value) -> Value:
    return cast(cast(block.byte(192 + group), i8), i32)


def iq4_xs_scale(block: Block, group: Value) -> Value:
    return (block.field(4, 4, group) | (block.field(2, 2, group) << 4)) - 32


def nvfp4_scale(block: Block, group: Value) -> Value:
    """The top bit means nothing, and the pattern of a NaN counts as zero."""
    byte = block.byte(group)
    return where(byte == 0x7F, 0, byte & 0x7F)
