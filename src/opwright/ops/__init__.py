"""The operators, in files by subject. Each is one block: its function, reference, bound, cases and rejected cases.

To keep start-up short, a file is imported when one of its operators is first used.
"""

import re
from importlib import import_module
from pathlib import Path
from typing import Any

from opwright.tensors.tensor import METHODS

_LISTED = re.findall(r"^from (opwright\S+) import (\w+)", Path(__file__).with_suffix(".pyi").read_text(), re.MULTILINE)
_HOMES = {name: module for module, name in _LISTED}
NAMES = tuple(sorted(_HOMES))
#: What the layers below call through `METHODS`, though it is no operator.
_HELPERS = {"stored_blocks": "opwright.ops.quantization"}


def find(name: str) -> Any:
    """A public operator, or a function that an operator's file gives to tensors."""
    return getattr(import_module(_HOMES.get(name) or _HELPERS[name]), name)


def define_all() -> None:
    for module in dict.fromkeys(_HOMES.values()):
        import_module(module)


METHODS.names, METHODS.find = NAMES, find
