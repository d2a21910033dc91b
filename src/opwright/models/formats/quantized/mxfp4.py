"""MXFP4 as safetensors files hold it: neighbouring codes share a byte, and the scales are a tensor of their own."""

import math

import numpy as np
from numpy.typing import NDArray

from opwright.errors import ModelError
from opwright.models.formats.derived import Derived, Weight
from opwright.models.formats.encodings import ENCODINGS
from opwright.models.formats.fields import Fields
from opwright.models.formats.quantized.bits import Bytes, unpacked
from opwright.models.formats.quantized.matrix import Tensors, expect, take
from opwright.models.formats.stored import StoredTensor

_MXFP4 = ENCODINGS["mxfp4"]
_CODE_BYTES = _MXFP4.block_size // 2
_BLOCK = np.dtype([("scale", "u1"), ("codes", f"V{_CODE_BYTES}")])
#: So many are repacked at a time, which keeps the temporaries in the CPU's cache.
_CACHED_BLOCKS = 1 << 14


def check(config: Fields) -> None:
    """The method has no settings that bear on the weights."""


def weights(tensors: Tensors, config: Fields) -> dict[str, Weight]:
    """gpt-oss's experts. They are [experts, outputs, inputs], though its float ones are the transpose."""
    found: dict[str, Weight] = {}
    for name in [name.removesuffix("_blocks") for name in tensors if name.endswith("_blocks")]:
        codes = tensors.pop(f"{name}_blocks")
        found[name] = weight(codes, take(tensors, f"{name}_scales", codes))
    return found


def weight(codes: StoredTensor, scales: StoredTensor) -> Derived:
    """In GGUF's blocks: the scale, and then bytes with the first 16 codes in their low nibbles."""
    *rows, blocks = expect(scales, ["uint8"], [None] * max(len(scales.shape), 2)).shape
    if codes.dtype != "uint8" or codes.rows != scales.rows or codes.nbytes != math.prod(scales.shape) * _CODE_BYTES:
        raise ModelError(f"{codes.where} is {codes.dtype} {codes.shape}, which is not MXFP4 for scales {scales.shape}")

    def reader(start: int, stop: int) -> Bytes:
        data = codes.read(start, stop).reshape(-1, _CODE_BYTES)
        result = np.empty(len(data), _BLOCK)
        result["scale"] = scales.read(start, stop).ravel()
        for at in range(0, len(data), _CACHED_BLOCKS):
            result["codes"][at : at + _CACHED_BLOCKS] = _halves_paired(data[at : at + _CACHED_BLOCKS])
        return result.view(np.uint8).reshape(stop - start, *rows[1:], blocks * _MXFP4.block_bytes)

    return Derived("mxfp4", (*rows, blocks * _MXFP4.block_size), (codes, scales), reader)


def _halves_paired(data: Bytes) -> NDArray[np.void]:
    halves = np.ascontiguousarray(data.view("<u8").T).view(np.uint8)
    first, second = unpacked(halves, 4, 2 * halves.shape[1])
    paired: NDArray[np.void] = (first | second * np.uint8(16)).view(_BLOCK["codes"])
    return paired
