"""Guesses change no token, are taken when they are right, and stop when they are not."""

from array import array

import numpy as np
import pytest
from architectures import write_variant
from tiny import finished, prose, write_model

import opwright as ow
from opwright.models.llm.engine import engine, speculation
from opwright.models.llm.engine.rounds import Launcher

WINDOWS = {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 70, "max_window_layers": 1}
CONTROLS = [{}, {"temperature": 0.8, "seed": 3, "top_k": 20, "logprobs": 1}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("tiny"), **WINDOWS)


@pytest.fixture(scope="module")
def plain(folder):
    return ow.models.load(folder, "cpu")


@pytest.fixture(autouse=True)
def even_clock(monkeypatch):
    """A plain step takes a second, and a round with guesses takes two, whatever the machine is doing."""
    now = [0.0]

    def timed(launch, seconds):
        def launched(launcher, streams, steps):
            now[0] += seconds
            return launch(launcher, streams, steps)

        return launched

    monkeypatch.setattr(engine, "perf_counter", lambda: now[0])
    monkeypatch.setattr(Launcher, "decodes", timed(Launcher.decodes, 1))
    monkeypatch.setattr(Launcher, "verifies", timed(Launcher.verifies, 2))
    return now


def answer(model, prompt, count=150, **controls):
    return finished(model.generate(prompt, count, ignore_eos=True, **controls))


@pytest.mark.parametrize(
    ("tokens", "most", "guesses"),
    [
        ([1, 2, 3, 4, 5, 6, 7, 1, 2, 3], 9, [4, 5, 6]),
        ([*range(30), *range(6)], 9, [*range(6, 13)]),
        ([*range(40), *range(16)], 9, [*range(16, 25)]),
        ([7, 8] * 5, 5, [7, 8, 7, 8, 7]),
        ([1, 2, 3, 9, 2, 3], 9, []),
        ([256, 256, 256, 0, 9, 1, 1, 1], 9, []),  # whose bytes occur, but across tokens
    ],
)
def test_lookup(tokens, most, guesses):
    assert speculation.looked_up(array("I", tokens), most) == guesses


@pytest.mark.parametrize("controls", CONTROLS)
def test_a_draft_that_is_the_model_is_always_right(folder, plain, controls, monkeypatch):
    monkeypatch.setattr(speculation, "_LOOKUPS", ())
    model = ow.models.load(folder, "cpu", draft=folder)
    assert answer(model, prose(100), **controls) == answer(plain, prose(100), **controls)
    status = model.status()
    assert status.accepted_tokens == status.drafted_tokens > 100


@pytest.mark.parametrize("controls", CONTROLS)
def test_guesses_that_are_partly_right_change_nothing(folder, plain, controls, monkeypatch):
    prompts = [prose(60), prose(125)]
    expected = [answer(plain, prompt, **controls) for prompt in prompts]
    rng = np.random.default_rng(0)

    def guessed(speculator, stream, most):
        truth = expected[len(stream.prompt.tokens) > 100][len(stream.chosen) :][: min(most, stream.left - 1)]
        return [token if rng.random() < 0.7 else (token + 1) % 256 for token in truth]

    monkeypatch.setattr(speculation.Speculator, "_guessed", guessed)
    model = ow.models.load(folder, "cpu", speculate=True)
    assert [each.tokens for each in model.generate_many(prompts, 150, ignore_eos=True, **controls)] == expected
    assert answer(model, prompts[0], **controls) == expected[0]
    assert 100 < model.status().accepted_tokens < model.status().drafted_tokens


def test_a_draft_that_is_wrong_is_rarely_asked(folder, plain, tmp_path, even_clock):
    model = ow.models.load(folder, "cpu", draft=write_model(tmp_path, num_hidden_layers=1))
    answer(model, prose(20), 20)  # after which the rounds' times are known
    start = even_clock[0]
    found = answer(model, prose(30), 400)
    assert even_clock[0] - start < 1.05 * 400 and model.status().drafted_tokens > 0
    assert found == answer(plain, prose(30), 400)


def test_a_draft_that_is_wrong_reads_few_prompts(folder, tmp_path, even_clock, monkeypatch):
    model = ow.models.load(folder, "cpu", draft=write_model(tmp_path, num_hidden_layers=1))
    draft = model._engine.speculator.draft
    context = draft.context
    monkeypatch.setattr(draft, "context", lambda: even_clock.__setitem__(0, even_clock[0] + 10) or context())
    answer(model, prose(20), 20)
    start = even_clock[0]
    for length in range(30, 50):
        answer(model, prose(length), 40)
    assert even_clock[0] - start < 1.05 * 20 * 39


def test_a_real_model_that_copies_takes_few_steps(smol, even_clock):
    text = "The committee met on Tuesday, approved the budget for the new library, and adjourned before noon. " * 3
    model = ow.models.load(smol.path, "cpu", "auto", speculate=True)
    generation = model.generate(text.rstrip(), 38, chat=False)
    assert "".join(generation).strip() in text and len(generation.tokens) == 38
    assert model.status().accepted_tokens > 24 and even_clock[0] < 20


def test_a_draft_of_another_vocabulary_is_refused(folder, smol):
    with pytest.raises(ValueError, match="another vocabulary"):
        ow.models.load(folder, "cpu", draft=smol.path)


def test_recurrent_layers_are_refused(tmp_path):
    pytest.importorskip("transformers")
    write_variant(tmp_path, "qwen3.5")
    with pytest.raises(ValueError, match=r"speculate is given.*recurrent"):
        ow.models.load(tmp_path, "cpu", speculate=True)
