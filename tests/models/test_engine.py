"""Whatever the engine does with a request, its tokens are those that the logits of its own text give."""

import asyncio
import gc
import itertools
import json
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from architectures import write_variant
from tiny import finished, prose, write_model

import opwright as ow
from opwright.errors import OutOfMemoryError
from opwright.models.llm.engine import engine, options, scheduler
from opwright.models.llm.engine import stream as stream_module
from opwright.models.llm.engine.rounds import Launcher, Round
from opwright.models.llm.runner import Runner

WINDOWS = {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 70, "max_window_layers": 1}
LENGTHS = (5, 300, 64, 1, 130, 65, 17)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """One layer has full attention, and the other a window."""
    return write_model(tmp_path_factory.mktemp("tiny"), **WINDOWS)


@pytest.fixture(scope="module")
def alone(folder):
    return ow.models.load(folder, "cpu", max_streams=1, prefix_cache=False)


@pytest.fixture(scope="module", params=["in turns", "overlapped", "chained"])
def model(folder, request):
    model = ow.models.load(folder, "cpu")
    return model if request.param == "in turns" else as_on_a_gpu(model, chains=request.param == "chained")


def as_on_a_gpu(model, chains=True):
    """It launches a round before it delivers the last one, or even before it collects that."""
    model._engine.habits = model._engine.habits._replace(overlaps=True, chains=chains)
    return model


def ids(count, seed=None):
    return np.random.default_rng(count if seed is None else seed).integers(3, 250, size=count).tolist()


def assert_greedy(model, prompts, generations, count):
    for prompt, generation in zip(prompts, generations, strict=True):
        assert len(generation.tokens) == count and generation.finish_reason == "length"
        assert generation.tokens == model.logits(prompt + generation.tokens[:-1])[-count:].argmax(-1).tolist()


def assert_idle(model):
    with model._runner.gate, model._runner.lock:
        model._engine.scheduler.tidy()
        status = model.status()
    assert (status.running, status.waiting, status.held_blocks) == (0, 0, 0)


def read_together(generations):
    async def read(generation):
        return "".join([piece async for piece in generation])

    async def read_all():
        return await asyncio.gather(*map(read, generations), return_exceptions=True)

    return asyncio.run(read_all())


def test_a_batch_gives_what_each_prompt_gives_alone(model):
    prompts = list(map(ids, LENGTHS))
    assert_greedy(model, prompts, model.generate_many(prompts, 70, ignore_eos=True), 70)
    assert_idle(model)


def test_every_device_batches(folder, device, one_driver):
    model = as_on_a_gpu(ow.models.load(folder, device))
    prompts = [ids(5), ids(70), ids(70)[:66] + ids(3)]
    assert_greedy(model, prompts, model.generate_many(prompts, 8, ignore_eos=True), 8)


def test_a_round_is_launched_before_the_last_is_collected(folder, monkeypatch):
    events, decodes, collect = [], Launcher.decodes, Round.collect
    monkeypatch.setattr(Launcher, "decodes", lambda *args: events.append("launch") or decodes(*args))
    monkeypatch.setattr(Round, "collect", lambda *args: events.append("collect") or collect(*args))
    as_on_a_gpu(ow.models.load(folder, "cpu")).generate_many([ids(3), ids(4)], 100, ignore_eos=True)
    assert "launch launch collect launch collect" in " ".join(events)


def test_streams_share_steps_and_a_long_prompt_rides_along(model, monkeypatch):
    steps, step = [], Runner.step
    monkeypatch.setattr(Runner, "step", lambda *args, **more: steps.append(args[1]) or step(*args, **more))
    model.generate_many([ids(900, 1), ids(4, 2), ids(6, 3)], 30, ignore_eos=True)
    mixed = [parts for parts in steps if sum(part.tokens == 1 for part in parts) >= 2 and len(parts) > 2]
    assert len(mixed) > 4


