"""A vision model, from a photo to its features."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

import numpy as np

import opwright as ow
from opwright import Device, Tensor
from opwright.errors import ArgumentTypeError, require
from opwright.models.dinov2.keys import CONFIG_KEYS, PREPROCESSOR_KEYS
from opwright.models.dinov2.network import Dinov2
from opwright.models.dinov2.preprocessing import Preprocessing
from opwright.models.formats.fields import Fields
from opwright.models.formats.hub import CONFIG, locate
from opwright.models.formats.parameters import Array, Parameters, product_dtype
from opwright.models.formats.preprocessor import PREPROCESSOR, PROCESSOR, read_preprocessor
from opwright.models.formats.sources import read_json
from opwright.models.media import images

#: The plan for a shape holds its activations, so a folder of photos of all shapes must not keep every one.
_SHAPES_KEPT = 8


@dataclass(frozen=True, eq=False)
class Embedding:
    #: The last hidden state, as float32 [tokens, width]: the class token, any registers, then the patches by rows.
    tokens: Array = field(repr=False)
    #: The rows and columns of patches.
    grid: tuple[int, int]
    #: The height and width of the photo, upright.
    photo_shape: tuple[int, int]

    @property
    def patches(self) -> Array:
        """The patches' features, as [rows, columns, width]."""
        return self.tokens[-self.grid[0] * self.grid[1] :].reshape(*self.grid, -1)

    def picture(self) -> Any:
        """A Pillow image of the photo's size, with the patches' first three principal components as its colours."""
        features = np.nan_to_num(self.patches.reshape(-1, self.tokens.shape[1]).astype(np.float64))
        features -= features.mean(0)
        colours = features @ np.linalg.eigh(features.T @ features).eigenvectors[:, :-4:-1]
        colours *= np.where((colours**3).sum(0) < 0, -1, 1)  # an eigenvector's sign is arbitrary
        # A component that is only rounding noise stays flat.
        spread = np.maximum(np.ptp(colours, axis=0), 1e-6 * np.ptp(colours) + 1e-30)
        levels = np.rint(255 * (colours - colours.min(0)) / spread).astype(np.uint8)
        return images.enlarged(levels.reshape(*self.grid, 3), self.photo_shape)


class VisionModel:
    """Get one from `ow.models.load`."""

    def __init__(self, model: str | os.PathLike[str], device: Device, dtype: object, fallback: bool) -> None:
        dtype = product_dtype(dtype)
        path = locate(model, optional=[PREPROCESSOR], rare=[PROCESSOR])
        folder = path if path.is_dir() else path.parent
        settings = CONFIG_KEYS.screen(Fields(read_json(folder / CONFIG), folder / CONFIG))
        self._preprocess = Preprocessing(PREPROCESSOR_KEYS.screen(read_preprocessor(folder, "image_processor")))
        self.device = device
        self._network = Dinov2(settings, Parameters(path, f"{settings.text('model_type')}.", device, dtype))
        #: The side of a patch, in pixels.
        self.patch_size = self._network.patch
        self._for_shape = lru_cache(_SHAPES_KEPT)(partial(_compile, self._network, fallback))

    def __call__(self, pixels: Tensor | Array) -> Tensor:
        """The last hidden state, as float32 [batch, tokens, width], of normalised pixels [batch, 3, height, width]."""
        if not isinstance(pixels, Tensor):
            if not hasattr(pixels, "__array__"):
                raise ArgumentTypeError(f"pixels must be a tensor or an array, not {type(pixels).__name__}")
            wide = str(getattr(pixels, "dtype", "")).endswith("float64")  # the device may lack float64
            pixels = ow.tensor(pixels, "float32" if wide else None, self.device)
        if pixels.dtype not in ("float32", "float16", "bfloat16", "float64"):
            raise ArgumentTypeError(f"pixels must be normalised floats, not {pixels.dtype}; `embed` takes a photo")
        shape = pixels.shape
        patch = self.patch_size
        fits = len(shape) == 4 and shape[0] > 0 and shape[1] == 3 and min(shape[2:]) >= patch
        require(
            fits, f"pixels has shape {shape}, and must be [batch, 3, height, width] with at least {patch} x {patch}"
        )
        pixels = pixels.astype("float32") if pixels.dtype == "float64" else pixels
        return self._for_shape(shape)(pixels.to(self.device))

    def embed(self, photo: str | os.PathLike[str], size: int = 518) -> Embedding:
        """The features of an image file, whose longer side is scaled down to at most `size` pixels."""
        if isinstance(size, bool) or not isinstance(size, int | np.integer):
            raise ArgumentTypeError(f"size must be an integer, not {size!r}")
        patch = self.patch_size
        require(size >= patch, f"size must be at least one patch of {patch} pixels, and is {size}")
        image, shape = images.read_photo(photo, int(size))
        scale = min(1, size / max(shape))
        rows, columns = (max(1, min(round(extent * scale / patch), int(size) // patch)) for extent in shape)
        pixels = self._preprocess(image, rows * patch, columns * patch)
        return Embedding(self(pixels[None]).numpy()[0], (rows, columns), shape)


def _compile(network: Dinov2, fallback: bool, shape: tuple[int, ...]) -> Callable[[Tensor], Tensor]:
    positions = network.positions(shape[2] // network.patch, shape[3] // network.patch)

    def hidden_state(pixels: Tensor) -> Tensor:
        return network.hidden_state(pixels, positions)

    return ow.compile(hidden_state, fallback=fallback, precision="accurate")
