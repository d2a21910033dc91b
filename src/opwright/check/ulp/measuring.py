"""Runs functions over their inputs and gathers the errors."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from opwright.backends import find_device
from opwright.backends.builtin_math import Builtins, Call, FloatMode, Launch, builtins_of, compile_calls, opencl_limit
from opwright.backends.device import Device
from opwright.check.ulp.formats import FORMATS, Format, Stored
from opwright.check.ulp.functions import FUNCTIONS, Function, check_name, own_formula
from opwright.check.ulp.inputs import plan
from opwright.check.ulp.judge import Findings, Judge
from opwright.check.ulp.probes import Probe, probe
from opwright.check.ulp.report import PROFILE_BITS, Case, Report, Result
from opwright.check.ulp.runner import Runner
from opwright.errors import require
from opwright.ir import f16

#: Elements judged at once: few enough that NumPy's temporaries stay in the cache.
_PIECE = 1 << 16
_MAX_THREADS = 8
#: Inputs of a batch at which a limit that varies is evaluated for the plot, besides those with an error.
_LIMIT_SAMPLES = 1 << 14

#: Takes what is being measured, how many elements are done, and how many there are in all.
Progress = Callable[[str, int, int], None]


class Subject(NamedTuple):
    call: Call
    launch: Launch
    judge: Judge


def sweep(
    functions: Sequence[str] = (),
    dtypes: Sequence[str] = (),
    device: Device | str | None = None,
    *,
    full: bool = False,
    native: bool = False,
    seed: int = 0,
    progress: Progress | None = None,
) -> Report:
    """Measure these functions in these types, or all of either: opwright's own, or with `native` the device's."""
    chosen = [FUNCTIONS[check_name("function", name, FUNCTIONS)] for name in dict.fromkeys(functions or FUNCTIONS)]
    forms = [FORMATS[check_name("dtype", name, FORMATS)] for name in dict.fromkeys(dtypes or FORMATS)]
    require(seed >= 0, f"seed must not be negative, and is {seed}")
    device = find_device(device)
    builtins = builtins_of(device)
    pairs = [(function, form) for form in forms for function in chosen]
    offered = [(function, form) for function, form in pairs if not native or builtins.offers(function.name, form.dtype)]
    asked = f"{', '.join(functions) or 'function'} for {' or '.join(form.dtype.name for form in forms)}"
    require(offered, f"nothing to measure: {device} has no built-in {asked}")

    widths = builtins.widths if native else (1,)
    total = len(widths) * sum(plan(*pair, full, seed).total for pair in offered)
    done = 0

    def advance(call: Call, count: int) -> None:
        nonlocal done
        done += count
        if progress:
            progress(f"{call.name} {call.operands[0]}", done, total)

    calls = [function.call(form.dtype, width) for function, form in offered for width in widths]
    advance(calls[0], 0)
    launches = dict(zip(calls, builtins.compile(calls) if native else compile_calls(device, calls, own_formula)))
    results = []
    with Runner(device) as runner:
        probes = probe(builtins, runner)
        for function, form in pairs:
            if (function, form) not in offered:
                results.append(Result(function.name, form.dtype.name))
                continue
            judge = _native_judge(function, form, probes, builtins) if native else _own_judge(function, form, probes)
            for call in (function.call(form.dtype, width) for width in widths):
                inputs = plan(function, form, full, seed)
                results.append(measure(runner, Subject(call, launches[call], judge), inputs.batches, advance))
                results[-1].exhaustive = inputs.exhaustive
    return Report(device.name, device.description, device.driver, native, full, seed, list(probes.values()), results)


def _own_judge(function: Function, form: Format, probes: dict[str, Probe]) -> Judge:
    """opwright computes in float32, where no float16 is subnormal, and always rounds to nearest."""
    flushes = form.dtype is not f16 and probes["float32"].found.subnormals == "flushed"
    return Judge(function, form, opencl_limit(function.name, form.dtype), "nearest", flushes)


def _native_judge(function: Function, form: Format, probes: dict[str, Probe], builtins: Builtins) -> Judge:
    found = probes[form.dtype.name].found if form.dtype.name in probes else FloatMode()
    # A device that promises nothing may keep subnormals in a sum and still flush them in a library function.
    flushes = found.subnormals == "flushed" or builtins.claim(form.dtype).subnormals != "kept"
    rounding = found.rounding or "nearest"
    return Judge(function, form, builtins.limit(function.name, form.dtype), rounding, flushes, signed_underflow=False)


def measure(
    runner: Runner,
    subject: Subject,
    batches: Iterable[list[Stored]],
    advance: Callable[[Call, int], None] = lambda call, count: None,
) -> Result:
    """The device computes one batch while threads judge those before it."""
    call, launch, judge = subject
    total = Result(call.name, judge.form.dtype.name, call.width, judge.limit)
    threads = min(os.cpu_count() or 1, _MAX_THREADS)
    pending: deque[Future[Result]] = deque()

    def gather(leave: int) -> None:
        while len(pending) > leave:
            part = pending.popleft().result()
            _merge(total, part)
            advance(call, part.tested)

    with ThreadPoolExecutor(threads) as pool:
        for operands in batches:
            pending.append(pool.submit(_judge_batch, judge, operands, runner.run(call, launch, operands)))
            gather(threads)
        gather(0)
    return total


def _merge(total: Result, part: Result) -> None:
    total.tested += part.tested
    total.failures += part.failures
    total.settled += part.settled
    np.maximum(total.profile, part.profile, out=total.profile)
    np.maximum(total.limit_profile, part.limit_profile, out=total.limit_profile)
    if part.worst and (not total.worst or part.worst[:2] > total.worst[:2]):
        total.worst = part.worst


def _pieces(*sides: list[Stored]) -> Iterator[list[list[Stored]]]:
    for start in range(0, len(sides[0][0]), _PIECE):
        yield [[x[start : start + _PIECE] for x in side] for side in sides]


def _judge_batch(judge: Judge, operands: list[Stored], results: list[Stored]) -> Result:
    form = judge.form
    part = Result(judge.function.name, form.dtype.name, tested=len(operands[0]))
    suspects = np.flatnonzero(np.concatenate([judge.screen(*piece) for piece in _pieces(operands, results)]))
    for given, got in _pieces([x[suspects] for x in operands], [x[suspects] for x in results]):
        found = judge.examine([*map(form.decode, given)], [*map(form.decode, got)])
        piece = Result(part.function, part.dtype, failures=int(found.wrong.sum()), settled=found.settled)
        np.maximum.at(piece.profile, given[0] >> (form.dtype.bits - PROFILE_BITS), found.errors)
        piece.worst = _worst_case(judge, found, given, got) if found.errors.any() else None
        _merge(part, piece)
    if judge.limit and judge.limit.varying:
        at = np.concatenate([suspects, np.arange(0, part.tested, max(1, part.tested // _LIMIT_SAMPLES))])
        limits = judge.limits([form.decode(x[at]) for x in operands])
        bins = operands[0][at] >> (form.dtype.bits - PROFILE_BITS)
        np.maximum.at(part.limit_profile, bins, np.where(np.isfinite(limits), limits, 0))
    return part


def _worst_case(judge: Judge, found: Findings, operands: list[Stored], results: list[Stored]) -> Case:
    worst = np.argmax(np.where(found.wrong, found.errors, 0) if found.wrong.any() else found.errors)
    at = [worst]
    form = judge.form
    given, got = ([form.decode(x[at]) for x in side] for side in (operands, results))
    with np.errstate(all="ignore"):
        references = judge.function.reference(form, given)
    bits = tuple(f"0x{x[at].item() % 256**x.itemsize:0{2 * x.itemsize}x}" for x in operands)
    given_values, got_values, expected = (tuple(x.item() for x in side) for side in (given, got, references))
    limit = float(judge.limits(given)[0]) if judge.limit and judge.limit.varying else None
    return Case(bool(found.wrong[worst]), float(found.errors[worst]), given_values, bits, got_values, expected, limit)
