"""The passes that recognise patterns: each spelling is found, near misses are not, and values equal eager calls'."""

from math import inf, nan, pi, sqrt

import numpy as np
import pytest
from numpy.testing import assert_allclose

import opwright as ow
from opwright.compiler import constants

RNG = np.random.default_rng(0)
LOWEST = float(np.finfo(np.float32).min)


def normal(*shape, dtype="float32", device="cpu"):
    return ow.tensor(RNG.standard_normal(shape).astype(dtype), device=device)


def scalar(value, dtype="float32"):
    """As ONNX files hold their numbers."""
    return ow.tensor(np.array(value, dtype), device="cpu")


def kernels(function, *args):
    return [kernel.operators for kernel in ow.compile(function).explain(*args).kernels]


def names(function, *args):
    return [name for operators in kernels(function, *args) for name in operators]


def assert_agrees(function, *args, tolerance=2e-5):
    """With the same function run one operator at a time, NaNs and layouts included."""
    results = [each if isinstance(each, tuple) else (each,) for each in (ow.compile(function)(*args), function(*args))]
    for ours, eager in zip(*results, strict=True):
        assert ours._layout is eager._layout
        assert_allclose(ours.numpy(), eager.numpy(), rtol=tolerance, atol=tolerance)


def mean(x, axis=-1):
    return ow.mean(x, axis, keepdims=True)


GAIN, SHIFT, TWO, EPS = normal(16), normal(16), scalar(2), scalar(1e-3)


def centred(x, axis=-1):
    return x - mean(x, axis)


def llama_norm(x):
    wide = x.astype("float16").astype("float32")
    return (wide * ow.rsqrt(mean(wide**2) + 1e-3)).astype("float16")


NORMS = {
    "onnx": ("layer_norm", lambda x: centred(x) / ow.sqrt(mean(centred(x) ** TWO) + EPS) * GAIN + SHIFT),
    "aten": ("layer_norm", lambda x: centred(x) * ow.rsqrt(ow.var(x, -1, keepdims=True) + 1e-3) * GAIN + SHIFT),
    "sums": ("layer_norm", lambda x: centred(x) * (1 / (ow.sum(ow.square(centred(x)), -1)[..., None] / 16) ** 0.5)),
    "two axes": ("layer_norm", lambda x: centred(x, (1, 2)) / ow.sqrt(1e-3 + mean(centred(x, (1, 2)) ** 2, (1, 2)))),
    "onnx rms": ("rms_norm", lambda x: GAIN * (x * (1 / ow.sqrt(mean(x * x) + EPS)))),
    "reciprocal": ("rms_norm", lambda x: ow.reciprocal(ow.sqrt(mean(x * x) + EPS)) * x),
    "power": ("rms_norm", lambda x: x * (mean(x**2) + 1e-3) ** -0.5),
}


@pytest.mark.parametrize("spelling", NORMS)
def test_a_norm_in_pieces_is_one_operator(spelling):
    name, function = NORMS[spelling]
    x = normal(2, 3, 16)
    assert kernels(function, x) == [(name,)]
    assert_agrees(function, x)


def test_a_norm_is_found_around_casts_a_gain_and_other_readers():
    x = normal(2, 3, 16)
    for function in (llama_norm, lambda x: GAIN * centred(x) / ow.sqrt(mean(centred(x) ** 2) + 1e-3)):
        (found,) = kernels(function, x)
        assert "mean" not in found
        assert_agrees(function, x, tolerance=1e-3)

    def with_statistics(x):
        inverse = ow.rsqrt(mean(x * x) + 1e-3)
        return x * inverse, inverse

    assert "rms_norm" in names(with_statistics, x)
    assert_agrees(with_statistics, x)


