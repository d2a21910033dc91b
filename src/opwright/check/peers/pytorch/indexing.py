"""Indexing by data, einsum, random numbers and the rarer math functions."""

from collections.abc import Callable, Sequence
from typing import Any

from opwright.check.subject import Difference

FUNCTIONS: dict[str, Callable[..., Any]] = {}
DIFFERENCES: dict[str, Sequence[Difference]] = {}
