"""Tells a model's kind from its architecture."""

import os
from pathlib import Path

from opwright.errors import ArgumentTypeError, ModelError
from opwright.models.dinov2.model import VisionModel
from opwright.models.encoders.families import DECODERS, GGUF_FAMILIES
from opwright.models.encoders.model import TextEncoder
from opwright.models.encoders.modules import MODULES
from opwright.models.formats.fields import Fields
from opwright.models.formats.gguf import read_setting
from opwright.models.formats.hub import has_file, locate, locate_config
from opwright.models.formats.sources import read_json
from opwright.models.llm.model import LanguageModel
from opwright.models.supported import ARCHITECTURES, kind_name, unsupported
from opwright.models.whisper.model import SpeechModel

Model = LanguageModel | TextEncoder | VisionModel | SpeechModel
_CLASSES: dict[str, type[Model]] = {
    "language": LanguageModel,
    "text encoder": TextEncoder,
    "vision": VisionModel,
    "speech": SpeechModel,
}
_NAMES = {kind: name for name, kind in _CLASSES.items()}


def kind_of(model: str | os.PathLike[str], wanted: type[Model] | None) -> type[Model]:
    """Of a safetensors model only settings are read or downloaded. Of a GGUF file the header is read."""
    if wanted not in (None, *_NAMES):
        raise ArgumentTypeError(f"kind must be LanguageModel, TextEncoder, VisionModel or SpeechModel, not {wanted!r}")
    config = locate_config(model)
    if config:
        architecture, name = _folder_kind(model, config, wanted)
    elif wanted in (VisionModel, SpeechModel):
        raise _not_of_kind(model, "has no config.json beside safetensors weights", _NAMES[wanted])
    else:
        architecture, name = _file_kind(locate(model), wanted)
    if wanted is None or wanted is _CLASSES[name]:
        return _CLASSES[name]
    if wanted is LanguageModel:
        raise ModelError(f"{model} is a {name} model ({architecture}), not a language model")
    raise _not_of_kind(model, f"has the architecture {architecture!r}", _NAMES[wanted])


def _folder_kind(model: str | os.PathLike[str], config: Path, wanted: type[Model] | None) -> tuple[object, str]:
    """A language model that sentence-transformers has saved is an encoder, unless the caller says otherwise."""
    architecture = Fields(read_json(config), config).text("model_type")
    name = kind_name(architecture)
    if name is None:
        raise unsupported(os.fspath(model), architecture)
    if architecture in DECODERS and (wanted is TextEncoder or (wanted is None and has_file(model, config, MODULES))):
        return architecture, "text encoder"
    return architecture, name


def _file_kind(path: Path, wanted: type[Model] | None) -> tuple[object, str]:
    """What is not a GGUF file of an encoder is left to the loader of the wanted kind, which names its fault."""
    if path.is_dir() or path.suffix == ".safetensors":
        return None, _NAMES[wanted or LanguageModel]
    architecture, pooling = read_setting(path, "pooling_type")
    is_pooled = wanted is TextEncoder or (wanted is None and type(pooling) is int and pooling > 0)
    is_encoder = str(architecture) in GGUF_FAMILIES or (str(architecture) in DECODERS and is_pooled)
    return architecture, "text encoder" if is_encoder else "language"


def _not_of_kind(model: str | os.PathLike[str], fault: str, name: str) -> ModelError:
    known = " or ".join(ARCHITECTURES[name])
    return ModelError(f"{model} {fault}, and a {name} model must be {known}")
