"""What one device computed in one run, as a small JSON file with a line for each operator."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import opwright
from opwright.backends import find_device
from opwright.check.fingerprint import fingerprint
from opwright.check.report import STATUSES, Report, Status, cells, short_name, sorted_dtypes
from opwright.errors import ArgumentError, require
from opwright.ops.definition import OPERATORS

FORMAT = 1
_FACTS: dict[str, type] = dict.fromkeys(("opwright", "backend", "kind", "device", "driver", "extent"), str)
_FACTS |= {"seed": int, "trials": int}


@dataclass(frozen=True)
class Entry:
    #: The operator's fingerprint when it ran.
    definition: str
    #: By the short name of each dtype.
    cells: dict[str, Status]


@dataclass(frozen=True)
class Record:
    name: str
    facts: dict[str, Any]
    entries: dict[str, Entry]


def _cells(report: Report) -> dict[str, dict[str, Status]]:
    found = {name: cells(outcomes) for name, outcomes in report.by_operator().items()}
    return {name: {short_name(dtype): row[dtype] for dtype in sorted_dtypes(row)} for name, row in found.items()}


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ArgumentError(f"--record: cannot make the folder {str(folder)!r}: {error.strerror}") from None


def write(report: Report, folder: Path) -> Path:
    """It replaces an earlier record of the same device and back end."""
    device = find_device(report.subject)
    facts = {"format": FORMAT, "opwright": opwright.__version__, "backend": device.backend, "kind": device.kind}
    facts |= {"device": device.description, "driver": device.driver, "extent": report.extent, "seed": report.seed}
    lines = [f"{json.dumps(key)}: {json.dumps(value)}," for key, value in {**facts, "trials": report.tested}.items()]
    rows = []
    for name, row in _cells(report).items():
        lists: dict[str, str] = {
            status: " ".join(dtype for dtype in row if row[dtype] == status) for status in STATUSES
        }
        entry = {"definition": fingerprint(OPERATORS[name]), **{key: text for key, text in lists.items() if text}}
        rows.append(f"{json.dumps(name)}: {json.dumps(entry)}")
    words = re.findall(r"[a-z0-9]+", re.sub(r"\(.*?\)|@.*", " ", device.description.lower()))
    path = folder / f"{'-'.join([device.backend, *words[:6]])}.json"
    text = "\n".join(["{", *lines, '"operators": {', ",\n".join(rows), "}}", ""])
    try:
        path.write_text(text, encoding="utf-8", newline="\n")
    except OSError as error:
        raise ArgumentError(f"--record: cannot write {str(path)!r}: {error.strerror}") from None
    return path


def read_all(folder: Path) -> list[Record]:
    require(folder.is_dir(), f"there is no folder of records at {str(folder)!r}: make one with opwright check --record")
    records = [_read(path) for path in sorted(folder.glob("*.json"))]
    require(records, f"there are no records in {str(folder)!r}: make one with opwright check --record")
    return records


def _read(path: Path) -> Record:
    try:
        stored = json.loads(path.read_text(encoding="utf-8"))
        if stored["format"] != FORMAT:
            raise ValueError(f"its format is {stored['format']!r}, and this opwright reads {FORMAT}")
        for key, kind in _FACTS.items():
            if not isinstance(stored[key], kind):
                raise ValueError(f"its {key} is {stored[key]!r}")
        entries = {
            name: Entry(row["definition"], {x: status for status in STATUSES for x in row.get(status, "").split()})
            for name, row in stored["operators"].items()
        }
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ArgumentError(f"{str(path)!r} is not a usable record: {problem}") from None
    return Record(path.stem, {key: stored[key] for key in _FACTS}, entries)


def contradictions(report: Report, records: list[Record]) -> Iterator[str]:
    """Where a run disagrees with a record of its back end and kind of device, about an operator that is unchanged."""
    device = find_device(report.subject)
    alike = [x for x in records if (x.facts["backend"], x.facts["kind"]) == (device.backend, device.kind)]
    for name, row in _cells(report).items():
        for record in alike:
            entry = record.entries.get(name)
            if entry is None or entry.definition != fingerprint(OPERATORS[name]):
                continue
            for dtype, status in row.items():
                if entry.cells.get(dtype, status) != status:
                    yield f"{name} {dtype}: {status} on {device}, but {entry.cells[dtype]} in the record {record.name}"
