"""`opwright run`, on a small model that each test writes."""

import sys

import numpy as np
import onnx.parser
import pytest

from opwright.cli import main

SCALED = """
    scaled (float[batch, 3] x, int64[batch] ids, float gain) => (float[batch, 3] y, int64[batch] file) {
        y = Mul(x, gain)
        file = Add(ids, ids)
    }"""
X = np.arange(6, dtype=np.float32).reshape(2, 3)


def write(graph, path="model.onnx"):
    onnx.save(onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21, "ai.onnx.ml" : 3]> {graph}'), path)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Gives the exit status, and what was printed and complained."""
    monkeypatch.chdir(tmp_path)
    write(SCALED)
    np.save("x.npy", X)

    def run(words):
        return main(["run", "--device", "cpu", *words.split()]), *capsys.readouterr()

    return run


def test_inputs_are_files_values_or_random_and_share_their_sizes(run):
    assert run("model.onnx -i x.npy gain=2 ids=5:7 -o out.npz")[0] == 0
    with np.load("out.npz") as out:
        np.testing.assert_array_equal(out["y"], 2 * X)
        assert out["file"].shape == (2,) and set(out["file"]) <= {10, 12}
    np.savez("feed.npz", x=X, gain=np.float32(-1))
    assert run("model.onnx -i feed.npz ids=[1,2] -o out.npy")[0] == 0
    np.testing.assert_array_equal(np.load("out.npy"), -X)


def test_random_inputs_follow_the_seed_and_the_sizes(run):
    results = []
    for words in ("--size batch=4", "--size x=4x3 ids=4", "--size batch=4 --seed 1"):
        assert run(f"model.onnx {words} -o out.npy")[0] == 0
        results.append(np.load("out.npy"))
    assert results[0].shape == (4, 3)
    assert np.array_equal(results[0], results[1]) and not np.array_equal(results[0], results[2])


def test_explain_lists_the_kernels_and_profile_times_them(run):
    explained, profiled = (run(f"model.onnx --{option}")[1] for option in ("explain", "profile"))
    assert "multiply" in explained and " us " not in explained
    assert "multiply" in profiled and " us " in profiled


def test_a_comparison_gives_the_exit_status(run):
    status, out, _ = run("model.onnx --compare --size batch=5")
    assert (status, out.count("agrees")) == (0, 2)
    write("noisy (float[64] x) => (float[64] y, float[64] z) { y = RandomNormalLike(x) z = Neg(x) }")
    status, out, _ = run("model.onnx --compare")
    assert status == 1 and "DIFFERS  y" in out and "agrees   z" in out
    assert run("model.onnx --compare --tolerance 10")[0] == 0


def test_sequences_and_maps_are_shown_and_compared(run):
    write("""
        parts (float[2, 2] x) => (seq(float[1, 2]) rows, seq(map(string, float)) scores) {
            rows = SplitToSequence(x)
            scores = ai.onnx.ml.ZipMap <classlabels_strings = ["no", "yes"]> (x)
        }""")
    status, out, _ = run("model.onnx --compare")
    assert status == 0 and "agrees  rows.1" in out and "agrees  scores.1.yes" in out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("absent.onnx", "'absent.onnx' does not exist"),
        ("x.npy", "x.npy"),
        (".", "is not a file"),
        ("model.onnx -i absent.npy", "cannot read 'absent.npy'"),
        ("model.onnx -i model.onnx", "not a .npy or .npz file"),
        ("model.onnx -i z=1", "no input 'z'; it has x, ids, gain"),
        ("model.onnx -i z=x.npy", "no input 'z'; it has x, ids, gain"),
        ("model.onnx -i ids=x.npy", "must be a tensor(int64), not tensor(float)"),
        ("model.onnx -i x=[1,2]", "must have the shape ['batch', 3]"),
        ("model.onnx -i ids=1.5", "does not fit int64"),
        ("model.onnx -i ids=9:2", "range LOW:HIGH"),
        ("model.onnx -i x.npy x.npy x.npy x.npy", "4 files have no name"),
        ("model.onnx --size length=2", "for a dimension (batch)"),
        ("model.onnx --size batch=-1", "is not like 8"),
        ("model.onnx --size batch=999999999999", "memory"),
        ("model.onnx --repeat -1", "--repeat is -1"),
        ("model.onnx --threads 0", "0"),
        ("model.onnx --tolerance 1", "needs --compare"),
        ("model.onnx -o out.txt", "must end in .npy or .npz"),
        ("model.onnx -o absent/out.npy", "no folder 'absent'"),
        ("model.onnx --device cpuu", "did you mean 'cpu'"),
    ],
)
def test_bad_input_is_one_line_and_status_2(run, words, message):
    status, _, complaint = run(words)
    assert status == 2 and message in complaint and complaint.count("\n") == 1, complaint


def test_a_comparison_says_what_to_install(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    status, out, complaint = run("model.onnx --compare")
    assert (status, out) == (2, "") and "pip install onnxruntime" in complaint
