"""The contract between opwright and a back end.

A device has one in-order queue: writes, reads and programs take effect in the order of the calls, from any thread.
"""

import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from importlib import import_module
from time import perf_counter
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from opwright.backends.sharing import Sharing
from opwright.ir import Capabilities, DType, Int, Kernel, Value
from opwright.ir.tma import TensorMap, tensor_maps

if TYPE_CHECKING:
    from opwright.backends.calibration import Calibration

#: Every allocation starts on a multiple of this many bytes.
ALIGNMENT = 64
#: How much `Device.write_from` asks for at a time.
CHUNK_BYTES = 2 << 20

#: "software" is a GPU interface that runs on the host's processor.
Kind = Literal["gpu", "integrated", "cpu", "software"]
Bytes = NDArray[np.uint8]

_SCALAR_CODES = {"int32": "i", "uint32": "I", "int64": "q", "uint64": "Q", "float32": "f", "float64": "d"}


@dataclass(eq=False, slots=True)
class Memory:
    """One allocation. `address` and `handle` are the back end's own."""

    size: int
    address: int
    handle: Any = None


#: A byte offset into an allocation.
Region = tuple[Memory, int]


class Slot(NamedTuple):
    """A byte offset, perhaps negative, from the region that `Program.run` is given at this index."""

    number: int
    offset: int


#: A TMA tensor map: its buffer, an element's bytes, the box's other extents, any `PixelBox`, and the extents and
#: strides. Among those last two, a negative number n stands for the scalar argument ~n.
MapHeader = tuple[int, int, Sequence[int], Sequence[Sequence[int]] | None, Sequence[int], Sequence[int]]


