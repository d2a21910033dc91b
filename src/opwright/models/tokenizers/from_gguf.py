"""Build a tokenizer from the vocabulary inside a GGUF file. It gives the ids that llama.cpp gives."""

from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from opwright.errors import ModelError
from opwright.models.formats.fields import Fields
from opwright.models.formats.gguf import GGUF
from opwright.models.tokenizers.bpe import Encoder, bpe_encoder, byte_level_piece
from opwright.models.tokenizers.ends import END_NAMES, named_ends
from opwright.models.tokenizers.keys import END_ROLES, GGUF_KEYS, TOKEN_ROLES
from opwright.models.tokenizers.pre_tokenizers import PRE_TOKENIZERS
from opwright.models.tokenizers.sentencepiece import SPACE, sentencepiece_encoder, sentencepiece_piece
from opwright.models.tokenizers.tokenizer import Tokenizer
from opwright.models.tokenizers.unigram import CharacterMap, Normaliser, unigram_encoder
from opwright.models.tokenizers.wordpiece import wordpiece_encoder

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
_ASCII_SPACES = " \t\n\v\f\r"
#: Phi-3's other added tokens absorb the white space after them.
PHI3_KEEPS_SPACES = frozenset({"<unk>", "<s>", "<|endoftext|>"})
#: Architectures and pre-tokenizers whose "<mask>" absorbs the white space before it.
_MASK_TAKES_SPACES = {"nomic-bert-moe", "jina-bert-v3", "jina-v2-de", "jina-v2-es", "jina-v2-code"}
#: The ids that a file need not state, by `tokenizer.ggml.model`.
_DEFAULT_ROLES = {
    "llama": {"unknown": 0, "bos": 1, "eos": 2},
    "bert": {"padding": 0, "unknown": 100, "cls": 101, "seperator": 102, "mask": 103},
    "t5": {"padding": 0, "eos": 1, "unknown": 2},
}


class _Algorithm(NamedTuple):
    encode: Encoder
    piece: Callable[[str], bytes]
    adds_bos: bool
    adds_eos: bool
    #: A space goes before every stretch of text, or only before one that begins the input.
    adds_space: bool = False
    adds_first_space: bool = False


class _Vocabulary(NamedTuple):
    fields: Fields
    tokens: list[str]
    types: NDArray[np.integer]
    roles: dict[str, int]

    def of_type(self, *wanted: int) -> set[int]:
        return set(np.flatnonzero(np.isin(self.types, wanted)).tolist())

    def whole(self) -> set[int]:
        """The tokens that are cut out of a text first. llama.cpp counts an end's name, whatever its type."""
        ends = {token: number for number, token in enumerate(self.tokens) if token in END_NAMES}
        whole = self.of_type(UNKNOWN, CONTROL, USER_DEFINED) | set(ends.values())
        return whole - {ends.get("</s>", -1)} if "<|tool_response>" in ends else whole  # Gemma 4's HTML tag

    def pieces(self) -> dict[int, str]:
        """The tokens that the rest of a text is made of."""
        return {number: self.tokens[number] for number in sorted(self.of_type(NORMAL, UNUSED) - self.whole())}

    def unknown(self) -> int:
        if "unknown" not in self.roles:
            self.fields.refuse("unknown_token_id", "the id of a token")
        return self.roles["unknown"]


def tokenizer_from_gguf(file: GGUF) -> Tokenizer:
    top = Fields(file.metadata, file.path)
    fields = GGUF_KEYS.screen(Fields(file.metadata, file.path, "tokenizer.ggml."))
    kind = fields.text("model", "none")
    if kind in ("none", "no_vocab"):
        raise ModelError(f"{file.path} has no vocabulary, so it takes token ids and not text")
    if kind not in _KINDS:
        fields.refuse(
            "model", "'gpt2' or 'gemma4' (BPE), 'llama' (SentencePiece), 'bert' (WordPiece) or 't5' (unigram)"
        )
    tokens = fields.texts("tokens")
    roles = _role_ids(fields, len(tokens), kind)
    vocabulary = _Vocabulary(fields, tokens, fields.numbers("token_type", len(tokens), NORMAL), roles)
    algorithm = _KINDS[kind](vocabulary)
    template = top.text("tokenizer.chat_template", "")
    whole = vocabulary.whole()
    longest_first = sorted(whole, key=lambda number: (-len(tokens[number].encode()), number))
    added = {tokens[number]: number for number in longest_first if tokens[number]}
    control = vocabulary.of_type(UNKNOWN, CONTROL, UNUSED)
    ends = named_ends(added, control, template) | {roles[role] for role in END_ROLES if role in roles}
    if fields.get("pre") == "flint":
        ends |= {added[name] for name in ("<|user|>", "<|observation|>") if name in added}
    splitter = _Splitter(added, algorithm, *_ids_that_take_spaces(top, added))
    between_texts = ("seperator",) if kind == "bert" else ("eos", "seperator")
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
        adds_bos=algorithm.adds_bos,
        adds_eos=algorithm.adds_eos,
        adds_space=algorithm.adds_space or algorithm.adds_first_space,
        chat_template=template or None,
        tool_template=top.text("tokenizer.chat_template.tool_use", "") or None,
        named_tokens={name: tokens[roles[role]] for name, role in TOKEN_ROLES.items() if role in roles},
        pair_separator=tuple(roles[role] for role in between_texts if role in roles and algorithm.adds_eos),
    )


