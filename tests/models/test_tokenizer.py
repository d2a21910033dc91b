"""The literal ids here were measured with llama.cpp's llama-tokenize on the same vocabularies."""

import json

import numpy as np
import pytest
import tokenizers
from tokenizers import decoders, normalizers, processors

from opwright.errors import ArgumentError, ArgumentTypeError, ModelError, OutOfRangeError
from opwright.models.formats.gguf import read_gguf
from opwright.models.formats.gguf_writer import write_gguf
from opwright.models.tokenizers.from_gguf import tokenizer_from_gguf
from opwright.models.tokenizers.from_json import tokenizer_from_folder

UNICODE = "空は青い 🌍👍🏽 cafe\u0301 ٣½\u00a0\u3000x\u2028"
# fmt: off
SMOLLM_IDS = {
    UNICODE: [178, 119, 135, 7365, 124, 45834, 236, 41679, 15107, 230, 231, 10813, 235, 231, 10813, 233, 138,
        1020, 4565, 151, 219, 216, 164, 113, 16738, 15442, 12109, 218, 104, 321, 118],
    "in\x04g th\x13e \x1d\x00": [254, 87, 295, 85, 216, 190],  # the vocabulary lacks some control bytes
    "<|im_start|>user\n hi <|im_end|><|im_end": [1, 4093, 198, 15876, 216, 2, 44, 108, 306, 79, 486],
    "": [],
}
CUT_DIFFERENTLY = "They'RE 20245 iPhone(s).\n/x  \n\n  7+=a\t's"
SCHEME_IDS = {
    "smollm": [4948, 23, 3256, 216, 34, 32, 34, 36, 37, 22339, 24, 99, 595, 198, 31, 104, 256, 39892, 39, 32657,
        81, 197, 506],
    "gpt-2": [4948, 23, 3256, 216, 34, 32, 34, 36, 37, 22339, 24, 99, 595, 198, 31, 104, 256, 8866, 216, 39,
        32657, 81, 197, 506],
    "default": [4948, 23, 3256, 216, 34, 32, 34, 36, 37, 22339, 24, 99, 595, 198, 31, 104, 256, 8866, 216, 39,
        32657, 81, 197, 23, 99],
    "llama-bpe": [1, 4948, 23, 3256, 216, 34, 32, 34, 36, 37, 22339, 24, 99, 595, 198, 31, 104, 256, 1116, 216, 216,
        39, 32657, 81, 197, 506],
    "qwen2": [4948, 23, 3256, 216, 34, 32, 34, 36, 37, 22339, 24, 99, 595, 198, 31, 104, 256, 1116, 216, 216, 39,
        32657, 81, 197, 506],
    "tekken": [1, 4948, 23, 3256, 216, 34, 32, 34, 36, 37, 2056, 17739, 24, 99, 595, 198, 31, 104, 256, 1116, 216,
        216, 39, 32657, 81, 197, 506],
}
SENTENCEPIECE_IDS = {
    "the then": [1, 268, 266, 262, 269],
    "a      the   ": [1, 259, 260, 270, 259, 268, 271],  # merges of equal score
    "é</s>the<s> he\n": [1, 259, 198, 172, 2, 268, 1, 272, 265, 13],
}
# fmt: on
PIECES = {"▁": -9, "a": -9, "t": -9, "h": -9, "e": -9, "n": -9, "he": -1, "▁t": -2, "th": -3, "▁the": -4, "en": -0.5}
PIECES |= {"▁▁▁▁": -20, "▁▁▁": -20, "▁▁": -20}
TOKENS = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *PIECES]
SENTENCEPIECE = {
    "general.architecture": "llama",
    "tokenizer.ggml.model": "llama",
    "tokenizer.ggml.tokens": TOKENS,
    "tokenizer.ggml.scores": [0.0] * 259 + list(PIECES.values()),
    "tokenizer.ggml.token_type": [2, 3, 3] + [6] * 256 + [1] * len(PIECES),
}


def build(folder, metadata):
    write_gguf(folder / "vocabulary.gguf", metadata, [])
    return tokenizer_from_gguf(read_gguf(folder / "vocabulary.gguf"))


@pytest.fixture(scope="module")
def from_gguf(tmp_path_factory, smol_vocabulary):
    return build(tmp_path_factory.mktemp("gguf"), smol_vocabulary)


@pytest.mark.parametrize("text", SMOLLM_IDS, ids=ascii)
def test_smollm2_ids(from_gguf, text):
    assert from_gguf.encode(text) == SMOLLM_IDS[text]


