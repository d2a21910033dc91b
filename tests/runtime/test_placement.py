"""Graphs that span devices, and what moves to the CPU."""

import re

import numpy as np
import pytest
from models.tiny import finished, write_experts, write_model

import opwright as ow
from opwright.tensors import storage

pytestmark = pytest.mark.filterwarnings("error::opwright.FallbackWarning")
RAMP = np.arange(300, dtype=np.float32)


@pytest.fixture(autouse=True)
def allow_fallback(monkeypatch):
    monkeypatch.delenv("OPWRIGHT_NO_FALLBACK")


def warned_once(function, *args, match):
    with pytest.warns(ow.FallbackWarning, match=match) as caught:
        result = function(*args)
    assert [warning.filename for warning in caught] == [__file__]
    return result


def precise(x):
    return ((x + 1)[::-1].astype("float64") + 2**40 - 2**40).astype("float32") * 2


def outer(x):
    return (x[:, None] * x) @ ow.ones((300, 2), device=x.device) + 1


def test_explicit_copies(device, twin):
    other, weights = twin(), ow.tensor(np.eye(32, dtype=np.float32) * 127, "q8_0", device)

    @ow.compile(fallback=False)
    def function(x, w, s):
        there, old = (x + 1)[1::2].to(other), s.value.to(other)
        s.assign((there * 2).to(device))
        return ow.dequantize(w.to(other)), there + old, x.to(other), s.value + 1

    x, s = ow.tensor(RAMP, device=device)[::-1], ow.State(ow.tensor(RAMP[:150], device=device))
    results, half = function(x, weights, s), RAMP[::-1][1::2] + 1
    for found, wanted in zip(results, (np.eye(32) * 127, half + RAMP[:150], RAMP[::-1], half * 2 + 1)):
        np.testing.assert_array_equal(found, wanted)
    assert [each.device for each in results] == [other, other, other, device]
    report = function.profile(x, weights, s)
    assert ("small", device.name, 600) in report.copies and not report.fallbacks


def test_float64_runs_on_the_cpu(device, twin):
    x, function = ow.tensor(RAMP, device=twin(device, float64=False)), ow.compile(precise)
    for result in (warned_once(function, x, match="small has no float64"), function(x)):
        np.testing.assert_array_equal(result, (RAMP[::-1] + 1) * 2)
        assert result.device is x.device
    report = function.explain(x)
    assert [kernel.device for kernel in report.kernels] == ["small", "cpu", "small"]
    assert "fallback: cast, add, subtract moved to cpu: small has no float64" in repr(report)


def test_a_result_that_cannot_be_held_stays_on_the_cpu(twin):
    x = ow.tensor(RAMP, device=twin(float64=False, max_allocation=1 << 16))
    for function, expected in ((lambda x: x.astype("float64"), RAMP), (lambda x: x[:, None] + x, RAMP[:, None] + RAMP)):
        result = warned_once(ow.compile(function), x, match="a result is on cpu")
        assert result.device.name == "cpu"
        np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize(
    ("limits", "words"), [({"max_allocation": 1 << 16}, "largest allocation"), ({"memory": 1 << 16}, "cannot allocate")]
)
def test_a_buffer_that_does_not_fit(twin, limits, words):
    x, function = ow.tensor(RAMP % 5, device=twin(**limits)), ow.compile(outer)
    for result in (warned_once(function, x, match=words), function(x)):
        np.testing.assert_array_equal(result, np.repeat(RAMP[:, None] % 5 * 600 + 1, 2, 1))
        assert result.device is x.device
    assert words in function.explain(x).fallbacks[0]


def test_what_fusion_never_stores_need_not_fit(twin):
    x = ow.tensor(RAMP, device=twin(max_allocation=1 << 16))
    np.testing.assert_array_equal(ow.compile(lambda x: ow.max(x[:, None] + x, axis=1))(x), RAMP + 299)


def test_a_later_call_that_finds_no_memory_writes_its_states_once(twin):
    small = twin(memory=1 << 19)
    x, s = ow.tensor(RAMP, device=small), ow.State(ow.tensor(RAMP, device=small))

    @ow.compile
    def function(x, same):
        s.assign(s.value + 1)
        return x[:, None] + same.value

    first = function(x, s)
    second = warned_once(function, x, s, match="cannot allocate")
    assert (first.device, second.device.name) == (small, "cpu")
    np.testing.assert_array_equal(second, RAMP[:, None] + RAMP + 2)
    np.testing.assert_array_equal(s.value, RAMP + 2)


@pytest.mark.parametrize(("function", "error"), [(precise, TypeError), (outer, MemoryError)])
def test_fallback_can_be_forbidden(twin, monkeypatch, function, error):
    x = ow.tensor(RAMP, device=twin(float64=False, max_allocation=1 << 16))
    strict = ow.compile(function, fallback=False)
    for call in (function, strict, ow.compile(lambda x: strict(x))):
        with pytest.raises(error, match="small"):
            call(x)
    monkeypatch.setenv("OPWRIGHT_NO_FALLBACK", "1")
    with pytest.raises(error, match="small"):
        ow.compile(function)(x)


