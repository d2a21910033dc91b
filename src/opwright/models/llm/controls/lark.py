"""Writes grammars in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Mapping
from typing import Any

Schema = Mapping[str, Any]

#: JSON on one line. With free white space, a weak model can write nothing else until its tokens run out.
JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_ANY_TEXT = "/(?s:.*)/"


class Lark:
    """Each method gives an expression, and adds the rules that it needs."""

    def __init__(self, tokens: Mapping[str, int]) -> None:
        """`tokens` are the tags that the model has a token for. No pattern of text matches such a token."""
        self._tokens = tokens
        self._rules: list[str] = []

    def rule(self, body: str, options: str = "") -> str:
        name = f"rule{len(self._rules)}"
        self._rules.append(f"{name}{options}: {body}")
        return name

    def literal(self, text: str) -> str:
        """Text in which tags become their tokens.

        It is cut where JSON is. The lexer is greedy, so a longer piece would shut out JSON that begins as it does.
        """
        pattern = "|".join([*map(re.escape, sorted(self._tokens, key=len, reverse=True)), r'"[^"]*"', "[{:,] ?"])
        pieces = filter(None, re.split(f"({pattern})", text))
        return " ".join(f"<[{self._tokens[piece]}]>" if piece in self._tokens else quoted(piece) for piece in pieces)

    def text_until(self, closer: str) -> str:
        """Any text that does not spell the closer, and then the closer."""
        if closer not in self._tokens:
            return self.rule(_ANY_TEXT, f"[suffix={quoted(closer)}]")
        name = f"TEXT{len(self._rules)}"
        self._rules.append(f"{name}: {_ANY_TEXT} & ~({_ANY_TEXT} {quoted(closer)} {_ANY_TEXT})")
        return f"{name} {self.literal(closer)}"

    def json(self, schema: Schema, root: Schema | None = None) -> str:
        """`root` is the schema that this one is a part of, whose definitions it may name."""
        definitions = {key: root[key] for key in ("$defs", "definitions") if root and key in root}
        return self.rule("%json " + json.dumps({**definitions, **schema, "x-guidance": JSON_STYLE}))

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
