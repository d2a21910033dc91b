"""Sequences over the paged cache: batches, forks, rewinds and windows give what a fresh run gives."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tiny import finished, prose, write_model

import opwright as ow
from opwright import backends
from opwright.models.llm.context import Context, Span
from opwright.models.llm.feeds import Part
from opwright.models.llm.plans import Output
from opwright.models.llm.runner import Runner
from opwright.models.llm.sampling import Head
from opwright.tensors.storage import allocator_of

WINDOWS = {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 70, "max_window_layers": 1}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """One layer has full attention, and the other a window."""
    return write_model(tmp_path_factory.mktemp("tiny"), max_position_embeddings=4000, **WINDOWS)


@pytest.fixture(scope="module")
def model(folder):
    return ow.models.load(folder, "cpu")


def ids(count, seed=0):
    return np.random.default_rng(seed).integers(256, size=count).tolist()


def assert_fresh(model, logits, tokens):
    np.testing.assert_allclose(logits, model.sequence().feed(tokens), atol=2e-4)


def test_a_ragged_batch_gives_what_each_sequence_gives_alone(model):
    runner = model._runner
    contexts = [runner.context() for _ in range(5)]
    for seed, (context, (cached, new)) in enumerate(zip(contexts, [(0, 20), (200, 1), (63, 30), (5, 1), (130, 1)])):
        if cached:
            context.extend(ids(cached, seed))
            runner.last(context, "hidden")
        context.extend(ids(new, seed + 10))
    logits = runner.step([Part(context, context.pending) for context in contexts], Output("logits")).numpy()
    for context, row in zip(contexts, logits):
        assert_fresh(model, row, context.tokens)
        context.extend([int(row.argmax())])
    runner.decode(contexts, Head(), (), [[0] * 5] * 3)
    for context in contexts:
        assert context.tokens[-4:] == model.logits(context.tokens[:-1])[-4:].argmax(-1).tolist()


@pytest.mark.parametrize(("length", "steps", "words"), [(2, 1, "2 pending"), (1, 4, "only 3 can be queued")])
def test_decode_refuses_a_run_that_would_be_wrong(model, length, steps, words):
    context = Context(model._runner.cache, long_from=3)
    context.extend(ids(length))
    with pytest.raises(ow.Error, match=words):
        model._runner.decode([context], Head(), (), [[0]] * steps)


def test_a_walk_of_feeds_forks_and_rewinds(model):
    rng = np.random.default_rng(0)
    sequences = [model.sequence()]
    for turn in range(60):
        sequence = sequences[rng.integers(len(sequences))]
        if rng.random() < 0.3:
            sequences = [*sequences[-3:], sequence.fork()]
        if rng.random() < 0.4 or len(sequence) > 380:
            sequence.rewind(max(len(sequence) - rng.choice([1, 5, 64, 150]), 0))
        assert_fresh(model, sequence.feed(ids(rng.choice([1, 1, 7, 64, 100]), turn)), sequence.tokens)


def test_a_window_holds_only_its_blocks_and_all_come_back(folder):
    model = ow.models.load(folder, "cpu")
    sequence = model.sequence()
    sequence.feed(ids(3900))
    full, windowed = states = [model._runner.cache.state_of(layer)[0] for layer in range(2)]
    assert (full.shape[1], windowed.shape[1]) == (4032 + 64, 1024 + 64)
    del sequence
    model.sequence().feed(ids(3900, 1))
    assert [model._runner.cache.state_of(layer)[0] for layer in range(2)] == states


def test_forks_share_their_blocks_and_compute_nothing_again(folder, monkeypatch):
    model = ow.models.load(folder, "cpu")
    trunk = model.sequence()
    trunk.feed(ids(130))
    counts, step = [], Runner.step
    monkeypatch.setattr(Runner, "step", lambda *args: counts.append(args[1][0].tokens) or step(*args))
    forks = [trunk.fork() for _ in range(4)]
    for number, fork in enumerate(forks):
        fork.rewind(120)
        fork.feed([number])
    assert counts == [1] * 4
    assert model._runner.cache.state_of(0)[0].shape[1] == 512 + 64


def test_a_chat_goes_back_to_its_prompt_past_the_window(model):
    chat = model.chat()
    first = chat.send(prose(200), 2)
    finished(first)
    chat._context.extend(ids(700))  # as if the answer had gone on
    model._runner.last(chat._context, "hidden")
    chat.messages[-1]["content"] = "another answer"
    expected = finished(model.generate([*chat.messages, {"role": "user", "content": "more"}], 5))
    second = chat.send("more", 5)
    assert finished(second) == expected and second.cached_tokens >= first.prompt_tokens - 8


def test_a_span_stands_in_for_its_tokens_across_steps(model):
    tokens, runner = ids(600), model._runner
    embeddings = model._network.weights["embedding"].numpy()[tokens[500:530]]
    context = runner.context()
    masked = tokens[:500] + [0] * 30 + tokens[530:]
    for key, cached in (("a", 0), ("a", 599), ("b", 500)):
        context.become(masked, [Span(500, ow.tensor(embeddings, device="cpu"), key)])
        assert context.cached == cached
        assert_fresh(model, runner.last(context, "logits"), tokens)


def test_threads_share_a_model(model):
    prompts = [prose(length) for length in (5, 90, 200, 31)]
    expected = [finished(model.generate(prompt, 40)) for prompt in prompts]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda prompt: finished(model.generate(prompt, 40)), prompts)) == expected


def test_a_dropped_model_frees_its_memory_without_the_collector(folder):
    device = backends.limited(ow.device("cpu"))
    allocator = allocator_of(device)
    gc.disable()
    try:
        model = ow.models.load(folder, device)
        finished(model.generate("hello", 3))
        model.sequence().feed([1])
        del model
        assert allocator.held_bytes - allocator.idle_bytes() < 4096 < allocator.held_bytes  # less than any matrix
    finally:
        gc.enable()


def test_a_feed_that_is_interrupted_changes_nothing(model, monkeypatch):
    sequence = model.sequence()
    expected = sequence.feed(ids(10))
    step = Runner.step
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Runner, "step", lambda *args: (step(*args), 1 / 0))
        sequence.feed(ids(600))
    np.testing.assert_allclose(sequence.feed([]), expected, atol=2e-4)


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda sequence: sequence.feed([]), ValueError, "empty"),
        (lambda sequence: sequence.feed([257]), IndexError, "257"),
        (lambda sequence: sequence.feed("ab"), TypeError, "str"),
        (lambda sequence: sequence.feed([0] * 4001), ValueError, "context of 4000"),
        (lambda sequence: sequence.rewind(1), IndexError, "length is 1"),
        (lambda sequence: sequence.rewind(-1), IndexError, "length is -1"),
        (lambda sequence: sequence.rewind(0.0), TypeError, "length"),
    ],
)
def test_bad_calls_on_a_sequence(model, call, kind, words):
    with pytest.raises(kind, match=words) as caught:
        call(model.sequence())
    assert isinstance(caught.value, ow.Error)


def test_the_package_says_what_it_loads():
    found = ow.models.architectures()
    assert {"llama", "qwen3_moe"} <= set(found["safetensors"]["language"]) and "qwen3moe" in found["gguf"]["language"]
    assert "qwen3_moe" in ow.models.__doc__
