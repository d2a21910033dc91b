"""Times a language model's prefill and decode, by the wall clock as `llama-bench` does."""

import math
import shutil
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import NamedTuple

import numpy as np

import opwright as ow
from opwright.backends.device import Device
from opwright.bench import llama_bench, shapes
from opwright.bench.reference_model import ReferenceModel
from opwright.bench.results import OURS, KernelSum, Row, Settings, WrongResult
from opwright.bench.timing import on_gpu, settle, wall_clock
from opwright.errors import require
from opwright.ir.types import DTYPES
from opwright.models import LanguageModel
from opwright.models.llm.runner import Sampling
from opwright.ops.definition import Array

_GREEDY = Sampling()
#: The first tokens of a prompt, whose logits the reference model gives, and the last, on which both tests must agree.
_REFERENCE_TOKENS = 16
_LAST_TOKENS = 4
#: Rounding activations to 8 bits moves logits by a few percent of their size. A wrong kernel gives about 1.
_TOLERANCE = 0.15
#: A GPU's tests are short beside the time that `llama-bench` takes to start, so each round has several.
_GPU_REPEATS = 3


class _Reference(NamedTuple):
    tokens: list[int]
    logits: Array


def _reference(model: LanguageModel, settings: Settings) -> _Reference:
    count = min(_REFERENCE_TOKENS, settings.prefill_tokens)
    tokens = np.random.default_rng(1).integers(model._network.config.vocabulary, size=count).tolist()
    return _Reference(tokens, ReferenceModel(model._checkpoint).logits(tokens))


def _relative_error(found: Array, expected: Array, what: str) -> float:
    """The norm of the difference over that of the centred logits. Raises `WrongResult` above the tolerance."""
    if not np.isfinite(found).all():
        raise WrongResult("the logits are not finite")
    size = float(np.linalg.norm(expected - expected.mean(axis=-1, keepdims=True)))
    error = float(np.linalg.norm(found - expected)) / size if size else math.inf
    if not error <= _TOLERANCE:
        raise WrongResult(f"the logits of {what} differ by {error:.3g} of their size")
    return error


def _require_likely(test: str, token: int, logits: Array) -> None:
    if logits.max() - logits[token] > 4 * _TOLERANCE * logits.std():
        raise WrongResult(f"{test} chose token {token}, and the likeliest is {logits.argmax()}")


class _Trial:
    """A model's context and the two tests, which start at a depth. `check` fills the context to there."""

    def __init__(self, model: LanguageModel, depth: int, settings: Settings) -> None:
        longest = depth + max(settings.prefill_tokens, settings.decode_tokens)
        limit = model.context_length
        require(longest <= limit, f"depth {depth} needs a context of {longest}, and the model has {limit}")
        tokens = np.random.default_rng(0).integers(model._network.config.vocabulary, size=longest).tolist()
        self._prompt = tokens[depth:][: settings.prefill_tokens]
        self._steps = tokens[depth:][: settings.decode_tokens]
        self._history = tokens[:depth]
        self._depth = depth
        self._context = model._new_context()
        self._context.reserve(longest)

    def prefill(self) -> int:
        self._context.length = self._depth
        return self._context.next_token(self._prompt, _GREEDY)

    def decode(self) -> None:
        """As `generate` decodes: each token is chosen from the logits of the one before, and read by the host."""
        self._context.length = self._depth
        list(self._context.following(self._steps[0], _GREEDY, repeat(0), len(self._steps)))

    def decode_unqueued(self) -> None:
        """As `decode`, but the host reads each token before it queues the next step, as `llama-bench` does."""
        self._context.length = self._depth
        list(self._context.following(self._steps[0], _GREEDY, repeat(0), len(self._steps), most_ahead=1))

    def check(self, reference: _Reference) -> tuple[float, float]:
        """The errors of prefill's and of decode's logits. It also warms both tests up."""
        errors = self._check_start(reference)
        self._context.length = 0
        if self._history:
            self._context.next_token(self._history, _GREEDY)
        self._check_end()
        return errors

    def _check_start(self, reference: _Reference) -> tuple[float, float]:
        """Prefill runs at its timed size. Attention is causal, so its first rows depend on the first tokens alone."""
        context = self._context
        count = len(reference.tokens)
        context.length = 0
        prefilled = context.step(context.feed(reference.tokens + self._prompt[count:]), None)[:count].numpy()
        decoded = np.concatenate([context.logits([token]) for token in reference.tokens])
        return (
            _relative_error(prefilled, reference.logits, "prefill and the NumPy reference"),
            _relative_error(decoded, reference.logits, "decode and the NumPy reference"),
        )

    def _check_end(self) -> None:
        """At the full depth, which is too costly for the reference, the two tests must agree with each other."""
        context = self._context
        last = self._prompt[-_LAST_TOKENS:]
        end = len(self._prompt)
        prefilled = context.step(context.feed(self._prompt), None)[end - len(last) : end].numpy()
        context.length += end - len(last)
        decoded = np.concatenate([context.logits([token]) for token in last])
        _relative_error(prefilled, decoded, "decode and prefill")
        context.length -= 1
        _require_likely("decode", next(context.following(last[-1], _GREEDY, repeat(0), 1)), decoded[-1])
        _require_likely("prefill", self.prefill(), decoded[-1])

    def profile(self, decode: bool) -> list[KernelSum]:
        """The kernels of one step, summed by kind, the slowest first. Decode's is the step halfway through."""
        self._context.length = self._depth + decode * len(self._steps) // 2
        feed = self._context.feed(self._steps[:1] if decode else self._prompt)
        sums: dict[tuple[str, tuple[str, ...]], KernelSum] = {}
        for kernel in self._context.whole_step.profile(feed, _GREEDY).kernels:
            kind = (kernel.template, kernel.operators)
            total = sums.setdefault(kind, KernelSum(*kind))
            total.launches += 1
            total.seconds += kernel.seconds
            total.bytes_moved += kernel.bytes_moved
        return sorted(sums.values(), key=lambda total: -total.seconds)


