"""The tools that a model may call, and its calls, both in OpenAI's form."""

import json
import re
import secrets
import string
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from opwright.errors import ArgumentError, ArgumentTypeError, require
from opwright.models.llm.controls.lark import Schema
from opwright.models.llm.controls.notations import NAME, Call, Tools
from opwright.models.llm.controls.schemas import is_mistaken, lists_all
from opwright.models.tokenizers.chat import as_json

#: Mistral's templates take only ids of this many letters and digits.
ID_LENGTH = 9
_EXAMPLE = "{'type': 'function', 'function': {'name': ..., 'description': ..., 'parameters': ...}}"


class Toolbox(NamedTuple):
    #: What the model is shown.
    definitions: list[dict[str, Any]]
    #: What it may call, and whether it must.
    callable: Tools
    required: bool

    @staticmethod
    def checked(tools: Any, tool_choice: Any) -> "Toolbox":
        if tools is not None and not isinstance(tools, list | tuple):
            raise ArgumentTypeError(f"tools must be a list, not {tools!r:.80}")
        functions = [
            _function(tool, f"tools[{place}]") for place, tool in enumerate(json.loads(as_json("tools", tools)) or ())
        ]
        schemas: dict[str, Schema] = {}
        for function in functions:
            require(function["name"] not in schemas, f"tools has the name {function['name']!r} twice")
            schemas[function["name"]] = _arguments_schema(function["parameters"])
        definitions = [{"type": "function", "function": function} for function in functions]
        match tool_choice:
            case None | "auto":
                return Toolbox(definitions, schemas, False)
            case "none":
                return Toolbox(definitions, {}, False)
            case "required":
                require(schemas, "tool_choice is 'required', but there are no tools")
                return Toolbox(definitions, schemas, True)
            case str(name) | {"function": {"name": str(name)}} | {"name": str(name)}:
                known = ", ".join(map(repr, ["auto", "none", "required", *schemas]))
                require(name in schemas, f"tool_choice names {name!r:.80}, which is not one of {known:.200}")
                return Toolbox(definitions, {name: schemas[name]}, True)
        raise ArgumentTypeError(f"tool_choice must be 'auto', 'none', 'required' or a tool, not {tool_choice!r:.80}")


def _function(tool: Any, name: str) -> dict[str, Any]:
    """With a description and parameters, which some templates cannot do without."""
    match tool:
        case {"type": kind} if kind != "function":
            raise ArgumentError(f"{name} has the type {kind!r:.40}, and only 'function' is supported")
        case {"function": {"name": str()} as given} | ({"name": str()} as given):
            function = {key: value for key, value in given.items() if key != "type" and value is not None}
        case _:
            raise ArgumentTypeError(f"{name} must be like {_EXAMPLE}, not {tool!r:.80}")
    require(
        re.fullmatch(NAME, function["name"]),
        f"{name} has the name {function['name']!r:.80}, which may have only letters, digits and _ . / : -",
    )
    for key in ("input_schema", "inputSchema"):  # Anthropic's and MCP's
        require(
            key not in function or "parameters" in function, f"{name} has {key!r}, which must be named 'parameters'"
        )
    function.setdefault("description", "")
    parameters = function["parameters"] = function.get("parameters") or {"type": "object", "properties": {}}
    require(
        isinstance(parameters, dict) and parameters.get("type", "object") == "object" and not is_mistaken(parameters),
        f"the parameters of {name} must be the JSON schema of an object, not {parameters!r:.80}",
    )
    return function


def _arguments_schema(parameters: Schema) -> Schema:
    """A function takes only the arguments that it lists, unless it says otherwise."""
    return {"type": "object", **({"additionalProperties": False} if lists_all(parameters) else {}), **parameters}


def new_call(call: Call) -> dict[str, Any]:
    return {
        "id": "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(ID_LENGTH)),
        "type": "function",
        "function": {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)},
    }


def given_calls(calls: Any, name: str) -> list[tuple[str | None, Call]]:
    """The id and the call of each item in a message's `tool_calls`. Arguments may be a dict, or that as JSON."""
    if not isinstance(calls, Sequence) or isinstance(calls, str):
        raise ArgumentTypeError(f"{name} must be a list, not {calls!r:.80}")
    found = []
    for place, call in enumerate(calls):
        match call:
            case {"function": {"name": str(tool)} as function} | ({"name": str(tool)} as function):
                arguments = _given_arguments(function.get("arguments") or {}, f"{name}[{place}]")
                found.append((None if call.get("id") is None else str(call["id"]), Call(tool, arguments)))
            case _:
                raise ArgumentTypeError(f"{name}[{place}] must have a 'function' with a 'name', and is {call!r:.80}")
    return found


def _given_arguments(arguments: Any, name: str) -> dict[str, Any]:
    text = arguments if isinstance(arguments, str) else as_json(name, arguments)
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = None
    require(isinstance(value, Mapping), f"the arguments of {name} must be a JSON object, not {arguments!r:.80}")
    return dict(value)
