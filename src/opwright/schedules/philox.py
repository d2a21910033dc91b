"""Counter-based random numbers: Philox4x32-10 (Salmon et al., 2011).

Word i of a stream is word i % 4 of the block whose 128-bit counter is (i // 4, offset), under the 64-bit key `seed`.
No element depends on another, so a draw is a formula that fuses into its reader.
"""

from collections.abc import Callable
from typing import Any

from opwright import ir
from opwright.backends.device import Device
from opwright.compiler import primitives
from opwright.ir import DType, Value, ramps
from opwright.kernels.core.sources import At, Source
from opwright.tensors.tensor import Tensor

_ROUNDS = 10
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
#: The key grows by these in each round.
_WEYL_STEPS = (0x9E3779B9, 0xBB67AE85)


def draw(
    convert: Callable[..., Value],
    count: int,
    seed: Any,
    offset: Any,
    *operands: Any,
    dtype: DType,
    device: Device | str | None,
) -> Tensor:
    """`convert(bits, *operands)` for each of `count` elements. `bits` is one word, or two for a dtype of 64 bits.

    `seed`, `offset` and the operands are `number`s, or tensors with no axes.
    """

    def element(at: At, seed: Source, offset: Source, *operands: Source) -> Value:
        bits = (_double_word if dtype.itemsize == 8 else _word)(at[0], seed[()], offset[()])
        return convert(bits, *(operand[()] for operand in operands))

    return primitives.indexed(element, (count,), seed, offset, *operands, dtype=dtype, device=device)


def _halves(x: Value) -> list[Value]:
    """The low and the high 32 bits."""
    x = ir.cast(x, ir.u64)
    return [ir.cast(x, ir.u32), ir.cast(x >> 32, ir.u32)]


def _block(number: Value, seed: Value, offset: Value) -> list[Value]:
    low, high = _halves(number) if number.dtype.itemsize == 8 else (ir.cast(number, ir.u32), ir.cast(0, ir.u32))
    words = [low, high, *_halves(offset)]
    key = _halves(seed)
    for _ in range(_ROUNDS):
        low0, high0 = _halves(ir.cast(words[0], ir.u64) * ir.cast(_MULTIPLIERS[0], ir.u64))
        low1, high1 = _halves(ir.cast(words[2], ir.u64) * ir.cast(_MULTIPLIERS[1], ir.u64))
        words = [high1 ^ (words[1] ^ key[0]), low1, high0 ^ (words[3] ^ key[1]), low0]
        key = [half + ir.cast(step, ir.u32) for half, step in zip(key, _WEYL_STEPS)]
    return words


def _word(index: Value, seed: Value, offset: Value) -> Value:
    """An aligned vector of positions computes each of its blocks once. Any other position needs a block of its own."""
    first, steps = ramps.split(index) or (index, ())
    if index.lanes % 4 == 0 and steps == tuple(range(index.lanes)) and first.multiple % 4 == 0:
        blocks = index.lanes // 4
        words = ir.concatenate(_block(ir.ramp(first >> 2, blocks), seed, offset))
        return ir.shuffle(words, (lane % 4 * blocks + lane // 4 for lane in range(index.lanes)))
    a, b, c, d = _block(index >> 2, seed, offset)
    odd = (index & 1) == 1
    return ir.where((index & 2) == 2, ir.where(odd, d, c), ir.where(odd, b, a))


def _double_word(index: Value, seed: Value, offset: Value) -> Value:
    a, b, c, d = _block(index >> 1, seed, offset)
    odd = (index & 1) == 1
    return ir.cast(ir.where(odd, c, a), ir.u64) | (ir.cast(ir.where(odd, d, b), ir.u64) << 32)
