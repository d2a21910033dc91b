"""How a model slows its rotary embedding down to reach a longer context."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from opwright.errors import ModelError
from opwright.models.formats.fields import Fields
from opwright.models.formats.gguf import GGUF

ROPE_FACTORS = "rope_freqs.weight"


class Yarn(NamedTuple):
    """Pairs that turn over `fast` times in the original context keep their speed, and those under `slow` are scaled."""

    factor: float
    original_context: int
    #: Queries and keys are both multiplied by this.
    gain: float
    fast: float = 32.0
    slow: float = 1.0
    #: Whether the blend between them starts and ends on a whole pair.
    truncate: bool = True

    def factors(self, base: float, dims: int) -> NDArray[Any]:
        low, high = (
            dims / 2 * math.log(self.original_context / (turns * math.tau), base) for turns in (self.fast, self.slow)
        )
        if self.truncate:
            low = math.floor(low)
            high = math.ceil(high)
        low = max(low, 0)
        high = min(high, dims - 1)
        scaled = np.clip((np.arange(dims // 2) - low) / (high - low or 0.001), 0, 1)
        return _blended(1 - scaled, self.factor)


def usual_gain(factor: float, weight: float = 1.0) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _blended(kept: NDArray[Any], factor: float) -> NDArray[Any]:
    return np.asarray(1 / (kept + (1 - kept) / factor))


def _require_yarn_base(fields: Fields, base: float) -> None:
    if base <= 1:
        raise ModelError(f"{fields.path}: YaRN needs a RoPE base above 1, not {base}")


def _listed(factors: NDArray[Any]) -> tuple[float, ...] | None:
    return tuple(factors.tolist()) if (factors != 1).any() else None


def scaling_from_gguf(
    file: GGUF, fields: Fields, base: float, dims: int
) -> tuple[tuple[float, ...] | None, Yarn | None]:
    kind = fields.text("rope.scaling.type", "linear")
    factors = np.ones(dims // 2)
    yarn = None
    if kind not in ("none", "linear", "yarn"):
        fields.refuse("rope.scaling.type", "'none', 'linear' or 'yarn'")
    if kind == "linear":
        factors *= fields.positive("rope.scaling.factor", fields.positive("rope.scale_linear", 1.0))
    elif kind == "yarn":
        _require_yarn_base(fields, base)
        factor = fields.positive("rope.scaling.factor")
        gain = usual_gain(factor) * fields.positive("rope.scaling.attn_factor", 1.0)
        yarn = Yarn(
            factor,
            fields.integer("rope.scaling.original_context_length", fields.integer("context_length")),
            fields.positive("rope.scaling.yarn_attn_factor", gain),
            fields.positive("rope.scaling.yarn_beta_fast", 32.0),
            fields.positive("rope.scaling.yarn_beta_slow", 1.0),
            fields.flag("rope.scaling.yarn_truncate", True),
        )
        factors *= yarn.factors(base, dims)
    if stored := file.tensors.get(ROPE_FACTORS):
        values = stored.read() if (stored.dtype, stored.shape) == ("float32", factors.shape) else np.zeros(1)
        if not (np.isfinite(values) & (values > 0)).all():
            raise ModelError(f"{file.path}: {ROPE_FACTORS} must hold {dims // 2} positive float32 numbers")
        factors *= values
    return _listed(factors), yarn


def scaling_from_json(
    rope: Fields, base: float, dims: int, context: int
) -> tuple[tuple[float, ...] | None, Yarn | None]:
    kind = rope.text("rope_type", rope.text("type", "default"))
    if kind in ("default", "dynamic"):  # dynamic scaling begins only past the context
        return None, None
    if kind == "linear":
        return _listed(np.full(dims // 2, rope.positive("factor"))), None
    if kind == "yarn":
        _require_yarn_base(rope, base)
        yarn = _json_yarn(rope, context)
        return _listed(yarn.factors(base, dims)), yarn
    if kind != "llama3":
        raise ModelError(f"{rope.path}: RoPE scaling {kind!r} is not supported, only linear, dynamic, llama3 and yarn")
    # Pairs that turn often within the original context keep their speed, slow ones are scaled, and the rest blend.
    low, high = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
    if high < low:
        rope.refuse("high_freq_factor", f"at least low_freq_factor, {low}")
    turns = rope.integer("original_max_position_embeddings") * base ** (-np.arange(0, dims, 2) / dims) / math.tau
    return _listed(_blended(np.interp(turns, [low, high], [0.0, 1.0]), rope.positive("factor"))), None


def _json_yarn(rope: Fields, context: int) -> Yarn:
    original = rope.integer("original_max_position_embeddings", context)
    factor = rope.positive("factor", context / original)
    gain = usual_gain(factor)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        gain = usual_gain(factor, rope.positive("mscale")) / usual_gain(factor, rope.positive("mscale_all_dim"))
    bounds = rope.positive("beta_fast", 32.0), rope.positive("beta_slow", 1.0)
    return Yarn(factor, original, rope.positive("attention_factor", gain), *bounds, rope.flag("truncate", True))
