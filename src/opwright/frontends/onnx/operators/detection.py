"""Sampling on grids, and the operators of object detectors."""

from math import prod
from typing import Any

import opwright as ow
from opwright.errors import ModelError, require
from opwright.frontends.onnx.node import Node
from opwright.frontends.onnx.registry import translates
from opwright.frontends.onnx.windows import listed, spatial_rank, stated
from opwright.sizes import least


def _coordinates(node: Node, at: int) -> ow.Tensor:
    """An input that a session of 16 bits must not narrow."""
    x = node.value(at).on(node.device)
    return x if x.dtype == "float64" else x.astype("float32")


@translates("GridSample")
@translates("GridSample", domain="com.microsoft")
def grid_sample(node: Node) -> ow.Tensor:
    x = node.tensor(0)
    mode = node.get("mode", "linear")
    mode = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)
    image = x if "float" in x.dtype.name else x.astype("float64" if x.dtype.name[-2:] in ("32", "64") else "float32")
    options = (mode, node.get("padding_mode", "zeros"), node.get("align_corners", 0))
    return ow.grid_sample(image, _coordinates(node, 1), *options).astype(x.dtype)


@translates("AffineGrid")
def affine_grid(node: Node) -> ow.Tensor:
    return ow.affine_grid(node.tensor(0), node.ints(1), node.get("align_corners", 0))


@translates("DeformConv")
def deform_conv(node: Node) -> ow.Tensor:
    x, weight, offset = (node.tensor(at) for at in range(3))
    return ow.deform_conv(x, offset, weight, node.optional(3), *stated(node, spatial_rank(node)), node.optional(4))


@translates("RoiAlign")
def roi_align(node: Node) -> ow.Tensor:
    corners = _coordinates(node, 1)
    fits = corners.shape[1:] == (4,) and node.shape(2) == corners.shape[:1]
    require(fits, f"rois has shape {corners.shape} and batch_indices {node.shape(2)}, not [n, 4] and [n]")
    boxes = ow.concatenate([node.tensor(2).astype(corners.dtype)[:, None], corners], 1)
    pixels = node.get("coordinate_transformation_mode", "half_pixel" if node.opset >= 16 else "output_half_pixel")
    if pixels not in ("half_pixel", "output_half_pixel"):
        raise ModelError(f"coordinate_transformation_mode is {pixels!r}, and must be half_pixel or output_half_pixel")
    size = (node.get("output_height", 1), node.get("output_width", 1))
    options = (node.get("spatial_scale", 1.0), node.get("sampling_ratio", 0), pixels == "half_pixel")
    return ow.roi_align(node.tensor(0), boxes, size, *options, node.get("mode", "avg"))


@translates("MaxRoiPool")
def max_roi_pool(node: Node) -> ow.Tensor:
    return ow.roi_pool(node.tensor(0), _coordinates(node, 1), node["pooled_shape"], node.get("spatial_scale", 1.0))


def _corners(node: Node) -> ow.Tensor:
    boxes = _coordinates(node, 0)
    first, second = boxes[..., :2], boxes[..., 2:]
    if node.get("center_point_box", 0):
        return ow.concatenate([first - second * 0.5, first + second * 0.5], -1)
    return ow.concatenate([ow.minimum(first, second), ow.maximum(first, second)], -1)


@translates("NonMaxSuppression")
def non_max_suppression(node: Node) -> ow.Tensor:
    boxes, scores = node.shape(0), node.shape(1)
    fits = len(scores) == 3 and boxes == (scores[0], scores[2], 4)
    require(fits, f"boxes has shape {boxes} and scores {scores}, not [batch, n, 4] and [batch, classes, n]")
    size = least(max(node.integer(2, 0), 0), scores[2])
    overlap = node.number(3, 0.0)
    floor = node.number(4, None)

    def padded() -> list[ow.Tensor]:
        kept = ow.nms(_corners(node)[:, None], node.tensor(1), overlap, score_threshold=floor, size=size)
        return [ow.count_nonzero(kept >= 0), kept]

    count, kept = node.measure(padded)
    image, kind, slot = ow.nonzero(kept >= 0, size=count)
    return ow.stack([image, kind, ow.gather(kept.reshape(kept.size), (image * scores[1] + kind) * size + slot)], 1)


@translates("MaxUnpool")
def max_unpool(node: Node) -> ow.Tensor:
    x, indices = node.tensor(0), node.tensor(1)
    require(indices.shape == x.shape, f"the indices have shape {indices.shape}, and must have {x.shape}")
    rank = x.ndim - 2
    stride, padding, _ = stated(node, rank)
    axes = zip(x.shape[2:], listed(node, "kernel_shape", rank, 1), stride, padding)
    shape: Any = node.ints(2, None) or (*x.shape[:2], *((n - 1) * s + k - sum(pads) for n, k, s, pads in axes))
    empty = ow.zeros(prod(shape), dtype=x.dtype, device=x.device)
    return ow.scatter_reduce(empty, indices.reshape(x.size), x.reshape(x.size), None).reshape(shape)
