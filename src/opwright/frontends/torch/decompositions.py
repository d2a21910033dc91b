"""The one table of decompositions: operators that PyTorch writes with simpler ones before we translate a graph.

An operator that has a translation is never taken apart.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._decomp import _core_aten_decompositions_post_autograd, get_decompositions

from opwright.frontends.torch.aten.table import find

aten = torch.ops.aten
#: Those that we take from PyTorch beside the ones that lead to Core ATen.
_FROM_PYTORCH = """
    _addmm_activation as_strided_copy _batch_norm_no_update _batch_norm_with_update _batch_norm_with_update_functional
    _native_batch_norm_legit batch_norm_backward dist ldexp narrow_copy native_batch_norm
    rrelu_with_noise_backward special_ndtr tril_indices triu_indices unfold_backward
"""
_OURS: dict[Any, Callable[..., Any]] = {}


def _decomposes(*operators: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        _OURS.update(dict.fromkeys(operators, function))
        return function

    return register


@_decomposes(aten._assert_tensor_metadata.default)
def _checked_while_tracing(*_: Any, **__: Any) -> None:
    return None


@_decomposes(aten.signbit.default)
def _signbit(x: Tensor) -> Tensor:
    return torch.copysign(torch.ones_like(x), x) < 0


@_decomposes(aten.masked_select.default)
def _masked_select(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    return x.reshape(-1)[mask.reshape(-1).nonzero()[:, 0]]


def _without_masks(indices: Sequence[Tensor | None]) -> list[Tensor | None] | None:
    """Each mask as the positions of its Trues. None if there is no mask."""
    masks = [index is not None and index.dtype in (torch.bool, torch.uint8) for index in indices]
    pairs: Any = zip(indices, masks)
    return [each for x, mask in pairs for each in (x.nonzero().unbind(1) if mask else [x])] if any(masks) else None


@_decomposes(aten.index.Tensor)
def _index(x: Tensor, indices: Sequence[Tensor | None]) -> Any:
    plain = _without_masks(indices)
    return NotImplemented if plain is None else aten.index(x, plain)


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    named = get_decompositions([getattr(aten, name) for name in _FROM_PYTORCH.split()])
    theirs = _core_aten_decompositions_post_autograd() | named
    return {operator: function for operator, function in theirs.items() if not find(operator)} | _OURS