def _role_ids(fields: Fields, size: int, kind: str) -> dict[str, int]:
    """An id outside the vocabulary means that there is no such token."""
    keys = {role: f"{role}_token_id" for role in (*TOKEN_ROLES.values(), *END_ROLES)}
    given = {role: fields.integer(key, least=-1, most=2**32) for role, key in keys.items() if key in fields}
    roles = _DEFAULT_ROLES.get(kind, {}) | given
    if kind == "bert":  # a text lies between [CLS] and [SEP]
        roles = {"bos": roles["cls"]} | roles | {"eos": roles["seperator"]}
    return {role: number for role, number in roles.items() if 0 <= number < size}


def _bpe(vocabulary: _Vocabulary) -> _Algorithm:
    fields = vocabulary.fields
    name = "gemma4" if fields.get("model") == "gemma4" else fields.text("pre", "") or "default"
    if name not in PRE_TOKENIZERS:
        fields.refuse("pre", "a pre-tokenizer that opwright knows, such as 'llama-bpe' or 'qwen2' (see docs/models.md)")
    pre = PRE_TOKENIZERS[name]
    prepend = fields.text("metaspace.prepend_scheme", "never")
    if prepend not in ("never", "first"):
        fields.refuse("metaspace.prepend_scheme", "'never' or 'first'")
    unknown = vocabulary.roles.get("unknown") if name == "soprano" else None  # its vocabulary has no byte tokens
    return _Algorithm(
        bpe_encoder(vocabulary.tokens, fields.texts("merges"), pre, unknown),
        byte_level_piece if pre.byte_level else sentencepiece_piece,
        # Gemma 4 needs its BOS, though the first files said otherwise.
        adds_bos=fields.flag("add_bos_token", pre.adds_bos) or pre == PRE_TOKENIZERS["gemma4"],
        adds_eos=fields.flag("add_eos_token", False),
        adds_first_space=prepend == "first",
    )


def _sentencepiece(vocabulary: _Vocabulary) -> _Algorithm:
    fields = vocabulary.fields
    adds_space = fields.flag("add_space_prefix", True)
    scores = fields.numbers("scores", len(vocabulary.tokens), 0).tolist()
    return _Algorithm(
        sentencepiece_encoder(vocabulary.tokens, scores, adds_space),
        sentencepiece_piece,
        adds_bos=fields.flag("add_bos_token", True),
        adds_eos=fields.flag("add_eos_token", False),
        adds_space=adds_space,
    )


def _wordpiece(vocabulary: _Vocabulary) -> _Algorithm:
    lowercase = vocabulary.fields.flag("normalizer.lowercase", True)
    strip_accents = vocabulary.fields.flag("normalizer.strip_accents", lowercase)
    return _Algorithm(
        wordpiece_encoder(vocabulary.pieces(), vocabulary.unknown(), lowercase=lowercase, strip_accents=strip_accents),
        sentencepiece_piece,
        adds_bos=True,
        adds_eos=True,
        adds_space=True,
    )


def _unigram(vocabulary: _Vocabulary) -> _Algorithm:
    fields = vocabulary.fields
    rules = fields.get("precompiled_charsmap", np.empty(0, np.uint8))
    if not isinstance(rules, np.ndarray) or rules.itemsize != 1:
        fields.refuse("precompiled_charsmap", "an array of bytes")
    normaliser = Normaliser(
        composes=fields.flag("normalizer.nfc", False),
        characters=CharacterMap(rules.tobytes(), fields.path) if rules.size else None,
        adds_space=fields.flag("add_space_prefix", False),
        merges_spaces=fields.flag("remove_extra_whitespaces", False),
    )
    scores = fields.numbers("scores", len(vocabulary.tokens), 0).tolist()
    return _Algorithm(
        unigram_encoder(vocabulary.pieces(), scores, vocabulary.unknown(), normaliser),
        sentencepiece_piece,
        adds_bos=fields.flag("add_bos_token", False),
        adds_eos=fields.flag("add_eos_token", True),
        adds_space=normaliser.adds_space or normaliser.merges_spaces,
    )


#: By `tokenizer.ggml.model`.
_KINDS = {"gpt2": _bpe, "gemma4": _bpe, "llama": _sentencepiece, "bert": _wordpiece, "t5": _unigram}


def _ids_that_take_spaces(fields: Fields, added: dict[str, int]) -> tuple[set[int], set[int]]:
    """The added tokens that absorb the white space before them, and those that absorb it after them.

    GGUF has no key for either, so llama.cpp goes by the model's names.
    """
    if {str(fields.get("general.architecture")), str(fields.get("tokenizer.ggml.pre"))} & _MASK_TAKES_SPACES:
        return {number for token, number in added.items() if token == "<mask>"}, set()
    name = str(fields.get("general.name", "")).lower()
    if "phi-3" in name or "phi3" in name:
        return set(), {number for token, number in added.items() if token not in PHI3_KEEPS_SPACES}
    return set(), set()


class _Splitter(NamedTuple):
    added: dict[str, int]
    algorithm: _Algorithm
    take_spaces_before: set[int]
    take_spaces_after: set[int]

    def encode(self, parts: Sequence[str | int], banned: Container[str]) -> list[int]:
        """Cut each added token out of the texts, longest first, then encode the stretches between them."""
        texts = "".join(part for part in parts if isinstance(part, str))
        for token, number in self.added.items():
            if token in texts and token not in banned:
                parts = [item for part in parts for item in _cut(part, token, number)]
        ids: list[int] = []
        for before, part, after in zip([None, *parts], parts, [*parts[1:], None]):
            if isinstance(part, int):
                ids.append(part)
                continue
            text = part.lstrip(_ASCII_SPACES) if before in self.take_spaces_after else part
            if text := text.rstrip(_ASCII_SPACES) if after in self.take_spaces_before else text:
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
