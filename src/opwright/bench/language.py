"""Times a language model's prefill and decode, by the wall clock as `llama-bench` does."""

import math
import shutil
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

import opwright as ow
from opwright.backends.device import Device
from opwright.bench import llama_bench, shapes, streams
from opwright.bench.reference_model import reference_logits
from opwright.bench.results import OURS, KernelSum, Row, Settings, WrongResult
from opwright.bench.timing import on_gpu, settle, wall_clock
from opwright.bench.verify import LOGITS_TOLERANCE, require_likely
from opwright.errors import require
from opwright.ir.types import DTYPES
from opwright.models import LanguageModel
from opwright.models.llm.context import Context
from opwright.models.llm.controls.answer import Answer
from opwright.models.llm.controls.readers import Piece
from opwright.models.llm.controls.request import Request
from opwright.models.llm.engine.engine import Engine
from opwright.models.llm.engine.stream import Stream
from opwright.models.llm.feeds import Part
from opwright.models.llm.generation import start
from opwright.models.llm.plans import MOST_AHEAD, Output
from opwright.models.llm.sampling import Head
from opwright.models.llm.state import Paged
from opwright.models.llm.vision.prompt import Prompt
from opwright.ops.definition import Array

_GREEDY = Head()
#: The first tokens of a prompt, whose logits the reference model gives, and the last, on which both tests must agree.
_REFERENCE_TOKENS = 16
_LAST_TOKENS = 4
#: A GPU's tests are short beside the time that `llama-bench` takes to start, so each round has several.
_GPU_REPEATS = 3


class _Reference(NamedTuple):
    tokens: list[int]
    logits: Array


def _reference(model: LanguageModel, settings: Settings) -> _Reference:
    count = min(_REFERENCE_TOKENS, settings.prefill_tokens)
    tokens = np.random.default_rng(1).integers(model._network.architecture.vocabulary, size=count).tolist()
    return _Reference(tokens, reference_logits(model._checkpoint, tokens, model.device))


def _relative_error(found: Array, expected: Array, what: str) -> float:
    """The norm of the difference over that of the centred logits. Raises `WrongResult` above the tolerance."""
    if not np.isfinite(found).all():
        raise WrongResult("the logits are not finite")
    size = float(np.linalg.norm(expected - expected.mean(axis=-1, keepdims=True)))
    error = float(np.linalg.norm(found - expected)) / size if size else math.inf
    if not error <= LOGITS_TOLERANCE:
        raise WrongResult(f"the logits of {what} differ by {error:.3g} of their size")
    return error


class _Textless(Answer):
    """A greedy answer that is never turned into text, so that a file needs no vocabulary."""

    def __init__(self, vocabulary: int, most: int) -> None:
        self.request = Request.checked(vocabulary, most)
        self.most = most
        self.tokens, self.tool_calls, self.ends, self.finish_reason = [], [], set(), None

    def push(self, token: int) -> list[Piece]:
        self.tokens.append(token)
        self.finish_reason = "length" if len(self.tokens) == self.most else None
        return []


