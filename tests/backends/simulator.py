"""A simulated NVIDIA GPU, which runs scalarized kernels in NumPy with a model of the tensor core instructions.

It follows the PTX manual. Asynchronous work happens at the least convenient time: a TMA load lands at once, and a
`cp.async`, a wgmma or a TMA store only when it is waited for. Shared memory starts as NaNs, every access to a buffer
must lie inside its allocation, and a deadlock raises.
"""

import ctypes
import dataclasses
from collections import deque
from functools import cache

import numpy as np

from opwright import backends, ir
from opwright.backends.cpu.device import CpuDevice
from opwright.backends.device import Program, Slot
from opwright.errors import KernelError
from opwright.ir.nodes import TMA, walk
from opwright.ir.scalarize import scalarize


def _divide(a, b):
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _pixels(tensor, extents, corner):
    """The im2col mode's position for each row of a box, on every axis but the channels."""
    rank = len(extents) - 2
    carry, axes = np.arange(tensor.rows)[:, None], []
    for start, offset, extent, lower, upper, step in zip(corner[1:], corner[rank + 2 :], extents[1:], *tensor.pixels):
        places = range(lower, extent + upper, step)
        carry, place = np.divmod(places.index(start) + carry, len(places))
        axes.append(lower + place * step + offset)
    return *axes, corner[rank + 1] + carry


def _mad(a, b, c):
    return (a.astype("f8") * b + c).astype(a.dtype)


_LANEWISE = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": _divide, "rem": np.fmod, "min": np.minimum,
    "max": np.maximum, "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "shl": np.left_shift,
    "shr": np.right_shift, "lt": np.less, "le": np.less_equal, "eq": np.equal, "ne": np.not_equal, "neg": np.negative,
    "abs": np.abs, "sqrt": np.sqrt, "floor": np.floor, "ceil": np.ceil, "trunc": np.trunc, "rint": np.rint, "mad": _mad,
    "fma": _mad, "select": np.where, "get": lambda x: x, "variable": lambda x: x, "sync_uniform": lambda x: x,
}  # fmt: skip
_NATIVE = {"fmax": np.fmax, "quick_exp2": np.exp2, "quick_reciprocal": np.reciprocal, "exp2": np.exp2}
_NAN_WORD = 0xFFFFFFFF


def _storage(dtype):
    return np.dtype("u2") if dtype.is_half else dtype.storage


def _elements(bits, dtype):
    """The numbers in these words, along the last axis."""
    bits = np.ascontiguousarray(bits)
    if dtype is ir.bf16:
        return (bits.view("u2").astype("u4") << 16).view("f4").astype("f8")
    return bits.view(dtype.storage).astype("f8")


