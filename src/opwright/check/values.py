"""Elements on the host: how they are stored, and the kinds of value that fill a case's tensors."""

from functools import cache
from math import prod
from typing import Any

import numpy as np

from opwright.check.ulp.formats import FORMATS as FLOAT_FORMATS
from opwright.errors import ArgumentError
from opwright.ir.types import DTYPES
from opwright.ops.definition import Array, Data, Dequantized
from opwright.quant.formats import ALL_FORMATS, Format
from opwright.quant.samples import random_blocks

#: "ties" are halves and small integers, "sparse" has a few special values, and "special" has little else.
FILLINGS = ("ordinary", "sparse", "ties", "special")
#: In a large tensor a lost last block rarely changes a maximum or a test for NaN. So these fillings end in outliers,
#: and in every special value.
LARGE_FILLINGS = ("outliers last", "special last")
#: They leave a tensor of fewer elements than this ordinary, or sparse.
_LONG = 1024
_OUTLIERS = {"float": [-6.5, 6.5], "int": [-120, 120], "uint": [0, 120], "bool": [0, 1]}
Shape = tuple[int, ...]


def encode(values: Any, dtype: str) -> Array:
    """The nearest elements of a plain dtype, as a device stores them."""
    with np.errstate(all="ignore"):
        if dtype == "bfloat16":
            reals = np.asarray(values, np.float64)
            return FLOAT_FORMATS[dtype].encode(reals.reshape(-1)).reshape(reals.shape)
        return np.asarray(values).astype(dtype)


def decode(stored: Array, dtype: str) -> Array:
    """Floats as float64, quantised blocks as `Dequantized`, and the others as they are."""
    if dtype in ALL_FORMATS:
        return decode_blocks(stored, ALL_FORMATS[dtype]).astype(np.float64).view(Dequantized)
    if dtype == "bfloat16":
        stored = np.asarray(stored.astype(np.uint32) << 16).view(np.float32)
    with np.errstate(invalid="ignore"):
        decoded = stored.astype(np.float64 if DTYPES[dtype].is_float else stored.dtype, order="C")
        if DTYPES[dtype].is_float:
            decoded *= 1  # a reference must see only quiet NaNs: C's hypot(inf, NaN) is inf, unless the NaN signals
    return decoded


def as_float32(stored: Array, dtype: str) -> Array:
    return (
        decode_blocks(stored, ALL_FORMATS[dtype]) if dtype in ALL_FORMATS else decode(stored, dtype).astype(np.float32)
    )


def bits(stored: Array) -> Array:
    return stored.view(f"u{stored.itemsize}")


def is_float(dtype: str) -> bool:
    return dtype in DTYPES and DTYPES[dtype].is_float


