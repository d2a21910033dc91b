"""Recurrent layers: LSTM, GRU and the plain RNN."""

from collections.abc import Sequence
from functools import partial
from typing import Any, TypeAlias

from opwright.errors import ArgumentTypeError
from opwright.kernels.rnn.cells import ACTIVATIONS, Activation, Cell
from opwright.ops.creation import zeros
from opwright.ops.definition import FLOATS, Data, case, data, literal, op
from opwright.ops.helpers.recurrent_reference import ACCURACY, reference
from opwright.ops.helpers.rules import accept, as_indices, choice, flag, float_type, in_type, real, require
from opwright.ops.joining import concatenate
from opwright.schedules import recurrent_layer
from opwright.tensors.tensor import Tensor

#: Each is a name, or a name and its alpha and beta.
Activations: TypeAlias = Sequence[str | Sequence[Any]]
_ALPHA_AND_BETA = {"leaky_relu": (0.01, 0.0), "hard_sigmoid": (0.2, 0.5), "scaled_tanh": (1.0, 1.0)}
#: A CPU's task keeps a sequence's states on its stack.
_MOST_UNITS = 16384


def _activation(given: Any) -> Activation:
    name, *numbers = given if isinstance(given, list | tuple) and given else [given]
    choice("an activation", name, tuple(ACTIVATIONS))
    require(len(numbers) <= 2, f"the activation {given} has more than an alpha and a beta")
    numbers += _ALPHA_AND_BETA.get(name, (1.0, 0.0))[len(numbers) :]
    alpha, beta = numbers
    return name, real("alpha", alpha), real("beta", beta)


def _cell(usual: str, gates: str, activations: Activations, reverse: bool, **flags: bool) -> Cell:
    require(isinstance(gates, str) and sorted(gates) == sorted(usual), f"gates is {gates!r}, not an order of {usual!r}")
    if not isinstance(activations, list | tuple):
        raise ArgumentTypeError(f"activations must be a tuple, not {activations!r}")
    checked = {name: flag(name, value) for name, value in flags.items()}
    return Cell(gates, tuple(map(_activation, activations)), flag("reverse", reverse), **checked)


def _require_shapes(cell: Cell, batch: int, inputs: int, tensors: dict[str, Tensor | None], recurrent: Tensor) -> None:
    fits = recurrent.ndim == 3 and recurrent.shape[0] in (1, 2) and 0 < recurrent.shape[-1] <= _MOST_UNITS
    require(fits, f"recurrent has shape {recurrent.shape}, and must have 1 or 2 directions of 1 to {_MOST_UNITS} units")
    directions, _, units = recurrent.shape
    rows = (directions, len(cell.gates) * units)
    state = (directions, batch, units)
    shapes = {"weight": (*rows, inputs), "recurrent": (*rows, units), "peepholes": (directions, 3 * units)}
    shapes |= {"bias": rows, "recurrent_bias": rows, "hidden": state, "cell": state}
    for name, x in tensors.items():
        if x is not None:
            accept(name, x, FLOATS)
            require(x.shape == shapes[name], f"{name} has shape {x.shape}, and must have {shapes[name]}")
    require(directions == 1 or not cell.reverse, "reverse is for a layer of one direction, and the weights have two")


