"""Makes a GEMM's operands fit for tensor cores, which read f16 or bf16 in aligned chunks of 16 bytes.

An operand that is fit is left where it is, with either axis contiguous. Any other is copied by a launch of its own,
which costs little beside a GEMM that reads it many times.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import inf, prod
from typing import NamedTuple

from opwright import ir
from opwright.ir import Capabilities, DType, Int, Value, async_copy, builder, tma, wgmma
from opwright.kernels import tuning
from opwright.kernels.core import sources, views
from opwright.kernels.core.binding import bind
from opwright.kernels.core.formula import Formula
from opwright.kernels.core.launch import Arguments, Planner, ceil_div
from opwright.kernels.core.map import plan_each
from opwright.kernels.core.sources import At, Elementwise, Epilogue, Indexed, Rowwise, Source, Stored
from opwright.kernels.matmul import float_parts
from opwright.kernels.matmul.activation_quantization import magnitude_bits
from opwright.kernels.matmul.tile_loaders import CHUNK, f16_scale
from opwright.kernels.reduce.row import Row, Term
from opwright.kernels.reduce.rows import materialize, plan_rows
from opwright.sizes import divides, gcd, is_open, same, typical


class Operand(NamedTuple):
    """[batch..., rows..., K]. Its contiguous axis may have been padded with zeros."""

    source: Source
    #: The rows are contiguous, and not K. It then has one axis of rows.
    transposed: bool = False

    @property
    def stored(self) -> Source:
        """With its contiguous axis last."""
        return _swapped(self.source) if self.transposed and isinstance(self.source, Stored) else self.source


def prepared(planner: Planner, source: Source, batch_axes: int, dtype: DType, readers: int = 1) -> Operand:
    """`source`, which is of the 16-bit `dtype` or is rounded to bf16. The other operand has `readers` rows."""
    flat = _as_matrices(source, batch_axes)
    if isinstance(flat, Stored):
        transposed = _is_transposed(flat)
        stored = _swapped(flat) if transposed else flat
        whole_chunks = divides(CHUNK, stored.shape[-1]) or (planner.capabilities.wgmma and suits_tma(stored))
        realigns = planner.capabilities.wgmma and _realigning_pays(stored, readers)
        if realigns or not (whole_chunks and _is_aligned(stored) and source.dtype is dtype):
            stored = _padded_copy(planner, stored, dtype)
        if not transposed or not planner.capabilities.wgmma or suits_tma(stored):
            return Operand(_swapped(stored) if transposed else stored, transposed)
    elif source.dtype is dtype and loads_chunks(planner.capabilities, source):
        return Operand(source)
    return Operand(_padded_copy(planner, flat, dtype))


def in_parts(planner: Planner, source: Source, batch_axes: int) -> Operand:
    """`source` as its bf16 parts, along a new first axis."""
    if source.dtype is ir.bf16:
        return prepared(planner, sources.reshape(source, (1, *source.shape)), batch_axes + 1, ir.bf16)
    flat = _as_matrices(source, batch_axes)
    factors = float_parts.FACTORS[source.dtype]
    if isinstance(flat, Stored) and _is_transposed(flat):
        return Operand(_swapped(float_parts.split(planner, _swapped(flat), factors)), transposed=True)
    return Operand(float_parts.split(planner, flat, factors))


def _as_matrices(source: Source, batch_axes: int) -> Source:
    return sources.reshape(source, (*source.shape[:batch_axes], prod(source.shape[batch_axes:-1]), source.shape[-1]))


def _is_transposed(stored: Stored) -> bool:
    return bool(abs(stored.strides[-2]) == 1 and abs(stored.strides[-1]) > 1)


def _swapped(stored: Stored) -> Stored:
    shape, strides = ((*each[:-2], each[-1], each[-2]) for each in (stored.shape, stored.strides))
    return replace(stored, shape=shape, strides=strides)


def _is_aligned(stored: Stored) -> bool:
    size = stored.dtype.itemsize
    steps = (stored.buffer.align, stored.buffer.offset, *(stride * size for stride in stored.strides[:-1]))
    return bool(stored.strides[-1] == 1 and gcd(*steps) % tma.ALIGNMENT == 0)


def _realigning_pays(stored: Stored, readers: int) -> bool:
    """TMA is slow on rows that straddle cache lines, and a copy's rows do not."""
    pitch = stored.strides[-2] * stored.dtype.itemsize
    limits = tuning.GEMM_WGMMA_REALIGN_MIN_READERS.items()
    straddles = any(not divides(size, pitch) and typical(readers) >= least for size, least in limits)
    return bool(straddles and typical(stored.shape[-1]) >= tuning.GEMM_WHOLE_LINES_MIN_WIDTH)


def suits_tma(source: Source) -> bool:
    """Whether TMA can copy boxes of its last two axes. It leaves out leading axes that are broadcast."""
    if not (isinstance(source, Stored) and _is_aligned(source) and all(step >= 0 for step in source.strides)):
        return False
    axes = 2 + sum(stride > 0 for stride in source.strides[:-2])
    return bool(axes <= tma.MAX_AXES and source.strides[-2] > 0 and all(n < 1 << 30 for n in source.shape))


