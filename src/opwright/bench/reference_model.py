"""The logits against which those of a timed model are checked.

The Llama family has a forward pass in NumPy, which shares the file's reader with opwright's network, and no arithmetic.
Weights are read and dequantised a few rows at a time, by the `gguf` package, so that any model needs little memory.
Any other architecture runs on the CPU, a layer at a time, and in float32 if the CPU is the device that is timed.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from threadpoolctl import threadpool_limits

import opwright as ow
from opwright import Device, Tensor
from opwright.check import values
from opwright.models.formats.derived import loaded
from opwright.models.formats.encodings import FLOATS
from opwright.models.llm.architectures.llama import Llama, Mistral
from opwright.models.llm.architectures.qwen import Qwen2, Qwen3
from opwright.models.llm.blocks.attention import Attention
from opwright.models.llm.blocks.rope import Rope
from opwright.models.llm.checkpoint import Checkpoint
from opwright.models.llm.network import Network
from opwright.models.llm.runner import Runner
from opwright.ops.definition import Array
from opwright.system.processors import usable_cores

#: Weights that are dequantised at once: few enough to stay in the cache.
_CHUNK_ELEMENTS = 1 << 19
#: More would only wait for the GIL.
_MOST_THREADS = 6


def reference_logits(checkpoint: Checkpoint, tokens: Sequence[int], device: Device) -> Array:
    """The logits after each token, from code that a run on this device does not use."""
    if type(checkpoint.architecture) in (Llama, Mistral, Qwen2, Qwen3):
        return ReferenceModel(checkpoint).logits(tokens)
    runner = Runner(_Streamed(checkpoint, dequantizes=device.name == "cpu"), "float32")
    context = runner.context()
    context.extend(tokens)
    return runner.every(context, "logits", len(tokens))


class _Streamed(Network):
    """A network on the CPU that reads each layer's weights as its turn comes."""

    def __init__(self, checkpoint: Checkpoint, dequantizes: bool) -> None:
        self._checkpoint = checkpoint
        self._dequantizes = dequantizes
        super().__init__(checkpoint.architecture, self._read(lambda name: not name.startswith("layers.")), "float32")

    def layer_weights(self, number: int) -> dict[str, Tensor]:
        weights = self._read(lambda name: name.startswith(f"layers.{number}."))
        return {name.rpartition(".")[2]: weight for name, weight in weights.items()}

    def _read(self, is_wanted: Callable[[str], bool]) -> dict[str, Tensor]:
        weights = {}
        for name in filter(is_wanted, self._checkpoint.weights):
            weight = loaded(self._checkpoint.weights[name], ow.device("cpu"))
            is_multiplied = self._checkpoint.slots[name].used and str(weight.dtype) not in FLOATS
            weights[name] = ow.dequantize(weight) if self._dequantizes and is_multiplied else weight
        return weights


class ReferenceModel:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._architecture = checkpoint.architecture
        self._weights = checkpoint.weights

    def logits(self, tokens: Sequence[int]) -> Array:
        """The logits after each token of a sequence."""
        x = np.concatenate([self._read("embedding", token, token + 1) for token in tokens])
        head = "embedding" if self._architecture.tied else "output"
        with threadpool_limits(1, "blas"):  # its threads would compete with those of `_matmul`
            for number, layer in enumerate(self._architecture.layers):
                assert isinstance(layer.mixer, Attention)
                name = f"layers.{number}"
                x = x + self._attention(self._norm(x, f"{name}.attention_norm"), name, layer.mixer)
                x = x + self._feed_forward(self._norm(x, f"{name}.ffn_norm"), name)
            return self._biased(self._matmul(self._norm(x, "norm"), head), "output")

    def _attention(self, x: Array, name: str, block: Attention) -> Array:
        q, k, v = (self._linear(x, f"{name}.{part}").reshape(len(x), -1, block.head_dim) for part in "qkv")
        if f"{name}.q_norm" in self._weights:
            q, k = self._norm(q, f"{name}.q_norm"), self._norm(k, f"{name}.k_norm")
        if block.rope:
            q, k = _rope(q, block.rope), _rope(k, block.rope)
        k, v = (each.repeat(block.heads // block.kv_heads, 1) for each in (k, v))
        scores = np.einsum("qhd,khd->hqk", q, k) / block.head_dim**0.5
        distance = np.arange(len(x))[:, None] - np.arange(len(x))
        visible = (distance >= 0) & (distance < (block.window or len(x)))
        scores = np.where(visible, scores, -np.inf)
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), v)
        return self._linear(mixed.reshape(len(x), -1), f"{name}.o")

    def _feed_forward(self, x: Array, name: str) -> Array:
        gate, up = self._linear(x, f"{name}.gate"), self._linear(x, f"{name}.up")
        silu = gate * (1 + np.tanh(gate / 2)) / 2
        return self._linear(silu * up, f"{name}.down")

    def _norm(self, x: Array, name: str) -> Array:
        normed: Array = x / np.sqrt(np.mean(x * x, -1, keepdims=True) + self._architecture.eps)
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


def _rope(x: Array, rope: Rope) -> Array:
    pairs = np.arange(rope.dims // 2)
    frequencies = rope.base ** (-pairs / len(pairs)) / np.array(rope.scaling.factors or 1.0)
    angles = np.arange(len(x))[:, None, None] * frequencies
    first, second = (2 * pairs, 2 * pairs + 1) if rope.style == "pairs" else (pairs, pairs + len(pairs))
    turned = (x[..., first] + 1j * x[..., second]) * np.exp(1j * angles) * rope.scaling.gain
    out = x.copy()
    out[..., first], out[..., second] = turned.real, turned.imag
    return out
