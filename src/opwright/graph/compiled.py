"""Pickled compiled functions name `opwright.graph.compiled.Compiled`."""

from opwright.runtime.compiled import Compiled

__all__ = ["Compiled"]
