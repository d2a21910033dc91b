"""The standard's quantised operators: conversions, and integer products with and without requantisation."""

from typing import Any

import numpy as np
from onnx import TensorProto

import opwright as ow
from opwright.errors import ModelError
from opwright.frontends.onnx.node import Node
from opwright.frontends.onnx.operators.coded import MINIFLOATS, NARROW_RANGES, decoded, encoded
from opwright.frontends.onnx.registry import translates
from opwright.frontends.onnx.values import PLAIN, Value
from opwright.frontends.onnx.windows import sliding


def is_constant(node: Node, at: int) -> bool:
    return node.scope.model.is_constant(node.operation.inputs[at])


def zero_point(node: Node, at: int) -> ow.Tensor | None:
    """None if it is left out or known to be 0, as that of symmetric weights is. That saves a product its row sums."""
    if not node.has(at):
        return None
    cache = node.operation.cache
    if ("zero", at) not in cache:
        cache["zero", at] = is_constant(node, at) and not np.ascontiguousarray(node.array(at)).view(np.uint8).any()
    return None if cache["zero", at] else decoded(node, at)


def scale(node: Node, at: int) -> ow.Tensor:
    return single(decoded(node, at))


def single(x: ow.Tensor) -> ow.Tensor:
    return x if x.dtype == "float32" else x.astype("float32")


def _granularity(node: Node) -> dict[str, Any]:
    return {"axis": node.get("axis", 1) if len(node.shape(0)) > 1 else 0, "block_size": node.get("block_size", 0)}


def _spread(node: Node, at: int) -> ow.Tensor:
    """A scale or a zero point as float32, for each element of the first input."""
    ones = ow.broadcast_to(ow.ones((), dtype="int8", device=node.device), node.shape(0))
    return ow.dequantize_linear(ones, scale(node, at), **_granularity(node))


@translates("QuantizeLinear")
@translates("QuantizeLinear", domain="com.microsoft")
def quantize_linear(node: Node) -> Value | ow.Tensor:
    target = node.type(2) if node.has(2) else node.get("output_dtype") or TensorProto.UINT8
    x = single(node.tensor(0))
    divisor: ow.Tensor | float = scale(node, 1)
    zero = zero_point(node, 2)
    precision = node.get("precision") or (node.type(1) if node.type(0) == node.type(1) else TensorProto.FLOAT)
    halved = precision in (TensorProto.FLOAT16, TensorProto.BFLOAT16)
    if halved or target in MINIFLOATS:
        dtype = PLAIN[precision] if halved else "float32"
        x = x.astype(dtype) / _spread(node, 1).astype(dtype)
        divisor = 1.0
    if target in MINIFLOATS:
        return encoded(node, x if zero is None else x + _spread(node, 2), target)
    narrow = NARROW_RANGES.get(target)
    codes = ow.quantize_linear(x, divisor, zero, **_granularity(node), dtype="int8" if narrow else node.dtype(target))
    return encoded(node, ow.clip(codes, *narrow), target) if narrow else codes


@translates("DequantizeLinear")
@translates("DequantizeLinear", domain="com.microsoft")
def dequantize_linear(node: Node) -> ow.Tensor:
    dtype = node.dtype(node.get("output_dtype") or (node.type(1) if node.type(1) in PLAIN else TensorProto.FLOAT))
    codes = decoded(node, 0)
    zero = zero_point(node, 2)
    if node.type(0) in MINIFLOATS:
        return ((codes if zero is None else codes - _spread(node, 2)) * _spread(node, 1)).astype(dtype)
    return ow.dequantize_linear(codes, scale(node, 1), zero, **_granularity(node), dtype=dtype)


@translates("DynamicQuantizeLinear")
def dynamic_quantize_linear(node: Node) -> tuple[ow.Tensor, ...]:
    return ow.dynamic_quantize_linear(node.tensor(0))


@translates("DequantizePacked")
def dequantize_packed(node: Node) -> ow.Tensor:
    """The blocks are repacked from the host, once if they are constant."""
    family, _, name = node["format"].partition(":")
    if family != "gguf":
        raise ModelError(f"format is {node['format']!r}, and must begin with 'gguf:'")
    weights = node.operation.cache.get("weights")
    if weights is None:
        weights = ow.from_blocks(node.array(0), name, node["shape"], node.device)
        if is_constant(node, 0):
            node.operation.cache["weights"] = weights
    return weights.astype(node.dtype(node.get("output_dtype", TensorProto.FLOAT)))


def requantized(x: ow.Tensor, node: Node, at: int) -> ow.Tensor:
    """Numbers in units of the output's scale as codes. Its zero point is input `at`, or else 0 of input 0's type."""
    return ow.quantize_linear(x, 1.0, zero_point(node, at), dtype=node.dtype(node.type(at if node.has(at) else 0)))


def by_row(factor: ow.Tensor) -> ow.Tensor:
    """A left operand's scale, which as a vector is for its rows."""
    return factor[:, None] if factor.ndim == 1 and factor.size > 1 else factor


def scalar_if_one(factor: ow.Tensor) -> ow.Tensor:
    return factor.reshape(()) if factor.size == 1 else factor


@translates("MatMulInteger")
def matmul_integer(node: Node) -> ow.Tensor:
    return ow.matmul_integer(node.tensor(0), node.tensor(1), zero_point(node, 2), zero_point(node, 3))


@translates("QLinearMatMul")
def qlinear_matmul(node: Node) -> Value | ow.Tensor:
    factor = scalar_if_one(by_row(scale(node, 1)) * scale(node, 4) / by_row(scale(node, 6)))
    if node.type(0) in MINIFLOATS or node.type(3) in MINIFLOATS or node.type(7) in MINIFLOATS:
        product = (scale(node, 0) - by_row(scale(node, 2))) @ (scale(node, 3) - scale(node, 5)) * factor
    else:
        product = single(ow.matmul_integer(node.tensor(0), node.tensor(3), zero_point(node, 2), zero_point(node, 5)))
        product = product * factor
    if node.type(7) in MINIFLOATS:
        return encoded(node, product + scale(node, 7), node.type(7))
    return requantized(product, node, 7)


def _convolved(node: Node, weight: int, zeros: tuple[int, int]) -> ow.Tensor:
    window = sliding(node, node.shape(weight)[2:])
    operands = (node.tensor(0), node.tensor(weight), zero_point(node, zeros[0]), zero_point(node, zeros[1]))
    return ow.conv_integer(*operands, *window, node.get("group", 1))


@translates("ConvInteger")
def conv_integer(node: Node) -> ow.Tensor:
    return _convolved(node, 1, (2, 3))


@translates("QLinearConv")
def qlinear_conv(node: Node) -> ow.Tensor:
    sums = _convolved(node, 3, (2, 5))
    by_channel = (-1, *[1] * (sums.ndim - 2))
    factor = scale(node, 1) * scale(node, 4) / scale(node, 6)
    sums = sums + node.tensor(8).reshape(by_channel) if node.has(8) else sums
    return requantized(single(sums) * factor.reshape(by_channel), node, 7)
