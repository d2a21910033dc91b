"""Implicit GEMM convolution on simulated tensor cores: TMA's im2col mode, `cp.async`, and both result layouts."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opwright as ow
from opwright.kernels import tuning
from opwright.schedules import convolution

pytest.importorskip("cuda.bindings")

from simulator import simulated

#: The shapes of the input and the filters, the other arguments, and whether Hopper gathers the patches by TMA.
LAYERS = {
    "3 x 3": ((2, 64, 9, 7), (16, 64, 3, 3), {"padding": 1}, True),
    "padded channels": (
        (3, 120, 7, 6),
        (8, 120, 3, 2),
        {"stride": (2, 1), "padding": (2, 0), "dilation": (1, 2)},
        True,
    ),
    "groups": ((2, 128, 40), (48, 64, 3), {"stride": 2, "padding": 1, "groups": 2}, True),
    "three axes": ((1, 64, 3, 6, 5), (8, 64, 2, 2, 3), {"padding": "same"}, True),
    "strided 1 x 1": ((2, 64, 9, 9), (24, 64, 1, 1), {"stride": 2}, True),
    "few channels": ((2, 3, 14, 14), (16, 3, 7, 7), {"stride": 2, "padding": 3}, False),
    "unaligned channels": ((2, 20, 6, 6), (24, 20, 3, 3), {"padding": "same"}, False),
}


@pytest.mark.parametrize(("architecture", "transposes"), [(90, False), (90, True), (86, True)])
@pytest.mark.parametrize("name", LAYERS)
def test_every_term_is_in_its_sum(name, architecture, transposes, monkeypatch):
    monkeypatch.setattr(tuning, "CONV_WGMMA_TMA_MIN_BYTES", 0)
    monkeypatch.setattr(tuning, "CONV_GPU_BLOCKED_MIN_BYTES", 0)
    monkeypatch.setattr(convolution, "_transposing_pays", lambda *_: transposes)
    (batch, channels, *size), filters, options, by_tma = LAYERS[name]
    rng = np.random.default_rng(0)
    image, weight = (rng.integers(-2, 3, shape).astype(np.float16) for shape in ((batch, *size, channels), filters))
    operator, order = getattr(ow, f"conv{len(size)}d"), (0, -1, *range(1, len(size) + 1))
    function = ow.compile(lambda image, weight: operator(image.transpose(order), weight, **options))
    operands = [ow.tensor(each, device=simulated(architecture)) for each in (image, weight)]
    expected = operator.definition.reference(image.transpose(order).astype(float), weight.astype(float), **options)
    assert_array_equal(function(*operands).numpy(), expected)
    gathers = any("PixelBox" in launch.key for launch in function._launches(*operands))
    assert gathers == (by_tma and architecture == 90)


def with_infinities(rng, shape):
    """Small integers, and one infinity. The zeros that fill out a filter must not turn that into a NaN."""
    values = rng.integers(1, 4, shape).astype(np.float16)
    values.flat[rng.integers(values.size)] = np.inf
    return values


@pytest.mark.parametrize(
    ("name", "shapes", "options"),
    [
        ("conv2d", [(2, 128, 5, 7), (96, 8, 3, 3), (96,)], {"groups": 16, "stride": (1, 2)}),
        ("conv1d", [(2, 36, 11), (48, 6, 3)], {"groups": 6, "dilation": 2}),
        (
            "conv_transpose2d",
            [(2, 32, 4, 5), (32, 6, 3, 4), (6,)],
            {"stride": 2, "padding": 1, "output_padding": (1, 0)},
        ),
        ("conv_transpose2d", [(1, 32, 7, 6), (32, 8, 3, 2)], {"stride": (1, 3), "padding": (3, 0)}),
        ("conv_transpose1d", [(2, 64, 9), (64, 5, 7)], {"stride": 3, "padding": 8, "groups": 2}),
    ],
)
def test_filters_that_are_filled_out_with_zeros_give_the_same_sums(name, shapes, options):
    rng = np.random.default_rng(0)
    arrays = [with_infinities(rng, shape) for shape in shapes]
    operator = getattr(ow, name)
    operands = [ow.tensor(each, device=simulated(90)) for each in arrays]
    assert any("zero_filled" in launch.key for launch in operator._launches(*operands, **options))
    expected = operator.definition.reference(*(each.astype(float) for each in arrays), **options)
    assert_array_equal(operator(*operands, **options).numpy(), expected.astype(np.float16))


def test_merged_groups_stay_channels_last_between_layers():
    rng = np.random.default_rng(0)
    x, grouped = with_infinities(rng, (2, 128, 4, 5)), rng.integers(1, 3, (128, 16, 2, 2)).astype(np.float16)

    def averages(x, grouped):
        return ow.mean(ow.conv2d(x, grouped, groups=8), (2, 3))

    ours = ow.compile(averages)(*(ow.tensor(each, device=simulated(90)) for each in (x, grouped)))
    assert_allclose(ours.numpy(), averages(ow.tensor(x, device="cpu"), grouped).numpy(), rtol=2e-3)
