"""From the hidden states of a text's tokens to one vector, in each of sentence-transformers' ways."""

import math
from collections.abc import Sequence

import opwright as ow
from opwright import Tensor
from opwright.models.encoders.batching import Batch


def pool(hidden: Tensor, batch: Batch, modes: Sequence[str]) -> Tensor:
    """From packed rows [tokens, width] to [texts, modes * width]."""
    return ow.concatenate([_pool(hidden, batch, mode) for mode in modes], axis=1)


def _pool(hidden: Tensor, batch: Batch, mode: str) -> Tensor:
    if mode == "cls":
        return batch.at(hidden, batch.first_pooled)
    if mode == "lasttoken":
        return batch.at(hidden, batch.lengths - 1)
    positions = ow.arange(batch.rows.shape[1], dtype="int32", device=hidden.device)
    is_pooled = ((positions >= batch.first_pooled[:, None]) & (positions < batch.lengths[:, None]))[..., None]
    padded = batch.padded(hidden)
    if mode == "max":
        return ow.max(ow.where(is_pooled, padded, -math.inf), axis=1)
    weights = ow.where(is_pooled, positions[:, None] + 1 if mode == "weightedmean" else 1, 0).astype("float32")
    total = ow.sum(weights, axis=1)
    return ow.sum(padded * weights, axis=1) / (ow.sqrt(total) if mode == "mean_sqrt_len_tokens" else total)
