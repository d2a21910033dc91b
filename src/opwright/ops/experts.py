"""Products in which each token picks its own weights, for mixtures of experts."""

from math import prod
from typing import Any

import numpy as np

from opwright import ir
from opwright.compiler import primitives
from opwright.errors import ArgumentTypeError, OutOfRangeError
from opwright.ir import DType, Int, Value
from opwright.kernels.core.launch import ceil_div, floor_power
from opwright.kernels.core.sources import At, Source
from opwright.ops.creation import zeros
from opwright.ops.definition import FLOATS, Accuracy, Array, Data, case, data, literal, op, ordinary
from opwright.ops.helpers.rules import Indices, accept, as_indices, require
from opwright.ops.indexing import gather
from opwright.ops.products import linear
from opwright.ops.scan import cumsum
from opwright.quant.formats import FORMATS, Format
from opwright.tensors.dtypes import promote
from opwright.tensors.tensor import Tensor, broadcast_to

#: Uses of the average expert from which it pays to bring its tokens together.
_GROUPED_USES = 4


def _clamped(index: Value, experts: Value) -> Value:
    return ir.clamp(ir.cast(index, ir.i64), 0, experts - 1)


def _grouped(x: Tensor, w: Tensor, picks: Tensor, height: int, dtype: DType) -> Tensor:
    """Sort the uses into tiles of one expert each, so that its weights are read once for `height` of them."""
    experts, uses = len(w), len(picks)
    chosen = primitives.indexed(lambda at, picks: picks[at[1]] == at[0], (experts, uses), picks, dtype=ir.boolean)
    ranks = cumsum(chosen, 1)
    ends = cumsum(primitives.elementwise(lambda n: (n + height - 1) // height, ranks[:, -1], dtype=ir.i32))
    tiles = min(uses, (uses + experts * (height - 1)) // height)  # however the uses fall
    # None of these three reads another, so a GPU runs them as one launch.
    owners = primitives.indexed(_owner, (tiles,), ends, dtype=ir.i32)
    members = primitives.indexed(_member, (tiles, height), ends, ranks, height, dtype=ir.i32)
    seats = primitives.indexed(_seat, (uses,), picks, ends, ranks, height, dtype=ir.i32)
    sums = primitives.product(gather(x, members, mode="zero"), w, dtype, owners)
    return gather(sums.reshape(tiles * height, -1), seats, mode="zero")


def _count_below(rising: Source, outer: At, limit: Value) -> Value:
    """How many of a rising row's elements lie below a limit."""
    size = rising.shape[-1]
    count = ir.Variable(0, limit.lanes)
    for bit in ir.loop(ir.value_of(size).high.bit_length()):
        step = 1 << (ir.value_of(size).high.bit_length() - 1) >> bit
        with ir.when(step <= size):  # each round waits for a load
            more = count.value + step
            below = (more <= size) & (rising[(*outer, ir.clamp(more, 1, size) - 1)] < limit)
            count.value = ir.where(below, more, count.value)
    return count.value


def _first_tile(ends: Source, expert: Value) -> Value:
    return ir.where(expert > 0, ends[ir.maximum(expert - 1, 0)], 0)


def _owner(at: At, ends: Source) -> Value:
    return ir.minimum(_count_below(ends, (), at[0] + 1), ends.shape[0] - 1)


def _member(at: At, ends: Source, ranks: Source, height: Int) -> Value:
    """A seat that no use takes gets one past the last, which reads as zeros."""
    expert = _owner(at, ends)
    return _count_below(ranks, (expert,), (at[0] - _first_tile(ends, expert)) * height + at[1] + 1)


def _seat(at: At, picks: Source, ends: Source, ranks: Source, height: Int) -> Value:
    return _first_tile(ends, picks[at]) * height + ranks[picks[at], at[0]] - 1


def _each_use(function: Any, x: Array, w: Array, ids: Array) -> Any:
    x = np.broadcast_to(x, (*ids.shape, x.shape[-1]))
    out = np.zeros((*ids.shape, w.shape[1]))
    for expert in np.unique(ids):
        out[ids == expert] = function(x[ids == expert], w[expert])
    return out


def _slack(eps: float, x: Array, w: Array, ids: Array) -> Any:
    return _each_use(lambda x, w: linear.definition.accuracy.slack(eps, x, w), x, w, ids)  # type: ignore[misc]


def _ids(*shape: int, experts: int, dtype: str = "int32") -> Data:
    return data(*shape, dtype=dtype, within=(0, experts))


@op(
    reference=lambda x, w, ids: _each_use(linear.definition.reference, x, w, ids),
    accuracy=Accuracy("that of `linear`", slack=_slack),
    ggml=("MUL_MAT_ID",),
    cases=[
        case(data(1, 40), data(5, 21, 40), _ids(2, experts=5)),
        case(data(45, 2, 24), data(3, 19, 24), _ids(45, 2, experts=3, dtype="int64")),
        case(ordinary(2, 1, 256), data(6, 32, 256, dtype="q4_k"), _ids(2, 3, experts=6)).only("float32", "float16"),
        case(ordinary(1, 2, 64), data(3, 21, 64, dtype="q8_0"), _ids(1, 2, experts=3)).only("float32"),
        case(ordinary(70, 1, 96), data(4, 48, 96, dtype="q4_0"), _ids(70, 2, experts=4)).only("float32", "bfloat16"),
        case(data(40, 1, 8), data(4, 5, 8), literal([[2]] * 40, "uint32")).only("float32"),
        case(data(0, 1, 8), data(2, 3, 8), _ids(0, 2, experts=2)).only("float32"),
    ],
    rejects=[
        case(data(1, 8), data(2, 3, 8), literal([0, 2], "int32")).raises(OutOfRangeError),
        case(data(1, 8), data(2, 3, 8), literal([-1], "int64")).raises(OutOfRangeError),
        case(data(1, 8), data(0, 3, 8), literal([0], "int32")).raises(OutOfRangeError),
        case(data(1, 8), data(3, 8), literal([0], "int32")),
        case(data(1, 8), data(2, 3, 4), literal([0], "int32")),
        case(data(3, 8), data(2, 3, 8), literal([0, 1], "int32")),
        case(data(1, 8), data(2, 3, 8), literal([0], "float32")).raises(ArgumentTypeError),
    ],
)
def mul_mat_id(x: Tensor, w: Tensor, ids: Indices) -> Tensor:
    """`linear(x[..., i, :], w[ids[..., i]])` for each id, where `w` is [experts, outputs, inputs], quantised or not.

    `x` broadcasts to [*ids.shape, inputs], so [tokens, 1, inputs] gives one input to all of a token's experts.
    An id outside [0, experts) raises `IndexError`.
    """
    dtype = accept("x", x, FLOATS, 1)
    weights = accept("w", w, (*FLOATS, *FORMATS))
    ids = as_indices("ids", ids, x)
    quantized = isinstance(w.dtype, Format)
    depth = x.shape[-1]
    require(w.ndim == 3 and w.shape[2] == depth, f"w has shape {w.shape}, and must be [experts, outputs, {depth}]")
    if quantized and dtype is ir.f64:
        return primitives.convert(mul_mat_id(primitives.convert(x, ir.f32), w, ids), dtype)
    x = broadcast_to(x, (*ids.shape, depth))
    dtype = dtype if quantized else promote([dtype, weights])
    experts = len(w)
    uses = ids.size
    shape = (*ids.shape, w.shape[1])
    primitives.check_indices(ids, 0, experts - 1, f"id {{}} is out of range for {experts} experts")
    if w.size == 0 or prod(shape) == 0:
        return zeros(shape, dtype=dtype, device=x.device)
    picks = primitives.elementwise(_clamped, ids, experts, dtype=ir.i32).reshape(uses)
    cpu = x.device.capabilities.is_cpu
    if uses < experts * _GROUPED_USES:
        return primitives.product(x.reshape(uses, 1, depth), w, dtype, picks).reshape(shape)
    # Each expert's last tile is half empty on average, so a tile is a fraction of its uses.
    height = floor_power(ceil_div(uses, 2 * experts))
    height = min(max(height, 4), 64) if cpu else min(max(height, 32), 128)
    return _grouped(x.reshape(uses, depth), w, picks, height, dtype).reshape(shape)
