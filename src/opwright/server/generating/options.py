"""From a request's fields to the keywords of `generate`, which checks the values that pass here."""

import re
import sys
from typing import Any

from opwright.models import LanguageModel
from opwright.server.exchange import dumps
from opwright.server.fields import Fields
from opwright.server.limits import Limits
from opwright.server.refusals import invalid, require_at_most, unsupported

Options = dict[str, Any]
MOST_LOGPROBS = 20
#: Stop strings are searched for after every token, between two steps of the whole batch.
MOST_STOPS = 32
MOST_STOP_CHARACTERS = 256
MOST_BIASES = 4096
#: A prompt with more characters than this for each token of the context is refused without being tokenised.
MOST_CHARACTERS_A_TOKEN = 16
_NUMBERS = ("temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
#: Variables that make up the prompt, and are not a template's switches. So are those like `eos_token`.
_RESERVED = ("messages", "tools", "chat_template", "add_generation_prompt", "continue_final_message")


def sampling(body: Fields, *length_keys: str, default_length: int = -1) -> Options:
    """`length_keys` are the route's names for `max_tokens`, of which the first that is given holds. -1 is no limit."""
    options: Options = {key: value for key in _NUMBERS if (value := body.get(key, float)) is not None}
    options.setdefault("temperature", 1.0)
    options["top_k"] = max(body.get("top_k", int, 0), 0)
    if options.get("top_p") == 0:  # the likeliest token alone
        options |= {"top_p": 1.0, "temperature": 0.0}
    seed = body.get("seed", int, -1)
    options["seed"] = None if seed == -1 else seed % (1 << 63) if seed < 0 else seed
    lengths = (body.integer(key, -1, sys.maxsize) for key in length_keys)
    length = next((length for length in lengths if length is not None), default_length)
    options["max_tokens"] = sys.maxsize if length == -1 else length
    options["ignore_eos"] = body.get("ignore_eos", bool, False)
    options["stop"] = _stops(body)
    options["logit_bias"] = body.get("logit_bias", dict, {})
    require_at_most("logit_bias", len(options["logit_bias"]), MOST_BIASES, "tokens")
    return options


def _stops(body: Fields) -> list[str]:
    stops = [body.raw("stop")] if isinstance(body.raw("stop"), str) else body.get("stop", list, [])
    require_at_most("stop", len(stops), MOST_STOPS, "strings")
    for stop in stops:
        if not isinstance(stop, str):
            raise invalid("stop", f"must hold strings, not {stop!r:.60}")
        require_at_most("stop", len(stop), MOST_STOP_CHARACTERS, "characters in a string")
    return list(filter(None, stops))


def shape(body: Fields, form: Fields, limits: Limits) -> Options:
    """What the text must be like. `form` is `response_format`, or the Responses API's `text.format`."""
    given = {key: body.get(key, kind) for key, kind in (("json_schema", dict), ("regex", str), ("grammar", str))}
    options = {key: value for key, value in given.items() if value}
    for key, value in options.items():
        _require_small(key, value, limits)
    kind = form.one_of("type", ("text", "json_object", "json_schema"), "text")
    if kind == "text":
        return options
    if options:
        raise invalid(form.path, f"cannot be given together with {', '.join(options)}")
    holder = form.child("json_schema") if form.raw("json_schema") is not None else form
    schema = holder.required("schema", dict) if kind == "json_schema" else holder.get("schema", dict)
    _require_small(holder.name("schema"), schema, limits)
    return {"json_schema": {"type": "object"} if schema is None else schema}


def tools(body: Fields, limits: Limits) -> Options:
    """A function's fields lie under "function" in a chat completion, and beside "type" in the Responses API."""
    functions = [_function(tool, limits) for tool in body.children("tools", limits.tools)]
    choice = body.raw("tool_choice")
    if isinstance(choice, dict) and choice.get("type", "function") != "function":
        raise unsupported("tool_choice", "it may be auto, none, required or one function")
    return {"tools": functions or None, "tool_choice": choice}


def _function(tool: Fields, limits: Limits) -> dict[str, Any]:
    if tool.get("type", str, "function") != "function":
        raise unsupported(tool.name("type"), "every tool must be a function, which the client runs")
    _require_small(tool.path, tool.values, limits)
    given = _definition(tool)
    function = {
        "name": given.required("name", str),
        "description": given.get("description", str),
        "parameters": given.get("parameters", dict),
    }
    return {"type": "function", "function": function}


def _definition(tool: Fields) -> Fields:
    return tool if tool.raw("function") is None else tool.child("function")


def strictness(body: Fields, options: Options, model: LanguageModel, limits: Limits) -> Options:
    """A call is held to its schema only under a grammar. So a strict tool brings one: any text that opens no call."""
    is_strict = any(_definition(tool).get("strict", bool) for tool in body.children("tools", limits.tools))
    is_shaped = options.keys() & {"json_schema", "regex", "grammar"}
    if not is_strict or is_shaped or options["tool_choice"] not in (None, "auto"):
        return {}
    notation = model._conventions.dialect.notation
    openers = " | ".join(map(dumps, (*notation.openers, *notation.first_openers)))
    calls = f" & ~(/\\s*/ ({openers}) /(?s:.*)/)" if openers else ""
    return {"grammar": f"start: TEXT\nTEXT: /(?s:.*)/{calls}"}


def template_arguments(body: Fields, effort: str | None) -> Options:
    """`effort` is the reasoning's. Templates know it by name, or have a switch."""
    given = body.get("chat_template_kwargs", dict, {})
    for key in given:
        if key in _RESERVED or key.endswith("_token") or not re.fullmatch(r"[A-Za-z]\w*", key):
            raise invalid("chat_template_kwargs", f"must not set {key!r:.60}")
    implied = {} if effort is None else {"reasoning_effort": effort, "enable_thinking": effort != "none"}
    return {"template_args": implied | given}


def _require_small(name: str, value: Any, limits: Limits) -> None:
    require_at_most(name, len(dumps(value)), limits.schema_bytes, "bytes")
