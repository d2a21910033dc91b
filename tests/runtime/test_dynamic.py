"""Functions with `dynamic=`: one plan serves many sizes, and gives what a plan for each size gives."""

import gc
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opwright as ow
from opwright.compiler import arena
from opwright.compiler.signature import leaves
from opwright.runtime.faults import deferred_checks
from opwright.runtime.kernel_cache import kernel_cache_of
from opwright.tensors.storage import allocator_of

RNG = np.random.default_rng(0)


def normal(*shape, device="cpu", scale=1.0):
    return ow.tensor(RNG.standard_normal(shape, np.float32) * scale, device=device)


def counted(function, **options):
    """A compiled function, and a list with an entry for each time that it was traced."""
    traces = []

    def counting(*args, **kwargs):
        traces.append(None)
        return function(*args, **kwargs)

    return ow.compile(counting, **options), traces


def agree(found, expected, tolerance=3e-4):
    for a, b in zip(leaves(found), leaves(expected), strict=True):
        a, b = (x.numpy() if isinstance(x, ow.Tensor) else np.asarray(x) for x in (a, b))
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        size = np.abs(b[np.isfinite(b)]).max(initial=0) if b.dtype.kind == "f" else 0
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * size)


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def encoder(device):
    table, positions = normal(50, 32, device=device), normal(300, 32, device=device)
    weights = [normal(32, 32, device=device, scale=0.2) for _ in range(4)]

    def encode(ids, mask):
        batch, length = ids.shape
        x = ow.layer_norm(ow.gather(table, ids) + positions[:length])
        q, k, v = (ow.linear(x, w).reshape(batch, length, 2, -1).transpose(0, 2, 1, 3) for w in weights[:3])
        mixed = ow.attention(q, k, v, mask=mask[:, None, None, :] > 0).transpose(0, 2, 1, 3)
        x = x + ow.linear(mixed.reshape(batch, length, -1), weights[3])
        return x, ow.sum(x * mask[..., None], axis=1) / length

    def by_numpy(ids, mask):
        x = table.numpy()[ids] + positions.numpy()[: ids.shape[1]]
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        q, k, v = ((x @ w.numpy().T).reshape(*ids.shape, 2, -1) for w in weights[:3])
        p = np.exp(np.einsum("bqhd,bkhd->bhqk", q, k) / 4) * mask[:, None, None, :]
        mixed = np.einsum("bhqk,bkhd->bqhd", p / p.sum(-1, keepdims=True), v)
        x = x + mixed.reshape(x.shape) @ weights[3].numpy().T
        return x, (x * mask[..., None]).sum(1) / ids.shape[1]

    return encode, by_numpy


def test_one_plan_serves_every_batch_and_length(device):
    encode, by_numpy = encoder(device)
    compiled, traces = counted(encode, dynamic=[("batch", "length")] * 2)
    kernels = None
    for shape in [(3, 17), (2, 2), (2, 3), (7, 7), (2, 16), (4, 32), (2, 129), (3, 300), (3, 17)]:
        ids = RNG.integers(0, 50, shape)
        mask = (np.arange(shape[1]) < RNG.integers(1, shape[1] + 1, (shape[0], 1))).astype(np.float32)
        agree(compiled(ow.tensor(ids, device=device), ow.tensor(mask, device=device)), by_numpy(ids, mask))
        kernels = kernels or len(kernel_cache_of(device))
    assert len(traces) == 1 and len(kernel_cache_of(device)) == kernels


def test_one_plan_serves_many_image_sizes():
    first, second = normal(16, 3, 3, 3), normal(16, 16, 3, 3, scale=0.1)

    def features(x):
        x = ow.max_pool2d(ow.relu(ow.conv2d(x, first, padding=1)), 2)
        x = x + ow.conv2d(x, second, padding=1)
        return x, ow.mean(x, axis=(2, 3))

    compiled, traces = counted(features, dynamic=[("images", None, "height", "width")])
    for shape in [(2, 3, 40, 52), (3, 3, 33, 47), (2, 3, 64, 64), (5, 3, 19, 120)]:
        x = normal(*shape)
        agree(compiled(x), ow.compile(features)(x))
    assert len(traces) == 1


