"""Pooling regions of interest, and non-maximum suppression. Nothing is empty."""

from opwright import ir
from opwright.compiler import primitives
from opwright.ir import DType, Value
from opwright.kernels import tuning
from opwright.kernels.core.sources import At, Number, Source
from opwright.kernels.core.views import Shape
from opwright.kernels.detection import regions
from opwright.kernels.detection.suppression import plan_suppression
from opwright.kernels.sort.keys import position
from opwright.schedules.channels_last import channels_to_end, channels_to_front
from opwright.schedules.top_k import sorted_keys
from opwright.sizes import gcd, typical
from opwright.tensors.tensor import Tensor


def pooled_regions(
    formula: primitives.Function,
    x: Tensor,
    rois: Tensor,
    size: Shape,
    scale: float,
    options: regions.Options,
    dtype: DType,
) -> Tensor:
    """By a formula of `kernels/detection/regions.py`, between a transpose to channels-last and one back."""
    channels = x.shape[1]
    image = channels_to_end(x)
    image = image if typical(image._layout.strides[-1]) == 1 else primitives.rearranged(image, fuses=True)
    parts = tuning.REGION_PARTS.on(x.device.capabilities)
    parts = max(gcd(channels, parts * tuning.REGION_MIN_PART) // tuning.REGION_MIN_PART, 1)
    bins = (rois.shape[0], *size)
    operands = (image, rois, primitives.number(scale, options.wide), options._replace(parts=parts))
    result = primitives.each(
        formula,
        (*bins, channels // parts),
        *operands,
        shape=(*bins, channels),
        dtype=dtype,
        vectors=True,
        work=16 * parts,
    )
    return primitives.rearranged(channels_to_front(result))


def suppressed(boxes: Tensor, scores: Tensor, overlap: Number, floor: Number | None, size: int) -> Tensor:
    """`boxes` of [lists, n, 4] and `scores` of [lists, n] give the kept indices as [lists, size], padded with -1."""
    keys = sorted_keys(scores, scores.shape[1], True)
    order = primitives.indexed(_candidate, scores.shape, scores, keys, floor, dtype=ir.i32)
    return primitives.template(plan_suppression, (scores.shape[0], size), boxes, order, overlap, dtype=ir.i64)


def _candidate(at: At, scores: Source, keys: Source, floor: Source | None) -> Value:
    index = position(keys[at])
    return index if floor is None else ir.where(ir.cast(scores[at[0], index], floor.dtype) > floor[()], index, -1)
