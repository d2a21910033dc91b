"""Deformable convolution."""

from functools import partial
from math import prod
from typing import Any

import numpy as np

from opwright.ir.types import arithmetic_type
from opwright.ops.convolution import operand_type, require_bias
from opwright.ops.creation import zeros
from opwright.ops.definition import FLOATS, Accuracy, Array, case, data, op, ordinary
from opwright.ops.helpers.points import MOVED_TEXT, moved_slack, reference_taps, reference_terms
from opwright.ops.helpers.rules import accept, require
from opwright.ops.helpers.windows import Padding, PerAxis, pad_pairs, window_of
from opwright.ops.products import precisely
from opwright.schedules.convolution import with_bias
from opwright.schedules.point_sampling import convolve_deformed
from opwright.tensors.tensor import Tensor


def _patches(
    x: Array,
    offset: Array,
    weight: Array,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    mask: Any = None,
    *,
    shifts: Any = 0.0,
    term: Any = np.multiply,
) -> Any:
    """For the reference: [batch, channels, kernel..., output positions...]."""
    rank = x.ndim - 2
    domain = (*weight.shape[2:], *offset.shape[2:])
    taps, outputs = np.indices(domain).reshape(2, rank, -1).transpose(0, 2, 1)
    regular = outputs * stride + taps * dilation - pad_pairs(padding, rank)[:, 0]
    groups = offset.shape[1] // (rank * prod(weight.shape[2:]))
    moves: Any = offset.reshape(len(x) * groups, prod(weight.shape[2:]), rank, prod(offset.shape[2:]))
    moves = moves.transpose(0, 1, 3, 2).reshape(len(moves), prod(domain), rank)
    places = np.moveaxis(regular + moves + (abs(regular) + abs(moves)) * shifts, -1, 0)
    images = x.reshape(len(moves), x.shape[1] // groups, *x.shape[2:])
    terms = reference_terms(images, reference_taps(list(places), x.shape[2:], "bilinear", "constant"))
    patches: Any = sum(term(*pair) for pair in terms)
    patches = patches if mask is None else patches * mask.reshape(len(moves), 1, prod(domain))
    return patches.reshape(*x.shape[:2], *domain)


def _product(patches: Array, weight: Array) -> Any:
    groups = patches.shape[1] // weight.shape[1]
    summed = partial(np.tensordot, axes=[range(1, weight.ndim)] * 2)
    pairs = zip(np.split(patches, groups, 1), np.split(weight, groups))
    return np.moveaxis(np.concatenate([precisely(summed, *pair) for pair in pairs], -1), -1, 1)


def _reference(x: Array, offset: Array, weight: Array, bias: Any = None, *args: Any, **options: Any) -> Any:
    sums = _product(_patches(x, offset, weight, bias, *args, **options), weight)
    return sums if bias is None else sums + bias.reshape(-1, *[1] * (x.ndim - 2))


def _slack(eps: float, x: Array, offset: Array, weight: Array, bias: Any = None, *args: Any, **options: Any) -> Any:
    patches = partial(_patches, x, offset, weight, bias, *args, **options)
    sizes = abs(patches(term=lambda value, weight: abs(value)))
    roundings = 8 * x.ndim + 2 * np.sqrt(prod(weight.shape[1:]))
    errors = moved_slack(eps, lambda shifts: patches(shifts=shifts), x.ndim - 2, sizes, roundings)
    return _product(errors, abs(weight)) + (0 if bias is None else eps * abs(bias).reshape(-1, *[1] * (x.ndim - 2)))


def _half_slack(eps: float, x: Array, offset: Array, weight: Array, *args: Any, **options: Any) -> Any:
    rounded = 2.0**-11 * abs(_patches(x, offset, weight, *args, **options)) + 2.0**-25
    return _slack(eps, x, offset, weight, *args, **options) + _product(rounded, abs(weight))


_TEXT = f"(8 rank + 2 sqrt(terms)) eps of the sum of the terms' magnitudes; {MOVED_TEXT}"
_TEXT += ". Samples are rounded to the result's dtype"
_MODULATED = (ordinary(2, 16, 5, 9), data(2, 36, 5, 9, within=(-2, 2)), ordinary(24, 16, 3, 3), ordinary(24))


@op(
    reference=_reference,
    accuracy=Accuracy(_TEXT, slack=_slack),
    dtypes=("float32", "float64"),
    cases=[
        case(*_MODULATED, padding=1, mask=data(2, 18, 5, 9, within=(0, 1))),
        case(*_MODULATED, padding=1).judged(Accuracy(_TEXT, slack=_half_slack)).only("float16"),
        case(
            ordinary(1, 4, 3, 6, 7), data(1, 12, 2, 3, 3, within=(-2, 2)), ordinary(6, 2, 2, 1, 2), None, (1, 2, 2), 0
        ).only("float32"),
        case(ordinary(1, 2, 33_000), data(1, 3, 2750, within=(-2, 2)), ordinary(3, 2, 3), None, 12, 0, 4).only(
            "float32"
        ),
    ],
    rejects=[
        case(data(1, 2, 3, 3), data(1, 8, 3, 3), data(1, 2, 2, 2)),
        case(data(1, 2, 3, 3), data(1, 24, 2, 2), data(1, 2, 2, 2)),
        case(data(1, 2, 3, 3), data(1, 8, 2, 2), data(1, 3, 2, 2)),
        case(data(1, 2, 3, 3), data(1, 8, 2, 2), data(1, 2, 2, 2), mask=data(1, 8, 2, 2)),
    ],
)
def deform_conv(
    x: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    mask: Tensor | None = None,
) -> Tensor:
    """torchvision's `deform_conv2d`, over one to three axes: each tap moves by its offset, and samples linearly.

    `offset` is [batch, offset groups * taps * axes, *output size], and `mask`, which scales the samples, is the same
    without `axes`. Both kinds of groups follow from the shapes.
    """
    accept("x", x, FLOATS)
    accept("offset", offset, FLOATS)
    accept("weight", weight, FLOATS, 3)
    require(3 <= x.ndim <= 5, f"x has shape {x.shape}, and must be [batch, channels] and one to three axes")
    batch, channels, *extents = x.shape
    fits = 0 < weight.shape[1] <= channels and channels % weight.shape[1] == 0
    require(fits, f"x has {channels} channels, and weight takes groups of {weight.shape[1]}")
    rank = len(extents)
    dtype = operand_type(rank, x, weight, bias, channels // weight.shape[1])
    require_bias(bias, weight.shape[0])
    require(0 not in extents, f"x has shape {x.shape}, and a convolved axis must not be empty")
    window = window_of(rank, weight.shape[2:], stride, padding, dilation)
    size = window.output_size(x.shape[2:])
    taps = prod(window.kernel)
    groups = max(offset.shape[1] // (rank * taps), 1) if offset.ndim > 1 else 1
    wanted = (batch, groups * taps * rank, *size)
    require(offset.shape == wanted, f"offset has shape {offset.shape}, and must have one such as {wanted}")
    require(channels % groups == 0, f"offset has {groups} groups, which must divide the {channels} channels of x")
    if mask is not None:
        accept("mask", mask, FLOATS)
        wanted = (batch, groups * taps, *size)
        require(mask.shape == wanted, f"mask has shape {mask.shape}, and must have {wanted}")
    if x.size == 0 or weight.size == 0:
        empty = zeros((batch, weight.shape[0], *size), dtype=arithmetic_type(dtype), device=x.device)
        return with_bias(empty, bias, dtype)
    return convolve_deformed(x, offset, mask, weight, bias, window, dtype)
