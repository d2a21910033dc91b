"""From an image to the pixels that a DINOv2 model was trained on."""

from typing import Any

import numpy as np

from opwright.models.formats.fields import Fields
from opwright.models.formats.parameters import Array
from opwright.models.formats.preprocessor import per_channel

#: For a folder with no settings: ImageNet's statistics, with which DINOv2 was trained.
_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
#: Pillow numbers its filters from 0 to 5.
_BICUBIC = 3


class Preprocessing:
    def __init__(self, settings: Fields) -> None:
        settings = settings if settings.values else Fields(_IMAGENET, settings.path)
        self._filter = settings.integer("resample", _BICUBIC, least=0, most=5)
        self._white = 1 / settings.positive("rescale_factor", 1 / 255) if settings.flag("do_rescale", True) else 1.0
        normalise = settings.flag("do_normalize", True)
        self._mean = per_channel(settings, "image_mean") if normalise else 0.0
        self._deviation = per_channel(settings, "image_std") if normalise else 1.0
        if not np.all(self._deviation):
            settings.refuse("image_std", "other than 0")

    def __call__(self, image: Any, height: int, width: int) -> Array:
        """From an RGB Pillow image to [3, height, width]."""
        levels = np.asarray(image.resize((width, height), self._filter), np.float32)
        return ((levels / self._white - self._mean) / self._deviation).transpose(2, 0, 1)
