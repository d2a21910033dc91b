"""Pooling."""

from collections.abc import Callable
from math import prod
from typing import Any

import opwright as ow
from opwright.frontends.onnx.node import Node
from opwright.frontends.onnx.registry import translates
from opwright.frontends.onnx.windows import auto_pad, sliding, spatial_rank


def _options(node: Node) -> dict[str, Any]:
    kernel = node["kernel_shape"]
    # With automatic padding, the specification gives one size for both roundings.
    ceil_mode = bool(node.get("ceil_mode", 0)) and auto_pad(node) == "NOTSET"
    return {"kernel_size": kernel, "ceil_mode": ceil_mode, **sliding(node, kernel)._asdict()}


@translates("MaxPool")
def max_pool(node: Node) -> ow.Tensor | tuple[ow.Tensor, ow.Tensor]:
    x = node.tensor(0)
    options = _options(node)
    largest = (ow.max_pool1d, ow.max_pool2d, ow.max_pool3d)[spatial_rank(node) - 1](x, **options)
    if not node.wants(1):
        return largest
    batch, channels, *size = x.shape
    places = ow.max_pool_indices(x, **options)
    if node.get("storage_order", 0):
        places = _column_major(places, size)
    planes = ow.arange(batch * channels, dtype="int64", device=x.device).reshape(batch, channels, *[1] * len(size))
    return largest, planes * prod(size) + places


def _column_major(places: ow.Tensor, size: list[int]) -> ow.Tensor:
    result = places % size[-1]
    for axis in reversed(range(len(size) - 1)):
        result = result * size[axis] + places // prod(size[axis + 1 :]) % size[axis]
    return result


def _averaged(node: Node, x: ow.Tensor, **options: Any) -> ow.Tensor:
    return (ow.avg_pool1d, ow.avg_pool2d, ow.avg_pool3d)[spatial_rank(node) - 1](x, **_options(node), **options)


@translates("AveragePool")
def average_pool(node: Node) -> ow.Tensor:
    return _averaged(node, node.tensor(0), count_include_pad=bool(node.get("count_include_pad", 0)))


def _p_norm(node: Node, total: Callable[[ow.Tensor], ow.Tensor]) -> ow.Tensor:
    """The powers are float32 or more, since they soon overflow float16."""
    x = node.tensor(0)
    p = node.get("p", 2)
    wide = x if x.dtype == "float64" else x.astype("float32")
    norm = ow.sqrt(total(wide * wide)) if p == 2 else total(ow.abs(wide) ** p) ** (1 / p)
    return norm.astype(x.dtype)


@translates("LpPool")
def lp_pool(node: Node) -> ow.Tensor:
    return _p_norm(node, lambda powers: _averaged(node, powers, divisor_override=1))


def _spatial_axes(node: Node) -> tuple[int, ...]:
    return tuple(range(2, len(node.shape(0))))


@translates("GlobalAveragePool", "GlobalMaxPool")
def global_pool(node: Node) -> ow.Tensor:
    reduce = ow.max if node.op_type == "GlobalMaxPool" else ow.mean
    return reduce(node.tensor(0), _spatial_axes(node), keepdims=True)


@translates("GlobalLpPool")
def global_lp_pool(node: Node) -> ow.Tensor:
    return _p_norm(node, lambda powers: ow.sum(powers, _spatial_axes(node), keepdims=True))
