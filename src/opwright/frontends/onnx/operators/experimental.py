"""Operators that early releases of ONNX had as experiments. Old files hold them, and ONNX Runtime still runs them."""

import numpy as np

import opwright as ow
from opwright.frontends.onnx.node import Node
from opwright.frontends.onnx.registry import translates


@translates("Affine")
def affine(node: Node) -> ow.Tensor:
    return node.tensor(0) * float(node.get("alpha", 1.0)) + float(node.get("beta", 0.0))


@translates("Scale")
def scale(node: Node) -> ow.Tensor:
    return node.tensor(0) * float(node.get("scale", 1.0))


@translates("ImageScaler")
def image_scaler(node: Node) -> ow.Tensor:
    return scale(node) + node.upload(np.array(node.get("bias", [0]), np.float32).reshape(-1, 1, 1)).astype(
        node.tensor(0).dtype
    )


@translates("ScaledTanh")
def scaled_tanh(node: Node) -> ow.Tensor:
    return ow.tanh(node.tensor(0) * node["beta"]) * float(node["alpha"])


@translates("ParametricSoftplus")
def parametric_softplus(node: Node) -> ow.Tensor:
    return ow.softplus(node.tensor(0) * node["beta"]) * float(node["alpha"])


@translates("Crop")
def crop(node: Node) -> ow.Tensor:
    """`scale` has the height and the width, and then takes the place of the far borders."""
    x = node.tensor(0)
    left, top, right, bottom = node["border"]
    height, width = node.get("scale") or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    return x[:, :, top : top + height, left : left + width]
