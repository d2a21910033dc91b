"""Granite 3, dense or with experts: Llama with four constant multipliers."""

from dataclasses import replace

from opwright.models.formats.verdicts import KeyTable, refused
from opwright.models.llm.architectures.llama import Llama
from opwright.models.llm.blocks.attention import Attention
from opwright.models.llm.blocks.experts import Experts, expert_counts
from opwright.models.llm.blocks.feed_forward import FeedForward
from opwright.models.llm.blocks.layer import Layer, PerToken
from opwright.models.llm.settings import Settings


class Granite(Llama):
    model_types = ["granite"]
    wrappers = []
    gguf_name = "granite"
    defaults = Llama.defaults | {"attention_multiplier": 1.0}
    keys = KeyTable(refused("deepstack_mapping", "images that enter at several layers", unless=(-1,)))

    def configure(self, settings: Settings) -> None:
        super().configure(settings)
        self.embedding_scale = _multiplier(settings, "embedding_multiplier", "embedding_scale", 1.0)
        self.logit_scale = 1 / _multiplier(settings, "logits_scaling", "logit_scale", 1.0)

    def layer(self, settings: Settings, number: int) -> Layer:
        scale = _multiplier(settings, "residual_multiplier", "residual_scale", 1.0)
        return replace(super().layer(settings, number), residual_scale=scale)

    def attention(self, settings: Settings, number: int) -> Attention:
        scale = _multiplier(settings, "attention_multiplier", "attention.scale", self.head_dim**-0.5)
        has_rope = settings.flag(None, "rope.scaling.finetuned", True)  # llama.cpp gives the key this meaning here
        return replace(super().attention(settings, number), scale=scale, rope=self.rope if has_rope else None)


class GraniteMoe(Granite):
    model_types = ["granitemoe", "granitemoeshared"]
    gguf_name = "granitemoe"
    defaults = Granite.defaults | {"num_local_experts": 8, "num_experts_per_tok": 2}
    renames = (
        (r"\.block_sparse_moe\.", ".mlp."),
        (r"\.mlp\.router(\.layer)?\.", ".mlp.gate."),
        (r"\.mlp\.input_linear\.weight", ".mlp.experts.gate_up_proj"),
        (r"\.mlp\.output_linear\.weight", ".mlp.experts.down_proj"),
        (r"\.input_linear\.", ".gate_up_proj."),
        (r"\.output_linear\.", ".down_proj."),
    )

    def feed_forward(self, settings: Settings, number: int) -> PerToken:
        inner = settings.integer("intermediate_size", "feed_forward_length")
        shared = settings.integer("shared_intermediate_size", "expert_shared_feed_forward_length", 0, least=0)
        always = FeedForward(self.width, shared, module="shared_mlp", suffix="_shexp") if shared else None
        return Experts(self.width, inner, *expert_counts(settings, "num_local_experts"), shared=always)


def _multiplier(settings: Settings, in_json: str, in_gguf: str, default: float) -> float:
    """In GGUF a 0 means the default."""
    if settings.is_gguf and not settings.is_set(in_json, in_gguf):
        return default
    return settings.positive(in_json, in_gguf, default)
