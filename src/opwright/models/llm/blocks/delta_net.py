"""Gated DeltaNet: a short causal convolution and then the gated delta rule, in the place of attention."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

import opwright as ow
from opwright import State, Tensor
from opwright.models.formats.derived import Weight, changed, in_float32, reordered, reordered_columns
from opwright.models.llm.blocks.layer import Weights, linear
from opwright.models.llm.state import Recurrent, StateKind
from opwright.models.llm.step import Group, Step, joined
from opwright.models.llm.weights import Slot

#: What is added to the sum of squares when queries and keys are scaled to unit length.
_LENGTH_EPS = 1e-6


@dataclass(frozen=True)
class DeltaNet:
    """Several value heads may share a key head. As in GGUF, value head h has key head `h % key_heads`."""

    width: int
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    eps: float

    @property
    def channels(self) -> int:
        """Of the convolution: the queries, the keys and then the values."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def state(self) -> StateKind:
        return Recurrent(((self.taps - 1, self.channels), (self.value_heads, self.value_dim, self.key_dim)))

    def slots(self) -> Iterator[Slot]:
        heads = self.value_heads
        inner = heads * self.value_dim

        def matrix(
            name: str, in_gguf: tuple[str, str], part: str, rows: int, to_gguf: Callable[[Weight], Weight]
        ) -> Slot:
            names = tuple(f"{stem}.weight" for stem in in_gguf)
            return Slot(name, names, f"linear_attn.in_proj_{part}.weight", (rows, self.width), to_gguf=to_gguf)

        yield matrix("conv_input", ("attn_qkv", "attn_qkv_gate"), "qkv", self.channels, self._tile_channels)
        yield matrix("output_gate", ("attn_gate", "attn_qkv_gate"), "z", inner, self._tile_rows)
        yield matrix("beta", ("ssm_beta", "ssm_beta_alpha"), "b", heads, self._tile_rows)
        yield matrix("time_step", ("ssm_alpha", "ssm_beta_alpha"), "a", heads, self._tile_rows)
        yield Slot("time_step_offset", "ssm_dt.bias", "linear_attn.dt_bias", (heads,), to_gguf=self._tile_rows)
        yield Slot("decay_rate", "ssm_a", "linear_attn.A_log", (heads,), to_gguf=self._decay_rates)
        conv = Slot("conv", "ssm_conv1d.weight", "linear_attn.conv1d.weight", (self.channels, self.taps))
        yield conv._replace(exact=True, to_gguf=self._tile_channels)
        yield Slot("output_scale", "ssm_norm.weight", "linear_attn.norm.weight", (self.value_dim,))
        shape = (self.width, inner)
        yield Slot("o", "ssm_out.weight", "linear_attn.out_proj.weight", shape, to_gguf=self._tile_columns)

    def __call__(self, x: Tensor, weights: Weights, step: Step, state: Sequence[State]) -> Tensor:
        inputs, gate, beta, time_step = (
            linear(x, weights, name) for name in ("conv_input", "output_gate", "beta", "time_step")
        )
        mixed = joined([self._mixed(group, (inputs, beta, time_step), weights, state) for group in step.groups])
        normed = ow.rms_norm(mixed, weights["output_scale"], self.eps)
        return step.narrowed(normed * ow.silu(gate.reshape(mixed.shape))).reshape(x.shape[0], -1)

    def _mixed(self, group: Group, projections: Sequence[Tensor], weights: Weights, state: Sequence[State]) -> Tensor:
        """One group's rows, as [rows, value heads, value dim]."""
        inputs, beta, time_step = map(group.of, projections)
        last_inputs, memory = state
        slots = (group.read_slots, group.write_slots)
        channels, _ = ow.ssm_conv_update(
            inputs, weights["conv"], last_inputs, slots, lengths=group.counts, activation="silu"
        )
        beta = ow.sigmoid(beta)
        log_decay = weights["decay_rate"] * ow.softplus(time_step + weights["time_step_offset"])
        if group.tokens > 1:  # padding neither decays the state nor writes to it
            is_real = ow.arange(group.tokens, dtype=group.counts.dtype, device=beta.device) < group.counts[:, None]
            log_decay, beta = (ow.where(is_real[..., None], each, 0.0) for each in (log_decay, beta))
        # The fast mode keeps 16 bits of each term, which is more than any weight but a float32 one has.
        with ow.precision("accurate" if weights["o"].dtype == "float32" else "fast"):
            mixed, _ = ow.gated_delta_net(*self._heads(channels), log_decay, beta, memory, slots=slots)
        return mixed.reshape(-1, self.value_heads, self.value_dim)

    def _heads(self, channels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """q and k, which have unit length, and v."""
        edge = 2 * self.key_heads * self.key_dim
        both = channels[..., :edge].reshape(*channels.shape[:2], -1, self.key_dim)
        both = ow.rms_norm(both, eps=_LENGTH_EPS / self.key_dim) * self.key_dim**-0.5
        v = channels[..., edge:].reshape(*channels.shape[:2], -1, self.value_dim)
        return both[:, :, : self.key_heads], both[:, :, self.key_heads :], v

    def _tiled(self, count: int) -> NDArray[np.intp]:
        """GGUF's order for an axis of value heads. In safetensors those that share a key head are neighbours."""
        return np.arange(count).reshape(self.key_heads, self.value_heads // self.key_heads, -1).swapaxes(0, 1).ravel()

    def _tile_rows(self, weight: Weight) -> Weight:
        return reordered(weight, self._tiled(weight.shape[0]))

    def _tile_columns(self, weight: Weight) -> Weight:
        return reordered_columns(weight, self._tiled(weight.shape[1]))

    def _tile_channels(self, weight: Weight) -> Weight:
        edge = 2 * self.key_heads * self.key_dim
        return reordered(weight, np.concatenate([np.arange(edge), edge + self._tiled(self.channels - edge)]))

    def _decay_rates(self, logarithms: Weight) -> Weight:
        return changed(in_float32(self._tile_rows(logarithms)), lambda data: -np.exp(data))
