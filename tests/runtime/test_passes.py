"""The graph of operators and its passes: results equal those of eager calls, and `explain` shows what is gone."""

import gc
import random

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opwright as ow
from opwright import backends, passes
from opwright.compiler.graph import Graph
from opwright.runtime import folded
from opwright.tensors.storage import allocator_of

RNG = np.random.default_rng(0)


def normal(*shape, dtype="float32", device=None, scale=1):
    return ow.tensor((RNG.standard_normal(shape) * scale).astype(dtype), device=device)


def as_a_gpu(**capabilities):
    """A device that plans the GPU forms. Nothing can run on it."""
    sizes = {"max_group_size": 256, "shared_bytes": 1 << 16, "subgroup_size": 32, "compute_units": 1}
    return backends.limited(ow.device("cpu"), vector_lanes=1, **sizes, **capabilities)


def operators(function, *args):
    return [kernel.operators for kernel in function.explain(*args).kernels]


@pytest.fixture
def only_pass(monkeypatch):
    """Makes a function of the graph the only pass."""

    def install(run):
        def optimize(trace, outputs):
            graph = Graph(trace, outputs)
            run(graph)
            return graph.outputs

        monkeypatch.setattr(passes, "optimize", optimize)

    return install


def test_a_graph_has_the_live_calls_with_their_attributes_and_outputs(only_pass):
    @ow.op(reference=np.negative, accuracy=ow.EXACT, cases=[])
    def softmax(x):
        return -x

    def function(x):
        ow.exp(x)
        values, positions = ow.top_k(softmax(x).T, 2)
        return ow.sum(values.T[::2], axis=0), ow.sum(values.T[::2], 0), positions

    graphs = []
    only_pass(graphs.append)
    try:
        ow.compile(function).explain(normal(5, 3))
    finally:
        del ow.ops.definition.OPERATORS[f"{__name__}.softmax"]
    (graph,) = graphs
    own, top, total = graph.calls
    assert [call.name for call in graph.calls] == [f"{__name__}.softmax", "top_k", "sum"]
    assert (top.arguments["k"], total.arguments["keepdims"], len(top.outputs)) == (2, False, 2)
    assert [graph.producer(call.inputs[0]) for call in graph.calls] == [None, own, top]
    assert (total.inputs[0].shape, top.outputs[0].shape) == ((1, 3), (3, 2))


def test_a_pass_may_replace_a_pattern_in_any_layout(only_pass):
    def recognise_silu(graph):
        def rule(call):
            gate = graph.producer(call.inputs[-1]) if call.name == "multiply" else None
            return ow.silu(gate.inputs[0].T).T if gate and gate.name == "sigmoid" else None

        graph.rewrite(rule)
        assert [call.name for call in graph.calls] == ["silu", "copy", "add"]

    def function(x):
        y = x * ow.sigmoid(x)
        traced.append(x)
        return y[1:], y.reshape(-1)[::3] + 1

    only_pass(recognise_silu)
    traced, x = [], normal(4, 6)
    for ours, eager in zip(ow.compile(function)(x), function(x), strict=True):
        assert_allclose(ours, eager, atol=1e-6)
        assert ours._layout is eager._layout
    assert len(traced) == 2


def test_what_depends_only_on_constants_is_computed_once(device):
    w, gain, x = (normal(*shape, device=device) for shape in ((8, 8), (8,), (3, 8)))

    def function(x):
        return (x @ (w @ w.T)) * ow.rsqrt(gain * gain + 1) + ow.cos(ow.arange(8.0, device=device))

    compiled = ow.compile(function)
    assert operators(compiled, x) == [("matmul", "multiply", "add")]
    assert compiled.explain(x).folded_bytes == 4 * (64 + 8 + 8)
    assert_allclose(compiled(x), function(x), rtol=1e-5, atol=1e-5)
    assert len(compiled.profile(x).kernels) == 1


def test_states_and_shared_memory_are_not_constants():
    state, array = ow.State(ow.zeros(4)), np.zeros(4, np.float32)
    shared = ow.from_dlpack(array)
    function = ow.compile(lambda x: x + ow.sum(state.value) + ow.sum(shared))
    assert_array_equal(function(ow.ones(2)), [1, 1])
    state.assign(1.0)
    array[:] = 10
    assert_array_equal(function(ow.ones(2)), [45, 45])


def test_a_result_is_never_a_folded_constant():
    w = normal(4, 4)
    assert operators(ow.compile(lambda x: (x + 1, ow.exp(w))), w) == [("add",), ("exp",)]
    assert ow.compile(lambda: (w @ w) @ w).explain().folded_bytes == 0


def test_a_constant_index_is_still_checked():
    table, indices = normal(4, 2), ow.tensor([1, 9])
    function = ow.compile(lambda x: x + ow.gather(table, indices))
    for _ in range(2):
        with pytest.raises(IndexError):
            function(normal(2, 2))


