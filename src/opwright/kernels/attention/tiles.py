"""What the tensor core kernels of FlashAttention share: their precision, and how the work is divided.

The rows are the (query, head) pairs of one KV head, so a GQA group shares its loads. A workgroup takes a block of rows,
a slice of V's columns and one split of the keys. It visits only the blocks of keys that some of its rows can see. Those
are counted back from the last visible key, so no key past that is ever read.

A paged cache is copied in *boxes*, each of which lies within a page and so takes one look-up. Blocks are then counted
back from the end of the last visible key's box. Threads fill the rest of that box by repeating that key. TMA cannot, so
it copies the box *shifted*: it ends with that key and starts with zeros.
"""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from opwright import ir
from opwright.ir import DType, Int, Value
from opwright.kernels import tuning
from opwright.kernels.attention.paging import Paged, located
from opwright.kernels.attention.problem import Attention
from opwright.kernels.core import views
from opwright.kernels.core.launch import Arguments, Planner, ceil_div
from opwright.kernels.core.map import flat_id
from opwright.kernels.core.sources import At, Quantized, Source, Stored
from opwright.kernels.matmul import float_parts
from opwright.kernels.matmul.grid import grouped_order
from opwright.kernels.matmul.half_operands import zero_padded
from opwright.kernels.matmul.operands import Matrix
from opwright.kernels.matmul.tile_loaders import CHUNK
from opwright.kernels.reduce.rows import materialize
from opwright.sizes import ample, typical

#: Two bf16 parts leave P an error of up to 128 eps. The accuracy bound has room for that from this many keys on.
_KEYS_FOR_TWO_PARTS = 4096


class Precision(NamedTuple):
    """An operand may be the sum of several 16-bit parts, whose products take an MMA each (see `float_parts`)."""

    dtype: DType
    q_parts: int
    p_parts: int
    kv_parts: int
    #: Tensor cores round towards zero, so they sum only one block's P V, and the blocks are added up outside them.
    promotes: bool

    @property
    def p_scale(self) -> float:
        """In f16, P is scaled up by this, so that small probabilities stay clear of the subnormals."""
        return 2.0**14 if self.dtype is ir.f16 else 1.0

    @staticmethod
    def of(planner: Planner, problem: Attention) -> "Precision | None":
        """None if tensor cores are no use. In the fast mode a quantised cache is rounded to f16 as it is loaded."""
        capabilities = planner.capabilities
        dtypes = {ir.f16 if planner.fast and isinstance(x, Quantized) else x.dtype for x in (problem.k, problem.v)}
        dtype = dtypes.pop()
        if dtypes or not dtype.is_half:
            many_rows = ample(problem.q.shape[-2] * problem.gqa_group) >= tuning.FLASH_PARTS_MIN_ROWS
            return Precision(ir.bf16, 3, 3, 3, True) if capabilities.mma_bf16 and many_rows else None
        if capabilities.mma_shape is None or (dtype is ir.bf16 and not capabilities.mma_bf16):
            return None
        if planner.fast:
            return Precision(dtype, 1, 1, 1, False)
        parts = 2 if dtype is ir.f16 else 3
        two_suffice = problem.out.dtype.is_half and _has_many_keys(problem)
        return Precision(dtype, 1 if problem.q.dtype is dtype else parts, 2 if two_suffice else parts, 1, True)


def _has_many_keys(problem: Attention) -> bool:
    """Only a plan that relies on it is guarded to keep them."""
    keys: int = problem.k.shape[-2]
    return typical(keys) >= _KEYS_FOR_TWO_PARTS and keys >= _KEYS_FOR_TWO_PARTS


def readable_cache(planner: Planner, problem: Attention, precision: Precision, block_keys: int) -> list[Source]:
    """K and V with rows of whole chunks, and if they have parts, with those along a new first axis."""
    cache = [x if x.shape[-1] % CHUNK == 0 else zero_padded(x) for x in (problem.k, problem.v)]
    if precision.kv_parts > 1:
        read = None if problem.window is None else problem.window + problem.q.shape[-2] + block_keys
        return [float_parts.split(planner, x, (1.0,) * precision.kv_parts, problem.length, read) for x in cache]
    return [x if x is given else materialize(planner, x) for x, given in zip(cache, (problem.k, problem.v))]


class Item(NamedTuple):
    """A workgroup's share of the work."""

    #: The batch and the KV head.
    outer: At
    first_row: Value
    last_row: Value
    first_column: Value
    split: Value
    #: It takes `blocks` blocks of keys, downwards from the one that ends at `stop`. The last may start below key 0.
    stop: Value
    blocks: Value
    block_keys: int
    #: The keys in a box, or 1.
    box_keys: int
    shifted: bool
    #: The end of the visible keys.
    visible: Value

    def shift(self, box: Value) -> Value:
        """Of the box that starts at this key."""
        return ir.maximum(box + self.box_keys - self.visible, 0)

    def first_key(self, block: Int) -> Value:
        return ir.assume(self.stop - (block + 1) * self.block_keys, -self.block_keys, 1 << 30)

    def outers(self, parts: int) -> list[At]:
        """The leading position of each part of `readable_cache`."""
        return [(ir.value_of(part), *self.outer) for part in range(parts)] if parts > 1 else [self.outer]

    def block(self, source: Source, outer: At, first_key: Value) -> tuple[Matrix, Value]:
        """For threads that load a block: the matrix in which it lies, and its first row there."""
        if self.box_keys == 1:
            return Matrix(source, outer, self.stop), first_key
        pool, (head, slot) = located(source, (*outer, first_key))
        return Matrix(pool, (head,), slot + ir.minimum(self.visible - first_key, self.block_keys)), slot


