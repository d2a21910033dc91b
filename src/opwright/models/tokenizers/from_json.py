"""Build a tokenizer from the tokenizer.json of a model's folder and the settings beside it."""

import codecs
import json
import secrets
from collections.abc import Callable, Container, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken

from opwright.errors import ModelError, require_memory
from opwright.models.formats.fields import Fields
from opwright.models.formats.hub import CONFIG, GENERATION_CONFIG
from opwright.models.formats.sources import open_source, read_small_file
from opwright.models.tokenizers import folder_settings
from opwright.models.tokenizers.bpe import byte_level_piece
from opwright.models.tokenizers.ends import named_ends
from opwright.models.tokenizers.folder_settings import OLD_ADDED_TOKENS, OLD_SPECIAL_TOKENS, SETTINGS, optional_json
from opwright.models.tokenizers.sentencepiece import SPACE, sentencepiece_piece
from opwright.models.tokenizers.tokenizer import Tokenizer
from opwright.models.tokenizers.wordpiece import wordpiece_piece

TOKENIZER = "tokenizer.json"
_TEMPLATES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
_OLD_TEMPLATE = "chat_template.json"
OPTIONAL_FILES = (SETTINGS, GENERATION_CONFIG)
RARE_FILES = (*_TEMPLATES.values(), _OLD_TEMPLATE, OLD_SPECIAL_TOKENS, OLD_ADDED_TOKENS)


def tokenizer_from_folder(folder: Path) -> Tokenizer:
    engine = load_engine(folder)
    settings = folder_settings.read_settings(folder)
    piece = _piece_function(engine, folder / TOKENIZER)
    added = engine.get_added_tokens_decoder()
    added_ids = {token.content: number for number, token in added.items()}
    control = frozenset(number for number, token in added.items() if token.special)
    named = folder_settings.named_tokens(settings)
    # Encoding a letter shows whether the post-processor puts a token before or after a text.
    probe = engine.encode("a")
    framing = [number if is_added else None for number, is_added in zip(probe.ids, probe.special_tokens_mask)] or [None]
    eos = _first(engine.token_to_id(named.get("eos_token", "")), framing[-1])
    template = _chat_template(settings, "default")
    config = optional_json(folder / CONFIG)
    declared = [*_end_ids(optional_json(folder / GENERATION_CONFIG)), *_end_ids(config)]
    declared = declared or _end_ids(config.section("text_config"))  # which may be those of a base model
    # Gemma's runs of spaces are added tokens, and are spelled as the others are.
    literal = {
        number: token.content.encode()
        for number, token in added.items()
        if token.special or piece is not sentencepiece_piece
    }
    return Tokenizer(
        size=max(engine.get_vocab_size(with_added_tokens=False), max(added, default=-1) + 1),
        split=lambda text: engine.encode(text, add_special_tokens=False).ids,
        split_parts=partial(_split_parts, engine),
        piece=lambda number: literal.get(number) or piece(engine.id_to_token(number) or ""),
        added=added_ids,
        control_ids=control,
        end_ids=frozenset(
            [*declared, *named_ends(added_ids, control, template or ""), *([] if eos is None else [eos])]
        ),
        bos_id=_first(framing[0], engine.token_to_id(named.get("bos_token", ""))),
        eos_id=eos,
        adds_bos=settings.flag("add_bos_token", framing[0] is not None),
        adds_eos=settings.flag("add_eos_token", framing[-1] is not None),
        adds_space=piece is wordpiece_piece or any(token.startswith(SPACE) for token in probe.tokens),
        chat_template=template,
        tool_template=_chat_template(settings, "tool_use"),
        named_tokens=named,
        chat_markers=frozenset(settings.texts("chat_control_tokens") if "chat_control_tokens" in settings else ()),
        pair_separator=_pair_separator(engine),
    )


def _pair_separator(engine: Any) -> tuple[int, ...]:
    pair = engine.encode("a", "a")
    inside = [place for place, is_added in enumerate(pair.special_tokens_mask) if not is_added] or [0]
    return tuple(pair.ids[place] for place in range(inside[0], inside[-1]) if place not in inside)


