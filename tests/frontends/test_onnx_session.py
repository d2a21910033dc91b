"""ONNX Runtime's interface, the ways to give a model, and what is refused."""

import gc
import os
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import onnx
import pytest
from graphs import model_of, session_of
from onnx import TensorProto, helper, numpy_helper
from peer import drawing, onnxruntime, peer_session

import opwright as ow
import opwright.onnx as ort

WEIGHT = drawing()(40, 40)
X = drawing()(3, 40)
DENSE = "dense (float[n, 40] x) => (float[n, 40] y, int64[2] size) { y = MatMul(x, w) size = Shape(y) }"
LOOKUP = "lookup (int64[n] ids) => (float[n, 40] y) { y = Gather(w, ids) }"


def dense():
    return model_of(DENSE, w=WEIGHT)


def assert_runs(source, *args, **options):
    y, size = ort.InferenceSession(source, *args, **options, device="cpu").run(None, {"x": X})
    np.testing.assert_allclose(y, X @ WEIGHT, atol=1e-5)
    assert size.tolist() == [3, 40]


def refusal(source, match):
    with pytest.raises(ValueError, match=match) as caught:
        ort.InferenceSession(source, device="cpu")
    assert isinstance(caught.value, ow.Error)
    return str(caught.value)


def test_it_describes_a_model_as_onnx_runtime_does():
    model = model_of(
        "g (float[n, ?, 3] x, seq(int64[2]) s, optional(float[2]) o, bool b) => (float[n, ?, 3] y) { y = Neg(x) }"
    )
    model.producer_name, model.doc_string, model.model_version = "maker", "Größe", 3
    helper.set_model_props(model, {"rate": "22050"})
    ours, peer = ort.InferenceSession(model, device="cpu"), peer_session(model.SerializeToString())
    for method in ("get_inputs", "get_outputs"):
        mine, theirs = ([(x.name, x.type, x.shape) for x in getattr(each, method)()] for each in (ours, peer))
        assert mine == theirs
    assert vars(ours.get_modelmeta()) == {
        name: getattr(peer.get_modelmeta(), name) for name in vars(ours.get_modelmeta())
    }
    assert ours.get_providers() == peer.get_providers()


def test_options_and_providers():
    for library in (ort, onnxruntime):
        options = library.SessionOptions()
        options.graph_optimization_level = library.GraphOptimizationLevel.ORT_ENABLE_BASIC
        assert_runs(dense(), options)
    assert ort.get_available_providers()[-1] == "CPUExecutionProvider"
    with pytest.warns(ow.FallbackWarning, match="AbacusExecutionProvider"):
        session = ort.InferenceSession(dense(), providers=["AbacusExecutionProvider", ("CPUExecutionProvider", {})])
    assert session.device == ow.device("cpu")


def test_outputs_by_name_and_inputs_in_any_form():
    session = ort.InferenceSession(dense(), device="cpu")
    (expected,) = session.run(["y"], {"x": X})
    frozen = X.copy()
    frozen.flags.writeable = False
    for x in (X.tolist(), np.asfortranarray(X), X.astype(">f4"), frozen, ow.tensor(X, device="cpu")):
        size, y = session.run(["size", "y"], {"x": x})
        np.testing.assert_allclose(y, expected, atol=1e-5)
        assert size.tolist() == [3, 40]
    assert session.run([], {"x": X[:0]})[0].shape == (0, 40)
    assert session.run_on_device(["y"], {"x": X})[0].numpy().tolist() == expected.tolist()


def test_results_belong_to_the_caller():
    text = """g (float[3, 40] x) => (float[3, 40] x, float[40, 40] w, float[2] c) {
        c = Constant<value_floats = [1.0, 2.0]>()
    }"""
    session = session_of(text, w=WEIGHT)
    x = X.copy()
    for result in session.run(None, {"x": x}):
        result[...] = 0
    assert [each.tolist() for each in session.run(None, {"x": x})] == [X.tolist(), WEIGHT.tolist(), [1, 2]]


