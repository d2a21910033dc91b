"""Tells a model's kind from its architecture."""

import os

from opwright.errors import ArgumentTypeError, ModelError
from opwright.models.dinov2.model import VisionModel
from opwright.models.formats.hub import locate_config
from opwright.models.formats.sources import read_json
from opwright.models.llm.model import LanguageModel
from opwright.models.whisper.model import SpeechModel

Model = LanguageModel | VisionModel | SpeechModel
_WORDS = {LanguageModel: "language", VisionModel: "vision", SpeechModel: "speech"}
#: Any other is left to the reader of language models, which knows its own.
_KINDS: dict[str, type[Model]] = {"dinov2": VisionModel, "dinov2_with_registers": VisionModel, "whisper": SpeechModel}


def kind_of(model: str | os.PathLike[str], wanted: type[Model] | None) -> type[Model]:
    if wanted not in (None, *_WORDS):
        raise ArgumentTypeError(f"kind must be LanguageModel, VisionModel or SpeechModel, not {wanted!r}")
    config = locate_config(model)
    architecture = read_json(config).get("model_type") if config else None
    found = _KINDS.get(str(architecture), LanguageModel)
    if wanted is None or wanted is found:
        return found
    if wanted is LanguageModel:
        raise ModelError(f"{model} is a {_WORDS[found]} model ({architecture}), not a language model")
    known = " or ".join(name for name, kind in _KINDS.items() if kind is wanted)
    fault = f"has the architecture {architecture!r}" if config else "has no config.json beside safetensors weights"
    raise ModelError(f"{model} {fault}, and a {_WORDS[wanted]} model must be {known}")
