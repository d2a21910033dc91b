"""FlashAttention-2 on tensor cores, with warp-level MMA (`mma.sync`, or cooperative matrices), for prefill with f16 KV.

The rows are the (query, head) pairs of one KV head, so a GQA group shares its loads. A workgroup has four warps, each
with one MMA's M of rows, whose Q fragments stay in registers. It loads each block of K and V into shared memory, and
computes S = Q K^T, the online softmax, and P V. A fragment's layout is opaque, so S, P and P V all pass through shared
memory.

P, and Q unless it is f16, have a hi/lo split: each is the sum of two f16 numbers and takes two MMAs, so that the result
is as accurate as in float32.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from math import inf, prod
from typing import NamedTuple

from opwright import ir
from opwright.ir import Array, Capabilities, Value, math
from opwright.ir.mma import mma_shape
from opwright.kernels import tuning
from opwright.kernels.attention.problem import Attention, finite
from opwright.kernels.core import views
from opwright.kernels.core.launch import Planner, ceil_div
from opwright.kernels.core.map import flat_id
from opwright.kernels.core.sources import At, Source
from opwright.kernels.matmul.activation_quantization import magnitude_bits
from opwright.kernels.matmul.tile_loaders import CHUNK, f16_scale

_WARPS = 4
_MAX_DIM = 128
#: Words of padding after each row in shared memory, against bank conflicts.
_PAD = 4
#: P is scaled up by this, so that small probabilities stay clear of f16's subnormals.
P_SCALE = 16384.0


class _Layout(NamedTuple):
    """The two shared arrays, in words.

    The first holds Q at the start, and then a block of K followed by one of V. The second holds, in turn, a block's S,
    the hi and lo parts of its P, and its P V.
    """

    rows: int
    keys: int
    dim: int

    @property
    def stride(self) -> int:
        return self.dim // 2 + _PAD

    @property
    def score_stride(self) -> int:
        return self.keys + _PAD

    @property
    def sizes(self) -> tuple[int, int]:
        return max(2 * self.keys, self.rows) * self.stride, self.rows * self.score_stride


def _layout(capabilities: Capabilities, dim: int) -> _Layout | None:
    """The one with the largest block of keys that fits shared memory."""
    assert capabilities.mma_shape is not None
    options = (_Layout(_WARPS * capabilities.mma_shape[0], keys, dim) for keys in tuning.FLASH_MMA_BLOCK_KEYS)
    return next((option for option in options if 4 * sum(option.sizes) <= capabilities.shared_bytes), None)


def supports(capabilities: Capabilities, problem: Attention) -> bool:
    shape = capabilities.mma_shape
    warp_size = capabilities.subgroup_size
    dim = problem.q.shape[-1]
    if shape is None or max(shape) > 16 or not shape[0] <= warp_size <= 2 * shape[0]:
        return False
    if not problem.suits_tensor_cores or dim % 16 or dim > _MAX_DIM:
        return False
    return _WARPS * warp_size <= capabilities.max_group_size and _layout(capabilities, dim) is not None


def plan(planner: Planner, problem: Attention) -> None:
    queries, dim = problem.q.shape[-2:]
    layout = _layout(planner.capabilities, dim)
    assert layout is not None
    arguments, bound = problem.bind(planner)
    blocks = ceil_div(queries * problem.gqa_group, layout.rows)
    groups = prod(problem.k.shape[:-2]) * blocks
    size = _WARPS * planner.capabilities.subgroup_size
    planner.launch("tile attention", _kernel, (bound, layout, arguments.count(blocks)), arguments, groups, size)


class _Thread:
    """A thread's part in the softmax. One or two threads of a warp share a row, and take alternate chunks of it."""

    def __init__(self) -> None:
        mma_m = mma_shape()[0]
        warp_size = ir.capabilities().subgroup_size
        self.per_row = warp_size // mma_m
        self.warp_row = ir.thread_id() // warp_size * mma_m
        self.row = self.warp_row + ir.thread_id() % mma_m
        self._first = ir.thread_id() % warp_size // mma_m * CHUNK

    def chunks(self, width: int) -> list[Value]:
        """The first column of each of this thread's chunks."""
        return [self._first + start for start in range(0, width, self.per_row * CHUNK)]

    def reduce_row(self, values: Sequence[Value], combine: Callable[[Value, Value], Value]) -> Value:
        """Combine all of a row's values."""
        total = ir.reduce_lanes(reduce(combine, values), combine)
        return combine(total, ir.shuffle_xor(total, mma_shape()[0])) if self.per_row > 1 else total


