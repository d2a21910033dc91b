"""List the usable devices, and say why a back end has none and what to install."""

import json
from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from typing import Any

from opwright import backends
from opwright.backends import calibration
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
    problems, ruled_out = ({}, []) if one else unusable()
    default = None if one or not devices else backends.default_device().name
    if args.json:
        report = {"format": 1, "default": default, "devices": list(map(facts, devices)), "unavailable": problems}
        print(json.dumps({**report, "ruled_out": ruled_out}, indent=2))
        return 0
    rows = [["device", "kind", "memory", "description", "driver"]]
    for device in devices:
        name = device.name + " (default)" * (device.name == default)
        rows.append([name, device.kind, f"{device.memory_bytes / 2**30:.1f} GiB", device.description, device.driver])
    modes = [[device.name, _mode_text(device)] for device in devices if device.float_mode]
    parts = [table(rows), table([["device", "float mode, as its driver claims"], *modes]) if modes else ""]
    if one:
        parts.append(table([[name, str(value)] for name, value in _capabilities(devices[0]).items()]))
    known = [(device, device.calibration if one else calibration.known(device)) for device in devices]
    parts.append("\n".join(text for device, found in known if found for text in found.notices(device)))
    parts.append("\n".join([*(f"{name} is unavailable: {problem}" for name, problem in problems.items()), *ruled_out]))
    print("\n\n".join(filter(None, parts)))
    return 0


def _mode_text(device: Device) -> str:
    return ", ".join(f"{name} {value}" for name, value in device.float_mode.items())


def named_or_first(name: str | None) -> Device:
    """Without a name it is the first GPU, even one that is too slow or faulty to be the default."""
    return backends.find_device(name or next(iter(backends.devices()), None))


def unusable() -> tuple[dict[str, str], list[str]]:
    """Why each back end has no device, if it has none, and a sentence on each card that the others rule out."""
    statuses = {name: backends.status(name) for name in backends.BACKENDS}
    ruled_out = [f"{name}: {text}" for name, status in statuses.items() for text in status.ruled_out]
    return {name: status.problem for name, status in statuses.items() if status.problem}, ruled_out


def about(device: Device) -> dict[str, Any]:
    """What is known without using it."""
    return {key: getattr(device, key) for key in ("name", "backend", "kind", "description", "driver", "memory_bytes")}


def facts(device: Device) -> dict[str, Any]:
    measured = {"capabilities": _capabilities(device), "calibration": asdict(device.calibration)}
    return {**about(device), "float_mode": device.float_mode or None, **measured}


def _capabilities(device: Device) -> dict[str, Any]:
    fields = asdict(device.capabilities)
    del fields["tuned"]  # the calibration has it
    return {_REPORTED_AS.get(name, name): value for name, value in fields.items()}
