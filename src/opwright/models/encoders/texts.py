"""From a text, or a pair of them, to the tokens that an encoder reads, cut to its length limit."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import normalizers

from opwright.errors import ModelError, require
from opwright.models.tokenizers.folder_settings import SETTINGS, optional_json
from opwright.models.tokenizers.from_json import TOKENIZER, load_engine
from opwright.models.tokenizers.tokenizer import Tokenizer


class Tokens(NamedTuple):
    ids: list[int]
    #: How many there were before truncation.
    full_length: int
    #: The tokens from here on have type 1, which marks the second text of a pair.
    first_length: int
    #: How many of the first tokens pooling leaves out.
    unpooled: int = 0


@dataclass(frozen=True)
class Framing:
    """A vocabulary, and the special tokens that go around texts, such as BERT's `[CLS] first [SEP] second [SEP]`."""

    #: Each text's ids, with nothing around them.
    split: Callable[[list[str]], list[list[int]]]
    before: list[int]
    between: list[int]
    after: list[int]
    #: How many of `between` have the first text's type. None if all of a pair has.
    first_between: int | None = None
    #: Whether a text that is too long loses its start, and not its end.
    cuts_start: bool = False
    #: The length limit that the tokenizer's files state.
    limit: int | None = None
    #: Whether a prompt's tokens are pooled with the text's.
    pools_prompt: bool = True

    def singles(self, texts: list[str], prompt: str, limit: int) -> list[Tokens]:
        added = len(self.before) + len(self.after)
        room = room_for_text(limit, added)
        unpooled = len(self.before) + len(self.split([prompt])[0]) if prompt and not self.pools_prompt else 0
        return [
            Tokens([*self.before, *self._cut(ids, room), *self.after], added + len(ids), limit, unpooled)
            for ids in self.split([prompt + text for text in texts])
        ]

    def pairs(self, query: str, documents: list[str], prompt: str, limit: int) -> list[Tokens]:
        first, *others = self.split([prompt + query, *documents])
        return [self._pair(first, second, limit) for second in others]

    def _pair(self, first: list[int], second: list[int], limit: int) -> Tokens:
        """The longer text is cut first, as by transformers' "longest_first"."""
        added = len(self.before) + len(self.between) + len(self.after)
        room = room_for_text(limit, added)
        full_length = added + len(first) + len(second)
        if len(first) > len(second):
            second = self._cut(second, room // 2)
            first = self._cut(first, room - len(second))
        else:
            first = self._cut(first, room // 2)
            second = self._cut(second, room - len(first))
        first_length = limit if self.first_between is None else len(self.before) + len(first) + self.first_between
        return Tokens([*self.before, *first, *self.between, *second, *self.after], full_length, first_length)

    def _cut(self, ids: list[int], room: int) -> list[int]:
        return ids[max(len(ids) - room, 0) :] if self.cuts_start else ids[:room]


def room_for_text(limit: int, added: int) -> int:
    require(limit > added, f"max_length is {limit}, and must be more than the {added} tokens that the model adds")
    return limit - added


def framing_from_folder(folder: Path, lower_case: bool) -> Framing:
    engine = load_engine(folder)
    if lower_case:
        engine.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [engine.normalizer])])
    settings = optional_json(folder / SETTINGS)
    before, between, after, types = _special_tokens(engine, folder)
    has_types = "model_input_names" not in settings or "token_type_ids" in settings.texts("model_input_names")
    first_between = types[len(before) + 1 : len(before) + 1 + len(between)].count(0)
    limit_key = "model_max_length" if "model_max_length" in settings else "max_len"
    return Framing(
        split=partial(_split, engine),
        before=before,
        between=between,
        after=after,
        first_between=first_between if has_types and any(types) else None,
        cuts_start=settings.text("truncation_side", "right") == "left",
        limit=int(settings.positive(limit_key)) if limit_key in settings else None,
    )


def _split(engine: Any, texts: list[str]) -> list[list[int]]:
    if len(texts) <= 2:  # not worth waking the library's threads
        return [engine.encode(text, add_special_tokens=False).ids for text in texts]
    return [each.ids for each in engine.encode_batch_fast(texts, add_special_tokens=False)]


def _special_tokens(engine: Any, folder: Path) -> tuple[list[int], list[int], list[int], list[int]]:
    """Those before, between and after the texts of a pair of one token each, and the types of all its tokens."""
    letter = engine.encode("a", add_special_tokens=False)
    letter.truncate(1)
    pair = engine.post_process(letter, letter)
    texts = [at for at, is_special in enumerate(pair.special_tokens_mask) if not is_special]
    if len(texts) != 2:
        raise ModelError(f"{folder / TOKENIZER}: its post_processor does not hold each text of a pair once")
    single = engine.post_process(letter)
    at = single.special_tokens_mask.index(0)
    return single.ids[:at], pair.ids[texts[0] + 1 : texts[1]], single.ids[at + 1 :], pair.type_ids


def framing_from_gguf(tokenizer: Tokenizer) -> Framing:
    """As in llama.cpp, every token has type 0."""
    return Framing(
        split=lambda texts: [tokenizer.split(text) for text in texts],
        before=[tokenizer.bos_id] if tokenizer.adds_bos and tokenizer.bos_id is not None else [],
        between=list(tokenizer.pair_separator),
        after=[tokenizer.eos_id] if tokenizer.adds_eos and tokenizer.eos_id is not None else [],
    )
