"""Whole FP8, GPTQ and AWQ models, beside float32 models that have the same values."""

import json
import shutil

import numpy as np
import pytest
import quantizers
from families import write_vocabulary
from safetensors.numpy import load_file, save_file
from test_quantized_weights import AWQ, FP8, GPTQ
from tiny import write_model

import opwright as ow
from opwright.models.formats.gguf import read_gguf

TOKENS = np.random.default_rng(0).integers(4, 420, 20).tolist()
SIZES = {"hidden_size": 128, "intermediate_size": 128, "vocab_size": 448, "num_hidden_layers": 1}
ACT_ORDER = GPTQ | {"group_size": 32, "desc_act": True, "sym": False}
EXPERTS = {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 4}
MODELS = {
    "fp8": (FP8, {}),
    "awq, experts": (AWQ, EXPERTS),
    "act-order": (ACT_ORDER, {"attention_bias": True}),
    "act-order, experts": (ACT_ORDER, EXPERTS),
    "fp8, experts": (FP8, EXPERTS),
}


def quantize(plain, folder, config):
    """Writes the quantised model to `folder`, and leaves `plain` with its values."""
    shutil.copytree(plain, folder)
    rng = np.random.default_rng(0)
    floats = load_file(plain / "model.safetensors")
    stored = dict(floats)
    for name in [name for name, x in floats.items() if x.ndim == 2 and "proj" in name]:
        settings = config | {"desc_act": False} if ".experts.1." in name else config  # as if no token had reached it
        tensors, floats[name] = quantizers.MAKERS[config["quant_method"]](stored.pop(name), settings, rng)
        stored |= {name.removesuffix("weight") + key: x for key, x in tensors.items()}
    save_file(floats, plain / "model.safetensors")
    quantizers.save(stored, folder / "model.safetensors")
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | {"quantization_config": config}))
    return folder


def written(tmp_path, name):
    """The quantised folder, and the logits that its values give."""
    config, settings = MODELS[name]
    (plain := tmp_path / "plain").mkdir()
    write_vocabulary(write_model(plain, **SIZES, **settings), "llama-bpe")
    folder = quantize(plain, tmp_path / "quantized", config)
    return folder, ow.models.load(plain, "cpu").logits(TOKENS)


def error(found, expected):
    return (found - expected).std() / expected.std()


def prefilled_and_decoded(model):
    sequence = model.sequence()
    return model.logits(TOKENS), np.stack([sequence.feed([token]) for token in TOKENS])


def assert_runs_quantized(folder, expected, device):
    model = ow.models.load(folder, device, "auto", fallback=False)
    matrices = [x for name, x in model._network.weights.items() if name.endswith((".q", ".o", ".down", "_exps"))]
    assert len(matrices) >= 3 and all(str(x.dtype).startswith(("fp8", "affine")) for x in matrices)
    # Activations may be rounded to 8 bits. The same values in q8_0 have that error, and their own rounding's too.
    yardstick = ow.models.load(folder.with_name("plain"), device, "q8_0")
    for found, rounded in zip(prefilled_and_decoded(model), prefilled_and_decoded(yardstick)):
        noise = error(rounded, expected)
        print(f"error {error(found, expected):.3f}, and q8_0's {noise:.3f}")
        assert error(found, expected) < noise


@pytest.mark.parametrize("name", list(MODELS)[:4])
def test_loads_and_converts(tmp_path, name):
    folder, expected = written(tmp_path, name)
    assert_runs_quantized(folder, expected, "cpu")
    assert error(ow.models.load(folder, "cpu", "float32").logits(TOKENS), expected) < 1e-5
    ow.models.convert(folder, path := tmp_path / "model.gguf", "float32", "cpu")
    assert error(ow.models.load(path, "cpu", "float32").logits(TOKENS), expected) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_on_every_device(tmp_path, name, device):
    folder, expected = written(tmp_path, name)
    assert_runs_quantized(folder, expected, device)
    files = [tmp_path / f"{number}.gguf" for number in range(2)]
    for source, file in zip((folder, folder.with_name("plain")), files):
        ow.models.convert(source, file, "q8_0", device)
    ours, plain = (read_gguf(file).tensors for file in files)
    assert all(tensor.equals(plain[name]) for name, tensor in ours.items())
