"""One view of a language model, whichever format holds it."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from opwright.errors import ModelError, warn
from opwright.models.formats.common_keys import REMOVE_THE_KEY
from opwright.models.formats.derived import Weight
from opwright.models.formats.fields import Fields
from opwright.models.formats.gguf import GGUF, read_gguf
from opwright.models.formats.hub import ADAPTER_CONFIG, CONFIG, GENERATION_CONFIG, locate
from opwright.models.formats.quantized.methods import plain_weights
from opwright.models.formats.safetensors import read_safetensors
from opwright.models.formats.sources import read_json
from opwright.models.formats.stored import StoredTensor
from opwright.models.llm.architecture import EMBEDDING, HEAD, Architecture
from opwright.models.llm.keys import GENERATION_KEYS
from opwright.models.llm.reading import from_config, read_config, read_metadata
from opwright.models.llm.settings import Settings
from opwright.models.llm.weights import Slot, Tensors, find_weights
from opwright.models.tokenizers.from_gguf import tokenizer_from_gguf
from opwright.models.tokenizers.from_json import OPTIONAL_FILES, RARE_FILES, TOKENIZER, tokenizer_from_folder
from opwright.models.tokenizers.tokenizer import Tokenizer

#: A multimodal model nests the language model's names, and a model without a head has them bare.
_RENAMES = (
    (r"^(model\.)?language_model\.lm_head\.", "lm_head."),
    (r"^(model\.)?(language_model|text_model)\.(model\.)?", "model."),
    (r"^(embed_tokens|layers|norm)\.", r"model.\1."),
)
#: The other parts of a multimodal model.
_TOWERS = r"^(model\.)?(vision_\w+|visual|connector|multi_modal_projector|audio_tower|embed_vision|embed_audio)\."
_HEADS = ("lm_head.", "output.", "cls.output.")
#: Old checkpoints store RoPE's frequencies. transformers, too, computes them from the settings instead.
_FREQUENCIES = r"rotary_emb\.inv_freq$"


class Scope(NamedTuple):
    """The slots of one layer or of the rest, and what their names start with here and in each format."""

    slots: list[Slot]
    ours: str = ""
    in_gguf: str = ""
    in_safetensors: str = ""


def scopes(architecture: Architecture) -> Iterator[Scope]:
    embedding, *rest = architecture.slots()
    yield Scope([embedding])
    for number, layer in enumerate(architecture.layers):
        yield Scope(list(layer.slots()), f"layers.{number}.", f"blk.{number}.", f"model.layers.{number}.")
    yield Scope(rest)


def named_slots(architecture: Architecture) -> dict[str, Slot]:
    return {scope.ours + slot.name: slot for scope in scopes(architecture) for slot in scope.slots}


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    architecture: Architecture
    settings: Settings = field(repr=False)
    #: By their slots' names, with `layers.N.` before those of a layer.
    weights: dict[str, Weight] = field(repr=False)
    gguf: GGUF | None = field(repr=False)
    #: A folder's rules for generating.
    generation: Fields | None = field(default=None, repr=False)
    #: The folder of an adapter that brings a tokenizer.
    adapter_vocabulary: Path | None = None
    #: The slots of the parts that some weights run as, if they have been taken apart.
    part_slots: Mapping[str, Slot] = field(default_factory=dict, repr=False)

    @property
    def is_gguf(self) -> bool:
        return self.gguf is not None

    @cached_property
    def slots(self) -> dict[str, Slot]:
        return {**named_slots(self.architecture), **self.part_slots}

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """Built on first use, so a model without a vocabulary still runs on token ids."""
        tokenizer = tokenizer_from_gguf(self.gguf) if self.gguf else tokenizer_from_folder(self.path)
        if self.adapter_vocabulary:  # its folder lacks the settings that may name more end tokens
            own = tokenizer_from_folder(self.adapter_vocabulary)
            template = own.chat_template or tokenizer.chat_template
            tokenizer = replace(own, end_ids=own.end_ids | tokenizer.end_ids, chat_template=template)
        # People add a padding token and leave the embeddings as they were. Only a text that holds it is refused.
        rows = self.architecture.vocabulary
        if not all(number in tokenizer.control_ids for number in range(rows, tokenizer.size)):
            raise ModelError(f"{self.path} has {tokenizer.size} tokens but only {rows} embeddings")
        return tokenizer

    @cached_property
    def suppressed(self) -> list[int]:
        """The tokens that are never generated."""
        fields = Fields(self.gguf.metadata, self.path, "tokenizer.ggml.") if self.gguf else self.generation
        listed = fields.integers("suppress_tokens") if fields else []
        return [int(token) for token in listed if 0 <= token < self.architecture.vocabulary]

    @cached_property
    def stop_strings(self) -> list[str]:
        """Those that the files give for every answer, but for the ones that are end tokens already."""
        if self.generation is None or not (given := self.generation.get("stop_strings")):
            return []
        stops = [given] if isinstance(given, str) else self.generation.texts("stop_strings")
        return [stop for stop in stops if stop and self.tokenizer.added.get(stop) not in self.tokenizer.end_ids]

    def check_generation(self, prompt_tokens: int) -> None:
        """Refuse a rule that is not implemented, such as banned tokens, if it could change this prompt's answer."""
        if self.generation is None:
            return
        rules = dict(self.generation.values)
        if type(least := rules.get("min_length")) is int and least <= prompt_tokens:  # it counts the prompt too
            del rules["min_length"]
        GENERATION_KEYS.screen(Fields(rules, self.generation.path), advice=REMOVE_THE_KEY)


