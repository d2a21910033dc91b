"""Build a tokenizer from the tokenizer.json of a model's folder and the settings beside it."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tokenizers

from opwright.errors import ModelError
from opwright.models.formats.fields import Fields
from opwright.models.formats.sources import open_source, read_json, read_small_file
from opwright.models.tokenizers.byte_bpe import byte_level_piece
from opwright.models.tokenizers.sentencepiece import SPACE, sentencepiece_piece
from opwright.models.tokenizers.tokenizer import Tokenizer

TOKENIZER = "tokenizer.json"
_SETTINGS, _GENERATION, _TEMPLATE = "tokenizer_config.json", "generation_config.json", "chat_template.jinja"
OPTIONAL_FILES = (_SETTINGS, _GENERATION, _TEMPLATE)


def tokenizer_from_folder(folder: Path) -> Tokenizer:
    engine = load_engine(folder / TOKENIZER)
    settings, generation, config = (_optional_json(folder / name) for name in (_SETTINGS, _GENERATION, "config.json"))
    piece = _piece_function(engine, folder / TOKENIZER)
    added = engine.get_added_tokens_decoder()
    # What the file does around a text shows in how it encodes one.
    probe = engine.encode("a")
    framing = [number if is_added else None for number, is_added in zip(probe.ids, probe.special_tokens_mask)] or [None]
    bos = _first(framing[0], _named_id(engine, settings, "bos_token"))
    eos = _first(_named_id(engine, settings, "eos_token"), framing[-1])
    return Tokenizer(
        size=max(engine.get_vocab_size(with_added_tokens=False), max(added, default=-1) + 1),
        split=lambda text: engine.encode(text, add_special_tokens=False).ids,
        piece=lambda number: (
            added[number].content.encode() if number in added else piece(engine.id_to_token(number) or "")
        ),
        control_ids=frozenset(number for number, token in added.items() if token.special),
        end_ids=frozenset([*_end_ids(generation), *_end_ids(config), *([] if eos is None else [eos])]),
        bos_id=bos,
        eos_id=eos,
        adds_bos=settings.flag("add_bos_token", framing[0] is not None),
        adds_eos=settings.flag("add_eos_token", framing[-1] is not None),
        adds_space=any(token.startswith(SPACE) for token in probe.tokens),
        chat_template=_chat_template(folder, settings),
    )


def load_engine(path: Path) -> Any:
    with open_source(path) as (file, _):
        data = file.read()
    try:
        engine = tokenizers.Tokenizer.from_buffer(data)
    except Exception as error:  # the library raises nothing narrower
        raise ModelError(f"{path} is damaged: {error}") from error
    engine.no_truncation()
    engine.no_padding()
    return engine


def _optional_json(path: Path) -> Fields:
    return Fields(read_json(path) if path.exists() else {}, path)


def _first(*ids: int | None) -> int | None:
    return next((number for number in ids if number is not None), None)


def _piece_function(engine: Any, path: Path) -> Callable[[str], bytes]:
    decoder = json.loads(engine.decoder.__getstate__()) if engine.decoder else {"type": "none"}
    kinds = {step["type"] for step in decoder.get("decoders", [decoder])}
    if "ByteLevel" in kinds:
        return byte_level_piece
    if kinds & {"ByteFallback", "Metaspace"}:
        return sentencepiece_piece
    raise ModelError(f"{path}: decoder {decoder['type']!r} is not supported, only byte-level BPE and SentencePiece")


def _named_id(engine: Any, settings: Fields, key: str) -> int | None:
    token = settings.section(key).text("content") if isinstance(settings.get(key), dict) else settings.text(key, "")
    number: int | None = engine.token_to_id(token.encode(errors="replace").decode())
    return number


def _end_ids(fields: Fields) -> list[int]:
    value = fields.get("eos_token_id", [])
    ids = value if isinstance(value, list) else [value]
    if not all(type(number) is int for number in ids):
        fields.refuse("eos_token_id", "an integer or a list of them")
    return ids


def _chat_template(folder: Path, settings: Fields) -> str | None:
    if (folder / _TEMPLATE).exists():
        return read_small_file(folder / _TEMPLATE).decode("utf-8-sig", "replace")
    if not isinstance(settings.get("chat_template"), list):
        return settings.text("chat_template", "") or None
    for entry in settings.get("chat_template"):
        match entry:
            case {"name": "default", "template": str(template)}:
                return template
    return None
