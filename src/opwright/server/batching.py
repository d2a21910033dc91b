"""Dynamic batching: the texts of requests that wait for an encoder go through it together."""

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

#: A request gives so many texts at a time, so that others get their turn and a hang-up ends its work.
TEXTS_AT_ONCE = 128


class _Job(NamedTuple):
    texts: list[str]
    rows: Future[NDArray[Any]]


class Batcher:
    """It never waits for a batch to fill: one is whatever came while the last one ran."""

    def __init__(self, embed: Callable[[list[str]], NDArray[Any]]) -> None:
        self._embed = embed
        self._waiting: deque[_Job] = deque()
        self._thread = ThreadPoolExecutor(1, "opwright-batcher")

    async def embed(self, texts: list[str]) -> NDArray[Any]:
        parts = []
        for start in range(0, len(texts), TEXTS_AT_ONCE):
            job = _Job(texts[start : start + TEXTS_AT_ONCE], Future())
            self._waiting.append(job)
            self._thread.submit(self._next_batch)
            parts.append(await asyncio.wrap_future(job.rows))
        return np.concatenate(parts)

    def _next_batch(self) -> None:
        jobs = []
        count = 0
        while self._waiting and count < TEXTS_AT_ONCE:
            job = self._waiting.popleft()
            if job.rows.set_running_or_notify_cancel():
                jobs.append(job)
                count += len(job.texts)
        if jobs:
            self._run(jobs)

    def _run(self, jobs: list[_Job]) -> None:
        """If a batch fails, each job runs alone, so that only the one at fault gets the error."""
        try:
            rows = self._embed([text for job in jobs for text in job.texts])
        except Exception as error:
            if len(jobs) == 1:
                jobs[0].rows.set_exception(error)
            else:
                for job in jobs:
                    self._run([job])
            return
        for job in jobs:
            job.rows.set_result(rows[: len(job.texts)])
            rows = rows[len(job.texts) :]
