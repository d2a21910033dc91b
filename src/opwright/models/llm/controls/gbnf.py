"""Translates llama.cpp's GBNF into llguidance's Lark. A fault in the grammar is a `ValueError`.

GBNF has no lexer, but llguidance has a greedy one, which never ends `word` in `word "ing"` if they are two terminals.
So a grammar without recursion becomes a single terminal, and in any other each terminal is one character.
llguidance's own converter does neither.
"""

import re
from collections.abc import Iterator, Mapping
from itertools import pairwise

from opwright.models.llm.controls.lark import quoted

_NAME = r"[\w-]+"
_SKIPPED = r"(?:\s|#[^\r\n]*+)*+"
_TOKEN = re.compile(
    rf'({_NAME}|::=|"(?:\\.|[^"\\])*+"|\[(?:\\.|[^\]\\])*+\]|\{{\s*\d+\s*(?:,\s*\d*\s*)?\}}|[()|*+?.]){_SKIPPED}'
)
_CHARACTER = r"\\x[\da-fA-F]{2}|\\u[\da-fA-F]{4}|\\U00[\da-fA-F]{6}|\\.|[^\\]"
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", **{character: character for character in '\\"[]-'}}


def is_gbnf(grammar: str) -> bool:
    return re.match(rf"{_SKIPPED}{_NAME}\s*::=", grammar) is not None


def lark_of(grammar: str) -> str:
    rules = _rules(list(_tokens(grammar)))
    uses = {name: {token for token in body if re.fullmatch(_NAME, token)} for name, body in rules.items()}
    if missing := {"root"}.union(*uses.values()) - rules.keys():
        raise ValueError(f"there is no rule {min(missing)!r}")
    regular: set[str] = set()
    while more := {name for name in rules.keys() - regular if uses[name] <= regular}:
        regular |= more
    terminals = regular if "root" in regular else set()
    names = {name: f"{'RULE' if name in terminals else 'rule'}{number}" for number, name in enumerate(rules)}
    lines = [f"{names[name]}: {_expression(name, body, names)}" for name, body in rules.items()]
    return "\n".join([f"start: {names['root']}", *lines])


def _tokens(grammar: str) -> Iterator[str]:
    rest = re.sub(rf"\A{_SKIPPED}", "", grammar)
    position = 0
    while position < len(rest):
        found = _TOKEN.match(rest, position)
        if found is None:
            raise ValueError(f"cannot read {rest[position:]!r:.40}")
        yield found[1]
        position = found.end()


def _rules(tokens: list[str]) -> dict[str, list[str]]:
    starts = [place for place, token in enumerate(tokens[1:]) if token == "::="]
    return {tokens[start]: tokens[start + 2 : end] for start, end in pairwise([*starts, len(tokens)])}


def _expression(rule: str, body: list[str], names: Mapping[str, str]) -> str:
    #: For each parenthesis that is open: its alternatives, and for each of those its items.
    groups: list[list[list[str]]] = [[[]]]
    for token in body:
        items = groups[-1][-1]
        if token == "(":
            groups.append([[]])
        elif token == "|":
            groups[-1].append([])
        elif token == ")" and len(groups) > 1:
            closed = _alternatives(groups.pop())
            groups[-1][-1].append(f"({closed})")
        elif token[0] in "*+?{" and items:
            items[-1] = _repeated(items[-1], "".join(token.split()))
        elif token[0] in '"[.' or re.fullmatch(_NAME, token):
            items.append(_item(token, names))
        else:
            raise ValueError(f"the rule {rule!r} has a stray {token!r}")
    if len(groups) > 1:
        raise ValueError(f"the rule {rule!r} lacks a ')'")
    return _alternatives(groups[0])


def _alternatives(group: list[list[str]]) -> str:
    return " | ".join(" ".join(items) or '""' for items in group)


def _repeated(item: str, count: str) -> str:
    count = re.sub(r"\{(\d+)\}", r"{\1,\1}", count)
    return '""' if count == "{0,0}" else f"({item}{count})"


def _item(token: str, names: Mapping[str, str]) -> str:
    if token == ".":
        return "/(?s:.)/"
    if token[0] == '"':
        characters = [quoted(_character(spelling)) for spelling in re.findall(_CHARACTER, token[1:-1])]
        return f"({_alternatives([characters])})"
    if token[0] == "[":
        spans = re.findall(f"({_CHARACTER})(?:-({_CHARACTER}))?", token[1:-1].removeprefix("^"))
        ranges = ("-".join(rf"\x{{{ord(_character(end)):x}}}" for end in span if end) for span in spans)
        return f"/[{'^' * token.startswith('[^')}{''.join(ranges)}]/"
    return names[token]


def _character(spelling: str) -> str:
    if len(spelling) > 2:
        return chr(int(spelling[2:], 16))
    if len(spelling) == 2 and spelling[1] not in _ESCAPES:
        raise ValueError(f"{spelling} is not an escape")
    return _ESCAPES[spelling[1]] if len(spelling) == 2 else spelling
