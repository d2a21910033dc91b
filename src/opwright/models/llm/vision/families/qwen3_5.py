"""Qwen3.5: a ViT with 2D RoPE on an image at about its own resolution, and an MLP that merges patches."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np

import opwright as ow
from opwright import Tensor
from opwright.errors import ModelError
from opwright.models.formats.derived import Weight, changed
from opwright.models.formats.fields import Fields
from opwright.models.formats.parameters import Array, Parameters
from opwright.models.llm.vision.pictures import Levels
from opwright.models.llm.vision.settings import Settings, shared_from_gguf, shared_from_json
from opwright.models.llm.vision.tower import Layout, Run, Tower

_BICUBIC = 3
#: The processor's defaults, which are CLIP's statistics.
_MEAN = [0.48145466, 0.4578275, 0.40821073]
_DEVIATION = [0.26862954, 0.26130258, 0.27577711]
#: The fewest and the most tokens of an image, if an mmproj file states no limits. They are llama.cpp's.
_GGUF_TOKENS = (8, 4096)
_LOW_DETAIL_PIXELS = 512 * 512
#: A patch spans two frames of a video, and an image is both. GGUF has a kernel for each.
_KERNELS = ("v.patch_embd.weight", "v.patch_embd.weight.1")


@dataclass(frozen=True)
class Qwen35Settings(Settings):
    least_pixels: int
    most_pixels: int
    rope_base: float

    def metadata(self) -> dict[str, Any]:
        return super().metadata() | {
            "clip.vision.spatial_merge_size": self.merge,
            "clip.vision.image_min_pixels": self.least_pixels,
            "clip.vision.image_max_pixels": self.most_pixels,
            "clip.vision.is_deepstack_layers": [False] * self.layers,
            "opwright.vision.rope_base": self.rope_base,
        }


class Qwen35(Tower[Qwen35Settings]):
    model_types = ("qwen3_5", "qwen3_5_moe")
    projector = "qwen3vl_merger"
    marker = "<|image_pad|>"
    framing = r"<\|(image_pad|video_pad|vision_start|vision_end)\|>"
    prefixes = r"(model\.)?(language_model\.)?visual\."
    names: ClassVar[Mapping[str, str]] = {
        r"^patch_embed\.proj": "v.patch_embd",
        r"^pos_embed": "v.position_embd",
        r"^merger\.norm": "v.post_ln",
        r"^merger\.linear_fc1": "mm.0",
        r"^merger\.linear_fc2": "mm.2",
        r"^blocks": "v.blk",
        r"attn\.qkv": "attn_qkv",
        r"attn\.proj": "attn_out",
        r"norm(\d)": r"ln\1",
        r"mlp\.linear_fc1": "ffn_up",
        r"mlp\.linear_fc2": "ffn_down",
    }

    @staticmethod
    def from_json(config: Fields, processor: Fields, output_width: int) -> Qwen35Settings:
        vision = config.section("vision_config")
        patch = vision.integer("patch_size", 16)
        merge = vision.integer("spatial_merge_size", 2)
        for key, value in (("patch_size", patch), ("merge_size", merge)):
            if processor.integer(key, value) != value:
                processor.refuse(key, f"the tower's own, {value}")
        size = processor.section("size")
        return Qwen35Settings(
            **shared_from_json(vision, processor, _BICUBIC, _MEAN, _DEVIATION),
            width=vision.integer("hidden_size", 1152),
            ffn=vision.integer("intermediate_size", 4304),
            layers=vision.integer("depth", 27),
            heads=vision.integer("num_heads", 16),
            image_size=math.isqrt(vision.integer("num_position_embeddings", 2304)) * patch,
            patch=patch,
            output_width=output_width,
            merge=merge,
            least_pixels=processor.integer("min_pixels", size.get("shortest_edge", 56 * 56)),
            most_pixels=processor.integer("max_pixels", size.get("longest_edge", 28 * 28 * 1280)),
            rope_base=vision.section("rope_parameters").positive("rope_theta", 10000),
        )

    @staticmethod
    def from_gguf(metadata: Fields) -> Qwen35Settings:
        if np.any(metadata.get("clip.vision.is_deepstack_layers", False)):
            metadata.refuse("clip.vision.is_deepstack_layers", "all false: this tower is Qwen3-VL's, not Qwen3.5's")
        shared = shared_from_gguf(metadata, _BICUBIC)
        merge = metadata.integer("clip.vision.spatial_merge_size", 2)
        least, most = (tokens * (merge * shared["patch"]) ** 2 for tokens in _GGUF_TOKENS)
        return Qwen35Settings(
            **shared,
            merge=merge,
            least_pixels=metadata.integer("clip.vision.image_min_pixels", least),
            most_pixels=metadata.integer("clip.vision.image_max_pixels", most),
            rope_base=metadata.positive("opwright.vision.rope_base", 10000),
        )

    @classmethod
    def renamed(cls, tensors: Mapping[str, Weight]) -> dict[str, Weight]:
        found = super().renamed(tensors)
        if both := found.get(_KERNELS[0]):
            if both.shape[2:3] != (len(_KERNELS),):
                raise ModelError(f"{both.where} has shape {both.shape}, and must span {len(_KERNELS)} frames")
            for frame, name in enumerate(_KERNELS):
                found[name] = changed(both, partial(np.take, indices=frame, axis=2), both.shape[:2] + both.shape[3:])
        return found

    def __init__(self, settings: Qwen35Settings, weights: Parameters, fallback: bool) -> None:
        if settings.width % (4 * settings.heads):
            raise ModelError(f"{weights.path}: 2D RoPE needs heads whose width is a multiple of 4")
        super().__init__(settings, weights, fallback)
        merged = settings.width * settings.merge**2
        self._up = weights.linear("mm.0", merged, merged, narrow=True)
        self._down = weights.linear("mm.2", settings.output_width, merged, narrow=True)
        places = weights.array("v.position_embd.weight", settings.side**2, settings.width)
        self._places = ow.tensor(places.T.reshape(-1, settings.side, settings.side), device=self.device)
        # Two functions, so that the large one depends on the count of tokens alone.
        self._cut = self.compiled(self._cut_patches, dynamic=[(None, "rows", None, "columns", None)])
        axes = [("tokens", None, None, None, None), ("tokens", None, None), (None, "tokens", None)]
        self._embed = self.compiled(self._embed_patches, dynamic=axes)

    def patch_kernel(self, weights: Parameters, name: str = "") -> Array:
        return np.add(*(Tower.patch_kernel(self, weights, each) for each in _KERNELS))

    def layout(self, height: int, width: int, low_detail: bool) -> Layout:
        """The nearest size in whole tokens, unless its area is out of bounds."""
        unit = self.settings.patch * self.settings.merge
        most = min(self.settings.most_pixels, _LOW_DETAIL_PIXELS) if low_detail else self.settings.most_pixels
        least = min(self.settings.least_pixels, most)
        rows, columns = round(height / unit), round(width / unit)
        if rows * columns * unit**2 > most:
            shrink = math.sqrt(height * width / most)
            rows, columns = (max(1, math.floor(extent / shrink / unit)) for extent in (height, width))
        elif rows * columns * unit**2 < least:
            grow = math.sqrt(least / (height * width))
            rows, columns = (math.ceil(extent * grow / unit) for extent in (height, width))
        return Layout(self.marker, rows * columns, ((rows * unit, columns * unit),))

    def embed(self, levels: Levels, layout: Layout) -> list[Run]:
        merge = self.settings.merge
        unit = self.settings.patch * merge
        rows, columns = (extent // unit for extent in layout.sizes[0])
        image = self.uploaded(self.resize(levels, *layout.sizes[0]))
        patches, places = self._cut(image.reshape(3, rows, unit, columns, unit))
        grid = np.indices((rows * merge, columns * merge), np.int32).reshape(2, rows, merge, columns, merge)
        grid = grid.transpose(0, 1, 3, 2, 4).reshape(2, rows * columns, merge * merge)
        embeddings = self._embed(patches, places, ow.tensor(grid, device=self.device))
        return [Run(embeddings, np.indices((1, rows, columns)).reshape(3, -1))]

    def _cut_patches(self, levels: Tensor) -> tuple[Tensor, Tensor]:
        """The patches of [3, rows, unit, columns, unit] and their position embeddings, grouped by token."""
        _, rows, _, columns, _ = levels.shape
        merge = self.settings.merge
        patch = self.settings.patch
        width = self.settings.width
        patches = levels.reshape(3, rows, merge, patch, columns, merge, patch).transpose(1, 4, 2, 5, 0, 3, 6)
        places = ow.interpolate(self._places, (rows * merge, columns * merge), "bilinear", align_corners=True)
        places = places.reshape(width, rows, merge, columns, merge).transpose(1, 3, 2, 4, 0)
        groups = (rows * columns, merge * merge)
        return ow.copy(patches).reshape(*groups, 3, patch, patch), ow.copy(places).reshape(*groups, width)

    def _embed_patches(self, patches: Tensor, places: Tensor, grid: Tensor) -> Tensor:
        """`grid` has each patch's row and column."""
        tokens = patches.shape[0]
        count = tokens * patches.shape[1]
        pairs = self.settings.width // self.settings.heads // 4
        rotate = partial(
            ow.rope,
            positions=grid.reshape(2, count),
            base=self.settings.rope_base,
            style="halves",
            sections=(pairs, pairs),
            sectioning="vision",
        )
        pixels = self.normalised(patches.reshape(count, *patches.shape[2:]))
        hidden = self.hidden_state(pixels, places.reshape(count, self.settings.width), rotate)
        return self._down(ow.gelu(self._up(hidden.reshape(tokens, self._up.weight.shape[1])))).astype("float32")
