"""A Llama-family forward pass in NumPy, against which the logits of a timed model are checked.

It shares the file's reader with opwright's network, and no arithmetic. Weights are read and dequantised a few rows at a
time, by the `gguf` package, so a model of any size needs little memory.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from threadpoolctl import threadpool_limits

from opwright.backends.cpu.host import usable_cores
from opwright.check import values
from opwright.models.llm.checkpoint import Checkpoint
from opwright.ops.definition import Array

#: Weights that are dequantised at once: few enough to stay in the cache.
_CHUNK_ELEMENTS = 1 << 19
#: More would only wait for the GIL.
_MOST_THREADS = 6


class ReferenceModel:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._config = checkpoint.config
        self._weights = checkpoint.weights

    def logits(self, tokens: Sequence[int]) -> Array:
        """The logits after each token of a sequence."""
        x = np.concatenate([self._read("embedding", token, token + 1) for token in tokens])
        head = "embedding" if self._config.tied_embeddings else "output"
        with threadpool_limits(1, "blas"):  # its threads would compete with those of `_matmul`
            for layer in range(self._config.layers):
                name = f"layers.{layer}"
                x = x + self._attention(self._norm(x, f"{name}.attention_norm"), layer)
                x = x + self._feed_forward(self._norm(x, f"{name}.ffn_norm"), name)
            return self._biased(self._matmul(self._norm(x, "norm"), head), "output")

    def _attention(self, x: Array, layer: int) -> Array:
        config = self._config
        name = f"layers.{layer}"
        q, k, v = (self._linear(x, f"{name}.{part}").reshape(len(x), -1, config.head_dim) for part in "qkv")
        if f"{name}.q_norm" in self._weights:
            q, k = self._norm(q, f"{name}.q_norm"), self._norm(k, f"{name}.k_norm")
        q, k = self._rope(q), self._rope(k)
        k, v = (each.repeat(config.heads // config.kv_heads, 1) for each in (k, v))
        scores = np.einsum("qhd,khd->hqk", q, k) * config.rope_gain**2 / config.head_dim**0.5
        distance = np.arange(len(x))[:, None] - np.arange(len(x))
        visible = (distance >= 0) & (distance < (config.sliding_windows[layer] or len(x)))
        scores = np.where(visible, scores, -np.inf)
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), v)
        return self._linear(mixed.reshape(len(x), -1), f"{name}.o")

    def _feed_forward(self, x: Array, name: str) -> Array:
        gate, up = self._linear(x, f"{name}.gate"), self._linear(x, f"{name}.up")
        silu = gate * (1 + np.tanh(gate / 2)) / 2
        return self._linear(silu * up, f"{name}.down")

    def _rope(self, x: Array) -> Array:
        config = self._config
        pairs = np.arange(config.rope_dims // 2)
        frequencies = config.rope_base ** (-pairs / len(pairs)) / np.array(config.rope_factors or 1.0)
        angles = np.arange(len(x))[:, None, None] * frequencies
        first, second = (2 * pairs, 2 * pairs + 1) if config.rope_style == "pairs" else (pairs, pairs + len(pairs))
        turned = (x[..., first] + 1j * x[..., second]) * np.exp(1j * angles)
        out = x.copy()
        out[..., first], out[..., second] = turned.real, turned.imag
        return out

    def _norm(self, x: Array, name: str) -> Array:
        normed: Array = x / np.sqrt(np.mean(x * x, -1, keepdims=True) + self._config.eps)
        return normed * self._read(name)

    def _linear(self, x: Array, name: str) -> Array:
        return self._biased(self._matmul(x, name), name)

    def _biased(self, x: Array, name: str) -> Array:
        return x + self._read(f"{name}_bias") if f"{name}_bias" in self._weights else x

    def _matmul(self, x: Array, name: str) -> Array:
        x = x.astype(np.float32)
        rows, columns = self._weights[name].shape
        step = max(1, _CHUNK_ELEMENTS // columns)

        def part(start: int) -> Array:
            return x @ self._read(name, start, min(start + step, rows)).T

        with ThreadPoolExecutor(min(usable_cores(), _MOST_THREADS)) as pool:
            return np.concatenate(list(pool.map(part, range(0, rows, step))), 1)

    def _read(self, name: str, start: int = 0, stop: int | None = None) -> Array:
        stored = self._weights[name]
        return values.as_float32(stored.read(start, stop), stored.dtype)
