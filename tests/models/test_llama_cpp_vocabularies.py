"""llama.cpp's test vocabularies give its ids."""

import json
import shutil
from pathlib import Path

import pytest
from test_pre_tokenizers import llama_cpp_ids
from vocabularies import LLAMA_CPP_SOURCE, needs_llama_cpp_source

from opwright.models.formats.gguf import read_gguf
from opwright.models.tokenizers.from_gguf import tokenizer_from_gguf

FILES = sorted((LLAMA_CPP_SOURCE / "models").glob("ggml-vocab-*.gguf"))
SEPARATOR = "\n__ggml_vocab_test__\n"


def texts_of(path):
    return Path(f"{path}.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)


@needs_llama_cpp_source
def test_all_of_them_are_there():
    assert len(FILES) == 19


@pytest.mark.parametrize("path", FILES, ids=[path.stem for path in FILES])
def test_the_ids_are_the_expected_ones(tmp_path, path):
    tokenizer = tokenizer_from_gguf(read_gguf(path))
    if Path(f"{path}.out").exists():
        expected = [list(map(int, line.split())) for line in Path(f"{path}.out").read_text().splitlines()]
        assert list(map(tokenizer.split, texts_of(path))) == expected
    else:
        text = "".join(texts_of(path.with_name("ggml-vocab-gpt-2.gguf"))) + json.__doc__ + " ﬁ ① e\u0301 <mask></s>"
        assert tokenizer.encode(text) == llama_cpp_ids(Path(shutil.copy(path, tmp_path)), text)
