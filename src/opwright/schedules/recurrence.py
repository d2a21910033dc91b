"""State spaces and linear attention: a fused recurrent scan, or for a prompt of the delta rule, a chunkwise one."""

from collections.abc import Sequence
from math import prod

from opwright.compiler import primitives
from opwright.compiler.precision import is_fast
from opwright.ir import DType, f32
from opwright.kernels.recurrence import chunkwise_cpu, chunkwise_mma
from opwright.kernels.recurrence.dispatch import plan_recurrence
from opwright.kernels.recurrence.problem import Rule, output_start
from opwright.tensors.tensor import Tensor


def recur(
    rule: Rule,
    state: Tensor,
    terms: dict[str, Tensor],
    scale: float,
    snapshots: int,
    wide: DType,
    slots: Sequence[Tensor] = (),
) -> tuple[Tensor, Tensor]:
    """The output, and the last states as [snapshots, *state.shape]. A template has one result, so they share it.

    With `slots` to read and to write, the state is a pool that is updated in place, and there are no snapshots.
    """
    shape = terms["v"].shape
    states = (snapshots, *state.shape)
    start = output_start(states)
    operands = (state, tuple(rule), snapshots, primitives.number(scale, wide), *terms.values(), *slots)
    shapes = {name: x.shape for name, x in terms.items()}
    capabilities = state.device.capabilities
    chunkwise = chunkwise_cpu if capabilities.is_cpu else chunkwise_mma
    is_plain_delta_rule = "beta" in terms and shapes["decay"][-1] == 1 and wide is f32 and snapshots <= 1
    if is_plain_delta_rule and (capabilities.is_cpu or is_fast()) and chunkwise.suits(capabilities, shapes):
        plan = chunkwise.plan
        fused = [name in ("decay", "beta") for name in terms]
    else:
        plan = plan_recurrence
        # Every column of the state reads the terms other than v, so fusing one in would compute it many times. That
        # still beats a launch if the term is a single number for a single token.
        fused = [name == "v" or (shape[1] == x.shape[-1] == 1) for name, x in terms.items()]
    once = [0, *(at for at, wanted in enumerate(fused, 4) if wanted)]
    packed = primitives.template(
        plan, (start + prod(shape),), *operands, dtype=wide, once=once, targets=int(bool(slots))
    )
    return packed[start:].reshape(shape), packed[: prod(states)].reshape(states)
