"""Products that share their input run as one launch, in which each has its own range of groups."""

from typing import NamedTuple

from opwright.ir import Int
from opwright.kernels.core.binding import bind
from opwright.kernels.core.launch import Arguments
from opwright.kernels.core.sources import Epilogue, Quantized


class Part(NamedTuple):
    weights: Quantized
    epilogue: Epilogue

    @property
    def rows(self) -> int:
        return int(self.weights.shape[-2])

    def first_row(self, item: Int) -> Int:
        """Where the weights for an item of the batch begin, if they have a batch."""
        return self.weights.number((item, 0)) if self.weights.ndim > 2 else 0

    def bind(self, arguments: Arguments) -> "Part":
        weights = bind(self.weights, arguments)
        weights.shape = (*weights.shape[:-2], *self.weights.shape[-2:])  # weights have few shapes: compile them in
        return Part(weights, self.epilogue.bind(arguments))
