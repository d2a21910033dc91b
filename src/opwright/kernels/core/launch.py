"""What planning a template yields: launches, with the arguments that each kernel takes."""

import copy
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from opwright import ir
from opwright.ir import Array, Capabilities, DType, Int, Kernel, Value
from opwright.ir.kernel import buffer, build_kernel, scalar
from opwright.kernels import tuning
from opwright.sizes import Size, gcd, is_open, is_product, keying, plain, same

#: Offsets and counts below this are computed in 32 bits, with room to add two of them.
INDEX_LIMIT = 1 << 30
#: Two extents below this multiply without overflow.
_SMALL = 1 << 14
_MOST_DIVISIBILITY = 64


class Ref(NamedTuple):
    """A byte offset into a buffer. The memory plan gives the buffer its address later."""

    buffer: Hashable
    offset: int = 0
    #: The buffer starts on a multiple of this many bytes.
    align: int = 16
    constant: bool = False

    def is_same(self, other: "Ref") -> bool:
        return self.buffer == other.buffer and same(self.offset, other.offset) and self[2:] == other[2:]


@dataclass(eq=False)
class Scratch:
    """A temporary buffer, which lives from the first launch that uses it to the last."""

    size: int


class Arguments:
    """Collects a kernel's arguments while it is planned, and hands out the values that stand for them in its key."""

    def __init__(
        self, capabilities: Capabilities, *, largest_offset: int = 0, divisibility: int = 1, fixed: bool = False
    ) -> None:
        """`largest_offset` bounds every offset that the kernel computes, and so picks 32-bit or 64-bit indices.

        If `divisibility` divides a run-time size, the kernel is specialised on that fact, which allows aligned vector
        accesses. With `fixed`, sizes are compiled in as constants.
        """
        self.capabilities = capabilities
        self.index = ir.i32 if largest_offset < INDEX_LIMIT else ir.i64
        self.divisibility = divisibility
        self.fixed = fixed
        #: The kernel writes its results in the order of their addresses, on a CPU. Set it before binding them.
        self.streams = False
        self.refs: list[Ref] = []
        self.arrays: list[Array] = []
        self.params: list[Value] = []
        self.values: list[float] = []
        #: For each buffer, the bytes of its distinct elements that the kernel reads or writes.
        self.nbytes: list[int] = []
        #: Sources that are already bound, by identity.
        self.bound: dict[Any, Any] = {}

    @property
    def passed(self) -> int:
        """The most arguments that a back end passes: a buffer may be an object and an offset, and the grid adds one."""
        return 2 * len(self.refs) + len(self.params) + 1

    @property
    def traffic(self) -> int:
        """The least bytes of memory traffic that the kernel can cause."""
        return sum(self.nbytes)

    def buffer(self, ref: Ref, dtype: DType, nbytes: int, writable: bool = False) -> Array:
        for known, array in zip(self.refs, self.arrays):
            if known.is_same(ref) and array.writable == writable and array.dtype is dtype:
                return array
        align = 1 if self.capabilities.is_cpu else gcd(ref.align, ref.offset, 16)
        self.refs.append(ref)
        self.arrays.append(buffer(len(self.arrays), dtype, writable=writable, align=align, constant=ref.constant))
        self.nbytes.append(nbytes)
        return self.arrays[-1]

    def number(self, value: float, dtype: DType) -> Value:
        """A run-time scalar of which nothing is known."""
        return self._param(scalar(len(self.params), dtype), value)

    def size(self, value: int, outer: bool = False) -> Int:
        """An extent, stride or count. Only its sign, rough size and divisibility enter the key.

        With `fixed` it is a constant instead, unless it is `outer`: a longer batch or prompt then compiles nothing.
        An open `Size` is never a constant, and has only the divisibility that is known of all its values.
        """
        value = plain(value)
        if -1 <= value <= 1 or (self.fixed and not outer and not is_open(value)):
            return int(value)
        dtype = self.index if abs(value) < INDEX_LIMIT else ir.i64
        # An open size that is a product, as a stride is, would soon outgrow the small range.
        small = not is_product(value) and abs(value) < _SMALL
        bound = _SMALL if small else INDEX_LIMIT if abs(value) < INDEX_LIMIT else 1 << 62
        if is_open(value):
            multiple = gcd(value, _MOST_DIVISIBILITY * self.divisibility)
        else:
            multiple = self.divisibility if value % self.divisibility == 0 and not outer else 1
        least = max(2, multiple)
        most = bound - multiple
        low, high = (least, most) if value > 0 else (-most, -least)
        return self._param(scalar(len(self.params), dtype, low, high, multiple), value)

    def count(self, value: int, multiple: int = 1) -> Value:
        """A positive run-time number, such as a loop bound or a grid's extent. Its value never changes the key."""
        high = (INDEX_LIMIT if self.index is ir.i32 else 1 << 62) - 1
        return self._param(scalar(len(self.params), self.index, multiple, high, multiple), value)

    def compile_sizes_in(self) -> None:
        """Turn the integer arguments into constants, in place. Other sizes then need another kernel."""
        pairs = list(zip(self.params, self.values))
        self.params, self.values = [], []
        for param, value in pairs:
            if param.dtype.is_float:
                param.attr = len(self.params)
                self._param(param, value)
            else:
                param.op = "const"
                param.attr = param.low = param.high = int(value)
                param.multiple = abs(param.low)

    def absorb(self, other: "Arguments") -> None:
        """Append another kernel's arguments to these, renumbering them in place."""
        for ref, array in zip(other.refs, other.arrays):
            array.slot = len(self.arrays)
            self.refs.append(ref)
            self.arrays.append(array)
        for param, value in zip(other.params, other.values):
            param.attr = len(self.params)
            self._param(param, value)
        self.nbytes += other.nbytes

    def _param(self, param: Value, value: float) -> Value:
        self.params.append(param)
        self.values.append(value)
        return param