def measure(
    name: str, device: Device, settings: Settings, folder: Path, ceilings: Mapping[str, float]
) -> Iterator[Row]:
    """At each depth, a row for prefill, one for decode, and one for decode with one token queued at a time."""
    loading = Row("load", name, device.name)
    with loading.guard(OURS):
        model = ow.models.load(shapes.file_of(name, folder) if shapes.is_named(name) else name, device)
        reference = _reference(model, settings)
    if loading.failures:
        yield loading
        return
    for depth in settings.depths:
        rows = _rows(name, model, depth, settings)
        _compare(model, reference, depth, settings, *rows)
        for row in rows:
            row.ceiling_rate = ceilings.get(row.ceiling)
            yield row


def _rows(name: str, model: LanguageModel, depth: int, settings: Settings) -> tuple[Row, Row, Row]:
    config = model._network.config
    weights = model._network.weights
    device = model.device
    prompt, steps = settings.prefill_tokens, settings.decode_tokens
    inner = sum(weight.size for key, weight in weights.items() if key.startswith("layers.") and weight.ndim == 2)
    attention = 2 * config.layers * config.heads * config.head_dim * (depth + prompt // 2)
    flops = 2 * (prompt * (inner + attention) + config.vocabulary * config.width)
    cached = 2 * config.layers * config.kv_heads * config.head_dim * DTYPES[model._cache_dtype].itemsize
    moved = steps * (model.bytes_per_token + cached * (depth + steps // 2))
    detail = name + f", depth {depth}" * bool(depth)
    decoding = partial(Row, device=device.name, bytes_moved=moved, tokens=steps, ceiling="read")
    return (
        Row("prefill", f"{prompt} tokens, {detail}", device.name, flops=flops, tokens=prompt, ceiling="matrix"),
        decoding("decode", f"{steps} tokens, {detail}"),
        decoding("unqueued decode", f"{steps} tokens, one queued at a time, {detail}"),
    )


def _compare(model: LanguageModel, reference: _Reference, depth: int, settings: Settings, *rows: Row) -> None:
    gpu = on_gpu(model.device)
    prefill, decode, unqueued = rows
    repeats = _GPU_REPEATS if gpu else 1
    with prefill.guard(OURS):
        trial = _Trial(model, depth, settings)
        prefill.relative_errors[OURS], decode.relative_errors[OURS] = trial.check(reference)
        unqueued.relative_errors.update(decode.relative_errors)
    for row in (decode, unqueued):
        row.failures.update(prefill.failures)
    program = _peer(model, settings, decode)
    for _ in range(settings.rounds):
        for row, test in zip(rows, (_Trial.prefill, _Trial.decode, _Trial.decode_unqueued)):
            if OURS not in row.failures:
                with row.guard(OURS):
                    # On a GPU both sides leave out a first repeat, which pays for idle clocks and new graphs.
                    samples = [wall_clock(partial(test, trial)) for _ in range(gpu + repeats)]
                    row.seconds.setdefault(OURS, []).extend(samples[gpu:])
        if program and llama_bench.NAME not in prefill.failures:
            _peer_round(program, model, depth, settings, repeats, prefill, decode)
    if llama_bench.NAME in decode.seconds:  # it decodes in only one way
        unqueued.seconds[llama_bench.NAME] = decode.seconds[llama_bench.NAME]
    elif llama_bench.NAME in decode.failures:
        unqueued.failures[llama_bench.NAME] = decode.failures[llama_bench.NAME]
    for row in (prefill, decode):
        if settings.profile and OURS not in row.failures:
            with row.guard("profile"):
                row.profile = trial.profile(row is decode)


def _peer(model: LanguageModel, settings: Settings, row: Row) -> Path | None:
    if not settings.peers:
        return None
    program = settings.llama_bench or shutil.which("llama-bench")
    if program and model._checkpoint.is_gguf:
        return Path(program)
    row.notes.append(f"no llama.cpp: {'it reads only GGUF files' if program else 'llama-bench is not on PATH'}")
    return None


def _peer_round(
    program: Path, model: LanguageModel, depth: int, settings: Settings, repeats: int, prefill: Row, decode: Row
) -> None:
    name = llama_bench.NAME
    warm_up = int(on_gpu(model.device))
    settle()
    with prefill.guard(name):
        samples = llama_bench.measure(
            program,
            model._checkpoint.path,
            llama_bench.placement(program, model.device),
            prefill=prefill.tokens,
            decode=decode.tokens,
            depth=depth,
            threads=settings.threads or 1,
            repeats=warm_up + repeats,
        )
        prefill.seconds.setdefault(name, []).extend(samples.prefill[warm_up:])
        decode.seconds.setdefault(name, []).extend(samples.decode[warm_up:])
        decode.notes[:] = [f"{name} {samples.build}, {settings.threads} threads"]
    if name in prefill.failures:
        decode.failures[name] = prefill.failures[name]
        decode.seconds.pop(name, None)
