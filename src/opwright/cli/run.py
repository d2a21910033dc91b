"""Run an ONNX model, and show its outputs and its time. Inputs that are not given are random."""

import argparse
import math
import statistics
import time
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import opwright as ow
from opwright.cli.display import require_place, table
from opwright.cli.feeds import Feed, make_feed
from opwright.errors import ArgumentError, MissingLibraryError, require
from opwright.models.formats.atomic import replacing
from opwright.models.formats.hub import locate_onnx

#: The default of --tolerance, without and with 16-bit floats.
_TOLERANCE, _HALF_TOLERANCE = 1e-3, 2e-2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a .onnx file, or owner/repo:file.onnx on the hub")
    add = parser.add_argument_group("inputs and outputs").add_argument
    forms = "a .npz file, a .npy file, or NAME= and a .npy file, a number, a list such as [1,2] or a range LOW:HIGH"
    add("-i", "--input", action="extend", nargs="+", default=[], help=forms)
    sizes = "a dimension's extent as NAME=8 (default: 1), or an input's shape as NAME=1x3x64x64"
    add("--size", action="extend", nargs="+", default=[], help=sizes)
    add("--seed", type=int, default=0, help="of the random inputs (default: %(default)s)")
    add("-o", "--output", type=Path, metavar="FILE", help="write the outputs to a .npz file, or the first to a .npy")
    add = parser.add_argument_group("running").add_argument
    add("--device", help="default: the fastest")
    add("--dtype", choices=("float32", "float16", "bfloat16"), help="run a float32 model in this type")
    add("--threads", type=int, help="CPU threads (default: one for each usable core)")
    add("--repeat", type=int, default=5, metavar="N", help="timed runs after the first (default: %(default)s)")
    add = parser.add_argument_group("looking closer").add_argument
    add("--explain", action="store_true", help="list the kernels")
    add("--profile", action="store_true", help="list the kernels with their times")
    add("--compare", action="store_true", help="run ONNX Runtime on the CPU too, and exit with 1 if it disagrees")
    default = f"{_TOLERANCE}, or {_HALF_TOLERANCE} with 16-bit floats"
    add("--tolerance", type=float, help=f"of --compare, relative to an output's largest value (default: {default})")


def run(args: argparse.Namespace) -> int:
    _check(args)
    runtime = _onnxruntime() if args.compare else None
    if args.threads is not None:
        ow.set_threads(args.threads)
    path = locate_onnx(args.model)
    session, loading = _timed(lambda: ow.onnx.InferenceSession(path, device=args.device, dtype=args.dtype))
    feed = make_feed(session.get_inputs(), args.input, args.size, args.seed)
    names = [output.name for output in session.get_outputs()]
    results, first = _timed(lambda: session.run(None, feed))
    outputs = dict(_arrays(names, results))
    print(table([*_rows("input", feed), *_rows("output", outputs)]))
    print(f"{session.device}: {_times(session, feed, loading, first, args.repeat)}")
    if args.profile or args.explain:
        print(session.profile(feed) if args.profile else session.explain(feed))
    if args.output:
        _save(args.output, outputs)
    return 0 if runtime is None or _compare(runtime, path, feed, names, outputs, args) else 1


def _check(args: argparse.Namespace) -> None:
    require(args.repeat >= 0, f"--repeat is {args.repeat}, and must not be negative")
    require(args.seed >= 0, f"--seed is {args.seed}, and must not be negative")
    if args.tolerance is not None:
        require(args.compare and args.tolerance >= 0, f"--tolerance {args.tolerance} needs --compare, and 0 or more")
    if args.output:
        require(args.output.suffix in (".npy", ".npz"), f"--output {str(args.output)!r} must end in .npy or .npz")
        require_place("--output", args.output)


