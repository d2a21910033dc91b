"""Calls that reach each GPU template at a model's sizes, for the tests that compile for hardware which is not here."""

import dataclasses

import opwright as ow
from opwright import backends
from opwright.quant.samples import COMMON
from opwright.tensors.dtypes import any_dtype
from opwright.tensors.layout import Layout, stored_bytes
from opwright.tensors.storage import allocator_of

F32, F16 = "float32", "float16"


def decode_attention(q, k, v, length):
    return ow.attention(q, k, v, causal=True, length=length)


def paged_attention(q, k, v, table, length):
    return ow.attention(q, k, v, causal=True, block_table=table, length=length)


def two_maps(a, b):
    return ow.silu(a), b * 2


#: A function, its operands' shapes and dtypes, and the templates that it must reach.
CALLS = {
    "map": (lambda x, y: ow.silu(x) * y, [((64, 1000), F16), ((1000,), F32)], {"map"}),
    "map of float64": (lambda x: ow.cast(x / 3, "bfloat16"), [((999,), "float64")], {"map"}),
    "merged maps": (two_maps, [((576,), F32), ((3, 64), F16)], {"map"}),
    "transposing copy": (lambda x: ow.copy(x.T), [((1024, 512), F16)], {"transpose"}),
    "running sums": (lambda x: ow.cumsum(x, 1), [((512, 4096), F32)], {"scan"}),
    "selection": (lambda x: ow.top_k(x, 40), [((128256,), F32)], {"sort"}),
    "whole rows": (ow.rms_norm, [((512, 4096), F32), ((4096,), F32)], {"rows"}),
    "split rows": (lambda x: ow.argmax(x, axis=-1), [((1, 128256), F32)], {"rows"}),
    **{f"{name} matvec": (ow.linear, [((1, 4096), F32), ((4096, 4096), name)], {"matvec"}) for name in COMMON},
    "matvec with a table": (ow.linear, [((1, 4096), F32), ((4096, 4096), "nvfp4")], {"matvec"}),
    "deep matvec": (ow.linear, [((2, 28672), F32), ((256, 28672), "q4_k")], {"matvec"}),
    "skinny quantised matmul": (ow.linear, [((12, 4096), F32), ((4096, 4096), "q6_k")], {"tile matmul"}),
    "portable matmul": (ow.matmul, [((300, 500), F32), ((500, 700), F32)], {"matmul"}),
    "tile matmul": (ow.linear, [((4096, 1024), F16), ((4096, 1024), F16)], {"tile matmul"}),
    "odd tile matmul": (ow.matmul, [((301, 1999), F16), ((1999, 503), F16)], {"tile matmul"}),
    "quantised tile matmul": (ow.linear, [((512, 2048), F32), ((8192, 2048), "q4_k")], {"tile matmul"}),
    "convolution": (
        lambda x, w: ow.conv2d(x, w, padding=1),
        [((8, 64, 56, 56), F16), ((128, 64, 3, 3), F16)],
        {"tile matmul"},
    ),
    "experts of one token": (ow.mul_mat_id, [((1, 512), F32), ((8, 768, 512), "q4_k"), ((2,), "int32")], {"matvec"}),
    "experts of a prompt": (
        ow.mul_mat_id,
        [((256, 1, 512), F32), ((8, 768, 512), "q4_k"), ((256, 2), "int32")],
        {"tile matmul"},
    ),
    "recurrence": (
        ow.gated_delta_net,
        [*[((1, 512, 32, 128), F32)] * 3, *[((1, 512, 32), F32)] * 2],
        {"recurrence"},
    ),
    "decode attention": (
        decode_attention,
        [((32, 1, 128), F32), ((8, 4096, 128), "q8_0"), ((8, 4096, 128), F16), ((), "uint32")],
        {"attention"},
    ),
    "decode attention over f16": (
        decode_attention,
        [((32, 1, 128), F32), ((8, 4096, 128), F16), ((8, 4096, 128), F16), ((), "uint32")],
        {"map"},  # which combines the splits. Their template depends on the architecture
    ),
    "paged decode": (
        paged_attention,
        [((1, 32, 1, 64), F16), *[((8, 4096, 64), F16)] * 2, ((1, 8), "int32"), ((1,), "int32")],
        {"attention"},
    ),
    "prefill attention": (
        lambda q, k, v: ow.attention(q, k, v, causal=True),
        [((32, 512, 128), F16), ((8, 512, 128), F16), ((8, 512, 128), F16)],
        {"tile attention"},
    ),
}


def planning_as(capabilities):
    """A device that plans as one with these capabilities would. Nothing can run on it."""
    return backends.limited(ow.device("cpu"), **dataclasses.asdict(capabilities))


def unfilled(shape, dtype, device):
    form = any_dtype(dtype)
    return ow.Tensor(allocator_of(device).allocate(stored_bytes(form, shape, device)), Layout.of(form, shape, device))


def launches_of(call, device):
    function, operands, *_ = call
    return ow.compile(function)._launches(*(unfilled(*operand, device) for operand in operands))


def built(planned):
    return [launch.build(f"kernel{number}") for number, launch in enumerate(planned)]
