"""Resampling, pooling and detection."""

from collections.abc import Callable, Sequence
from typing import Any

from opwright.check.subject import Difference

FUNCTIONS: dict[str, Callable[..., Any]] = {}
DIFFERENCES: dict[str, Sequence[Difference]] = {}
