"""From the Responses API's items and settings to a chat's messages and the keywords of `generate`."""

from typing import Any

from opwright.models import LanguageModel
from opwright.server.fields import Fields, Unsupported
from opwright.server.generating import options
from opwright.server.generating.messages import MOST_ITEMS, Message, Reader, tool_call
from opwright.server.limits import Limits
from opwright.server.refusals import invalid, unsupported

_STATELESS = "nothing is stored, so send the whole conversation as input"
_UNSUPPORTED: Unsupported = {
    "previous_response_id": (_STATELESS, ()),
    "conversation": (_STATELESS, ()),
    "prompt": (_STATELESS, ()),
    "background": ("nothing is stored", (False,)),
    "context_management": ("a conversation is never shortened", ([],)),
    "truncation": ("a conversation is never shortened", ("disabled",)),
    "moderation": ("nothing is moderated", ()),
    "image": ("answers are text", ()),
}
_UNSUPPORTED_TEXT: Unsupported = {"verbosity": ("ask for it in the prompt", ("medium",))}


def read_request(body: Fields, model: LanguageModel, limits: Limits) -> tuple[list[Message], options.Options]:
    body.refuse(_UNSUPPORTED)
    text = body.child("text")
    text.refuse(_UNSUPPORTED_TEXT)
    keywords = options.sampling(body, "max_output_tokens")
    keywords |= options.shape(body, text.child("format"), limits)
    keywords |= options.tools(body, limits)
    keywords |= options.strictness(body, keywords, model, limits)
    keywords |= options.template_arguments(body, body.child("reasoning").get("effort", str))
    alternatives = body.integer("top_logprobs", 0, options.MOST_LOGPROBS) or 0
    if alternatives or "message.output_text.logprobs" in body.get("include", list, []):
        keywords["logprobs"] = alternatives
    return _messages(body, Reader(limits)), keywords


def _messages(body: Fields, reader: Reader) -> list[Message]:
    instructions = body.get("instructions", str)
    messages: list[Message] = [{"role": "system", "content": instructions}] if instructions else []
    if isinstance(body.raw("input"), str):
        return [*messages, {"role": "user", "content": body.raw("input")}]
    for item in body.children("input", MOST_ITEMS):
        message = _message(item, reader)
        if not (messages and _joins(messages[-1], message)):
            messages.append(message)
    if not messages:
        raise invalid("input", "must have a message")
    return messages


def _message(item: Fields, reader: Reader) -> Message:
    match item.get("type", str, "message"):
        case "message":
            return reader.message(item)
        case "reasoning":
            parts = item.children("content", MOST_ITEMS) or item.children("summary", MOST_ITEMS)
            return _assistant(reasoning_content="\n\n".join(part.required("text", str) for part in parts))
        case "function_call":
            return _assistant(tool_calls=[tool_call(item.required("call_id", str), item)])
        case "function_call_output":
            content = reader.content(item, "output")
            return {"role": "tool", "tool_call_id": item.required("call_id", str), "content": content}
        case "item_reference":
            raise unsupported(item.name("type"), _STATELESS)
    raise unsupported(item.name("type"), "an item is a message, reasoning, a function_call or a function_call_output")


def _assistant(**fields: Any) -> Message:
    return {"role": "assistant", "content": None, "reasoning_content": None, "tool_calls": [], **fields}


def _joins(last: Message, message: Message) -> bool:
    """Add the message to the last one if they are one turn of a chat, and say whether they were.

    Reasoning, text and calls are items of their own here. And many templates take only one system message.
    """
    roles = {last["role"], message["role"]}
    if roles <= {"system", "developer"}:
        last["content"] = [*_parts(last["content"]), *_parts("\n\n"), *_parts(message["content"])]
        return True
    if roles != {"assistant"} or message["reasoning_content"] or (last["content"] and message["content"]):
        return False
    last["content"] = last["content"] or message["content"]
    last["tool_calls"] += message["tool_calls"]
    return True


def _parts(content: str | list[Message]) -> list[Message]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content
