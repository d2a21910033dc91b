"""Each pre-tokenizer splits text where llama.cpp does."""

import json
import random
import shutil
import subprocess
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from test_tokenizer import build
from tokenizers import pre_tokenizers

from opwright.models.tokenizers.pre_tokenizers import PRE_TOKENIZERS

_BESIDE = shutil.which("llama-perplexity")
PROGRAM = _BESIDE and shutil.which("llama-tokenize", path=Path(_BESIDE).resolve().parent)
FAMILIES = list({family: name for name, family in reversed(PRE_TOKENIZERS.items())}.values())
#: Builds of llama.cpp differ on "~" and on combining marks, so those have cases of their own below.
BITS = [*"aZsTd' \n\r\t/\\.,!?()|<>[]`$_-+=^09", "'s", "'LL", "  ", " " * 9, "\n\n", "12345", "Hello", " world"]
BITS += [*"éÉя中かカ한ㄅ。…٣½ก😀€—“აǅ\uff0c\u3000\u00a0\u2028\u200c\x01", "<sentinel:12>", "IMGIMGABZ"]
TEXT = "".join(random.Random(0).choices(BITS, k=4000))


def llama_cpp_ids(path, text):
    """Skips the test if this build cannot say."""
    if not PROGRAM:
        pytest.skip("left out: llama-tokenize is not beside a llama-perplexity on the PATH")
    path.with_name("text").write_bytes(text.encode())
    command = [PROGRAM, "-m", path, "-f", path.with_name("text"), "--ids", "--no-escape"]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if "unknown pre-tokenizer" in result.stderr:
        pytest.skip("left out: this build of llama.cpp is older than the pre-tokenizer")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def pairing_vocabulary(name):
    """Any two neighbouring bytes may merge, unless a word ends between them."""
    ((spelled, _),) = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str(TEXT)
    pairs = sorted(set(pairwise(spelled)))
    random.Random(0).shuffle(pairs)
    tokens = ["<s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, pairs)]
    tokens += [f"<0x{byte:02X}>" for byte in range(256)]
    fields = {"model": "gpt2", "pre": name, "tokens": tokens, "merges": list(map(" ".join, pairs))}
    fields["bos_token_id"] = np.uint32(0)
    return {"general.architecture": "llama"} | {f"tokenizer.ggml.{key}": value for key, value in fields.items()}


@pytest.mark.parametrize("name", FAMILIES)
def test_the_ids_are_those_of_llama_tokenize(tmp_path, name):
    tokenizer = build(tmp_path, pairing_vocabulary(name))
    assert tokenizer.encode(TEXT) == llama_cpp_ids(tmp_path / "vocabulary.gguf", TEXT)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("tekken", "cafe\u0301|Bar|'s| |1|2"),
        ("gpt-4o", "cafe\u0301|Bar's| |123|4|./"),
        ("qwen35", "cafe\u0301Bar|'s| |1|2"),
        ("deepseek-v3", "a| ~>|123|4|中か|~x"),
        ("tekken-num3", "1|234|567| a|B"),
        ("ufakzeka", "Ankara|'da| |1|2"),
        ("laguna", "a|.|\n\n| b"),
        ("minicpm5", "a|  |123|4"),
        ("k2-horizon", "a\u200cb\u0301|'s|123|4"),
        ("flint", "camelCase's|123|4|中| ~>\n"),
        ("spark2_5", "1|2|.|\n|\n|~x"),
        ("zonos3", "two words.|123|4| ...\n|a| | b"),
        ("soprano", "a_b| |1|2|?!"),
    ],
)
def test_words_worked_out_from_llama_cpps_patterns(name, words):
    splitter = PRE_TOKENIZERS[name]._replace(byte_level=False).splitter()
    assert "|".join(word for word, _ in splitter.pre_tokenize_str(words.replace("|", ""))) == words


@pytest.mark.parametrize(
    ("fields", "text", "expected"),
    [
        ({"pre": "domyn-small"}, "a aé", ["a", "▁a", "<0xC3>", "<0xA9>"]),
        ({"pre": "domyn-small", "metaspace.prepend_scheme": "first"}, "a<unk>a", ["▁a", "<unk>", "a"]),
        ({"pre": "soprano"}, "A\n\té", ["a", " ", "<unk>"]),
        ({"pre": "nemotron-3.5-embed"}, "[\u200ca", ["[", "a"]),
    ],
)
def test_normalising_and_vocabularies_of_characters(tmp_path, fields, text, expected):
    tokens = ["<unk>", "a", "▁", "▁a", "<0xC3>", "<0xA9>", " ", "[", "â"]
    fields = fields | {"model": "gpt2", "tokens": tokens, "merges": ["▁ a"], "unknown_token_id": 0}
    fields["token_type"] = [2] + [1] * 8
    tokenizer = build(tmp_path, {f"tokenizer.ggml.{key}": value for key, value in fields.items()})
    assert [tokens[number] for number in tokenizer.split(text)] == expected
