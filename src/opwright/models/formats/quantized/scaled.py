"""Weights of one byte each, FP8 or int8, with a scale for the tensor, for each row or for each block."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opwright.errors import ModelError
from opwright.models.formats.derived import Weight, stacked
from opwright.models.formats.fields import Fields
from opwright.models.formats.quantized.bits import Bytes, as_bytes
from opwright.models.formats.quantized.matrix import CodedMatrix, Tensors, expect, read_scales, span, take
from opwright.models.formats.stored import StoredTensor

FP8 = ("float8_e4m3", "float8_e5m2")
#: The sizes that a checkpoint's settings give its blocks, along the rows and along the columns.
BlockSizes = tuple[Sequence[int], Sequence[int]]


def check(config: Fields) -> None:
    block_shape(config, "weight_block_size")


def weights(tensors: Tensors, config: Fields) -> dict[str, Weight]:
    """Those of the methods "fp8" and "fbgemm_fp8"."""
    return byte_weights(tensors, FP8, block_shape(config, "weight_block_size"))


def block_shape(config: Fields, key: str) -> BlockSizes:
    match config.get(key):
        case None:
            return [], []
        case [int(rows), int(columns)]:
            return [rows], [columns]
    config.refuse(key, "two integers")


def byte_weights(tensors: Tensors, dtypes: Sequence[str], sizes: BlockSizes) -> dict[str, Weight]:
    names = [name for name, tensor in tensors.items() if tensor.dtype in dtypes and not name.endswith("_zero_point")]
    found: dict[str, Weight] = {}
    for name in names:
        codes = tensors.pop(name)
        # Despite its name, scale_inv multiplies too.
        scales = tensors.pop(f"{name}_scale_inv", None) or take(tensors, f"{name}_scale", codes)
        zeros = tensors.pop(f"{name}_zero_point", None)
        if len(codes.shape) == 3 and zeros is None:
            scales = expect(scales, [scales.dtype], (codes.shape[0], *scales.shape[1:]))
            found[name] = stacked([_matrix(*pair, None, sizes).weight() for pair in zip(_each(codes), _each(scales))])
        else:
            found[name] = _matrix(codes, scales, zeros, sizes).weight(tensors.pop(f"{name}_g_idx", None))
    return found


def _each(experts: StoredTensor) -> list[StoredTensor]:
    return [replace(part, shape=part.shape[1:]) for part in experts.split([1] * experts.shape[0])]


def _matrix(codes: StoredTensor, scales: StoredTensor, zeros: StoredTensor | None, sizes: BlockSizes) -> CodedMatrix:
    rows, columns = expect(codes, [codes.dtype], (None, None)).shape
    group, by_row = scale_grid(scales, (rows, columns), sizes)
    matrix = CodedMatrix(codes, (rows, columns), 8, group, codes.read, lambda: by_row(read_scales(scales)))
    if codes.dtype in FP8:
        if zeros is not None and zeros.read().any():
            raise ModelError(f"{zeros.where} is not zero, and opwright does not support FP8 with a zero point")
        return replace(matrix, codes=lambda: _finite_fp8(codes))

    def read_codes() -> Bytes:
        return as_bytes(codes.read()) ^ np.uint8(0x80)

    if zeros is None:
        return replace(matrix, codes=read_codes)
    signed = expect(zeros, ["int8"], scales.shape)
    return replace(matrix, codes=read_codes, zeros=lambda: by_row(signed.read().astype(np.int16) + 128))


def _finite_fp8(codes: StoredTensor) -> Bytes:
    """The kernels would take E4M3's NaN for 480. It is the largest byte of its sign."""
    data = codes.read()
    if data.max() == 0xFF or data.view(np.int8).max() == 0x7F:
        raise ModelError(f"{codes.where} holds a NaN")
    return data


def scale_grid(
    scales: StoredTensor, shape: tuple[int, int], sizes: BlockSizes
) -> tuple[int, Callable[[NDArray[Any]], NDArray[Any]]]:
    """The columns that share a scale, and what makes [rows, groups] of an array that is shaped like the scales."""
    if len(scales.shape) > 2:
        raise ModelError(f"{scales.where} has shape {scales.shape}, which does not fit a matrix of {shape}")
    counts = (*scales.shape, 1, 1)[:2]
    height, group = (span(scales, *axis) for axis in zip(shape, counts, sizes))
    return group, lambda values: values.reshape(counts)[np.arange(shape[0]) // height]
