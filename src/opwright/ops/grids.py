"""Sampling an image on a grid of points, and the grid of an affine map."""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np

from opwright import ir
from opwright.compiler import primitives
from opwright.errors import ArgumentTypeError
from opwright.ir import DType, Int, Value
from opwright.ir.types import arithmetic_type
from opwright.kernels.core.launch import INDEX_LIMIT
from opwright.kernels.core.sources import At, Source
from opwright.kernels.resize.points import Sampler
from opwright.ops.creation import zeros
from opwright.ops.definition import FLOATS, Accuracy, Array, Data, case, data, op, ordinary
from opwright.ops.helpers.points import MOVED_TEXT, moved_slack, reference_taps, reference_terms
from opwright.ops.helpers.rules import accept, choice, extents, flag, float_type, require
from opwright.schedules import point_sampling
from opwright.tensors.tensor import Tensor


def _sampler(x: Tensor, grid: Tensor, mode: str, padding_mode: str, align_corners: bool) -> Sampler:
    wide = arithmetic_type(float_type(x=x, grid=grid))
    require(3 <= x.ndim <= 5, f"x has shape {x.shape}, and must be [batch, channels] and one to three axes")
    fits = grid.ndim == x.ndim and grid.shape[0] == x.shape[0] and grid.shape[-1] == x.ndim - 2
    require(fits, f"grid has shape {grid.shape}, and must be [{x.shape[0]}, {'n, ' * (x.ndim - 2)}{x.ndim - 2}]")
    fits = all(0 < n < INDEX_LIMIT for n in x.shape[2:])
    require(fits, f"x has shape {x.shape}, and a sampled axis must have from 1 to below {INDEX_LIMIT} elements")
    choice("mode", mode, ("bilinear", "nearest", "bicubic"))
    choice("padding_mode", padding_mode, ("zeros", "border", "reflection"))
    return Sampler(mode, padding_mode, flag("align_corners", align_corners), True, wide)


class _Exact:
    """For references: the taps of a call, with its coordinates moved by relative `shifts`."""

    def __init__(
        self, x: Array, grid: Array, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: bool = False
    ) -> None:
        self.x = x
        self.shape = (*x.shape[:2], *grid.shape[1:-1])
        self.points = grid.reshape(len(grid), prod(grid.shape[1:-1]), grid.shape[-1])[..., ::-1]
        self.scales = (np.array(x.shape[2:]) - align_corners) / 2
        mirror = "reflect" if align_corners else "symmetric"
        self.filter = (mode, {"zeros": "constant", "border": "edge", "reflection": mirror}[padding_mode])

    def taps(self, shifts: Any = 0.0, derived: int | None = None) -> Any:
        size = np.array(self.x.shape[2:])
        places = (self.points + (abs(self.points) + 1) * shifts) * self.scales + (size - 1) / 2 + np.array(shifts)
        return reference_taps(list(np.moveaxis(places, -1, 0)), self.x.shape[2:], *self.filter, derived)

    def result(self, shifts: Any = 0.0) -> Any:
        return np.reshape(sum(x * weight for x, weight in reference_terms(self.x, self.taps(shifts))), self.shape)

    def sizes(self) -> Any:
        return np.reshape(sum(abs(x) for x, _ in reference_terms(self.x, self.taps())), self.shape)

    def image_gradient(self, grad: Array, shifts: Any = 0.0, weigh: Any = np.asarray) -> Any:
        batch, channels, *size = self.x.shape
        rows = np.moveaxis(grad.reshape(batch, channels, self.points.shape[1]), 1, 2)
        result = np.zeros((batch, prod(size) + 1, channels))
        for places, weights in self.taps(shifts):
            np.add.at(result, (np.arange(batch)[:, None], places), rows * weigh(weights)[..., None])
        return np.moveaxis(result[:, :-1], 2, 1).reshape(self.x.shape)

    def grid_gradient(self, grad: Array, shifts: Any = 0.0, term: Any = np.multiply) -> Any:
        rows = grad.reshape(*self.x.shape[:2], self.points.shape[1])
        terms = (reference_terms(self.x, self.taps(shifts, axis)) for axis in range(len(self.scales)))
        each = [(rows * sum(term(*pair) for pair in pairs)).sum(1) for pairs in terms]
        return (np.stack(each, -1) * self.scales)[..., ::-1].reshape(len(grad), *self.shape[2:], len(each))


