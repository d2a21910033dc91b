"""Phi-3, 3.5 and 4: fused projections, RoPE on a part of each head, and LongRoPE."""

from dataclasses import replace

import numpy as np

from opwright.models.formats.verdicts import KeyTable, harmless
from opwright.models.llm.architectures.llama import Mistral
from opwright.models.llm.blocks.attention import Attention
from opwright.models.llm.blocks.feed_forward import FeedForward
from opwright.models.llm.blocks.layer import PerToken
from opwright.models.llm.blocks.rope import Rope, read_rope
from opwright.models.llm.rope_scaling import Reads
from opwright.models.llm.settings import Settings

#: llama.cpp runs this architecture with no window, as older files state a wrong one. So a file's window counts only
#: beside this key, which `convert` writes.
_HAS_WINDOW = "attention.sliding_window_pattern"


class Phi3(Mistral):
    model_types = ["phi3"]
    wrappers = []
    gguf_name = "phi3"
    defaults = {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5}
    keys = KeyTable(harmless("resid_pdrop embd_pdrop", "only training uses them"))
    interleaved = False

    def read_rope(self, settings: Settings) -> Rope:
        return read_rope(settings, self.head_dim, "halves", Reads.LONGROPE, partial=True)

    def read_windows(self, settings: Settings) -> list[int]:
        if settings.is_gguf and _HAS_WINDOW not in settings.fields:
            return [0] * self.depth
        return super().read_windows(settings)

    def store_windows(self, settings: Settings) -> None:
        super().store_windows(settings)
        if all(self.windows):
            settings.store(_HAS_WINDOW, np.ones(self.depth, bool))

    def attention(self, settings: Settings, number: int) -> Attention:
        return replace(super().attention(settings, number), fused=True)

    def feed_forward(self, settings: Settings, number: int) -> PerToken:
        return FeedForward(self.width, settings.integer("intermediate_size", "feed_forward_length"), fused=True)