@pytest.mark.parametrize(
    "name", ["qwen3.5", "gemma4, layer inputs and shared KV", "deepseek v3", "phi4, LongRoPE", "gpt-oss", "mistral"]
)
def test_each_kind_of_layer_is_batched_shared_and_preempted(tmp_path, name):
    pytest.importorskip("transformers")
    write_variant(tmp_path, name)
    alone = ow.models.load(tmp_path, "cpu", max_streams=1, prefix_cache=False)
    model = as_on_a_gpu(ow.models.load(tmp_path, "cpu", cache_tokens=512, max_streams=4))
    shared = ids(134)
    prompts = [shared + ids(3), shared + ids(20), ids(60), ids(61), ids(62), shared + ids(2)]
    generations = model.generate_many(prompts, 80, ignore_eos=True)
    expected = [finished(alone.generate(prompt, 80, ignore_eos=True)) for prompt in prompts]
    assert [generation.tokens for generation in generations] == expected
    assert_idle(model)


def test_threads_and_event_loops_share_the_engine(model, alone):
    prompts = [prose(length) for length in LENGTHS]
    expected = ["".join(alone.generate(prompt, 40)) for prompt in prompts]
    with ThreadPoolExecutor(6) as pool:
        loops = [pool.submit(read_together, [model.generate(prompt, 40) for prompt in prompts]) for _ in range(2)]
        assert list(pool.map(lambda prompt: "".join(model.generate(prompt, 40)), prompts)) == expected
        assert [loop.result() for loop in loops] == [expected] * 2
    assert_idle(model)


def test_each_request_has_its_own_controls(model, alone):
    controls = [
        {},
        {"temperature": 0.9, "seed": 1},
        {"temperature": 0.9, "seed": 2, "top_k": 5, "logprobs": 2},
        {"temperature": 1.2, "seed": 3, "top_p": 0.8, "min_p": 0.02, "presence_penalty": 1.0},
        {"repetition_penalty": 1.4, "frequency_penalty": 0.3, "logit_bias": {70: 3.0}},
        {"regex": "[a-f]{9}-[0-9]{12}"},
        {"json_schema": {"type": "array", "items": {"type": "boolean"}, "maxItems": 3}, "temperature": 1.0, "seed": 4},
        {"stop": ["a", "e", "i"]},
    ]
    expected, found = (
        [each.generate(prose(9 + 20 * number), 25 + 3 * number, **own) for number, own in enumerate(controls)]
        for each in (alone, model)
    )
    assert read_together(found) == ["".join(generation) for generation in expected]
    assert [each.tokens for each in found] == [each.tokens for each in expected]
    assert [list(each.top) for each in found[2].logprobs] == [list(each.top) for each in expected[2].logprobs] != []
    assert not found[1].logprobs and isinstance(json.loads(found[6].text), list)


@pytest.mark.parametrize(("same", "cached"), [(10, 0), (40, 40), (64, 64), (70, 64), (150, 150), (220, 219)])
def test_a_prefix_is_computed_once(folder, same, cached):
    model = ow.models.load(folder, "cpu")
    first = ids(220)
    finished(model.generate(first, 3))
    second = first[:same] + [255] * (220 - same)
    generation = model.generate(second, 20, ignore_eos=True)
    finished(generation)
    assert generation.cached_tokens == model.status().cached_tokens == cached
    assert_greedy(model, [second], [generation], 20)


def test_prompts_that_arrive_together_share_their_prefix(model):
    prompts = [ids(256, 7) + ids(length) for length in (3, 4, 70, 6)]
    generations = model.generate_many(prompts, 10, ignore_eos=True)
    assert [generation.cached_tokens for generation in generations[1:]] == [256] * 3
    assert_greedy(model, prompts, generations, 10)


def test_without_the_prefix_cache_nothing_is_shared(alone):
    assert [each.cached_tokens for each in alone.generate_many([ids(200)] * 2, 2)] == [0, 0]


@pytest.mark.parametrize("controls", [{}, {"temperature": 1.0, "seed": 5, "frequency_penalty": 0.5}])
def test_a_full_cache_preempts_and_none_fails(folder, alone, controls):
    model = as_on_a_gpu(ow.models.load(folder, "cpu", cache_tokens=640))
    prompts = list(map(ids, (20, 30, 40, 50, 300, 10)))
    generations = model.generate_many(prompts, 250, ignore_eos=True, **controls)
    expected = [finished(alone.generate(prompt, 250, ignore_eos=True, **controls)) for prompt in prompts]
    assert [generation.tokens for generation in generations] == expected
    assert model.status().preemptions > 0 and model._runner.cache.state_of(0)[0].shape[1] <= 640 + 64
    assert_idle(model)