def test_an_initialiser_that_is_an_input_is_its_default(tmp_path):
    text = "g (float[3, 40] x, float[40, 40] w) => (float[3, 40] y) { p = MatMul(x, w) y = MatMul(p, v) }"
    onnx.save(model_of(text, w=WEIGHT, v=np.eye(40, dtype=np.float32)), path := tmp_path / "m.onnx")
    session = ort.InferenceSession(path, device="cpu")
    path.unlink()
    assert [each.name for each in session.get_inputs()] == ["x"]
    assert [each.name for each in session.get_overridable_initializers()] == ["w"]
    np.testing.assert_allclose(session.run(None, {"x": X, "w": 2 * WEIGHT})[0], 2 * X @ WEIGHT, atol=1e-4)
    np.testing.assert_allclose(session.run(None, {"x": X})[0], X @ WEIGHT, atol=1e-4)


@pytest.mark.parametrize(
    ("outputs", "feed", "kind", "message"),
    [
        (None, {"X": X}, ValueError, "no input 'X': its inputs are 'x'"),
        (None, {}, ValueError, r"lacks 'x', a tensor\(float\) of the shape \['n', 40\]"),
        (None, {"x": X.astype(float)}, TypeError, r"'x' must be a tensor\(float\), not tensor\(double\)"),
        (None, {"x": X[:, :7]}, ValueError, r"'x' must have the shape \['n', 40\], not \[3, 7\]"),
        (None, {"x": X[0]}, ValueError, r"must have the shape \['n', 40\], not \[40\]"),
        (None, {"x": None}, TypeError, "not NoneType"),
        (None, {"x": [[1], [2, 3]]}, TypeError, "is no array"),
        (None, [X], TypeError, "input_feed must be a dict"),
        (["z"], {"x": X}, ValueError, "no output 'z': its outputs are 'y', 'size'"),
        ("y", {"x": X}, TypeError, "output_names must be a list"),
    ],
)
def test_a_wrong_call_says_what_was_expected(outputs, feed, kind, message):
    with pytest.raises(kind, match=message) as caught:
        ort.InferenceSession(dense(), device="cpu").run(outputs, feed)
    assert isinstance(caught.value, ow.Error)


def test_an_error_of_a_run_names_its_node():
    session = session_of("g (float[n] a, float[m] b) => (float[n] y) { [the_sum] y = Add(a, b) }")
    with pytest.raises(ow.Error, match=r"Add node 'the_sum'.*\(2,\).*\(3,\)"):
        session.run(None, {"a": [1, 2], "b": [1, 2, 3]})
    assert session.run(None, {"a": [1, 2], "b": [1, 2]})[0].tolist() == [2, 4]


def test_a_wrong_index_is_raised_in_its_own_thread():
    session = session_of(LOOKUP, w=WEIGHT)

    def work(index):
        for _ in range(150):
            if index < 40:
                assert session.run(None, {"ids": [0, index]})[0].tolist() == WEIGHT[[0, index]].tolist()
            else:
                with pytest.raises(IndexError, match=str(index)):
                    session.run(None, {"ids": [0, index]})

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, [3, 41, 5, 77]))


def test_a_dropped_session_frees_its_weights_at_once():
    session = ort.InferenceSession(dense(), device="cpu")
    session.run(None, {"x": X})
    model = weakref.ref(session._models[frozenset()])
    gc.collect()
    del session
    assert model() is None


def saved_apart(folder, location="weights.bin"):
    """The model's path. Its weights are in weights.bin beside it, whatever `location` it gives for them."""
    folder.mkdir(exist_ok=True)
    model = dense()
    onnx.save(model, folder / "m.onnx", save_as_external_data=True, location="weights.bin")
    next(entry for entry in model.graph.initializer[0].external_data if entry.key == "location").value = location
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    return folder / "m.onnx"


def test_a_model_in_any_form(tmp_path):
    onnx.save(dense(), path := tmp_path / "größe 1.onnx")
    listed = dense()
    listed.graph.initializer[0].CopyFrom(helper.make_tensor("w", TensorProto.FLOAT, WEIGHT.shape, WEIGHT.ravel()))
    sparse = model_of(DENSE)
    parts = numpy_helper.from_array(WEIGHT.ravel()[::-1], "w"), numpy_helper.from_array(np.arange(WEIGHT.size)[::-1])
    sparse.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, WEIGHT.shape))
    unsorted = dense()
    unsorted.graph.node.reverse()
    messages = [each.SerializeToString() for each in (listed, sparse, unsorted)]
    for source in (path, str(path), path.read_bytes(), dense(), *messages, saved_apart(tmp_path)):
        assert_runs(source)


