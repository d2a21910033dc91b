"""Gemma 4. Its global layers have wider heads, which RoPE turns only in part.

The small models give each layer an input of its own, and their last layers read the keys and values of earlier ones.
In the large models a global layer's keys are its values too, and experts may work beside the dense network.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

import opwright as ow
from opwright import State, Tensor
from opwright.models.formats.fields import Fields
from opwright.models.formats.verdicts import KeyTable, harmless, refused
from opwright.models.llm.architectures import gemma
from opwright.models.llm.architectures.llama import MAX_HEAD_DIM
from opwright.models.llm.blocks.attention import Attention
from opwright.models.llm.blocks.experts import Experts
from opwright.models.llm.blocks.feed_forward import FeedForward
from opwright.models.llm.blocks.layer import Layer, Weights, linear
from opwright.models.llm.blocks.rope import Rope, read_rope
from opwright.models.llm.rope_scaling import ROPE_FACTORS, STILL, Scaling
from opwright.models.llm.settings import Settings
from opwright.models.llm.state import Shared, StateKind
from opwright.models.llm.step import Step
from opwright.models.llm.weights import Slot

_EXPERT_NORMS = {
    "post_dense_norm": ("post_ffw_norm_1", "post_feedforward_layernorm_1"),
    "experts_norm": ("pre_ffw_norm_2", "pre_feedforward_layernorm_2"),
    "post_experts_norm": ("post_ffw_norm_2", "post_feedforward_layernorm_2"),
}
_INPUT_NORM = {"post_input_norm": ("post_norm", "post_per_layer_input_norm")}
#: Files may hold these for the layers that read another's keys and values.
_KV_TENSORS = {"k_proj", "v_proj", "k_norm", "attn_k", "attn_v", "attn_k_norm"}


@dataclass(frozen=True)
class Gemma4Attention(Attention):
    """Values are normed too, with no weight."""

    #: Whether one projection gives both, before their norms.
    keys_are_values: bool = False
    #: The layer whose keys and values it reads, if it has none of its own.
    source: int | None = None

    @property
    def state(self) -> StateKind:
        return super().state if self.source is None else Shared(self.source)

    def slots(self) -> Iterator[Slot]:
        absent = "kv" if self.source is not None else "v" if self.keys_are_values else ""
        return (slot for slot in super().slots() if slot.name[0] not in absent)

    def __call__(self, x: Tensor, weights: Weights, step: Step, state: Sequence[State]) -> Tensor:
        assert self.rope and self.qk_norm
        if self.source is None:
            return super().__call__(x, weights, step, state)
        q = self.rope(ow.rms_norm(self._heads(x, weights, "q"), weights["q_norm"], self.qk_norm), step)
        keys, values = (each.value for each in state)
        return step.attend(step.narrowed(q), keys, values, self.window, scale=self.scale).reshape(len(x), -1)

    def projected(self, x: Tensor, weights: Weights) -> Sequence[Tensor]:
        assert self.qk_norm
        if self.keys_are_values:
            q, k = (self._heads(x, weights, name) for name in "qk")
            v = k
        else:
            q, k, v = super().projected(x, weights)
        return q, k, ow.rms_norm(v, None, self.qk_norm)

    def _heads(self, x: Tensor, weights: Weights, name: str) -> Tensor:
        return linear(x, weights, name).reshape(len(x), -1, self.head_dim)


@dataclass(frozen=True)
class Gemma4Layer(gemma.GemmaLayer):
    norm_offset: float = 0.0
    experts: Experts | None = None
    #: The width of its own input, or 0.
    input_width: int = 0

    def slots(self) -> Iterator[Slot]:
        yield from super().slots()
        yield Slot("layer_scale", "layer_output_scale.weight", "layer_scalar", (1,), required=False)
        if self.experts:
            yield from self.experts.slots()
            yield from self.norm_slots(_EXPERT_NORMS)
            yield Slot("router_norm", "ffn_gate_inp.scale", "router.scale", (self.width,))
            yield Slot("expert_scales", "ffn_down_exps.scale", "router.per_expert_scale", (self.experts.count,))
        if self.input_width:
            yield Slot("input_gate", "inp_gate.weight", "per_layer_input_gate.weight", (self.input_width, self.width))
            yield Slot("input_out", "proj.weight", "per_layer_projection.weight", (self.width, self.input_width))
            yield from self.norm_slots(_INPUT_NORM)

    def forward(self, x: Tensor, weights: Weights, step: Step, state: Sequence[State]) -> Tensor:
        x = super().forward(x, weights, step, state)
        if step.layer_input is not None:
            gate = linear(step.narrowed(x), weights, "input_gate")
            gated = step.narrowed(gemma.geglu(gate, step.wanted(step.layer_input)))
            x = x + self.widened(linear(gated, weights, "input_out"), weights["post_input_norm"])
        return x * weights["layer_scale"] if "layer_scale" in weights else x

    def fed_forward(self, x: Tensor, weights: Weights, step: Step) -> Tensor:
        dense = super().fed_forward(x, weights, step)
        if not self.experts:
            return dense
        shares, ids = self.experts.route(ow.rms_norm(x, weights["router_norm"], self.eps) * self.width**-0.5, weights)
        shares = shares * ow.gather(weights["expert_scales"], ids, mode="zero")
        routed = self.experts.mixed(self.normed(x, weights["experts_norm"], step), shares, ids, weights)
        return self.widened(dense, weights["post_dense_norm"]) + self.widened(routed, weights["post_experts_norm"])


class Gemma4(gemma.Gemma):
    model_types = ["gemma4_text", "gemma4_unified_text"]
    wrappers = ["gemma4", "gemma4_unified"]
    gguf_name = "gemma4"
    defaults = gemma.Gemma3.defaults | {"num_hidden_layers": 30, "vocab_size": 262144, "sliding_window": 512}
    defaults |= {"vocab_size_per_layer_input": 262144}
    keys = KeyTable(
        *gemma.COMMON_VERDICTS,
        refused("use_bidirectional_attention", "bidirectional attention", unless=("vision", False)),
        harmless("top_k_experts moe_intermediate_size", "they apply only with enable_moe_block"),
        harmless(
            "attention_context_left attention_context_right attention_invalid_logits_value attention_logit_cap "
            "conv_kernel_size gradient_clipping output_proj_dims residual_weight subsampling_conv_channels "
            "patch_size pooling_kernel_size position_embedding_size standardize use_clipped_linears",
            "only the audio and vision towers read them",
        ),
    )
    renames = ((r"\.router\.proj\.", ".mlp.gate."), (r"(layers\.\d+)\.experts\.", r"\1.mlp.experts."))
    norm_offset = 0.0

    def configure(self, settings: Settings) -> None:
        super().configure(settings)
        self.is_local[-1] &= settings.is_gguf  # transformers makes the last layer global
        settings.store(gemma.PATTERN, np.array(self.is_local))
        shared = settings.integer("num_kv_shared_layers", "attention.shared_kv_layers", 0, least=0, most=self.depth - 1)
        self.first_shared = self.depth - shared
        usual = 0 if settings.is_gguf or settings.fields.get("model_type") == "gemma4_unified_text" else 256
        self.input_width = settings.integer(
            "hidden_size_per_layer_input", "embedding_length_per_layer_input", usual, least=0
        )
        self.input_rows = settings.integer("vocab_size_per_layer_input", None, self.vocabulary, least=0)
        if self.input_width and self.input_rows != self.vocabulary:
            settings.obstacles.append("llama.cpp does not read vocab_size_per_layer_input")
        self.logit_softcap = gemma.read_softcap(settings, "final_logit_softcapping", 30.0)
        (self._sizes_from_gguf if settings.is_gguf else self._sizes_from_json)(settings)
        for suffix, dim in (("", self.global_dim), ("_swa", self.local_dim)):
            settings.integer(None, f"attention.value_length{suffix}", dim, least=dim, most=dim)
        settings.integer(None, "rope.dimension_count_swa", self.local_dim, least=self.local_dim, most=self.local_dim)
        self.rope = _read_global_rope(settings, self.global_dim)
        self.local_rope = gemma.read_local_rope(settings, self.local_dim, self.context)

    def _sizes_from_gguf(self, settings: Settings) -> None:
        self.local_dim = settings.fields.integer("attention.key_length_swa", most=MAX_HEAD_DIM)
        self.global_dim = settings.fields.integer("attention.key_length", most=MAX_HEAD_DIM)
        self.kv_heads = _for_each_layer(settings.fields, "attention.head_count_kv", self.depth)
        self.inners = _for_each_layer(settings.fields, "feed_forward_length", self.depth)

    def _sizes_from_json(self, settings: Settings) -> None:
        fields = settings.fields
        self.local_dim = settings.integer("head_dim", "attention.key_length_swa", most=MAX_HEAD_DIM)
        count = fields.integer("num_key_value_heads")
        own = _global_settings(fields, self.is_local)
        self.global_dim = own.integer("head_dim", self.local_dim, most=MAX_HEAD_DIM)
        self.kv_heads = [count if local else own.integer("num_key_value_heads", count) for local in self.is_local]
        inner = fields.integer("intermediate_size")
        shared_inner = 2 * inner if fields.flag("use_double_wide_mlp", False) else inner
        self.inners = [inner if number < self.first_shared else shared_inner for number in range(self.depth)]
        settings.store("attention.key_length", self.global_dim)
        settings.store("attention.head_count_kv", self.kv_heads)
        settings.store("feed_forward_length", self.inners)

    def layer(self, settings: Settings, number: int) -> Layer:
        is_local = self.is_local[number]
        if settings.is_gguf:
            is_one = not any(f"blk.{number}.attn_{name}.weight" in settings.tensors for name in ("v", "qkv"))
        else:
            is_one = settings.fields.flag("attention_k_eq_v", False) and not is_local
        attention = Gemma4Attention(
            self.width,
            self.heads,
            gemma.read_kv_heads(settings, self.heads, self.kv_heads[number]),
            self.local_dim if is_local else self.global_dim,
            self.local_rope if is_local else self.rope,
            self.window_of(number),
            scale=1.0,
            qk_norm=self.eps,
            biased=self.biased,
            keys_are_values=is_one,
            source=self._source(settings, is_local) if number >= self.first_shared else None,
        )
        dense = FeedForward(self.width, self.inners[number], gemma.geglu)
        experts = self._experts(settings)
        return Gemma4Layer(self.width, self.eps, attention, dense, experts=experts, input_width=self.input_width)

    def _source(self, settings: Settings, is_local: bool) -> int:
        """The last layer of this type that has keys and values of its own."""
        owners = [number for number in range(self.first_shared) if self.is_local[number] == is_local]
        if not owners:
            expected = "small enough that a layer of each type has keys and values"
            settings.refuse("num_kv_shared_layers", "attention.shared_kv_layers", expected)
        if owners[-1] != self.first_shared - 1 - is_local:
            settings.obstacles.append("llama.cpp shares only the last two layers with keys, a local and a global one,")
        return owners[-1]

    def _experts(self, settings: Settings) -> Experts | None:
        if not settings.flag("enable_moe_block", None, settings.is_set(None, "expert_count")):
            return None
        count = settings.integer("num_experts", "expert_count", most=1 << 16)
        used = settings.integer("top_k_experts", "expert_used_count", most=count)
        inner = settings.integer("moe_intermediate_size", "expert_feed_forward_length")
        return Experts(self.width, inner, count, used, activation=gemma.geglu)

    def slots(self) -> Iterator[Slot]:
        yield from super().slots()
        if self.input_width:
            size = self.depth * self.input_width
            for name, in_gguf, in_safetensors, shape in (
                ("input_embedding", "token_embd", "embed_tokens_per_layer", (self.input_rows, size)),
                ("input_projection", "model_proj", "per_layer_model_projection", (size, self.width)),
                ("input_norm", "proj_norm", "per_layer_projection_norm", (self.input_width,)),
            ):
                used = float(name != "input_embedding")
                yield Slot(name, f"per_layer_{in_gguf}.weight", f"model.{in_safetensors}.weight", shape, used=used)

    def sets_aside(self, name: str) -> bool:
        words = name.split(".")
        return bool(_KV_TENSORS & set(words)) and any(str(n) in words for n in range(self.first_shared, self.depth))

    def layer_inputs(self, x: Tensor, tokens: Tensor, weights: Weights) -> Tensor | None:
        """A second embedding of each token, mixed with a projection of the first."""
        if not self.input_width:
            return None
        table, norm = weights["input_embedding"], weights["input_norm"]
        shape = (len(x), self.depth, self.input_width)
        own = ow.gather(table, tokens.to(table.device), mode="zero").astype("float32").to(norm.device)
        projected = linear(x.to(norm.device), weights, "input_projection") * self.width**-0.5
        normed = ow.rms_norm(projected.reshape(shape), norm, self.eps)
        return (normed + own.reshape(shape) * math.sqrt(self.input_width)) * math.sqrt(0.5)


def _for_each_layer(fields: Fields, key: str, depth: int) -> list[int]:
    is_list = isinstance(fields.get(key), np.ndarray)
    values = fields.integers(key, depth)[:depth] if is_list else [fields.integer(key)] * depth
    if min(values) < 1:
        fields.refuse(key, "positive in every layer")
    return values


def _global_settings(fields: Fields, is_local: list[bool]) -> Fields:
    """The global layers' own `head_dim` and `num_key_value_heads`, from either form of config.json."""
    if "per_layer_config" not in fields:
        count = fields.get("num_global_key_value_heads") if fields.flag("attention_k_eq_v", False) else None
        return Fields({"head_dim": fields.integer("global_head_dim", 512), "num_key_value_heads": count}, fields.path)
    listed = fields.section("per_layer_config")
    found = {key.lstrip("0") or "0": listed.section(key).values for key in listed.values}
    own = found.get(str(len(is_local) - 1), {})
    expected = {str(number): own for number, local in enumerate(is_local) if own and not local}
    if found != expected or not own.keys() <= {"head_dim", "num_key_value_heads"}:
        fields.refuse("per_layer_config", "one head_dim and num_key_value_heads for all the global layers")
    return Fields(own, fields.path)


def _read_global_rope(settings: Settings, dim: int) -> Rope:
    """Proportional RoPE has the frequencies of a whole head, and turns only the pairs with the highest ones."""
    if settings.is_gguf:
        return read_rope(settings, dim, "halves")
    usual = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}
    section = gemma.rope_of_type(settings.fields, gemma.GLOBAL, {} if "rope_parameters" in settings.fields else usual)
    if section.get("rope_type") != "proportional":
        settings.vectors[ROPE_FACTORS] = np.ones(dim // 2, np.float32)  # llama.cpp requires it
        return read_rope(settings, dim, "halves", section=section)
    plain = read_rope(settings, dim, "halves", section=Fields({"rope_theta": section.get("rope_theta")}, section.path))
    turned = section.positive("partial_rotary_factor", 1.0) * dim // 2
    factors = np.where(np.arange(dim // 2) < turned, section.positive("factor", 1.0), STILL).astype(np.float32)
    settings.vectors[ROPE_FACTORS] = factors
    return Rope(dim, plain.base, "halves", Scaling(tuple(factors.tolist())))
