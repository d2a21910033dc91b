"""First use of a device that is not on record, on a stand-in whose flaw is known."""

import json
import os
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import opwright as ow
from opwright import backends
from opwright.backends import calibration, fast_paths
from opwright.cli import main
from opwright.kernels import tuning
from opwright.tune import calibrate, probes
from opwright.tune.search import Search

if os.environ.get("CI") != "true":
    pytest.importorskip("cuda.bindings")

import doubtful_gpu

ALL = ["f16 instructions", "subgroups", "int8 dot products", "tensor cores"]


@pytest.fixture
def plug_in(monkeypatch, tmp_path):
    """Gives a new stand-in, as a new process would find it."""
    (tmp_path / "sitecustomize.py").write_text("import doubtful_gpu; doubtful_gpu.install()")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("OPWRIGHT_CACHE", str(tmp_path))
    monkeypatch.delenv("OPWRIGHT_CALIBRATE")
    monkeypatch.delenv("OPWRIGHT_DEVICE", raising=False)

    def plugged(flaw):
        monkeypatch.setenv("DOUBTFUL_GPU", flaw)
        return doubtful_gpu.install(monkeypatch.setattr)

    return plugged


@pytest.fixture
def in_this_process(monkeypatch):
    monkeypatch.setattr(calibration, "measured", lambda device: calibrate.calibrate(device, {}, lambda path: None))


def first_product(device):
    """The templates that a user's first product takes. It must be right."""
    probe = probes.quantized_matmul(48, 64, 512)
    operands = [operand(device) for operand in probe.operands]
    compiled = ow.compile(lambda x, w: ow.linear(x, w))
    assert probe.is_right(compiled(*operands).numpy())
    return [kernel.template for kernel in compiled.explain(*operands).kernels]


@pytest.mark.parametrize(
    ("flaw", "reason"),
    [("wrong", "its q4_k matmul of 17 rows is wrong"), ("crash", r"the driver ends the process \(Abort")],
)
def test_a_bad_tensor_core_path_is_caught_on_first_use_and_only_then(plug_in, monkeypatch, capsys, flaw, reason):
    with pytest.warns(UserWarning, match=f"cuda:0 does without tensor cores: {reason}"):
        assert "tile matmul" not in first_product(plug_in(flaw))
    monkeypatch.setattr(calibration, "measured", None)
    later = plug_in(flaw)
    assert fast_paths.offered(later.capabilities) == ALL[:-1]
    assert backends.default_device() is later
    assert main(["devices"]) == 0
    assert re.search(reason, capsys.readouterr().out)
    assert main(["check", "--device", "cuda", "--op", "relu", "--case", "0/float32/transposed$", "--jobs", "0"]) == 0
    assert re.search(reason, capsys.readouterr().err)


def test_without_calibration_the_wrong_path_would_be_taken(plug_in, monkeypatch):
    monkeypatch.setenv("OPWRIGHT_CALIBRATE", "0")
    with pytest.raises(AssertionError):
        first_product(plug_in("wrong"))


def test_a_slow_tensor_core_path_is_switched_off(plug_in, in_this_process):
    with pytest.warns(UserWarning, match="does without tensor cores: kernels take 3.0 times as long"):
        assert "tile matmul" not in first_product(plug_in("slow"))


@pytest.mark.filterwarnings("error")
def test_a_sound_gpu_keeps_every_path_and_is_the_default(plug_in, in_this_process):
    device = plug_in("none")
    assert backends.default_device() is device
    assert "tile matmul" in first_product(device)
    assert fast_paths.offered(device.capabilities) == ALL
    assert {"bytes", "matmul", "matvec", "tile matmul", "attention", "tile attention"} == set(device.calibration.rates)


@pytest.mark.parametrize(("flaw", "reason"), [("weak", "of the CPU's speed"), ("broken", "float32 matmul is wrong")])
def test_a_gpu_is_the_default_only_if_it_beats_the_cpu(plug_in, in_this_process, flaw, reason):
    device = plug_in(flaw)
    with pytest.warns(UserWarning, match=f"not chosen by default.*{reason}"):
        assert backends.default_device().name == "cpu"
    assert ow.device("cuda") is device


