import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opwright as ow
from opwright import backends, ir
from opwright.tensors.layout import Layout


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def as_a_gpu():
    """A device that plans the GPU forms. Nothing can run on it."""
    return backends.limited(ow.device("cpu"), vector_lanes=1, max_group_size=256, compute_units=100)


@pytest.mark.parametrize("count", [3, 2000], ids=["pairs", "sorted"])
def test_the_last_duplicate_counts(count):
    positions = np.resize([1, -3, 2], count)
    state = ow.State(ow.full((4, 20), -1.0, device="cpu"))
    ow.write_rows(state, np.arange(count, dtype=np.float32)[:, None], positions)
    last = [np.flatnonzero(positions % 4 == row).max(initial=-1) for row in range(4)]
    assert_array_equal(state.value, np.repeat(last, 20).reshape(4, 20))


def test_a_scatter_add_of_one_index_is_complete_and_repeatable():
    grad, indices = normal(70_001, 4), np.zeros(70_001, np.int32)
    counted = ow.gather_back(ow.ones(grad.shape, device="cpu"), indices, 2)
    assert_array_equal(counted, [[70_001] * 4, [0] * 4])
    first, second = (ow.gather_back(ow.tensor(grad, device="cpu"), indices, 2).numpy() for _ in range(2))
    assert first.tobytes() == second.tobytes()


def test_add_id_passes_over_a_negative_id(device):
    table = ow.tensor([[1.0], [2], [4]], device=device)[1:]
    assert_array_equal(ow.add_id(table, table, ow.tensor([-1, 1], "int32", device)), [[2], [8]])


WIDENINGS = {
    "cast": lambda x: ow.cast(x, "int64"),
    "through an accumulator": lambda x: ow.sum(x, ()),
    "through a choice": lambda x: ow.where(x == 5, 7, ow.cast(x, "int64")),
}


@pytest.mark.parametrize("dtype", ["int8", "int32"])
@pytest.mark.parametrize("how", WIDENINGS)
def test_a_widened_integer_keeps_its_sign_in_a_comparison(device, how, dtype):
    def readers(xp, x):
        return [xp.maximum(x, 0), x < 0, x >= -3, x == -1, xp.remainder(x, x[::-1]), xp.floor_divide(x, x[::-1])]

    x = np.array([np.iinfo(dtype).min, -9, -1, 1, 6, np.iinfo(dtype).max], dtype)
    for at, wanted in enumerate(readers(np, x.astype(np.int64))):  # one at a time, so that each is fused
        fused = ow.compile(lambda x, at=at: readers(ow, WIDENINGS[how](x))[at])
        assert_array_equal(fused(ow.tensor(x, device=device)), wanted, f"reader {at}")


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (ow.sort, (1 << 20,)),
        (lambda x: ow.top_k(x, 40), (1 << 20,)),
        (ow.cumsum, (1 << 20,)),
        (lambda x: ow.sum(x, 0), (1 << 18, 4)),
        (lambda x: ow.argmax(x.T, 1), (1 << 12, 256)),
        (lambda x: ow.gather_back(x, ow.zeros(len(x), dtype="int32", device=x.device), 1), (1 << 14, 64)),
    ],
    ids=["sort", "top_k", "cumsum", "sum", "argmax", "gather_back"],
)
def test_a_long_axis_is_shared_between_the_threads_of_a_gpu(function, shape):
    launches = ow.compile(function)._launches(ow.tensor(np.zeros(shape, np.float32), device=as_a_gpu()))
    assert max(launch.groups * launch.group_size for launch in launches) >= 4096
    assert len(launches) <= 25


@pytest.mark.parametrize(("count", "most"), [(1, 1), (512, 2), (8192, 4)])
def test_a_cache_write_takes_few_launches_on_a_gpu(count, most):
    device = as_a_gpu()
    state = ow.State._showing(ow.Tensor(None, Layout.of(ir.f32, (8192, 4), device, mutable=True)))
    rows, positions = (ow.tensor(x, device=device) for x in (normal(count, 4), np.arange(count, dtype=np.int32)))
    assert len(ow.compile(lambda *given: ow.write_rows(*given, mode="drop"))._launches(state, rows, positions)) <= most


