"""The flags that control a generation: sampling, stop strings, grammars and tools."""

import json
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from typing import Any

from opwright.cli.prompt import read_prompt
from opwright.errors import ArgumentError

_AS_GIVEN = (
    *("temperature", "top_k", "top_p", "min_p", "seed", "repetition_penalty", "presence_penalty"),
    *("frequency_penalty", "logprobs", "stop", "regex", "tool_choice"),
)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "\\": "\\"}


def add_control_options(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("sampling").add_argument
    add("--temperature", type=float, default=0.0, help="0, the default, takes the likeliest token")
    add("--top-k", type=int, default=0, help="sample from the K likeliest tokens (default: all)")
    add("--top-p", type=float, default=1.0, help="sample from the likeliest tokens with this much probability")
    add("--min-p", type=float, default=0.0, help="sample from tokens with this share of the likeliest's probability")
    add("--seed", type=int, help="makes sampling repeatable")
    add("--repetition-penalty", type=float, default=1.0, metavar="X", help="above 1, such as 1.1, discourages repeats")
    add("--presence-penalty", type=float, default=0.0, metavar="X", help="is taken off a token that was generated")
    add("--frequency-penalty", type=float, default=0.0, metavar="X", help="the same, for each time that it was")
    add("--logit-bias", type=_bias, action="append", metavar="ID=X", help="add X to a token's logit; may be repeated")
    add("--logprobs", type=int, metavar="N", help="give log probabilities, with N alternatives; implies --json")
    add = parser.add_argument_group("the answer's form").add_argument
    add(
        "--stop", type=_unescaped, action="append", metavar="TEXT", help=r"end before this, such as \n; may be repeated"
    )
    add("--json-schema", metavar="JSON", help="answer with JSON that fits this schema, or the one in this file")
    add("--regex", help="answer with text that matches")
    add("--grammar", help="answer by this grammar in Lark or GBNF, or by the one in this file")
    add("--tools", metavar="JSON", help="a list of tools in OpenAI's form, or a file with one")
    add("--tool-choice", metavar="CHOICE", help="auto (the default), none, required or a tool's name")


def control_options(args: Namespace) -> dict[str, Any]:
    """As arguments of `generate`."""
    is_path = args.grammar is not None and not re.search(r"::=|\bstart\s*:", args.grammar)
    return {name: getattr(args, name) for name in _AS_GIVEN} | {
        "logit_bias": dict(args.logit_bias or ()),
        "json_schema": _json("--json-schema", args.json_schema),
        "grammar": read_prompt(args.grammar, "grammar") if is_path else args.grammar,
        "tools": _json("--tools", args.tools),
    }


def _json(flag: str, given: str | None) -> Any:
    if given is None:
        return None
    try:
        value = json.loads(given if given.lstrip().startswith(("{", "[")) else read_prompt(given, f"value of {flag}"))
    except (json.JSONDecodeError, RecursionError) as error:
        raise ArgumentError(f"{flag} {given!r:.80} is not JSON: {error}") from None
    if value is None:
        raise ArgumentError(f"{flag} {given!r:.80} holds only null")
    return value


def _bias(text: str) -> tuple[int, float]:
    token, _, bias = text.partition("=")
    try:
        return int(token), float(bias)
    except ValueError:
        raise ArgumentTypeError(f"{text!r:.80} is not a token id and a number, such as 504=-100") from None


def _unescaped(text: str) -> str:
    return re.sub(r"\\([nrt\\])", lambda found: _ESCAPES[found[1]], text)
