"""Every operator has a workload, on which each contender gives the reference's result. Here the sizes are small."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import opwright as ow
from opwright import bench
from opwright.bench import catalogue, contenders, ggml, operators
from opwright.bench.catalogue.describing import Scale
from opwright.bench.results import WrongResult
from opwright.bench.verify import Check
from opwright.ops.definition import OPERATORS
from opwright.quant.formats import FORMATS

LIBGGML = os.environ.get("OPWRIGHT_TEST_LIBGGML")
SETTINGS = bench.Settings(rounds=1, threads=1, libggml=Path(LIBGGML) if LIBGGML else None)
SMALL = Scale(tokens=8, prompt=8, images=1, divisor=32)


@pytest.fixture(autouse=True)
def untimed(monkeypatch):
    monkeypatch.setattr(operators, "batched", lambda call, clock, seconds: lambda: clock(call))
    monkeypatch.setattr(operators, "MOST_SETS", 1)
    monkeypatch.setattr("opwright.bench.timing.settle", lambda: None)
    monkeypatch.setattr(contenders, "_keep_freed_memory", lambda: None)  # it would outlast these tests


def small(operator, scale=SMALL):
    return [workload for name, workload in catalogue.listed(scale) if name == operator]


@pytest.mark.parametrize("kind", ["cpu", "gpu"])
def test_no_operator_and_no_block_format_is_missing(kind):
    listed = {workload.operator for entry in catalogue.OPERATORS.values() for workload in getattr(entry, kind)}
    assert listed == {name for name, each in OPERATORS.items() if each.__module__.startswith("opwright.")}
    matvecs = [workload.detail.split()[1] for workload in getattr(catalogue.OPERATORS["matvec"], kind)]
    assert set(FORMATS) <= set(matvecs)


def problems(name, scale, settings):
    rows = [operators.measure(name, workload, ow.device("cpu"), settings) for workload in small(name, scale)]
    assert rows and all("opwright" in row.seconds or row.failures for row in rows)
    if settings.peers and LIBGGML and ggml.library_at(Path(LIBGGML)).recent and name in ggml.FUNCTIONS:
        assert any("ggml" in row.relative_errors for row in rows), [row.notes for row in rows]
    return {row.detail: row.failures for row in rows if row.failures}


def named(name):
    """Most elementwise workloads differ in nothing but the name, and so do the matvecs in the type."""
    subject = OPERATORS[name].__module__.rpartition(".")[2] if name in OPERATORS else name
    alike = subject in ("activations", "arithmetic", "functions", "logic", "matvec") and name not in ("add", "gelu")
    return pytest.param(name, marks=[pytest.mark.slow] * alike)


@pytest.mark.parametrize("name", [named(name) for name in dict(catalogue.listed(SMALL))])
def test_every_contender_passes_the_check(name):
    assert not problems(name, SMALL, SETTINGS)


@pytest.mark.slow
@pytest.mark.parametrize("name", dict(catalogue.listed(SMALL)))
def test_the_forms_for_a_gpu_pass_it_too(name):
    assert not problems(name, SMALL._replace(gpu=True, images=3), replace(SETTINGS, libggml=None, peers=False))


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("top_k", lambda found: (found[0], found[1] + 1)),
        ("top_k", lambda found: found[0]),
        ("rwkv_wkv6", lambda found: (found[0], found[1] * 1.001)),
        ("sum", lambda found: -found),
    ],
)
def test_each_result_is_checked(name, spoil):
    workload = small(name)[0]
    inputs = workload.inputs(np.random.default_rng(0))
    ours = contenders.lineup(workload, ow.device("cpu"), replace(SETTINGS, peers=False))["opwright"]([inputs])
    check, found = Check(workload, inputs), ours.calls[0]()
    assert check.error_of(found, ours.to_host) < 1e-5
    with pytest.raises(WrongResult):
        Check(workload, inputs).error_of(spoil(found), ours.to_host)


def test_no_reference_runs_opwright(monkeypatch):
    """Or a workload would be checked against itself. Every use of opwright makes a tensor."""
    workloads = [workload for _, workload in catalogue.listed(SMALL)]
    inputs = [workload.inputs(np.random.default_rng(0)) for workload in workloads]
    monkeypatch.setattr(ow.Tensor, "__init__", lambda *args, **options: pytest.fail("a reference made a tensor"))
    for workload, arguments in zip(workloads, inputs):
        _, expected = Check(workload, arguments)._reference(())
        assert expected, workload.operator
    with pytest.raises(pytest.fail.Exception):
        ow.tensor([1.0], device="cpu")
