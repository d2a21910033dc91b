"""Resampling, pooling and detection."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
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


def _gradient(name: str, grad: Any, size: Sequence[int], arguments: Callable[[Any], Sequence[Any]]) -> Any:
    """One of ATen's gradients, whose `arguments` are a function of the input. It would sum in 16 bits."""

    def backward(planes: Any) -> Any:
        return getattr(torch.ops.aten, f"{name}_backward")(planes, *arguments(planes.new_empty(len(planes), 1, *size)))

    return _on_planes(backward, len(size), _widened(grad)).to(grad.dtype)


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


def _avg_pool_back(
    grad: Any,
    input_size: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    size = each_axis(input_size, 1)
    needs(len(size) > 1, "it has no gradient over one axis")
    sliding = [each_axis(each, len(size)) for each in (kernel_size, stride or kernel_size, padding)]
    options = (*sliding, ceil_mode, count_include_pad, divisor_override)
    return _gradient(f"avg_pool{len(size)}d", grad, size, lambda x: (x, *options))


def _interpolate(
    x: Any,
    size: Any,
    mode: str = "nearest",
    align_corners: bool = False,
    antialias: bool = False,
    scale_factor: Any = None,
) -> Any:
    needs(x.is_floating_point() or not antialias, "its weights for uint8 have fewer bits than Pillow's")
    size = each_axis(size, 1)
    if len(size) == 1 and mode in ("bilinear", "bicubic", "lanczos"):
        return _interpolate(x[..., None, :], (1, *size), mode, align_corners, antialias)[..., 0, :]
    target = {"size": size} if scale_factor is None else {"scale_factor": scale_factor}
    options = {"mode": mode, "align_corners": align_corners or None, "antialias": antialias}
    return _on_planes(functional.interpolate, len(size), x, **target, **options)


def _interpolate_back(
    grad: Any, input_size: Any, mode: str = "nearest", align_corners: bool = False, *, scale_factor: Any = None
) -> Any:
    size = each_axis(input_size, 1)
    rank = len(size)
    name = {"area": "_adaptive_avg_pool", "nearest-exact": "_upsample_nearest_exact"}.get(mode, f"upsample_{mode}")
    needs(hasattr(torch.ops.aten, f"{name}{rank}d_backward"), f"it has no such gradient over {rank} axes")
    if mode == "area":
        return _gradient(f"{name}{rank}d", grad, size, lambda x: (x,))
    scales = scale_factor if isinstance(scale_factor, Sequence) else [scale_factor] * rank
    options = scales if "nearest" in mode else (align_corners, *scales)
    return _gradient(f"{name}{rank}d", grad, size, lambda x: (grad.shape[-rank:], x.shape, *options))


def _resample(
    x: Any, size: Any = None, mode: str = "nearest", *, scales: Any = None, coordinates: str = "half_pixel"
) -> Any:
    count = len(each_axis(size, 1) if scales is None else scales)
    needs(mode == "linear" and count <= 3, "its other modes have other options")
    needs(coordinates in ("half_pixel", "align_corners"), "it has no such coordinates")
    size = size or [int(n * scale) for n, scale in zip(x.shape[-count:], scales)]
    name = ("linear", "bilinear", "trilinear")[count - 1]
    return _interpolate(x, size, name, coordinates == "align_corners", scale_factor=scales)


def _grid_sample(
    x: Any, grid: Any, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: bool = False
) -> Any:
    """In 16 bits it would round the coordinates."""
    needs(x.ndim == 4 or (x.ndim == 5 and mode != "bicubic"), f"it has no such mode over {x.ndim - 2} axes")
    return functional.grid_sample(_widened(x), _widened(grid), mode, padding_mode, align_corners).to(x.dtype)


def _grid_sample_back(
    grad: Any, x: Any, grid: Any, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: bool = False
) -> Any:
    needs(x.ndim == 4, "the adapter takes two axes")
    codes = ("bilinear", "nearest", "bicubic").index(mode), ("zeros", "border", "reflection").index(padding_mode)
    found = torch.ops.aten.grid_sampler_2d_backward(
        *map(_widened, (grad, x, grid)), *codes, align_corners, [True, True]
    )
    return tuple(each.to(x.dtype) for each in found)


def _affine_grid(theta: Any, size: Any, align_corners: bool = False) -> Any:
    needs(len(size) > 3 and all(size), "it takes two or three axes, and no empty one")
    return torch.affine_grid_generator(_widened(theta), size, align_corners).to(theta.dtype)


def _conv_back(of_weight: bool, grad: Any, other: Any, size: Any, *args: Any, **kwargs: Any) -> Any:
    rank = grad.ndim - 2
    options = dict(zip(("stride", "padding", "dilation", "groups"), args), **kwargs)
    needs(np.ndim(options.get("padding", 0)) < 2, "it pads both ends alike")
    groups = options.get("groups", 1)
    if of_weight:
        shape = (grad.shape[1], other.shape[1] // groups, *each_axis(size, rank))
        return getattr(torch.nn.grad, f"conv{rank}d_weight")(other, shape, grad, **options)
    shape = (len(grad), other.shape[1] * groups, *each_axis(size, rank))
    return getattr(torch.nn.grad, f"conv{rank}d_input")(shape, other, grad, **options)


_POOLS = ("max_pool3d", "avg_pool3d", *(f"adaptive_{kind}_pool{rank}d" for kind in ("avg", "max") for rank in "123"))
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "batch_statistics": _batch_statistics,
    "batch_norm": _batch_norm,
    "instance_norm": lambda x, weight=None, bias=None, eps=1e-5: functional.instance_norm(
        x, weight=weight, bias=bias, eps=eps
    ),
    "conv_transpose3d": lambda *args, **kwargs: functional.conv_transpose3d(*args, **kwargs),
    **{name: partial(_on_planes, getattr(functional, name), int(name[-2])) for name in _POOLS},
    "max_pool_indices": _max_pool_indices,
    "interpolate": _interpolate,
    "interpolate_back": _interpolate_back,
    "resample": _resample,
    "conv_input_back": partial(_conv_back, False),
    "conv_weight_back": partial(_conv_back, True),
    "grid_sample": _grid_sample,
    "grid_sample_back": _grid_sample_back,
    "affine_grid": _affine_grid,
    "max_pool_back": _max_pool_back,
    "avg_pool_back": _avg_pool_back,
}
DIFFERENCES: dict[str, Sequence[Difference]] = {}
