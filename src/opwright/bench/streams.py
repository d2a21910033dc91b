"""Times many streams at once through `generate_many`, beside llama.cpp's `llama-batched-bench`."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from opwright.bench import llama_bench
from opwright.bench.results import OURS, Row, Settings, WrongResult
from opwright.bench.timing import on_gpu, settle, wall_clock
from opwright.bench.verify import require_likely
from opwright.models import Generation, LanguageModel


def measure(name: str, model: LanguageModel, settings: Settings, peer: Path | None) -> Iterator[Row]:
    """For each count of streams, a row for the decoding of them all. Each has as many tokens in as out."""
    size = settings.decode_tokens
    rows = {}
    for count in settings.streams:
        rows[count] = Row("batched decode", f"{count} streams, {size} in, {size} out, {name}", model.device.name)
        rows[count].tokens, rows[count].bytes_moved = count * size, size * model.bytes_per_token
    for number in range(settings.rounds):
        for count, row in rows.items():
            if OURS not in row.failures:
                with row.guard(OURS):
                    row.seconds.setdefault(OURS, []).append(_seconds(model, count, size, checks=not number))
        if peer and not any(llama_bench.NAME in row.failures for row in rows.values()):
            _peer_round(peer, model, settings, rows)
    yield from rows.values()


def _seconds(model: LanguageModel, count: int, size: int, checks: bool) -> float:
    """The prompts are computed beforehand, and found in the prefix cache. All the rest of a request's work is timed."""
    prompts = np.random.default_rng(count).integers(model._vocabulary, size=(count, size + 1)).tolist()
    generations: list[Generation] = []

    def generate(tokens: int) -> None:
        generations[:] = model.generate_many(prompts, tokens, ignore_eos=True)

    if checks:
        generate(size)  # which sizes the cache
    generate(size if checks or on_gpu(model.device) else 1)  # which compiles, or wakes a GPU's clocks
    seconds = wall_clock(partial(generate, size))
    for prompt, generation in [*zip(prompts, generations)][:: max(count - 1, 1)] if checks else ():
        _check(model, prompt, generation.tokens, size)
    return seconds


def _check(model: LanguageModel, prompt: list[int], tokens: list[int], size: int) -> None:
    """Each token of a stream must be likely by the logits that its text gives alone, in one pass."""
    if len(tokens) != size:
        raise WrongResult(f"a stream gave {len(tokens)} tokens of {size}")
    for token, logits in zip(tokens, model.logits(prompt + tokens[:-1])[-size:]):
        require_likely("batched decode", token, logits)


def _peer_round(program: Path, model: LanguageModel, settings: Settings, rows: dict[int, Row]) -> None:
    name = llama_bench.NAME
    first, *others = rows.values()
    settle()
    with first.guard(name):
        place = llama_bench.placement(program, model.device)
        warm_up = int(on_gpu(model.device))
        found = llama_bench.measure_streams(
            program, model._checkpoint.path, place, [*rows], settings.decode_tokens, settings.threads or 1, warm_up
        )
        for count, row in rows.items():
            row.seconds.setdefault(name, []).append(found[count])
    for row in others if name in first.failures else ():
        row.failures[name] = first.failures[name]
        row.seconds.pop(name, None)
