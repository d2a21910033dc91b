"""Each architecture against transformers and llama.cpp, from both formats and on each device."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from architectures import VARIANTS, write_variant
from test_against_llama_cpp import PROGRAM, difference
from vocabularies import LLAMA_CPP_SOURCE, needs_llama_cpp_source

import opwright as ow
from opwright.errors import ModelError
from opwright.models.formats.gguf import read_gguf
from opwright.models.formats.gguf_writer import TensorData, write_gguf
from opwright.models.llm.architecture import registered

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

#: Past two blocks of the cache, so that a small window has let go of some.
PROMPT = np.random.default_rng(0).integers(4, 420, 134).tolist()
STEPS = 12
CONVERTIBLE = [name for name, variant in VARIANTS.items() if not variant.unconvertible]


def peer_logits(peer, tokens):
    with torch.no_grad():
        return peer(torch.tensor([tokens]), use_cache=False).logits[0].numpy()


def assert_close(found, expected, bound=1e-4):
    error = abs(found - expected).max() / abs(expected).max()
    print(f"largest difference over largest logit: {error:.1e}")
    assert error < bound


def assert_agrees(model, peer):
    """In prefill, in decode, and in greedy tokens."""
    sequence = model.sequence()
    rows = [sequence.feed(PROMPT)]
    for _ in range(STEPS):
        rows.append(sequence.feed([rows[-1].argmax()]))
    tokens = sequence.tokens
    expected = peer_logits(peer, tokens)
    assert_close(model.logits(tokens), expected)
    if model._network.architecture.long_from:  # then the logits of a start are not the start of the logits
        expected = np.stack([peer_logits(peer, tokens[:length])[-1] for length in range(len(PROMPT), len(tokens) + 1)])
    assert_close(np.stack(rows), expected[-len(rows) :])
    assert tokens[len(PROMPT) :] == expected[-len(rows) : -1].argmax(-1).tolist()
    return sequence


def test_every_architecture_has_a_variant():
    tested = {variant.model_type for variant in VARIANTS.values()} | {"qwen2", "qwen3"}  # test_against_transformers.py
    assert [each for each in registered() if tested.isdisjoint(each.model_types)] == []


@pytest.mark.parametrize("name", VARIANTS)
def test_against_transformers(name, tmp_path):
    peer = write_variant(tmp_path, name)
    model = ow.models.load(tmp_path, "cpu")
    sequence = assert_agrees(model, peer)
    twin = sequence.fork()
    for each, length in ((twin, len(PROMPT) + 3), (sequence, len(PROMPT) + 3), (twin, 3)):
        each.rewind(length)
        assert_close(each.feed([length]), peer_logits(peer, each.tokens)[-1])
    if refusal := VARIANTS[name].unconvertible:
        with pytest.raises(ModelError, match=refusal):
            ow.models.convert(tmp_path, tmp_path / "ours.gguf", "float32", "cpu")
    else:
        ow.models.convert(tmp_path, tmp_path / "ours.gguf", "float32", "cpu")
        tokens = PROMPT + PROMPT[:STEPS]
        assert_close(ow.models.load(tmp_path / "ours.gguf", "cpu", "float32").logits(tokens), peer_logits(peer, tokens))


@pytest.mark.parametrize("name", VARIANTS)
def test_on_one_other_device(name, tmp_path):
    """The variants take turns at the devices. The slow test has every pair."""
    others = [device for device in ow.devices() if device.name != "cpu"] or ["cpu"]
    test_on_every_device(name, others[list(VARIANTS).index(name) % len(others)], tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", VARIANTS)
def test_on_every_device(name, device, tmp_path):
    peer = write_variant(tmp_path, name)
    assert_agrees(ow.models.load(tmp_path, device, fallback=False), peer)


@pytest.fixture(scope="module")
def converter():
    command = [sys.executable, Path(__file__).with_name("llama_cpp_converter.py"), LLAMA_CPP_SOURCE]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1) as process:
        yield lambda folder: print(folder, file=process.stdin) or process.stdout.readline().strip()


def tabulated_geglu(gate, up):
    """llama.cpp looks GELU up in a table of float16."""
    return ow.gelu(gate.astype("float16").astype("float32"), approximate="tanh").astype("float16") * up


@needs_llama_cpp_source
@pytest.mark.skipif(not PROGRAM, reason="left out: llama-perplexity is not on the PATH")
@pytest.mark.parametrize("name", CONVERTIBLE)
def test_against_llama_cpp(name, converter, tmp_path, monkeypatch):
    """llama.cpp runs our file as we run the folder, and we run its converter's file as it does."""
    monkeypatch.setattr("opwright.models.llm.architectures.gemma.geglu", tabulated_geglu)
    write_variant(folder := tmp_path / "model", name)
    ow.models.convert(folder, ours := tmp_path / "ours.gguf", "float32", "cpu")
    assert (difference(folder, ours) < 2e-4) == VARIANTS[name].in_llama_cpp
    assert converter(folder) == "done"
    vocabulary, file = read_gguf(ours), read_gguf(tmp_path / "theirs.gguf")
    metadata = {key: file.typed(key) for key in file.metadata}
    metadata |= {key: vocabulary.typed(key) for key in vocabulary.metadata if key.startswith("tokenizer.")}
    tensors = [TensorData(key, each.dtype, each.shape, each.read()) for key, each in file.tensors.items()]
    write_gguf(theirs := tmp_path / "whole.gguf", metadata, tensors)
    assert difference(theirs, ours if VARIANTS[name].converter_is_newer else theirs, "float32") < 2e-4
