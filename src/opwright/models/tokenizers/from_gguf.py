"""Build a tokenizer from the vocabulary inside a GGUF file. It gives the ids that llama.cpp gives."""

from collections.abc import Callable
from functools import partial

import numpy as np

from opwright.errors import ModelError
from opwright.models.formats.fields import Fields
from opwright.models.formats.gguf import GGUF
from opwright.models.tokenizers.byte_bpe import SCHEMES, byte_level_encoder, byte_level_piece
from opwright.models.tokenizers.sentencepiece import sentencepiece_encoder, sentencepiece_piece
from opwright.models.tokenizers.tokenizer import Tokenizer

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
# A file names one end token, while chat models stop on several. These end generation whatever type the file gives them.
END_TOKENS = frozenset(
    {"</s>", "<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>"}
    | {"<EOT>", "<eos>", "<\uff5cend\u2581of\u2581sentence\uff5c>"}
)


def tokenizer_from_gguf(file: GGUF) -> Tokenizer:
    fields = Fields(file.metadata, file.path, "tokenizer.ggml.")
    kind = fields.text("model", "none")
    if kind in ("none", "no_vocab"):
        raise ModelError(f"{file.path} has no vocabulary, so it takes token ids and not text")
    if kind not in ("gpt2", "llama"):
        fields.refuse("model", "'gpt2' (byte-level BPE) or 'llama' (SentencePiece)")
    tokens = fields.texts("tokens")
    types = fields.numbers("token_type", len(tokens), NORMAL)

    def token_id(role: str, default: int | None = None) -> int | None:
        key = f"{role}_token_id"
        number = fields.integer(key, least=-1, most=2**32) if key in fields else default
        return number if number is not None and 0 <= number < len(tokens) else None

    def of_type(*wanted: int) -> set[int]:
        return set(np.flatnonzero(np.isin(types, wanted)).tolist())

    if kind == "gpt2":
        encode, adds_bos = _byte_level(fields, tokens)
        piece = byte_level_piece
        adds_space = False
        bos = token_id("bos")
        eos = token_id("eos")
    else:
        adds_bos = True
        adds_space = fields.flag("add_space_prefix", True)
        encode = sentencepiece_encoder(tokens, fields.numbers("scores", len(tokens), 0).tolist(), adds_space)
        piece = sentencepiece_piece
        bos = token_id("bos", 1)
        eos = token_id("eos", 2)
    named_ends = {number for number, token in enumerate(tokens) if token in END_TOKENS}
    special = of_type(UNKNOWN, CONTROL, USER_DEFINED) | named_ends
    longest_first = sorted(special, key=lambda number: (-len(tokens[number].encode()), number))
    template = Fields(file.metadata, file.path).text("tokenizer.chat_template", "")
    return Tokenizer(
        size=len(tokens),
        split=partial(_split, {tokens[number]: number for number in longest_first if tokens[number]}, encode),
        piece=lambda number: tokens[number].encode() if number in special else piece(tokens[number]),
        control_ids=frozenset(of_type(UNKNOWN, CONTROL, UNUSED) | named_ends),
        end_ids=frozenset(n for n in (eos, token_id("eot"), token_id("eom"), *named_ends) if n is not None),
        bos_id=bos,
        eos_id=eos,
        adds_bos=fields.flag("add_bos_token", adds_bos),
        adds_eos=fields.flag("add_eos_token", False),
        adds_space=adds_space,
        chat_template=template or None,
    )


def _byte_level(fields: Fields, tokens: list[str]) -> tuple[Callable[[str], list[int]], bool]:
    scheme = SCHEMES.get(fields.text("pre", "") or "default")
    if scheme is None:
        fields.refuse("pre", f"one of {', '.join(sorted(SCHEMES))}")
    return byte_level_encoder(tokens, fields.texts("merges"), scheme), scheme.adds_bos


def _split(special: dict[str, int], encode: Callable[[str], list[int]], text: str) -> list[int]:
    """Cut out each special token in turn, then encode the stretches of text between them."""
    parts: list[str | int] = [text]
    for token, number in special.items():
        if token in text:
            parts = [item for part in parts for item in _cut(part, token, number)]
    return [n for part in parts if part != "" for n in (encode(part) if isinstance(part, str) else [part])]


def _cut(part: str | int, token: str, number: int) -> list[str | int]:
    if isinstance(part, int):
        return [part]
    items: list[str | int] = []
    for stretch in part.split(token):
        items += [stretch, number]
    return items[:-1]
