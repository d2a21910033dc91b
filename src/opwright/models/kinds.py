"""Tells a model's kind from its architecture."""

import os

from opwright.errors import ArgumentTypeError, ModelError
from opwright.models.dinov2.model import VisionModel
from opwright.models.formats.fields import Fields
from opwright.models.formats.hub import locate_config
from opwright.models.formats.sources import read_json
from opwright.models.llm.model import LanguageModel
from opwright.models.supported import ARCHITECTURES, kind_name, unsupported
from opwright.models.whisper.model import SpeechModel

Model = LanguageModel | VisionModel | SpeechModel
_CLASSES: dict[str, type[Model]] = {"language": LanguageModel, "vision": VisionModel, "speech": SpeechModel}
_NAMES = {kind: name for name, kind in _CLASSES.items()}


def kind_of(model: str | os.PathLike[str], wanted: type[Model] | None) -> type[Model]:
    """Only config.json is read or downloaded. A model without one can only be a language model in GGUF."""
    if wanted not in (None, *_NAMES):
        raise ArgumentTypeError(f"kind must be LanguageModel, VisionModel or SpeechModel, not {wanted!r}")
    config = locate_config(model)
    architecture = Fields(read_json(config), config).text("model_type") if config else None
    name = kind_name(architecture) if config else "language"
    if name is None:
        raise unsupported(os.fspath(model), architecture)
    if wanted is None or wanted is _CLASSES[name]:
        return _CLASSES[name]
    if wanted is LanguageModel:
        raise ModelError(f"{model} is a {name} model ({architecture}), not a language model")
    known = " or ".join(ARCHITECTURES[_NAMES[wanted]])
    fault = f"has the architecture {architecture!r}" if config else "has no config.json beside safetensors weights"
    raise ModelError(f"{model} {fault}, and a {_NAMES[wanted]} model must be {known}")
