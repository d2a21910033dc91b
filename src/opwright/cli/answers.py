"""Prints a language model's answers: text and tool calls to standard output, and all else to standard error."""

import json
import math
import sys
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Any, NamedTuple

from opwright import models
from opwright.models.llm.controls.readers import Piece


class Printer(NamedTuple):
    model: models.LanguageModel
    as_json: bool

    def show(self, answer: models.Generation, stopped: Callable[[], bool] = bool, open_ended: bool = False) -> None:
        pieces = _pieces(answer, stopped)
        if self.as_json:
            text = "".join(piece.text for piece in pieces if piece.kind == "text")
            print(json.dumps(self._whole(answer, text)), flush=True)
        else:
            has_text = False
            for kind, run in groupby(pieces, lambda piece: piece.kind):
                has_text |= kind == "text"
                stream = sys.stdout if kind == "text" else sys.stderr
                for piece in run:
                    print(piece.text, end="", file=stream, flush=True)
                print(file=stream, flush=True)
            if answer.tool_calls or not has_text:
                print("\n".join(map(json.dumps, answer.tool_calls)), flush=True)
        if answer.finish_reason == "length":
            self._say_why_cut(answer, open_ended)
        print(f"{self.model.device} ({self.model.device.description}): {self._counts(answer)}", file=sys.stderr)

    def _whole(self, answer: models.Generation, text: str) -> dict[str, Any]:
        def entry(token: int, logprob: float) -> dict[str, Any]:
            text = self.model.detokenize([token], special=True)
            return {"token": token, "text": text, "logprob": logprob if math.isfinite(logprob) else None}

        logprobs = [
            entry(each.token, each.logprob) | {"top": [entry(*pair) for pair in each.top.items()]}
            for each in answer.logprobs
        ]
        names = ("reasoning", "tool_calls", "finish_reason", "prompt_tokens", "tokens")
        return {"text": text, **{name: getattr(answer, name) for name in names}, "logprobs": logprobs}

    def _say_why_cut(self, answer: models.Generation, open_ended: bool) -> None:
        count = len(answer.tokens)
        context = self.model.context_length
        if answer.prompt_tokens + count == context:
            print(f"opwright: the answer was cut: the context of {context} tokens is full", file=sys.stderr)
        elif not open_ended:
            print(f"opwright: the answer was cut at {count} tokens; raise --max-tokens for more", file=sys.stderr)

    def _counts(self, answer: models.Generation) -> str:
        cached = f" ({answer.cached_tokens} cached)" if answer.cached_tokens else ""
        report = f"{answer.prompt_tokens} prompt tokens{cached}, {len(answer.tokens)} new"
        if answer.decoded_tokens:
            rate = answer.decoded_tokens / answer.decode_seconds
            report += f", {rate:.1f} tokens/s, {rate * self.model.bytes_per_token / 1e9:.1f} GB/s"
        return report


def _pieces(answer: models.Generation, stopped: Callable[[], bool]) -> Iterator[Piece]:
    for piece in answer.pieces():
        yield piece
        if stopped():
            break
