"""Gemma 2 and 3: a norm before and after each branch, GeGLU, and local layers between the global ones."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import numpy as np

import opwright as ow
from opwright import State, Tensor
from opwright.models.formats.derived import Weight, changed_by_rows, in_float32
from opwright.models.formats.fields import Fields
from opwright.models.formats.verdicts import KeyTable, harmless, refused
from opwright.models.llm.architecture import Architecture
from opwright.models.llm.architectures.llama import MAX_HEAD_DIM
from opwright.models.llm.blocks.attention import Attention
from opwright.models.llm.blocks.feed_forward import FeedForward
from opwright.models.llm.blocks.layer import Layer, Weights, linear
from opwright.models.llm.blocks.rope import Rope, read_rope
from opwright.models.llm.keys import ROPE_KEYS
from opwright.models.llm.rope_scaling import Reads, Scaling, scaling_from_json
from opwright.models.llm.settings import Settings
from opwright.models.llm.step import Step
from opwright.models.llm.weights import Slot

PATTERN = "attention.sliding_window_pattern"
LOCAL, GLOBAL = "sliding_attention", "full_attention"
#: Each of a layer's norms, with its names in GGUF and in safetensors.
_NORMS = {
    "attention_norm": ("attn_norm", "input_layernorm"),
    "post_attention_norm": ("post_attention_norm", "post_attention_layernorm"),
    "ffn_norm": ("ffn_norm", "pre_feedforward_layernorm"),
    "post_ffn_norm": ("post_ffw_norm", "post_feedforward_layernorm"),
}
COMMON_VERDICTS = (
    refused("hidden_activation", "another activation", unless=("gelu_pytorch_tanh", "gelu_new")),
    harmless("hidden_act _sliding_window_pattern", "transformers reads hidden_activation and layer_types instead"),
    harmless(
        "text_config vision_config audio_config image_token_id video_token_id audio_token_id mm_tokens_per_image",
        "they are the multimodal model's, and not the language model's",
    ),
)


def geglu(gate: Tensor, up: Tensor) -> Tensor:
    return ow.gelu(gate, approximate="tanh") * up


def _adjusted(weight: Weight, offset: float = 0.0, factor: float = 1.0) -> Weight:
    return changed_by_rows(in_float32(weight), lambda values: (values + np.float32(offset)) * np.float32(factor))


@dataclass(frozen=True)
class GemmaLayer(Layer):
    #: What safetensors leaves out of each norm's weight, and GGUF has added.
    norm_offset: float = 1.0
    #: GGUF has no key for the scale of attention, so one that is not the usual goes into the queries' last weights.
    query_factor: float = 1.0

    def slots(self) -> Iterator[Slot]:
        slots = [*self.norm_slots(_NORMS), *self.mixer.slots(), *self.feed_forward.slots()]
        scaled = {"q_norm"} if any(slot.name == "q_norm" for slot in slots) else {"q", "q_bias"}
        for slot in slots:
            offset = self.norm_offset if slot.name.endswith("_norm") else 0.0
            factor = self.query_factor if slot.name in scaled else 1.0
            is_plain = (offset, factor) == (0, 1)
            yield slot if is_plain else slot._replace(to_gguf=partial(_adjusted, offset=offset, factor=factor))

    def norm_slots(self, names: dict[str, tuple[str, str]]) -> Iterator[Slot]:
        for name, (in_gguf, in_safetensors) in names.items():
            yield Slot(name, f"{in_gguf}.weight", f"{in_safetensors}.weight", (self.width,))

    def forward(self, x: Tensor, weights: Weights, step: Step, state: Sequence[State]) -> Tensor:
        mixed = self.mixer(self.normed(x, weights["attention_norm"], step), weights, step, state)
        x = step.wanted(x) + self.widened(linear(step.wanted(mixed), weights, "o"), weights["post_attention_norm"])
        return x + self.widened(self.fed_forward(x, weights, step), weights["post_ffn_norm"])

    def fed_forward(self, x: Tensor, weights: Weights, step: Step) -> Tensor:
        return self.feed_forward(self.normed(x, weights["ffn_norm"], step), weights)

    def widened(self, branch: Tensor, weight: Tensor) -> Tensor:
        """A branch's norm, in the residual stream's float32."""
        return ow.rms_norm(branch if branch.dtype == "float32" else branch.astype("float32"), weight, self.eps)


class Gemma(Architecture):
    """What the generations share."""

    unconvertible: ClassVar[tuple[str, ...]] = ("q_bias", "k_bias", "v_bias", "o_bias")
    overflows_float16 = True
    #: Unless the file lists the layers' types, the last of each so many is global.
    period = 6
    norm_offset = 1.0

    def configure(self, settings: Settings) -> None:
        self.embedding_scale = self.width**0.5
        self.heads = settings.integer("num_attention_heads", "attention.head_count")
        self.biased = "qkvo" if settings.flag("attention_bias", None, False) else ""
        self.window = self.read_window(settings)
        self.is_local = self.read_layer_types(settings) if self.window else [False] * self.depth

    def read_window(self, settings: Settings) -> int:
        return settings.integer("sliding_window", "attention.sliding_window", 0, least=0)

    def read_layer_types(self, settings: Settings) -> list[bool]:
        """Whether each layer is local."""
        fields = settings.fields
        if settings.is_gguf and isinstance(fields.get(PATTERN), np.ndarray):
            return [bool(each) for each in fields.integers(PATTERN, self.depth)[: self.depth]]
        if settings.is_gguf or "layer_types" not in fields:
            period = fields.integer(PATTERN if settings.is_gguf else "sliding_window_pattern", self.period)
            return [(number + 1) % period > 0 for number in range(self.depth)]
        kinds = fields.texts("layer_types")
        if len(kinds) != self.depth or not set(kinds) <= {LOCAL, GLOBAL}:
            fields.refuse("layer_types", f"a list of {self.depth} entries, each {GLOBAL!r} or {LOCAL!r}")
        return [kind == LOCAL for kind in kinds]

    def window_of(self, number: int) -> int | None:
        return self.window if self.is_local[number] and self.window < self.context else None

    def slots(self) -> Iterator[Slot]:
        for slot in super().slots():
            is_offset = slot.name == "norm" and self.norm_offset
            yield slot._replace(to_gguf=partial(_adjusted, offset=self.norm_offset)) if is_offset else slot


def read_softcap(settings: Settings, key: str, in_gguf: float = 0.0) -> float | None:
    """`in_gguf` is llama.cpp's value if GGUF has none. There a 0 means no cap."""
    if settings.is_gguf and key not in settings.fields:
        return in_gguf or None
    return settings.store(key, settings.fields.positive(key) if settings.fields.is_set(key) else 0.0) or None


