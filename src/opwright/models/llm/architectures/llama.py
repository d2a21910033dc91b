"""The Llama family's network: Llama 2 and 3, Mistral, Qwen2 and Qwen3."""

from collections.abc import Mapping
from typing import Literal

import opwright as ow
from opwright import Device, State, Tensor
from opwright.models.formats.encodings import FLOATS
from opwright.models.llm.config import Config

Weights = Mapping[str, Tensor]
#: A layer's keys and its values, as [key heads, capacity, dim].
LayerCache = tuple[State, State]


class Llama:
    """The residual stream and the logits are float32. All that lies between a layer's norms and its sums is `dtype`."""

    def __init__(self, config: Config, weights: dict[str, Tensor], dtype: str) -> None:
        self.config = config
        self.weights = weights
        self.dtype = dtype
        #: Each layer's weights, without the prefix of their names.
        self.layers: list[dict[str, Tensor]] = [{} for _ in range(config.layers)]
        for name, weight in weights.items():
            if name.startswith("layers."):
                _, number, part = name.split(".")
                self.layers[int(number)][part] = weight
        #: The weights that `logits` takes.
        self.head: dict[str, Tensor] = {name: weights[name] for name in ("norm", "output_bias") if name in weights}
        self.head["output"] = weights["embedding" if config.tied_embeddings else "output"]
        #: The mode that it runs in, whatever its caller's is.
        self.precision: Literal["accurate", "fast"] = "accurate"
        #: Whether its work may fall back to the CPU.
        self.fallback = True
        #: Why any of its weights are on the CPU.
        self.reasons: tuple[str, ...] = ()

    def device_of(self, layer: int) -> Device:
        return self.layers[layer]["o"].device

    def join_qkv(self) -> None:
        """On a GPU, make one matrix of each layer's three, which are too small to fill it one by one.

        Quantised ones are left apart: the compiler gives them one launch, whatever their types.
        """
        for number, layer in enumerate(self.layers):
            q, k, v = (layer[name] for name in "qkv")
            biases = [layer[name] for name in ("q_bias", "k_bias", "v_bias") if name in layer]
            plain = q.dtype == k.dtype == v.dtype and str(q.dtype) in FLOATS
            if plain and q.device.kind == "gpu" and len(biases) in (0, 3):
                if biases:
                    layer["qkv_bias"] = ow.concatenate(biases)
                layer["qkv"] = ow.concatenate([q, k, v])
                for name, part in zip("qkv", ow.split(layer["qkv"], [len(q), len(q) + len(k)])):
                    self.weights[f"layers.{number}.{name}"] = part
                    del layer[name]

    def embed(self, tokens: Tensor) -> Tensor:
        embedding = self.weights["embedding"]
        return ow.gather(embedding, tokens.to(embedding.device), mode="zero").astype("float32")

    def layer(
        self,
        x: Tensor,
        weights: Weights,
        window: int | None,
        positions: Tensor,
        length: Tensor,
        cache: LayerCache,
        wanted: Tensor | None,
    ) -> Tensor:
        """Add tokens to the cache, which then holds `length`. Returns the `wanted` rows, or all."""
        normed = self._narrowed(self._norm(x, weights["attention_norm"]))
        mixed = self._attention(normed, weights, window, positions, length, cache)
        if wanted is not None:
            x, mixed = (ow.gather(rows, wanted, mode="zero") for rows in (x, mixed))
        x = x + _linear(mixed, weights, "o")
        normed = self._narrowed(self._norm(x, weights["ffn_norm"]))
        gate, up = (_linear(normed, weights, name) for name in ("gate", "up"))
        return x + _linear(ow.silu(gate) * up, weights, "down")

    def logits(self, x: Tensor, weights: Weights) -> Tensor:
        return _linear(self._norm(x.to(weights["norm"].device), weights["norm"]), weights, "output")

    def _attention(
        self, x: Tensor, weights: Weights, window: int | None, positions: Tensor, length: Tensor, cache: LayerCache
    ) -> Tensor:
        config = self.config
        if "qkv" in weights:
            heads = _linear(x, weights, "qkv").reshape(len(x), -1, config.head_dim)
            q, k, v = ow.split(heads, [config.heads, config.heads + config.kv_heads], axis=1)
        else:
            q, k, v = (_linear(x, weights, name).reshape(len(x), -1, config.head_dim) for name in "qkv")
        if "q_norm" in weights:
            q, k = self._norm(q, weights["q_norm"]), self._norm(k, weights["k_norm"])
        q, k = (self._narrowed(self._rope(part, positions)) for part in (q, k))
        keys, values = (
            ow.write_rows(state, rows.transpose(1, 0, 2), positions, axis=1, mode="drop")
            for state, rows in zip(cache, (k, v))
        )
        scale = None if config.rope_gain == 1 else config.rope_gain**2 / config.head_dim**0.5
        mixed = ow.attention(q.transpose(1, 0, 2), keys, values, causal=True, scale=scale, length=length, window=window)
        return mixed.transpose(1, 0, 2).reshape(len(x), -1)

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

    def _narrowed(self, x: Tensor) -> Tensor:
        """A cast that changes nothing would still keep a norm out of the matmul that reads it."""
        return x if x.dtype == self.dtype else x.astype(self.dtype)

    def _norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return ow.rms_norm(x, weight, self.config.eps)


def _linear(x: Tensor, weights: Weights, name: str) -> Tensor:
    return ow.linear(x, weights[name], weights.get(f"{name}_bias"))
