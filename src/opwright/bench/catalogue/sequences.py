"""Recurrent layers, Fourier transforms and integer products."""

from collections.abc import Iterator
from math import prod

from opwright.bench.catalogue.describing import Scale, timed
from opwright.bench.workloads import Workload
from opwright.ops.definition import case, data


def workloads(s: Scale) -> Iterator[Workload]:
    yield from _recurrent(s)
    yield from _fourier(s)
    yield from _quantized(s)


def _recurrent(s: Scale) -> Iterator[Workload]:
    units = s.width(256)
    x = data(s.width(100), s.images, units)
    for operator, gates in (("lstm", 4), ("gru", 3), ("rnn", 1)):
        weight = data(2, gates * units, units, within=(-(units**-0.5), units**-0.5))
        flops = 4 * prod(x.shape[:2]) * prod(weight.shape)
        yield timed(operator, case(x, weight, weight), split=(), flops=flops)


def _fourier(s: Scale) -> Iterator[Workload]:
    n = s.width(1024, 2)
    yield timed("fft", case(data(s.tokens, n, 2)))
    yield timed("ifft", case(data(s.tokens, n, 2)))
    yield timed("rfft", case(data(s.tokens, n)))
    yield timed("irfft", case(data(s.tokens, n // 2 + 1, 2)))
    yield timed("stft", case(data(s.images, s.width(160_000)), 400, 160, data(400)))


def _quantized(s: Scale) -> Iterator[Workload]:
    codes = s.rows(dtype="uint8")
    yield timed("quantize_linear", case(s.rows(), 0.03, 128))
    yield timed("dequantize_linear", case(codes, 0.03, 128))
    yield timed("dynamic_quantize_linear", case(s.rows()), split=())
    yield timed("encode_float", case(s.rows(), "float8_e4m3fn"))
    yield timed("decode_float", case(codes, "float8_e4m3fn"))
    x = s.rows(768, dtype="uint8")
    w = data(x.shape[1], s.width(3072), dtype="int8")
    yield timed("matmul_integer", case(x, w, 128), split=(0,), flops=2 * s.tokens * prod(w.shape))
    image = s.maps(128, 28, 28, dtype="uint8")
    filters = data(image.shape[1], image.shape[1], 3, 3, dtype="int8")
    flops = 2 * prod(image.shape) * prod(filters.shape[1:])
    yield timed("conv_integer", case(image, filters, 128, padding=1), split=(0,), flops=flops)
