"""Sampling on grids, and torchvision's operators."""

from collections.abc import Sequence
from typing import Any

import opwright as ow
from opwright import Tensor
from opwright.frontends.torch.aten.table import Unsupported, translates

#: By ATen's numbers for them.
_MODES = ("bilinear", "nearest", "bicubic")
_PADDINGS = ("zeros", "border", "reflection")


@translates("grid_sampler_2d grid_sampler_3d")
def _grid_sample(x: Tensor, grid: Tensor, mode: int, padding: int, corners: bool) -> Tensor:
    return ow.grid_sample(x, grid, _MODES[mode], _PADDINGS[padding], corners)


@translates("grid_sampler_2d_backward grid_sampler_3d_backward")
def _grid_sample_back(grad: Tensor, x: Tensor, grid: Tensor, mode: int, padding: int, corners: bool, _: object) -> Any:
    return ow.grid_sample_back(grad, x, grid, _MODES[mode], _PADDINGS[padding], corners)


@translates("affine_grid_generator")
def _affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool) -> Tensor:
    return ow.affine_grid(theta, tuple(size), align_corners)


@translates("torchvision.roi_align")
def _roi_align(x: Tensor, boxes: Tensor, scale: float, height: int, width: int, ratio: int, aligned: bool) -> Tensor:
    return ow.roi_align(x, boxes, (height, width), scale, ratio, aligned)


@translates("torchvision.roi_pool")
def _roi_pool(x: Tensor, boxes: Tensor, scale: float, height: int, width: int) -> Any:
    def places() -> Tensor:
        raise Unsupported("the places of its maxima")

    return ow.roi_pool(x, boxes, (height, width), scale), places


@translates("torchvision.deform_conv2d")
def _deform_conv(x: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, *options: Any) -> Tensor:
    """The options are pairs of strides, paddings and dilations, both counts of groups, and whether the mask counts."""
    return ow.deform_conv(
        x, offset, weight, bias, options[:2], options[2:4], options[4:6], mask if options[8] else None
    )
