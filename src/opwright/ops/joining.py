"""Joining tensors, and cutting them up."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from opwright.errors import ArgumentTypeError
from opwright.ir import DType
from opwright.ops.casting import cast
from opwright.ops.definition import COPY, EXACT, PLAIN, case, data, op
from opwright.ops.helpers.rules import accept, axis_of, integer, integers, require
from opwright.schedules.concatenation import join
from opwright.tensors.dtypes import promote
from opwright.tensors.tensor import Tensor


def _common_type(tensors: Any) -> DType:
    if not isinstance(tensors, Sequence):
        raise ArgumentTypeError(f"tensors must be a list or tuple, not {type(tensors).__name__}")
    require(tensors, "tensors is empty")
    return promote([accept(f"tensors[{at}]", x) for at, x in enumerate(tensors)])


@op(
    reference=np.concatenate,
    accuracy=COPY,
    dtypes=PLAIN,
    ggml=("CONCAT",),
    cases=[
        case((data(2, 37), data(1, 37), data(3, 37))),
        case((data(3, 21), data(3, 1), data(3, 0), data(3, 42)), -1),
        case((data(2, 3, 16), data(2, 5, 16)), axis=1),
        case((data(5),)),
        case((data(0, 2), data(0, 3)), 1),
        case((data(0), data(0))),
        case(tuple(data(2, n % 5) for n in range(50)), 1).only("float32"),
        case((data(9, dtype="int8"), data(4))).judged(EXACT).only("float16", "int32"),
    ],
    rejects=[
        case(()),
        case((data(2, 3), data(2, 4))),
        case((data(2, 3), data(3))),
        case((data(), data())),
        case(data(2, 3)).raises(ArgumentTypeError),
    ],
)
def concatenate(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    """Join tensors along an axis. Their other extents must be equal, and their dtypes are promoted."""
    dtype = _common_type(tensors)
    axis = axis_of(axis, tensors[0].ndim)
    shapes = [x.shape for x in tensors]
    others = [(len(shape), *shape[:axis], *shape[axis + 1 :]) for shape in shapes]
    agree = all(each == others[0] for each in others)
    require(agree, f"tensors have shapes {shapes}, which may differ only on axis {axis}")
    parts = [x for x in tensors if x.shape[axis]] or tensors[:1]
    return join([x if x.dtype is dtype else cast(x, dtype) for x in parts], axis)


@op(
    reference=np.stack,
    accuracy=COPY,
    dtypes=PLAIN,
    cases=[
        case((data(3, 37), data(3, 37))),
        case((data(3, 9),) * 4, -1),
        case((data(2, 16),) * 3, axis=1),
        case((data(),) * 9),
        case((data(0), data(0))),
    ],
    rejects=[case(()), case((data(2), data(3))), case((data(2), data(2)), 2)],
)
def stack(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    """Join tensors of one shape along a new axis."""
    _common_type(tensors)
    axis = axis_of(axis, tensors[0].ndim + 1)
    shapes = [x.shape for x in tensors]
    require(shapes.count(shapes[0]) == len(shapes), f"tensors have shapes {shapes}, which must be equal")
    return concatenate([x[(slice(None),) * axis + (None,)] for x in tensors], axis)


@op(
    reference=lambda *args, **kwargs: tuple(np.split(*args, **kwargs)),
    accuracy=COPY,
    dtypes=PLAIN,
    cases=[case(data(6, 5), 3), case(data(2, 37), (1, 20, 20, 50), axis=-1), case(data(4), 1), case(data(0, 2), 2)],
    rejects=[case(data(5), 2), case(data(4), 0), case(data(4), 2, 1), case(data(4), 2.0).raises(ArgumentTypeError)],
)
def split(x: Tensor, indices_or_sections: int | Sequence[int], axis: int = 0) -> tuple[Tensor, ...]:
    """Views of `x`: a number of equal sections along an axis, or the pieces between some positions on it."""
    accept("x", x, rank=1)
    axis = axis_of(axis, x.ndim)
    if isinstance(indices_or_sections, Sequence):
        cuts = integers("indices_or_sections", indices_or_sections)
    else:
        count = integer("indices_or_sections", indices_or_sections)
        n = x.shape[axis]
        require(count > 0 and n % count == 0, f"an extent of {n} does not split into {count} equal sections")
        cuts = tuple(n // count * at for at in range(1, count))
    return tuple(x[(slice(None),) * axis + (slice(*ends),)] for ends in pairwise((0, *cuts, None)))
