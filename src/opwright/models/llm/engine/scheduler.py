"""Decides which streams run: first come, first served, within the cache's budget.

When the cache is full, the latest stream is preempted: it gives up its blocks, and waits at the head of the queue to be
computed again. The earliest may always grow the cache, so every stream ends. Streams are held by weak references, so
one that is dropped frees its blocks at once.
"""

import weakref
from collections import Counter, deque
from collections.abc import Iterable

from opwright.models.llm.context import Context
from opwright.models.llm.engine.stream import Stream
from opwright.models.llm.holding import Holding
from opwright.models.llm.plans import MOST_AHEAD
from opwright.models.llm.prefixes import common_length
from opwright.models.llm.runner import Runner
from opwright.models.llm.state import BLOCK, CHUNK

#: A stream with this many unread updates leaves, until its reader has caught up.
MOST_UNREAD = 128
#: A template may spell this many of the tokens that open an answer otherwise in the next turn, as it drops `<think>`.
OPENING_TOKENS = 8
#: A recurrent state is kept for others only if that spares them this many tokens, since it takes a step of its own.
_WORTH_A_STOP = 2 * BLOCK

Ticket = weakref.ref[Stream]


class Scheduler:
    """`enlist` is for any thread. All else needs the runner's lock."""

    def __init__(self, runner: Runner, max_streams: int, reuses_prefixes: bool) -> None:
        self.max_streams = max_streams
        self.counts: Counter[str] = Counter()
        self._runner = runner
        self._cache = runner.cache
        self._reuses_prefixes = reuses_prefixes
        self._arrivals: deque[Ticket] = deque()
        self._waiting: deque[Ticket] = deque()
        self._running: list[Ticket] = []
        #: How many were running when the cache last had no room for another.
        self._full_with: int | None = None

    def enlist(self, stream: Stream) -> None:
        if not (stream.is_spent or (stream.ticket and stream.ticket())):
            stream.ticket = weakref.ref(stream)
            self._arrivals.append(stream.ticket)

    def has_only(self, stream: Stream) -> bool:
        if len(self._running) + len(self._waiting) + len(self._arrivals) > self.max_streams + 1:
            return False
        return all(each is stream for each in _alive([*self._running, *self._waiting, *self._arrivals]))

    def waiting(self) -> list[Stream]:
        return _alive([*self._waiting, *self._arrivals])

    def sizes(self) -> tuple[int, int]:
        """How many streams run, and how many wait."""
        return len(_alive([*self._running])), len(self.waiting())

    def scheduled(self, now: float, only: Stream | None) -> list[Stream]:
        """The streams of the next step, in order of age. They all have room for it. With `only`, no other is let in."""
        while self._arrivals:
            self._waiting.append(self._arrivals.popleft())
            if (stream := self._waiting[-1]()) and stream.started is None:
                stream.started = now
        for stream in self.tidy():
            if _lags(stream):
                self._release(stream)
                stream.ticket = None
        running = _alive(self._running)
        while len(running) > self.max_streams or (len(running) > 1 and not self._have_room(running, 0)):
            self.preempt(running.pop())
            self._full_with = len(running)
        if self._waiting and len(running) < min(self.max_streams, self._full_with or self.max_streams):
            self._admit(running, only)
        return running

    def unchanged(self, tickets: list[Ticket], steps: int) -> list[Stream]:
        """The streams of a round under way, if they would all be scheduled again after its steps, and no other."""
        streams = _alive(tickets)
        is_full = len(streams) >= min(self.max_streams, self._full_with or self.max_streams)
        if not len(streams) == len(tickets) == len(self._running) or (
            (self._waiting or self._arrivals) and not is_full
        ):
            return []
        return streams if not any(map(_lags, streams)) and self._have_room(streams, steps) else []

    def tidy(self) -> list[Stream]:
        """Let go of the streams that need no more steps. Returns those that run."""
        for ticket in self._running.copy():
            if (stream := ticket()) is None:
                self._running.remove(ticket)
            elif stream.is_spent:
                self._release(stream)
        while self._waiting and not _alive([self._waiting[0]]):
            self._waiting.popleft()
        if self._full_with and len(self._running) < self._full_with:
            self._full_with = None
        return _alive(self._running)

    def preempt(self, stream: Stream) -> None:
        self._release(stream)
        self._waiting.appendleft(weakref.ref(stream))
        self.counts["preemptions"] += 1

    def publish(self, context: Context) -> None:
        if self._reuses_prefixes:
            context.publish()

    def _release(self, stream: Stream) -> None:
        self._running.remove(weakref.ref(stream))
        context, stream.context, stream.guesses = stream.context, None, None
        if context and not stream.error:
            self.publish(context)

    def _admit(self, running: list[Stream], only: Stream | None) -> None:
        """Move streams from the queue to `running`. One that waits for its twin keeps its place, and others pass it."""
        self._expect(running)
        place = 0
        while place < len(self._waiting) and len(running) < self.max_streams:
            stream = self._waiting[place]()
            if stream is None or stream.is_spent:
                del self._waiting[place]
            elif (only and stream is not only) or _awaits_twin(stream) or not self._resume(stream, running):
                place += 1
            elif running and not self._have_room([*running, stream], BLOCK):
                stream.context = None
                self._full_with = len(running)
                return
            else:
                self._count(stream)
                self._running.append(self._waiting[place])
                del self._waiting[place]
                running.append(stream)

    def _resume(self, stream: Stream, running: list[Stream]) -> bool:
        """Give a stream a context, with all that the cache has of it. False if another is about to compute more."""
        context = stream.context or stream.chat_context or self._runner.context()
        context.become(stream.prompt.tokens + stream.chosen, stream.prompt.spans)
        stream.guesses = None
        if self._reuses_prefixes:
            known = context.reuse()
            if twin := _twin(context, running):
                stream.twin = weakref.ref(twin[0]), twin[1]
                twin[0].stops += [twin[1]] if self._cache.is_recurrent else []
                return False
            if self._cache.is_recurrent:
                stops = [known, len(stream.prompt.tokens) - OPENING_TOKENS if stream.is_turn else 0]
                stream.stops = [stop for stop in stops if stop >= context.cached + _WORTH_A_STOP]
        stream.context = context
        return True

    def _count(self, stream: Stream) -> None:
        if stream.context and not stream.was_admitted:
            stream.was_admitted = True
            stream.cached_tokens = stream.context.cached
            self.counts["prompt_tokens"] += len(stream.prompt.tokens)
            self.counts["cached_tokens"] += stream.cached_tokens

    def _expect(self, running: list[Stream]) -> None:
        """Grow the cache once for a crowd, and not again and again as it comes in."""
        crowd = running + _alive(self._waiting[place] for place in range(min(len(self._waiting), self.max_streams)))
        if len(crowd) > 1:
            lengths = [min(len(each.prompt.tokens) + each.answer.most, CHUNK) for each in crowd[: self.max_streams]]
            tokens = sum(length + -length % BLOCK for length in lengths)
            self._cache.allocate(1 << (tokens - 1).bit_length(), len(lengths))

    def _have_room(self, streams: list[Stream], headroom: int) -> bool:
        """For their prompts and a run of steps."""
        wanted: list[tuple[Holding, int]] = []
        for stream in streams:
            assert stream.context
            more = min(MOST_AHEAD + headroom, stream.left) - 1
            wanted.append((stream.context.holding, len(stream.context.tokens) + more))
        return self._cache.has_room(wanted)


def _alive(tickets: Iterable[Ticket]) -> list[Stream]:
    return [stream for ticket in tickets if (stream := ticket()) and not stream.is_spent]


def _lags(stream: Stream) -> bool:
    return len(stream.updates) >= MOST_UNREAD and not stream.is_batch


def _twin(context: Context, running: list[Stream]) -> tuple[Stream, int] | None:
    """A stream that has yet to compute a block which the context needs too, and how many tokens the two share."""
    edge = context.cached + BLOCK
    for stream in running if edge < len(context.tokens) else ():
        other = stream.context
        if other and other.cached < edge and other.pending > 1 and other.tokens[:edge] == context.tokens[:edge]:
            return stream, common_length(other.tokens, context.tokens[:-1])
    return None


def _awaits_twin(stream: Stream) -> bool:
    if stream.twin:
        twin, length = stream.twin[0](), stream.twin[1]
        if twin and twin.ticket and not twin.is_spent and twin.context and twin.context.cached < length:
            return True
        stream.twin = None
    return False
