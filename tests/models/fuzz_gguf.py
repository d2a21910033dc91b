"""Fuzz the GGUF header parser, and the reading of a model's settings and vocabulary from it.

    python tests/models/fuzz_gguf.py -max_total_time=600

Arguments go to libFuzzer. Any exception but a `ModelError` is a finding, and its input is saved in the current folder.
"""

import sys
import tempfile
from contextlib import suppress
from functools import partial
from importlib import reload
from pathlib import Path

import atheris
import numpy as np

from opwright.errors import ModelError
from opwright.models.formats import fields, gguf, gguf_header, gguf_strings, stored
from opwright.models.formats.gguf_writer import TensorData, write_gguf
from opwright.models.llm import reading, settings
from opwright.models.tokenizers import from_gguf

SETTINGS = {
    "block_count": 1,
    "embedding_length": 32,
    "feed_forward_length": 32,
    "context_length": 8,
    "attention.head_count": 8,
    "attention.layer_norm_rms_epsilon": 1e-5,
    "rope.freq_base": 1e4,
    "rope.scaling.type": "yarn",
    "rope.scaling.factor": 2.0,
}
WORDS = {"tokens": ["a", "b", "ab", "</s>", "\u2581"], "token_type": [1, 1, 1, 3, 1], "eos_token_id": 3}
SEEDS = [
    {"general.alignment": 32, "text": "é", "nested": [[1], [2.0], ["a", ""]], "split.count": np.uint16(0), "on": True},
    {"general.architecture": "llama"} | {f"llama.{key}": value for key, value in SETTINGS.items()},
    *(
        {f"tokenizer.ggml.{key}": value for key, value in (WORDS | own).items()}
        for own in ({"model": "gpt2", "pre": "qwen2", "merges": ["a b"]}, {"model": "llama", "scores": [0.0] * 5})
    ),
]
TENSORS = [
    TensorData("token_embd.weight", "q4_0", (2, 32), np.zeros(36, np.uint8)),
    TensorData("rope_freqs.weight", "float32", (2,), np.ones(2, np.float32)),
]


def examine(path, data):
    path.write_bytes(data)
    try:
        file = gguf.read_gguf(path)
    except ModelError:
        return
    assert sum(tensor.read().nbytes for tensor in file.tensors.values()) <= len(data)
    with suppress(ModelError):
        reading.read_metadata(file)
    with suppress(ModelError):
        tokenizer = from_gguf.tokenizer_from_gguf(file)
        tokenizer.decode(tokenizer.encode("abba</s>"))


def main():
    with atheris.instrument_imports():  # these alone, since the whole package takes seconds
        for module in (stored, gguf_strings, gguf_header, gguf, fields, settings, reading, from_gguf):
            reload(module)
    with tempfile.TemporaryDirectory() as folder:
        (corpus := Path(folder, "corpus")).mkdir()
        for number, metadata in enumerate(SEEDS):
            write_gguf(corpus / str(number), metadata, TENSORS[: 2 - number // 2 * 2])
        limits = ["-timeout=20", "-rss_limit_mb=400"]
        atheris.Setup([sys.argv[0], *limits, *sys.argv[1:], str(corpus)], partial(examine, corpus.parent / "input"))
        atheris.Fuzz()


if __name__ == "__main__":
    main()
