"""A recurrent layer: one GEMM projects the inputs of all steps and directions, and one launch then walks the steps."""

from typing import Any

from opwright.compiler import primitives
from opwright.ir import DType
from opwright.ir.types import arithmetic_type
from opwright.kernels.core.launch import Planner
from opwright.kernels.core.sources import Source, Stored
from opwright.kernels.rnn import rnn_cpu, rnn_gpu
from opwright.kernels.rnn.cells import Cell, Layer
from opwright.tensors.tensor import Tensor


def _plan(planner: Planner, out: Stored, cell: tuple[Any, ...], recurrent: Source, *operands: Any) -> None:
    (rnn_cpu if planner.capabilities.is_cpu else rnn_gpu).plan(planner, Cell(*cell), Layer(out, *operands), recurrent)


def run(
    cell: Cell,
    x: Tensor,
    weight: Tensor,
    recurrent: Tensor,
    by_unit: tuple[Tensor | None, Tensor | None, Tensor | None],
    states: tuple[Tensor | None, Tensor | None],
    lengths: Tensor | None,
    clip: float | None,
    batch_first: bool,
    dtype: DType,
) -> Tensor:
    """The outputs and then the last states, as [steps + states, batch, directions, units]. No operand is empty.

    `by_unit` has the two biases and the peepholes.
    """
    directions, _, units = recurrent.shape
    wide = arithmetic_type(dtype)
    projected = primitives.matmul(x, weight.reshape(-1, x.shape[-1]), wide).reshape(*x.shape[:2], directions, -1, units)
    projected = projected.transpose(1, 0, 2, 3, 4) if batch_first else projected
    operands = (
        tuple(cell),
        recurrent.reshape(directions, -1, units, units),
        projected,
        *(None if each is None else each.reshape(directions, -1, units) for each in by_unit),
        *states,
        lengths,
        None if clip is None else primitives.number(clip, wide),
    )
    steps, batch = projected.shape[:2]
    return primitives.template(_plan, (steps + cell.states, batch, directions, units), *operands, dtype=dtype)
