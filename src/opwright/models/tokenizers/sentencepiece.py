"""SentencePiece BPE from a GGUF vocabulary."""

import re
from collections.abc import Container

from opwright.errors import ModelError
from opwright.models.tokenizers.bpe import Encoder
from opwright.models.tokenizers.merging import merge

SPACE = "\u2581"
BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


def sentencepiece_piece(token: str) -> bytes:
    match = BYTE_TOKEN.fullmatch(token)
    return bytes.fromhex(match[1]) if match else token.replace(SPACE, " ").encode()


def sentencepiece_encoder(tokens: list[str], scores: list[float], adds_space: bool) -> Encoder:
    ids = dict(zip(tokens, range(len(tokens))))

    def spell(symbol: str) -> list[int]:
        if symbol in ids:
            return [ids[symbol]]
        try:
            return [ids[f"<0x{byte:02X}>"] for byte in symbol.encode()]
        except KeyError:
            raise ModelError(f"the model's vocabulary has neither the character {symbol!r} nor its bytes") from None

    def encode(text: str, banned: Container[str]) -> list[int]:
        def rank(left: str, right: str) -> float | None:
            number = ids.get(joined := left + right)
            return None if number is None or joined in banned else -scores[number]

        text = (" " + text if adds_space else text).replace(" ", SPACE)
        return [token for symbol in merge(text, rank) for token in spell(symbol)]

    return encode
