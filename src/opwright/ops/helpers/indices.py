"""Argument rules for operators that read or write at indices."""

from opwright.compiler import primitives
from opwright.tensors.tensor import Tensor


def check_range(name: str, indices: Tensor, extent: int) -> None:
    primitives.check_indices(
        indices, -extent, extent - 1, f"{name} {{}} is out of range for an axis of extent {{extent}}"
    )
