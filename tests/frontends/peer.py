"""Graphs of one node, run by opwright and by ONNX Runtime."""

import numpy as np
import pytest
from onnx import helper, numpy_helper

import opwright as ow

onnxruntime = pytest.importorskip("onnxruntime", reason="left out: ONNX Runtime is not installed")


def peer_session(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def one_node(op_type, inputs, outputs=1, domain="com.microsoft", fixed=True, constants=(), opset=21, **attributes):
    """The model and its feed. An input may be None. `outputs` is their number, or says which are wanted.

    The inputs at the positions in `constants` are initialisers.
    """
    names = [f"x{at}" if x is not None else "" for at, x in enumerate(inputs)]
    feed = {name: np.asarray(x) for name, x in zip(names, inputs) if name}
    stored = [numpy_helper.from_array(feed.pop(f"x{at}"), f"x{at}") for at in constants if f"x{at}" in feed]
    wanted = [True] * outputs if isinstance(outputs, int) else outputs
    results = [f"y{at}" if each else "" for at, each in enumerate(wanted)]
    declared = [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape if fixed else [None] * x.ndim
        )
        for name, x in feed.items()
    ]
    node = helper.make_node(op_type, names, results, domain=domain, **attributes)
    graph = helper.make_graph([node], op_type, declared, [helper.make_empty_tensor_value_info(y) for y in results if y])
    graph.initializer.extend(stored)
    opsets = [helper.make_opsetid(*each) for each in (("", opset), ("com.microsoft", 1), ("ai.onnx.ml", 3))]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString(), feed


def ours(op_type, inputs, *args, device="cpu", **options):
    model, feed = one_node(op_type, inputs, *args, **options)
    return ow.onnx.InferenceSession(model, device=device).run(None, feed)


def assert_close(got, expected, tolerance=1e-5):
    """Floats are within a share of their output's largest value, and all else is equal."""
    for x, y in zip(got, expected, strict=True):
        assert (x.dtype, x.shape) == (y.dtype, y.shape)
        if y.dtype.kind == "f":
            np.testing.assert_allclose(x, y, rtol=0, atol=tolerance * np.abs(y[np.isfinite(y)]).max(initial=0))
        else:
            np.testing.assert_array_equal(x, y)


def agree(op_type, inputs, *args, device="cpu", tolerance=1e-5, **options):
    model, feed = one_node(op_type, inputs, *args, **options)
    expected = peer_session(model).run(None, feed)
    assert_close(ow.onnx.InferenceSession(model, device=device).run(None, feed), expected, tolerance)


def drawing():
    """A seeded function that draws float32 arrays of a shape."""
    rng = np.random.default_rng(0)
    return lambda *shape: rng.standard_normal(shape, np.float32)
