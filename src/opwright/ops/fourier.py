"""Fourier transforms. A complex tensor is one of floats, whose last axis holds the real and the imaginary part."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import numpy as np

from opwright import ir
from opwright.compiler import primitives
from opwright.errors import ArgumentTypeError
from opwright.ir import DType, Value
from opwright.ir.types import arithmetic_type
from opwright.kernels.core.sources import At, Source
from opwright.ops.creation import zeros
from opwright.ops.definition import FLOATS, Accuracy, Array, case, data, float_limits, op, ordinary
from opwright.ops.helpers.rules import accept, axis_of, choice, flag, integer, require
from opwright.ops.padding import pad
from opwright.schedules import fourier
from opwright.tensors.tensor import Tensor

#: For each `norm`, the power of n that divides a forward transform. The inverse takes the rest.
_NORMS = {"backward": 0.0, "ortho": 0.5, "forward": 1.0}
_DTYPES = ("float32", "float16", "float64")


def _padded(at: At, x: Source) -> Value:
    outer, k, inner, part = at
    return ir.where(k < x.shape[1], x[outer, ir.minimum(k, x.shape[1] - 1), inner, part], 0)


def _hermitian(at: At, x: Source, n: Value) -> Value:
    """A whole spectrum from its first half. The imaginary parts that symmetry makes zero are not looked at."""
    outer, k, inner, part = at
    mirrored = ir.assume(ir.minimum(k, n - k), 0)
    value = x[outer, ir.minimum(mirrored, x.shape[1] - 1), inner, part]
    is_zero = (mirrored >= x.shape[1]) | ((part == 1) & ((k == 0) | (2 * k == n)))
    return ir.where(is_zero, 0, ir.where((part == 1) & (k > mirrored), -value, value))


def _transform(x: Tensor, n: int | None, axis: int, norm: str, inverse: bool, real: bool) -> Tensor:
    dtype = accept("x", x, FLOATS, 1 if real and not inverse else 2)
    x = x[..., None] if real and not inverse else x
    require(x.shape[-1] == 2 or (real and not inverse), f"x has shape {x.shape}, and needs a last axis of 2 parts")
    axis = axis_of(axis, x.ndim - 1)
    choice("norm", norm, tuple(_NORMS))
    before, given, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 : -1]
    n = int(integer("n", n) if n is not None else 2 * (given - 1) if real and inverse else given)
    require(n > 0, f"n is {n}, and a transform needs at least one point")
    results = n // 2 + 1 if real and not inverse else n
    parts = () if real and inverse else (2,)
    shape = (*before, results, *after, *parts)
    if x.size == 0:
        return zeros(shape, dtype=dtype, device=x.device)
    x = x.reshape(prod(before), given, prod(after), x.shape[-1])
    whole = (x.shape[0], n, *x.shape[2:])
    if real and inverse:
        x = primitives.indexed(_hermitian, whole, x, n, dtype=dtype)
    elif given < n:
        x = primitives.indexed(_padded, whole, x, dtype=dtype, once=[0])
    scale = n ** -(1 - _NORMS[norm] if inverse else _NORMS[norm])
    return fourier.transform(x[:, :n], inverse, scale, results, prod(parts), dtype).reshape(shape)


def _pairs(z: Array) -> Array:
    return np.stack([z.real, z.imag], -1)


def _reference(name: str, x: Array, n: int | None = None, axis: int = -1, norm: str = "backward") -> Any:
    z = x if name == "rfft" else x.copy().view(np.complex128)[..., 0]
    y = getattr(np.fft, name)(z, n, axis, norm)
    return y if name == "irfft" else _pairs(y)


def _accuracy(spectrum: Callable[..., tuple[Array, Any, int]]) -> Accuracy:
    """`spectrum` gives the exact results, their axis, and the transform's length."""

    def allowance(each: bool, eps: float, x: Array, *args: Any, **options: Any) -> Any:
        exact, axes, n = spectrum(x, *args, **options)
        size = np.sqrt(np.sum(np.square(exact), axes, keepdims=True))
        bound = (4 + np.log2(n)) * (eps * size * (2 if each else n**-0.5) + n * float(float_limits(eps).tiny))
        return np.broadcast_to(np.where(size * n**2 < float_limits(eps).max, bound, np.inf), exact.shape)

    text = (
        "2 (4 + log2 n) eps of the 2-norm of a transform's results, and (4 + log2 n) eps for their errors'"
        " 2-norm, if its inputs are finite and far from overflow"
    )
    return Accuracy(text, slack=partial(allowance, True), norm=partial(allowance, False))


def _spectrum(name: str, x: Array, n: int | None = None, axis: int = -1, norm: str = "backward") -> Any:
    exact = _reference(name, x, n, axis, norm)
    if name == "irfft":
        return exact, axis, exact.shape[axis]
    axis %= exact.ndim - 1
    return exact, (axis, -1), n or x.shape[axis]


def _checked_as(name: str) -> dict[str, Any]:
    return {"reference": partial(_reference, name), "accuracy": _accuracy(partial(_spectrum, name))}


@op(
    **_checked_as("fft"),
    dtypes=_DTYPES,
    cases=[
        case(data(19, 40, 2)),
        case(ordinary(2, 6, 21, 2), 7, 1, "ortho").only("float32"),
        case(ordinary(2, 8192, 2)).only("float32"),
        case(ordinary(3, 19, 2), 17).only("float32"),
    ],
    rejects=[case(data(4, 3)), case(data(2)), case(data(4, 2), 0), case(data(4, 2), axis=1), case(data(4, 2), norm="")],
)
def fft(x: Tensor, n: int | None = None, axis: int = -1, norm: str = "backward") -> Tensor:
    """The discrete Fourier transform of a complex tensor: floats whose last axis is the real and the imaginary part.

    `axis` counts the other axes. It is first cut, or padded with zeros, to `n`, which may be any length, and for which
    kernels are compiled. `norm` says which direction is divided by n: "backward", "forward", or "ortho" for both by
    its square root.
    """
    return _transform(x, n, axis, norm, inverse=False, real=False)


