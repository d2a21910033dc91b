"""Constrained decoding: a schema, a regular expression or a grammar becomes a mask of tokens at each step."""

import json
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from typing import Any

import llguidance
import numpy as np
from numpy.typing import NDArray

from opwright.errors import ArgumentError
from opwright.models.llm.controls.dialects import Dialect
from opwright.models.llm.controls.gbnf import is_gbnf, lark_of
from opwright.models.llm.controls.lark import JSON_STYLE, Lark
from opwright.models.llm.controls.notations import Tools
from opwright.models.llm.controls.readers import Start
from opwright.models.llm.controls.request import Shape
from opwright.models.llm.controls.schemas import closed, has_one_of
from opwright.models.tokenizers.tokenizer import Tokenizer

_QUIET = llguidance.LLParserLimits(verbose_errors=False)
#: A schema's keys are encoded again and again, which would be half of a mask's cost.
_REMEMBERED_TEXTS = 1024


class _Wrapped:
    """A tokenizer as llguidance takes it."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, tags: Iterable[int]) -> None:
        """The `tags`, like control tokens, are matched only where a grammar names them."""
        self._tokenizer = tokenizer
        special = {number for number in (*tokenizer.control_ids, *tokenizer.end_ids, *tags) if number < size}
        self._as_text = {text for text, number in tokenizer.added.items() if number in special}
        self.tokens = [tokenizer.piece(number) if number < tokenizer.size else b"" for number in range(size)]
        # llguidance needs an end token, and a model may have none. So there is one more, which has no logit.
        self.tokens.append(b"<end of the grammar>")
        self.eos_token_id = size
        self.special_token_ids = sorted({*special, size})
        self._remembered = lru_cache(_REMEMBERED_TEXTS)(self._encode)

    def __call__(self, data: bytes) -> list[int]:
        return self._remembered(data)

    def _encode(self, data: bytes) -> list[int]:
        """The ids of text that a grammar forces. They must spell just that: no space before it, nothing normalised."""
        ids = self._tokenizer.split_parts([data.decode()], self._as_text)
        if all(number < self.eos_token_id for number in ids) and b"".join(self.tokens[n] for n in ids) == data:
            return ids
        return self._longest_matches(data)

    def _longest_matches(self, data: bytes) -> list[int]:
        ids = []
        start = 0
        while start < len(data):
            ends = range(min(len(data), start + 32), start, -1)
            end = next((end for end in ends if data[start:end] in self._ids), None)
            if end is None:
                break  # no token has this byte, so the grammar will report that it is stuck
            ids.append(self._ids[data[start:end]])
            start = end
        return ids

    @cached_property
    def _ids(self) -> dict[bytes, int]:
        special = set(self.special_token_ids)
        return {piece: number for number, piece in enumerate(self.tokens) if number not in special}


class Matcher:
    """Follows one answer through a grammar."""

    def __init__(self, tokenizer: llguidance.LLTokenizer, grammars: Sequence[dict[str, Any]], subject: str) -> None:
        """The first of the `grammars` may name the others. `subject` is what an error blames."""
        self._subject = subject
        self._words = (tokenizer.vocab_size - 1 + 31) // 32  # less the end token that has no logit
        source = json.dumps({"grammars": grammars})
        self._matcher = llguidance.LLMatcher(tokenizer, source, log_level=0, limits=_QUIET)
        self._check()
        self._update()

    @property
    def is_complete(self) -> bool:
        """Whether nothing more can follow."""
        return self._matcher.is_stopped()

    def allows(self, token: int) -> bool:
        return bool(self.mask[token >> 5] >> (token & 31) & 1)

    def require(self, token: int) -> None:
        if not self.allows(token):
            raise ArgumentError(f"{self._subject} cannot be enforced: no token that it allows has any chance")

    def push(self, token: int) -> None:
        self.require(token)
        self._matcher.consume_token(token)
        self._update()

    def _update(self) -> None:
        #: The tokens that may come next: token t has bit t % 32 of word t // 32.
        self.mask: NDArray[np.uint32] = np.frombuffer(self._matcher.compute_bitmask(), np.uint32)[: self._words]
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            cause = _line(self._matcher.get_error().replace("<non-verbose/>", ""))
            cause = "no text fits it" if cause.startswith("NoExtension") else cause
            raise ArgumentError(f"{self._subject} cannot be enforced: {cause}")


class Vocabulary:
    """A model's tokens, indexed for making masks."""

    def __init__(self, tokenizer: Tokenizer, size: int, dialect: Dialect) -> None:
        """`size` is the number of logits."""
        wrapped = _Wrapped(tokenizer, size, dialect.tokens.values())
        ends = [number for number in sorted(tokenizer.end_ids) if number < size]
        self._index = llguidance.LLTokenizer(llguidance.TokenizerWrapper(wrapped), eos_token=[*ends, size])
        self._dialect = dialect
        closer = dialect.thinking.closer if dialect.thinking else ""
        #: The tokens that end the reasoning.
        self.closer = [dialect.tokens[closer]] if closer in dialect.tokens else wrapped(closer.encode())

    def matcher(self, shape: Shape | None, tools: Tools, required: bool, start: Start, parsed: bool) -> Matcher:
        """For any reasoning, and then text of that shape or a call of one of the tools. A call may be `required`.

        An answer that is not `parsed` has the shape alone.
        """
        dialect = self._dialect
        subject = f"a call of {', '.join(tools):.80}" if required else str(shape)
        told = str(shape)
        if shape and shape.name == "json_schema":
            if has_one_of(shape.value):  # alternatives that overlap may seem not to, once they are closed
                Matcher(self._index, [_compiled(shape)], told)
            shape = shape._replace(value=closed(shape.value))
        answers = [{"name": "answer", **_compiled(shape)}] if shape else []
        alone = shape and Matcher(self._index, answers, told)  # so that an error in it is told in its own terms
        if alone and (not parsed or (start == "past" and not tools and not dialect.answer_header)):
            return alone
        lark = Lark(dialect.tokens)
        options = [] if required else [f"{lark.literal(dialect.answer_header)} @answer"]
        options += [dialect.notation.grammar(lark, name, closed(schema)) for name, schema in tools.items()]
        source = lark.source(f"{_reasoning(lark, dialect, start)} ({' | '.join(options)})")
        for name, schema in tools.items():
            Matcher(self._index, [_compiled(Shape("json_schema", schema))], f"the parameters of the tool {name!r}")
        return Matcher(self._index, [{"name": "main", "lark_grammar": source}, *answers], subject)


