"""SmolLM3: Llama with no positional encoding (NoPE) in every fourth layer."""

from dataclasses import replace

from opwright.models.formats.fields import Fields
from opwright.models.formats.verdicts import KeyTable, harmless
from opwright.models.llm.architectures.llama import Llama
from opwright.models.llm.blocks.attention import Attention
from opwright.models.llm.rope_scaling import Reads
from opwright.models.llm.settings import Settings

#: The only interval that llama.cpp knows.
_INTERVAL = 4


class SmolLM3(Llama):
    model_types = ["smollm3"]
    wrappers = []
    gguf_name = "smollm3"
    defaults = {"max_position_embeddings": 32768, "rope_theta": 2e6, "tie_word_embeddings": True}
    keys = KeyTable(harmless("no_rope_layer_interval", "no_rope_layers overrules it"))
    unconvertible = ("o_bias", "gate_bias", "up_bias", "down_bias")
    rope_reads = Reads.NOTHING

    def read_windows(self, settings: Settings) -> list[int]:
        windows = super().read_windows(settings)
        if settings.is_gguf or "layer_types" in settings.fields:
            return windows
        return [0 if self._has_rope(settings, number) else window for number, window in enumerate(windows)]

    def json_window(self, fields: Fields) -> tuple[int, int]:
        return fields.integer("sliding_window", 0, least=0) * fields.flag("use_sliding_window", False), 0

    def attention(self, settings: Settings, number: int) -> Attention:
        has_rope = self._has_rope(settings, number)
        if has_rope != bool((number + 1) % _INTERVAL):
            settings.obstacles.append("llama.cpp does not read no_rope_layers")
        return replace(super().attention(settings, number), rope=self.rope if has_rope else None)

    def _has_rope(self, settings: Settings, number: int) -> bool:
        if settings.is_gguf or "no_rope_layers" not in settings.fields:
            return bool((number + 1) % settings.integer("no_rope_layer_interval", None, _INTERVAL))
        return bool(settings.fields.integers("no_rope_layers", least=self.depth)[number])
