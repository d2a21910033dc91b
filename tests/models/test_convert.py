"""`opwright convert`."""

import json
import os
import signal
import subprocess
import sys

import gguf
import numpy as np
import pytest
import tokenizers
from families import FAMILIES, TEXT, write_family
from safetensors.numpy import load_file, save_file
from tiny import LLAMA3, YARN, write_model

import opwright as ow
from opwright.cli import main
from opwright.models.formats.gguf import read_gguf
from opwright.models.formats.gguf_writer import TensorData, write_gguf
from opwright.models.llm import convert
from opwright.models.llm.checkpoint import open_checkpoint
from opwright.models.llm.recipes import FILE_TYPES, LOAD_TYPES


def converted(source, path, kind="float32"):
    ow.models.convert(source, path, kind, "cpu")
    return path


@pytest.mark.parametrize("family", FAMILIES)
def test_the_file_is_the_same_model(tmp_path, monkeypatch, family):
    monkeypatch.setattr(convert, "_CHUNK_ELEMENTS", 1500)
    path = converted(write_family(tmp_path, family), tmp_path / "mon modèle.gguf")
    old, new = (open_checkpoint(each).tokenizer for each in (tmp_path, path))
    tokens = old.encode(TEXT)
    assert new.encode(TEXT) == tokens and new.decode(tokens) == TEXT
    assert (new.end_ids, new.chat_template, new.size) == ({2, 3}, old.chat_template, 448)
    assert read_gguf(path).metadata.get("tokenizer.ggml.pre") == FAMILIES[family][0]
    expected, found = (ow.models.load(each, "cpu").logits(tokens[:300]) for each in (tmp_path, path))
    assert (found - expected).std() < 5e-3 * expected.std()  # the cache is float16 now


def test_a_special_token_without_an_embedding_is_refused_only_when_it_is_used(tmp_path):
    path = str(write_model(tmp_path) / "tokenizer.json")
    engine = tokenizers.Tokenizer.from_file(path)
    engine.add_special_tokens(["<pad>"])
    engine.save(path)
    model = ow.models.load(tmp_path, "cpu")
    assert open_checkpoint(converted(tmp_path, tmp_path / "m.gguf")).tokenizer.encode("a b") == model.tokenize("a b")
    with pytest.raises(IndexError, match="257 is outside the vocabulary"):
        model.generate("<pad>", parse_special=True)
    engine.add_tokens(["word"])
    engine.save(path)
    with pytest.raises(ow.Error, match="259 tokens but only 257 embeddings"):
        open_checkpoint(tmp_path).tokenizer.encode("a")


def test_smollm2s_vocabulary_is_as_llama_cpp_writes_it(smol, smol_vocabulary):
    metadata = convert._metadata(smol)
    assert [key for key, value in smol_vocabulary.items() if not np.array_equal(metadata[key], value)] == []


def test_a_window_in_some_layers_becomes_the_context(tmp_path):
    write_model(tmp_path, model_type="qwen2", use_sliding_window=True, sliding_window=90, max_window_layers=1)
    assert open_checkpoint(converted(tmp_path, tmp_path / "m.gguf")).architecture.context == 90


@pytest.mark.parametrize(
    ("kind", "expected", "bound"),
    [
        ("q8_0", "Q8_0 Q8_0 Q8_0 Q8_0 Q8_0 F16", 0.01),
        ("Q4_K", "Q4_K Q6_K Q4_K Q6_K Q5_0 F16", 0.09),
        ("q4_0", "Q4_0 Q6_K Q4_0 Q4_0 Q4_0 F16", 0.1),
        ("bfloat16", "BF16 BF16 BF16 BF16 BF16 BF16", 0.003),
    ],
)
def test_the_gguf_package_decodes_each_matrix(tmp_path, capsys, kind, expected, bound):
    write_model(tmp_path, model_type="qwen3", hidden_size=256, head_dim=16, intermediate_size=40)
    assert main(["convert", str(tmp_path), str(tmp_path / "m.gguf"), "--quantize", kind, "--device", "cpu"]) == 0
    assert "MB" in capsys.readouterr().err
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(tmp_path / "m.gguf").tensors}
    parts = ["token_embd", "output", "blk.0.attn_v", "blk.1.attn_v", "blk.0.attn_output", "blk.0.ffn_down"]
    assert [tensors[f"{part}.weight"].tensor_type.name for part in parts] == expected.split()
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 2)
    for name, weight in load_file(tmp_path / "model.safetensors").items():
        tensor = tensors.pop(names.get_name(name, (".weight",)))
        error = np.linalg.norm(gguf.dequantize(tensor.data, tensor.tensor_type) - weight)
        assert error <= bound * np.linalg.norm(weight) * (weight.ndim - 1)
    assert not tensors