NOT_NORMS = {
    "another value": lambda x: ow.exp(x) * ow.rsqrt(mean(x * x) + 1e-3),
    "transposed value": lambda x: x.T * ow.rsqrt(mean(x * x) + 1e-3),
    "broadcast across": lambda x: x * ow.rsqrt(ow.mean(x * x, -1) + 1e-3),
    "mean of the columns": lambda x: centred(x, 0) * ow.rsqrt(ow.var(x, -1, keepdims=True) + 1e-3),
    "not centred": lambda x: x * ow.rsqrt(ow.var(x, -1, keepdims=True) + 1e-3),
    "unbiased": lambda x: centred(x) * ow.rsqrt(ow.var(x, -1, ddof=1, keepdims=True) + 1e-3),
    "eps outside": lambda x: x / (ow.sqrt(mean(x * x)) + 1e-3),
    "negative eps": lambda x: x / ow.sqrt(mean(x * x) + -1e-3),
    "fourth power": lambda x: x * ow.rsqrt(mean(x**4) + 1e-3),
    "wrong count": lambda x: x * ow.rsqrt(ow.sum(x * x, -1, keepdims=True) / 15),
    "rounded value": lambda x: x.astype("float16") * ow.rsqrt(mean(x * x) + 1e-3),
}


@pytest.mark.parametrize("spelling", NOT_NORMS)
def test_what_only_resembles_a_norm_is_left(spelling):
    assert not {"rms_norm", "layer_norm"} & set(names(NOT_NORMS[spelling], normal(16, 16)))


def test_a_piece_is_not_read_again_after_its_state_changed():
    def function(state):
        x = state.value
        inverse = ow.rsqrt(mean(x * x))
        state.assign(2.0)
        return x * inverse

    assert_allclose(ow.compile(function)(ow.State(ow.ones((2, 16), device="cpu"))), 2)


ROOT_TWO, HALF, C = scalar(sqrt(2)), scalar(0.5), sqrt(2 / pi)
ACTIVATIONS = {
    "onnx": ("gelu", lambda x: x * (ow.erf(x / ROOT_TWO) + 1) * HALF),
    "aten": ("gelu", lambda x: (x * 0.5) * (1 + ow.erf(x * sqrt(0.5)))),
    "gpt-2": ("gelu", lambda x: 0.5 * x * (1 + ow.tanh(C * (x + 0.044715 * x**3)))),
    "bloom": ("gelu", lambda x: x * (0.5 * (1 + ow.tanh(0.79788456 * x * (1 + 0.044715 * x * x))))),
    "quick": ("gelu", lambda x: x * ow.sigmoid(1.702 * x)),
    "sigmoid": ("silu", lambda x: ow.sigmoid(x) * x),
    "exp": ("silu", lambda x: x / (1 + ow.exp(-x))),
}


@pytest.mark.parametrize("spelling", ACTIVATIONS)
def test_an_activation_in_pieces_is_one_operator(spelling):
    name, function = ACTIVATIONS[spelling]
    x = ow.tensor(np.float32([*np.linspace(-9, 9, 28), -inf, inf, nan, 0]), device="cpu")
    assert kernels(lambda x: function(x * 2 + 1), x) == [("multiply", "add", name)]
    assert_agrees(function, x)


def test_what_only_resembles_an_activation_is_left():
    for function in (
        lambda x, y: x * 0.5 * (1 + ow.erf(x / 1.414)),
        lambda x, y: x * 0.5 * (1 + ow.erf(y / ROOT_TWO)),
        lambda x, y: x * 0.5 * (1 + ow.erf(x.T / ROOT_TWO)),
        lambda x, y: x * 0.5 * (2 + ow.erf(x / ROOT_TWO)),
        lambda x, y: 0.5 * x * (1 + ow.tanh(C * (x + 0.044715 * x**2))),
        lambda x, y: x * ow.sigmoid(y),
        lambda x, y: x / (1 + ow.exp(x)),
    ):
        assert not {"gelu", "silu"} & set(names(function, normal(4, 4), normal(4, 4)))


def pieces(x, axis=-1):
    weights = ow.exp(x - ow.max(x, axis, keepdims=True))
    return weights / ow.sum(weights, axis, keepdims=True)


