"""Scatters, and the gather that goes with one. None adds atomically, so each gives the same bits on every run."""

from math import prod
from typing import Any

import numpy as np

from opwright import ir
from opwright.compiler import primitives
from opwright.errors import ArgumentTypeError, OutOfRangeError
from opwright.ir import Int, Value
from opwright.kernels.core.formula import touching
from opwright.kernels.core.sources import At, Source
from opwright.ops.casting import cast_reference
from opwright.ops.creation import zeros
from opwright.ops.definition import (
    COPY,
    EVERY_WIDTH,
    EXACT,
    FLOATS,
    PLAIN,
    Accuracy,
    Array,
    Data,
    Random,
    case,
    data,
    float_limits,
    literal,
    op,
)
from opwright.ops.helpers.indices import check_range
from opwright.ops.helpers.rules import (
    Indices,
    accept,
    as_indices,
    axis_back,
    axis_last,
    axis_of,
    broadcast_shapes,
    choice,
    integer,
    require,
)
from opwright.ops.helpers.writing import values_to_write, write_at
from opwright.quant.formats import FORMATS
from opwright.schedules.duplicate_indices import keep_last
from opwright.schedules.indices import bounds_checked
from opwright.schedules.scatter_add import scatter_add
from opwright.tensors.state import State
from opwright.tensors.tensor import Tensor, broadcast_to


def _indices(*shape: int, low: int = 0, high: int, dtype: str = "int32") -> Data:
    """Their number and range do not change with the size of a trial."""
    return data(*shape, dtype=dtype, values=lambda rng, shape: rng.integers(low, high, shape))


_WILD = [2, -1, 2**32, 2**32 + 1, -(2**63), 2**63 - 1, 1, 2]


def _take_reference(x: Array, indices: Array, axis: int = -1, mode: str = "raise") -> Any:
    x = np.asarray(x)
    indices = indices.astype(np.int64)
    extent = x.shape[axis]
    if mode == "zero":
        x = np.insert(x, extent, 0, axis)
        indices = np.where((indices >= 0) & (indices < extent), indices, extent)
    return np.take_along_axis(x, indices, axis)


@op(
    reference=_take_reference,
    accuracy=COPY,
    dtypes=EVERY_WIDTH,
    ggml=("GET_ROWS",),
    cases=[
        case(data(3, 50), _indices(3, 21, low=-50, high=50)),
        case(data(2, 7, 37), _indices(2, 4, 1, high=7, dtype="uint32"), 1),
        case(data(1, 3), literal([_WILD] * 2, "int64"), mode="zero"),
        case(data(2, 5, 64, dtype="q8_0"), _indices(2, 3, 1, high=5), axis=1).judged(EXACT).only("float32"),
        case(data(2, 0), _indices(2, 3, high=2), mode="zero"),
    ],
    rejects=[
        case(data(3), literal([3], "int32")).raises(OutOfRangeError),
        case(data(2, 3), literal([0], "int32")),
        case(data(2, 3), _indices(3, 1, high=3)),
        case(data(3), literal([0], "float32")).raises(ArgumentTypeError),
    ],
)
def take_along_axis(x: Tensor, indices: Indices, axis: int = -1, mode: str = "raise") -> Tensor:
    """Each line of `x` along an axis, at its own line of `indices`. The two have one rank, and other axes broadcast.

    So indices of [batch, n, 1] take n rows from each matrix. The modes and dtypes are those of `gather`.
    """
    dtype = accept("x", x, (*PLAIN, *FORMATS), 1)
    indices = as_indices("indices", indices, x)
    choice("mode", mode, ("raise", "zero"))
    require(indices.ndim == x.ndim, f"indices has shape {indices.shape} and x {x.shape}: their ranks must be equal")
    axis = axis_of(axis, x.ndim)
    wraps = mode == "raise"
    shape = broadcast_shapes((*x.shape[:axis], 1, *x.shape[axis + 1 :]), indices.shape)
    if wraps:
        check_range("index", indices, x.shape[axis])
    if x.size == 0:
        return zeros(shape, dtype=dtype, device=x.device)
    broadcast = tuple(n == 1 for n in x.shape)  # broadcast by hand, since a quantised tensor has no views

    @touching(0)
    def value(at: At, x: Source, indices: Source) -> Value:
        place: list[Int] = [0 if one else i for i, one in zip(at, broadcast)]
        place[axis], inside = bounds_checked(indices[at], x.shape[axis], wraps)
        return x[place] if wraps else ir.where(inside, x[place], 0)

    return primitives.indexed(value, shape, x, broadcast_to(indices, shape), dtype=dtype)