class _Trial:
    """A model's context and the two tests, which start at a depth. `check` fills the context to there."""

    def __init__(self, model: LanguageModel, depth: int, settings: Settings) -> None:
        longest = depth + max(settings.prefill_tokens, settings.decode_tokens)
        limit = model.context_length
        require(longest <= limit, f"depth {depth} needs a context of {longest}, and the model has {limit}")
        tokens = np.random.default_rng(0).integers(model._network.architecture.vocabulary, size=longest).tolist()
        self._prompt = tokens[depth:][: settings.prefill_tokens]
        self._steps = tokens[depth:][: settings.decode_tokens]
        self._history = tokens[:depth]
        self._runner = model._runner
        # An engine of its own, which takes nothing from the prefix cache: each test must compute all its tokens.
        self._engine = Engine(model._network, self._runner, model._engine.options._replace(prefix_cache=False), None)
        self._start = self._runner.context()
        self._runner.reserve(self._start, longest)

    def _from_depth(self, tokens: list[int]) -> Context:
        """A fork, since a window or a recurrence cannot be rewound for free."""
        context = self._start.fork()
        context.extend(tokens)
        return context

    def _logits(self, context: Context, tokens: list[int]) -> Array:
        context.extend(tokens)
        return self._runner.every(context, "logits", len(tokens))

    def prefill(self) -> int:
        return int(self._runner.last(self._from_depth(self._prompt), _GREEDY)[0])

    def decode(self) -> None:
        """As `generate` decodes: each token is chosen from the logits of the one before, and read by the host."""
        self._continued(self._from_depth(self._steps[:1]), len(self._steps))

    def decode_unqueued(self) -> None:
        """As `decode`, but the host reads each token before it queues the next step, as `llama-bench` does."""
        self._continued(self._from_depth(self._steps[:1]), len(self._steps), most_ahead=1)

    def _continued(self, context: Context, count: int, most_ahead: int = MOST_AHEAD) -> list[int]:
        stream = Stream(Prompt(context.tokens.copy()), _Textless(self._runner.vocabulary, count), False, context)
        self._engine.most_ahead = most_ahead
        generation = start(self._engine, stream)
        list(generation)
        return generation.tokens

    def check(self, reference: _Reference) -> tuple[float, float]:
        """The errors of prefill's and of decode's logits. It also warms both tests up."""
        errors = self._check_start(reference)
        if self._history:
            self._start.extend(self._history)
            self._runner.last(self._start, _GREEDY)
        self._check_end()
        return errors

    def _check_start(self, reference: _Reference) -> tuple[float, float]:
        """Prefill runs at its timed size. Attention is causal, so its first rows depend on the first tokens alone."""
        count = len(reference.tokens)
        prefilled = self._logits(self._runner.context(), reference.tokens + self._prompt[count:])[:count]
        context = self._runner.context()
        decoded = np.concatenate([self._logits(context, [token]) for token in reference.tokens])
        return (
            _relative_error(prefilled, reference.logits, "prefill and the reference"),
            _relative_error(decoded, reference.logits, "decode and the reference"),
        )

    def _check_end(self) -> None:
        """At the full depth, which is too costly for the reference, the two tests must agree with each other."""
        last = self._prompt[-_LAST_TOKENS:]
        context = self._from_depth(self._prompt)
        prefilled = self._runner.every(context, "logits", len(last))
        context.rewind(len(context.tokens) - len(last))
        decoded = np.concatenate([self._logits(context, [token]) for token in last])
        _relative_error(prefilled, decoded, "decode and prefill")
        context.forget(len(context.tokens) - 1)
        require_likely("decode", self._continued(context, 1)[0], decoded[-1])
        del context  # the tests then need no larger cache than this did
        require_likely("prefill", self.prefill(), decoded[-1])

    def profile(self, decode: bool) -> list[KernelSum]:
        """The kernels of one step, summed by kind, the slowest first. Decode's is the step halfway through."""
        context = self._from_depth(self._steps[: len(self._steps) // 2 + 1] if decode else self._prompt)
        if decode and context.pending > 1:
            self._runner.step([Part(context, context.pending - 1)], Output())
        layout, feed, tables, _ = self._runner.prepared([Part(context, context.next_chunk())])
        sums: dict[tuple[str, tuple[str, ...]], KernelSum] = {}
        for kernel in self._runner.whole_step.profile(layout, Output(_GREEDY), feed, tables).kernels:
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
        path = shapes.file_of(name, folder) if shapes.is_named(name) else name
        model = ow.models.load(path, device, max_streams=max(settings.streams, default=None))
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
    yield from streams.measure(name, model, settings, _peer(model, settings, loading) if settings.streams else None)


def _rows(name: str, model: LanguageModel, depth: int, settings: Settings) -> tuple[Row, Row, Row]:
    architecture = model._network.architecture
    device = model.device
    prompt, steps = settings.prefill_tokens, settings.decode_tokens
    slots = (slot for layer in architecture.layers[: architecture.prompt_depth] for slot in layer.slots())
    inner = sum(math.prod(slot.shape) * slot.used for slot in slots if slot.is_matrix)
    attention = cached = 0
    for mixer in (layer.mixer for layer in architecture.layers):
        if isinstance(state := mixer.state, Paged):
            attention += getattr(mixer, "heads", 1) * sum(state.dims) * min(depth + prompt // 2, state.window or 2**31)
            cached += state.heads * sum(state.dims) * min(depth + steps // 2, state.window or 2**31)
    flops = 2 * (prompt * (int(inner) + attention) + architecture.vocabulary * architecture.width)
    moved = steps * (model.bytes_per_token + cached * DTYPES[model._cache_dtype].itemsize)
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
