"""The families of vision towers, a file for each."""

from typing import Any

from opwright.models.llm.vision.families.gemma3 import Gemma3
from opwright.models.llm.vision.families.idefics3 import Idefics3
from opwright.models.llm.vision.families.qwen3_5 import Qwen35
from opwright.models.llm.vision.tower import Tower

Family = type[Tower[Any]]
FAMILIES: tuple[Family, ...] = (Idefics3, Gemma3, Qwen35)
