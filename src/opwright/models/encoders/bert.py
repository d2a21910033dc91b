"""BERT's network, a bidirectional transformer with a norm after each residual sum, on packed tokens."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

import opwright as ow
from opwright import Tensor
from opwright.errors import require
from opwright.models.encoders.batching import PACKED_SIZES, Batch, batch_tokens, in_batches
from opwright.models.encoders.config import BertConfig
from opwright.models.encoders.modules import Head, Step
from opwright.models.encoders.parts import Options, Run
from opwright.models.encoders.pooling import pool
from opwright.models.formats.encodings import FLOATS
from opwright.models.formats.parameters import Array, Linear, Norm, Parameters
from opwright.models.formats.stored import StoredTensor
from opwright.models.llm.recipes import QUANTIZED

#: MPNet's relative positions: the buckets of both directions together, and the distance from which all share one.
_BUCKETS = 32
_FARTHEST = 128


class _Layer(NamedTuple):
    #: Their outputs side by side are Q, K and V. There is one, unless the three are stored in different types.
    qkv: list[Linear]
    out: Linear
    attention_norm: Norm
    gate: Linear | None
    up: Linear
    down: Linear
    ffn_norm: Norm


class Bert:
    def __init__(self, config: BertConfig, weights: Parameters, fallback: bool) -> None:
        self.config = config
        self.device = weights.device
        self.fallback = fallback
        self.vocabulary = config.vocabulary
        self.trained_length = config.context
        self.most_length = config.context if config.rope_base is None else None
        self.width = width = config.width
        family = config.family
        self.tokens = weights.table(family.tokens, config.vocabulary, width)
        self.token_types = None
        if family.token_types and config.token_types:
            self.token_types = weights.table(family.token_types, config.token_types, width)
        self.positions = None
        if family.positions != "rope":
            self.positions = weights.table(family.position_table, config.positions, width)
        self.relative_bias = None
        if family.relative_bias:
            by_distance = weights.array(family.relative_bias, _BUCKETS, config.heads)[_buckets(config.positions)]
            self.relative_bias = ow.tensor(by_distance.T, device=weights.device)
        self.norm = weights.norm(family.norm, width, config.eps)
        self.layers = [self._read_layer(weights, number) for number in range(config.layers)]
        self.is_quantized = any(layer.up.weight.dtype.name not in FLOATS for layer in self.layers)

    def _read_layer(self, weights: Parameters, number: int) -> _Layer:
        config = self.config
        names = config.family.layer
        prefix = names.prefix.format(number)
        width = config.width
        inner = config.heads * config.head_dim
        by_type = groupby([prefix + name for name in names.qkv], lambda name: weights.peek(f"{name}.weight").dtype)
        qkv = [list(group) for _, group in by_type]
        *gate, up = (weights.linear(prefix + name, config.ffn, width) for name in names.up)
        return _Layer(
            qkv=[weights.linear(group, 3 * inner // len(names.qkv), width) for group in qkv],
            out=weights.linear(prefix + names.out, width, inner),
            attention_norm=weights.norm(prefix + names.attention_norm, width, config.eps),
            gate=gate[0] if gate else None,
            up=up,
            down=weights.linear(prefix + names.down, width, config.ffn),
            ffn_norm=weights.norm(prefix + names.ffn_norm, width, config.eps),
        )

    def classifier(self, weights: Parameters, names: tuple[str | None, str]) -> Head:
        """It reads the first token, through a hidden layer if one is named."""
        hidden, output = names
        labels = weights.peek(f"{output}.weight").rows
        steps: list[Step] = []
        if hidden:
            steps = [weights.linear(hidden, self.width, self.width), self.config.classifier_activation]
        return Head(("cls",), labels, [*steps, weights.linear(output, labels, self.width)])

    def with_head(self, head: Head) -> Run:
        @ow.compile(dynamic=PACKED_SIZES, fallback=self.fallback, precision="accurate")
        def encode(tokens: Tensor, rows: Tensor, spans: Tensor) -> Tensor:
            return head(self.pooled(Batch(tokens, rows, spans), head.pooling))

        most_tokens = batch_tokens(self.device)
        if self.config.ntk_factor:
            most_tokens = min(most_tokens, self.config.positions)
        return partial(in_batches, encode, self.device, most_tokens)

    def pooled(self, batch: Batch, modes: Sequence[str]) -> Tensor:
        """A vector for each text. Where only its first token counts, the last layer computes no other."""
        x = self._embed(batch)
        bias = self._bias(batch)
        *layers, last = self.layers
        for layer in layers:
            x = self._layer(layer, x, batch, bias)
        if tuple(modes) != ("cls",) or bias is not None:
            return pool(self._layer(last, x, batch, bias), batch, modes)
        q, k, v = self._heads(last, x, batch)
        mixed = _attention(batch.at(q, batch.first_pooled)[:, None], batch.padded(k), batch.padded(v), batch, None)
        return self._after_attention(last, batch.at(x, batch.first_pooled), mixed[:, 0])

    def _embed(self, batch: Batch) -> Tensor:
        x = _look_up(self.tokens, batch.ids)
        if self.token_types is not None:
            x = x + _look_up(self.token_types, batch.types if self.config.token_types > 1 else batch.types * 0)
        if self.positions is not None:
            x = x + _look_up(self.positions, self._position_rows(batch))
        return self.norm(x)

    def _position_rows(self, batch: Batch) -> Tensor:
        """RoBERTa counts on from the padding token's id, and does not count that token if a text spells it."""
        padding = self.config.padding_id
        if padding is None:
            return batch.positions
        counted = (batch.ids != padding).astype("int32")
        return batch.packed(ow.cumsum(batch.padded(counted), axis=1)) * counted + padding

    def _bias(self, batch: Batch) -> Tensor | None:
        """What is added to the attention logits of every layer, as [heads, longest, longest]."""
        if self.relative_bias is None:
            return None
        positions = ow.arange(batch.rows.shape[1], dtype="int32", device=self.relative_bias.device)
        distances = positions - positions[:, None]
        return ow.gather(self.relative_bias, distances + self.config.positions, axis=1, mode="zero")

    def _layer(self, layer: _Layer, x: Tensor, batch: Batch, bias: Tensor | None) -> Tensor:
        q, k, v = (batch.padded(part) for part in self._heads(layer, x, batch))
        return self._after_attention(layer, x, batch.packed(_attention(q, k, v, batch, bias)))

    def _heads(self, layer: _Layer, x: Tensor, batch: Batch) -> list[Tensor]:
        """Q, K and V, each as [tokens, heads, dim]."""
        config = self.config
        parts = [part for linear in layer.qkv for part in _split_heads(linear(x), config)]
        if config.rope_base is not None:
            factors = self._ntk_factors(batch)
            parts[:2] = (
                ow.rope(part, batch.positions, base=config.rope_base, style="halves", factors=factors)
                for part in parts[:2]
            )
        return parts

    def _ntk_factors(self, batch: Batch) -> Tensor | None:
        """What divides each of RoPE's frequencies. A text that is long enough for this has a batch of its own."""
        config = self.config
        if config.ntk_factor is None:
            return None
        excess = ow.maximum(batch.lengths[0] - config.positions, 0) / config.positions
        exponents = ow.arange(0, config.head_dim, 2, dtype="float32", device=excess.device) / (config.head_dim - 2)
        return (1 + config.ntk_factor * excess) ** exponents

    def _after_attention(self, layer: _Layer, x: Tensor, mixed: Tensor) -> Tensor:
        activation = self.config.activation
        x = layer.attention_norm(x + layer.out(mixed))
        inner = activation(layer.gate(x)) * layer.up(x) if layer.gate else activation(layer.up(x))
        return layer.ffn_norm(x + layer.down(inner))


