"""Implicit GEMM convolution on simulated tensor cores: TMA's im2col mode, `cp.async`, and both result layouts."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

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
