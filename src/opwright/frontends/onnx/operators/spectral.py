"""Fourier transforms and the mel filter bank. The windows are functions in the standard."""

import math

import numpy as np

import opwright as ow
from opwright.errors import require
from opwright.frontends.onnx.node import Node
from opwright.frontends.onnx.registry import translates


def _require_parts(x: ow.Tensor, allowed: tuple[int, ...]) -> None:
    text = " or ".join(map(str, allowed))
    require(x.ndim > 1 and x.shape[-1] in allowed, f"the signal has shape {x.shape}, and needs a last axis of {text}")


@translates("DFT")
def dft(node: Node) -> ow.Tensor:
    x = node.tensor(0)
    inverse, onesided = node.get("inverse", 0), node.get("onesided", 0)
    _require_parts(x, (1,) if onesided and not inverse else (1, 2))
    axis = node.axis(node.integer(2, -2) if node.opset >= 20 else node.get("axis", 1), x.ndim)
    n = node.integer(1, None)
    if onesided and not inverse:
        return ow.rfft(x[..., 0], n, axis)
    if x.shape[-1] == 1:
        x = ow.pad(x, (*[(0, 0)] * (x.ndim - 1), (0, 1)))
    return ow.irfft(x, n, axis)[..., None] if onesided else (ow.ifft if inverse else ow.fft)(x, n, axis)


@translates("STFT")
def stft(node: Node) -> ow.Tensor:
    x, window = node.tensor(0), node.optional(2)
    x = x[..., None] if x.ndim == 2 else x  # as PyTorch exports it
    _require_parts(x, (1, 2))
    n = node.integer(3, x.shape[1] if window is None else window.shape[0])
    require(window is None or window.shape == (n,), f"the window must have the frame's length, {n}")
    is_real = x.shape[-1] == 1
    onesided = bool(node.get("onesided", 1)) and is_real
    y = ow.stft(x.transpose(2, 0, 1), n, node.integer(1), window, False, onesided=onesided).transpose(0, 1, 3, 2, 4)
    return y[0] if is_real else ow.stack([y[0, ..., 0] - y[1, ..., 1], y[0, ..., 1] + y[1, ..., 0]], -1)


@translates("MelWeightMatrix")
def mel_weight_matrix(node: Node) -> ow.Tensor:
    """Triangles whose corners are whole bins. Those are indices, so the host computes them, in float64."""
    bands, length, rate = (int(node.integer(at)) for at in range(3))
    edges = (node.number(3), node.number(4))
    require(bands >= 0 and length > 0 and rate > 0, f"{bands} bands, length {length} and rate {rate} must be positive")
    require(0 <= edges[0] <= edges[1] <= rate / 2, f"the edges {edges} must rise, from 0 to at most {rate / 2} Hz")
    low, high = (math.log1p(edge / 700) for edge in edges)
    hertz = (700 * math.expm1(low + at * (high - low) / (bands + 2)) for at in range(bands + 2))
    corners = node.upload(np.array([(length + 1) * each // rate for each in hertz], np.float32))
    left, centre, right = corners[:-2], corners[1:-1], corners[2:]
    bins = ow.arange(length // 2 + 1, dtype="float32", device=node.device)[:, None]
    slopes = ow.where(bins < centre, (bins - left) / (centre - left), (right - bins) / (right - centre))
    weights = ow.where(bins == centre, 1.0, ow.maximum(slopes, 0.0))
    return ow.cast(weights, node.dtype(node.get("output_datatype", 1)))
