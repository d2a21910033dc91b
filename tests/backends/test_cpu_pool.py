import os
import signal
import subprocess
import sys
import threading
import time
from functools import cache
from unittest import mock

import numpy as np
import pytest

from opwright import ir
from opwright.backends.cpu import pool
from opwright.backends.cpu.device import CpuDevice
from opwright.backends.device import Header, Slot, Step
from opwright.errors import ArgumentError
from opwright.ir.kernel import buffer, build_kernel, scalar
from opwright.system import processors

SIZES = (1, 2, 3, 97, 5, 64, 1, 97)


@cache
def counting_function():
    """Each group adds a number to its own counter, so one that is lost or run twice shows."""
    device, counts, add = CpuDevice(), buffer(0, ir.i32, writable=True), scalar(0, ir.i32)

    def body():
        counts[ir.group_id()] = counts[ir.group_id()] + add

    kernel = build_kernel("count_groups", body, [counts], [add], 1, device.capabilities)
    return device.function(device.load(device.compile([kernel])), Header.of(kernel)), Header.of(kernel)


def counts_are_right(threads, runs=50):
    device = CpuDevice()
    with mock.patch.object(processors, "usable_cores", return_value=pool.MAX_THREADS):  # as on a larger machine
        device.threads = threads
    steps = [Step(*counting_function(), size, (Slot(0, 0),), (n + 1,), True) for n, size in enumerate(SIZES)]
    counts, memory, program = np.zeros(100, np.int32), device.allocate(400), device.record(steps, 1)
    device.write((memory, 0), counts.view(np.uint8))
    for _ in range(runs):
        program.run([(memory, 0)])
    device.read((memory, 0), counts.view(np.uint8))
    return counts.tolist() == [runs * sum(n + 1 for n, size in enumerate(SIZES) if at < size) for at in range(100)]


def test_every_group_runs_once_with_any_number_of_threads():
    for threads in (1, 2, 3, processors.usable_cores() + 9, 2):
        assert counts_are_right(threads), threads


def test_no_more_threads_run_than_there_are_processors(monkeypatch):
    device, woken = CpuDevice(), []
    program = device.record([Step(*counting_function(), 100, (Slot(0, 0),), (1,), True)], 1)
    monkeypatch.setattr(pool.Pool, "wake", lambda self, threads: woken.append(threads))
    monkeypatch.setattr(processors, "usable_cores", lambda hyperthreads: 4)
    for count in (64, 3):
        device.threads = count
        program.run([(device.allocate(400), 0)])
        assert device.threads == count
    assert woken == [4, 3]


def test_many_threads_may_call_at_once():
    counting_function()
    results = []
    callers = [threading.Thread(target=lambda n=n: results.append(counts_are_right(2 + n % 3, 300))) for n in range(8)]
    for caller in callers:
        caller.start()
    for caller in callers:
        caller.join()
    assert results == [True] * 8


def workers():
    return [thread for thread in threading.enumerate() if thread.name == "opwright worker"]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_gets_workers_of_its_own():
    assert counts_are_right(3)
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            os._exit(0 if counts_are_right(3) and len(workers()) == 2 else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert counts_are_right(3)


@pytest.mark.skipif(not hasattr(time, "pthread_getcpuclockid"), reason="threads have no clocks of their own")
def test_idle_workers_stop_using_the_processor_and_wake_again():
    def used():
        return [time.clock_gettime_ns(time.pthread_getcpuclockid(thread.ident)) for thread in workers()]

    def at_rest():
        for _ in range(600):
            before = used()
            time.sleep(0.1)
            if used() == before:
                return before
        pytest.fail("the workers keep running")

    assert counts_are_right(3)
    first = at_rest()
    assert counts_are_right(3)
    assert [now > before for now, before in zip(at_rest(), first)] == [True, True, *[False] * (len(first) - 2)]


@pytest.mark.parametrize("count", [0, -1, pool.MAX_THREADS + 1, 2.0])
def test_a_bad_thread_count_is_refused(count):
    with pytest.raises(ArgumentError, match=f"not {count}"):
        CpuDevice().threads = count


def test_workers_have_room_whatever_stack_the_program_chose():
    code = """if True:
        import threading, opwright as ow
        threading.stack_size(128 << 10)
        ow.set_threads(2)
        x = ow.ones((1024, 1024), device="cpu")
        print(all((x @ x).numpy()[-1, -1] == 1024 for _ in range(3)), threading.stack_size() >> 10)
    """
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "True 128\n"), done.stderr
