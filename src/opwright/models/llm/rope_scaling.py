"""RoPE scaling (linear, Llama 3's and YaRN), which lowers the rotary frequencies to reach a longer context."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from opwright.errors import ModelError
from opwright.models.formats.fields import Fields
from opwright.models.formats.gguf import GGUF

ROPE_FACTORS = "rope_freqs.weight"


class Yarn(NamedTuple):
    """YaRN's settings.

    A frequency that makes over `beta_fast` rotations in the original context is kept, one that makes under `beta_slow`
    is divided by `factor`, and those between are interpolated.
    """

    factor: float
    original_context: int
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    #: Whether the interpolation's first and last dimension are rounded to integers.
    truncate: bool = True

    def factors(self, base: float, dims: int) -> NDArray[Any]:
        low, high = (
            dims / 2 * math.log(self.original_context / (turns * math.tau), base)
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            low = math.floor(low)
            high = math.ceil(high)
        low = max(low, 0)
        high = min(high, dims - 1)
        scaled = np.clip((np.arange(dims // 2) - low) / (high - low or 0.001), 0, 1)
        return _blended(1 - scaled, self.factor)


class Scaling(NamedTuple):
    #: What each frequency is divided by. None is all ones.
    factors: tuple[float, ...] | None = None
    #: What queries and keys are both multiplied by: transformers' `attention_factor`.
    gain: float = 1.0
    #: The settings that the factors came from, if they are YaRN's.
    yarn: Yarn | None = None


def yarn_gain(factor: float, weight: float = 1.0) -> float:
    """YaRN's `mscale`."""
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _blended(kept: NDArray[Any], factor: float) -> NDArray[Any]:
    return np.asarray(1 / (kept + (1 - kept) / factor))


def _require_yarn_base(fields: Fields, base: float) -> None:
    if base <= 1:
        raise ModelError(f"{fields.path}: YaRN needs a RoPE base above 1, not {base}")


def _listed(factors: NDArray[Any]) -> tuple[float, ...] | None:
    return tuple(factors.tolist()) if (factors != 1).any() else None


def scaling_from_gguf(file: GGUF, fields: Fields, base: float, dims: int) -> Scaling:
    kind = fields.text("rope.scaling.type", "linear")
    if kind not in ("none", "linear", "yarn"):
        fields.refuse("rope.scaling.type", "'none', 'linear' or 'yarn'")
    factor_key = "rope.scaling.factor" if "rope.scaling.factor" in fields else "rope.scale_linear"
    factor = fields.positive(factor_key) if kind != "none" and fields.is_set(factor_key) else 1.0
    factors = np.full(dims // 2, factor)
    gain = fields.positive("rope.scaling.attn_factor", 1.0)
    yarn = None
    if kind == "yarn":
        _require_yarn_base(fields, base)
        original = fields.integer("rope.scaling.original_context_length", 0, least=0)
        yarn = Yarn(factor, original or fields.integer("context_length"))
        factors = yarn.factors(base, dims)
        gain *= yarn_gain(factor)
    if stored := file.tensors.get(ROPE_FACTORS):
        values = stored.read() if (stored.dtype, stored.shape) == ("float32", factors.shape) else np.zeros(1)
        if not (np.isfinite(values) & (values > 0)).all():
            raise ModelError(f"{file.path}: {ROPE_FACTORS} must hold {dims // 2} positive float32 numbers")
        factors *= values
    return Scaling(_listed(factors), gain, yarn)


def scaling_from_json(rope: Fields, base: float, dims: int, context: int) -> Scaling:
    kind = rope.text("rope_type", rope.text("type", "default"))
    if kind == "default":
        return Scaling()
    if kind not in ("linear", "dynamic", "llama3", "yarn"):
        raise ModelError(f"{rope.path}: RoPE scaling {kind!r} is not supported, only linear, dynamic, llama3 and yarn")
    # In transformers these families rotate whole heads. Plain RoPE ignores this key, and scaled RoPE fails with it.
    if rope.positive("partial_rotary_factor", 1.0) != 1:
        rope.refuse("partial_rotary_factor", f"1 with {kind} RoPE scaling")
    if kind == "dynamic":  # it starts to scale only past the context's end
        return Scaling()
    if kind == "linear":
        return Scaling(_listed(np.full(dims // 2, rope.positive("factor"))))
    original = rope.integer("original_max_position_embeddings", context)
    if kind == "llama3":
        return Scaling(_listed(_llama3_factors(rope, base, dims, original)))
    _require_yarn_base(rope, base)
    yarn = Yarn(
        rope.positive("factor", context / original),
        original,
        rope.positive("beta_fast") if rope.is_set("beta_fast") else 32.0,
        rope.positive("beta_slow") if rope.is_set("beta_slow") else 1.0,
        rope.flag("truncate", "truncate" not in rope.values),  # null is false
    )
    return Scaling(_listed(yarn.factors(base, dims)), _json_gain(rope, yarn.factor), yarn)


def _llama3_factors(rope: Fields, base: float, dims: int, original_context: int) -> NDArray[Any]:
    """High frequencies are kept, low ones are divided by the factor, and those between are interpolated."""
    low = rope.positive("low_freq_factor")
    high = rope.positive("high_freq_factor")
    if high < low:
        rope.refuse("high_freq_factor", f"at least low_freq_factor, {low}")
    rotations = original_context * base ** (-np.arange(0, dims, 2) / dims) / math.tau
    return _blended(np.interp(rotations, [low, high], [0.0, 1.0]), rope.positive("factor"))


def _json_gain(rope: Fields, factor: float) -> float:
    gain = yarn_gain(factor)
    if rope.is_set("mscale") and rope.is_set("mscale_all_dim"):
        gain = yarn_gain(factor, rope.positive("mscale")) / yarn_gain(factor, rope.positive("mscale_all_dim"))
    return rope.positive("attention_factor", gain)