def guarded(x, softmax=pieces):
    """PyTorch's `_safe_softmax`."""
    hidden = ow.logical_not(ow.any(ow.logical_not(x == -inf), -1, keepdims=True))
    return ow.where(hidden, ow.zeros_like(x), softmax(x))


@pytest.mark.parametrize("function", [pieces, lambda x: pieces(x.T, 0), guarded, lambda x: guarded(x, ow.softmax)])
def test_softmax_in_pieces_keeps_its_meaning_for_rows_that_are_not_finite(function):
    x = RNG.standard_normal((5, 16)).astype(np.float32)
    x[0], x[1, 3], x[2, 3], x[3, 3] = -inf, -inf, inf, nan
    x = ow.tensor(x, device="cpu")
    assert set(names(function, x)) - {"copy"} == {"softmax"}
    assert_agrees(function, x)


def test_what_only_resembles_softmax_is_left():
    for function in (
        lambda x: ow.exp(x) / ow.sum(ow.exp(x), -1, keepdims=True),
        lambda x: (e := ow.exp(x - ow.max(x, 0, keepdims=True))) / ow.sum(e, -1, keepdims=True),
        lambda x: (e := ow.exp(x - ow.max(x, -1, keepdims=True))) / ow.sum(e, -1),
    ):
        assert "softmax" not in names(function, normal(8, 8))
    assert "where" in names(lambda x: ow.where(ow.any(x == -inf, -1)[:, None], 0.0, ow.softmax(x)), normal(8, 8))


def keys(k):
    return k.transpose(0, 1, 3, 2)


def bias(keep, fill=-inf):
    return ow.where(keep, 0.0, fill)


def by_bmm(q, k, v, keep):
    """As ATen's `matmul` is decomposed."""
    logits = (q * 0.5).reshape(8, 6, 16) @ (keys(k) * 0.5).reshape(8, 16, 6)
    weights = ow.copy(guarded(logits.reshape(2, 4, 6, 6) + bias(keep)))
    return (weights.reshape(8, 6, 6) @ v.reshape(8, 6, 16)).reshape(2, 4, 6, 16)


def repeated(x):
    return ow.broadcast_to(x[:, :2, None], (2, 2, 2, 6, 16)).reshape(2, 4, 6, 16)


def without_nan(weights):
    return ow.where(ow.isnan(weights), 0.0, weights)


FOUR = scalar(4)
ATTENTIONS = {
    "plain": lambda q, k, v, keep: ow.softmax(q @ keys(k) / FOUR) @ v,
    "lowest": lambda q, k, v, keep: ow.softmax(q @ keys(k) * 0.25 + bias(keep, LOWEST)) @ v,
    "where": lambda q, k, v, keep: ow.softmax(ow.where(keep, (q / 4) @ keys(k), LOWEST)) @ v,
    "masked_fill": lambda q, k, v, keep: ow.softmax(ow.where(~keep, -inf, q @ keys(k))) @ v,
    "options": lambda q, k, v, keep: ow.softmax(q @ keys(k), scale=0.25, mask=bias(keep)) @ v,
    "soft cap": lambda q, k, v, keep: ow.softmax(ow.tanh(q @ keys(k) / 8) * 2 + bias(keep)) @ v,
    "pieces": lambda q, k, v, keep: pieces(q @ keys(k) / 4 + bias(keep)) @ v,
    "NaN guard": lambda q, k, v, keep: without_nan(pieces(q @ keys(k) / 4 + bias(keep))) @ v,
    "bmm": by_bmm,
    "expand": lambda q, k, v, keep: ow.softmax(q @ (keys(repeated(k)) * 0.25)) @ repeated(v),
    "repeat": lambda q, k, v, keep: ow.softmax(q @ keys(ow.repeat(k[:, :2], 2, 1)) / 4) @ ow.repeat(v[:, :2], 2, 1),
}


