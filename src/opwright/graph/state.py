"""States that 6bd0ce9 pickled name `opwright.graph.state.State`."""

from opwright.tensors.state import State

__all__ = ["State"]
