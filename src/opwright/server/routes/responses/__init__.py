"""/v1/responses. Nothing is stored, so each request holds its whole conversation."""

import time
from typing import Any

from opwright.server.exchange import Exchange
from opwright.server.fields import Fields
from opwright.server.generating.choices import Choices
from opwright.server.routes.responses.output import Output
from opwright.server.routes.responses.request import read_request

#: The settings that a response repeats, each with its default.
_ECHOED: dict[str, Any] = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "reasoning": {"effort": None, "summary": None},
    "temperature": 1.0,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_logprobs": 0,
    "top_p": 1.0,
}
_FIXED = {"background": False, "previous_response_id": None, "store": False, "truncation": "disabled"}


async def answer(exchange: Exchange) -> None:
    body = await exchange.json()
    served = exchange.admit(body.get("model", str), "generation")
    messages, keywords = await served.call(read_request, body, served.model, exchange.limits)
    choices = Choices(exchange, served, one_call=not body.get("parallel_tool_calls", bool, True))
    await choices.add(messages, keywords)
    streams = body.get("stream", bool, False)
    output = Output(_head(exchange, body), served.model, streams)
    if streams:
        exchange.failure_event = output.fail
        await exchange.begin_stream()
        await exchange.write(output.take_events())
    (choice,) = choices.all
    async for updates in choice.updates():
        output.push(updates, choice.tool_calls)
        if events := output.take_events():
            await exchange.write(events)
    response = output.finish(choice.finish_reason == "length", _usage(choices.usage()))
    await (exchange.end_stream(output.take_events()) if streams else exchange.reply(response))


def _head(exchange: Exchange, body: Fields) -> dict[str, Any]:
    record = exchange.record
    head = {"id": f"resp_{record.id}", "object": "response", "created_at": int(time.time()), "model": record.model}
    return head | _FIXED | {key: value if body.raw(key) is None else body.raw(key) for key, value in _ECHOED.items()}


def _usage(usage: dict[str, Any]) -> dict[str, Any]:
    """`cache_write_tokens` are those that are charged for being cached, which here is none."""
    return {
        "input_tokens": usage["prompt_tokens"],
        "input_tokens_details": usage["prompt_tokens_details"] | {"cache_write_tokens": 0},
        "output_tokens": usage["completion_tokens"],
        "output_tokens_details": usage["completion_tokens_details"],
        "total_tokens": usage["total_tokens"],
    }