def test_external_data_of_bytes_needs_a_folder(tmp_path):
    data = saved_apart(tmp_path).read_bytes()
    refusal(data, "must be given by its path")
    options = ort.SessionOptions()
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(tmp_path))
    assert_runs(data, options)


def test_a_model_and_its_data_may_both_be_links(tmp_path):
    """As they are in Hugging Face's cache."""
    saved_apart(tmp_path / "blobs")
    (tmp_path / "snapshot").mkdir()
    for name in ("m.onnx", "weights.bin"):
        (tmp_path / "snapshot" / name).symlink_to(tmp_path / "blobs" / name)
    assert_runs(tmp_path / "snapshot" / "m.onnx")


@pytest.mark.parametrize("location", ["../weights.bin", "..\\weights.bin", "{}/weights.bin", "C:weights.bin", "link"])
def test_external_data_outside_the_folder_is_refused(tmp_path, location):
    saved_apart(tmp_path)
    path = saved_apart(tmp_path / "inner", location.format(tmp_path))
    (tmp_path / "inner" / "link").symlink_to(tmp_path / "weights.bin")
    refusal(path, "'w'.*outside the model's folder")


def test_external_data_that_is_short_or_missing(tmp_path):
    path = saved_apart(tmp_path)
    os.truncate(tmp_path / "weights.bin", 100)
    refusal(path, "'w'.*past the end")
    (tmp_path / "weights.bin").unlink()
    refusal(path, "weights.bin does not exist")


