"""Gradients, which come from autograd, the loss and the optimisers."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from opwright.check.peers.common import HIDDEN_LABELS, HIDDEN_LOGITS, each_axis, needs
from opwright.check.subject import Difference


def _gradient(function: Callable[[Any], Any], x: Any, grad: Any) -> Any:
    x = x.detach().requires_grad_()
    return torch.autograd.grad(function(x), x, grad)[0]


def _silu_back(grad: Any, x: Any) -> Any:
    return torch.ops.aten.silu_backward(grad, x)


def _softmax_back(grad: Any, y: Any, axis: int = -1, *, scale: float = 1.0) -> Any:
    result = torch.ops.aten._softmax_backward_data(grad, y, axis, y.dtype)
    return result if scale == 1 else result * scale


def _rms_norm_back(grad: Any, x: Any, eps: float = 1e-6) -> Any:
    return _gradient(lambda x: functional.rms_norm(x, x.shape[-1:], eps=eps), x, grad)


def _tile_back(grad: Any, shape: Any) -> Any:
    shape = each_axis(shape, 1)
    needs(all(shape), "its tiles are not empty")
    reps = [whole // part for whole, part in zip(grad.shape, (1,) * (grad.ndim - len(shape)) + shape)]
    return _gradient(lambda x: x.tile(reps), grad.new_zeros(shape), grad)


def _gather_back(grad: Any, indices: Any, extent: int, axis: int = 0, mode: str = "raise") -> Any:
    needs(mode == "raise", "it has no mode that drops rows")
    axis %= grad.ndim - indices.ndim + 1
    before, after = grad.shape[:axis], grad.shape[axis + indices.ndim :]
    parts = grad.reshape(*before, indices.numel(), *after)
    return grad.new_zeros(*before, extent, *after).index_add_(axis, indices.long().reshape(-1) % extent, parts)


def _cross_entropy_loss(logits: Any, labels: Any) -> Any:
    return functional.cross_entropy(logits.reshape(-1, logits.shape[-1]), labels.reshape(-1, logits.shape[-1]))


def _cross_entropy_loss_back(grad: Any, logits: Any, labels: Any) -> Any:
    factor = torch.as_tensor(grad, dtype=logits.dtype, device=logits.device)
    return _gradient(lambda x: _cross_entropy_loss(x, labels), logits, factor)


def _sgd(weights: Any, grad: Any, *, lr: Any = 1e-3, weight_decay: float = 0.0) -> Any:
    options = {"momentum": 0, "dampening": 0, "nesterov": False, "maximize": False}
    sgd([weights], [grad], [None], lr=float(lr), weight_decay=weight_decay, **options)
    return weights


def _adamw(
    weights: Any,
    grad: Any,
    m: Any,
    v: Any,
    step: Any,
    *,
    lr: Any = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.01,
) -> Any:
    options = {"beta1": betas[0], "beta2": betas[1], "eps": eps, "amsgrad": False, "maximize": False}
    taken = [torch.tensor(max(float(step), 1.0) - 1)]
    adamw([weights], [grad], [m], [v], [], taken, lr=float(lr), weight_decay=weight_decay, **options)
    return weights, m, v


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "silu_back": _silu_back,
    "softmax_back": _softmax_back,
    "rms_norm_back": _rms_norm_back,
    "tile_back": _tile_back,
    "gather_back": _gather_back,
    "cross_entropy_loss": _cross_entropy_loss,
    "cross_entropy_loss_back": _cross_entropy_loss_back,
    "opt_step_sgd": _sgd,
    "opt_step_adamw": _adamw,
}
DIFFERENCES: dict[str, Sequence[Difference]] = {
    "cross_entropy_loss": [HIDDEN_LABELS],
    "cross_entropy_loss_back": [
        HIDDEN_LOGITS,
        Difference(
            "it scales the softmax by the sum of the labels, which opwright takes as 1",
            lambda grad, logits, labels: labels.sum(-1, keepdims=True) != 1,
        ),
    ],
}
