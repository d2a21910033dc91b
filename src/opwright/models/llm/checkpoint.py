"""One view of a Llama-family model, whichever format holds it."""

import os
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from opwright.errors import ModelError, warn
from opwright.models.formats.common_keys import REMOVE_THE_KEY
from opwright.models.formats.fields import Fields
from opwright.models.formats.gguf import GGUF, read_gguf
from opwright.models.formats.hub import CONFIG, GENERATION_CONFIG, locate
from opwright.models.formats.safetensors import read_safetensors
from opwright.models.formats.sources import read_json
from opwright.models.formats.stored import StoredTensor
from opwright.models.llm.config import Config, config_from_gguf, config_from_json
from opwright.models.llm.keys import GENERATION_KEYS
from opwright.models.llm.weights import gguf_weights, safetensors_weights
from opwright.models.tokenizers.from_gguf import tokenizer_from_gguf
from opwright.models.tokenizers.from_json import OPTIONAL_FILES, RARE_FILES, TOKENIZER, tokenizer_from_folder
from opwright.models.tokenizers.tokenizer import Tokenizer

_ADAPTER = "adapter_config.json"


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    config: Config
    weights: dict[str, StoredTensor] = field(repr=False)
    gguf: GGUF | None = field(repr=False)
    #: A folder's rules for generating.
    generation: Fields | None = field(default=None, repr=False)

    @property
    def is_gguf(self) -> bool:
        return self.gguf is not None

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """Built on first use, so a model without a vocabulary still runs on token ids."""
        tokenizer = tokenizer_from_gguf(self.gguf) if self.gguf else tokenizer_from_folder(self.path)
        # People add a padding token and leave the embeddings as they were. Only a text that holds it is refused.
        if not all(number in tokenizer.control_ids for number in range(self.config.vocabulary, tokenizer.size)):
            raise ModelError(f"{self.path} has {tokenizer.size} tokens but only {self.config.vocabulary} embeddings")
        return tokenizer

    def check_generation(self, prompt_tokens: int) -> None:
        """Refuse a rule that is not implemented, such as banned tokens, if it could change this prompt's answer."""
        if self.generation is None:
            return
        rules = dict(self.generation.values)
        if type(least := rules.get("min_length")) is int and least <= prompt_tokens:  # it counts the prompt too
            del rules["min_length"]
        if stops := rules.get("stop_strings"):
            ends = [text for text, number in self.tokenizer.added.items() if number in self.tokenizer.end_ids]
            rules["stop_strings"] = [
                stop for stop in (stops if isinstance(stops, list) else [stops]) if stop not in ends
            ]
        GENERATION_KEYS.screen(Fields(rules, self.generation.path), advice=REMOVE_THE_KEY)


def open_checkpoint(model: str | os.PathLike[str]) -> Checkpoint:
    """Open a GGUF file, a safetensors folder, `owner/repo` or `owner/repo:file.gguf`. Weights stay on disk."""
    path = locate(model, [TOKENIZER], OPTIONAL_FILES, config_from_json, RARE_FILES)
    if not path.is_dir() and path.suffix != ".safetensors":
        file = read_gguf(path)
        config = config_from_gguf(file)
        return Checkpoint(path, config, gguf_weights(file, config), file)
    tensors = read_safetensors(path)
    folder = path if path.is_dir() else path.parent
    config = config_from_json(folder / CONFIG)
    if (folder / _ADAPTER).exists():  # no refusal, as it is often left beside the weights that it was merged into
        warn(f"{folder / _ADAPTER}: the adapter is not applied; merge it into the weights")
    weights = safetensors_weights(tensors, config, folder)
    config = replace(config, tied_embeddings="output" not in weights)
    rules = folder / (GENERATION_CONFIG if (folder / GENERATION_CONFIG).exists() else CONFIG)
    return Checkpoint(folder, config, weights, None, Fields(read_json(rules), rules))
