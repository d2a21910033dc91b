"""DeepSeek-V3 and V2: latent attention, a few dense layers, and then routed and shared experts."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

import opwright as ow
from opwright import Tensor
from opwright.models.formats.fields import Fields
from opwright.models.formats.verdicts import KeyTable, harmless, refused
from opwright.models.llm.architecture import Architecture
from opwright.models.llm.blocks.experts import Experts, expert_counts
from opwright.models.llm.blocks.feed_forward import FeedForward
from opwright.models.llm.blocks.latent_attention import LatentAttention
from opwright.models.llm.blocks.layer import Layer, Weights, linear
from opwright.models.llm.blocks.rope import Rope, read_rope, rope_section
from opwright.models.llm.rope_scaling import yarn_gain
from opwright.models.llm.settings import Settings
from opwright.models.llm.weights import Slot

#: The most columns of the cache, which is what attention takes.
_MAX_DIM = 1024
#: The router's scores, by GGUF's `expert_gating_func`.
_SCORES = {1: "softmax", 2: "sigmoid"}
#: GGUF stores `mscale_all_dim` times this.
_LOG_MULTIPLIER = 0.1
_LOG_MULTIPLIER_KEY = "rope.scaling.yarn_log_multiplier"
_KEYS = (
    harmless("num_key_value_heads head_dim qk_head_dim", "the other sizes give them"),
    refused("moe_layer_freq", "dense layers among those with experts", unless=(1,)),
    refused("attention.temperature_scale", "queries that are scaled by their position", unless=(0,)),
)


@dataclass(frozen=True)
class GroupedExperts(Experts):
    """A token's experts all come from its best few groups. A bias takes part in the choice, but not in the weights."""

    score: str = "sigmoid"
    scale: float = 1.0
    groups: int = 1
    kept_groups: int = 1
    #: V2 ranks a group by its best expert, and V3 by its best two.
    ranks_by_best: bool = False

    def slots(self) -> Iterator[Slot]:
        yield from super().slots()
        yield Slot("choice_bias", "exp_probs_b.bias", "mlp.gate.e_score_correction_bias", (self.count,), required=False)

    def route(self, x: Tensor, weights: Weights) -> tuple[Tensor, Tensor]:
        logits = linear(x if x.dtype == "float32" else x.astype("float32"), weights, "router")
        if self.ranks_by_best:
            scores = ow.softmax(logits).reshape(len(x), self.groups, -1)
            best = ow.max(scores, axis=-1)
            kept = best >= ow.top_k(best, self.kept_groups)[0][:, -1:]
            shares, ids = ow.top_k(ow.where(kept[..., None], scores, 0).reshape(len(x), -1), self.used)
            return shares * self.scale, ids
        return ow.route_experts(
            logits,
            self.used,
            score=self.score,
            bias=weights.get("choice_bias"),
            groups=self.groups,
            kept_groups=self.kept_groups,
            normalize=self.normalize,
            scale=self.scale,
        )


