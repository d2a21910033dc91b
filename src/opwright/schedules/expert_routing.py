"""Mixture-of-experts routing: top-k gating, and the operands of the matmuls that `experts_dispatch.py` plans."""

from math import prod

from opwright import ir
from opwright.compiler import primitives
from opwright.ir import DType, Value
from opwright.kernels.core.sources import At, Source
from opwright.kernels.matmul.experts import expert_of
from opwright.kernels.sort import gating
from opwright.kernels.sort.gating import Gating
from opwright.tensors.layout import Layout
from opwright.tensors.tensor import Tensor


def top_k_gating(logits: Tensor, bias: Tensor | None, rule: Gating, scale: float) -> tuple[Tensor, Tensor]:
    """The weights and the ids of each token's experts. `logits` is not empty."""
    *outer, experts = logits.shape
    rows = logits.reshape(prod(outer), experts)
    # One kernel gives both, so the weights are a float32 view of its first half.
    both = primitives.template(gating.plan, (2, rows.shape[0], rule.k), rows, bias, scale, rule, dtype=ir.i32, once=[0])
    bits, ids = (both[at].reshape(*outer, rule.k) for at in range(2))
    return Tensor(bits._base, Layout.of(ir.f32, bits.shape, bits.device)), ids


def expert_matmul(x: Tensor, w: Tensor, ids: Tensor, factors: Tensor | None, dtype: DType) -> Tensor:
    """`x[i] @ w[ids[i]].T` for each position i of `ids`, or their sum along its last axis, each times its factor.

    Nothing is empty, and an id out of range is clamped.
    """
    # Trailing axes along which `x` is broadcast are dropped, so that each token is quantised or converted only once.
    while x.ndim > 1 and x._layout.strides[-2] == 0:
        x = x[..., 0, :]
    rows = x.reshape(prod(x.shape[:-1]), x.shape[-1])
    if factors is None:
        return primitives.matmul(rows, w, dtype, ids).reshape(*ids.shape, w.shape[1])
    *outer, count = ids.shape
    return primitives.matmul(rows, w, dtype, ids, factors.reshape(prod(outer), count)).reshape(*outer, w.shape[1])


def expert_bias(bias: Tensor, ids: Tensor, factors: Tensor | None, dtype: DType) -> Tensor:
    """What `bias` adds to `expert_matmul`. It fuses into that one's epilogue."""

    def of_pair(at: At, bias: Source, ids: Source) -> Value:
        return ir.cast(bias[expert_of(ids[at[:-1]], bias.shape[0]), at[-1]], dtype)

    def combined(at: At, bias: Source, ids: Source, factors: Source) -> Value:
        def term(number: Value) -> Value:
            pair = (*at[:-1], number)
            return of_pair((*pair, at[-1]), bias, ids) * ir.cast(factors[pair], dtype)

        return ir.sum_over(count, term)

    if factors is None:
        return primitives.indexed(of_pair, (*ids.shape, bias.shape[1]), bias, ids, dtype=dtype)
    count = int(ids.shape[-1])
    return primitives.indexed(combined, (*ids.shape[:-1], bias.shape[1]), bias, ids, factors, dtype=dtype)
