"""BPE with a list of merges, from a GGUF vocabulary."""

from collections.abc import Callable, Container

from opwright.models.tokenizers.merging import merge
from opwright.models.tokenizers.pre_tokenizers import PreTokenizer

# Tokens spell each byte as a printable character: itself where it is one, else the next free one from U+0100.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE}
_BYTE_OF |= {chr(0x100 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}

#: Gives the ids of a text that holds no added token. It never gives the id of a banned token.
Encoder = Callable[[str, Container[str]], list[int]]


def byte_level_piece(token: str) -> bytes:
    try:
        return bytes(_BYTE_OF[character] for character in token)
    except KeyError:  # a token added later, in plain text
        return token.encode()


def bpe_encoder(tokens: list[str], merges: list[str], pre: PreTokenizer, unknown: int | None = None) -> Encoder:
    """A symbol that the vocabulary lacks becomes `unknown` if that is given, else those of its bytes that it has."""
    ids = dict(zip(tokens, range(len(tokens))))
    ranks = dict(zip(reversed(merges), reversed(range(len(merges)))))  # of a repeated merge, the first counts
    splitter = pre.splitter()

    def spell(symbol: str, banned: Container[str]) -> list[int]:
        if symbol in ids and symbol not in banned:
            return [ids[symbol]]
        if unknown is not None:
            return [unknown]
        parts = list(symbol) if pre.byte_level else [f"<0x{byte:02X}>" for byte in symbol.encode()]
        return [ids[part] for part in parts if part in ids]

    def encode_word(word: str, banned: Container[str]) -> list[int]:
        skips_merging = pre.ignore_merges or (pre.whole_line_ends and word.startswith("\n"))
        if skips_merging and word in ids and word not in banned:
            return [ids[word]]
        symbols = merge(word, lambda left, right: ranks.get(f"{left} {right}"))
        return [token for symbol in symbols for token in spell(symbol, banned)]

    def encode(text: str, banned: Container[str]) -> list[int]:
        words = [word for word, _ in splitter.pre_tokenize_str(pre.normalise(text))]
        encoded = {word: encode_word(word, banned) for word in set(words)}
        return [token for word in words for token in encoded[word]]

    return encode
