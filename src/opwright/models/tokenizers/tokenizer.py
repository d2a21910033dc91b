"""Text to token ids and back, whichever file the vocabulary came from."""

import codecs
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from opwright.errors import ArgumentError, ArgumentTypeError, ModelError, OutOfRangeError
from opwright.models.tokenizers.chat import render_chat


@dataclass(frozen=True)
class Tokenizer:
    size: int
    split: Callable[[str], list[int]] = field(repr=False)  # text -> ids, with nothing added
    piece: Callable[[int], bytes] = field(repr=False)  # id -> the bytes that it stands for
    control_ids: frozenset[int] = field(repr=False)
    end_ids: frozenset[int]  # any of these ends generation
    bos_id: int | None
    eos_id: int | None
    adds_bos: bool
    adds_eos: bool
    adds_space: bool  # encoding puts a space before the text, as SentencePiece does
    chat_template: str | None = field(repr=False)

    def encode(self, text: str, *, add_special: bool = True) -> list[int]:
        """Special tokens in the text become their ids. `add_special` adds BOS and EOS if the model wants them."""
        if not isinstance(text, str):
            raise ArgumentTypeError(f"text must be a string, not {type(text).__name__}")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ArgumentError(f"text is not valid Unicode: {text[error.start]!r} at index {error.start}") from None
        ids = self.split(text)
        if add_special and self.adds_bos and self.bos_id is not None:
            ids.insert(0, self.bos_id)
        if add_special and self.adds_eos and self.eos_id is not None:
            ids.append(self.eos_id)
        return ids

    def decode(self, ids: Iterable[int], *, show_special: bool = False) -> str:
        stream = self.stream(show_special=show_special)
        return "".join(map(stream.push, ids)) + stream.finish()

    def stream(self, *, continues: bool = False, show_special: bool = False) -> "StreamDecoder":
        """Decode one id at a time. With `continues` the ids follow earlier text, so a leading space is real."""
        return StreamDecoder(self, self.adds_space and not continues, show_special)

    def chat_text(self, messages: Sequence[Mapping[str, str]]) -> str:
        """Lay out messages, each with a role and a content, by the model's chat template."""
        if not self.chat_template:
            raise ModelError("the model has no chat template; give it plain text with chat=False, or --raw")
        variables = {
            "messages": [dict(message) for message in messages],
            "add_generation_prompt": True,
            "bos_token": "" if self.bos_id is None else self.piece(self.bos_id).decode(errors="replace"),
            "eos_token": "" if self.eos_id is None else self.piece(self.eos_id).decode(errors="replace"),
            "tools": None,
            "documents": None,
        }
        return render_chat(self.chat_template, variables)

    def encode_chat(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
        """The ids of `chat_text`, with BOS added only if the model wants it and the template left it out."""
        ids = self.encode(self.chat_text(messages), add_special=False)
        if self.adds_bos and self.bos_id is not None and ids[:1] != [self.bos_id]:
            ids.insert(0, self.bos_id)
        return ids


class StreamDecoder:
    """Holds back the bytes of a character until its last one comes."""

    def __init__(self, tokenizer: Tokenizer, strip_space: bool, show_special: bool) -> None:
        self._tokenizer = tokenizer
        self._strip_space = strip_space
        self._show_special = show_special
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def push(self, token: int) -> str:
        """The text that this id completes, which may be none."""
        try:
            token = operator.index(token)
        except TypeError:
            raise ArgumentTypeError(f"a token id must be an integer, not {token!r}") from None
        if token < 0:
            raise OutOfRangeError(f"token id {token} is negative")
        # Models pad their embeddings past the vocabulary, and sampling can land there.
        if token >= self._tokenizer.size:
            return ""
        if token in self._tokenizer.control_ids:
            return self._utf8.decode(self._tokenizer.piece(token)) if self._show_special else ""
        data = self._tokenizer.piece(token)
        if self._strip_space:
            data = data.removeprefix(b" ")
            self._strip_space = False
        return self._utf8.decode(data)

    def finish(self) -> str:
        """U+FFFD if the ids stopped inside a character, else nothing."""
        return self._utf8.decode(b"", final=True)
