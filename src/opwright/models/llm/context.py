"""One sequence's tokens, and its share of the cache."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from opwright import Tensor
from opwright.models.llm.cache import Cache
from opwright.models.llm.holding import Holding
from opwright.models.llm.prefixes import Text, common_length
from opwright.models.llm.state import CHUNK, NOWHERE


class Span(NamedTuple):
    """Embeddings, such as an image's, that stand in for those of the tokens from `start` on."""

    start: int
    #: float32 [tokens, width]
    embeddings: Tensor
    #: Equal for equal content, so that a cached span is known again.
    key: Hashable
    #: For M-RoPE, [3, tokens], counted from the span's start. The text after it goes on from the largest.
    positions: NDArray[Any] | None = None
    #: Whether its tokens all see each other.
    bidirectional: bool = False

    @property
    def stop(self) -> int:
        return self.start + len(self.embeddings)


class Context:
    """The first `cached` tokens are in the cache. The others are pending: the runner computes them when it must."""

    def __init__(self, cache: Cache, long_from: int | None, holding: Holding | None = None) -> None:
        self.tokens: list[int] = []
        self.spans: list[Span] = []
        self.holding = holding or Holding({window: [] for window in cache.windows})
        #: Whether the cached tokens were turned by LongRoPE's long factors.
        self.is_long = False
        self._cache = cache
        self._long_from = long_from
        self._token = cache.hold(self.holding)

    @property
    def cached(self) -> int:
        return self.holding.length

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.holding.length

    def extend(self, tokens: Sequence[int]) -> None:
        self.tokens += tokens
        self._choose_factors()

    def commit(self, chosen: Sequence[int]) -> None:
        """Append the tokens that queued steps have chosen. All but the last are in the cache."""
        self.tokens += chosen[:-1]
        self.holding.advance(len(chosen))
        self.extend(chosen[-1:])

    def rewind(self, length: int) -> None:
        self.forget(length)
        del self.tokens[length:]
        self.spans = [span for span in self.spans if span.start < length]

    def forget(self, length: int) -> None:
        """Make the tokens from here on pending again."""
        self._cache.rewind(self.holding, length)
        for span in reversed(self.spans):
            if span.bidirectional and span.start < self.cached < span.stop:  # it is computed whole or not at all
                self._cache.rewind(self.holding, span.start)

    def become(self, tokens: Sequence[int], spans: Sequence[Span] = ()) -> None:
        """Hold this prompt. The cache is kept up to the first difference, but the last token is always pending."""
        same = common_length(self.tokens, tokens[:-1])
        differing = {(span.start, span.key) for span in self.spans} ^ {(span.start, span.key) for span in spans}
        self.rewind(min([same, *(start for start, _ in differing)]))
        self.spans = list(spans)
        self.extend(tokens[len(self.tokens) :])

    def publish(self) -> None:
        """Offer its cached tokens to later sequences."""
        self._cache.prefixes.publish(self._text(), self.holding)

    def reuse(self) -> int:
        """Take the longest start of its tokens that an earlier sequence published, if that is more than it has.

        Returns how many tokens are known. A window or a recurrence may be unable to go on from there.
        """
        found, known = self._cache.prefixes.find(self._text(), len(self.tokens) - 1)
        if found and found.length > self.cached:
            self.holding.adopt(found)
            self.forget(found.length)  # which leaves an image whole
        return known

    def _text(self) -> Text:
        extras = [(span.start, span.stop, span.key) for span in self.spans]
        return Text(self.tokens, [*extras, (0, 1, "long")] if self.is_long else extras)

    def mark(self, length: int) -> None:
        """Keep what it takes to come back to this pending position, which a window or a recurrence would lose."""
        self.holding.mark = max(length, self.cached)
        if self.holding.mark == self.cached:
            self.holding.marked = self.holding.current

    def fork(self) -> "Context":
        twin = Context(self._cache, self._long_from, self.holding.forked())
        twin.tokens, twin.spans, twin.is_long = self.tokens.copy(), self.spans.copy(), self.is_long
        return twin

    def next_chunk(self) -> int:
        """How many of the pending tokens the next step takes. A bidirectional span is a step of its own."""
        start = self.cached
        if span := self.image_ahead():
            return span.stop - start
        edges = [span.start for span in self.spans if span.bidirectional]
        if self._cache.is_recurrent:
            edges.append(self.holding.mark)
        return min([len(self.tokens), start + CHUNK, *(edge for edge in edges if edge > start)]) - start

    def image_ahead(self) -> Span | None:
        return next((span for span in self.spans if span.bidirectional and span.start == self.cached), None)

    @property
    def decodes(self) -> bool:
        """Whether all that is pending is one token, which no embedding stands in for."""
        return len(self.tokens) - self.holding.length == 1 and not (self.spans and self.spans[-1].stop > self.cached)

    def steps_left(self) -> int:
        """How many decode steps may be queued before the cache has to be computed again."""
        return NOWHERE if self.is_long or not self._long_from else self._long_from - self.cached

    def section_positions(self, start: int, size: int) -> list[list[int]]:
        """The three M-RoPE positions of `size` tokens."""
        places = range(start, start + size)
        sections = [list(places) for _ in range(3)]
        shift = 0
        for span in self.spans:
            if span.positions is None:
                continue
            first = span.start + shift
            shift += int(span.positions.max()) + 1 - len(span.embeddings)
            for row, at in enumerate(places):
                for section, own in zip(sections, span.positions) if at >= span.start else ():
                    section[row] = first + int(own[at - span.start]) if at < span.stop else at + shift
        return sections

    def _choose_factors(self) -> None:
        """LongRoPE turns all of a sequence by one set of factors, so crossing its limit voids the cache."""
        if self._long_from and self.is_long != (len(self.tokens) > self._long_from):
            self.forget(0)
            self.is_long = not self.is_long
