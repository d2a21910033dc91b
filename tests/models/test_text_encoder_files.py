"""Text encoders from GGUF files, and through `opwright embed` and `opwright bench`."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tiny_encoders import (
    LIMIT,
    QUERY,
    TEXTS,
    WIDTH,
    assert_close,
    edit,
    embeddings,
    scores,
    st,
    torch,
    transformers,
    write_encoder,
    write_modules,
)
from vocabularies import LLAMA_CPP_SOURCE, needs_llama_cpp_source

import opwright as ow
from opwright.bench import encoders
from opwright.bench.encoder_peer import EncoderPeer
from opwright.cli import main
from opwright.models.formats.gguf_writer import TensorData, write_gguf

LLAMA_EMBEDDING = Path(sys.prefix) / "llama.cpp/bin/llama-embedding"
CLASSIFIER = "ForSequenceClassification"
LINES = ["The cat sat", "a", "the dog ran to the mat, too!"]
#: The converter knows vocabularies by their hashes, so it is told the name of the small ones' pre-tokenizer.
CONVERT = """import sys
sys.path[:0] = [sys.argv[1], sys.argv.pop(1) + "/gguf-py"]
import conversion.base, convert_hf_to_gguf
conversion.base.TextModel.get_vocab_base_pre = lambda *_: "qwen2"
convert_hf_to_gguf.main()
"""
#: As Nomic's own files have them.
NOMIC = {
    "n_positions": 8192,
    "activation_function": "swiglu",
    "rotary_emb_fraction": 1.0,
    "rotary_emb_scale_base": None,
}
NOMIC |= dict.fromkeys(("causal", "prenorm", "rotary_emb_interleaved"), False)
NOMIC |= dict.fromkeys(("qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias"), False)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("embedder"), "bert")


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("reranker"), "bert", CLASSIFIER, num_labels=1)


def written_as_gguf(folder, path, **settings):
    """The tensors have the names that the gguf package gives them."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, 2)
    weights = {name: x for name, x in load_file(folder / "model.safetensors").items() if "pooler" not in name}
    tensors = [
        TensorData(names.get_name(name, (".weight", ".bias")), "float32", x.shape, x) for name, x in weights.items()
    ]
    pieces = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    tokens = [piece if piece[0] == "[" else piece[2:] if piece[0] == "#" else f"▁{piece}" for piece in pieces]
    vocabulary = {"model": "bert", "tokens": tokens, "token_type": [3] * 5 + [1] * (len(tokens) - 5)}
    vocabulary |= {"unknown_token_id": 1, "bos_token_id": 2, "seperator_token_id": 3}
    sizes = {"block_count": 2, "embedding_length": WIDTH, "feed_forward_length": 64, "context_length": LIMIT}
    sizes |= {"attention.head_count": 2, "attention.layer_norm_epsilon": 1e-12}
    metadata = {f"bert.{key}": value for key, value in (sizes | settings).items()}
    metadata |= {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
    write_gguf(path, {"general.architecture": "bert"} | metadata, tensors)
    return path


def test_a_gguf_file_is_normalised_and_pooled_as_it_says(folder, tmp_path):
    model = ow.models.load(written_as_gguf(folder, tmp_path / "mean.gguf"), "cpu")
    assert_close(model.embed(TEXTS), embeddings(folder, normalize_embeddings=True))
    model = ow.models.load(written_as_gguf(folder, tmp_path / "first.gguf", pooling_type=2), "cpu")
    first = np.stack([rows[0] for rows in embeddings(folder, output_value="token_embeddings")])
    assert_close(model.embed(TEXTS, normalize=False), first)
    for settings, cause in [
        ({"pooling_type": 7}, "pooling_type is 7"),
        ({"pooling_type": 4}, "lacks tensor 'cls.output.weight'"),
        ({"attention.causal": True}, "causal attention"),
    ]:
        with pytest.raises(ow.Error, match=cause):
            ow.models.load(written_as_gguf(folder, tmp_path / "bad.gguf", **settings), "cpu")


def converted(folder, outtype="f32"):
    path = folder / f"{outtype}.gguf"
    command = [sys.executable, "-c", CONVERT, LLAMA_CPP_SOURCE, folder, "--outtype", outtype, "--outfile", path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-2000:]
    return path


def llama_cpp(path, lines, *flags):
    command = [LLAMA_EMBEDDING, "-m", path, "-p", "\n".join(lines), "-t", "1", "-fa", "off", "-c", "1024", *flags]
    result = subprocess.run([*command, "--embd-output-format", "array"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-2000:]
    return np.array(json.loads(result.stdout[result.stdout.index("[[") :]), np.float32)


def llama_cpp_scores(path):
    pairs = [f"{QUERY}\t{line}" for line in LINES]
    return llama_cpp(path, pairs, "--pooling", "rank", "--embd-normalize", "-1")[:, 0]


def with_llama_cpp(test):
    is_missing = pytest.mark.skipif(not LLAMA_EMBEDDING.exists(), reason="left out: scripts/setup installs llama.cpp")
    return pytest.mark.slow(needs_llama_cpp_source(is_missing(test)))


@with_llama_cpp
@pytest.mark.parametrize(("family", "mode"), [("bert", "cls"), ("nomic_bert", "mean"), ("qwen3", "lasttoken")])
def test_an_embedder_from_llama_cpps_converter(family, mode, tmp_path):
    write_modules(tmp_path, family, st.sentence_transformer.modules.Pooling(WIDTH, mode))
    expected = embeddings(tmp_path, LINES, normalize_embeddings=True)
    if family != "bert":
        edit(tmp_path / "config.json", **NOMIC if family == "nomic_bert" else {"architectures": ["Qwen3ForCausalLM"]})
    found = ow.models.load(path := converted(tmp_path), "cpu").embed(LINES)
    assert_close(found, expected)
    assert_close(found, llama_cpp(path, LINES), 2e-3)  # it rounds GELU, and a KV cache, to float16
    for device in ow.devices() if family == "nomic_bert" else ():
        assert_close(ow.models.load(path, device).embed(LINES), expected)
    assert_close(ow.models.load(converted(tmp_path, "q8_0"), "cpu").embed(LINES), expected, 3e-2)


@with_llama_cpp
def test_an_xlm_roberta_reranker_from_llama_cpps_converter(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name := "FacebookAI/xlm-roberta-base")
    write_encoder(tmp_path, "xlm-roberta", CLASSIFIER, tokenizer, num_labels=1)
    shutil.copy(hf_hub_download(name, "sentencepiece.bpe.model"), tmp_path)
    model = ow.models.load(path := converted(tmp_path), "cpu")
    texts = [*LINES, "Привет, мир! ﬁ 日本語"]
    assert_close(model.rerank(QUERY, texts), scores(tmp_path, QUERY, texts, activation_fn=torch.nn.Identity()))
    assert_close(model.rerank(QUERY, LINES), llama_cpp_scores(path), 5e-3)


@with_llama_cpp
def test_a_bert_reranker_that_the_converter_has_damaged_warns(classifier):
    with pytest.warns(UserWarning, match="lacks the classifier's hidden layer"):
        model = ow.models.load(path := converted(classifier), "cpu")
    assert_close(model.rerank(QUERY, LINES), llama_cpp_scores(path), 5e-3)


@with_llama_cpp
def test_a_qwen3_reranker_from_llama_cpps_converter(tmp_path):
    path = converted(write_encoder(tmp_path / "qwen3-reranker", "qwen3", "ForCausalLM", max_position_embeddings=512))
    assert_close(ow.models.load(path, "cpu").rerank(QUERY, LINES), llama_cpp_scores(path), 2e-3)


def printed(capsys, *words):
    assert main(["embed", "--device", "cpu", *map(str, words)]) == 0
    return np.array([json.loads(line) for line in capsys.readouterr().out.splitlines()], np.float32)


def test_the_command_prints_or_saves(folder, classifier, tmp_path, capsys):
    expected = ow.models.load(folder, "cpu").embed(LINES)
    assert_close(printed(capsys, "--model", folder, *LINES), expected, 0)
    for encoding, end in [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]:
        (tmp_path / "lines.txt").write_bytes("".join(line + end for line in LINES).encode(encoding))
        assert_close(printed(capsys, "--model", folder, "--lines", tmp_path / "lines.txt"), expected, 0)
    for output, saved in [("out/a.npy", "out/a.npy"), ("out", "out/embeddings.npy")]:
        assert (
            main(["embed", "--device", "cpu", "--model", str(folder), "--output", str(tmp_path / output), *LINES]) == 0
        )
        assert capsys.readouterr().out == f"{tmp_path / saved}: (3, {WIDTH})\n"
        assert_close(np.load(tmp_path / saved), expected, 0)
    ranked = ow.models.load(classifier, "cpu").rerank(QUERY, LINES)
    assert_close(printed(capsys, "--model", classifier, "--query", QUERY, *LINES), ranked, 0)


def test_the_command_names_bad_input(folder, classifier, capsys):
    for words, cause in [
        (["--model", folder, "--no-truncate", TEXTS[4]], f"over the limit of {LIMIT}"),
        (["--model", folder, folder / "config.json"], "is a file: give --lines"),
        (["--model", folder, "--lines", folder / "gone"], "cannot read the text"),
        (["--model", folder, "--map", "a"], "are for photos"),
        (["--model", folder, "--query", "a", "b"], "needs a reranker"),
        (["--model", classifier, "a"], "needs --query"),
        (["--prompt", "a", "b.png"], "--prompt is for texts"),
    ]:
        assert main(["embed", "--device", "cpu", *map(str, words)]) == 2
        error = capsys.readouterr().err
        assert cause in error and error.count("\n") == 1


def benched(capsys, model, status):
    assert (
        main(["bench", "--device", "cpu", "--model", str(model), "--no-ceilings", "--rounds", "1", "--json"]) == status
    )
    return json.loads(capsys.readouterr().out)["rows"]


def test_the_bench_checks_both_sides_before_it_times_them(folder, classifier, capsys, monkeypatch):
    pytest.importorskip("onnxruntime")
    monkeypatch.setattr(encoders, "_CASES", encoders._CASES[:2])
    rows = benched(capsys, classifier, 0)
    assert [list(row["timings"]) for row in rows] == [["opwright", "onnxruntime"]] * 2
    run = EncoderPeer.run
    monkeypatch.setattr(EncoderPeer, "run", lambda *arguments: run(*arguments) + 0.01)
    assert all("from that of onnxruntime" in row["failures"]["opwright"] for row in benched(capsys, folder, 1))
