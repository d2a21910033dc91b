"""Log probabilities, in the form of a chat and in the older one of a completion."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from opwright.models import LanguageModel
from opwright.models.llm.sampling import Logprob

#: OpenAI's value for a token with no chance. JSON has no infinity.
_IMPOSSIBLE = -9999.0
#: A prompt's logits may take a gigabyte, so one prompt is scored at a time.
_scoring = threading.Lock()


def chat_entry(model: LanguageModel, logprob: Logprob) -> dict[str, Any]:
    def entry(token: int, value: float) -> dict[str, Any]:
        data = _bytes(model, token)
        return {"token": _spelled(data), "logprob": _finite(value), "bytes": list(data)}

    return entry(logprob.token, logprob.logprob) | {"top_logprobs": [entry(*pair) for pair in logprob.top.items()]}


class Columns:
    """A completion has a list for each property of its tokens. The offsets run on from one `take` to the next."""

    def __init__(self, model: LanguageModel) -> None:
        self._model = model
        self._offset = 0
        self._rows: list[tuple[str, float | None, dict[str, float] | None, int]] = []

    def add(self, token: int, logprob: Logprob | None) -> None:
        """The first token of a prompt has no log probability."""
        data = _bytes(self._model, token)
        if logprob is None:
            self._rows.append((_spelled(data), None, None, self._offset))
        else:
            likeliest = {**logprob.top, token: logprob.logprob}
            top = {_spelled(_bytes(self._model, other)): _finite(value) for other, value in likeliest.items()}
            self._rows.append((_spelled(data), _finite(logprob.logprob), top, self._offset))
        self._offset += sum(byte & 0xC0 != 0x80 for byte in data)  # the characters that begin in it

    def copy(self) -> "Columns":
        other = Columns(self._model)
        other._offset = self._offset
        other._rows = self._rows.copy()
        return other

    def take(self) -> dict[str, list[Any]]:
        rows = self._rows
        self._rows = []
        names = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        return {name: [row[place] for row in rows] for place, name in enumerate(names)}


def score(model: LanguageModel, tokens: Sequence[int], alternatives: int) -> list[Logprob]:
    """Those of a prompt's tokens after the first."""
    found = []
    with _scoring:
        for token, logits in zip(tokens[1:], model.logits(tokens)):
            row = logits - logits.max()
            row -= np.log(np.exp(row).sum())
            likeliest = np.argpartition(row, -alternatives)[len(row) - alternatives :]
            top = {int(other): float(row[other]) for other in sorted(likeliest, key=lambda other: -row[other])}
            found.append(Logprob(token, float(row[token]), top))
    return found


def _bytes(model: LanguageModel, token: int) -> bytes:
    """A model may have more logits than its vocabulary has tokens."""
    tokenizer = model._checkpoint.tokenizer
    return tokenizer.piece(token) if token < tokenizer.size else b""


def _spelled(data: bytes) -> str:
    """A part of a character is written as escapes, so that different tokens stay different."""
    return data.decode(errors="backslashreplace")


def _finite(value: float) -> float:
    return value if value > _IMPOSSIBLE else _IMPOSSIBLE
