"""Picks the architecture that a config.json or a GGUF file names, and has it read its settings."""

from pathlib import Path

from opwright.errors import ModelError
from opwright.models.formats.fields import Fields
from opwright.models.formats.gguf import GGUF
from opwright.models.formats.quantized.methods import quantization_of
from opwright.models.formats.sources import read_json
from opwright.models.llm.architecture import Architecture, registered
from opwright.models.llm.keys import CONFIG_KEYS, GGUF_FILE_KEYS, GGUF_MODEL_KEYS
from opwright.models.llm.settings import Settings
from opwright.models.supported import kind_name, unsupported


def read_metadata(file: GGUF) -> tuple[Architecture, Settings]:
    general = Fields(file.metadata, file.path)
    name = general.text("general.architecture")
    if name == "clip":
        raise ModelError(f"{file.path} is a vision tower: load its language model, and name this file as `mmproj`")
    fields = Fields(file.metadata, file.path, f"{name}.")
    candidates = [each for each in registered() if each.gguf_name == name and each.claims(fields)]
    if not candidates:
        raise unsupported(file.path, name)
    GGUF_FILE_KEYS.screen(general)
    settings = Settings(fields, file.tensors)
    architecture = candidates[-1](settings)
    settings.screen(architecture.keys, GGUF_MODEL_KEYS)
    return architecture, settings


def read_config(path: Path) -> tuple[Architecture, Settings]:
    return from_config(Fields(read_json(path), path))


def from_config(fields: Fields) -> tuple[Architecture, Settings]:
    path = fields.path
    name = fields.text("model_type")
    quantization_of(fields)  # what is not supported is refused before any weights are fetched
    values = dict(fields.values)
    candidates = [each for each in registered() if name in each.model_types]
    if wrapped := [each for each in registered() if name in each.wrappers]:
        text = fields.section("text_config")
        name = text.text("model_type", wrapped[0].model_types[0])
        candidates = [each for each in wrapped if name in each.model_types]
        values = dict(text.values)
        if fields.flag("tie_word_embeddings", True):  # a head that is stored is used all the same
            values["tie_word_embeddings"] = True
    if not candidates:
        if (kind := kind_name(name)) in (None, "language"):
            raise unsupported(path, name)
        raise ModelError(f"{path} describes a {kind} model ({name}), not a language model")
    values.pop("quantization_config", None)
    settings = Settings(Fields({"rms_norm_eps": 1e-6} | candidates[0].defaults | values, path))
    architecture = candidates[0](settings)
    settings.screen(architecture.keys, CONFIG_KEYS)
    return architecture, settings
