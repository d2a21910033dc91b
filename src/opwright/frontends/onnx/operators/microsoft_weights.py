"""com.microsoft's quantised experts, and the 4-bit floats of bitsandbytes."""

from math import prod

import numpy as np

import opwright as ow
from opwright.errors import ModelError, require
from opwright.frontends.onnx.node import Node
from opwright.frontends.onnx.operators.block_quantized import release, repacked, unpacked
from opwright.frontends.onnx.operators.microsoft import Projection, routed
from opwright.frontends.onnx.operators.microsoft_attention import MICROSOFT, refuse
from opwright.frontends.onnx.operators.quantized import is_constant
from opwright.frontends.onnx.registry import translates
from opwright.frontends.onnx.values import Array
from opwright.quant.formats import UNIT

_FP4 = np.array([0, 1 / 16, 8, 12, 4, 6, 2, 3]) / 12
#: Quantiles of the normal distribution, from the QLoRA paper.
_NF4 = (
    -1.0, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004, 0.0,
    0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0,
)  # fmt: skip


@translates("MatMulBnb4", domain=MICROSOFT)
def matmul_bnb4(node: Node) -> ow.Tensor:
    """Blocks run over the flattened matrix, and a byte's high half comes first."""
    x, packed, scales = node.tensors()
    require(node["quant_type"] in (0, 1), f"quant_type {node['quant_type']} is not 0 for FP4 or 1 for NF4")
    table = node.upload(np.array(_NF4 if node["quant_type"] else [*_FP4, *-_FP4], np.float32))
    count = node["N"] * node["K"]
    codes = ow.stack([packed // 16, packed & 15], -1).reshape(-1)[:count].astype("int32")
    weights = ow.gather(table, codes, mode="zero") * ow.repeat(scales, node["block_size"])[:count]
    weights = weights.astype(x.dtype).reshape(node["N"], node["K"])
    return ow.linear(x, weights if node.get("transB", 1) else weights.T)


@translates("QMoE", domain=MICROSOFT)
def quantized_experts(node: Node) -> ow.Tensor:
    refuse(node, inputs={14: "router_weights"})
    if node.get("quant_type", "int") != "int" or node.get("weights_prepacked", -1) == 1:
        raise ModelError("opwright supports only integer weights that are not prepacked")
    return routed(node, [_projection(node, number) if node.has(3 * number - 1) else None for number in (1, 2, 3)])


def _projection(node: Node, number: int) -> Projection:
    """The weights of fc1, fc2 or fc3 are repacked once, for the quantised kernels."""
    at = 3 * number - 1
    if number not in node.operation.cache:
        node.operation.cache[number] = _repacked(node, at, 10 + number, f"fc{number}")
        release(node.scope.model, node.operation.inputs[at])
    return node.operation.cache[number], node.optional(at + 2)


def _repacked(node: Node, at: int, zeros_at: int, name: str) -> ow.Tensor:
    bits = node.get(f"{name}_expert_weight_bits", node.get("expert_weight_bits", 4))
    experts, outputs, size = node.shape(at)
    blocks = prod(node.shape(at + 1)) // (experts * outputs)
    inputs = size * 8 // bits
    if bits not in (2, 4, 8) or inputs % UNIT or inputs % (16 * blocks):
        raise ModelError(f"{name} has {bits} bits for {inputs} inputs, and needs 2, 4 or 8 for a multiple of {UNIT}")
    if not all(is_constant(node, each) for each in (at, at + 1, zeros_at) if node.has(each)):
        raise ModelError(f"the weights of {name} must be constants")
    block = UNIT if inputs // blocks % UNIT == 0 else 16

    def for_each_block(x: Array) -> Array:
        return np.repeat(x.reshape(experts * outputs, blocks), inputs // blocks // block, 1)

    zeros = None
    if node.has(zeros_at):
        given = unpacked(node.array(zeros_at), bits, np.stack)
        zeros = for_each_block(given[..., : blocks if given.ndim == 3 else outputs])
    codes = node.array(at).reshape(experts * outputs, inputs // block, -1)
    return repacked(codes, for_each_block(node.array(at + 1)), zeros, bits, node.device, (experts, outputs))