def _slack(eps: float, x: Array, *args: Any, **options: Any) -> Any:
    exact = _Exact(x, *args, **options)
    return moved_slack(eps, exact.result, x.ndim - 2, exact.sizes(), 8 * (x.ndim - 2))


def _grid(*shape: int) -> Data:
    return data(*shape, within=(-1.3, 1.3))


_REJECTS = [
    case(data(1, 2, 3, 4), _grid(1, 3, 4, 3)),
    case(data(2, 2, 3, 4), _grid(1, 3, 4, 2)),
    case(data(1, 2, 0, 4), _grid(1, 3, 4, 2)),
    case(data(1, 2, 3, 4), _grid(1, 3, 4, 2), "area"),
    case(data(1, 2, 3, 4, dtype="int32"), _grid(1, 3, 4, 2)).raises(ArgumentTypeError),
]


@op(
    reference=lambda *args, **options: _Exact(*args, **options).result(),
    accuracy=Accuracy(f"8 eps for each axis, of the sum of the taps' magnitudes; {MOVED_TEXT}", slack=_slack),
    cases=[
        case(data(2, 19, 6, 9), _grid(2, 3, 7, 2)),
        case(data(1, 2, 5, 9), data(1, 4, 9, 2, within=(-4, 4)), "bicubic", "reflection").only("float32"),
        case(data(1, 2, 3, 4, 5), _grid(1, 2, 3, 7, 3), "bilinear", "border", True).only("float32"),
        case(data(2, 3, 11), data(2, 40, 1, within=(-4, 4)), "nearest", "reflection", True).only("float32"),
    ],
    rejects=_REJECTS,
)
def grid_sample(
    x: Tensor, grid: Tensor, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: bool = False
) -> Tensor:
    """Sample [batch, channels, ...] over one to three axes, at the points of `grid`, which is [batch, ..., axes].

    A point gives the last axis first. -1 and 1 are an axis's outer edges, or with `align_corners` its end elements.
    `mode` is "bilinear", "nearest" or "bicubic" at any rank, and `padding_mode` "zeros", "border" or "reflection". The
    result has the dtype of `x`, so a float16 image can have a float32 grid. At a NaN point it is unspecified.
    """
    sampler = _sampler(x, grid, mode, padding_mode, align_corners)
    dtype = accept("x", x, FLOATS)
    shape = (*x.shape[:2], *grid.shape[1:-1])
    if 0 in shape:
        return zeros(shape, dtype=dtype, device=x.device)
    return point_sampling.sampled(x, grid.reshape(x.shape[0], -1, x.ndim - 2), sampler, dtype).reshape(shape)


def _back_reference(grad: Array, *args: Any, **options: Any) -> Any:
    exact = _Exact(*args, **options)
    return exact.image_gradient(grad), exact.grid_gradient(grad)


def _back_slack(eps: float, grad: Array, x: Array, *args: Any, **options: Any) -> Any:
    exact = _Exact(x, *args, **options)
    rank = x.ndim - 2
    terms = exact.image_gradient(np.ones_like(grad), weigh=np.ones_like)
    of_image = exact.image_gradient(abs(grad), weigh=np.ones_like)
    of_grid = exact.grid_gradient(abs(grad), term=lambda value, weight: abs(value))
    return (
        moved_slack(eps, partial(exact.image_gradient, grad), rank, of_image, 8 * rank + terms),
        moved_slack(eps, partial(exact.grid_gradient, grad), rank, of_grid, 8 * rank + x.shape[1]),
    )


