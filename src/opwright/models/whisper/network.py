"""Whisper's network."""

from collections.abc import Sequence
from typing import NamedTuple

import opwright as ow
from opwright import State, Tensor
from opwright.models.formats.fields import Fields
from opwright.models.formats.parameters import Linear, Norm, Parameters

#: For each layer of the decoder, keys and values as [2, heads, rows, dim].
Cache = Sequence[State]


class _Attention(NamedTuple):
    norm: Norm
    #: Gives queries, keys and values; or only queries, if it attends to the audio.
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
        #: The encoder's positions, each of two frames, and the decoder's.
        self.places = config.integer("max_source_positions", 1500, least=2)
        self.context = config.integer("max_target_positions", 448, least=8)
        self.encoder_heads, self.heads = (_heads(config, side, width) for side in ("encoder", "decoder"))
        if config.text("activation_function", "gelu") != "gelu":
            config.refuse("activation_function", "'gelu'")
        if config.flag("scale_embedding", False):
            config.refuse("scale_embedding", "false")

        def convolution(name: str, inputs: int) -> Linear:
            kernel = weights.array(f"{name}.weight", width, inputs, 3).transpose(0, 2, 1).reshape(width, -1)
            return weights.layer(kernel, weights.array(f"{name}.bias", width))

        def attention(name: str, parts: str, narrow: bool) -> _Attention:
            into = weights.linear([f"{name}.{part}_proj" for part in parts], width, width, narrow=narrow)
            out = weights.linear(f"{name}.out_proj", width, width, narrow=narrow)
            return _Attention(weights.norm(f"{name}_layer_norm", width), into, out)

        def feed_forward(name: str, side: str) -> _FeedForward:
            ffn = config.integer(f"{side}_ffn_dim", 1536)
            narrow = side == "decoder"
            up = weights.linear(f"{name}.fc1", ffn, width, narrow=narrow)
            down = weights.linear(f"{name}.fc2", width, ffn, narrow=narrow)
            return _FeedForward(weights.norm(f"{name}.final_layer_norm", width), up, down)

        self.convolutions = convolution("encoder.conv1", self.bands), convolution("encoder.conv2", width)
        self.audio_positions = weights.tensor("encoder.embed_positions.weight", self.places, width)
        names = (f"encoder.layers.{number}" for number in range(config.integer("encoder_layers", 4)))
        self.encoder = [(attention(f"{at}.self_attn", "qkv", False), feed_forward(at, "encoder")) for at in names]
        self.encoder_norm = weights.norm("encoder.layer_norm", width)

        # A step's time is that of reading the decoder's weights, which the published models hold to 16 bits.
        self.embedding = weights.matrix(
            weights.array("decoder.embed_tokens.weight", self.vocabulary, width), narrow=True
        )
        tied = config.flag("tie_word_embeddings", True)
        self.output = (
            self.embedding if tied else weights.matrix(weights.array("proj_out.weight", self.vocabulary, width))
        )
        self.text_positions = weights.tensor("decoder.embed_positions.weight", self.context, width)
        self.decoder = []
        self.listeners = []
        for at in (f"decoder.layers.{number}" for number in range(config.integer("decoder_layers", 4))):
            own, cross = attention(f"{at}.self_attn", "qkv", True), attention(f"{at}.encoder_attn", "q", True)
            self.decoder.append((own, cross, feed_forward(at, "decoder")))
            self.listeners.append(weights.linear([f"{at}.encoder_attn.{part}_proj" for part in "kv"], width, width))
        self.decoder_norm = weights.norm("decoder.layer_norm", width)
        weights.finish(unused=("proj_out.weight",))

    def encode(self, features: Tensor) -> Tensor:
        """From log-mel features [2 * places, bands] to [places, width]."""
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

    def listen(self, features: Tensor, heard: Cache) -> None:
        """Store the keys and values that the decoder reads the audio by."""
        encoded = self.encode(features)
        for listener, state in zip(self.listeners, heard):
            state.assign(self._split(listener(encoded), self.heads))

    def decode(self, token: Tensor, position: Tensor, said: Cache, heard: Cache) -> Tensor:
        """Add one token to `said`, and return the hidden state after it as [1, width]."""
        x = ow.gather(self.embedding, token, mode="zero") + ow.gather(self.text_positions, position, mode="zero")
        length = position + 1
        for (own, cross, feed_forward), text, audio in zip(self.decoder, said, heard):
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


def _heads(config: Fields, side: str, width: int) -> int:
    heads = config.integer(f"{side}_attention_heads", 6)
    if width % heads:
        config.refuse(f"{side}_attention_heads", f"a divisor of d_model, {width}")
    return heads
