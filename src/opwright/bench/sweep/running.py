"""Runs a sweep: first everything that needs no device time, side by side, and then the checks and the timing."""

import multiprocessing
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import opwright as ow
from opwright import backends
from opwright.backends.device import Device
from opwright.bench import operators
from opwright.bench.pool import Pool
from opwright.bench.results import OURS, Row, Settings
from opwright.bench.runner import resolved
from opwright.bench.sweep import drawing
from opwright.bench.sweep.drawing import Budget, Drawn
from opwright.bench.sweep.families import FAMILIES, Sweep
from opwright.bench.timing import on_gpu
from opwright.bench.verify import BoxCheck
from opwright.compiler.precision import Mode
from opwright.errors import Error, require
from opwright.kernels.core.launch import Launch
from opwright.runtime.kernel_cache import kernel_cache_of
from opwright.system.children import MOST_AWAITED

#: A sample is a batch of calls that takes about this long.
_GPU_BATCH_SECONDS = 0.004
_CPU_BATCH_SECONDS = 0.01
#: A process that compiles is worth starting for this many workloads.
_WORKLOADS_PER_PROCESS = 8


class Prepared(NamedTuple):
    family: str
    number: int
    drawn: Drawn
    sets: list[tuple[Any, ...]]
    check: BoxCheck


def run(devices: Sequence[Device], sweep: Sweep, settings: Settings) -> Iterator[Row]:
    """Yields each row as soon as it is measured. Bad input raises at once; a later failure stays in its row."""
    require(sweep.seed >= 0, f"seed must not be negative, and is {sweep.seed}")
    require(sweep.count >= 1, f"count must be at least 1, not {sweep.count}")
    require(sweep.families and set(sweep.families) <= FAMILIES.keys(), f"a family is one of {', '.join(FAMILIES)}")
    settings = resolved(settings)
    if any(device.backend == "cpu" for device in devices):
        backends.set_threads(settings.threads or 1)
    return (row for device in devices for row in measure(prepare(device, sweep, settings), device, sweep, settings))


def launches(drawn: Drawn, device: Device, precision: Mode) -> list[Launch]:
    """What the workload would launch. Nothing is allocated, compiled or run."""
    workload = drawn.workload
    inputs = [operand.unfilled(device) for operand in drawn.operands]
    with ow.precision(precision):
        planned: list[Launch] = workload.call(getattr(ow, workload.operator)._launches, *inputs)
    return planned


def prepare(device: Device, sweep: Sweep, settings: Settings) -> list[Prepared]:
    """Other processes fill the disk cache with the kernels, while this one computes the references."""
    budget = drawing.GPU if on_gpu(device) else drawing.CPU
    processes = min(settings.threads or 1, sweep.count // _WORKLOADS_PER_PROCESS, MOST_AWAITED)
    if processes < 2:
        return _with_references(sweep, budget)
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        for member in sweep.members():
            pool.submit(_compile, device, sweep, budget, *member)
        return _with_references(sweep, budget)


def _compile(device: Device, sweep: Sweep, budget: Budget, family: str, number: int) -> None:
    with suppress(Error):  # it is raised again, and reported, when the workload is measured
        kernel_cache_of(device).load(launches(sweep.draw(family, number, budget), device, sweep.precision))


def _with_references(sweep: Sweep, budget: Budget) -> list[Prepared]:
    members = sweep.members()
    workloads = [sweep.draw(*member, budget) for member in members]
    # A CPU's inputs stay in its cache as far as they fit, as activations do in a model.
    counts = [operators.sets_needed(each.traffic, gpu=True) if budget.gpu else 1 for each in workloads]
    counts = [min(count, operators.MOST_SETS, _most_sets(each, budget)) for count, each in zip(counts, workloads)]
    pool = Pool(each.operands * count for each, count in zip(workloads, counts))
    prepared = []
    for member, drawn, count in zip(members, workloads, counts):
        sets = pool.sets(drawn.operands, count)
        prepared.append(Prepared(*member, drawn, sets, BoxCheck(drawn.workload, sets[0])))
    return prepared


def _most_sets(drawn: Drawn, budget: Budget) -> int:
    return budget.most_bytes // sum(operand.nbytes for operand in drawn.operands)


def measure(prepared: Sequence[Prepared], device: Device, sweep: Sweep, settings: Settings) -> Iterator[Row]:
    settings = replace(settings, batch_seconds=_GPU_BATCH_SECONDS if on_gpu(device) else _CPU_BATCH_SECONDS)
    for each in prepared:
        workload = each.drawn.workload
        row = Row(workload.operator, workload.detail, device.name, workload.bytes_moved, workload.flops)
        row.family = each.family
        row.number = each.number
        with row.guard(OURS):
            row.kernels = [launch.template for launch in launches(each.drawn, device, sweep.precision)]
        with ow.precision(sweep.precision):
            warm = each is prepared[0] or device.backend != "cuda"  # elsewhere the clocks fall between two rows
            operators.compare(row, workload, device, settings, each.sets, each.check, warm)
        yield row
