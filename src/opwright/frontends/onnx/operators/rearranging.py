"""Triangles and diagonals, blocks of pixels, centred crops, and bit casts."""

from typing import Any

import opwright as ow
from opwright.errors import require
from opwright.frontends.onnx.node import Node
from opwright.frontends.onnx.registry import translates
from opwright.frontends.onnx.values import PLAIN, Value


@translates("Trilu")
@translates("Trilu", domain="com.microsoft")
def triangle(node: Node) -> ow.Tensor:
    return (ow.triu if node.get("upper", 1) else ow.tril)(node.tensor(0), node.integer(1, 0))


@translates("EyeLike")
def eye_like(node: Node) -> ow.Tensor:
    rows, columns = node.shape(0)
    return ow.eye(
        rows, columns, node.get("k", 0), dtype=node.dtype(node.get("dtype", node.type(0))), device=node.device
    )


def _blocks(node: Node) -> tuple[int, bool]:
    """A block's side, and whether a pixel's place in its block varies more slowly than its channel."""
    side, mode = node["blocksize"], node.get("mode", "DCR")
    require(side > 0 and mode in ("DCR", "CRD"), f"blocksize {side} must be positive, and mode {mode!r} DCR or CRD")
    return side, mode == "DCR"


@translates("DepthToSpace", keeps_type=True)
def depth_to_space(node: Node) -> ow.Tensor:
    x = node.tensor(0)
    side, place_first = _blocks(node)
    batch, depth, height, width = x.shape
    channels = depth // side**2
    if place_first:
        x = x.reshape(batch, side, side, channels, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        x = x.reshape(batch, channels, side, side, height, width).transpose(0, 1, 4, 2, 5, 3)
    return x.reshape(batch, channels, height * side, width * side)


@translates("SpaceToDepth", keeps_type=True)
def space_to_depth(node: Node) -> ow.Tensor:
    side, place_first = _blocks(node)
    batch, channels, height, width = node.shape(0)
    x = node.tensor(0).reshape(batch, channels, height // side, side, width // side, side)
    x = x.transpose(0, 3, 5, 1, 2, 4) if place_first else x.transpose(0, 1, 3, 5, 2, 4)
    return x.reshape(batch, channels * side**2, height // side, width // side)


@translates("CenterCropPad")
def center_crop_pad(node: Node) -> ow.Tensor:
    x = node.tensor(0)
    crop = [slice(None)] * x.ndim
    widths = [(0, 0)] * x.ndim
    for axis, wanted in zip(node.get("axes", range(x.ndim)), node.ints(1), strict=True):
        excess = x.shape[node.axis(axis, x.ndim)] - wanted
        if excess > 0:
            crop[axis] = slice(excess // 2, excess // 2 + wanted)
        else:
            widths[axis] = (-excess // 2, -excess - -excess // 2)
    return ow.pad(x[tuple(crop)], widths)


@translates("BitCast")
def bit_cast(node: Node) -> Any:
    dtype = PLAIN.get(node["to"]) or node.dtype(node["to"])
    x = node.tensor(0) if dtype in ("int32", "uint32") else node.value(0).on(node.device)  # a narrowed float is widened
    x = x.astype("uint8") if x.dtype == "bool" else x
    return ow.bitcast(x, "uint8") != 0 if dtype == "bool" else Value(ow.bitcast(x, dtype), node["to"])
