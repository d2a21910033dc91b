"""The calls of Gemma 4: like JSON, but keys are bare, and a token quotes strings, in which nothing is escaped.

<|tool_call>call:weather{city:<|"|>Paris<|"|>,days:3}<tool_call|>
"""

from collections.abc import Iterator
from typing import Any

from opwright.models.llm.controls import schemas
from opwright.models.llm.controls.lark import Lark, Schema, quoted
from opwright.models.llm.controls.notations import NAME, Call, Notation, Tools, call_of
from opwright.models.llm.controls.scanner import Scanner

_QUOTE = '<|"|>'


def _parse(scanner: Scanner, tools: Tools) -> Iterator[Call]:
    scanner.expect("<|tool_call>")
    scanner.expect("call:")
    yield call_of(scanner.match(NAME), _value(scanner))
    scanner.close("<tool_call|>")


def _value(scanner: Scanner) -> Any:
    """Any part may be plain JSON too."""
    if scanner.take(_QUOTE):
        return scanner.until(_QUOTE)
    if scanner.take("{"):
        return {_key(scanner): _value(scanner) for _ in _items(scanner, "}")}
    if scanner.take("["):
        return [_value(scanner) for _ in _items(scanner, "]")]
    return None if scanner.take("None") else scanner.json()


def _key(scanner: Scanner) -> str:
    key: str = _value(scanner) if scanner.sees(_QUOTE, '"') else scanner.match(r"[^:{}\[\],]+").strip()
    scanner.expect(":")
    return key


def _items(scanner: Scanner, closer: str) -> Iterator[None]:
    while not scanner.take(closer):
        yield
        if not scanner.sees(closer):
            scanner.expect(",")


def _grammar(lark: Lark, schema: Any, root: Schema | None = None) -> str:
    """A value with limits, such as a pattern or a length, is written as JSON, where they can be enforced."""
    root = root or schema
    quote = lark.literal(_QUOTE)
    if schemas.is_plain(schema, "string"):
        return lark.rule(f"{quote} {lark.text_until(_QUOTE)}")
    if choices := schemas.choices(schema):
        return lark.rule(f"{quote} ({' | '.join(map(quoted, choices))}) {quote}")
    if schemas.is_plain(schema, "array", "items") and isinstance(schema.get("items"), dict):
        item = _grammar(lark, schema["items"], root)
        return lark.rule(f'"[" ({item} ("," {item})*)? "]"')
    fields = schemas.fields(schema)
    return lark.json(schema, root) if fields is None else _object(lark, fields, root)


def _object(lark: Lark, fields: list[tuple[str, Schema, bool]], root: Schema) -> str:
    """It is built from the last field back: `rest` has a comma before each field, and `whole` none before its first."""
    whole = rest = ""
    for name, part, required in sorted(fields, key=lambda field: field[0].lower(), reverse=True):
        field = f"{quoted(name + ':')} {_grammar(lark, part, root)}"
        if required:
            whole = lark.rule(f"{field} {rest}")
        else:
            whole = lark.rule(f"{field} {rest} | {whole}" if whole else f"({field})?")
        rest = lark.rule(f'"," {field} {rest}' if required else f'("," {field})? {rest}')
    return lark.rule(f'"{{" {whole} "}}"')


GEMMA = Notation(
    head="<|tool_call>call:NAME",
    tail="<tool_call|>",
    parse=_parse,
    openers=("<|tool_call>",),
    closer="<tool_call|>",
    more_tags=(_QUOTE,),
    arguments=_grammar,
)
