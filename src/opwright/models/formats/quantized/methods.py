"""Turns a quantised checkpoint's tensors into weights under the names that they had before quantisation.

Each has the checkpoint's own values. The scales of activations and of the KV cache are dropped, since opwright rounds
those in its own way.
"""

from collections.abc import Callable
from typing import NamedTuple

from opwright.errors import ModelError
from opwright.models.formats.derived import Weight
from opwright.models.formats.fields import Fields
from opwright.models.formats.quantized import awq, compressed_tensors, gptq, mxfp4, scaled
from opwright.models.formats.quantized.matrix import Tensors

_RUN_TIME_FACTORS = (
    *("input_scale", "input_scale_ub", "input_zero_point", "activation_scale", "output_scale", "output_zero_point"),
    *(f".{part}_{factor}" for part in ("q", "k", "v", "kv", "prob") for factor in ("scale", "zero_point")),
)
_QUANTIZED = (".qweight", ".weight_packed", ".weight_scale", ".weight_scale_inv")


class _Method(NamedTuple):
    #: Refuses settings that cannot be followed.
    check: Callable[[Fields], None]
    #: Removes the tensors that it knows, and gives the weights that they make.
    weights: Callable[[Tensors, Fields], dict[str, Weight]]


METHODS = {
    "fp8": _Method(scaled.check, scaled.weights),
    "fbgemm_fp8": _Method(scaled.check, scaled.weights),
    "compressed-tensors": _Method(compressed_tensors.check, compressed_tensors.weights),
    "gptq": _Method(gptq.check, gptq.weights),
    "awq": _Method(awq.check, awq.weights),
    "mxfp4": _Method(mxfp4.check, mxfp4.weights),
}


def quantization_of(config: Fields) -> Fields | None:
    """The checked settings of quantisation in a config.json, if it has any."""
    for fields in (config, config.section("text_config")):
        for key in ("quantization_config", "compression_config"):
            if values := fields.section(key).values:
                settings = Fields({f"{key}.{name}": value for name, value in values.items()}, config.path, f"{key}.")
                if settings.text("quant_method", "").lower() not in METHODS:
                    settings.refuse("quant_method", f"one of {', '.join(METHODS)}; use a GGUF or the original model")
                METHODS[settings.text("quant_method").lower()].check(settings)
                return settings
    return None


def plain_weights(tensors: Tensors, config: Fields) -> dict[str, Weight]:
    """`config` is the whole config.json. Only a few small tensors are read."""
    left = dict(tensors)
    weights: dict[str, Weight] = {}
    if settings := quantization_of(config):
        left = {name: tensor for name, tensor in left.items() if not name.endswith(_RUN_TIME_FACTORS)}
        weights = METHODS[settings.text("quant_method").lower()].weights(left, settings)
    for name, tensor in left.items():
        if name in weights or name.endswith(_QUANTIZED):
            cause = f"{settings.get('quant_method')} has no such tensor here" if settings else "it has none"
            raise ModelError(f"{tensor.where} does not fit the quantization_config of {config.path.name}: {cause}")
    return {**left, **weights}
