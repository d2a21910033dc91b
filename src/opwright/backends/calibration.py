"""What has been measured of a device: which fast paths to leave off, how fast it is, and its own tilings.

A driver's claims only name candidates. On first use of a device and driver that the project has no record of,
`tune/calibrate.py` checks and times them, and the result is stored. That runs in a process of its own, since a
driver may crash or hang on the very path that is in doubt.
"""

import hashlib
import json
import os
import re
import sys
import tempfile
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from subprocess import DEVNULL, Popen, TimeoutExpired
from typing import Any

from opwright.backends import fast_paths
from opwright.backends.cache_files import cache_folder, package_digest, write_whole
from opwright.backends.device import Device
from opwright.errors import DeviceError, warn
from opwright.ir import Capabilities

FORMAT = 1
#: "back end, description, driver" of those on which the whole check has passed with every fast path.
_ON_RECORD = (
    r"cuda, NVIDIA H[12]00.*, CUDA 13\.0, NVRTC (12\.9|13\.\d+)",
    r"(vulkan|opencl), NVIDIA H[12]00.*, .*NVIDIA.* 580\..*",
    r"vulkan, llvmpipe.*, .*Mesa 22\.3\..*",
    r"(opencl|sycl), .*, Intel\(R\) OpenCL 2026\..*",
    r"opencl, pthread-.*, Portable Computing Language 3\.1\b.*",
)
#: A path takes a second or two. One that takes this long has hung, or compiles too slowly to be of use.
_HUNG_SECONDS = 30
#: What is tried before any fast path.
PORTABLE = "portable kernels"


@dataclass(frozen=True)
class Calibration:
    #: The fast paths that the driver offered.
    paths: list[str]
    #: Those that are switched off, each with the reason.
    off: dict[str, str] = field(default_factory=dict)
    #: As in `kernels/tuning/rates.py`, if they were measured.
    rates: dict[str, float] = field(default_factory=dict)
    #: How many times as fast as the CPU it is, if that was measured.
    speedup: float | None = None
    #: Why it is not to be trusted even without its fast paths, if it is not.
    fault: str = ""
    #: What `opwright tune` found, by the name of the table that it replaces. A table's rows are lists.
    tuned: dict[str, Any] = field(default_factory=dict)
    #: "measured", "on record", or "assumed" if neither.
    basis: str = "measured"

    @staticmethod
    def faulty(paths: list[str], fault: str) -> "Calibration":
        return Calibration(paths, dict.fromkeys(paths, fault), fault=fault)

    def applied(self, claimed: Capabilities) -> Capabilities:
        tuned = {name: _tuples(value) for name, value in self.tuned.items()}
        return replace(fast_paths.without(claimed, self.off), tuned=tuned)

    @property
    def beats_the_cpu(self) -> bool:
        return not self.fault and (self.speedup is None or self.speedup > 1)

    def notices(self, device: Device) -> list[str]:
        """What its user should know."""
        if self.fault:
            return [f"{device} is not chosen by default, and has no fast paths: {self.fault}"]
        found = [f"{device} does without {path}: {reason}" for path, reason in self.off.items()]
        if not self.beats_the_cpu:
            found.append(f"{device} is not chosen by default: it has {self.speedup:.0%} of the CPU's speed")
        return found


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list | tuple) else value


def _identity(device: Device) -> str:
    return f"{device.backend}, {device.description}, {device.driver}"


def path_of(device: Device) -> Path:
    return cache_folder() / "devices" / f"{hashlib.sha256(_identity(device).encode()).hexdigest()[:32]}.json"


def calibration_of(device: Device) -> Calibration:
    return known(device) or _on_first_use(device, fast_paths.offered(device.claimed))


def known(device: Device) -> Calibration | None:
    """The stored one, else that of a device on record. OPWRIGHT_CALIBRATE=0 takes any driver at its word."""
    if device.kind == "cpu":  # it has no driver
        return Calibration([], basis="on record")
    paths = fast_paths.offered(device.claimed)
    trusts = os.environ.get("OPWRIGHT_CALIBRATE") == "0"
    stored, is_current = (Calibration(paths), False) if trusts else _stored(device, paths)
    if is_current:
        return stored
    if any(re.fullmatch(pattern, _identity(device)) for pattern in _ON_RECORD):
        return Calibration(paths, tuned=stored.tuned, basis="on record")
    return Calibration(paths, basis="assumed") if trusts else None


