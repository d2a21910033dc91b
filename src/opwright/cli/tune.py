"""Measure a GPU again, then search for the tilings that are fastest on it. Later processes use what it finds.

It takes a minute or more, in which the GPU should have no other work. A tiling is checked before it is timed.
"""

from argparse import ArgumentParser, Namespace
from dataclasses import replace

from opwright.backends import calibration, fast_paths
from opwright.cli.devices import named_or_first
from opwright.errors import require
from opwright.tune.search import SUBJECTS, Search


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", metavar="D", help="such as vulkan:0 (default: the first GPU)")
    add("--only", action="append", choices=SUBJECTS, help="repeatable: search for no others, and keep their tilings")
    add("--reset", action="store_true", help="forget all that was measured of the device")


def run(args: Namespace) -> int:
    device = named_or_first(args.device)
    require(device.kind != "cpu", f"only a GPU has tilings to search, and {device} is none: see opwright devices")
    path = calibration.path_of(device)
    if args.reset:
        path.unlink(missing_ok=True)
        print(f"{device} has its usual tilings again")
        return 0
    print(f"{device}: {device.description} ({device.driver})", flush=True)
    earlier = calibration.known(device)
    found = replace(calibration.measured(device), tuned=earlier.tuned if earlier and args.only else {})
    calibration.store(device, found)
    device.calibration = found
    used = fast_paths.offered(device.capabilities)
    print(f"fast paths: {', '.join(used) or 'none'}", *found.notices(device), sep="\n", flush=True)
    if found.fault:
        return 1
    search = Search(device)
    is_wrong = False
    for finding in search.findings(args.only or SUBJECTS):
        result = f"{finding.gain:.2f} times as fast" if finding.gain != 1 else "none is faster"
        print(f"{finding.subject}: {finding.tried} tried, {result}", *finding.wrong, sep="\n  ", flush=True)
        calibration.store(device, replace(found, tuned=search.tuned))
        is_wrong |= bool(finding.wrong)
    print(f"kept in {path}")
    return int(is_wrong)