@dataclass(eq=False)
class Launch:
    """A kernel, as the call `body(*spec)` that would build it, and the grid and arguments to run it with."""

    template: str
    body: Callable[..., None]
    spec: tuple[Any, ...]
    arguments: Arguments
    #: Workgroups (CUDA's thread blocks) in the flat grid. On a CPU each is one task of the thread pool.
    groups: int
    group_size: int = 1
    #: The operators that it computes.
    operators: tuple[str, ...] = ()
    #: A length on the device says how much of its operands it reads, so its traffic is an upper bound.
    reads_less: bool = False
    #: The factors of the most multiply-adds that it does, if those and not its traffic may set its time on a GPU.
    terms: tuple[int, ...] = (0,)
    _key: str = field(default="", repr=False)

    @property
    def key(self) -> str:
        if not self._key:
            arguments = self.arguments
            parts = (self.body.__module__, self.body.__name__, self.spec, arguments.arrays, arguments.params)
            with keying:
                self._key = repr((parts, self.group_size, arguments.index))
        return self._key

    @property
    def has_open_sizes(self) -> bool:
        arguments = self.arguments
        numbers = (self.groups, *arguments.values, *arguments.nbytes, *(ref.offset for ref in arguments.refs))
        return Size in map(type, numbers)

    def rebound(self, refs: list[Ref], operators: tuple[str, ...]) -> "Launch":
        """The same kernel and sizes, on other buffers."""
        arguments = copy.copy(self.arguments)
        arguments.refs = refs
        return replace(self, arguments=arguments, operators=operators, _key=self.key)

    def build(self, name: str) -> Kernel:
        arguments = self.arguments
        return build_kernel(
            name,
            lambda: self.body(*self.spec),
            arguments.arrays,
            arguments.params,
            self.group_size,
            arguments.capabilities,
        )


@dataclass
class Planner:
    """Collects the launches that templates plan for one device."""

    capabilities: Capabilities
    launches: list[Launch] = field(default_factory=list)
    #: The "fast" precision mode: a matmul or attention need keep only its operator's fast bound.
    fast: bool = False

    def launch(
        self,
        template: str,
        body: Callable[..., None],
        spec: tuple[Any, ...],
        arguments: Arguments,
        groups: int,
        size: int = 1,
        terms: tuple[int, ...] = (0,),
    ) -> None:
        self.launches.append(Launch(template, body, spec, arguments, groups, int(size), terms=terms))

    def group_size(self, wanted: int) -> int:
        return min(wanted, floor_power(self.capabilities.max_group_size))


def is_large(elements: int) -> bool:
    """Whether a kernel over so many elements has its fixed sizes compiled in. Beside an open size, those never vary."""
    return is_open(elements) or elements >= tuning.FIXED_SIZES_MIN_ELEMENTS


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def floor_power(n: int) -> int:
    """The largest power of two that is not above a positive number."""
    return 1 << (n.bit_length() - 1)


def ceil_power(n: int) -> int:
    return 1 << (max(n, 1) - 1).bit_length()