def _narrowed(x, dtype):
    if dtype is ir.f16:
        return x.astype("f2").view("u2")
    bits = np.ascontiguousarray(x).view("u4")
    return np.where(np.isnan(x), 0x7FFF, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype("u2")


def _swizzled(word):
    """The hardware takes the 128-byte swizzle from the bits of the address."""
    return word ^ (word >> 5 & 7) << 2


def _a_matrix(words, dtype):
    """[warps, 16, K] from four words in each thread."""
    parts = _elements(np.stack(words, -1), dtype).reshape(-1, 8, 4, 2, 2, 4 // dtype.itemsize)
    return parts.transpose(0, 4, 1, 3, 2, 5).reshape(len(parts), 16, -1)


def _registers_of(results):
    """Each thread's accumulator registers, from [warps, 16, N]."""
    parts = results.reshape(len(results), 2, 8, -1, 4, 2)
    return parts.transpose(3, 1, 5, 0, 2, 4).reshape(-1, 32 * len(results))


class _Mbarrier:
    def __init__(self, arrivals):
        self.arrivals = self.pending = arrivals
        self.bytes = self.phase = 0

    def update(self, arrivals=0, expected_bytes=0):
        self.pending -= arrivals
        self.bytes += expected_bytes
        assert self.pending >= 0, "an mbarrier had too many arrivals"
        if self.pending == self.bytes == 0:
            self.pending = self.arrivals
            self.phase += 1


class _Workgroup:
    def __init__(self, kernel):
        self.arrays = {}
        for array in kernel.arrays:
            if array.space == "table":
                self.arrays[array] = np.array(array.data, _storage(array.stored))
            elif array.space == "shared":
                self.arrays[array] = np.full(array.size * array.stored.itemsize, 0xFF, "u1").view(
                    _storage(array.stored)
                )
        self.tiles = next((self.arrays[value.attr[0]] for value in walk(kernel.body) if value.op == "wgmma"), None)
        self.mbarriers = {}


class _Threads:
    """Threads that run in lockstep. `block` is a generator, which yields a condition when they have to wait."""

    def __init__(self, launch, group, groups, threads):
        self.launch = launch
        self.group = group
        self.ids = {"group_id": groups.astype("i4"), "thread_id": threads.astype("i4")}
        self.count = len(threads)
        self.known = {}
        self.barriers = 0
        self.copies, self.copy_groups, self.wgmmas, self.stores = [], deque(), deque(), deque()
        self.peers = [self]

    def get(self, value):
        if value not in self.known:
            number = value.attr if value.op == "const" else self.launch.scalars[value.attr]
            self.known[value] = np.full(self.count, number, _storage(value.dtype))
        return self.known[value]

    def block(self, block, active):
        for value in block:
            op = value.op
            args = [self.get(arg) for arg in value.args]
            if op in _LANEWISE:
                self.known[value] = _LANEWISE[op](*args)
            elif op == "if":
                for body, taken in ((value.body, active & args[0]), (value.orelse, active & ~args[0])):
                    if taken.any():
                        yield from self.block(body, taken)
            elif op == "loop":
                counter = args[0]
                while (running := active & (counter < args[1])).any():
                    self.known[value] = counter
                    yield from self.block(value.body, running)
                    counter = counter + args[2]
            elif op == "barrier":
                self.barriers += 1
                yield lambda: all(peer.barriers >= self.barriers for peer in self.peers)
            elif op == "mbarrier_wait":
                mbarrier, parity = self.group.mbarriers[args[0][active][0]], args[1][active][0]
                yield lambda mbarrier=mbarrier, parity=parity: mbarrier.phase % 2 != parity
            elif hasattr(self, op):
                self.known[value] = getattr(self, op)(value, active, *args)
            else:
                self.known[value] = self.ids.get(op)
                assert op in (*self.ids, "prefetch", "wgmma_fence_registers") or op.startswith(TMA), op

    def assume(self, value, active, x):
        own = x[active]
        assert value.low <= own.min() and own.max() <= value.high and not (own % value.multiple).any(), (
            "a false promise"
        )
        return x

    def set(self, value, active, _, new):
        self.known[value.args[0]] = np.where(active, new, self.known[value.args[0]])

    def cast(self, value, active, x):
        if value.dtype.is_half:
            return _narrowed(x, value.dtype)
        return (x.view("f2") if value.args[0].dtype is ir.f16 else x).astype(_storage(value.dtype))

    def bitcast(self, value, active, x):
        return np.ascontiguousarray(x).view(_storage(value.dtype))

    def native(self, value, active, *args):
        return _NATIVE[value.attr](*args)

    def lane(self, value, active, x):
        return x[value.attr]

    def pack(self, value, active, *args):
        return np.stack(args)

    def shuffle_xor(self, value, active, x):
        return x[np.arange(self.count) ^ value.attr]

    def dot(self, value, active, total, *words):
        codes, others = (np.stack(half, -1) for half in (words[: len(words) // 2], words[len(words) // 2 :]))
        products = codes.view("i1" if value.attr[0] < 0 else "u1").astype("i4") * others.view("i1")
        return total + products.sum(-1, dtype="i4")

    def pick_bytes(self, value, active, a, b, selector):
        picks = selector[:, None] >> np.arange(0, 16, 4, dtype="u4") & 7
        return np.take_along_axis(np.stack([a, b], -1).view("u1"), picks, -1).view("u4")[:, 0]

    def mad_f16x2(self, value, active, *words):
        return _mad(*(np.ascontiguousarray(word).view("f2") for word in words)).view("u4")

    def place(self, array, index, lanes, active):
        """The memory, and the positions in it as [lanes, active threads]."""
        memory, first = self.launch.buffer(array) if array.space == "buffer" else (self.group.arrays[array], 0)
        at = first + index[active].astype("i8")
        assert not (at % lanes).any(), "a misaligned access"
        assert at.size == 0 or (at.min() >= 0 and at.max() + lanes <= len(memory)), f"an access outside {array}"
        return memory, at + np.arange(lanes)[:, None]

    def load(self, value, active, index):
        memory, at = self.place(value.attr, index, value.lanes, active)
        loaded = np.zeros((value.lanes, self.count), memory.dtype)
        loaded[:, active] = memory[at]
        return loaded if value.lanes > 1 else loaded[0]

    def store(self, value, active, index, x):
        memory, at = self.place(value.attr, index, value.lanes, active)
        memory[at] = x[..., active]

    def store_add(self, value, active, index, x):
        memory, at = self.place(value.attr, index, 1, active)
        np.add.at(memory, at[0], x[active])

    def store_max(self, value, active, index, x):
        memory, at = self.place(value.attr, index, 1, active)
        np.maximum.at(memory, at[0], x[active])

    def async_copy(self, value, active, source, index, in_bounds):
        memory, at = self.place(value.attr[0], source, 8, active & in_bounds)
        chunks = np.zeros((self.count, 8), "u2")
        chunks[active & in_bounds] = memory[at].T
        shared, to = self.place(value.attr[1], index, 4, active)
        shared[to] = _NAN_WORD
        self.copies.append((shared, to, chunks.view("u4")[active].T))

    def async_commit(self, value, active):
        self.copy_groups.append(self.copies)
        self.copies = []

    def async_wait(self, value, active):
        while len(self.copy_groups) > (value.attr or 0):
            for shared, to, words in self.copy_groups.popleft():
                shared[to] = words

    def mma_pack(self, value, active, low, high):
        return _narrowed(low, value.attr).astype("u4") | _narrowed(high, value.attr).astype("u4") << 16

    def mma_sync(self, value, active, *args):
        b = _elements(np.stack(args[8:], -1), value.attr).reshape(self.count // 32, 8, 4, 2, -1)
        results = _a_matrix(args[4:8], value.attr) @ b.transpose(0, 3, 2, 4, 1).reshape(len(b), -1, 8)
        return (np.stack(args[:4]) + _registers_of(results)).astype(args[0].dtype)

    def load_matrices(self, array, index, transposed):
        memory, at = self.place(array, index, 4, np.ones(self.count, bool))
        matrices = np.ascontiguousarray(memory[at].T).view("u2").reshape(-1, 4, 8, 8)
        matrices = matrices.swapaxes(2, 3) if transposed else matrices
        return np.ascontiguousarray(matrices.swapaxes(0, 1)).view("u4").reshape(4, -1)

    def mma_zero(self, value, active):
        return np.zeros((self.count // 32, 16, 16), "f4")

    def mma_load(self, value, active, index):
        array, stride, role = value.attr
        assert not (index % 4).any() and stride % 4 == 0
        if not stride:
            words = self.load_matrices(array, index, role.endswith("transposed"))
            return (
                _a_matrix(words, value.dtype)
                if role[0] == "a"
                else _a_matrix(words[[0, 2, 1, 3]], value.dtype).swapaxes(1, 2)
            )
        words = self.group.arrays[array][index[::32, None, None] + np.arange(16)[:, None] * stride + np.arange(8)]
        stored = _elements(words, value.dtype)
        return stored.swapaxes(1, 2) if role in ("a_transposed", "b") else stored

    def mma_multiply(self, value, active, total, a, b):
        total[:] = total + a @ b

    def mma_words(self, value, active, *words):
        if value.attr == "a":
            return _a_matrix(words, value.dtype)
        return _a_matrix([words[at] for at in (0, 2, 1, 3)], value.dtype).swapaxes(-1, -2)

    def mma_get(self, value, active, total):
        return _registers_of(total)[value.attr].copy()

    def mma_set(self, value, active, total, *registers):
        total.reshape(-1)[_registers_of(np.arange(total.size).reshape(total.shape))] = registers

    def mma_add(self, value, active, total, other):
        total += other

    def mma_store(self, value, active, index, total):
        memory = self.group.arrays[value.attr[0]]
        at = index[::32, None, None] + np.arange(16)[:, None] * value.attr[1] + np.arange(16)
        memory[at] = total.view(memory.dtype)

    def operand(self, first, extent, dtype, transposed_rows):
        """[extent, 16] from shared memory."""
        if not transposed_rows:
            return _elements(self.group.tiles[_swizzled(first + np.arange(extent)[:, None] * 32 + np.arange(8))], dtype)
        word = np.arange(extent // 2)
        at = first + np.arange(16)[:, None] * 32 + word // 32 * transposed_rows * 32 + word % 32
        return _elements(self.group.tiles[_swizzled(at)], dtype).T

    def wgmma(self, value, active, *args):
        assert active.all() and self.count == 128
        form = value.attr
        registers = value.args[: form.columns // 2]
        steps = np.reshape(np.array(args[len(registers) :], "i8"), (-1, 5 if form.a_in_registers else 2, 128))

        def run():
            total = 0 if form.replace else np.stack([self.known[register] for register in registers])
            for *a, b in steps:
                if form.a_in_registers:
                    left = _a_matrix([words.astype("u4") for words in a], form.dtype).reshape(64, 16)
                else:
                    left = self.operand(a[0][0], 64, form.dtype, 64 * form.transpose_a)
                results = left @ self.operand(b[0], form.columns, form.dtype, form.b_rows).T
                total = (total + _registers_of(results.reshape(4, 16, -1))).astype("f4")
            self.known.update(zip(registers, total))

        self.wgmmas.append(run)

    def wgmma_wait(self, value, active):
        while len(self.wgmmas) > value.attr:
            self.wgmmas.popleft()()

    def mbarrier_init(self, value, active, index, arrivals):
        self.group.mbarriers[index[0]] = _Mbarrier(arrivals[0])

    def mbarrier_arrive(self, value, active, index):
        for thread in np.flatnonzero(active):
            self.group.mbarriers[index[thread]].update(1)

    def mbarrier_expect(self, value, active, index, nbytes):
        for thread in np.flatnonzero(active):
            self.group.mbarriers[index[thread]].update(1, nbytes[thread])

    def mbarrier_copies(self, value, active, index):
        self.async_commit(value, active)
        self.async_wait(value, active)
        self.mbarrier_arrive(value, active, index)

    def box(self, tensor, corner, first):
        """The buffer, the box's positions there, which of them are inside the extents, and its words in a tile."""
        memory, start = self.launch.buffer(tensor.array)
        size = memory.itemsize
        extents = [int(self.get(each)[0]) for each in tensor.extents]
        strides = [1, *(int(self.get(each)[0]) for each in tensor.strides)]
        assert first % 256 == 0 and 2 <= len(extents) <= 5 and tensor.rows <= 256
        assert all(step * size % 16 == 0 for step in (start, corner[0], *strides[1:]))
        axes = [corner[0] + np.arange(128 // size), corner[1] + np.arange(tensor.rows)[:, None], *corner[2:]]
        if tensor.folded > 1:
            outer, inner = np.divmod(np.arange(tensor.rows)[:, None], tensor.folded)
            axes[1:3] = corner[1] + inner, corner[2] + outer
        axes = [axes[0], *_pixels(tensor, extents, corner)] if tensor.pixels else axes
        assert len(axes) == len(extents)
        inside = sum((at < 0) | (at >= extent) for at, extent in zip(axes, extents)) == 0
        at = start + sum(position * stride for position, stride in zip(axes, strides))
        return memory, at[inside], inside, _swizzled(first + np.arange(32 * tensor.rows))

    def tma_load(self, value, active, *args):
        for index, mbarrier, *corner in np.array(args, "i8").T[active]:
            memory, at, inside, words = self.box(value.attr[1], corner, index)
            box = np.zeros(inside.shape, memory.dtype)
            box[inside] = memory[at]
            self.group.tiles[words] = box.view("u4").reshape(-1)
            self.group.mbarriers[mbarrier].update(0, -box.nbytes)

    def tma_store(self, value, active, *args):
        self.stores.append(
            [self.box(value.attr[1], corner, index) for index, *corner in np.array(args, "i8").T[active]]
        )

    def tma_wait(self, value, active):
        while len(self.stores) > value.attr:
            for memory, at, inside, words in self.stores.popleft():
                memory[at] = self.group.tiles[words].view(memory.dtype).reshape(inside.shape)[inside]


class _Launch:
    def __init__(self, step, slots):
        self.kernel = step.function
        self.scalars = step.scalars
        self.groups = step.groups
        regions = (
            (slots[x.number][0], slots[x.number][1] + x.offset) if isinstance(x, Slot) else x for x in step.buffers
        )
        self.buffers = [
            (np.frombuffer((ctypes.c_char * memory.size).from_address(memory.address), "u1"), offset)
            for memory, offset in regions
        ]

    def buffer(self, array):
        memory, offset = self.buffers[array.slot]
        size = array.stored.itemsize
        return memory[: len(memory) // size * size].view(_storage(array.stored)), offset // size

    def run(self):
        kernel = self.kernel
        threads = np.arange(kernel.group_size)
        if not any(array.space == "shared" for array in kernel.arrays):
            everyone = np.arange(self.groups * kernel.group_size)
            self.interleave([_Threads(self, _Workgroup(kernel), *np.divmod(everyone, kernel.group_size))])
            return
        for number in range(self.groups):
            group = _Workgroup(kernel)
            parts = [threads] if group.tiles is None else np.split(threads, threads[128::128])
            self.interleave([_Threads(self, group, np.full_like(part, number), part) for part in parts])

    def interleave(self, peers):
        waiting = {}
        for each in peers:
            each.peers = peers
            waiting[each.block(self.kernel.body, np.ones(each.count, bool))] = lambda: True
        while waiting:
            # The last warpgroup is the producer, which so runs as far ahead as it can.
            running = next((each for each in reversed(waiting) if waiting[each]()), None)
            assert running, "a deadlock"
            if (condition := next(running, None)) is None:
                del waiting[running]
            else:
                waiting[running] = condition
        assert not any(each.wgmmas or each.stores for each in peers), "a workgroup ended with work in flight"


class _Program(Program):
    def __init__(self, steps):
        self.steps = steps

    def run(self, slots):
        with np.errstate(all="ignore"):
            for step in self.steps:
                _Launch(step, slots).run()


class SimulatedGpu(CpuDevice):
    def __init__(self, capabilities):
        vars(self).update(vars(backends.find_device("cpu")))
        self.capabilities = capabilities
        self.target = "simulated"
        self.units = {}

    def compile(self, kernels):
        binary = " ".join(kernel.name for kernel in kernels).encode()
        self.units[binary] = {kernel.name: scalarize(kernel, self.capabilities) for kernel in kernels}
        return binary

    def load(self, binary):
        if binary not in self.units:
            raise KernelError("another process built it")
        return self.units[binary]

    def function(self, module, header):
        return module[header.name]

    def record(self, steps, slots):
        return _Program(steps)


@cache
def simulated(architecture, **limits):
    """A GPU of this generation, with so few SMs that a persistent kernel takes several tiles."""
    from opwright.backends.cuda.compiler import capabilities_of

    capabilities = capabilities_of(4, (227 if architecture == 90 else 99) << 10, 1 << 30, architecture)
    return SimulatedGpu(dataclasses.replace(capabilities, **limits))
