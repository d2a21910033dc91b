"""Runs rounds for as long as anyone waits for a token, and wakes those who get one.

A lone reader runs its rounds itself. Otherwise a thread of the engine's does, so that Ctrl-C or a slow event loop
reaches no other stream. On a GPU the next round is launched before the last one's tokens are turned into text, and
while the streams stay the same, before they have even been chosen.
"""

import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from queue import SimpleQueue
from time import perf_counter
from typing import Any

from opwright import system
from opwright.errors import OutOfMemoryError
from opwright.models.llm.context import Context
from opwright.models.llm.engine.driver import Driver
from opwright.models.llm.engine.options import Habits, Options, affordable_tokens
from opwright.models.llm.engine.rounds import Choices, Launcher, Round, context_of
from opwright.models.llm.engine.scheduler import Scheduler
from opwright.models.llm.engine.speculation import Speculator
from opwright.models.llm.engine.stream import Stream
from opwright.models.llm.network import Network
from opwright.models.llm.plans import MOST_AHEAD
from opwright.models.llm.runner import Runner

#: About how long a token may wait to be shown because steps are queued ahead.
_AHEAD_SECONDS = 0.008


@dataclass(frozen=True)
class Status:
    """What a model is doing, and has done since it was loaded."""

    #: Generations that get tokens, those that wait for a place or for cache, and the most that run at once.
    running: int
    waiting: int
    max_streams: int
    #: Blocks of 64 tokens: all, those that living sequences hold, and free ones that are remembered for their prefix.
    cache_blocks: int
    held_blocks: int
    prefix_blocks: int
    prompt_tokens: int = 0
    #: Those of the prompt tokens that did not have to be computed.
    cached_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
    #: The guesses of speculation, and those that were right.
    drafted_tokens: int = 0
    accepted_tokens: int = 0


