"""Weights of 2, 4 or 8 bits with a scale for each block. Constant ones are repacked once for the quantised kernels."""

from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto

import opwright as ow
from opwright.compiler.precision import is_fast
from opwright.errors import ModelError, require
from opwright.frontends.onnx.graph import Model
from opwright.frontends.onnx.node import Node
from opwright.frontends.onnx.operators.coded import NARROW_RANGES, decoded
from opwright.frontends.onnx.operators.quantized import is_constant, single
from opwright.frontends.onnx.registry import translates
from opwright.frontends.onnx.values import CODED, Array, Value
from opwright.quant.formats import UNIT, affine
from opwright.tensors.storage import allocator_of
from opwright.tensors.tracing import untraced

contrib = partial(translates, domain="com.microsoft")
#: The `accuracy_level` that lets activations be rounded to 8 bits.
_INT8 = 4
#: Up to this many rows are split in two for the quantised kernels, which is faster than decoding the weights.
_MOST_SPLIT_ROWS = 15


def unpacked(packed: Any, bits: int, stack: Any = ow.stack) -> Any:
    """The fields of each byte, the lowest first, along the last axis."""
    fields = stack([(packed // 2**at) & (2**bits - 1) for at in range(0, 8, bits)], -1)
    return fields.reshape(*packed.shape[:-1], packed.shape[-1] * 8 // bits)


def repacked(
    codes: Array, scales: Array, zeros: Array | None, bits: int, device: ow.Device, split: tuple[int, ...] = ()
) -> ow.Tensor:
    """From [rows, blocks, bytes] of codes, and [rows, blocks] of the others. Blocks of 16 are joined in pairs.

    `split` has the axes that the rows become, if there are several.
    """
    rows, blocks, size = codes.shape
    is_symmetric = zeros is None or bool(np.all(zeros == 2 ** (bits - 1)))
    form = affine(bits, size * 8 // bits, not is_symmetric)
    scales = scales.astype("<f4")
    factors = np.stack([scales] if is_symmetric else [scales, scales * zeros], -1).astype("<f4").view(np.uint8)
    joined = UNIT // form.group
    count = -(-blocks // joined)
    parts = [np.pad(x, [(0, 0), (0, -blocks % joined), (0, 0)]).reshape(rows, count, -1) for x in (factors, codes)]
    return ow.from_blocks(np.concatenate(parts, -1), form, (*(split or (rows,)), count * form.block), device)


def _product(x: ow.Tensor, weights: ow.Tensor, bias: ow.Tensor | None, may_round: bool) -> ow.Tensor:
    """The kernels round each unit of `x` to 8 bits. Unless they may, what that loses is multiplied too.

    With many rows a float GEMM is faster, which decodes each panel of the weights as it reads it.
    """
    if x.shape[-1] < weights.shape[1]:
        x = ow.pad(x, [*[(0, 0)] * (x.ndim - 1), (0, weights.shape[1] - x.shape[-1])])
    rows = prod(x.shape[:-1])
    if may_round or x.dtype != "float32" or is_fast():
        return ow.linear(x, weights, bias)
    if rows > _MOST_SPLIT_ROWS:
        return ow.linear(x, ow.dequantize(weights), bias)
    units = x.reshape(rows, x.shape[-1] // UNIT, UNIT)
    step = ow.maximum(ow.max(abs(units), -1, keepdims=True) / 127, 2.0**-100)
    rounded = ow.round(units / step) * step
    both = ow.linear(ow.stack([rounded, units - rounded]).reshape(2, *x.shape), weights)
    return both[0] + both[1] if bias is None else both[0] + both[1] + bias


def release(model: Model, *names: str) -> None:
    """Free a repacked initialiser, if it and the values that follow it each have one reader. It keeps its shape."""
    value = model.constants.get(names[0])
    is_sole = all(model.readers[each] == 1 for each in (*names, id(value)))
    if is_sole and not model.has_defaults and isinstance(value, Value) and value.tensor is not None:
        with untraced():
            value.tensor = ow.broadcast_to(ow.zeros((), dtype=value.tensor.dtype, device=model.device), value.shape)
        allocator_of(model.device).release()


class _Layout(NamedTuple):
    """Of a MatMulNBits."""

    n: int
    k: int
    bits: int
    block: int

    @property
    def blocks(self) -> int:
        return -(-self.k // self.block)

    def operands(self, get: Any, node: Node, stack: Any) -> tuple[Any, Any, Any]:
        """The codes as [n, blocks, bytes], and the scales and any zero points as [n, blocks]."""
        zeros = get(3).reshape(self.n, -1) if node.has(3) else None
        if zeros is not None and node.type(3) == TensorProto.UINT8:
            zeros = unpacked(zeros, self.bits, stack)[:, : self.blocks]
        return get(1).reshape(self.n, self.blocks, -1), get(2).reshape(self.n, self.blocks), zeros


def _checked_layout(node: Node) -> _Layout:
    layout = n, k, bits, block = _Layout(node["N"], node["K"], node.get("bits", 4), node["block_size"])
    if bits not in (2, 4, 8) or block < 16 or block & block - 1 or node.get("weight_prepacked", 0):
        raise ModelError(f"it has {bits} bits in blocks of {block}, and needs 2, 4 or 8 in 16, 32..., not prepacked")
    require(node.shape(0)[-1:] == (k,), f"A has shape {node.shape(0)}, and K is {k}")
    blocks = layout.blocks
    packs_zeros = node.has(3) and node.type(3) == TensorProto.UINT8
    sizes = {1: blocks * block * bits // 8, 2: blocks, 3: -(-blocks * bits // 8) if packs_zeros else blocks}
    for at, size in sizes.items() if prod(node.shape(1)) else ():
        if node.has(at) and prod(node.shape(at)) != n * size:
            raise ModelError(f"input {at} has shape {node.shape(at)}, and must have {n} x {size} elements")
    return layout


@contrib("MatMulNBits")
def matmul_n_bits(node: Node) -> ow.Tensor:
    layout = _checked_layout(node)
    x, bias = node.tensor(0), node.optional(5)
    if not prod(node.shape(1)):
        y = ow.zeros((*x.shape[:-1], layout.n), dtype=x.dtype, device=node.device)
        return y if bias is None else y + bias
    if node.has(4) or not all(is_constant(node, at) for at in (1, 2, 3) if node.has(at)):
        return ow.linear(x, _dequantized(node, layout).astype(x.dtype), bias)
    cache = node.operation.cache
    if "weights" not in cache:
        # Only the first result counts, since another thread may release what this one is reading.
        cache.setdefault("weights", repacked(*layout.operands(node.array, node, np.stack), layout.bits, node.device))
        for name in node.operation.inputs[1:4]:
            release(node.scope.model, name)
    return _product(x, cache["weights"], bias, node.get("accuracy_level", 0) == _INT8)


def _dequantized(node: Node, layout: _Layout) -> ow.Tensor:
    """For weights that change between runs, or whose columns name their blocks."""
    codes, scales, zeros = layout.operands(node.tensor, node, ow.stack)
    block = node.tensor(4)[: layout.k] if node.has(4) else ow.arange(layout.k, device=node.device) // layout.block
    codes = single(unpacked(codes.reshape(layout.n, -1), layout.bits)[:, : layout.k])
    zero = 2 ** (layout.bits - 1) if zeros is None else single(ow.gather(zeros, block, 1))
    return (codes - zero) * single(ow.gather(scales, block, 1))


def blocked_product(node: Node) -> ow.Tensor | None:
    """A MatMul on the quantised kernels, if a DequantizeLinear makes its matrix from constant blocks along K."""
    model = node.scope.model
    maker = model.recipes.get(node.operation.inputs[1])
    if maker is None or maker.op_type != "DequantizeLinear" or len(node.shape(1)) != 2 or 0 in node.shape(1):
        return None
    source = Node(maker, [node.scope[name] for name in maker.inputs], node.scope)
    block, type = source.get("block_size", 0), source.type(0)
    is_integer = type in NARROW_RANGES or type in (TensorProto.INT8, TensorProto.UINT8)
    if not is_integer or not block or (block != 16 and block % UNIT) or source.get("axis", 1) % 2:
        return None
    require(node.shape(0)[-1:] == node.shape(1)[:1], f"shapes {node.shape(0)} and {node.shape(1)} do not fit")
    if "weights" not in maker.cache:
        maker.cache.setdefault("weights", _from_columns(source, CODED.get(type, 8), block))
        release(model, maker.inputs[0], maker.outputs[0])
    return _product(node.tensor(0), maker.cache["weights"], None, may_round=False)


def _from_columns(node: Node, bits: int, block: int) -> ow.Tensor:
    """The inputs of a DequantizeLinear of [K, N], repacked."""
    k, n = node.shape(0)
    shift = 0 if TensorProto.DataType.Name(node.type(0)).startswith("U") else 2 ** (bits - 1)
    codes = np.pad((node.array(0).astype(np.int16) + shift).astype(np.uint8).T, [(0, 0), (0, -k % block)])
    packed = sum(codes[:, at :: 8 // bits] << at * bits for at in range(8 // bits))
    scales = node.array(1).T
    zeros = (node.array(2).T.astype(np.float32) if node.has(2) else np.zeros(scales.shape, np.float32)) + shift
    return repacked(np.reshape(packed, (n, -1, block * bits // 8)), scales, zeros, bits, node.device)


def _nearest(x: ow.Tensor, places: ow.Tensor, axis: int) -> ow.Tensor:
    """A gather in which an extent of 1 serves every place."""
    return ow.gather(x, ow.minimum(places, x.shape[axis] - 1), axis, mode="zero")


@contrib("GatherBlockQuantized")
def gather_block_quantized(node: Node) -> ow.Tensor:
    """Only the slices that are picked are dequantised. An index that is out of range gives zeros."""
    shape, indices = node.shape(0), node.tensor(1)
    axis = node.axis(node.get("gather_axis", 0), len(shape))
    along = node.axis(node.get("quantize_axis", 1), len(shape))
    bits = node.get("bits", 4) if node.type(0) == TensorProto.UINT8 else 8
    block = node.get("block_size", 128) or shape[along]
    if bits not in (2, 4, 8) or block < 1 or (bits < 8 and axis in (along, len(shape) - 1)):
        raise ModelError(f"{bits} bits in blocks of {block} cannot be gathered along axis {axis}")
    is_valid = (indices >= -shape[axis]) & (indices < shape[axis])
    picks = ow.where(is_valid, ow.where(indices < 0, indices + shape[axis], indices), 0).reshape(-1)

    def picked(at: int, places: ow.Tensor) -> ow.Tensor:
        taken = Value(_nearest(node.tensor(at), places, axis), node.type(at))
        x = decoded(Node(node.operation, [taken], node.scope), 0)
        return single(unpacked(x, bits) if bits < 8 and at != 2 else x)

    codes = picked(0, picks)

    def spread(at: int) -> ow.Tensor:
        x = picked(at, picks // block if along == axis else picks)
        if at == 3 and along != len(shape) - 1:
            x = x[..., : codes.shape[-1]]
        blocks = ow.arange(codes.shape[along], device=node.device) // block
        return x if along == axis else _nearest(x, blocks, along)

    middle = 2 ** (bits - 1) if node.type(0) == TensorProto.UINT8 else 0
    y = (codes - (spread(3) if node.has(3) else middle)) * spread(2)
    y = ow.where(is_valid.reshape(-1, *[1] * (y.ndim - axis - 1)), y, 0.0).astype(node.dtype(node.type(2)))
    return y.reshape(*y.shape[:axis], *indices.shape, *y.shape[axis + 1 :])
