"""Long runs leave memory flat, and a device outlasts running out of it. The full lengths are marked slow."""

import json
import os
import subprocess
import sys

import pytest
from models.tiny import write_model

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="left out: it reads /proc")

PRELUDE = """
import gc, json, mmap, sys, time
import numpy as np, opwright as ow
from opwright.tensors.storage import allocator_of

def memory():
    ow.synchronize()
    gc.collect()
    resident = int(open("/proc/self/statm").read().split()[1]) * mmap.PAGESIZE
    return np.array([resident, allocator_of(ow.device(None)).held_bytes, sys.getallocatedblocks()])

def growth(step, settling, count):
    for _ in range(40):  # the pages of a staging buffer become resident as copies go round it
        ow.tensor(np.ones(1 << 18, np.float32))
    for turn in range(settling):
        step(turn)
    before = memory()
    for turn in range(settling, settling + count):
        step(turn)
    print(json.dumps((memory() - before).tolist()))
"""
EAGER = """
x, fused = ow.ones((8, 16)), ow.compile(lambda x: ow.softmax(x @ x.T) + 1)
def step(turn):
    y = ow.tensor(np.full(16, turn, np.float32)) + x[turn % 2 * 4 :][:4] * 2
    if turn % 50 == 0:
        assert ow.sum(y).item() == 64 * (turn + 2) and fused(x).numpy()[0, 0] == 1.125
growth(step, 2000, int(sys.argv[1]) // 2)
"""
# Plans are kept up to a limit, which the first shapes reach. They are shuffled, so that later plans are no larger.
SHAPES = """
fused = ow.compile(lambda x: ow.softmax(x * 2) + 1)
shapes = np.random.default_rng(0).permutation([(rows, width) for rows in range(300, 500) for width in range(33, 47, 2)])
def step(turn):
    x = ow.tensor(np.ones(shapes[turn], np.float32))
    assert abs(ow.max(fused(x + x)).item() - 1 - 1 / x.shape[1]) < 1e-5
growth(step, 300, int(sys.argv[1]))
"""
DECODE = """
model, count = ow.models.load(sys.argv[2]), int(sys.argv[1])
def step(turn):
    answer = model.generate("hello", 250, 1.0, ignore_eos=True, seed=turn)
    assert "".join(answer) and len(answer.tokens) == 250
growth(step, 2, count // 250)
"""
# Where a device's memory is the host's, a limit on the process makes its driver's allocations really fail.
EXHAUSTION = """
import resource
x, fused, piece = ow.ones((64, 64)), ow.compile(lambda x: x @ x + 1), np.ones(16 << 20, np.float32)
fused(x).numpy()
time.sleep(0.5)
idle = -time.process_time() + (time.sleep(0.5) or time.process_time())
if x.device.kind in ("cpu", "software"):
    mapped = int(open("/proc/self/statm").read().split()[0]) * mmap.PAGESIZE
    resource.setrlimit(resource.RLIMIT_AS, (mapped + (300 << 20), -1))
held = []
try:
    while True:
        held.append(ow.tensor(piece))
except ow.Error as error:
    refused = isinstance(error, MemoryError) and len(held) > 0
held.clear()
print(json.dumps([idle, refused, fused(x).numpy().min().item(), ow.tensor(piece[: 12 << 20]).numpy().sum().item()]))
"""


def output(script, device, *arguments):
    command = [sys.executable, "-c", PRELUDE + script, *map(str, arguments)]
    result = subprocess.run(command, env=os.environ | {"OPWRIGHT_DEVICE": str(device)}, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    print(result.stdout)
    return json.loads(result.stdout)


def assert_flat(growth):
    resident, on_device, objects = growth
    assert resident < 4 << 20 and on_device < 1 << 20 and objects < 2000  # the allocator keeps a buffer of each size


RUNS = {"eager calls": (EAGER, 10_000, 100_000), "shapes": (SHAPES, 100, 1000), "decode steps": (DECODE, 1000, 10_000)}


@pytest.mark.parametrize("name", RUNS)
def test_memory_is_flat_on_the_cpu(tmp_path, name):
    script, count, _ = RUNS[name]
    assert_flat(output(script, "cpu", count, write_model(tmp_path)))


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_memory_is_flat_at_full_length(tmp_path, device, name):
    script, _, count = RUNS[name]
    assert_flat(output(script, device, count, write_model(tmp_path)))


def test_a_device_rests_when_idle_and_works_after_running_out_of_memory(device):
    idle, *outcome = output(EXHAUSTION, device)
    assert idle < 0.05, "seconds of processor time in half a second of sleep"
    assert outcome == [True, 65, 12 << 20]


def test_the_measure_notices_a_leak():
    with pytest.raises(AssertionError, match="4 << 20"):
        assert_flat(output("kept = []\ngrowth(lambda turn: kept.append(ow.tensor(np.ones(99))), 1, 9000)", "cpu"))
