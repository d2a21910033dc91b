"""A small random model of each family, with a trained vocabulary of that family's kind."""

import json

from tiny import LLAMA3, TEMPLATE, YARN, write_model
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

TEXT = json.__doc__[:1500] + " It's 1234567 naïve 中文 🌍\n\n  HTTPServer"
_SPECIAL = ["<unk>", "<s>", "</s>", "<|stop|>"]
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LINEAR = {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}
#: The vocabulary's name in GGUF, or None for SentencePiece, and the settings.
FAMILIES = {
    "llama 2": (None, {"num_key_value_heads": 4, "rope_parameters": _LINEAR, "attention_bias": True}),
    "llama 3": ("llama-bpe", {"rope_parameters": LLAMA3, "tie_word_embeddings": True}),
    "mistral": (None, {"model_type": "mistral", "head_dim": 32, "sliding_window": 256}),
    "qwen2": ("qwen2", {"model_type": "qwen2", "rope_parameters": YARN}),
    "qwen3": ("qwen2", {"model_type": "qwen3", "head_dim": 32, "num_key_value_heads": 1}),
}


def _sentencepiece():
    engine = Tokenizer(models.BPE())
    engine.pre_tokenizer = pre_tokenizers.Metaspace()
    reserved = _SPECIAL + [f"<0x{byte:02X}>" for byte in range(256)]
    engine.train_from_iterator([TEXT[:1500]], _trainer(reserved))
    trained = json.loads(engine.to_str())["model"]
    merges = [tuple(merge) for merge in trained["merges"]]
    engine = Tokenizer(models.BPE(trained["vocab"], merges, unk_token="<unk>", byte_fallback=True))
    engine.add_special_tokens(_SPECIAL)
    engine.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    engine.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    return engine


def _byte_level(scheme):
    engine = Tokenizer(models.BPE(ignore_merges=scheme == "llama-bpe"))
    words = Regex(_WORDS.replace("DIGITS", r"\p{N}{1,3}" if scheme == "llama-bpe" else r"\p{N}"))
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    engine.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(words, "isolated"), to_bytes])
    engine.decoder = decoders.ByteLevel()
    engine.train_from_iterator([TEXT], _trainer(_SPECIAL, initial_alphabet=pre_tokenizers.ByteLevel.alphabet()))
    return engine


def _trainer(reserved, **options):
    return trainers.BpeTrainer(vocab_size=420, special_tokens=reserved, show_progress=False, **options)


def write_family(folder, name, **more):
    scheme, changes = FAMILIES[name]
    write_model(folder, **(changes | {"vocab_size": 448, "eos_token_id": [2, 3]} | more))
    return write_vocabulary(folder, scheme)


def write_vocabulary(folder, scheme):
    engine = _byte_level(scheme) if scheme else _sentencepiece()
    if scheme != "qwen2":
        engine.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    engine.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "</s>", "chat_template": TEMPLATE}))
    return folder