def decode_blocks(blocks: Array, form: Format) -> Array:
    """By the format's own library, which shares nothing with opwright's decoders."""
    from gguf import GGMLQuantizationType
    from gguf.quants import dequantize

    shape = (*blocks.shape[:-1], blocks.shape[-1] // form.bytes * form.block)
    if blocks.size == 0:
        return np.zeros(shape, np.float32)
    if form.singles:
        return _dequantize_imported(blocks.reshape(-1, form.bytes), form).reshape(shape)
    row = np.ascontiguousarray(blocks).reshape(1, -1)  # it loops in Python over rows
    values = dequantize(row, GGMLQuantizationType[form.name.upper()])
    return np.asarray(values, np.float32).reshape(shape)


def _dequantize_imported(blocks: Array, form: Format) -> Array:
    """These formats have no library, so this follows their definitions."""
    factors = blocks[:, : 4 * form.singles].copy().view("<f4")
    fields = blocks[:, 4 * form.singles :, None].astype(np.int32) >> np.arange(0, 8, form.bits)
    codes = fields.reshape(len(blocks), -1) % 2**form.bits
    numbers = codes - form.zero
    if form.is_fp8:
        exponent = codes // 8 % 16
        sizes = (codes % 8 + 8 * (exponent > 0)) * 2.0 ** (exponent.clip(1) - 10)
        numbers = np.where(codes < 128, sizes, -sizes)
    values: Array = factors[:, :1] * numbers.astype(np.float32)
    return values - factors[:, 1:] if form.singles > 1 else values


def fill(data: Data, dtype: str, filling: str, rng: np.random.Generator) -> Array:
    """The stored elements of one tensor. A quantised one has the bytes of a row along its last axis."""
    shape = data.shape
    if dtype in ALL_FORMATS:
        form = ALL_FORMATS[dtype]
        raw = random_blocks(form, prod(shape) // form.block, rng) if data.values is None else data.values(rng, shape)
        return np.asarray(raw, np.uint8).reshape(*shape[:-1], shape[-1] // form.block * form.bytes)
    if data.values is not None:
        stored = encode(data.values(rng, shape), dtype)
        if stored.size != prod(shape):
            raise ArgumentError(f"a case's values have shape {stored.shape}, and its tensor {shape}")
        return stored.reshape(shape)
    return _random(prod(shape), dtype, filling if data.special else "ordinary", rng).reshape(shape)


def _with_ending(count: int, dtype: str, outliers: bool, rng: np.random.Generator) -> Array:
    stored = _random(count, dtype, "ordinary" if outliers else "sparse", rng)
    if count >= _LONG:
        kind = DTYPES[dtype].kind
        ending = encode(_OUTLIERS[kind], dtype) if outliers or kind == "bool" else special_values(dtype)
        stored[-len(ending) :] = ending
    return stored


def _random(count: int, dtype: str, filling: str, rng: np.random.Generator) -> Array:
    if filling in LARGE_FILLINGS:
        return _with_ending(count, dtype, filling == LARGE_FILLINGS[0], rng)
    kind = DTYPES[dtype].kind
    if kind == "bool":
        return rng.random(count) < {"sparse": 0.02, "special": 0.98}.get(filling, 0.5)
    if kind == "float":
        stored = encode(rng.integers(-6, 7, count) / 2 if filling == "ties" else rng.normal(size=count), dtype)
    else:
        most = 3 if filling == "ties" else 100
        stored = encode(rng.integers(0 if kind == "uint" else -most, most + 1, count), dtype)
    if filling in ("ordinary", "ties") or count == 0:
        return stored
    pool = special_values(dtype)
    wanted = count - count // 4 if filling == "special" else min(3, -(-count // 16))
    places = rng.choice(count, wanted, replace=False)
    stored[places] = np.resize(rng.permutation(pool), wanted)
    if filling == "special":  # the rest are of any size
        rest = np.setdiff1d(np.arange(count), places, assume_unique=True)
        stored[rest] = _any_size(len(rest), dtype, rng)
    return stored


def _any_size(count: int, dtype: str, rng: np.random.Generator) -> Array:
    if is_float(dtype):
        return encode(rng.normal(size=count) * 2.0 ** rng.uniform(-12, 8, count), dtype)
    return rng.integers(DTYPES[dtype].min, DTYPES[dtype].max, count, np.dtype(dtype), endpoint=True)


@cache
def special_values(dtype: str) -> Array:
    kind = DTYPES[dtype]
    if kind.is_integer:
        edges = (0, 1, -1, 2, kind.bits - 1, kind.bits, kind.min, kind.min + 1, kind.max, kind.max - 1)
        return np.array([kind.wrap(number) for number in edges], dtype)
    if dtype == "float64":
        info = np.finfo(np.float64)
        limits = (float(info.max), float(info.smallest_normal), float(info.smallest_subnormal))
    else:
        form = FLOAT_FORMATS[dtype]
        limits = (form.largest, form.smallest_normal, form.smallest)
    sizes = np.array([0, 1, 0.5, 20.625, 100, np.inf, *limits])
    pool = encode(np.concatenate([sizes, -sizes, [np.nan]]), dtype)
    signalling = bits(encode([-np.inf], dtype)) | 5  # a NaN with a sign and a payload, which a copy must keep
    return np.concatenate([pool, signalling.view(pool.dtype)])
