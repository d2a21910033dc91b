"""Runs trials in other processes, so that a driver's crash or hang fails one trial and the run goes on."""

import os
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from multiprocessing.connection import wait
from time import monotonic
from typing import Any

from opwright.check.job import Job
from opwright.check.report import Outcome
from opwright.check.trials import Trial
from opwright.errors import DeviceError
from opwright.system import children

#: Starting, surveying and compiling a batch have at least this long, whatever the limit for a trial.
_SETUP_SECONDS = 120.0
#: A batch and whether to compile it together, or the operators to leave out of a survey.
_Task = tuple[Sequence[Trial], bool] | frozenset[str]


class _Worker:
    def __init__(self, job: Job) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        command = [sys.executable, "-P", "-m", "opwright.check.worker"]
        # Its standard input closes when this process ends, in whatever way, and that ends it too.
        self._process, self.connection = children.start_connected(
            command,
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=self._log,
            env={"OPENBLAS_NUM_THREADS": "1", **os.environ},  # its idle threads would spin on the other workers' cores
        )
        self.send(job)
        #: "starting", "idle", "surveying", "compiling" or "running".
        self.state = "starting"
        self.pending: deque[Trial] = deque()
        self.planning: Trial | None = None
        self.deadline = monotonic() + _SETUP_SECONDS

    def send(self, message: Any) -> None:
        with suppress(OSError):  # if it has died, the next read says so
            self.connection.send(message)

    def stop(self, grace: float = 0) -> str:
        """End it, and say how it ended."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(grace)
        self._process.kill()
        self._process.communicate()
        self.connection.close()
        with self._log:
            self._log.seek(max(0, self._log.seek(0, 2) - 2000))
            last = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
        return ": ".join([children.ending(self._process.returncode), *last])


class Workers:
    """Processes that take batches from one queue."""

    def __init__(self, job: Job, count: int, timeout: float) -> None:
        self._job = job
        self._count = min(count, children.MOST_AWAITED)
        self._timeout = timeout
        self._workers: list[_Worker] = []
        self._unplannable: frozenset[str] = frozenset()

    def close(self) -> None:
        while self._workers:
            self._workers.pop().stop()

    def work(self, batches: Sequence[Sequence[Trial]], survey: dict[str, Trial] | None) -> Iterator[Outcome | None]:
        queue: deque[_Task] = deque([self._unplannable] * (survey is not None))
        ways = max(1, len(self._workers) // max(1, len(batches)))  # split batches until every worker has one
        queue += [(batch[at::ways], True) for batch in batches for at in range(min(ways, len(batch)))]
        while queue or any(worker.state not in ("idle", "starting") for worker in self._workers):
            self._assign(queue)
            busy = [worker for worker in self._workers if worker.state != "idle"]
            soonest = min(worker.deadline for worker in busy) - monotonic()
            ready = wait([worker.connection for worker in busy], min(max(0.0, soonest), _SETUP_SECONDS))
            for worker in busy:
                if worker.connection in ready:
                    yield from self._receive(worker, queue, survey)
                elif monotonic() > worker.deadline and not worker.connection.poll():
                    yield from self._replace(worker, queue, survey, hung=True)

    def _assign(self, queue: deque[_Task]) -> None:
        for worker in self._workers:
            if queue and worker.state == "idle":
                worker.send(task := queue.popleft())
                worker.state = "surveying" if isinstance(task, frozenset) else "compiling"
                worker.pending = deque(() if isinstance(task, frozenset) else task[0])
                worker.deadline = monotonic() + max(self._timeout, _SETUP_SECONDS)
        starting = sum(worker.state == "starting" for worker in self._workers)
        self._workers += [
            _Worker(self._job) for _ in range(min(len(queue) - starting, self._count - len(self._workers)))
        ]

    def _receive(
        self, worker: _Worker, queue: deque[_Task], survey: dict[str, Trial] | None
    ) -> Iterator[Outcome | None]:
        try:
            message = worker.connection.recv()
        except (EOFError, OSError):
            yield from self._replace(worker, queue, survey, hung=False)
            return
        was, worker.deadline = worker.state, monotonic() + self._timeout
        if isinstance(message, Trial):
            worker.planning = message
            return
        if was == "surveying" and survey is not None:
            survey.update(message)
        if was == "running":
            worker.pending.popleft()
        worker.state = "running" if worker.pending else "idle"
        if was == "running":
            yield message
            if message and "DeviceError" in message.message:  # a lost device would fail every trial after it
                self._retire(worker, queue)

    def _retire(self, worker: _Worker, queue: deque[_Task], grace: float = 0) -> str:
        self._workers.remove(worker)
        if worker.pending:  # one at a time if compiling them together is what failed
            queue.appendleft((list(worker.pending), worker.state != "compiling"))
        return worker.stop(grace)

    def _replace(
        self, worker: _Worker, queue: deque[_Task], survey: dict[str, Trial] | None, hung: bool
    ) -> Iterator[Outcome]:
        culprit = worker.pending.popleft() if worker.state == "running" else None
        ending = self._retire(worker, queue, grace=0 if hung else 5)
        if worker.state == "surveying" and worker.planning and survey is not None:
            survey[worker.planning.name] = worker.planning  # the trial that crashed the survey runs, and is reported
            self._unplannable |= {worker.planning.operator}
            queue.appendleft(self._unplannable)
        elif worker.state in ("starting", "surveying"):
            raise DeviceError(f"a worker process {'hung' if hung else f'ended ({ending})'} while {worker.state}")
        if culprit is not None:
            what = f"it hung: no answer in {self._timeout:g} s" if hung else f"it crashed its process ({ending})"
            yield Outcome(culprit, "failed", what)
