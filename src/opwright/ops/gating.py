"""The choice of each token's experts, in a mixture of experts."""

from typing import Any

import numpy as np

from opwright import ir
from opwright.errors import ArgumentTypeError
from opwright.kernels.sort.gating import MAX_EXPERTS, Gating
from opwright.ops.creation import zeros
from opwright.ops.definition import FLOATS, Array, Data, case, data, literal, op, ulps
from opwright.ops.helpers.rules import accept, choice, flag, integer, real, require, require_floats
from opwright.schedules.expert_routing import top_k_gating
from opwright.tensors.tensor import Tensor


def _routing_reference(
    logits: Array,
    k: int,
    *,
    score: str = "softmax",
    bias: Array | None = None,
    groups: int = 1,
    kept_groups: int = 1,
    normalize: bool = True,
    scale: float = 1.0,
) -> Any:
    powers = np.exp(logits - logits.max(-1, keepdims=True))
    scores = 1 / (1 + np.exp(-logits)) if score == "sigmoid" else powers / powers.sum(-1, keepdims=True)
    merits = scores if bias is None else scores + bias
    if kept_groups < groups:
        grouped = merits.reshape(*logits.shape[:-1], groups, logits.shape[-1] // groups)
        ranks = np.argsort(np.argsort(-np.sort(grouped)[..., -2:].sum(-1), kind="stable"))
        merits = np.where(ranks[..., None] < kept_groups, grouped, -np.inf).reshape(logits.shape)
    elif bias is None:
        merits = logits
    ids = np.argsort(-merits, kind="stable")[..., :k]
    weights = np.take_along_axis(scores, ids, -1)
    return weights / (weights.sum(-1, keepdims=True) + 1e-20 if normalize else 1) * scale, ids.astype(np.int32)


def _logits(*shape: int) -> Data:
    return data(*shape, within=(-4, 4), special=False)


@op(
    reference=_routing_reference,
    accuracy=ulps(32),
    dtypes=("float32", "float16", "bfloat16"),
    cases=[
        case(_logits(3, 128), 8),
        case(_logits(2, 5, 7), 2, normalize=False),
        case(_logits(300), 10, score="sigmoid", scale=2.5).only("float32"),
        case(_logits(9, 60), 4, bias=_logits(60), normalize=False).only("float32"),
        case(_logits(9, 256), 8, score="sigmoid", bias=_logits(256), groups=8, kept_groups=4).only("float32"),
        case(_logits(4, 6), 3, groups=6, kept_groups=3).only("float32"),
        case(literal([1.0, 3.0, -np.inf, 3.0, 1.0, 1.0], "float32"), 6).only("float32"),
        case(literal([0.0] * 62 + [1.0] * 4, "float32"), 7).only("float32"),
        case(_logits(2, MAX_EXPERTS), 16, groups=2, kept_groups=1).only("float32"),
        case(_logits(0, 8), 2).only("float32"),
    ],
    rejects=[
        case(data(4), 5),
        case(data(4), 0),
        case(data(MAX_EXPERTS + 1), 1),
        case(data(4), 1, score="tanh"),
        case(data(4), 1, bias=data(3)),
        case(data(4), 1, groups=3),
        case(data(4), 1, groups=2, kept_groups=3),
        case(data(4), 3, groups=2, kept_groups=1),
        case(data(4, dtype="int32"), 1).raises(ArgumentTypeError),
    ],
)
def route_experts(
    logits: Tensor,
    k: int,
    *,
    score: str = "softmax",
    bias: Tensor | None = None,
    groups: int = 1,
    kept_groups: int = 1,
    normalize: bool = True,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Top-k gating: the float32 weights and the int32 ids of the `k` best experts along the last axis, the best first.

    `score` is "softmax" or "sigmoid", in float32. Experts are chosen by their score plus `bias`, and of equals the
    first. With `groups` of consecutive experts, only the `kept_groups` whose two best have the largest sum take part. A
    weight is the score without the bias, over the chosen scores' sum if `normalize`, times `scale`. The ids are
    distinct and in range whatever the logits are.
    """
    accept("logits", logits, FLOATS, 1)
    experts = logits.shape[-1]
    choice("score", score, ("softmax", "sigmoid"))
    counts = (integer("groups", groups), integer("kept_groups", kept_groups))
    rule = Gating(integer("k", k), score == "sigmoid", flag("normalize", normalize), *counts)
    require(experts <= MAX_EXPERTS, f"logits has shape {logits.shape}, and may have at most {MAX_EXPERTS} experts")
    require(groups > 0 and experts % groups == 0, f"groups is {groups}, and must divide the {experts} experts")
    require(0 < kept_groups <= groups, f"kept_groups is {kept_groups}, and must be from 1 to {groups}")
    eligible = experts // groups * kept_groups
    require(0 < k <= eligible, f"k is {k}, and must be from 1 to {eligible}")
    require_floats("bias", bias, (experts,))
    scale = real("scale", scale)
    if logits.size == 0:
        shape = (*logits.shape[:-1], k)
        return zeros(shape, dtype=ir.f32, device=logits.device), zeros(shape, dtype=ir.i32, device=logits.device)
    return top_k_gating(logits, bias, rule, scale)
