"""The precision that a language model runs in, 16-bit activations, and how weights reach a GPU."""

import numpy as np
import pytest
from tiny import finished, prose, write_model

import opwright as ow
from opwright import backends
from opwright.bench.reference_model import ReferenceModel
from opwright.cli import main
from opwright.compiler.precision import is_fast
from opwright.models.llm import placing
from opwright.models.llm.network import Network

TOKENS = list(range(3, 23))
#: Of the logits' norm: about ten roundings to the dtype.
BOUNDS = {"float16": 5e-3, "bfloat16": 4e-2}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("tiny"), model_type="qwen2")


def error_of(model):
    expected = ReferenceModel(model._checkpoint).logits(TOKENS)
    return np.linalg.norm(model.logits(TOKENS) - expected) / np.linalg.norm(expected)


def as_gpu():
    """The CPU, loading as a GPU does."""
    twin = backends.limited(ow.device("cpu"))
    twin.name = "twin"
    twin.kind = "gpu"
    return twin


@pytest.mark.parametrize(
    ("stored", "options", "precision"),
    [
        (None, {}, "accurate"),
        (None, {"quantize": "float16"}, "accurate"),
        (None, {"dtype": "bfloat16"}, "fast"),
        ("float16", {}, "fast"),
        ("bfloat16", {}, "fast"),
        ("float16", {"dtype": "float32"}, "accurate"),
        ("float16", {"quantize": "q8_0"}, "accurate"),
        ("float32", {}, "accurate"),
    ],
)
def test_the_file_and_the_options_set_the_precision(stored, options, precision, folder, tmp_path):
    if stored:
        ow.models.convert(folder, tmp_path / "model.gguf", stored, "cpu")
    model = ow.models.load(tmp_path if stored else folder, "cpu", **options)
    assert model._network.precision == precision


def test_a_callers_precision_does_not_reach_the_model(folder, monkeypatch):
    modes = set()
    linear = ow.linear
    monkeypatch.setattr(ow, "linear", lambda *args: modes.add(is_fast()) or linear(*args))
    model = ow.models.load(folder, "cpu")
    with ow.precision("fast"):
        assert error_of(model) < 1e-5
        finished(model.generate("hello", 3, ignore_eos=True))
    assert modes == {False}


@pytest.mark.parametrize("dtype", BOUNDS)
def test_16_bit_activations(dtype, folder):
    model = ow.models.load(folder, "cpu", dtype=dtype)
    assert 1e-5 < error_of(model) < BOUNDS[dtype]
    tokens = finished(model.generate(prose(10), 6, chat=False, ignore_eos=True))
    logits = model.logits(model.tokenize(prose(10)) + tokens[:-1])[-6:]
    assert logits.dtype == np.float32 and (logits.max(-1) - logits[range(6), tokens]).max() < 10 * BOUNDS[dtype]
    assert {str(state.dtype) for state in model._runner.cache.state_of(0)} == {dtype}
    assert {str(weight.dtype) for weight in model._network.weights.values() if weight.ndim == 2} == {dtype}


def test_the_command_takes_a_dtype_that_the_weights_can_have(folder, capsys):
    words = ["generate", "Hi", "--model", str(folder), "--device", "cpu", "--max-tokens", "1", "--dtype", "float16"]
    assert main(words) == 0
    assert main([*words, "--quantize", "float32"]) == 2
    assert "quantize cannot be 'float32'" in capsys.readouterr().err


def test_a_gpu_gets_the_same_weights_with_q_k_and_v_joined(folder):
    model = ow.models.load(folder, as_gpu())
    assert all({"qkv", "qkv_bias"} <= layer.keys() for layer in model._network.layers)
    assert model.bytes_per_token == ow.models.load(folder, "cpu").bytes_per_token
    assert error_of(model) < 1e-5


def test_weights_that_do_not_fit_side_by_side_load_one_by_one(folder, monkeypatch):
    def no_room(*args):
        raise ow.errors.OutOfMemoryError("no room")

    monkeypatch.setattr(placing, "_side_by_side", no_room)
    monkeypatch.setattr(Network, "join_qkv", no_room)
    assert error_of(ow.models.load(folder, as_gpu())) < 1e-5


def test_a_new_prompt_length_traces_only_the_layers_that_differ(tmp_path, monkeypatch):
    traced = []
    attention = ow.attention
    monkeypatch.setattr(ow, "attention", lambda *args, **options: traced.append(0) or attention(*args, **options))
    model = ow.models.load(write_model(tmp_path, num_hidden_layers=6), "cpu")
    finished(model.generate(prose(10), 1, chat=False))
    assert len(traced) == 2  # the last layer keeps only the last token
