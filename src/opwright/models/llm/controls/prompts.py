"""Fits tools, calls and results to a model's chat template.

What a template would drop or refuse is written into the messages' text instead, in the model's own notation. Trial
conversations tell what that is.
"""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from opwright.errors import ModelError
from opwright.models.llm.controls import notations
from opwright.models.llm.controls.dialects import Dialect
from opwright.models.llm.controls.notations import Call
from opwright.models.llm.controls.tools import ID_LENGTH, given_calls
from opwright.models.tokenizers.chat import as_json, encode_chat
from opwright.models.tokenizers.control_text import Spliced, Verbatim
from opwright.models.tokenizers.messages import Messages
from opwright.models.tokenizers.tokenizer import Tokenizer

Message = dict[str, Any]

_TRIAL_QUESTION = {"role": "user", "content": "Hello"}
_TRIAL_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "A"}}, "required": ["a"]}
_TRIAL_TOOL = {
    "type": "function",
    "function": {"name": "trial", "description": "trial_tool", "parameters": _TRIAL_PARAMETERS},
}


class _History(NamedTuple):
    """What a template shows of earlier calls."""

    calls: bool
    results: bool
    #: It takes a call's arguments as JSON text, and not as a dict.
    text_arguments: bool


class Prompter:
    def __init__(self, tokenizer: Tokenizer, dialect: Dialect) -> None:
        self._tokenizer = tokenizer
        self._notation = dialect.notation
        self._template = (tokenizer.chat_template or "") + (tokenizer.tool_template or "")

    def fitted(self, messages: Messages, tools: list[dict[str, Any]]) -> tuple[list[Message], dict[str, Any]]:
        """The messages for the template, and its variables for the tools."""
        found = self._linked([self._tidied(message) for message in messages])
        if any("tool_calls" in message for message in found):
            found = self._with_calls_shown(found)
        if not tools:
            return found, {}
        if self._notation is notations.PHI:
            return _with_tools_field(found, tools), {}
        return (found, {"tools": tools}) if self._shows_tools else (self._with_instructions(found, tools), {})

    def _tidied(self, message: Mapping[str, Any]) -> Message:
        """Clients write the fields that a message lacks as None, but templates ask only whether a field is there."""
        tidy = {key: value for key, value in message.items() if value is not None or key == "content"}
        if not tidy.get("tool_calls", True):
            del tidy["tool_calls"]
        if tidy.get("role") == "developer" and "developer" not in self._template:
            tidy["role"] = "system"
        if reasoning := tidy.get("reasoning_content") or tidy.get("reasoning"):
            tidy["reasoning_content"] = reasoning
            if self._notation is notations.HARMONY and not tidy.get("content"):
                tidy.setdefault("thinking", reasoning)
        return tidy

    def _linked(self, messages: list[Message]) -> list[Message]:
        """Give each call an id, and each result that id and the tool's name. Results with no id come in order."""
        waiting: dict[str, str] = {}
        for place, message in enumerate(messages):
            if "tool_calls" in message:
                calls = given_calls(message["tool_calls"], f"messages[{place}]['tool_calls']")
                named = [(self._id(given or f"call_{place}_{n}"), call) for n, (given, call) in enumerate(calls)]
                message["tool_calls"] = [_call_item(*pair) for pair in named]
                waiting = {call_id: call.name for call_id, call in named}
            elif message.get("role") == "tool" and waiting:
                call_id = self._id(str(message["tool_call_id"])) if "tool_call_id" in message else next(iter(waiting))
                message["tool_call_id"] = call_id
                if call_id in waiting:
                    message.setdefault("name", waiting.pop(call_id))
        return messages

    def _id(self, given: str) -> str:
        if "[TOOL_CALLS]" not in self._template or (len(given) == ID_LENGTH and given.isalnum()):
            return given
        return hashlib.sha256(given.encode(errors="replace")).hexdigest()[:ID_LENGTH]

    def _with_calls_shown(self, messages: list[Message]) -> list[Message]:
        history = self._history
        if self._notation in (notations.LLAMA, notations.HARMONY):
            messages = list(_one_call_each(messages))
        shown: list[Message] = []
        for message in messages:
            if "tool_calls" in message and not history.calls:
                message = self._calls_as_text(message)
            elif "tool_calls" in message and history.text_arguments:
                message = _with_text_arguments(message)
            elif message.get("role") == "tool" and self._notation is notations.PHI:
                message = {"role": "tool_response", "content": _result(message)}
            elif message.get("role") == "tool" and not history.results:
                message = {
                    "role": "user",
                    "content": _joined("<tool_response>\n", _result(message), "\n</tool_response>"),
                }
            elif message.get("role") == "tool" and self._notation not in _TAKE_ANY_RESULT:
                message = {**message, "content": _result(message)}
            if not history.results and shown and shown[-1].get("role") == message.get("role") == "user":
                message = {**message, "content": _joined(shown.pop().get("content"), "\n", message.get("content"))}
            shown.append(message)
        return shown

    def _calls_as_text(self, message: Message) -> Message:
        calls = [Call(**item["function"]) for item in message["tool_calls"]]
        text = Spliced(*self._notation.write(calls, Verbatim))
        rest = {key: value for key, value in message.items() if key != "tool_calls"}
        return {**rest, "content": _joined(message["content"], "\n", text) if message.get("content") else text}

    def _with_instructions(self, messages: list[Message], tools: list[dict[str, Any]]) -> list[Message]:
        listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        example = self._notation.write([Call("tool_name", {"argument_name": "value"})], Verbatim)
        text = Spliced("You can call these tools:\n", listing, "\n\nTo call one, answer like this:\n", *example)
        first = messages[0] if messages else {}
        if first.get("role") == "system":
            return [{**first, "content": _joined(first.get("content"), "\n\n", text)}, *messages[1:]]
        if first.get("role") == "user" and not self._shows_system:
            return [{**first, "content": _joined(text, "\n\n", first.get("content"))}, *messages[1:]]
        return [{"role": "system", "content": text}, *messages]

    def _trial(self, *messages: Message, **variables: Any) -> str:
        try:
            return self._tokenizer.decode(encode_chat(self._tokenizer, messages, variables, parse_special=True))
        except ModelError:
            return ""

    @cached_property
    def _shows_tools(self) -> bool:
        return "tools" in self._template and "trial_tool" in self._trial(_TRIAL_QUESTION, tools=[_TRIAL_TOOL])

    @cached_property
    def _shows_system(self) -> bool:
        return "trial_system" in self._trial({"role": "system", "content": "trial_system"}, _TRIAL_QUESTION)

    @cached_property
    def _history(self) -> _History:
        call_id = "a" * ID_LENGTH
        asking = {
            "role": "assistant",
            "content": None,
            "tool_calls": [_call_item(call_id, Call("trial", {"a": "trial_call"}))],
        }
        result = {"role": "tool", "tool_call_id": call_id, "name": "trial", "content": "trial_result"}
        text = self._trial(_TRIAL_QUESTION, asking, result, tools=[_TRIAL_TOOL])
        if "trial_call" not in text or "'trial_call'" in text:
            other = self._trial(_TRIAL_QUESTION, _with_text_arguments(asking), result, tools=[_TRIAL_TOOL])
            if '"trial_call"' in other:
                return _History(True, "trial_result" in other, True)
        # A template that knows no tools may print any role that it is given, but the model has never seen that one.
        return _History("trial_call" in text, "trial_result" in text and "tool" in self._template, False)


