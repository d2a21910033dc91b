"""Einstein summation, as views and matmuls."""

import re
from collections.abc import Sequence
from functools import partial
from math import prod
from string import ascii_letters
from typing import Any, NamedTuple

import numpy as np

from opwright.compiler import primitives
from opwright.compiler.precision import is_fast, precision
from opwright.errors import ArgumentTypeError
from opwright.ir import DType
from opwright.ir.types import arithmetic_type
from opwright.ops.creation import zeros
from opwright.ops.definition import NUMBERS, Accuracy, Array, Fast, case, data, op, ordinary
from opwright.ops.helpers.pointwise import apply
from opwright.ops.helpers.rules import accept, axis_of, in_type, integer, integers, require
from opwright.ops.products import SUM_TEXT, fast_sum, sum_slack
from opwright.runtime.compiled import Eager
from opwright.schedules.contraction_order import contraction_order
from opwright.schedules.reduction import reduce_axes, summing
from opwright.tensors.dtypes import promote
from opwright.tensors.tensor import Tensor

_SUBSCRIPTS = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")


class _Term(NamedTuple):
    """A tensor with a label for each axis. Those of an ellipsis are numbers, counted from its end."""

    tensor: Tensor
    labels: list[str]

    def ordered(self, labels: Sequence[str]) -> Tensor:
        """A view with these axes. One that the tensor lacks has extent 1."""
        x = self.tensor.transpose([self.labels.index(label) for label in labels if label in self.labels])
        return x[tuple(slice(None) if label in self.labels else None for label in labels)]


def _labels(subscripts: str, rank: int | None, spare: int = 0) -> list[str]:
    """An ellipsis stands for the rest of `rank` axes, or in the output for `spare` axes."""
    match = _SUBSCRIPTS.fullmatch(subscripts)
    require(match is not None, f"the subscripts {subscripts!r} must be letters, with at most one '...'")
    before, ellipsis, after = match.groups()  # type: ignore[union-attr]
    spare = spare if rank is None else rank - len(before + after)
    require(
        spare == 0 or (spare > 0 and bool(ellipsis)), f"the subscripts {subscripts!r} do not fit the number of axes"
    )
    return [*before, *map(str, reversed(range(spare))), *after]


def _parse(equation: str, ranks: Sequence[int]) -> tuple[list[list[str]], list[str]]:
    if not isinstance(equation, str):
        raise ArgumentTypeError(f"equation must be a string, not {equation!r:.80}")
    left, arrow, right = equation.replace(" ", "").partition("->")
    parts = left.split(",")
    require(len(parts) == len(ranks), f"equation {equation!r} has {len(parts)} operands, and {len(ranks)} were given")
    inputs = [_labels(part, rank) for part, rank in zip(parts, ranks)]
    used = [label for labels in inputs for label in labels]
    if not arrow:
        right = "..." + "".join(sorted(label for label in used if label.isalpha() and used.count(label) == 1))
    output = _labels(right, None, len({label for label in used if label.isdigit()}))
    fits = len(set(output)) == len(output) and set(output) <= set(used)
    require(fits, f"in equation {equation!r}, each subscript of the output must come once there, and in an operand")
    return inputs, output


def _extents(operands: Sequence[Tensor], inputs: Sequence[list[str]]) -> dict[str, int]:
    extents: dict[str, int] = {}
    for x, labels in zip(operands, inputs):
        for label, extent in zip(labels, x.shape):
            known = extents.setdefault(label, extent)
            fits = (known == extent or 1 in (known, extent)) and extent == x.shape[labels.index(label)]
            name = label if label.isalpha() else "..."
            require(fits, f"the extents of {name!r} differ in shapes {', '.join(str(x.shape) for x in operands)}")
            extents[label] = extent if known == 1 else known
    return extents


def _diagonal(x: Tensor, labels: list[str], extents: dict[str, int]) -> _Term:
    """A view in which each label comes once, and without the axes that are broadcast."""
    kept = [label for label in dict.fromkeys(labels) if x.shape[labels.index(label)] == extents[label]]
    strides = [sum(step for step, own in zip(x._layout.strides, labels) if own == label) for label in kept]
    return _Term(x._view((tuple(extents[label] for label in kept), tuple(strides), 0)), kept)


def _summed(term: _Term, kept: set[str] | frozenset[str], dtype: DType) -> _Term:
    axes = [axis for axis, label in enumerate(term.labels) if label not in kept]
    if not axes:
        return term
    shape = [extent for extent, label in zip(term.tensor.shape, term.labels) if label in kept]
    total = reduce_axes(summing(dtype), term.tensor, axes, dtype)
    return _Term(total.reshape(shape), [label for label in term.labels if label in kept])


def _contracted(a: _Term, b: _Term, kept: frozenset[str], output: list[str], dtype: DType) -> _Term:
    """The product of two terms, summed over the labels that are not kept, which both have."""
    batch = [label for label in a.labels if label in b.labels and label in kept]
    inner = [label for label in a.labels if label not in kept]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    if not inner or not rows + columns:
        labels = [label for label in dict.fromkeys(output + a.labels + b.labels) if label in a.labels + b.labels]
        wide = arithmetic_type(dtype) if inner and dtype.is_float else dtype
        return _summed(
            _Term(apply(lambda x, y: x * y, wide, a.ordered(labels), b.ordered(labels)), labels), kept, dtype
        )
    if output and output[-1] in rows and columns:  # so that the result's last axis is contiguous
        return _contracted(b, a, kept, output, dtype)
    x = a.ordered(batch + rows + inner)
    w = b.ordered(batch + columns + inner)
    shape = (*x.shape[: len(batch + rows)], *w.shape[len(batch) : len(batch + columns)])
    leading = x.shape[: len(batch)] if len(batch) <= 4 else (prod(x.shape[: len(batch)]),)
    depth = prod(x.shape[len(batch + rows) :])
    product = primitives.matmul(x.reshape(*leading, -1, depth), w.reshape(*leading, -1, depth), dtype)
    return _Term(product.reshape(shape), batch + rows + columns)


