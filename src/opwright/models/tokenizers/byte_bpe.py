"""Byte-level BPE from a GGUF vocabulary."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tokenizers
from tokenizers import pre_tokenizers

from opwright.models.tokenizers.merging import merge

# Tokens spell each byte as a printable character: itself where it is one, else the next free one from U+0100.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE}
_BYTE_OF |= {chr(0x100 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}


class Scheme(NamedTuple):
    """How a family of models cuts text into words. Each pattern cuts the pieces that the one before it left."""

    patterns: tuple[str, ...]
    whole_words: bool = False  # a word that is a token skips merging
    adds_bos: bool = False


def _words(letters: str, digits: str, after_symbols: str = r"\r\n") -> str:
    return rf"{letters}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[{after_symbols}]*|\s*[\r\n]+|\s+(?!\S)|\s+"


_GPT2 = r"'(?:[stmd]|re|ve|ll)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_LETTERS = rf"'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])|{_LEAD}\p{{L}}+"
# llama.cpp tells the case of ASCII letters alone.
_UPPER, _LOWER = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
_CASED_LETTERS = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_LLAMA3 = _words(_LETTERS, r"\p{N}{1,3}")

SCHEMES = {
    name: scheme
    for names, scheme in {
        "default": Scheme((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
        "gpt-2 phi-2 mpt olmo": Scheme((_GPT2,)),
        "smollm starcoder refact command-r": Scheme((r"\p{N}", _GPT2)),
        "llama-bpe llama3 llama-v3 falcon3": Scheme((_LLAMA3,), whole_words=True, adds_bos=True),
        "smaug-bpe dbrx": Scheme((_LLAMA3,)),
        "qwen2 deepseek-r1-qwen": Scheme((_words(_LETTERS, r"\p{N}"),)),
        "tekken pixtral": Scheme((_words(_CASED_LETTERS, r"\p{N}", r"\r\n/"),), whole_words=True, adds_bos=True),
    }.items()
    for name in names.split()
}


def byte_level_piece(token: str) -> bytes:
    try:
        return bytes(_BYTE_OF[character] for character in token)
    except KeyError:  # a token added later, in plain text
        return token.encode()


def word_cutter(scheme: Scheme) -> Any:
    return pre_tokenizers.Sequence(
        [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in scheme.patterns]
        + [pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )


def byte_level_encoder(tokens: list[str], merges: list[str], scheme: Scheme) -> Callable[[str], list[int]]:
    ids = dict(zip(tokens, range(len(tokens))))
    ranks = dict(zip(reversed(merges), reversed(range(len(merges)))))  # of a repeated merge, the first counts
    cutter = word_cutter(scheme)

    def encode_word(word: str) -> list[int]:
        if scheme.whole_words and word in ids:
            return [ids[word]]
        symbols = merge(word, lambda left, right: ranks.get(f"{left} {right}"))
        # A byte that the vocabulary lacks is dropped.
        return [ids[part] for symbol in symbols for part in ([symbol] if symbol in ids else symbol) if part in ids]

    def encode(text: str) -> list[int]:
        words = [word for word, _ in cutter.pre_tokenize_str(text)]
        encoded = {word: encode_word(word) for word in set(words)}
        return [token for word in words for token in encoded[word]]

    return encode