class DeepseekV3(Architecture):
    model_types = ["deepseek_v3"]
    gguf_name = "deepseek2"
    defaults = {
        "max_position_embeddings": 4096,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "first_k_dense_replace": 3,
        "n_shared_experts": 1,
        "num_nextn_predict_layers": 1,
        "n_group": 8,
        "topk_group": 4,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
    }
    keys = KeyTable(
        *_KEYS,
        refused("scoring_func", "another score for this model_type", unless=("sigmoid",)),
        refused("topk_method", "another choice of experts for this model_type", unless=("noaux_tc",)),
        harmless("num_mtp_layers", "multi-token prediction only drafts tokens"),
    )
    unconvertible = ("q_a_bias", "kv_a_bias", "o_bias", "gate_bias", "up_bias", "down_bias", "up_shexp_bias")
    #: The number of its router's score in `_SCORES`.
    gating = 2

    def configure(self, settings: Settings) -> None:
        #: The layers for multi-token prediction, which follow the others. GGUF counts them among those.
        self.extra = settings.integer("num_nextn_predict_layers", "nextn_predict_layers", 0, least=0)
        if settings.is_gguf:
            self.depth -= settings.fields.integer("nextn_predict_layers", 0, least=0, most=self.depth - 1)
        settings.revised |= {"block_count": self.depth, "nextn_predict_layers": 0}
        self.attention = self._read_attention(settings)
        self.dense_layers = settings.integer("first_k_dense_replace", "leading_dense_block_count", 0, least=0)
        biased = self.has_mlp_bias(settings)
        self.dense = FeedForward(
            self.width, settings.integer("intermediate_size", "feed_forward_length"), biased=biased
        )
        inner = settings.integer("moe_intermediate_size", "expert_feed_forward_length")
        shared_inner = inner * settings.integer("n_shared_experts", "expert_shared_count", least=0)
        shared = replace(self.dense, inner=shared_inner, module="mlp.shared_experts", suffix="_shexp")
        self.sparse = self.dense if self.dense_layers >= self.depth else self._read_experts(settings, inner, shared)

    def layer(self, settings: Settings, number: int) -> Layer:
        return Layer(self.width, self.eps, self.attention, self.dense if number < self.dense_layers else self.sparse)

    def sets_aside(self, name: str) -> bool:
        found = re.match(r"(model\.layers|blk)\.(\d+)\.", name)
        return found is not None and self.depth <= int(found[2]) < self.depth + self.extra

    def has_mlp_bias(self, settings: Settings) -> bool:
        return False

    def _read_attention(self, settings: Settings) -> LatentAttention:
        kv_rank = settings.integer("kv_lora_rank", "attention.kv_lora_rank", most=_MAX_DIM - 2)
        rope_dim = settings.integer("qk_rope_head_dim", "rope.dimension_count", most=_MAX_DIM - kv_rank)
        if settings.is_gguf:
            split = "_mla" if settings.fields.is_set("attention.key_length_mla") else ""
            nope_dim = settings.fields.integer(f"attention.key_length{split}", least=rope_dim + 1) - rope_dim
            value_dim = settings.fields.integer(f"attention.value_length{split}")
        else:
            nope_dim = settings.fields.integer("qk_nope_head_dim")
            value_dim = settings.fields.integer("v_head_dim")
        q_rank = settings.integer("q_lora_rank", "attention.q_lora_rank", 0, least=0)
        # `convert` writes the up-projections apart, also those of an older file, and these keys tell llama.cpp so.
        settings.revised |= {
            "attention.head_count_kv": 1,
            "attention.q_lora_rank": q_rank,
            "attention.key_length": kv_rank + rope_dim,
            "attention.value_length": kv_rank,
            "attention.key_length_mla": nope_dim + rope_dim,
            "attention.value_length_mla": value_dim,
        }
        rope, mscale = _gguf_rope(settings, rope_dim) if settings.is_gguf else _json_rope(settings, rope_dim)
        return LatentAttention(
            self.width,
            settings.integer("num_attention_heads", "attention.head_count"),
            q_rank,
            kv_rank,
            nope_dim,
            rope,
            value_dim,
            scale=mscale**2 / math.sqrt(nope_dim + rope_dim),
            eps=self.eps if settings.is_gguf else 1e-6,  # transformers does not apply rms_norm_eps here
            biased=settings.flag("attention_bias", None, False),
        )

    def _read_experts(self, settings: Settings, inner: int, shared: FeedForward) -> GroupedExperts:
        count, used = expert_counts(settings, "n_routed_experts")
        gating = settings.integer(None, "expert_gating_func", 1 if settings.is_gguf else self.gating, least=0, most=2)
        experts = GroupedExperts(
            self.width,
            inner,
            count,
            used,
            settings.flag("norm_topk_prob", "expert_weights_norm", False),
            shared=shared if shared.inner else None,
            score=_SCORES[gating or 1],
            scale=settings.positive("routed_scaling_factor", "expert_weights_scale", 1.0),
        )
        return self.grouped(settings, experts)

    def grouped(self, settings: Settings, experts: GroupedExperts) -> GroupedExperts:
        groups = settings.integer("n_group", "expert_group_count", 1, least=0)
        kept = settings.integer("topk_group", "expert_group_used_count", groups, least=min(groups, 1), most=groups)
        if kept == groups:  # llama.cpp takes no such groups
            settings.revised |= {"expert_group_count": 0, "expert_group_used_count": 0}
            return experts
        if experts.count % groups or experts.count < 2 * groups:
            settings.refuse("n_group", "expert_group_count", f"a divisor of the {experts.count} experts, up to half")
        if experts.count // groups * kept < experts.used:
            settings.refuse("topk_group", "expert_group_used_count", f"enough groups for {experts.used} experts")
        return replace(experts, groups=groups, kept_groups=kept)