def attention_arguments(device="cpu", dtype="float32"):
    """Heads that are views of tokens, and a mask that hides all keys from one query."""
    keep = RNG.random((2, 1, 6, 6)) < 0.7
    keep[0, 0, 2] = False
    heads = (normal(2, 6, 4, 16, dtype=dtype, device=device).transpose(0, 2, 1, 3) for _ in range(3))
    return *heads, ow.tensor(keep, device=device)


def joined(attend):
    return lambda *args: attend(*args).transpose(0, 2, 1, 3).reshape(2, 6, 64) + 1


@pytest.mark.parametrize("spelling", ATTENTIONS)
def test_attention_in_pieces_is_one_kernel_with_no_copies(spelling):
    args = attention_arguments()
    found = names(joined(ATTENTIONS[spelling]), *args)
    assert "attention" in found and not {"matmul", "softmax", "copy", "repeat", "multiply"} & set(found)
    assert_agrees(ATTENTIONS[spelling], *args)


@pytest.mark.parametrize("spelling", ["lowest", "pieces", "NaN guard"])
@pytest.mark.slow
def test_masked_rows_keep_their_meaning_on_each_device(spelling, device):
    assert_agrees(ATTENTIONS[spelling], *attention_arguments(device))


def test_a_nan_guard_hides_nan_logits_and_not_nan_values():
    q, k, v, keep = (x.numpy() for x in attention_arguments())
    q[0, 0, 0, 0] = v[1, 1, 1, 1] = nan
    assert_agrees(ATTENTIONS["NaN guard"], *(ow.tensor(x, device="cpu") for x in (q, k, v, keep)))


def test_attention_in_float32_over_halves_reads_and_writes_halves():
    def function(q, k, v, keep):
        return by_bmm(*(x.astype("float32") for x in (q, k, v)), keep).astype("float16")

    args = attention_arguments(dtype="float16")
    assert not {"cast", "matmul"} & set(names(function, *args))
    assert_agrees(function, *args, tolerance=2e-3)


def test_what_only_resembles_attention_is_left():
    def with_weights(q, k, v, keep):
        weights = ow.softmax(q @ keys(k))
        return weights @ v, weights

    for function in (
        with_weights,
        lambda q, k, v, keep: ow.softmax(q @ keys(k), 2) @ v,
        lambda q, k, v, keep: keys(ow.softmax(q @ keys(k))) @ v,
        lambda q, k, v, keep: ow.softmax(keys(q @ keys(k))) @ v,
        lambda q, k, v, keep: ow.softmax((z := q @ keys(k)) * z) @ v,
        lambda q, k, v, keep: (ow.softmax(q @ keys(k)) * keep) @ v,
    ):
        assert "attention" not in names(function, *attention_arguments())


W, FILTERS, MEAN, VAR = normal(16, 16), normal(16, 4, 3, 3), normal(16), ow.abs(normal(16))
LAYERS = {
    "bias": ("linear", (3, 5, 16), lambda x: SHIFT + x @ W),
    "reshaped": ("linear", (3, 5, 16), lambda x: (x.reshape(15, 16) @ W).reshape(3, 5, 16) * GAIN - SHIFT),
    "linear": ("linear", (15, 16), lambda x: ow.batch_norm(ow.linear(x, W, SHIFT), MEAN, VAR)),
    "batch norm": ("conv2d", (1, 4, 6, 6), lambda x: ow.batch_norm(ow.conv2d(x, FILTERS), MEAN, VAR, GAIN, SHIFT)),
    "pieces": (
        "conv2d",
        (1, 4, 6, 6),
        lambda x: ow.conv2d(x, FILTERS, GAIN) / VAR[:, None, None] + SHIFT[:, None, None],
    ),
}


@pytest.mark.parametrize("spelling", LAYERS)
def test_a_constant_scale_and_shift_are_folded_into_their_layer(spelling):
    name, shape, function = LAYERS[spelling]
    x = normal(*shape)
    assert set(names(function, x)) - {"copy"} == {name}
    assert_agrees(function, x, tolerance=2e-4)


