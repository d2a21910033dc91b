"""SmolVLM and Idefics3: SigLIP on each tile of an image and on an overview, and then a pixel shuffle."""

import math
from dataclasses import dataclass
from itertools import product
from typing import Any

from opwright import Tensor
from opwright.models.formats.fields import Fields
from opwright.models.formats.parameters import Parameters
from opwright.models.llm.vision.pictures import Levels
from opwright.models.llm.vision.settings import Settings, shared_from_gguf, shared_from_json
from opwright.models.llm.vision.siglip import SIGLIP_NAMES, Siglip, siglip_sizes
from opwright.models.llm.vision.tower import Layout, Run

_LANCZOS = 1
_LONGEST_EDGE = 4096
_BORDER = "<fake_token_around_image>"


@dataclass(frozen=True)
class Idefics3Settings(Settings):
    #: An image's longer side is first scaled to this, up or down.
    longest_edge: int
    tiling: bool

    def metadata(self) -> dict[str, Any]:
        return super().metadata() | {
            "clip.vision.projector.scale_factor": self.merge,
            "clip.vision.preproc_image_size": self.longest_edge,
            "opwright.vision.tiling": self.tiling,
        }


class Idefics3(Siglip[Idefics3Settings]):
    model_types = ("idefics3", "smolvlm")
    projector = "idefics3"
    marker = "<image>"
    framing = rf"<image>|{_BORDER}|<global-img>|<row_\d+_col_\d+>"
    prefixes = r"(model\.)?(vision_model|connector)\."
    names = SIGLIP_NAMES | {r"^modality_projection\.proj": "mm.model.fc"}

    @staticmethod
    def from_json(config: Fields, processor: Fields, output_width: int) -> Idefics3Settings:
        vision = config.section("vision_config")
        sizes = siglip_sizes(vision, width=1152, heads=16, patch=32)
        if processor.section("max_image_size").integer("longest_edge", 364) != sizes["image_size"]:
            processor.refuse("max_image_size", f"the tower's own size, {{'longest_edge': {sizes['image_size']}}}")
        return Idefics3Settings(
            **sizes,
            **shared_from_json(vision, processor, _LANCZOS),
            output_width=output_width,
            merge=config.integer("scale_factor", 2),
            longest_edge=processor.section("size").integer("longest_edge", None if "size" in processor else 4 * 364),
            tiling=processor.flag("do_image_splitting", True),
        )

    @staticmethod
    def from_gguf(metadata: Fields) -> Idefics3Settings:
        shared = shared_from_gguf(metadata, _LANCZOS)
        return Idefics3Settings(
            **shared,
            merge=metadata.integer("clip.vision.projector.scale_factor"),
            # Older files lack the key. All published models have four tiles along the longer side.
            longest_edge=metadata.integer("clip.vision.preproc_image_size", 4 * shared["image_size"]),
            tiling=metadata.flag("opwright.vision.tiling", True),
        )

    def __init__(self, settings: Idefics3Settings, weights: Parameters, fallback: bool) -> None:
        super().__init__(settings, weights, fallback)
        self._projection = weights.linear("mm.model.fc", settings.output_width, settings.width * settings.merge**2)

    def project(self, groups: Tensor) -> Tensor:
        return self._projection(groups.reshape(self.tokens, -1))

    def layout(self, height: int, width: int, low_detail: bool) -> Layout:
        tile = self.settings.image_size
        height, width = _scaled(height, width, self.settings.longest_edge, even=True)
        if max(height, width) > _LONGEST_EDGE:
            height, width = _scaled(height, width, _LONGEST_EDGE)
        tiled = _scaled(height, width, math.ceil(max(height, width) / tile) * tile)
        rows, columns = (math.ceil(extent / tile) for extent in tiled)
        overview = f"{_BORDER}<global-img>{self.marker}{_BORDER}"
        if low_detail or not self.settings.tiling or rows * columns == 1:
            return Layout(overview, self.tokens, ((height, width), (tile, tile)))
        lines = [
            "".join(f"{_BORDER}<row_{row + 1}_col_{column + 1}>{self.marker}" for column in range(columns)) + "\n"
            for row in range(rows)
        ]
        sizes = ((height, width), (rows * tile, columns * tile), (tile, tile))
        return Layout("".join(lines) + "\n" + overview, (rows * columns + 1) * self.tokens, sizes)

    def embed(self, levels: Levels, layout: Layout) -> list[Run]:
        tile = self.settings.image_size
        image = self.resize(levels, *layout.sizes[0])
        runs = []
        for height, width in layout.sizes[1:]:  # the tiles, if there are any, and then the overview
            image = self.resize(image, height, width)
            for top, left in product(range(0, height, tile), range(0, width, tile)):
                runs.append(Run(self.embed_square(self.uploaded(image[:, top : top + tile, left : left + tile]))))
        return runs


def _scaled(height: int, width: int, longest: int, even: bool = False) -> tuple[int, int]:
    """The shorter side is rounded down, and with `even` then up to an even number."""
    ratio = width / height
    shorter = int(longest / ratio if width >= height else longest * ratio)
    shorter = max(1, shorter + shorter % 2 if even else shorter)
    return (shorter, longest) if width >= height else (longest, shorter)
