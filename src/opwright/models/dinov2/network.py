"""DINOv2's network, with or without registers."""

from typing import NamedTuple

import numpy as np

import opwright as ow
from opwright import Tensor
from opwright.models.dinov2.keys import UNUSED_TENSORS
from opwright.models.formats.fields import Fields
from opwright.models.formats.parameters import Linear, Norm, Parameters


class _Layer(NamedTuple):
    attention_norm: Norm
    qkv: Linear
    out: Linear
    attention_scale: Tensor
    ffn_norm: Norm
    up: Linear
    down: Linear
    ffn_scale: Tensor


class Dinov2:
    def __init__(self, config: Fields, weights: Parameters) -> None:
        self.width = width = config.integer("hidden_size", 768)
        self.heads = config.integer("num_attention_heads", 12)
        with_registers = config.get("model_type") == "dinov2_with_registers"
        self.patch = config.integer("patch_size", 16 if with_registers else 14)
        if width % self.heads:
            config.refuse("num_attention_heads", f"a divisor of hidden_size, {width}")
        self.qkv_bias = config.flag("qkv_bias", True)
        self.gated = config.flag("use_swiglu_ffn", False)
        eps = config.positive("layer_norm_eps", 1e-6)
        #: Whether the position embeddings are resized with antialiasing, in which the two architectures differ.
        self.antialias = with_registers
        registers = config.integer("num_register_tokens", 4, least=0) if with_registers else 0
        side = config.integer("image_size", 224) // self.patch

        positions = weights.array("embeddings.position_embeddings", 1, 1 + side * side, width)[0]
        leading = [weights.array("embeddings.cls_token", 1, 1, width)[0] + positions[:1]]
        if "embeddings.register_tokens" in weights or registers:
            leading.append(weights.array("embeddings.register_tokens", 1, registers, width)[0])
        #: The class token and the registers, which come before the patches.
        self.leading = ow.tensor(np.concatenate(leading), device=weights.device)
        self.grid = ow.tensor(positions[1:].T.reshape(width, side, side), device=weights.device)
        name = "embeddings.patch_embeddings.projection"
        kernel = weights.array(f"{name}.weight", width, 3, self.patch, self.patch).reshape(width, -1)
        # Pad K, since the tensor core GEMM takes only whole 16-byte chunks of it.
        kernel = np.pad(kernel, ((0, 0), (0, -kernel.shape[1] % 16)))
        self.projection = weights.layer(kernel, weights.array(f"{name}.bias", width))
        ffn = int(width * config.positive("mlp_ratio", 4))
        count = config.integer("num_hidden_layers", 12)
        self.layers = [self._read_layer(weights, f"encoder.layer.{number}", ffn, eps) for number in range(count)]
        self.norm = weights.norm("layernorm", width, eps)
        weights.finish(unused=UNUSED_TENSORS)

    def _read_layer(self, weights: Parameters, name: str, ffn: int, eps: float) -> _Layer:
        width = self.width
        up, down = ("weights_in", "weights_out") if self.gated else ("fc1", "fc2")
        ffn = (ffn * 2 // 3 + 7) // 8 * 8 if self.gated else ffn
        qkv = [f"{name}.attention.attention.{part}" for part in ("query", "key", "value")]
        return _Layer(
            weights.norm(f"{name}.norm1", width, eps),
            weights.linear(qkv, width, width, biased=self.qkv_bias),
            weights.linear(f"{name}.attention.output.dense", width, width),
            weights.tensor(f"{name}.layer_scale1.lambda1", width),
            weights.norm(f"{name}.norm2", width, eps),
            weights.linear(f"{name}.mlp.{up}", 2 * ffn if self.gated else ffn, width),
            weights.linear(f"{name}.mlp.{down}", width, ffn),
            weights.tensor(f"{name}.layer_scale2.lambda1", width),
        )

    def positions(self, rows: int, columns: int) -> Tensor:
        """The position embeddings of a grid of patches, as [rows * columns, width]."""
        resized = ow.interpolate(self.grid, (rows, columns), "bicubic", antialias=self.antialias)
        return ow.copy(resized.reshape(self.width, -1).T)

    def hidden_state(self, pixels: Tensor, positions: Tensor) -> Tensor:
        """From [batch, 3, height, width] to [batch, tokens, width]. Pixels past the last whole patch are left out."""
        batch = len(pixels)
        patch = self.patch
        rows, columns = (extent // patch for extent in pixels.shape[2:])
        patches = pixels[..., : rows * patch, : columns * patch].reshape(batch, 3, rows, patch, columns, patch)
        patches = patches.transpose(0, 2, 4, 1, 3, 5).reshape(batch, rows * columns, -1)
        patches = ow.pad(patches, ((0, 0), (0, 0), (0, self.projection.weight.shape[1] - patches.shape[2])))
        leading = ow.broadcast_to(self.leading, (batch, *self.leading.shape))
        x = ow.concatenate([leading, self.projection(patches) + positions], axis=1).reshape(-1, self.width)
        for layer in self.layers:
            qkv = layer.qkv(layer.attention_norm(x)).reshape(batch, -1, 3, self.heads, self.width // self.heads)
            mixed = ow.attention(*qkv.transpose(2, 0, 3, 1, 4)).transpose(0, 2, 1, 3).reshape(x.shape)
            x = x + layer.out(mixed) * layer.attention_scale
            up = layer.up(layer.ffn_norm(x))
            x = x + layer.down(ow.swiglu(*ow.split(up, 2, axis=1)) if self.gated else ow.gelu(up)) * layer.ffn_scale
        return self.norm(x).reshape(batch, -1, self.width)
