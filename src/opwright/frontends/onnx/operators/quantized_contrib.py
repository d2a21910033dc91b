"""ONNX Runtime's own quantised operators, which its quantiser writes in operator form and in dynamic form.

An operand is three inputs: codes, a scale and a zero point. But for the products, each operator computes in float32.
"""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod

import opwright as ow
from opwright.frontends.onnx.node import Node
from opwright.frontends.onnx.operators.microsoft_attention import packed_attention
from opwright.frontends.onnx.operators.quantized import (
    by_row,
    requantized,
    scalar_if_one,
    scale,
    single,
    zero_point,
)
from opwright.frontends.onnx.registry import translates
from opwright.frontends.onnx.values import Value
from opwright.frontends.onnx.windows import auto_pad, sliding
from opwright.schedules.channels_last import channels_to_end, channels_to_front

contrib = partial(translates, domain="com.microsoft")


def _real(node: Node, at: int, codes: ow.Tensor) -> ow.Tensor:
    return ow.dequantize_linear(codes, scale(node, at + 1), zero_point(node, at + 2))


def _quantized(x: ow.Tensor, node: Node, at: int, like: int) -> ow.Tensor:
    """By the scale and the zero point from input `at` on."""
    return ow.quantize_linear(x, scale(node, at), zero_point(node, at + 1), dtype=node.dtype(node.type(like)))


def _mapped(node: Node, function: Callable[..., ow.Tensor], operands: Sequence[int], result: int) -> ow.Tensor:
    """An elementwise function of the operands that begin at these inputs."""
    return _quantized(function(*(_real(node, at, node.tensor(at)) for at in operands)), node, result, operands[0])


@contrib("QLinearAdd", "QLinearMul")
def qlinear_binary(node: Node) -> ow.Tensor:
    return _mapped(node, ow.add if node.op_type == "QLinearAdd" else ow.multiply, (0, 3), 6)


@contrib("QLinearSigmoid")
def qlinear_sigmoid(node: Node) -> ow.Tensor:
    return _mapped(node, ow.sigmoid, (0,), 3)


@contrib("QLinearLeakyRelu")
def qlinear_leaky_relu(node: Node) -> ow.Tensor:
    return _mapped(node, lambda x: ow.leaky_relu(x, node.get("alpha", 0.01)), (0,), 3)


@contrib("QLinearWhere")
def qlinear_where(node: Node) -> ow.Tensor:
    return _quantized(ow.where(node.tensor(0), *(_real(node, at, node.tensor(at)) for at in (1, 4))), node, 7, 1)


@contrib("QLinearSoftmax")
def qlinear_softmax(node: Node) -> ow.Tensor:
    x = _real(node, 0, node.tensor(0))
    axis = node.axis(node.get("axis", -1), x.ndim)
    rows = x if node.get("opset", 13) >= 13 else x.reshape(*x.shape[:axis], prod(x.shape[axis:]))
    return _quantized(ow.softmax(rows, axis), node, 3, 0).reshape(x.shape)


@contrib("QLinearConcat")
def qlinear_concat(node: Node) -> ow.Tensor:
    parts = [_quantized(_real(node, at, node.tensor(at)), node, 0, 2) for at in range(2, len(node.inputs), 3)]
    return ow.concatenate(parts, node["axis"])


@contrib("QLinearGlobalAveragePool")
def qlinear_global_average_pool(node: Node) -> ow.Tensor:
    x = _real(node, 0, node.tensor(0))
    first = 1 if node.get("channels_last", 0) else 2
    return _quantized(ow.mean(x, tuple(range(first, first + x.ndim - 2)), keepdims=True), node, 3, 0)


@contrib("QLinearAveragePool")
def qlinear_average_pool(node: Node) -> ow.Tensor:
    last = node.get("channels_last", 0)
    x = _real(node, 0, node.tensor(0))
    x = channels_to_front(x) if last else x
    kernel = node["kernel_shape"]
    window = sliding(Node(node.operation, [Value(x)], node.scope), kernel)
    options = {
        "ceil_mode": bool(node.get("ceil_mode", 0)) and auto_pad(node) == "NOTSET",
        "count_include_pad": bool(node.get("count_include_pad", 0)),
    }
    y = (ow.avg_pool1d, ow.avg_pool2d, ow.avg_pool3d)[len(kernel) - 1](x, kernel, **window._asdict(), **options)
    return _quantized(channels_to_end(y) if last else y, node, 3, 0)


@contrib("QGemm")
def qgemm(node: Node) -> ow.Tensor:
    a, b = (node.tensor(at).T if node.get(name, 0) else node.tensor(at) for at, name in ((0, "transA"), (3, "transB")))
    factor = node.get("alpha", 1.0) * scale(node, 1) * scale(node, 4)
    factor = factor / scale(node, 7) if node.has(7) else factor
    sums = ow.matmul_integer(a, b, zero_point(node, 2), zero_point(node, 5))
    y = single(sums + node.tensor(6) if node.has(6) else sums) * factor
    return requantized(y, node, 8) if node.has(7) else y.astype(node.tensor(1).dtype)


def _scaled_product(node: Node, a: ow.Tensor, a_zero: ow.Tensor | None, factor: ow.Tensor, first: int) -> ow.Tensor:
    """Input 1 is the right operand, `first` its zero point, and the next one a bias."""
    y = single(ow.matmul_integer(a, node.tensor(1), a_zero, zero_point(node, first))) * scalar_if_one(factor)
    return y + node.tensor(first + 1) if node.has(first + 1) else y


@contrib("MatMulIntegerToFloat")
def matmul_integer_to_float(node: Node) -> ow.Tensor:
    y = _scaled_product(node, node.tensor(0), zero_point(node, 4), by_row(scale(node, 2)) * scale(node, 3), 5)
    return y.astype(node.tensor(2).dtype)


@contrib("DynamicQuantizeMatMul")
def dynamic_quantize_matmul(node: Node) -> ow.Tensor:
    codes, step, zero = ow.dynamic_quantize_linear(node.tensor(0))
    return _scaled_product(node, codes, zero, step * scale(node, 2), 3).astype(node.tensor(0).dtype)


@contrib("QAttention")
def qattention(node: Node) -> tuple[ow.Tensor | None, ...]:
    sums = ow.matmul_integer(node.tensor(0), node.tensor(1), zero_point(node, 6), zero_point(node, 7))
    packed = single(sums) * (scale(node, 3) * scale(node, 4)) + node.tensor(2)
    return packed_attention(node, packed.astype(node.dtype(node.type(2))), node.optional(5), node.optional(8), None)


@contrib("QEmbedLayerNormalization")
def qembed_layer_normalization(node: Node) -> tuple[ow.Tensor, ow.Tensor]:
    """Inputs 2 to 6 are codes. Their scales lie 6 inputs on, and their zero points 11."""

    def real(at: int, rows: ow.Tensor | None = None) -> ow.Tensor:
        codes = node.tensor(at) if rows is None else ow.gather(node.tensor(at), rows)
        return ow.dequantize_linear(codes, scale(node, at + 6), zero_point(node, at + 11))

    ids = node.tensor(0)
    x = real(2, ids) + real(3, ow.arange(ids.shape[1], device=node.device))
    x = x + real(4, node.tensor(1)) if node.has(1) else x
    lengths = ow.sum(node.tensor(7) == 1, 1) if node.has(7) else ow.zeros(ids.shape[0], device=node.device)
    return ow.layer_norm(x, real(5), real(6), node.get("epsilon", 1e-12)), lengths.astype("int32")
