"""Gathers, scatters, selections and random tensors, where onnx's node cases leave something out."""

import numpy as np
import pytest
from onnx import TensorProto
from peer import agree, assert_close, drawing, one_node, ours, peer_session

import opwright as ow

draw = drawing()
X = draw(4, 5, 6)
WHOLE = np.random.default_rng(0).integers(-2, 2, (3, 7, 2))
COUNT = 40_000


@pytest.mark.parametrize(
    ("op_type", "inputs", "outputs", "attributes"),
    [
        ("GatherElements", [X, WHOLE], 1, {"axis": 1}),
        ("GatherElements", [X, WHOLE[:1, :, :1]], 1, {"axis": -2}),
        ("GatherND", [X[:3], WHOLE], 1, {"batch_dims": 1}),
        ("ScatterElements", [X, WHOLE, draw(3, 7, 2)], 1, {"axis": 1, "reduction": "add"}),
        ("ScatterND", [X, WHOLE, draw(3, 7, 6)], 1, {"reduction": "max"}),
        ("ScatterND", [X, WHOLE[0, :0], draw(0, 6)], 1, {}),
        ("NonZero", [np.float32(2)], 1, {}),
        ("NonZero", [X > 9], 1, {}),
        ("Compress", [X, X[0, 0] > 0], 1, {"axis": 0}),
        ("Unique", [WHOLE], 4, {"sorted": 0}),
        ("Unique", [WHOLE[:2, :, :1] // 2], 4, {"sorted": 0, "axis": 1}),
        ("Det", [draw(2, 9, 9)], 1, {}),
    ],
)
def test_it_agrees_with_onnx_runtime(op_type, inputs, outputs, attributes):
    agree(op_type, inputs, outputs, domain="", **attributes)


@pytest.mark.parametrize(("op_type", "outputs"), [("NonZero", 1), ("Unique", 4)])
def test_one_session_follows_the_count(op_type, outputs):
    model, _ = one_node(op_type, [WHOLE], outputs, domain="", fixed=False)
    session, peer = ow.onnx.InferenceSession(model, device="cpu"), peer_session(model)
    for x in (WHOLE, WHOLE // 2, WHOLE * 0, np.tile(WHOLE, (2, 3, 1)) + np.arange(2), WHOLE[:1, :1, :1]):
        assert_close(session.run(None, {"x0": x}), peer.run(None, {"x0": x}))


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "mean", "std"),
    [
        ("RandomUniform", [], {"shape": [COUNT], "low": 1.0, "high": 4.0}, 2.5, 0.75**0.5),
        ("RandomUniformLike", [np.zeros(COUNT, np.int32)], {"dtype": TensorProto.FLOAT16}, 0.5, 12**-0.5),
        ("RandomNormal", [], {"shape": [2, COUNT // 2], "mean": -1.0, "scale": 3.0}, -1, 3),
        ("RandomNormalLike", [np.zeros(COUNT)], {}, 0, 1),
        ("Bernoulli", [np.full(COUNT, 0.2, np.float32)], {"dtype": TensorProto.BOOL}, 0.2, 0.4),
        ("Dropout", [np.ones(COUNT, np.float32), np.float32(0.2), np.True_], {}, 1, 0.5),
    ],
)
def test_a_random_tensor_has_its_moments(op_type, inputs, attributes, mean, std):
    (y,) = ours(op_type, inputs, domain="", **attributes, seed=1 if op_type == "Dropout" else 1.0)
    assert y.size == COUNT
    assert (y.mean(dtype=float), y.std(dtype=float)) == pytest.approx((mean, std), abs=4 * std / COUNT**0.5)


def test_multinomial_draws_from_each_rows_logits():
    chances = np.float32([[0, 0.25, 0, 0.75, 0], [0.5, 0.1, 0.1, 0.1, 0.2]])
    with np.errstate(divide="ignore"):
        (y,) = ours("Multinomial", [np.log(chances) + 200], domain="", sample_size=COUNT, seed=1.0)
    shares = np.array([np.bincount(row, minlength=5) for row in y]) / COUNT
    assert y.dtype == np.int32
    assert (np.abs(shares - chances) <= 4 * np.sqrt(chances / COUNT)).all()


@pytest.mark.parametrize("seed", [{}, {"seed": 3.0}])
def test_each_run_draws_anew_and_a_seed_repeats_the_runs(seed):
    model, _ = one_node("RandomNormal", [], domain="", shape=[8], **seed)
    sessions = [ow.onnx.InferenceSession(model, device="cpu") for _ in range(2)]
    first, second = ([session.run(None, {})[0].tolist() for _ in range(2)] for session in sessions)
    assert first[0] != first[1]
    assert (first == second) == bool(seed)
