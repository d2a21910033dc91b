"""Compiled functions that 6bd0ce9 pickled name `opwright.graph.compiled.Compiled`."""

from opwright.runtime.compiled import Compiled

__all__ = ["Compiled"]
