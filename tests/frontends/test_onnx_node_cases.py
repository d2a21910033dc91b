"""onnx's own cases: all on the CPU, a sample on each other device, and a sample in other forms."""

import re
import unittest
import warnings
import zlib
from contextlib import contextmanager
from functools import cache
from itertools import combinations
from pathlib import Path

import node_table
import node_variants
import numpy as np
import onnx
import pytest
from node_cases import as_data, cases, compare, outcome
from onnx import helper
from onnx.backend.test import BackendTest, runner
from peer import onnxruntime, peer_session

import opwright as ow
from opwright.frontends.onnx import registry
from opwright.onnx import InferenceSession, backend

PARTS = 8
#: A device runs one case in this many. Each driver begins at another.
STRIDE = 45
#: ONNX Runtime gives float8 as bytes, runs attributes that its opset lacks, or misses the case itself.
PEER_DIFFERS = re.compile(r"FLOAT8|scatter.*_mean|mvn_zero_variance|averagepool_1d_dilations_same|dft|stft")
PEER_REFUSALS = tuple(
    getattr(onnxruntime.capi.onnxruntime_pybind11_state, name)
    for name in ("Fail", "InvalidArgument", "InvalidGraph", "NotImplemented", "RuntimeException")
)


@cache
def passing():
    return sorted(cases().keys() - node_table.failing())


@cache
def one_of_each_operator():
    return list({node_table.operator_of(name): cases()[name] for name in passing() if "expanded" not in name}.values())


def failures(names, device):
    outcomes = {name: outcome(cases()[name], device) for name in names}
    return {name: why for name, why in outcomes.items() if why != "pass"}


@pytest.mark.long
@pytest.mark.parametrize("part", range(PARTS))
def test_every_case_on_the_cpu(part):
    names = np.array_split(passing(), PARTS)[part].tolist()  # neighbours share kernels
    assert failures(names, "cpu") == {}


def test_the_known_failures_still_fail():
    assert all(map(node_table.matching, node_table.KNOWN_FAILURES))
    certain = {name for name in node_table.failing() if "bernoulli" not in name}  # ten draws may match by chance
    assert failures(certain, "cpu").keys() == certain
    assert len(node_table.failing()) <= 14


def test_the_page_of_operators_is_current():
    assert node_table.PAGE.read_text(encoding="utf-8") == node_table.page(), "run tests/frontends/node_table.py"


def _has_doubles(case):
    return re.search(r"double|to: int = 11|pow_types_int64", onnx.printer.to_text(case.model))


@pytest.mark.long
def test_a_sample_on_each_device(device, monkeypatch):
    names = passing()[zlib.crc32(str(device).encode()) % STRIDE :: STRIDE]
    if not device.capabilities.float64:
        monkeypatch.setenv("OPWRIGHT_NO_FALLBACK", "0")
        names += ["test_cumsum_1d", "test_selu_expanded_ver29"]
    helped = {} if device.capabilities.float64 else {name: "fallback" for name in names if _has_doubles(cases()[name])}
    assert failures(names, device).items() <= helped.items()


@pytest.mark.long
@pytest.mark.parametrize(
    "form",
    [node_variants.with_constants, lambda case: node_variants.with_constants(case, 1), node_variants.with_named_axes],
    ids=["all constant", "one input", "named axes"],
)
def test_each_operator_in_another_form(form):
    for case in one_of_each_operator():
        model, feed = form(case)
        with _naming(case):
            got = InferenceSession(model, device="cpu").run(None, feed)
            compare(got, as_data(list(case.data_sets[0][1])), case.rtol, case.atol)


@pytest.mark.long
def test_older_opsets_agree_with_onnx_runtime():
    compared = 0
    for case in (cases()[name] for name in passing()[::2] if not PEER_DIFFERS.search(name)):
        for opset, model, feed in node_variants.in_older_opsets(case):
            try:
                expected = peer_session(model.SerializeToString()).run(None, feed)
            except (*PEER_REFUSALS, RuntimeError):  # that opset lacks one of its types or attributes
                continue
            with _naming(case, opset):
                compare(InferenceSession(model, device="cpu").run(None, feed), expected, case.rtol, 1e-6)
            compared += 1
    assert compared > 800


@contextmanager
def _naming(case, *more):
    try:
        yield
    except Exception as error:
        error.add_note(f"in {case.name} {more or ''}")
        raise


def test_onnxs_runner_drives_the_backend(monkeypatch):
    """Its cases of whole models, but for those that it would download and those that train."""
    load = runner.load_model_tests
    monkeypatch.setattr(runner, "load_model_tests", lambda kind: load(kind=kind) if kind == "simple" else [])
    with warnings.catch_warnings(action="ignore"):
        suite = BackendTest(backend).include("_cpu$").exclude("gradient").test_suite
    result = suite.run(unittest.TestResult())
    assert result.errors + result.failures == []
    assert result.testsRun - len(result.skipped) >= 20


@pytest.mark.slow
@pytest.mark.parametrize("name", ["inception_v1", "inception_v2", "shufflenet", "squeezenet", "densenet121"])
def test_onnxs_light_models(name):
    """Files of opset 9, whose weights are made by nodes."""
    path = Path(onnx.__file__).parent / "backend" / "test" / "data" / "light" / f"light_{name}.onnx"
    session = InferenceSession(path, device="cpu")
    feed = {each.name: np.random.default_rng(0).random(each.shape, np.float32) for each in session.get_inputs()}
    compare(session.run(None, feed), peer_session(str(path)).run(None, feed), 2e-3, 1e-6)


def test_the_backend_runs_a_node():
    x = np.array([[1, -2]], np.float32)
    assert backend.run_node(helper.make_node("LeakyRelu", ["x"], ["y"], alpha=0.5), [x]).y.tolist() == [[1, -1]]
    assert backend.supports_device("CPU")
    assert not backend.supports_device("abacus")
    with pytest.raises(ow.Error, match="2 inputs, not 1"):
        backend.run_model(cases()["test_add"].model, [x])


def test_no_operator_has_two_translations_in_one_opset():
    registry.load_translations()
    twice = [
        operator
        for operator, translations in registry.TRANSLATIONS.items()
        for a, b in combinations(translations, 2)
        if max(a.since, b.since) <= min(a.until or registry.NEWEST_OPSET, b.until or registry.NEWEST_OPSET)
    ]
    assert twice == []
