"""The sweep at small sizes. No test depends on a speed."""

import json
from dataclasses import replace

import pytest

import opwright as ow
from opwright import bench
from opwright.bench import contenders, timing
from opwright.bench.pool import Operand, Pool
from opwright.bench.sweep import FAMILIES, Sweep, attention, chart, drawing, running, standing
from opwright.bench.verify import decoded
from opwright.cli import main

SMALL = drawing.CPU._replace(divisor=8, seconds=(0, 1e-4))


@pytest.fixture(autouse=True)
def small_sizes(monkeypatch):
    monkeypatch.setattr(drawing, "CPU", SMALL)
    monkeypatch.setattr(running, "_CPU_BATCH_SECONDS", 1e-5)
    monkeypatch.setattr(attention, "_LEAST_BLOCK", 8)
    monkeypatch.setattr(timing, "_MOST_NAPS", 0)
    monkeypatch.setattr(contenders, "_keep_freed_memory", lambda: None)  # it would outlast these tests
    cpu = ow.device("cpu")
    monkeypatch.setattr(cpu, "threads", cpu.threads)


def details(sweep, budget=drawing.GPU):
    return {member: sweep.draw(*member, budget).workload.detail for member in sweep.members()}


def test_a_workload_depends_on_its_seed_and_not_on_the_rest_of_the_sweep():
    whole = details(Sweep(count=30))
    assert details(Sweep(count=3, families=("attention",))).items() <= whole.items()
    assert not set(details(Sweep(seed=1, count=30)).values()) & set(whole.values())


def test_a_gpu_gets_work_of_real_sizes_and_of_every_kind():
    sweep = Sweep()
    drawn = [sweep.draw(*member, drawing.GPU) for member in sweep.members()]
    assert all(20e-6 < each.seconds(drawing.GPU) < 2e-3 for each in drawn)
    text = "\n".join(each.workload.detail for each in drawn)
    assert all(word in text for word in ("bf16", "f32", "order 10", "order 0231", "sliced", "window", "groups"))


@pytest.mark.parametrize("gpu", [False, True], ids=["as on a CPU", "as on a GPU"])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_way_of_pytorch_agrees_with_the_reference(family, gpu):
    pytest.importorskip("torch")
    budget = SMALL._replace(gpu=gpu, most_bytes=4 << 20)
    for each in running._with_references(Sweep(count=25, families=(family,)), budget):
        ways = contenders.lineup(each.drawn.workload, ow.device("cpu"), bench.Settings(only=("torch",)))
        assert "torch" in ways
        for name in ways.keys() - {bench.OURS}:
            contender = ways[name](each.sets[:1])
            each.check.error_of(contender.calls[0](), contender.to_host)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_pooled_inputs_have_their_layout_and_share_no_memory(dtype):
    operand = Operand(dtype, (2, 3, 5), order=(0, 2, 1), margins=(1, 2))
    assert operand.strides == (30, 1, 6)
    (first,), (second,) = Pool([[operand] * 2]).sets([operand], 2)
    assert second.start >= first.start + 60
    cpu = ow.device("cpu")
    tensor = second.in_opwright(cpu, lambda array: contenders._uploaded(cpu, array))
    assert tensor._layout is operand.unfilled(cpu)._layout
    assert (tensor.numpy() == decoded(second.on_host())).all()


def test_a_row_stands_against_its_fastest_peer():
    def row(family, **seconds):
        return bench.Row("", "", "cpu", family=family, seconds={peer: [each] for peer, each in seconds.items()})

    rows = [row("matmul", opwright=1, torch=8, onnxruntime=4.5), row("matmul", opwright=9, torch=2)]
    rows += [row("memory", opwright=1, torch=1), row("memory", opwright=1), row("memory", torch=1)]
    matmul, memory, whole = standing(rows)
    assert (matmul.geometric_mean, matmul.lowest, memory.rows) == pytest.approx((1, 2 / 9, 1))
    assert {bar: count for bar, count in whole.distribution.items() if count} == {"<0.25": 1, "1-1.1": 1, ">4": 1}


def test_the_command_lists_the_worst_with_their_kernels(capsys):
    pytest.importorskip("torch")
    words = "--sweep --count 12 --seed 3 --device cpu --rounds 1 --threads 1 --json"
    assert main(["bench", *words.split()]) == 0
    out, err = capsys.readouterr()
    report = json.loads(out)
    assert report["format"] == 1 and report["sweep"]["seed"] == 3
    assert [row["family"] for row in report["rows"]] == [*FAMILIES] * 2
    assert all(" + ".join(row["kernels"]) in err.partition("\nworst")[2] for row in report["rows"])
    whole = report["sweep"]["standings"][-1]
    assert whole["rows"] == 12 and f"bar {list(whole['distribution'].values())}" in chart(report)


def test_other_processes_compile_the_kernels(monkeypatch):
    monkeypatch.setattr(running, "_WORKLOADS_PER_PROCESS", 1)
    cpu = ow.device("cpu")
    sweep = Sweep(seed=7, count=2)
    settings = bench.Settings(rounds=1, threads=2, peers=False)
    prepared = running.prepare(cpu, sweep, settings)
    monkeypatch.setattr(cpu, "compile", None)
    assert [row.failures for row in running.measure(prepared, cpu, sweep, settings)] == [{}, {}]


def test_a_result_that_is_wrong_in_its_last_element_is_not_timed():
    cpu = ow.device("cpu")
    sweep = Sweep(count=1)
    settings = bench.Settings(rounds=1, threads=1, peers=False)
    (each,) = running.prepare(cpu, sweep, settings)
    workload = each.drawn.workload
    result = workload.call(ow.matmul, *(ow.tensor(decoded(x.on_host()), x.operand.dtype) for x in each.sets[0]))
    wrong = result.numpy()
    wrong.flat[-1] += 1000
    answer = replace(workload, call=lambda function, *inputs: lambda: ow.tensor(wrong, workload.dtype))
    row = bench.Row("", "", "cpu")
    bench.operators.compare(row, answer, cpu, settings, each.sets, each.check, warm=False)
    assert "relative error" in row.failures["opwright"] and not row.seconds


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ("--seed 0", "--seed needs --sweep"),
        ("--sweep --seed -1", "seed must not be negative"),
        ("--sweep --count 0", "count must be at least 1"),
        ("--sweep --family gemm", "invalid choice"),
        ("--sweep --op relu", "not allowed with"),
    ],
)
def test_bad_input_is_refused_before_anything_is_measured(words, reason, capsys):
    assert main(["bench", "--device", "cpu", *words.split()]) == 2
    out, err = capsys.readouterr()
    assert not out and reason in err and err.count("\n") == 1
