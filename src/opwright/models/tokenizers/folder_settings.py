"""Apply the settings beside a tokenizer.json to its engine, as transformers does."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, normalizers, pre_tokenizers

from opwright.errors import ModelError
from opwright.models.formats.fields import Fields
from opwright.models.formats.sources import read_json
from opwright.models.tokenizers.keys import FOLDER_KEYS, TOKEN_ROLES
from opwright.models.tokenizers.sentencepiece import SPACE

SETTINGS = "tokenizer_config.json"
#: transformers reads these two only if the settings have no `added_tokens_decoder`.
OLD_SPECIAL_TOKENS = "special_tokens_map.json"
OLD_ADDED_TOKENS = "added_tokens.json"
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_TOKEN_GROUPS = ("additional_special_tokens", "extra_special_tokens", "model_specific_special_tokens")
_MISTRAL_TYPES = ("mistral", "mistral3", "ministral")
#: For these model types transformers takes tokenizer.json as it is, whatever class the settings name.
_IGNORE_THE_CLASS = (*_MISTRAL_TYPES, "ministral3", "mixtral", "phi3", "granite", "granitemoe", "smolvlm")
#: Each setting, with its name in BERT's normaliser.
_BERT_OPTIONS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_MISTRAL_WORDS = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def optional_json(path: Path) -> Fields:
    return Fields(read_json(path) if path.exists() else {}, path)


def read_settings(folder: Path) -> Fields:
    values = dict(optional_json(folder / SETTINGS).values)
    if "added_tokens_decoder" not in values:
        values |= optional_json(folder / OLD_SPECIAL_TOKENS).values
    own_tokens = {
        key: value
        for key, value in values.items()
        if key.endswith("_token") and key not in FOLDER_KEYS and isinstance(value, str | dict)
    }
    return Fields({**FOLDER_KEYS.screen(Fields(values, folder / SETTINGS)).values, **own_tokens}, folder / SETTINGS)


def named_tokens(settings: Fields) -> dict[str, str]:
    """Such as `eos_token`, which a chat template may use."""
    return {name: token.content for name, token in _special_tokens(settings) if name}


def add_tokens(engine: Any, settings: Fields, config: Fields, templates: str) -> None:
    """Add the tokens that only the settings list, and make whole tokens of the special ones that they name.

    Where the two files disagree on an id, tokenizer.json decides.
    """
    known = {token.content: token for token in engine.get_added_tokens_decoder().values()}
    special = {token.content: token for _, token in _special_tokens(settings)}
    embeddings = config.section("text_config").integer("vocab_size", config.integer("vocab_size", 2**31 - 1))
    for number, token, path in sorted(_listed_tokens(settings, known), key=lambda entry: entry[0]):
        text = token.content
        if engine.token_to_id(text) is None and (number != engine.get_vocab_size() or number >= embeddings):
            # People add or rename a token in one file alone. It matters only if chats are written with it.
            if text in templates:
                raise ModelError(f"{path} gives {text!r} the id {number}, but tokenizer.json has no such token")
            continue
        token.special = token.special or text in special
        if repr(token) != repr(known.get(text)):
            engine.add_tokens([token])
            known[text] = token
    for text, token in special.items():
        if text not in known and engine.token_to_id(text) is not None:  # else it would have no embedding
            # Some models pad with an ordinary token such as "!", which must still show in an answer.
            token.special = text.startswith(("<", "[")) and text.endswith((">", "]"))
            engine.add_tokens([token])


def _listed_tokens(settings: Fields, known: dict[str, Any]) -> Iterator[tuple[int, Any, Path]]:
    if "added_tokens_decoder" in settings:
        listed = settings.section("added_tokens_decoder")
        for key in listed.values:
            if not key.isdecimal():
                settings.refuse("added_tokens_decoder", "an object whose keys are token ids")
            yield int(key), _token(listed, key), settings.path
    else:
        listed = optional_json(settings.path.with_name(OLD_ADDED_TOKENS))
        for text in sorted(listed.values.keys() - known.keys()):
            yield listed.integer(text, least=0), AddedToken(_valid(text)), listed.path


def _special_tokens(settings: Fields) -> Iterator[tuple[str | None, Any]]:
    """Each with its name, unless it comes from a list."""
    for key in settings.values:
        if key in settings and (key in TOKEN_ROLES or key not in FOLDER_KEYS):
            yield key, _token(settings, key)
    for key in _TOKEN_GROUPS:
        if isinstance(group := settings.get(key), list):
            yield from ((None, _token(Fields({key: entry}, settings.path), key)) for entry in group)
        else:
            named = settings.section(key)
            yield from ((name, _token(named, name)) for name in named.values if name in named)


def _token(fields: Fields, key: str) -> Any:
    if not isinstance(fields.get(key), dict):
        return AddedToken(_valid(fields.text(key)), special=True)
    entry = fields.section(key)
    flags = {flag: entry.flag(flag, False) for flag in _TOKEN_FLAGS if flag in entry}
    return AddedToken(_valid(entry.text("content")), **flags)


def _valid(text: str) -> str:
    """JSON can spell half of a surrogate pair, which the engine does not take."""
    return text.encode(errors="replace").decode()


def adjust_splitting(engine: Any, settings: Fields, config: Fields, byte_level: bool) -> None:
    """A few settings override how tokenizer.json splits text, but only for certain classes and model types."""
    kind = settings.text("tokenizer_class", "").removesuffix("Fast")
    family = str(config.get("model_type"))
    if isinstance(engine.normalizer, normalizers.BertNormalizer):
        for key, option in _BERT_OPTIONS.items():
            if key in settings:
                setattr(engine.normalizer, option, settings.flag(key, True))
    elif not byte_level:
        stated = "legacy" in settings or "add_prefix_space" in settings
        if stated and kind == "LlamaTokenizer" and family not in _IGNORE_THE_CLASS:
            where = "always" if settings.flag("legacy", False) else "first"
            scheme = where if settings.flag("add_prefix_space", True) else "never"
            engine.normalizer = None
            engine.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, prepend_scheme=scheme, split=False)
    elif family in _MISTRAL_TYPES and settings.flag("fix_mistral_regex", False):
        words = pre_tokenizers.Split(tokenizers.Regex(_MISTRAL_WORDS), "isolated")
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        engine.pre_tokenizer = pre_tokenizers.Sequence([words, to_bytes])
    elif kind in ("Qwen2Tokenizer", "GPT2Tokenizer"):
        adds_space = engine.encode("a").ids == engine.encode(" a").ids
        if settings.flag("add_prefix_space", False) and not adds_space:
            settings.refuse("add_prefix_space", "false, as tokenizer.json adds no space")