def load_engine(folder: Path) -> Any:
    """A `tokenizers.Tokenizer`, with the folder's settings applied."""
    path = folder / TOKENIZER
    with open_source(path) as (file, _):
        data = file.read()
    require_memory((16 << 20) + 40 * len(data), f"reading {path}")
    try:
        engine = tokenizers.Tokenizer.from_buffer(data.removeprefix(codecs.BOM_UTF8))
    except Exception as error:  # the library raises nothing narrower
        raise ModelError(f"{path} is damaged: {error}") from error
    engine.no_truncation()
    engine.no_padding()
    settings = folder_settings.read_settings(folder)
    byte_level = _piece_function(engine, path) is byte_level_piece
    config = optional_json(folder / CONFIG)
    folder_settings.adjust_splitting(engine, settings, config, byte_level)
    templates = "".join(_chat_template(settings, name) or "" for name in _TEMPLATES)
    folder_settings.add_tokens(engine, settings, config, templates)
    return engine


def _split_parts(engine: Any, parts: Sequence[str | int], banned: Container[str]) -> list[int]:
    """The parts cannot be encoded one by one, since a token may absorb spaces, and only the first text may get one.

    So they go as one text to a twin of the engine, in which the banned tokens have names that no text holds.
    """
    secret = secrets.token_hex(16)
    renamed = {}
    for number, token in engine.get_added_tokens_decoder().items():
        if token.content in banned:
            token = AddedToken(f"<{secret}:{number}>", lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
        renamed[number] = token
    twin = tokenizers.Tokenizer(engine.model)
    twin.normalizer = engine.normalizer
    twin.pre_tokenizer = engine.pre_tokenizer
    twin.add_tokens(list(renamed.values()))
    original = {twin.token_to_id(token.content): number for number, token in renamed.items()}
    text = "".join(part if isinstance(part, str) else renamed[part].content for part in parts)
    encoding = twin.encode(text)
    ids = []
    for number, token, (start, stop) in zip(encoding.ids, encoding.tokens, encoding.offsets):
        if token in banned and token in text[start:stop]:  # the merges have rebuilt it
            ids += [each.id for character in token for each in engine.model.tokenize(character)]
        else:
            ids.append(original.get(number, number))
    return ids


def _first(*ids: int | None) -> int | None:
    return next((number for number in ids if number is not None), None)


def _piece_function(engine: Any, path: Path) -> Callable[[str], bytes]:
    decoder = json.loads(engine.decoder.__getstate__()) if engine.decoder else {"type": "none"}
    kinds = {step["type"] for step in decoder.get("decoders", [decoder])}
    if "ByteLevel" in kinds:
        return byte_level_piece
    if kinds & {"ByteFallback", "Metaspace"}:
        return sentencepiece_piece
    if "WordPiece" in kinds:
        return wordpiece_piece
    raise ModelError(
        f"{path}: decoder {decoder['type']!r} is not supported, only byte-level BPE, SentencePiece and WordPiece"
    )


def _end_ids(fields: Fields) -> list[int]:
    value = fields.get("eos_token_id", [])
    ids = value if isinstance(value, list) else [value]
    if not all(type(number) is int for number in ids):
        fields.refuse("eos_token_id", "an integer or a list of them")
    return ids


def _chat_template(settings: Fields, name: str) -> str | None:
    """A file of its own comes first, then the settings, then chat_template.json."""
    folder = settings.path.parent
    if (path := folder / _TEMPLATES[name]).exists():
        return read_small_file(path).decode("utf-8-sig", "replace")
    source = settings if "chat_template" in settings else optional_json(folder / _OLD_TEMPLATE)
    templates = source.get("chat_template", "")
    if isinstance(templates, list):
        templates = {str(entry.get("name")): entry.get("template") for entry in templates if isinstance(entry, dict)}
    elif not isinstance(templates, dict):
        templates = {"default": source.text("chat_template", "")}
    return Fields(templates, source.path).text(name, "") or None
