"""Time a device's ceilings, then operators and models, in turn with each peer that is installed.

With neither --op nor --model it times all the operators. Each result is checked before it is timed.
--sweep looks for cliffs instead: it draws shapes, dtypes, layouts and options at random, and lists the worst.
"""

import json
import sys
from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from pathlib import Path

import opwright as ow
from opwright import bench
from opwright.bench import OURS, Row, Settings, sweep
from opwright.bench.configs import MIXES, SHAPES
from opwright.bench.sweep import Sweep
from opwright.cli.display import table
from opwright.errors import require

_COLUMNS = "  {:<14}  {:>9}  {:>6}  {:>14}  {:>17}  {:>15}  {:>15}"
_HEADING = _COLUMNS.format("", "median", "spread", "tokens", "rate", "of the ceiling", "opwright is")
#: How many of a sweep's rows are listed again at its end.
_WORST_ROWS = 15


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    others = [name for name in bench.NAMES if name == "copy" or name not in ow.ops.NAMES]
    add("--device", action="append", help="repeatable (default: the fastest)")
    add("--op", action="append", default=[], metavar="NAME", help=f"repeatable: an operator, or {', '.join(others)}")
    add(
        "--model",
        action="append",
        default=[],
        help="repeatable: a GGUF file, a safetensors folder, a hub id, or SHAPE:TYPE for random weights, where SHAPE "
        f"is one of {', '.join(SHAPES)} and TYPE one of {', '.join(MIXES)}",
    )
    add(
        "--depth", action="append", type=int, metavar="N", help="repeatable: tokens already in the context (default: 0)"
    )
    add("--streams", action="append", type=int, metavar="N", help="repeatable: also decode so many streams at once")
    add("--sweep", action="store_true", help="time random workloads, each beside the fastest peer")
    add("--seed", type=int, metavar="N", help=f"of the sweep (default: {Sweep.seed})")
    add("--count", type=int, metavar="N", help=f"workloads in the sweep (default: {Sweep.count})")
    add("--family", action="append", choices=sweep.FAMILIES, help="repeatable: sweep no others")
    add("--precision", choices=("fast", "accurate"), help=f"of the sweep (default: {Sweep.precision})")
    add("--threads", type=int, metavar="N", help="CPU threads, for peers too (default: one for each usable core)")
    add("--rounds", type=int, default=Settings.rounds, metavar="N", help="turns for each side (default: %(default)s)")
    add("--llama-bench", type=Path, metavar="PATH", help="llama.cpp's program (default: the one on PATH)")
    add("--libggml", type=Path, metavar="PATH", help="the library or its folder, as a peer for operators on a CPU")
    add("--folder", type=Path, help="keep and reuse the files of random weights here (default: a temporary folder)")
    add("--profile", action="store_true", help="also time each kernel of a model's prefill and decode step")
    peers = parser.add_mutually_exclusive_group()
    peers.add_argument("--torch-compile", action="store_true", help="add torch.compile, which is slow to start")
    peers.add_argument("--no-peers", action="store_true", help="time opwright alone")
    add("--peer", action="append", default=[], choices=bench.PEERS, help="repeatable: time operators beside no others")
    add("--no-ceilings", action="store_true", help="do not measure the ceilings")
    add("--json", action="store_true", help="print the report as JSON at the end, and the rows on standard error")


def run(args: Namespace) -> int:
    for option in ("depth", "streams", "llama_bench", "folder", "profile"):
        require(args.model or not getattr(args, option), f"--{option.replace('_', '-')} needs --model")
    require(not (args.peer and args.no_peers), "--peer is not allowed with --no-peers")
    drawn = _sweep_of(args)
    settings = Settings(
        rounds=args.rounds,
        threads=args.threads,
        ceilings=not args.no_ceilings,
        peers=not args.no_peers,
        only=tuple(args.peer),
        torch_compile=args.torch_compile,
        llama_bench=args.llama_bench,
        libggml=args.libggml,
        folder=args.folder,
        depths=tuple(args.depth or [0]),
        streams=tuple(args.streams or ()),
        profile=args.profile,
    )
    settings = bench.resolved(settings)
    devices = {device.name: device for device in map(ow.device, args.device or [None])}
    out = sys.stderr if args.json else sys.stdout
    rows = list[Row]()
    places = list(devices.values())
    operators = args.op or ([] if args.model else ["all"])
    for row in sweep.run(places, drawn, settings) if drawn else bench.run(places, operators, args.model, settings):
        if row.device in devices and (not rows or row.device != rows[-1].device):
            device = devices[row.device]
            about = f"{device}: {device.description} ({device.driver}), {settings.threads} CPU threads"
            print("\n" * bool(rows) + about, _HEADING, sep="\n", file=out)
        print(_text(row), file=out, flush=True)
        rows.append(row)
    summaries = [] if drawn else bench.summaries(rows)
    if drawn:
        print(_sweep_text(rows), file=out)
    for each in summaries:
        mean = f"geometric mean {each.geometric_mean:.2f}x as fast over {each.rows} rows"
        print(f"\n{each.device} against {each.peer}: {mean}\n  lowest {each.lowest:.2f}x, {each.lowest_row}", file=out)
    failed = sum(bool(row.failures) for row in rows)
    if args.json:
        facts = {name: {"description": each.description, "driver": each.driver} for name, each in devices.items()}
        report = {"format": 1, "version": ow.__version__, "devices": facts, "threads": settings.threads}
        report |= {"rows": [row.to_json() for row in rows], "summaries": list(map(asdict, summaries))}
        if drawn:
            report["sweep"] = {**asdict(drawn), "standings": list(map(asdict, sweep.standing(rows)))}
        print(json.dumps({**report, "passed": not failed}, indent=2))
    if failed:
        print(f"{failed} of {len(rows)} rows had a failure", file=sys.stderr)
    return 1 if failed else 0


