"""A stand-in for NVIDIA's driver, of any version and with any cards. NVIDIA's own bindings load it and call it.

It has only the functions of its version, and runs no kernel. It puts off each copy until something waits for it, which
is as late as CUDA allows.
"""

import ctypes
import subprocess
from collections import Counter, deque
from ctypes import CFUNCTYPE, c_char_p, c_float, c_int, c_uint64
from functools import partial

#: The functions that the library exports. The bindings ask the last of them for all others.
_EXPORTED = (
    *("cuInit", "cuDriverGetVersion", "cuGetErrorString", "cuDeviceGetCount", "cuDeviceGet", "cuDeviceGetName"),
    *("cuDeviceGetAttribute", "cuGetExportTable", "cuGetProcAddress_v2"),
)
_Function = CFUNCTYPE(c_int, *[c_uint64] * 6)
_NO_DEVICE, _NOT_FOUND = 100, 500
_SMS, _MAJOR, _MINOR, _SHARED_BYTES = 16, 75, 76, 97


def build(folder):
    """A library whose functions call whatever `Driver` later points them to."""
    words = "long a, long b, long c, long d, long e"
    lines = (f"int (*to_{x})({words}); int {x}({words}) {{ return to_{x}(a, b, c, d, e); }}" for x in _EXPORTED)
    path = folder / "libcuda.so.1"
    command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", path, "-x", "c", "-"]
    subprocess.run(command, input="\n".join(lines), text=True, check=True)
    return path


def _put(address, value, kind=c_uint64):
    kind.from_address(address).value = value


def _int(word):
    return c_int(word).value


class Driver:
    """A method stands for the function of its name. Any other function succeeds, and does nothing."""

    def __init__(self, path, version, cards):
        """`version` is 12020 for CUDA 12.2, and a card is a name and an architecture."""
        self._version = version
        self._cards = cards
        self.calls = Counter()
        self._kept = []
        #: Copies, and the events among them.
        self._stream = deque()
        self._events = {}
        library = ctypes.CDLL(path)
        for name in _EXPORTED:
            c_uint64.in_dll(library, f"to_{name}").value = self._pointer(name)

    def _pointer(self, name):
        def call(*words):
            self.calls[name] += 1
            return getattr(self, name, lambda *_: 0)(*words) or 0

        return self._keep(_Function(call))

    def _keep(self, item):
        self._kept.append(item)
        return ctypes.cast(item, ctypes.c_void_p).value

    def cuGetProcAddress_v2(self, name, out, version, *_):
        known = _int(version) <= self._version
        _put(out, self._pointer(c_char_p(name).value.decode()) if known else 0)
        return 0 if known else _NOT_FOUND

    def cuGetExportTable(self, *_):
        return _NOT_FOUND  # NVRTC asks for the driver's private cache

    def cuInit(self, *_):
        return 0 if self._cards else _NO_DEVICE

    def cuDriverGetVersion(self, out, *_):
        _put(out, self._version, c_int)

    def cuDeviceGetCount(self, out, *_):
        _put(out, len(self._cards), c_int)

    def cuDeviceGet(self, out, ordinal, *_):
        _put(out, _int(ordinal), c_int)

    def cuDeviceGetName(self, out, _size, card, *_):
        name = self._cards[_int(card)][0].encode() + b"\0"
        ctypes.memmove(out, name, len(name))

    def cuDeviceGetAttribute(self, out, key, card, *_):
        major, minor = divmod(self._cards[_int(card)][1], 10)
        attributes = {_SMS: 20, _MAJOR: major, _MINOR: minor, _SHARED_BYTES: (227 << 10) * (major == 9)}
        _put(out, attributes.get(_int(key), 0), c_int)

    def cuDeviceTotalMem(self, out, *_):
        _put(out, 8 << 30)

    def cuMemAlloc(self, out, size, *_):
        _put(out, self._keep(ctypes.create_string_buffer(size + 64)) + 63 & -64)

    cuMemHostAlloc = cuMemAlloc

    def _new_handle(self, out, *_):
        _put(out, self._keep(ctypes.create_string_buffer(8)))

    cuDevicePrimaryCtxRetain = cuStreamCreate = cuEventCreate = cuModuleGetFunction = _new_handle
    cuGraphInstantiateWithFlags = _new_handle

    def cuModuleLoadData(self, out, image, *_):
        self.calls["cubin" if ctypes.string_at(image, 4) == b"\x7fELF" else "PTX"] += 1
        self._new_handle(out)

    def cuStreamGetCaptureInfo(self, _stream, status, _id, _graph, nodes, count):
        """As CUDA 12's bindings call it."""
        _put(status, 1, c_int)
        _put(nodes, self._keep((c_uint64 * 1)(1)))
        _put(count, 1)

    def cuEventElapsedTime(self, out, *_):
        _put(out, 2, c_float)

    def cuMemcpyHtoDAsync(self, target, source, size, *_):
        self._stream.append(partial(ctypes.memmove, target, source, size))

    cuMemcpyDtoHAsync = cuMemcpyHtoDAsync

    def cuEventRecord(self, event, *_):
        self._events[event] = mark = lambda: None
        self._stream.append(mark)

    def cuEventSynchronize(self, event, *_):
        if (mark := self._events.get(event)) in self._stream:
            self.calls["waits"] += 1
            for _ in range(self._stream.index(mark) + 1):
                self._stream.popleft()()

    def cuStreamSynchronize(self, *_):
        self.calls["waits"] += 1
        while self._stream:
            self._stream.popleft()()