def _slack(eps: float, equation: str, *operands: Array) -> Any:
    terms = np.einsum(equation, *(np.ones(x.shape) for x in operands)).max(initial=0)
    return len(operands) * sum_slack(eps, np.einsum(equation, *(np.abs(x.astype(float)) for x in operands)), terms)


def _fast_slack(dtypes: Sequence[str], equation: str, *operands: Array) -> Any:
    return fast_sum(partial(np.einsum, equation)).slack(dtypes, *operands) if len(operands) == 2 else 0.0


@op(
    reference=np.einsum,
    accuracy=Accuracy(
        f"for each operand, {SUM_TEXT}",
        slack=_slack,
        fast=Fast("two operands that are one matmul have the bound of `matmul`", _fast_slack),
    ),
    dtypes=("float32", "float16", "bfloat16", "float64", "int32", "int64"),
    cases=[
        case("bqhd,bkhd->bhqk", data(2, 5, 3, 16), data(2, 7, 3, 16)),
        case("...ij, ...jk -> ...ki", data(2, 1, 4, 9), data(3, 9, 6)).only("float32"),
        case("iji", data(4, 19, 4)),
        case("ij,ij->i", data(3, 67), data(1, 67)),
        case("b,a", data(21), data(3)),
        case("abx,bc,cd,d->a", ordinary(4, 5, 3), ordinary(5, 6), ordinary(6, 7), ordinary(7)).only("float16"),
    ],
    rejects=[
        case("ij,jk", data(2, 3), data(4, 5)),
        case("ij,jk", data(2, 3)),
        case("ijk", data(2, 3)),
        case("ii", data(1, 3)),
        case("i->ii", data(3)),
        case("...i->i", data(2, 3)),
        case("i.j", data(2, 3)),
        case("i", data(2, dtype="bool")).raises(ArgumentTypeError),
    ],
)
def einsum(equation: str, *operands: Tensor) -> Tensor:
    """NumPy's Einstein summation, such as `einsum("bqhd,bkhd->bhqk", q, k)`. The result may be a view.

    Operands are contracted two at a time, in the order that multiplies least. What lies between is kept in 32 bits or
    more. Factors are taken out of sums, so an infinity may give another result than it would term by term.
    """
    dtypes = [accept(f"operand {at}", x, NUMBERS) for at, x in enumerate(operands)]
    inputs, output = _parse(equation, [x.ndim for x in operands])
    dtype = promote(dtypes)
    extents = _extents(operands, inputs)
    if any(extent == 0 for extent in extents.values()):
        return zeros([extents[label] for label in output], dtype=dtype, device=operands[0].device)
    between = arithmetic_type(dtype) if dtype.is_float and len(operands) > 1 else dtype
    operands = tuple(x if own.is_float else in_type(x, dtype) for x, own in zip(operands, dtypes))
    terms = [_diagonal(x, labels, extents) for x, labels in zip(operands, inputs)]
    elsewhere = [set(output).union(*(other.labels for other in terms if other is not term)) for term in terms]
    one_matmul = len(terms) == 2 and all(kept.issuperset(term.labels) for term, kept in zip(terms, elsewhere))
    terms = [_summed(term, kept, between) for term, kept in zip(terms, elsewhere)]
    with precision("fast" if one_matmul and is_fast() else "accurate"):  # "fast" would round what lies between
        for first, second, kept in contraction_order([term.labels for term in terms], output, extents):
            b = terms.pop(second)
            a = terms.pop(first)
            terms.append(_contracted(a, b, kept, output, between if terms else dtype))
    return terms[0].ordered(output)


@Eager
def tensordot(a: Tensor, b: Tensor, axes: int | Sequence[int | Sequence[int]] = 2) -> Tensor:
    """The sum of products over the last `axes` axes of `a` and the first of `b`, or over a pair of lists of axes."""
    accept("a", a, NUMBERS)
    accept("b", b, NUMBERS)
    if not isinstance(axes, Sequence):
        require(
            0 <= integer("axes", axes) <= min(a.ndim, b.ndim), f"axes is {axes}, for shapes {a.shape} and {b.shape}"
        )
        axes = (list(range(a.ndim - axes, a.ndim)), list(range(axes)))
    require(len(axes) == 2, f"axes must be a number or a pair, not {axes}")
    of_a, of_b = ([axis_of(axis, x.ndim) for axis in integers("axes", side)] for x, side in zip((a, b), axes))
    distinct = len(set(of_a)) == len(of_a) and len(set(of_b)) == len(of_b)
    fits = distinct and [a.shape[axis] for axis in of_a] == [b.shape[axis] for axis in of_b]
    require(fits, f"axes {axes} do not pair up equal extents of shapes {a.shape} and {b.shape}")
    left = ascii_letters[: a.ndim]
    right = "".join(
        left[of_a[of_b.index(axis)]] if axis in of_b else ascii_letters[a.ndim + axis] for axis in range(b.ndim)
    )
    output = "".join(label for label in left + right if (left + right).count(label) == 1)
    return einsum(f"{left},{right}->{output}", a, b)
