"""Whisper's network."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

import opwright as ow
from opwright import State, Tensor
from opwright.models.formats.fields import Fields
from opwright.models.formats.parameters import Linear, Norm, Parameters

#: For each layer of the decoder, keys and values as [2, heads, rows, dim].
Cache = Sequence[State]


class _Attention(NamedTuple):
    norm: Norm
    #: Gives queries, keys and values; or only queries, in cross-attention.
    into: Linear
    out: Linear


class _FeedForward(NamedTuple):
    norm: Norm
    up: Linear
    down: Linear

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(ow.gelu(self.up(self.norm(x))))


class Whisper:
    def __init__(self, config: Fields, weights: Parameters) -> None:
        self.device = weights.device
        self.dtype = weights.dtype
        self.width = width = config.integer("d_model", 384)
        self.bands = config.integer("num_mel_bins", 80)
        self.vocabulary = config.integer("vocab_size", 51865)
        #: The encoder's positions. Each covers two frames.
        self.audio_context = config.integer("max_source_positions", 1500, least=2)
        #: The decoder's positions.
        self.context = config.integer("max_target_positions", 448, least=8)
        # transformers lets these override encoder_attention_heads.
        aliases = ("num_key_value_heads", "num_attention_heads")
        self.encoder_heads = _heads(config, width, *aliases, "encoder_attention_heads")
        self.heads = _heads(config, width, "decoder_attention_heads")

        def convolution(name: str, inputs: int) -> Linear:
            kernel = weights.array(f"{name}.weight", width, inputs, 3).transpose(0, 2, 1).reshape(width, -1)
            return weights.layer(kernel, weights.array(f"{name}.bias", width))

        def attention(name: str, parts: str, narrow: bool) -> _Attention:
            into = weights.linear([f"{name}.{part}_proj" for part in parts], width, width, narrow=narrow)
            out = weights.linear(f"{name}.out_proj", width, width, narrow=narrow)
            return _Attention(weights.norm(f"{name}_layer_norm", width), into, out)

        def feed_forward(name: str, side: str) -> _FeedForward:
            ffn = config.integer(f"{side}_ffn_dim", 1536)
            narrow = side == "decoder"  # its speed is bound by memory, and the published weights fit 16 bits
            up = weights.linear(f"{name}.fc1", ffn, width, narrow=narrow)
            down = weights.linear(f"{name}.fc2", width, ffn, narrow=narrow)
            return _FeedForward(weights.norm(f"{name}.final_layer_norm", width), up, down)

        self.convolutions = convolution("encoder.conv1", self.bands), convolution("encoder.conv2", width)
        self.audio_positions = weights.tensor("encoder.embed_positions.weight", self.audio_context, width)
        names = (f"encoder.layers.{number}" for number in range(config.integer("encoder_layers", 4)))
        self.encoder = [(attention(f"{at}.self_attn", "qkv", False), feed_forward(at, "encoder")) for at in names]
        self.encoder_norm = weights.norm("encoder.layer_norm", width)

        self.embedding, self.output = _embedding_and_head(config, weights, self.vocabulary, width)
        self.text_positions = weights.tensor("decoder.embed_positions.weight", self.context, width)
        self.decoder = []
        self.cross_kv = []
        for at in (f"decoder.layers.{number}" for number in range(config.integer("decoder_layers", 4))):
            own, cross = attention(f"{at}.self_attn", "qkv", True), attention(f"{at}.encoder_attn", "q", True)
            self.decoder.append((own, cross, feed_forward(at, "decoder")))
            self.cross_kv.append(weights.linear([f"{at}.encoder_attn.{part}_proj" for part in "kv"], width, width))
        self.decoder_norm = weights.norm("decoder.layer_norm", width)
        weights.finish()

    def encode(self, features: Tensor) -> Tensor:
        """From log-mel features [2 * audio_context, bands] to [audio_context, width]."""
        x = features
        for stride, convolution in enumerate(self.convolutions, 1):
            padded = ow.pad(x, ((1, 1), (0, 0)))
            x = ow.gelu(convolution(ow.concatenate([padded[at : at + len(x) : stride] for at in range(3)], axis=1)))
        x = x + self.audio_positions
        for attention, feed_forward in self.encoder:
            q, k, v = self._split(attention.into(attention.norm(x)), self.encoder_heads)
            x = x + attention.out(_joined(ow.attention(q, k, v)))
            x = x + feed_forward(x)
        return self.encoder_norm(x)

    def fill_cross_cache(self, features: Tensor, cross_cache: Cache) -> None:
        """Encode a window, and store the keys and values of the decoder's cross-attention."""
        encoded = self.encode(features)
        for projection, state in zip(self.cross_kv, cross_cache):
            state.assign(self._split(projection(encoded), self.heads))

    def decode(self, token: Tensor, position: Tensor, self_cache: Cache, cross_cache: Cache) -> Tensor:
        """Add one token to `self_cache`, and return the hidden state after it as [1, width]."""
        x = ow.gather(self.embedding, token, mode="zero") + ow.gather(self.text_positions, position, mode="zero")
        length = position + 1
        for (own, cross, feed_forward), text, audio in zip(self.decoder, self_cache, cross_cache):
            qkv = self._split(own.into(own.norm(x)), self.heads)
            keys, values = ow.write_rows(text, qkv[1:], position, axis=2, mode="drop")
            x = x + own.out(_joined(ow.attention(qkv[0], keys, values, length=length)))
            (q,) = self._split(cross.into(cross.norm(x)), self.heads)
            x = x + cross.out(_joined(ow.attention(q, *audio.value)))
            x = x + feed_forward(x)
        return self.decoder_norm(x)

    def _split(self, x: Tensor, heads: int) -> Tensor:
        """From [rows, parts * width] to [parts, heads, rows, dim]."""
        return x.reshape(len(x), -1, heads, self.width // heads).transpose(1, 2, 0, 3)


def _joined(x: Tensor) -> Tensor:
    return x.transpose(1, 0, 2).reshape(x.shape[1], -1)


def _heads(config: Fields, width: int, *keys: str) -> int:
    key = next((key for key in keys if key in config), keys[-1])
    heads = config.integer(key, 6)
    if width % heads:
        config.refuse(key, f"a divisor of d_model, {width}")
    return heads


def _embedding_and_head(config: Fields, weights: Parameters, vocabulary: int, width: int) -> tuple[Tensor, Tensor]:
    """As in transformers, tied matrices share whichever of them is stored, and stay apart if both are and differ."""
    names = ["decoder.embed_tokens.weight", "proj_out.weight"]
    if config.flag("tie_word_embeddings", True):
        names = [name for name in names if name in weights] or names
    arrays = [weights.array(name, vocabulary, width) for name in names]
    embedding = weights.matrix(arrays[0], narrow=True)
    shared = len(arrays) == 1 or np.array_equal(arrays[0], arrays[1])
    return embedding, embedding if shared else weights.matrix(arrays[1], narrow=True)