def test_a_crowd_of_random_requests_in_a_small_cache(folder, alone):
    """Prefixes are shared, forgotten and copied while streams come, go and hang up."""
    model = ow.models.load(folder, "cpu", cache_tokens=1024, max_streams=5)
    as_on_a_gpu(model)
    rng = np.random.default_rng(0)
    requests = [
        (
            ids(260, rng.integers(3))[: rng.integers(260)] + ids(rng.integers(1, 40)),
            *rng.integers(1, (90, 200)).tolist(),
        )
        for _ in range(60)
    ]

    def run(prompt, most, patience):
        generation = model.generate(prompt, most, ignore_eos=True)
        for _ in zip(range(patience), generation):
            pass
        generation.close()
        return generation.tokens

    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(run, *zip(*requests)))
    for (prompt, *_), tokens in zip(requests, answers):
        assert tokens == alone.logits(prompt + tokens[:-1])[-len(tokens) :].argmax(-1).tolist()
    assert model.status().cached_tokens > 1000
    assert_idle(model)


def test_a_generation_that_is_closed_or_dropped_frees_its_blocks(model):
    closed, dropped = (model.generate(prose(200), 500, ignore_eos=True) for _ in range(2))
    next(closed), next(dropped)
    assert model.status().held_blocks > 0
    gc.disable()
    try:
        closed.close()
        del dropped
        assert_idle(model)
    finally:
        gc.enable()
    assert list(closed) == [] and closed.finish_reason is None


def test_a_slow_reader_gives_up_its_place_and_loses_nothing(folder, alone, monkeypatch):
    monkeypatch.setattr(scheduler, "MOST_UNREAD", 20)
    model = ow.models.load(folder, "cpu", max_streams=1)
    slow = model.generate(prose(9), 150, ignore_eos=True)
    next(slow)
    assert finished(model.generate(prose(8), 30)) == finished(alone.generate(prose(8), 30))
    assert model.status().generated_tokens < 100
    assert finished(slow) == finished(alone.generate(prose(9), 150, ignore_eos=True))


def test_one_stream_that_fails_harms_no_other(model, alone):
    broken, sound = model.generate(prose(7), 30), model.generate(prose(8), 30)
    broken._source[1].answer.push = lambda token: 1 / 0
    error, text = read_together([broken, sound])
    assert isinstance(error, ZeroDivisionError) and text == "".join(alone.generate(prose(8), 30))
    assert_idle(model)


def test_a_batch_that_is_too_large_for_the_memory_is_halved(folder, monkeypatch):
    decodes = Launcher.decodes

    def limited(launcher, streams, steps):
        if len(streams) > 2:
            raise OutOfMemoryError("no room")
        return decodes(launcher, streams, steps)

    monkeypatch.setattr(Launcher, "decodes", limited)
    model = ow.models.load(folder, "cpu")
    prompts = list(map(ids, LENGTHS))
    assert_greedy(model, prompts, model.generate_many(prompts, 20, ignore_eos=True), 20)


def test_a_slow_grammar_ends_only_beside_others(model, alone, monkeypatch):
    clock = itertools.count(step=0.1)
    monkeypatch.setattr(stream_module, "thread_time", lambda: next(clock))
    assert len("".join(model.generate(prose(7), 30, regex="a{20}"))) == 20
    error, text = read_together([model.generate(prose(7), 30, regex="a{20}"), model.generate(prose(8), 60)])
    assert "too slow beside other requests" in str(error) and text == "".join(alone.generate(prose(8), 60))


def test_a_reader_s_pause_is_not_decoding_time(model, monkeypatch):
    paused = [0.0]
    monkeypatch.setattr(engine, "perf_counter", lambda: time.perf_counter() + paused[0])
    generation = model.generate(prose(7), 100, ignore_eos=True)
    for _ in generation:
        paused[0] += 1e4
    assert 0 < generation.decode_seconds < 1e4
    model._engine._idle_seconds -= paused[0]


@pytest.mark.parametrize("name", ["llama", "qwen3.5"])
def test_a_short_prompt_does_not_wait_for_long_ones(tmp_path, name):
    pytest.importorskip("transformers")
    write_variant(tmp_path, name)
    model = ow.models.load(tmp_path, "cpu")
    *long, short = model.generate_many([ids(600, 1), ids(600, 2), ids(600, 3), ids(5)], 1)
    assert short.prompt_seconds < min(each.prompt_seconds for each in long)


