"""Resampling, pooling and detection."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from opwright.check.peers.common import each_axis, needs
from opwright.check.subject import Difference


def _on_planes(function: Callable[..., Any], count: int, x: Any, *args: Any, **kwargs: Any) -> Any:
    """Call a function of [batch, channels, ...] on the last `count` axes of any tensor."""
    found = function(x.reshape(x.shape[:-count].numel(), 1, *x.shape[-count:]), *args, **kwargs)
    results = [y.reshape(*x.shape[:-count], *y.shape[2:]) for y in (found if isinstance(found, tuple) else [found])]
    return tuple(results) if isinstance(found, tuple) else results[0]


def _widened(x: Any) -> Any:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _gradient(function: Callable[[Any], Any], grad: Any, size: Sequence[int]) -> Any:
    """Of a linear function of the last axes, whose extents are `size`. It would round each partial sum to 16 bits."""
    with torch.enable_grad():
        wide = _widened(grad)
        x = wide.new_zeros(*grad.shape[: -len(size)], *size, requires_grad=True)
        return torch.autograd.grad(_on_planes(function, len(size), x), x, wide)[0].to(grad.dtype)


def _batch_statistics(x: Any) -> Any:
    needs(x.numel(), "the adapter passes no empty tensor")
    return torch.var_mean(_widened(x), (0, *range(2, x.ndim)), correction=0)[::-1]


def _batch_norm(
    x: Any, mean: Any = None, var: Any = None, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Any:
    return functional.batch_norm(x, mean, var, weight, bias, training=mean is None, eps=eps)


def _max_pool_indices(x: Any, kernel_size: Any, *args: Any, **kwargs: Any) -> Any:
    count = len(each_axis(kernel_size, 1))
    return _on_planes(getattr(functional, f"max_pool{count}d_with_indices"), count, x, kernel_size, *args, **kwargs)[1]


def _max_pool_back(
    grad: Any, indices: Any, input_size: Any, kernel_size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1
) -> Any:
    size = each_axis(input_size, 1)
    needs(len(size) > 1, "it has no gradient over one axis")
    backward = getattr(torch.ops.aten, f"max_pool{len(size)}d_with_indices_backward")
    options = [each_axis(each, len(size)) for each in (kernel_size, stride or kernel_size, padding, dilation)]
    return backward(grad, grad.new_empty(*grad.shape[: -len(size)], *size), *options, False, indices.long())


def _avg_pool_back(grad: Any, input_size: Any, *args: Any, **kwargs: Any) -> Any:
    size = each_axis(input_size, 1)
    return _gradient(lambda x: getattr(functional, f"avg_pool{len(size)}d")(x, *args, **kwargs), grad, size)


_POOLS = ("max_pool3d", "avg_pool3d")
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "batch_statistics": _batch_statistics,
    "batch_norm": _batch_norm,
    "instance_norm": lambda x, weight=None, bias=None, eps=1e-5: functional.instance_norm(
        x, weight=weight, bias=bias, eps=eps
    ),
    "conv_transpose3d": lambda *args, **kwargs: functional.conv_transpose3d(*args, **kwargs),
    **{name: partial(_on_planes, getattr(functional, name), int(name[-2])) for name in _POOLS},
    "max_pool_indices": _max_pool_indices,
    "max_pool_back": _max_pool_back,
    "avg_pool_back": _avg_pool_back,
}
DIFFERENCES: dict[str, Sequence[Difference]] = {}
