"""A run as the command line describes it, which any process can set up from the description."""

import importlib.util
import sys
import traceback
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from opwright.backends import find_device
from opwright.check.on_device import OnDevice
from opwright.check.runner import Examiner
from opwright.check.selection import find_operators
from opwright.check.subject import Subject
from opwright.errors import ArgumentError, require
from opwright.ops.definition import OPERATORS


@dataclass(frozen=True)
class Job:
    seed: int
    operators: tuple[str, ...]
    #: The name of a device, or else what `--against` was given.
    device: str | None = None
    against: str | None = None
    files: tuple[Path, ...] = ()

    def subject(self) -> Subject:
        if self.against is None:
            return OnDevice(find_device(self.device))
        from opwright.check.peers import find_peer

        return find_peer(self.against)

    def examiner(self) -> Examiner:
        for path in self.files:
            load_operators(path)
        return Examiner(self.subject(), find_operators(self.operators), self.seed)


@cache
def load_operators(path: Path) -> tuple[str, ...]:
    """Run a user's file as a module. Returns the names of the operators that it defined."""
    require(path.is_file(), f"--load: there is no file {str(path)!r}")
    name = path.stem if path.stem not in sys.modules else f"{path.stem}_loaded"
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise ArgumentError(f"--load takes a file that ends in .py, not {str(path)!r}")
    before, sys.modules[name] = dict(OPERATORS), importlib.util.module_from_spec(spec)
    sys.path.append(str(path.resolve().parent))  # for the modules beside it
    try:
        spec.loader.exec_module(sys.modules[name])
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == spec.origin]
        line = f", line {frames[-1].lineno}" if frames else ""
        raise ArgumentError(f"--load: {path}{line}: {type(error).__name__}: {error}") from None
    defined = tuple(name for name, operator in OPERATORS.items() if before.get(name) is not operator)
    require(defined, f"--load: {path} defines no operator with @ow.op")
    return defined
