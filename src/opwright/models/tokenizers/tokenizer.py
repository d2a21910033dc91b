"""Text to token ids and back, whichever file the vocabulary came from."""

import codecs
import operator
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from opwright.errors import ArgumentError, ArgumentTypeError, OutOfRangeError


@dataclass(frozen=True)
class Tokenizer:
    size: int
    #: Text to ids, with no BOS or EOS.
    split: Callable[[str], list[int]] = field(repr=False)
    #: The same for a mix of texts and ids. The second argument has added tokens that stay text in those texts.
    split_parts: Callable[[Sequence[str | int], Container[str]], list[int]] = field(repr=False)
    #: An id to the bytes that it stands for.
    piece: Callable[[int], bytes] = field(repr=False)
    #: The tokens that are matched whole in a text, before the rest is split into words.
    added: Mapping[str, int] = field(repr=False)
    #: Decoding leaves these out.
    control_ids: frozenset[int] = field(repr=False)
    end_ids: frozenset[int]  # any of these ends generation
    bos_id: int | None
    eos_id: int | None
    adds_bos: bool
    adds_eos: bool
    adds_space: bool  # encoding puts a space before the text, as SentencePiece does
    chat_template: str | None = field(repr=False)
    #: Takes the place of `chat_template` when there are tools.
    tool_template: str | None = field(repr=False)
    #: Variables for the template, such as `eos_token`.
    named_tokens: Mapping[str, str] = field(repr=False)
    #: Added tokens that the model's files declare to be part of a chat's structure.
    chat_markers: frozenset[str] = field(default=frozenset(), repr=False)
    #: What an encoder puts between the two texts of a pair, such as a query and a document.
    pair_separator: tuple[int, ...] = ()

    def encode(self, text: str, *, add_special: bool = True) -> list[int]:
        """Special tokens in the text become their ids. `add_special` adds BOS and EOS if the model wants them."""
        if not isinstance(text, str):
            raise ArgumentTypeError(f"text must be a string, not {type(text).__name__}")
        require_unicode(text)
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


def require_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ArgumentError(f"text is not valid Unicode: {text[error.start]!r} at index {error.start}") from None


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