def test_recurrent_streams_are_let_in_only_if_their_states_fit(tmp_path):
    pytest.importorskip("transformers")
    write_variant(tmp_path, "qwen3.5")
    model = ow.models.load(tmp_path, "cpu", cache_tokens=2048)
    model.generate_many([ids(20, seed) for seed in range(24)], 30, ignore_eos=True)
    assert model.status().preemptions == 0


def test_it_works_in_a_forked_child_and_as_the_interpreter_ends(folder):
    code = f"""
import atexit, os, threading
atexit.register(lambda: print(len(model.generate_many([[1], [2]], 3))))
import opwright as ow
model = ow.models.load({str(folder)!r}, "cpu")
model.generate_many([[1], [2]], 3)
thread = threading.Thread(target=model.generate_many, args=([[3] * 900, [4] * 900], 200), kwargs=dict(ignore_eos=True))
thread.start()
while not model.status().running and thread.is_alive():
    pass
if not (child := os.fork()):
    os._exit(len(model.generate_many([[5], [6], [7]], 3)))
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=200)
    assert done.stdout.split() == ["3", "2"], done.stderr


def test_a_cancelled_task_leaves_the_others_running(model, alone):
    async def read(generation):
        return "".join([piece async for piece in generation])

    async def main():
        tasks = [asyncio.create_task(read(model.generate(prose(size), 60, ignore_eos=True))) for size in (11, 12)]
        await asyncio.sleep(0)
        tasks[0].cancel()
        return await tasks[1]

    assert asyncio.run(main()) == "".join(alone.generate(prose(12), 60, ignore_eos=True))


def test_other_calls_get_their_turn_while_streams_run(model, alone):
    reader = threading.Thread(target=model.generate_many, args=([prose(5), prose(6)], 200), kwargs={"ignore_eos": True})
    reader.start()
    logits = model.logits(ids(100))
    reader.join()
    np.testing.assert_allclose(logits, alone.logits(ids(100)), atol=2e-4)


def test_logits_make_streams_give_way_before_the_cache_grows(folder, alone):
    model = as_on_a_gpu(ow.models.load(folder, "cpu", cache_tokens=512))
    controls = {"ignore_eos": True, "frequency_penalty": 0.5}
    generation = model.generate(ids(400), 90, **controls)
    for _ in range(5):
        next(generation)
    np.testing.assert_allclose(model.logits(ids(300)), alone.logits(ids(300)), atol=2e-4)
    assert model._runner.cache.state_of(0)[0].shape[1] == 512 + 64 and model.status().preemptions == 1
    assert finished(generation) == finished(alone.generate(ids(400), 90, **controls))


def test_nothing_is_traced_after_a_warm_up(folder, monkeypatch):
    monkeypatch.setattr(options, "_CPU", options._CPU._replace(piece_counts=(1, 3), warm_widths=(8,)))
    model = ow.models.load(folder, "cpu", max_streams=2, cache_tokens=640)
    model.warm_up()
    monkeypatch.setattr(ow, "linear", lambda *_: pytest.fail("a layer was traced"))
    prompts = [ids(length) for length in (1, 20, 100, 33, 510, 600)] + [ids(100)[:90]]
    for controls in ({}, {"temperature": 1.0}, {"temperature": 1.0, "top_k": 3, "logprobs": 2}, {"regex": "a+b"}):
        assert all(generation.finish_reason for generation in model.generate_many(prompts, 5, **controls))


@pytest.mark.parametrize(
    ("arguments", "kind", "words"),
    [
        ({"max_streams": 0}, ValueError, "max_streams must be from 1"),
        ({"max_streams": 2.5}, TypeError, "max_streams"),
        ({"cache_tokens": 10}, ValueError, "cache_tokens must be from 64"),
        ({"prefix_cache": "no"}, TypeError, "prefix_cache"),
    ],
)
def test_bad_options(folder, arguments, kind, words):
    with pytest.raises(kind, match=words):
        ow.models.load(folder, "cpu", **arguments)


def test_bad_batches(model):
    assert model.generate_many([]) == []
    with pytest.raises(TypeError, match="a list of prompts"):
        model.generate_many("hello")
    with pytest.raises(ValueError, match=r"prompts\[1\]"):
        model.generate_many(["hello", "a" * 5000])
