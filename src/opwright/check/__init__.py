"""Judges operators, opwright's or anyone's, against their float64 references."""

from opwright.check.api import compare, run
from opwright.check.report import Report
from opwright.ops import everything  # noqa: F401 (importing an operator defines it)

__all__ = ["Report", "compare", "run"]