def split_hi_lo(x: Value) -> list[Value]:
    """`x` as hi + lo, each in words of two f16. hi has the leading 11 bits, and lo is the rest, rounded."""
    high = ir.bitcast(ir.bits_of(x) & 0xFFFFE000, ir.f32)
    return [ir.bitcast(ir.cast(part, ir.f16), ir.u32) for part in (high, x - high)]


def _kernel(problem: Attention, layout: _Layout, blocks: Value) -> None:
    q = problem.q
    k = problem.k
    thread = _Thread()
    number, *batch, kv_head = views.unravel(ir.group_id(), (blocks, *k.shape[:-2]))
    # Under a causal mask the last rows have the most keys, so they are launched first.
    first = flat_id((blocks - 1 - number) * layout.rows, ir.i32)
    last = ir.assume(q.shape[-2] * problem.gqa_group - 1, 0)
    row = ir.minimum(first + thread.row, last)
    at = (*batch, kv_head * problem.gqa_group + row % problem.gqa_group, row // problem.gqa_group)
    kv_shared, score_shared = (ir.shared(ir.u32, size) for size in layout.sizes)
    q_fragments, scale = _load_q(q, at, thread, layout, kv_shared)
    visible = problem.visible_keys(at[-1])
    stop = problem.visible_keys(ir.minimum(first + layout.rows - 1, last) // problem.gqa_group)
    row_max = ir.Variable(-inf)
    denominator = ir.Variable(0.0)
    accumulators = [ir.Variable(0.0, CHUNK) for _ in thread.chunks(layout.dim)]
    for base in ir.loop(0, stop, layout.keys):
        _load_kv((k, problem.v), (*batch, kv_head), base, stop, layout, kv_shared)
        qks = _read_back(score_shared, _qk(q_fragments, layout, kv_shared), thread, layout)
        keys = (ir.ramp(base + column, CHUNK) for column in thread.chunks(layout.keys))
        logits = [problem.logit((*at, key), qk * scale, visible) for key, qk in zip(keys, qks)]
        old_max = row_max.value
        row_max.value = ir.maximum(thread.reduce_row(logits, ir.maximum), old_max)
        new_max = finite(row_max.value)
        rescale = math.exp_nonpositive(old_max - new_max)
        ps = [math.exp_nonpositive(x - new_max) for x in logits]
        denominator.value = ir.mad(denominator.value, rescale, thread.reduce_row(ps, Value.__add__))
        for accumulator, pv in zip(accumulators, _pv(ps, thread, layout, kv_shared, score_shared)):
            accumulator.value = ir.mad(accumulator.value, rescale, pv)
    with ir.when(first + thread.row <= last):
        write = problem.writer(at, 0, row_max.value, denominator.value * P_SCALE, P_SCALE)
        for column, accumulator in zip(thread.chunks(layout.dim), accumulators):
            write(ir.ramp(column, CHUNK), accumulator.value)


def _load_q(q: Source, at: At, thread: _Thread, layout: _Layout, array: Array) -> tuple[list[list[Value]], Value]:
    """Q's fragments as [hi or lo][K step], with each row scaled to fit f16, and the factor that undoes this row's."""
    columns = thread.chunks(layout.dim)
    values = [ir.splat(ir.cast(q[(*at, ir.ramp(column, CHUNK))], ir.f32), CHUNK) for column in columns]
    factor, scale = f16_scale(thread.reduce_row([magnitude_bits(value) for value in values], ir.maximum))
    parts = [split_hi_lo(value * factor) for value in values]
    fragments = []
    for part in range(1 if q.dtype is ir.f16 else 2):
        for column, words in zip(columns, parts):
            array.store(thread.row * layout.stride + column // 2, words[part])
        ir.barrier()
        starts = range(0, layout.dim // 2, mma_shape()[2] // 2)
        fragments.append(
            [ir.load_fragment(array, thread.warp_row * layout.stride + start, layout.stride, "a") for start in starts]
        )
        ir.barrier()
    return fragments, scale


def _load_kv(pair: Sequence[Source], at: At, base: Value, stop: Value, layout: _Layout, array: Array) -> None:
    """Load a block of K and of V into shared memory. Keys from `stop` on repeat the last, and are masked later."""
    chunks_per_row = layout.dim // CHUNK
    loaded = []
    for start in range(0, layout.keys * chunks_per_row, ir.group_size()):
        item = (start + ir.thread_id()) % (layout.keys * chunks_per_row)
        key = item // chunks_per_row
        column = item % chunks_per_row * CHUNK
        for row_offset, source in zip((0, layout.keys), pair):
            chunk = source[(*at, ir.assume(ir.minimum(base + key, stop - 1), 0), ir.ramp(column, CHUNK))]
            index = (row_offset + key) * layout.stride + column // 2
            loaded.append((index, ir.bitcast(ir.splat(chunk, CHUNK), ir.u32)))
    for index, words in loaded:
        array.store(index, words)
    ir.barrier()


def _qk(q_fragments: list[list[Value]], layout: _Layout, array: Array) -> list[ir.MmaAccumulator]:
    _, mma_n, mma_k = mma_shape()
    accumulators = [ir.MmaAccumulator() for _ in range(layout.keys // mma_n)]
    for step, parts in enumerate(zip(*q_fragments)):
        for number, accumulator in enumerate(accumulators):
            keys = ir.load_fragment(array, number * mma_n * layout.stride + step * mma_k // 2, layout.stride, "b")
            for part in parts:
                accumulator.mma(part, keys)
    return accumulators


def _read_back(array: Array, fragments: Sequence[ir.MmaAccumulator], thread: _Thread, layout: _Layout) -> list[Value]:
    """Pass a warp's accumulators through shared memory, and return this thread's chunks of its row."""
    mma_n = mma_shape()[1]
    for number, fragment in enumerate(fragments):
        fragment.store(array, thread.warp_row * layout.score_stride + number * mma_n, layout.score_stride)
    ir.barrier()
    chunks = [
        array.load(thread.row * layout.score_stride + column, CHUNK) for column in thread.chunks(mma_n * len(fragments))
    ]
    ir.barrier()
    return [ir.bitcast(chunk, ir.f32) for chunk in chunks]


def _pv(ps: list[Value], thread: _Thread, layout: _Layout, kv_shared: Array, score_shared: Array) -> list[Value]:
    """This thread's chunks of one block's P V, times `P_SCALE`."""
    _, mma_n, mma_k = mma_shape()
    stride = layout.score_stride
    for column, p in zip(thread.chunks(layout.keys), ps):
        for part, words in enumerate(split_hi_lo(p * P_SCALE)):
            score_shared.store(thread.row * stride + (part * layout.keys + column) // 2, words)
    ir.barrier()
    keys = range(0, layout.keys, mma_k)
    fragments = [
        [
            ir.load_fragment(score_shared, thread.warp_row * stride + (part + key) // 2, stride, "a")
            for part in (0, layout.keys)
        ]
        for key in keys
    ]
    ir.barrier()
    results: list[Value] = []
    for start in range(0, layout.dim, layout.keys):
        columns = range(start, min(start + layout.keys, layout.dim), mma_n)
        accumulators = [ir.MmaAccumulator() for _ in columns]
        for key, parts in zip(keys, fragments):
            for v_column, accumulator in zip(columns, accumulators):
                index = (layout.keys + key) * layout.stride + v_column // 2
                values = ir.load_fragment(kv_shared, index, layout.stride, "b_transposed")
                for p_fragment in parts:
                    accumulator.mma(p_fragment, values)
        results += _read_back(score_shared, accumulators, thread, layout)
    return results
