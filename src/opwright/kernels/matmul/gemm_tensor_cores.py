"""Products on a GPU's matrix units, for f16 operands and for many rows with quantised weights.

A group computes one tile of the result. How it multiplies is in `matmul_tiles.py`, `matmul_panels.py` or
`matmul_decoding.py`.
"""

from collections.abc import Sequence
from math import prod
from typing import Any

from opwright import ir
from opwright.ir import Capabilities, Value
from opwright.kernels.core import sources, views
from opwright.kernels.core.binding import bind, bind_operands
from opwright.kernels.core.formula import Formula
from opwright.kernels.core.launch import Arguments, Planner, ceil_div
from opwright.kernels.core.map import flat_id
from opwright.kernels.core.merge import branch_on_group
from opwright.kernels.core.sources import Epilogue, Quantized, Rowwise, Source, Stored
from opwright.kernels.matmul import gemm_mma, gemm_wgmma, gemm_wgmma_dequant
from opwright.kernels.matmul.activation_quantization import magnitude_bits
from opwright.kernels.matmul.operands import Matrix
from opwright.kernels.matmul.tile_loaders import RUN, half_scale
from opwright.kernels.reduce.row import Row, Term
from opwright.kernels.reduce.rows import plan_rows

Tiling = gemm_mma.Tiling | gemm_wgmma.Tiling | gemm_wgmma_dequant.Tiling

#: Groups go down this many tiles and then across, so that those which run together share their operands in the cache.
_BAND = 16


def choose_tiling(capabilities: Capabilities, x: Source, weights: Sequence[Source]) -> Tiling | None:
    """The one whose busiest processor finishes first, if any fits the device."""
    batch, rows = prod(weights[0].shape[:-2]), prod(x.shape[weights[0].ndim - 2 : -1])
    quantized = isinstance(weights[0], Quantized)
    way = gemm_wgmma_dequant if quantized and x.shape[-1] % gemm_wgmma_dequant.SPAN == 0 else gemm_wgmma
    times: dict[Any, float] = way.tilings(capabilities) if capabilities.wgmma else {}
    times |= {} if times else gemm_mma.tilings(capabilities, quantized)

    def time(tiling: Tiling) -> float:
        groups = batch * ceil_div(rows, tiling.rows) * sum(ceil_div(w.shape[-2], tiling.columns) for w in weights)
        return ceil_div(groups, capabilities.compute_units) * times[tiling]

    return min(times, key=time, default=None)


def _fit_to_half(row: Row, x: Source, scales: Stored) -> Term:
    (largest,) = row.reduce(lambda at: [magnitude_bits(x[at])], lambda a, b: [ir.maximum(a[0], b[0])], [0])
    factor, scales[row.index] = half_scale(largest)
    return lambda at: x[at] * factor


def _as_halves(planner: Planner, x: Source, woven: bool) -> tuple[Source, Source]:
    """A copy in which each row is scaled to fit f16, and what undoes that."""
    (target, halves), (factors, scales) = sources.scratch(ir.f16, x.shape), sources.scratch(ir.f32, x.shape[:-1])
    target = gemm_wgmma_dequant.Woven(**vars(target)) if woven else target
    plan_rows(planner, Rowwise(ir.f16, x.shape, Formula(_fit_to_half), (x, factors)), Epilogue.into(target))
    return halves, scales


def plan(planner: Planner, x: Source, products: Sequence[tuple[Source, Epilogue]], tiling: Tiling) -> None:
    """The depth is a multiple of `RUN`. Dense operands are f16, and best read along the depth."""
    scales = None
    batch = products[0][0].shape[:-2]
    if (woven := isinstance(tiling, gemm_wgmma_dequant.Tiling)) or x.dtype is not ir.f16 or not sources.is_cheap(x):
        x, scales = _as_halves(planner, x, woven)
    rows = prod(x.shape[len(batch) : -1])
    largest_offset = sources.largest_offset(x, *(each for pair in products for each in pair))
    arguments = Arguments(
        planner.capabilities,
        largest_offset=largest_offset,
        divisibility=RUN,
        fixed=isinstance(products[0][0], Quantized),
    )
    down = ceil_div(rows, tiling.rows)
    counts = [ceil_div(w.shape[-2], tiling.columns) for w, _ in products]
    bound = tuple(
        (bind(w, arguments), epilogue.bind(arguments), 4 if w.shape[-2] % 4 == 0 else 1) for w, epilogue in products
    )
    operands = bind_operands((x, scales), arguments)
    spec = (*operands, bound, tiling, arguments.count(rows), arguments.count(down), tuple(map(arguments.count, counts)))
    groups = prod(batch) * down * sum(counts)
    size = tiling.threads(planner.capabilities)
    planner.launch("tile matmul", _kernel, spec, arguments, groups, size)


def _tile_of(number: Value, down: Value, across: Value) -> tuple[Value, Value]:
    """Where a tile lies, down and across."""
    above = number // across // _BAND * _BAND
    inside, tall = ir.assume(number - above * across, 0), ir.assume(ir.minimum(down - above, _BAND), 1)
    return above + inside % tall, inside // tall


def _kernel(
    x: Source,
    scales: Source | None,
    products: tuple[tuple[Source, Epilogue, int], ...],
    tiling: Tiling,
    rows: Value,
    down: Value,
    counts: tuple[Value, ...],
) -> None:
    across = ir.assume(sum(counts[1:], counts[0]), 1)
    grid = (*products[0][0].shape[:-2], ir.assume(down * across, 1))
    *outer, tile = views.unravel(ir.cast(ir.group_id(), rows.dtype), grid)
    band, strip = _tile_of(tile, down, across)
    left = Matrix(x, tuple(outer), rows)
    top = flat_id(band * tiling.rows, rows.dtype)
    memory = ir.shared(ir.u32, tiling.words)

    def run(product: tuple[Source, Epilogue, int], number: Value) -> None:
        w, epilogue, lanes = product
        first = flat_id(number * tiling.columns, rows.dtype)

        def put(items: Sequence[tuple[Value, Value, Value]]) -> None:
            """All epilogues come before any store, so that their loads are in flight together."""
            finished = []
            for row, column, value in items:
                inside = ir.assume(ir.minimum(first + column, w.shape[-2] - lanes), 0)
                at = (*left.at(top + row), ir.ramp(inside, lanes))
                finished.append((at, epilogue.finish(at, value if scales is None else value * scales[at[:-1]])))
            for (row, column, _), (at, value) in zip(items, finished):
                with ir.when((top + row < rows) & (first + column < w.shape[-2])):
                    epilogue.target[at] = value

        tiling.multiply(left, Matrix(w, tuple(outer), w.shape[-2]), (top, first), memory, lanes, put)

    branch_on_group(strip, counts, products, run)
