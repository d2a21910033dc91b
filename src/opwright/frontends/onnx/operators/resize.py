"""Resizing."""

from fractions import Fraction
from math import floor
from typing import Any

import numpy as np

import opwright as ow
from opwright.errors import ModelError
from opwright.frontends.onnx.node import Node
from opwright.frontends.onnx.registry import translates


def _axes(node: Node) -> list[int]:
    rank = len(node.shape(0))
    axes = [node.axis(axis, rank) for axis in node.get("axes") or range(rank)]
    if len(set(axes)) < len(axes):
        raise ModelError(f"axes is {node['axes']}, and must not repeat one")
    return axes


def _on_all_axes(node: Node, name: str, values: list[Any], others: Any) -> list[Any]:
    """Values for the node's axes, among those that the other axes keep."""
    axes = _axes(node)
    if len(values) != len(axes):
        raise ModelError(f"{name} is {values}, and must have a value for each of {len(axes)} axes")
    given = dict(zip(axes, values))
    return [given.get(axis, other) for axis, other in enumerate(others)]


def _resampled(x: ow.Tensor, size: Any, mode: str, **options: Any) -> ow.Tensor:
    """Integers are filtered as floats, and rounded."""
    if mode == "nearest" or "float" in x.dtype.name:
        return ow.resample(x, size, mode, **options)
    return ow.round(ow.resample(x.astype("float32"), size, mode, **options)).astype(x.dtype)


@translates("Upsample")
@translates("Resize", until=10)
def upsample(node: Node) -> ow.Tensor:
    x = node.tensor(0)
    scales = _on_all_axes(node, "scales", node.get("scales") or node.floats(1), x.shape)
    mode = node.get("mode", "nearest").removeprefix("bi")
    if mode == "nearest" and min(scales) < 1:  # an axis that shrinks rounds up
        x = ow.resample(x, scales=[min(scale, 1) for scale in scales], coordinates="asymmetric", rounding="ceil")
        scales = [max(scale, 1) for scale in scales]
    return _resampled(x, None, mode, scales=scales, coordinates="asymmetric", rounding="floor")


def _size_and_scales(node: Node) -> tuple[list[int] | None, list[float] | None]:
    shape = node.shape(0)
    ones = [1.0] * len(shape)
    sizes = node.ints(3, [])
    if not sizes:
        return None, _on_all_axes(node, "scales", node.floats(2, []), ones)
    size = _on_all_axes(node, "sizes", sizes, shape)
    policy = node.get("keep_aspect_ratio_policy", "stretch")
    if policy == "stretch" or 0 in shape:
        return size, None
    if policy not in ("not_larger", "not_smaller"):
        raise ModelError(f"keep_aspect_ratio_policy is {policy!r}, and must be stretch, not_larger or not_smaller")
    axes = _axes(node)
    scale = (min if policy == "not_larger" else max)(Fraction(int(size[axis]), int(shape[axis])) for axis in axes)
    sizes = [floor(scale * int(shape[axis]) + Fraction(1, 2)) for axis in axes]
    return _on_all_axes(node, "sizes", sizes, shape), _on_all_axes(node, "scales", [float(scale)] * len(axes), ones)


@translates("Resize", since=11)
def resize(node: Node) -> ow.Tensor:
    x = node.tensor(0)
    size, scales = _size_and_scales(node)
    mode = node.get("mode", "nearest")
    options = {
        "scales": scales,
        "coordinates": node.get("coordinate_transformation_mode", "half_pixel"),
        "rounding": node.get("nearest_mode", "round_prefer_floor"),
        "cubic_coeff_a": node.get("cubic_coeff_a", -0.75),
        "exclude_outside": node.get("exclude_outside", 0),
        "antialias": mode != "nearest" and node.get("antialias", 0),
    }
    if options["coordinates"] == "tf_crop_and_resize":
        ends = node.floats(1)
        pairs = list(zip(ends[: len(ends) // 2], ends[len(ends) // 2 :]))
        options["roi"] = _on_all_axes(node, "roi", pairs, [(0, 1)] * x.ndim)
        fill = node.get("extrapolation_value", 0.0)
        options["extrapolation_value"] = fill if "float" in x.dtype.name else int(np.nan_to_num(fill))
    return _resampled(x, size, mode, **options)
