"""Resizes 8-bit images to the very levels that Pillow gives, by which the models' processors are defined."""

import numpy as np

import opwright as ow
from opwright import Tensor
from opwright.models.llm.vision.pictures import Levels

#: Pillow's numbers for its filters, and their modes in `interpolate`.
FILTERS = {1: "lanczos", 2: "bilinear", 3: "bicubic"}


class Resizer:
    """Takes a photo or an earlier result, and gives uint8 [3, height, width].

    It runs on the CPU, where the photo was decoded. So the device holds only the result, and needs no float64.
    """

    def __init__(self, mode: str) -> None:
        self._mode = mode
        self._resized = ow.compile(_resized, dynamic=[(None, "height", "width")])  # each photo has its own size

    def __call__(self, image: Levels | Tensor, height: int, width: int) -> Tensor:
        if not isinstance(image, Tensor):
            image = ow.tensor(np.ascontiguousarray(image.transpose(2, 0, 1)), device="cpu")
        # Levels are rounded after each axis, so the order matters. The height is first if it shrinks far more.
        if image.shape[1] - height > max(0, 2 * (image.shape[2] - width)):
            image = self._resized(image, height, image.shape[2], self._mode)
        return image if image.shape[1:] == (height, width) else self._resized(image, height, width, self._mode)


def _resized(image: Tensor, height: int, width: int, mode: str) -> Tensor:
    return ow.interpolate(image, (height, width), mode, antialias=True)