def test_two_devices_in_one_operator(twin):
    x = ow.tensor(RAMP, device=twin(float64=False))
    for call in (ow.add, ow.compile(lambda a, b: a + b), ow.compile(lambda a, b: a.astype("float64") + b)):
        with pytest.raises(ValueError, match="add: operands are on both small and cpu"):
            call(x, ow.tensor(RAMP))


@pytest.mark.parametrize(
    ("limits", "layers", "words"),
    [
        ({"memory": 1_950_000}, ["small", "cpu", "cpu"], "layers 1 to 2 moved to cpu: .*small cannot allocate"),
        ({"max_allocation": 1 << 18}, ["small"] * 3, "output moved to cpu: .* largest allocation"),
    ],
)
def test_a_model_that_does_not_fit(twin, tmp_path, limits, layers, words):
    large = {"vocab_size": 1100} if "max_allocation" in limits else {}
    folder = write_model(tmp_path, num_hidden_layers=3, **large)
    split, whole = warned_once(ow.models.load, folder, twin(**limits), match=words), ow.models.load(folder, "cpu")
    np.testing.assert_allclose(split.logits(range(9)), whole.logits(range(9)), atol=1e-4)
    if not large:  # its tokenizer has no text for the added ids
        assert list(split.generate("hello", 6, ignore_eos=True)) == list(whole.generate("hello", 6, ignore_eos=True))
    assert [split._runner.cache.state_of(layer)[0].device.name for layer in range(3)] == layers
    assert re.match(words, split._runner.whole_step.fallbacks[0])
    with pytest.raises(MemoryError, match="small"):
        ow.models.load(folder, twin(**{name: limit // 8 for name, limit in limits.items()}), fallback=False)


def homes(model, name):
    return [layer[name].device.name for layer in model._network.layers]


def assert_runs_as_on_one_device(model, folder):
    whole = ow.models.load(folder, "cpu")
    np.testing.assert_allclose(model.logits(range(9)), whole.logits(range(9)), atol=1e-4)
    assert finished(model.generate("hello", 6, ignore_eos=True)) == finished(
        whole.generate("hello", 6, ignore_eos=True)
    )


def test_layers_split_over_devices(twin, tmp_path):
    model = ow.models.load(write_model(tmp_path, num_hidden_layers=4), [twin(), "cpu"], split=[1, 3], fallback=False)
    assert homes(model, "o") == ["small", "cpu", "cpu", "cpu"]
    assert [model._network.ends[name].device.name for name in ("embedding", "output")] == ["small", "cpu"]
    assert_runs_as_on_one_device(model, tmp_path)


def test_layers_are_split_by_memory_and_spill_to_the_next_device(twin, tmp_path):
    first, second = twin(memory=3 << 30), twin(memory=1 << 30)
    second.name = "other"
    folder = write_model(tmp_path, num_hidden_layers=4)
    assert homes(ow.models.load(folder, [first, second]), "o") == ["small"] * 3 + ["other"]
    model = ow.models.load(folder, [twin(memory=1_950_000), second], split=[3, 1])
    assert homes(model, "o") == ["small"] + ["other"] * 3
    assert_runs_as_on_one_device(model, folder)


@pytest.mark.parametrize(("layers", "expected"), [(True, ["cpu", "cpu"]), (1, ["cpu", "small"])])
def test_experts_stay_on_the_cpu_when_asked(twin, tmp_path, layers, expected):
    model = ow.models.load(write_experts(tmp_path), twin(), cpu_experts=layers, fallback=False)
    assert (homes(model, "router"), homes(model, "down_exps")) == (["small"] * 2, expected)
    assert_runs_as_on_one_device(model, tmp_path)


def test_experts_that_do_not_fit_move_before_any_layer_does(twin, tmp_path):
    folder = write_experts(tmp_path, num_local_experts=64, max_position_embeddings=128)
    model = warned_once(ow.models.load, folder, twin(memory=8_000_000), match="the experts of 1 layers moved to cpu")
    assert (homes(model, "o"), homes(model, "down_exps")) == (["small"] * 2, ["small", "cpu"])
    assert_runs_as_on_one_device(model, folder)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"device": []}, "different devices"),
        ({"device": ["cpu", "cpu"]}, "different devices"),
        ({"split": [1, 2]}, r"split is \[1, 2\]"),
        ({"split": [0]}, "positive"),
        ({"split": "1"}, "list of numbers"),
        ({"cpu_experts": -1}, "-1"),
        ({"cpu_experts": "all"}, "'all'"),
        ({"cpu_experts": True}, "has no experts"),
    ],
)
def test_a_bad_placement_is_refused(tmp_path, options, words):
    with pytest.raises(ow.Error, match=words):
        ow.models.load(write_model(tmp_path), **{"device": "cpu"} | options)


def test_an_integrated_gpu_and_the_cpu_count_their_memory_once(twin, monkeypatch):
    monkeypatch.setattr(storage, "_allocators", {})
    host, integrated, card = (twin(memory=8 << 20) for _ in range(3))
    integrated.kind = "integrated"
    card.kind = "gpu"
    held = storage.allocator_of(host).allocate(5 << 20)
    assert storage.allocator_of(card).allocate(5 << 20)
    with pytest.raises(MemoryError, match="5,242,880 of the host's 8,388,608 are in use"):
        storage.allocator_of(integrated).allocate(5 << 20)
    del held  # it is now idle in the other allocator
    assert storage.allocator_of(integrated).allocate(5 << 20)
