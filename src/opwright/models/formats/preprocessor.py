"""Finds the settings of a vision or speech model's preprocessing."""

from pathlib import Path

from opwright.models.formats.fields import Fields
from opwright.models.formats.sources import read_json

#: In transformers' order: a section of the first, or else the whole of the second.
PREPROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")


def read_preprocessor(folder: Path, *sections: str) -> Fields:
    """They are empty if the folder has none."""
    nested, whole = (folder / name for name in PREPROCESSOR_FILES)
    processor = Fields(read_json(nested) if nested.exists() else {}, nested)
    for section in sections:
        if section in processor:
            return processor.section(section)
    return Fields(read_json(whole) if whole.exists() else {}, whole)
