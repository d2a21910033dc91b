"""No submission may be long enough for a system to reset the GPU, and cutting must change no result."""

from itertools import pairwise

import numpy as np
import pytest

import opwright as ow
from opwright import backends
from opwright.backends import submissions
from opwright.backends.calibration import Calibration
from opwright.backends.device import Header, Memory, Step
from opwright.kernels.tuning import WEAK_RATES
from opwright.tune import probes


def watched(device, factor, **limits):
    """A twin with a watchdog, at this multiple of a weak GPU's speed. It notes the steps that it records."""
    if device.kind == "cpu":
        pytest.skip("a CPU has no watchdog")
    twin = backends.limited(device, **limits)
    twin.has_watchdog = True
    twin.target += ", watched"
    twin.calibration = Calibration([], rates={name: rate * factor for name, rate in WEAK_RATES.items()})
    twin.recorded = []
    record = twin.record
    twin.record = lambda steps, slots: twin.recorded.append(steps) or record(steps, slots)
    return twin


def longest(steps):
    return max(sum(part.seconds for part in batch) for batch in submissions.submissions(steps, 2**30))


def test_parts_cover_each_grid_once_and_in_order():
    rng = np.random.default_rng(0)
    header = Header("k", 0, "", 64, 0)
    steps = [Step(at, header, int(rng.integers(50, 9000)), (), (), True, rng.random() ** 8 * 4) for at in range(900)]
    batches = submissions.submissions(steps, 4000, 7)
    assert all(0 < len(batch) <= 7 for batch in batches)
    assert longest(steps) <= submissions.MOST_SECONDS
    parts = [part for batch in batches for part in batch]
    assert max(part.groups for part in parts) <= 4000
    assert [part.step for part in parts if part.first == 0] == steps
    for part, following in pairwise([*parts, parts[0]]):
        assert part.first + part.groups == (following.first or part.step.groups)


def test_a_short_program_is_one_submission():
    steps = [Step(None, Header("k", 0, "", 64, 0), 10**6, (), (), True, 1e-4)] * 400
    assert [len(batch) for batch in submissions.submissions(steps, 2**30)] == [400]


@pytest.mark.parametrize(
    "probe", [probes.quantized_matmul(160, 384, 512), probes.attention(4, 96, 96, 64)], ids=["matmul", "attention"]
)
def test_one_product_that_is_cut_gives_the_same_result(device, probe):
    twin = watched(device, probe.work / WEAK_RATES["matmul"])
    result = ow.compile(lambda *given: probe.function(*given))(*(operand(twin) for operand in probe.operands))
    assert len(submissions.submissions(twin.recorded[-1], 2**30)) >= 4
    assert probe.is_right(result.numpy())


def test_a_loop_in_a_formula_is_counted(device):
    twin = watched(device, 1)
    x, w = ow.zeros((1, 64, 128, 128), device=twin), ow.zeros((64, 1, 15, 15), device=twin)
    ow.conv2d(x, w, groups=64)
    assert sum(step.seconds for step in twin.recorded[-1]) >= 64 * 114**2 * 15**2 / WEAK_RATES["matmul"]


@pytest.mark.parametrize("limits", [{}, {"mma_shape": (16, 16, 16), "subgroup_size": 32}], ids=["SIMT", "tensor cores"])
def test_no_submission_of_an_8b_prefill_is_long(limits):
    """A layer and the head of Llama-3-8B, for 512 tokens after 3,584 others. Nothing is allocated, compiled or run."""
    if not backends.status("vulkan").devices:
        pytest.skip(backends.status("vulkan").problem)
    twin = watched(backends.find_device("vulkan"), 1, compute_units=12, **limits)
    twin.memory_bytes = 1 << 40
    twin.allocate = lambda size: Memory(size, 0)
    twin.free = lambda memory: None
    twin.compile = lambda kernels: repr([kernel.name for kernel in kernels]).encode()
    twin.load = twin.function = lambda *_: None
    twin.write = twin.write_from = lambda *_: None
    twin.record = lambda steps, slots: twin.recorded.append(steps) or Idle()
    twin.target += ", idle"

    def layer(x, k, v, wq, wk, wv, wo, gate, up, down, head):
        normed = ow.rms_norm(x)
        q = ow.linear(normed, wq).reshape(512, 32, 128).transpose(1, 0, 2)
        x = x + ow.linear(ow.attention(q, k, v, causal=True).transpose(1, 0, 2).reshape(512, 4096), wo)
        x = x + ow.linear(ow.silu(ow.linear(ow.rms_norm(x), gate)) * ow.linear(ow.rms_norm(x), up), down)
        return ow.linear(normed, wk), ow.linear(normed, wv), ow.linear(x, head)

    shapes = [(rows, 4096) for rows in (4096, 1024, 1024, 4096, 14336, 14336)] + [(4096, 14336), (128256, 4096)]
    weights = [ow.from_blocks(np.zeros(n * k // 256 * 144, np.uint8), "q4_k", (n, k), twin) for n, k in shapes]
    cache = ow.zeros((8, 4096, 128), dtype="float16", device=twin)
    ow.compile(layer)(ow.zeros((512, 4096), device=twin), cache, cache, *weights)
    steps = twin.recorded[-1]
    assert sum(step.seconds for step in steps) >= 512 * sum(n * k for n, k in shapes) / WEAK_RATES["matmul"] > 7
    assert max(step.seconds for step in steps) > 5
    assert longest(steps) <= 0.2


class Idle:
    def run(self, slots):
        pass
