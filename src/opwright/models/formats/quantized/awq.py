"""AWQ in AutoAWQ's GEMM packing. Its tensors are [inputs, outputs], with 4-bit codes packed along the outputs."""

import numpy as np
from numpy.typing import NDArray

from opwright.models.formats.derived import Weight
from opwright.models.formats.encodings import FLOATS
from opwright.models.formats.fields import Fields
from opwright.models.formats.quantized.bits import Bytes, as_bytes, unpacked
from opwright.models.formats.quantized.matrix import CodedMatrix, Tensors, expect, read_scales, span, take

#: The nibble of a word in which each of its eight outputs lies.
_NIBBLES = np.array([0, 4, 1, 5, 2, 6, 3, 7])


def check(config: Fields) -> None:
    for key in ("version", "format"):
        if config.text(key, "gemm").lower() != "gemm":
            config.refuse(key, "gemm, the only packing of AWQ that opwright reads")
    if config.get("bits", 4) != 4:
        config.refuse("bits", "4 for AWQ")
    if config.get("backend") == "llm-awq":
        config.refuse("backend", "autoawq: opwright does not read llm-awq's packing")


def weights(tensors: Tensors, config: Fields) -> dict[str, Weight]:
    modules = [name.removesuffix(".qweight") for name in tensors if name.endswith(".qweight")]
    return {f"{module}.weight": _weight(tensors, module, config) for module in modules}


def _weight(tensors: Tensors, module: str, config: Fields) -> Weight:
    codes = expect(tensors.pop(f"{module}.qweight"), ["int32"], (None, None))
    columns, words = codes.shape
    rows = 8 * words
    scales = expect(take(tensors, f"{module}.scales", codes), FLOATS, (None, rows))
    zeros = expect(take(tensors, f"{module}.qzeros", codes), ["int32"], (scales.shape[0], words))
    group = span(scales, columns, scales.shape[0], [config.integer("group_size", -1, least=-1)])
    places = (8 * np.arange(words)[:, None] + _NIBBLES).ravel()

    def read_codes() -> Bytes:
        tiles = np.pad(codes.read().view(np.uint32), [(0, -columns % 8), (0, 0)]).reshape(-1, 8, words)
        _transpose_nibbles(tiles)
        by_nibble = as_bytes(tiles.reshape(-1, rows).T).reshape(8, words, -1)
        return as_bytes(by_nibble[_NIBBLES].swapaxes(0, 1)).reshape(rows, -1)

    def read_zeros() -> Bytes:
        return as_bytes(unpacked(as_bytes(zeros.read()), 4, rows).T[places])

    return CodedMatrix(codes, (rows, columns), 4, group, read_codes, lambda: read_scales(scales).T, read_zeros).weight()


def _transpose_nibbles(tiles: NDArray[np.uint32]) -> None:
    """In place. The eight words along axis 1 are an 8 x 8 tile, whose off-diagonal quarters are swapped recursively."""
    for half, mask in ((4, 0x0000FFFF), (2, 0x00FF00FF), (1, 0x0F0F0F0F)):
        upper, lower = np.moveaxis(tiles.reshape(-1, 2, half, tiles.shape[-1]), 1, 0)
        difference = ((upper >> 4 * half) ^ lower) & mask
        lower ^= difference
        upper ^= difference << 4 * half
