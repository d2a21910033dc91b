"""Horizontal fusion: quantised matmuls that share `x` are one launch, in which each has its own range of workgroups."""

from typing import NamedTuple

from opwright.ir import Int
from opwright.kernels.core.binding import bind
from opwright.kernels.core.launch import Arguments
from opwright.kernels.core.sources import Epilogue, Quantized
from opwright.quant.formats import UNIT


class Sibling(NamedTuple):
    """One of the matmuls that share an input."""

    weights: Quantized
    epilogue: Epilogue

    @property
    def n(self) -> int:
        return int(self.weights.shape[-2])

    @property
    def units(self) -> int:
        return int(self.weights.shape[-1] // UNIT)

    @property
    def item_bytes(self) -> int:
        """Of the weights for one item of the batch."""
        packing = self.weights.packing
        return self.n * packing.row_bytes * self.units // packing.units

    def first_row(self, item: Int) -> Int:
        """Where the weights for an item of the batch begin, if they have a batch."""
        return self.weights.number((item, 0)) if self.weights.ndim > 2 else 0

    def bind(self, arguments: Arguments) -> "Sibling":
        weights = bind(self.weights, arguments)
        weights.shape = (*weights.shape[:-2], *self.weights.shape[-2:])  # a model has few N and K: compile them in
        return Sibling(weights, self.epilogue.bind(arguments))
