"""gpt-oss as it is published, with MXFP4 experts. test_architectures.py has it unquantised."""

import json

import numpy as np
import pytest
from architectures import write_variant
from safetensors.numpy import load_file, save_file
from test_against_llama_cpp import PROGRAM, difference
from test_architectures import PROMPT, assert_close, converter, peer_logits  # noqa: F401 (a fixture)
from vocabularies import needs_llama_cpp_source

import opwright as ow
from opwright.models.formats.gguf import read_gguf

torch = pytest.importorskip("torch")


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """The folder, and transformers' model with the experts that its own code decodes."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    folder = tmp_path_factory.mktemp("gpt-oss") / "model"
    peer = write_variant(folder, "gpt-oss, truncated YaRN")
    tensors = load_file(folder / "model.safetensors")
    rng = np.random.default_rng(0)
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        blocks = rng.integers(0, 256, (experts, outputs, inputs // 32, 16), np.uint8)
        scales = rng.integers(121, 124, blocks.shape[:-1], np.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        values = convert_moe_packed_tensors(torch.from_numpy(blocks), torch.from_numpy(scales), dtype=torch.float32)
        peer.get_parameter(name).data.copy_(values)
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}}))
    return folder, peer_logits(peer, PROMPT)


def expert_types(model):
    return {str(weight.dtype) for name, weight in model._network.weights.items() if name.endswith("_exps")}


def assert_within_noise(found, expected):
    """Activations are rounded to 8 bits, which may send a few tokens to another expert."""
    assert np.median((found - expected).std(-1)) < 0.03 * expected.std()


def test_the_values_are_transformers(published):
    folder, expected = published
    assert_close(ow.models.load(folder, "cpu", "float32").logits(PROMPT), expected)


def test_experts_stay_mxfp4_in_memory_and_through_convert(published, tmp_path):
    folder, expected = published
    ow.models.convert(folder, path := tmp_path / "ours.gguf", "q8_0", "cpu")
    assert read_gguf(path).metadata["general.file_type"] == 38
    for model in (ow.models.load(folder, "cpu", "auto"), ow.models.load(path, "cpu")):
        assert expert_types(model) == {"mxfp4"}
        assert_within_noise(model.logits(PROMPT), expected)


@pytest.mark.slow
def test_on_every_device(published, device):
    folder, expected = published
    model = ow.models.load(folder, device, fallback=False)
    assert_within_noise(model.logits(PROMPT), expected)
    sequence = model.sequence()
    assert_within_noise(np.stack([sequence.feed([token]) for token in PROMPT[:9]]), expected[:9])


@pytest.mark.slow
@needs_llama_cpp_source
@pytest.mark.skipif(not PROGRAM, reason="left out: llama-perplexity is not on the PATH")
def test_against_llama_cpp(published, converter):  # noqa: F811
    folder, _ = published
    ow.models.convert(folder, ours := folder.with_name("ours.gguf"), "float32", "cpu")
    assert difference(ours, ours) < 0.05  # both round activations to 8 bits, and not alike
    assert converter(folder) == "done"
    tensors = read_gguf(ours).tensors
    theirs = read_gguf(folder.with_name("theirs.gguf")).tensors
    assert tensors.keys() == theirs.keys()
    assert all(tensor.equals(theirs[name]) for name, tensor in tensors.items())
