"""llama.cpp runs what `convert` writes, and agrees with opwright. It needs `llama-perplexity` on the PATH."""

import shutil
import subprocess

import numpy as np
import pytest
from families import FAMILIES, TEXT, write_family

import opwright as ow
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


def difference(source, path):
    """Between opwright on the source and llama.cpp on the file: the root mean square, over the logits' own."""
    model, (tokens, theirs) = ow.models.load(source, "cpu"), peer_run(path)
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
