"""The matmul of a mixture of experts, in which each row picks its own weights."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from opwright import ir
from opwright.compiler import primitives
from opwright.errors import ArgumentTypeError, OutOfRangeError
from opwright.ir import Value
from opwright.ir.types import arithmetic_type
from opwright.ops.creation import zeros
from opwright.ops.definition import FLOATS, Accuracy, Array, Case, Data, Fast, case, data, literal, op, ordinary
from opwright.ops.helpers.rules import Indices, accept, as_indices, choice, require, require_floats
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
    sum_slack,
)
from opwright.quant.formats import FORMATS, Format
from opwright.schedules.expert_routing import expert_bias, expert_matmul
from opwright.tensors.dtypes import promote
from opwright.tensors.tensor import Tensor, broadcast_to

_FAST = fast_sum(lambda x, w: x @ w.T)


def _by_expert(function: Any, x: Array, w: Array, ids: Array) -> Any:
    x = np.broadcast_to(x, (*ids.shape, x.shape[-1]))
    ids = np.clip(ids, 0, len(w) - 1)
    out = np.zeros((*ids.shape, w.shape[1]))
    for expert in np.unique(ids):
        out[ids == expert] = function(x[ids == expert], w[expert])
    return out


def _reference(
    x: Array, w: Array, ids: Array, mode: str = "raise", *, bias: Array | None = None, combine: Array | None = None
) -> Any:
    products = _by_expert(linear.definition.reference, x, w, ids)
    products = products if bias is None else products + bias[np.clip(ids, 0, len(w) - 1)]
    return products if combine is None else (products * combine[..., None]).sum(-2)


def _summed(allowances: Array, combine: Array | None) -> Any:
    if combine is None:
        return allowances
    return np.where(np.isinf(allowances), np.inf, allowances * np.abs(combine)[..., None]).sum(-2)


def _of_linear(
    allowance: Callable[..., Any], eps: float, x: Array, w: Array, ids: Array, mode: str = "raise", **options: Any
) -> Any:
    """The allowance of each product, and that of the sum that any biases and factors add."""
    own = _summed(_by_expert(partial(allowance, eps), x, w, ids), options.get("combine"))
    if not options:
        return own
    sizes = _reference(np.abs(x), np.abs(np.asarray(w)), ids, **{name: np.abs(each) for name, each in options.items()})
    return own + sum_slack(eps, sizes, ids.shape[-1] if "combine" in options else 1)


def _fast_slack(dtypes: Sequence[str], x: Array, w: Array, ids: Array, mode: str = "raise", **options: Any) -> Any:
    return _summed(_by_expert(partial(_FAST.slack, dtypes), x, w, ids), options.get("combine"))


def _ids(*shape: int, experts: int, dtype: str = "int32") -> Data:
    return data(*shape, dtype=dtype, within=(0, experts))


def _real_size_cases() -> list[Case]:
    """As for `linear`. One token reads its experts directly, and on most devices 8 or 20 are first sorted."""
    cases = []
    for (tokens, depth), dtype in zip(REAL_SIZES, ("q4_k", "q6_k", "q4_0", "q8_0", "q5_0", "q4_k")):
        w = exact_weights(3, 16, depth, dtype=dtype)
        cases.append(case(exact_activations(tokens, 1, depth), w, _ids(tokens, 2, experts=3)).judged(EXACT_SUM))
    w = data(2, 64, 4096, dtype="q4_0")
    return [*cases, case(distinct_activations(20, 1, 4096), w, literal([[0, 1], [1, 0]] * 10, "int32"))]


def _combined(x: Data, w: Data, tokens: int, count: int) -> Case:
    experts, outputs, _ = w.shape
    factors = data(tokens, count, dtype="float32", within=(-1, 1), special=False)
    return case(x, w, _ids(tokens, count, experts=experts), bias=ordinary(experts, outputs), combine=factors)


@op(
    reference=_reference,
    accuracy=Accuracy(
        "that of `linear` for each product, and of a sum for what `bias` and `combine` add",
        slack=partial(_of_linear, linear_slack),
        norm=partial(_of_linear, linear_norm),
        fast=Fast(_FAST.text, _fast_slack),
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
        case(data(1, 8), data(2, 3, 8), literal([1, -1, 2**32, 2], "int64"), mode="clip"),
        case(ordinary(30, 1, 32), data(3, 16, 32, dtype="q8_0"), _ids(30, 2, experts=5), mode="clip").only("float32"),
        case(data(3, 1, 8), data(4, 5, 8), _ids(3, 2, experts=6), mode="clip", bias=data(4, 5)),
        case(data(2, 0, 8), data(4, 5, 8), _ids(2, 0, experts=4), combine=data(2, 0)).only("float32"),
        case(data(1, 0), data(4, 5, 0), _ids(2, experts=4), bias=data(4, 5), combine=ordinary(2)).only("float32"),
        _combined(ordinary(2, 3, 24), ordinary(7, 19, 24), 2, 3),
        _combined(ordinary(1, 8, 768), data(9, 40, 768, dtype="q6_k"), 1, 8).only("float32", "float16"),
        _combined(ordinary(3, 3, 96), data(20, 21, 96, dtype="mxfp4"), 3, 3).only("float32"),
        _combined(ordinary(2, 1, 64), data(9, 16, 64, dtype="q8_0"), 2, 2).only("float32"),
        _combined(ordinary(30, 2, 64), data(3, 32, 64, dtype="q4_0"), 30, 2).only("float32"),
        case(ordinary(150, 2, 64), data(3, 48, 64, dtype="q5_1"), _ids(150, 2, experts=3)).only("float32"),
        case(ordinary(300, 1, 32), data(4, 16, 32, dtype="q8_0"), literal([[2]] * 300, "int32")).only("float32"),
        case(ordinary(2, 1, 64), data(20, 21, 64, dtype="q4_0"), _ids(2, 3, experts=20)).only("float32"),
        *_real_size_cases(),
        _combined(ordinary(1, 2, 256), data(5, 40, 256, dtype="fp8_128"), 1, 2).only("float32"),
        _combined(ordinary(70, 2, 256), data(3, 48, 256, dtype="fp8_128"), 70, 2).only("float32"),
        _combined(ordinary(70, 2, 256), data(3, 48, 256, dtype="affine4_128_2"), 70, 2).only("float32"),
        case(data(40, 1, 64, dtype="float32"), data(2, 24, 64), _ids(40, 2, experts=2)).only("float16", "bfloat16"),
    ],
    rejects=[
        case(data(1, 8), data(2, 3, 8), literal([0, 2], "int32")).raises(OutOfRangeError),
        case(data(1, 8), data(2, 3, 8), literal([-1], "int64")).raises(OutOfRangeError),
        case(data(1, 8), data(0, 3, 8), literal([0], "int32")).raises(OutOfRangeError),
        case(data(1, 8), data(2, 3, 8), literal([0], "int32"), mode="wrap"),
        case(data(1, 8), data(0, 3, 8), literal([0], "int32"), mode="clip"),
        case(data(1, 8), data(2, 3, 8), literal([0], "int32"), bias=data(3)),
        case(data(1, 8), data(2, 3, 8), literal([0], "int32"), combine=data(2)),
        case(data(8), data(2, 3, 8), literal(0, "int32"), combine=data()),
        case(data(1, 8), data(3, 8), literal([0], "int32")),
        case(data(1, 8), data(2, 3, 4), literal([0], "int32")),
        case(data(3, 8), data(2, 3, 8), literal([0, 1], "int32")),
        case(data(1, 8), data(2, 3, 8), literal([0], "float32")).raises(ArgumentTypeError),
    ],
)
def mul_mat_id(
    x: Tensor,
    w: Tensor,
    ids: Indices,
    mode: str = "raise",
    *,
    bias: Tensor | None = None,
    combine: Tensor | None = None,
) -> Tensor:
    """`linear(x[..., i, :], w[e], bias[e])` for each id `e = ids[..., i]`. `w` is [experts, outputs, inputs].

    `x` broadcasts to [*ids.shape, inputs], so [tokens, 1, inputs] gives one input to all of a token's experts.
    `combine` has a factor for each id, and the result is then the weighted sum over i, of [*ids.shape[:-1], outputs].
    With mode "raise" an id outside [0, experts) raises `IndexError`. With "clip" it names the nearest expert, and the
    call never waits for the device. `w` may be quantised.
    """
    dtype = accept("x", x, FLOATS, 1)
    weights = accept("w", w, (*FLOATS, *FORMATS))
    quantized = isinstance(w.dtype, Format)
    ids = as_indices("ids", ids, x, rank=0 if combine is None else 1)
    choice("mode", mode, ("raise", "clip"))
    inputs = x.shape[-1]
    require(w.ndim == 3 and w.shape[2] == inputs, f"w has shape {w.shape}, and must be [experts, outputs, {inputs}]")
    require_floats("bias", bias, w.shape[:2])
    require_floats("combine", combine, ids.shape)
    if quantized and dtype is ir.f64:
        narrow = mul_mat_id(primitives.convert(x, ir.f32), w, ids, mode, bias=bias, combine=combine)
        return primitives.convert(narrow, dtype)
    x = broadcast_to(x, (*ids.shape, inputs))
    dtype = dtype if quantized else promote([dtype, weights])
    if mode == "raise":
        primitives.check_indices(ids, 0, len(w) - 1, "id {} is out of range for {extent} experts")
    require(mode == "raise" or len(w) > 0 or ids.size == 0, f"w has shape {w.shape}, with no expert to clip an id to")
    wide = dtype if bias is None else arithmetic_type(dtype)
    if w.size and ids.size:
        product = expert_matmul(x, w, ids, combine, wide)
    else:
        product = zeros((*ids.shape[: None if combine is None else -1], w.shape[1]), dtype=dtype, device=x.device)
    if bias is None or not (bias.size and ids.size):
        return product
    return primitives.elementwise(_add, product, expert_bias(bias, ids, combine, wide), dtype=dtype)


def _add(product: Value, bias: Value) -> Value:
    return product + bias
