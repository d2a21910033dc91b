"""llama.cpp runs what `convert` writes, and agrees with opwright. It needs `llama-perplexity` on the PATH."""

import shutil
import subprocess

import numpy as np
import pytest
from families import FAMILIES, TEXT, write_family

import opwright as ow
from opwright.models.formats.gguf import read_gguf
from opwright.models.formats.gguf_writer import TensorData, write_gguf
from opwright.models.llm.recipes import FILE_TYPES

PROGRAM, CHUNK = shutil.which("llama-perplexity"), 256
pytestmark = pytest.mark.skipif(not PROGRAM, reason="left out: llama-perplexity is not on the PATH")


def peer_run(path):
    """The tokens of the first chunk, and the log-probabilities that follow each in its second half but the last."""
    text, saved = path.with_name("text.txt"), path.with_name("logits")
    text.write_text(TEXT[-60:] + TEXT, encoding="utf-8")
    command = [PROGRAM, "-m", path, "-f", text, "--no-escape", "-c", str(CHUNK), "-b", str(CHUNK), "--chunks", "1"]
    command += ["-t", "1", "-ngl", "0", "-fa", "off", "-ctk", "f32", "-ctv", "f32", "--kl-divergence-base", saved]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert result.returncode == 0 and saved.exists(), result.stderr[-2000:]
    _, size, _, *tokens = np.fromfile(saved, "<i4", 3 + CHUNK, offset=8).tolist()
    rows = np.fromfile(saved, [("step", "<f4"), ("least", "<f4"), ("codes", "<u2", size)], offset=20 + 4 * CHUNK)
    return tokens, rows["least"][:, None] + rows["step"][:, None] * rows["codes"]


def difference(source, path, quantize=None):
    """Between opwright on the source and llama.cpp on the file: the root mean square, over the logits' own."""
    model, (tokens, theirs) = ow.models.load(source, "cpu", quantize), peer_run(path)
    assert model.tokenize(TEXT[-60:] + TEXT)[:CHUNK] == tokens
    ours = model.logits(tokens)[CHUNK // 2 : -1]
    found = (ours - theirs).std(axis=-1).mean() / ours.std()
    print(f"difference: {found:.1e}")
    return found


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_in_float32(tmp_path, family):
    ow.models.convert(write_family(tmp_path, family), path := tmp_path / "model.gguf", "float32", "cpu")
    assert difference(tmp_path, path) < 2e-4  # it saves 16 bits of each logit
    assert difference(path, path) < 5e-3  # our cache is float16 for a GGUF file


@pytest.mark.parametrize("kind", [kind for kind in FILE_TYPES if kind != "float32"])
def test_each_file_type(tmp_path, kind):
    folder = write_family(tmp_path, "qwen3", hidden_size=256, intermediate_size=256)
    ow.models.convert(folder, path := tmp_path / "model.gguf", kind, "cpu")
    assert difference(path, path) < 0.05  # both round activations to 8 bits, and not alike


def fuse_qkv(tensors):
    for name in [name for name in tensors if ".attn_q." in name]:
        parts = [tensors.pop(name.replace("attn_q", f"attn_{part}")) for part in "qkv"]
        tensors[name.replace("attn_q", "attn_qkv")] = np.concatenate(parts)


def add_output_bias(tensors):
    tensors["output.bias"] = np.random.default_rng(0).standard_normal(448, np.float32)


YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 300}
IGNORED = {"rope.scaling.yarn_attn_factor": 0.878, "rope.scaling.yarn_beta_fast": 4.0, "rope.scaling.alpha": 3.0}
IGNORED |= {"rope.scaling.yarn_beta_slow": 2.0, "rope.scaling.yarn_ext_factor": 0.5, "rope.scaling.finetuned": True}
IGNORED |= {"rope.scaling.yarn_log_multiplier": 0.5, "rope.scaling.yarn_truncate": False, "rope.freq_base_swa": 9.0}
IGNORED |= {"attention.rope_pattern": [False, True], "attention.key_length_swa": 8, "rope.dimension_count_swa": 8}
#: A family, metadata to add, and an edit of its tensors.
EDITS = {
    "keys that it ignores": ("qwen3", YARN | IGNORED, None),
    "attn_factor without YaRN": ("llama 3", {"rope.scaling.attn_factor": 0.8}, None),
    "YaRN over stored factors": ("llama 3", YARN | {"rope.scaling.original_context_length": 0}, None),
    "a factor of 0, and arrays": ("llama 2", {"rope.scaling.factor": 0.0, "feed_forward_length": [96, 96]}, None),
    "an output bias": ("qwen2", {}, add_output_bias),
    "fused QKV": ("qwen2", {}, fuse_qkv),
}


@pytest.mark.parametrize("name", EDITS)
def test_files_from_other_writers(tmp_path, name):
    family, settings, edit = EDITS[name]
    ow.models.convert(write_family(tmp_path, family), path := tmp_path / "model.gguf", "float32", "cpu")
    file = read_gguf(path)
    metadata = {key: file.typed(key) for key in file.metadata}
    metadata |= {f"{metadata['general.architecture']}.{key}": value for key, value in settings.items()}
    tensors = {name: stored.read() for name, stored in file.tensors.items()}
    if edit:
        edit(tensors)
    write_gguf(path, metadata, [TensorData(name, "float32", data.shape, data) for name, data in tensors.items()])
    assert difference(path, path) < 5e-3
    ow.models.convert(path, again := tmp_path / "again.gguf", "float32", "cpu")
    np.testing.assert_array_equal(*(ow.models.load(each, "cpu").logits(range(40)) for each in (path, again)))
