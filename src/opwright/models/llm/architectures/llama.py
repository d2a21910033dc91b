"""Llama 2 and 3, and Mistral. Most other architectures are this one with a few methods overridden."""

from opwright.models.formats.fields import Fields
from opwright.models.llm.architecture import Architecture
from opwright.models.llm.blocks.attention import Attention
from opwright.models.llm.blocks.feed_forward import FeedForward
from opwright.models.llm.blocks.layer import Layer, PerToken
from opwright.models.llm.blocks.rope import Rope, read_rope
from opwright.models.llm.rope_scaling import Reads
from opwright.models.llm.settings import Settings

MAX_HEAD_DIM = 4096
_LAYER_TYPES = {"attention", "full_attention", "sliding_attention"}


class Llama(Architecture):
    model_types = ["llama"]
    wrappers = ["idefics3", "smolvlm"]
    gguf_name = "llama"
    defaults = {"max_position_embeddings": 2048}
    #: Whether conversion to GGUF reorders the rows of q and k. See `Attention`.
    interleaved = True
    #: What llama.cpp reads of RoPE's scaling.
    rope_reads = Reads.FACTORS

    def configure(self, settings: Settings) -> None:
        self.heads = settings.integer("num_attention_heads", "attention.head_count")
        self.kv_heads = settings.integer("num_key_value_heads", "attention.head_count_kv", self.heads)
        if self.heads % self.kv_heads:
            settings.refuse("num_key_value_heads", "attention.head_count_kv", f"a divisor of the {self.heads} heads")
        dim = settings.integer("head_dim", "attention.key_length", self.width // self.heads, most=MAX_HEAD_DIM)
        if settings.integer(None, "attention.value_length", dim) != dim:
            settings.fields.refuse("attention.value_length", f"the keys' length, {dim}")
        self.head_dim = dim
        self.rope = self.read_rope(settings)
        self.long_from = self.rope.scaling.long_from
        if (yarn := self.rope.scaling.yarn) and not settings.is_gguf:
            # Qwen's instructions add YaRN to the file and leave max_position_embeddings as it was.
            reach = min(int(yarn.factor * yarn.original_context), 2**31 - 1)
            self.context = settings.store("context_length", max(self.context, reach))
        self.windows = [size if size and size < self.context else None for size in self.read_windows(settings)]
        self.store_windows(settings)

    def read_rope(self, settings: Settings) -> Rope:
        return read_rope(settings, self.head_dim, "pairs" if self.interleaved else "halves", self.rope_reads)

    def read_windows(self, settings: Settings) -> list[int]:
        """Each layer's sliding window, or 0."""
        if settings.is_gguf:
            return [settings.fields.integer("attention.sliding_window", 0, least=0)] * self.depth
        window, first = self.json_window(settings.fields)
        if "layer_types" not in settings.fields:
            return [window * (number >= first) for number in range(self.depth)]
        kinds = settings.fields.texts("layer_types")
        if len(kinds) != self.depth or not set(kinds) <= _LAYER_TYPES:
            expected = f"a list of {self.depth} entries, each 'full_attention' or 'sliding_attention'"
            settings.fields.refuse("layer_types", expected)
        return [window * (kind == "sliding_attention") for kind in kinds]

    def json_window(self, fields: Fields) -> tuple[int, int]:
        """The window's size or 0, and the first layer that has it unless `layer_types` says otherwise."""
        return 0, 0

    def store_windows(self, settings: Settings) -> None:
        """GGUF cannot say which layers have a window. A context that fits in the window makes that irrelevant."""
        if window := min(filter(None, self.windows), default=None):
            settings.store("attention.sliding_window" if all(self.windows) else "context_length", window)

    def layer(self, settings: Settings, number: int) -> Layer:
        return Layer(self.width, self.eps, self.attention(settings, number), self.feed_forward(settings, number))

    def attention(self, settings: Settings, number: int) -> Attention:
        return Attention(
            self.width,
            self.heads,
            self.kv_heads,
            self.head_dim,
            self.rope,
            self.windows[number],
            biased=self.attention_biases(settings),
            interleaved=self.interleaved,
        )

    def feed_forward(self, settings: Settings, number: int) -> PerToken:
        inner = settings.integer("intermediate_size", "feed_forward_length")
        return FeedForward(self.width, inner, biased=self.has_mlp_bias(settings))

    def attention_biases(self, settings: Settings) -> str:
        return "qkvo" if settings.flag("attention_bias", None, False) else ""

    def has_mlp_bias(self, settings: Settings) -> bool:
        return settings.flag("mlp_bias", None, False)


class Mistral(Llama):
    """It has a window and no biases. GGUF stores it as Llama."""

    model_types = ["mistral", "ministral"]
    wrappers = ["mistral3"]
    defaults = {"max_position_embeddings": 131072, "sliding_window": 4096}

    @classmethod
    def claims(cls, fields: Fields) -> bool:
        return cls.gguf_name != Llama.gguf_name

    def json_window(self, fields: Fields) -> tuple[int, int]:
        return fields.integer("sliding_window", 0, least=0), 0

    def attention_biases(self, settings: Settings) -> str:
        return ""

    def has_mlp_bias(self, settings: Settings) -> bool:
        return False