@pytest.mark.parametrize(
    "large",
    [
        lambda row, blocks: ow.exp(ow.broadcast_to(row, (1024, 1024))),
        lambda row, blocks: ow.where(ow.arange(1024)[:, None] < ow.arange(1024), 0.0, row),
        lambda row, blocks: ow.dequantize(blocks),
    ],
    ids=["broadcast", "mask", "dequantised"],
)
@pytest.mark.parametrize("reader", [ow.add, ow.matmul])
def test_nothing_large_is_made_from_something_small(large, reader):
    row, blocks, x = normal(1024), ow.quantize(ow.zeros((1024, 1024)), "q8_0"), ow.zeros((1024, 1024))
    assert ow.compile(lambda x: reader(x, large(row, blocks))).explain(x).folded_bytes < 1 << 16


def test_plans_share_a_folded_constant_until_the_last_is_gone():
    w, other = normal(64, 64), normal(64, 64)
    function = ow.compile(lambda x, scale: x @ ow.exp(w * scale) + -x @ ow.exp(other * scale))
    gc.collect()
    before = len(folded._known)
    for rows, scale, count in ((2, 0.5, 2), (3, 0.5, 2), (3, 0.25, 4)):
        x = normal(rows, 64)
        assert_allclose(function(x, scale), function.__wrapped__(x, scale), rtol=1e-5, atol=1e-4)
        assert len(folded._known) == before + count
    del function
    gc.collect()
    assert len(folded._known) == before


def test_constants_that_would_crowd_the_device_are_computed_on_each_call(twin):
    def function(device, held):
        weights = [ow.ones((128, 128), device=device) * number for number in range(4)]
        x = ow.ones((1, 128), device=device)
        compiled = ow.compile(lambda x: sum(ow.sum(x @ ow.sqrt(w)) for w in weights))
        allocator_of(device).release()
        ballast = ow.zeros(held, dtype="uint8", device=device)
        assert_allclose(compiled(x), 128 * 128 * sum(np.sqrt(range(4))), rtol=1e-5)
        return compiled.explain(x).folded_bytes, ballast

    assert function(twin(memory=1 << 20), 0)[0] == 0
    assert function(twin(memory=4 << 20), (4 << 20) - (448 << 10))[0] > 0  # it plans to, and then finds no room


def test_a_templates_own_copy_of_a_constant_is_made_once():
    device = as_a_gpu(mma_shape=(16, 16, 16))
    x, w = (normal(256, n, dtype="float16", device=device) for n in (256, 512))
    assert len(ow.compile(lambda x, w: x @ w[:, ::2]).explain(x, w).kernels) == 2
    report = ow.compile(lambda x: x @ w[:, ::2]).explain(x)
    assert (len(report.kernels), report.folded_bytes) == (1, 2 * 256 * 256)


