"""What the templates of dense products share."""

from typing import NamedTuple

from opwright import ir
from opwright.ir import Int, Value
from opwright.kernels.core import views
from opwright.kernels.core.sources import At, Source

#: The most terms that are added one after another. Equal terms all round the same way, and more would pass the bound.
CHAIN = 64


class Matrix(NamedTuple):
    """An operand as `rows` rows of its last axis, after `outer` has picked one of the batch."""

    source: Source
    outer: At
    rows: Int

    def at(self, row: Value) -> At:
        """The position of a row. One past the end stands for the last, so that it is safe to read."""
        inner = self.source.shape[len(self.outer) : -1]
        return (*self.outer, *views.unravel(ir.assume(ir.minimum(row, self.rows - 1), 0), inner))