#: Their templates write a result that is not text in a way of their own.
_TAKE_ANY_RESULT = (notations.LLAMA, notations.HARMONY)


def _call_item(call_id: str, call: Call) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": call._asdict()}


def _with_text_arguments(message: Message) -> Message:
    items = [
        {**item, "function": {**item["function"], "arguments": as_json("arguments", item["function"]["arguments"])}}
        for item in message["tool_calls"]
    ]
    return {**message, "tool_calls": items}


def _one_call_each(messages: list[Message]) -> Iterator[Message]:
    """For templates that show a single call in a message. Each call is followed by its result."""
    rest = list(messages)
    while rest:
        message = rest.pop(0)
        first, *later = message.get("tool_calls", [None])
        if not later:
            yield message
            continue
        yield {**message, "tool_calls": [first]}
        for place, following in enumerate(rest):
            if following.get("role") != "tool":
                break
            if following.get("tool_call_id") == first["id"]:
                yield rest.pop(place)
                break
        rest.insert(0, {"role": "assistant", "content": "", "tool_calls": later})


def _with_tools_field(messages: list[Message], tools: list[dict[str, Any]]) -> list[Message]:
    """Phi-4-mini's template takes the tools as a field of the system message."""
    if not messages or messages[0].get("role") != "system":
        messages = [{"role": "system", "content": "You are a helpful assistant with some tools."}, *messages]
    listing = json.dumps([tool["function"] for tool in tools], ensure_ascii=False)
    return [{**messages[0], "tools": listing}, *messages[1:]]


def _result(message: Message) -> Any:
    """As text, or as parts of text."""
    match message.get("content"):
        case str() | [{"type": "text" | "image" | "image_url"}, *_] as content:
            return content
        case None:
            return ""
        case content:
            return as_json("a tool's result", content)


def _joined(*contents: Any) -> str | list[Any]:
    """Each may be text, a list of parts, or None."""
    if all(isinstance(content, str | None) for content in contents):
        return Spliced(*filter(None, contents))
    lists = (
        content if isinstance(content, Sequence) and not isinstance(content, str) else [content] for content in contents
    )
    parts = [part for listed in lists for part in listed if part is not None]
    return [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