def test_what_changes_becomes_a_size_and_the_rest_stays_an_int():
    seen = []

    @ow.compile(dynamic=True)
    def window(x, start, axis):
        seen.append([type(number) for number in (*x.shape, start, axis)])
        return ow.sum(x[start:], axis=axis) * (1 / x.shape[0]), (x.shape[0] - start, "rows")

    for rows, start in [(9, 2), (12, 3), (40, 11), (25, 20), (9, 2)]:
        x = normal(rows, 8)
        total, count = window(x, start, -1)
        agree(total, x.numpy()[start:].sum(-1) / rows)
        assert count == (rows - start, "rows") and type(count[0]) is int
    assert seen == [[int] * 4, [ow.Size, int, ow.Size, int]]


def test_a_branch_on_a_size_is_traced_once_for_each_side():
    compiled, traces = counted(lambda x: x * 2 if x.shape[0] > 20 else x + 1, dynamic=[("n",)])
    for n in (10, 30, 20, 21, 15, 99):
        assert compiled(ow.ones(n, device="cpu") * 3).numpy().tolist() == [6 if n > 20 else 4] * n
    assert len(traces) == 2


@pytest.mark.parametrize(
    "function",
    [
        lambda x: sum(x[at] for at in range(len(x))),
        lambda x: x * {3: 1.0, 4: 2.0}.get(x.shape[0], 5.0),
        lambda x: x * np.sqrt(x.shape[0]),
        lambda x: x + ow.tensor([x.shape[0], 1], device="cpu"),
        lambda x: x * ow.tensor(np.arange(x.shape[0]), device="cpu")[:, None],
        lambda x: x[:4] + ow.arange(x.shape[0], device="cpu")[-1],
        lambda x: ow.full(x.shape, x.shape[0], device="cpu") + ow.eye(x.shape[0], 2, device="cpu"),
    ],
)
def test_any_use_of_a_size_gives_the_right_result(function):
    compiled = ow.compile(function, dynamic=[("n", None)])
    for n in (5, 3, 4, 1, 6):
        x = normal(n, 2)
        agree(compiled(x), ow.compile(function)(x))


def test_views_and_states_as_arguments():
    def step(cache, rows):
        cache.assign(cache.value + 1)
        return ow.sum(rows, axis=0) + cache.value[0]

    compiled, traces = counted(step, dynamic=True)
    for n in (3, 5, 9, 14):
        cache = ow.State(ow.zeros((n + 1, 4), device="cpu"))
        rows = normal(4, 2 * n + 7)[:, :n].T
        agree(compiled(cache, rows), rows.numpy().sum(0) + 1)
        assert cache.value.numpy().tolist() == [[1] * 4] * (n + 1)
    assert len(traces) == 2


def test_an_error_names_the_sizes_of_its_own_call():
    compiled, traces = counted(lambda x, y, at: ow.gather(x + y, at), dynamic=[("n",), ("m",), None])
    at = ow.tensor([7], device="cpu")
    compiled(normal(9), normal(9), at)
    with pytest.raises(IndexError, match="7 is out of range for an axis of extent 5"):
        compiled(normal(5), normal(5), at)
    assert len(traces) == 1
    with pytest.raises(ValueError, match=r"shapes \(11,\) and \(12,\) do not broadcast"):
        compiled(normal(11), normal(12), at)
    traces.clear()
    compiled(normal(20), normal(20), at)
    assert not traces


@pytest.mark.parametrize("dynamic", [1, "n", ["n"], [(0,)], None])
def test_a_wrong_declaration_is_refused(dynamic):
    with pytest.raises(TypeError, match="dynamic must be"):
        ow.compile(abs, dynamic=dynamic)


