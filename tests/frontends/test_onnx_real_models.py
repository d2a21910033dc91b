"""Published files against ONNX Runtime, at several lengths in one session."""

import numpy as np
import onnx.parser
import pytest
from peer import peer_session
from real_models import MODELS, errors_of_halves, relative_error

import opwright as ow
from opwright.models.formats.hub import locate_onnx


def sessions(model, device):
    return ow.onnx.InferenceSession(model, device=device), peer_session(model)


def runs(name, lengths, device):
    """For each length, our first output and ONNX Runtime's."""
    both, rng = sessions(locate_onnx(MODELS[name].name), device), np.random.default_rng(0)
    for length in lengths:
        feed = MODELS[name].feed(length, rng)
        yield [session.run(None, feed)[0] for session in both]


def minilm(device):
    for got, expected in runs("minilm", (24, 9, 100, 2), device):
        assert relative_error(got, expected) < 1e-5


def minilm_on_a_padded_batch(device):
    feed = MODELS["minilm"].feed(60, np.random.default_rng(0))
    feed = {name: x.reshape(3, 20) for name, x in feed.items()}
    feed["attention_mask"] = (np.arange(20) < [[20], [3], [11]]).astype(np.int64)
    got, expected = (session.run(None, feed)[0] for session in sessions(locate_onnx(MODELS["minilm"].name), device))
    assert relative_error(got, expected) < 1e-5


def piper(device):
    for got, expected in runs("piper", (41, 57, 90), device):
        assert relative_error(got, expected) < 1e-3


def minilm_in_int8(device):
    """Once an activation rounds the other way, the runs drift apart by as much as quantising costs. ONNX Runtime
    differs from itself by up to 0.13 when its optimiser is off. With few tokens that seldom happens."""
    lengths = (*range(4, 12), 24, 100)
    ours, theirs = zip(*runs("minilm-int8", lengths, device))
    assert np.median(list(map(relative_error, ours, theirs))) < 1e-5
    exact, rng = peer_session(locate_onnx(MODELS["minilm"].name)), np.random.default_rng(0)
    for length, got, expected in zip(lengths, ours, theirs):
        (unquantised,) = exact.run(None, MODELS["minilm"].feed(length, rng))
        assert relative_error(got, expected) < relative_error(expected, unquantised)


def kokoro(device):
    """Both halves are compared. The first ends in the sine of thousands of radians, which costs it digits."""
    path, rng = locate_onnx(MODELS["kokoro"].name), np.random.default_rng(0)
    feeds = [MODELS["kokoro"].feed(length, rng) for length in (7, 5)]
    for spectrum_error, waveform_error in errors_of_halves(path, feeds, device):
        print(f"spectrum {spectrum_error:.1e}, waveform {waveform_error:.1e}")
        assert spectrum_error < 1e-2 and waveform_error < 1e-4


each_file = pytest.mark.parametrize("check", [minilm, minilm_on_a_padded_batch, minilm_in_int8, piper, kokoro])


@pytest.mark.long
@each_file
def test_on_the_cpu(check):
    check("cpu")


@pytest.mark.slow
@each_file
def test_on_each_device(check, device):
    check(device)


def test_an_exported_atan2_keeps_its_values_on_the_axes():
    """Kokoro's waveform is all NaN without this."""
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 20]>
        angle (float[9] y, float[9] x) => (float[9] z) <float zero = {0}, float pi = {3.14159265}> {
            slope = Div(y, x)
            a = Atan(slope)
            above = Greater(y, zero)
            more = Add(a, pi)
            less = Sub(a, pi)
            turned = Where(above, more, less)
            left = Less(x, zero)
            z = Where(left, turned, a)
        }""")
    y, x = (np.indices((3, 3), np.float32) - 1).reshape(2, 9)
    (z,) = ow.onnx.InferenceSession(model, device="cpu").run(None, {"y": y, "x": x})
    np.testing.assert_allclose(z, np.arctan2(y, x), rtol=1e-6)
