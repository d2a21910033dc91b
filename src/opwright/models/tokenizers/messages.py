"""The forms in which a message's content may come: a string, a list of text parts, or None beside tool calls."""

from collections.abc import Mapping, Sequence
from typing import Any

from opwright.errors import ArgumentError, ArgumentTypeError
from opwright.models.tokenizers.control_text import Spliced

Messages = Sequence[Mapping[str, Any]]
#: A tool's result is any JSON, so there a list counts as parts only if it has one of these types.
_PART_TYPES = ("text", "image", "image_url", "audio", "input_audio", "video", "file")
#: Stands for an image on its way through a template.
IMAGE = {"type": "image"}


def forms(messages: Messages) -> list[Messages]:
    """The distinct ways to give the messages to a template, plainest first.

    Nearly all templates want strings. A few show tool calls only if the content is None, or take nothing but parts.
    """
    joined = [_joined(message, f"messages[{place}]") for place, message in enumerate(messages)]
    plain = [{**message, "content": ""} if message.get("content") is None else message for message in joined]
    found: list[Messages] = []
    for form in (plain, joined, [dict(message) for message in messages]):
        if form not in found:
            found.append(form)
    return found


def in_parts(messages: Messages) -> Messages:
    """With each string as a text part. Some templates of vision models leave out a plain string."""
    return [
        {**message, "content": [{"type": "text", "text": message["content"]}]}
        if isinstance(message["content"], str)
        else message
        for message in messages
    ]


def words_shown(messages: Messages, text: str) -> int:
    """How many of the plain messages' contents and tool names are in a template's output."""
    calls = [call for message in messages for call in _listed(message.get("tool_calls")) if isinstance(call, Mapping)]
    functions = [call.get("function", call) for call in calls]
    names = [function.get("name") for function in functions if isinstance(function, Mapping)]
    contents = [message["content"] for message in messages]
    shown = sum(content.strip() in text for content in contents if isinstance(content, str))
    return shown + sum(text.count(name) for name in names if isinstance(name, str) and name)


def _listed(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else ()


def _joined(message: Mapping[str, Any], name: str) -> dict[str, Any]:
    parts = message.get("content")
    if not isinstance(parts, list | tuple):
        return dict(message)
    if IMAGE in parts:
        named = ((part, f"{name}['content'][{place}]") for place, part in enumerate(parts))
        kept = [part if part == IMAGE else {"type": "text", "text": text_of(part, where)} for part, where in named]
        return {**message, "content": kept}
    typed = any(isinstance(part, Mapping) and part.get("type") in _PART_TYPES for part in parts)
    if message.get("role") in ("tool", "ipython") and not typed:
        return dict(message)
    return {**message, "content": join_parts(parts, f"{name}['content']")}


def join_parts(parts: Sequence[Any], name: str) -> str:
    return Spliced(*(text_of(part, f"{name}[{place}]") for place, part in enumerate(parts)))


def text_of(part: Any, name: str) -> str:
    match part:
        case str(text) | {"type": "text", "text": str(text)}:
            return text
        case {"type": kind} if kind != "text":
            raise ArgumentError(f"{name} has the type {kind!r:.40}, but a chat takes only text and images")
    raise ArgumentTypeError(f"{name} must be like {{'type': 'text', 'text': 'Hello'}}, not {part!r:.80}")
