"""Distinct values, histograms and searches."""

from typing import Any

import numpy as np

from opwright import ir
from opwright.compiler import primitives
from opwright.errors import ArgumentTypeError, OutOfRangeError
from opwright.ir import Value
from opwright.kernels.core.sources import At, Source
from opwright.kernels.sort.keys import LONGEST_ROW, ordinal_of
from opwright.ops.creation import full, ones, zeros
from opwright.ops.definition import EXACT, INTEGERS, NUMBERS, Accuracy, Array, Data, case, data, literal, op
from opwright.ops.helpers.rules import accept, axis_of, choice, flag, in_type, integer, require, result_type
from opwright.ops.helpers.scattering import scattered
from opwright.ops.helpers.sized_by_data import checked_size, padded_size, sized_by_data
from opwright.ops.reductions import max as largest
from opwright.ops.selection import count_nonzero, fitted, gather_padded
from opwright.schedules.distinct import Groups, groups_of
from opwright.schedules.indices import count_leading, search_steps, target_type
from opwright.tensors.tensor import Tensor, TensorLike, broadcast_to


def _wanted(results: tuple[Any, ...], *flags: bool) -> Any:
    """The values, with those of the other results that were asked for."""
    kept = tuple(result for result, wanted in zip(results, (True, *flags)) if wanted)
    return kept if len(kept) > 1 else kept[0]


def _unique_reference(
    x: Array,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    size: int,
    fill_value: Any = 0,
) -> Any:
    _, index, inverse, counts = np.unique(x, True, True, True, axis)
    values = fitted(np.take(x, index, axis), size, fill_value, (axis or 0) % max(x.ndim, 1))
    inverse = inverse.reshape(x.shape if axis is None else -1)
    return _wanted(
        (values, fitted(index, size, -1), inverse, fitted(counts, size, 0)), return_index, return_inverse, return_counts
    )


def _all_unique(
    x: Tensor,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    **options: Any,
) -> Any:
    most = x.size if axis is None else x.shape[axis]
    values, index, *inverse, counts = unique(x, True, return_inverse, True, axis, size=most, **options)
    count = count_nonzero(counts).item()
    values = values[(*[slice(None)] * ((axis or 0) % values.ndim), slice(count))]
    results = (values, index[:count], inverse[0] if inverse else None, counts[:count])
    return _wanted(results, flag("return_index", return_index), return_inverse, flag("return_counts", return_counts))


@sized_by_data(_all_unique)
@op(
    reference=_unique_reference,
    accuracy=Accuracy("exact"),
    dtypes=("float32", "float16", "int64", "uint8", "bool"),
    cases=[
        case(data(3, 21), True, True, True, size=70, fill_value=1),
        case(data(67), False, True, True, size=20).only("int64"),
        case(data(3, 40, within=(0, 2), dtype="int8"), True, True, True, -1, size=6),
    ],
    rejects=[case(data(3), size=-1), case(data(3), axis=1, size=1)],
)
def unique(
    x: Tensor,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    size: int | None = None,
    fill_value: float = 0,
) -> Any:
    """The distinct elements in ascending order, or the distinct slices along an axis. All NaNs count as one.

    On request a tuple follows them with these, as int64: where each first comes, which of them each element or slice
    of `x` is, and how often each comes. `size` is as in `nonzero`. It pads the indices with -1 and the counts with 0.
    """
    accept("x", x)
    flags = (
        flag("return_index", return_index),
        flag("return_inverse", return_inverse),
        flag("return_counts", return_counts),
    )
    size = checked_size(size)
    source = x.reshape(x.size) if axis is None else x
    along = 0 if axis is None else axis_of(axis, x.ndim)
    n = source.shape[along]
    require(x.size <= LONGEST_ROW, f"x has {x.size} elements, and may have at most {LONGEST_ROW}")
    if n == 0:
        groups = Groups(*(full(count, fill, device=x.device) for count, fill in ((size, -1), (size, 0), (0, 0))))
    elif x.size == 0:  # empty slices are all equal
        groups = groups_of(zeros((n, 1), device=x.device), size)
    else:
        rows = source.transpose(along, *(other for other in range(source.ndim) if other != along))
        groups = groups_of(rows.reshape(n, -1), size)
    values = gather_padded(source, groups.firsts, along, fill_value)
    inverse = groups.inverse.reshape(x.shape if axis is None else n)
    return _wanted((values, groups.firsts, inverse, groups.counts), *flags)


def _bincount_reference(x: Array, weights: Array | None = None, minlength: int = 0, *, size: int) -> Any:
    totals = np.zeros(size + 1, np.int64 if weights is None else weights.dtype)
    np.add.at(totals, np.minimum(x.astype(np.int64), size), 1 if weights is None else weights)
    return totals[:size]


def _bincount_slack(eps: float, x: Array, weights: Array | None = None, *args: Any, size: int) -> Any:
    if weights is None:
        return 0.0
    return eps * _bincount_reference(x, size=size) * _bincount_reference(x, np.abs(weights), size=size)


