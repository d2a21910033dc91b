"""Mistral 3 (Ministral 3, Devstral 2): Mistral with YaRN, and queries that grow with their position."""

from dataclasses import dataclass

import opwright as ow
from opwright import Tensor
from opwright.models.llm.architectures.llama import Mistral
from opwright.models.llm.blocks.attention import Attention
from opwright.models.llm.blocks.layer import Weights
from opwright.models.llm.blocks.rope import rope_section
from opwright.models.llm.rope_scaling import Reads
from opwright.models.llm.settings import Settings
from opwright.models.llm.step import Step

#: Of beta and of the period.
_JSON_KEYS = ("llama_4_scaling_beta", "original_max_position_embeddings")
_GGUF_KEYS = ("attention.temperature_scale", "rope.scaling.original_context_length")


@dataclass(frozen=True, kw_only=True)
class TemperedAttention(Attention):
    """The query at position p is multiplied by 1 + beta * log(1 + p // period), which keeps long attention sharp."""

    beta: float
    period: int

    def encoded(self, q: Tensor, k: Tensor, weights: Weights, step: Step) -> tuple[Tensor, Tensor]:
        q, k = super().encoded(q, k, weights, step)
        periods = (step.positions // self.period).astype("float32")
        return q * (1 + self.beta * ow.log1p(periods))[:, None, None], k


class Mistral3(Mistral):
    model_types = ["ministral3"]
    gguf_name = "mistral3"
    defaults = {"max_position_embeddings": 262144, "rms_norm_eps": 1e-5, "head_dim": 128}
    rope_reads = Reads.FACTORS | Reads.YARN_OPTIONS

    def attention(self, settings: Settings, number: int) -> Attention:
        plain = super().attention(settings, number)
        fields = settings.fields if settings.is_gguf else rope_section(settings.fields)
        beta, period = _GGUF_KEYS if settings.is_gguf else _JSON_KEYS
        if not fields.is_set(beta):
            return plain
        return TemperedAttention(
            **vars(plain),
            beta=settings.store(_GGUF_KEYS[0], fields.positive(beta)),
            period=settings.store(_GGUF_KEYS[1], fields.integer(period, self.context)),
        )