def test_a_declaration_must_fit_its_tensor():
    with pytest.raises(ValueError, match=r"names axes \('n',\) of shape \(2, 3\)"):
        ow.compile(abs, dynamic=[("n",)])(normal(2, 3))


def test_plans_share_their_arena_and_their_folded_weights():
    weight = normal(256, 256)
    compiled = ow.compile(lambda x: ow.sum(ow.linear(ow.softmax(ow.linear(x, weight * 2)), weight)), dynamic=True)
    allocator = allocator_of(ow.device("cpu"))

    def in_use():
        gc.collect()
        return allocator.held_bytes - allocator.idle_bytes()

    for rows in (1000, 999):
        compiled(ow.ones((rows, 256), device="cpu"))
    before = in_use()
    for rows in range(960, 999):
        compiled(ow.ones((rows, 256), device="cpu"))
    assert in_use() - before < 1 << 16


def test_a_cache_that_grows_reuses_the_steps_that_do_not_change(monkeypatch):
    weight, table = normal(16, 16), normal(9, 16)

    def step(token, cache):
        x = ow.linear(ow.softmax(ow.linear(ow.gather(table, token), weight)), weight)
        return ow.linear(ow.softmax(ow.linear(x, cache)) @ cache, weight)

    compiled = ow.compile(step, dynamic=[None, ("past", None)])
    layouts = []
    monkeypatch.setattr(arena, "lay_out", lambda *args, real=arena.lay_out: layouts.append(0) or real(*args))
    for past in range(200, 240):
        token, cache = ow.tensor([past % 9, 1], device="cpu"), normal(past, 16)
        w, keys = weight.numpy(), cache.numpy()
        x = softmax(table.numpy()[[past % 9, 1]] @ w.T) @ w.T
        agree(compiled(token, cache), softmax(x @ keys.T) @ keys @ w.T)
    assert len(layouts) < 10
    with pytest.raises(IndexError, match="11 is out of range"):
        compiled(ow.tensor([11, 1], device="cpu"), normal(240, 16))


def test_threads_that_share_an_arena_get_their_own_results():
    compiled = ow.compile(lambda x: ow.sum(ow.softmax(x) @ x.T, axis=1), dynamic=[("rows", None)])
    inputs = [normal(rows, 64) for rows in range(40, 48)]
    expected = [compiled(x).numpy() for x in inputs]
    barrier = threading.Barrier(len(inputs))

    def run(x):
        barrier.wait()
        return [compiled(x).numpy() for _ in range(50)]

    with ThreadPoolExecutor(len(inputs)) as pool:
        for results, wanted in zip(pool.map(run, inputs), expected):
            assert all(np.array_equal(result, wanted) for result in results)


def test_a_far_larger_call_gets_a_plan_of_its_own():
    compiled, traces = counted(lambda x: x + 1, dynamic=[("n",)])
    for n in (100_000, 1_000_000, 20_000_000, 18_000_000, 50_000):
        assert compiled(ow.zeros(n, device="cpu"))[-1].item() == 1
    assert len(traces) == 2


def test_explain_and_pickle_keep_the_declaration():
    compiled = pickle.loads(pickle.dumps(ow.compile(ow.softmax, dynamic=[(None, "n")])))
    (kernel,) = compiled.profile(normal(3, 40)).kernels
    assert kernel.bytes_moved == 2 * 3 * 40 * 4 and type(kernel.groups) is int
    assert compiled._dynamic == [(None, "n")]


def test_deferred_checks_raise_once_at_the_end(device):
    x = ow.arange(5, device=device)
    good, bad = (ow.tensor([at], device=device) for at in (2, 9))
    finished = []
    with pytest.raises(IndexError, match="9 is out of range"), deferred_checks():
        ow.gather(x, bad)
        finished.append(ow.gather(x, good).item())
    assert finished == [2] and ow.gather(x, good).item() == 2