@op(
    reference=_back_reference,
    accuracy=Accuracy("that of `grid_sample`, and an eps for each term of a sum", slack=_back_slack),
    dtypes=("float32", "float16", "float64"),
    cases=[
        case(ordinary(2, 3, 3, 7), ordinary(2, 3, 6, 9), _grid(2, 3, 7, 2)),
        case(ordinary(1, 2, 19), ordinary(1, 2, 7), _grid(1, 19, 1), "bicubic", "reflection", True).only("float32"),
    ],
    rejects=[case(data(1, 2, 3, 3), data(1, 2, 3, 4), _grid(1, 3, 4, 2))],
)
def grid_sample_back(
    grad: Tensor,
    x: Tensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool = False,
) -> tuple[Tensor, Tensor]:
    """The gradients of `grid_sample` for `x` and for `grid`. On an element itself, the latter is that just after it."""
    sampler = _sampler(x, grid, mode, padding_mode, align_corners)
    accept("grad", grad, FLOATS)
    dtypes = accept("x", x, FLOATS), accept("grid", grid, FLOATS)
    shape = (*x.shape[:2], *grid.shape[1:-1])
    require(grad.shape == shape, f"grad has shape {grad.shape}, and must have {shape}")
    flat = zeros(grid.shape, dtype=dtypes[1], device=x.device)
    if 0 in shape:
        return zeros(x.shape, dtype=dtypes[0], device=x.device), flat
    rows = grad.reshape(*x.shape[:2], -1)
    points = grid.reshape(x.shape[0], -1, x.ndim - 2)
    of_image = point_sampling.image_gradient(rows, points, x.shape[2:], sampler, dtypes[0])
    of_grid = flat if mode == "nearest" else point_sampling.points_gradient(rows, x, points, sampler, dtypes[1])
    return of_image.reshape(x.shape), of_grid.reshape(grid.shape)


def _affine_reference(theta: Array, size: Sequence[int], align_corners: bool = False) -> Any:
    lines = [np.linspace(-1, 1, n) * (n > 1 if align_corners else 1 - 1 / max(n, 1)) for n in size[2:]]
    base = np.stack([*np.meshgrid(*lines, indexing="ij")[::-1], np.ones(size[2:])], -1)
    return np.einsum("...k,nak->n...a", base, theta)


def _affine_slack(eps: float, theta: Array, size: Sequence[int], align_corners: bool = False) -> Any:
    sizes = abs(theta).sum(-1).reshape(len(theta), *[1] * theta.shape[1], theta.shape[1])
    return np.broadcast_to(8 * eps * sizes, (size[0], *size[2:], theta.shape[1]))


def _affine_coordinate(at: At, theta: Source, align_corners: bool, *size: Int) -> Value:
    image, *position, axis = at
    wide: DType = arithmetic_type(theta.dtype)
    total = ir.cast(theta[image, axis, len(size)], wide)
    for column, (i, n) in enumerate(zip(position[::-1], size[::-1])):
        step = 1.0 / ir.cast(ir.maximum(n - 1, 1) if align_corners else n, wide)
        total = ir.mad(ir.cast(theta[image, axis, column], wide), ir.cast(i - (n - 1 - i), wide) * step, total)
    return total


@op(
    reference=_affine_reference,
    accuracy=Accuracy("8 eps of the sum of the magnitudes in its row of theta", slack=_affine_slack),
    cases=[
        case(ordinary(2, 2, 3), (2, 3, 5, 19)),
        case(ordinary(1, 3, 4), (1, 1, 3, 1, 6), True).only("float32"),
        case(ordinary(11_000, 2, 3), (11_000, 1, 2, 2)).only("float32"),
    ],
    rejects=[case(data(2, 2, 3), (1, 3, 5, 5)), case(data(1, 2, 2), (1, 3, 5, 5)), case(data(1, 2, 3), (5, 5))],
)
def affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool = False) -> Tensor:
    """The grid with which `grid_sample` applies affine maps of [batch, axes, axes + 1].

    `size` is the shape of the sampled result: [batch, channels] and one to three axes.
    """
    dtype = accept("theta", theta, FLOATS)
    size = extents("size", size)
    require(3 <= len(size) <= 5, f"size is {size}, and must be [batch, channels] and one to three axes")
    wanted = (size[0], len(size) - 2, len(size) - 1)
    require(theta.shape == wanted, f"theta has shape {theta.shape}, and must have {wanted}")
    operands = (theta, flag("align_corners", align_corners), *size[2:])
    return primitives.indexed(_affine_coordinate, (size[0], *size[2:], len(size) - 2), *operands, dtype=dtype)
