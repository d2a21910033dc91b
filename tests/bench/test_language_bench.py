"""Random-weight files, and the comparison with llama-bench, which a script stands in for."""

import json
import shutil
import sys
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import gguf
import numpy as np
import pytest

import opwright as ow
from opwright import bench
from opwright.bench import llama_bench, shapes
from opwright.cli import main
from opwright.models.formats.encodings import stored_bytes
from opwright.models.formats.fields import Fields
from opwright.models.llm.reading import from_config
from opwright.models.llm.runner import Runner

TINY = shapes.SHAPES["llama-3.2-1b"] | {"num_hidden_layers": 2, "hidden_size": 256, "intermediate_size": 288}
TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 320, "max_position_embeddings": 600}
TINY |= {"tie_word_embeddings": False}
SCRIPT = """#!{python}
import json, pathlib, sys
words = sys.argv[1:]
if words == ["--list-devices"]:
    sys.exit(print("Available devices:\\n  Vulkan0: Big GPU (81559 MiB, 80000 MiB free)\\n"
                   "  CUDA0: Big GPU (81559 MiB, 80000 MiB free)\\n  CUDA1: Small (R) GPU (900 MiB, 800 MiB free)"))
given = dict(zip(words[::2], words[1::2]))
with pathlib.Path(__file__).with_name("calls").open("a") as log:
    print(json.dumps(given), file=log)
if "-npl" in given:
    sys.exit(print(*(json.dumps(dict(pl=int(n), t_tg=int(n) / 2)) for n in given["-npl"].split(",")), sep="\\n"))
about = dict(build_commit="abc", backends="CPU")
print(json.dumps([
    dict(about, n_prompt=int(given["-p"]), n_gen=0, samples_ns=[2e9] * int(given["-r"])),
    dict(about, n_prompt=0, n_gen=int(given["-n"]), samples_ns=[3e9] * int(given["-r"])),
]))
"""


@pytest.fixture(autouse=True)
def tiny_shape(monkeypatch):
    monkeypatch.setitem(shapes.SHAPES, "tiny", TINY)
    monkeypatch.setattr(shapes, "_POOL_BYTES", 1 << 18)
    cpu = ow.device("cpu")
    monkeypatch.setattr(cpu, "threads", cpu.threads)


@pytest.fixture
def program(tmp_path):
    path = tmp_path / "llama-bench"
    path.write_text(SCRIPT.format(python=sys.executable))
    path.chmod(0o755)
    return path


def run(program, *models, **options):
    settings = bench.Settings(rounds=2, threads=1, ceilings=False, prefill_tokens=16, decode_tokens=4)
    settings = replace(settings, llama_bench=program, **options)
    return list(bench.run([ow.device("cpu")], [], models or ["tiny:q4_0"], settings))


@pytest.mark.parametrize("mix", shapes.MIXES)
def test_random_weights_are_centred_and_keep_activations_near_one(mix, tmp_path):
    for tensor in gguf.GGUFReader(shapes.file_of(f"tiny:{mix}", tmp_path)).tensors:
        values = gguf.dequantize(tensor.data, tensor.tensor_type).astype(np.float64)
        if values.ndim == 2:
            values *= values.shape[1] ** 0.5
            assert abs(values.mean()) < 0.03 and 0.9 < values.std() < 1.1, tensor.name


@pytest.mark.parametrize(
    ("name", "mix", "types", "gigabytes"),
    [
        ("smollm2-135m", "q4_0", {"q4_0": 210, "q8_0": 1, "float32": 61}, 0.09),
        ("smollm2-135m", "q4_k_m", {"q5_0": 166, "q8_0": 15, "q4_k": 16, "q6_k": 14, "float32": 61}, 0.10),
        ("llama-3.2-1b", "q4_k_m", {"q4_k": 96, "q6_k": 17, "float32": 34}, 0.80),
        ("llama-3.2-3b", "q4_k_m", {"q4_k": 168, "q6_k": 29, "float32": 58}, 2.01),
        ("llama-3-8b", "q4_k_m", {"q4_k": 193, "q6_k": 33, "float32": 65}, 4.91),
        ("gpt-oss-20b", "mxfp4", {"mxfp4": 72, "q8_0": 98, "float32": 289}, 12.10),
    ],
)
def test_named_shapes_have_the_types_and_size_of_real_files(name, mix, types, gigabytes):
    architecture, settings = from_config(Fields(shapes.SHAPES[name], name))
    tensors = [each[:3] for each in (*shapes.layout(architecture, mix), *shapes.setting_tensors(settings))]
    assert Counter(dtype for _, dtype, _ in tensors) == types
    assert round(sum(stored_bytes(dtype, extents) for _, dtype, extents in tensors) / 1e9, 2) == gigabytes


def test_a_file_is_written_once(tmp_path):
    first = shapes.file_of("tiny:q8_0", tmp_path).stat()
    assert shapes.file_of("TINY:Q8_0", tmp_path).stat().st_ino == first.st_ino


def test_llama_bench_gets_the_same_work_in_every_round(program, tmp_path):
    rows = run(program, depths=(0, 16), folder=tmp_path / "files", profile=True)
    calls = [json.loads(line) for line in (tmp_path / "calls").read_text().splitlines()]
    assert [call.pop("-d") for call in calls] == ["0", "0", "16", "16"]
    same = {"-p": "16", "-n": "4", "-t": "1", "-ctk": "f16", "-ctv": "f16", "-fa": "1", "-ngl": "0", "-dev": "none"}
    same["-m"] = str(next((tmp_path / "files").iterdir()))
    assert all(same.items() <= call.items() for call in calls)
    assert [row.name for row in rows] == ["prefill", "decode", "unqueued decode"] * 2
    for row, seconds in zip(rows, [2, 3, 3] * 2):
        assert not row.failures and len(row.seconds["opwright"]) == 2
        assert row.seconds["llama.cpp"] == [seconds] * 2
        attentions = sum(kind.launches for kind in row.profile if kind.template == "attention")
        assert attentions == (0 if row.name == "unqueued decode" else 2)


