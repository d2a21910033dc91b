"""A small vocabulary in the form of each family's gives the same ids from its folder, its GGUF twin and llama.cpp."""

import json
from typing import NamedTuple

import pytest
import tokenizers
from families import TEXT
from test_pre_tokenizers import llama_cpp_ids
from test_tokenizer import build
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, trainers
from vocabularies import write_vocabulary

from opwright.models.tokenizers.from_json import tokenizer_from_folder
from opwright.models.tokenizers.to_gguf import vocabulary_metadata

SAMPLE = TEXT + "\n\n\n    camelCase's ./x\n/ cafe\u0301 <b>  12345"
ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LEAD = r"[^\r\n\p{L}\p{N}]?"
UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
CASED = f"(?:{LEAD}{UPPER}*{LOWER}+|{LEAD}{UPPER}+{LOWER}*)"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
CL100K = rf"{ENDINGS}|{LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{SPACES}"
O200K = rf"{CASED}{ENDINGS}?|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}"
TEKKEN = rf"{CASED}|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}"
QWEN35 = rf"{ENDINGS}|{LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{SPACES}"
GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
DEEPSEEK = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    rf"[!-/:-@\[-`{{-~][A-Za-z]+|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+| ?[\p{{P}}\p{{S}}]+[\r\n]*|{SPACES}",
)
GEMMA4 = '<|turn> <|channel> <channel|> <|tool_call> <tool_call|> <tool_response|> <|"|>'


class Family(NamedTuple):
    #: The pre-tokenizer in GGUF, or the kind of vocabulary if it has none.
    name: str
    #: The special tokens that end a generation, of which the files declare only the first, and the other ones.
    ends: str
    others: str
    patterns: tuple = ()
    ignore_merges: bool = False
    #: Added tokens that are not special.
    plain: tuple = ()


FAMILIES = {
    "qwen3_5": Family("qwen35", "<|im_end|> <|endoftext|>", "<|im_start|>", (QWEN35,), plain=("<think>",)),
    "gpt_oss": Family("gpt-4o", "<|return|> <|call|> <|endoftext|>", "<|end|> <|channel|>", (O200K,), True),
    "phi4": Family("dbrx", "<|im_end|> <|endoftext|>", "<|im_sep|>", (CL100K,)),
    "phi4_mini": Family("gpt-4o", "<|endoftext|> <|end|>", "<|user|>", (O200K,)),
    "granite": Family("smollm", "<|end_of_text|>", "<|end_of_role|>", (r"\p{N}", GPT2)),
    "smolvlm": Family("smollm", "<end_of_utterance> <|im_end|>", "<image>", (r"\p{N}", GPT2)),
    "smollm3": Family("llama-bpe", "<|im_end|> <|end_of_text|>", "<|im_start|>", (CL100K,), True),
    "mistral3": Family("tekken", "</s>", "[INST] [TOOL_CALLS]", (TEKKEN,), True),
    "deepseek_v3": Family(
        "deepseek-v3", "<\uff5cend▁of▁sentence\uff5c>", "", DEEPSEEK, plain=("<\uff5ctool▁sep\uff5c>",)
    ),
    "mixtral": Family("llama", "</s>", "<unk> <s>"),
    "phi3": Family("llama", "<|endoftext|> <|end|> </s>", "<unk> <s> <|user|>"),
    "gemma3": Family("llama", "<eos> <end_of_turn>", "<unk> <bos>", plain=("\n", "\n\n", "▁▁", "▁▁▁▁", "<b>", "</s>")),
    "gemma4": Family("gemma4", "<eos> <turn|> <|tool_response>", f"<unk> <bos> {GEMMA4}"),
}


def byte_level(family):
    engine = tokenizers.Tokenizer(models.BPE(ignore_merges=family.ignore_merges))
    engine.pre_tokenizer = to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    # Merges are learnt across words, so that a wrong cut shows in the ids.
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    engine.train_from_iterator(
        [SAMPLE], trainers.BpeTrainer(vocab_size=500, initial_alphabet=alphabet, show_progress=False)
    )
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in family.patterns]
    engine.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    engine.decoder = decoders.ByteLevel()
    return engine


def sentencepiece(adds_space):
    merges = [("\n", "\n"), ("▁", "▁"), ("▁▁", "▁▁"), ("h", "e"), ("▁", "t"), ("▁t", "he"), ("</", "s>")]
    tokens = [*(f"<0x{byte:02X}>" for byte in range(256)), *"\n▁het", "</", "s>", *map("".join, merges), "<unk>"]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    engine = tokenizers.Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    engine.normalizer = normalizers.Sequence([normalizers.Prepend("▁")] * adds_space + [normalizers.Replace(" ", "▁")])
    engine.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    return engine


def write_folder(folder, model_type):
    family = FAMILIES[model_type]
    is_gemma = model_type.startswith("gemma")
    engine = byte_level(family) if family.patterns else sentencepiece(adds_space=not is_gemma)
    for token in f"{family.ends} {family.others}".split():
        absorbs = model_type == "phi3" and token not in ("<unk>", "<s>", "<|endoftext|>")
        engine.add_special_tokens([AddedToken(token, rstrip=absorbs, normalized=False)])
    engine.add_tokens([AddedToken(token, normalized=False) for token in family.plain])
    engine.save(str(folder / "tokenizer.json"))
    settings = {"eos_token": family.ends.split()[0]}
    if is_gemma:
        settings |= {"bos_token": "<bos>", "add_bos_token": True}
    elif not family.patterns:
        settings |= {"tokenizer_class": "LlamaTokenizer", "legacy": False}  # which transformers ignores for these
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    return family


@pytest.mark.parametrize("model_type", FAMILIES)
def test_a_familys_vocabulary_survives_converting(tmp_path, model_type):
    family = write_folder(tmp_path, model_type)
    original = tokenizer_from_folder(tmp_path)
    metadata = vocabulary_metadata(tmp_path, original, original.size + 3)
    assert metadata.get("tokenizer.ggml.pre", metadata["tokenizer.ggml.model"]) == family.name
    twin = build(tmp_path, metadata | {"general.architecture": "llama"})
    text = SAMPLE + "".join(f"{token}\n the" for token in original.added if "▁▁" not in token)
    for tokenizer in (original, twin):
        assert {tokenizer.piece(number).decode() for number in tokenizer.end_ids} == set(family.ends.split())
        assert tokenizer.decode(tokenizer.encode(SAMPLE)) == SAMPLE
    assert original.encode(text) == twin.encode(text)
    assert twin.encode(text) == llama_cpp_ids(tmp_path / "vocabulary.gguf", text)


def test_gemma4_always_has_its_bos_and_spells_html_as_text(tmp_path):
    write_folder(tmp_path, "gemma4")
    original = tokenizer_from_folder(tmp_path)
    twin = build(
        tmp_path, vocabulary_metadata(tmp_path, original, original.size) | {"tokenizer.ggml.add_bos_token": False}
    )
    assert twin.encode("</s>") == original.encode("</s>") and "</s>" not in twin.added


def test_a_multimodal_models_text_settings(tmp_path):
    config = write_vocabulary(tmp_path, "qwen2") / "config.json"
    (tmp_path / "added_tokens.json").write_text('{"<new>": 420}')
    config.write_text('{"text_config": {"eos_token_id": 7, "vocab_size": 420}}')
    tokenizer = tokenizer_from_folder(tmp_path)
    assert (tokenizer.end_ids, tokenizer.size) == ({2, 7}, 420)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 8}')
    assert tokenizer_from_folder(tmp_path).end_ids == {2, 8}
