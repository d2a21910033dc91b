"""Keeps a caller's text from becoming control tokens as it passes through a chat template.

A template may trim, split, join or quote its input, so its output does not show who wrote what. It therefore runs a
second time on masked input, where the punctuation that control tokens are spelled with is swapped for stand-ins. Any
control token in that output is the template's own, however the caller's text was cut up or put together.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import count
from typing import Any

from opwright.models.tokenizers.tokenizer import Tokenizer

#: Many vocabularies do not flag such tokens as special, though they delimit turns.
_CONTROL_FORM = re.compile(r"<[|\uff5c].*[|\uff5c]>")
_TAG_FORM = re.compile(r"<.+>|\[.+\]")
#: Quotes and backslashes stay unmasked, so that JSON still escapes them.
_PUNCTUATION = re.compile(r"""[^\w\s"'\\]""")
#: Rare ideographs, which are printable and have no case, so that `repr` and `upper` leave them alone.
_FIRST_STAND_IN = 0x20000


class Verbatim(str):
    """Text in which the caller wants control tokens to be parsed."""


class Spliced(str):
    """Text that remembers its pieces, so that only those that are `Verbatim` make control tokens."""

    pieces: tuple[str, ...]

    def __new__(cls, *pieces: str) -> "Spliced":
        text = super().__new__(cls, "".join(pieces))
        text.pieces = pieces
        return text


class Mask:
    def __init__(self, tokenizer: Tokenizer, template: str, in_use: str) -> None:
        """No stand-in will be a character of the template or of `in_use`."""
        self._tokenizer = tokenizer
        structural = {*tokenizer.control_ids, *tokenizer.end_ids, tokenizer.bos_id}
        added = {text: number for text, number in tokenizer.added.items() if text.strip()}
        control = {text for text, number in added.items() if number in structural or _CONTROL_FORM.fullmatch(text)}
        tags = {
            text for text in added if text in tokenizer.chat_markers or (_TAG_FORM.fullmatch(text) and text in template)
        }
        #: Such as <think> and <tool_call>. A model writes them in its answers, and they show in its text.
        self._tags = sorted(tags - control)
        self._guarded = {text: added[text] for text in sorted(control | tags, key=lambda text: (-len(text), text))}
        #: These have no punctuation, so their first character is masked where they occur whole.
        self._words = [text for text in self._guarded if not _PUNCTUATION.search(text)]
        punctuation = set(_PUNCTUATION.findall("".join(self._guarded)))
        characters = sorted(punctuation | {word[0] for word in self._words})
        self._stand_in = dict(zip(characters, _unused_characters(set(template + in_use + "".join(self._guarded)))))
        self._table = {ord(character): self._stand_in[character] for character in punctuation}
        self.originals = {stand_in: character for character, stand_in in self._stand_in.items()}

    def apply(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        masked = {name: self._masked(value) for name, value in variables.items() if name != "messages"}
        return masked | {"messages": [self._masked_message(message) for message in variables["messages"]]}

    def encode(self, text: str, masked: str) -> list[int]:
        """The ids of a template's output, given also its output for the masked variables."""
        pattern = "|".join(map(re.escape, self._guarded)) or "(?!)"
        pieces = re.split(f"({pattern})", masked)  # the template's control tokens are at the odd places
        written = Counter(self._guarded[piece] for piece in pieces[1::2])
        guarded_ids = set(self._guarded.values())
        ids = self._tokenizer.split(text)
        if Counter(number for number in ids if number in guarded_ids) <= written:
            return ids
        parts = [self._guarded[piece] if place % 2 else self.unmasked(piece) for place, piece in enumerate(pieces)]
        return self._tokenizer.split_parts(parts, self._guarded)

    def unmasked(self, text: str) -> str:
        return text.translate(str.maketrans(self.originals))

    def _masked_message(self, message: Mapping[str, Any]) -> dict[str, Any]:
        masked: dict[str, Any] = self._masked(message)
        if message.get("role") in ("system", "user", "assistant", "tool"):
            masked["role"] = message["role"]  # it may be a token itself
        if message.get("role") == "assistant" and isinstance(masked.get("content"), str):
            for tag in self._tags:
                masked["content"] = masked["content"].replace(self._masked(tag), tag)
        return masked

    def _masked(self, value: Any) -> Any:
        if isinstance(value, Spliced):
            return "".join(map(self._masked, value.pieces))
        if isinstance(value, str) and not isinstance(value, Verbatim):
            for word in self._words:
                value = value.replace(word, self._stand_in[word[0]] + word[1:])
            return value.translate(self._table)
        if isinstance(value, Mapping):
            return {self._masked(key): self._masked(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._masked(item) for item in value]
        return value


def _unused_characters(used: set[str]) -> Iterator[str]:
    return (character for character in map(chr, count(_FIRST_STAND_IN)) if character not in used)
