"""Stored blocks for cases and tests, made on the host. Any bytes are a valid block, but for the size of its factors."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from opwright.quant.formats import Format

Blocks = NDArray[np.uint8]
#: The formats of most models, which get the most cases.
COMMON = ("q4_0", "q5_0", "q8_0", "q4_k", "q6_k")
#: One of each kind among the formats of FP8, GPTQ and AWQ checkpoints.
IMPORTED_KINDS = ("fp8_128", "affine4_128_1", "affine4_64_2", "affine8_128_2")
#: Bytes of scales, and the values for them with which a weight has at most 11 significant bits and a narrow range.
_MODEST_SCALES = {
    "q6_k": (slice(192, 208), range(-8, 9)),
    "iq4_xs": (slice(2, 4), (0x55, 0x66, 0x99, 0xAA)),
    "mxfp4": (slice(0, 1), range(126, 132)),
    "nvfp4": (slice(0, 4), range(0x40, 0x58)),
}


def _set_half(raw: Blocks, at: int, values: ArrayLike, pieces: int = 1) -> None:
    width = 16 // pieces
    bits = np.asarray(values, np.float16).view(np.uint16)
    for piece in range(pieces):
        stored = raw.view("<u2")[:, at // 2 + piece]
        stored[:] = (stored & (0xFFFF >> width)) | (bits >> (width * piece) << (16 - width))


def _set_singles(form: Format, raw: Blocks, scales: ArrayLike, rng: np.random.Generator) -> None:
    """A minimum is its scale times a whole zero point, as in GPTQ and AWQ."""
    factors = np.stack([np.ones(len(raw)), rng.integers(0, form.top + 1, len(raw))], -1) * np.reshape(scales, (-1, 1))
    raw[:, : 4 * form.singles] = factors[:, : form.singles].astype("<f4").view(np.uint8)


def random_blocks(form: Format, count: int, rng: np.random.Generator) -> Blocks:
    """With weights that are roughly of size 1."""
    raw = rng.integers(0, 256, (count, form.bytes), np.uint8)
    typical = 2 / (form.top + 1) / (1 if form.scale is None else 1 << min(form.scale.bits, 5))
    if form.d_at is not None:
        _set_half(raw, form.d_at, rng.normal(size=count) * typical, form.d_pieces)
    if form.dmin_at is not None:
        _set_half(raw, form.dmin_at, rng.normal(size=count) * typical)
    if form.name == "mxfp4":
        raw[:, 0] = rng.integers(122, 128, count)
    if form.singles:
        _set_singles(form, raw, rng.uniform(0.5, 1.5, count) * typical, rng)
    return raw


def exact_blocks(form: Format, raw: Blocks, rng: np.random.Generator) -> Blocks:
    """These blocks, with factors that make every weight exact in f16 and a block's dot product exact in f32."""
    raw = raw.copy()
    if form.name in _MODEST_SCALES:
        where, values = _MODEST_SCALES[form.name]
        raw[:, where] = rng.choice(values, raw[:, where].shape).astype(np.uint8)
    if form.d_at is not None:
        _set_half(raw, form.d_at, 1, form.d_pieces)
    if form.dmin_at is not None:
        _set_half(raw, form.dmin_at, 1)
    if form.is_fp8:  # whole numbers from 8 to 30, of either sign
        raw[:] = raw & 0x8F | 0x50
    if form.singles:
        _set_singles(form, raw, 1, rng)
    return raw
