"""Products with a layer's matrices, which may come with an adapter's factors or with their columns in act-order."""

from collections.abc import Callable, Mapping

import opwright as ow
from opwright import Tensor
from opwright.models.formats.lora.adapter import LORA_A, LORA_B
from opwright.models.formats.quantized.matrix import ORDER

Weights = Mapping[str, Tensor]
#: DoRA's factor for each output.
GAINS = "_gains"


def has_parts(weights: Weights, name: str) -> bool:
    return name + ORDER in weights or name + LORA_A in weights


def linear(x: Tensor, weights: Weights, name: str) -> Tensor:
    if not has_parts(weights, name):
        return ow.linear(x, weights[name], weights.get(f"{name}_bias"))
    return _by_parts(x, weights, name, ow.linear, lambda vector: vector).astype(x.dtype)


def expert_linear(x: Tensor, weights: Weights, name: str, ids: Tensor, shares: Tensor | None = None) -> Tensor:
    """`x` is [tokens, 1 or used, inputs]. With `shares`, the result is the weighted sum over each token's experts."""
    if not has_parts(weights, name):
        return ow.mul_mat_id(x, weights[name], ids, "clip", bias=weights.get(f"{name}_bias"), combine=shares)
    y = _by_parts(
        x, weights, name, lambda x, w: ow.mul_mat_id(x, w, ids, "clip"), lambda rows: ow.gather(rows, ids, mode="zero")
    )
    return y.astype(x.dtype) if shares is None else ow.sum(y * shares[..., None], axis=1)


def looked_up(tokens: Tensor, weights: Weights, name: str) -> Tensor:
    """Rows of a table, in float32."""
    tokens = tokens.to(weights[name].device)
    x = ow.gather(weights[name], tokens, mode="zero").astype("float32")
    if name + LORA_A not in weights:
        return x
    return x + ow.gather(weights[name + LORA_B], tokens, mode="zero") @ weights[name + LORA_A]


def _by_parts(
    x: Tensor, weights: Weights, name: str, product: Callable[[Tensor, Tensor], Tensor], own: Callable[[Tensor], Tensor]
) -> Tensor:
    """`own` gives each token its expert's vector."""
    inputs = x
    if name + ORDER in weights:
        order = own(weights[name + ORDER])
        inputs = ow.take_along_axis(x, order.reshape((1,) * (x.ndim - order.ndim) + order.shape), mode="zero")
    y = product(inputs, weights[name])
    if name + LORA_A in weights:
        y = y + product(product(x, weights[name + LORA_A]), weights[name + LORA_B])
    if name + GAINS in weights:
        y = y * own(weights[name + GAINS])
    return y + own(weights[f"{name}_bias"]) if f"{name}_bias" in weights else y
