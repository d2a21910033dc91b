"""Build a tokenizer from the vocabulary inside a GGUF file. It gives the ids that llama.cpp gives."""

from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

import numpy as np

from opwright.errors import ModelError
from opwright.models.formats.fields import Fields
from opwright.models.formats.gguf import GGUF
from opwright.models.tokenizers.bpe import Encoder, bpe_encoder, byte_level_piece
from opwright.models.tokenizers.ends import END_NAMES, named_ends
from opwright.models.tokenizers.keys import END_ROLES, GGUF_KEYS, TOKEN_ROLES
from opwright.models.tokenizers.pre_tokenizers import PRE_TOKENIZERS
from opwright.models.tokenizers.sentencepiece import SPACE, sentencepiece_encoder, sentencepiece_piece
from opwright.models.tokenizers.tokenizer import Tokenizer

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
_ASCII_SPACES = " \t\n\v\f\r"


class _Algorithm(NamedTuple):
    encode: Encoder
    piece: Callable[[str], bytes]
    adds_bos: bool
    #: A space goes before every stretch of text, or only before one that begins the input.
    adds_space: bool = False
    adds_first_space: bool = False


def tokenizer_from_gguf(file: GGUF) -> Tokenizer:
    top = Fields(file.metadata, file.path)
    fields = GGUF_KEYS.screen(Fields(file.metadata, file.path, "tokenizer.ggml."))
    kind = fields.text("model", "none")
    if kind in ("none", "no_vocab"):
        raise ModelError(f"{file.path} has no vocabulary, so it takes token ids and not text")
    if kind not in ("gpt2", "llama"):
        fields.refuse("model", "'gpt2' (byte-level BPE) or 'llama' (SentencePiece)")
    tokens = fields.texts("tokens")
    types = fields.numbers("token_type", len(tokens), NORMAL)
    roles = _role_ids(fields, len(tokens), {"unknown": 0, "bos": 1, "eos": 2} if kind == "llama" else {})
    algorithm = _bpe(fields, tokens, roles) if kind == "gpt2" else _sentencepiece(fields, tokens)
    template = top.text("tokenizer.chat_template", "")

    def of_type(*wanted: int) -> set[int]:
        return set(np.flatnonzero(np.isin(types, wanted)).tolist())

    # llama.cpp matches an end's name in text whatever type the file gives it.
    whole = of_type(UNKNOWN, CONTROL, USER_DEFINED) | {n for n, token in enumerate(tokens) if token in END_NAMES}
    longest_first = sorted(whole, key=lambda number: (-len(tokens[number].encode()), number))
    added = {tokens[number]: number for number in longest_first if tokens[number]}
    control = of_type(UNKNOWN, CONTROL, UNUSED)
    ends = named_ends(added, control, template) | {roles[role] for role in END_ROLES if role in roles}
    if fields.get("pre") == "flint":
        ends |= {added[name] for name in ("<|user|>", "<|observation|>") if name in added}
    splitter = _Splitter(added, algorithm, _ids_that_take_spaces(top, added))
    return Tokenizer(
        size=len(tokens),
        split=lambda text: splitter.encode([text], ()),
        split_parts=splitter.encode,
        piece=lambda number: tokens[number].encode() if number in whole else algorithm.piece(tokens[number]),
        added=added,
        control_ids=frozenset(control | {number for number in ends if tokens[number] in END_NAMES}),
        end_ids=frozenset(ends),
        bos_id=roles.get("bos"),
        eos_id=roles.get("eos"),
        adds_bos=fields.flag("add_bos_token", algorithm.adds_bos),
        adds_eos=fields.flag("add_eos_token", False),
        adds_space=algorithm.adds_space or algorithm.adds_first_space,
        chat_template=template or None,
        tool_template=top.text("tokenizer.chat_template.tool_use", "") or None,
        named_tokens={name: tokens[roles[role]] for name, role in TOKEN_ROLES.items() if role in roles},
    )


def _role_ids(fields: Fields, size: int, defaults: dict[str, int]) -> dict[str, int]:
    """An id outside the vocabulary means that there is no such token."""
    keys = {role: f"{role}_token_id" for role in (*TOKEN_ROLES.values(), *END_ROLES)}
    given = {role: fields.integer(key, least=-1, most=2**32) for role, key in keys.items() if key in fields}
    return {role: number for role, number in (defaults | given).items() if 0 <= number < size}


def _bpe(fields: Fields, tokens: list[str], roles: dict[str, int]) -> _Algorithm:
    name = fields.text("pre", "") or "default"
    if name not in PRE_TOKENIZERS:
        fields.refuse("pre", "a pre-tokenizer that opwright knows, such as 'llama-bpe' or 'qwen2' (see docs/models.md)")
    pre = PRE_TOKENIZERS[name]
    prepend = fields.text("metaspace.prepend_scheme", "never")
    if prepend not in ("never", "first"):
        fields.refuse("metaspace.prepend_scheme", "'never' or 'first'")
    unknown = roles.get("unknown") if name == "soprano" else None  # its vocabulary has no byte tokens
    encode = bpe_encoder(tokens, fields.texts("merges"), pre, unknown)
    piece = byte_level_piece if pre.byte_level else sentencepiece_piece
    return _Algorithm(encode, piece, pre.adds_bos, adds_first_space=prepend == "first")


def _sentencepiece(fields: Fields, tokens: list[str]) -> _Algorithm:
    adds_space = fields.flag("add_space_prefix", True)
    encode = sentencepiece_encoder(tokens, fields.numbers("scores", len(tokens), 0).tolist(), adds_space)
    return _Algorithm(encode, sentencepiece_piece, adds_bos=True, adds_space=adds_space)


def _ids_that_take_spaces(fields: Fields, added: dict[str, int]) -> set[int]:
    """Phi-3's added tokens absorb the white space after them. GGUF has no key for that, so llama.cpp goes by name."""
    name = str(fields.get("general.name", "")).lower()
    if "phi-3" not in name and "phi3" not in name:
        return set()
    return {number for token, number in added.items() if token not in ("<unk>", "<s>", "<|endoftext|>")}


class _Splitter(NamedTuple):
    added: dict[str, int]
    algorithm: _Algorithm
    take_spaces: set[int]

    def encode(self, parts: Sequence[str | int], banned: Container[str]) -> list[int]:
        """Cut each added token out of the texts, longest first, then encode the stretches between them."""
        for token, number in self.added.items():
            if token not in banned and any(isinstance(part, str) and token in part for part in parts):
                parts = [item for part in parts for item in _cut(part, token, number)]
        ids: list[int] = []
        for part in parts:
            if isinstance(part, int):
                ids.append(part)
            elif text := part.lstrip(_ASCII_SPACES) if ids and ids[-1] in self.take_spaces else part:
                if self.algorithm.adds_first_space and not ids and not text.startswith((" ", SPACE)):
                    text = SPACE + text
                ids += self.algorithm.encode(text, banned)
        return ids


def _cut(part: str | int, token: str, number: int) -> list[str | int]:
    if isinstance(part, int):
        return [part]
    items: list[str | int] = []
    for stretch in part.split(token):
        items += [stretch, number]
    return items[:-1]
