"""Runs batches of sequences through a network, over one paged cache."""

import threading
import weakref
from collections.abc import Iterator, Sequence
from itertools import islice
from time import perf_counter
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

import opwright as ow
from opwright import Tensor
from opwright.errors import ArgumentError
from opwright.models.llm.cache import Cache
from opwright.models.llm.context import Context
from opwright.models.llm.feeds import Part, arranged, decode_feeds, inserts, padded_batch, step_feed
from opwright.models.llm.network import Network
from opwright.models.llm.plans import MOST_AHEAD, DecodeQueue, Forward, Head, Insert, Output
from opwright.models.llm.step import Layout

#: The longest that a token may wait to be shown because steps are queued ahead.
_AHEAD_SECONDS = 0.01


class Runner:
    """Any thread may call it, and steps take turns. A context belongs to one caller at a time."""

    def __init__(self, network: Network, cache_dtype: str) -> None:
        architecture = network.architecture
        kinds = [layer.mixer.state for layer in architecture.layers]
        #: The functions that close over the cache's states. The cache drops them before it replaces those.
        self._closures: dict[object, Any] = {}
        runner = weakref.proxy(self)  # a cycle would keep a dropped model's weights until the collector runs
        self.cache = Cache(kinds, network.devices, cache_dtype, architecture.context, lambda: runner._closures.clear())
        self._architecture = architecture
        self._device = network.devices[0]
        self._traits = (self.cache.windows, bool(architecture.long_from), architecture.has_sections)
        self._forward = Forward(network, self.cache)
        self._lock = threading.RLock()
        self._uploaded: tuple[object, Tensor] | None = None

    def context(self) -> Context:
        return Context(self.cache, self._architecture.long_from)

    def reserve(self, context: Context, length: int) -> None:
        with self._lock:
            self.cache.reserve(context.holding, length)

    def step(
        self, parts: Sequence[Part], output: Output, arguments: Sequence[Any] = (), randoms: Sequence[int] = ()
    ) -> Tensor:
        """Add some pending tokens of each sequence to the cache, in one forward pass.

        The result's first rows are those of the parts, in order. With `output.every` there must be one part.
        A head's arguments need a row for each member that `arranged` gives, so those of the padding come last.
        """
        with self._lock:
            layout, feed, tables, spans = self.prepared(parts, randoms)
            forward = self.whole_step if layout.decodes and not spans else self._forward
            result: Tensor = forward(layout, output, feed, tables, arguments, spans)
            for context, count in parts:
                context.holding.advance(count)
        return result

    def prepared(
        self, parts: Sequence[Part], randoms: Sequence[int] = ()
    ) -> tuple[Layout, Tensor, Tensor, list[Insert]]:
        """Give the parts their blocks. Returns the step's layout, feed, block tables and spans' embeddings."""
        for context, count in parts:
            self.cache.reserve(context.holding, len(context.tokens))
            self.cache.prepare(context.holding, count)
        groups, members = arranged(parts)
        bidirectional = any(part.context.image_ahead() for part in parts)
        assert len(parts) == 1 or not bidirectional, "an image whose tokens see each other is a step of its own"
        layout = Layout(groups, *self._traits, bidirectional)
        feed = ow.tensor(step_feed(layout, members, parts, randoms), device=self._device)
        return layout, feed, self._tables([part and part.context for part, _, _ in members]), inserts(members)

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
            self.step([Part(context, count)], Output())
        return self.step([Part(context, count)], Output(kind), arguments, [random]).numpy()[0]  # type: ignore[no-any-return]

    def every(self, context: Context, kind: Literal["hidden", "logits"], count: int) -> NDArray[Any]:
        """Compute the pending tokens, and give the outputs after the last `count` of them."""
        width = self._architecture.vocabulary if kind == "logits" else self._architecture.width
        out = np.empty((count, width), np.float32)
        while context.pending:
            size = context.next_chunk()
            stop = count - context.pending + size
            rows = self.step([Part(context, size)], Output(kind, every=True) if stop > 0 else Output())
            if stop > 0:
                out[max(stop - size, 0) : stop] = rows[max(size - stop, 0) : size].numpy()
        return out

    def decode(
        self, contexts: Sequence[Context], head: Head, arguments: Sequence[Any], randoms: Sequence[Sequence[int]]
    ) -> NDArray[np.uint32]:
        """Choose tokens for sequences that have one pending each, as [steps, sequences, the head's columns].

        `randoms` is [steps, sequences]. The steps are queued together, and the chosen tokens are appended.
        A head's arguments need `padded_batch` rows. A sequence that reaches LongRoPE's limit is all pending again.
        """
        for context in contexts:
            if context.pending != 1:
                raise ArgumentError(f"a sequence has {context.pending} pending tokens, and decode takes one")
            if len(randoms) > (left := min(context.steps_left(), MOST_AHEAD)):
                raise ArgumentError(f"randoms has {len(randoms)} steps, and only {left} can be queued")
        layout = Layout(((padded_batch(len(contexts)), 1),), *self._traits)
        with self._lock:
            for context in contexts:
                self.cache.prepare(context.holding, len(randoms))
            feeds = decode_feeds(layout, contexts, randoms)
            tables = self._tables([*contexts, *[None] * (layout.rows - len(contexts))])
            key = (layout, head, self.cache.table_width)
            queue: DecodeQueue | None = self._closures.get(key)
            if queue is None:
                queue = self._closures[key] = DecodeQueue(self._forward, layout, head, len(feeds[0]), tables)
            chosen = queue.run(feeds, len(randoms), tables, arguments)[:, : len(contexts)]
            for context, tokens in zip(contexts, chosen[:, :, 0].T.tolist()):
                context.tokens += tokens[:-1]
                context.holding.advance(len(tokens))
                context.extend(tokens[-1:])
        return chosen

    def continuation(
        self,
        context: Context,
        head: Head,
        arguments: Sequence[Any],
        randoms: Iterator[int],
        count: int,
        most_ahead: int = MOST_AHEAD,
    ) -> Iterator[list[int]]:
        """Yield the head's columns for each of the `count` tokens that follow the pending ones.

        Steps are queued ahead, so that the device never waits for the host. The context may thus hold a few tokens
        more than the caller has taken.
        """
        ahead = 1
        while count > 0:
            if context.pending > 1 or (context.spans and context.spans[-1].stop > context.cached):
                chosen = [self.last(context, head, arguments, next(randoms)).tolist()]
                context.extend(chosen[0][:1])
            else:
                start = perf_counter()
                bits = [[each] for each in islice(randoms, min(ahead, count, context.steps_left()))]
                chosen = self.decode([context], head, arguments, bits)[:, 0].tolist()
                ahead = max(1, min(most_ahead, int(_AHEAD_SECONDS * len(bits) / (perf_counter() - start))))
            count -= len(chosen)
            yield from chosen

    def _tables(self, contexts: Sequence[Context | None]) -> Tensor:
        """[windows, sequences, blocks]. They seldom change from one step to the next, and are then not sent again."""
        width = self.cache.table_width
        tables = [
            [each.holding.tables[window][:] if each else [] for each in contexts] for window in self.cache.windows
        ]
        if not self._uploaded or self._uploaded[0] != (tables, width):
            array = np.zeros((len(tables), len(contexts), width), np.int32)
            for rows, lists in zip(array, tables):
                for row, table in zip(rows, lists):
                    row[: len(table)] = table
            self._uploaded = (tables, width), ow.tensor(array, device=self._device)
        return self._uploaded[1]
