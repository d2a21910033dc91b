"""One time step of an LSTM, a GRU or a plain RNN, for one hidden unit or a vector of them.

The products of the input with its weights are computed beforehand, for all steps. What is left of a step is one or two
*stages*. A stage multiplies the last stage's vector by the recurrent weights of some gates, and makes the next vector
from those sums, unit by unit. The last stage's vector is the new hidden state.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from opwright import ir
from opwright.ir import Int, Value, math
from opwright.ir.math import quick
from opwright.kernels.core.sources import Source, Stored


def _sigmoid(x: Value) -> Value:
    small = math.exp_nonpositive(-abs(x))
    return quick.divide(ir.where(x < 0.0, small, 1.0), small + 1.0)


#: Each takes x, alpha and beta.
ACTIVATIONS: dict[str, Callable[[Value, float, float], Value]] = {
    "sigmoid": lambda x, alpha, beta: _sigmoid(x),
    "tanh": lambda x, alpha, beta: math.tanh(x),
    "relu": lambda x, alpha, beta: ir.where(x <= 0.0, 0.0, x),
    "affine": lambda x, alpha, beta: x * alpha + beta,
    "leaky_relu": lambda x, alpha, beta: ir.where(x < 0.0, x * alpha, x),
    "thresholded_relu": lambda x, alpha, beta: ir.where(x <= alpha, 0.0, x),
    "scaled_tanh": lambda x, alpha, beta: math.tanh(x * beta) * alpha,
    "hard_sigmoid": lambda x, alpha, beta: ir.clamp(x * alpha + beta, 0.0, 1.0),
    "elu": lambda x, alpha, beta: ir.where(x < 0.0, math.expm1(x) * alpha, x),
    "softsign": lambda x, alpha, beta: math.divide(x, abs(x) + 1.0),
    "softplus": lambda x, alpha, beta: ir.maximum(x, 0.0) + math.log1p(math.exp_nonpositive(-abs(x))),
}
Activation = tuple[str, float, float]


class Cell(NamedTuple):
    """What is compiled in."""

    #: A letter for each gate, in the weights' order: some order of "ifgo" (LSTM) or "rzn" (GRU), or "h".
    gates: str
    activations: tuple[Activation, ...]
    #: The first direction goes from the last step to the first. A second always does.
    reverse: bool
    #: LSTM: the forget gate is one less the input gate.
    input_forget: bool = False
    #: GRU: the reset gate scales the recurrent product, and not the state that goes into it.
    linear_before_reset: bool = True

    @property
    def states(self) -> int:
        return 2 if "o" in self.gates else 1

    @property
    def stages(self) -> list["Stage"]:
        if "z" not in self.gates:
            return [Stage(self.gates, _lstm if "o" in self.gates else _plain)]
        return [Stage("rzn", _gru)] if self.linear_before_reset else [Stage("rz", _gru_reset), Stage("n", _gru_update)]


class Layer(NamedTuple):
    """A layer's operands, but for its recurrent weights."""

    #: [steps + states, batch, directions, units]: the outputs, and then the last states.
    out: Stored
    #: [steps, batch, directions, gates, units].
    projected: Source
    #: [directions, gates, units]. Peepholes have no "g".
    bias: Source | None
    recurrent_bias: Source | None
    peepholes: Source | None
    #: [directions, batch, units].
    hidden: Source | None
    cell: Source | None
    lengths: Source | None
    clip: Source | None

    def first_state(self, number: int, direction: Value, sequence: Value, unit: Value) -> Value:
        given = (self.hidden, self.cell)[number]
        return ir.splat(
            ir.cast(0 if given is None else given[direction, sequence, unit], self.projected.dtype), unit.lanes
        )

    def time(self, cell: Cell, direction: Value, sequence: Value, step: Value) -> tuple[Value, Value]:
        """The position that a step works on, and whether that is within the sequence's length."""
        steps = self.projected.shape[0]
        length: Int = steps
        if self.lengths is not None:
            length = ir.cast(ir.clamp(ir.cast(self.lengths[sequence], ir.i64), 0, steps), step.dtype)
        within = step < length
        return ir.assume(ir.where(within & ((direction > 0) | cell.reverse), length - 1 - step, step), 0), within


class Unit(NamedTuple):
    """What a stage knows of a hidden unit."""

    cell: Cell
    layer: Layer
    #: The time, the sequence, the direction and the unit.
    at: tuple[Value, Value, Value, Value]
    #: The recurrent product for each of the stage's gates.
    sums: Mapping[str, Value]
    hidden: Value
    #: An LSTM's cell state, or the update gate that a GRU's first stage has left.
    memory: Value

    def _plus(self, value: Value, bias: Source | None, gate: str) -> Value:
        return value if bias is None else value + bias[self.at[2], self.cell.gates.index(gate), self.at[3]]

    def from_input(self, gate: str) -> Value:
        projected = self.layer.projected[(*self.at[:3], self.cell.gates.index(gate), self.at[3])]
        return self._plus(projected, self.layer.bias, gate)

    def from_state(self, gate: str) -> Value:
        return self._plus(self.sums[gate], self.layer.recurrent_bias, gate)

    def activate(self, number: int, x: Value, clips: bool = True) -> Value:
        name, alpha, beta = self.cell.activations[number]
        if clips and self.layer.clip is not None:
            x = ir.clamp(x, -self.layer.clip[()], self.layer.clip[()])
        return ACTIVATIONS[name](x, alpha, beta)

    def gate(self, gate: str, activation: int = 0, peeks_at: Value | None = None) -> Value:
        total = self.from_input(gate) + self.from_state(gate)
        if peeks_at is not None and self.layer.peepholes is not None:
            total += (
                self.layer.peepholes[self.at[2], self.cell.gates.replace("g", "").index(gate), self.at[3]] * peeks_at
            )
        return self.activate(activation, total)


class Stage(NamedTuple):
    gates: str
    #: Gives the unit's element of the next vector, and its memory.
    finish: Callable[[Unit], tuple[Value, Value]]


def _plain(unit: Unit) -> tuple[Value, Value]:
    return unit.gate("h"), unit.memory


def _lstm(unit: Unit) -> tuple[Value, Value]:
    admitted = unit.gate("i", peeks_at=unit.memory)
    kept = 1.0 - admitted if unit.cell.input_forget else unit.gate("f", peeks_at=unit.memory)
    memory = kept * unit.memory + admitted * unit.gate("g", 1)
    return unit.gate("o", peeks_at=memory) * unit.activate(2, memory, clips=False), memory


def _blended(unit: Unit, update: Value, recurrent: Value) -> tuple[Value, Value]:
    candidate = unit.activate(1, unit.from_input("n") + recurrent)
    return (1.0 - update) * candidate + update * unit.hidden, unit.memory


def _gru(unit: Unit) -> tuple[Value, Value]:
    return _blended(unit, unit.gate("z"), unit.gate("r") * unit.from_state("n"))


def _gru_reset(unit: Unit) -> tuple[Value, Value]:
    return unit.gate("r") * unit.hidden, unit.gate("z")


def _gru_update(unit: Unit) -> tuple[Value, Value]:
    return _blended(unit, unit.memory, unit.from_state("n"))
