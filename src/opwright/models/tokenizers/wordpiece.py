"""WordPiece from a GGUF vocabulary, which marks the pieces that begin a word where BERT marks the others."""

from collections.abc import Container

import tokenizers
from tokenizers import models, normalizers, pre_tokenizers

from opwright.models.tokenizers.bpe import Encoder
from opwright.models.tokenizers.sentencepiece import SPACE

#: BERT's mark on a piece that continues a word.
_CONTINUES = "##"
#: No word holds a space, so no text can spell this.
_UNKNOWN = " "


def wordpiece_piece(token: str) -> bytes:
    """The bytes of a token as tokenizer.json spells it."""
    return (token.removeprefix(_CONTINUES) if token.startswith(_CONTINUES) else " " + token).encode()


def wordpiece_encoder(pieces: dict[int, str], unknown: int, *, lowercase: bool, strip_accents: bool) -> Encoder:
    """`pieces` has the tokens that words are made of, by id."""
    ids = {piece[1:] if piece.startswith(SPACE) else _CONTINUES + piece: number for number, piece in pieces.items()}
    engine = tokenizers.Tokenizer(models.WordPiece(ids | {_UNKNOWN: unknown}, unk_token=_UNKNOWN))
    engine.normalizer = normalizers.BertNormalizer(lowercase=lowercase, strip_accents=strip_accents)
    engine.pre_tokenizer = pre_tokenizers.BertPreTokenizer()

    def encode(text: str, banned: Container[str]) -> list[int]:
        return list(engine.encode(text).ids)

    return encode
