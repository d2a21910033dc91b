"""Running sums."""

from typing import Any

import numpy as np

from opwright import ir
from opwright.errors import ArgumentTypeError
from opwright.ops.definition import PLAIN, Accuracy, Array, case, data, float_limits, op, ordinary
from opwright.ops.helpers.rules import accept, axis_of
from opwright.schedules.scan import prefix_sum
from opwright.tensors.tensor import Tensor


def _slack(eps: float, x: Array, axis: int | None = None) -> Any:
    magnitudes = np.cumsum(np.abs(x), axis)
    limit = float_limits(eps).max
    n = x.size if axis is None else x.shape[axis]
    return np.where(magnitudes < limit, (4 + 2 * np.sqrt(min(n, 4096))) * eps * magnitudes, np.inf)


@op(
    reference=lambda x, axis=None: np.cumsum(x, axis),
    accuracy=Accuracy("(4 + 2 sqrt(min(n, 4096))) eps of the sum of the terms' magnitudes", slack=_slack),
    dtypes=PLAIN,
    ggml=("CUMSUM",),
    cases=[
        case(data(3, 101), -1),
        case(data(2, 150, 19), 1),
        case(data(70, 2), 0).only("float32"),
        case(data(4, 5)).only("float32"),
        case(data()).only("float32"),
        case(ordinary(2, 70001), 1).only("float32", "float16", "int32"),
        case(data(300_000, within=(0, 1))).only("float32"),
        case(ordinary(2, 4500), 1).only("float32"),
        case(data(3, 0), 1),
    ],
    rejects=[case(data(2, 3), 2), case(data(2, 3), 1.0).raises(ArgumentTypeError)],
)
def cumsum(x: Tensor, axis: int | None = None) -> Tensor:
    """Running sums along an axis, or of the flattened tensor. Integers and bools are summed in 64 bits."""
    dtype = accept("x", x)
    dtype = dtype if dtype.is_float else ir.u64 if dtype.kind == "uint" else ir.i64
    x = x.reshape(x.size) if axis is None else x
    axis = 0 if axis is None else axis_of(axis, x.ndim)
    return prefix_sum(x, axis, dtype)
