"""compressed-tensors, which llm-compressor writes. A module's scheme is told from its tensors' names and shapes."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opwright.errors import ModelError
from opwright.models.formats.derived import Weight
from opwright.models.formats.fields import Fields
from opwright.models.formats.quantized import mxfp4
from opwright.models.formats.quantized.bits import as_bytes, unpacked
from opwright.models.formats.quantized.matrix import CodedMatrix, Tensors, expect, read_scales, take
from opwright.models.formats.quantized.scaled import FP8, BlockSizes, block_shape, byte_weights, scale_grid

_FORMATS = tuple(f"{kind}-quantized" for kind in ("float", "int", "naive", "pack", "mxfp4-pack", "mxfp8"))


def check(config: Fields) -> None:
    for fields in (config, *_groups(config)):
        if fields.get("format") not in (None, "mixed-precision", *_FORMATS):
            fields.refuse("format", f"one of {', '.join(_FORMATS)}")
    if config.get("transform_config"):
        config.refuse("transform_config", "empty: opwright does not support rotated weights")
    if config.section("sparsity_config").get("format", "dense") != "dense":
        config.refuse("sparsity_config", "dense: opwright does not support weights that are stored sparse")
    _block_sizes(config)


def weights(tensors: Tensors, config: Fields) -> dict[str, Weight]:
    sizes = _block_sizes(config)
    names = [name.removesuffix("_packed") for name in tensors if name.endswith("_packed")]
    return {name: _packed(tensors, name, sizes) for name in names} | byte_weights(tensors, (*FP8, "int8"), sizes)


def _groups(config: Fields) -> Iterator[Fields]:
    for group in config.section("config_groups").values.values():
        if isinstance(group, dict):  # or else it lists the targets of a preset
            yield Fields(group, config.path)


def _block_sizes(config: Fields) -> BlockSizes:
    heights: list[int] = []
    widths: list[int] = []
    for group in _groups(config):
        scheme = group.section("weights")
        rows, columns = block_shape(scheme, "block_structure")
        heights += rows
        widths += [*columns, scheme.integer("group_size", -1, least=-1)]
    return heights, widths


def _packed(tensors: Tensors, name: str, sizes: BlockSizes) -> Weight:
    """Codes are packed along a row, and zero points down a column."""
    codes = tensors.pop(f"{name}_packed")
    scales = take(tensors, f"{name}_scale", codes)
    if codes.dtype == "uint8":
        return mxfp4.weight(codes, scales)
    rows, words = expect(codes, ["int32"], (None, None)).shape
    columns = int(expect(take(tensors, f"{name}_shape", codes), ["int32", "int64"], (2,)).read()[1])
    bits = 32 * words // max(columns, 1)
    if not 1 <= bits <= 8 or words != -(-columns * bits // 32):
        raise ModelError(f"{codes.where} has {words} words in a row, which does not fit {columns} codes of 1 to 8 bits")
    group, by_row = scale_grid(scales, (rows, columns), sizes)
    zeros = tensors.pop(f"{name}_zero_point", None)

    def read_zeros() -> NDArray[Any]:
        assert zeros is not None
        if zeros.dtype == "int8":
            return by_row(expect(zeros, ["int8"], scales.shape).read().astype(np.int16) + 2 ** (bits - 1))
        stored = expect(zeros, ["int32"], (-(-rows * bits // 32), -(-columns // group))).read()
        return unpacked(as_bytes(stored.T), bits, rows).T

    readers = (lambda: as_bytes(codes.read()), lambda: by_row(read_scales(scales)))
    matrix = CodedMatrix(codes, (rows, columns), bits, group, *readers, None if zeros is None else read_zeros)
    return matrix.weight(tensors.pop(f"{name}_g_idx", None))
