"""Resizing as PyTorch has it, and its gradient."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from opwright.errors import ArgumentTypeError
from opwright.ir.types import arithmetic_type
from opwright.kernels.core.views import Shape
from opwright.kernels.resize.taps import Axis, Filter
from opwright.ops.creation import zeros
from opwright.ops.definition import COPY, FLOATS, PLAIN, Accuracy, Array, case, data, op, ordinary
from opwright.ops.helpers import resampling
from opwright.ops.helpers.resampling import FILTER_TEXT, Method, Scales, Weigh
from opwright.ops.helpers.rules import accept, choice, extents, flag, require
from opwright.ops.helpers.sums import weighted_sum
from opwright.schedules.resize import Axes, resampled, transposed
from opwright.tensors.tensor import Tensor

_NEAREST = Filter("nearest")
#: The filter of each mode, and how many of the last axes it filters. None stands for all.
_MODES = {
    "nearest": ("nearest", None),
    "nearest-exact": ("nearest", None),
    "linear": ("linear", 1),
    "bilinear": ("linear", 2),
    "trilinear": ("linear", 3),
    "bicubic": ("cubic", 2),
    "lanczos": ("lanczos", 2),
    "area": ("area", None),
}


def _steps(
    source: Shape, size: Shape, mode: str, align_corners: bool, antialias: bool, scale_factor: Scales | None
) -> list[tuple[Axes, Filter]]:
    """Check the options, and return how a tensor of shape `source` is resized: by nearest, and then by a filter."""
    choice("mode", mode, tuple(_MODES))
    kind, filtered = _MODES[mode]
    aligned = flag("align_corners", align_corners)
    antialias = flag("antialias", antialias)
    require(filtered or not (aligned or antialias), f"mode {mode!r} takes no align_corners or antialias")
    require(not (aligned and antialias), "align_corners and antialias cannot both be True")
    require(antialias or mode != "lanczos", "mode 'lanczos' needs antialias=True")
    scales: Sequence[Any] = [None] * len(size)
    if scale_factor is not None:
        scales = resampling.scales_of("scale_factor", scale_factor, len(size))
    picked: list[Axis | None] = [None] * len(source)
    axes = picked.copy()
    for number in range(-len(size), 0):
        n, m, scale = source[number], size[number], scales[number]
        if n == m or n == 0 or m == 0:
            continue
        if kind == "area":
            axes[number] = Axis(n, m, n, 0, m, m)
        elif filtered is not None and number >= -filtered:
            coordinates = "align_corners" if aligned else "half_pixel"
            axes[number] = resampling.axis_of_resize(n, m, None if aligned else scale, coordinates, antialias)
        else:
            coordinates = "tf_half_pixel_for_nn" if mode == "nearest-exact" else "asymmetric"
            picked[number] = resampling.axis_of_resize(n, m, scale, coordinates, False)
    # Pillow, which PyTorch follows when it antialiases, has another cubic kernel than OpenCV.
    steps = [(picked, _NEAREST), (axes, Filter(kind, -0.5 if antialias else -0.75, antialias))]
    return [step for step in steps if any(step[0])] or [steps[0]]


def _methods(
    source: Shape,
    size: Sequence[int],
    mode: str = "nearest",
    align_corners: bool = False,
    antialias: bool = False,
    scale_factor: Any = None,
) -> list[Method]:
    """For references."""
    count = {"linear": 1, "bilinear": 2, "bicubic": 2, "lanczos": 2, "trilinear": 3, "area": 99}.get(mode, 0)
    kind = {"bicubic": "cubic", "lanczos": "lanczos", "area": "area"}.get(mode, "linear")
    line = "align_corners" if align_corners else "half_pixel"
    main = Method(kind, line, a=-0.5 if antialias else -0.75, exclude_outside=antialias, antialias=antialias)
    other = Method("nearest", "half_pixel", "round_prefer_ceil") if "exact" in mode else Method("nearest", "asymmetric")
    axes = zip(range(len(size), 0, -1), source[-len(size) :], size, np.broadcast_to(scale_factor, len(size)))
    return [(main if k <= count else other)._replace(scale=None if n == m else s) for k, n, m, s in axes]


def resize_reference(x: Array, size: Any, *args: Any, **options: Any) -> Any:
    size = np.atleast_1d(size).tolist()
    reference = resampling.levels_reference if x.dtype == np.uint8 else resampling.resize_reference
    return reference(x, size, _methods(x.shape, size, *args, **options))


def resize_slack(eps: float, x: Array, size: Any, *args: Any, **options: Any) -> Any:
    size = np.atleast_1d(size).tolist()
    return resampling.resize_slack(eps, x, size, _methods(x.shape, size, *args, **options))


_FILTERS: list[dict[str, Any]] = [
    {"mode": mode, **options}
    for mode in ("bilinear", "bicubic")
    for options in ({}, {"align_corners": True}, {"antialias": True})
]


@op(
    reference=resize_reference,
    accuracy=Accuracy(
        f"nearest and uint8 are bit-exact; else {FILTER_TEXT} of the sum of the terms' magnitudes", slack=resize_slack
    ),
    dtypes=PLAIN,
    ggml=("UPSCALE",),
    cases=[
        case(data(2, 3, 14, 21), (2, 50)).judged(COPY),
        case(data(2, 3, 5, 40), (3, 2, 5, 40)).judged(COPY).only("float32"),
        case(data(14), 2).judged(COPY).only("float32", "uint8"),
        case(data(3, 0), (2, 0)).judged(COPY),
        *(case(data(2, 9, 21), (20, 44), **options).only(*FLOATS) for options in _FILTERS),
        *(case(data(2, 40, 100), (7, 19), **options).only("float32") for options in _FILTERS),
        *(case(data(4, 1), (8, 2), **options).only("float32") for options in _FILTERS[:3]),
        *(case(data(5, 7), (1, 1), **options).only("float32") for options in _FILTERS),
        case(data(3, 2, 5, 6), (3, 9, 4), "bilinear").only("float32"),
        case(data(2, 5, 4200), (2, 901), "bilinear", antialias=True).only("float16"),
        case(data(2, 7, 23), (4, 40), "bicubic").only("float16"),
        case(data(700), (1100,), "bicubic").only("float32"),
        case(data(3, 60, 20), (150, 20), "bilinear").only("float16"),
        case(data(0, 4, 4), (8, 8), "bicubic").only("float32"),
        case(data(4, 4), (0, 8), "bilinear", antialias=True).only("float32"),
        case(data(3, 120, 130), (150, 163), "bilinear").only("float32"),
        case(data(2, 7, 10), (11, 17), "nearest-exact", scale_factor=1.7).judged(COPY).only("float32"),
        case(data(2, 3, 5, 9), (7, 4, 20), "trilinear").only("float32"),
        case(data(2, 9, 100), (20, 19), "lanczos", antialias=True).only(*FLOATS),
        case(data(2, 40, 21), (7, 63), "lanczos", antialias=True).only("float32"),
        case(data(1, 2), (3, 1), "lanczos", antialias=True).only("float32"),
        *(
            case(data(2, 9, 70, dtype="uint8"), (20, 28), mode, antialias=True).judged(COPY).only("float64")
            for mode in ("bilinear", "bicubic", "lanczos")
        ),
    ],
    rejects=[
        case(data(3, 0), (3, 2)),
        case(data(3), (2, 2)),
        case(data(3), ()),
        case(data(3), (-1,)),
        case(data(3), (2,), "lanczos"),
        case(data(3), (2,), "hamming"),
        case(data(3), (7,), scale_factor=2.0),
        case(data(3), (2,), align_corners=True),
        case(data(3), (2,), antialias=True),
        case(data(3), (2,), "bilinear", True, True),
        case(data(3), (2.0,)).raises(ArgumentTypeError),
        case(data(3, dtype="int32"), (2,), "bilinear").raises(ArgumentTypeError),
    ],
)
def interpolate(
    x: Tensor,
    size: int | Sequence[int],
    mode: str = "nearest",
    align_corners: bool = False,
    antialias: bool = False,
    scale_factor: Scales | None = None,
) -> Tensor:
    """Resize the last `len(size)` axes, by PyTorch's modes.

    "nearest" and "nearest-exact" copy any dtype, and "area" is adaptive average pooling. "linear" filters the last
    axis, "bilinear" and "bicubic" two and "trilinear" three; any earlier one is resized by nearest. For those four,
    `align_corners` maps the end elements of an axis onto each other, in place of its outer edges, or else `antialias`
    widens the filter when an axis shrinks, as Pillow does. "lanczos" filters two axes with Pillow's Lanczos-3, and
    needs `antialias`. If `size` was rounded down from a `scale_factor`, give that too, and it places the outputs.
    A filtered output that reads a NaN or an infinity is unspecified.

    With `antialias`, `x` may be uint8. Each axis, from the last on, then gives the very levels that Pillow does. The
    sums are integers, but the weights come from float64, which the device must have.
    """
    dtype = accept(
        "x", x, PLAIN if mode in ("nearest", "nearest-exact") else (*FLOATS, "uint8") if antialias else FLOATS
    )
    size = extents("size", size)
    shape = resampling.resized_shape(x.shape, size)
    resampling.require_source(x.shape, shape)
    steps = _steps(x.shape, size, mode, align_corners, antialias, scale_factor)
    if 0 in shape:
        return zeros(shape, dtype=dtype, device=x.device)
    for axes, kernel in steps:
        x = resampled(x, axes, kernel, dtype)
    return x


def _back_reference(grad: Array, input_size: Any, *args: Any, weigh: Weigh = np.asarray, **options: Any) -> Any:
    source = np.atleast_1d(input_size).tolist()
    methods = _methods(source, grad.shape[-len(source) :], *args, **options)
    for axis, n, method in zip(range(-len(source), 0), source, methods):
        lines = np.moveaxis(grad, axis, -1)
        result = np.zeros((*lines.shape[:-1], n))
        if lines.size:
            places, weights = resampling.exact_taps(n, lines.shape[-1], method)
            np.add.at(result, (..., places), lines[..., None] * weigh(weights))  # type: ignore[arg-type]
        grad = np.moveaxis(result, -1, axis)
    return grad


def _back_roundings(grad: Array, input_size: Any, *args: Any, **options: Any) -> Any:
    pairs = zip(np.atleast_1d(input_size)[::-1], grad.shape[::-1])
    return sum(12 + 4 * max(n / max(m, 1), m / max(n, 1)) for n, m in pairs)


@op(
    reference=_back_reference,
    accuracy=weighted_sum(
        "(12 + 4 max(scale, 1 / scale)) for each axis, in", _back_roundings, partial(_back_reference, weigh=np.abs)
    ),
    cases=[
        case(ordinary(6, 600), (3, 300), "bilinear"),
        case(ordinary(2, 6, 19), (9, 7), "bicubic", True).only("float32"),
        case(ordinary(3, 8, 34), (5, 20), scale_factor=1.7).only("float32"),
        case(ordinary(2, 3, 7), (10, 45), "area").only("float32"),
        case(ordinary(2, 6, 19), (9, 7), "lanczos", antialias=True).only("float32"),
    ],
    rejects=[case(data(3), (2, 2)), case(data(3), 0), case(data(3), 2, "lanczos")],
)
def interpolate_back(
    grad: Tensor,
    input_size: int | Sequence[int],
    mode: str = "nearest",
    align_corners: bool = False,
    antialias: bool = False,
    scale_factor: Scales | None = None,
) -> Tensor:
    """The gradient of `interpolate` for an input whose last extents were `input_size`.

    Mode "area" gives that of adaptive average pooling. Near a NaN or an infinity the result is unspecified.
    """
    dtype = accept("grad", grad, FLOATS)
    size = extents("input_size", input_size)
    shape = resampling.resized_shape(grad.shape, size, "input_size")
    resampling.require_source(shape, grad.shape)
    steps = _steps(shape, grad.shape[-len(size) :], mode, align_corners, antialias, scale_factor)
    if grad.size == 0:
        return zeros(shape, dtype=dtype, device=grad.device)
    for axes, kernel in reversed(steps):
        grad = transposed(grad, axes, kernel, dtype if axes is steps[0][0] else arithmetic_type(dtype))
    return grad
