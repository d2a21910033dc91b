"""Running sums. A long axis is cut into pieces, and each starts from the running sum of the earlier ones' totals."""

from math import prod
from typing import Any

import numpy as np

from opwright import ir
from opwright.compiler import primitives
from opwright.errors import ArgumentTypeError
from opwright.ir import DType, Value
from opwright.ir.types import arithmetic_type
from opwright.kernels.core.launch import ceil_div
from opwright.kernels.core.sources import At, Source, Stored
from opwright.kernels.reduce.scan_gpu import plan_scan
from opwright.ops.definition import PLAIN, Accuracy, Array, case, data, float_limits, op, ordinary
from opwright.ops.helpers.rules import accept, axis_of
from opwright.tensors.tensor import Tensor

#: Elements in a piece: where lanes take neighbouring columns, and along a row on a CPU.
_COLUMN_PIECE, _ROW_PIECE = 64, 2048


def _lane_sums(x: Value) -> Value:
    zeros = ir.splat(ir.cast(0, x.dtype), x.lanes)
    shift = 1
    while shift < x.lanes:
        x = x + ir.shuffle(zeros, range(x.lanes - shift, 2 * x.lanes - shift), x)
        shift = 2 * shift
    return x


def _piece(at: At, out: Stored, x: Source, sums: Source | None, fixed: tuple[int, int, DType], running: bool) -> None:
    """Write a piece's running sums, or only its total. `sums` holds the running sums of the totals."""
    (outer, piece, inner), (length, lanes, wide) = at, fixed
    start = piece * length
    total = ir.Variable(ir.cast(0, wide), inner.lanes)
    stop = ir.minimum(start + length, x.shape[1])
    if lanes > 1:  # each round takes a vector along the axis
        whole = ir.assume(stop // lanes * lanes, 0, None, lanes)
        rounds = [(start, whole, lanes), (whole, stop, 1)]
    else:
        rounds = [(start, stop, 1)]
    before = ir.cast(0, wide) if sums is None else ir.where(piece > 0, sums[outer, ir.maximum(piece - 1, 0), inner], 0)
    for first, last, step in rounds:
        for i in ir.loop(first, last, step, unroll=4):
            place = (outer, ir.ramp(i, step), inner)
            values = ir.cast(x[place], wide)
            values = _lane_sums(ir.splat(values, step)) if step > 1 else values
            if running:
                out[place] = total.value + values + before
            total.value = total.value + (ir.lane(values, step - 1) if step > 1 else values)
    if not running:
        out[at] = total.value


def _running_sums(x: Tensor, dtype: DType) -> Tensor:
    """Along the middle of three axes."""
    outer, n, inner = x.shape
    capabilities = x.device.capabilities
    wide = arithmetic_type(dtype)
    if inner == 1 and not capabilities.is_cpu:
        return primitives.template(plan_scan, (outer, n), x.reshape(outer, n), dtype=dtype, once=[0])
    length, lanes = (_COLUMN_PIECE, 1) if inner > 1 else (_ROW_PIECE, capabilities.vector_lanes)
    domain = (outer, ceil_div(n, length), inner)
    fixed = (length, lanes, wide)
    sums = None
    options: dict[str, Any] = {"vectors": inner > 1, "work": min(n, length), "once": [0]}
    if n > length:
        totals = primitives.each(_piece, domain, x, None, fixed, False, shape=domain, dtype=wide, **options)
        sums = _running_sums(totals, wide)
    return primitives.each(_piece, domain, x, sums, fixed, True, shape=x.shape, dtype=dtype, **options)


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
    x, axis = (x.reshape(x.size), 0) if axis is None else (x, axis_of(axis, x.ndim))
    lines = x.reshape(prod(x.shape[:axis]), x.shape[axis], prod(x.shape[axis + 1 :]))
    return _running_sums(lines, dtype).reshape(x.shape)
