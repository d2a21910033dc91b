"""Fused recurrent scan, for state spaces and linear attention: one launch walks all the tokens."""

from math import prod

from opwright.compiler import primitives
from opwright.ir import DType
from opwright.kernels.recurrence.dispatch import plan_recurrence
from opwright.kernels.recurrence.problem import Rule, output_start
from opwright.tensors.tensor import Tensor


def recur(
    rule: Rule, state: Tensor, terms: dict[str, Tensor], scale: float, snapshots: int, wide: DType
) -> tuple[Tensor, Tensor]:
    """The output, and the last states as [snapshots, *state.shape]. A template has one result, so they share it."""
    shape = terms["v"].shape
    states = (snapshots, *state.shape)
    start = output_start(states)
    operands = (tuple(rule), snapshots, primitives.number(scale, wide), state, *terms.values())
    # Every column of the state reads the terms other than v, so fusing one in would compute it many times. That
    # still beats a launch if the term is a single number for a single token.
    fused = [name == "v" or (shape[1] == x.shape[-1] == 1) for name, x in terms.items()]
    once = [at for at, wanted in enumerate([True, *fused], 3) if wanted]
    packed = primitives.template(plan_recurrence, (start + prod(shape),), *operands, dtype=wide, once=once)
    return packed[start:].reshape(shape), packed[: prod(states)].reshape(states)
