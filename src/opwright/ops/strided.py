"""Writing a tensor into a strided part of another."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from opwright import ir
from opwright.compiler import primitives
from opwright.errors import ArgumentTypeError
from opwright.ir import Value
from opwright.kernels.core import sources
from opwright.kernels.core.launch import INDEX_LIMIT
from opwright.kernels.core.sources import At, Source
from opwright.kernels.core.views import Shape, contiguous_strides
from opwright.ops.arithmetic import add
from opwright.ops.casting import cast
from opwright.ops.definition import EVERY_WIDTH, EXACT, NUMBERS, Array, case, data, op
from opwright.ops.helpers.rules import accept, extents, flag, integer, require
from opwright.tensors.state import State
from opwright.tensors.tensor import Tensor


def _nested_axes(shape: Shape, strides: Shape) -> list[tuple[int, int, int]]:
    """(stride, extent, row-major stride) of each axis longer than 1, by falling stride. Refuses any overlap."""
    axes = sorted(each for each in zip(strides, shape, contiguous_strides(shape)) if each[1] > 1)
    largest_offset = 0
    for stride, extent, _ in axes:
        require(stride > largest_offset, f"strides {strides} overlap or interleave for values of shape {shape}")
        largest_offset += stride * (extent - 1)
    return axes[::-1]


def _copy_with(x: Tensor, values: Tensor, strides: Shape, offset: int, accumulate: bool) -> Tensor:
    """The scatter as a gather: each element of the result works out which of the values it gets, if any.

    That divides by the strides, so they are compiled in.
    """
    axes = _nested_axes(values.shape, strides)
    span = 1 + sum(stride * (extent - 1) for stride, extent, _ in axes)
    # The outermost extent is left out, as 0, so that another one needs no new kernel. The run-time `span` bounds it.
    steps = tuple((stride, extent if at else 0, step) for at, (stride, extent, step) in enumerate(axes))

    def value(at: At, x: Source, values: Source, offset: Source, span: Source) -> Value:
        rest = at[0] - offset[()]
        result = ir.Variable(x[at], at[0].lanes)
        within = (rest >= 0) & (rest < span[()])
        with ir.when(ir.any_lane(within)):
            rest = ir.assume(ir.where(within, rest, 0), 0)
            number = ir.cast(0, rest.dtype)
            inside = within
            for stride, extent, step in steps:
                index, rest = rest // stride, rest % stride
                number = number + index * step
                inside = inside & (index < extent) if extent else inside
            inside &= rest == 0
            with ir.when(ir.any_lane(inside)):
                new = values.consecutive((ir.where(inside, number, 0),))
                result.value = ir.where(
                    inside, ir.cast(result.value + new if accumulate else new, x.dtype), result.value
                )
        return result.value

    numbers = (primitives.number(number, ir.i32 if x.size < INDEX_LIMIT else ir.i64) for number in (offset, span))
    flat = primitives.indexed(value, (x.size,), x.reshape(-1), values.reshape(-1), *numbers, dtype=x.dtype, once=[0])
    return flat.reshape(x.shape)


def _reference(x: Array, values: Array, strides: Any, offset: int = 0, *, accumulate: bool = False) -> Any:
    result = x.flatten()
    places = offset + np.tensordot(np.array(strides, np.int64, ndmin=1), np.indices(values.shape), 1)
    result[places] = result[places] + values if accumulate else values
    return result.reshape(x.shape)


@op(
    reference=_reference,
    accuracy=EXACT,
    dtypes=EVERY_WIDTH,
    ggml=("SET", "ACC"),
    cases=[
        case(data(3, 5, 40), data(2, 3, 37), (200, 40, 1), 42),
        case(data(4, 32), data(2, 16), (64, 1), offset=16, accumulate=True),
        case(data(101), data(4, 1, 3), (2, 7, 30), 5, accumulate=True),
        case(data(4, 24, state=True), data(3, 21), (24, 1), 26),
        case(data(99, state=True), data(19, 2), (1, 50), 3, accumulate=True),
        case(data(5), data(0), 1, 5),
    ],
    rejects=[
        case(data(6), data(2, 2), (4, 1), 1),
        case(data(6), data(2, 2), (1, 1)),
        case(data(6), data(2, 2), (2,)),
        case(data(6), data(2), -1, 3),
        case(data(6), data(2), 1, -1),
        case(data(6), data(2, dtype="bool"), 1).raises(ArgumentTypeError),
    ],
)
def as_strided_scatter(
    x: Tensor | State, values: Tensor, strides: int | Sequence[int], offset: int = 0, *, accumulate: bool = False
) -> Tensor:
    """`x` with `values[i, j, ...]` at flat position `offset + i * strides[0] + j * strides[1] + ...`.

    Positions count elements in row-major order. Each stride must reach past all that the shorter ones span, so no
    position comes twice. `values` is converted as by `cast`, and with `accumulate` it is added to what is there.
    A `State` is changed in place, and its value returned.
    """
    whole = x.value if isinstance(x, State) else x
    dtype = accept("x", whole, NUMBERS)
    accumulate = flag("accumulate", accumulate)
    values = values if accept("values", values, NUMBERS) is dtype else cast(values, dtype)
    strides = extents("strides", strides)
    offset = integer("offset", offset)
    require(len(strides) == values.ndim, f"strides is {strides}, and needs one for each axis of {values.shape}")
    if values.size == 0:
        return whole if isinstance(x, State) else primitives.convert(x, dtype)
    last = offset + sum(stride * (extent - 1) for stride, extent, _ in _nested_axes(values.shape, strides))
    require(offset >= 0 and last < whole.size, f"positions {offset} to {last} do not fit {prod(x.shape)} elements")
    if not isinstance(x, State):
        return _copy_with(x, values, strides, offset, accumulate)
    part = whole._view((values.shape, strides, offset))
    new = add(part, values) if accumulate else values
    primitives.write_views(sources.assign, part.shape, [part], new, vectors=True, once=[0])
    return whole