def test_a_scale_that_would_change_the_result_is_not_folded():
    x, halves, infinite = normal(16, 16), (W.astype("float16"), GAIN.astype("float16")), GAIN * inf
    for function in (
        lambda x: x @ W * GAIN[:, None],
        lambda x: x @ W * infinite,
        lambda x: x @ W * x[0],
        lambda x: (y := x @ W) * GAIN + ow.exp(y),
        lambda x: x.astype("float16") @ halves[0] * halves[1],
    ):
        assert "multiply" in names(function, x)
    with ow.precision("fast"):
        assert "multiply" not in names(lambda x: x.astype("float16") @ halves[0] * halves[1], x)


def test_sibling_projections_are_one_gemm_if_there_is_room(monkeypatch):
    weights = [normal(16, 16) for _ in range(3)]

    def function(x):
        q, k, v = x @ weights[0] + SHIFT, ow.linear(x, weights[1]), ow.linear(x, weights[2], GAIN)
        q, k, v = (each.reshape(5, 2, 8).transpose(1, 0, 2) for each in (q, k, v))
        return ow.attention(q, k, v)

    x = normal(5, 16)
    assert kernels(function, x) == [("linear",), ("attention",)]
    assert_agrees(function, x, tolerance=2e-4)
    monkeypatch.setattr(constants, "_SPARE_BYTES", 0)
    assert len(kernels(function, x)) == 4


def log_pieces(x, axis=-1):
    shifted = x - ow.max(x, axis, keepdims=True)
    return shifted - ow.log(ow.sum(ow.exp(shifted), axis, keepdims=True))


def test_log_softmax_in_pieces():
    x = RNG.standard_normal((5, 16)).astype(np.float32)
    x[0], x[1, 3], x[2, 3], x[3, 3] = -inf, -inf, inf, nan
    x = ow.tensor(x, device="cpu")
    for function in (log_pieces, lambda x: log_pieces(x.T, 0)):
        assert set(names(function, x)) - {"copy"} == {"log_softmax"}
        assert_agrees(function, x)
    unshifted = names(lambda x: x - ow.log(ow.sum(ow.exp(x - ow.max(x, -1, keepdims=True)), -1, keepdims=True)), x)
    assert "log_softmax" not in unshifted


def test_a_cast_that_changes_nothing_hides_no_pattern():
    x = normal(3, 5, 16)
    assert set(names(lambda x: ow.copy(ow.cast(x @ W, "float32")) + SHIFT, x)) == {"linear"}
    first, second = ow.compile(lambda x: (y := x + 1, ow.copy(y)))(x)
    assert first._base is not second._base


@pytest.mark.parametrize(
    "widths, options, folds",
    [
        (((0, 0), (0, 0), (0, 1), (2, 1)), {}, True),
        (((0, 0), (0, 0), (0, 1), (2, 1)), {"constant_values": 1}, False),
        (((0, 0), (0, 0), (0, 1), (2, 1)), {"mode": "edge"}, False),
        (((1, 0), (0, 0), (0, 1), (2, 1)), {}, False),
    ],
)
def test_only_zeros_around_an_image_become_a_convolutions_padding(widths, options, folds):
    def function(x):
        return ow.conv2d(ow.pad(x, widths, **options), FILTERS, padding="same")

    x = normal(1, 4, 6, 6)
    assert ("pad" not in names(function, x)) == folds
    assert_agrees(function, x)


THIN = normal(16, 1, 7, 7)


def convnext(x):
    x = ow.conv2d(x, FILTERS)
    for _ in range(2):
        tokens = ow.layer_norm(ow.conv2d(x, THIN, SHIFT, 1, 3, groups=16).transpose(0, 2, 3, 1), GAIN)
        x = x + (ow.gelu(tokens @ W) @ W * GAIN).transpose(0, 3, 1, 2)
    return ow.layer_norm(x.reshape(2, 16, -1).transpose(0, 2, 1))


