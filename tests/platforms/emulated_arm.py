"""An Arm processor as a device: each program is linked into an executable, and runs under qemu-user.

It compiles natively, which is many times quicker than in an emulated Python. The device's memory is a file, which
this process and the executable both map.
"""

import mmap
import os
import shutil
import subprocess
from itertools import count

import numpy as np

from opwright.backends.cpu import jit
from opwright.backends.cpu.device import CpuDevice
from opwright.backends.device import ALIGNMENT, Memory, Program, Slot

ASSEMBLER, LINKER, EMULATOR = "aarch64-linux-gnu-as", "aarch64-linux-gnu-ld", "qemu-aarch64"
#: Where the executable maps the file, which is its standard input. It maps up to the file's position, since qemu
#: takes time for every page.
BASE, SIZE = 1 << 36, 1 << 32
_LSEEK, _MMAP, _EXIT, _MAP_FIXED = 62, 222, 93, 0x10

_START = f"""
.macro launch kernel, arguments, groups
    mov w19, 0
1:  ldr x0, =\\arguments
    mov w1, w19
    bl \\kernel
    add w19, w19, 1
    ldr w0, =\\groups
    cmp w19, w0
    b.lo 1b
.endm
.global _start
_start:
    mov x0, 0
    mov x1, 0
    mov x2, {os.SEEK_CUR}
    mov x8, {_LSEEK}
    svc 0
    mov x1, x0
    mov x0, {BASE}
    mov x2, {mmap.PROT_READ | mmap.PROT_WRITE}
    mov x3, {mmap.MAP_SHARED | _MAP_FIXED}
    mov x4, 0
    mov x5, 0
    mov x8, {_MMAP}
    svc 0
"""
_STOP = f"mov x0, 0\nmov x8, {_EXIT}\nsvc 0\n"


def _run(program, *arguments, **options):
    """With a full path and `close_fds` off, Python spawns. Once dpctl is imported it would fork a large worker."""
    subprocess.run([shutil.which(program), *arguments], close_fds=False, check=True, **options)


class EmulatedArm(CpuDevice):
    def __init__(self, core, processor, folder):
        """`core` is qemu's name for the processor. qemu faults on an instruction that the core lacks."""
        super().__init__(processor)
        self.core = core
        self.folder, self.file = folder, folder / "memory"
        with self.file.open("w+b") as file:
            file.truncate(SIZE)
            self.image = np.frombuffer(mmap.mmap(file.fileno(), SIZE), np.uint8)
        self.used, self.numbers = 0, count()
        #: The LLVM text of everything that was compiled.
        self.texts = []

    def allocate(self, size):
        start, self.used = self.used, self.used + -(-size // ALIGNMENT) * ALIGNMENT
        assert self.used <= SIZE
        return Memory(size, BASE + start)

    def bytes_at(self, region, size):
        return self.image[region[0].address + region[1] - BASE :][:size]

    def write(self, region, data):
        self.bytes_at(region, data.size)[:] = data

    def read(self, region, data):
        data[:] = self.bytes_at(region, data.size)

    def compile(self, kernels):
        self.texts.append(self.source(kernels))
        return jit.compile_object(self.texts[-1], self.processor)

    def load(self, binary):
        path = self.folder / f"{next(self.numbers)}.o"
        path.write_bytes(binary)
        return path

    def function(self, module, header):
        return module

    def record(self, steps, slots):
        return _Executable(self, steps)


class _Executable(Program):
    def __init__(self, device, steps):
        self.device, self.steps = device, steps
        self.arguments = [device.allocate(len(step.words())) for step in steps]
        calls = [f"launch {s.header.name}, {at.address}, {s.groups}\n" for s, at in zip(steps, self.arguments)]
        self.path = device.folder / f"{next(device.numbers)}.elf"
        start = self.path.with_suffix(".o")
        _run(ASSEMBLER, "-o", start, input="".join([_START, *calls, _STOP]), text=True)
        _run(LINKER, "-o", self.path, start, *{step.function for step in steps})

    def run(self, slots):
        for step, words in zip(self.steps, self.arguments):
            regions = [
                (slots[at.number][0], slots[at.number][1] + at.offset) if isinstance(at, Slot) else at
                for at in step.buffers
            ]
            self.device.write((words, 0), np.frombuffer(step._replace(buffers=regions).words(), np.uint8))
        with self.device.file.open("r+b", buffering=0) as file:
            file.seek(self.device.used)
            _run(EMULATOR, "-cpu", self.device.core, self.path, stdin=file)