def _timed(work: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def _times(session: Any, feed: Feed, loading: float, first: float, repeat: int) -> str:
    seconds = [_timed(lambda: session.run(None, feed))[1] for _ in range(repeat)]
    steady = f", then {statistics.median(seconds) * 1e3:.3f} ms (median of {repeat})" if seconds else ""
    return f"load {loading:.2f} s, first run {first:.2f} s{steady}"


def _arrays(names: Sequence[str], values: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    """An item of a sequence is named NAME.0, NAME.1 and so on, and one of a map NAME.KEY. None gives nothing."""
    for name, value in zip(names, values):
        if isinstance(value, list | dict):
            items = value if isinstance(value, dict) else dict(enumerate(value))
            yield from _arrays([f"{name}.{key}" for key in items], list(items.values()))
        elif value is not None:
            yield name, np.asarray(value)


def _rows(role: str, arrays: Feed) -> Iterator[list[str]]:
    for name, x in arrays.items():
        span = f"{float(x.min()):.4g} to {float(x.max()):.4g}" if x.size and x.dtype.kind in "biuf" else ""
        yield [role, name, str(x.dtype), str(x.shape), span]


def _save(path: Path, outputs: Feed) -> None:
    require(outputs, "--output: the model gave no arrays")
    outputs = {name: x.astype(str) if x.dtype == object else x for name, x in outputs.items()}  # or it is pickled
    try:
        with replacing(path) as file:
            if path.suffix == ".npy":
                np.save(file, next(iter(outputs.values())))
                return
            with zipfile.ZipFile(file, "w") as archive:  # np.savez would take an output called "file" for its own
                for name, x in outputs.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.save(member, x)
    except OSError as error:
        raise ArgumentError(f"--output: cannot write {str(path)!r}: {error.strerror or error}") from None


def _onnxruntime() -> Any:
    try:
        import onnxruntime
    except ImportError:
        raise MissingLibraryError("--compare needs ONNX Runtime; run: pip install onnxruntime") from None
    return onnxruntime


def _compare(runtime: Any, path: Path, feed: Feed, names: list[str], ours: Feed, args: argparse.Namespace) -> bool:
    options = runtime.SessionOptions()
    options.intra_op_num_threads = args.threads or 0
    options.log_severity_level = 4  # its errors are raised too
    try:
        peer, loading = _timed(lambda: runtime.InferenceSession(path, options, providers=["CPUExecutionProvider"]))
        results, first = _timed(lambda: peer.run(names, feed))
    except Exception as error:  # its errors have no base of their own
        raise ArgumentError(f"--compare: ONNX Runtime cannot run this: {error}") from None
    print(f"ONNX Runtime {runtime.__version__} on the CPU: {_times(peer, feed, loading, first, args.repeat)}")
    theirs = dict(_arrays(names, results))
    halves = args.dtype not in (None, "float32") or any(x.dtype == np.float16 for x in ours.values())
    tolerance = args.tolerance if args.tolerance is not None else _HALF_TOLERANCE if halves else _TOLERANCE
    verdicts = {name: _verdict(ours.get(name), theirs.get(name), tolerance) for name in ours | theirs}
    print(table([["agrees" if agrees else "DIFFERS", name, text] for name, (agrees, text) in verdicts.items()]))
    return all(agrees for agrees, _ in verdicts.values())


def _verdict(ours: Any, theirs: Any, tolerance: float) -> tuple[bool, str]:
    """Integers must be equal, and so must NaNs and infinities."""
    mine, expected = ("nothing" if x is None else f"{x.dtype} {x.shape}" for x in (ours, theirs))
    if mine != expected:
        return False, f"{mine}, where ONNX Runtime gives {expected}"
    if ours.dtype.kind != "f":
        count = np.count_nonzero(ours != theirs)
        return count == 0, f"{count} of {ours.size} elements differ"
    finite = np.isfinite(ours) & np.isfinite(theirs)
    if not np.array_equal(ours[~finite], theirs[~finite], equal_nan=True):
        return False, "NaNs or infinities are in other places"
    error = float(np.abs(ours[finite].astype(np.float64) - theirs[finite]).max(initial=0))
    largest = float(np.abs(theirs[finite]).max(initial=0))
    relative = error / largest if largest else math.inf if error else 0.0
    return relative <= tolerance, f"largest error {error:.2g}, which is {relative:.2g} of the largest value"