def test_from_gguf_it_keeps_the_metadata_and_gives_the_same_weights(tmp_path):
    source = read_gguf(converted(write_family(tmp_path, "llama 3"), tmp_path / "plain.gguf"))
    extra = {"a.signed": np.int32(4), "a.long": np.uint64(5), "general.alignment": 64, "split.count": np.uint16(0)}
    tensors = [TensorData(name, each.dtype, each.shape, each.read()) for name, each in source.tensors.items()]
    write_gguf(tmp_path / "more.gguf", source.metadata | extra, tensors)
    direct = read_gguf(converted(tmp_path, tmp_path / "direct.gguf", "q8_0"))
    file = read_gguf(converted(tmp_path / "more.gguf", tmp_path / "second.gguf", "q8_0"))
    assert file.metadata.keys() - direct.metadata.keys() == {"a.signed", "a.long"}
    assert [repr(file.typed(key)) for key in ("a.signed", "a.long")] == ["np.int32(4)", "np.uint64(5)"]
    assert list(file.tensors) == list(direct.tensors)
    for name, stored in direct.tensors.items():
        np.testing.assert_array_equal(file.tensors[name].read(), stored.read(), strict=True)
    decoded = read_gguf(converted(file.path, tmp_path / "third.gguf")).tensors["token_embd.weight"].read()
    blocks = file.tensors["token_embd.weight"].read()
    np.testing.assert_array_equal(decoded, gguf.dequantize(blocks, gguf.GGMLQuantizationType.Q8_0))


def spoiled(value):
    def spoil(folder):
        weights = load_file(write_model(folder) / "model.safetensors")
        weights["lm_head.weight"][-1, -1] = value
        save_file(weights, folder / "model.safetensors")

    return spoil


def retokenized(**changes):
    def spoil(folder):
        path = write_model(folder) / "tokenizer.json"
        path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))

    return spoil


