"""Greedy non-maximum suppression (NMS), of many lists of boxes that are already in order of their scores.

A box is tested only against those that were kept, and a list ends once enough are. There is no matrix of all pairs.

A CPU's task takes a list, and tests one box against vectors of the kept ones. A GPU's workgroup takes a list in chunks,
a box for each thread. The threads test theirs against tiles of the kept boxes in shared memory, and then note as bits
which earlier boxes of the chunk overlap it. A serial scan of those bits settles the chunk.
"""

from collections.abc import Sequence

from opwright import ir
from opwright.ir import Int, Value
from opwright.ir.math.division import rounded_quotient
from opwright.kernels import tuning
from opwright.kernels.core import sources
from opwright.kernels.core.binding import bind_operands
from opwright.kernels.core.formula import Formula
from opwright.kernels.core.launch import Arguments, Planner
from opwright.kernels.core.map import plan_each
from opwright.kernels.core.sources import At, Source, Stored

Box = Sequence[Value]
_WORD = 32
#: Far more than the roundings by which a product and a quotient can disagree.
_MARGIN = 2.0**-20


def plan_suppression(planner: Planner, out: Stored, boxes: Source, order: Source, threshold: Source) -> None:
    """`boxes` is [lists, n, 4], `order` [lists, n] and `out` [lists, size]. Those two are padded with -1."""
    capabilities = planner.capabilities
    lists, size = out.shape
    operands = (out, boxes, order, threshold)
    if capabilities.is_cpu:
        kept, _ = sources.scratch(ir.f32, (lists, 4, size + capabilities.vector_lanes))
        work = order.shape[1] * size
        plan_each(planner, Formula(_cpu), (lists,), (*operands, kept), vectors=False, work=work, scatters=True)
        return
    arguments = Arguments(capabilities, largest_offset=sources.largest_offset(*operands))
    threads = planner.group_size(tuning.NMS_GPU_GROUP_SIZE)
    planner.launch("suppression", _gpu, tuple(bind_operands(operands, arguments)), arguments, lists, threads)


def _box(boxes: Source, line: Int, index: Value) -> Box:
    """An index of -1 reads the first."""
    index = ir.assume(ir.cast(ir.maximum(index, 0), ir.i32), 0)
    return [ir.cast(boxes[line, index, k], ir.f32) for k in range(4)]