class Engine:
    def __init__(self, network: Network, runner: Runner, options: Options, draft: Runner | None) -> None:
        self.runner = runner
        self.habits = Habits.of(network.devices[0])
        self.options = options
        #: The most decode steps that are queued at once.
        self.most_ahead = MOST_AHEAD
        streams = options.max_streams or self.habits.max_streams
        self.scheduler = Scheduler(runner, streams, options.prefix_cache)
        self.speculator = Speculator(self.habits, draft, self.scheduler.counts) if options.speculate else None
        runner.cache.set_budget(options.cache_tokens or affordable_tokens(network, runner.cache, streams), streams)
        self._launcher = Launcher(runner, self.habits)
        self._driver = Driver(self._drive)
        #: For each stream whose reader waits, a queue or an asyncio future that wakes it.
        self._waiters: dict[Stream, Any] = {}
        self._round: Round | None = None
        self._ahead = 1
        #: The engine's clock stands still while it has no work. These are by that clock.
        self._idle_seconds = self._rested_at = self._launched_at = self._round_seconds = 0.0
        _ENGINES.add(self)

    def wait(self, stream: Stream) -> None:
        """Until the stream has news."""
        while not _has_news(stream):
            self.scheduler.enlist(stream)
            if self.scheduler.has_only(stream) and not self._waiters:
                self._turn(stream)
                continue
            bell: SimpleQueue[None] = SimpleQueue()
            try:
                if self._expect(stream, bell):
                    bell.get()
            finally:
                self._waiters.pop(stream, None)

    async def wait_async(self, stream: Stream) -> None:
        import asyncio  # it is slow to import, and whoever calls this has it already

        while not _has_news(stream):
            self.scheduler.enlist(stream)
            future = asyncio.get_running_loop().create_future()
            try:
                if self._expect(stream, future):
                    await future
            finally:
                self._waiters.pop(stream, None)

    def close(self, stream: Stream) -> None:
        """End a stream where it is. Its place and its blocks are free before the next step."""
        if not stream.has_ended:
            stream.end()
            if stream.ticket:
                self._driver.ring()

    @contextmanager
    def room_for(self, context: Context) -> Iterator[None]:
        """For a sequence that is no stream. If the cache is full, streams give way, so that it need not grow."""
        with ExitStack() as paused:
            paused.enter_context(self.runner.gate)
            paused.enter_context(self.runner.lock)
            running = self.scheduler.tidy()
            count = len(running)
            while running and not self.runner.cache.has_room([(context.holding, len(context.tokens))]):
                self.scheduler.preempt(running.pop())
                self._launcher.forget()
            if len(running) == count:
                paused.close()
            yield

    def status(self) -> Status:
        scheduler = self.scheduler
        return Status(*scheduler.sizes(), scheduler.max_streams, *self.runner.cache.usage(), **scheduler.counts.copy())

    def forget_threads(self) -> None:
        """In a forked child, which has none of them."""
        self._waiters.clear()
        self._driver.forget_thread()

    def _expect(self, stream: Stream, waiter: Any) -> bool:
        """Ask for the waiter to be woken. False if the news has come meanwhile."""
        self._waiters[stream] = waiter
        if _has_news(stream) or not stream.ticket:
            return False
        self._driver.ring()
        return True

    def _drive(self) -> bool:
        self._turn(None)
        return bool(self._waiters)

    def _turn(self, only: Stream | None) -> None:
        """Collect a round, launch one, or both. A reader that does this itself lets `only` its own stream in."""
        with self.runner.gate:
            pass
        with self.runner.lock:
            # A round that nobody has waited for is taken to have lasted as long as the one before.
            working = self._round_seconds if self._round else 0.0
            self._idle_seconds = max(self._idle_seconds, perf_counter() - self._rested_at - working)
            try:
                if self._waiters or (only and self.scheduler.has_only(only)):
                    self._advance(only)
            except Exception as error:
                self._fail(error)
            self.scheduler.tidy()
            self._rested_at = self._now()
        self._wake()

    def _advance(self, only: Stream | None) -> None:
        latest, self._round = self._round, None
        if latest is None:
            self._launch(only)
            return
        self._round = self._following(latest)
        choices = latest.collect()
        times = self._launched_at, self._now()
        self._learn(latest, choices, times[1] - times[0])
        if self._round:
            self._launched_at = times[1]
            self._deliver(choices, *times)
            return
        # A grammar needs its token before the next step. A first token is not kept waiting for a plan to compile.
        later = [each for each in choices if self.habits.overlaps and not each[0].is_constrained]
        if all(len(stream.chosen) == 1 for stream, _ in later):
            later = []
        self._deliver(choices if not later else [each for each in choices if each[0].is_constrained], *times)
        try:
            if later:
                self._launch(only)
        finally:
            self._deliver(later, *times)

    def _deliver(self, choices: Sequence[Choices], start: float, stop: float) -> None:
        for stream, columns in choices:
            if stream.has_ended:
                continue
            if stream.is_constrained and not self.scheduler.has_only(stream):
                stream.deliver_within_budget(columns, start, stop)
            else:
                stream.deliver(columns, start, stop)

    def _following(self, latest: Round) -> Round | None:
        """Launch a run of steps behind one that is under way. A recurrent state would lose the end of the first."""
        if latest.tokens is None or not self.habits.chains or self.runner.cache.is_recurrent or self.most_ahead < 2:
            return None
        streams = self.scheduler.unchanged(latest.tickets, latest.steps)
        if not streams or (self.speculator and self.speculator.may_guess(streams)):
            return None
        steps = self._steps(streams, latest.steps)
        return self._launcher.decodes(streams, steps, latest) if steps > 0 else None

    def _launch(self, only: Stream | None) -> None:
        self._launched_at = self._now()
        streams = self.scheduler.scheduled(self._launched_at, only)
        decoding = [stream for stream in streams if context_of(stream).decodes]
        if len(decoding) < len(streams):
            self._launch_prompts([stream for stream in streams if not context_of(stream).decodes], decoding)
        elif self.speculator and (drafts := self.speculator.drafts(streams)):
            self._round = self._launcher.verifies(streams, drafts)
        elif streams:
            self._round = self._launcher.decodes(streams, self._steps(streams))

    def _launch_prompts(self, prompting: list[Stream], decoding: list[Stream]) -> None:
        before = [context_of(stream).cached for stream in prompting]
        self._round = self._launcher.prompts(prompting, decoding)
        for stream, cached in zip(prompting, before):
            if context_of(stream).cached > cached:
                self.scheduler.publish(context_of(stream))

    def _steps(self, streams: list[Stream], queued: int = 0) -> int:
        """How many more decode steps to queue. A grammar's mask depends on the token before, so then none is ahead."""
        if any(each.is_constrained for each in streams) or all(len(each.chosen) + queued < 2 for each in streams):
            return 1 - queued
        left = min(min(stream.left, context_of(stream).steps_left()) for stream in streams)
        steps = min(self._ahead, self.most_ahead, left - queued)
        return self.speculator.plain_steps(streams, steps) if self.speculator else steps

    def _learn(self, latest: Round, choices: list[Choices], seconds: float) -> None:
        self._round_seconds = seconds
        self.scheduler.counts["generated_tokens"] += sum(len(columns) for _, columns in choices)
        if latest.steps and not latest.drafts and seconds > 0:
            steps = (_AHEAD_SECONDS + self.habits.stream_seconds * len(choices)) * latest.steps / seconds
            self._ahead = max(1, int(steps) + self.habits.overlaps)
        if self.speculator and latest.steps:
            self.speculator.learn(latest, choices, seconds)

    def _fail(self, error: Exception) -> None:
        """A round has failed. If it was only too large for the memory, fewer streams run from now on."""
        streams = self.scheduler.tidy()
        self._round = None
        self._launcher.forget()
        if isinstance(error, OutOfMemoryError) and len(streams) > 1:
            self.scheduler.max_streams = len(streams) // 2
            for stream in reversed(streams):
                self.scheduler.preempt(stream)
            return
        for stream in streams or self.scheduler.waiting()[:1]:
            stream.end(error)

    def _now(self) -> float:
        return perf_counter() - self._idle_seconds

    def _wake(self) -> None:
        """Each event loop is called once, since that gives up the GIL."""
        futures: dict[Any, list[Any]] = {}
        for stream in [each for each in list(self._waiters) if _has_news(each) or not each.ticket]:
            waiter = self._waiters.pop(stream, None)
            if isinstance(waiter, SimpleQueue):
                waiter.put(None)
            elif waiter is not None:
                futures.setdefault(waiter.get_loop(), []).append(waiter)
        for loop, waiting in futures.items():
            with suppress(RuntimeError):  # the loop is closed
                loop.call_soon_threadsafe(_resolve, waiting)


_ENGINES: weakref.WeakSet[Engine] = weakref.WeakSet()
_paused_for_fork = threading.local()


def _before_fork() -> None:
    """Wait for the steps under way, which a child would see half done, with their locks held for ever."""
    _paused_for_fork.locks = locks = ExitStack()
    for engine in list(_ENGINES):
        locks.enter_context(engine.runner.gate)
        locks.enter_context(engine.runner.lock)


def _after_fork() -> None:
    _paused_for_fork.locks.close()


def _in_child() -> None:
    for engine in _ENGINES:
        engine.forget_threads()
    _after_fork()


system.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)


def _has_news(stream: Stream) -> bool:
    return stream.has_ended or bool(stream.updates and not stream.is_batch)


def _resolve(futures: Iterable[Any]) -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)