def test_a_path_that_hangs_is_given_up(plug_in, monkeypatch, tmp_path):
    device = plug_in("none")
    (tmp_path / "sitecustomize.py").write_text("import time; time.sleep(99)")
    monkeypatch.setattr(calibration, "_HUNG_SECONDS", 1)
    assert "the driver takes over 1 s" in calibration._run_worker(device, {})["ending"]


def test_a_device_that_cannot_be_measured_is_portable_and_tried_again(plug_in, tmp_path):
    device = plug_in("none")
    (tmp_path / "sitecustomize.py").write_text("")  # so the other process does not find it
    with pytest.warns(UserWarning, match="cannot be measured just now.*cuda:0"):
        assert fast_paths.offered(device.capabilities) == []
    assert calibration.known(device) is None
    assert backends.default_device().name == "cpu"


def test_a_calibration_that_is_stopped_is_no_verdict(plug_in):
    device = plug_in("stopped")
    with pytest.warns(UserWarning, match="cannot be measured just now: its process was stopped") as caught:
        assert device.capabilities.mma_shape is None
    assert calibration.known(device) is None and caught[0].filename == __file__


def test_wrong_shuffles_in_attention_cost_only_the_subgroups(plug_in, in_this_process, monkeypatch):
    device = plug_in("none")
    shuffle = doubtful_gpu.simulator._Threads.shuffle_xor

    def wrongly(self, value, active, x):
        return x if self.launch.kernel.name.startswith("attention") else shuffle(self, value, active, x)

    monkeypatch.setattr(doubtful_gpu.simulator._Threads, "shuffle_xor", wrongly)
    with pytest.warns(UserWarning, match="does without subgroups: its attention"):
        assert backends.default_device() is device
    assert fast_paths.offered(device.capabilities) == ["f16 instructions", "int8 dot products"]


@pytest.mark.parametrize(("factor", "stays"), [(1.05, False), (0.5, True)])
def test_slow_tensor_cores_stay_only_if_a_path_on_them_makes_up(plug_in, monkeypatch, factor, stays):
    device = plug_in("none")
    device.claimed = replace(device.claimed, mma_registers=True)

    def seconds(self, step):
        on_tensor_cores = 1.4 * factor**self.capabilities.mma_registers if doubtful_gpu.has_mma(step.function) else 1
        return 1e-12 + 1e-9 * on_tensor_cores * doubtful_gpu.is_product(step)

    monkeypatch.setattr(type(device), "seconds", seconds)
    assert ("tensor cores" not in calibrate.calibrate(device, {}, lambda path: None).off) == stays


def test_new_code_measures_a_fault_again_and_keeps_the_tilings(plug_in, monkeypatch):
    device = plug_in("none")
    calibration.store(device, calibration.Calibration(ALL, {"subgroups": "wrong"}, tuned={"QMATVEC_GPU_MAX_M": 4}))
    monkeypatch.setattr(calibration, "package_digest", lambda: "another")
    monkeypatch.setattr(calibration, "measured", lambda device: calibration.Calibration(ALL))
    assert device.calibration == calibration.Calibration(ALL, tuned={"QMATVEC_GPU_MAX_M": 4})


@pytest.mark.parametrize("damage", [lambda text: text[:-9], lambda text: "[]", lambda text: text.replace("subg", "x")])
def test_a_damaged_or_outdated_calibration_counts_as_none(plug_in, damage):
    device = plug_in("none")
    calibration.store(device, stored := calibration.Calibration(ALL, {"subgroups": "slow"}))
    assert calibration.known(device) == stored
    assert fast_paths.offered(device.capabilities) == ["f16 instructions", "int8 dot products"]
    path = calibration.path_of(device)
    path.write_text(damage(path.read_text()))
    assert calibration.known(device) is None


FORMAT_1 = """{"format": 1, "device": "cuda, Doubtful GPU (none), a driver", "calibration": {
"paths": ["f16 instructions", "subgroups", "int8 dot products", "tensor cores"], "off": {},
"rates": {"bytes": 2e11, "matmul": 1e12}, "speedup": 4.5, "fault": "", "basis": "measured",
"tuned": {"QMATVEC_GPU_TILES": [[1, [256, 2, 2]]], "FLASH_MMA_BLOCK_KEYS": [32, 64, 16], "QMATVEC_GPU_MAX_M": 4}}}"""


