"""The gated feed-forward network: SwiGLU, GeGLU and their like."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import opwright as ow
from opwright import Tensor
from opwright.models.llm.blocks.layer import Weights, linear
from opwright.models.llm.weights import Slot, projection

#: Takes the gate and the up projection.
Activation = Callable[[Tensor, Tensor], Tensor]


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return ow.silu(gate) * up


@dataclass(frozen=True)
class FeedForward:
    width: int
    inner: int
    activation: Activation = swiglu
    biased: bool = False
    #: Whether GGUF has gate and up in one tensor, `ffn_up`. In safetensors that is always `gate_up_proj`.
    fused: bool = False
    #: Its place in safetensors, and what ends its weights' names here and in GGUF, as "_shexp" does a shared expert's.
    module: str = "mlp"
    suffix: str = ""

    def slots(self) -> Iterator[Slot]:
        for part in ("gate", "up"):
            in_gguf = f"ffn_{'up' if self.fused else part}{self.suffix}"
            in_safetensors = (f"{self.module}.{part}_proj", f"{self.module}.gate_up_proj")
            yield from projection(part + self.suffix, in_gguf, in_safetensors, (self.inner, self.width), self.biased)
        down = f"down{self.suffix}"
        yield from projection(down, f"ffn_{down}", f"{self.module}.down_proj", (self.width, self.inner), self.biased)

    def __call__(self, x: Tensor, weights: Weights) -> Tensor:
        gate, up = (linear(x, weights, part + self.suffix) for part in ("gate", "up"))
        return linear(self.activation(gate, up), weights, f"down{self.suffix}")