class DeepseekV2(DeepseekV3):
    """Its router is a softmax. GGUF stores it as it does V3."""

    model_types = ["deepseek_v2"]
    defaults = DeepseekV3.defaults | {
        "max_position_embeddings": 2048,
        "first_k_dense_replace": 0,
        "n_shared_experts": 2,
        "num_nextn_predict_layers": 0,
        "norm_topk_prob": False,
        "routed_scaling_factor": 1.0,
    }
    keys = KeyTable(
        *_KEYS,
        refused("scoring_func", "another score for this model_type", unless=("softmax",)),
        harmless("n_group topk_group", "they apply only with topk_method 'group_limited_greedy'"),
    )
    gating = 1

    @classmethod
    def claims(cls, fields: Fields) -> bool:
        return False

    def has_mlp_bias(self, settings: Settings) -> bool:
        return settings.flag("mlp_bias", None, False)

    def grouped(self, settings: Settings, experts: GroupedExperts) -> GroupedExperts:
        if experts.normalize:
            settings.fields.refuse("norm_topk_prob", "false: transformers ignores it, and DeepSeek's own code does not")
        method = settings.fields.text("topk_method", "greedy")
        if method == "greedy":
            return experts
        if method != "group_limited_greedy":
            settings.fields.refuse("topk_method", "'greedy' or 'group_limited_greedy'")
        settings.obstacles.append("llama.cpp does not rank groups as topk_method 'group_limited_greedy' does")
        return replace(super().grouped(settings, experts), ranks_by_best=True)


def _json_rope(settings: Settings, dims: int) -> tuple[Rope, float]:
    """RoPE, and YaRN's `mscale`, by which whole query and key heads are both multiplied."""
    pairs = settings.flag("rope_interleave", None, True)
    if not pairs:
        settings.obstacles.append("llama.cpp does not read rope_interleave=false")
    rope = read_rope(settings, dims, "pairs" if pairs else "halves")
    if not rope.scaling.factors:
        return rope, 1.0
    section = rope_section(settings.fields)
    weight = section.positive("mscale_all_dim") if section.is_set("mscale_all_dim") else 0.0
    if not (rope.scaling.yarn and weight and math.isclose(rope.scaling.gain, 1)):
        settings.obstacles.append("llama.cpp reads no RoPE scaling but YaRN with mscale equal to mscale_all_dim")
    settings.metadata.pop("rope.scaling.attn_factor", None)
    settings.store(_LOG_MULTIPLIER_KEY, weight * _LOG_MULTIPLIER)
    return rope, yarn_gain(section.positive("factor", 1.0), weight)


def _gguf_rope(settings: Settings, dims: int) -> tuple[Rope, float]:
    """As `_json_rope`. In llama.cpp RoPE's own gain is a factor of `mscale` too."""
    fields = settings.fields
    rope = read_rope(settings, dims, "pairs")
    yarn = rope.scaling.yarn
    if rope.scaling.factors and not yarn:
        fields.refuse("rope.scaling.type", "'yarn' or 'none' for this architecture")
    if not (yarn and fields.is_set(_LOG_MULTIPLIER_KEY)):
        return rope, rope.scaling.gain
    gain = rope.scaling.gain / yarn_gain(yarn.factor)
    weight = fields.positive(_LOG_MULTIPLIER_KEY) / _LOG_MULTIPLIER
    return replace(rope, scaling=rope.scaling._replace(gain=gain)), gain * yarn_gain(yarn.factor, weight)