def open_checkpoint(model: str | os.PathLike[str], *, headless: bool = False, is_adapted: bool = False) -> Checkpoint:
    """Open a GGUF file, a safetensors folder or a model on the hub. Weights stay on disk.

    `headless` is for a model that only gives hidden states. Its head is left out, and need not be there.
    """
    path = locate(model, [TOKENIZER], OPTIONAL_FILES, read_config, RARE_FILES)
    if not path.is_dir() and path.suffix != ".safetensors":
        file = read_gguf(path)
        architecture, settings = read_metadata(file)
        rest = {name: tensor for name, tensor in file.tensors.items() if name not in settings.vectors}
        return Checkpoint(path, architecture, settings, _weights(architecture, rest, path, True, headless), file)
    stored = read_safetensors(path)
    folder = path if path.is_dir() else path.parent
    config = Fields(read_json(folder / CONFIG), folder / CONFIG)
    architecture, settings = from_config(config)
    # No refusal, as an adapter is often left beside the weights that it was merged into.
    if (folder / ADAPTER_CONFIG).exists() and not is_adapted:
        warn(f"{folder / ADAPTER_CONFIG}: the adapter is not applied unless it is given as the adapter")
    tensors = renamed(architecture, plain_weights(stored, config), is_multimodal="text_config" in config)
    if architecture.tied:
        _tie(tensors)
        architecture.tied = HEAD not in tensors
    weights = _weights(architecture, tensors, folder, False, headless)
    rules = folder / (GENERATION_CONFIG if (folder / GENERATION_CONFIG).exists() else CONFIG)
    return Checkpoint(folder, architecture, settings, weights, None, Fields(read_json(rules), rules))


def usual_name(architecture: Architecture, name: str) -> str:
    """A safetensors name as the architecture's slots spell it."""
    for pattern, replacement in (*_RENAMES, *architecture.renames):
        name = re.sub(pattern, replacement, name)
    return name


def renamed(architecture: Architecture, stored: Mapping[str, Weight], is_multimodal: bool) -> dict[str, Weight]:
    dropped = re.compile(f"{_FREQUENCIES}|{_TOWERS}" if is_multimodal else _FREQUENCIES)
    tensors: dict[str, Weight] = {}
    for name, tensor in stored.items():
        if not dropped.search(name) and (first := tensors.setdefault(usual_name(architecture, name), tensor)) != tensor:
            raise ModelError(f"{tensor.where} and {first.name!r} are two names for one weight")
    return tensors


def _tie(tensors: dict[str, Weight]) -> None:
    """As in transformers, either of the pair stands for both, and two that differ are not tied."""
    head, embedding = tensors.get(HEAD), tensors.get(EMBEDDING)
    if head and not embedding:
        tensors[EMBEDDING] = tensors.pop(HEAD)
    elif isinstance(head, StoredTensor) and isinstance(embedding, StoredTensor) and head.equals(embedding):
        del tensors[HEAD]


def _weights(
    architecture: Architecture, stored: Mapping[str, Weight], path: Path, is_gguf: bool, headless: bool
) -> dict[str, Weight]:
    if headless:
        stored = {name: tensor for name, tensor in stored.items() if not name.startswith(_HEADS)}
        architecture.tied = True
    return weights_of(architecture, stored, path, is_gguf)


def weights_of(
    architecture: Architecture, stored: Mapping[str, Weight], path: Path, is_gguf: bool, partial: bool = False
) -> dict[str, Weight]:
    """By their slots' names. With `partial`, as for an adapter, any may be missing."""
    tensors = Tensors(stored, path, set())
    weights: dict[str, Weight] = {}
    for scope in scopes(architecture):
        slots = [slot._replace(required=False, declared=True) for slot in scope.slots] if partial else scope.slots
        found = find_weights(slots, tensors.within(scope.in_gguf if is_gguf else scope.in_safetensors), is_gguf)
        weights |= {scope.ours + name: weight for name, weight in found.items()}
    if left := [name for name in stored.keys() - tensors.taken if not architecture.sets_aside(name)]:
        kind = f"{architecture.depth}-layer {architecture.gguf_name if is_gguf else architecture.model_types[0]}"
        raise ModelError(f"{stored[min(left)].where} has no place in a {kind}")
    return weights