def test_images_stay_channels_last_for_norms_and_linear_layers():
    x = normal(2, 4, 12, 11)
    found = kernels(convnext, x)
    assert not any("copy" in operators for operators in found)
    assert all({"linear", "layer_norm"} & set(operators) for operators in found if "add" in operators)
    assert_agrees(convnext, x, tolerance=2e-4)


def block(x, keep):
    heads = [(x @ w + SHIFT).reshape(x.shape[0], -1, 2, 8).transpose(0, 2, 1, 3) for w in (W, W.T, W * 2)]
    weights = pieces(heads[0] @ keys(heads[1]) / 64 + bias(keep[:, None, None], LOWEST))
    x = NORMS["onnx"][1](x + (weights @ heads[2]).transpose(0, 2, 1, 3).reshape(x.shape))
    return ACTIVATIONS["onnx"][1](x @ W)


def test_patterns_are_found_with_open_sizes(monkeypatch):
    inputs = [
        (normal(b, n, 16), ow.tensor(RNG.random((b, n)) < 0.8, device="cpu"))
        for b, n in ((2, 8), (3, 2), (8, 16), (5, 70))
    ]
    expected = [block(*args).numpy() for args in inputs]
    function = ow.compile(block, dynamic=[("batch", "length", None), ("batch", "length")])
    found = {name for kernel in function.explain(*inputs[0]).kernels for name in kernel.operators}
    assert {"attention", "layer_norm", "gelu"} <= found and not {"mean", "exp", "erf"} & found
    function(*inputs[0])
    monkeypatch.setattr(function, "_record", None)  # so that it cannot be traced again
    for args, wanted in zip(inputs, expected):
        assert_allclose(function(*args).numpy(), wanted, atol=2e-4)


def both_networks(device, dtype):
    """A ConvNeXt block and then a transformer's, all in pieces."""
    rng = np.random.default_rng(1)

    def constant(*shape, scale=0.25):
        return ow.tensor((rng.standard_normal(shape) * scale).astype(np.float16), dtype, device)

    stem, thin, gain = constant(32, 4, 3, 3), constant(32, 1, 5, 5), constant(32, scale=1)
    weights = [constant(32, 32, scale=0.15) for _ in range(4)]
    keep = ow.tensor(rng.random((2, 1, 1, 64)) < 0.8, device=device)

    def norm(x):
        return centred(x) / ow.sqrt(mean(centred(x) ** 2) + 1e-3) * gain

    def network(x):
        x = ow.conv2d(ow.pad(x, ((0, 0), (0, 0), (0, 1), (0, 1))), stem, stride=2)
        tokens = norm(ow.conv2d(x, thin, gain, 1, 2, groups=32).transpose(0, 2, 3, 1))
        x = x + ACTIVATIONS["aten"][1](ow.linear(tokens, weights[3])).transpose(0, 3, 1, 2)
        x = x.reshape(2, 32, 64).transpose(0, 2, 1)
        q, k, v = (ow.linear(norm(x), w, gain).reshape(2, 64, 2, 16).transpose(0, 2, 1, 3) for w in weights[:3])
        mixed = pieces(ow.where(keep, q @ keys(k) / 4, -1e4)).astype(dtype) @ v
        return x + mixed.transpose(0, 2, 1, 3).reshape(2, 64, 32)

    return network, constant(2, 4, 16, 16, scale=1)


@pytest.mark.parametrize("dtype", ["float32", pytest.param("float16", marks=pytest.mark.slow)])
def test_all_the_passes_together(device, dtype):
    network, x = both_networks(device, dtype)
    found = set(names(network, x))
    assert {"layer_norm", "gelu", "attention"} <= found and not {"pad", "mean", "softmax"} & found
    on_cpu, image = both_networks("cpu", "float32")
    assert_allclose(ow.compile(network)(x).numpy(), on_cpu(image).numpy(), atol=1e-4 if dtype == "float32" else 0.05)
