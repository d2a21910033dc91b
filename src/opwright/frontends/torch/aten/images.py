"""Convolution, pooling and resampling, with their gradients."""

from collections.abc import Callable, Sequence
from typing import Any

import opwright as ow
from opwright import Tensor
from opwright.errors import ArgumentTypeError
from opwright.frontends.torch.aten.table import translates

Ints = Sequence[int]


def _per_axis(values: int | Ints, rank: int) -> tuple[int, ...]:
    given = tuple(values) if isinstance(values, Sequence) else (values,)
    return given * rank if len(given) == 1 else given


@translates("convolution")
def _convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
) -> Any:
    rank = weight.ndim - 2
    stride, padding, dilation, extra = (_per_axis(each, rank) for each in (stride, padding, dilation, output_padding))
    if transposed:
        return getattr(ow, f"conv_transpose{rank}d")(x, weight, bias, stride, padding, extra, groups, dilation)
    return getattr(ow, f"conv{rank}d")(x, weight, bias, stride, padding, dilation, groups)


@translates("convolution_backward")
def _convolution_back(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    _: object,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
    wanted: Sequence[bool],
) -> Any:
    rank = weight.ndim - 2
    window: Any = (*(_per_axis(each, rank) for each in (stride, padding, dilation)), groups)

    def of_input() -> Tensor:
        if not transposed:
            return ow.conv_input_back(grad, weight, x.shape[2:], *window)
        whole: Tensor = getattr(ow, f"conv{rank}d")(grad, weight, None, *window)
        return whole[tuple(map(slice, x.shape))]

    return (
        of_input,
        lambda: ow.conv_weight_back(*((x, grad) if transposed else (grad, x)), weight.shape[2:], *window),
        lambda: ow.sum(grad, (0, *range(2, grad.ndim))),
    )


def _window(rank: int, kernel: Ints, stride: Ints = (), padding: int | Ints = 0, *others: Any) -> list[Any]:
    return [_per_axis(kernel, rank), _per_axis(stride or kernel, rank), _per_axis(padding, rank), *others]


def _max_window(
    rank: int, kernel: Ints, stride: Ints = (), padding: Any = 0, dilation: Any = 1, ceil: bool = False
) -> Any:
    return _window(rank, kernel, stride, padding, _per_axis(dilation, rank), ceil)


def _pooling(rank: int) -> None:
    def ours(name: str) -> Any:
        return getattr(ow, f"{name}{rank}d")

    @translates(f"max_pool{rank}d_with_indices")
    def max_pool(x: Tensor, *args: Any) -> Any:
        window = _max_window(rank, *args)
        return ours("max_pool")(x, *window), lambda: ow.max_pool_indices(x, *window)

    @translates(f"max_pool{rank}d_with_indices_backward")
    def max_pool_back(grad: Tensor, x: Tensor, *args: Any) -> Tensor:
        return ow.max_pool_back(grad, args[-1], x.shape[-rank:], *_max_window(rank, *args[:-1]))

    @translates(f"avg_pool{rank}d")
    def avg_pool(x: Tensor, *args: Any) -> Any:
        return ours("avg_pool")(x, *_window(rank, *args[:5]), divisor_override=args[5] if args[5:] else None)

    @translates(f"avg_pool{rank}d_backward")
    def avg_pool_back(grad: Tensor, x: Tensor, *args: Any) -> Tensor:
        return ow.avg_pool_back(grad, x.shape[-rank:], *_window(rank, *args))

    @translates(f"_adaptive_avg_pool{rank}d adaptive_avg_pool{rank}d")
    def adaptive_avg_pool(x: Tensor, size: Ints) -> Any:
        if all(extent == 1 for extent in size):
            return ow.mean(x, tuple(range(-rank, 0)), keepdims=True)
        return ours("adaptive_avg_pool")(x, tuple(size))

    @translates(f"_adaptive_avg_pool{rank}d_backward")
    def adaptive_avg_pool_back(grad: Tensor, x: Tensor) -> Tensor:
        return ow.interpolate_back(grad, x.shape[-rank:], "area")

    @translates(f"adaptive_max_pool{rank}d")
    def adaptive_max_pool(x: Tensor, size: Ints) -> Any:
        return ours("adaptive_max_pool")(x, tuple(size), return_indices=True)

    @translates(f"adaptive_max_pool{rank}d_backward")
    def adaptive_max_pool_back(grad: Tensor, x: Tensor, indices: Tensor) -> Tensor:
        planes = (*x.shape[:-rank], -1)
        zeros = ow.zeros_like(x).reshape(planes)
        return ow.scatter_reduce(zeros, indices.reshape(planes), grad.reshape(planes), "sum", -1).reshape(x.shape)


for _rank in (1, 2, 3):
    _pooling(_rank)


def _resampling(name: str, mode: Any, antialias: bool = False) -> None:
    """The arguments after the size are `align_corners`, unless the mode is a nearest one, and then the scales."""
    has_corners = not mode.startswith("nearest")

    def options(args: Sequence[Any]) -> dict[str, Any]:
        corners, scales = (args[0], args[1:]) if has_corners else (False, args)
        given = tuple(scales) if scales and all(scale is not None for scale in scales) else None
        return {"mode": mode, "align_corners": corners, "antialias": antialias, "scale_factor": given}

    @translates(f"{name}.default")
    def forward(x: Tensor, size: Ints, *args: Any) -> Tensor:
        if antialias and x.dtype == "uint8":
            raise ArgumentTypeError("x is uint8, for which `interpolate` rounds as Pillow does, and not as PyTorch")
        return ow.interpolate(x, tuple(size), **options(args))

    @translates(f"{name}.vec")
    def by_size_or_scales(x: Tensor, size: Ints | None, *args: Any) -> Tensor:
        scales = args[-1] or ()
        size = size or [_scaled(extent, scale) for extent, scale in zip(x.shape[2:], scales)]
        return forward(x, size, *args[:-1], *scales)

    @translates(f"{name}_backward")
    def backward(grad: Tensor, _: Ints, shape: Ints, *args: Any) -> Tensor:
        return ow.interpolate_back(grad, tuple(shape[2:]), **options(args))


def _scaled(extent: int, scale: float) -> int:
    return extent * int(scale) if scale == int(scale) else int(extent * scale)


for _rank in (1, 2, 3):
    _resampling(f"upsample_nearest{_rank}d", "nearest")
    _resampling(f"_upsample_nearest_exact{_rank}d", "nearest-exact")
for _mode, _rank in (("linear", 1), ("bilinear", 2), ("bicubic", 2), ("trilinear", 3)):
    _resampling(f"upsample_{_mode}{_rank}d", _mode)
for _mode in ("bilinear", "bicubic", "lanczos"):
    _resampling(f"_upsample_{_mode}2d_aa", _mode, antialias=True)


def _batched(function: Callable[..., Tensor], rank: int) -> Callable[..., Tensor]:
    """PyTorch lets the batch axis be left out."""

    def translation(x: Tensor, *sizes: Ints) -> Tensor:
        pairs = [_per_axis(each, 2) for each in sizes]
        return function(x, *pairs) if x.ndim == rank else function(x[None], *pairs)[0]

    return translation


translates("im2col")(_batched(lambda *args: ow.unfold(*args), 4))
translates("col2im")(_batched(lambda *args: ow.fold(*args), 3))
