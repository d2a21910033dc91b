"""The table of operators by back end and dtype, from records of real runs."""

from collections.abc import Iterator
from typing import Any

from opwright.backends import BACKENDS
from opwright.check.fingerprint import fingerprint
from opwright.check.records import Record
from opwright.check.report import short_name
from opwright.check.support import ggml_rows
from opwright.check.support.markdown import listed, plain, table
from opwright.ops.definition import OPERATORS

_INTRODUCTION = """\
# Support

`opwright support` writes this page from the records of real runs of [`opwright check`](checking.md). The
[operator reference](operators.md) says what each operator does.

| Cell | Meaning |
|---|---|
| all | Every dtype in the row passed on each recorded device of that back end. |
| no f64 | The others passed. The device lacks that dtype. |
| **failed** f16 | A trial in that dtype failed on a recorded device. |
| stale | The operator's definition has changed since it was recorded. |
| - | No record has it. |

"ints" are the signed and unsigned integers of 8 to 64 bits.
"""


def built_in() -> list[str]:
    return sorted(name for name, operator in OPERATORS.items() if operator.__module__.startswith("opwright."))


def matrix(records: list[Record]) -> dict[str, dict[str, dict[str, str]]]:
    """For each operator, back end and dtype: "passed", "failed", "unsupported" or "stale"."""
    order = ("failed", "stale", "passed", "unsupported", "differs", "not run")
    rows: dict[str, dict[str, dict[str, str]]] = {}
    for name in built_in():
        row = rows.setdefault(name, {})
        current = fingerprint(OPERATORS[name])
        for record in records:
            if entry := record.entries.get(name):
                cell = row.setdefault(record.facts["backend"], {})
                for dtype, recorded in entry.cells.items():
                    status = recorded if entry.definition == current else "stale"
                    cell[dtype] = min(status, cell.get(dtype, status), key=order.index)
    return rows


def page(records: list[Record]) -> str:
    backends = sorted(BACKENDS, key=lambda name: name != "cpu")
    rows = [["Operator", "Dtypes", *backends]]
    for name, row in matrix(records).items():
        own = map(short_name, OPERATORS[name].definition.dtypes)
        dtypes = list(dict.fromkeys([*own, *(dtype for cell in row.values() for dtype in cell)]))
        rows.append([f"`{name}`", listed(dtypes), *(_cell(row.get(backend, {}), dtypes) for backend in backends)])
    runs = [["Back end", "Device", "Driver", "opwright", "Run"], *(_run(record.facts) for record in records)]
    return "\n".join([_INTRODUCTION, table(rows), "## Records\n", table(runs), _ggml()])


def _ggml() -> str:
    served = ggml_rows.serving(built_in())
    rows = [[row, ", ".join(f"`{name}`" for name in names) or "-"] for row, names in served.items()]
    count = f"Of the {len(served)} rows of ggml's operator table, {sum(map(bool, served.values()))} are served."
    count += " Each of the others belongs to one model, or is one mode of another row."
    return "\n".join(["## ggml's operators\n", f"{count}\n", table([["Row", "Served by"], *rows])])


def problems(records: list[Record], written: str) -> Iterator[str]:
    """Why a page that was written earlier will not do."""
    if missing := [name for name in built_in() if f"\n| `{name}` |" not in written]:
        yield f"the page has no row for {', '.join(missing)}"
    elif written != page(records):
        yield "the page differs from the records"


def _run(facts: dict[str, Any]) -> list[str]:
    run = f"{facts['extent']}, seed {facts['seed']}, {facts['trials']:,} trials"
    return [plain(text) for text in (facts["backend"], facts["device"], facts["driver"], facts["opwright"], run)]


def _cell(cell: dict[str, str], dtypes: list[str]) -> str:
    if not cell or "stale" in cell.values():
        return "stale" if cell else "-"
    notes = []
    for status, word in (("failed", "**failed**"), ("unsupported", "no"), ("not run", "not run in")):
        if names := [dtype for dtype in dtypes if cell.get(dtype, "not run") == status]:
            notes.append(f"{word} {listed(names)}")
    return "; ".join(notes) or "all"