def residual_network(device, dtype="float32", width=16):
    def layer(inputs, outputs, size, stride=1):
        weight = normal(outputs, inputs, size, size, dtype=dtype, device=device, scale=1 / size / inputs**0.5)
        gain, shift, spread = (normal(outputs, 1, 1, dtype=dtype, device=device) for _ in range(3))
        return lambda x: ow.conv2d(x, weight, None, stride, size // 2) * (gain * ow.rsqrt(spread**2 + 1)) + shift

    stem, shortcut = layer(3, width, 3), layer(width, 2 * width, 1, 2)
    first, second, last = layer(width, width, 3, 2), layer(width, 2 * width, 1), layer(2 * width, width, 3)

    def network(x):
        x = ow.max_pool2d(ow.relu(stem(x)), 3, 2, 1)
        return last(ow.relu(shortcut(x) + second(ow.relu(first(x)))))

    return network


@pytest.mark.parametrize("gpu", [False, True])
def test_no_copy_lies_between_convolutions(gpu):
    device = as_a_gpu() if gpu else ow.device("cpu")
    report = ow.compile(residual_network(device)).explain(normal(1, 3, 32, 32, device=device))
    # After the last GEMM, a transpose may make the result row-major.
    assert not any("copy" in kernel.operators for kernel in report.kernels[:-1])
    gemms = [kernel.operators for kernel in report.kernels if kernel.template.endswith(("matmul", "convolution"))]
    assert len(gemms) == 5
    assert gemms[0] == ("conv2d", "multiply", "add", "relu")


def test_a_residual_network_gives_what_eager_calls_do(device):
    network, x = residual_network(device, "float16", 8), normal(2, 3, 12, 10, dtype="float16", device=device)
    ours, eager = ow.compile(network)(x), network(x)
    assert ours._layout is eager._layout
    assert_allclose(ours, eager, atol=2e-2)


def random_layer(rng, channels, rank, device):
    """A function of the latest image and all earlier ones, and the channels of its result."""
    convolve, kind = getattr(ow, f"conv{rank}d"), rng.choice("cccdepjsnv")
    size, ones = rng.choice([1, 2, 3]), [1] * rank
    if kind in "cd":
        groups = channels if kind == "d" else rng.choice([1, 1, 2 - channels % 2])
        outputs = channels if kind == "d" else rng.choice([6, 16, 32])
        weight = normal(outputs, channels // groups, *[size] * rank, device=device, scale=1 / size / channels**0.5)
        options = (rng.choice([None, normal(outputs, device=device)]), rng.choice([1, 1, 2]), size - 1)
        dilation = rng.choice([1, 2])
        return lambda x, earlier: convolve(x, weight, *options, dilation, groups), outputs
    if kind == "p" and rank < 3:
        pool, stride = getattr(ow, f"{rng.choice(['max', 'avg'])}_pool{rank}d"), rng.choice([1, 2])
        return lambda x, earlier: pool(x, size, stride, size // 2, ceil_mode=stride == 2), channels
    if kind == "j":
        return lambda x, earlier: ow.concatenate([x, ow.tanh(x[:, : channels // 2])], 1), channels + channels // 2
    if kind == "s":
        return lambda x, earlier: x + next(y for y in earlier if y.shape == x.shape), channels
    if kind == "n":
        return lambda x, earlier: x * ow.sigmoid(ow.mean(x, tuple(range(2, x.ndim)), keepdims=True)), channels
    if kind == "v":
        return rng.choice(
            [
                lambda x, earlier: ow.softmax(x, 1),
                lambda x, earlier: ow.relu(x[..., ::-1]),
                lambda x, earlier: ow.pad(x, [(0, 0), (0, 0), *[(1, 0)] * rank], "edge"),
                lambda x, earlier: ow.abs(x.reshape(len(x), -1)).reshape(x.shape),
            ]
        ), channels
    gain = normal(channels, *ones, device=device)
    return lambda x, earlier: ow.gelu(x * gain), channels


def check_random_network(seed, device):
    rng = random.Random(seed)
    rank, channels = rng.choice([1, 2, 2, 3]), rng.choice([3, 16])
    x = normal(rng.choice([1, 2]), *[rng.randint(5, 9) for _ in range(rank)], channels, device=device)
    x = x.transpose(0, -1, *range(1, rank + 1))
    x, layers, shown = rng.choice([x, ow.copy(x)]), [], rng.randrange(6)
    while len(layers) < 7:
        layer, channels = random_layer(rng, channels, rank, device)
        layers.append(layer)

    def network(x):
        images = [x]
        for layer in layers:
            images.append(layer(images[-1], images))
        return images[-1], images[1 + shown]

    for ours, eager in zip(ow.compile(network)(x), network(x), strict=True):
        assert_allclose(ours, eager, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("seed", range(6))
def test_random_networks_give_what_eager_calls_do(seed):
    check_random_network(seed, ow.device("cpu"))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(100, 160))
def test_many_random_networks(seed, device):
    check_random_network(seed, device)


def test_an_error_is_raised_at_the_users_call():
    weight = normal(16, 16, 3, 3)

    def function(x):
        y = ow.conv2d(x, weight)
        with pytest.raises(ValueError, match="conv2d: x has 8 channels"):
            ow.conv2d(y[:, :8], weight)
        return ow.conv2d(y, weight)

    assert ow.compile(function)(normal(1, 16, 6, 6)).shape == (1, 16, 2, 2)


def test_a_convolution_that_moves_to_the_cpu_still_meets_its_neighbours(twin, monkeypatch):
    monkeypatch.delenv("OPWRIGHT_NO_FALLBACK")
    device = twin(max_allocation=1 << 15)
    weights = [normal(*shape, 1, 1, device=device) / 8 for shape in ((16, 16), (16, 16), (256, 16), (16, 256))]

    def function(x):
        for weight in weights:
            x = ow.relu(ow.conv2d(x, weight.to(x.device)))
        return x

    x = normal(1, 16, 8, 8, device=device)
    with pytest.warns(ow.FallbackWarning, match="conv2d"):
        assert_allclose(ow.compile(function)(x), function(x.to("cpu")), atol=1e-5)


def test_a_state_is_read_in_program_order_between_convolutions():
    weight, state = normal(16, 16, 1, 1), ow.State(ow.zeros((1, 16, 3, 3)))

    def function(x):
        before = ow.copy(state.value)
        y = ow.conv2d(x, weight) + state.value
        state.assign(y)
        return ow.conv2d(y + before - 2 * state.value, weight)

    x, results = normal(1, 16, 3, 3), []
    for call in (function, ow.compile(function)):
        state.assign(1.0)
        results.append([call(x).numpy(), call(x).numpy(), state.value.numpy()])
    assert_allclose(*results, atol=1e-3)
