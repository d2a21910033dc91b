"""Mixtral: Mistral with a mixture of experts. GGUF stores it as a Llama that has experts."""

from opwright.models.formats.fields import Fields
from opwright.models.llm.architectures.llama import Mistral
from opwright.models.llm.blocks.experts import Experts, expert_counts
from opwright.models.llm.blocks.layer import PerToken
from opwright.models.llm.settings import Settings


class Mixtral(Mistral):
    model_types = ["mixtral"]
    wrappers = []
    defaults = {
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    }
    renames = (
        (r"\.block_sparse_moe\.", ".mlp."),
        (r"\.w1\.", ".gate_proj."),
        (r"\.w2\.", ".down_proj."),
        (r"\.w3\.", ".up_proj."),
    )

    @classmethod
    def claims(cls, fields: Fields) -> bool:
        return fields.is_set("expert_count")

    def feed_forward(self, settings: Settings, number: int) -> PerToken:
        inner = settings.integer("intermediate_size", "feed_forward_length")
        return Experts(self.width, inner, *expert_counts(settings, "num_local_experts"))