def written(before, rows, dtype):
    """What a quantised state holds once these rows, by their positions, are replaced."""
    after = before.copy()
    for at, row in rows.items():
        after[at] = row
    return ow.quantize(ow.tensor(after, device="cpu"), dtype).numpy()


def test_a_quantised_state_takes_rows(device):
    # Whole multiples of a power of two, so that every device's division gives the same blocks.
    before, rows = (np.rint(normal(2, n, 64, seed=n) * 20).clip(-127, 127) for n in (19, 4))
    before[..., ::32] = rows[..., ::32] = 127
    state = ow.State(ow.quantize(ow.tensor(before, device="cpu"), "q8_0").to(device))
    ow.write_rows(state, rows, np.int32([17, 2, 40, 17]), axis=1, mode="drop")
    before[:, [2, 17]] = rows[:, [1, 3]]
    assert_array_equal(state.value, before)


@pytest.mark.parametrize("dtype", ["q4_0", "q6_k"])
def test_each_matrix_of_a_quantised_state_takes_its_own_rows(dtype):
    before, rows = normal(2, 19, 512), normal(2, 1, 512, seed=1)
    state = ow.State(ow.quantize(ow.tensor(before, device="cpu"), dtype))
    kept = ow.copy(state.value)
    ow.put_along_axis(state, [[[18]], [[0]]], rows, axis=1)
    assert_array_equal(state.value, written(before, {(0, 18): rows[0], (1, 0): rows[1]}, dtype))
    assert_array_equal(state.assign(kept), written(before, {}, dtype))


def test_reads_of_a_quantised_state_keep_their_order():
    state = ow.State(ow.quantize(ow.zeros((2, 32), device="cpu"), "q8_0"))

    @ow.compile
    def step(x):
        first = ow.linear(x, state.value)
        ow.write_rows(state, x, 1)
        return first, ow.linear(x, state.value)

    assert_array_equal(step(ow.full(32, 127.0, device="cpu")), [[0, 0], [0, 32 * 127 * 127]])


def test_a_quantised_state_refuses_what_would_split_a_block():
    state, x = ow.State(ow.quantize(ow.zeros((2, 32), device="cpu"), "q8_0")), np.zeros((2, 1), np.float32)
    with pytest.raises(ValueError, match="whole rows"):
        ow.write_rows(state, x, [0], axis=1)
    with pytest.raises(TypeError, match="must be a q8_0 tensor"):
        state.assign(0.0)


def test_a_quantised_state_is_repacked_when_its_write_moves_to_the_cpu(device, monkeypatch):
    if device.capabilities.is_cpu:
        pytest.skip("nothing moves from the cpu")
    monkeypatch.delenv("OPWRIGHT_NO_FALLBACK")
    lesser, before = backends.limited(device, float64=False), normal(19, 64)
    state = ow.State(ow.quantize(ow.tensor(before, device="cpu"), "q8_0").to(lesser))
    store = ow.compile(lambda state, row: ow.write_rows(state, ow.cast(row, "float64"), 17, mode="drop"))
    with pytest.warns(ow.FallbackWarning):
        store(state, ow.tensor(before[3], device=lesser))
    assert_array_equal(state.value.to("cpu"), written(before, {17: before[3]}, "q8_0"))


@pytest.mark.parametrize(("reduce", "zero"), [("amax", 0.0), ("amin", -0.0)])
def test_an_extreme_of_a_long_line_orders_the_zeros_and_keeps_a_nan_of_either_sign(device, reduce, zero):
    values = np.tile(np.float32([[0.0, np.nan, -np.nan, -np.inf], [-0.0, np.inf, -np.inf, -np.inf]]), (5, 1)).ravel()
    x, indices = ow.ones(5, device=device), ow.tensor(np.arange(40) % 4, device=device)
    found = ow.scatter_reduce(x, indices, ow.tensor(values, device=device), reduce, include_self=False).numpy()
    np.testing.assert_array_equal(found, [0, np.nan, np.nan, -np.inf, 1])
    assert np.signbit(found[0]) == np.signbit(zero)
