"""A folder's tokenizer as GGUF metadata."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from opwright.errors import ModelError
from opwright.models.formats.gguf import GGUF
from opwright.models.tokenizers import from_gguf
from opwright.models.tokenizers.byte_bpe import SCHEMES, word_cutter
from opwright.models.tokenizers.from_json import TOKENIZER, load_engine
from opwright.models.tokenizers.sentencepiece import BYTE_TOKEN
from opwright.models.tokenizers.tokenizer import Tokenizer

#: A text that each of the schemes cuts in its own way.
_PROBE = (
    "It's HE'LL we've camelCase HTTPServer 1234567 x 89 3.14159, a+b<=c; (paren) \"quoted\"!\n/next\n\n"
    "  two   three\t\ttabs \r\n café привет 中文。 \U0001f600 "
)


def vocabulary_metadata(folder: Path, tokenizer: Tokenizer, size: int) -> dict[str, Any]:
    """It is padded to `size` tokens, since llama.cpp wants one for each embedding."""
    path = folder / TOKENIZER
    engine = load_engine(path)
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
        types[[number for number, token in enumerate(tokens) if BYTE_TOKEN.fullmatch(token)]] = from_gguf.BYTE
        if (unknown := engine.token_to_id(model["unk_token"] or "")) is not None:
            fields["unknown_token_id"], types[unknown] = unknown, from_gguf.UNKNOWN
    else:
        scheme = _scheme(engine, model["ignore_merges"], path)
        fields |= {"model": "gpt2", "pre": scheme, "merges": [" ".join(merge) for merge in merges]}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in (fields | _framing(tokenizer, tokens)).items()}
    if tokenizer.chat_template:
        metadata["tokenizer.chat_template"] = tokenizer.chat_template
    if from_gguf.tokenizer_from_gguf(GGUF(path, metadata, {})).encode(_PROBE) != tokenizer.encode(_PROBE):
        raise ModelError(f"{path} cannot be converted: as a GGUF vocabulary it would give other tokens")
    return metadata


def _framing(tokenizer: Tokenizer, tokens: list[str]) -> dict[str, Any]:
    # A reader knows the usual end tokens by name, and a file has room for two more.
    ends = sorted(number for number in tokenizer.end_ids if 0 <= number < len(tokens))
    eos = next(iter(ends), None) if tokenizer.eos_id is None else tokenizer.eos_id
    more = [number for number in ends if number != eos and tokens[number] not in from_gguf.END_TOKENS]
    ids = {"bos": tokenizer.bos_id, "eos": eos, **dict(zip(("eot", "eom"), more))}
    fields: dict[str, Any] = {f"{role}_token_id": number for role, number in ids.items() if number is not None}
    fields["add_bos_token"] = tokenizer.adds_bos and tokenizer.bos_id is not None
    fields["add_eos_token"] = tokenizer.adds_eos and tokenizer.eos_id is not None
    return fields


def _scores(tokens: list[str], merges: list[list[str]]) -> Any:
    """SentencePiece joins the pair whose result scores highest, so a token scores by the first merge that makes it."""
    ranks = {"".join(merge): rank for rank, merge in reversed(list(enumerate(merges)))}
    return np.array([-ranks.get(token, len(merges)) for token in tokens], np.float32)


def _scheme(engine: Any, whole_words: bool, path: Path) -> str:
    """A GGUF file can only name how text is cut into words. Find the name by what the cutting does."""
    words = engine.pre_tokenizer and engine.pre_tokenizer.pre_tokenize_str(_PROBE)
    alike = [
        name
        for name, scheme in SCHEMES.items()
        if words and [word for word, _ in word_cutter(scheme).pre_tokenize_str(_PROBE)] == [word for word, _ in words]
    ]
    if not alike:
        raise ModelError(f"{path} cannot be converted: it cuts text into words in a way that has no known name in GGUF")
    return min(alike, key=lambda name: SCHEMES[name].whole_words != whole_words)
