"""/v1/responses, through the official client."""

import json

import pytest
from openai.types.responses import Response
from serving import CITY, HELLO, fetch, finished, refusal

TOOLS = [{"type": "function", "name": "weather", "parameters": CITY}]
GREEDY = {"model": "tiny", "temperature": 0}


def streamed(client, **options):
    """The types of the events, and the response that the client builds from them."""
    with client.responses.stream(**GREEDY, **options) as stream:
        events = list(stream)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    return events, events[-1].response


def test_a_response_is_the_models_own_answer(client, language_model):
    expected = finished(language_model.generate([{"role": "system", "content": "Be brief"}, *HELLO], 8))
    response = client.responses.create(input="Hello", instructions="Be brief", max_output_tokens=8, **GREEDY)
    Response.model_validate(response.to_dict())
    assert response.output_text == expected.text
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (response.usage.input_tokens, response.usage.output_tokens) == (expected.prompt_tokens, 8)


def test_the_events_of_a_stream(client):
    events, response = streamed(client, input="Hello", extra_body={"regex": "ok"})
    assert [event.type.removeprefix("response.") for event in events] == [
        *("created", "in_progress", "output_item.added", "content_part.added"),
        *("output_text.delta", "output_text.delta", "output_text.done"),
        *("content_part.done", "output_item.done", "completed"),
    ]
    assert events[5].snapshot == response.output_text == "ok"


def test_a_format_and_logprobs(client):
    text = {"format": {"type": "json_schema", "name": "city", "schema": CITY}}
    response = client.responses.create(input=HELLO, text=text, top_logprobs=2, store=True, **GREEDY)
    assert json.loads(response.output_text)["city"] in ("Paris", "Rome")
    assert "".join(entry.token for entry in response.output[0].content[0].logprobs) == response.output_text


def test_reasoning_is_an_item_that_may_be_sent_back(client):
    options = {"reasoning": {"effort": "low", "summary": "auto"}, "max_output_tokens": 40}
    options["extra_body"] = {"regex": "yes", "logit_bias": {"64": 100}}
    events, response = streamed(client, input="Hello", **options)
    thought, message = response.output
    assert (thought.type, thought.content[0].text, message.content[0].text) == ("reasoning", "a" * 20, "yes")
    assert "".join(event.delta for event in events if event.type == "response.reasoning_text.delta") == "a" * 20
    again = client.responses.create(input=[*HELLO, thought, message, *HELLO], max_output_tokens=1, **GREEDY)
    assert again.usage.input_tokens == len("[user]Hello[assistant]yes[user]Hello[assistant]<think></think>")


def test_a_call_and_its_output(client):
    options = {"tools": TOOLS, "tool_choice": {"type": "function", "name": "weather"}, "parallel_tool_calls": False}
    (call,) = client.responses.create(input="Hello", **options, **GREEDY).output
    assert (call.type, call.name, list(json.loads(call.arguments))) == ("function_call", "weather", ["city"])
    assert [item.arguments for item in streamed(client, input="Hello", **options)[1].output] == [call.arguments]

    def input_tokens(output):
        items = [*HELLO, call, {"type": "function_call_output", "call_id": call.call_id, "output": output}]
        return client.responses.create(input=items, tools=TOOLS, max_output_tokens=1, **GREEDY).usage.input_tokens

    assert input_tokens("sunny") == input_tokens("sun") + 2


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": None}, "input"),
        ({"input": [{"role": "wizard", "content": "a"}]}, "input[0].role"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0].type"),
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"background": True}, "background"),
    ],
)
def test_a_bad_field_is_named(address, fields, param):
    assert refusal(fetch(address, "/v1/responses", {"input": "a"} | fields), 400)["param"] == param
