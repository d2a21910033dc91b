"""Runs batches of sequences through a network, over one paged cache."""

import threading
import weakref
from bisect import bisect_left
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

import opwright as ow
from opwright import Tensor
from opwright.errors import ArgumentError
from opwright.models.llm.cache import Cache
from opwright.models.llm.context import Context
from opwright.models.llm.feeds import (
    Groups,
    Integers,
    Members,
    Part,
    arranged,
    decode_feeds,
    inserts,
    padded_batch,
    step_feed,
)
from opwright.models.llm.network import Network
from opwright.models.llm.plans import MOST_AHEAD, DecodeQueue, Forward, Insert, Output, Queued
from opwright.models.llm.sampling import Head
from opwright.models.llm.step import Layout
from opwright.models.llm.tables import BlockTables, blocks_needed, widths_up_to


class Runner:
    """Any thread may call it, and steps take turns. A context belongs to one caller at a time."""

    def __init__(self, network: Network, cache_dtype: str) -> None:
        architecture = network.architecture
        kinds = [layer.mixer.state for layer in architecture.layers]
        #: The functions that close over the cache's states. The cache drops them before it replaces those.
        self._closures: dict[object, Any] = {}
        runner = weakref.proxy(self)  # a cycle would keep a dropped model's weights until the collector runs
        self.cache = Cache(kinds, network.devices, cache_dtype, architecture.context, lambda: runner._closures.clear())
        self.vocabulary = architecture.vocabulary
        self.context_length = architecture.context
        #: Where the logits lie.
        self.head_device = network.ends["output"].device
        #: Whether the head of a lone sequence, or of a greedy batch, gets a plan of the whole model. That is a little
        #: faster, but slow to make.
        self.fuses_heads = True
        #: The entries that a block table may have on the device. Attention is planned for that many, so a step takes
        #: the least that will do.
        self.table_widths = widths_up_to(architecture.context)
        #: It is held for a step. A caller that steps without pause passes the `gate` first, where others wait.
        self.lock = threading.RLock()
        self.gate = threading.RLock()
        self._architecture = architecture
        self._device = network.devices[0]
        self._traits = (self.cache.windows, bool(architecture.long_from), architecture.has_sections)
        self._forward = Forward(network, self.cache)
        self._tables: dict[tuple[int, int], BlockTables] = {}

    def context(self) -> Context:
        return Context(self.cache, self._architecture.long_from)

    def reserve(self, context: Context, length: int) -> None:
        with self.gate, self.lock:
            self.cache.reserve(context.holding, length)

    def step(
        self,
        parts: Sequence[Part],
        output: Output,
        arguments: Sequence[Any] = (),
        randoms: Sequence[int] = (),
        groups: Groups | None = None,
    ) -> Tensor:
        """Add some pending tokens of each sequence to the cache, in one forward pass.

        The result's first rows are those of the parts, in order. With `output.every` there must be one part.
        A head's arguments need a row for each member that `arranged` gives, so those of the padding come last.
        """
        with self.lock:
            layout, feed, tables, spans = self.prepared(parts, randoms, groups)
            forward = self.whole_step if layout.decodes and not spans else self._forward
            result: Tensor = forward(layout, output, feed, tables, arguments, spans)
            for context, count in _counts(parts).items():
                context.holding.advance(count)
        return result

    def prepared(
        self, parts: Sequence[Part], randoms: Sequence[int] = (), groups: Groups | None = None
    ) -> tuple[Layout, Tensor, Tensor, list[Insert]]:
        """Give the parts their blocks. Returns the step's layout, feed, block tables and spans' embeddings."""
        for context, count in _counts(parts).items():
            if context.pending > 1:
                self.cache.reserve(context.holding, len(context.tokens))
            self.cache.prepare(context.holding, count)
        groups, members = arranged(parts, groups)
        bidirectional = any(part.context.spans and part.context.image_ahead() for part in parts)
        assert len(parts) == 1 or not bidirectional, "an image whose tokens see each other is a step of its own"
        layout = Layout(groups, *self._traits, bidirectional)
        array, tables = self._tables_of(members)
        feed = ow.tensor(step_feed(layout, members, array, parts, randoms), device=self._device)
        return layout, feed, tables, inserts(groups, members)

    @property
    def whole_step(self) -> Any:
        """The forward pass as one compiled function."""
        if "step" not in self._closures:
            self._closures["step"] = self._forward.compiled(self._forward.__call__)
        return self._closures["step"]

    def last(
        self, context: Context, kind: Literal["hidden", "logits"] | Head, arguments: Sequence[Any] = (), random: int = 0
    ) -> NDArray[Any]:
        """Compute the pending tokens, of which there must be one at least, and give the output after the last."""
        while (count := context.next_chunk()) < context.pending:
            with self.gate:
                self.step([Part(context, count)], Output())
        with self.gate:
            result = self.step([Part(context, count)], Output(kind), arguments, [random])
        return result.numpy()[0]  # type: ignore[no-any-return]

    def every(self, context: Context, kind: Literal["hidden", "logits"], count: int) -> NDArray[Any]:
        """Compute the pending tokens, and give the outputs after the last `count` of them."""
        width = self._architecture.vocabulary if kind == "logits" else self._architecture.width
        out = np.empty((count, width), np.float32)
        while context.pending:
            size = context.next_chunk()
            stop = count - context.pending + size
            with self.gate:
                rows = self.step([Part(context, size)], Output(kind, every=True) if stop > 0 else Output())
            if stop > 0:
                out[max(stop - size, 0) : stop] = rows[max(size - stop, 0) : size].numpy()
        return out

    def choose(self, logits: Tensor, head: Head, arguments: Sequence[Any], randoms: Integers) -> Tensor:
        """A head's choice for each row of logits."""
        random = ow.tensor(randoms, device=logits.device) if head.draws else None
        return head(logits, random, *arguments, run=self._forward.stage)

    def queue(
        self,
        parts: Sequence[Part],
        tokens: Sequence[int] | Tensor,
        head: Head,
        arguments: Sequence[Any],
        randoms: Integers,
        rows: int | None = None,
    ) -> Queued:
        """Queue decode steps for parts of one token each, and return at once. The caller holds the lock.

        `randoms` is [steps, parts], and a head's arguments have `rows`, by default `padded_batch`. The sequences are
        as before until `Context.commit`, so any step may be taken back. `tokens` may be those of an earlier run.
        """
        steps = len(randoms)
        layout = Layout(((rows or padded_batch(len(parts)), 1),), *self._traits)
        members = [*parts, *[None] * (layout.rows - len(parts))]
        for context, offset in {context: offset for context, _, offset in parts}.items():
            self.cache.prepare(context.holding, offset + steps)
        array, tables = self._tables_of(members)
        known, awaited = ((), tokens) if isinstance(tokens, Tensor) else (tokens, None)
        feeds = decode_feeds(layout, members, array, known, randoms)
        key = (layout, tables.shape)
        is_usual = layout.rows == 1 or head == Head()
        fused = head if (self.fuses_heads and is_usual) or (key, head) in self._closures else None
        queue: DecodeQueue | None = self._closures.get((key, fused))
        if queue is None:
            queue = self._closures[key, fused] = DecodeQueue(self._forward, layout, fused, len(feeds[0]), tables)
        return queue.run(feeds, awaited, steps, tables, head, arguments)

    def decode(
        self, contexts: Sequence[Context], head: Head, arguments: Sequence[Any], randoms: Sequence[Sequence[int]]
    ) -> Integers:
        """Choose and append tokens for sequences that have one pending each, as [steps, sequences, columns].

        `randoms` is [steps, sequences]. A sequence that reaches LongRoPE's limit is all pending again.
        """
        for context in contexts:
            if context.pending != 1:
                raise ArgumentError(f"a sequence has {context.pending} pending tokens, and decode takes one")
            if len(randoms) > (left := min(context.steps_left(), MOST_AHEAD)):
                raise ArgumentError(f"randoms has {len(randoms)} steps, and only {left} can be queued")
        parts = [Part(context, 1) for context in contexts]
        with self.gate, self.lock:
            result = self.queue(
                parts, [each.tokens[-1] for each in contexts], head, arguments, np.array(randoms, np.uint32)
            )
            chosen: Integers = result.choices.numpy()[: len(randoms), : len(contexts)]
            for context, tokens in zip(contexts, chosen[:, :, 0].T.tolist()):
                context.commit(tokens)
        return chosen

    def _tables_of(self, members: Members) -> tuple[NDArray[np.int32], Tensor]:
        shape = (len(members), self.table_widths[bisect_left(self.table_widths[:-1], blocks_needed(members))])
        if shape not in self._tables:
            self._tables[shape] = BlockTables(self.cache.windows, *shape, self._device)
        return self._tables[shape].array, self._tables[shape].updated(members)


def _counts(parts: Sequence[Part]) -> dict[Context, int]:
    """How many tokens each sequence has in all its parts."""
    counts: dict[Context, int] = {}
    for context, tokens, _ in parts:
        counts[context] = counts.get(context, 0) + tokens
    return counts
