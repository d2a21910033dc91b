"""Write the operator reference, and the table of back ends from the records that `opwright check --record` makes."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path

from opwright import backends
from opwright.check import records, support
from opwright.cli.display import save
from opwright.errors import ArgumentError, require

_REFERENCE = "operators.md"


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--check", action="store_true", help="write nothing, and fail if either page is out of date")
    add("--records", type=Path, default=Path("records"), metavar="FOLDER", help="default: %(default)s")
    where = f"the table, with the reference beside it as {_REFERENCE} (default: %(default)s)"
    add("--page", type=Path, default=Path("docs/ops.md"), metavar="FILE.md", help=where)
    add("--device", metavar="D", help="print the page for this back end alone, instead of writing it")
    add("--json", action="store_true", help="print the table as JSON, instead of writing the page")


def run(args: Namespace) -> int:
    found = records.read_all(args.records)
    reference = args.page.parent / _REFERENCE
    require(args.page != reference, f"--page cannot be named {_REFERENCE}, which is the reference")
    if args.check:
        require(args.device is None and not args.json, "--check judges whole pages: leave out --device and --json")
        return _check(found, args.page, reference)
    if args.device is not None:
        backend = args.device if args.device in backends.BACKENDS else backends.find_device(args.device).backend
        found = [record for record in found if record.facts["backend"] == backend]
    if args.json:
        runs = [record.facts for record in found]
        print(json.dumps({"format": records.FORMAT, "records": runs, "operators": support.matrix(found)}, indent=1))
    elif args.device is not None:
        print(support.page(found), end="")
    else:
        save("--page", args.page, support.page(found))
        save("--page", reference, support.reference())
        print(f"wrote {args.page} and {reference}")
    return 0


def _check(found: list[records.Record], page: Path, reference: Path) -> int:
    problems = [f"{page}: {problem}" for problem in support.problems(found, _read(page))]
    if not reference.exists() or _read(reference) != support.reference():
        problems.append(f"{reference}: the page differs from the definitions")
    lines = [f"{problem}; run opwright support" for problem in problems]
    print("\n".join(lines) or f"{page} agrees with the records, and {reference} with the definitions")
    return 1 if problems else 0


def _read(page: Path) -> str:
    try:
        return page.read_text(encoding="utf-8", errors="replace")
    except OSError as error:
        raise ArgumentError(f"--page: cannot read {str(page)!r}: {error.strerror}") from None
