"""A folder's tokenizer as GGUF metadata."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opwright.errors import ModelError
from opwright.models.formats.gguf import GGUF
from opwright.models.tokenizers import from_gguf
from opwright.models.tokenizers.ends import named_ends
from opwright.models.tokenizers.from_json import TOKENIZER, load_engine
from opwright.models.tokenizers.keys import END_ROLES, TOKEN_ROLES
from opwright.models.tokenizers.pre_tokenizers import PRE_TOKENIZERS
from opwright.models.tokenizers.sentencepiece import BYTE_TOKEN, SPACE
from opwright.models.tokenizers.tokenizer import Tokenizer

#: A converted vocabulary must give the same tokens for this text.
_PROBE = (
    "It's HE'LL we've camelCase HTTPServer 1234567 x 89 3.14159, a+b<=c; (paren) \"quoted\"!\n/next\n\n"
    "  two   three\t\ttabs \r\n café привет 中文。 \U0001f600 "
)
#: Tells apart the pre-tokenizers that agree on the text above. llama.cpp's may differ from a model's own here.
_FINER_PROBE = "cafe\u0301 \u0915\u093f a\u200cb 'tis x.\n\n \n/ a        b \u3042\uac00\u4e2da `~` 12345 \u0663\u00bd"
#: llama.cpp finds Gemma 4's reasoning and tool calls only if these are not control tokens.
_GEMMA4_MARKERS = frozenset(
    {"<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", '<|"|>'}
)
#: These split as "gpt-4o" does. That is the name that llama.cpp gives gpt-oss's vocabulary, and every build knows it.
_NEVER_WRITTEN = ("inkling2", "granite-embed-multi-97m")


def vocabulary_metadata(folder: Path, tokenizer: Tokenizer, size: int) -> dict[str, Any]:
    """It is padded to `size` tokens, since llama.cpp wants one for each embedding."""
    path = folder / TOKENIZER
    engine = load_engine(folder)
    model = json.loads(engine.to_str())["model"]
    added = {number: token for number, token in engine.get_added_tokens_decoder().items() if number < size}
    if model["type"] != "BPE":
        raise ModelError(f"{path}: a {model['type']} vocabulary cannot be converted, only BPE")
    known = [engine.id_to_token(number) for number in range(size)]
    tokens = [f"[PAD{number}]" if token is None else token for number, token in enumerate(known)]
    types = np.where([token is None for token in known], from_gguf.UNUSED, from_gguf.NORMAL).astype(np.int32)
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    fields: dict[str, Any] = {"tokens": tokens, "token_type": types, "clean_spaces": False}
    for number, token in added.items():
        types[number] = from_gguf.CONTROL if token.special else from_gguf.USER_DEFINED
    if model["byte_fallback"]:
        fields |= {"model": "llama", "scores": _scores(tokens, merges), "add_space_prefix": tokenizer.adds_space}
        _retype_sentencepiece(tokens, types, added)
        if (unknown := engine.token_to_id(model["unk_token"] or "")) is not None:
            fields["unknown_token_id"], types[unknown] = unknown, from_gguf.UNKNOWN
        if tokenizer.added.keys() >= _GEMMA4_MARKERS:
            fields |= {"model": "gemma4", "merges": [" ".join(merge) for merge in merges]}
            types[[number for number in added if tokens[number] in _GEMMA4_MARKERS]] = from_gguf.USER_DEFINED
    else:
        pre = _pre_tokenizer_name(engine, model["ignore_merges"], path)
        fields |= {"model": "gpt2", "pre": pre, "merges": [" ".join(merge) for merge in merges]}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in (fields | _roles(tokenizer, tokens, path)).items()}
    if tokenizer.chat_template:
        metadata["tokenizer.chat_template"] = tokenizer.chat_template
    if tokenizer.tool_template:
        metadata["tokenizer.chat_template.tool_use"] = tokenizer.tool_template
        metadata["tokenizer.chat_templates"] = ["tool_use"]
    if _absorbs_spaces_as_phi3(list(added.values())):
        metadata["general.name"] = "Phi-3"  # which is how a reader knows
    if from_gguf.tokenizer_from_gguf(GGUF(path, metadata, {})).split(_PROBE) != tokenizer.split(_PROBE):
        raise ModelError(f"{path} cannot be converted: as a GGUF vocabulary it would give other tokens")
    return metadata


def _retype_sentencepiece(tokens: list[str], types: NDArray[np.int32], added: dict[int, Any]) -> None:
    """Mark the bytes, and respell added tokens that stand for spaces: a reader matches those on the plain text."""
    types[[number for number, token in enumerate(tokens) if BYTE_TOKEN.fullmatch(token)]] = from_gguf.BYTE
    for number, token in added.items():
        if SPACE in token.content and not token.special:
            if token.normalized:
                tokens[number] = token.content.replace(SPACE, " ")
            else:  # like Gemma's runs of spaces, which only the merges make
                types[number] = from_gguf.NORMAL


def _absorbs_spaces_as_phi3(added: list[Any]) -> bool:
    absorbing = {token.content for token in added if token.rstrip}
    return "</s>" in absorbing and {token.content for token in added} - absorbing >= from_gguf.PHI3_KEEPS_SPACES


def _roles(tokenizer: Tokenizer, tokens: list[str], path: Path) -> dict[str, Any]:
    ends = sorted(number for number in tokenizer.end_ids if 0 <= number < len(tokens))
    eos = next(iter(ends), None) if tokenizer.eos_id is None else tokenizer.eos_id
    # A reader finds the usual end tokens by name. Each of the others needs a key.
    found = named_ends(tokenizer.added, tokenizer.control_ids, tokenizer.chat_template or "")
    listed = [eos, *(number for number in ends if number != eos and number not in found)]
    if len(listed) > len(END_ROLES):
        raise ModelError(f"{path} cannot be converted: GGUF can list {len(END_ROLES)} end tokens, not {listed}")
    ids = {role: tokenizer.added.get(tokenizer.named_tokens.get(name, "")) for name, role in TOKEN_ROLES.items()}
    ids = {role: number for role, number in ids.items() if number is not None and number < len(tokens)}
    ids |= {"bos": tokenizer.bos_id, **dict(zip(END_ROLES, listed))}
    fields: dict[str, Any] = {f"{role}_token_id": number for role, number in ids.items() if number is not None}
    fields["add_bos_token"] = tokenizer.adds_bos and tokenizer.bos_id is not None
    fields["add_eos_token"] = tokenizer.adds_eos and tokenizer.eos_id is not None
    return fields


def _scores(tokens: list[str], merges: list[list[str]]) -> Any:
    """SentencePiece joins the pair whose result scores highest, so a token scores by the first merge that makes it."""
    ranks = {"".join(merge): rank for rank, merge in reversed(list(enumerate(merges)))}
    return np.array([-ranks.get(token, len(merges)) for token in tokens], np.float32)


def _pre_tokenizer_name(engine: Any, ignore_merges: bool, path: Path) -> str:
    """A GGUF file can only name its pre-tokenizer, so look for one that splits text as the engine's does."""

    def agrees(name: str, text: str) -> bool:
        splitters = (engine.pre_tokenizer, PRE_TOKENIZERS[name].splitter())
        ours, theirs = ([word for word, _ in splitter.pre_tokenize_str(text)] for splitter in splitters)
        return ours == theirs

    names = [name for name in PRE_TOKENIZERS if name not in _NEVER_WRITTEN]
    alike = [name for name in names if engine.pre_tokenizer and agrees(name, _PROBE)]
    if not alike:
        raise ModelError(f"{path} cannot be converted: it cuts text into words in a way that has no known name in GGUF")
    return max(
        alike, key=lambda name: (agrees(name, _FINER_PROBE), PRE_TOKENIZERS[name].ignore_merges == ignore_merges)
    )
