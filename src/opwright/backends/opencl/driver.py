"""A device's context and queue, and checked calls on them.

pyopencl makes the objects that hold memory. Programs and kernels go through its loader directly, because its own
wrappers turn any build log into a Python warning and keep a second cache on disk.
"""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Callable
from ctypes import byref, c_char_p, c_int32, c_size_t, c_uint32, c_void_p
from functools import cache
from typing import Any

import pyopencl as cl

from opwright.errors import DeviceError, Error, KernelError, OutOfMemoryError
from opwright.lifetime import releasing
from opwright.system.libraries import linked_by, preloaded

_P, _N, _U = c_void_p, c_size_t, c_uint32
#: The result and the parameters of each function that is called.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "clBuildProgram": (c_int32, _P, _U, _P, c_char_p, _P, _P),
    "clCreateKernel": (_P, _P, c_char_p, _P),
    "clCreateProgramWithBinary": (_P, _P, _U, _P, _P, _P, _P, _P),
    "clCreateProgramWithSource": (_P, _P, _U, _P, _P, _P),
    "clEnqueueNDRangeKernel": (c_int32, _P, _P, _U, _P, _P, _P, _U, _P, _P),
    "clEnqueueReadBuffer": (c_int32, _P, _P, _U, _N, _N, _P, _U, _P, _P),
    "clEnqueueWriteBuffer": (c_int32, _P, _P, _U, _N, _N, _P, _U, _P, _P),
    "clFinish": (c_int32, _P),
    "clFlush": (c_int32, _P),
    "clGetDeviceInfo": (c_int32, _P, _U, _N, _P, _P),
    "clGetProgramBuildInfo": (c_int32, _P, _P, _U, _N, _P, _P),
    "clGetProgramInfo": (c_int32, _P, _U, _N, _P, _P),
    "clReleaseKernel": (c_int32, _P),
    "clReleaseProgram": (c_int32, _P),
    "clSetKernelArg": (c_int32, _P, _U, _N, _P),
}
_STATUS: Any = cl.status_code
_NO_MEMORY = (_STATUS.MEM_OBJECT_ALLOCATION_FAILURE, _STATUS.OUT_OF_HOST_MEMORY)
_BAD_KERNEL = (
    _STATUS.BUILD_PROGRAM_FAILURE,
    _STATUS.INVALID_BINARY,
    _STATUS.INVALID_BUILD_OPTIONS,
    _STATUS.INVALID_KERNEL_NAME,
    _STATUS.INVALID_WORK_GROUP_SIZE,
)


@cache
def entry(name: str) -> Any:
    """The C function that pyopencl itself would call: a preloaded library, such as Oclgrind's, comes first."""
    function = preloaded(name) or getattr(linked_by(cl._cl.__file__, "OpenCL.dll"), name)
    function.restype, function.argtypes = _SIGNATURES[name][0], _SIGNATURES[name][1:]
    return function


class Handle:
    """An OpenCL object, released when it is dropped. The driver keeps it for as long as queued work needs it."""

    def __init__(self, pointer: int, release: str) -> None:
        self.pointer = pointer
        self._token = releasing(_release, entry(release), pointer, os.getpid())


def _release(release: Callable[[int], int], pointer: int, process: int) -> None:
    if os.getpid() == process:
        release(pointer)


