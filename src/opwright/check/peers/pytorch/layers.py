"""Activations, norms, attention and the other layers of networks."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from opwright.check.peers.common import HIDDEN_ROWS, each_axis, needs
from opwright.check.peers.pytorch.general import unary
from opwright.check.subject import Difference

_CONVOLUTIONS = ("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d")
_POOLS = ("max_pool1d", "max_pool2d", "avg_pool1d", "avg_pool2d")


def _softmax(x: Any, axis: int = -1, *, scale: float = 1.0, mask: Any = None) -> Any:
    if scale == 1 and mask is None:
        return torch.softmax(x, axis)
    logits = x.to(torch.promote_types(x.dtype, torch.float32)) * scale
    return torch.softmax(logits if mask is None else logits + mask, axis).to(x.dtype)


def _gated(activation: Callable[..., Any], x: Any, up: Any = None, *, swapped: bool = False) -> Any:
    sides = x.chunk(2, -1) if up is None else (x, up)
    return activation(sides[swapped]) * sides[not swapped]


def _geglu(x: Any, up: Any = None, *, swapped: bool = False, approximate: str = "none") -> Any:
    return _gated(partial(functional.gelu, approximate=approximate), x, up, swapped=swapped)


def _attention(q: Any, k: Any, v: Any, *, mask: Any = None, causal: bool = False, scale: float | None = None) -> Any:
    queries, keys = q.shape[-2], k.shape[-2]
    needs(mask is None or not causal, "it takes a mask or is causal, not both")
    if causal and queries != keys:  # its own triangle starts at the first key, and opwright's ends at the last
        mask = torch.ones(queries, keys, dtype=torch.bool, device=q.device).tril(keys - queries)
        causal = False
    if mask is not None:
        mask = torch.atleast_2d(mask.to(q.dtype) if mask.is_floating_point() else mask)
    lifted = q.ndim == 3  # its fused kernels need a batch
    q, k, v = (x[None] if lifted else x for x in (q, k.to(q.dtype), v.to(q.dtype)))
    result = functional.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=scale, enable_gqa=True)
    return result[0] if lifted else result


def _passed_on(function: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    """The arguments after the first have PyTorch's names."""
    needs(x.numel(), "the adapter passes no empty tensor")
    return function(x, *args, **kwargs)


def _pool(function: Any, count: int, x: Any, *args: Any, **kwargs: Any) -> Any:
    pooled = function(x.reshape(x.shape[:-count].numel(), 1, *x.shape[-count:]), *args, **kwargs)
    return pooled.reshape(*x.shape[:-count], *pooled.shape[2:])


def _as_plane(option: Any, count: int, idle: int) -> tuple[int, ...]:
    needs(count <= 2, "its patches have two axes")
    return (idle, *each_axis(option, count))[-2:]


def _unfold(x: Any, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1) -> Any:
    options = map(_as_plane, (kernel_size, dilation, padding, stride), [x.ndim - 2] * 4, (1, 1, 0, 1))
    return functional.unfold(x[:, :, None] if x.ndim == 3 else x, *options)


def _fold(x: Any, output_size: Any, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1) -> Any:
    count = len(each_axis(output_size, 1))
    options = map(_as_plane, (output_size, kernel_size, dilation, padding, stride), [count] * 5, (1, 1, 1, 0, 1))
    folded = functional.fold(x, *options)
    return folded[:, :, 0] if count == 1 else folded


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{
        name: unary(getattr(functional, name))
        for name in ("relu", "sigmoid", "hardsigmoid", "hardswish", "silu", "softplus")
    },
    "reglu": partial(_gated, functional.relu),
    "swiglu": partial(_gated, functional.silu),
    "geglu": _geglu,
    "attention": _attention,
    **{name: partial(_passed_on, getattr(functional, name)) for name in _CONVOLUTIONS},
    **{name: partial(_pool, getattr(functional, name), int(name[-2])) for name in _POOLS},
    "unfold": _unfold,
    "fold": _fold,
    "ssm_conv": lambda x, weight: functional.conv1d(x, weight[:, None], groups=len(weight)).mT,
    "softmax": _softmax,
    "log_softmax": lambda x, axis=-1: torch.log_softmax(x, axis),
    "gelu": lambda x, approximate="none": functional.gelu(x, approximate=approximate),
    "elu": lambda x, alpha=1.0: functional.elu(x, alpha),
    "leaky_relu": lambda x, negative_slope=0.01: functional.leaky_relu(x, negative_slope),
    "rms_norm": lambda x, weight=None, eps=1e-6: functional.rms_norm(x, x.shape[-1:], weight, eps),
    "layer_norm": lambda x, weight=None, bias=None, eps=1e-5: functional.layer_norm(x, x.shape[-1:], weight, bias, eps),
    "group_norm": lambda x, num_groups, weight=None, bias=None, eps=1e-5: functional.group_norm(
        x, num_groups, weight, bias, eps
    ),
    "l2_norm": lambda x, eps=1e-12: functional.normalize(x, dim=-1, eps=eps),
    "linear": lambda x, w, bias=None: functional.linear(x, w, bias),
}
DIFFERENCES: dict[str, Sequence[Difference]] = {
    "softmax": [HIDDEN_ROWS],
    "log_softmax": [HIDDEN_ROWS._replace(text="a row that is all -inf gives NaN, where opwright gives -inf")],
    "l2_norm": [
        Difference(
            "in float16 its eps is 0, so a row of zeros gives NaN", lambda x, *_, **__: ~x.any(-1, keepdims=True)
        )
    ],
    "softplus": [Difference("above a threshold of 20 it is x itself", lambda x: x > 20)],
}
