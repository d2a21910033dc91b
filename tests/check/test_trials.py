"""The product of trials, and what a sample of it covers."""

import numpy as np
import pytest

import opwright as ow
from opwright import backends
from opwright.check import trials
from opwright.check.calls import Refused
from opwright.check.layouts import LAYOUTS, View
from opwright.check.on_device import OnDevice
from opwright.check.runner import Examiner
from opwright.check.selection import Selection
from opwright.check.support import built_in
from opwright.check.values import FILLINGS, fill
from opwright.ops.definition import OPERATORS


@pytest.mark.parametrize("seed", [0, 1])
def test_a_sample_has_every_case_dtype_and_reject(seed):
    layouts = set()
    for name in built_in():
        operator = OPERATORS[name]
        definition, sample = operator.definition, trials.sample(name, operator, seed)
        calls = [trial for trial in sample if trial.size == "given"]
        assert {trial.case for trial in calls} == set(range(len(definition.cases))), name
        assert {trial.dtype for trial in calls} >= set(definition.dtypes), name
        assert sum(trial.size == "reject" for trial in sample) == len(definition.rejects), name
        assert any(trial.fused for trial in sample), name
        assert set(sample) <= set(trials.product(name, operator)), f"{name} has a trial that cannot be replayed"
        layouts |= {trial.layout for trial in sample}
    assert layouts == {*LAYOUTS, "mixed"}


def test_the_seed_alone_decides_the_sample():
    first, again, other = (Selection(seed).trials({"add": ow.add}) for seed in (5, 5, 6))
    assert first == again != other


def test_a_large_run_leaves_out_only_fusions_and_long_rows():
    operators = {name: OPERATORS[name] for name in built_in()}
    whole = {trial for name, operator in operators.items() for trial in Selection().trials({name: operator})}
    shared = {trial for trial in whole if trial.fused or trial.size == trials.LONG_ROW}
    kept = set(Selection().trials(operators))
    assert whole - shared < kept < whole
    assert all(set(trials.large_trials(name, operator)[:1]) <= kept for name, operator in operators.items())
    assert 0.2 < len(kept & shared) / len(shared) < 0.5


def test_a_large_size_that_is_refused_gives_way_to_the_next():
    @ow.op(reference=np.copy, accuracy=ow.EXACT, dtypes=("float32",), cases=[ow.case(ow.data(3, 5))])
    def short_rows(x):
        ow.require(x.shape[-1] < 100, "rows must be short")
        return ow.copy(x)

    def faulty(x):
        return x * (1 + (x.size > trials.LARGE))

    assert [failure.trial.size for failure in ow.check.compare(short_rows, faulty).failures] == ["first=70001"]


def test_a_cheap_trial_stands_for_a_variant_though_a_dear_one_comes_first():
    cases = [ow.case(ow.data(size)) for size in (1 << 20, 1 << 19)]
    operator = ow.op(reference=np.copy, accuracy=ow.EXACT, dtypes=("float32",), cases=cases)(ow.copy)
    survey = Examiner(OnDevice(backends.find_device("cpu")), {"copy": operator}, 0).survey()
    assert survey and not [trial for trial in survey.values() if trial.case == 0 and not trial.resized]


@pytest.mark.parametrize("name", ["rms_norm", "pad_reflect_1d"])
def test_a_sample_reaches_each_variant_that_a_size_can(name):
    cpu, operator, reachable = backends.find_device("cpu"), OPERATORS[name], set()
    for trial in Selection(pattern="/float32/contiguous(/.*=.*)?$").trials({name: operator}):
        try:
            reachable |= OnDevice(cpu).variants(trials.call_of(operator, trial, 0), trial.resized)
        except Refused:
            assert trial.resized
    reached = {variant for outcome in ow.check.run(name, device=cpu).outcomes for variant in outcome.variants}
    assert len(reachable) > 2
    assert reachable <= reached


def test_each_layout_holds_the_same_elements_with_other_strides():
    elements, strides = np.arange(24, dtype=np.int16).reshape(2, 3, 4), set()
    for layout in LAYOUTS:
        view = View(elements.shape, layout)
        array = view.of_memory(view.memory(elements, 0xFF), elements.dtype)
        np.testing.assert_array_equal(array, view.conform(elements))
        assert (0 in array.strides) == layout.startswith("broadcast")
        strides.add((array.strides, array.ctypes.data % 4))
    assert len(strides) == len(LAYOUTS)


def test_special_values_are_there_unless_a_case_declines_them():
    rng = np.random.default_rng(0)
    x = fill(ow.data(100), "float32", "special", rng)
    wanted = np.array([-0.0, 0.0, np.inf, -np.inf, 1e-45, np.finfo(np.float32).max], np.float32)
    assert np.isin(wanted.view(np.uint32), x.view(np.uint32)).all()
    assert np.isnan(x).any()
    assert all(np.abs(fill(ow.data(100, special=False), "float32", each, rng)).max() < 9 for each in FILLINGS)


def test_float64_is_unsupported_on_a_device_without_it():
    report = ow.check.run(
        "add", device=backends.limited(backends.find_device("cpu"), float64=False), case="/0/float../contiguous$"
    )
    assert {x.trial.dtype for x in report.outcomes if x.status == "unsupported"} == {"float64"}
    assert report.passed
