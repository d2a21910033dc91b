"""From 2^18 elements on, a GPU's maps, reductions and products take other paths than an operator's own cases reach."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opwright as ow
from opwright.kernels import tuning
from opwright.tune.search import FURTHER_TILINGS


@pytest.fixture
def gpu(device):
    if device.kind in ("cpu", "software") and device.backend != "vulkan":
        pytest.skip("these paths are a GPU's, and one driver on a CPU is enough to run them")
    return device


def integers(*shape, dtype="float32"):
    """Small enough that every sum here is exact."""
    return np.random.default_rng(sum(shape)).integers(-4, 5, shape).astype(dtype)


def run(function, device, *arrays):
    """The result, and the templates that gave it."""
    compiled = ow.compile(function)
    tensors = [ow.tensor(array, device=device) for array in arrays]
    return compiled(*tensors).numpy(), [launch.template for launch in compiled._launches(*tensors)]


#: A function of NumPy or opwright and of the operands, their shapes and dtype, and its template.
MAPS = {
    "an odd length": (lambda xp, x: x + x, [(262_147,)], "float16", "map"),
    "odd rows plus a row": (lambda xp, x, y: x + y, [(521, 509), (509,)], "float16", "map"),
    "rows of three": (lambda xp, x, y: x * y, [(87_383, 3), (87_383, 1)], "float32", "map"),
    "rows of two vectors": (lambda xp, x, y: x - y, [(3, 173, 510), (173, 1)], "int8", "map"),
    "an unaligned view": (lambda xp, x: xp.copy(x[1:, 3:]), [(520, 515)], "float16", "map"),
    "padding": (lambda xp, x: xp.pad(x, ((0, 0), (1, 0), (7, 3)), "reflect"), [(5, 103, 501)], "float16", "map"),
    "joining": (lambda xp, x, y: xp.concatenate([x, y], 1), [(521, 301), (521, 210)], "float32", "map"),
    "a transpose": (lambda xp, x: xp.copy(x.T), [(520, 528)], "float16", "transpose"),
    "an odd transpose": (lambda xp, x: xp.copy(x.T), [(521, 509)], "int64", "transpose"),
    "a transpose to ragged rows": (lambda xp, x: xp.copy(x.T), [(559, 509)], "float16", "transpose"),
    "a transposed mask": (lambda xp, x: x.T > 0, [(516, 509)], "int8", "transpose"),
    "one transposed operand": (lambda xp, x, y: x * y.T + x, [(521, 508), (508, 521)], "float32", "transpose"),
    "reversed axes": (lambda xp, x: xp.copy(x.transpose(2, 1, 0)), [(5, 1031, 52)], "float32", "transpose"),
    "channels last, padded": (
        lambda xp, x: xp.pad(x.transpose(0, 2, 3, 1), ((0, 0), (1, 1), (1, 2), (0, 0))),
        [(3, 72, 35, 37)],
        "float16",
        "transpose",
    ),
}


@pytest.mark.parametrize("name", MAPS)
def test_maps(gpu, name):
    function, shapes, dtype, template = MAPS[name]
    arrays = [integers(*shape, dtype=dtype) for shape in shapes]
    result, templates = run(lambda *tensors: function(ow, *tensors), gpu, *arrays)
    assert templates == [template]
    assert_array_equal(result, function(np, *arrays))


def test_a_write_to_an_unaligned_part_of_a_state(gpu):
    expected, new = integers(523, 515, dtype="float16"), integers(521, 512, dtype="float16")
    state = ow.State(ow.tensor(expected, device=gpu))
    ow.as_strided_scatter(state, ow.tensor(new, device=gpu), (515, 1), 516)
    expected[1:-1, 1:-2] = new
    assert_array_equal(state.value.numpy(), expected)


def test_another_length_compiles_nothing(gpu):
    add = ow.compile(lambda x, y: x + y)
    row = ow.zeros((509,), device=gpu)
    keys = {add._launches(ow.zeros((rows, 509), device=gpu), row)[0].key for rows in (521, 600, 1024)}
    assert len(keys) == 1


@pytest.mark.parametrize("shape", [(87_383, 3), (2_611, 101), (131, 2_002), (9, 30_001), (2, 150_001)], ids=str)
def test_odd_rows(gpu, shape):
    x = integers(*shape, dtype="float16")
    assert_array_equal(run(lambda x: ow.argmax(x[:, 1:], axis=1), gpu, x)[0], x[:, 1:].argmax(1))
    weights = np.exp(x.astype(np.float32))
    result, _ = run(lambda x: ow.softmax(ow.cast(x, "float32")), gpu, x)
    assert_allclose(result, weights / weights.sum(1, keepdims=True), rtol=1e-5)


@pytest.mark.parametrize(
    ("m", "n", "k", "k_major"),
    [
        (1, 130, 2048, True),
        (3, 67, 5001, True),
        (6001, 4, 44, True),
        (1, 136, 2048, False),
        (2, 2051, 131, False),
        (53, 3, 5001, False),
    ],
)
def test_gemv(gpu, m, n, k, k_major):
    def stored(x):
        return x if k_major else x.T

    x, w, bias = integers(m, k), integers(n, k, dtype="float16"), integers(n)
    small = ow.backends.limited(gpu, compute_units=2)
    arrays = (stored(x).copy(), stored(w).copy(), bias)
    result, templates = run(lambda x, w, bias: ow.linear(stored(x), stored(w), bias), small, *arrays)
    assert templates[0] == "matvec"
    assert_array_equal(result, x @ w.T.astype(np.float32) + bias)


@pytest.mark.parametrize("shape", [(4099, 1024), (3, 70, 20_001)], ids=str)
def test_columns(gpu, shape):
    x = integers(*shape)
    assert_array_equal(run(lambda x: ow.argmin(x, axis=-2), gpu, x)[0], x.argmin(-2))
    x += 1e6  # which would cancel in mean(x^2) - mean(x)^2
    x[..., 0, 0] = 3e7
    expected = x.astype(np.float64).var(-2)
    x[..., 0, 1] = x[..., 5, 2] = np.inf
    expected[..., 1:3] = np.nan
    assert_allclose(run(lambda x: ow.var(x, -2), gpu, x)[0], expected, rtol=12 * 2.0**-24)


@pytest.mark.parametrize(
    ("number", "tile"), list(enumerate([*tuning.GEMM_SIMT_TIMES, *FURTHER_TILINGS["GEMM_SIMT_TIMES"]])), ids=str
)
def test_every_tile_of_the_simt_gemm(gpu, monkeypatch, number, tile):
    """Layouts, extents that vectors divide or not, and split-K take turns."""
    monkeypatch.setattr(tuning, "GEMM_SIMT_TIMES", {tile: (1, 1)})
    monkeypatch.setattr(tuning, "GEMM_SIMT_SPLITS", (1,) if number % 3 else (1, 3))
    monkeypatch.setattr(tuning, "GEMM_SIMT_LARGE_BLOCKS_MIN_TERMS", 0)
    monkeypatch.setattr(tuning, "GEMM_SIMT_COMBINE_NS", -1e9)
    m, n, k = (140, 132, 208) if number // 2 % 2 else (133, 139, 203)
    a, b = integers(2, m, k), integers(2, k, n)
    flip = (lambda x: x.transpose(0, 2, 1)) if number % 2 else (lambda x: x)
    result, templates = run(lambda a, b: ow.relu(flip(a) @ flip(b)), gpu, flip(a).copy(), flip(b).copy())
    assert len(templates) == (1 if number % 3 else 2)
    assert_array_equal(result, np.maximum(a @ b, 0))


@pytest.mark.parametrize(
    ("channels_last", "shape", "taps", "options"),
    [
        (False, (2, 40, 62, 60), 3, {"padding": 1}),
        (False, (3, 90, 67, 59), 5, {"padding": 2, "stride": 2}),
        (True, (2, 40, 62, 60), 3, {"padding": 1}),
        (True, (3, 90, 67, 59), 5, {"padding": (4, 1), "stride": (2, 1), "dilation": (2, 3)}),
        (True, (1, 7, 5, 6), 3, {"padding": 2}),
    ],
)
def test_depthwise_convolutions(gpu, channels_last, shape, taps, options):
    def block(x, weight, bias):
        x = x.transpose(0, 3, 1, 2) if channels_last else x
        y = ow.conv2d(x, weight, bias, groups=shape[1], **options)
        return ow.relu(y.transpose(0, 2, 3, 1) if channels_last else y)

    x = integers(*shape)
    arrays = (
        x.transpose(0, 2, 3, 1).copy() if channels_last else x,
        integers(shape[1], 1, taps, taps),
        integers(shape[1]),
    )
    result, templates = run(block, gpu, *arrays)
    assert len(templates) == 1 + channels_last  # the other launch transposes the weights
    assert_array_equal(result, run(block, "cpu", *arrays)[0])


def test_a_convolution_that_a_row_kernel_reads(gpu):
    def block(x, weight):
        return ow.sum(ow.conv2d(x, weight, groups=40, padding=1).transpose(0, 2, 3, 1) * 2, -1)

    arrays = (integers(2, 40, 62, 60), integers(40, 1, 3, 3))
    assert_array_equal(run(block, gpu, *arrays)[0], run(block, "cpu", *arrays)[0])
