"""Runs what was asked for on each device: its ceilings, then operators, then models."""

import difflib
import gc
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from opwright import backends
from opwright.backends.device import Device
from opwright.bench import ggml, operators
from opwright.bench.catalogue import OPERATORS
from opwright.bench.catalogue.central import CEILINGS
from opwright.bench.results import Row, Settings, Summary, summarized
from opwright.bench.timing import on_gpu
from opwright.bench.workloads import Entry
from opwright.errors import ArgumentError, require
from opwright.system.processors import performance_cores
from opwright.tensors.storage import allocator_of

#: What can be asked for besides models. "all" stands for all that follow it.
NAMES = (*CEILINGS, "all", *OPERATORS, "import")


def resolved(settings: Settings) -> Settings:
    """The settings with their thread count filled in. Raises an error for any that is wrong."""
    require(settings.rounds >= 1, f"rounds must be at least 1, not {settings.rounds}")
    require(settings.threads is None or settings.threads >= 1, f"threads must be at least 1, not {settings.threads}")
    require(min(settings.depths) >= 0, f"depth must not be negative, and is {min(settings.depths)}")
    require(all(1 <= count <= 1024 for count in settings.streams), f"streams must be 1 to 1024: {settings.streams}")
    if program := settings.llama_bench:
        require(program.is_file() and os.access(program, os.X_OK), f"llama-bench: {str(program)!r} is not a program")
    if settings.libggml:
        try:
            ggml.library_at(settings.libggml)
        except ArgumentError as error:
            raise ArgumentError(f"libggml: {str(error).removeprefix('--against: ')}") from None
    require(not settings.torch_compile or find_spec("torch"), "torch.compile needs the package torch")
    require("ggml" not in settings.only or settings.libggml, "the peer ggml needs --libggml")
    for peer in set(settings.only) - {"ggml"}:
        require(find_spec(peer), f"the peer {peer} is not installed")
    return replace(settings, threads=settings.threads or performance_cores())


def run(devices: Sequence[Device], names: Sequence[str], models: Sequence[str], settings: Settings) -> Iterator[Row]:
    """Yields each row as soon as it is measured. Bad input raises at once; a later failure stays in its row."""
    settings = resolved(settings)
    names = _expanded(names)
    for model in models:
        _require_model(model)
    if settings.folder:
        try:
            settings.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ArgumentError(f"folder: cannot make {str(settings.folder)!r}: {error.strerror}") from None
    if any(device.backend == "cpu" for device in devices):
        backends.set_threads(settings.threads or 1)
    return _rows(devices, names, models, settings)


def summaries(rows: Sequence[Row]) -> list[Summary]:
    """Of the operators alone: no ceiling, model or overhead is part of it."""
    return summarized(row for row in rows if row.name in OPERATORS and row.name != "overhead")


def _expanded(names: Sequence[str]) -> list[str]:
    for name in names:
        hint = "".join(f" (did you mean {near!r}?)" for near in difflib.get_close_matches(name, NAMES, 1))
        require(name in NAMES, f"unknown operator {name!r}{hint}")
    everything = NAMES[NAMES.index("all") + 1 :]
    return list(dict.fromkeys(each for name in names for each in (everything if name == "all" else [name])))


def _require_model(model: str) -> None:
    from opwright.bench import shapes  # the models' libraries are slow to import
    from opwright.models.llm.checkpoint import open_checkpoint

    if shapes.is_named(model):
        shapes.parse(model)
    elif not _is_encoder(model):
        open_checkpoint(model)


def _is_encoder(model: str) -> bool:
    from opwright.bench import shapes
    from opwright.models import TextEncoder
    from opwright.models.kinds import kind_of

    return not shapes.is_named(model) and kind_of(model, None) is TextEncoder


def _rows(devices: Sequence[Device], names: Sequence[str], models: Sequence[str], settings: Settings) -> Iterator[Row]:
    with ExitStack() as stack:
        folder = settings.folder or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="opwright-bench-")))
        for device in devices:
            rates: dict[str, float] = {}
            for name, entry in CEILINGS.items():
                if settings.ceilings or name in names:
                    rows = list(_entry_rows(name, entry, device, settings, rates))
                    if reached := [row.rate(contender) for row in rows for contender in row.seconds]:
                        rates[name] = max(reached)
                    yield from (replace(row, ceiling_rate=rates.get(name)) for row in rows)
            for name in names:
                if name in OPERATORS:
                    yield from _entry_rows(name, OPERATORS[name], device, settings, rates)
            for model in models:
                from opwright.bench import encoders, language

                if _is_encoder(model):
                    yield from encoders.measure(model, device, settings)
                else:
                    yield from language.measure(model, device, settings, folder, rates)
                _release(device)
    if "import" in names:
        yield operators.measure_import(settings)


def _entry_rows(name: str, entry: Entry, device: Device, settings: Settings, rates: dict[str, float]) -> Iterator[Row]:
    for workload in entry.gpu if on_gpu(device) else entry.cpu:
        row = operators.measure(name, workload, device, settings)
        yield replace(row, ceiling_rate=rates.get(row.ceiling))


def _release(device: Device) -> None:
    """Give a model's memory back, for the next one and for its peer."""
    gc.collect()
    allocator_of(device).release()
