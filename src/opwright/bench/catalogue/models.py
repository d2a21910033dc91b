"""The layers of language models, at about the sizes of one with 8 billion weights."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from opwright.bench.catalogue.describing import EIGHT_BITS, SIXTEEN_BITS, Scale, distinct, size_of, timed
from opwright.bench.workloads import Workload
from opwright.ops.definition import Data, case, data, literal
from opwright.quant.formats import FORMATS

_COMMON_TYPES = ("q4_0", "q8_0", "q4_k", "q6_k")


def counting(count: int) -> Data:
    return data(count, dtype="int32", values=lambda rng, shape: np.arange(count))


def _norms(s: Scale) -> Iterator[Workload]:
    x = s.rows()
    row = data(s.width(4096))
    maps = s.maps(512, 64, 64)
    yield timed("rms_norm", case(x, row))
    yield timed("layer_norm", case(x, row, row))
    yield timed("l2_norm", case(data(s.tokens, s.width(32), 128)))
    yield timed("group_norm", case(maps, s.width(32), data(maps.shape[1]), data(maps.shape[1])))
    yield from (timed(name, case(x)) for name in ("softmax", "log_softmax"))
    logits = data(1, s.width(128256), values=distinct)
    yield timed("sample", case(logits, data(1, dtype="uint32"), temperature=8.0, top_k=40, top_p=0.9))


def _attention(s: Scale) -> Iterator[Workload]:
    heads = s.width(32, 4)
    groups = s.width(32, 4) // 4
    tokens = s.prompt
    for style in ("pairs", "halves"):  # ggml's angles are float32
        yield timed(
            "rope", case(data(s.tokens, heads, 128), counting(s.tokens), style=style), split=(0, 1), tolerance=1e-3
        )
    cache = data(groups, tokens, 128, dtype="float16")
    prefill = case(data(heads, tokens, 128, dtype=s.product_dtype), cache, cache, causal=True)
    yield timed("attention", prefill, split=(), flops=2 * heads * tokens**2 * 128, tolerance=SIXTEEN_BITS)
    for dtype in ("float16", "q8_0"):
        cache = data(groups, 8 * tokens, 128, dtype=dtype)
        decode = case(data(heads, 1, 128), cache, cache)
        yield timed("attention", decode, split=(), tolerance=EIGHT_BITS, streams=True)


def _quantized(s: Scale) -> Iterator[Workload]:
    width = s.width(4096, 256)
    for dtype in ("float16", *_COMMON_TYPES):
        x = data(s.prompt // 4, width, dtype=s.product_dtype if dtype == "float16" else None)
        w = data(s.width(4096 if s.gpu else 2048, 16), width, dtype=dtype)
        product = timed(
            "linear", case(x, w), split=(0,), flops=2 * x.shape[0] * width * w.shape[0], tolerance=EIGHT_BITS
        )
        yield product if dtype == "float16" else replace(product, ceiling="")
    for dtype in _COMMON_TYPES:
        yield timed("quantize", case(data(s.tokens, width), dtype), tolerance=0.1 if "4" in dtype else 0.03)
        yield timed("dequantize", case(data(s.tokens, width, dtype=dtype)))
    table = data(4 * s.tokens, width, dtype="q4_k")
    tokens = data(s.tokens, dtype="int32", within=(0, 4 * s.tokens))
    yield timed("gather", case(table, tokens, mode="zero" if s.gpu else "raise"), split=(1,), read=size_of(table) // 4)


def _experts(s: Scale) -> Iterator[Workload]:
    experts = 16
    used = 4
    width = s.width(2048, 256)
    outputs = s.width(768, 16)
    w = data(experts, outputs, width, dtype="q4_k")

    def ids(tokens: int) -> Data:
        return data(tokens, used, dtype="int32", values=lambda rng, shape: distinct(rng, (tokens, experts))[:, :used])

    tokens = s.prompt // 4
    prefill = case(data(tokens, 1, width), w, ids(tokens))
    flops = 2 * tokens * used * outputs * width
    yield replace(timed("mul_mat_id", prefill, split=(0, 2), flops=flops, tolerance=EIGHT_BITS), ceiling="")
    decode = case(data(1, 1, width), w, ids(1))
    yield timed("mul_mat_id", decode, split=(), read=size_of(w) * used // experts, tolerance=EIGHT_BITS, streams=True)
    yield timed("route_experts", case(data(s.tokens, 128), 8))
    rows = data(s.tokens, used, s.width(1024))
    yield timed("add_id", case(rows, data(experts, rows.shape[2]), ids(s.tokens)), split=(0, 2))


def _recurrences(s: Scale) -> Iterator[Workload]:
    heads = s.width(32)
    for tokens in (s.prompt // 4, 1):
        term, decay = (data(1, tokens, heads, 64, within=span) for span in ((-0.1, 0.1), (0.5, 1)))
        state = data(1, heads, 64, 64)
        yield timed("gated_linear_attn", case(term, term, term, decay, state), split=())
        yield timed("rwkv_wkv6", case(term, term, term, decay, data(heads, 64), state), split=())
        yield timed("rwkv_wkv7", case(term, term, term, decay, term, term, state), split=())
        wide = data(1, tokens, heads, 128, within=(-0.1, 0.1))
        gate, share = (data(1, tokens, heads, within=span) for span in ((-0.5, 0), (0, 1)))
        yield timed("gated_delta_net", case(wide, wide, wide, gate, share, data(1, heads, 128, 128)), split=())
        b = data(1, tokens, 1, 128)
        rates = data(heads, within=(-1, -0.1))
        yield timed("ssm_scan", case(term, share, rates, b, b, data(1, heads, 64, 128)), split=())
    channels = s.width(3072)
    tokens = s.prompt // 4
    b = data(1, tokens, 1, 16)
    rates = data(channels, 16, within=(-1, -0.1))
    x = data(1, tokens, channels, 1)
    steps = data(1, tokens, channels)
    state = data(1, channels, 1, 16)
    yield timed("ssm_scan", case(x, steps, rates, b, b, state), split=())
    yield timed("ssm_conv", case(data(1, channels, s.prompt + 3), data(channels, 4)), split=())
    slot = literal([0], "int32")
    for count in (s.prompt, 1):
        update = case(data(1, count, channels), data(channels, 4), data(1, 3, channels, state=True), (slot, slot))
        yield timed("ssm_conv_update", update, split=())
    chunks = s.tokens // 4
    triangles = data(chunks, 64, 64, values=lambda rng, shape: np.eye(64) + rng.uniform(-0.1, 0.1, shape))
    yield timed("solve_triangular", case(triangles, data(chunks, 64, 64)))


def matvecs(s: Scale) -> Iterator[Workload]:
    """One token through a matrix of each type."""
    width = s.width(4096, 256)
    for dtype in ("float32", "float16", *FORMATS):
        w = data(s.width(28672 if s.gpu else 4096, 16), width, dtype=dtype)
        yield timed(
            "linear", case(data(width), w), split=(1,), tolerance=EIGHT_BITS * (dtype != "float32"), streams=True
        )


def workloads(scale: Scale) -> Iterator[Workload]:
    for subject in (_norms, _attention, _quantized, _experts, _recurrences):
        yield from subject(scale)
