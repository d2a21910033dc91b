"""Checks a workload in every contender, then times them in turn."""

import itertools
import math
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from opwright.backends.device import Device
from opwright.bench.contenders import Absent, Contender, Inputs, lineup, numpy_threads_are_set
from opwright.bench.results import OURS, Row, Settings
from opwright.bench.timing import Sampler, batched, interleave, on_gpu, warm_up
from opwright.bench.verify import Check
from opwright.bench.workloads import Workload
from opwright.compiler.signature import leaves
from opwright.system.processors import cache_bytes

#: One pass over all the sets of inputs moves at least this much, which is twice any GPU's cache.
_LEAST_FOOTPRINT = 256 << 20
MOST_SETS = 8


def measure(name: str, workload: Workload, device: Device, settings: Settings) -> Row:
    detail = workload.detail if workload.from_case else f"{workload.dtype}, {workload.detail}"
    row = Row(name, detail, device.name, workload.bytes_moved, workload.flops, ceiling=workload.ceiling)
    with row.guard("setup"):
        count = sets_needed(workload.bytes_moved, on_gpu(device)) if workload.bytes_moved and workload.rotates else 1
        if count > MOST_SETS:
            row.notes.append("its data may partly stay in this processor's cache")
        rng = np.random.default_rng(0)
        sets = [workload.inputs(rng) for _ in range(min(count, MOST_SETS))]
        compare(row, workload, device, settings, sets, Check(workload, sets[0]), warm=True)
    if "numpy" in row.seconds and row.flops and not numpy_threads_are_set():
        row.notes.append("numpy chose its own thread count: install threadpoolctl to set it")
    return row


def sets_needed(bytes_moved: int, gpu: bool) -> int:
    """How many sets of inputs calls must take in turn, for none to stay in a cache."""
    return math.ceil(max(_LEAST_FOOTPRINT, 0 if gpu else 2 * cache_bytes()) / bytes_moved)


def compare(
    row: Row, workload: Workload, device: Device, settings: Settings, sets: Inputs, check: Check, warm: bool
) -> None:
    """Fill in the row's errors and seconds. With `warm`, a GPU is first given time to raise its clocks."""
    with row.guard("setup"):
        samplers = _samplers(row, workload, device, settings, sets, check)
        if warm and on_gpu(device) and samplers:
            warm_up(next(iter(samplers.values())))
        interleave(row, samplers, settings.rounds, rest=not on_gpu(device) and len(samplers) > 1)


def _samplers(
    row: Row, workload: Workload, device: Device, settings: Settings, sets: Inputs, check: Check
) -> dict[str, Sampler]:
    samplers = {}
    for name, set_up in lineup(workload, device, settings).items():
        with row.guard(name):
            try:
                contender = set_up(sets)
                result = contender.calls[0]()
            except Absent as reason:
                row.notes.append(f"no {name}: {reason}")
                continue
            if name == OURS and workload.from_case and not workload.flops:
                row.bytes_moved += _bytes_written(workload, result)
            row.relative_errors[name] = check.error_of(result, contender.to_host)
            samplers[name] = batched(_rotating(contender), contender.clock, settings.batch_seconds)
    return samplers


def _bytes_written(workload: Workload, result: Any) -> int:
    """A workload that writes in place says so itself, and one that only makes views moves nothing."""
    return 0 if workload.states or workload.operator == "split" else sum(each.nbytes for each in leaves(result))


def _rotating(contender: Contender) -> Callable[[], object]:
    """Takes the sets of inputs in turn. Each result is kept, or every call would write to one cached buffer."""
    calls = contender.calls
    if len(calls) == 1:
        return calls[0]
    results = [call() for call in calls]
    turns = itertools.cycle(range(len(calls)))

    def call() -> None:
        turn = next(turns)
        results[turn] = None
        results[turn] = calls[turn]()

    return call


def measure_import(settings: Settings) -> Row:
    """The time that a new process takes to import opwright, beside NumPy, which is part of it."""
    row = Row("import", "in a new process", "host")
    names = [OURS, "numpy"] if settings.peers else [OURS]
    interleave(row, {name: partial(_import_seconds, name) for name in names}, settings.rounds, rest=False)
    return row


def _import_seconds(package: str) -> float:
    code = f"from time import perf_counter as now; start = now(); import {package}; print(now() - start)"
    return float(subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout)
