"""The shape of a BERT-like network, from config.json or from a GGUF file's metadata."""

from dataclasses import dataclass

from opwright.models.encoders.activations import ACTIVATIONS, Activation, read_activation
from opwright.models.encoders.families import FAMILIES, GGUF_FAMILIES, GGUF_FUSED_QKV, Family
from opwright.models.encoders.keys import CONFIG_KEYS, GGUF_KEYS
from opwright.models.formats.fields import Fields
from opwright.models.formats.gguf import GGUF


@dataclass(frozen=True)
class BertConfig:
    family: Family
    layers: int
    width: int
    heads: int
    head_dim: int
    ffn: int
    activation: Activation
    classifier_activation: Activation
    eps: float
    vocabulary: int
    #: 0 for a model with no such embeddings.
    token_types: int
    #: The rows of the position table, or with RoPE the length that the model was trained on.
    positions: int
    #: Set where positions start after it, as RoBERTa's do.
    padding_id: int | None = None
    rope_base: float | None = None
    #: The factor of dynamic NTK scaling, which raises RoPE's base for a text that is longer than `positions`.
    ntk_factor: float | None = None

    @property
    def context(self) -> int:
        """The most tokens that have a position."""
        return self.positions if self.padding_id is None else self.positions - self.padding_id - 1


def config_from_json(fields: Fields) -> BertConfig:
    fields = CONFIG_KEYS.screen(fields)
    family = FAMILIES[fields.text("model_type")]

    def stated(*keys: str) -> str:
        """Some families have names of their own for a setting."""
        return next((key for key in keys if key in fields), keys[0])

    has_rope = family.positions == "rope"
    width = fields.integer(stated("hidden_size", "dim", "n_embd"), 768)
    heads_key = stated("num_attention_heads", "n_heads", "n_head")
    heads = fields.integer(heads_key, 12)
    if width % heads:
        fields.refuse(heads_key, f"a divisor of the width, {width}")
    positions = fields.integer(stated("max_position_embeddings", "max_trained_positions"), 2048 if has_rope else 512)
    rope_base, ntk_factor = _rope(fields) if has_rope else (None, None)
    if family.relative_bias and fields.integer("relative_attention_num_buckets", 32) != 32:
        fields.refuse("relative_attention_num_buckets", "32, which is all that transformers uses")
    after_padding = family.positions == "after padding"
    activation_key = stated("hidden_act", "activation", "activation_function")
    return BertConfig(
        family=family,
        layers=fields.integer(stated("num_hidden_layers", "n_layers", "n_layer"), 12),
        width=width,
        heads=heads,
        head_dim=fields.integer("head_dim", width // heads) if has_rope else width // heads,
        ffn=fields.integer(stated("intermediate_size", "hidden_dim", "n_inner"), 3072),
        activation=read_activation(fields, activation_key, "silu" if has_rope else "gelu"),
        classifier_activation=ACTIVATIONS[family.classifier_activation],
        eps=fields.positive(stated("layer_norm_eps", "layer_norm_epsilon"), 1e-12),
        vocabulary=fields.integer("vocab_size"),
        token_types=fields.integer("type_vocab_size", 2, least=0) if family.token_types else 0,
        positions=positions,
        padding_id=fields.integer("pad_token_id", 1, least=0, most=positions - 2) if after_padding else None,
        rope_base=rope_base,
        ntk_factor=ntk_factor,
    )


def _rope(fields: Fields) -> tuple[float, float | None]:
    """The base, and the factor of dynamic NTK scaling."""
    rope = fields.section("rope_scaling" if "rope_scaling" in fields else "rope_parameters")
    older_base = fields.positive("rope_theta" if "rope_theta" in fields else "rotary_emb_base", 1000)
    base = rope.positive("rope_theta", older_base)
    kind_key = "type" if "type" in rope else "rope_type"
    if rope.text(kind_key, "default") not in ("default", "dynamic"):
        rope.refuse(kind_key, "'default' or 'dynamic'")
    if rope.get(kind_key) == "dynamic":
        return base, rope.positive("factor")
    is_scaled = not rope.values and "rotary_scaling_factor" in fields
    return base, fields.positive("rotary_scaling_factor") if is_scaled else None


def config_from_gguf(file: GGUF, architecture: str) -> BertConfig:
    fields = GGUF_KEYS.screen(Fields(file.metadata, file.path, f"{architecture}."))
    family = GGUF_FAMILIES[architecture]
    if f"blk.0.{GGUF_FUSED_QKV}.weight" in file.tensors:
        family = family._replace(layer=family.layer._replace(qkv=(GGUF_FUSED_QKV,)))
    has_rope = family.positions == "rope"
    width = fields.integer("embedding_length")
    heads = fields.integer("attention.head_count")
    head_dim = fields.integer("attention.key_length", width // heads)
    for key, value in (("attention.head_count_kv", heads), ("rope.dimension_count", head_dim)):
        if fields.integer(key, value) != value:
            fields.refuse(key, str(value))
    rows = {name: tensor.rows for name, tensor in file.tensors.items()}
    return BertConfig(
        family=family,
        layers=fields.integer("block_count"),
        width=width,
        heads=heads,
        head_dim=head_dim,
        ffn=fields.integer("feed_forward_length"),
        # The file does not say. llama.cpp takes GELU's tanh form, and the models were trained with the exact one.
        activation=ACTIVATIONS["silu" if has_rope else "gelu"],
        classifier_activation=read_activation(fields, "classifier.activation", family.classifier_activation),
        eps=fields.positive("attention.layer_norm_epsilon"),
        vocabulary=rows.get(family.tokens, 0),
        token_types=rows.get(family.token_types or "", 0),
        positions=fields.integer("context_length"),
        rope_base=fields.positive("rope.freq_base", 10000) if has_rope else None,
    )
