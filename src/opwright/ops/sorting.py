"""Sorting and selection."""

from typing import Any

import numpy as np

from opwright import ir
from opwright.compiler import primitives
from opwright.errors import ArgumentTypeError
from opwright.ir import Value
from opwright.kernels.core.sources import At, Source
from opwright.kernels.sort.keys import LONGEST_ROW, position
from opwright.ops.definition import PLAIN, Accuracy, Array, Random, case, data, literal, op
from opwright.ops.helpers.rules import accept, axis_back, axis_last, axis_of, flag, integer, require
from opwright.schedules.top_k import sorted_keys
from opwright.tensors.tensor import Tensor


def _value(at: At, x: Source, keys: Source) -> Value:
    return x[at[0], position(keys[at])]


def _sorted_prefix(x: Tensor, count: int | None, axis: int, descending: bool) -> tuple[Tensor, Tensor]:
    """The values and indices of the first `count` in order. The one that a caller drops is never computed."""
    dtype = accept("x", x, rank=1)
    axis = axis_of(axis, x.ndim)
    x = axis_last(x, axis)
    n = x.shape[-1]
    shape = (*x.shape[:-1], n if count is None else count)
    require(0 <= shape[-1] <= n, f"k must lie in [0, {n}], not {count}")
    require(n <= LONGEST_ROW, f"axis {axis} has {n} elements, and may have at most {LONGEST_ROW}")
    if 0 in shape:
        values, indices = (primitives.indexed(lambda at: 0, shape, dtype=t, device=x.device) for t in (dtype, ir.i64))
    else:
        x = x.reshape(-1, n)
        keys = sorted_keys(x, shape[-1], descending)
        values = primitives.indexed(_value, keys.shape, x, keys, dtype=dtype)
        indices = primitives.elementwise(position, keys, dtype=ir.i64)
    return axis_back(values.reshape(shape), axis), axis_back(indices.reshape(shape), axis)


def _argsort_reference(x: Array, axis: int = -1, *, descending: bool = False) -> Any:
    if descending:
        x = -x if x.dtype.kind == "f" else ~x
    return np.argsort(x, axis, kind="stable")


def _sort_reference(x: Array, axis: int = -1, *, descending: bool = False) -> Any:
    return np.take_along_axis(x, _argsort_reference(x, axis, descending=descending), axis)


def _top_k_reference(x: Array, k: int, axis: int = -1) -> Any:
    indices = np.take(_argsort_reference(x, axis, descending=True), np.arange(k), axis)
    return np.take_along_axis(x, indices, axis), indices


def _ties(rng: Random, shape: tuple[int, ...]) -> Any:
    return rng.integers(0, 5, shape)


_ORDER = Accuracy("exact")
_ODD_VALUES = literal([np.nan, 0.0, -np.inf, -0.0, 1.0, -np.nan, np.inf, 0.0, -1.0])
_SORT_CASES = [
    case(data(3, 100)),
    case(data(3, 100, values=_ties), descending=True),
    case(data(5, 7, 3), 1).only("float32", "int64"),
    case(data(2, 5001), descending=True).only("float32", "float64"),
    case(data(3000, 33)).only("float16"),
    case(data(1)).only("float32"),
    case(data(0, 4)),
    case(data(4, 0)),
    *(case(_ODD_VALUES, descending=down).only("float32", "bfloat16", "float64") for down in (False, True)),
]
_SORT_REJECTS = [case(data()), case(data(3), 1), case(data(3), descending="yes").raises(ArgumentTypeError)]


@op(reference=_sort_reference, accuracy=_ORDER, dtypes=PLAIN, cases=_SORT_CASES, rejects=_SORT_REJECTS)
def sort(x: Tensor, axis: int = -1, *, descending: bool = False) -> Tensor:
    """The elements in order along an axis. Equal ones keep their order, and NaN comes last in both directions."""
    return _sorted_prefix(x, None, axis, flag("descending", descending))[0]


@op(
    reference=_argsort_reference,
    accuracy=_ORDER,
    dtypes=PLAIN,
    ggml=("ARGSORT",),
    cases=_SORT_CASES,
    rejects=_SORT_REJECTS,
)
def argsort(x: Tensor, axis: int = -1, *, descending: bool = False) -> Tensor:
    """The int64 indices that `sort` takes its elements from."""
    return _sorted_prefix(x, None, axis, flag("descending", descending))[1]


@op(
    reference=_top_k_reference,
    accuracy=_ORDER,
    dtypes=PLAIN,
    ggml=("TOP_K",),
    cases=[
        case(data(3, 100), 8),
        case(data(3, 1000, values=_ties), 8),
        case(data(9, 4), 9, 0).only("float32"),
        case(data(50021), 40).only("float32", "float16"),
        case(data(2, 3000), 1).only("float32"),
        case(data(40, 700), 70).only("float32"),
        case(data(70, 2100), 40).only("float32"),
        case(data(2, 5), 0),
        case(_ODD_VALUES, 8).only("float32"),
    ],
    rejects=[
        case(data(5), 6),
        case(data(5), -1),
        case(data(5), 1, 1),
        case(data(), 1),
        case(data(5), 1.0).raises(ArgumentTypeError),
    ],
)
def top_k(x: Tensor, k: int, axis: int = -1) -> tuple[Tensor, Tensor]:
    """The `k` largest along an axis and their int64 indices, in the order of `sort(x, descending=True)`."""
    return _sorted_prefix(x, integer("k", k), axis, True)
