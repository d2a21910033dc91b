"""LSTM, GRU and RNN."""

from typing import Any

import opwright as ow
from opwright.errors import ModelError
from opwright.frontends.onnx.node import Node
from opwright.frontends.onnx.operators.quantized import scale, zero_point
from opwright.frontends.onnx.registry import translates

_DIRECTIONS = {"forward": 1, "reverse": 1, "bidirectional": 2}
#: The activations that take an alpha, and those of them that take a beta too.
_WITH_BETA = ("affine", "hard_sigmoid", "scaled_tanh")
_WITH_ALPHA = (*_WITH_BETA, "elu", "leaky_relu", "thresholded_relu")
_SNAKE_CASE = {name.replace("_", ""): name for name in _WITH_ALPHA}


def _activations(node: Node) -> list[tuple[Any, ...]]:
    """Each takes the next alpha and the next beta, if it has them and any are left."""
    alphas, betas = (list(node.get(name, ())) for name in ("activation_alpha", "activation_beta"))
    found = []
    for given in node["activations"]:
        name = _SNAKE_CASE.get(given.lower(), given.lower())
        numbers = [alphas.pop(0)] if name in _WITH_ALPHA and alphas else []
        if name in _WITH_BETA and betas:
            numbers = [*(numbers or [0.2 if name == "hard_sigmoid" else 1.0]), betas.pop(0)]
        found.append((name, *numbers))
    return found


def _layer(node: Node, layer: Any, x: ow.Tensor, weights: list[ow.Tensor], **options: Any) -> tuple[ow.Tensor, ...]:
    direction = node.get("direction", "forward")
    directions, _, units = weights[1].shape
    if _DIRECTIONS.get(direction) != directions:
        raise ModelError(f"direction is {direction!r}, and the weights are for {directions}")
    if node.get("activations"):
        count = {ow.lstm: 3, ow.gru: 2, ow.rnn: 1}[layer]
        options["activations"] = _activations(node)[: count * directions]
    batch_first = bool(node.get("layout", 0))
    biases = ow.split(node.tensor(3), 2, 1) if node.has(3) else (None, None)

    def swapped(state: ow.Tensor | None) -> Any:
        return state.transpose(1, 0, 2) if batch_first and state is not None else state

    states = [swapped(node.optional(at)) for at in ((5, 6) if layer is ow.lstm else (5,))]
    options |= {"lengths": node.optional(4), "reverse": direction == "reverse", "clip": node.get("clip")}
    y, *states = layer(x, *weights, *biases, *states, batch_first=batch_first, **options)
    y = y.reshape(*y.shape[:2], directions, units)
    return y if batch_first else y.transpose(0, 2, 1, 3), *map(swapped, states)


def _lstm(node: Node, x: ow.Tensor, weights: list[ow.Tensor]) -> tuple[ow.Tensor, ...]:
    options = {"peepholes": node.optional(7), "input_forget": bool(node.get("input_forget", 0))}
    return _layer(node, ow.lstm, x, weights, gates="iofg", **options)


@translates("LSTM")
def lstm(node: Node) -> tuple[ow.Tensor, ...]:
    return _lstm(node, node.tensor(0), [node.tensor(1), node.tensor(2)])


@translates("GRU")
def gru(node: Node) -> tuple[ow.Tensor, ...]:
    options = {"gates": "zrn", "linear_before_reset": bool(node.get("linear_before_reset", 0))}
    return _layer(node, ow.gru, node.tensor(0), [node.tensor(1), node.tensor(2)], **options)


@translates("RNN")
def rnn(node: Node) -> tuple[ow.Tensor, ...]:
    return _layer(node, ow.rnn, node.tensor(0), [node.tensor(1), node.tensor(2)])


def _dequantized(node: Node, at: int, first: int, dtype: Any) -> ow.Tensor:
    """[directions, K, 4 x units] as [directions, 4 x units, K]. It has a scale for each direction, or each column."""
    codes = node.tensor(at).transpose(0, 2, 1)

    def by_row(x: ow.Tensor) -> ow.Tensor:
        return ow.broadcast_to(x.reshape(len(codes), -1, 1), (*codes.shape[:2], 1))

    zero = zero_point(node, first + 1)
    return ow.dequantize_linear(
        codes, by_row(scale(node, first)), None if zero is None else by_row(zero), 2, codes.shape[2], dtype
    )


@translates("DynamicQuantizeLSTM", domain="com.microsoft")
def dynamic_quantize_lstm(node: Node) -> tuple[ow.Tensor, ...]:
    """The weights are dequantised. ONNX Runtime also rounds the input and each hidden state to 8 bits."""
    x = node.tensor(0)
    return _lstm(node, x, [_dequantized(node, 1, 8, x.dtype), _dequantized(node, 2, 10, x.dtype)])
