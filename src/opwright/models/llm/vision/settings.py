"""The settings of a vision tower and of its preprocessing, from a folder's files or from GGUF metadata."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from opwright.errors import ModelError
from opwright.models.formats.fields import Fields
from opwright.models.formats.preprocessor import per_channel
from opwright.models.formats.verdicts import KeyTable, followed, harmless, refused
from opwright.models.llm.vision.resizing import FILTERS

#: transformers' names, and the `approximate` of `ow.gelu`.
_ACTIVATIONS = {"gelu_pytorch_tanh": "tanh", "gelu_new": "tanh", "gelu": "none", "quick_gelu": "quick"}
#: The image processor's keys that mean the same in every family.
PROCESSOR_KEYS = KeyTable(
    followed("do_rescale rescale_factor do_normalize image_mean image_std resample size"),
    followed("do_image_splitting max_image_size min_pixels max_pixels patch_size merge_size"),
    harmless("do_convert_rgb", "every photo is read as RGB"),
    harmless("do_pad", "all tiles have one size"),
    harmless("do_pan_and_scan", "Gemma 3's processor overrides it, unless a call asks for crops"),
    refused("do_resize", "images at their own size", unless=(True,)),
    refused("do_center_crop", "cropping", unless=(False,)),
)
#: The integers that every mmproj file has, after "clip.vision.".
_SIZES = {
    "width": "embedding_length",
    "ffn": "feed_forward_length",
    "layers": "block_count",
    "heads": "attention.head_count",
    "image_size": "image_size",
    "patch": "patch_size",
    "output_width": "projection_dim",
}
#: llama.cpp has no keys for these, and takes the family's usual values.
_OWN = "opwright.vision."


@dataclass(frozen=True)
class Settings:
    """A family adds its own in a subclass."""

    width: int
    ffn: int
    layers: int
    heads: int
    #: The side of the square that the position embeddings cover, in pixels.
    image_size: int
    patch: int
    #: The language model's width.
    output_width: int
    #: A square of this many patches a side becomes one token.
    merge: int
    eps: float
    activation: str
    #: Of levels from 0 to 1, for red, green and blue.
    mean: tuple[float, ...]
    deviation: tuple[float, ...]
    #: Pillow's number for the resizing filter.
    resample: int

    @property
    def side(self) -> int:
        """The patches along `image_size`."""
        return self.image_size // self.patch

    def check(self, where: object) -> None:
        if self.width % self.heads:
            raise ModelError(f"{where}: the vision tower's {self.heads} heads must divide its width, {self.width}")
        if not self.side:
            raise ModelError(f"{where}: a patch of {self.patch} pixels does not fit an image of {self.image_size}")

    def metadata(self) -> dict[str, Any]:
        return {
            **{f"clip.vision.{key}": getattr(self, name) for name, key in _SIZES.items()},
            "clip.vision.attention.layer_norm_epsilon": self.eps,
            "clip.vision.image_mean": list(self.mean),
            "clip.vision.image_std": list(self.deviation),
            "clip.use_gelu": self.activation != "quick",
            f"{_OWN}exact_gelu": self.activation == "none",
            f"{_OWN}resample": self.resample,
        }


def shared_from_json(
    vision: Fields,
    processor: Fields,
    resample: int,
    mean: list[float] | float = 0.5,
    deviation: list[float] | float = 0.5,
) -> dict[str, Any]:
    """The settings whose keys all families share. The last three arguments are the family's defaults."""
    for key in ("num_channels", "in_channels"):
        vision.integer(key, 3, least=3, most=3)
    if (activation := vision.text("hidden_act", "gelu_pytorch_tanh")) not in _ACTIVATIONS:
        vision.refuse("hidden_act", f"one of {', '.join(_ACTIVATIONS)}")
    means = np.zeros(3, np.float32)
    deviations = np.ones(3, np.float32)
    if processor.flag("do_normalize", True):
        means = per_channel(processor, "image_mean", mean)
        deviations = _deviation(processor, "image_std", deviation)
    white = 255 * (processor.positive("rescale_factor", 1 / 255) if processor.flag("do_rescale", True) else 1)
    return {
        "eps": vision.positive("layer_norm_eps", 1e-6),
        "activation": _ACTIVATIONS[activation],
        "mean": tuple((means.astype(float) / white).tolist()),
        "deviation": tuple((deviations.astype(float) / white).tolist()),
        "resample": processor.integer("resample", resample, most=max(FILTERS)),
    }


def shared_from_gguf(metadata: Fields, resample: int) -> dict[str, Any]:
    """All of `Settings` but `merge`."""
    if metadata.flag("clip.use_silu", False):
        metadata.refuse("clip.use_silu", "false")
    gelu = "none" if metadata.flag(f"{_OWN}exact_gelu", False) else "tanh"
    return {
        **{name: metadata.integer(f"clip.vision.{key}") for name, key in _SIZES.items()},
        "eps": metadata.positive("clip.vision.attention.layer_norm_epsilon"),
        "activation": gelu if metadata.flag("clip.use_gelu", False) else "quick",
        "mean": tuple(per_channel(metadata, "clip.vision.image_mean").tolist()),
        "deviation": tuple(_deviation(metadata, "clip.vision.image_std").tolist()),
        "resample": metadata.integer(f"{_OWN}resample", resample, most=max(FILTERS)),
    }


def _deviation(fields: Fields, key: str, default: list[float] | float | None = None) -> Any:
    values = per_channel(fields, key, default)
    if not np.all(values):
        fields.refuse(key, "other than 0")
    return values
