"""Cast and CastLike."""

from typing import Any

import numpy as np
from onnx import TensorProto

from opwright.errors import ArgumentError
from opwright.frontends.onnx.node import Node
from opwright.frontends.onnx.operators import shape_arithmetic
from opwright.frontends.onnx.registry import translates
from opwright.frontends.onnx.values import INTEGERS, PLAIN, Array, is_on_host, numpy_dtype


@translates("Cast", "CastLike")
def cast(node: Node) -> Any:
    source = node.type(0)
    target = node["to"] if node.op_type == "Cast" else node.type(1)
    if node.op_type == "CastLike" and PLAIN.get(target) == node.dtype(TensorProto.FLOAT):
        target = TensorProto.FLOAT  # in a session of 16 bits it is narrowed later, with saturation
    if target == source:
        return node.value(0)
    if TensorProto.STRING in (source, target):
        return _from_text(node.array(0), target) if source == TensorProto.STRING else _to_text(node.array(0))
    if source not in PLAIN or target not in PLAIN:
        from opwright.frontends.onnx.operators.coded import cast_coded

        return cast_coded(node, target)
    if is_on_host(node.value(0)):
        with np.errstate(all="ignore"):
            if (folded := shape_arithmetic.cast(node, target)) is not NotImplemented:
                return folded
    x = node.value(0).on(node.device)
    return x if target == TensorProto.FLOAT and x.dtype == node.dtype(target) != "float32" else x.astype(PLAIN[target])


def _from_text(texts: Array, target: int) -> Array:
    def number(text: str) -> Any:
        return int(text) if target in INTEGERS and text.strip().lstrip("+-").isdigit() else float(text)

    try:
        return np.array([number(text) for text in texts.flat]).astype(numpy_dtype(target)).reshape(texts.shape)
    except ValueError as error:
        raise ArgumentError(str(error)) from None


def _to_text(array: Array) -> Array:
    """Floats get ONNX Runtime's 8 digits."""
    special = {"nan": "NaN", "inf": "INF", "-inf": "-INF", "True": "1", "False": "0"}
    texts = [f"{each:.8g}" if isinstance(each, float) else str(each) for each in array.ravel().tolist()]
    return np.array([special.get(text, text) for text in texts], object).reshape(array.shape)