def _areas(a: Box, b: Box) -> tuple[Value, Value]:
    """Those of the intersection and of the union."""
    width, height = (ir.maximum(ir.minimum(a[k + 2], b[k + 2]) - ir.maximum(a[k], b[k]), 0.0) for k in (0, 1))
    shared = width * height
    return shared, (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared


def _bracket(a: Box, b: Box, threshold: Value) -> tuple[Value, Value]:
    """Whether the intersection over union is surely above a threshold, and whether it may be, with no division."""
    shared, union = _areas(a, b)
    meet = shared > 0.0
    return meet & (shared > (1 + _MARGIN) * threshold * union), meet & (shared >= (1 - _MARGIN) * threshold * union)


def _overlaps(a: Box, b: Box, threshold: Value) -> Value:
    """Whether their intersection over union is above a threshold that is not negative."""
    _, close = _bracket(a, b, threshold)
    return ir.choose(ir.any_lane(close), lambda: close & (rounded_quotient(*_areas(a, b)) > threshold), lambda: close)


def _bit(holds: Value, number: Value) -> Value:
    return ir.where(holds, ir.cast(1, ir.u32) << ir.cast(number, ir.u32), 0)


def _overlap_bits(box: Box, tile: ir.Array, first: Value, count: Value, threshold: Value) -> Value:
    """A bit for each of up to 32 shared boxes, if it overlaps. The loop has no branch, unless some pair is close."""

    def other(bit: Value) -> Box:
        corners = tile.load(4 * ir.assume(first + bit, 0), 4)
        return [ir.lane(corners, k) for k in range(4)]

    above, close = (ir.Variable(ir.cast(0, ir.u32)) for _ in range(2))
    for bit in ir.loop(min(_WORD, ir.group_size()), unroll=8):
        for bits, holds in zip((above, close), _bracket(box, other(bit), threshold)):
            bits.value |= _bit(holds, bit)
    wanted = ir.where(count >= _WORD, ir.cast(ir.u32.max, ir.u32), _bit(count < _WORD, count & (_WORD - 1)) - 1)
    with ir.when((above.value ^ close.value) & wanted != 0):
        for bit in ir.loop(ir.minimum(count, _WORD), unroll=0):
            above.value |= _bit(_overlaps(box, other(bit), threshold), bit)
    return above.value & wanted


def _cpu(at: At, out: Stored, boxes: Source, order: Source, threshold: Source, kept: Stored) -> None:
    (line,) = at
    lanes = ir.capabilities().vector_lanes
    count = ir.Variable(0)
    for rank in ir.loop(order.shape[1]):
        index = order[line, rank]
        known = ir.assume(count.value, 0)
        with ir.when((index >= 0) & (known < out.shape[1])):
            box = _box(boxes, line, index)
            alive = ir.Variable(True)
            for start in ir.loop(0, known, lanes):
                with ir.when(alive.value):
                    slots = ir.ramp(start, lanes)
                    hits = _overlaps(box, [kept[line, k, slots] for k in range(4)], threshold[()])
                    alive.value = ~ir.any_lane(hits & (slots < known))
            with ir.when(alive.value):
                for k in range(4):
                    kept[line, k, known] = box[k]
                out[line, known] = index
                count.value = known + 1
    for slot in ir.loop(ir.assume(count.value, 0), out.shape[1]):
        out[line, slot] = -1


def _gpu(out: Stored, boxes: Source, order: Source, threshold: Source) -> None:
    """A slot of `out` is written and read by one thread alone, since a barrier orders only shared memory."""
    line = ir.group_id()
    thread = ir.thread_id()
    threads = ir.group_size()
    n = order.shape[1]
    size = out.shape[1]
    tile = ir.shared(ir.f32, 4 * threads)

    def share(box: Box) -> None:
        ir.barrier()
        tile.store(4 * thread, ir.pack(box))
        ir.barrier()

    for slot in ir.loop(thread, size, threads):
        out[line, slot] = -1
    count = ir.Variable(0)
    words = -(-threads // _WORD)
    masks = ir.shared(ir.u32, threads * words)
    # A chunk after the end of the list passes its barriers too: PoCL crashes on barriers that a branch may skip.
    for first in ir.loop(0, n, threads, runs=True):
        wanted = (order[line, first] >= 0) & (count.value < size)
        known = ir.assume(ir.where(wanted, count.value, 0), 0)
        index = ir.where(wanted & (first + thread < n), order[line, ir.minimum(first + thread, n - 1)], -1)
        box = _box(boxes, line, index)
        alive = ir.Variable(index >= 0)
        for start in ir.loop(0, ir.maximum(known, 1), threads, runs=True):
            mine = start + thread
            share(_box(boxes, line, ir.where(mine < known, out[line, ir.minimum(mine, size - 1)], 0)))
            for number in ir.loop(0, ir.minimum(known - start, threads), _WORD):
                with ir.when(alive.value):
                    alive.value = _overlap_bits(box, tile, number, known - start - number, threshold[()]) == 0
        share(box)
        for word in ir.loop(words):
            bits = ir.Variable(_bit(~alive.value & (thread // _WORD == word), thread % _WORD))
            with ir.when(alive.value & (thread > word * _WORD)):
                bits.value = _overlap_bits(box, tile, word * _WORD, thread - word * _WORD, threshold[()])
            masks[thread * words + word] = bits.value
        ir.barrier()
        slot, number = _settle(masks, ir.where(wanted, ir.minimum(n - first, threads), 0), count)
        with ir.when(slot < size):
            out[line, slot] = order[line, first + number]
        ir.barrier()


def _settle(masks: ir.Array, candidates: Value, count: ir.Variable) -> tuple[Value, Value]:
    """Scan a chunk, and add its kept boxes to `count`. Every thread does, and returns its slot with that one's box.

    A box's mask has the earlier boxes that overlap it, and its own bit if it is out already.
    """
    threads = ir.group_size()
    words = -(-threads // _WORD)
    slot = ir.Variable(ir.i32.max)
    chosen = ir.Variable(0)
    kept: list[ir.Variable] = []
    for word in range(words):
        kept.append(ir.Variable(ir.cast(0, ir.u32)))
        for bit in ir.loop(ir.clamp(candidates - word * _WORD, 0, _WORD)):
            number = word * _WORD + bit
            own = ir.cast(1, ir.u32) << ir.cast(bit, ir.u32)
            clashes = masks[number * words + word] & own
            for earlier, bits in enumerate(kept):
                clashes |= masks[number * words + earlier] & bits.value
            keeps = clashes == 0
            mine = keeps & (count.value & (threads - 1) == ir.thread_id())
            slot.value = ir.where(mine, count.value, slot.value)
            chosen.value = ir.where(mine, number, chosen.value)
            kept[word].value |= ir.where(keeps, own, 0)
            count.value += ir.cast(keeps, ir.i32)
    return ir.assume(slot.value, 0), ir.assume(chosen.value, 0)
