"""The pivots of Gaussian elimination with partial pivoting (LU), whose product is the determinant.

A small matrix is eliminated in one thread's registers. A larger one is right-looking and blocked: a panel of rows takes
a launch for each row, and then a triangular solve and a GEMM eliminate it from the rows below. A row's pivot is its
largest element. Columns are not swapped: one that has had its pivot holds zeros from there down.
"""

from opwright import ir
from opwright.compiler import primitives
from opwright.ir import DType, Value, math
from opwright.kernels import tuning
from opwright.kernels.core.sources import At, Source, Stored
from opwright.kernels.reduce.row import Row, Term
from opwright.schedules.concatenation import join
from opwright.schedules.triangular_solve import solve_lower
from opwright.tensors.tensor import Tensor


def signed_pivots(a: Tensor, wide: DType) -> Tensor:
    """[batch, n] for `a` of [batch, n, n], which is not empty. Their signs take in that of the permutation."""
    batch, n = a.shape[0], int(a.shape[1])
    if n <= tuning.LU_REGISTER_ROWS:
        options = {"shape": (batch, n), "dtype": wide, "work": n**3}
        return primitives.each(_in_registers, (batch,), a, (n,), vectors=True, **options)  # type: ignore[arg-type]
    rest = primitives.convert(a, wide)
    pivots = []
    columns = []
    for start in range(0, n, tuning.LU_PANEL_ROWS):
        height = min(tuning.LU_PANEL_ROWS, n - start)
        panel = rest[:, :height]
        for top in range(height - 1):
            panel = primitives.rows(_eliminated, panel, panel, top, dtype=wide, reductions=1, keep=True)
        columns.append(primitives.rows(_own_column, panel, dtype=ir.i32, reductions=1, keep=False))
        pivots.append(primitives.indexed(_pivot, (batch, height), panel, columns[-1], dtype=wide))
        if start + height < n:
            rest = _schur_complement(rest[:, height:], panel, columns[-1], wide)
    return primitives.indexed(_signed, (batch, n), join(pivots, 1), join(columns, 1, fuses=False), dtype=wide)


def _size(x: Value) -> Value:
    """An integer that orders magnitudes, with NaN as the largest."""
    signed = ir.i64 if x.dtype is ir.f64 else ir.i32
    return ir.bitcast(x, signed) & signed.max


def _divisor(pivot: Value) -> Value:
    """A zero pivot makes the determinant zero, and dividing by it would make that NaN."""
    return ir.where(pivot == 0, 1, pivot)


def _in_registers(at: At, out: Stored, a: Source, order: tuple[int]) -> None:
    (matrix,) = at
    (n,) = order
    rows = [[ir.cast(a[matrix, row, column], out.dtype) for column in range(n)] for row in range(n)]
    for step in range(n):
        top, *below = rows
        for number, row in enumerate(below):
            larger = _size(row[0]) > _size(top[0])
            below[number] = [ir.where(larger, -x, y) for x, y in zip(top, row)]  # negated, to undo the swap's sign
            top = [ir.where(larger, y, x) for x, y in zip(top, row)]
        out[matrix, step] = top[0]
        factors = [-math.divide(row[0], _divisor(top[0])) for row in below]
        rows = [[ir.mad(factor, x, y) for x, y in zip(top[1:], row[1:])] for factor, row in zip(factors, below)]


def _pivot_column(row: Row, element: Term) -> Value:
    """The first of the largest."""

    def better(a: tuple[Value, Value], b: tuple[Value, Value]) -> list[Value]:
        wins = (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))
        return [ir.where(wins, x, y) for x, y in zip(a, b)]

    found = row.reduce(lambda at: (_size(element(at)), ir.cast(at[-1], ir.i32)), better, (-1, 0))  # type: ignore[arg-type]
    return ir.assume(found[1], 0)


def _own_column(row: Row, panel: Source) -> Value:
    return _pivot_column(row, lambda at: panel[at])


def _eliminated(row: Row, _: Source, panel: Source, top: Value) -> Term:
    """Each row finds the pivot of row `top` for itself, which spares a launch."""
    matrix, own = row.index
    column = _pivot_column(row, lambda at: panel[matrix, top, at[-1]])
    factor = -math.divide(panel[matrix, own, column], _divisor(panel[matrix, top, column]))

    def value(at: At) -> Value:
        updated = ir.where(at[-1] == column, 0, ir.mad(factor, panel[matrix, top, at[-1]], panel[at]))
        return ir.where(own > top, updated, panel[at])

    return value


def _pivot(at: At, panel: Source, columns: Source) -> Value:
    return panel[(*at, columns[at])]


def _schur_complement(below: Tensor, panel: Tensor, columns: Tensor, wide: DType) -> Tensor:
    batch, height, n = panel.shape
    triangle = primitives.indexed(_pivot_columns, (batch, height, height), panel, columns, True, dtype=wide)
    sides = primitives.indexed(_pivot_columns, (batch, height, below.shape[1]), below, columns, False, dtype=wide)
    factors = solve_lower(triangle, sides, False, wide)
    product = primitives.matmul(factors.transpose(0, 2, 1), panel.transpose(0, 2, 1), wide)
    used = primitives.indexed(_is_used, (batch, 1, n), columns, dtype=ir.boolean)
    return primitives.elementwise(lambda x, y, used: ir.where(used, 0, x - y), below, product, used, dtype=wide)


def _pivot_columns(at: At, x: Source, columns: Source, has_pivots: bool) -> Value:
    """As the rows of a matrix."""
    matrix, step, row = at
    element = x[matrix, row, columns[matrix, step]]
    return ir.where(row == step, _divisor(element), element) if has_pivots else element


def _is_used(at: At, columns: Source) -> Value:
    return ir.sum_over(columns.shape[1], lambda step: ir.cast(columns[at[0], step] == at[2], ir.i32)) > 0


def _signed(at: At, pivots: Source, columns: Source) -> Value:
    def is_inverted(other: Value) -> Value:
        return ir.cast((other > at[1]) & (columns[at[0], other] < columns[at]), ir.i32)

    return ir.where((ir.sum_over(columns.shape[1], is_inverted) & 1) == 1, -pivots[at], pivots[at])
