"""List the usable devices, and say why a back end has none and what to install."""

import json
from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from typing import Any

from opwright import backends
from opwright.backends.device import Device
from opwright.cli.display import table

#: The report's field names are released, and these differ from the record's.
_REPORTED_AS = {"compute_units": "processors", "mma_shape": "tile", "wgmma": "panels"}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--device", help="show this one alone, with its capabilities")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def run(args: Namespace) -> int:
    one = args.device is not None
    devices = [backends.find_device(args.device)] if one else backends.devices()
    problems = {name: backends.status(name).problem for name in (() if one else backends.BACKENDS)}
    problems = {name: problem for name, problem in problems.items() if problem}
    default = None if one or not devices else backends.default_device().name
    if args.json:
        report = {"format": 1, "default": default, "devices": list(map(_facts, devices)), "unavailable": problems}
        print(json.dumps(report, indent=2))
        return 0
    rows = [["device", "kind", "memory", "description", "driver"]]
    for device in devices:
        name = device.name + " (default)" * (device.name == default)
        rows.append([name, device.kind, f"{device.memory_bytes / 2**30:.1f} GiB", device.description, device.driver])
    modes = [[device.name, _mode_text(device)] for device in devices if device.float_mode]
    parts = [table(rows), table([["device", "float mode, as its driver claims"], *modes]) if modes else ""]
    if one:
        parts.append(table([[name, str(value)] for name, value in _capabilities(devices[0]).items()]))
    parts.append("\n".join(f"{name} is unavailable: {problem}" for name, problem in problems.items()))
    print("\n\n".join(filter(None, parts)))
    return 0


def _mode_text(device: Device) -> str:
    return ", ".join(f"{name} {value}" for name, value in device.float_mode.items())


def _facts(device: Device) -> dict[str, Any]:
    facts = {key: getattr(device, key) for key in ("name", "backend", "kind", "description", "driver", "memory_bytes")}
    return {**facts, "float_mode": device.float_mode or None, "capabilities": _capabilities(device)}


def _capabilities(device: Device) -> dict[str, Any]:
    return {_REPORTED_AS.get(name, name): value for name, value in asdict(device.capabilities).items()}
