"""What shares a kernel, and that sharing changes no result."""

import numpy as np
import pytest

import opwright as ow
from opwright.compiler import arena
from opwright.runtime.kernel_cache import kernel_cache_of


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def kernels(function, *args):
    return [kernel.operators for kernel in ow.compile(function).explain(*args).kernels]


def test_a_chain_is_one_kernel_and_dead_code_is_none():
    report = ow.compile(lambda x: (ow.exp(x), ow.silu(x.T + 1) * 2)[1]).explain(normal(8, 4))
    assert [kernel.operators for kernel in report.kernels] == [("add", "silu", "multiply")]
    assert (report.bytes_moved, report.arena_bytes) == (2 * 128, 0)
    assert "add + silu + multiply" in repr(report)


def test_epilogues():
    x, w = normal(8, 8), normal(8, 8)
    assert kernels(lambda x, w: ow.silu(x @ w + 1), x, w) == [("matmul", "add", "silu")]
    assert kernels(lambda x, w: ow.rms_norm(x * 2) + w, x, w) == [("multiply", "rms_norm", "add")]
    assert kernels(lambda x, w: (x @ w).T + 1, x, w) == [("matmul",), ("add",)]
    assert kernels(lambda x, w: (y := x @ w, y + 1), x, w) == [("matmul",), ("add",)]


def test_products_of_one_input_are_grouped_with_their_norm():
    weights = [ow.tensor(normal(16, 64, seed=seed), "q8_0") for seed in range(5)]

    def project(x, count):
        return [ow.linear(ow.rms_norm(x), w) for w in weights[:count]]

    x = ow.tensor(normal(1, 64))
    assert set(kernels(project, x, 3)) == {("rms_norm", "linear", "linear", "linear")}
    assert set(kernels(project, x, 5)) == {("rms_norm", *["linear"] * 4), ("rms_norm", "linear")}
    np.testing.assert_allclose(ow.compile(project)(x, 3), project(x, 3), atol=1e-5)


def test_limits():
    def chain(x):
        for _ in range(30):
            x = ow.exp(x + 1)
        return x

    def squares(x):
        for _ in range(12):
            x = x * x
        return x

    assert [len(each) for each in kernels(chain, normal(4))] == [10, 25, 25]
    assert len(kernels(squares, normal(4))) == 3  # inlining all would emit 4096 copies
    assert kernels(lambda x, y: ow.exp(x) + y, normal(4), normal(9, 4)) == [("exp",), ("add",)]