def _map_header(tensor: TensorMap) -> MapHeader:
    def code(size: Int) -> int:
        return int(size if not isinstance(size, Value) else size.attr if size.op == "const" else ~size.attr)

    array = tensor.array
    extents, strides = ([*map(code, sizes)] for sizes in (tensor.extents, tensor.strides))
    box = [tensor.folded, tensor.rows // tensor.folded] if tensor.folded > 1 else [tensor.rows]
    return array.slot, array.dtype.itemsize, box, tensor.pixels, extents, strides


class Header(NamedTuple):
    """What it takes to launch a compiled kernel. It is cached beside the binary."""

    name: str
    buffers: int
    #: One `struct` format character for each scalar argument.
    scalars: str
    group_size: int
    shared_bytes: int
    tensor_maps: Sequence[MapHeader] | None = None
    #: About how many a thread runs. A loop whose bounds are not constants counts once.
    instructions: int = 0

    @staticmethod
    def of(kernel: Kernel) -> "Header":
        shared = sum(padded_bytes(array.size, array.dtype) for array in kernel.arrays if array.space == "shared")
        codes = "".join(_SCALAR_CODES[scalar.dtype.name] for scalar in kernel.scalars)
        maps = [*map(_map_header, tensor_maps(kernel))] or None
        return Header(kernel.name, len(kernel.buffers), codes, kernel.group_size, shared, maps, _count(kernel.body))


def _count(block: list[Value]) -> int:
    total = 0
    for value in block:
        if value.op == "loop":
            start, stop, step = (arg.low for arg in value.args)
            counted = all(arg.op == "const" for arg in value.args)
            total += _count(value.body) * (len(range(start, stop, step)) if counted else 1)
        else:
            total += max(_count(value.body), _count(value.orelse)) if value.op == "if" else value.lanes
    return total


def symbol(name: str) -> str:
    """A kernel's name in a binary, where it must not be that of a built-in function."""
    return f"ow_{name}"


def padded_bytes(count: int, dtype: DType) -> int:
    """The room that an array takes when the next must be aligned for a wide access."""
    return -(-count * dtype.itemsize // 16) * 16


class Step(NamedTuple):
    """One launch."""

    #: What `Device.function` returned.
    function: Any
    header: Header
    #: At least 1, and possibly above `max_groups`. A back end that folds the grid must skip the groups that it adds.
    groups: int
    buffers: tuple[Region | Slot, ...]
    scalars: tuple[float, ...]
    #: False if it touches nothing that the steps since the last barrier wrote, and writes nothing that they read.
    barrier: bool
    #: An estimate of its time, if the device has a watchdog.
    seconds: float = 0.0

    def words(self) -> bytes:
        """The arguments at 8 bytes each: addresses, with 0 for a slot, then scalars."""
        addresses = [0 if isinstance(buffer, Slot) else buffer[0].address + buffer[1] for buffer in self.buffers]
        codes = "".join(code if code in "qQd" else f"{code}4x" for code in self.header.scalars)
        return struct.pack(f"={len(addresses)}Q{codes}", *addresses, *self.scalars)


class Program(ABC):
    """Recorded steps. One thread at a time runs a program, and it may be dropped while the device still runs it."""

    @abstractmethod
    def run(self, slots: Sequence[Region]) -> None:
        """Queue the steps, with no Python for each. The regions may differ from one call to the next."""


class Mailbox(ABC):
    """Host memory that kernels can write, so that the host learns something while later work still runs."""

    #: It starts as zeros.
    memory: Memory

    @abstractmethod
    def mark(self) -> None:
        """Note how far the queue reaches now."""

    @abstractmethod
    def collect(self) -> Bytes:
        """Wait until the work before the mark is done. Gives the memory itself."""


class Device(ABC):
    """A processor that runs kernels. `name` is what users pass as `device=`, and `backend` its first part."""

    backend: str
    name: str
    #: The product's name, as its driver gives it.
    description: str
    driver: str
    kind: Kind
    memory_bytes: int
    #: What its driver says that it can do. Kernels read `capabilities`.
    claimed: Capabilities
    #: All that a binary depends on besides its kernels and the capabilities.
    target: str
    #: What the driver claims of its rounding and subnormals, if they may differ from IEEE 754's defaults.
    float_mode: Mapping[str, str] = MappingProxyType({})
    #: None if other libraries cannot use its memory.
    sharing: Sharing | None = None
    #: Whether `read_later` lets the host have its data while later work still runs.
    reads_early = False
    #: Whether `compile` is best called from several threads at once.
    _compiles_in_parallel = True

    @cached_property
    def calibration(self) -> "Calibration":
        from opwright.backends.calibration import calibration_of

        return calibration_of(self)

    @cached_property
    def capabilities(self) -> Capabilities:
        """What the driver claims, less what measuring rules out. It waits until the device is used."""
        return self.confirmed(self.calibration.applied(self.claimed))

    def confirmed(self, capabilities: Capabilities) -> Capabilities:
        """Without anything that the back end only guessed, and finds to be untrue."""
        return capabilities

    @cached_property
    def has_watchdog(self) -> bool:
        """Whether the system may reset it if one submission takes seconds: see `submissions.py`."""
        return self.kind in ("gpu", "integrated")

    def twin(self, capabilities: Capabilities) -> Self:
        """The same device and queue, for which kernels are planned and built with other capabilities."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), capabilities=capabilities)
        return twin

    def __repr__(self) -> str:
        return self.name

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, str) and self.name == other)

    __hash__ = object.__hash__

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is the device itself, in another process too."""
        return import_module(__package__).find_device, (self.name,)

    @abstractmethod
    def allocate(self, size: int) -> Memory:
        """Raises `OutOfMemoryError`, after which the device still works."""

    @abstractmethod
    def free(self, memory: Memory) -> None:
        """Queued programs may still be using the memory."""

    @abstractmethod
    def write(self, region: Region, data: Bytes) -> None:
        """Copy from the host. `data` may change as soon as this returns."""

    def write_from(self, region: Region, size: int, fill: Callable[[Bytes], None]) -> None:
        """As `write`, for data that the host need not hold whole. `fill` puts its next bytes in the array it gets."""
        buffer = np.empty(min(size, CHUNK_BYTES), np.uint8)
        for start in range(0, size, CHUNK_BYTES):
            fill(chunk := buffer[: size - start])
            self.write((region[0], region[1] + start), chunk)

    @abstractmethod
    def read(self, region: Region, data: Bytes) -> None:
        """Copy to the host, and wait for it."""

    def read_later(self, region: Region, data: Bytes) -> Callable[[], None]:
        """As `read`, but it waits only when the result is called, once. Until then nothing may write the region."""
        return partial(self.read, region, data)

    def host_view(self, region: Region, size: int) -> Bytes | None:
        """The bytes themselves, if they are the host's and no queued work can touch them."""
        return None

    @abstractmethod
    def source(self, kernels: Sequence[Kernel]) -> str:
        """The kernels as this back end prints them, for people to read."""

    @abstractmethod
    def compile(self, kernels: Sequence[Kernel]) -> bytes:
        """One binary that holds all the kernels. Raises `KernelError`."""

    @abstractmethod
    def load(self, binary: bytes) -> Any:
        """Make a binary from `compile`, perhaps in another process, ready to run."""

    @abstractmethod
    def function(self, module: Any, header: Header) -> Any:
        """One kernel of a loaded binary."""

    @abstractmethod
    def record(self, steps: Sequence[Step], slots: int) -> Program:
        """A program of one step or more, which takes this many regions."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait until the queue is empty."""

    def mailbox(self, size: int) -> Mailbox | None:
        """None if the device has no such thing."""
        return None

    def time(self, work: Callable[[], object]) -> float:
        """The seconds that the device takes over what `work` queues."""
        self.synchronize()
        start = perf_counter()
        work()
        self.synchronize()
        return perf_counter() - start
