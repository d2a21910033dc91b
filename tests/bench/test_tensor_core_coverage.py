"""The sweep's twin that only plans: no large 16-bit product or attention may miss a GPU's tensor cores."""

import dataclasses
import os
from functools import cache

import pytest

import opwright as ow
from opwright import backends
from opwright.bench.sweep import Sweep, drawing, running
from opwright.ir import Capabilities

#: The SMs and the most shared memory for one workgroup, of an A100, an RTX 3090, an H100 and an RTX 5090.
CUDA = {80: (108, 163 << 10), 86: (82, 99 << 10), 90: (132, 227 << 10), 120: (170, 99 << 10)}
#: What NVIDIA's Vulkan driver reports.
COOPERATIVE_MATRIX = Capabilities(
    compute_units=82,
    max_group_size=1024,
    max_groups=2**31 - 1,
    subgroup_size=32,
    shared_bytes=48 << 10,
    max_allocation=4 << 30,
    max_arguments=512,
    native_half=True,
    native_dot=True,
    mma_shape=(16, 16, 16),
    mma_bf16=True,
)
TEMPLATES = {"matmul": "tile matmul", "linear": "tile matmul", "attention": "tile attention"}
#: With fewer rows, columns or queries than one MMA has, bandwidth is the limit and any kernel may serve.
LEAST_EXTENT = 16


def stand_in(gpu):
    """A device that plans as that GPU would. Nothing can run on it."""
    capabilities = COOPERATIVE_MATRIX
    if gpu != "vulkan":
        if os.environ.get("CI") != "true":
            pytest.importorskip("cuda.bindings")
        from opwright.backends.cuda.compiler import capabilities_of

        capabilities = capabilities_of(*CUDA[gpu], 16 << 30, gpu)
    return backends.limited(ow.device("cpu"), **dataclasses.asdict(capabilities))


def belongs_on_tensor_cores(drawn, precision):
    first, second, *_ = drawn.operands
    narrow = second.dtype != "float32" and (first.dtype != "float32" or precision == "fast")
    extents = drawn.workload.result_shape[-2:]
    return narrow and min(extents) >= LEAST_EXTENT


@cache
def workloads(family, precision):
    sweep = Sweep(count=100, families=(family,), precision=precision)
    drawn = (sweep.draw(*member, drawing.GPU) for member in sweep.members())
    return [each for each in drawn if belongs_on_tensor_cores(each, precision)]


@pytest.mark.parametrize("gpu", [*CUDA, "vulkan"])
@pytest.mark.parametrize("precision", ["fast", "accurate"])
@pytest.mark.parametrize("family", TEMPLATES)
def test_large_16_bit_work_runs_on_tensor_cores(family, precision, gpu):
    device = stand_in(gpu)
    assert len(workloads(family, precision)) >= 30
    missed = []
    for drawn in workloads(family, precision):
        templates = [launch.template for launch in running.launches(drawn, device, precision)]
        if TEMPLATES[family] not in templates:
            missed.append(f"{drawn.workload.detail}: {' + '.join(templates)}")
    assert not missed, "\n".join(missed)
