"""A CPU's kernels for constant weights and channels-last images keep their operators' bounds."""

from math import inf, nan

import numpy as np
import pytest

import opwright as ow
from opwright import backends

RNG = np.random.default_rng(0)
KINDS = {
    "host": {},
    "no tiles": {"amx": False},
    "narrow": {"amx": False, "vector_registers": 16},
}


@pytest.fixture(scope="module", params=KINDS)
def cpu(request):
    host = ow.device("cpu")
    if request.param == "no tiles" and not host.capabilities.amx:
        pytest.skip("the host has none either")
    lanes = max(4, host.capabilities.vector_lanes // (2 if request.param == "narrow" else 1))
    return backends.limited(host, vector_lanes=lanes, **KINDS[request.param])


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def assert_within_bound(found, exact, sizes, terms):
    finite = np.isfinite(exact)
    np.testing.assert_array_equal(found[~finite], exact[~finite])
    bound = (8 + 2 * np.sqrt(terms)) * 2.0**-24 * sizes + terms * 2.0**-126
    assert np.all(np.abs(found[finite] - exact[finite]) <= bound[finite])


def linear(cpu, w, **options):
    weight = ow.tensor(w, device=cpu)
    return ow.compile(lambda x: ow.linear(x, weight), **options)


@np.errstate(invalid="ignore")
def check_linear(cpu, x, w, function=None):
    found = (function or linear(cpu, w))(ow.tensor(x, device=cpu)).numpy()
    x, w = x.astype(np.float64), w.astype(np.float64)
    assert_within_bound(found, np.einsum("mk,nk", x, w), np.abs(x) @ np.abs(w).T, x.shape[-1])


@pytest.mark.parametrize("m, n, k", [(3, 17, 19), (41, 96, 128), (300, 416, 288), (70, 45, 80), (64, 32, 4640)])
def test_a_linear_layer(cpu, m, n, k):
    w = normal(n, k)
    assert linear(cpu, w).explain(ow.tensor(normal(m, k), device=cpu)).folded_bytes >= w.nbytes
    check_linear(cpu, normal(m, k), w)


@pytest.mark.parametrize("k", [64, 256, 3072])
def test_equal_terms_whose_roundings_add_up(cpu, k):
    x, w = (np.repeat(1 + RNG.random((rows, 1), np.float32), k, 1) for rows in (96, 128))
    check_linear(cpu, x, w)


def test_values_that_planes_of_bf16_cannot_hold(cpu):
    x, w = normal(64, 128), normal(64, 128)
    check_linear(cpu, x * np.float32(1e30), w * np.float32(1e-39))
    check_linear(cpu, x * np.float32(1e-39), w * np.float32(1e33))
    x[1, 5], x[40, 127], x[41] = inf, nan, 1e34
    check_linear(cpu, x, w)
    w[33, 0] = -inf
    check_linear(cpu, x, w)


def test_one_plan_serves_few_rows_and_many(cpu, monkeypatch):
    w = normal(96, 128)
    function = linear(cpu, w, dynamic=[("rows", None)])
    check_linear(cpu, normal(50, 128), w, function)
    monkeypatch.setattr(function, "_record", None)  # so that it cannot be traced again
    for rows in (2, 7, 41, 42, 64, 257, 700):
        check_linear(cpu, normal(rows, 128), w, function)


def convolved(x, w, stride, padding, dilation, groups):
    """By shifted slices, in float64."""
    x = np.pad(x.astype(np.float64), [(0, 0), (0, 0), *padding])
    size = [(n - (k - 1) * dilation - 1) // stride + 1 for n, k in zip(x.shape[2:], w.shape[2:])]
    total = 0
    for tap in np.ndindex(w.shape[2:]):
        seen = x[(..., *(slice(k * dilation, k * dilation + (n - 1) * stride + 1, stride) for k, n in zip(tap, size)))]
        total += np.einsum("bc...,oc->bo..." if groups == 1 else "bo...,oc->bo...", seen, w[(..., *tap)])
    return total


#: The image, the filters, the stride, the padding and the dilation.
CONVOLUTIONS = [
    ((3, 32, 9, 7), (64, 32, 3, 3), 1, ((1, 1), (1, 1)), 1),
    ((2, 32, 19, 20), (64, 32, 3, 3), 2, ((0, 1), (1, 2)), 1),
    ((2, 64, 150), (40, 64, 5), 1, ((7, 2),), 3),
    ((1, 32, 400), (32, 32, 4), 3, ((0, 0),), 2),
    ((1, 32, 6, 7, 8), (32, 32, 2, 3, 3), 1, ((2, 0), (1, 1), (3, 3)), 1),
    ((2, 80, 11, 12), (48, 80, 1, 1), 2, ((0, 0), (0, 0)), 1),
    ((1, 3, 21, 20), (24, 3, 7, 7), 2, ((3, 3), (3, 3)), 1),
    ((2, 32, 9, 14), (32, 1, 3, 3), 1, ((1, 1), (1, 1)), 1),
    ((1, 21, 11, 19), (21, 1, 5, 4), 2, ((1, 2), (6, 0)), 2),
    ((2, 16, 5), (16, 1, 7), 1, ((3, 3),), 1),
]


@pytest.mark.parametrize("shape, filters, stride, padding, dilation", CONVOLUTIONS)
@np.errstate(invalid="ignore")
def test_a_channels_last_convolution(cpu, shape, filters, stride, padding, dilation):
    convolve = getattr(ow, f"conv{len(shape) - 2}d")
    options = (stride, padding, dilation, shape[1] // filters[1])
    to_end, to_front = (0, *range(2, len(shape)), 1), (0, -1, *range(1, len(shape) - 1))
    x, w = normal(*shape), normal(*filters)
    x.flat[[0, -1]] = inf
    for last in (1, inf):  # which makes NaN of the padding
        w.flat[-1] = last
        weight = ow.tensor(w, device=cpu)
        function = ow.compile(
            lambda x, w=weight: ow.copy(convolve(x.transpose(to_front), w, None, *options).transpose(to_end))
        )
        image = ow.tensor(np.ascontiguousarray(x.transpose(to_end)), device=cpu)
        assert "transpose" not in [kernel.template for kernel in function.explain(image).kernels]
        found = function(image).numpy().transpose(to_front)
        assert_within_bound(found, convolved(x, w, *options), convolved(abs(x), abs(w), *options), w[0].size)


def test_one_plan_serves_many_image_sizes(cpu, monkeypatch):
    dense, thin = (ow.tensor(normal(32, channels, 3, 3) / 8, device=cpu) for channels in (32, 1))

    def network(x):
        return ow.conv2d(
            ow.conv2d(ow.relu(ow.conv2d(x, dense, None, 1, 1)), thin, None, 1, 1, 1, 32), dense, None, 2, 1
        )

    images = [ow.tensor(normal(2, 32, *size), device=cpu) for size in ((20, 24), (17, 31), (40, 18))]
    expected = [network(x).numpy() for x in images]
    function = ow.compile(network, dynamic=[(None, None, "height", "width")])
    function(images[0])
    monkeypatch.setattr(function, "_record", None)  # so that it cannot be traced again
    for x, wanted in zip(images, expected):
        np.testing.assert_allclose(function(x).numpy(), wanted, atol=1e-4)
