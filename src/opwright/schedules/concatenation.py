"""Concatenation as a tree: one kernel joins a few tensors, and more are joined in rounds."""

from collections.abc import Sequence

from opwright import ir
from opwright.compiler import primitives
from opwright.ir import Value
from opwright.kernels.core.sources import At, Source
from opwright.tensors.tensor import Tensor

#: The tensors that one kernel joins, which bounds its arguments.
_MOST_PARTS = 6


def join(parts: Sequence[Tensor], axis: int, fuses: bool = True) -> Tensor:
    """Only the first round `fuses` what computes its parts. A round inside another would multiply their code."""
    if len(parts) > _MOST_PARTS:
        groups = [join(parts[at : at + _MOST_PARTS], axis, fuses) for at in range(0, len(parts), _MOST_PARTS)]
        return join(groups, axis, fuses=False)

    def value(at: At, *parts: Source) -> Value:
        result = ir.Variable(ir.cast(0, parts[0].dtype), max(i.lanes for i in at))
        j = at[axis]
        for part in parts:
            nearest = ir.clamp(j, 0, part.shape[axis] - 1)
            with ir.when(ir.any_lane(nearest == j)):
                element = part.consecutive((*at[:axis], nearest, *at[axis + 1 :]))
                result.value = ir.where(nearest == j, element, result.value)
            j = j - part.shape[axis]
        return result.value

    shape = list(parts[0].shape)
    shape[axis] = sum(x.shape[axis] for x in parts)
    return primitives.indexed(value, shape, *parts, dtype=parts[0].dtype, once=range(len(parts) * fuses))
