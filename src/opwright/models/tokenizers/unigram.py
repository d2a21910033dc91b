"""SentencePiece's unigram model from a GGUF vocabulary, as T5 and XLM-RoBERTa have it."""

import unicodedata
from collections.abc import Container
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tokenizers import models

from opwright.errors import ModelError
from opwright.models.tokenizers.bpe import Encoder
from opwright.models.tokenizers.sentencepiece import SPACE


class CharacterMap:
    """SentencePiece's normalisation rules: a double-array trie over UTF-8, whose leaves point at replacements.

    The `tokenizers` library can read them too, but applies them by grapheme, and panics if they are damaged.
    """

    def __init__(self, data: bytes, path: Path) -> None:
        self._damaged = f"{path} is damaged: tokenizer.ggml.precompiled_charsmap is not a table of replacements"
        size = int.from_bytes(data[:4], "little")
        if size < 4 or 4 + size >= len(data):
            raise ModelError(self._damaged)
        units = np.frombuffer(data, "<u4", size // 4, 4).astype(np.int64)
        # A node's child for a byte is at `node ^ offset ^ byte`, if the unit there has that byte as its label.
        self._offsets = ((units >> 10) << ((units & 0x200) >> 6)).tolist()
        self._labels = (units & 0x800000FF).tolist()
        self._has_leaf = (units & 0x100).tolist()
        self._values = (units & 0x7FFFFFFF).tolist()
        self._replacements = data[4 + size :]

    def __call__(self, text: str) -> str:
        data = text.encode()
        result = bytearray()
        start = 0
        try:
            while start < len(data):
                replacement, start = self._longest_rule(data, start)
                result += replacement
            return result.decode()
        except (IndexError, ValueError):
            raise ModelError(self._damaged) from None

    def _longest_rule(self, data: bytes, start: int) -> tuple[bytes, int]:
        """What replaces the bytes from `start` on, and where they stop. With no rule, one byte stays."""
        found = (data[start : start + 1], start + 1)
        node = self._offsets[0]
        for place in range(start, len(data)):
            node ^= data[place]
            if not data[place] or self._labels[node] != data[place]:
                break
            has_leaf = self._has_leaf[node]
            node ^= self._offsets[node]
            if has_leaf:
                first = self._values[node]
                found = (self._replacements[first : self._replacements.index(0, first)], place + 1)
        return found


class Normaliser(NamedTuple):
    composes: bool  # to Unicode's NFC
    characters: CharacterMap | None
    adds_space: bool
    merges_spaces: bool

    def __call__(self, text: str) -> str:
        text = unicodedata.normalize("NFC", text) if self.composes else text
        text = self.characters(text) if self.characters else text
        if self.merges_spaces:
            return "".join(SPACE + word for word in text.split(" ") if word)
        return (" " + text if self.adds_space and text.strip(" ") else text).replace(" ", SPACE)


def unigram_encoder(pieces: dict[int, str], scores: list[float], unknown: int, normalise: Normaliser) -> Encoder:
    """Gives the likeliest way to cut a text into `pieces`, which are by id."""
    # The last entry stands for the unknown token. No text can spell it, as spaces are replaced.
    ids = [*pieces, unknown]
    vocabulary = [(piece, float(scores[number])) for number, piece in pieces.items()]
    model = models.Unigram([*vocabulary, (" ", 0.0)], len(vocabulary), False)

    def encode(text: str, banned: Container[str]) -> list[int]:
        return [ids[token.id] for token in model.tokenize(normalise(text))]

    return encode
