"""Finds the settings of a vision or speech model's preprocessing."""

from pathlib import Path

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
