"""Qwen2 and 2.5, Qwen3, and Qwen3's mixtures of experts."""

from dataclasses import replace

from opwright.models.formats.fields import Fields
from opwright.models.llm.architectures.llama import Llama
from opwright.models.llm.blocks.attention import Attention
from opwright.models.llm.blocks.experts import Experts, expert_counts
from opwright.models.llm.blocks.layer import PerToken
from opwright.models.llm.rope_scaling import Reads
from opwright.models.llm.settings import Settings


class Qwen2(Llama):
    model_types = ["qwen2"]
    wrappers = []
    gguf_name = "qwen2"
    defaults = {"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}
    unconvertible = ("o_bias", "gate_bias", "up_bias", "down_bias")
    interleaved = False
    rope_reads = Reads.NOTHING

    def json_window(self, fields: Fields) -> tuple[int, int]:
        if not fields.flag("use_sliding_window", False):
            return 0, 0
        return fields.integer("sliding_window", 0, least=0), fields.integer("max_window_layers", 28, least=0)

    def attention_biases(self, settings: Settings) -> str:
        return "qkv"

    def has_mlp_bias(self, settings: Settings) -> bool:
        return False


class Qwen3(Qwen2):
    model_types = ["qwen3"]
    gguf_name = "qwen3"
    defaults = Qwen2.defaults | {"head_dim": 128}

    def attention(self, settings: Settings, number: int) -> Attention:
        return replace(super().attention(settings, number), qk_norm=self.eps)

    def attention_biases(self, settings: Settings) -> str:
        return Llama.attention_biases(self, settings)


class Qwen3Moe(Qwen3):
    model_types = ["qwen3_moe"]
    gguf_name = "qwen3moe"
    defaults = Qwen2.defaults | {"intermediate_size": 6144, "moe_intermediate_size": 768, "num_experts_per_tok": 8}

    def json_window(self, fields: Fields) -> tuple[int, int]:
        return super().json_window(fields)[0], 0

    def feed_forward(self, settings: Settings, number: int) -> PerToken:
        fields = settings.fields
        dense = super().feed_forward(settings, number)
        if number in fields.integers("mlp_only_layers") or (number + 1) % fields.integer("decoder_sparse_step", 1):
            settings.obstacles.append("llama.cpp has no dense layers")
            return dense
        count, used = expert_counts(settings, "num_local_experts" if "num_local_experts" in fields else "num_experts")
        inner = settings.integer("moe_intermediate_size", "expert_feed_forward_length")
        normalize = settings.flag("norm_topk_prob", None, settings.is_gguf)
        if not normalize:
            settings.obstacles.append("llama.cpp does not read norm_topk_prob=false")
        return Experts(self.width, inner, count, used, normalize)
