"""What a NumPy user tries first."""

import copy
import pickle

import numpy as np
import pytest

import opwright as ow


@pytest.fixture
def x():
    return ow.tensor(np.arange(12, dtype=np.float32).reshape(3, 4), device="cpu")


def test_indices_may_be_ints_and_lists(x):
    assert ow.gather(x, [2, 0]).numpy()[:, 0].tolist() == [8, 0]
    assert ow.gather(x, np.int64(1)).numpy().tolist() == [4, 5, 6, 7]
    assert ow.gather(x, []).shape == (0, 4)
    assert ow.write_rows(ow.State(x), x[0], 2).numpy()[2].tolist() == [0, 1, 2, 3]
    heads = x.reshape(3, 1, 4)
    assert np.array_equal(ow.rope(heads, [0, 5, 9]), ow.rope(heads, np.array([0, 5, 9])))
    assert np.array_equal(ow.attention(x[None], x[None], x[None], length=1)[0], np.tile(x.numpy()[0], (3, 1)))
    for wrong in ([0.5], True, [[0], [1, 2]]):
        with pytest.raises(ow.Error, match="gather"):
            ow.gather(x, wrong)


def test_float64_reaches_the_quantised_operators():
    rows = np.full((2, 32), 127.0)
    w = ow.quantize(ow.tensor(rows, device="cpu"), "q8_0")
    product = ow.linear(rows, w)
    assert product.dtype == "float64"
    assert product.numpy().tolist() == [[32 * 127 * 127] * 2] * 2


def test_a_copy_of_a_device_is_that_device(x):
    assert copy.deepcopy(x.device) is x.device is pickle.loads(pickle.dumps(x.device))
    assert x.device == "cpu"
    assert x.device != "cuda:0"


def test_python_protocols(x):
    assert f"{x[1, 1]:.2f}" == "5.00"
    assert x not in [None]
    assert (+x).shape == x.reshape(np.array([4, 3])).T.shape
    assert x.dtype != np.floating
    assert (x.astype("float16").dtype.max, x.dtype.min) == (65504, np.finfo(np.float32).min)


@pytest.mark.parametrize(
    ("call", "hint"),
    [
        (lambda x: ow.Tensor([1, 2]), "ow.tensor"),
        (lambda x: x[[0, 1]], "ow.gather"),
        (lambda x: ow.softmax(x, scale=10**400), "scale"),
        (lambda x: ow.interpolate(x, np.array([2, 2])), "tuple"),
    ],
)
def test_mistakes_get_a_hint(x, call, hint):
    with pytest.raises(ow.Error, match=hint):
        call(x)


def test_a_window_may_be_of_any_size(x):
    q = x[None] / 8
    assert np.array_equal(ow.attention(q, q, q, causal=True, window=2**70), ow.attention(q, q, q, causal=True))


def test_a_thread_count_may_come_from_numpy(x):
    count = x.device.threads
    ow.set_threads(np.int64(count))
    assert x.device.threads == count and type(x.device.threads) is int


def test_bytes_may_be_a_strided_memoryview():
    assert ow.from_blocks(memoryview(bytes(range(4)))[::2], "uint8", (2,), "cpu").numpy().tolist() == [0, 2]


def test_a_wrong_default_device_names_its_source(monkeypatch):
    monkeypatch.setenv("OPWRIGHT_DEVICE", "tpu")
    with pytest.raises(ValueError, match=r"unknown device 'tpu'.*OPWRIGHT_DEVICE"):
        ow.ones(1)