def _layer(
    cell: Cell, /, x: Tensor, lengths: Any, batch_first: bool, clip: float | None, **tensors: Any
) -> tuple[Tensor, ...]:
    dtype = float_type(x=x, weight=tensors["weight"], recurrent=tensors["recurrent"])
    require(x.ndim == 3 and x.shape[-1] > 0, f"x has shape {x.shape}, and must have 3 axes, the last not empty")
    steps, batch = x.shape[1::-1] if flag("batch_first", batch_first) else x.shape[:2]
    _require_shapes(cell, batch, x.shape[-1], tensors, tensors["recurrent"])
    directions, _, units = tensors["recurrent"].shape
    if lengths is not None:
        lengths = as_indices("lengths", lengths, x)
        require(lengths.shape == (batch,), f"lengths has shape {lengths.shape}, and must have {(batch,)}")
    require(clip is None or real("clip", clip) > 0, f"clip is {clip}, and must be positive")
    count = {4: 3, 3: 2, 1: 1}[len(cell.gates)]
    given = len(cell.activations)
    require(
        given in (count, directions * count), f"activations has {given}, and needs {count} for all or each direction"
    )

    def run(cell: Cell, part: slice) -> Tensor:
        own = {name: None if each is None else each[part] for name, each in tensors.items()}
        by_unit = (own["bias"], own["recurrent_bias"], own.get("peepholes"))
        weights = (tensors["weight"][part], tensors["recurrent"][part])
        states = (own["hidden"], own.get("cell"))
        return recurrent_layer.run(cell, x, *weights, by_unit, states, lengths, clip, batch_first, dtype)

    first, last = (cell._replace(activations=each) for each in (cell.activations[:count], cell.activations[-count:]))
    if x.size == 0:
        y = zeros((steps, batch, directions * units), dtype=dtype, device=x.device)
        nothing = zeros((directions, batch, units), dtype=dtype, device=x.device)
        given_states = (tensors[name] for name in ("hidden", "cell")[: cell.states])
        states = [nothing if each is None else in_type(each, dtype) for each in given_states]
    else:
        if first == last:
            out = run(first, slice(None))
        else:
            out = concatenate([run(first, slice(1)), run(last._replace(reverse=True), slice(1, 2))], 2)
        y = out[:steps].reshape(steps, batch, directions * units)
        states = [out[steps + state].transpose(1, 0, 2) for state in range(cell.states)]
    return y.transpose(1, 0, 2) if batch_first else y, *states


def _normal(*shape: int, scale: float = 1.0) -> Data:
    """The runner keeps the size and the range of these, on which the bound depends."""
    return data(*shape, values=lambda rng, shape: rng.normal(size=shape) * scale)


def _operands(gates: int, x: tuple[int, int, int], directions: int, units: int, optional: int = 0) -> list[Data]:
    """The input and the weights, and so many of the biases and the states."""
    rows = (directions, gates * units)
    weights = (_normal(*rows, x[2], scale=x[2] ** -0.5), _normal(*rows, units, scale=0.5 * units**-0.5))
    state = _normal(directions, x[1], units, scale=0.5)
    return [_normal(*x), *weights, *[_normal(*rows, scale=0.3), _normal(*rows, scale=0.3), state, state][:optional]]


_LENGTHS = literal([6, 0, 3, 9, 1], "int32")
_LARGE = (23, 45, 64)


