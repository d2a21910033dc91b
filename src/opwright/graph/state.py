"""Pickled states name `opwright.graph.state.State`."""

from opwright.tensors.state import State

__all__ = ["State"]
