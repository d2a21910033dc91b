"""Every template compiles for every supported generation of NVIDIA GPU. That takes NVRTC and no GPU."""

import os
from functools import cache

import pytest
from template_calls import CALLS, built, launches_of, planning_as, unfilled

import opwright as ow
from opwright.backends.device import Header
from opwright.errors import KernelError

if os.environ.get("CI") != "true":
    pytest.importorskip("cuda.bindings")

from opwright.backends.cuda import compiler

#: The SMs and the most shared memory for one workgroup, of a T4, an RTX 3090, an H200 and an RTX 5090.
GPUS = {75: (40, 64 << 10), 86: (82, 99 << 10), 90: (132, 227 << 10), 120: (170, 99 << 10)}


@cache
def stand_in(architecture):
    """A device that plans as that GPU would. Nothing can run on it."""
    capabilities = compiler.capabilities_of(*GPUS[architecture], 16 << 30, architecture)
    return planning_as(capabilities)


def launches(name, architecture):
    return launches_of(CALLS[name], stand_in(architecture))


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
