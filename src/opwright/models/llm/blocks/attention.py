"""Grouped-query attention over the paged KV cache."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

import opwright as ow
from opwright import State, Tensor
from opwright.models.formats.derived import Weight, reordered
from opwright.models.llm.blocks.layer import Weights, linear
from opwright.models.llm.blocks.rope import Rope
from opwright.models.llm.state import Paged, StateKind
from opwright.models.llm.step import Step
from opwright.models.llm.weights import Slot, projection


@dataclass(frozen=True)
class Attention:
    width: int
    heads: int
    kv_heads: int
    head_dim: int
    #: None is no positional encoding (NoPE).
    rope: Rope | None
    #: How many of the latest positions a token sees, its own included. None is all of them.
    window: int | None = None
    #: None is 1 / sqrt(head_dim).
    scale: float | None = None
    softcap: float | None = None
    #: The epsilon of an RMS norm over each query and key head before RoPE, if there is one.
    qk_norm: float | None = None
    #: Which of "qkvo" config.json gives a bias.
    biased: str = ""
    #: Whether GGUF has q, k and v in one tensor. Such a tensor is read in any case.
    fused: bool = False
    #: Whether GGUF has the rows of q and k reordered, so that RoPE turns neighbours and not a head's two halves.
    interleaved: bool = False

    @property
    def state(self) -> StateKind:
        return Paged(self.kv_heads, (self.head_dim, self.head_dim), self.window)

    def slots(self) -> Iterator[Slot]:
        for part, heads in zip("qkv", (self.heads, self.kv_heads, self.kv_heads)):
            yield from projection(
                part,
                "attn_qkv" if self.fused else (f"attn_{part}", "attn_qkv"),
                (f"self_attn.{part}_proj", "self_attn.qkv_proj"),
                (heads * self.head_dim, self.width),
                part in self.biased,
                to_gguf=self._interleave if self.interleaved and part != "v" else None,
            )
        shape = (self.width, self.heads * self.head_dim)
        yield from projection("o", "attn_output", "self_attn.o_proj", shape, "o" in self.biased)
        if self.qk_norm is not None:
            for name in ("q_norm", "k_norm"):
                yield Slot(name, f"attn_{name}.weight", f"self_attn.{name}.weight", (self.head_dim,))

    def __call__(self, x: Tensor, weights: Weights, step: Step, state: Sequence[State]) -> Tensor:
        q, k, v = self.projected(x, weights)
        return self.attended(q, k, v, weights, step, state).reshape(x.shape[0], -1)

    def attended(self, q: Tensor, k: Tensor, v: Tensor, weights: Weights, step: Step, state: Sequence[State]) -> Tensor:
        """The result as [tokens, heads, dim], given what `projected` gives."""
        block = self._with_gain_in_scale()
        q, k = (step.narrowed(part) for part in block.encoded(q, k, weights, step))
        keys, values = step.write(state, (k, v), self.window)
        sinks = weights.get("sinks")
        return step.attend(q, keys, values, self.window, scale=block.scale, softcap=self.softcap, sinks=sinks)

    def projected(self, x: Tensor, weights: Weights) -> Sequence[Tensor]:
        """q, k and v as [tokens, heads, dim]. The network may have joined their matrices."""
        if "qkv" not in weights:
            return [linear(x, weights, name).reshape(x.shape[0], -1, self.head_dim) for name in "qkv"]
        heads = linear(x, weights, "qkv").reshape(x.shape[0], -1, self.head_dim)
        return ow.split(heads, [heads.shape[1] - 2 * self.kv_heads, heads.shape[1] - self.kv_heads], axis=1)

    def encoded(self, q: Tensor, k: Tensor, weights: Weights, step: Step) -> tuple[Tensor, Tensor]:
        """q and k after their norms and RoPE."""
        if self.qk_norm is not None:
            q = ow.rms_norm(q, weights["q_norm"], self.qk_norm)
            k = ow.rms_norm(k, weights["k_norm"], self.qk_norm)
        return (self.rope(q, step), self.rope(k, step)) if self.rope else (q, k)

    def _with_gain_in_scale(self) -> "Attention":
        """Where RoPE covers whole heads its gain only scales the logits, which costs nothing."""
        rope = self.rope
        if rope is None or rope.scaling.gain == 1 or rope.dims != self.head_dim:
            return self
        scale = rope.scaling.gain**2 * (self.scale or self.head_dim**-0.5)
        return replace(self, rope=replace(rope, scaling=rope.scaling._replace(gain=1.0)), scale=scale)

    def _interleave(self, weight: Weight) -> Weight:
        order = np.arange(weight.shape[0]).reshape(-1, 2, self.head_dim // 2).swapaxes(1, 2)
        return reordered(weight, order.ravel())
