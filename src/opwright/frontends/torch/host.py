"""The nodes that end a region and yet are no fallback: checks, strides, control flow and data-dependent sizes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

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


def _sized_by_data(function: Callable[..., ow.Tensor]) -> Callable[..., torch.Tensor]:
    """An eager operator that gives indices. PyTorch expects them in column-major order."""

    def run(options: Options, *args: Any) -> torch.Tensor:
        place = args[0].device
        device = options.device or memory.device_of(place)
        if place.type == "cuda":
            memory.take_over(place)
        indices = function(*(memory.on(device, x) if isinstance(x, torch.Tensor) else x for x in args))
        strides = memory.dense_strides(indices.shape, range(indices.ndim)[::-1])
        result = memory.to_torch(ow.copy(indices.T), torch.int64, place, indices.shape, strides)
        if place.type == "cuda":
            memory.hand_back(place)
        return result

    return run


def _run_branch(options: Options, branch: GraphModule, operands: Sequence[Any]) -> Any:
    from opwright.frontends.torch.partition import Partitioned  # which calls this module

    if "opwright" not in branch.meta:
        branch.meta["opwright"] = Partitioned(branch, branch.graph, (), options)
    return branch.meta["opwright"](list(operands))


def _cond(options: Options, condition: Any, then: GraphModule, otherwise: GraphModule, operands: Any) -> Any:
    return _run_branch(options, then if condition else otherwise, operands)


def _while_loop(options: Options, test: GraphModule, body: GraphModule, carried: Any, others: Any) -> Any:
    carried = [x.clone() if isinstance(x, torch.Tensor) else x for x in carried]  # a result never aliases an operand
    while _run_branch(options, test, (*carried, *others)):
        carried = _run_branch(options, body, (*carried, *others))
    return tuple(carried)


_STEPS: dict[str, Callable[..., Any]] = {
    "aten.nonzero.default": _sized_by_data(ow.argwhere),
    "torchvision.nms.default": _sized_by_data(ow.nms),
    "cond": _cond,
    "while_loop": _while_loop,
}


def step(node: Node) -> Callable[..., Any] | None:
    """What the host calls for this node: its own target, or a function of the options and its arguments."""
    return node.target if getattr(node.target, "overloadpacket", None) in _AS_THEY_ARE else _STEPS.get(str(node.target))