@pytest.mark.parametrize("scheme", SCHEME_IDS)
def test_pre_tokenizers(tmp_path, smol_vocabulary, scheme):
    assert (
        build(tmp_path, smol_vocabulary | {"tokenizer.ggml.pre": scheme}).encode(CUT_DIFFERENTLY) == SCHEME_IDS[scheme]
    )


@pytest.mark.parametrize("text", SENTENCEPIECE_IDS, ids=ascii)
def test_sentencepiece_ids(tmp_path, text):
    assert build(tmp_path, SENTENCEPIECE).encode(text) == SENTENCEPIECE_IDS[text]


def test_both_sources_agree(smol, from_gguf):
    text = json.__doc__ + UNICODE + "<|im_end|>"
    ids = from_gguf.encode(text)
    assert smol.tokenizer.encode(text) == ids
    for tokenizer in (smol.tokenizer, from_gguf):
        assert tokenizer.decode(np.array(ids), show_special=True) == text
        assert tokenizer.decode(ids) == text.removesuffix("<|im_end|>")
        assert (tokenizer.size, tokenizer.bos_id, tokenizer.eos_id, tokenizer.adds_bos) == (49152, 1, 2, False)
    assert smol.tokenizer.end_ids == from_gguf.end_ids == {0, 2, 4}  # <|endoftext|>, <|im_end|> and <reponame>


def test_a_stream_never_gives_half_a_character(from_gguf):
    stream, ids = from_gguf.stream(), from_gguf.encode(UNICODE)
    chunks = [stream.push(token) for token in ids]
    assert "" in chunks
    assert "".join(chunks) == UNICODE
    assert stream.finish() == ""
    assert (stream.push(from_gguf.encode("🌍")[0]), stream.finish()) == ("", "\ufffd")


def sentencepiece_folder(folder):
    merges = [("h", "e"), ("▁", "t"), ("▁t", "he")]
    engine = tokenizers.Tokenizer(
        tokenizers.models.BPE({t: n for n, t in enumerate(TOKENS)}, merges, byte_fallback=True)
    )
    engine.add_special_tokens(TOKENS[:3])
    engine.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    engine.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    engine.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    engine.enable_truncation(2)
    engine.save(str(folder / "tokenizer.json"))
    settings = {"eos_token": {"content": "</s>"}, "chat_template": [{"name": "default", "template": "T"}]}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "generation_config.json").write_text('{"eos_token_id": [2, 7]}')
    return tokenizer_from_folder(folder)


def test_sentencepiece_bos_and_leading_space(tmp_path):
    from_json = sentencepiece_folder(tmp_path)
    assert (from_json.end_ids, from_json.chat_template) == ({2, 7}, "T")
    for tokenizer in (from_json, build(tmp_path, SENTENCEPIECE)):
        the = TOKENS.index("▁the")
        assert (tokenizer.encode("the the"), tokenizer.encode("the", add_special=False)) == ([1, the, the], [the])
        assert tokenizer.decode(tokenizer.encode(" the 🌍")) == " the 🌍"
        assert (tokenizer.stream().push(the), tokenizer.stream(continues=True).push(the)) == ("the", " the")


def test_bad_arguments(from_gguf):
    with pytest.raises(ArgumentTypeError, match="bytes"):
        from_gguf.encode(b"a")
    with pytest.raises(ArgumentError, match="index 1"):
        from_gguf.encode("a\udcff")
    with pytest.raises(OutOfRangeError, match="-1"):
        from_gguf.decode([-1])
    assert from_gguf.decode([from_gguf.size]) == ""


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": "rwkv"}, "model is 'rwkv'"),
        ({"model": "t5", "unknown_token_id": 999}, "unknown_token_id is 999"),
        ({"model": "t5", "precompiled_charsmap": "abc"}, "precompiled_charsmap is 'abc'"),
        ({"model": "t5", "precompiled_charsmap": np.full(9, 200, np.uint8)}, "damaged"),
        ({"model": "gpt2", "pre": "novel"}, "pre is 'novel'"),
        ({"model": "gpt2", "metaspace.prepend_scheme": "always"}, "prepend_scheme is 'always'"),
        ({"model": "gpt2"}, "merges is missing"),
        ({"tokens": [1, 2]}, "list of strings"),
        ({"scores": [0.0]}, "scores is"),
    ],
)
def test_bad_vocabularies(tmp_path, changes, message):
    with pytest.raises(ModelError, match=message):
        build(tmp_path, SENTENCEPIECE | {f"tokenizer.ggml.{key}": value for key, value in changes.items()})


def test_missing_or_damaged_tokenizer_json(tmp_path):
    with pytest.raises(ModelError, match="cannot read"):
        tokenizer_from_folder(tmp_path)
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(ModelError, match="damaged"):
        tokenizer_from_folder(tmp_path)
