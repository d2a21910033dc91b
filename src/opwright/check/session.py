"""Turns the command line's words into runs."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from opwright import backends
from opwright.check.job import Job, load_operators
from opwright.check.report import Report
from opwright.check.runner import Progress, run_trials
from opwright.check.selection import Selection, find_operators
from opwright.check.workers import Workers
from opwright.errors import require
from opwright.system.processors import usable_cores

#: Each worker holds a driver and its compiler in memory.
_MOST_WORKERS = 8


def jobs(device: str | None, against: str | None, names: Sequence[str], files: Sequence[Path], seed: int) -> list[Job]:
    """One for each device. Without names, they check the operators of the files, or else all."""
    loaded = [name for path in files for name in load_operators(path)]
    operators = tuple(find_operators(names or loaded))
    if against is not None:
        require(device in (None, "cpu"), f"--against runs the other library on the CPU, not on {device!r}")
        return [Job(seed, operators, None, against, tuple(files))]
    wanted = [None] if device is None else [name.strip() for name in device.split(",")]
    devices = backends.devices() if device == "all" else list(dict.fromkeys(map(backends.find_device, wanted)))
    return [Job(seed, operators, each.name, None, tuple(files)) for each in devices]


def run_job(job: Job, selection: Selection, workers: int | None, timeout: float, progress: Progress) -> Report:
    examiner = job.examiner()
    command = ["opwright", "check", *(("--device", job.device) if job.device else ("--against", job.against or ""))]
    command += [word for path in job.files for word in ("--load", str(path))]
    report = Report(*examiner.subject.about(), job.seed, selection.extent, tuple(command))
    count = min(usable_cores(), _MOST_WORKERS) if workers is None else workers
    if count == 0:
        report.outcomes = run_trials(examiner, examiner.operators, selection, progress)
        return report
    with closing(Workers(job, count, timeout)) as workforce:
        report.outcomes = run_trials(workforce, examiner.operators, selection, progress)
    return report
