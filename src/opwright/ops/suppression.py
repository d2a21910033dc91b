"""Non-maximum suppression."""

from math import prod
from typing import Any

import numpy as np

from opwright import ir
from opwright.compiler import primitives
from opwright.kernels.core.views import Shape
from opwright.kernels.sort.keys import LONGEST_ROW
from opwright.ops.creation import full
from opwright.ops.definition import EXACT, FLOATS, Array, Data, Random, case, data, op, ordinary
from opwright.ops.helpers.rules import accept, broadcast_shapes, real, require
from opwright.ops.helpers.sized_by_data import checked_size, sized_by_data
from opwright.ops.selection import count_nonzero
from opwright.schedules.detection import suppressed
from opwright.tensors.tensor import Tensor, broadcast_to


def _reference(boxes: Array, scores: Array, iou_threshold: float, *, score_threshold: Any = None, size: int) -> Any:
    lists = np.broadcast_shapes(boxes.shape[:-1], scores.shape)
    boxes, scores = np.broadcast_to(boxes.astype(np.float32), (*lists, 4)), np.broadcast_to(scores, lists)
    result = np.full((*lists[:-1], size), -1)
    for at in np.ndindex(lists[:-1]):
        low, high = boxes[at][:, :2], boxes[at][:, 2:]
        areas = (high - low).prod(1)
        left = np.argsort(-scores[at], kind="stable")
        left = left if score_threshold is None else left[scores[at][left] > score_threshold]
        for slot in range(size):
            if left.size:
                best, left = left[0], left[1:]
                shared = np.maximum(np.minimum(high[best], high[left]) - np.maximum(low[best], low[left]), 0).prod(1)
                with np.errstate(all="ignore"):
                    left = left[~(shared / (areas[best] + areas[left] - shared) > np.float32(iou_threshold))]
                result[(*at, slot)] = best
    return result


def random_boxes(*shape: int, field: int = 30, side: int = 12) -> Data:
    """For cases: whole corners, so that some overlaps equal a simple threshold. A few boxes are empty."""

    def values(rng: Random, shape: Shape) -> Any:
        first = rng.integers(field, size=(*shape[:-1], 2))
        return np.concatenate([first, first + rng.integers(side, size=first.shape)], -1)

    return data(*shape, 4, values=values)


def _all_kept(boxes: Tensor, scores: Tensor, *args: Any, **options: Any) -> Tensor:
    padded = nms(boxes, scores, *args, **options, size=np.shape(scores)[-1])
    counts = count_nonzero(padded >= 0, -1).numpy()
    return padded[..., : int(counts.max(initial=0))]


@sized_by_data(_all_kept)
@op(
    reference=_reference,
    accuracy=EXACT,
    cases=[
        case(random_boxes(70), data(70), 0.25, size=70),
        case(random_boxes(2, 1, 300), ordinary(2, 3, 300), 0.0, score_threshold=0.25, size=9).only("float32"),
        case(random_boxes(560), ordinary(560), 1 / 3, size=540).only("float32"),
        case(random_boxes(260, 64, field=6), ordinary(260, 64), 0.2, size=12).only("float32"),
    ],
    rejects=[
        case(data(3, 5), data(3), 0.5, size=1),
        case(data(3, 4), data(2), 0.5, size=1),
        case(data(3, 4), data(3), -0.1, size=1),
    ],
)
def nms(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    *,
    score_threshold: float | None = None,
    size: int | None = None,
) -> Tensor:
    """The int64 indices of the boxes that greedy non-maximum suppression keeps, best first.

    `boxes` is [..., n, 4], as (x1, y1, x2, y2), and `scores` [..., n]. The leading axes broadcast, as over classes, and
    shorter lists are padded with -1. A box goes if its intersection over union with a kept one, in float32, is above
    `iou_threshold`, or its score is not above `score_threshold`. Equal scores keep their order, and NaN comes last.

    Without `size` it waits for the device to count them, which it cannot do inside `ow.compile`.
    """
    accept("boxes", boxes, FLOATS, 2)
    wide = ir.f64 if accept("scores", scores, FLOATS, 1) is ir.f64 else ir.f32
    n = scores.shape[-1]
    require(boxes.shape[-2:] == (n, 4), f"boxes has shape {boxes.shape}, and must end in {(n, 4)}")
    require(n <= LONGEST_ROW, f"there are {n} boxes, and may be at most {LONGEST_ROW}")
    require(real("iou_threshold", iou_threshold) >= 0, f"iou_threshold is {iou_threshold}, and must not be negative")
    floor = None if score_threshold is None else primitives.number(real("score_threshold", score_threshold), wide)
    lists = broadcast_shapes(boxes.shape[:-2], scores.shape[:-1])
    shape = (*lists, checked_size(size))
    if n == 0 or 0 in shape:
        return full(shape, -1, dtype=ir.i64, device=boxes.device)
    boxes = broadcast_to(boxes, (*lists, n, 4)).reshape(prod(lists), n, 4)
    scores = broadcast_to(scores, (*lists, n)).reshape(prod(lists), n)
    return suppressed(boxes, scores, primitives.number(iou_threshold, ir.f32), floor, shape[-1]).reshape(shape)
