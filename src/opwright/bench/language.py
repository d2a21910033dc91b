"""Times a language model's prefill and decode, by the wall clock as `llama-bench` does."""

import math
import shutil
from collections.abc import Iterator, Mapping
from itertools import repeat
from pathlib import Path

import numpy as np

import opwright as ow
from opwright.backends.device import Device
from opwright.bench import llama_bench, shapes
from opwright.bench.results import OURS, KernelSum, Row, Settings, WrongResult
from opwright.bench.timing import on_gpu, settle, wall_clock
from opwright.errors import require
from opwright.models import LanguageModel
from opwright.models.llm.runner import Context, Sampling

_GREEDY = Sampling()
_CHECKED_TOKENS = 4
#: Prefill and decode round activations differently, which moves logits by a few percent. A wrong kernel gives about 1.
_TOLERANCE = 0.15
#: A GPU's tests are short beside the time that `llama-bench` takes to start, so each round has several.
_GPU_REPEATS = 3


class _Trial:
    """A model's context, filled to a depth with random tokens, and the two tests that start there."""

    def __init__(self, model: LanguageModel, depth: int, settings: Settings) -> None:
        longest = depth + max(settings.prefill_tokens, settings.decode_tokens)
        limit = model.context_length
        require(longest <= limit, f"depth {depth} needs a context of {longest}, and the model has {limit}")
        tokens = np.random.default_rng(0).integers(model._network.config.vocabulary, size=longest).tolist()
        self._prompt = tokens[depth:][: settings.prefill_tokens]
        self._steps = tokens[depth:][: settings.decode_tokens]
        self._depth = depth
        self._context = Context(model._network, model.device, model._cache_dtype)
        self._context.reserve(longest)
        if depth:
            self._context.next_token(tokens[:depth], _GREEDY)

    def prefill(self) -> int:
        self._context.length = self._depth
        return self._context.next_token(self._prompt, _GREEDY)

    def decode(self) -> None:
        """As `generate` decodes: each token is chosen from the logits of the one before, and read by the host."""
        self._context.length = self._depth
        list(self._context.following(self._steps[0], _GREEDY, repeat(0), len(self._steps)))

    def check(self) -> float:
        """How far the prompt's last logits lie from those of decoding the same tokens. It also warms both tests up."""
        context = self._context
        last = self._prompt[-_CHECKED_TOKENS:]
        end = len(self._prompt)
        context.length = self._depth
        together = context.step(context.feed(self._prompt), None)[end - len(last) : end].numpy()
        context.length += end - len(last)
        singly = np.concatenate([context.logits([token]) for token in last])
        if not (np.isfinite(together).all() and np.isfinite(singly).all()):
            raise WrongResult("the logits are not finite")
        size = float(np.linalg.norm(singly - singly.mean(axis=-1, keepdims=True)))
        error = float(np.linalg.norm(together - singly)) / size if size else math.inf
        if not error <= _TOLERANCE:
            raise WrongResult(f"the logits of decode and prefill differ by {error:.3g} of their size")
        context.length -= 1
        chosen = {"decode": next(context.following(last[-1], _GREEDY, repeat(0), 1)), "prefill": self.prefill()}
        for test, token in chosen.items():
            if singly[-1].max() - singly[-1, token] > 4 * _TOLERANCE * singly[-1].std():
                raise WrongResult(f"{test} chose token {token}, and the likeliest is {singly[-1].argmax()}")
        return error

    def profile(self, decode: bool) -> list[KernelSum]:
        """The kernels of one step, summed by kind, the slowest first. Decode's is the step halfway through."""
        self._context.length = self._depth + decode * len(self._steps) // 2
        feed = self._context.feed(self._steps[:1] if decode else self._prompt)
        sums: dict[tuple[str, tuple[str, ...]], KernelSum] = {}
        for kernel in self._context.step.profile(feed, _GREEDY).kernels:
            kind = (kernel.template, kernel.operators)
            total = sums.setdefault(kind, KernelSum(*kind))
            total.launches += 1
            total.seconds += kernel.seconds
            total.bytes_moved += kernel.bytes_moved
        return sorted(sums.values(), key=lambda total: -total.seconds)


def measure(
    name: str, device: Device, settings: Settings, folder: Path, ceilings: Mapping[str, float]
) -> Iterator[Row]:
    """A row for prefill and one for decode, at each depth."""
    loading = Row("load", name, device.name)
    with loading.guard(OURS):
        model = ow.models.load(shapes.file_of(name, folder) if shapes.is_named(name) else name, device)
    if loading.failures:
        yield loading
        return
    for depth in settings.depths:
        rows = _rows(name, model, depth, settings)
        _compare(model, depth, settings, *rows)
        for row in rows:
            row.ceiling_rate = ceilings.get(row.ceiling)
            yield row


def _rows(name: str, model: LanguageModel, depth: int, settings: Settings) -> tuple[Row, Row]:
    config = model._network.config
    weights = model._network.weights
    device = model.device
    prompt, steps = settings.prefill_tokens, settings.decode_tokens
    inner = sum(weight.size for key, weight in weights.items() if key.startswith("layers.") and weight.ndim == 2)
    attention = 2 * config.layers * config.heads * config.head_dim * (depth + prompt // 2)
    flops = 2 * (prompt * (inner + attention) + config.vocabulary * config.width)
    cached = 2 * config.layers * config.kv_heads * config.head_dim * np.dtype(model._cache_dtype).itemsize
    moved = steps * (model.bytes_per_token + cached * (depth + steps // 2))
    detail = name + f", depth {depth}" * bool(depth)
    return (
        Row("prefill", f"{prompt} tokens, {detail}", device.name, flops=flops, tokens=prompt, ceiling="matrix"),
        Row("decode", f"{steps} tokens, {detail}", device.name, bytes_moved=moved, tokens=steps, ceiling="read"),
    )


def _compare(model: LanguageModel, depth: int, settings: Settings, prefill: Row, decode: Row) -> None:
    gpu = on_gpu(model.device)
    rows = (prefill, decode)
    repeats = _GPU_REPEATS if gpu else 1
    with prefill.guard(OURS):
        trial = _Trial(model, depth, settings)
        prefill.relative_errors[OURS] = decode.relative_errors[OURS] = trial.check()
    decode.failures.update(prefill.failures)
    program = _peer(model, settings, decode)
    for _ in range(settings.rounds):
        for row in rows:
            if OURS not in row.failures:
                with row.guard(OURS):
                    test = trial.prefill if row is prefill else trial.decode
                    # On a GPU both sides leave out a first repeat, which pays for idle clocks and new graphs.
                    row.seconds.setdefault(OURS, []).extend([wall_clock(test) for _ in range(gpu + repeats)][gpu:])
        if program and llama_bench.NAME not in prefill.failures:
            _peer_round(program, model, depth, settings, repeats, prefill, decode)
    for row in rows:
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
