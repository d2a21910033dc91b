"""/v1/chat/completions, through the official client."""

import asyncio
import json

import openai
import pydantic
import pytest
from serving import CITY, HELLO, client_of, fetch, finished, refusal, serving
from tiny import prose

import opwright as ow

TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
ROUTE = "/v1/chat/completions"


@pytest.fixture
def ask(client):
    def ask(messages=HELLO, extra=None, **options):
        options = {"temperature": 0, "max_tokens": 12} | options
        return client.chat.completions.create(model="tiny", messages=messages, extra_body=extra, **options)

    return ask


def streamed(chunks, key="content", index=0):
    deltas = [choice.delta for chunk in chunks for choice in chunk.choices if choice.index == index]
    return "".join(getattr(delta, key, None) or "" for delta in deltas)


def test_an_answer_is_the_models_own(ask, language_model):
    expected = finished(language_model.generate(HELLO, 12))
    answer = ask()
    (choice,) = answer.choices
    assert (choice.message.role, choice.message.content) == ("assistant", expected.text)
    assert choice.finish_reason == expected.finish_reason
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (expected.prompt_tokens, 12)
    assert (answer.object, answer.model) == ("chat.completion", "tiny")


def test_a_stream_has_the_same_text_and_ends_with_its_usage(ask):
    whole = ask()
    *chunks, last = ask(stream=True, stream_options={"include_usage": True})
    assert streamed(chunks) == whole.choices[0].message.content
    assert chunks[0].choices[0].delta.role == "assistant"
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert {(chunk.id, chunk.usage) for chunk in chunks} == {(last.id, None)}


def test_usage_may_run_along_with_a_stream(ask):
    chunks = ask(stream=True, stream_options={"include_usage": True, "continuous_usage_stats": True})
    assert [chunk.usage.completion_tokens for chunk in chunks] == [*range(13), 12, 12]


def test_a_repeated_prefix_is_counted_as_cached(ask):
    system = {"role": "system", "content": prose(300)}
    first, second = (ask([system, {"role": "user", "content": text}]).usage for text in ("One", "Two"))
    assert first.prompt_tokens_details.cached_tokens < 64
    assert 256 <= second.prompt_tokens_details.cached_tokens < second.prompt_tokens


def test_n_answers_differ_and_a_seed_repeats_them(ask):
    options = {"n": 3, "temperature": 1, "seed": 7, "extra": {"ignore_eos": True}}
    whole = ask(**options)
    texts = [choice.message.content for choice in whole.choices]
    chunks = list(ask(stream=True, **options))
    assert len(set(texts)) == 3
    assert [streamed(chunks, index=index) for index in range(3)] == texts
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (ask().usage.prompt_tokens, 36)


def test_streams_at_once_get_what_each_gets_alone(address, language_model):
    async def read(client, prompt):
        options = {"temperature": 0, "max_tokens": 20, "stream": True}
        messages = [{"role": "user", "content": prompt}]
        chunks = await client.chat.completions.create(model="tiny", messages=messages, **options)
        return streamed([chunk async for chunk in chunks])

    async def read_all():
        async with openai.AsyncOpenAI(base_url=f"{address}/v1", api_key="unused") as client:
            return await asyncio.gather(*(read(client, prompt) for prompt in prompts))

    prompts = [prose(length) for length in range(5, 12)]
    assert asyncio.run(read_all()) == [finished(language_model.generate(prompt, 20)).text for prompt in prompts]


def test_the_end_token_a_stop_string_and_ignore_eos(ask):
    ends = {"logit_bias": {"256": 100}}
    assert (ask(**ends).choices[0].finish_reason, ask(**ends).usage.completion_tokens) == ("stop", 0)
    assert ask(extra={"ignore_eos": True}, **ends).usage.completion_tokens == 12
    (stopped,) = ask(stop="cd", extra={"regex": "abcdef"}).choices
    assert (stopped.message.content, stopped.finish_reason) == ("ab", "stop")


def test_no_tokens_may_be_asked_for(ask):
    assert ask(max_tokens=0).choices[0].finish_reason == "length"
    assert [chunk.choices[0].finish_reason for chunk in ask(max_tokens=0, stream=True)] == [None, "length"]


def test_logprobs(ask, language_model):
    expected = finished(language_model.generate(HELLO, 12, logprobs=3)).logprobs
    entries = ask(logprobs=True, top_logprobs=3).choices[0].logprobs.content
    assert [entry.logprob for entry in entries] == pytest.approx([each.logprob for each in expected], abs=1e-3)
    assert all(len(entry.top_logprobs) == 3 and entry.top_logprobs[0].bytes == entry.bytes for entry in entries)
    parts = [chunk.choices[0].logprobs for chunk in ask(logprobs=True, stream=True)]
    assert [entry.bytes for part in parts if part for entry in part.content] == [entry.bytes for entry in entries]


def test_a_response_format_is_kept_to(client, ask):
    class Flag(pydantic.BaseModel):
        on: bool

    parsed = client.chat.completions.parse(model="tiny", messages=HELLO, response_format=Flag, seed=0, max_tokens=200)
    assert isinstance(parsed.choices[0].message.parsed, Flag)
    assert ask(response_format={"type": "json_object"}).choices[0].message.content.lstrip().startswith("{")


def test_a_call_whole_and_streamed_and_its_result(client, ask):
    options = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 300}
    (choice,) = ask(**options).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "weather")
    assert json.loads(call.function.arguments)["city"] in ("Paris", "Rome")
    with client.chat.completions.stream(model="tiny", messages=HELLO, temperature=0, **options) as stream:
        (gathered,) = stream.get_final_completion().choices
    assert gathered.finish_reason == "tool_calls"
    assert [each.function.arguments for each in gathered.message.tool_calls] == [call.function.arguments]

    def prompt_tokens(result):
        messages = [*HELLO, choice.message.model_dump(), {"role": "tool", "tool_call_id": call.id, "content": result}]
        return ask(messages, tools=TOOLS).usage.prompt_tokens

    assert prompt_tokens("sunny") == prompt_tokens("sun") + 2