def _stored(device: Device, paths: list[str]) -> tuple[Calibration, bool]:
    """What is stored, and whether more than its tilings still holds.

    It does not if the device now offers other paths, or if other code found a fault, which may have been that code's.
    """
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        record = json.loads(path_of(device).read_bytes())
        found = Calibration(**record["calibration"])
        if record["format"] == FORMAT and min(found.rates.values(), default=1) > 0:
            is_outdated = bool(found.off or found.fault) and record["code"] != package_digest()
            return found, found.paths == paths and not is_outdated
    return Calibration(paths), False


def store(device: Device, calibration: Calibration) -> None:
    path = path_of(device)
    path.parent.mkdir(parents=True, exist_ok=True)
    record = {"format": FORMAT, "device": _identity(device), "code": package_digest()}
    write_whole(path, json.dumps({**record, "calibration": asdict(calibration)}).encode())


def _on_first_use(device: Device, paths: list[str]) -> Calibration:
    """Of several processes one measures, and the others wait for it."""
    from filelock import FileLock

    with ExitStack() as stack:
        with suppress(OSError):  # a cache that cannot be written costs only time
            stack.enter_context(FileLock(path_of(device).with_suffix(".lock")))
        stored, is_current = _stored(device, paths)
        if is_current:
            return stored
        try:
            found = replace(measured(device), tuned=stored.tuned)
        except (DeviceError, OSError) as error:  # which may pass, so it is not stored
            found = replace(Calibration.faulty(paths, f"it cannot be measured just now: {error}"), basis="assumed")
        else:
            with suppress(OSError):
                store(device, found)
    for notice in found.notices(device):
        warn(f"{notice} (`opwright tune` measures it again)")
    return found


def measured(device: Device) -> Calibration:
    """Measure it now. A path that ends the measuring process is switched off, and another process starts afresh."""
    paths = fast_paths.offered(device.claimed)
    off: dict[str, str] = {}
    while True:
        match _run_worker(device, off):
            case {"calibration": found}:
                return Calibration(**found)
            case {"trying": path, "ending": ending} if path in paths and path not in off:
                off[path] = ending
            case {"trying": path, "ending": ending} if path == PORTABLE:
                return Calibration.faulty(paths, f"with portable kernels, {ending}")
            case message:
                raise DeviceError(message["ending"])


def _run_worker(device: Device, off: dict[str, str]) -> dict[str, Any]:
    """Its last message, with how it ended."""
    with tempfile.TemporaryDirectory() as folder:
        messages = Path(folder, "message.json")  # not its output, where drivers write too
        messages.write_bytes(b"{}")
        command = [sys.executable, "-P", "-m", "opwright.tune.worker", device.name, json.dumps(off), str(messages)]
        environment = {**os.environ, "OPWRIGHT_CALIBRATE": "0", "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        with Popen(command, stdin=DEVNULL, stdout=DEVNULL, stderr=DEVNULL, env=environment) as worker:
            try:
                ending = _awaited(worker, messages)
            finally:
                worker.kill()
        return {"ending": ending, **json.loads(messages.read_bytes())}


def _awaited(worker: Popen[bytes], messages: Path) -> str:
    """Wait until it ends, or has been silent for too long."""
    from opwright.system import children

    silent = written = 0
    while silent < _HUNG_SECONDS:  # counted, since a clock would also run while a laptop sleeps
        with suppress(TimeoutExpired):
            if children.was_stopped(status := worker.wait(1)):
                raise DeviceError(f"its process was stopped ({children.ending(status)})")
            return f"the driver ends the process ({children.ending(status)})"
        before, written = written, messages.stat().st_mtime_ns
        silent = silent + 1 if written == before else 0
    return f"the driver takes over {_HUNG_SECONDS} s on a few kernels"
