"""The ways in which models write tool calls. A notation reads them, writes them, and gives the grammar of one."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from opwright.models.llm.controls.lark import Lark, Schema
from opwright.models.llm.controls.scanner import DECODER, Scanner

#: Each tool's name, and the schema of its arguments.
Tools = Mapping[str, Schema]
NAME = r"[\w./:-]+"


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Notation:
    """Calls are written as `opening`, then for each its `head`, its arguments and `tail`, and then `closing`."""

    opening: str = ""
    #: NAME stands for the tool's name.
    head: str
    tail: str = ""
    between: str = ""
    closing: str = ""
    #: Reads the calls that an opener begins, the opener included.
    parse: Callable[[Scanner, Tools], Iterator[Call]]
    #: Any of these begins calls. The second kind does so only where no text has come before it.
    openers: tuple[str, ...]
    first_openers: tuple[str, ...] = ()
    #: Where calls may be complete. Without one they last until the answer ends.
    closer: str = ""
    #: Tags that only `parse` knows.
    more_tags: tuple[str, ...] = ()
    #: The grammar of arguments that are not JSON, or None for a schema that it cannot express.
    arguments: Callable[[Lark, Schema], str | None] | None = None
    #: What serves for such a schema, if JSON cannot just take the arguments' place.
    substitute: "Notation | None" = None

    @property
    def spelling(self) -> str:
        """All its fixed text, in which to look for tags."""
        return " ".join([self.opening, self.head, self.tail, self.closing, *self.openers, *self.more_tags])

    def read(self, text: str, tools: Tools) -> tuple[list[Call], str] | None:
        """The calls that begin the text, and the rest of it. None if they are malformed."""
        scanner = Scanner(text)
        with suppress(ValueError, RecursionError):
            calls = list(self.parse(scanner, tools))
            json.dumps(calls, ensure_ascii=False).encode()  # half of a surrogate pair is no text
            if calls and all(call.name in tools for call in calls):
                return calls, text[scanner.position :]
        return None

    def write(self, calls: Sequence[Call], fixed: Callable[[str], str]) -> list[str]:
        """The text of calls, in pieces. The notation's own pieces pass through `fixed`."""
        if self.substitute:
            return self.substitute.write(calls, fixed)
        before, after = self.head.split("NAME")
        pieces = [fixed(self.opening)]
        for number, call in enumerate(calls):
            arguments = json.dumps(call.arguments, ensure_ascii=False)
            pieces += [fixed(self.between if number else ""), fixed(before), call.name, fixed(after)]
            pieces += [arguments, fixed(self.tail)]
        return [*pieces, fixed(self.closing)]

    def grammar(self, lark: Lark, name: str, schema: Schema) -> str:
        """One call of a tool."""
        arguments = self.arguments and self.arguments(lark, schema)
        if arguments is None and self.substitute:
            return self.substitute.grammar(lark, name, schema)
        before = lark.literal(self.opening + self.head.replace("NAME", name))
        after = lark.literal(self.tail + self.closing)
        return lark.rule(f"{before} {lark.json(schema) if arguments is None else arguments} {after}")


def call_of(name: Any, arguments: Any) -> Call:
    if isinstance(arguments, str):
        arguments = DECODER.decode(arguments or "{}")
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise ValueError("a call has a name, and an object of arguments")
    return Call(name, arguments)


def json_calls(scanner: Scanner) -> Iterator[Call]:
    """An object with a name and arguments, or a list of them."""
    value = scanner.json()
    for item in value if isinstance(value, list) else [value]:
        match item:
            case {"function": dict(function)} | dict(function):
                arguments = function.get("arguments", function.get("parameters"))
                if arguments is None and function.keys() <= {"name", "arguments", "parameters", "id", "type"}:
                    arguments = {}
                yield call_of(function.get("name"), arguments)
            case _:
                raise ValueError("a call is an object")


def _hermes(scanner: Scanner, tools: Tools) -> Iterator[Call]:
    scanner.expect("<tool_call>")
    yield from json_calls(scanner)
    scanner.close("</tool_call>")


def _listed(scanner: Scanner, tools: Tools) -> Iterator[Call]:
    scanner.expect("<|tool_call|>", "<tool_call>", "functools")
    yield from json_calls(scanner)
    scanner.take("<|/tool_call|>", "</tool_call>")


