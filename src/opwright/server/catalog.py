"""The models that are served, each with its queue and its threads, and the choice among them."""

import asyncio
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from pathlib import PurePath
from typing import Any, Generic, Literal, TypeVar

from opwright.errors import ArgumentTypeError, require, type_name
from opwright.models import LanguageModel, SpeechModel, TextEncoder
from opwright.server.batching import Batcher
from opwright.server.limits import Limits
from opwright.server.refusals import Refusal, busy

Model = LanguageModel | TextEncoder | SpeechModel
Task = Literal["generation", "embedding", "reranking", "transcription"]
_M = TypeVar("_M", bound=Model)
_T = TypeVar("_T")
#: A language model's threads only prepare prompts. The others' run the model.
_THREADS: dict[Task, int] = {"generation": 16, "embedding": 2, "reranking": 2, "transcription": 2}


class Served(Generic[_M]):
    def __init__(self, name: str, model: _M, limits: Limits) -> None:
        self.name = name
        self.model = model
        self.task = task_of(name, model)
        self.created = int(time.time())
        #: The answers that are running or waiting.
        self.admitted = 0
        running = model.status().max_streams if isinstance(model, LanguageModel) else _THREADS[self.task]
        self._capacity = running + limits.queue
        self._threads = ThreadPoolExecutor(_THREADS[self.task], f"opwright-{self.task}")

    @contextmanager
    def admit(self, answers: int) -> Iterator[None]:
        """An idle model takes any request, since one that is larger than its queue would else never be served."""
        if self.admitted and self.admitted + answers > self._capacity:
            raise busy(f"the queue of {self.name} is full")
        self.admitted += answers
        try:
            yield
        finally:
            self.admitted -= answers

    def call(self, function: Callable[..., _T], *arguments: Any) -> "asyncio.Future[_T]":
        """Run it off the event loop. If it is cancelled while it waits for a thread, it never runs."""
        return asyncio.get_running_loop().run_in_executor(self._threads, function, *arguments)

    @cached_property
    def batcher(self) -> Batcher:
        assert isinstance(self.model, TextEncoder)
        return Batcher(self.model.embed)


class Catalog:
    def __init__(self, models: Mapping[str, Model], limits: Limits) -> None:
        require(models, "there must be a model to serve")
        self.served: list[Served[Any]] = [Served(name, model, limits) for name, model in models.items()]

    def named(self, name: str) -> Served[Any] | None:
        """By its whole name, or else by a last part that only it has, in any case."""
        found = [each for each in self.served if each.name == name]
        found = found or [each for each in self.served if _short(each.name) == name.lower()]
        return found[0] if len(found) == 1 else None

    def choose(self, name: str | None, task: Task) -> Served[Any]:
        """Clients send names such as "gpt-4o" out of habit, so the only model for a task answers to any."""
        if name and (named := self.named(name)):
            if named.task != task:
                raise Refusal(400, f"model {named.name!r} is for {named.task}, not {task}", "model")
            return named
        able = [each for each in self.served if each.task == task]
        if not able:
            raise Refusal(404, f"no model for {task} is served here", "model", "model_not_found")
        if name and len(able) > 1:
            raise not_served(name, able)
        return able[0]


def not_served(name: str, others: list[Served[Any]]) -> Refusal:
    known = ", ".join(each.name for each in others)
    return Refusal(404, f"model {name!r:.80} is not served here; there are {known}", "model", "model_not_found")


def _short(name: str) -> str:
    return PurePath(name).name.lower().removesuffix(".gguf")


def task_of(name: str, model: object) -> Task:
    if isinstance(model, LanguageModel):
        return "generation"
    if isinstance(model, TextEncoder):
        return "reranking" if model.is_reranker else "embedding"
    if isinstance(model, SpeechModel):
        return "transcription"
    raise ArgumentTypeError(f"{name} must be a LanguageModel, a TextEncoder or a SpeechModel, not {type_name(model)}")
