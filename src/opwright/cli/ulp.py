"""Measure the worst error of each math function on a device, in ULPs."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path

from opwright.check import ulp
from opwright.check.ulp import STATUSES, Report, Result
from opwright.cli.display import progress_bar, require_place, save, table
from opwright.errors import require

_VARYING = """\
Some of this API's limits depend on the input. One that is absolute, or inherited from a formula, allows a vast number
of ULPs where the result is near zero. "passed" says only that the limit is met."""


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("functions", nargs="*", metavar="FUNCTION", help="such as exp or fdim (default: all)")
    parser.add_argument("--dtype", help="float16, bfloat16 or float32 (default: all three)")
    parser.add_argument("--device", help="such as cpu or vulkan:0 (default: the fastest)")
    parser.add_argument("--full", action="store_true", help="try every float32, and every pair of halves")
    parser.add_argument("--native", action="store_true", help="judge the device's built-ins by its API's limits")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="for the random operands (default: 0)")
    parser.add_argument(
        "--plot", nargs="?", const=Path("ulp.svg"), type=Path, metavar="FILE.svg", help="draw error against input"
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def run(args: Namespace) -> int:
    if args.plot:
        require(args.plot.suffix.lower() == ".svg", f"--plot takes a file that ends in .svg, not {str(args.plot)!r}")
        require_place("--plot", args.plot)
    with progress_bar(unit="", unit_scale=True) as show:

        def progress(label: str, done: int, total: int) -> None:
            show(done, total, label)

        dtypes = [] if args.dtype is None else [args.dtype]
        options = {"full": args.full, "native": args.native, "seed": args.seed}
        report = ulp.sweep(args.functions, dtypes, args.device, progress=progress, **options)
    print(json.dumps(report.to_json(), indent=2) if args.json else _text(report))
    if args.plot:
        save("--plot", args.plot, ulp.plot(report))
    return 0 if report.passed else 1


def _text(report: Report) -> str:
    whose = "The built-in functions of" if report.native else "opwright's functions on"
    modes = [["arithmetic", "rounding", "claimed", "subnormals", "claimed", ""]]
    for probe in report.probes:
        pairs = [mode or "nothing" for pair in zip(probe.found, probe.claimed) for mode in pair]
        modes.append([probe.dtype, *pairs, "FAILED: contradicts its claim" if probe.contradicts else ""])
    rows = [["function", "dtype", "ULP", "limit", "inputs", "status", "worst input"]]
    rows += [_row(result) for result in report.results if result.tested]
    parts = [f"{whose} {report.device}: {report.description} ({report.driver})", table(modes), table(rows)]
    if any(result.limit and result.limit.varying for result in report.results):
        parts.append(_VARYING)
    parts.append("\n".join(_failure(result) for result in report.results if result.failures))
    parts.append(", ".join(f"{report.count(status)} {status}" for status in STATUSES))
    return "\n\n".join(filter(None, parts))


def _dtype(result: Result) -> str:
    return result.dtype + (f" x{result.width}" if result.width > 1 else "")


def _numbers(numbers: tuple[float, ...]) -> str:
    return ", ".join(f"{number:.10g}" for number in numbers)


def _row(result: Result) -> list[str]:
    inputs = f"{'all ' * result.exhaustive}{result.tested:,}"
    error = f"{result.error:.2f}" if result.error < 1e6 else f"{result.error:.2e}"
    status = "FAILED" if result.failures else result.status
    worst = _numbers(result.worst.operands) if result.worst else ""
    return [result.function, _dtype(result), error, result.limit_text, inputs, status, worst]


def _failure(result: Result) -> str:
    assert result.worst
    worst = result.worst
    return (
        f"{result.function}({_numbers(worst.operands)}) in {_dtype(result)}, bits {' '.join(worst.bits)}: "
        f"got {_numbers(worst.results)}, expected {_numbers(worst.references)} ({result.failures:,} wrong in all)"
    )
