import random

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opwright as ow
from opwright import backends


def test_a_kernel_is_not_flipped(device):
    x, weight = ow.tensor([[1.0, 2, 3, 4]], device=device), ow.tensor([[[1.0, 10, 100]]], device=device)
    assert_array_equal(ow.conv1d(x, weight, padding=1), [[210, 321, 432, 43]])
    assert_array_equal(ow.conv_transpose1d(x, weight, stride=2), [[1, 10, 102, 20, 203, 30, 304, 40, 400]])


def test_a_nan_reaches_only_the_windows_that_hold_it(device):
    """Both forms read past the end of a run of taps, and must mask what they find there."""
    x = np.ones((1, 3, 6, 20), np.float32)
    x[0, 0, 3, 0] = np.nan
    expected = np.zeros((6, 20), bool)
    expected[2:5, :2] = True
    for outputs in (1, 8):
        y = ow.conv2d(ow.tensor(x, device=device), ow.ones((outputs, 3, 3, 3), device=device), padding=1)
        assert_array_equal(np.isnan(y.numpy()[0, -1]), expected)


def test_the_patches_are_never_stored():
    block = ow.compile(lambda x, weight, bias: ow.relu(ow.conv2d(x, weight, bias, padding=1)))
    operands = [ow.ones(shape, device="cpu") for shape in ((1, 32, 20, 20), (16, 32, 3, 3), (16,))]
    assert [launch.template for launch in block._launches(*operands)] == ["convolution"]


def random_call(rng):
    rank, groups = rng.randint(1, 2), rng.choice([1, 1, 2, 3])
    kernel, stride, dilation = ([rng.randint(1, most) for _ in range(rank)] for most in (4, 3, 3))
    padding, size = [rng.randint(0, k // 2) for k in kernel], [rng.randint(10, 40) for _ in range(rank)]
    inputs, outputs = rng.choice([1, 3, 16]), rng.choice([1, 5])
    x, sliding = (2, inputs * groups, *size), {"stride": stride, "padding": padding}
    conv, ceil = sliding | {"dilation": dilation, "groups": groups}, {"ceil_mode": rng.random() < 0.5}
    extra = {"output_padding": [rng.randrange(s) for s in stride]}
    return rng.choice(
        [
            (f"conv{rank}d", [x, (outputs * groups, inputs, *kernel), (outputs * groups,)], conv),
            (f"conv_transpose{rank}d", [x, (inputs * groups, outputs, *kernel)], conv | extra),
            (f"max_pool{rank}d", [x], sliding | ceil | {"kernel_size": kernel, "dilation": dilation}),
            (
                f"avg_pool{rank}d",
                [x],
                sliding | ceil | {"kernel_size": kernel, "count_include_pad": rng.random() < 0.5},
            ),
        ]
    )


@pytest.mark.parametrize("seed", range(24))
def test_random_options_mean_what_they_do_in_pytorch(seed):
    torch = pytest.importorskip("torch")
    name, shapes, options = random_call(random.Random(seed))
    arrays = [np.random.default_rng(seed).standard_normal(shape, np.float32) for shape in shapes]
    expected = getattr(torch.nn.functional, name)(*map(torch.tensor, arrays), **options)
    assert_allclose(getattr(ow, name)(*(ow.tensor(x, device="cpu") for x in arrays), **options), expected, atol=1e-4)


def test_a_convolution_with_more_outputs_than_one_axis_of_a_grid_holds(device):
    """A group takes many outputs, so the limit is lowered too, to make the grid fold."""
    device = backends.limited(device, max_groups=63)
    y = ow.conv1d(*(ow.tensor(np.ones((1, 1, n), np.float32), device=device) for n in (65538, 3)))
    assert_array_equal(y.numpy(), np.full((1, 1, 65536), 3, np.float32), strict=True)