def test_repeated_layers_keep_their_own_buffers_and_numbers(device):
    def network(x, weights):
        for number, w in enumerate(weights):
            a, b = x[:, ::-1] * w, x + (number // 2)
            x = a @ b + b @ a
        return x

    x, weights = normal(4, 4) / 4, [normal(4, 4, seed=seed) / 4 for seed in range(4)]
    np.testing.assert_allclose(ow.compile(network)(ow.tensor(x, device=device), weights), network(x, weights), 1e-4)


def random_graph(seed, lib, *inputs):
    """Integers, so that every order of evaluation gives the same bits."""
    rng, values = np.random.default_rng(seed), list(inputs)

    def pick():
        x = values[-1 - min(rng.geometric(0.5) - 1, len(values) - 1)]
        views = (x, x, x.T, x[::-1], x[:, ::-1].T, x.reshape(4, 9).T.reshape(6, 6), lib.broadcast_to(x[2], (6, 6)))
        return views[rng.integers(len(views))]

    steps = (
        lambda a, b: a + b,
        lambda a, b: a * b - 3,
        lambda a, b: lib.maximum(a, b[:, 1:2]),
        lambda a, b: a @ b,
        lambda a, b: a + lib.max(b, axis=1, keepdims=True),
        lambda a, b: lib.concatenate([a[1::2], b[:3]]),
    )
    for _ in range(8):
        values.append(steps[rng.integers(len(steps))](pick(), pick()))
    return pick(), values[rng.integers(len(values))][1:, ::-2]


def check_random_graph(seed, device, unfused):
    inputs = np.random.default_rng(seed).integers(-9, 9, (2, 6, 6), np.int32)
    expected, tensors = random_graph(seed, np, *inputs), list(ow.tensor(inputs, device=device))
    for function in (ow.compile(random_graph), random_graph)[: 1 + unfused]:
        for found, wanted in zip(function(seed, ow, *tensors), expected):
            np.testing.assert_array_equal(found.numpy(), wanted, strict=True)


@pytest.mark.parametrize("seed", range(24))
def test_random_graphs(seed):
    check_random_graph(seed, "cpu", unfused=seed < 6)


def test_a_random_graph_on_each_device(device):
    check_random_graph(100, device, unfused=False)


@pytest.mark.parametrize("lanes", [8, 1])
def test_live_buffers_never_overlap_and_hazards_have_barriers(twin, lanes):
    x = ow.tensor(np.zeros((6, 6), np.int32), device=twin(vector_lanes=lanes, max_group_size=128 if lanes == 1 else 1))
    reused = 0
    for seed in range(30):
        plan = ow.compile(random_graph)._trace((seed, ow, x, x), {}).plan
        uses = [list(zip(launch.arguments.refs, launch.arguments.arrays)) for launch in plan.launches]
        waits, holders = arena.barriers(plan.launches, plan._span), []
        for at, own in enumerate(uses):
            for ref, array in (use for use in own if use[0].buffer in plan._places):
                span = plan._places[ref.buffer]
                here = [holder for holder in holders if holder[0].owner == span.owner]
                earlier = [holder for holder in here if holder[0].start < span.stop and span.start < holder[0].stop]
                assert array.writable or [x for x in earlier if x[2]][-1][1] is ref.buffer
                assert all(any(waits[x[3] + 1 : at + 1]) for x in earlier if x[3] < at and (x[2] or array.writable))
                reused += any(holder[1] is not ref.buffer for holder in earlier)
                holders.append((span, ref.buffer, array.writable, at))
    assert reused


def test_independent_kernels_need_no_barrier():
    plan = ow.compile(lambda x: (x + 1, x * 2))._trace((ow.ones(4),), {}).plan
    assert [step.barrier for step in plan.steps()] == [True, False]


@pytest.mark.parametrize("width", [24, 400])
def test_independent_norms_share_a_launch_on_a_gpu(device, width):
    function = ow.compile(lambda q, k: (ow.rms_norm(q), ow.softmax(k)))
    q, k = normal(11, width), normal(3, width, seed=1)
    given = [ow.tensor(x, device=device) for x in (q, k)]
    assert len(function.explain(*given).kernels) == 1 + device.capabilities.is_cpu
    normed, shares = function(*given)
    np.testing.assert_allclose(normed, q / np.sqrt((q * q).mean(-1, keepdims=True) + 1e-6), atol=1e-5)
    np.testing.assert_allclose(shares, np.exp(k) / np.exp(k).sum(-1, keepdims=True), rtol=1e-5)


def test_three_small_projections_of_one_token(device):
    x = normal(1, 64)
    weights = [normal(rows, 64, seed=seed) for seed, rows in enumerate((128, 64, 64), 1)]
    function = ow.compile(lambda x, *weights: [ow.linear(x, weight) for weight in weights])
    for found, weight in zip(function(*(ow.tensor(each, device=device) for each in (x, *weights))), weights):
        np.testing.assert_allclose(found, x @ weight.T, atol=1e-4)


def test_new_outer_sizes_and_numbers_compile_nothing(device):
    function, cache = ow.compile(lambda x, scale: ow.rms_norm(x) * scale + x[0]), kernel_cache_of(device)
    function(ow.tensor(normal(3, 32), device=device), 2.0)
    count = len(cache)
    for rows, scale in ((5, 2.0), (64, -0.5), (101, 7.0)):
        x = normal(rows, 32)
        expected = x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * scale + x[0]
        np.testing.assert_allclose(function(ow.tensor(x, device=device), scale), expected, atol=1e-4)
    assert len(cache) == count


def test_an_empty_output_launches_nothing():
    function = ow.compile(lambda x, w: ow.rms_norm(x + 1) @ w)
    assert function.explain(normal(0, 4), normal(4, 3)).kernels == ()
    assert function(normal(0, 4), normal(4, 3)).numpy().shape == (0, 3)


def test_profile_times_each_kernel():
    report = ow.compile(lambda x: (x @ x).T + 1).profile(normal(8, 8))
    assert [kernel.seconds > 0 for kernel in report.kernels] == [True, True]


def test_an_activation_between_dense_products_is_the_first_one_s_epilogue():
    block = ow.compile(lambda x, w: ow.linear(ow.gelu(ow.linear(x, w)), w))
    launches = block._launches(ow.ones((20, 32), device="cpu"), ow.ones((32, 32), device="cpu"))
    assert [launch.operators for launch in launches] == [("linear", "gelu"), ("linear",)]


@pytest.mark.parametrize(("rows", "place"), [(8, 0), (100, -1)])
def test_an_activation_between_quantised_products_of_few_rows_is_an_epilogue(rows, place):
    x = ow.ones((rows, 64), device="cpu")
    ws = [ow.quantize(ow.ones((64, 64), device="cpu"), "q8_0") for _ in range(3)]
    block = ow.compile(lambda x, gate, up, down: ow.linear(ow.silu(ow.linear(x, gate)) * ow.linear(x, up), down))
    assert "silu" in block.explain(x, *ws).kernels[place].operators


def test_a_cast_to_halves_before_a_product_is_an_epilogue_where_it_can_be():
    x, w = normal(8, 8), normal(8, 8).astype(np.float16)

    def product(x, w):
        return ow.linear(x.astype("float16"), w)

    assert kernels(lambda x, w: product(ow.rms_norm(x), w), x, w) == [("rms_norm", "cast"), ("linear",)]
    assert kernels(lambda x, w: (y := ow.rms_norm(x), product(y, w)), x, w) == [("rms_norm",), ("cast", "linear")]
    assert kernels(product, x, w) == [("cast", "linear")]


ROWS, WIDTH = 4096, 64
#: Calls on a table, 12 ids and a state as large as the table, and how many passes over 12 rows each makes.
SPARSE = {
    "gather": (lambda table, ids, state: ow.gather(table, ids, mode="zero"), 2),
    "gather of a formula": (lambda table, ids, state: ow.gather(table * 2, ids, mode="zero"), 2),
    "gather into a norm": (lambda table, ids, state: ow.rms_norm(ow.gather(table, ids, mode="zero")), 2),
    "take_along_axis": (lambda table, ids, state: ow.take_along_axis(table, ids[:, None], 0, mode="zero"), 2),
    "add_id": (lambda table, ids, state: ow.add_id(state.value[:12], table, ids), 3),
    "write_rows": (lambda table, ids, state: ow.write_rows(state, table[:12], ids, mode="drop"), 2),
    "nearest": (lambda table, ids, state: ow.interpolate(table, (12, WIDTH), mode="nearest"), 2),
}


@pytest.mark.parametrize("name", SPARSE)
def test_a_kernel_that_picks_rows_counts_only_their_bytes(name):
    (function, passes), table = SPARSE[name], ow.ones((ROWS, WIDTH))
    report = ow.compile(function).explain(table, ow.arange(12, dtype="int32"), ow.State(table))
    assert 0 <= report.bytes_moved - passes * 12 * WIDTH * 4 < 12 * 64  # the rest is ids


def test_so_does_one_that_is_read_in_part():
    function = ow.compile(lambda table, ids: ow.gather(table, ids, mode="zero")[:12] + 1)
    report = function.explain(ow.ones((ROWS, WIDTH)), ow.arange(ROWS, dtype="int32"))
    assert 0 <= report.bytes_moved - 2 * 12 * WIDTH * 4 <= ROWS * 4  # the rest is ids


def test_so_does_one_on_quantised_rows():
    table = ow.quantize(ow.ones((ROWS, WIDTH)), "q8_0")
    report = ow.compile(lambda table, ids: ow.gather(table, ids, mode="zero")).explain(table, ow.arange(12))
    assert report.bytes_moved == table.nbytes * 12 // ROWS + 12 * WIDTH * 4 + 12 * 8


def test_attention_over_a_run_time_length_claims_no_bandwidth():
    q, cache = ow.ones((1, 1, WIDTH)), ow.ones((1, ROWS, WIDTH))
    function = ow.compile(lambda q, cache, length: ow.attention(q, cache, cache, length=length))
    bounded, whole = (function.profile(q, cache, length) for length in (ow.tensor(3), None))
    assert bounded.kernels[0].at_most and "<=" in str(bounded) and "GB/s" not in str(bounded).splitlines()[1]
    assert not whole.kernels[0].at_most and "GB/s" in str(whole).splitlines()[1]


def pre_norm(x, update, weight):
    total = x + update
    return total, ow.layer_norm(total, weight)


def assert_same_bits(function, *args):
    for ours, eager in zip(ow.compile(function)(*args), function(*args), strict=True):
        np.testing.assert_array_equal(ours.numpy(), eager.numpy())


@pytest.mark.parametrize("shape", [(2, 5, 96), pytest.param((1, 70_001), marks=pytest.mark.slow)])
def test_a_residual_add_is_a_second_output_of_its_norm(shape, device):
    x, update = (ow.tensor(normal(*shape, seed=seed), "float16", device) for seed in range(2))
    args = (x, update, ow.tensor(normal(shape[-1]), "float16", device))
    assert set(kernels(pre_norm, *args)) == {("add", "layer_norm")}
    assert_same_bits(pre_norm, *args)


def test_a_second_output_is_stored_before_anything_reads_it():
    def blocks(x, update):
        for _ in range(2):
            x = x + update
            update = ow.cumsum(ow.rms_norm(x.reshape(8, 16)), 1).reshape(x.shape)
        return [x + update]

    def read_first(x, update):
        total = x + update
        return ow.cumsum(total, 0), ow.rms_norm(total)

    def of_a_part(x, update):
        total = x + update
        return total, ow.rms_norm(total[:1]), ow.sum(total, -1)

    x, update = ow.tensor(normal(2, 4, 16)), ow.tensor(normal(2, 4, 16, seed=1))
    assert kernels(blocks, x, update).count(("add", "rms_norm")) == 2
    assert kernels(read_first, x, update)[0] == kernels(of_a_part, x, update)[0] == ("add",)
    for function in (blocks, read_first, of_a_part):
        assert_same_bits(function, x, update)


def test_a_second_output_reads_a_state_before_it_changes():
    def function(state):
        total = state.value + 1
        state.assign(5.0)
        return total, ow.rms_norm(total)

    np.testing.assert_array_equal(ow.compile(function)(ow.State(ow.ones((2, 16))))[0].numpy(), 2)
