"""/v1/completions, through the official client."""

import numpy as np
import pytest
from serving import fetch, finished, refusal

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of /v1/completions


@pytest.fixture
def complete(client):
    return lambda prompt, **options: client.completions.create(model="tiny", prompt=prompt, temperature=0, **options)


def test_text_and_token_ids_give_the_models_own_answer(complete, language_model):
    expected = finished(language_model.generate("Once", 16, chat=False))
    for prompt in ("Once", language_model.tokenize("Once")):
        answer = complete(prompt)
        assert (answer.choices[0].text, answer.choices[0].finish_reason) == (expected.text, "length")
        assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (4, 16)


def test_several_prompts_with_n_answers_each(complete, language_model):
    prompts = ["Once", "Twice"]
    expected = [complete(prompt).choices[0].text for prompt in prompts for _ in range(2)]
    whole = complete(list(map(language_model.tokenize, prompts)), n=2)
    assert [(choice.index, choice.text) for choice in whole.choices] == list(enumerate(expected))
    assert whole.usage.prompt_tokens == 9
    parts = [chunk.choices[0] for chunk in complete(prompts, n=2, stream=True)]
    assert ["".join(part.text for part in parts if part.index == index) for index in range(4)] == expected
    assert sorted(part.index for part in parts if part.finish_reason) == [0, 1, 2, 3]


def test_an_echoed_prompt_is_scored(complete, language_model):
    tokens = language_model.tokenize("Once")
    logits = language_model.logits(tokens)
    logprobs = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    (choice,) = complete("Once", echo=True, logprobs=2, max_tokens=0).choices
    assert (choice.text, choice.logprobs.tokens, choice.logprobs.text_offset) == ("Once", [*"Once"], [0, 1, 2, 3])
    assert choice.logprobs.token_logprobs[0] is None
    assert choice.logprobs.token_logprobs[1:] == pytest.approx(logprobs[range(3), tokens[1:]], abs=1e-4)


def test_streamed_logprobs_are_those_of_the_whole(complete):
    options = {"echo": True, "logprobs": 0, "max_tokens": 5}
    whole = complete("Once", **options).choices[0].logprobs
    parts = [part for chunk in complete("Once", stream=True, **options) if (part := chunk.choices[0].logprobs)]
    assert len(whole.tokens) == 9
    assert [token for part in parts for token in part.tokens] == whole.tokens
    assert [offset for part in parts for offset in part.text_offset] == whole.text_offset


def test_a_stream_is_made_of_events_and_ends_with_done(address):
    reply = fetch(address, "/v1/completions", {"prompt": "a", "stream": True, "regex": "\n\ndata: \u2028"})
    *events, done, rest = reply.text.split("\n\n")
    assert reply.headers["content-type"] == "text/event-stream"
    assert (done, rest) == ("data: [DONE]", "")
    assert all(event.startswith("data: {") and len(event.splitlines()) == 1 for event in events)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"prompt": None}, "prompt"),
        ({"prompt": ""}, "empty"),
        ({"prompt": []}, "prompt"),
        ({"prompt": [1, "a"]}, "prompt"),
        ({"prompt": [True]}, "prompt"),
        ({"prompt": [999]}, "vocabulary"),
        ({"prompt": ["a"] * 65, "n": 2}, "130 answers"),
        ({"prompt": "a" * 3000, "echo": True, "logprobs": 1}, "over the limit"),
        ({"best_of": 3}, "best_of"),
        ({"suffix": "end"}, "suffix"),
    ],
)
def test_a_bad_field_is_named(address, fields, named):
    assert named in refusal(fetch(address, "/v1/completions", {"prompt": "a"} | fields), 400)["message"]
