"""Write a device's facts, its check and a short benchmark as one JSON file, to attach to a bug report.

It is saved after each part, so a driver that crashes still leaves one. Nothing is sent anywhere.
"""

import json
import platform
from argparse import ArgumentParser, Namespace
from importlib import metadata
from pathlib import Path
from typing import Any

import opwright as ow
from opwright import backends
from opwright.backends.device import Device
from opwright.check import session
from opwright.check.selection import Selection
from opwright.cli.check import operator_names, require_jobs
from opwright.cli.devices import about, facts, named_or_first, unusable
from opwright.cli.display import progress_bar, require_place, save
from opwright.tune.calibrate import scale_of
from opwright.tune.runs import Rig

FORMAT = 1
_PACKAGES = ("numpy", "llvmlite", "cuda-bindings", "vulkan", "pyopencl", "dpctl")
_TRIAL_SECONDS = 120


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", metavar="D", help="such as cpu or vulkan:0 (default: the first GPU, else the CPU)")
    add("--output", "-o", type=Path, default=Path("opwright-report.json"), metavar="FILE", help="default: %(default)s")
    add("--op", action="append", default=[], metavar="NAME", help="check only these, which is quicker (default: all)")
    add("--jobs", type=int, metavar="N", help="worker processes of the check (default: one a core, up to 8)")


def run(args: Namespace) -> int:
    require_place("--output", args.output)
    require_jobs(args.jobs)
    device = named_or_first(args.device)
    (job,) = session.jobs(device.name, None, operator_names(args.op), [], 0)
    report: dict[str, Any] = {"format": FORMAT, "opwright": ow.__version__}

    def add(**parts: object) -> None:
        report.update(parts)
        save("--output", args.output, json.dumps(report, indent=1) + "\n")

    problems, ruled_out = unusable()
    add(system=_system(), devices=list(map(about, backends.devices())), unavailable=problems, ruled_out=ruled_out)
    add(device=facts(device))
    with progress_bar(desc=device.name, unit=" trials") as progress:
        checked = session.run_job(job, Selection(), args.jobs, _TRIAL_SECONDS, progress)
    add(check=checked.to_json())
    print(f"{device}: {device.description} ({device.driver})", *device.calibration.notices(device), sep="\n")
    print(f"check: {checked.summary}", flush=True)
    add(bench=(rows := _timed(device)))
    for row in rows:
        print(f"{row['name']}: {row['seconds'] * 1e3:.3g} ms{'' if row['is_right'] else ', and WRONG'}")
    print(f"wrote {args.output}")
    return int(bool(checked.failures) or not all(row["is_right"] for row in rows))


def _timed(device: Device) -> list[dict[str, Any]]:
    """The probes of a calibration, whose sizes suit the device."""
    scale = scale_of(device)
    dense = map(scale.dense, ("float32", "float16"))
    chosen = [*dense, scale.prefill(), scale.decode(), scale.attention(), scale.conversions()]
    return [
        {"name": x.probe.name, "shapes": [y.shape for y in x.operands], "is_right": x.is_right, "seconds": x.seconds()}
        for x in Rig(device).runs(chosen, device.capabilities)
    ]


def _system() -> dict[str, Any]:
    installed = {each.name: each.version for each in metadata.distributions() if each.name in _PACKAGES}
    return {"platform": platform.platform(), "python": platform.python_version(), "packages": installed}
