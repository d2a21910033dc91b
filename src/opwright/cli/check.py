"""Judge every operator against its float64 reference, element by element, on a device or in another library."""

import json
import sys
from argparse import ArgumentParser, Namespace
from collections import Counter
from pathlib import Path

from opwright.backends import find_device
from opwright.check import session
from opwright.check.report import FORMAT, STATUSES, Report
from opwright.check.selection import Selection
from opwright.cli.display import progress_bar, require_place, save, table
from opwright.errors import require

#: Failures of one operator that are shown in full. The files that a run writes hold them all.
_MOST_SHOWN = 2


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", metavar="D", help="such as cpu or vulkan:0, several with commas, or all (default: the fastest)")
    add("--op", action="append", default=[], metavar="NAME", help="an operator, or several with commas (default: all)")
    add("--case", metavar="REGEX", help="run the trials of the whole product whose names match")
    add("--seed", type=int, default=0, metavar="N", help="picks the sample and the values (default: 0)")
    add("--full", action="store_true", help="run the whole product instead of a sample")
    add("--jobs", type=int, metavar="N", help="worker processes, or 0 for none (default: one a core, up to 8)")
    add("--timeout", type=float, default=120, metavar="S", help="seconds until a trial has hung (default: 120)")
    add("--load", action="append", default=[], type=Path, metavar="FILE.py", help="check this file's operators")
    add("--against", metavar="LIBRARY", help="check another library instead: torch, or ggml=PATH_TO_LIBGGML")
    add("--json", action="store_true", help="print the report as JSON")
    add("--junit", type=Path, metavar="FILE.xml", help="write the report as JUnit XML")
    add("--html", type=Path, metavar="FILE.html", help="write one page with the matrix and the error plots")
    add("--record", type=Path, metavar="FOLDER", help="write each device's record there, for opwright support")


def run(args: Namespace) -> int:
    _require_sensible(args)
    selection = Selection(args.seed, args.full, args.case, foreign=args.against is not None)
    reports: list[Report] = []
    for job in session.jobs(args.device, args.against, operator_names(args.op), args.load, args.seed):
        notices = _notices(job.device)
        with progress_bar(desc=job.device or args.against, unit=" trials") as progress:
            report = session.run_job(job, selection, args.jobs, args.timeout, progress)
        if args.record:
            from opwright.check import records

            print(f"recorded in {records.write(report, args.record)}", file=sys.stderr)
        if not args.json:
            print("\n" * bool(reports) + _text(report), flush=True)
        sys.stderr.writelines(f"{notice}\n" for notice in notices)
        reports.append(report)
    _write(args, reports)
    if any(report.failures for report in reports):
        return 1
    for report in reports:
        require(report.tested, f"nothing was tested on {report.subject}: {_why_nothing(report, args.case)}")
    return 0


def _notices(name: str | None) -> list[str]:
    """A path that is switched off is not judged, so a pass says nothing of it."""
    if name is None or not (device := find_device(name)).calibration.off:
        return []
    return [*device.calibration.notices(device), "With OPWRIGHT_CALIBRATE=0 the check judges those paths too."]


def operator_names(options: list[str]) -> list[str]:
    """Each `--op` may name several, with commas."""
    return [name.strip() for names in options for name in names.split(",")]


def require_jobs(jobs: int | None) -> None:
    require(jobs is None or 0 <= jobs <= 256, f"--jobs must be from 0 to 256, not {jobs}")


def _require_sensible(args: Namespace) -> None:
    require_jobs(args.jobs)
    require(args.timeout > 0, f"--timeout must be positive, not {args.timeout:g}")
    for option, path in (("--junit", args.junit), ("--html", args.html)):
        if path is not None:
            require_place(option, path)
    if args.record:
        partial = args.op or args.load or args.case is not None or args.against is not None
        require(not partial, "--record needs every operator on a device: leave out --op, --case, --load and --against")
        from opwright.check import records

        records.make_folder(args.record)


def _write(args: Namespace, reports: list[Report]) -> None:
    if args.junit:
        from opwright.check.junit import junit

        save("--junit", args.junit, junit(reports))
    if args.html:
        from opwright.check.page import page

        save("--html", args.html, page(reports))
    if args.json:
        print(json.dumps({"format": FORMAT, "runs": [report.to_json() for report in reports]}, indent=1))


def _why_nothing(report: Report, pattern: str | None) -> str:
    if report.outcomes:
        return report.outcomes[0].message
    return "there are no cases" if pattern is None else f"no trial that applies matches --case {pattern!r}"


def _text(report: Report) -> str:
    statuses = [status for status in STATUSES if status != "differs" or report.count(status)]
    rows = [["operator", *statuses, "error / bound"]]
    lacking = []
    notes: list[str] = []
    for name, outcomes in report.by_operator().items():
        counts = Counter(outcome.status for outcome in outcomes)
        if counts["not run"] == len(outcomes):
            lacking.append(name)
            continue
        share = "FAILED" if counts["failed"] else f"{max(outcome.share for outcome in outcomes):.2f}"
        rows.append([name, *(str(counts[status] or "-") for status in statuses), share])
        failures = sorted((x for x in outcomes if x.status == "failed"), key=lambda outcome: not outcome.shrunk)
        notes += map(report.failure_text, failures[:_MOST_SHOWN])
        if rest := [outcome.trial.name for outcome in failures[_MOST_SHOWN:]]:
            notes.append(f"FAILED {len(rest)} more: {', '.join(rest[:6])}{', ...' * (len(rest) > 6)}")
    differences = dict.fromkeys(f"  {x.trial.operator}: {x.message}" for x in report.outcomes if x.status == "differs")
    parts = [f"{report.subject}: {report.description} ({report.driver})", table(rows) if rows[1:] else ""]
    parts.append(f"Not run, for want of an adapter: {', '.join(lacking)}" if lacking else "")
    parts.append("\n".join(["Differences of definition, which are not faults:", *differences]) if differences else "")
    return "\n\n".join(filter(None, [*parts, *notes, f"{report.summary} ({report.extent}, seed {report.seed})"]))
