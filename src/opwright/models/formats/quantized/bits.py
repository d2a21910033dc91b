"""Codes of a few bits, packed along the last axis of a byte array from the lowest bit on."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]


def as_bytes(words: NDArray[Any]) -> Bytes:
    return np.ascontiguousarray(words).view(np.uint8)


def unpacked(data: Bytes, bits: int, count: int) -> Bytes:
    """The first `count` codes of each row, one to a byte."""
    if 8 % bits:  # they straddle bytes
        stream = np.unpackbits(data, -1, count * bits, "little").reshape(*data.shape[:-1], count, bits)
        return np.packbits(stream, -1, "little")[..., 0]
    if bits == 4:  # several times faster
        pairs = data.astype("<u2", order="C")
        return as_bytes((pairs | pairs << 4) & 0x0F0F)[..., :count]
    codes = np.stack([(data >> at) & (2**bits - 1) for at in range(0, 8, bits)], -1)
    return codes.reshape(*data.shape[:-1], -1)[..., :count]


def packed(codes: Bytes, bits: int) -> Bytes:
    """`bits` is 2, 4 or 8, and each row fills its last byte."""
    if bits == 4:
        pairs = np.ascontiguousarray(codes).view("<u2")
        return np.asarray(pairs | pairs >> 4).astype(np.uint8)
    each = 8 // bits
    data = codes[..., ::each].copy()
    for at in range(1, each):
        data |= codes[..., at::each] << at * bits
    return data