def read_kv_heads(settings: Settings, heads: int, count: int) -> int:
    if heads % count:
        settings.refuse("num_key_value_heads", "attention.head_count_kv", f"a divisor of the {heads} heads")
    return count


def rope_of_type(fields: Fields, kind: str, older: dict[str, object]) -> Fields:
    """config.json's RoPE for one type of layer. `older` has what earlier files state elsewhere."""
    return ROPE_KEYS.screen(Fields(older | dict(fields.section("rope_parameters").section(kind).values), fields.path))


def read_local_rope(settings: Settings, dims: int, context: int) -> Rope:
    fields = settings.fields
    if settings.is_gguf:
        return Rope(dims, fields.positive("rope.freq_base_swa", 10000.0), "halves")
    section = rope_of_type(fields, LOCAL, {"rope_theta": fields.get("rope_local_base_freq")})
    base = settings.store("rope.freq_base_swa", section.positive("rope_theta", 10000.0))
    scaling = scaling_from_json(section, base, dims, context, Reads.NOTHING)
    if scaling != Scaling():
        settings.obstacles.append("llama.cpp does not scale the RoPE of local layers")
    return Rope(dims, base, "halves", scaling)


class Gemma3(Gemma):
    model_types = ["gemma3_text"]
    wrappers = ["gemma3"]
    gguf_name = "gemma3"
    defaults = {
        **{"num_hidden_layers": 26, "hidden_size": 2304, "intermediate_size": 9216, "vocab_size": 262208},
        **{"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256},
        **{"max_position_embeddings": 131072, "sliding_window": 4096, "tie_word_embeddings": True},
    }
    keys = KeyTable(*COMMON_VERDICTS, harmless("attn_logit_softcapping", "neither program applies it to Gemma 3"))
    #: llama.cpp knows the 27B model by its depth, and gives it the scale of heads that are width / heads wide.
    depth_of_27b = 62

    def configure(self, settings: Settings) -> None:
        super().configure(settings)
        self.inner = settings.integer("intermediate_size", "feed_forward_length")
        count = settings.integer("num_key_value_heads", "attention.head_count_kv", self.heads)
        self.kv_heads = read_kv_heads(settings, self.heads, count)
        dim = settings.integer("head_dim", "attention.key_length", self.width // self.heads, most=MAX_HEAD_DIM)
        self.head_dim = settings.integer(None, "attention.value_length", dim, least=dim, most=dim)
        self.scalar = max(self.width // self.heads, 1) if self.depth == self.depth_of_27b else dim
        factor = (self.scalar / settings.positive("query_pre_attn_scalar", None, self.scalar)) ** 0.5
        self.query_factor = settings.positive(None, "attention.query_factor", factor)  # an adapter needs it in GGUF too
        self.read_generation(settings)
        period = [*self.is_local, False].index(False) + 1
        is_periodic = self.is_local == [(number + 1) % period > 0 for number in range(self.depth)]
        settings.store(PATTERN, period if is_periodic else np.array(self.is_local))

    def read_generation(self, settings: Settings) -> None:
        """The settings in which Gemma 2 and 3 differ."""
        fields = settings.fields
        section = None
        if not settings.is_gguf:
            older = {"rope_theta": fields.get("rope_theta", 1e6), **fields.section("rope_scaling").values}
            section = rope_of_type(fields, GLOBAL, older)
        self.rope = read_rope(settings, self.head_dim, "halves", section=section)
        self.local_rope = read_local_rope(settings, self.rope.dims, self.context)
        self.logit_softcap = read_softcap(settings, "final_logit_softcapping")
        self.softcap: float | None = None
        self.qk_norm: float | None = self.eps

    def layer(self, settings: Settings, number: int) -> Layer:
        attention = Attention(
            self.width,
            self.heads,
            self.kv_heads,
            self.head_dim,
            self.local_rope if self.is_local[number] else self.rope,
            self.window_of(number),
            scale=self.scalar**-0.5,
            softcap=self.softcap,
            qk_norm=self.qk_norm,
            biased=self.biased,
        )
        feed_forward = FeedForward(self.width, self.inner, geglu)
        return GemmaLayer(self.width, self.eps, attention, feed_forward, query_factor=self.query_factor)


class Gemma2(Gemma3):
    """In place of Gemma 3's norms of queries and keys it caps attention's logits, and it has one RoPE."""

    model_types = ["gemma2"]
    wrappers = []
    gguf_name = "gemma2"
    defaults = Gemma3.defaults | {"vocab_size": 256000, "max_position_embeddings": 8192}
    defaults |= {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
    unconvertible = (*Gemma3.unconvertible, "output")
    period = 2
    depth_of_27b = 46

    def read_window(self, settings: Settings) -> int:
        return settings.integer("sliding_window", "attention.sliding_window", 4096)

    def read_generation(self, settings: Settings) -> None:
        self.rope = read_rope(settings, self.head_dim, "halves")
        self.local_rope = replace(self.rope, base=settings.positive(None, "rope.freq_base_swa", self.rope.base))
        self.logit_softcap = read_softcap(settings, "final_logit_softcapping", 30.0)
        self.softcap = read_softcap(settings, "attn_logit_softcapping", 50.0)
        self.qk_norm = None
        if not (self.softcap and self.logit_softcap):
            settings.obstacles.append("llama.cpp always caps the logits")
