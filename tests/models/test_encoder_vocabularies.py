"""WordPiece and unigram vocabularies, as text encoders have them."""

import json
import random
import struct

import numpy as np
import pytest
import tokenizers
from test_pre_tokenizers import llama_cpp_ids
from test_tokenizer import build
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from opwright.errors import ModelError
from opwright.models.tokenizers.from_json import tokenizer_from_folder

BERT_SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"]
BERT_PIECES = ["un", "##able", "##a", "##b", "cafe", "café", "Cafe", "a", ",", "$", "#", "中"]
UNIGRAM = {"▁": -2, "a": -3, "b": -3, "c": -3, "ab": -4, "▁a": -3.5, "bc": -2, "▁abc": -9, "f": -5, "i": -5, "é": -5}


def metadata(architecture, **fields):
    typed = {key: np.uint32(value) if key.endswith("_id") else value for key, value in fields.items()}
    return {"general.architecture": architecture} | {f"tokenizer.ggml.{key}": value for key, value in typed.items()}


def wordpiece(**more):
    pieces = [piece[2:] if piece.startswith("##") else "▁" + piece for piece in BERT_PIECES]
    types = np.array([3] * 4 + [1] * len(pieces), np.int32)
    ids = {"unknown_token_id": 1, "bos_token_id": 2, "seperator_token_id": 3, "mask_token_id": 0}
    return metadata("bert", model="bert", tokens=BERT_SPECIAL + pieces, token_type=types, **ids | more)


def character_map(rules):
    """A double-array trie in which the children of each node have 256 units to themselves."""
    prefixes = sorted({key.encode()[:end] for key in rules for end in range(len(key.encode()) + 1)})
    bases = {prefix: 256 * (1 + number) for number, prefix in enumerate(prefixes)}
    units = np.zeros(256 * (1 + len(prefixes)), "<u4")
    units[0] = bases[b""] << 10
    leaves = {key.encode(): value.encode() for key, value in rules.items()}
    replacements = b""
    for prefix in prefixes[1:]:
        node = bases[prefix[:-1]] ^ prefix[-1]
        units[node] = (node ^ bases[prefix]) << 10 | (prefix in leaves) << 8 | prefix[-1]
        if prefix in leaves:
            units[bases[prefix]] = 1 << 31 | len(replacements)
            replacements += leaves[prefix] + b"\0"
    return np.frombuffer(struct.pack("<I", units.nbytes) + units.tobytes() + replacements, np.uint8)


def unigram(**more):
    fields = {
        "tokens": ["<s>", "<pad>", "</s>", "<unk>", "<mask>", *UNIGRAM],
        "token_type": np.array([3, 3, 3, 2, 3] + [1] * len(UNIGRAM), np.int32),
        "scores": np.array([0] * 5 + list(UNIGRAM.values()), np.float32),
        "precompiled_charsmap": character_map({"ﬁ": "fi", "\n": " ", "e": "c", "e\u0301": "é", "\u200b": ""}),
    }
    fields |= {"bos_token_id": 0, "eos_token_id": 2, "seperator_token_id": 2, "unknown_token_id": 3}
    fields |= dict.fromkeys(["add_bos_token", "add_space_prefix", "remove_extra_whitespaces"], True)
    return metadata("nomic-bert-moe", model="t5", **fields | more)


@pytest.mark.parametrize("lowercase", [True, False])
def test_wordpiece_is_the_same_from_both_formats(tmp_path, lowercase):
    tokens = BERT_SPECIAL + BERT_PIECES
    engine = tokenizers.Tokenizer(models.WordPiece({token: number for number, token in enumerate(tokens)}))
    engine.add_special_tokens(BERT_SPECIAL)
    engine.normalizer = normalizers.BertNormalizer(lowercase=lowercase)
    engine.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    engine.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    engine.decoder = decoders.WordPiece()
    engine.save(str(tmp_path / "tokenizer.json"))
    cafes = "cafe cafe" if lowercase else "café Cafe"
    for tokenizer in (
        tokenizer_from_folder(tmp_path),
        build(tmp_path, wordpiece(**{"normalizer.lowercase": lowercase})),
    ):
        found = " ".join(tokens[number] for number in tokenizer.encode("unable,a中ab unx\tcafé Cafe[SEP]##a"))
        assert found == f"[CLS] un ##able , a 中 a ##b [UNK] {cafes} [SEP] # # a [SEP]"
        assert (tokenizer.bos_id, tokenizer.eos_id, tokenizer.pair_separator) == (2, 3, (3,))
        assert tokenizer.decode(tokenizer.encode("unable ab")) == "unable ab"
    settings = {"do_lower_case": not lowercase, "strip_accents": False, "tokenize_chinese_chars": False}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    found = [tokens[number] for number in tokenizer_from_folder(tmp_path).split("Cafe café a中")]
    assert found == ["Cafe" if lowercase else "cafe", "café", "[UNK]"]


def test_unigram_takes_the_likeliest_cut_of_the_normalised_text(tmp_path):
    tokenizer = build(tmp_path, unigram())
    found = [tokenizer.piece(number).decode() for number in tokenizer.encode(" abe\n\nﬁe\u0301 xy\u200bz <mask>")]
    assert found == ["<s>", " a", "bc", " ", "f", "i", "é", " ", "<unk>", "<mask>", "</s>"]
    assert (tokenizer.pair_separator, tokenizer.encode("  ")) == ((2, 2), [0, 2])
    assert 4 not in tokenizer.split_parts(["a<mask>"], {"<mask>"})


def test_a_rule_that_points_outside_its_table_is_refused(tmp_path):
    tokenizer = build(tmp_path, unigram(precompiled_charsmap=character_map({"a": "bc"})[:-1]))
    with pytest.raises(ModelError, match="precompiled_charsmap"):
        tokenizer.encode("a")


UNIGRAM_BITS = [*"abcefx \nﬁ\u0301\u200b", "  ", "<mask>", "</s>"]


@pytest.mark.parametrize(
    ("vocabulary", "bits"),
    [
        (wordpiece(), [*"abA ,$#中x\n\x01\u00a0", "un", "able", "CAFÉ", "[SEP]"]),
        (unigram(), UNIGRAM_BITS),
        (unigram(remove_extra_whitespaces=False, add_space_prefix=False, add_eos_token=False), UNIGRAM_BITS),
        (unigram(remove_extra_whitespaces=False), UNIGRAM_BITS),
    ],
)
def test_the_ids_are_those_of_llama_tokenize(tmp_path, vocabulary, bits):
    text = "".join(random.Random(0).choices(bits, k=3000))
    assert build(tmp_path, vocabulary).encode(text) == llama_cpp_ids(tmp_path / "vocabulary.gguf", text)