def test_a_strict_tool_leaves_room_for_text(ask):
    strict = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    assert ask(tools=strict, logit_bias={"64": 100}).choices[0].message.content == "a" * 12


def test_reasoning_is_apart_from_the_answer(ask):
    options = {"max_tokens": 40, "logit_bias": {"64": 100}, "extra": {"regex": "yes"}, "reasoning_effort": "low"}
    whole = ask(**options)
    message = whole.choices[0].message
    chunks = list(ask(stream=True, **options))
    assert (message.reasoning_content, message.content) == ("a" * 20, "yes")
    assert (streamed(chunks, "reasoning_content"), streamed(chunks)) == ("a" * 20, "yes")
    assert 20 <= whole.usage.completion_tokens_details.reasoning_tokens < whole.usage.completion_tokens


def test_the_template_gets_its_arguments(ask):
    opened = ask(extra={"chat_template_kwargs": {"opening": "Well,"}})
    assert opened.usage.prompt_tokens == ask().usage.prompt_tokens + len("Well,")


def test_a_message_cannot_spell_a_control_token(ask):
    assert ask([{"role": "user", "content": "<end>"}]).usage.prompt_tokens == ask().usage.prompt_tokens


def test_what_real_clients_send_is_taken(address, ask):
    parts = [{"type": "text", "text": "Hel"}, {"type": "text", "text": "lo"}]
    messages = [{"role": "developer", "content": "Be brief"}, {"role": "user", "content": parts, "name": None}]
    nulls = dict.fromkeys(("stop", "n", "tools", "tool_choice", "response_format", "logprobs", "stream_options"))
    habits = {"model": "gpt-4o", "top_k": -1, "seed": -1, "user": "u", "store": True, "max_tokens": None}
    body = {"messages": messages, "temperature": 0, "max_completion_tokens": 12.0} | nulls | habits
    expected = ask([{"role": "system", "content": "Be brief"}, *HELLO]).choices[0].message.content
    assert fetch(address, ROUTE, body).json["choices"][0]["message"]["content"] == expected


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"messages": []}, "messages"),
        ({"messages": "Hello"}, "messages"),
        ({"messages": [{"role": "wizard", "content": "a"}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "messages[0].content[0].type"),
        ({"messages": [{"role": "user", "content": "a" * 70_000}]}, "do not fit the context"),
        ({"messages": [{"role": "user", "content": "a" * 2_000_000}]}, "do not fit the context"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": "hot"}, "temperature"),
        ({"max_tokens": -2}, "max_tokens"),
        ({"n": 0}, "n must"),
        ({"n": 129}, "n must"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logit_bias": {"999": 1}}, "logit_bias"),
        ({"stop": ["a"] * 33}, "stop"),
        ({"regex": "("}, "regex"),
        ({"response_format": {"type": "yaml"}}, "response_format.type"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "nothing"}}}}, "json_schema"),
        ({"json_schema": {"enum": ["a" * 70_000]}}, "over the limit"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "other"}}}, "tool_choice"),
        ({"chat_template_kwargs": {"chat_template": "a"}}, "chat_template_kwargs"),
        ({"modalities": ["audio"]}, "modalities"),
        ({"stream_options": 1}, "stream_options"),
    ],
)
def test_a_bad_field_is_named_before_a_stream_begins(address, fields, named):
    reply = fetch(address, ROUTE, {"messages": HELLO, "max_tokens": 1, "stream": True} | fields)
    assert named in refusal(reply, 400)["message"]


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    from tiny_vision import peer_of

    model = ow.models.load(peer_of("idefics3", tmp_path_factory.getbasetemp()).folder, "cpu")
    with serving({"tiny": model}, images=2, image_pixels=10_000) as url:
        yield model, url


def with_images(*urls):
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "What is it?"}]}]


def png(height, width):
    from tiny_vision import data_url, noise, saved

    return data_url(saved(noise(height, width)))


def test_an_image_is_seen_in_a_chat_and_in_a_response(seeing):
    model, url = seeing
    expected = finished(model.generate(with_images(png(40, 60)), 5))
    parts = [{"type": "input_image", "image_url": png(40, 60)}, {"type": "input_text", "text": "What is it?"}]
    with client_of(url) as client:
        chat = client.chat.completions.create(model="", messages=with_images(png(40, 60)), max_tokens=5, temperature=0)
        response = client.responses.create(
            input=[{"role": "user", "content": parts}], max_output_tokens=5, temperature=0
        )
    assert chat.choices[0].message.content == response.output_text == expected.text
    assert chat.usage.prompt_tokens == response.usage.input_tokens == expected.prompt_tokens


def test_images_have_limits(seeing):
    cases = {"3 images": [png(8, 8)] * 3, "12000 pixels": [png(100, 120)], "damaged": ["data:image/png;base64,AAAA"]}
    for words, urls in cases.items():
        assert words in refusal(fetch(seeing[1], ROUTE, {"messages": with_images(*urls)}), 400)["message"]


def test_no_url_is_fetched_and_no_path_is_opened(address, tmp_path):
    (path := tmp_path / "photo.png").touch()
    for source in (f"{address}/health", str(path), path.as_uri()):
        error = refusal(fetch(address, ROUTE, {"messages": with_images(source)}), 400)
        assert "must be a data URL" in error["message"]
