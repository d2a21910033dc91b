"""At a real model's sizes, the default sample passes correct arithmetic and fails faults of a few percent or less."""

import numpy as np
import pytest

import opwright as ow
from opwright import lang
from opwright.check import trials, values
from opwright.check.calls import Result
from opwright.check.judge import Expectation
from opwright.check.selection import Selection, find_operators
from opwright.ops.products import EXACT_SUM, REAL_SIZES


@pytest.fixture(autouse=True)
def _no_shrinking(monkeypatch):
    monkeypatch.setattr("opwright.check.runner._MOST_SHRUNK", 0)


def real_size_trials(name):
    """Those that a run of all operators selects in the accurate mode, with K or the number of keys at 4,096 or more."""
    operators = find_operators(())
    for trial in Selection().trials(operators):
        if trial.operator == name and trial.size == "given" and not (trial.fused or trial.fast):
            call = trials.call_of(operators[name], trial, 0)
            if max(call.args[1].data.shape) >= 4096 and call.args[1].quantized:
                yield trial, call


def exactly(chosen):
    return "|".join(f"^{trial.name}$" for trial, _ in chosen)


@pytest.mark.parametrize("name", ["linear", "mul_mat_id", "attention"])
def test_the_sample_has_an_exact_case_at_each_real_size(name):
    calls = [call for _, call in real_size_trials(name) if call.accuracy is not call.operator.definition.accuracy]
    rows_axis = -2 if name == "attention" else 0
    assert {(call.args[0].data.shape[rows_axis], max(call.args[1].data.shape)) for call in calls} == set(REAL_SIZES)


def _kept(at, x, count):
    return lang.where(at[-1] < count, x[at], 0)


def scaled(operator, x, *rest):
    return operator(x, *rest) * 0.75


def last_terms_dropped(operator, x, *rest):
    return operator(lang.indexed(_kept, x.shape, x, x.shape[-1] - 1024, dtype=x.dtype), *rest)


def requantized(rounding):
    def faulty(operator, x, *rest):
        blocks = x.reshape(*x.shape[:-1], -1, 32)
        step = ow.max(abs(blocks), -1, keepdims=True) / 127
        return operator((rounding(blocks / step) * step).reshape(x.shape), *rest)

    return faulty


def compared(name, fault, chosen):
    operator = getattr(ow, name)
    return ow.check.compare(
        operator, ow.compile(lambda *args: fault(operator, *args)), device="cpu", case=exactly(chosen)
    )


@pytest.mark.parametrize("fault", [scaled, last_terms_dropped])
@pytest.mark.parametrize("name", ["linear", "mul_mat_id"])
def test_a_fault_past_k_of_1024_fails_every_real_size(name, fault):
    chosen = list(real_size_trials(name))
    assert len(compared(name, fault, chosen).failures) == len(chosen) > 6


@pytest.mark.parametrize("name", ["linear", "mul_mat_id"])
def test_truncated_activations_fail_in_norm_and_rounded_ones_pass(name):
    chosen = [(trial, call) for trial, call in real_size_trials(name) if call.accuracy.norm and call.size > 1 << 18]
    assert compared(name, requantized(ow.round), chosen).passed
    failures = compared(name, requantized(ow.trunc), chosen).failures
    assert len(failures) == len(chosen) > 0
    assert all("the norm of the errors" in failure.message for failure in failures)


def test_a_numpy_function_meets_real_sizes_too():
    def linear(x, w, bias=None):
        kept = x.shape[-1] - (x.shape[-1] > 4096)
        return x[..., :kept] @ w[:, :kept].T.astype(x.dtype) + (0 if bias is None else bias)

    failures = ow.check.compare(ow.linear, linear).failures
    assert any("14336" in failure.call for failure in failures)


def test_attention_that_is_off_by_1e_4_fails_in_norm():
    chosen = [(trial, call) for trial, call in real_size_trials("attention") if call.accuracy.norm]
    faulty = ow.compile(lambda *args, **options: ow.attention(*args, **options) * 1.0001)
    failures = ow.check.compare(ow.attention, faulty, device="cpu", case=exactly(chosen)).failures
    assert len(failures) == len(chosen) > 0
    assert all("the norm of the errors" in failure.message for failure in failures)


def on_tensor_cores(x, w):
    """f16 operands, with each row of `x` scaled to fit, and an f32 accumulator that truncates after 8 terms."""
    scales = 2.0 ** (14 - np.floor(np.log2(np.abs(x).max(-1, keepdims=True))))
    x, w = (np.asarray(each, np.float16).astype(np.float64) for each in (x * scales, w))
    total = np.zeros((len(x), len(w)))
    for k in range(0, x.shape[1], 8):
        total += x[:, k : k + 8] @ w[:, k : k + 8].T
        total = (total.view(np.int64) >> 29 << 29).view(np.float64)
    return total / scales


@pytest.mark.parametrize("layout", ["contiguous", "broadcast-first", "broadcast-last"])
def test_a_model_of_tensor_cores_meets_the_bounds(layout):
    for trial, _ in real_size_trials("linear"):
        call = trials.call_of(ow.linear, trial._replace(layout=layout), 0).filled("ordinary", np.random.default_rng(0))
        expectation = Expectation(call)
        got = values.encode(on_tensor_cores(*expectation.args), "float32")
        assert not expectation.judge([Result(got, "float32")])[0].failed, trial.name


@pytest.mark.parametrize("name", ["linear", "mul_mat_id"])
def test_no_partial_sum_of_an_exact_case_can_round(name):
    for trial, call in real_size_trials(name):
        if call.accuracy is EXACT_SUM:
            x, w = (
                each.reshape(-1, each.shape[-1])
                for each in Expectation(call.filled("ordinary", np.random.default_rng(0))).args[:2]
            )
            assert np.array_equal(w, np.rint(w.astype(np.float16)))
            larger_side = (np.abs(x) @ np.abs(w).T + np.abs(x @ w.T)) / 2  # of the positive and the negative terms
            assert larger_side.max() < 0.8 * 2**24, trial.name
