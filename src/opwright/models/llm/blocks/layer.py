"""A pre-norm transformer layer: a mixer of tokens, then a feed-forward network."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import opwright as ow
from opwright import State, Tensor
from opwright.models.llm.blocks.products import Weights as Weights
from opwright.models.llm.blocks.products import linear as linear
from opwright.models.llm.state import StateKind
from opwright.models.llm.step import Step
from opwright.models.llm.weights import Slot


class Mixer(Protocol):
    """Attention, or a recurrence in its place. The layer applies its output projection, the weight "o"."""

    @property
    def state(self) -> StateKind: ...

    def slots(self) -> Iterator[Slot]: ...

    def __call__(self, x: Tensor, weights: Weights, step: Step, state: Sequence[State]) -> Tensor: ...


class PerToken(Protocol):
    """A feed-forward network, dense or of experts."""

    def slots(self) -> Iterator[Slot]: ...

    def __call__(self, x: Tensor, weights: Weights) -> Tensor: ...


@dataclass(frozen=True)
class Layer:
    """The residual stream is float32. All that lies between a norm and the next sum has the step's dtype."""

    width: int
    eps: float
    mixer: Mixer
    feed_forward: PerToken
    #: What each branch is multiplied by before it is added.
    residual_scale: float = 1.0
    #: GGUF's name for the second norm.
    ffn_norm_name: str = "ffn_norm"

    def slots(self) -> Iterator[Slot]:
        yield Slot("attention_norm", "attn_norm.weight", "input_layernorm.weight", (self.width,))
        yield Slot("ffn_norm", f"{self.ffn_norm_name}.weight", "post_attention_layernorm.weight", (self.width,))
        yield from self.mixer.slots()
        yield from self.feed_forward.slots()

    def forward(self, x: Tensor, weights: Weights, step: Step, state: Sequence[State]) -> Tensor:
        """[tokens, width] in, and the rows that the step wants of it out."""
        mixed = self.mixer(self.normed(x, weights["attention_norm"], step), weights, step, state)
        x = self.added(step.wanted(x), linear(step.wanted(mixed), weights, "o"))
        return self.added(x, self.feed_forward(self.normed(x, weights["ffn_norm"], step), weights))

    def normed(self, x: Tensor, weight: Tensor, step: Step) -> Tensor:
        return step.narrowed(ow.rms_norm(x, weight, self.eps))

    def added(self, x: Tensor, branch: Tensor) -> Tensor:
        return x + (branch if self.residual_scale == 1 else branch * self.residual_scale)
