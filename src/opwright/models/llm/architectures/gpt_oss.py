"""gpt-oss: attention sinks, a window in every other layer, and experts with biases and a clamped SwiGLU."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

import opwright as ow
from opwright import Tensor
from opwright.models.formats.derived import Weight, changed_by_rows, expert_rows
from opwright.models.formats.fields import Fields
from opwright.models.formats.stored import StoredTensor
from opwright.models.formats.verdicts import KeyTable, harmless
from opwright.models.llm.architectures.llama import Llama
from opwright.models.llm.blocks.attention import Attention
from opwright.models.llm.blocks.experts import Experts, expert_counts
from opwright.models.llm.blocks.layer import Layer, PerToken
from opwright.models.llm.blocks.rope import Rope, read_rope, rope_section
from opwright.models.llm.settings import Settings
from opwright.models.llm.weights import Slot, Tensors

_PATTERN = "attention.sliding_window_pattern"
#: llama.cpp rounds the ends of YaRN's ramp whatever `yarn_truncate` says. So that key counts only beside this one,
#: which `convert` writes.
_FOLLOWS_TRUNCATE = "rope.scaling.follows_yarn_truncate"
_TRUNCATE = "rope.scaling.yarn_truncate"
#: What gate and up each take of `gate_up_proj`'s outputs.
_OUTPUTS = {"gate": slice(0, None, 2), "up": slice(1, None, 2), "down": slice(None)}


@dataclass(frozen=True)
class ClampedSwiglu:
    """The defaults are the only values that llama.cpp knows."""

    alpha: float = 1.702
    limit: float = 7.0

    def __call__(self, gate: Tensor, up: Tensor) -> Tensor:
        return ow.swiglu_oai(gate, up, alpha=self.alpha, limit=self.limit)


@dataclass(frozen=True)
class SinkAttention(Attention):
    def slots(self) -> Iterator[Slot]:
        yield from super().slots()
        yield Slot("sinks", "attn_sinks.weight", "self_attn.sinks", (self.heads,))


@dataclass(frozen=True)
class BiasedExperts(Experts):
    def slots(self) -> Iterator[Slot]:
        router, *matrices = super().slots()
        yield router
        yield Slot("router_bias", "ffn_gate_inp.bias", "mlp.gate.bias", (self.count,))
        for part, slot in zip(_OUTPUTS, matrices):
            one_by_one = f"mlp.experts.{{}}.{part}_proj"
            yield slot._replace(in_safetensors=(f"{one_by_one}.weight", partial(self._matrices, part)))
            sources = (f"{one_by_one}.bias", partial(self._biases, part))
            yield Slot(f"{slot.name}_bias", f"ffn_{part}_exps.bias", sources, slot.shape[:-1], used=slot.used)

    def _tensor(self, part: str) -> tuple[str, int, int]:
        """The name, the outputs and the inputs of the tensor that holds a part."""
        if part == "down":
            return "mlp.experts.down_proj", self.width, self.inner
        return "mlp.experts.gate_up_proj", 2 * self.inner, self.width

    def _matrices(self, part: str, tensors: Tensors) -> Weight | None:
        """A file has floats as [experts, inputs, outputs], but not MXFP4."""
        name, outputs, inputs = self._tensor(part)
        if name not in tensors:
            return None
        shape = (self.count, outputs, inputs)
        if not isinstance(tensors.stored[tensors.prefix + name], StoredTensor):
            return expert_rows(tensors.take(name, shape), _OUTPUTS[part])
        stored = tensors.take(name, (self.count, inputs, outputs))
        shape = (self.count, len(range(outputs)[_OUTPUTS[part]]), inputs)
        return changed_by_rows(stored, lambda experts: experts[..., _OUTPUTS[part]].swapaxes(1, 2), shape)

    def _biases(self, part: str, tensors: Tensors) -> Weight | None:
        name, outputs, _ = self._tensor(part)
        name = f"{name}_bias"
        return expert_rows(tensors.take(name, (self.count, outputs)), _OUTPUTS[part]) if name in tensors else None


class GptOss(Llama):
    model_types = ["gpt_oss"]
    wrappers = []
    gguf_name = "gpt-oss"
    defaults = {
        "max_position_embeddings": 131072,
        "head_dim": 64,
        "rms_norm_eps": 1e-5,
        "sliding_window": 128,
        "attention_bias": True,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
        "rope_theta": 150000,
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 32,
            "original_max_position_embeddings": 4096,
            "truncate": False,
        },
    }
    keys = KeyTable(harmless("hidden_act", "transformers' experts have their own activation"))
    renames = ((r"\.mlp\.router\.", ".mlp.gate."),)
    interleaved = False

    def read_rope(self, settings: Settings) -> Rope:
        fields = settings.fields
        section = None
        if settings.is_gguf:
            truncates = fields.flag(_TRUNCATE, True) or not fields.flag(_FOLLOWS_TRUNCATE, False)
        else:
            section = rope_section(fields)
            truncates = section.flag("truncate", "truncate" not in section.values)
            section = Fields({**section.values, "truncate": True}, section.path)
        rope = read_rope(settings, self.head_dim, "halves", section=section)
        if truncates or not rope.scaling.yarn:
            return rope
        settings.metadata |= {_TRUNCATE: False, _FOLLOWS_TRUNCATE: True}
        yarn = rope.scaling.yarn._replace(truncate=False)
        factors = tuple(yarn.factors(rope.base, rope.dims).tolist())
        return replace(rope, scaling=rope.scaling._replace(factors=factors, yarn=yarn))

    def read_windows(self, settings: Settings) -> list[int]:
        if not settings.is_gguf and "layer_types" in settings.fields:
            return super().read_windows(settings)
        window = settings.integer("sliding_window", "attention.sliding_window", 0, least=0)
        if isinstance(settings.fields.get(_PATTERN), np.ndarray):
            return [window * bool(slides) for slides in settings.fields.numbers(_PATTERN, self.depth, 0)]
        period = settings.fields.integer(_PATTERN, 2, least=0)
        return [window * (not period or bool((number + 1) % period)) for number in range(self.depth)]

    def json_window(self, fields: Fields) -> tuple[int, int]:
        return fields.integer("sliding_window", 0, least=0), 0

    def store_windows(self, settings: Settings) -> None:
        settings.store("attention.sliding_window", min(filter(None, self.windows), default=self.context))
        if [bool(window) for window in self.windows] != [number % 2 == 0 for number in range(self.depth)]:
            settings.obstacles.append("llama.cpp does not read layer_types")

    def layer(self, settings: Settings, number: int) -> Layer:
        return replace(super().layer(settings, number), ffn_norm_name="post_attention_norm")

    def attention(self, settings: Settings, number: int) -> Attention:
        attention = super().attention(settings, number)
        if not attention.biased:
            settings.obstacles.append("llama.cpp does not read attention_bias=false")
        return SinkAttention(**vars(attention))

    def feed_forward(self, settings: Settings, number: int) -> PerToken:
        usual = ClampedSwiglu()
        alpha = settings.positive("swiglu_alpha", None, usual.alpha)
        activation = ClampedSwiglu(alpha, settings.positive("swiglu_limit", None, usual.limit))
        if activation != usual:
            settings.obstacles.append("llama.cpp does not read swiglu_alpha or swiglu_limit")
        inner = settings.store(
            "feed_forward_length", settings.integer("intermediate_size", "expert_feed_forward_length")
        )
        return BiasedExperts(self.width, inner, *expert_counts(settings, "num_local_experts"), activation=activation)
