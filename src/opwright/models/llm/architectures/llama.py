"""The Llama family's network: Llama 2 and 3, Mistral, Qwen2 and Qwen3."""

from collections.abc import Mapping, Sequence

import opwright as ow
from opwright import Device, State, Tensor
from opwright.models.llm.config import Config

#: For each layer, its keys and its values as [key heads, capacity, dim].
Cache = Sequence[tuple[State, State]]


class Llama:
    def __init__(self, config: Config, weights: Mapping[str, Tensor]) -> None:
        self.config = config
        self.weights = weights
        #: Whether its work may fall back to the CPU.
        self.fallback = True
        #: Why any of its weights are on the CPU.
        self.reasons: tuple[str, ...] = ()

    def device_of(self, layer: int) -> Device:
        return self.weights[f"layers.{layer}.q"].device

    def logits(self, tokens: Tensor, positions: Tensor, length: Tensor, cache: Cache, wanted: Tensor | None) -> Tensor:
        """Add tokens to the cache, which then holds `length`. Returns the logits after the `wanted` ones, or all."""
        config = self.config
        embedding = self.weights["embedding"]
        x = ow.gather(embedding, tokens.to(embedding.device), mode="zero").astype("float32")
        for layer in range(config.layers):
            x, positions, length = (each.to(self.device_of(layer)) for each in (x, positions, length))
            mixed = self._attention(layer, self._norm(x, f"layers.{layer}.attention_norm"), positions, length, cache)
            if wanted is not None and layer == config.layers - 1:
                x, mixed = (ow.gather(rows, wanted.to(x.device), mode="zero") for rows in (x, mixed))
            x = x + self._linear(mixed, f"layers.{layer}.o")
            x = x + self._feed_forward(layer, self._norm(x, f"layers.{layer}.ffn_norm"))
        x = x.to(self.weights["norm"].device)
        head = embedding if config.tied_embeddings else self.weights["output"]
        return ow.linear(self._norm(x, "norm"), head, self.weights.get("output_bias"))

    def _attention(self, layer: int, x: Tensor, positions: Tensor, length: Tensor, cache: Cache) -> Tensor:
        config = self.config
        name = f"layers.{layer}"
        q, k, v = (self._linear(x, f"{name}.{part}").reshape(len(x), -1, config.head_dim) for part in "qkv")
        if f"{name}.q_norm" in self.weights:
            q, k = self._norm(q, f"{name}.q_norm"), self._norm(k, f"{name}.k_norm")
        q, k = (self._rope(part, positions) for part in (q, k))
        keys, values = (
            ow.write_rows(state, rows.transpose(1, 0, 2), positions, axis=1, mode="drop")
            for state, rows in zip(cache[layer], (k, v))
        )
        window = config.sliding_windows[layer]
        scale = None if config.rope_gain == 1 else config.rope_gain**2 / config.head_dim**0.5
        mixed = ow.attention(q.transpose(1, 0, 2), keys, values, causal=True, scale=scale, length=length, window=window)
        return mixed.transpose(1, 0, 2).reshape(len(x), -1)

    def _feed_forward(self, layer: int, x: Tensor) -> Tensor:
        gate, up = (self._linear(x, f"layers.{layer}.{part}") for part in ("gate", "up"))
        return self._linear(ow.silu(gate) * up, f"layers.{layer}.down")

    def _rope(self, x: Tensor, positions: Tensor) -> Tensor:
        config = self.config
        return ow.rope(
            x,
            positions,
            dims=config.rope_dims,
            base=config.rope_base,
            style=config.rope_style,
            factors=config.rope_factors,
        )

    def _norm(self, x: Tensor, name: str) -> Tensor:
        return ow.rms_norm(x, self.weights[name], self.config.eps)

    def _linear(self, x: Tensor, name: str) -> Tensor:
        return ow.linear(x, self.weights[name], self.weights.get(f"{name}_bias"))