def _all_bins(x: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    count = max(largest(x).item() + 1 if x.size else 0, minlength)
    return bincount(x, weights, minlength, size=padded_size(count))[:count]


@sized_by_data(_all_bins)
@op(
    reference=_bincount_reference,
    accuracy=Accuracy("n eps of the sum of a bin's n weights' magnitudes", slack=_bincount_slack),
    dtypes=("float32", "float16", "int64"),
    cases=[
        case(data(300, dtype="uint8", within=(0, 40)), size=37),
        case(data(50, dtype="int64", within=(0, 9)), data(50, special=False), size=12),
    ],
    rejects=[
        case(literal([1, -1], "int32"), size=2).raises(OutOfRangeError),
        case(literal([1, 1], "int32"), data(3), size=2),
        case(data(3, dtype="float32"), size=2).raises(ArgumentTypeError),
    ],
)
def bincount(x: Tensor, weights: Tensor | None = None, minlength: int = 0, *, size: int | None = None) -> Tensor:
    """How often each number comes in a vector of integers, as int64, or else the sum of its `weights`.

    There is a bin for each up to the largest, and at least `minlength`. Finding that waits for the device, so inside
    `ow.compile` give `size`, the number of bins: larger numbers are then left out. A negative one raises `IndexError`.
    """
    accept("x", x, INTEGERS)
    require(x.ndim == 1, f"x has shape {x.shape}, and must be a vector")
    require(integer("minlength", minlength) >= 0, f"minlength is {minlength}, and must not be negative")
    dtype = ir.i64 if weights is None else accept("weights", weights, NUMBERS)
    if weights is None:
        weights = broadcast_to(ones((), dtype=target_type(x.size), device=x.device), x.shape)
    bins = zeros((1, checked_size(size), 1), dtype=weights.dtype, device=x.device)
    require(weights.shape == x.shape, f"weights has shape {weights.shape}, and x {x.shape}")
    primitives.check_indices(x, 0, ir.i64.max, "x holds {}, and must hold nothing negative")
    if x.size and bins.size:
        bins = scattered(bins, x.reshape(1, -1, 1), weights.reshape(1, -1, 1), "sum", wraps=False)
    return in_type(bins.reshape(bins.size), dtype)


def _searchsorted_reference(a: Array, v: Any, side: Any = "left") -> Any:
    if a.ndim == 1:
        return np.searchsorted(a, v, side)
    return np.array([_searchsorted_reference(*pair, side) for pair in zip(a, v)], np.int64).reshape(v.shape)


def _ascending(*shape: int) -> Data:
    return data(*shape, values=lambda rng, shape: np.sort(np.round(rng.normal(size=shape) * 8) / 2))


@op(
    reference=_searchsorted_reference,
    accuracy=EXACT,
    dtypes=("float32", "float16", "bfloat16", "float64", "int32", "int64"),
    cases=[
        case(_ascending(33), data(3, 67)),
        case(_ascending(3, 16), data(3, 21), "right"),
        case(literal([-np.inf, 0, 0, np.inf, np.nan]), data(21), "right").only("float32"),
        case(_ascending(100), data(70_000)).only("float32"),
        case(_ascending(9), 0.25).only("int32"),
        case(data(0), data(3)),
    ],
    rejects=[case(data(2, 3), data(3, 2)), case(data(3), data(2), "middle"), case(data(), data(2))],
)
def searchsorted(a: Tensor, v: TensorLike, side: str = "left") -> Tensor:
    """How many elements of the ascending vector `a` lie below each of `v`, or with "right" not above it, as int64.

    As in PyTorch, `a` may have more axes, and each row of `v` then has its own. NaN is above everything.
    """
    accept("a", a, rank=1)
    choice("side", side, ("left", "right"))
    dtype = result_type((*NUMBERS, "bool"), a=a, v=v)
    values = in_type(v, dtype) if isinstance(v, Tensor) else full((), v, dtype=dtype, device=a.device)  # type: ignore[arg-type]
    fits = a.ndim == 1 or (values.ndim == a.ndim and values.shape[:-1] == a.shape[:-1])
    require(fits, f"a has shape {a.shape} and v {values.shape}: all but their last extents must be equal")
    if a.size == 0:
        return zeros(values.shape, dtype=ir.i64, device=a.device)

    def count(at: At, a: Source, v: Source, steps: Source) -> Value:
        sought = ordinal_of(v[at], False)

        def precedes(position: Value) -> Value:
            element = ordinal_of(a[(*at[: a.ndim - 1], position)], False)
            return element < sought if side == "left" else element <= sought

        return count_leading(precedes, a.shape[-1], steps, max((each.lanes for each in at), default=1))

    operands = (in_type(a, dtype), values, search_steps(a.shape[-1]))
    return primitives.indexed(count, values.shape, *operands, dtype=ir.i64, once=[1])