def _llama(scanner: Scanner, tools: Tools) -> Iterator[Call]:
    scanner.take("<|python_tag|>")
    yield from json_calls(scanner)
    scanner.take(";")


def _mistral(scanner: Scanner, tools: Tools) -> Iterator[Call]:
    scanner.expect("[TOOL_CALLS]")
    if scanner.sees("[", "{"):
        yield from json_calls(scanner)
        return
    name = scanner.match(NAME)
    if scanner.take("[CALL_ID]"):
        scanner.match(r"\w*")
    scanner.take("[ARGS]")
    yield call_of(name, scanner.json())


def _deepseek_tag(words: str) -> str:
    return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"


_CALLS_BEGIN, _CALL_BEGIN, _SEPARATOR, _CALL_END, _CALLS_END = map(
    _deepseek_tag, ("tool calls begin", "tool call begin", "tool sep", "tool call end", "tool calls end")
)


def _deepseek(scanner: Scanner, tools: Tools) -> Iterator[Call]:
    scanner.expect(_CALLS_BEGIN)
    while scanner.take(_CALL_BEGIN):
        name = scanner.until(_SEPARATOR).strip()
        if not scanner.sees("{"):
            name = scanner.match(NAME)  # before V3.1, the call's type came first
        scanner.take("```json")
        yield call_of(name, scanner.json())
        scanner.take("```")
        scanner.close(_CALL_END)
    scanner.close(_CALLS_END)


def _harmony(scanner: Scanner, tools: Tools) -> Iterator[Call]:
    recipient = re.search(rf"to=({NAME})", scanner.until("<|message|>"))
    yield call_of(recipient and recipient[1].removeprefix("functions."), scanner.json())


_OBJECT_HEAD = '{"name": "NAME", "arguments": '

#: Qwen 2.5 and 3, SmolLM3, Granite 4, and any model that has no notation of its own.
HERMES = Notation(
    head="<tool_call>\n" + _OBJECT_HEAD,
    tail="}\n</tool_call>",
    between="\n",
    parse=_hermes,
    openers=("<tool_call>",),
    closer="</tool_call>",
)
GRANITE = Notation(
    opening="<|tool_call|>[",
    head=_OBJECT_HEAD,
    tail="}",
    between=", ",
    closing="]",
    parse=_listed,
    openers=("<|tool_call|>", "<tool_call>"),
)
PHI = Notation(
    opening="<|tool_call|>[",
    head=_OBJECT_HEAD,
    tail="}",
    between=", ",
    closing="]<|/tool_call|>",
    parse=_listed,
    openers=("<|tool_call|>",),
    first_openers=("functools",),
)
LLAMA = Notation(
    head='{"name": "NAME", "parameters": ',
    tail="}",
    between="; ",
    parse=_llama,
    openers=("<|python_tag|>",),
    first_openers=("{",),
)
#: Mixtral, and Mistral up to Small 3.1.
MISTRAL_LIST = Notation(
    opening="[TOOL_CALLS][",
    head=_OBJECT_HEAD,
    tail="}",
    between=", ",
    closing="]",
    parse=_mistral,
    openers=("[TOOL_CALLS]",),
)
MISTRAL = Notation(head="[TOOL_CALLS]NAME[ARGS]", parse=_mistral, openers=("[TOOL_CALLS]",), more_tags=("[CALL_ID]",))
DEEPSEEK_V3 = Notation(
    opening=_CALLS_BEGIN,
    head=f"{_CALL_BEGIN}function{_SEPARATOR}NAME\n```json\n",
    tail=f"\n```{_CALL_END}",
    between="\n",
    closing=_CALLS_END,
    parse=_deepseek,
    openers=(_CALLS_BEGIN,),
    closer=_CALLS_END,
)
DEEPSEEK = Notation(
    opening=_CALLS_BEGIN,
    head=f"{_CALL_BEGIN}NAME{_SEPARATOR}",
    tail=_CALL_END,
    closing=_CALLS_END,
    parse=_deepseek,
    openers=(_CALLS_BEGIN,),
    closer=_CALLS_END,
)
#: gpt-oss. A message's header says that it is a call, so there is no opener.
HARMONY = Notation(
    head="<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>", parse=_harmony, openers=()
)
