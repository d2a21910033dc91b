"""Activation functions, by the names that transformers and sentence-transformers give them."""

from collections.abc import Callable
from functools import partial

import opwright as ow
from opwright import Tensor
from opwright.models.formats.fields import Fields

Activation = Callable[[Tensor], Tensor]


def identity(x: Tensor) -> Tensor:
    return x


def _by_name() -> dict[str, Activation]:
    return {
        **dict.fromkeys(("gelu", "gelu_python", "geglu"), ow.gelu),
        **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), partial(ow.gelu, approximate="tanh")),
        **dict.fromkeys(("silu", "swish", "swiglu"), ow.silu),
        "relu": ow.relu,
        "tanh": ow.tanh,
        "sigmoid": ow.sigmoid,
        "identity": identity,
    }


ACTIVATIONS = _by_name()


def read_activation(fields: Fields, key: str, default: str) -> Activation:
    """The value is a name such as "gelu", or the path of a PyTorch class such as "torch.nn.modules.activation.Tanh"."""
    name = fields.text(key, default)
    if name.startswith("torch.nn."):
        name = name.rpartition(".")[2].lower()
    if name not in ACTIVATIONS:
        fields.refuse(key, f"one of the activations {', '.join(ACTIVATIONS)}")
    return ACTIVATIONS[name]
