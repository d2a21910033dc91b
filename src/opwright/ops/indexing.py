"""Reading and writing at positions that a tensor holds."""

from typing import Any

import numpy as np

from opwright.errors import ArgumentTypeError, OutOfRangeError
from opwright.ir import Value
from opwright.kernels.core.sources import At, Source
from opwright.ops.casting import cast_reference
from opwright.ops.creation import zeros
from opwright.ops.definition import COPY, EXACT, PLAIN, Array, case, data, literal, op
from opwright.ops.helpers.indices import check_range
from opwright.ops.helpers.rules import Indices, accept, as_indices, axis_of, choice
from opwright.ops.helpers.writing import values_to_write, write_at
from opwright.quant.formats import FORMATS
from opwright.quant.samples import COMMON
from opwright.schedules.duplicate_indices import keep_last
from opwright.schedules.gather import gather_along
from opwright.schedules.indices import bounds_checked
from opwright.tensors.state import State
from opwright.tensors.tensor import Tensor


def _gather_reference(x: Array, indices: Array, axis: int = 0, mode: str = "raise") -> Any:
    x = np.asarray(x)
    indices = indices.astype(np.int64)
    if mode == "zero":
        extent = x.shape[axis]
        x = np.insert(x, extent, 0, axis)
        indices = np.where((indices >= 0) & (indices < extent), indices, extent)
    return np.take(x, indices, axis)


def _indices(*shape: int, low: int = 0, high: int, dtype: str = "int32") -> Any:
    return data(*shape, dtype=dtype, within=(low, high))


_WILD = {
    "int32": [2, -1, 3, 0, -(2**31), 2**31 - 1, -3, 1, 2],
    "uint32": [2, 2**32 - 1, 3, 0, 2**31],
    "int64": [2, -1, 2**32, 2**32 + 1, -(2**63), 2**63 - 1, 1],
}


@op(
    reference=_gather_reference,
    accuracy=COPY,
    dtypes=PLAIN,
    ggml=("GET_ROWS",),
    cases=[
        case(data(7, 37), _indices(2, 3, low=-7, high=7)),
        case(data(2, 5, 16), _indices(high=5, dtype="uint32"), 1),
        case(data(3, 50), _indices(2, 21, low=-50, high=50, dtype="int64"), axis=-1),
        case(data(1), _indices(9, low=-1, high=1)),
        *(
            case(data(*shape), literal(wild, name), mode="zero")
            for name, wild in _WILD.items()
            for shape in ((3,), (3, 8))
        ),
        case(data(0, 4), _indices(3, high=2), mode="zero"),
        case(data(4, 3), _indices(0, high=4)),
        case(data(4, 0), _indices(2, high=4)),
        case(data(1000), _indices(100_003, high=1000)).only("float32"),
        *(
            case(data(19, 2 * form.block, dtype=name), indices, axis, mode).judged(EXACT).only("float32")
            for name, form in FORMATS.items()
            for indices, axis, mode in (
                (_indices(2, 5, low=-3, high=22), 0, "zero"),
                (_indices(9, high=64), 1, "raise"),
            )
            if axis == 0 or name in COMMON
        ),
    ],
    rejects=[
        case(data(3), literal([0, 3], "int32")).raises(OutOfRangeError),
        case(data(3), literal([-4], "int64")).raises(OutOfRangeError),
        case(data(3), literal([2**32 - 1], "uint32")).raises(OutOfRangeError),
        case(data(0, 2), literal([0], "int32")).raises(OutOfRangeError),
        case(data(3), literal([0], "int32"), axis=1),
        case(data(3), literal([0], "int32"), mode="clip"),
        case(data(3), literal([0], "float32")).raises(ArgumentTypeError),
    ],
)
def gather(x: Tensor, indices: Indices, axis: int = 0, mode: str = "raise") -> Tensor:
    """NumPy's `take`: the shape of `indices` replaces `axis`. A quantised tensor gives float32.

    With mode "raise" a negative index counts from the end, and one out of range raises `IndexError`. With "zero"
    anything outside [0, n) gives zeros, and the call never waits for the device.
    """
    dtype = accept("x", x, (*PLAIN, *FORMATS), 1)
    indices = as_indices("indices", indices, x)
    choice("mode", mode, ("raise", "zero"))
    axis = axis_of(axis, x.ndim)
    wraps = mode == "raise"
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    if wraps:
        check_range("index", indices, x.shape[axis])
    if x.size == 0:
        return zeros(shape, dtype=dtype, device=x.device)
    return gather_along(x, indices, axis, dtype, wraps=wraps)


