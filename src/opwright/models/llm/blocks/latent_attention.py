"""Multi-head latent attention (MLA), in its absorbed form.

A token's keys and values are linear in one short vector, the latent, and all heads share one key for RoPE. Only those
two are cached. The keys' up-projection is applied to the queries instead, and the values' to the result. What remains
is attention with one KV head, whose values are the first columns of its keys.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import opwright as ow
from opwright import State, Tensor
from opwright.models.formats.derived import Weight, changed, in_float32
from opwright.models.formats.encodings import FLOATS
from opwright.models.llm.blocks.layer import Weights, linear
from opwright.models.llm.blocks.rope import Rope
from opwright.models.llm.state import Paged, StateKind
from opwright.models.llm.step import Step
from opwright.models.llm.storage import is_quantized
from opwright.models.llm.weights import Slot, Tensors, projection


@dataclass(frozen=True)
class LatentAttention:
    width: int
    heads: int
    #: The size of the queries' latent, or 0 if they have none, and that of the keys' and values'.
    q_rank: int
    kv_rank: int
    #: A query or key head has these dimensions without positions, and then those that RoPE turns.
    nope_dim: int
    rope: Rope
    value_dim: int
    scale: float
    #: Of the latents' norms.
    eps: float
    biased: bool = False

    @property
    def state(self) -> StateKind:
        return Paged(1, (self.kv_rank + self.rope.dims,))

    def slots(self) -> Iterator[Slot]:
        q_rows = self.heads * (self.nope_dim + self.rope.dims)
        if self.q_rank:
            yield from projection("q_a", "attn_q_a", "self_attn.q_a_proj", (self.q_rank, self.width), self.biased)
            yield Slot("q_norm", "attn_q_a_norm.weight", "self_attn.q_a_layernorm.weight", (self.q_rank,))
            yield from projection("q", "attn_q_b", "self_attn.q_b_proj", (q_rows, self.q_rank))
        else:
            yield from projection("q", "attn_q", "self_attn.q_proj", (q_rows, self.width))
        shape = (self.kv_rank + self.rope.dims, self.width)
        yield from projection("kv_a", "attn_kv_a_mqa", "self_attn.kv_a_proj_with_mqa", shape, self.biased)
        yield Slot("kv_norm", "attn_kv_a_norm.weight", "self_attn.kv_a_layernorm.weight", (self.kv_rank,))
        # Safetensors and older GGUF files have both up-projections in one matrix.
        for name, part, each in (
            ("k_b", self._keys_part, (self.kv_rank, self.nope_dim)),
            ("v_b", self._values_part, (self.value_dim, self.kv_rank)),
        ):
            in_gguf = (f"attn_{name}.weight", partial(part, "attn_kv_b.weight"))
            yield Slot(name, in_gguf, partial(part, "self_attn.kv_b_proj.weight"), (self.heads, *each))
        shape = (self.width, self.heads * self.value_dim)
        yield from projection("o", "attn_output", "self_attn.o_proj", shape, self.biased)

    def __call__(self, x: Tensor, weights: Weights, step: Step, state: Sequence[State]) -> Tensor:
        latent, shared_key = ow.split(linear(x, weights, "kv_a")[:, None], [self.kv_rank], axis=-1)
        key = ow.concatenate([ow.rms_norm(latent, weights["kv_norm"], self.eps), self.rope(shared_key, step)], -1)
        (keys,) = step.write(state, [step.narrowed(key)], None)
        q = step.narrowed(self._queries(x, weights, step))
        values = keys if is_quantized(keys) else keys[..., : self.kv_rank]  # blocks have no views
        mixed = step.attend(q, keys, values, None, scale=self.scale)[..., : self.kv_rank]
        return _by_head(mixed, weights["v_b"]).reshape(len(x), -1)

    def _queries(self, x: Tensor, weights: Weights, step: Step) -> Tensor:
        """[tokens, heads, the cache's columns]."""
        if self.q_rank:
            x = step.narrowed(ow.rms_norm(linear(x, weights, "q_a"), weights["q_norm"], self.eps))
        plain, turned = ow.split(linear(x, weights, "q").reshape(len(x), self.heads, -1), [self.nope_dim], axis=-1)
        return ow.concatenate([_by_head(plain, weights["k_b"]), self.rope(turned, step)], -1)

    def _part(self, name: str, tensors: Tensors, start: int, count: int) -> Weight:
        """Some rows of each head of the joint matrix, as [heads, rows, latent]."""
        head_rows = self.nope_dim + self.value_dim
        joint = tensors.take(name, (self.heads * head_rows, self.kv_rank))
        shape = (self.heads, count, self.kv_rank)
        return changed(joint, lambda rows: rows.reshape(self.heads, head_rows, -1)[:, start : start + count], shape)

    def _values_part(self, name: str, tensors: Tensors) -> Weight:
        return self._part(name, tensors, self.nope_dim, self.value_dim)

    def _keys_part(self, name: str, tensors: Tensors) -> Weight:
        """Transposed. Blocks cannot be, so a quantised one becomes float16."""
        part = self._part(name, tensors, 0, self.nope_dim)
        if part.dtype not in FLOATS:
            part = changed(in_float32(part), lambda rows: rows.astype("float16"), dtype="float16")
        return changed(part, lambda rows: rows.swapaxes(1, 2), (self.heads, self.kv_rank, self.nope_dim))


def _by_head(x: Tensor, weight: Tensor) -> Tensor:
    """Each head of [tokens, heads, inputs] times its own matrix of [heads, outputs, inputs]."""
    if str(weight.dtype) in FLOATS:
        return ow.matmul(x.transpose(1, 0, 2), weight.transpose(0, 2, 1)).transpose(1, 0, 2)
    heads = ow.arange(len(weight), dtype="int32", device=x.device)
    return ow.mul_mat_id(x, weight, ow.broadcast_to(heads, x.shape[:2]), "clip")
