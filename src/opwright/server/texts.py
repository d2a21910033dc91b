"""Checks the texts that an encoder is given."""

from typing import Any

from opwright.server.limits import Limits
from opwright.server.refusals import invalid, require_at_most

#: A text is tokenised whole, even if most of it is then cut.
MOST_CHARACTERS = 1 << 18


def checked_texts(name: str, given: Any, limits: Limits) -> list[str]:
    if not isinstance(given, list) or not given:
        raise invalid(name, "must have at least one text")
    require_at_most(name, len(given), limits.texts, "texts")
    return [checked_text(f"{name}[{place}]", text) for place, text in enumerate(given)]


def checked_text(name: str, text: Any) -> str:
    if not isinstance(text, str):
        raise invalid(name, f"must be a string, not {text!r:.60}")
    require_at_most(name, len(text), MOST_CHARACTERS, "characters")
    return text
