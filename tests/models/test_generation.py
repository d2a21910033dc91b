"""Generating: the cache, sampling and limits on a small model, and SmolLM2's text on every device."""

from itertools import zip_longest

import numpy as np
import pytest
from tiny import END_ID, SETTINGS, SMOL_PROMPT, SMOL_TEXT, SMOL_TOKENS, finished, prose, write_model

import opwright as ow

CONTEXT = SETTINGS["max_position_embeddings"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="module")
def model(folder):
    return ow.models.load(folder, "cpu")


def answer(model, prompt, count, **options):
    return finished(model.generate(prompt, count, chat=False, ignore_eos=True, **options))


def logits_before(model, prompt, tokens):
    """What each of the tokens was chosen from, computed again in one pass."""
    return model.logits(model.tokenize(prompt) + tokens[:-1])[-len(tokens) :]


def assert_greedy(model, prompt, tokens):
    assert tokens == logits_before(model, prompt, tokens).argmax(-1).tolist()


def relative_difference(found, expected):
    return abs(found - expected).max() / abs(expected).max()


@pytest.mark.long
def test_smollm2_says_the_same_on_every_device(smol, device):
    model = ow.models.load(smol.path, device)
    assert model.device is device
    assert "".join(model.generate(SMOL_PROMPT, SMOL_TOKENS, chat=False)) == SMOL_TEXT


def test_smollm2_answers_and_stops_when_quantised(smol):
    reply = ow.models.load(smol.path, "cpu", "auto").generate("Name the capital of France in one sentence.", 64)
    assert "Paris" in "".join(reply) and len(reply.tokens) < 64


@pytest.mark.long
def test_every_device_agrees_with_the_cpu_past_the_first_cache(folder, model, device):
    other, prompt = ow.models.load(folder, device), prose(508)
    tokens = answer(other, prompt, 8)
    assert tokens == answer(model, prompt, 8)
    assert relative_difference(logits_before(other, prompt, tokens), logits_before(model, prompt, tokens)) < 1e-4


@pytest.mark.parametrize("length", [1, 16, 17, 511, 512, 513, 1025])
def test_decode_agrees_with_prefill(model, length):
    tokens = answer(model, prose(length), 20)
    assert len(set(tokens)) > 5
    assert_greedy(model, prose(length), tokens)


def test_later_tokens_change_no_earlier_logits(model):
    tokens = model.tokenize(prose(1100))
    whole = model.logits(tokens)
    assert whole.shape == (1100, END_ID + 1) and whole.dtype == np.float32
    for length in (1, 33, 512, 700):
        assert relative_difference(model.logits(tokens[:length]), whole[:length]) < 1e-4
    assert model.logits([]).shape == (0, END_ID + 1)


@pytest.mark.parametrize("quantize", ["q8_0", "q4_0", "q4_k"])
def test_quantising_shrinks_the_weights_and_keeps_the_logits_near(folder, model, quantize):
    small, tokens = ow.models.load(folder, "cpu", quantize), model.tokenize(prose(30))
    assert small.bytes_per_token < 0.4 * model.bytes_per_token
    likeness = np.corrcoef(small.logits(tokens).ravel(), model.logits(tokens).ravel())[0, 1]
    assert likeness > (0.99 if quantize == "q8_0" else 0.8)


def test_the_cache_grows_until_the_context_is_full(folder):
    fresh, prompt = ow.models.load(folder, "cpu"), prose(500)
    tokens = answer(fresh, prompt, 10**9)
    assert len(tokens) == CONTEXT - 500
    assert_greedy(fresh, prompt, tokens)


def test_the_longest_prompt_leaves_room_for_one_token(model):
    prompt = prose(CONTEXT - 1)
    tokens = answer(model, prompt, 5)
    assert len(tokens) == 1
    assert_greedy(model, prompt, tokens)
    assert len(model.logits([0] * CONTEXT)) == CONTEXT


def test_generations_can_be_interleaved_and_abandoned(model):
    prompts = [prose(5), prose(505), prose(40)]
    alone = [answer(model, prompt, 24) for prompt in prompts]
    abandoned = model.generate(prose(9), 24, chat=False, ignore_eos=True)
    next(abandoned)
    together = [model.generate(prompt, 24, chat=False, ignore_eos=True) for prompt in prompts]
    for _ in zip_longest(*together):
        model.logits([1, 2, 3])
    del abandoned
    assert [generation.tokens for generation in together] == alone
    assert answer(model, prompts[0], 24) == alone[0]


