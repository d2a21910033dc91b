"""The optimisers of ai.onnx.preview.training.

After the rate and the step come the inputs in groups: all weights, all gradients, then each kind of state. The outputs
are grouped in the same way, without the gradients.
"""

from collections.abc import Callable
from itertools import chain

import opwright as ow
from opwright.errors import require
from opwright.frontends.onnx.node import Node
from opwright.frontends.onnx.registry import translates

_DOMAIN = "ai.onnx.preview.training"
_Tensors = tuple[ow.Tensor, ...]


def _stepped(node: Node, groups: int, update: Callable[..., _Tensors]) -> _Tensors:
    """`update(rate, step, weights, gradient, *states)` for each weight tensor. The gradient has its L2 term."""
    rate, step, *rest = node.tensors()
    count, extra = divmod(len(rest), groups)
    require(count and not extra, f"{len(rest)} tensors do not make {groups} equal groups")
    results = []
    for weights, gradient, *states in (rest[at::count] for at in range(count)):
        gradient = gradient + weights * node.get("norm_coefficient", 0.0)
        results.append(update(rate.astype(weights.dtype), step.astype(weights.dtype), weights, gradient, *states))
    return tuple(chain.from_iterable(zip(*results)))


@translates("Adagrad", domain=_DOMAIN)
def adagrad(node: Node) -> _Tensors:
    def update(rate: ow.Tensor, step: ow.Tensor, x: ow.Tensor, gradient: ow.Tensor, squares: ow.Tensor) -> _Tensors:
        rate = rate / (1 + step * node.get("decay_factor", 0.0))
        squares = squares + ow.square(gradient)
        return x - rate * gradient / (ow.sqrt(squares) + node.get("epsilon", 1e-6)), squares

    return _stepped(node, 3, update)


@translates("Momentum", domain=_DOMAIN)
def momentum(node: Node) -> _Tensors:
    def update(rate: ow.Tensor, step: ow.Tensor, x: ow.Tensor, gradient: ow.Tensor, velocity: ow.Tensor) -> _Tensors:
        velocity = velocity * node["alpha"] + ow.where(step > 0, gradient * node["beta"], gradient)
        direction = gradient + velocity * node["alpha"] if node["mode"] == "nesterov" else velocity
        return x - rate * direction, velocity

    return _stepped(node, 3, update)


@translates("Adam", domain=_DOMAIN)
def adam(node: Node) -> _Tensors:
    alpha, beta = node.get("alpha", 0.9), node.get("beta", 0.999)

    def update(rate: ow.Tensor, step: ow.Tensor, x: ow.Tensor, gradient: ow.Tensor, *moments: ow.Tensor) -> _Tensors:
        first = moments[0] * alpha + gradient * (1 - alpha)
        second = moments[1] * beta + ow.square(gradient) * (1 - beta)
        rate = ow.where(step > 0, rate * ow.sqrt(1 - beta**step) / (1 - alpha**step), rate)
        x = x - rate * first / (ow.sqrt(second) + node.get("epsilon", 1e-6))
        return x * (1 - node.get("norm_coefficient_post", 0.0)), first, second

    return _stepped(node, 4, update)
