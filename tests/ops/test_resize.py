"""Known results of `interpolate`, which hold for its reference too."""

import numpy as np
import pytest

import opwright as ow

ALIGNED, SMOOTH = {"align_corners": True}, {"antialias": True}
FILTERS = [(mode, options) for mode in ("bilinear", "bicubic") for options in ({}, ALIGNED, SMOOTH)]
FILTERS += [("lanczos", SMOOTH)]


def both(device, x, *args, **kwargs):
    x = np.asarray(x, np.float32)
    yield ow.interpolate.definition.reference(x.astype(np.float64), *args, **kwargs)
    yield ow.interpolate(ow.tensor(x, device=device), *args, **kwargs).numpy()


@pytest.mark.parametrize(
    ("mode", "options", "expected"),
    [
        ("bilinear", {}, [15]),
        ("bilinear", {}, [5, 25]),
        ("bilinear", ALIGNED, [0]),
        ("bicubic", ALIGNED, [0]),
        ("bilinear", SMOOTH, [15]),
        ("bilinear", SMOOTH, [50 / 7, 160 / 7]),
        ("bicubic", ALIGNED, [0, 4.0625, 10, 15, 20, 25.9375, 30]),
        ("bicubic", {}, [-1.0546875, 1.9140625, 6.6796875, 12.96875, 17.03125, 23.3203125, 28.0859375, 31.0546875]),
    ],
)
def test_a_ramp_across_and_down(device, mode, options, expected):
    ramp, m = np.array([0, 10, 20, 30]), len(expected)
    for x, size in ((ramp, (m,)), (ramp[:, None], (m, 1))):
        for result in both(device, x, size, mode, **options):
            np.testing.assert_allclose(result, np.reshape(expected, size), rtol=4e-7, atol=0)


def test_nearest_uses_exact_integers(device):
    for result in both(device, np.arange(14), (2,)):
        assert result.tolist() == [0, 7]
    n, m = 70001, 99991  # their product needs more than 32 bits
    result = ow.interpolate(ow.tensor(np.arange(n, dtype=np.int32), device=device), m)
    np.testing.assert_array_equal(result.numpy(), np.arange(m) * n // m)


@pytest.mark.parametrize(("n", "m"), [(3000, 4001), (70001, 99991)])
def test_coordinates_are_exact_far_along_an_axis(device, n, m):
    x = np.arange(n, dtype=np.float32) % 2
    expected = np.interp((np.arange(m) + 0.5) * n / m - 0.5, np.arange(n), x)
    result = ow.interpolate(ow.tensor(x, device=device), m, "bilinear")
    np.testing.assert_allclose(result.numpy(), expected, rtol=0, atol=4e-7)


def test_an_aligned_axis_of_one_element(device):
    for result in both(device, np.arange(4)[:, None], (8, 2), "bilinear", align_corners=True):
        np.testing.assert_allclose(result, np.outer(np.arange(8) * 3 / 7, [1, 1]), rtol=4e-7)


@pytest.mark.parametrize(("mode", "options"), FILTERS)
def test_one_element_fills_the_result(device, mode, options):
    for result in both(device, [[7]], (3, 5), mode, **options):
        np.testing.assert_allclose(result, np.full((3, 5), 7), rtol=1e-6)


@pytest.mark.parametrize(("mode", "options"), FILTERS)
def test_a_nan_reaches_only_the_outputs_that_tap_it(device, mode, options):
    x = np.ones((20, 24))
    x[1, 1] = x[9, 22] = np.nan
    expected, result = both(device, x, (45, 16), mode, **options)
    np.testing.assert_allclose(result[np.isfinite(expected)], 1, rtol=1e-6)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_a_result_of_many_bands_and_strips(device, mode):
    x = np.random.default_rng(0).normal(size=(2, 70, 600))
    expected, result = both(device, x, (131, 1028), mode)
    np.testing.assert_allclose(result, expected, rtol=0, atol=3e-6)


def test_more_rows_than_one_axis_of_a_grid_holds(device):
    x = ow.broadcast_to(ow.tensor([[[1.0, 3.0]]], device=device), (65538, 1, 2))
    assert (ow.interpolate(x, (1, 3), "bilinear").numpy() == [1, 2, 3]).all()


@pytest.mark.parametrize(("mode", "options"), FILTERS)
def test_the_reference_agrees_with_pytorch(mode, options):
    torch = pytest.importorskip("torch")
    x = np.random.default_rng(0).normal(size=(1, 2, 13, 17))
    for size in ((5, 40), (30, 6), (13, 17), (1, 2)):
        expected = torch.nn.functional.interpolate(torch.from_numpy(x), size, mode=mode, **options).numpy()
        np.testing.assert_allclose(ow.interpolate.definition.reference(x, size, mode, **options), expected, atol=1e-12)


@pytest.mark.parametrize(("mode", "options"), FILTERS)
def test_every_ratio_of_widths(mode, options):
    """A CPU reads a row by one or more vectors, or by a gather, according to the ratio."""
    x = np.random.default_rng(0).normal(size=(2, 85))
    for m in (15, 16, 17, 19, 21, 22, 27, 29, 41, 43, 47, 84, 86, 91, 92, 106, 107, 148, 149):
        expected, result = both("cpu", x, (3, m), mode, **options)
        np.testing.assert_allclose(result, expected, rtol=0, atol=2e-6)


def test_fused_into_a_reader_of_any_view(device):
    x = ow.tensor(np.random.default_rng(0).normal(size=(40, 90)), "float32", device)

    def views(x):
        return [ow.interpolate(x, (32, 48), "bilinear", antialias=True).T + 1, ow.interpolate(x, 99)[:, ::-1] + 1]

    for fused, apart in zip(ow.compile(views)(x), views(x)):
        np.testing.assert_array_equal(fused.numpy(), apart.numpy())
