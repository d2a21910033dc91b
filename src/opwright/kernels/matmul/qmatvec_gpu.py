"""Quantised GEMV on a GPU, by int8 dot products (`dp4a`). This is the decode kernel, and is bound by memory bandwidth.

The grid has about one large workgroup on each SM for each token, and each takes a contiguous range of weight rows. It
first quantises the token's activations into shared memory, with any fused norm, which saves a launch. Lane groups of up
to a warp then share rows: their threads take interleaved units along K, prefetched into registers one iteration ahead,
and sum by shuffles. Activations too long for shared memory are quantised by a launch of their own.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import NamedTuple

from opwright import ir
from opwright.ir import Array, Int, Value
from opwright.kernels import tuning
from opwright.kernels.core import sources, views
from opwright.kernels.core.binding import bind
from opwright.kernels.core.launch import Arguments, Planner, ceil_div, ceil_power, floor_power
from opwright.kernels.core.map import flat_id
from opwright.kernels.core.merge import branch_on_group
from opwright.kernels.core.sources import At, Source
from opwright.kernels.matmul import activation_quantization
from opwright.kernels.matmul.activation_quantization import GPU_LANES, UNIT_WORDS, Unit
from opwright.kernels.matmul.siblings import Sibling
from opwright.kernels.reduce.row import Row, RowTiling
from opwright.quant.formats import UNIT


class _Tiling(NamedTuple):
    #: The size of a lane group, whose threads share a row of weights.
    threads: int
    #: Rows that a lane group takes at once.
    rows: int
    #: Units that a thread takes from each row in one iteration.
    unroll: int
    #: For each sibling, its workgroups and the rows in each of them.
    groups_each: tuple[int, ...]
    group_rows: tuple[int, ...]


def plan(planner: Planner, x: Source, siblings: Sequence[Sibling]) -> None:
    capabilities = planner.capabilities
    tokens = prod(x.shape[:-1])
    units = x.shape[-1] // UNIT
    size, tiling = _choose(planner, units, siblings)
    activations = None
    largest_offset = sources.largest_offset(x, *(each for sibling in siblings for each in sibling))
    if 4 * (UNIT_WORDS * units + 16 * size // capabilities.subgroup_size) > capabilities.shared_bytes:
        target, activations = sources.scratch(ir.u32, (tokens * units * UNIT_WORDS,))
        arguments = Arguments(capabilities, largest_offset=largest_offset, fixed=True)
        operands = (bind(x, arguments), bind(target, arguments).buffer)
        planner.launch("quantise rows", _quantize, operands, arguments, tokens, size)
    arguments = Arguments(capabilities, largest_offset=largest_offset, fixed=True)
    inputs = (bind(x, arguments), None) if activations is None else (None, bind(activations, arguments).buffer)
    bound = tuple(sibling.bind(arguments) for sibling in siblings)
    spec = (*inputs, bound, tiling, arguments.size(tokens, outer=True))
    planner.launch("matvec", _kernel, spec, arguments, tokens * sum(tiling.groups_each), size)


def _choose(planner: Planner, units: int, siblings: Sequence[Sibling]) -> tuple[int, _Tiling]:
    """The workgroup's size and the tiling.

    The lane group is the widest that wastes little on padding K. Siblings share the SMs in proportion to their bytes.
    """
    widest = planner.capabilities.subgroup_size if planner.capabilities.subgroup_size > 1 else 8
    candidates = (threads for threads in (32, 16, 8, 4, 2, 1) if threads <= widest)
    padded_limit = tuning.QMATVEC_GPU_MAX_PADDING * units
    threads = next(count for count in candidates if ceil_div(units, count) * count <= padded_limit or count <= 4)
    costs = [sibling.n * sibling.weights.packing.row_bytes for sibling in siblings]
    full_size = tuning.QMATVEC_GPU_GROUP_SIZE
    groups = planner.capabilities.compute_units * (full_size // planner.group_size(full_size))
    group_rows = [ceil_div(sibling.n, max(1, groups * cost // sum(costs))) for sibling, cost in zip(siblings, costs)]
    useful_threads = max(64, max(group_rows) * threads, units * UNIT // GPU_LANES)
    size = planner.group_size(min(ceil_power(useful_threads), full_size))
    units_per_thread = ceil_div(units, threads)
    bits = max(sibling.weights.packing.format.bits for sibling in siblings)
    in_flight = tuning.QMATVEC_GPU_UNITS_IN_FLIGHT * (2 if bits < 4 else 1)
    # The largest unrolling that pads a thread's units by at most an eighth.
    unrolls = range(min(units_per_thread, in_flight + 1), 0, -1)
    unroll = next(count for count in unrolls if -units_per_thread % count <= units_per_thread // 8)
    rows = floor_power(max(1, min(in_flight // unroll, ceil_div(max(group_rows), size // threads), threads)))
    groups_each = tuple(ceil_div(sibling.n, rows_each) for sibling, rows_each in zip(siblings, group_rows))
    return size, _Tiling(threads, rows, unroll, groups_each, tuple(group_rows))


def _layout(units: int, start: Int) -> activation_quantization.Layout:
    """The layout is [part][unit], so that neighbouring threads read neighbouring 16 bytes."""
    return lambda unit, part: ir.value_of(start + (part * units + unit) * 4)


def _quantize_row(x: Source, token: Value, activations: Array, start: Int) -> None:
    width = x.shape[-1]
    row = Row(views.unravel(token, x.shape[:-1]), width, RowTiling.of(width, ir.group_size(), GPU_LANES))
    activation_quantization.quantize_row(row, x, activations, _layout(width // UNIT, start))


def _quantize(x: Source, activations: Array) -> None:
    _quantize_row(x, ir.group_id(), activations, ir.group_id() * (x.shape[-1] // UNIT * UNIT_WORDS))


def _kernel(
    x: Source | None, activations: Array | None, siblings: tuple[Sibling, ...], tiling: _Tiling, tokens: Int
) -> None:
    units = siblings[0].weights.packing.units
    token = ir.group_id() % tokens
    group = ir.assume(ir.group_id() // tokens, 0, sum(tiling.groups_each) - 1)
    array = activations or ir.shared(ir.u32, units * UNIT_WORDS)
    layout = _layout(units, token * (units * UNIT_WORDS) if activations else 0)
    at = views.unravel(token, siblings[0].epilogue.target.shape[:-1])

    def run(ranged: tuple[Sibling, int], number: Value) -> None:
        row_range = _RowRange(*ranged, number, tiling, ranged[0].first_row(at[0] if at else 0))
        # Weights do not depend on earlier kernels, so their loads go first, and overlap the quantisation of `x`.
        prefetched = [[ir.Variable(word) for word in words] for words in row_range.load(0, 0)]
        if x is not None:
            _quantize_row(x, token, array, 0)
            ir.barrier()
        row_range.multiply(prefetched, lambda unit: activation_quantization.load_unit(array, layout, unit), at)

    branch_on_group(group, tiling.groups_each, list(zip(siblings, tiling.group_rows)), run)


class _RowRange:
    """A workgroup's rows of one sibling's weights. Its lane groups take them `pass_rows` at a time."""

    def __init__(self, sibling: Sibling, rows: int, group: Value, tiling: _Tiling, origin: Int) -> None:
        self.sibling = sibling
        self.rows = rows
        self.tiling = tiling
        self.packing = sibling.weights.packing
        self.origin = origin
        self.first = flat_id(group * rows, ir.i32)
        self.stop = ir.minimum(self.first + rows, sibling.n)
        self.pass_rows = ir.group_size() // tiling.threads * tiling.rows
        self.step_units = tiling.threads * tiling.unroll

    def _first_row(self, base: Int) -> Value:
        return self.first + base + ir.thread_id() // self.tiling.threads * self.tiling.rows

    def _units(self, base: Int) -> list[Value]:
        threads = self.tiling.threads
        return [base + threads * at + ir.thread_id() % threads for at in range(self.tiling.unroll)]

    def _clamped(self, unit: Value) -> Value:
        return ir.minimum(unit, self.packing.units - 1)

    def load(self, row: Int, unit: Int) -> list[list[Value]]:
        numbers = (ir.minimum(self._first_row(row) + at, self.stop - 1) for at in range(self.tiling.rows))
        rows = [self.sibling.weights.row(number + self.origin) for number in numbers]
        return [packed.load(self._clamped(each)) for each in self._units(unit) for packed in rows]

    def multiply(self, prefetched: list[list[ir.Variable]], activation: Callable[[Value], Unit], at: At) -> None:
        tiling = self.tiling
        warp_size = ir.capabilities().subgroup_size
        warp_rows = warp_size // tiling.threads * tiling.rows
        for base in ir.loop(0, self.rows, self.pass_rows):
            # A warp with no rows left skips the pass, unless the reduction needs barriers for lack of shuffles.
            idle = self.first + base + ir.thread_id() // warp_size * warp_rows >= self.stop
            with ir.when(warp_size < tiling.threads or ~idle):
                totals = self._dot_products(base, prefetched, activation)
                totals = ir.sum_lane_group(totals, tiling.threads)
                lane = ir.thread_id() % tiling.threads
                result = totals[0]
                for row in range(1, tiling.rows):
                    result = ir.where(lane == row, totals[row], result)
                with ir.when((lane < tiling.rows) & (self._first_row(base) + lane < self.stop)):
                    self.sibling.epilogue.put((*at, self._first_row(base) + lane), result)

    def _dot_products(
        self, base: Value, prefetched: list[list[ir.Variable]], activation: Callable[[Value], Unit]
    ) -> Sequence[Value]:
        totals = [ir.Variable(0.0) for _ in range(self.tiling.rows)]
        units = self.packing.units
        for start in ir.loop(0, units, self.step_units):
            loaded = iter([[word.value for word in words] for words in prefetched])
            row_ends = start + self.step_units >= units
            # Prefetch for the next iteration, which may begin the next pass. Rows past the end are clamped.
            row = ir.where(row_ends, base + self.pass_rows, base)
            unit = ir.where(row_ends, 0, start + self.step_units)
            for registers, words in zip(prefetched, self.load(row, ir.assume(unit, 0))):
                for register, word in zip(registers, words):
                    register.value = word
            for wanted in self._units(start):
                quantized = activation(self._clamped(wanted))
                for total in totals:
                    added = activation_quantization.dot_unit(total.value, self.packing, next(loaded), quantized)
                    total.value = ir.where(wanted < units, added, total.value)
        return [total.value for total in totals]