def test_the_text_is_that_of_the_tokens(model):
    generation = model.generate("é", 200, 3.0, chat=False, ignore_eos=True, seed=0)
    assert "".join(generation) == model.detokenize(generation.tokens)
    assert (generation.prompt_tokens, len(generation.tokens)) == (2, 200)
    assert list(model.generate("a", 0)) == []


def test_chat_applies_the_template(model):
    assert finished(model.generate("hi", 8, ignore_eos=True)) == answer(model, "[user]hi[assistant]", 8)


def test_the_end_token_stops_it(model):
    endless = answer(model, "a", 1100, temperature=50.0, seed=1)
    stopped = finished(model.generate("a", 1100, 50.0, chat=False, seed=1))
    assert stopped == endless[: endless.index(END_ID)]


def test_a_seed_settles_the_draws(model):
    first, again, other, free, free_again = (
        answer(model, "a", 30, temperature=1.0, seed=seed) for seed in (7, 7, 8, None, None)
    )
    assert first == again and first != other and free != free_again


def test_draws_follow_the_softmax(model):
    tokens = answer(model, "a", 1000, temperature=0.7, seed=0)
    scaled = logits_before(model, "a", tokens).astype(np.float64) / 0.7
    surprise = np.logaddexp.reduce(scaled, -1, keepdims=True) - scaled
    mean, square = ((np.exp(-surprise) * surprise**power).sum(-1) for power in (1, 2))
    assert abs((surprise[range(1000), tokens] - mean).sum()) < 4 * (square - mean**2).sum() ** 0.5


def test_top_k_draws_from_the_k_likeliest(model):
    tokens = answer(model, "a", 200, temperature=5.0, top_k=3, seed=0)
    logits = logits_before(model, "a", tokens)
    assert set((logits > logits[range(200), tokens][:, None]).sum(-1)) == {0, 1, 2}
    assert answer(model, "a", 20, temperature=5.0, top_k=1) == answer(model, "a", 20)


def test_top_p_draws_from_the_likeliest_with_that_much_probability(model):
    tokens = answer(model, "a", 200, temperature=1.0, top_p=0.5, seed=0)
    weights = np.exp(logits_before(model, "a", tokens).astype(np.float64))
    likelier = (weights * (weights > weights[range(200), tokens][:, None])).sum(-1) / weights.sum(-1)
    assert 0.4 < likelier.max() < 0.5
    assert answer(model, "a", 20, temperature=5.0, top_p=1e-6) == answer(model, "a", 20)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda m: m.generate(prose(CONTEXT), chat=False), ValueError, "1200 tokens"),
        (lambda m: m.generate("", chat=False), ValueError, "empty"),
        (lambda m: m.generate(b"a"), TypeError, "prompt"),
        (lambda m: m.generate(b""), TypeError, "prompt"),
        (lambda m: m.generate([{"role": "user", "content": "a"}], chat=False), TypeError, "prompt"),
        (lambda m: m.generate("a", 1.5), TypeError, "max_tokens"),
        (lambda m: m.generate("a", temperature="hot"), TypeError, "temperature"),
        (lambda m: m.generate("a", temperature=10**400), ValueError, "temperature"),
        (lambda m: m.generate("a", seed=0.5), TypeError, "seed"),
        (lambda m: m.tokenize(None), TypeError, "text"),
        (lambda m: m.logits([0] * (CONTEXT + 1)), ValueError, "1201 tokens"),
        (lambda m: m.logits([END_ID + 1]), IndexError, "257"),
        (lambda m: m.logits([-1]), IndexError, "-1"),
        (lambda m: m.logits([[1, 2]]), TypeError, "token id"),
        (lambda m: m.logits(np.array(3)), TypeError, "token_ids"),
        (lambda m: m.logits("text"), TypeError, "token_ids"),
    ],
)
def test_bad_arguments_are_refused_at_the_call(model, call, error, words):
    with pytest.raises(error, match=words) as caught:
        call(model)
    assert isinstance(caught.value, ow.Error)
