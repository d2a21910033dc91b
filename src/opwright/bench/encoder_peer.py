"""A BERT encoder in ONNX Runtime, with a graph that is written from the model's weights.

It has an exported model's operators, which the session then optimises. On a CPU that is faster than the fused
Attention and SkipLayerNormalization of ONNX Runtime's transformer optimiser.
"""

from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

import opwright as ow
from opwright.bench.contenders import Absent
from opwright.models.encoders.activations import identity
from opwright.models.encoders.bert import Bert
from opwright.models.encoders.modules import Head
from opwright.models.encoders.parts import Parts
from opwright.models.encoders.texts import Tokens
from opwright.models.formats.parameters import Array, Linear, Norm

NAME = "onnxruntime"
_ACTIVATIONS: dict[object, str] = {ow.tanh: "Tanh", ow.sigmoid: "Sigmoid", ow.relu: "Relu", identity: "Identity"}


class EncoderPeer:
    def __init__(self, parts: Parts, threads: int) -> None:
        if not (find_spec("onnxruntime") and find_spec("onnx")):
            raise Absent("it needs the packages onnxruntime and onnx")
        network = parts.network
        if not isinstance(network, Bert) or not _is_plain(network) or parts.head.pooling not in (("mean",), ("cls",)):
            raise Absent("its graph is written for BERT and RoBERTa, with mean or first-token pooling")
        runtime = import_module("onnxruntime")
        options = runtime.SessionOptions()
        options.intra_op_num_threads = threads
        model = _model(network, parts.head)
        self._session = runtime.InferenceSession(
            model, options, ["CPUExecutionProvider"], disabled_optimizers=["SkipLayerNormFusion"]
        )
        self._width = parts.head.width
        self._first_position = network.config.positions - network.config.context

    def run(self, texts: Sequence[Tokens], batch_size: int) -> Array:
        """Texts are sorted by length, and each batch is padded only to its own longest."""
        order = sorted(range(len(texts)), key=lambda number: -len(texts[number].ids))
        rows = np.empty((len(texts), self._width), np.float32)
        for start in range(0, len(order), batch_size):
            numbers = order[start : start + batch_size]
            rows[numbers] = self._session.run(None, self._feed([texts[number] for number in numbers]))[0]
        return rows

    def _feed(self, texts: list[Tokens]) -> dict[str, Array]:
        longest = len(texts[0].ids)
        ids, types = np.zeros((2, len(texts), longest), np.int32)
        mask = np.zeros(ids.shape, np.float32)
        for row, text in enumerate(texts):
            ids[row, : len(text.ids)] = text.ids
            types[row, text.first_length : len(text.ids)] = 1
            mask[row, : len(text.ids)] = 1
        positions = np.arange(self._first_position, self._first_position + longest, dtype=np.int32)
        return {"ids": ids, "types": types, "mask": mask, "positions": positions}


def _is_plain(network: Bert) -> bool:
    has_tables = network.positions is not None and network.token_types is not None
    is_fused = all(len(layer.qkv) == 1 for layer in network.layers)
    return has_tables and is_fused and network.config.activation is ow.gelu


class _Graph:
    def __init__(self) -> None:
        self.onnx = import_module("onnx")
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def add(self, kind: str, *operands: Any, **attributes: Any) -> str:
        """An operand is a value's name, an array or a tensor. This gives the result's name."""
        name = f"y{len(self.nodes)}"
        self.nodes.append(self.onnx.helper.make_node(kind, list(map(self._name, operands)), [name], **attributes))
        return name

    def _name(self, operand: Any) -> str:
        if isinstance(operand, str):
            return operand
        array = _floats(operand) if isinstance(operand, ow.Tensor) else operand
        self.constants.append(self.onnx.numpy_helper.from_array(array, f"c{len(self.constants)}"))
        return str(self.constants[-1].name)

    def linear(self, x: str, layer: Linear) -> str:
        return self.add("Add", self.add("MatMul", x, _floats(layer.weight).T), layer.bias)

    def norm(self, x: str, norm: Norm) -> str:
        return self.add("LayerNormalization", x, norm.weight, norm.bias, epsilon=norm.eps)

    def serialized(self, result: str) -> bytes:
        helper = self.onnx.helper
        types = self.onnx.TensorProto
        inputs = [
            helper.make_tensor_value_info("ids", types.INT32, ("texts", "longest")),
            helper.make_tensor_value_info("types", types.INT32, ("texts", "longest")),
            helper.make_tensor_value_info("mask", types.FLOAT, ("texts", "longest")),
            helper.make_tensor_value_info("positions", types.INT32, ("longest",)),
        ]
        output = helper.make_tensor_value_info(result, types.FLOAT, None)
        graph = helper.make_graph(self.nodes, "encoder", inputs, [output], self.constants)
        return bytes(
            helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9).SerializeToString()
        )


def _floats(x: ow.Tensor) -> Array:
    return np.asarray(x.numpy(), np.float32)


def _model(network: Bert, head: Head) -> bytes:
    graph = _Graph()
    add = graph.add
    bias = add("Unsqueeze", add("Log", "mask"), np.array([1, 2]))
    x = add("Add", add("Gather", network.tokens, "ids"), add("Gather", network.token_types, "types"))
    x = graph.norm(add("Add", x, add("Gather", network.positions, "positions")), network.norm)
    for layer in network.layers:
        mixed = _attention(graph, x, layer.qkv[0], bias, network.config.head_dim)
        x = graph.norm(add("Add", graph.linear(mixed, layer.out), x), layer.attention_norm)
        inner = add("Gelu", graph.linear(x, layer.up))
        x = graph.norm(add("Add", graph.linear(inner, layer.down), x), layer.ffn_norm)
    return graph.serialized(_head(graph, x, head))


def _attention(graph: _Graph, x: str, qkv: Linear, bias: str, dim: int) -> str:
    add = graph.add
    parts = zip(np.split(_floats(qkv.weight), 3), np.split(_floats(qkv.bias), 3))
    projected = (add("Add", add("MatMul", x, weight.T), offset) for weight, offset in parts)
    q, k, v = (
        add("Transpose", add("Reshape", part, np.array([0, 0, -1, dim])), perm=axes)
        for part, axes in zip(projected, ((0, 2, 1, 3), (0, 2, 3, 1), (0, 2, 1, 3)))
    )
    logits = add("Add", add("Mul", add("MatMul", q, k), np.array(dim**-0.5, np.float32)), bias)
    mixed = add("Transpose", add("MatMul", add("Softmax", logits), v), perm=(0, 2, 1, 3))
    return add("Reshape", mixed, np.array([0, 0, -1]))


def _head(graph: _Graph, hidden: str, head: Head) -> str:
    add = graph.add
    if head.pooling == ("cls",):
        x = add("Gather", hidden, np.array(0), axis=1)
    else:
        axis = np.array([1])
        x = add("Squeeze", add("MatMul", add("Unsqueeze", add("LpNormalization", "mask", p=1), axis), hidden), axis)
    for step in head.steps:
        if isinstance(step, Linear):
            x = graph.linear(x, step)
        elif not isinstance(step, Norm) and step in _ACTIVATIONS:
            x = add(_ACTIVATIONS[step], x)
        else:
            raise Absent("its graph has none of sentence-transformers' Dense or LayerNorm modules")
    return add("LpNormalization", x, p=2) if head.normalizes else x
