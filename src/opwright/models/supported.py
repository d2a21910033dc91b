"""The architectures that load, by the names that their files give them."""

from pathlib import Path

from opwright.errors import ModelError
from opwright.models.encoders.families import DECODERS, FAMILIES, GGUF_FAMILIES
from opwright.models.llm.architecture import registered

#: The `model_type` in config.json, for each kind of model.
ARCHITECTURES = {
    "language": tuple(sorted({name for each in registered() for name in (*each.model_types, *each.wrappers)})),
    "vision": ("dinov2", "dinov2_with_registers"),
    "speech": ("whisper",),
    "text encoder": (*FAMILIES, *DECODERS),
}
#: The `general.architecture` in GGUF, which stores Mistral and Mixtral as "llama".
GGUF_ARCHITECTURES = {
    "language": tuple(sorted({each.gguf_name for each in registered()})),
    "text encoder": (*GGUF_FAMILIES, *DECODERS),
}


def architectures() -> dict[str, dict[str, tuple[str, ...]]]:
    """What `load` takes: for "safetensors" and for "gguf", the names of the architectures of each kind of model.

    The names are those of `model_type` in config.json and of `general.architecture` in GGUF.
    """
    return {"safetensors": dict(ARCHITECTURES), "gguf": dict(GGUF_ARCHITECTURES)}


def kind_name(architecture: object) -> str | None:
    return next((kind for kind, names in ARCHITECTURES.items() if architecture in names), None)


def listing() -> str:
    folders, files = (
        "; ".join(f"{', '.join(names)} ({kind})" for kind, names in kinds.items()) for kinds in architectures().values()
    )
    return f"From safetensors these load: {folders}. From GGUF: {files}"


def unsupported(path: Path | str, architecture: object) -> ModelError:
    return ModelError(f"{path}: architecture {architecture!r} is not supported. {listing()}")
