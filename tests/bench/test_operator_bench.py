"""The operator table at small sizes, the turn-taking and the command. No test depends on a speed."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest

import opwright as ow
from opwright import bench
from opwright.bench import catalogue, contenders, operators, runner, timing, workloads
from opwright.bench.catalogue.central import CEILINGS, CENTRAL
from opwright.bench.workloads import Entry
from opwright.cli import bench as cli_bench
from opwright.cli import main

SETTINGS = bench.Settings(rounds=2, threads=1)
SMALL = {
    "bilinear": lambda dtype: workloads.interpolate("bilinear", dtype, (2, 3, 8, 8), (16, 16)),
    "bicubic": lambda dtype: workloads.interpolate("bicubic", dtype, (2, 3, 8, 8), (16, 16)),
    "softmax": lambda dtype: workloads.softmax(dtype, (3, 16, 32)),
    "pad_reflect_1d": lambda dtype: workloads.pad_reflect_1d(dtype, (2, 3, 40), 5),
    "gather": lambda dtype: workloads.gather(dtype, (50, 16), 20, "raise" if dtype == "float32" else "zero"),
    "matmul": lambda dtype: workloads.matmul(dtype, 32),
    "overhead": workloads.overhead,
    "copy": lambda dtype: workloads.copy(dtype, (9, 32)),
    "matvec": lambda dtype: workloads.matvec(dtype, (16, 32)),
    "row_sums": lambda dtype: workloads.row_sums(dtype, (16, 32)),
}


@pytest.fixture(autouse=True)
def small_tables(monkeypatch):
    def shrink(table, name, small):
        monkeypatch.setitem(table, name, Entry(*[[SMALL[each]("float32") for each in small]] * 2))

    for name in CENTRAL:
        shrink(catalogue.OPERATORS, name, [name])
    monkeypatch.setattr(runner, "NAMES", (*CEILINGS, "all", *CENTRAL, "import"))
    for name, small in {"copy": ["copy"], "read": ["matvec", "row_sums"], "matrix": ["matmul"]}.items():
        shrink(CEILINGS, name, small)
    monkeypatch.setattr(timing, "_BATCH_SECONDS", 1e-4)
    monkeypatch.setattr(timing, "_MOST_NAPS", 1)
    monkeypatch.setattr(contenders, "_keep_freed_memory", lambda: None)  # it would outlast these tests
    cpu = ow.device("cpu")
    monkeypatch.setattr(cpu, "threads", cpu.threads)


def measure(workload, **options):
    return operators.measure("test", workload, ow.device("cpu"), replace(SETTINGS, **options))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("name", SMALL)
def test_every_contender_computes_the_same_thing(name, dtype):
    row = measure(SMALL[name](dtype), peers=dtype == "float32")
    assert not row.failures and "opwright" in row.seconds
    assert row.relative_errors.keys() == row.seconds.keys()
    assert all(len(seconds) == 2 for seconds in row.seconds.values())


@pytest.mark.parametrize(
    ("wrong", "reason"),
    [
        (lambda a, b: b @ a, "relative error"),
        (lambda a, b: a @ b * np.nan, "relative error is nan"),
        (lambda a, b: np.vstack([(a @ b)[:-1], a[-1]]), "relative error"),
        (lambda a, b: a.astype(np.float64) @ b, "is float64"),
        (lambda a, b: a.missing, "AttributeError"),
    ],
)
def test_a_wrong_peer_is_reported_and_not_timed(wrong, reason):
    row = measure(replace(SMALL["matmul"]("float32"), numpy=wrong, torch=None, onnx=()))
    assert reason in row.failures["numpy"] and list(row.seconds) == ["opwright"]


def test_inputs_rotate_until_they_exceed_the_cache(monkeypatch):
    seen, workload = [], SMALL["pad_reflect_1d"]("float32")
    monkeypatch.setattr(operators, "_LEAST_FOOTPRINT", 3 * workload.bytes_moved)
    monkeypatch.setattr(operators, "cache_bytes", lambda: 0)
    measure(replace(workload, numpy=lambda x: seen.append(x.tobytes()) or workload.numpy(x), torch=None, onnx=()))
    assert len(set(seen[-3:])) == len(set(seen)) == 3


def test_contenders_take_turns_and_one_may_drop_out():
    order, row = [], bench.Row("test", "", "cpu")

    def sampler(name, samples):
        return lambda: order.append(name) or samples.pop(0)

    samplers = {"opwright": sampler("a", [1, 4, 2]), "slow": sampler("b", [6, 6, 6]), "short": sampler("c", [1])}
    timing.interleave(row, samplers, 3, rest=False)
    assert "".join(order) == "abccbaab" and list(row.failures) == ["short"] and "short" not in row.seconds
    assert (row.median("opwright"), row.spread("opwright"), row.ratio("slow")) == (2, 1.5, 3)


def test_a_sample_is_many_queued_calls_under_one_reading_of_the_clock():
    calls, readings = [], []

    def clock(work):
        before = len(calls)
        work()
        readings.append(len(calls) - before)
        return 1.01e-5 * readings[-1]

    assert timing.batched(lambda: calls.append(0), clock)() == pytest.approx(1.01e-5)
    assert readings == [1, 10]


def test_the_command_reports_everything_against_the_best_ceiling(capsys):
    assert main(["bench", "--device", "cpu", "--rounds", "1", "--threads", "1", "--json"]) == 0
    out, err = capsys.readouterr()
    report = json.loads(out)
    rows = report["rows"]
    assert report["passed"] and report["format"] == 1
    assert [row["name"] for row in rows] == ["copy", "read", "read", "matrix", *CENTRAL, "import"]
    assert all(f"{row['name']}: {row['detail']}" in err for row in rows)
    best = max(each["rate"] for each in rows[0]["timings"].values())
    ours = rows[4]["timings"]["opwright"]
    assert ours["share"] == pytest.approx(rows[4]["bytes_moved"] / ours["median"] / best)


def test_the_summary_is_of_operators_alone_for_each_peer():
    def row(name, **seconds):
        return bench.Row(name, "detail", "cpu", seconds={peer: [each] for peer, each in seconds.items()})

    rows = [row("relu", opwright=1, ggml=8, torch=3), row("add", opwright=2, ggml=1), row("exp", ggml=1)]
    rows += [row(name, opwright=1, ggml=100) for name in ("copy", "overhead")]
    ggml, torch = bench.summaries(rows)
    assert (ggml.peer, ggml.rows, ggml.lowest, ggml.lowest_row) == ("ggml", 2, 0.5, "add: detail")
    assert (ggml.geometric_mean, torch.geometric_mean) == pytest.approx((2, 3))


def test_wide_figures_keep_their_columns_apart():
    row = bench.Row("x", "", "cpu", flops=10**15, tokens=10**9, ceiling="matrix", ceiling_rate=1e14)
    row.seconds = {"opwright": [1e-4, 1e-4], "torch.compile": [1e-2, 3e-2]}
    assert len(re.split(r"\s{2,}", cli_bench._timing(row, "torch.compile").strip())) == 7


def test_a_wrong_operator_gives_status_1_and_loses_no_other_row(monkeypatch, capsys):
    monkeypatch.setattr(ow, "matmul", ow.add)
    words = ["--device", "cpu", "--op", "matmul", "--op", "overhead", "--no-peers", "--no-ceilings", "--rounds", "1"]
    assert main(["bench", *words]) == 1
    out, err = capsys.readouterr()
    wrong, right = out.split("overhead:")
    assert "FAILED: its relative error" in wrong and "opwright" in right and "FAILED" not in right
    assert "1 of 2 rows" in err


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ("--op softmx", "did you mean 'softmax'"),
        ("--libggml {tmp}", "libggml: there is no file"),
        ("--peer ggml", "needs --libggml"),
        ("--peer numpy --no-peers", "not allowed with"),
        ("--rounds 0", "rounds must be at least 1"),
        ("--threads 0", "threads must be at least 1"),
        ("--profile", "--profile needs --model"),
        ("--no-peers --torch-compile", "not allowed with"),
        ("--model llama-3-8b:q3", "must end in one of :q4_0"),
        ("--model {tmp}/missing.gguf", "missing.gguf"),
        ("--model llama-3-8b:q4_0 --depth -1", "depth must not be negative"),
        ("--model llama-3-8b:q4_0 --llama-bench {tmp}", "is not a program"),
    ],
)
def test_bad_input_is_refused_before_anything_is_measured(words, reason, tmp_path, capsys):
    assert main(["bench", "--device", "cpu", *(word.format(tmp=tmp_path) for word in words.split())]) == 2
    out, err = capsys.readouterr()
    assert not out and reason in err and err.count("\n") == 1
