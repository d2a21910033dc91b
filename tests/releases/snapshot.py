"""Records a release, for test_promises.py to hold later code to. With that release's source first on the path:

python tests/releases/snapshot.py COMMIT
"""

import base64
import contextlib
import io
import json
import pickle
import sys
from pathlib import Path

import numpy as np

import opwright as ow
from opwright.check import records
from opwright.cli import main

HERE = Path(__file__).parent
#: Commands that print a JSON report. RECORDS stands for a folder of check records.
REPORTS = (
    "devices --json",
    "check --device cpu --op negative --jobs 0 --json",
    "support --records RECORDS --json",
    "ulp fabs --device cpu --dtype float16 --json",
)


def stored_objects():
    """What users pickle, by name."""
    ramp = np.arange(-32, 32, dtype=np.float32).reshape(2, 32)
    x = ow.tensor(ramp, device="cpu")
    blocks = np.random.default_rng(0).integers(0, 60, (3, 144), np.uint8)  # every f16 scale among these is finite
    return {
        "float32 view": x[::-1, 1:7:2].T,
        "bfloat16": x[0, :4].astype("bfloat16"),
        "bool with no axes": ow.tensor(True, device="cpu"),
        "empty int64": ow.zeros((0, 3), dtype="int64", device="cpu"),
        "q4_k": ow.from_blocks(blocks, "q4_k", (3, 256), device="cpu"),
        "float16 state": ow.State(x[:, :3].astype("float16")),
        "q8_0 state": ow.State(ow.quantize(x, "q8_0")),
        "dtype": x.dtype,
        "quantised dtype": ow.quantize(x, "q4_0").dtype,
        "device": x.device,
        "operator": ow.softmax,
        "compiled function": ow.compile(ow.negative, fallback=False),
    }


def contents(item):
    """What a stored object holds, as JSON."""
    if isinstance(item, ow.State):
        return {"state": contents(item.value)}
    if isinstance(item, ow.Tensor):
        elements = base64.b64encode(item.numpy().tobytes()).decode()
        return {"dtype": item.dtype.name, "shape": list(item.shape), "device": item.device.name, "elements": elements}
    return item(ow.tensor([0.0, 0.0], device="cpu")).numpy().tolist() if callable(item) else item.name


def report_fields(command, folder):
    """The path to each value of a command's JSON report."""
    with contextlib.redirect_stdout(io.StringIO()) as out:
        assert main([str(folder) if word == "RECORDS" else word for word in command.split()]) == 0
    report = json.loads(out.getvalue())
    if command.startswith("support"):
        report["operators"] = report["operators"]["negative"]
    return sorted(set(_paths(report, "")))


def _paths(item, path):
    if isinstance(item, dict):
        for key, value in item.items():
            yield from _paths(value, f"{path}.{key}")
    elif isinstance(item, list):
        for value in item:
            yield from _paths(value, f"{path}[]")
    else:
        yield path


def _write(path, entries):
    lines = [f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


def record(folder):
    from releases import surface

    (folder / "records").mkdir(parents=True, exist_ok=True)
    _write(folder / "surface.json", surface.describe())
    pickles = {
        name: {"pickle": base64.b64encode(pickle.dumps(item)).decode(), "holds": contents(item)}
        for name, item in stored_objects().items()
    }
    _write(folder / "pickles.json", pickles)
    written = records.write(ow.check.run("negative", "gather", device="cpu"), folder / "records")
    written.replace(written.with_name("cpu.json"))
    _write(folder / "reports.json", {command: report_fields(command, folder / "records") for command in REPORTS})


if __name__ == "__main__":
    sys.path.insert(0, str(HERE.parent))
    record(HERE / sys.argv[1])
