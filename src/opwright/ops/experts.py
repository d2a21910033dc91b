"""The matmul of a mixture of experts, in which each token picks its own weights."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import numpy as np

from opwright import ir
from opwright.compiler import primitives
from opwright.errors import ArgumentTypeError, OutOfRangeError
from opwright.ops.creation import zeros
from opwright.ops.definition import FLOATS, Accuracy, Array, Case, Data, case, data, literal, op, ordinary
from opwright.ops.helpers.rules import Indices, accept, as_indices, require
from opwright.ops.products import (
    EXACT_SUM,
    REAL_SIZES,
    distinct_activations,
    exact_activations,
    exact_weights,
    fast_sum,
    linear,
    linear_norm,
    linear_slack,
)
from opwright.quant.formats import FORMATS, Format
from opwright.schedules.expert_routing import expert_matmul
from opwright.tensors.dtypes import promote
from opwright.tensors.tensor import Tensor, broadcast_to


def _by_expert(function: Any, x: Array, w: Array, ids: Array) -> Any:
    x = np.broadcast_to(x, (*ids.shape, x.shape[-1]))
    out = np.zeros((*ids.shape, w.shape[1]))
    for expert in np.unique(ids):
        out[ids == expert] = function(x[ids == expert], w[expert])
    return out


def _of_linear(allowance: Callable[..., Any], eps: float, x: Array, w: Array, ids: Array) -> Any:
    return _by_expert(partial(allowance, eps), x, w, ids)


def _ids(*shape: int, experts: int, dtype: str = "int32") -> Data:
    return data(*shape, dtype=dtype, within=(0, experts))


def _real_size_cases() -> list[Case]:
    """As for `linear`. One token reads its experts directly, and 8 or 20 tokens are first sorted by expert."""
    cases = []
    for (tokens, depth), dtype in zip(REAL_SIZES, ("q4_k", "q6_k", "q4_0", "q8_0", "q5_0", "q4_k")):
        w = exact_weights(3, 16, depth, dtype=dtype)
        cases.append(case(exact_activations(tokens, 1, depth), w, _ids(tokens, 2, experts=3)).judged(EXACT_SUM))
    w = data(2, 64, 4096, dtype="q4_0")
    return [*cases, case(distinct_activations(20, 1, 4096), w, literal([[0, 1], [1, 0]] * 10, "int32"))]


@op(
    reference=lambda x, w, ids: _by_expert(linear.definition.reference, x, w, ids),
    accuracy=Accuracy(
        "that of `linear`",
        slack=partial(_of_linear, linear_slack),
        norm=partial(_of_linear, linear_norm),
        fast=fast_sum(partial(_by_expert, lambda x, w: x @ w.T)),
    ),
    ggml=("MUL_MAT_ID",),
    cases=[
        case(data(1, 40), data(5, 21, 40), _ids(2, experts=5)),
        case(data(45, 2, 24), data(3, 19, 24), _ids(45, 2, experts=3, dtype="int64")),
        case(ordinary(2, 1, 256), data(6, 32, 256, dtype="q4_k"), _ids(2, 3, experts=6)).only("float32", "float16"),
        case(ordinary(1, 2, 64), data(3, 21, 64, dtype="q8_0"), _ids(1, 2, experts=3)).only("float32"),
        case(ordinary(70, 1, 96), data(4, 48, 96, dtype="q4_0"), _ids(70, 2, experts=4)).only("float32", "bfloat16"),
        case(data(40, 1, 8), data(4, 5, 8), literal([[2]] * 40, "uint32")).only("float32"),
        case(data(0, 1, 8), data(2, 3, 8), _ids(0, 2, experts=2)).only("float32"),
        *_real_size_cases(),
        case(data(40, 1, 64, dtype="float32"), data(2, 24, 64), _ids(40, 2, experts=2)).only("float16", "bfloat16"),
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
    quantized = isinstance(w, Tensor) and isinstance(w.dtype, Format)
    weights = ir.f32 if quantized else accept("w", w, (*FLOATS, *FORMATS))
    ids = as_indices("ids", ids, x)
    inputs = x.shape[-1]
    require(w.ndim == 3 and w.shape[2] == inputs, f"w has shape {w.shape}, and must be [experts, outputs, {inputs}]")
    if quantized and dtype is ir.f64:
        return primitives.convert(mul_mat_id(primitives.convert(x, ir.f32), w, ids), dtype)
    x = broadcast_to(x, (*ids.shape, inputs))
    dtype = dtype if quantized else promote([dtype, weights])
    experts = len(w)
    shape = (*ids.shape, w.shape[1])
    primitives.check_indices(ids, 0, experts - 1, "id {} is out of range for {extent} experts")
    if w.size == 0 or prod(shape) == 0:
        return zeros(shape, dtype=dtype, device=x.device)
    return expert_matmul(x, w, ids, dtype)
