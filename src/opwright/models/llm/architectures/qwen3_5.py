"""Qwen3.5, dense and with experts: most layers are Gated DeltaNet, and the others gated attention."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

import opwright as ow
from opwright import State, Tensor
from opwright.models.formats.derived import plus_one
from opwright.models.formats.verdicts import KeyTable, harmless
from opwright.models.llm.architectures.llama import Llama
from opwright.models.llm.blocks.attention import Attention
from opwright.models.llm.blocks.delta_net import DeltaNet
from opwright.models.llm.blocks.experts import Experts, expert_counts
from opwright.models.llm.blocks.feed_forward import FeedForward
from opwright.models.llm.blocks.layer import Layer, PerToken, Weights, linear
from opwright.models.llm.blocks.rope import Rope, read_rope, rope_section
from opwright.models.llm.rope_scaling import Reads
from opwright.models.llm.settings import Settings
from opwright.models.llm.step import Step
from opwright.models.llm.weights import Slot

_LAYER_TYPES = {"linear_attention": True, "full_attention": False}
#: The norms whose weights safetensors stores less 1.
_CENTRED_NORMS = ("norm", "attention_norm", "ffn_norm", "q_norm", "k_norm")
_DEFAULTS: dict[str, object] = {
    "max_position_embeddings": 32768,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}


def _uncentred(slots: Iterator[Slot]) -> Iterator[Slot]:
    return (slot._replace(to_gguf=plus_one) if slot.name in _CENTRED_NORMS else slot for slot in slots)


@dataclass(frozen=True)
class _Layer(Layer):
    ffn_norm_name: str = "post_attention_norm"

    def slots(self) -> Iterator[Slot]:
        return _uncentred(super().slots())


@dataclass(frozen=True)
class GatedAttention(Attention):
    """The query projection also gives, after each head's query, a gate on that head's output."""

    def slots(self) -> Iterator[Slot]:
        for slot in super().slots():
            is_query = slot.name in ("q", "q_bias")
            yield slot._replace(shape=(2 * slot.shape[0], *slot.shape[1:])) if is_query else slot

    def __call__(self, x: Tensor, weights: Weights, step: Step, state: Sequence[State]) -> Tensor:
        both, k, v = self.projected(x, weights)
        mixed = self.attended(both[:, ::2], k, v, weights, step, state)
        return (mixed * ow.sigmoid(both[:, 1::2])).reshape(x.shape[0], -1)


@dataclass(frozen=True)
class _SharedExpert(FeedForward):
    """A gate of its own weighs it for each token."""

    module: str = "mlp.shared_expert"
    suffix: str = "_shexp"

    def slots(self) -> Iterator[Slot]:
        yield from super().slots()
        yield Slot("share", "ffn_gate_inp_shexp.weight", "mlp.shared_expert_gate.weight", (1, self.width), exact=True)

    def __call__(self, x: Tensor, weights: Weights) -> Tensor:
        share = ow.sigmoid(linear(x, weights, "share"))
        return share * super().__call__(x, weights)


class Qwen35(Llama):
    model_types = ["qwen3_5_text"]
    wrappers = ["qwen3_5"]
    gguf_name = "qwen35"
    defaults = _DEFAULTS | {"num_key_value_heads": 4}
    keys = KeyTable(
        harmless("full_attention_interval", "a list of the layers' types overrules it"),
        harmless(
            "text_config vision_config image_token_id video_token_id depth num_heads in_channels out_hidden_size "
            "num_position_embeddings patch_size temporal_patch_size spatial_merge_size",
            "only the multimodal model around this one reads them",
        ),
    )
    unconvertible = ("q_bias", "k_bias", "v_bias", "o_bias", "gate_bias", "up_bias", "down_bias")
    interleaved = False
    has_sections = True

    def configure(self, settings: Settings) -> None:
        extra = settings.fields.integer("nextn_predict_layers", 0, least=0, most=self.depth - 1)
        #: The layers for multi-token prediction, which GGUF counts among the others.
        self._predicting = range(self.depth - extra * settings.is_gguf, self.depth)
        self.depth = self._predicting.start
        super().configure(settings)
        self.delta_net = self._read_delta_net(settings)
        self.is_recurrent = self._read_layer_types(settings)
        settings.store("attention.recurrent_layers", np.array(self.is_recurrent))
        settings.store("full_attention_interval", [*self.is_recurrent, False].index(False) + 1)  # for older llama.cpp

    def read_rope(self, settings: Settings) -> Rope:
        rope = read_rope(settings, self.head_dim, "halves", Reads.NOTHING, partial=True)
        if settings.is_gguf:
            counts = settings.fields.numbers("rope.dimension_sections", 4, 0)[:3].tolist()
        else:
            counts = rope_section(settings.fields).get("mrope_section", [11, 11, 10])
        valid = isinstance(counts, list) and len(counts) == 3
        if not (valid and all(type(count) is int and 0 <= count <= self.head_dim for count in counts)):
            settings.refuse("rope_parameters", "rope.dimension_sections", "M-RoPE with three counts of pairs")
        settings.store("rope.dimension_sections", np.array([*counts, 0], np.int32))
        return replace(rope, sections=(rope.dims // 2, *counts[1:]))  # time has all the pairs that the others leave

    def read_windows(self, settings: Settings) -> list[int]:
        return [0] * self.depth

    def _read_delta_net(self, settings: Settings) -> DeltaNet:
        key_heads = settings.integer("linear_num_key_heads", "ssm.group_count")
        heads = settings.integer("linear_num_value_heads", "ssm.time_step_rank")
        if heads % key_heads:
            settings.refuse("linear_num_key_heads", "ssm.group_count", f"a divisor of the {heads} value heads")
        key_dim = settings.integer("linear_key_head_dim", "ssm.state_size", most=1024)
        value_dim = settings.integer("linear_value_head_dim", None, key_dim)
        if value_dim != key_dim:
            settings.obstacles.append("llama.cpp needs linear_value_head_dim to equal linear_key_head_dim")
        if settings.integer(None, "ssm.inner_size", heads * value_dim) != heads * value_dim:
            settings.fields.refuse("ssm.inner_size", f"the size of the value heads, {heads * value_dim}")
        taps = settings.integer("linear_conv_kernel_dim", "ssm.conv_kernel", most=16)
        return DeltaNet(self.width, key_heads, heads, key_dim, value_dim, taps, self.eps)

    def _read_layer_types(self, settings: Settings) -> list[bool]:
        fields = settings.fields
        if settings.is_gguf and "attention.recurrent_layers" in fields:
            flags = np.atleast_1d(fields.get("attention.recurrent_layers"))
            if flags.dtype.kind not in "biu" or len(flags) < self.depth:
                fields.refuse("attention.recurrent_layers", f"a flag for each of the {self.depth} layers")
            return [bool(flag) for flag in flags[: self.depth]]
        if not settings.is_gguf and "layer_types" in fields:
            kinds = fields.texts("layer_types")
            if len(kinds) != self.depth or not set(kinds) <= _LAYER_TYPES.keys():
                expected = f"a list of {self.depth} entries, each 'linear_attention' or 'full_attention'"
                fields.refuse("layer_types", expected)
            return [_LAYER_TYPES[kind] for kind in kinds]
        interval = fields.integer("full_attention_interval", 4)
        return [(number + 1) % interval != 0 for number in range(self.depth)]

    def layer(self, settings: Settings, number: int) -> Layer:
        mixer = self.delta_net if self.is_recurrent[number] else self.attention(settings, number)
        return _Layer(self.width, self.eps, mixer, self.feed_forward(settings, number))

    def attention(self, settings: Settings, number: int) -> Attention:
        return replace(GatedAttention(**vars(super().attention(settings, number))), qk_norm=self.eps)

    def has_mlp_bias(self, settings: Settings) -> bool:
        return False

    def slots(self) -> Iterator[Slot]:
        return _uncentred(super().slots())

    def sets_aside(self, name: str) -> bool:
        return name.startswith(("mtp.", "model.mtp.", *(f"blk.{number}." for number in self._predicting)))


class Qwen35Moe(Qwen35):
    model_types = ["qwen3_5_moe_text"]
    wrappers = ["qwen3_5_moe"]
    gguf_name = "qwen35moe"
    defaults = _DEFAULTS | {
        "num_key_value_heads": 2,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    }

    def feed_forward(self, settings: Settings, number: int) -> PerToken:
        count, used = expert_counts(settings, "num_experts")
        inner = settings.integer("moe_intermediate_size", "expert_feed_forward_length")
        shared = settings.integer("shared_expert_intermediate_size", "expert_shared_feed_forward_length")
        return Experts(self.width, inner, count, used, shared=_SharedExpert(self.width, shared))
