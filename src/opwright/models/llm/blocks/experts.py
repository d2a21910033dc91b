"""A mixture of experts: a router picks a few feed-forward networks for each token, on the device."""

from collections.abc import Iterator
from dataclasses import dataclass

import opwright as ow
from opwright import Tensor
from opwright.models.llm.blocks.feed_forward import Activation, FeedForward, swiglu
from opwright.models.llm.blocks.layer import Weights, linear
from opwright.models.llm.blocks.products import expert_linear
from opwright.models.llm.settings import Settings
from opwright.models.llm.weights import Slot, projection

#: The most that `route_experts` takes.
_MOST_EXPERTS = 1024


def is_expert(name: str) -> bool:
    """Whether a weight is the routed experts', which may lie on another device than the rest of their layer."""
    return "_exps" in name


def expert_counts(settings: Settings, in_json: str) -> tuple[int, int]:
    """How many experts there are, and how many of them a token uses."""
    count = settings.integer(in_json, "expert_count", most=_MOST_EXPERTS)
    return count, settings.integer("num_experts_per_tok", "expert_used_count", most=count)


@dataclass(frozen=True)
class Experts:
    """By default the router is a softmax. A subclass overrides `route` for another."""

    width: int
    inner: int
    count: int
    used: int
    #: Whether the chosen experts' weights are scaled to add up to 1.
    normalize: bool = True
    activation: Activation = swiglu
    #: A network that every token goes through as well.
    shared: FeedForward | None = None

    def slots(self) -> Iterator[Slot]:
        router, _ = projection("router", "ffn_gate_inp", "mlp.gate", (self.count, self.width))
        yield router._replace(exact=True)
        for part in ("gate", "up", "down"):
            fused = "down" if part == "down" else "gate_up"
            yield Slot(
                f"{part}_exps",
                (f"ffn_{part}_exps.weight", f"ffn_{fused}_exps.weight", f"ffn_{part}.{{}}.weight"),
                (f"mlp.experts.{{}}.{part}_proj.weight", f"mlp.experts.{fused}_proj"),
                (self.count, self.width, self.inner) if part == "down" else (self.count, self.inner, self.width),
                used=self.used / self.count,
            )
        if self.shared:
            yield from self.shared.slots()

    def __call__(self, x: Tensor, weights: Weights) -> Tensor:
        routed = self.mixed(x, *self.route(x, weights), weights)
        return routed + self.shared(x, weights) if self.shared else routed

    def route(self, x: Tensor, weights: Weights) -> tuple[Tensor, Tensor]:
        """The float32 weights and the ids of each token's experts, both as [tokens, used]."""
        logits = linear(x if x.dtype == "float32" else x.astype("float32"), weights, "router")
        return ow.route_experts(logits, self.used, normalize=self.normalize)

    def mixed(self, x: Tensor, shares: Tensor, ids: Tensor, weights: Weights) -> Tensor:
        """The weighted sum of the chosen experts' outputs. It is computed where their weights are."""
        home = x.device
        x, shares, ids = (each.to(weights["down_exps"].device) for each in (x, shares, ids))
        gate, up = (expert_linear(x[:, None], weights, name, ids) for name in ("gate_exps", "up_exps"))
        return expert_linear(self.activation(gate, up), weights, "down_exps", ids, shares).to(home)
