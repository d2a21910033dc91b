"""Finds the settings of a vision or speech model's preprocessing."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from opwright.models.formats.fields import Fields
from opwright.models.formats.sources import read_json

PROCESSOR = "processor_config.json"
PREPROCESSOR = "preprocessor_config.json"


def read_preprocessor(folder: Path, *sections: str) -> Fields:
    """As in transformers: a section of the processor's file, or else the preprocessor's whole file, or else none."""
    nested = folder / PROCESSOR
    whole = folder / PREPROCESSOR
    processor = Fields(read_json(nested) if nested.exists() else {}, nested)
    for section in sections:
        if section in processor:
            return processor.section(section)
    return Fields(read_json(whole) if whole.exists() else {}, whole)


def per_channel(settings: Fields, key: str, default: list[float] | float | None = None) -> NDArray[np.float32]:
    value = settings.get(key, default)
    value = value.tolist() if isinstance(value, np.ndarray) else value
    values = value if isinstance(value, list) else [value] * 3
    if len(values) != 3 or not all(type(each) in (int, float) and abs(each) < 1e30 for each in values):
        settings.refuse(key, "a number, or one for each of red, green and blue")
    return np.array(values, np.float32)