def _put_reference(state: Array, indices: Array, values: Array, axis: int = -1, mode: str = "raise") -> Any:
    result = np.array(state)
    shape = list(state.shape)
    shape[axis] = indices.shape[axis]
    values = np.broadcast_to(values if values.dtype == state.dtype else cast_reference(values, state.dtype), shape)
    indices = np.tile(indices, [n // max(m, 1) for m, n in zip(indices.shape, shape)])
    lines, indices, values = (np.moveaxis(each, axis, 0) for each in (result, indices, values))
    for places, elements in zip(indices, values):
        inside = np.asarray((mode == "raise") | ((places >= 0) & (places < len(lines))))
        lines[(places[inside], *(np.nonzero(inside) if inside.ndim else ()))] = elements[inside]
    return result


@op(
    reference=_put_reference,
    accuracy=EXACT,
    dtypes=EVERY_WIDTH,
    ggml=("SET_ROWS",),
    cases=[
        case(data(3, 9, state=True), _indices(3, 21, low=-9, high=9), data(3, 21)),
        case(data(2, 6, 5, 37, state=True), _indices(1, 3, 4, 1, high=5), data(2, 6, 4, 37, dtype="float32"), 2),
        case(data(3, state=True), literal(_WILD, "int64"), data(), mode="drop"),
        case(data(90, 2, state=True), _indices(800, 2, high=99), data(800, 2), 0, "drop").only("float32"),
    ],
    rejects=[
        case(data(3, state=True), literal([3], "int32"), data(1)).raises(OutOfRangeError),
        case(data(3, 4, state=True), _indices(2, 1, high=4), data(1)),
        case(data(3, 4, state=True), _indices(1, high=4), data(1)),
        case(data(3), literal([0], "int32"), data(1)).raises(ArgumentTypeError),
    ],
)
def put_along_axis(state: State, indices: Indices, values: Tensor, axis: int = -1, mode: str = "raise") -> Tensor:
    """Write in place what `take_along_axis(state.value, indices, axis)` would read, and return `state.value`.

    Each other extent of `indices` divides the state's, and repeats. So indices of [batch, n, 1] write n rows of each
    matrix. Where an index comes twice in a line, the last one counts. The rest is as in `write_rows`.
    """
    if not isinstance(state, State):
        raise ArgumentTypeError(f"state must be an ow.State, not {type(state).__name__}")
    accept("values", values)
    indices = as_indices("indices", indices, state)
    rank = len(state.shape)
    choice("mode", mode, ("raise", "drop"))
    axis = axis_of(axis, rank)
    wraps = mode == "raise"
    domain = (*state.shape[:axis], *indices.shape[axis : axis + 1], *state.shape[axis + 1 :])
    fits = indices.ndim == rank and all(m == n or (m and n % m == 0) for m, n in zip(indices.shape, domain))
    require(fits, f"indices has shape {indices.shape}, and its other extents must divide those of {state.shape}")
    whole_rows = indices.shape[-1] == 1 and axis < rank - 1
    values = values_to_write(values, state, domain, whole_rows)
    if wraps:
        check_range("index", indices, state.shape[axis])
    if 0 in state.shape or 0 in domain:
        return state.value
    if domain[axis] > 1:
        lines = axis_last(indices, axis)
        places = keep_last(lines.reshape(-1, domain[axis]), state.shape[axis], wraps)
        indices = axis_back(places.reshape(lines.shape), axis)
        wraps = False
    repeats = tuple(m != n for m, n in zip(indices.shape, domain))

    def target(at: At, shape: At, indices: Source) -> tuple[At, Value]:
        index = indices[[i % n if repeated else i for i, n, repeated in zip(at, indices.shape, repeats)]]
        place, inside = bounds_checked(ir.lane(index, 0), shape[axis], wraps)
        return (*at[:axis], place, *at[axis + 1 :]), inside

    return write_at(target, state, values, indices, whole_rows)


def _back_reference(grad: Array, indices: Array, extent: int, axis: int = 0, mode: str = "raise") -> Any:
    axis %= grad.ndim - indices.ndim + 1
    result = np.zeros((*grad.shape[:axis], extent + 1, *grad.shape[axis + indices.ndim :]))
    indices = indices.astype(np.int64) % max(extent, 1) if mode == "raise" else indices.astype(np.int64)
    before: Any = (slice(None),) * axis
    np.add.at(result, (*before, np.where((indices >= 0) & (indices < extent), indices, extent)), grad)
    return result[(*before, slice(extent))]


def _back_slack(eps: float, grad: Array, *args: Any, **kwargs: Any) -> Any:
    counts, sizes = (_back_reference(terms, *args, **kwargs) for terms in (np.ones(grad.shape), np.abs(grad)))
    largest = float_limits(eps).max
    return np.where(sizes > largest, np.inf, np.clip(counts - 1, 0, 48) * eps * sizes)


def _skewed(rng: Random, shape: tuple[int, ...]) -> Array:
    """Indices that repeat any number of times: half are 0, a quarter are 1, and so on."""
    return rng.geometric(0.5, shape) - 1


#: A bound on a long sum cannot see one missing term. Sums of small integers are exact, and can.
_WHOLE = Accuracy("exact", slack=lambda eps, *args, **kwargs: 0.0)


@op(
    reference=_back_reference,
    accuracy=Accuracy(
        "min(n - 1, 48) eps of the sum of the n terms' magnitudes, unless that overflows", slack=_back_slack
    ),
    ggml=("GET_ROWS_BACK",),
    cases=[
        case(data(2, 6, 37), _indices(2, 6, low=-7, high=7), 7),
        case(data(3, 100), _indices(100, high=3, dtype="uint32"), 4, axis=-1),
        case(data(8, 16), literal(_WILD, "int64"), 3, mode="zero"),
        case(
            data(1500, 4, values=lambda rng, shape: rng.integers(1, 9, shape)),
            data(1500, dtype="int32", values=_skewed),
            9,
            mode="zero",
        )
        .judged(_WHOLE)
        .only("float32"),
        case(data(40, 512), _indices(40, high=3), 4).only("float32", "float16"),
        case(data(0, 3), _indices(0, high=2), 2),
    ],
    rejects=[
        case(data(1, 4), literal([3], "int32"), 3).raises(OutOfRangeError),
        case(data(2, 4), literal([0], "int32"), 3),
        case(data(1, 4), literal([0], "int32"), -1),
        case(data(1, 4, dtype="int32"), literal([0], "int32"), 3).raises(ArgumentTypeError),
    ],
)
def gather_back(grad: Tensor, indices: Indices, extent: int, axis: int = 0, mode: str = "raise") -> Tensor:
    """The gradient for `x` of `gather(x, indices, axis, mode)`, where `x.shape[axis]` is `extent`: a scatter-add.

    Each position gets the sum of the parts of `grad` whose index names it, in a fixed order, or zeros if none does.
    """
    dtype = accept("grad", grad, FLOATS)
    indices = as_indices("indices", indices, grad)
    extent = integer("extent", extent)
    choice("mode", mode, ("raise", "zero"))
    require(extent >= 0, f"extent is {extent}, and must not be negative")
    axis = axis_of(axis, max(grad.ndim - indices.ndim, 0) + 1)
    before, after = grad.shape[:axis], grad.shape[axis + indices.ndim :]
    fits = grad.shape == (*before, *indices.shape, *after)
    require(fits, f"grad has shape {grad.shape}, and must have that of indices, {indices.shape}, from axis {axis} on")
    if mode == "raise":
        check_range("index", indices, extent)
    if grad.size == 0 or extent == 0:
        return zeros((*before, extent, *after), dtype=dtype, device=grad.device)
    rows = grad.reshape(prod(before), indices.size, prod(after))
    return scatter_add(rows, indices, extent, mode == "raise").reshape(*before, extent, *after)
