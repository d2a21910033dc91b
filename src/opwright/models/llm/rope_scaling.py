"""RoPE scaling (linear, Llama 3's, YaRN, LongRoPE), which lowers the frequencies to reach a longer context."""

import math
from enum import Flag, auto
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from opwright.errors import ModelError
from opwright.models.formats.fields import Fields
from opwright.models.llm.settings import Settings

ROPE_FACTORS = "rope_freqs.weight"
#: The largest factor that `ow.rope` takes, which stops a pair from turning. GGUF files write 1e30 for that.
STILL = 2.0**60
_SHORT_FACTORS = "rope_factors_short.weight"
_LONG_FACTORS = "rope_factors_long.weight"


class Reads(Flag):
    """What llama.cpp reads for an architecture, beyond linear scaling and YaRN's factor."""

    NOTHING = 0
    #: A tensor with a factor for each frequency.
    FACTORS = auto()
    LONGROPE = auto()
    #: YaRN's betas, and `mscale_all_dim`.
    YARN_OPTIONS = auto()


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
    #: With LongRoPE, a sequence that is longer than this takes the long factors.
    long_from: int | None = None
    long_factors: tuple[float, ...] | None = None


def yarn_gain(factor: float, weight: float = 1.0) -> float:
    """YaRN's `mscale`."""
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _blended(kept: NDArray[Any], factor: float) -> NDArray[Any]:
    return np.asarray(1 / (kept + (1 - kept) / factor))


def _require_yarn_base(fields: Fields, base: float) -> None:
    if base <= 1:
        raise ModelError(f"{fields.path}: YaRN needs a RoPE base above 1, not {base}")


def _listed(factors: NDArray[Any]) -> tuple[float, ...] | None:
    return tuple(np.minimum(factors, STILL).tolist()) if (factors != 1).any() else None


def scaling_from_gguf(settings: Settings, base: float, dims: int, reads: Reads) -> Scaling:
    fields = settings.fields
    kind = fields.text("rope.scaling.type", "linear")
    gain = fields.positive("rope.scaling.attn_factor", 1.0)
    original = fields.integer("rope.scaling.original_context_length", 0, least=0) or fields.integer("context_length")
    if Reads.LONGROPE in reads:
        short, long = (settings.vector(name, dims // 2) for name in (_SHORT_FACTORS, _LONG_FACTORS))
        if short is not None and long is not None:
            return Scaling(_listed(short), gain, None, original, _listed(long))
    if kind not in ("none", "linear", "yarn"):
        fields.refuse("rope.scaling.type", "'none', 'linear' or 'yarn'")
    factor_key = "rope.scaling.factor" if "rope.scaling.factor" in fields else "rope.scale_linear"
    factor = fields.positive(factor_key) if kind != "none" and fields.is_set(factor_key) else 1.0
    factors = np.full(dims // 2, factor)
    yarn = None
    if kind == "yarn":
        _require_yarn_base(fields, base)
        yarn = Yarn(factor, original)
        gain *= yarn_gain(factor)
        if Reads.YARN_OPTIONS in reads:
            fast = fields.positive("rope.scaling.yarn_beta_fast", yarn.beta_fast)
            yarn = Yarn(factor, original, fast, fields.positive("rope.scaling.yarn_beta_slow", yarn.beta_slow))
            if fields.is_set("rope.scaling.yarn_log_multiplier"):
                gain /= yarn_gain(factor, fields.positive("rope.scaling.yarn_log_multiplier"))
        factors = yarn.factors(base, dims)
    if (stored := settings.vector(ROPE_FACTORS, dims // 2)) is not None:
        factors *= stored
    return Scaling(_listed(factors), gain, yarn)


def store_scaling(settings: Settings, scaling: Scaling, reads: Reads) -> None:
    """Note the keys and tensors from which llama.cpp gets this scaling."""
    keys: dict[str, Any] = {}
    yarn = scaling.yarn
    if scaling.long_from:
        keys = {"original_context_length": scaling.long_from, "attn_factor": scaling.gain}
        ones = np.ones(settings.metadata["rope.dimension_count"] // 2, np.float32)
        for name, factors in ((_SHORT_FACTORS, scaling.factors), (_LONG_FACTORS, scaling.long_factors)):
            settings.vectors[name] = np.array(factors or ones, np.float32)
    elif yarn and yarn.truncate and (Reads.YARN_OPTIONS in reads or yarn == Yarn(yarn.factor, yarn.original_context)):
        keys = {"type": "yarn", "factor": yarn.factor, "original_context_length": yarn.original_context}
        keys["attn_factor"] = scaling.gain / yarn_gain(yarn.factor)
        if Reads.YARN_OPTIONS in reads:
            keys |= {"yarn_beta_fast": yarn.beta_fast, "yarn_beta_slow": yarn.beta_slow}
    elif not yarn and scaling.factors and len(set(scaling.factors)) == 1:
        keys = {"type": "linear", "factor": scaling.factors[0]}
    elif not yarn and scaling.factors and Reads.FACTORS in reads:
        settings.vectors[ROPE_FACTORS] = np.array(scaling.factors, np.float32)
    elif scaling != Scaling():
        settings.obstacles.append("llama.cpp does not read this RoPE scaling")
    settings.metadata |= {f"rope.scaling.{key}": value for key, value in keys.items()}


def scaling_from_json(rope: Fields, base: float, dims: int, context: int, reads: Reads) -> Scaling:
    kind = rope.text("rope_type", rope.text("type", "default"))
    original = rope.integer("original_max_position_embeddings", context)
    if Reads.LONGROPE in reads and kind in ("longrope", "su", "yarn"):  # early Phi-3 files use the other two names
        return _longrope(rope, dims, context, original)
    if kind in ("default", "dynamic"):  # the second starts to scale only past the context's end
        return Scaling()
    if kind == "linear":
        return Scaling(_listed(np.full(dims // 2, rope.positive("factor"))))
    if kind == "llama3":
        return Scaling(_listed(_llama3_factors(rope, base, dims, original)))
    if kind != "yarn":
        raise ModelError(f"{rope.path}: RoPE scaling {kind!r} is not supported for this architecture")
    _require_yarn_base(rope, base)
    yarn = Yarn(
        rope.positive("factor", context / original),
        original,
        rope.positive("beta_fast") if rope.is_set("beta_fast") else 32.0,
        rope.positive("beta_slow") if rope.is_set("beta_slow") else 1.0,
        rope.flag("truncate", "truncate" not in rope.values),  # null is false
    )
    return Scaling(_listed(yarn.factors(base, dims)), _json_gain(rope, yarn.factor), yarn)


def _longrope(rope: Fields, dims: int, context: int, original: int) -> Scaling:
    def factors(key: str) -> tuple[float, ...] | None:
        values = rope.get(key)
        if not isinstance(values, list) or len(values) != dims // 2:
            rope.refuse(key, f"a list of {dims // 2} numbers")
        return _listed(np.array([Fields({key: value}, rope.path).positive(key) for value in values]))

    stretch = max(rope.positive("factor", context / original), 1)
    gain = rope.positive("attention_factor", math.sqrt(1 + math.log(stretch, max(original, 2))))
    return Scaling(factors("short_factor"), gain, None, original, factors("long_factor"))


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