def _compiled(shape: Shape) -> dict[str, Any]:
    """As an item of llguidance's list of grammars."""
    if shape.name == "json_schema":
        return {"json_schema": {**shape.value, "x-guidance": JSON_STYLE}}
    if shape.name == "regex":
        return {"lark_grammar": f"start: /{llguidance.regex_to_lark(shape.value, 'd') or '()'}/"}
    grammar = shape.value.removeprefix("\ufeff")
    try:
        return {"lark_grammar": lark_of(grammar) if is_gbnf(grammar) else grammar}
    except ValueError as error:
        raise ArgumentError(f"{shape} is not valid GBNF: {error}") from None


def _reasoning(lark: Lark, dialect: Dialect, start: Start) -> str:
    if dialect.thinking is None or start == "past":
        return ""
    rest = f"{lark.text_until(dialect.thinking.closer)} {lark.literal(dialect.thinking.gap)}"
    return rest if start == "inside" else f"({lark.literal(dialect.thinking.opener)} {rest})?"


def _line(message: object) -> str:
    """llguidance's messages quote the source on further lines, and point into it."""
    lines = [line.strip() for line in str(message).splitlines()]
    return " ".join(line for line in lines if line.strip("^ ") and not line.lstrip("0123456789").startswith(" |"))[:300]