def loads_chunks(capabilities: Capabilities, source: Source) -> bool:
    """Whether each chunk along K is one aligned load, as with im2col or an expert's weights."""
    if not divides(CHUNK, source.shape[-1]) or not sources.is_cheap(source):
        return False
    bound = bind(source, Arguments(capabilities, largest_offset=sources.largest_offset(source), divisibility=CHUNK))
    with builder.building(capabilities, 1):
        anywhere = ir.assume(ir.Variable(0).value, 0, 1 << 20)
        return async_copy.can_copy(bound[(*[anywhere] * (source.ndim - 1), ir.ramp(anywhere * CHUNK, CHUNK))])


def within_bf16(x: Value) -> Value:
    """A finite float32 that would round to an infinity becomes the largest bf16."""
    return ir.where(abs(x) < inf, ir.clamp(x, float(ir.bf16.min), float(ir.bf16.max)), x)


def _element_or_zero(at: At, source: Source) -> Value:
    width = source.shape[-1]
    return ir.where(at[-1] < width, source[(*at[:-1], ir.minimum(at[-1], width - 1))], 0)


def zero_padded(source: Source, step: int = CHUNK) -> Source:
    """With its rows filled up to a multiple of `step`."""
    shape = (*source.shape[:-1], ceil_div(source.shape[-1], step) * step)
    return Indexed(source.dtype, shape, Formula(_element_or_zero), (source,))


def _padded_copy(planner: Planner, source: Source, dtype: DType) -> Stored:
    """A row-major copy whose rows are whole chunks. Broadcast items of the batch are copied once."""
    step = wgmma.SWIZZLE_WIDTH if typical(source.shape[-1]) >= tuning.GEMM_WHOLE_LINES_MIN_WIDTH else CHUNK
    shape = (*source.shape[:-1], ceil_div(source.shape[-1], step) * step)
    if isinstance(source, Stored):
        distinct = (extent if stride else 1 for extent, stride in zip(source.shape[:-2], source.strides))
        source = replace(source, shape=(*distinct, *source.shape[-2:]))
    elif not sources.is_cheap(source):
        source = materialize(planner, source)
        if views.same_sizes(source.shape, shape) and source.dtype is dtype:
            return source
    if source.dtype is not dtype:
        source = Elementwise(dtype, source.shape, Formula(within_bf16), (source,))
    if not same(source.shape[-1], shape[-1]):
        source = zero_padded(source, step)
    return replace(materialize(planner, source), shape=shape)


def _scale_row(row: Row, x: Source, scales: Stored) -> Term:
    (largest,) = row.reduce(lambda at: [magnitude_bits(x[at])], lambda a, b: [ir.maximum(a[0], b[0])], [0])
    factor, scales[row.index] = f16_scale(largest)
    return lambda at: x[at] * factor


def _zero(at: At, out: Stored, first: Value) -> None:
    out[(*at[:-1], ir.ramp(ir.assume(first + 2 * at[-1], 0, None, 2), 2))] = 0.0


def are_few(capabilities: Capabilities, x: Source) -> bool:
    """Whether its rows are so few that latency, and not bandwidth, bounds their conversion."""
    return not is_open(x.shape[-1]) and typical(prod(x.shape)) <= tuning.GEMM_FEW_ELEMENTS * capabilities.compute_units


def scaled_to_f16(planner: Planner, x: Source, step: int = 1, layout: type[Stored] = Stored) -> tuple[Stored, Stored]:
    """An f16 copy with each row scaled to fit f16's range, and the factors that undo the scaling.

    Rows are padded with zeros to a multiple of `step`, for which K must be even. They are written through `layout`.
    """
    *outer, k = x.shape
    padded = ceil_div(k, step) * step
    target, converted = sources.scratch(ir.f16, (*outer, padded))
    scales_target, scales = sources.scratch(ir.f32, tuple(outer))
    target = layout(**vars(target))
    plan_each(planner, Formula(_zero), (*outer, (padded - k) // 2), (target, k), vectors=False)
    rows = Rowwise(ir.f16, x.shape, Formula(_scale_row), (x, scales_target))
    plan_rows(
        planner, rows, Epilogue.into(replace(target, shape=x.shape)), few=step > 1 and are_few(planner.capabilities, x)
    )
    return converted, scales


@dataclass(eq=False)
class Rescaled(Epilogue):
    """An epilogue that first undoes `scaled_to_f16`. `scales` has the result's shape."""

    scales: Source

    @staticmethod
    def of(epilogue: Epilogue, scales: Stored, of_x: bool) -> "Rescaled":
        """The scales are those of the rows of `x`, or else of `w`."""
        shape = epilogue.target.shape
        strides = views.contiguous_strides(scales.shape)
        strides = (*strides, 0) if of_x else (*strides[:-1], *[0] * (len(shape) - len(strides)), strides[-1])
        return Rescaled(
            epilogue.result, epilogue.source, epilogue.target, replace(scales, shape=shape, strides=strides)
        )

    def finish(self, at: Sequence[Int], value: Value) -> Value:
        return super().finish(at, value * self.scales[at])

    def bind(self, arguments: Arguments) -> Epilogue:
        return Rescaled(**vars(super().bind(arguments)), scales=bind(self.scales, arguments))