def _sweep_of(args: Namespace) -> Sweep | None:
    given = {name: getattr(args, name) for name in ("seed", "count", "family", "precision")}
    given = {name: value for name, value in given.items() if value is not None}
    if not args.sweep:
        require(not given, f"--{next(iter(given), '')} needs --sweep")
        return None
    require(not (args.op or args.model), "--sweep is not allowed with --op or --model")
    return Sweep(families=tuple(dict.fromkeys(given.pop("family", sweep.FAMILIES))), **given)


def _sweep_text(rows: list[Row]) -> str:
    """The worst rows, then each family's figures and distribution."""
    standings = sweep.standing(rows)
    if not standings:
        return "\nNo peer ran, so there is nothing to compare with."
    worst = [["worst", "device", "opwright", "fastest peer", "", "kernels", "workload"]]
    for row in sorted(filter(Row.lowest_ratio, rows), key=lambda row: row.lowest_ratio() or 0)[:_WORST_ROWS]:
        peer = row.fastest_peer() or ""
        times = [_duration(row.median(OURS)), _duration(row.median(peer)), peer]
        worst.append([f"{row.ratio(peer):.2f}x", row.device, *times, " + ".join(row.kernels), _title(row)])
    families = [["family", "device", "rows", "geometric mean", "lowest", *standings[0].distribution]]
    for each in standings:
        figures = [str(each.rows), f"{each.geometric_mean:.2f}x", f"{each.lowest:.2f}x"]
        families.append([each.family, each.device, *figures, *map(str, each.distribution.values())])
    return f"\n{table(worst)}\n\n{table(families)}"


def _title(row: Row) -> str:
    return (f"[{row.family} {row.number}] " if row.family else "") + f"{row.name}: {row.detail}"


def _text(row: Row) -> str:
    lines = [_title(row), *(_timing(row, name) for name in row.seconds)]
    lines += [f"  (kernels: {' + '.join(row.kernels)})"] if row.kernels else []
    lines += [f"  {name:<15}FAILED: {reason}" for name, reason in row.failures.items()]
    lines += [f"  ({note})" for note in row.notes]
    if row.profile:
        lines += [f"    {line}" for line in _profile(row).splitlines()]
    return "\n".join(lines)


def _timing(row: Row, name: str) -> str:
    median = row.median(name)
    share = row.share(name)
    ratio = row.ratio(name)
    return _COLUMNS.format(
        name,
        _duration(median),
        f"{row.spread(name):.0%}" if len(row.seconds[name]) > 1 else "",
        f"{row.tokens / median:,.1f} /s" if row.tokens else "",
        f"{row.rate(name) / 1e9:,.1f} {'GFLOP' if row.flops else 'GB'}/s" if row.rate(name) else "",
        f"{share:.0%} of {row.ceiling}" if share else "",
        f"{ratio:.2f}x as fast" if ratio else "",
    ).rstrip()


def _duration(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("us", 1e6)
    return f"{seconds * scale:.{1 if seconds * scale >= 100 else 2}f} {unit}"


def _profile(row: Row) -> str:
    total = sum(kind.seconds for kind in row.profile)
    rows = [["kernel", "launches", "time", "share", "each", "GB/s", "operators"]]
    for kind in row.profile:
        times = [_duration(kind.seconds), f"{kind.seconds / total:.0%}", _duration(kind.seconds / kind.launches)]
        rate = f"{kind.bytes_moved / kind.seconds / 1e9:,.1f}"
        rows.append([kind.template, str(kind.launches), *times, rate, " + ".join(kind.operators)])
    launches = sum(kind.launches for kind in row.profile)
    return table([*rows, ["one step", str(launches), _duration(total), "", "", "", "each launch timed alone"]])
