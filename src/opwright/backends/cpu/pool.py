"""The worker pool: Python starts its threads and puts them to sleep, and `pool.ll` does the rest."""

import ctypes
import struct
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np

from opwright import system
from opwright.backends.cpu import jit
from opwright.backends.cpu.host import Processor, host_processor
from opwright.backends.device import Program, Region, Slot, Step

MAX_THREADS = 1024
#: Rounds of spinning before an idle worker sleeps: about a millisecond, which spans the gap between two tokens.
_PATIENCE = 20000
_LINE_WORDS = 16
#: A kernel keeps up to a megabyte of arrays on the stack, and the program may have chosen less for its own threads.
_STACK_BYTES = 4 << 20
#: By architecture: an intrinsic that eases a spinning core, with its parameter's type and value.
#: Most Arm cores do nothing for `yield`, while `isb` waits about as long as x86's `pause`.
_SPIN_HINTS = {
    "x86_64": ("llvm.x86.sse2.pause", "", ""),
    **dict.fromkeys(("aarch64", "arm64"), ("llvm.aarch64.isb", "i32", " 15")),
}


def native_source(processor: Processor) -> str:
    text = Path(__file__).with_name("pool.ll").read_text(encoding="utf-8")
    if not (hint := _SPIN_HINTS.get(processor.triple.partition("-")[0])):
        return text.replace("  RELAX", "")
    name, kind, value = hint
    return text.replace("  RELAX", f"  call void @{name}({kind}{value})") + f"declare void @{name}({kind})"


class Pool:
    def __init__(self) -> None:
        processor = host_processor()
        jit.link(jit.compile_object(native_source(processor), processor))
        pointer, word = ctypes.c_void_p, ctypes.c_int64
        self.run = ctypes.CFUNCTYPE(None, pointer, pointer, ctypes.c_char_p, word)(jit.address_of("opwright_run"))
        self._work = ctypes.CFUNCTYPE(None, pointer, word, word)(jit.address_of("opwright_worker"))
        self._words = np.zeros((MAX_THREADS + 4) * _LINE_WORDS, np.int64)
        self.address = -(-self._words.ctypes.data // 128) * 128
        self._reset()
        system.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._words[:] = 0
        self._lock = threading.Lock()
        self._started = 1
        self._sleeping: dict[int, threading.Lock] = {}

    def wake(self, threads: int) -> None:
        """Have workers spinning, so that there are this many threads with the caller."""
        if self._sleeping or self._started < threads:
            with self._lock:
                for number in [number for number in list(self._sleeping) if number < threads]:
                    self._sleeping.pop(number).release()
                for number in range(self._started, threads):
                    with suppress(RuntimeError):  # the system has no more threads, and the others do its share
                        self._start(number)
                    self._started = number + 1

    def _start(self, number: int) -> None:
        usual = threading.stack_size(_STACK_BYTES)
        try:
            threading.Thread(target=self._serve, args=(number,), name="opwright worker", daemon=True).start()
        finally:
            threading.stack_size(usual)

    def _serve(self, number: int) -> None:
        alarm = threading.Lock()
        alarm.acquire()
        while True:
            self._work(self.address, number, _PATIENCE)
            self._sleeping[number] = alarm
            # While this thread waited for the GIL, a call may have found nobody to wake, and started.
            self._work(self.address, number, _PATIENCE // 10)
            alarm.acquire()


_creating = threading.Lock()
_pool = cache(Pool)


class CpuProgram(Program):
    def __init__(self, steps: Sequence[Step], slots: int, threads: list[int]) -> None:
        """`threads` ends with the device's current thread count."""
        steps = [step for step in steps if step.groups]  # run-time sizes may choose between two launches
        with _creating:
            self._pool = _pool()
        self._threads = threads if any(step.groups > 1 for step in steps) else [1]
        self._pack = struct.Struct(f"{slots}q").pack
        self._arguments = np.frombuffer(bytearray(b"".join(step.words() for step in steps)), np.int64)
        at = self._arguments.ctypes.data
        patches, rows = [], []
        for step in steps:
            patches += [(at + 8 * n, *buffer) for n, buffer in enumerate(step.buffers) if isinstance(buffer, Slot)]
            rows.append((step.function, at, step.groups))
            at += 8 * (len(step.buffers) + len(step.scalars))
        self._table = np.array([*patches, (0, 0, 0), *rows, (0, 0, 0)], np.int64)
        self._address = self._table.ctypes.data

    def run(self, slots: Sequence[Region]) -> None:
        pool = self._pool
        threads = self._threads[-1]
        addresses = self._pack(*[memory.address + offset for memory, offset in slots])
        if threads > 1:
            pool.wake(threads)
        pool.run(pool.address, self._address, addresses, threads)