def test_what_tune_stored_in_format_1_still_applies(plug_in):
    path = calibration.path_of(device := plug_in("none"))
    path.parent.mkdir()
    path.write_text(FORMAT_1)
    assert fast_paths.offered(device.capabilities) == ALL
    assert tuning.for_device(device.capabilities, "QMATVEC_GPU_TILES") == {1: (256, 2, 2)}
    assert tuning.for_device(device.capabilities, "FLASH_MMA_BLOCK_KEYS") == (32, 64, 16)
    assert tuning.for_device(device.capabilities, "QMATVEC_GPU_MAX_M") == 4


def test_the_devices_of_the_records_are_not_measured_but_other_drivers_are(plug_in):
    device = plug_in("none")
    for path in (Path(__file__).parents[2] / "records").glob("*.json"):
        record = json.loads(path.read_text())
        vars(device).update({key: record[key] for key in ("backend", "kind", "driver")}, description=record["device"])
        assert calibration.known(device).basis == "on record"
        device.driver = re.sub(r"\d", "7", device.driver)
        assert device.kind == "cpu" or calibration.known(device) is None


def test_tune_keeps_a_faster_tiling_and_drops_a_wrong_one(plug_in, in_this_process, monkeypatch, capsys):
    """Workgroups of 64 threads are the fastest and wrong, and those of 128 are next."""
    device = plug_in("none")
    calibration.store(device, calibration.Calibration(ALL, {"tensor cores": "slow"}))
    monkeypatch.setattr(calibration, "measured", calibration.known)
    monkeypatch.setattr(type(device), "seconds", lambda self, step: step.header.group_size * 1e-6)
    run = doubtful_gpu.simulator._Launch.run

    def wrongly(launch):
        return None if launch.kernel.name.startswith("attention") and launch.kernel.group_size == 64 else run(launch)

    monkeypatch.setattr(doubtful_gpu.simulator._Launch, "run", wrongly)
    monkeypatch.setattr(probes, "attention", lambda *_, make=probes.attention: make(4, 2, 16, 32))
    assert main(["tune", "--device", "cuda", "--only", "attention"]) == 1
    assert "is wrong with {'FLASH_SIMT_GROUP_SIZE': 64}" in capsys.readouterr().out

    def threads():
        q = ow.tensor(np.zeros((4, 2, 32), np.float16), device=plug_in("none"))
        return ow.compile(lambda q: ow.attention(q, q, q))._launches(q)[0].group_size

    assert threads() == 128
    assert main(["tune", "--device", "cuda", "--reset"]) == 0
    calibration.store(device, calibration.Calibration(ALL))
    assert threads() == 256


def test_tune_measures_a_table_and_later_products_follow_it(plug_in, monkeypatch):
    """One tiling that Hopper's table lacks is by far the fastest here."""
    device = plug_in("none")
    device.calibration = calibration.Calibration(ALL, {"tensor cores": "slow"})
    monkeypatch.setattr(type(device), "seconds", lambda self, step: 1e-6 if step.header.group_size == 256 else 1e-3)
    search = Search(device, calibrate.Scale(64, 64, (64, 256)))
    (finding,) = search.findings(["matmul"])
    assert finding.gain > 100 and finding.tried >= 5 and not finding.wrong
    calibration.store(device, replace(device.calibration, tuned=search.tuned))
    x = ow.tensor(np.ones((64, 64), np.float32), device=plug_in("none"))
    assert [launch.group_size for launch in ow.compile(lambda x: x @ x)._launches(x)] == [256]


def test_tune_refuses_a_cpu(capsys):
    assert main(["tune", "--device", "cpu"]) == 2
    assert "only a GPU" in capsys.readouterr().err


def test_report_writes_facts_check_and_times(tmp_path, monkeypatch):
    monkeypatch.setattr(calibrate, "MEDIUM", doubtful_gpu.TINY)
    assert main(["report", "--device", "cpu", "--op", "relu", "--jobs", "0", "-o", str(tmp_path / "r.json")]) == 0
    report = json.loads((tmp_path / "r.json").read_text())
    assert report["format"] == 1 and report["device"]["capabilities"]["vector_lanes"] > 1
    assert report["check"]["counts"]["passed"] > 0
    assert len(report["bench"]) == 6 and all(row["is_right"] and row["seconds"] > 0 for row in report["bench"])
    assert "cpu" in [device["name"] for device in report["devices"]]
