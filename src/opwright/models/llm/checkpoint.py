"""One view of a Llama-family model, whichever format holds it."""

import os
import warnings
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from opwright.errors import ModelError
from opwright.models.formats.gguf import GGUF, read_gguf
from opwright.models.formats.hub import CONFIG, locate
from opwright.models.formats.safetensors import read_safetensors
from opwright.models.formats.stored import StoredTensor
from opwright.models.llm.config import Config, check_generation_settings, config_from_gguf, config_from_json
from opwright.models.llm.weights import gguf_weights, safetensors_weights
from opwright.models.tokenizers.from_gguf import tokenizer_from_gguf
from opwright.models.tokenizers.from_json import OPTIONAL_FILES, TOKENIZER, tokenizer_from_folder
from opwright.models.tokenizers.tokenizer import Tokenizer

_ADAPTER = "adapter_config.json"


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    config: Config
    weights: dict[str, StoredTensor] = field(repr=False)
    gguf: GGUF | None = field(repr=False)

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


def open_checkpoint(model: str | os.PathLike[str]) -> Checkpoint:
    """Open a GGUF file, a safetensors folder, `owner/repo` or `owner/repo:file.gguf`. Weights stay on disk."""
    path = locate(model, [TOKENIZER], OPTIONAL_FILES, check_config=config_from_json)
    if not path.is_dir() and path.suffix != ".safetensors":
        file = read_gguf(path)
        config = config_from_gguf(file)
        return Checkpoint(path, config, gguf_weights(file, config), file)
    tensors = read_safetensors(path)
    folder = path if path.is_dir() else path.parent
    config = config_from_json(folder / CONFIG)
    check_generation_settings(folder / CONFIG)
    if (folder / _ADAPTER).exists():  # no refusal, as it is often left beside the weights that it was merged into
        warnings.warn(f"{folder / _ADAPTER}: the adapter is not applied; merge it into the weights", stacklevel=2)
    weights = safetensors_weights(tensors, config, folder)
    return Checkpoint(folder, replace(config, tied_embeddings="output" not in weights), weights, None)
