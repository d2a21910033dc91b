"""Every template compiles for every supported generation of NVIDIA GPU. That takes NVRTC and no GPU."""

import dataclasses
import os
from functools import cache

import pytest

import opwright as ow
from opwright import backends
from opwright.backends.device import Header
from opwright.errors import KernelError
from opwright.quant.samples import COMMON
from opwright.tensors.dtypes import any_dtype
from opwright.tensors.layout import Layout, stored_bytes
from opwright.tensors.storage import allocator_of

if os.environ.get("CI") != "true":
    pytest.importorskip("cuda.bindings")

from opwright.backends.cuda import compiler

#: The SMs and the most shared memory for one workgroup, of a T4, an RTX 3090, an H200 and an RTX 5090.
GPUS = {75: (40, 64 << 10), 86: (82, 99 << 10), 90: (132, 227 << 10), 120: (170, 99 << 10)}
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


@cache
def stand_in(architecture):
    """A device that plans as that GPU would. Nothing can run on it."""
    capabilities = compiler.capabilities_of(*GPUS[architecture], 16 << 30, architecture)
    return backends.limited(ow.device("cpu"), **dataclasses.asdict(capabilities))


def unfilled(shape, dtype, device):
    form = any_dtype(dtype)
    return ow.Tensor(allocator_of(device).allocate(stored_bytes(form, shape, device)), Layout.of(form, shape, device))


def launches(name, architecture):
    function, operands, _ = CALLS[name]
    return ow.compile(function)._launches(*(unfilled(*operand, stand_in(architecture)) for operand in operands))


def built(planned):
    return [launch.build(f"kernel{number}") for number, launch in enumerate(planned)]


@pytest.mark.parametrize("architecture", GPUS, ids="sm_{}".format)
@pytest.mark.parametrize("name", CALLS)
def test_it_compiles(name, architecture):
    planned, capabilities = launches(name, architecture), stand_in(architecture).capabilities
    assert planned and CALLS[name][2] <= {launch.template for launch in planned}
    kernels = built(planned)
    cubin = compiler.compile_cubin(kernels, capabilities, architecture)
    for header in map(Header.of, kernels):
        assert f".text.{header.name}\0".encode() in cubin
        assert header.shared_bytes <= GPUS[architecture][1] and header.group_size <= 1024
    for kernel in kernels:
        text = compiler.source([kernel], capabilities, architecture)
        assert "griddepcontrol.wait" in text if architecture >= 90 else "griddepcontrol" not in text


@pytest.mark.parametrize("architecture", GPUS, ids="sm_{}".format)
def test_the_calls_are_merged_and_split_as_their_names_say(architecture):
    (merged,) = launches("merged maps", architecture)
    assert merged.operators == ("silu", "multiply")
    assert len(launches("whole rows", architecture)) == 1
    assert len(launches("split rows", architecture)) > 1


@pytest.mark.parametrize("name", ["tile matmul", "quantised tile matmul", "convolution", "prefill attention"])
def test_hopper_uses_wgmma_and_async_copies(name):
    planned = [launch for launch in launches(name, 90) if launch.template.startswith("tile")]
    text = compiler.source(built(planned), stand_in(90).capabilities, 90)
    copy = "copy_async" if "quantised" in name else "cp.async.bulk.tensor"
    assert "wgmma.mma_async" in text and copy in text and "mma_multiply" not in text


def test_paged_decode_prefetches_through_a_table_that_may_be_stale_and_reads_it_again_after_the_wait():
    function, operands, _ = CALLS["paged decode"]

    def with_new_table(q, k, v, table, length):
        return function(q, k, v, ow.cumsum(table, 1), length)

    *_, launch = ow.compile(with_new_table)._launches(*(unfilled(*operand, stand_in(90)) for operand in operands))
    before, after = compiler.source(built([launch]), stand_in(90).capabilities, 90).split("griddepcontrol.wait")
    assert "prefetch.global" in before.split("__ldcg")[-1] and "__ldcg" in before and "__ldcg" not in after


@pytest.mark.parametrize("architecture", [86, 120], ids="sm_{}".format)
def test_the_chunkwise_delta_rule_compiles(architecture):
    device = stand_in(architecture)
    operands = [unfilled(*operand, device) for operand in CALLS["recurrence"][1]]
    planned = ow.compile(ow.gated_delta_net, precision="fast")._launches(*operands)
    assert [launch.template for launch in planned] == ["tile recurrence"] * 2
    kernels = built(planned)
    assert compiler.compile_cubin(kernels, device.capabilities, architecture)
    assert all(Header.of(kernel).shared_bytes <= GPUS[architecture][1] for kernel in kernels)


def test_an_older_gpu_would_refuse_hoppers_instructions(monkeypatch):
    monkeypatch.setattr(compiler, "can_overlap", lambda architecture: True)
    with pytest.raises(KernelError, match=r"(?s)sm_86.*griddepcontrol"):
        compiler.compile_cubin(built(launches("map", 86)), stand_in(86).capabilities, 86)
