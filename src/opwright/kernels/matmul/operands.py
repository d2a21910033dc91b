"""What the GEMM kernels share: an operand seen as a matrix, and the length of a blocked sum."""

from collections.abc import Callable
from typing import NamedTuple

from opwright import ir
from opwright.ir import Int, Value
from opwright.kernels.core import sources, views
from opwright.kernels.core.sources import At, Source

#: The CPU and SIMT GEMMs sum K in blocks of this many terms, and then add up the blocks. In one long sum the rounding
#: errors of equal terms all have one sign, and would pass the accuracy bound.
K_BLOCK = 64


class Matrix(NamedTuple):
    """One item of the batch, at `outer`, as a matrix of [rows, K]. Its rows may span several axes of the source."""

    source: Source
    outer: At
    rows: Int
    #: Its rows are contiguous in memory, and not K.
    transposed: bool = False
    #: With split-K, the range of K to sum.
    k_span: tuple[Int, Int] | None = None
    #: For rows that are gathered, as an expert's are: where each lies in the source.
    lookup: Callable[[Value], Value] | None = None

    def at(self, row: Value) -> At:
        """The position of a row. A row outside the matrix is clamped to the nearest, so loads need no mask."""
        inner = self.source.shape[len(self.outer) : -1]
        row = ir.assume(ir.minimum(ir.maximum(row, 0), self.rows - 1), 0)
        return (*self.outer, *views.unravel(row if self.lookup is None else self.lookup(row), inner))


def broadcast_rows(x: Source, w: Source) -> tuple[Source, Source]:
    """Both operands as [batch..., M..., N, K]."""
    batch = w.ndim - 2
    domain = (*x.shape[:-1], *w.shape[-2:])
    left, right = views.contiguous_strides(x.shape), views.contiguous_strides(w.shape)
    x = sources.view(x, domain, (*left[:-1], 0, left[-1]))
    w = sources.view(w, domain, (*right[:batch], *(0,) * (len(domain) - w.ndim), *right[batch:]))
    return x, w