class Driver:
    """The context is made on first use, because it takes device memory."""

    def __init__(self, device: Any) -> None:
        self.device = device
        self.name = f"OpenCL on {device.name.strip()}"
        self._lock = threading.RLock()
        self._process = os.getpid()
        self._context: Any = None
        self._queue: Any = None

    def entered(self) -> threading.RLock:
        """The lock that keeps one thread's steps together. NVIDIA's driver can crash if two threads use the queue."""
        if os.getpid() != self._process:
            raise DeviceError("OpenCL does not work in a forked child: start processes with the spawn method")
        return self._lock

    @property
    def queue(self) -> Any:
        with self.entered():
            if self._queue is None:
                try:
                    self._context = cl.Context([self.device])
                    self._queue = cl.CommandQueue(self._context)
                except cl.Error as error:
                    raise self.error(error.code, "making a context") from None
            return self._queue

    @property
    def context(self) -> Any:
        return self.queue.context

    def error(self, status: int, action: str) -> Error:
        message = f"{self.name}: {action} failed with {_STATUS.to_string(status, 'status %d')}"
        if status in _NO_MEMORY:
            return OutOfMemoryError(message)
        return KernelError(message) if status in _BAD_KERNEL else DeviceError(f"{message}; the device may be lost")

    def call(self, name: str, *arguments: Any) -> None:
        if status := entry(name)(*arguments):
            raise self.error(status, name)

    def _create(self, name: str, release: str, *arguments: Any) -> Handle:
        status = c_int32()
        pointer = entry(name)(*arguments, byref(status))
        if status.value:
            raise self.error(status.value, name)
        return Handle(pointer, release)

    def build_source(self, text: str, options: str) -> Handle:
        arguments = (self.context.int_ptr, 1, byref(c_char_p(text.encode())), None)
        return self._build(self._create("clCreateProgramWithSource", "clReleaseProgram", *arguments), options)

    def build_binary(self, binary: bytes, options: str) -> Handle:
        device = c_void_p(self.device.int_ptr)
        size = c_size_t(len(binary))
        arguments = (self.context.int_ptr, 1, byref(device), byref(size), byref(c_char_p(binary)), None)
        return self._build(self._create("clCreateProgramWithBinary", "clReleaseProgram", *arguments), options)

    def _build(self, program: Handle, options: str) -> Handle:
        if status := entry("clBuildProgram")(program.pointer, 0, None, options.encode(), None, None):
            query = (program.pointer, self.device.int_ptr, cl.program_build_info.LOG)
            size = c_size_t()
            self.call("clGetProgramBuildInfo", *query, 0, None, byref(size))
            log = ctypes.create_string_buffer(size.value + 1)
            self.call("clGetProgramBuildInfo", *query, size, log, None)
            raise KernelError(f"{self.error(status, 'a build')}: {log.value.decode(errors='replace')[:2000]}")
        return program

    def binary_of(self, program: Handle) -> bytes:
        size = c_size_t()
        word = ctypes.sizeof(c_void_p)
        self.call("clGetProgramInfo", program.pointer, cl.program_info.BINARY_SIZES, word, byref(size), None)
        binary = ctypes.create_string_buffer(size.value)
        target = c_void_p(ctypes.addressof(binary))
        self.call("clGetProgramInfo", program.pointer, cl.program_info.BINARIES, word, byref(target), None)
        return binary.raw

    def kernel(self, program: Handle, name: str) -> Handle:
        return self._create("clCreateKernel", "clReleaseKernel", program.pointer, name.encode())

    def set_argument(self, kernel: Handle, position: int, value: bytes) -> None:
        self.call("clSetKernelArg", kernel.pointer, position, len(value), value)

    def buffer(self, size: int) -> Any:
        """A buffer that really has its memory: drivers otherwise put that off until a kernel uses it."""
        queue = self.queue
        flags = int(cl.mem_flags.READ_WRITE)
        if self.device.type & cl.device_type.CPU:  # PoCL ends the process if memory that it has put off is not there
            flags |= cl.mem_flags.ALLOC_HOST_PTR
        try:
            with self._lock:
                buffer = cl.Buffer(self._context, flags, size)
                cl.enqueue_migrate_mem_objects(queue, [buffer], cl.mem_migration_flags.CONTENT_UNDEFINED)
        except cl.Error as error:
            if error.code in (*_NO_MEMORY, _STATUS.OUT_OF_RESOURCES, _STATUS.INVALID_BUFFER_SIZE):
                raise OutOfMemoryError(f"{self.name} cannot allocate {size:,} bytes") from None
            raise self.error(error.code, "an allocation") from None
        return buffer

    def copy(self, name: str, buffer: int, offset: int, host: int, size: int) -> None:
        """Read or write a buffer, and wait for it."""
        with self.entered():
            self.call(name, self.queue.int_ptr, buffer, True, offset, size, host, 0, None, None)