@op(
    **_checked_as("ifft"),
    dtypes=("float32",),
    cases=[case(ordinary(11, 3, 2), axis=0)],
    rejects=[case(data(4, 1))],
)
def ifft(x: Tensor, n: int | None = None, axis: int = -1, norm: str = "backward") -> Tensor:
    """The inverse of `fft`."""
    return _transform(x, n, axis, norm, inverse=True, real=False)


@op(
    **_checked_as("rfft"),
    dtypes=("float32", "bfloat16"),
    cases=[case(ordinary(3, 64), norm="forward")],
    rejects=[case(data(3, 0)), case(data(4, dtype="int32")).raises(ArgumentTypeError)],
)
def rfft(x: Tensor, n: int | None = None, axis: int = -1, norm: str = "backward") -> Tensor:
    """The first n // 2 + 1 results of `fft` for a real tensor, with a new last axis for their two parts."""
    return _transform(x, n, axis, norm, inverse=False, real=True)


@op(
    **_checked_as("irfft"),
    dtypes=("float32",),
    cases=[case(ordinary(3, 11, 2)), case(ordinary(2, 3, 2), 5, 0)],
    rejects=[case(data(1, 2))],
)
def irfft(x: Tensor, n: int | None = None, axis: int = -1, norm: str = "backward") -> Tensor:
    """The inverse of `rfft`: a real tensor of length `n`, which by default is even."""
    return _transform(x, n, axis, norm, inverse=True, real=True)


def _frame(at: At, x: Source, window: Source | None, frames: Value, hop: Value, dtype: DType) -> Value:
    value = ir.cast(x[at[0] // frames, at[0] % frames * hop + at[1]], dtype)
    return value if window is None else value * ir.cast(window[at[1]], dtype)


def _stft_reference(
    x: Array,
    n_fft: int,
    hop_length: int | None = None,
    window: Any = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool = True,
) -> Array:
    x = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(n_fft // 2,) * 2], "reflect") if center else x
    weights = np.ones(n_fft)
    if window is not None:
        weights = np.roll(np.pad(window, (0, n_fft - len(window))), (n_fft - len(window)) // 2)
    frames = np.lib.stride_tricks.sliding_window_view(x, n_fft, -1)[..., :: hop_length or n_fft // 4, :]
    spectra = (np.fft.rfft if onesided else np.fft.fft)(frames * weights, norm="ortho" if normalized else None)
    return _pairs(spectra.swapaxes(-1, -2))


@op(
    reference=_stft_reference,
    accuracy=_accuracy(
        lambda x, n_fft, *args, **options: (_stft_reference(x, n_fft, *args, **options), (-3, -1), n_fft)
    ),
    dtypes=("float32", "float16"),
    cases=[
        case(ordinary(2, 133), 20, window=ordinary(17)),
        case(ordinary(50), 6, 7, center=False, normalized=True, onesided=False).only("float32"),
    ],
    rejects=[
        case(data(9), 10, center=False),
        case(data(5), 10),
        case(data(9), 3),
        case(data(9), 4, window=data(5)),
    ],
)
def stft(
    x: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool = True,
) -> Tensor:
    """The short-time Fourier transform of real signals [..., samples]. Gives [..., frequencies, frames, 2].

    Frames of `n_fft` samples start `hop_length` apart, by default a quarter of that. A shorter window lies in a frame's
    middle. `center` first pads both ends by half a frame, by reflection. `normalized` divides by the root of `n_fft`.
    """
    dtype = accept("x", x, FLOATS, 1)
    n = int(integer("n_fft", n_fft))
    hop = n // 4 if hop_length is None else integer("hop_length", hop_length)
    require(n > 0 and hop > 0, f"n_fft is {n} and hop_length is {hop}, and both must be positive")
    least = n // 2 + 1 if flag("center", center) else n
    require(x.shape[-1] >= least, f"x has {x.shape[-1]} samples, and n_fft {n} needs at least {least}")
    if window is not None:
        accept("window", window, FLOATS)
        require(window.ndim == 1 and 0 < window.shape[0] <= n, f"window has shape {window.shape}, and n_fft is {n}")
        spare = n - window.shape[0]
        window = pad(window, ((spare // 2, spare - spare // 2),)) if spare else window
    signals = x.reshape(prod(x.shape[:-1]), x.shape[-1])
    signals = pad(signals, ((0, 0), (n // 2, n // 2)), "reflect") if center else signals
    frames = (signals.shape[1] - n) // hop + 1
    results = n // 2 + 1 if flag("onesided", onesided) else n
    scale = n**-0.5 if flag("normalized", normalized) else 1.0
    if x.size == 0:
        return zeros((*x.shape[:-1], results, frames, 2), dtype=dtype, device=x.device)
    wide = arithmetic_type(dtype)
    shape = (signals.shape[0] * frames, n, 1, 1)
    framed = primitives.indexed(_frame, shape, signals, window, frames, hop, wide, dtype=wide)
    spectra = fourier.transform(framed, False, scale, results, 2, dtype).reshape(*x.shape[:-1], frames, results, 2)
    return spectra.transpose(*range(x.ndim - 1), -2, -3, -1)
