"""The architectures that load, by the names that their files give them."""

from pathlib import Path

from opwright.errors import ModelError

#: The `model_type` in config.json, for each kind of model.
ARCHITECTURES = {
    "language": ("llama", "mistral", "qwen2", "qwen3"),
    "vision": ("dinov2", "dinov2_with_registers"),
    "speech": ("whisper",),
}
#: The `general.architecture` in GGUF, which stores Mistral as "llama".
GGUF_ARCHITECTURES = ("llama", "qwen2", "qwen3")


def kind_name(architecture: object) -> str | None:
    return next((kind for kind, names in ARCHITECTURES.items() if architecture in names), None)


def unsupported(path: Path | str, architecture: object) -> ModelError:
    kinds = "; ".join(f"{', '.join(names)} ({kind})" for kind, names in ARCHITECTURES.items())
    return ModelError(
        f"{path}: architecture {architecture!r} is not supported. "
        f"From safetensors these load: {kinds}. From GGUF: {', '.join(GGUF_ARCHITECTURES)}"
    )
