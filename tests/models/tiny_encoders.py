"""Small random text encoders, saved by transformers and sentence-transformers."""

import json
import string

import numpy as np
import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
st = pytest.importorskip("sentence_transformers")

WIDTH = 32
LIMIT = 40
TEXTS = ["The cat sat", "", "a", "Héllo, wörld! 中文", "on the mat " * 30, "  two  spaces\n", "the dog ran to the cat"]
QUERY = "where is the cat"
WORDS = ["the", "cat", "sat", "on", "mat", "dog"]
_SIZES = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
_ROBERTA = _SIZES | {"max_position_embeddings": LIMIT + 2, "type_vocab_size": 1, "pad_token_id": 1}
CONFIGS = {
    "bert": _SIZES | {"max_position_embeddings": LIMIT},
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "camembert": _ROBERTA,
    "mpnet": _ROBERTA,
    "distilbert": {"dim": WIDTH, "n_layers": 2, "n_heads": 2, "hidden_dim": 64, "max_position_embeddings": LIMIT},
    "nomic_bert": _SIZES | {"max_position_embeddings": LIMIT},
    "qwen3": _SIZES | {"max_position_embeddings": 4 * LIMIT, "num_key_value_heads": 1, "head_dim": 32},
}
RERANK_TEMPLATE = (
    "<|im_start|>{{ messages | selectattr('role', 'eq', 'system') | map(attribute='content') | first | default('') }}"
    "\nQ: {{ messages[-2].content }}\nD: {{ messages[-1].content }}<|im_end|>\n<|im_start|>A:"
)


def _wordpiece():
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    pieces = [*special, *WORDS, *string.ascii_lowercase, *(f"##{letter}" for letter in string.ascii_lowercase), *",!"]
    return transformers.BertTokenizer({piece: number for number, piece in enumerate(pieces)})


def _unigram():
    pieces = [(token, 0.0) for token in ("<s>", "<pad>", "</s>", "<unk>")]
    pieces += [(f"▁{word}", -3.0) for word in WORDS] + [(letter, -4.0) for letter in f"▁{string.ascii_letters},!é"]
    engine = tokenizers.Tokenizer(models.Unigram(pieces, unk_id=3))
    engine.normalizer = normalizers.NFKC()
    engine.pre_tokenizer = pre_tokenizers.Metaspace()
    engine.decoder = decoders.Metaspace()
    return _with_robertas_tokens(engine)


def _bytes(special):
    merges = [("a", "t"), ("t", "h"), ("n", "o"), ("y", "e"), ("ye", "s")]
    pieces = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    engine = tokenizers.Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, merges))
    engine.add_special_tokens(special)
    engine.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    engine.decoder = decoders.ByteLevel()
    return engine


def _with_robertas_tokens(engine):
    engine.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0), add_prefix_space=False)
    names = {"bos_token": "<s>", "eos_token": "</s>", "sep_token": "</s>", "pad_token": "<pad>", "unk_token": "<unk>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=engine, model_max_length=LIMIT, **names)


def _qwen(adds_end):
    end = "<|endoftext|>"
    engine = _bytes([end, "<|im_start|>", "<|im_end|>"])
    if adds_end:
        engine.post_processor = processors.TemplateProcessing(f"$A {end}", f"$A $B {end}", [(end, 0)])
    template = None if adds_end else RERANK_TEMPLATE
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=engine, eos_token=end, pad_token=end, chat_template=template
    )


def _tokenizer(family, head):
    if family == "qwen3":
        return _qwen(adds_end=not head)
    if family == "roberta":
        return _with_robertas_tokens(_bytes(["<s>", "<pad>", "</s>", "<unk>"]))
    return _unigram() if family in ("xlm-roberta", "camembert", "mpnet") else _wordpiece()


def write_encoder(folder, family, head="", tokenizer=None, **settings):
    """As transformers saves it. `head` ends the name of its class, such as "ForSequenceClassification"."""
    tokenizer = tokenizer or _tokenizer(family, head)
    config = transformers.AutoConfig.for_model(family, vocab_size=len(tokenizer), **CONFIGS[family] | settings)
    model = getattr(transformers, f"AutoModel{head}").from_config(config)
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        is_gain = weight.ndim == 1 and name.endswith("weight")
        weight.data = torch.randn(weight.shape, generator=generator) * 0.2 + is_gain
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def write_modules(folder, family, *modules, **options):
    """As sentence-transformers saves it, with these modules after the transformer."""
    base = write_encoder(folder / "base", family)
    transformer = st.sentence_transformer.modules.Transformer(str(base))
    model = st.SentenceTransformer(modules=[transformer, *modules], device="cpu", **options)
    model.save(str(folder), create_model_card=False)
    return folder


def embeddings(folder, texts=TEXTS, **options):
    """One at a time, so that no padding has a part in the reference."""
    return st.SentenceTransformer(str(folder), device="cpu").encode(texts, batch_size=1, **options)


def scores(folder, query=QUERY, documents=TEXTS, **options):
    model = st.CrossEncoder(str(folder), device="cpu")
    return model.predict([(query, document) for document in documents], batch_size=1, **options)


def edit(path, **changes):
    values = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
    path.write_text(json.dumps(values | changes), encoding="utf-8")


def assert_close(found, expected, bound=1e-4):
    assert (found.dtype, found.shape) == (np.float32, expected.shape)
    assert np.abs(found - expected).max() <= bound
