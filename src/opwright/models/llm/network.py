"""An architecture with its weights."""

from typing import Literal

import opwright as ow
from opwright import Device, Tensor
from opwright.models.formats.encodings import FLOATS
from opwright.models.llm.architecture import Architecture
from opwright.models.llm.blocks.products import has_parts


class Network:
    def __init__(self, architecture: Architecture, weights: dict[str, Tensor], dtype: str) -> None:
        self.architecture = architecture
        self.weights = weights
        #: That of the activations within a layer. The residual stream and the logits are float32.
        self.dtype = dtype
        #: Each layer's weights, without the prefix of their names.
        self.layers: list[dict[str, Tensor]] = [{} for _ in architecture.layers]
        #: The weights outside the layers.
        self.ends = {"output": weights["embedding"]}
        for name, weight in weights.items():
            if name.startswith("layers."):
                _, number, part = name.split(".")
                self.layers[int(number)][part] = weight
            else:
                self.ends[name] = weight
        self.devices: list[Device] = [layer.get("o", weights["norm"]).device for layer in self.layers]
        #: The mode that it runs in, whatever its caller's is.
        self.precision: Literal["accurate", "fast"] = "accurate"
        #: Whether its work may fall back to the CPU.
        self.fallback = True
        #: Why any of its weights are on the CPU.
        self.reasons: tuple[str, ...] = ()

    def layer_weights(self, number: int) -> dict[str, Tensor]:
        return self.layers[number]

    def join_qkv(self) -> None:
        """On a GPU, make one matrix of each layer's three, which are too small to fill it one by one.

        Quantised ones are left apart: the compiler gives them one launch, whatever their types.
        """
        for number, layer in enumerate(self.layers):
            if not layer.keys() >= set("qkv") or any(has_parts(layer, name) for name in "qkv"):
                continue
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
