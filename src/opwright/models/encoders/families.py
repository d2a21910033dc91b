"""BERT's relatives. They share one network, and differ in their weights' names and in how they tell positions."""

from typing import Literal, NamedTuple


class LayerNames(NamedTuple):
    #: What comes before each of the others. It takes the layer's number.
    prefix: str
    #: The three matrices, or one that holds them all.
    qkv: tuple[str, ...]
    out: str
    attention_norm: str
    #: One matrix, or the gate and then the matrix that it gates.
    up: tuple[str, ...]
    down: str
    ffn_norm: str


class Family(NamedTuple):
    #: What a model that was saved with a head has before the names of all other weights.
    prefix: str
    layer: LayerNames
    #: A learned table that is added to the tokens, the same from the row after the padding token's id on, or RoPE.
    positions: Literal["learned", "after padding", "rope"]
    #: A sequence classifier's hidden layer, and its output layer.
    classifier: tuple[str, str]
    classifier_activation: str = "tanh"
    tokens: str = "embeddings.word_embeddings.weight"
    position_table: str = "embeddings.position_embeddings.weight"
    #: The embeddings that tell the two texts of a pair apart.
    token_types: str | None = "embeddings.token_type_embeddings.weight"
    norm: str = "embeddings.LayerNorm"
    #: T5's bias of the attention logits, by the distance from the query to the key.
    relative_bias: str | None = None


_BERT_LAYER = LayerNames(
    prefix="encoder.layer.{}.",
    qkv=("attention.self.query", "attention.self.key", "attention.self.value"),
    out="attention.output.dense",
    attention_norm="attention.output.LayerNorm",
    up=("intermediate.dense",),
    down="output.dense",
    ffn_norm="output.LayerNorm",
)
_MPNET_LAYER = _BERT_LAYER._replace(
    qkv=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
    out="attention.attn.o",
    attention_norm="attention.LayerNorm",
)
_DISTILBERT_LAYER = LayerNames(
    prefix="transformer.layer.{}.",
    qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
    out="attention.out_lin",
    attention_norm="sa_layer_norm",
    up=("ffn.lin1",),
    down="ffn.lin2",
    ffn_norm="output_layer_norm",
)
_NOMIC_LAYER = LayerNames(
    prefix="encoder.layers.{}.",
    qkv=("attn.Wqkv",),
    out="attn.out_proj",
    attention_norm="norm1",
    up=("mlp.fc12", "mlp.fc11"),
    down="mlp.fc2",
    ffn_norm="norm2",
)
_GGUF_LAYER = LayerNames(
    prefix="blk.{}.",
    qkv=("attn_q", "attn_k", "attn_v"),
    out="attn_output",
    attention_norm="attn_output_norm",
    up=("ffn_up",),
    down="ffn_down",
    ffn_norm="layer_output_norm",
)
#: A GGUF file of either architecture may have this in the place of the three matrices.
GGUF_FUSED_QKV = "attn_qkv"

_ROBERTA = Family("roberta.", _BERT_LAYER, "after padding", ("classifier.dense", "classifier.out_proj"))
#: By the `model_type` in config.json.
FAMILIES = {
    "bert": Family("bert.", _BERT_LAYER, "learned", ("pooler.dense", "classifier")),
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "camembert": _ROBERTA,
    "mpnet": _ROBERTA._replace(
        prefix="mpnet.", layer=_MPNET_LAYER, token_types=None, relative_bias="encoder.relative_attention_bias.weight"
    ),
    "distilbert": Family(
        "distilbert.", _DISTILBERT_LAYER, "learned", ("pre_classifier", "classifier"), "relu", token_types=None
    ),
    "nomic_bert": Family("nomic_bert.", _NOMIC_LAYER, "rope", ("pooler.dense", "classifier"), norm="emb_ln"),
}

_GGUF_BERT = Family(
    prefix="",
    layer=_GGUF_LAYER,
    positions="learned",
    classifier=("cls", "cls.output"),
    tokens="token_embd.weight",
    position_table="position_embd.weight",
    token_types="token_types.weight",
    norm="token_embd_norm",
)
#: By `general.architecture`. RoBERTa and DistilBERT are stored as "bert".
GGUF_FAMILIES = {
    "bert": _GGUF_BERT,
    "nomic-bert": _GGUF_BERT._replace(layer=_GGUF_LAYER._replace(up=("ffn_gate", "ffn_up")), positions="rope"),
}

#: The language models that are also published as encoders, by their name in both formats.
DECODERS = ("qwen3",)