def read_weights(path: Path, stored: Mapping[str, StoredTensor], config: BertConfig, options: Options) -> Parameters:
    quantize = options.quantize
    require(quantize in (None, *QUANTIZED), f"quantize is {quantize!r}, and this model takes {', '.join(QUANTIZED)}")
    types = [each for each in (quantize, QUANTIZED.get(quantize or "")) if each]
    return Parameters(path, config.family.prefix, options.device, options.dtype, stored=stored, quantize=types)


def _look_up(table: Tensor, rows: Tensor) -> Tensor:
    return ow.gather(table, rows, mode="zero").astype("float32")


def _split_heads(x: Tensor, config: BertConfig) -> list[Tensor]:
    parts = x.reshape(x.shape[0], -1, config.heads, config.head_dim)
    return [parts[:, number] for number in range(parts.shape[1])]


def _attention(q: Tensor, k: Tensor, v: Tensor, batch: Batch, bias: Tensor | None) -> Tensor:
    """From [texts, tokens, heads, dim] to [texts, tokens, heads * dim]. Padding among the keys is never read."""
    mixed = ow.attention(*(part.transpose(0, 2, 1, 3) for part in (q, k, v)), mask=bias, length=batch.lengths)
    return mixed.transpose(0, 2, 1, 3).reshape(*q.shape[:2], -1)


def _buckets(reach: int) -> Array:
    """T5's bucket for each distance from -reach to reach: one each for the nearest, then on a logarithmic scale."""
    distances = np.arange(-reach, reach + 1)
    per_direction = _BUCKETS // 2
    exact = per_direction // 2
    octaves = np.log2(np.maximum(abs(distances), exact) / exact)
    far = exact + (octaves * (per_direction - exact) / np.log2(_FARTHEST / exact)).astype(int)
    buckets = np.where(abs(distances) < exact, abs(distances), np.minimum(far, per_direction - 1))
    return np.asarray(buckets + per_direction * (distances > 0))