def test_what_is_no_model(tmp_path):
    refusal(tmp_path / "none.onnx", "does not exist")
    refusal(tmp_path, "is not a file")
    whole = dense().SerializeToString()
    files = {
        b"": "is empty",
        whole[: len(whole) // 2]: "ends too soon",
        b"<!DOCTYPE html>": "not an ONNX model",
        b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n": "Git LFS",
    }
    for data, message in files.items():
        (tmp_path / "m.onnx").write_bytes(data)
        refusal(tmp_path / "m.onnx", message)
    with pytest.raises(TypeError, match="not int"):
        ort.InferenceSession(3)
    for dims in ([40, 41], [-40, -40], [2**40, 2**40]):
        model = dense()
        model.graph.initializer[0].dims[:] = dims
        refusal(model, "the tensor 'w'")
        refusal(model.SerializeToString(), "the tensor 'w'")


def test_damage_anywhere_gives_our_errors_alone():
    text = """g (float[n, 40] x) => (float[n, ?] y) {
        c = Constant<value = bool {1}>()
        p = local.Twice<alpha = 0.5>(x)
        y = If(c) <
            then_branch = a () => (float[n, ?] t) { t = MatMul(p, w) },
            else_branch = b () => (float[n, ?] e) { e = Neg(p) }>
    }
    <domain: "local", opset_import: ["" : 18]> Twice <alpha> (a) => (b) { b = Elu<alpha: float = @alpha>(a) }"""
    whole = model_of(text, w=WEIGHT).SerializeToString()
    start = whole.index(WEIGHT.tobytes())
    rng = np.random.default_rng(0)
    loaded = 0
    for at in [*range(start), *range(start + WEIGHT.nbytes, len(whole))] * 2:
        damaged = bytearray(whole)
        damaged[at] ^= rng.choice([1, 2, 8, 128, 255])
        with suppress(ow.Error):
            session = ort.InferenceSession(damaged, device="cpu")
            loaded += 1
            session.get_inputs(), session.get_outputs(), session.run(None, {"x": X})
    assert 0 < loaded < len(whole) - WEIGHT.nbytes


def test_unsupported_operators_are_all_listed():
    text = """g (float[1] x, bool c) => (float[1] y) {
        [first] a = Frobnicate(x)
        [second] b = Frobnicate(a)
        [foreign] d = acme.Widget(b)
        y = If(c) <
            then_branch = p () => (float[1] t) { [inner] t = local.Gadget(d) },
            else_branch = q () => (float[1] e) { e = Neg(x) }>
    }"""
    message = refusal(model_of(text), "does not support")
    for part in ("Frobnicate (opset 18): 'first', 'second'", "acme.Widget", "'foreign'", "local.Gadget", "'inner'"):
        assert part in message


@pytest.mark.parametrize(
    ("nodes", "opset", "message"),
    [
        ("[p] a = Add(x, y) [q] y = Neg(a)", 18, "cycle of 2 nodes: Add node 'p', Neg node 'q'"),
        ("y = Add(x, y)", 18, "cycle of 1"),
        ("y = Add(x, ghost)", 18, "reads 'ghost', which nothing defines"),
        ("a = Neg(x)", 18, "returns 'y', which nothing defines"),
        ("y = Neg(x) y = Abs(x)", 18, "'y' is defined twice"),
        ("y = Add(x)", 18, "has 1 inputs, and takes at least 2"),
        ("y = Cast(x)", 18, "lacks the attribute to"),
        ("y = Add<broadcast = 1, axis = 0>(x, x)", 6, r"Add \(opset 6, outside 7 to"),
        ("y = Relu(x)", 999, r"Relu \(opset 999, outside 7 to"),
    ],
)
def test_a_broken_graph_is_refused(nodes, opset, message):
    refusal(model_of(f"g (float[1] x) => (float[1] y) {{ {nodes} }}", opset), message)


def nested(depth):
    def branch(level):
        node = helper.make_node("Neg", ["x"], [f"y{level}"])
        if level < depth:
            other = branch(depth + level + 1)
            node = helper.make_node("If", ["c"], [f"y{level}"], then_branch=branch(level + 1), else_branch=other)
        return helper.make_graph([node], "g", [], [helper.make_tensor_value_info(f"y{level}", TensorProto.FLOAT, [1])])

    model = model_of("g (float[1] x, bool c) => (float[1] y0) { y0 = Neg(x) }")
    model.graph.node[0].CopyFrom(branch(0).node[0])
    return model


def test_the_limit_on_nesting():
    assert ort.InferenceSession(nested(24), device="cpu").run(None, {"x": [2], "c": True})[0].tolist() == [-2]
    refusal(nested(25), "nested more than 24 deep")


def test_functions_that_never_end_are_refused():
    def function(name, body):
        return f'<domain: "local", opset_import: ["" : 18, "local" : 1]> {name} (a) => (b) {{ {body} }}\n'

    graph = "g (float[1] x) => (float[1] y) { y = local.F0(x) }\n"
    refusal(model_of(graph + function("F0", "b = local.F0(a)")), "calls itself")
    doubling = [function(f"F{at}", f"h = local.F{at + 1}(a) b = local.F{at + 1}(h)") for at in range(22)]
    refusal(model_of("".join([graph, *doubling, function("F22", "b = Neg(a)")])), "more than 1,000,000 nodes")


def chain(count):
    nodes = " ".join(f"y{at + 1} = {'Add' if at % 2 else 'Mul'}(y{at}, w{at})" for at in range(count))
    weights = {f"w{at}": np.ones(1, np.float32) for at in range(count)}
    return model_of(f"g (float[1] y0) => (float[1] y{count}) {{ {nodes} }}", **weights)


def calls_to_load(model):
    """A measure of time that a busy machine does not change."""
    calls = [0]

    def count(*_):
        calls[0] += 1

    sys.setprofile(count)
    try:
        ort.InferenceSession(model, device="cpu")
    finally:
        sys.setprofile(None)
    return calls[0]


def test_loading_is_linear():
    ort.InferenceSession(chain(2), device="cpu")
    assert calls_to_load(chain(10_000)) < 10.5 * calls_to_load(chain(1_000))


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak from /proc")
def test_loading_holds_the_weights_once(tmp_path):
    weights = {f"w{at}": np.ones((1024, 2048), np.float32) for at in range(12)}
    onnx.save(model_of(f"g () => (float[?, ?] y) {{ y = Sum({', '.join(weights)}) }}", **weights), tmp_path / "m.onnx")
    onnx.save(dense(), tmp_path / "small.onnx")
    script = """if True:
        import re, opwright.onnx as ort
        for name in ("small.onnx", "m.onnx"):
            session = ort.InferenceSession(name, device="cpu")
            print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])"""
    before, after = map(int, subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path).split())
    assert (after - before) * 1024 < 1.3 * (tmp_path / "m.onnx").stat().st_size
