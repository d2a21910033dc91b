"""Runs each kind of step once, so that no request ever waits for a plan to be traced or a kernel to be compiled."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

import opwright as ow
from opwright.models.llm.context import Context
from opwright.models.llm.controls.request import Sampling
from opwright.models.llm.engine.engine import Engine
from opwright.models.llm.feeds import BUCKETS, Groups, Part, padded_batch
from opwright.models.llm.holding import blocks_of
from opwright.models.llm.plans import Output
from opwright.models.llm.runner import Runner
from opwright.models.llm.sampling import Row, Sampler
from opwright.models.llm.state import CHUNK
from opwright.models.llm.tables import widths_up_to

#: The first two are the usual ones. Together they take every stage of a head.
_ROWS = (
    Row(Sampling()),
    Row(Sampling(temperature=1.0)),
    Row(Sampling(temperature=1.0, top_k=2, logit_bias={0: 1.0}, presence_penalty=1.0, logprobs=1), [0], masked=True),
    Row(Sampling(logprobs=0)),
)


def warm_up(engine: Engine, context_length: int) -> None:
    """Plans depend on the sizes of the cache and of its tables, so those are fixed first."""
    runner = engine.runner
    streams = engine.scheduler.max_streams
    tokens = engine.options.cache_tokens or streams * min(context_length, engine.habits.warm_tokens)
    rows = max(streams, engine.habits.verified_rows if engine.speculator else 1)
    with runner.gate, runner.lock:
        runner.cache.allocate(tokens, streams)
        runner.cache.keep_size()
        for _ in _each_width(runner, engine.habits.warm_widths, context_length):
            _warm_prompts(runner, context_length)
            _warm_mixes(engine)
            for count in _batches(rows):
                _warm_decodes(runner, count)
        if engine.speculator and (draft := engine.speculator.draft):
            draft.cache.allocate(min(tokens, 2 * context_length), streams)
            for _ in _each_width(draft, engine.habits.warm_widths, min(context_length, draft.context_length)):
                _warm_prompts(draft, min(context_length, draft.context_length))
                _warm_decodes(draft, 1)


def _each_width(runner: Runner, widths: Sequence[int], context_length: int) -> Iterator[None]:
    """Make each the only width of the runner's tables for a while. From then on it has those and no others."""
    most = blocks_of(runner.context_length)
    enough = next(width for width in widths_up_to(runner.context_length) if width >= blocks_of(context_length))
    kept = [*(width for width in widths if width < enough), enough]
    try:
        for width in kept:
            runner.table_widths = [width]
            yield
    finally:
        runner.table_widths = sorted({*kept, most})


def _warm_mixes(engine: Engine) -> None:
    runner = engine.runner
    for groups in _mixes(engine):
        for first in _batches(groups[0][0]):
            runner.step([Part(_context(runner, 2), 2)], Output("logits", first=first), groups=groups)
        runner.step([Part(_context(runner, 2), 2)], Output(), groups=groups)


def _batches(most: int) -> list[int]:
    return [1 << power for power in range(padded_batch(most).bit_length())]


def _mixes(engine: Engine) -> Iterator[Groups]:
    piece = engine.habits.piece
    for decodes in sorted({max(piece, count) for count in _batches(engine.scheduler.max_streams)}):
        for count in engine.habits.piece_counts if engine.scheduler.max_streams > 1 else ():
            if not engine.runner.cache.is_recurrent:
                yield (decodes, 1), (count, piece)
            elif count * piece <= CHUNK:
                yield (decodes, 1), (1, count * piece)


def _context(runner: Runner, tokens: int) -> Context:
    context = runner.context()
    context.extend([0] * tokens)
    return context


def _warm_prompts(runner: Runner, context_length: int) -> None:
    for smaller, size in pairwise(BUCKETS):
        for output in (Output(), Output("logits", first=1)) if smaller < context_length else ():
            context = _context(runner, min(size, context_length))
            runner.step([Part(context, context.pending)], output)
    context.rewind(1)
    runner.cache.prepare(context.fork().holding, 1)  # which copies a block


def _warm_decodes(runner: Runner, count: int) -> None:
    randoms = np.zeros((1, count), np.uint32)
    logits = runner.step([Part(_context(runner, 2), 2)], Output("logits", first=1))
    logits = ow.copy(ow.broadcast_to(logits, (count, runner.vocabulary)))
    for number, row in enumerate(_ROWS):
        runner.fuses_heads = count == 1 and number < 2
        sampler = Sampler([row] * count, runner.vocabulary, runner.head_device)
        runner.choose(logits, sampler.head, sampler.arguments, randoms[0])
        parts = [Part(_context(runner, 1), 1)]
        queued = runner.queue(parts, [0], sampler.head, sampler.arguments, randoms[:, :1], count)
        runner.queue(parts, queued.tokens, sampler.head, sampler.arguments, randoms[:, :1], count).choices.numpy()
