"""Gemma 3: SigLIP on the whole image as a square, and then average pooling."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

import opwright as ow
from opwright import Tensor
from opwright.models.formats.derived import Weight, changed, in_float32
from opwright.models.formats.fields import Fields
from opwright.models.formats.parameters import Parameters
from opwright.models.llm.vision.pictures import Levels
from opwright.models.llm.vision.settings import Settings, shared_from_gguf, shared_from_json
from opwright.models.llm.vision.siglip import SIGLIP_NAMES, Siglip, siglip_sizes
from opwright.models.llm.vision.tower import Layout, Run

_BILINEAR = 2
_NORM = "mm.soft_emb_norm.weight"


@dataclass(frozen=True)
class Gemma3Settings(Settings):
    def metadata(self) -> dict[str, Any]:
        return super().metadata() | {"clip.vision.projector.scale_factor": self.merge}


class Gemma3(Siglip[Gemma3Settings]):
    model_types = ("gemma3",)
    projector = "gemma3"
    marker = "<start_of_image>"
    framing = "<start_of_image>|<end_of_image>|<image_soft_token>"
    keeps_marker = True
    bidirectional = True
    prefixes = r"(model\.)?(vision_tower\.(vision_model\.)?|multi_modal_projector\.)"
    names = SIGLIP_NAMES | {"^mm_input_projection_weight": "mm.input_projection.weight", "^mm_": "mm."}

    @staticmethod
    def from_json(config: Fields, processor: Fields, output_width: int) -> Gemma3Settings:
        vision = config.section("vision_config")
        sizes = siglip_sizes(vision, width=768, heads=12, patch=16)
        square = dict.fromkeys(("height", "width"), sizes["image_size"])
        if processor.get("size", square) not in (square, sizes["image_size"]):
            processor.refuse("size", f"the tower's own, {square}")
        side = sizes["image_size"] // sizes["patch"]
        tokens = config.integer("mm_tokens_per_image", 256)
        merge = side // math.isqrt(tokens)
        if tokens * merge**2 != side**2 or not merge:
            config.refuse("mm_tokens_per_image", f"the square of a divisor of {side}")
        shared = shared_from_json(vision, processor, _BILINEAR)
        return Gemma3Settings(**sizes, **shared, output_width=output_width, merge=merge)

    @staticmethod
    def from_gguf(metadata: Fields) -> Gemma3Settings:
        merge = metadata.integer("clip.vision.projector.scale_factor", 4)
        return Gemma3Settings(**shared_from_gguf(metadata, _BILINEAR), merge=merge)

    @classmethod
    def renamed(cls, tensors: Mapping[str, Weight]) -> dict[str, Weight]:
        """SigLIP's pooling head is not used. Gemma's norms multiply by 1 more than their stored weight."""
        found = {name: tensor for name, tensor in super().renamed(tensors).items() if not name.startswith("head.")}
        if _NORM in found:
            found[_NORM] = changed(in_float32(found[_NORM]), lambda weight: weight + 1)
        return found

    def __init__(self, settings: Gemma3Settings, weights: Parameters, fallback: bool) -> None:
        super().__init__(settings, weights, fallback)
        self._scale = weights.tensor(_NORM, settings.width)
        matrix = weights.array("mm.input_projection.weight", settings.width, settings.output_width)
        self._projection = weights.layer(np.ascontiguousarray(matrix.T), np.zeros(settings.output_width, np.float32))

    def project(self, groups: Tensor) -> Tensor:
        return self._projection(ow.rms_norm(ow.mean(groups, axis=1), self._scale, self.settings.eps))

    def layout(self, height: int, width: int, low_detail: bool) -> Layout:
        side = self.settings.image_size
        return Layout(f"\n\n{self.marker}<end_of_image>\n\n", self.tokens, ((side, side),))

    def embed(self, levels: Levels, layout: Layout) -> list[Run]:
        return [Run(self.embed_square(self.uploaded(self.resize(levels, *layout.sizes[0]))))]