def _write_reference(state: Array, rows: Array, positions: Array, axis: int = 0, mode: str = "raise") -> Any:
    result = np.array(state)
    axis = axis % state.ndim
    if rows.dtype != state.dtype:
        rows = cast_reference(rows, state.dtype)
    rows = np.broadcast_to(rows, (*state.shape[:axis], *positions.shape, *state.shape[axis + 1 :]))
    for at in np.ndindex(positions.shape):
        if mode == "raise" or 0 <= positions[at] < state.shape[axis]:
            result[(slice(None),) * axis + (positions[at],)] = rows[(slice(None),) * axis + at]
    return result


@op(
    reference=_write_reference,
    accuracy=EXACT,
    dtypes=PLAIN,
    ggml=("SET_ROWS",),
    cases=[
        case(data(7, 37, state=True), data(5, 37), literal([5, -1, 0, 5, 6], "int32")),
        case(data(2, 6, 16, state=True), data(2, 2, 16), literal([4, 1], "uint32"), axis=1),
        case(data(3, 9, state=True), data(3, 2, 2), literal([[8, 0], [2, -3]], "int64"), axis=-1),
        case(data(4, 5, state=True), data(5), literal(2, "int32")),
        case(data(4, 5, state=True), data(1, 1), literal([3, 1], "int32")),
        case(data(3, 8, state=True), data(7, 8), literal(_WILD["int64"], "int64"), mode="drop"),
        case(data(3, state=True), data(5), literal(_WILD["uint32"], "uint32"), mode="drop"),
        case(data(0, 4, state=True), data(1, 4), literal([0], "int32"), mode="drop"),
        case(data(3, 4, state=True), data(0, 4), _indices(0, high=3)),
        case(data(700, 2, state=True), data(1100, 2), _indices(1100, high=700)).only("float32"),
        case(data(4, 24, state=True), data(2, 24, dtype="float32"), literal([3, 1], "int32")),
        case(data(2, 515, 64, state=True), data(2, 3, 64), literal([7, 300, 0], "int32"), axis=1).only("float32"),
    ],
    rejects=[
        case(data(3, 4, state=True), data(1, 4), literal([3], "int32")).raises(OutOfRangeError),
        case(data(3, 4, state=True), data(2, 4), literal([0], "int32")),
        case(data(3, 4, state=True), data(1, 4), literal([0], "int32"), mode="zero"),
        case(data(3, 4), data(1, 4), literal([0], "int32")).raises(ArgumentTypeError),
    ],
)
def write_rows(state: State, rows: Tensor, positions: Indices, axis: int = 0, mode: str = "raise") -> Tensor:
    """Write in place what `gather(state.value, positions, axis)` would read, and return `state.value`.

    `rows` is broadcast, and converted as by `cast`. A quantised state takes whole rows of floats, as `quantize` does.
    Where a position comes twice, the last of its rows counts.

    A position out of range writes nothing. With mode "raise" it also raises `IndexError`, once the other rows are
    written, and a negative one counts from the end. With "drop" anything outside [0, n) is passed over, and the call
    never waits for the device.
    """
    if not isinstance(state, State):
        raise ArgumentTypeError(f"state must be an ow.State, not {type(state).__name__}")
    accept("rows", rows)
    positions = as_indices("positions", positions, state)
    choice("mode", mode, ("raise", "drop"))
    axis = axis_of(axis, len(state.shape))
    wraps = mode == "raise"
    domain = (*state.shape[:axis], *positions.shape, *state.shape[axis + 1 :])
    rows = values_to_write(rows, state, domain, axis < len(state.shape) - 1)
    if wraps:
        check_range("position", positions, state.shape[axis])
    if 0 in state.shape:
        return state.value
    if positions.size > 1 and rows.size:
        places = keep_last(positions.reshape(1, -1), state.shape[axis], wraps)
        positions = places.reshape(positions.shape)
        wraps = False

    def target(at: At, shape: At, positions: Source) -> tuple[At, Value]:
        end = axis + positions.ndim
        position, inside = bounds_checked(positions[at[axis:end]], shape[axis], wraps)
        return (*at[:axis], position, *at[end:]), inside

    return write_at(target, state, rows, positions, axis < len(state.shape) - 1)
