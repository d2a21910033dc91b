"""Recurrent layers, Fourier transforms and integer products."""

from collections.abc import Iterator
from math import prod

from opwright.bench.catalogue.describing import Scale, timed
from opwright.bench.workloads import Workload
from opwright.ops.definition import case, data


def workloads(s: Scale) -> Iterator[Workload]:
    yield from _quantized(s)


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