class Grid(NamedTuple):
    #: A workgroup's rows and columns of V, and the keys in a block.
    rows: int
    columns: int
    keys: int
    row_blocks: Value
    slices: int
    splits: Int
    #: The KV heads in all, and those that run together.
    heads: Value
    section: Value
    #: The fewest blocks in a split. A short sequence then leaves some splits empty.
    least_blocks: int
    box_keys: int = 1
    shifted: bool = False

    def boxed(self, k: Source, v: Source) -> "Grid":
        """For threads that load a paged cache: each block is a box, if it fits a page."""
        fits = all(isinstance(source, Paged) and source.page_keys % self.keys == 0 for source in (k, v))
        return self._replace(box_keys=self.keys) if fits else self

    def _place(self, problem: Attention, number: Value) -> tuple[At, Value, Value, Value]:
        """The batch and the KV head, the block of rows, the split and the slice of columns."""
        rest, split, column_slice = views.unravel(number, (1 << 30, self.splits, self.slices))
        head, block = grouped_order(rest, self.heads, self.row_blocks, self.section)
        return views.unravel(head, problem.k.shape[:-2]), block, split, column_slice

    def prefetch_sequence(self, problem: Attention, number: Value) -> None:
        problem.prefetch_sequence(self._place(problem, number)[0][:-1])

    def item(self, problem: Attention, number: Value) -> Item:
        """Under a causal mask the last rows have the most keys, so they come first, in each section of the heads."""
        outer, block, split, column_slice = self._place(problem, number)
        first = flat_id((self.row_blocks - 1 - block) * self.rows, ir.i32)
        last = ir.assume(problem.q.shape[-2] * problem.gqa_group - 1, 0)
        visible = problem.visible_keys((*outer, ir.minimum(first + self.rows - 1, last) // problem.gqa_group))
        stop = (visible + (self.box_keys - 1)) // self.box_keys * self.box_keys
        keys = ir.maximum(stop - problem.first_key((*outer, first // problem.gqa_group)), 0)
        blocks = (keys + self.keys - 1) // self.keys
        share = ir.maximum(ir.assume(blocks + self.splits - 1, 0) // self.splits, self.least_blocks)
        skipped = ir.assume(ir.minimum(split * share, blocks), 0)
        own_stop = ir.assume(stop - skipped * self.keys, -self.keys, 1 << 30)
        return Item(
            outer,
            first,
            last,
            column_slice * self.columns,
            split,
            own_stop,
            ir.minimum(share, blocks - skipped),
            self.keys,
            self.box_keys,
            self.shifted,
            visible,
        )


class Division(NamedTuple):
    """A problem's arguments and its grid, and what `plan_combine` needs after the kernel."""

    arguments: Arguments
    bound: Attention
    grid: Grid
    items: int
    partial: Sequence[Stored]


def _decode_waves(planner: Planner, problem: Attention, groups: int) -> int:
    """How many times split-KV should fill the device with workgroups. With 0 it does not split."""
    if problem.most_keys <= tuning.FLASH_UNSPLIT_KEYS:
        return int(4 * groups < planner.capabilities.compute_units)
    return min(tuning.FLASH_RAGGED_WAVES, problem.most_keys // tuning.FLASH_UNSPLIT_KEYS) if problem.ragged else 1


def divided(planner: Planner, problem: Attention, rows: int, columns: int, keys: int, groups_per_sm: int) -> Division:
    heads = prod(problem.k.shape[:-2])
    row_blocks = ceil_div(problem.q.shape[-2] * problem.gqa_group, rows)
    slices = ceil_div(problem.v.shape[-1], columns)
    groups = heads * row_blocks * slices
    prefill = ample(problem.q.shape[-2]) >= tuning.FLASH_GPU_PREFILL_MIN_QUERIES
    limits = tuning.FLASH_TILE_PREFILL_SPLITS if prefill else tuning.FLASH_TILE_DECODE_SPLITS
    waves = 1 if prefill else _decode_waves(planner, problem, typical(groups))
    least_blocks = tuning.FLASH_RAGGED_SPLIT_KEYS // keys if waves > 1 else 0
    wanted = waves * groups_per_sm * planner.capabilities.compute_units
    splits, partial = problem.split_kv(groups, max(1, wanted // typical(groups)) * typical(groups), *limits)
    arguments, bound = problem.bind(planner)
    head_bytes = 2 * problem.k.shape[-2] * (problem.k.shape[-1] + problem.v.shape[-1])
    section = ceil_div(heads, ceil_div(heads * head_bytes, tuning.FLASH_SECTION_BYTES))
    counts = [arguments.number(count, ir.i32) for count in (row_blocks, heads, section)]
    for count in counts:
        count.low, count.high = 1, (1 << 30) - 1
    grid = Grid(rows, columns, keys, counts[0], slices, arguments.size(splits), counts[1], counts[2], least_blocks)
    return Division(arguments, bound, grid, groups * splits, partial)
