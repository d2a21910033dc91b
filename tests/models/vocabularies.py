"""Small vocabularies with chat tokens, as a folder and as its GGUF twin."""

import json
import sys
from pathlib import Path

import pytest
import tokenizers
from families import write_family

from opwright.models.formats.gguf import GGUF
from opwright.models.tokenizers.from_gguf import tokenizer_from_gguf
from opwright.models.tokenizers.from_json import tokenizer_from_folder
from opwright.models.tokenizers.to_gguf import vocabulary_metadata

#: scripts/setup unpacks it there. It has the converter, and vocabularies in `models`.
LLAMA_CPP_SOURCE = Path(sys.prefix) / "llama.cpp-source"
needs_llama_cpp_source = pytest.mark.skipif(
    not LLAMA_CPP_SOURCE.is_dir(), reason="left out: scripts/setup has not unpacked llama.cpp's source"
)


def write_vocabulary(folder, family, special=(), plain=(), **settings):
    path = str(write_family(folder, family, eos_token_id=2) / "tokenizer.json")
    engine = tokenizers.Tokenizer.from_file(path)
    engine.add_special_tokens(list(special))
    engine.add_tokens([tokenizers.AddedToken(text, normalized=False) for text in plain])
    engine.save(path)
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "</s>"} | settings))
    return folder


def twins(folder):
    tokenizer = tokenizer_from_folder(folder)
    metadata = vocabulary_metadata(folder, tokenizer, tokenizer.size)
    return tokenizer, tokenizer_from_gguf(GGUF(folder, metadata, {}))
