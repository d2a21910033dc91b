"""Recurrent layers, Fourier transforms and integer products."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from opwright.check.peers.common import needs
from opwright.check.subject import Difference


def _encode_float(x: Any, format: str, saturate: bool = True, rounding: str = "nearest") -> Any:
    needs(format.startswith("float8") and "e8m0" not in format, "it converts only to the signed floats of 8 bits")
    needs(saturate or format != "float8_e4m3fn", "whether it saturates to this format depends on its version")
    dtype = getattr(torch, format)
    x = x.float() if x.element_size() < 4 else x  # clamping bfloat16 may change the sign of a NaN
    return (x.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max) if saturate else x).to(dtype).view(torch.uint8)


def _decode_float(codes: Any, format: str, dtype: str = "float32") -> Any:
    needs(format.startswith("float8"), "it converts only from floats of 8 bits")
    return codes.view(getattr(torch, format)).to(getattr(torch, dtype))


def _layer(name: str, x: Any, *tensors: Any, batch_first: bool = False, **options: Any) -> Any:
    needs(not options, "its layers have no such options")
    given: list[Any] = [*tensors, *[None] * 4]
    weight, recurrent, bias, recurrent_bias, *states = given[: 6 if name == "lstm" else 5]
    needs(x.element_size() >= 4, "it rounds each gate and state to 16 bits")
    needs(x.numel() > 0, "it takes no empty sequence")
    directions, rows, units = recurrent.shape
    biases = [x.new_zeros(directions, rows) if each is None else each for each in (bias, recurrent_bias)]
    states = [x.new_zeros(directions, x.shape[not batch_first], units) if each is None else each for each in states]
    flat = [each[at].contiguous() for at in range(directions) for each in (weight, recurrent, *biases)]
    first = states if name == "lstm" else states[0]
    return tuple(getattr(torch, name)(x, first, flat, True, 1, 0.0, False, directions == 2, batch_first))


def _require_transformable(x: Any) -> None:
    needs(x.element_size() >= 4, "it transforms 16-bit floats only on a GPU, and only powers of two")
    needs(x.numel() > 0, "it transforms no empty tensor")


def _transform(name: str, x: Any, n: int | None = None, axis: int = -1, norm: str = "backward") -> Any:
    _require_transformable(x)
    y = getattr(torch.fft, name)(x if name == "rfft" else torch.view_as_complex(x.contiguous()), n, axis, norm)
    return y if name == "irfft" else torch.view_as_real(y.resolve_conj())


def _stft(x: Any, n_fft: int, hop_length: int | None = None, window: Any = None, **options: Any) -> Any:
    _require_transformable(x)
    window = x.new_ones(n_fft) if window is None else window
    return torch.view_as_real(torch.stft(x, n_fft, hop_length, len(window), window, return_complex=True, **options))


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "lstm": partial(_layer, "lstm"),
    "gru": partial(_layer, "gru"),
    "rnn": partial(_layer, "rnn_tanh"),
    **{name: partial(_transform, name) for name in ("fft", "ifft", "rfft", "irfft")},
    "stft": _stft,
    "encode_float": _encode_float,
    "decode_float": _decode_float,
}
DIFFERENCES: dict[str, Sequence[Difference]] = {}