@pytest.mark.parametrize(
    ("make", "words", "cause"),
    [
        (spoiled(np.nan), "old.gguf", "'lm_head.weight' holds nan"),
        (spoiled(np.inf), "old.gguf --quantize float32", "'lm_head.weight' holds inf"),
        pytest.param(write_model, "n" * 300, "too long", id="long name"),
        (spoiled(-1e6), "old.gguf --quantize float16", "holds 1000000.0"),
        (write_model, "old.gguf --quantize q3", "q4_k_m"),
        (write_model, "absent/new.gguf", "no folder absent"),
        (write_model, ".", "it is a folder"),
        (lambda folder: os.mkfifo("pipe"), "pipe", "not a regular file"),
        (write_model, "model.safetensors", "own file"),
        (lambda folder: write_model(folder, model_type="mamba"), "old.gguf", "'mamba'"),
        (lambda folder: write_model(folder, model_type="qwen2", rope_parameters=LLAMA3), "old.gguf", "RoPE"),
        (lambda folder: write_model(folder, rope_parameters=YARN | {"beta_fast": 8}), "old.gguf", "RoPE"),
        (lambda folder: write_family(folder, "qwen3", attention_bias=True), "old.gguf", "o_proj.bias"),
        (retokenized(pre_tokenizer={"type": "Whitespace"}), "old.gguf", "cuts text"),
        (retokenized(normalizer={"type": "Lowercase"}), "old.gguf", "other tokens"),
    ],
)
def test_a_refusal_is_one_line_and_changes_no_file(tmp_path, monkeypatch, capsys, make, words, cause):
    def files():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.iterdir()}

    monkeypatch.chdir(tmp_path)
    make(tmp_path)
    (tmp_path / "old.gguf").write_text("old")
    before = files()
    assert main(["convert", ".", *words.split(), "--device", "cpu"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line and files() == before


MIDWAY = """
import os, resource, signal, sys
from opwright.cli import main
from opwright.models.llm import convert as conversion
signal.signal(signal.SIGINT, signal.default_int_handler)
encoded = conversion._encoded
def late(stored, *rest):
    if stored.name == "model.norm.weight":
        {}
    return encoded(stored, *rest)
conversion._encoded = late
sys.exit(main(["convert", "..", "m.gguf", "--quantize", "float32", "--device", "cpu"]))
"""


@pytest.mark.parametrize(
    ("event", "status", "message"),
    [
        ("os.kill(os.getpid(), signal.SIGINT)", 128 + signal.SIGINT, ""),
        ("os.kill(os.getpid(), signal.SIGTERM)", 128 + signal.SIGTERM, ""),
        ("resource.setrlimit(resource.RLIMIT_FSIZE, (9, 9))", 2, "opwright: cannot write m.gguf: File too large\n"),
    ],
    ids=["Ctrl-C", "terminated", "no room"],
)
def test_a_run_that_is_stopped_leaves_only_the_old_file(tmp_path, event, status, message):
    (out := write_model(tmp_path) / "out").mkdir()
    (out / "m.gguf").write_text("old")
    result = subprocess.run([sys.executable, "-c", MIDWAY.format(event)], cwd=out, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (status, message)
    assert [path.read_text() for path in out.iterdir()] == ["old"]


def test_the_next_run_removes_what_a_killed_run_left_and_spares_a_live_one(tmp_path):
    (out := write_model(tmp_path) / "out").mkdir()
    command = [sys.executable, "-c", MIDWAY.format("print(flush=True); sys.stdin.read()")]
    with subprocess.Popen(command, cwd=out, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        its_own = set(out.iterdir())
        assert any(path.suffix == ".partial" for path in its_own)
        for path in its_own:
            os.utime(path, (0, 0))  # however long it has been still
        assert its_own | {converted(tmp_path, out / "other.gguf")} == set(out.iterdir())
        child.kill()
    assert its_own < set(out.iterdir())
    assert {converted(tmp_path, out / "m.gguf"), out / "other.gguf"} == set(out.iterdir())


def test_a_partial_file_without_a_lock_is_removed_once_it_is_old(tmp_path):
    old, fresh, foreign = (tmp_path / f".{stem}.partial" for stem in ("a" * 32, "b" * 32, "notes"))
    for path in (old, fresh, foreign):
        path.touch()
    for path in (old, foreign):
        os.utime(path, (0, 0))
    write_gguf(tmp_path / "m.gguf", {}, [])
    assert set(tmp_path.iterdir()) == {fresh, foreign, tmp_path / "m.gguf"}


@pytest.mark.parametrize("kind", ["q4_k_m", "q5_k_m", "float16", "bfloat16", "float32"])
def test_load_gives_each_matrix_the_type_and_values_that_convert_does(tmp_path, kind):
    write_model(tmp_path, model_type="qwen3", hidden_size=256, head_dim=16, intermediate_size=40)
    loaded = ow.models.load(tmp_path, "cpu", kind)._network.weights
    stored = ow.models.load(converted(tmp_path, tmp_path / "m.gguf", kind), "cpu")._network.weights
    assert {name: each.dtype for name, each in loaded.items()} == {name: each.dtype for name, each in stored.items()}
    for name in ("output", "layers.0.v", "layers.0.o", "layers.0.down"):
        pair = (ow.dequantize(x) if str(x.dtype).startswith("q") else x for x in (loaded[name], stored[name]))
        np.testing.assert_array_equal(*(x.astype("float32").numpy() for x in pair))


def test_generate_takes_every_type_that_convert_takes(tmp_path, capsys):
    assert set(FILE_TYPES) <= set(LOAD_TYPES)
    words = ["generate", "a", "--model", str(tmp_path), "--device", "cpu", "--max-tokens", "1", "--quantize"]
    write_model(tmp_path)
    assert main([*words, "Q4_K_M"]) == 0
    spoiled(1e6)(tmp_path)
    assert main([*words, "float16"]) == 2
    assert "'lm_head.weight' holds 1000000.0" in capsys.readouterr().err