def test_streams_decode_beside_llama_batched_bench(program, tmp_path):
    shutil.copy(program, program.with_name("llama-batched-bench"))
    rows = run(program, streams=(1, 3))[-2:]
    assert [(row.name, row.tokens, row.failures) for row in rows] == [("batched decode", n, {}) for n in (4, 12)]
    assert [row.seconds["llama.cpp"] for row in rows] == [[0.5] * 2, [1.5] * 2]
    call = json.loads((tmp_path / "calls").read_text().splitlines()[-1])
    assert {"-npp": "4", "-ntg": "4", "-npl": "1,3", "-fa": "on", "-ngl": "0"}.items() <= call.items()


def test_a_fault_in_a_batch_alone_is_caught(program, monkeypatch):
    linear = ow.linear
    monkeypatch.setattr(ow, "linear", lambda x, *rest: linear(x, *rest) * (-1 if len(x) == 4 else 1))
    alone, batch = run(program, streams=(1, 3))[-2:]
    assert "opwright" in alone.seconds and "batched decode chose token" in batch.failures["opwright"]
    assert "llama-batched-bench" in batch.failures["llama.cpp"]


def test_a_file_of_random_weights_can_chat(tmp_path):
    model = ow.models.load(shapes.file_of("tiny:q8_0", tmp_path), "cpu")
    assert model.detokenize(model.tokenize("É ab a")) == "É ab a" and len(model.tokenize(" ab")) == 1
    assert "".join(model.generate("Hello", 8, ignore_eos=True))


def test_each_test_starts_at_the_depth(monkeypatch):
    seen, last, queue = [], Runner.last, Runner.queue

    def recorded(self, context, *args):
        seen.append((context.cached, context.pending))
        return last(self, context, *args)

    def recorded_steps(self, parts, tokens, head, arguments, randoms):
        seen.extend((parts[0].context.cached + step, 1) for step in range(len(randoms)))
        return queue(self, parts, tokens, head, arguments, randoms)

    monkeypatch.setattr(Runner, "last", recorded)
    monkeypatch.setattr(Runner, "queue", recorded_steps)
    run(None, depths=(16,), peers=False)
    assert seen[-18:] == [(16, 16), *[(16, 1), (17, 1), (18, 1), (19, 1)] * 2] * 2


@pytest.mark.parametrize(
    ("damage", "reason"),
    [(lambda x: x * np.nan, "not finite"), (lambda x: x[:, ::-1], "decode and the reference differ")],
)
def test_wrong_logits_are_not_timed_and_the_peer_still_is(damage, reason, program, monkeypatch):
    every = Runner.every
    monkeypatch.setattr(Runner, "every", lambda *args: damage(every(*args)) if args[3] == 1 else every(*args))
    for row in run(program):
        assert reason in row.failures["opwright"] and list(row.seconds) == ["llama.cpp"]


@pytest.mark.parametrize(("faulty_rows", "test"), [((1, 16), "prefill"), ((16,), "prefill"), ((1,), "decode")])
def test_a_fault_is_caught_even_if_prefill_and_decode_share_it(faulty_rows, test, monkeypatch):
    linear = ow.linear
    monkeypatch.setattr(ow, "linear", lambda x, *rest: linear(x, *rest) * (0.75 if len(x) in faulty_rows else 1))
    for row in run(None, peers=False):
        assert f"{test} and the reference differ" in row.failures["opwright"] and not row.seconds


def test_a_fault_far_into_the_prompt_is_caught(monkeypatch):
    every = Runner.every
    monkeypatch.setattr(
        Runner, "every", lambda *args: every(*args) * (-1 if args[1].cached > 20 and args[3] == 1 else 1)
    )
    assert "decode and prefill differ" in run(None, peers=False, prefill_tokens=32)[0].failures["opwright"]


def test_a_failing_peer_or_depth_loses_nothing_else(program):
    program.write_text(f"#!{sys.executable}\nraise SystemExit('no such option')")
    rows = run(program, depths=(599, 0))
    assert all("no such option" in row.failures["llama.cpp"] for row in rows)
    assert "needs a context of 615" in rows[0].failures["opwright"]
    assert [list(row.seconds) for row in rows] == [[]] * 3 + [["opwright"]] * 3


def test_llama_bench_runs_on_the_same_gpu_or_not_at_all(program):
    def place(name, description):
        device = SimpleNamespace(kind="gpu", name=name, backend=name.split(":")[0], description=description)
        return llama_bench.placement(program, device)

    assert place("cuda:0", "Big GPU") == ["-ngl", "999", "-dev", "CUDA0"]
    assert place("vulkan:1", "Big GPU")[-1] == "Vulkan0"
    assert place("opencl:0", "Small (R) GPU")[-1] == "CUDA1"
    with pytest.raises(ow.Error, match="not built for Other GPU"):
        place("cuda:0", "Other GPU")


def test_the_command_prints_both_tests_and_their_profiles(program, capsys):
    words = ["--device", "cpu", "--model", "tiny:q4_0", "--threads", "1", "--rounds", "1", "--no-ceilings", "--profile"]
    assert main(["bench", *words, "--llama-bench", str(program)]) == 0
    out = capsys.readouterr().out
    assert "prefill: 512 tokens" in out and "decode: 128 tokens" in out
    assert "256.0 /s" in out and "42.7 /s" in out and out.count("one step") == 2