@op(
    reference=partial(reference, 4),
    accuracy=ACCURACY,
    cases=[
        case(*_operands(4, (7, 2, 5), 2, 37, 4)),
        case(
            *_operands(4, (6, 5, 3), 1, 3, 4),
            lengths=_LENGTHS,
            reverse=True,
            clip=0.9,
            peepholes=_normal(1, 9, scale=0.3),
            gates="iofg",
        ).only("float32"),
        case(
            *_operands(4, _LARGE, 1, 8, 1),
            batch_first=True,
            input_forget=True,
            activations=("hard_sigmoid", "softsign", ("scaled_tanh", 0.9, 1.1)),
        ).only("float32"),
        case(*_operands(4, (3, 1, 4), 1, 316, 4)).only("float32"),  # a launch for each step
        case(*_operands(4, (0, 2, 5), 1, 3, 4)).only("float32"),
    ],
    rejects=[
        case(*_operands(3, (2, 1, 3), 1, 4)),
        case(*_operands(4, (2, 1, 3), 3, 4)),
        case(*_operands(4, (2, 1, 3), 2, 4), reverse=True),
        case(*_operands(4, (2, 1, 3), 1, 4), lengths=_LENGTHS),
        case(*_operands(4, (2, 1, 3), 1, 4), gates="ifgg"),
        case(*_operands(4, (2, 1, 3), 1, 4), activations=("sigmoid", "tanh")),
    ],
)
def lstm(
    x: Tensor,
    weight: Tensor,
    recurrent: Tensor,
    bias: Tensor | None = None,
    recurrent_bias: Tensor | None = None,
    hidden: Tensor | None = None,
    cell: Tensor | None = None,
    *,
    lengths: Tensor | Sequence[int] | None = None,
    batch_first: bool = False,
    reverse: bool = False,
    gates: str = "ifgo",
    activations: Activations = ("sigmoid", "tanh", "tanh"),
    clip: float | None = None,
    peepholes: Tensor | None = None,
    input_forget: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """One LSTM layer over [steps, batch, inputs]. Gives [steps, batch, directions x units], and the two last states.

    `weight` is [directions, 4 x units, inputs], `recurrent` [directions, 4 x units, units], the biases [directions,
    4 x units] and the states [directions, batch, units], zero by default. A second direction runs backwards, as does a
    single one with `reverse`. `gates` is the order of the input, forget, candidate (g) and output gates in the weights.
    Past a sequence's length, its outputs are zero and its states stay. States keep 32 bits or more between steps.

    `activations` are for the gates, the candidate and the output, once or for each direction: sigmoid, tanh, relu,
    softsign, softplus, or with an optional alpha and beta, as in `("elu", 0.5)`, affine, elu, hard_sigmoid, leaky_relu,
    scaled_tanh and thresholded_relu. `clip` limits each gate's sum. `peepholes` is [directions, 3 x units], in the
    order of `gates` less the candidate. With `input_forget`, the forget gate is one less the input gate.
    """
    rule = _cell("ifgo", gates, activations, reverse, input_forget=input_forget)
    tensors = {"bias": bias, "recurrent_bias": recurrent_bias, "hidden": hidden, "cell": cell, "peepholes": peepholes}
    y, hidden, cell = _layer(rule, x, lengths, batch_first, clip, weight=weight, recurrent=recurrent, **tensors)
    return y, hidden, cell


@op(
    reference=partial(reference, 3),
    accuracy=ACCURACY,
    dtypes=("float32", "float16"),
    cases=[
        case(*_operands(3, _LARGE, 1, 16, 3)),
        case(*_operands(3, (6, 5, 3), 2, 10, 3), lengths=_LENGTHS, gates="zrn", linear_before_reset=False),
        case(*_operands(3, (6, 5, 3), 2, 183, 3), lengths=_LENGTHS, linear_before_reset=False).only("float32"),
    ],
    rejects=[case(*_operands(4, (2, 1, 3), 1, 4))],
)
def gru(
    x: Tensor,
    weight: Tensor,
    recurrent: Tensor,
    bias: Tensor | None = None,
    recurrent_bias: Tensor | None = None,
    hidden: Tensor | None = None,
    *,
    lengths: Tensor | Sequence[int] | None = None,
    batch_first: bool = False,
    reverse: bool = False,
    gates: str = "rzn",
    activations: Activations = ("sigmoid", "tanh"),
    clip: float | None = None,
    linear_before_reset: bool = True,
) -> tuple[Tensor, Tensor]:
    """One GRU layer, with the arguments of `lstm`, one state and three gates: reset, update (z) and candidate (n).

    The reset gate scales the candidate's recurrent product and its bias, as in PyTorch. Without `linear_before_reset`
    it scales the state that goes into that product.
    """
    rule = _cell("rzn", gates, activations, reverse, linear_before_reset=linear_before_reset)
    tensors = {"bias": bias, "recurrent_bias": recurrent_bias, "hidden": hidden}
    y, hidden = _layer(rule, x, lengths, batch_first, clip, weight=weight, recurrent=recurrent, **tensors)
    return y, hidden


@op(
    reference=partial(reference, 1),
    accuracy=ACCURACY,
    dtypes=("float32", "float16"),
    cases=[
        case(*_operands(1, _LARGE, 1, 5, 3)),
        case(*_operands(1, (4, 1, 3), 2, 9, 2), activations=("relu", ("elu", 0.5))),
    ],
    rejects=[case(*_operands(1, (2, 1, 3), 1, 4), activations=("gelu",))],
)
def rnn(
    x: Tensor,
    weight: Tensor,
    recurrent: Tensor,
    bias: Tensor | None = None,
    recurrent_bias: Tensor | None = None,
    hidden: Tensor | None = None,
    *,
    lengths: Tensor | Sequence[int] | None = None,
    batch_first: bool = False,
    reverse: bool = False,
    activations: Activations = ("tanh",),
    clip: float | None = None,
) -> tuple[Tensor, Tensor]:
    """One layer of an Elman network, with the arguments of `lstm`, one state and one gate."""
    tensors = {"bias": bias, "recurrent_bias": recurrent_bias, "hidden": hidden}
    rule = _cell("h", "h", activations, reverse)
    y, hidden = _layer(rule, x, lengths, batch_first, clip, weight=weight, recurrent=recurrent, **tensors)
    return y, hidden
