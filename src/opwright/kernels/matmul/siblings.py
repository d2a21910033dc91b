"""Products that share their input run as one launch, in which each has its own range of groups."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from opwright import ir
from opwright.ir import Int, Value
from opwright.kernels.core import sources
from opwright.kernels.core.launch import Arguments
from opwright.kernels.core.sources import Epilogue, Quantized

_Part = TypeVar("_Part")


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
        weights = sources.bind(self.weights, arguments)
        weights.shape = (*weights.shape[:-2], *self.weights.shape[-2:])  # weights have few shapes: compile them in
        return Part(weights, self.epilogue.bind(arguments))


def dispatch(group: Value, counts: Sequence[Int], parts: Sequence[_Part], run: Callable[[_Part, Value], None]) -> None:
    """Call `run(part, group within it)` for the part that owns this group, given how many groups each has."""
    if len(parts) == 1:
        run(parts[0], group)
        return
    with ir.when(group < counts[0]):
        run(parts[0], group)
    with ir.otherwise():
        dispatch(ir.assume(group - counts[0], 0), counts[1:], parts[1:], run)
