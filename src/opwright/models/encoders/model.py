"""A text encoder, from texts to their embeddings or to their relevance to a query."""

import os
from collections.abc import Callable, Iterable, Mapping, Set
from types import MappingProxyType

import numpy as np

from opwright import Device
from opwright.errors import ArgumentError, ArgumentTypeError, ModelError, require, type_name
from opwright.models.encoders.from_folder import fetch, parts_from_folder
from opwright.models.encoders.from_gguf import parts_from_gguf
from opwright.models.encoders.parts import Options
from opwright.models.encoders.texts import Tokens
from opwright.models.formats.parameters import Array, product_dtype

#: So many texts are tokenised and sorted by length together, which bounds the memory that a call takes.
_TEXTS_AT_ONCE = 4096


class TextEncoder:
    """An embedding model or a reranker. Get one from `ow.models.load`. Several threads may call it at once."""

    def __init__(
        self, model: str | os.PathLike[str], device: Device, dtype: object, fallback: bool, quantize: str | None
    ) -> None:
        options = Options(device, product_dtype(dtype), quantize, fallback)
        path = fetch(model)
        is_folder = path.is_dir() or path.suffix == ".safetensors"
        self._name = os.fspath(model)
        self._parts = parts = parts_from_folder(path, options) if is_folder else parts_from_gguf(path, options)
        self._run = parts.network.with_head(parts.head)
        self.device = device
        #: Whether it has `rerank`. Any other has `embed`.
        self.is_reranker = parts.pairing is not None
        #: The length of an embedding, or a reranker's number of scores for each document.
        self.width = min(parts.head.width, parts.kept_width or parts.head.width)
        #: The length limit that the model's files state, in tokens, with the special ones and any prompt.
        self.max_length = parts.max_length
        #: The texts that the model's files say to put before each kind of input, such as "query".
        self.prompts: Mapping[str, str] = MappingProxyType(parts.prompts)

    def embed(
        self,
        texts: str | Iterable[str],
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        normalize: bool | None = None,
        max_length: int | None = None,
        truncate: bool = True,
    ) -> Array:
        """The embeddings as float32 [texts, width], or [width] for one string.

        Before each text goes `prompt`, or the one of `prompts` that is named, or the model's default.
        `normalize` says whether to scale each embedding to length 1, and None leaves that to the model's files.
        A text of more than `max_length` tokens is cut to that. With `truncate=False` it raises an error instead.
        """
        if self.is_reranker:
            raise ModelError(f"{self._name} is a reranker: it has rerank(query, documents), and gives no embeddings")
        if normalize is not None:
            _require_flag("normalize", normalize)
        prefix = self._prompt(prompt_name, prompt)
        limit = self._limit(max_length)
        rows = self._rows("texts", texts, lambda some: self._parts.framing.singles(some, prefix, limit), truncate)
        if normalize is None and self._parts.head.normalizes:
            rows = _unit_length(rows)
        rows = np.ascontiguousarray(rows[:, : self.width])
        rows = _unit_length(rows) if normalize else rows
        return rows[0] if isinstance(texts, str) else rows

    def rerank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        max_length: int | None = None,
        truncate: bool = True,
    ) -> Array:
        """Each document's score as float32 [documents], in their order. A higher one is more relevant to the query.

        A classifier with several labels gives [documents, labels]. The options are those of `embed`.
        """
        pairing = self._parts.pairing
        if pairing is None:
            raise ModelError(f"{self._name} is an embedding model, not a reranker: compare the results of embed(texts)")
        _require_text("query", query)
        if isinstance(documents, str):
            raise ArgumentTypeError(f"documents must be a list of strings, not the one string {documents!r:.40}")
        prefix = self._prompt(prompt_name, prompt)
        limit = self._limit(max_length)
        rows = self._rows("documents", documents, lambda some: pairing(query, some, prefix, limit), truncate)
        return rows[:, 0] if self.width == 1 else rows

    def tokenize(self, text: str) -> list[int]:
        """A text's token ids, with the special ones around it, and with no prompt or truncation."""
        _require_text("text", text)
        framing = self._parts.framing
        return [*framing.before, *framing.split([text])[0], *framing.after]

    def _prompt(self, name: str | None, prompt: str | None) -> str:
        if prompt is not None:
            require(name is None, f"prompt is {prompt!r:.40} and prompt_name is {name!r}: give only one")
            _require_text("prompt", prompt)
            return prompt
        if name is None:
            return self._parts.default_prompt
        _require_text("prompt_name", name)
        known = ", ".join(map(repr, self.prompts)) or "none; give the text itself as prompt"
        require(name in self.prompts, f"prompt_name is {name!r}, and the model's files name {known}")
        return self.prompts[name]

    def _limit(self, max_length: int | None) -> int:
        limit = self.max_length if max_length is None else max_length
        if isinstance(limit, bool) or not isinstance(limit, int | np.integer):
            raise ArgumentTypeError(f"max_length must be an integer, not {limit!r}")
        most = self._parts.network.most_length or limit
        require(limit <= most, f"max_length is {limit}, and the model has positions for {most} tokens")
        return int(limit)

    def _rows(
        self, name: str, given: str | Iterable[str], tokenize: Callable[[list[str]], list[Tokens]], truncate: bool
    ) -> Array:
        _require_flag("truncate", truncate)
        texts = _listed(name, given)
        rows = np.empty((len(texts), self._parts.head.width), np.float32)
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            some = tokenize(texts[start : start + _TEXTS_AT_ONCE])
            for number, tokens in enumerate(some, start):
                if fault := self._fault(tokens, truncate):
                    raise ArgumentError(f"{name}[{number}] ({texts[number]!r:.40}) {fault}")
            rows[start : start + len(some)] = self._run(some)
        return rows

    def _fault(self, tokens: Tokens, truncate: bool) -> str | None:
        if not tokens.ids:
            return "has no tokens, and this model adds none"
        if not truncate and tokens.full_length > len(tokens.ids):
            length = f"{tokens.full_length} tokens{' with the query' * self.is_reranker}"
            return f"has {length}, over the limit of {len(tokens.ids)}"
        if max(tokens.ids) >= self._parts.network.vocabulary:
            return f"has the token {max(tokens.ids)}, which the tokenizer knows and the weights do not"
        return None


def _listed(name: str, given: str | Iterable[str]) -> list[str]:
    if not isinstance(given, Iterable) or isinstance(given, bytes | Mapping | Set):
        raise ArgumentTypeError(f"{name} must be a list of strings, not {type_name(given)}")
    axes = getattr(given, "ndim", 1)
    if axes != 1 and not isinstance(given, str):  # a data frame would give the names of its columns
        raise ArgumentTypeError(f"{name} must be a list of strings, not {type_name(given)} with {axes} axes")
    texts = [given] if isinstance(given, str) else list(given)
    for number, text in enumerate(texts):
        _require_text(f"{name}[{number}]", text)
    return texts


def _require_text(name: str, text: object) -> None:
    if not isinstance(text, str):
        raise ArgumentTypeError(f"{name} must be a string, not {text!r:.40}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ArgumentError(f"{name} is not valid Unicode: {text[error.start]!r} at index {error.start}") from None


def _require_flag(name: str, value: object) -> None:
    if not isinstance(value, bool | np.bool_):
        raise ArgumentTypeError(f"{name} must be True or False, not {value!r}")


def _unit_length(rows: Array) -> Array:
    return np.asarray(rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12))
