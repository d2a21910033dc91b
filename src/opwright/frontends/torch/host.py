"""The nodes that end a region and yet are no fallback: checks, questions about strides, and data-dependent sizes."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

import opwright as ow
from opwright.frontends.torch import memory
from opwright.frontends.torch.options import Options

aten = torch.ops.aten
#: These compute no tensor, so PyTorch runs them as they are.
_AS_THEY_ARE = {
    aten._assert_async,
    aten._assert_scalar,
    aten._local_scalar_dense,
    aten.sym_constrain_range,
    aten.sym_constrain_range_for_size,
    aten.sym_is_contiguous,
    aten.sym_storage_offset,
    aten.sym_stride,
}


def _nonzero(options: Options, x: torch.Tensor) -> torch.Tensor:
    if x.is_cuda:
        memory.take_over(x.device)
    indices = ow.argwhere(memory.on(options.device or memory.device_of(x.device), x))
    count, rank = indices.shape
    result = memory.to_torch(ow.copy(indices.T), torch.int64, x.device, (count, rank), (1, max(count, 1)))
    if x.is_cuda:
        memory.hand_back(x.device)
    return result


def _nms(options: Options, boxes: torch.Tensor, scores: torch.Tensor, threshold: float) -> torch.Tensor:
    if boxes.is_cuda:
        memory.take_over(boxes.device)
    device = options.device or memory.device_of(boxes.device)
    kept = ow.nms(memory.on(device, boxes), memory.on(device, scores), threshold)
    result = memory.to_torch(ow.copy(kept), torch.int64, boxes.device, kept.shape, (1,))
    if boxes.is_cuda:
        memory.hand_back(boxes.device)
    return result


def step(node: Node) -> Callable[..., Any] | None:
    """What the host calls for this node: its own target, or a function of the options and its arguments."""
    if node.target is aten.nonzero.default:
        return _nonzero
    if str(node.target) == "torchvision.nms.default":
        return _nms
    return node.target if getattr(node.target, "overloadpacket", None) in _AS_THEY_ARE else None
