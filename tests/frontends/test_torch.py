"""`torch.compile(backend="opwright")`: its options, fallback, memory, weights and sizes."""

import copy
import math
import subprocess
import sys
import warnings

import pytest

torch = pytest.importorskip("torch")

from frontends.torch_peer import agrees, compiled, fresh_dynamo, needs_cuda, place_for, watched  # noqa: E402, F401
from torch import nn  # noqa: E402
from torch.testing import assert_close  # noqa: E402

import opwright as ow  # noqa: E402
from opwright.frontends.torch import interpreter, memory  # noqa: E402
from opwright.frontends.torch.call import Call  # noqa: E402


def perceptron():
    return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.GELU(), nn.Linear(16, 4)).eval()


@torch.library.custom_op("opwright_tests::halve", mutates_args=())
def halve(x: torch.Tensor) -> torch.Tensor:
    return x / 2


halve.register_fake(torch.empty_like)
halve.register_autograd(lambda _, grad: halve(grad))


@torch.library.custom_op("opwright_tests::increment", mutates_args=("x",))
def increment(x: torch.Tensor) -> None:
    x.add_(1)


def test_the_entry_point_needs_no_import():
    program = """
import sys, torch
assert "opwright" not in sys.modules
print(torch.compile(lambda x: x * 2 + 1, backend="opwright")(torch.arange(3)).tolist(), "opwright" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[1, 3, 5] True"


@pytest.mark.parametrize(
    ("options", "kind", "words"),
    [
        ({"devcie": "cpu"}, ValueError, "'devcie'.*'device'"),
        ({"device": "abacus"}, ow.Error, "abacus"),
        ({"fallback": "no"}, TypeError, "'fallback'.*'no'"),
        ({"precision": "rough"}, ValueError, "rough"),
    ],
)
def test_a_wrong_option_is_named(options, kind, words):
    with pytest.raises(kind, match=words) as caught:
        torch.compile(lambda x: x + 1, backend="opwright", options=options)(torch.ones(2))
    assert isinstance(caught.value, ow.Error)


def test_a_lacking_operator_runs_in_pytorch_with_one_warning():
    def function(x):
        return halve(halve(x.sin()) + x).cos()

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for count in (3, 4, 5):
            x = torch.randn(count, requires_grad=True)
            actual, expected = torch.compile(function, backend="opwright")(x), function(x)
            assert_close(actual, expected)
            assert_close(*(torch.autograd.grad(y.sum(), x) for y in (actual, expected)))
    [warning] = [each for each in caught if each.category is ow.FallbackWarning]
    assert "opwright_tests.halve" in str(warning.message)


def test_a_lacking_operator_that_writes_is_named_too():
    def function(x):
        increment(y := x * 2)
        return y + 1

    with pytest.warns(ow.FallbackWarning, match=r"opwright_tests\.increment"):
        agrees(function, torch.randn(3), fallback=True)


def test_without_fallback_all_lacking_operators_are_one_error():
    with pytest.raises(ow.Error, match=r"opwright_tests\.halve.*aten\.linalg_qr.*'fallback' is False"):
        compiled(lambda x: torch.linalg.qr(halve(x))[1])(torch.eye(3))


def test_arguments_that_have_no_translation_fall_back_too():
    def function(x, mask, columns):
        return torch.index_put(x.exp(), (mask, columns), torch.tensor(7.0)) + 1

    args = torch.randn(3, 4), torch.tensor([True, False, True]), torch.tensor([0, 2])
    with pytest.warns(ow.FallbackWarning, match="index_put.*with a mask"):
        assert_close(torch.compile(function, backend="opwright")(*args), function(*args))


@pytest.mark.parametrize("index", [5, -1])
def test_a_wrong_index_raises_from_its_own_call(device, index):
    place = place_for(device)
    model = compiled(nn.Sequential(nn.Embedding(5, 8), perceptron()).to(place), device=device)
    with torch.no_grad():
        good = model(torch.tensor([0, 4], device=place))
        with pytest.raises(IndexError, match=str(index)):
            model(torch.tensor([0, index], device=place))
        assert torch.equal(model(torch.tensor([0, 4], device=place)), good)


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_tensors_are_shared_and_never_copied(place, monkeypatch):
    copies = watched(monkeypatch, memory, "mirror"), watched(monkeypatch, memory, "copy_bytes")
    model = perceptron().to(place)
    whole = torch.randn(9, 17, device=place)
    function = compiled(model)
    with torch.no_grad():
        views = [whole[:3, :8], whole[1:4, 1:9], whole[3:6, 2:10], whole[:8, :3].T, whole[0, :8].expand(3, 8)]
        results = [function(x) for x in views]
        assert_close(results, [model(x) for x in views])
    function(views[0]).sum().backward()
    assert copies == ([], [])


@pytest.mark.parametrize("grad", [False, True])
def test_inputs_and_buffers_are_changed_as_in_eager_mode(grad):
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(4)
            self.register_buffer("total", torch.zeros(4))

        def forward(self, x, cache):
            self.total += x.sum(0)
            cache[:, 1::2] = x[:, :2]
            cache.mul_(2)
            return self.norm(x) + self.total + cache

    models = [Counting(), Counting()]
    caches = [torch.ones(3, 4), torch.ones(3, 4)]
    function = compiled(models[0])
    with torch.set_grad_enabled(grad):
        for _ in range(3):
            x = torch.randn(3, 4)
            assert_close(function(x, caches[0]), models[1](x, caches[1]))
    assert_close(*caches)
    assert_close(*(model.state_dict() for model in models))


def test_a_write_is_seen_through_every_view():
    def function(x):
        y = x + 1
        row, flat = y[0], y.view(-1)
        y.relu_()
        row.add_(10)
        y[:, 1] = flat[:3] * 2
        return y, row * 1, flat * 1

    agrees(function, torch.randn(3, 4))


def test_inputs_that_alias_each_other():
    def function(a, b):
        a.add_(1)
        return a * b

    ours, theirs = torch.arange(5.0), torch.arange(5.0)
    assert_close(compiled(function)(ours[:4], ours[1:]), function(theirs[:4], theirs[1:]))
    assert_close(ours, theirs)


@pytest.mark.parametrize("grad", [False, True])
def test_results_alias_what_they_do_in_eager_mode(grad):
    def function(x):
        y = x * 2
        return x, x[1:].T, y, y.view(-1), y[1], x * 2, x.clone(), y.contiguous(), x.float(), x.T + 1, x + 0

    def sharing(results):
        return [[a.untyped_storage() is b.untyped_storage() for a in results] for b in results]

    x = torch.randn(3, 4, requires_grad=grad)
    actual, expected = compiled(function)(x), function(x)
    assert_close(actual, expected, check_stride=True)
    assert sharing([x, *actual]) == sharing([x, *expected])


def test_a_constant_result_is_new_on_each_call():
    function = compiled(lambda x: (torch.arange(3.0), torch.tensor([1.0, 2.0]), x + 1))
    for _ in range(2):
        results = function(torch.zeros(1))
        assert [x.tolist() for x in results] == [[0, 1, 2], [1, 2], [1]]
        for x in results:
            x.fill_(9)


CHANGES = {
    "in place": lambda model: model[0].weight.mul_(2),
    "through data": lambda model: model[0].weight.data[3, 1].add_(1),
    "new data": lambda model: setattr(model[0].weight, "data", torch.randn(16, 8)),
    "new parameter": lambda model: setattr(model[3], "bias", nn.Parameter(torch.randn(4))),
    "state dict": lambda model: model.load_state_dict(perceptron().state_dict()),
    "statistics": lambda model: (model.train()(torch.randn(5, 8)), model.eval()),
    "through NumPy": lambda model: model[0].bias.detach().numpy().fill(3),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_weight_is_noticed(change):
    model = perceptron()
    function = compiled(model)
    x = torch.randn(3, 8)
    with torch.no_grad():
        for calls in (1, 70, 1):  # after enough calls the weights are constants again
            for _ in range(calls):
                assert_close(function(x), model(x))
            CHANGES[change](model)
        assert_close(function(x), model(x))


def test_a_weight_in_foreign_memory_is_followed_too():
    model = perceptron()
    model[0].weight.data = torch.from_numpy(model[0].weight.detach().numpy().copy())
    function = compiled(model)
    x = torch.randn(3, 8)
    with torch.no_grad():
        for change in ("in place", "state dict", "new data"):
            assert_close(function(x), model(x))
            CHANGES[change](model)
            assert_close(function(x), model(x))


def test_a_write_through_an_older_numpy_view_is_noticed():
    model = perceptron()
    view = model[0].weight.detach().numpy()
    function = compiled(model)
    x = torch.randn(3, 8)
    with torch.no_grad():
        for _ in range(2):
            assert_close(function(x), model(x))
            view *= 2


def test_a_reset_drops_the_copies_of_weights(device):
    model = nn.Linear(8, 16)
    view = model.weight.detach().numpy()
    function = compiled(model, device=device)
    x = torch.randn(3, 8)
    with torch.no_grad():
        function(x)
        view[3, 1] += 1  # too few elements to be noticed
        torch.compiler.reset()
        assert_close(function(x), model(x))


def test_an_attribute_that_is_cropped_is_not_frozen():
    class Remembering(nn.Module):
        def forward(self, x):
            return x + self.memory.sum()

    model = Remembering()
    model.memory = torch.randn(9)
    function = compiled(model, dynamic=True)
    x = torch.randn(3)
    for length in (9, 7, 5):
        model.memory = model.memory[:length]
        assert_close(function(x), model(x))


def test_models_that_share_a_graph_keep_their_own_weights():
    models = [perceptron(), perceptron()]
    functions = [compiled(model) for model in models]
    x = torch.randn(3, 8)
    with torch.no_grad():
        for _ in range(20):
            assert_close([function(x) for function in functions], [model(x) for model in models])


def test_weights_stay_on_the_device_until_they_change(device, monkeypatch):
    if device.backend == "cpu":
        pytest.skip("the CPU shares them")
    uploads = watched(monkeypatch, memory, "mirror")
    model = perceptron()
    function = compiled(model, device=device)

    def uploaded():
        uploads.clear()
        x = torch.randn(3, 8)
        assert_close(function(x), model(x))
        return sorted(args[0].shape for args in uploads)

    with torch.no_grad():
        assert len(uploaded()) == 9
        assert uploaded() == [(3, 8)]
        model[0].weight.add_(1)
        assert uploaded() == [(3, 8), (16, 8)]
        assert uploaded() == [(3, 8)]


def test_new_sizes_need_no_new_trace(monkeypatch):
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.places = nn.Embedding(20, 32), nn.Embedding(64, 32)
            self.qkv = nn.Linear(32, 96)

        def forward(self, ids):
            batch, length = ids.shape
            x = self.words(ids) + self.places(torch.arange(length))
            q, k, v = self.qkv(x).view(batch, length, 3, 2, 16).permute(2, 0, 3, 1, 4)
            x = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
            return x[:, 1:], x.sum(1) / length, length + 1

    traces = watched(monkeypatch, interpreter.Interpreter, "run")
    model = Encoder()
    function = compiled(model, dynamic=True)
    with torch.no_grad():
        for shape in [(3, 21), *((batch, length) for batch in (2, 3, 4) for length in range(17, 31))]:
            ids = torch.randint(20, shape)
            assert_close(function(ids), model(ids))
    assert len(traces) <= 3


def test_numbers_among_the_arguments():
    def function(x, start, scale):
        return x[start:] * scale + start + torch.full((start,), start).sum()

    ours = compiled(function)
    for start, scale in [(2, 0.5), (3, 1.5), (4, -2.0), (5, 0.25), (0, 1.0)]:
        x = torch.randn(9)
        assert_close(ours(x, start, scale), function(x, start, scale))


@pytest.mark.parametrize("whole", [lambda ratio: 2, math.ceil, int, round], ids=["none", "ceil", "int", "round"])
def test_quotients_of_open_sizes(whole):
    def function(x):
        ratio = x.shape[0] / x.shape[1]
        return x[: whole(ratio)] * ratio

    ours = compiled(function, dynamic=True, fullgraph=True)
    for x in (torch.randn(11, 4), torch.randn(10, 3)):
        assert_close(ours(x), function(x))


def test_a_write_to_a_list_of_tensors():
    def function(x):
        torch._foreach_add_(tensors := [x + 1, x * 2], 1)
        return tensors

    with pytest.warns(ow.FallbackWarning, match="_foreach_add"):
        agrees(function, torch.randn(3), fallback=True)


def test_a_float_is_a_constant_until_it_changes(monkeypatch):
    calls = watched(monkeypatch, Call, "__call__")
    ours = compiled(lambda x, scale: x * scale, dynamic=True, fullgraph=True)
    for scale in range(12):  # more values than Dynamo would compile for
        assert ours(torch.ones(3), scale + 0.5).tolist() == [scale + 0.5] * 3
    assert [len(args) for _, args in calls] == [1, *[2] * 11]


def test_sizes_that_depend_on_data():
    def function(x):
        return x[x > 0].exp(), x.nonzero(), x.masked_select(x < 0).sum(), x * x.argmax().item()

    ours = compiled(function, fullgraph=True)
    for x in (torch.randn(4, 5), torch.randn(4, 5), torch.zeros(4, 5), torch.eye(4, 5)):
        assert_close(ours(x), function(x))


def test_branches_and_loops_are_compiled():
    def function(x, limit):
        y = torch.cond(x.sum() > 0, lambda x: x.exp(), lambda x: x.abs() + 1, (x,))
        return torch.while_loop(lambda y, n: y.max() < limit, lambda y, n: (y * 2, n + 1), (y, torch.tensor(0)))

    ours = compiled(function, fullgraph=True)
    for x, limit in [(torch.ones(3), 100.0), (-torch.ones(3), 50.0), (torch.ones(3), 0.0)]:
        assert_close(ours(x, torch.tensor(limit)), function(x, torch.tensor(limit)))


@pytest.mark.skipif(torch.__version__ < "2.13", reason="an older AOTAutograd drops this check, for any back end")
def test_a_lacking_operator_keeps_its_own_errors():
    function = torch.compile(lambda x: torch.linalg.inv(x + 1) * 2, backend="opwright")
    x = torch.eye(2, requires_grad=True)
    with pytest.warns(ow.FallbackWarning, match="linalg"):
        assert_close(function(x), torch.linalg.inv(x + 1) * 2)
    with pytest.raises(torch.linalg.LinAlgError):
        function(torch.zeros(2, 2, requires_grad=True))


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_autocast(place, grad):
    def inside(x):
        with torch.autocast(place, torch.bfloat16):
            return model(x), model[0](x).softmax(-1)

    model = perceptron().to(place)
    x = torch.randn(3, 8, device=place)
    with torch.set_grad_enabled(grad):
        agrees(inside, x, tolerance=0.02)
        with torch.autocast(place, torch.float16):
            agrees(model, x, tolerance=0.003)


def test_inference_mode():
    with torch.inference_mode():
        agrees(perceptron(), torch.randn(3, 8))


def test_random_numbers_follow_the_seed():
    function = compiled(lambda x: (nn.functional.dropout(x, 0.25), torch.randn_like(x), torch.randn_like(x)))
    x = torch.ones(20_000)
    draws = []
    for seed in (1, 1, None):
        if seed:
            torch.manual_seed(seed)
        draws.append(torch.stack(function(x)))
    assert torch.equal(draws[0], draws[1]) and not (draws[1] == draws[2]).all(1).any()
    assert_close(draws[0].mean(1), torch.tensor([1.0, 0, 0]), rtol=0, atol=0.03)
    assert_close(draws[0].cov(), torch.diag(torch.tensor([1 / 3, 1, 1])), rtol=0, atol=0.04)


@needs_cuda
@pytest.mark.parametrize("side", [False, True])
def test_work_is_in_the_order_of_the_current_stream(side):
    model = perceptron().cuda()
    weight = torch.randn(4096, 4096, device="cuda") / 64
    slow = compiled(lambda x: x @ weight @ weight @ weight)
    function = compiled(model)
    x, large = torch.zeros(3, 8, device="cuda"), torch.randn(4096, 4096, device="cuda")
    stream = torch.cuda.Stream() if side else torch.cuda.default_stream()
    with torch.no_grad():
        expected = [model(x + step) for step in range(1, 5)], slow(large).cpu()
        function(x)
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            results = []
            for _ in range(4):
                torch.cuda._sleep(100_000_000)
                x += 1
                results.append(function(x).clone())
            assert not stream.query(), "the host has waited"
            stream.synchronize()
            last = slow(-large)[-1].clone()  # PyTorch reads the result at once, and reuses the argument's memory
            torch.zeros_like(large)
        torch.cuda.synchronize()
    assert_close(results, expected[0], rtol=1e-4, atol=1e-4)
    assert_close(last.cpu(), -expected[1][-1])


@needs_cuda
def test_a_graph_with_tensors_on_both_devices():
    def function(x, scale, y):
        return (x * scale).cpu() + y, y.cuda() - x

    agrees(function, torch.randn(5, device="cuda"), torch.tensor(2.0), torch.randn(5))


@needs_cuda
def test_a_model_on_a_gpu_can_run_on_another_device():
    model = perceptron().cuda()
    with torch.no_grad():
        agrees(copy.deepcopy(model), torch.randn(3, 8, device="cuda"), device="cpu")
