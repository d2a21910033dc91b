"""Reads PEFT's adapters. Their tensors are named for the base's module, as `...q_proj.lora_A.weight`."""

import math
import re
from pathlib import Path

from opwright.errors import ModelError
from opwright.models.formats.derived import Factored, Weight, changed
from opwright.models.formats.fields import Fields
from opwright.models.formats.hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from opwright.models.formats.lora.adapter import Adapter, factors, floats, transposed, update
from opwright.models.formats.safetensors import read_safetensors
from opwright.models.formats.sources import read_json
from opwright.models.formats.stored import StoredTensor
from opwright.models.formats.verdicts import KeyTable, followed, harmless, refused

PEFT_KEYS = KeyTable(
    followed("r lora_alpha use_rslora rank_pattern alpha_pattern target_parameters base_model_name_or_path"),
    followed("target_modules exclude_modules layers_to_transform modules_to_save ensure_weight_tying"),
    refused("peft_type", "other kinds of adapter", unless=("LORA",)),
    refused("task_type", "adapters for other tasks", unless=("CAUSAL_LM",)),
    refused(
        "init_lora_weights",
        "adapters whose initialisation changes the base; PEFT's path_initial_model_for_weight_conversion undoes that",
        unless=(True, False, "gaussian", "eva", "orthogonal", "mica", "nora"),
    ),
    refused("lora_bias", "a bias in the second factor", unless=(False,)),
    refused("alora_invocation_tokens", "activated LoRA"),
    refused("layer_replication", "repeated layers"),
    refused("trainable_token_indices", "single trained tokens"),
    refused("use_qalora", "QA-LoRA", unless=(False,)),
    refused("use_bdlora arrow_config kasa_config monteclora_config", "this variant of LoRA"),
    harmless("use_dora bias layers_pattern", "the tensors show what was trained"),
    harmless("fan_in_fan_out", "PEFT ignores it for linear layers"),
    harmless("lora_dropout inference_mode runtime_config velora_config", "only training uses them"),
    harmless("loftq_config eva_config corda_config astra_config lora_ga_config", "init_lora_weights selects them"),
    harmless("qalora_group_size", "use_qalora selects it"),
    harmless("megatron_config megatron_core auto_mapping revision peft_version", "they say where it was made"),
)
_FACTOR = re.compile(r"(.*)\.lora_(?:[AB]\.weight|(embedding)_[AB])")
#: The parameters of a module of experts, in the order in which PEFT wraps them.
_EXPERTS = ("gate_up_proj", "down_proj")
_TABLE = re.compile("embed_tokens|lm_head")
_WRAPPED = ".base_layer"


def adapter_from_peft(folder: Path) -> Adapter:
    config = PEFT_KEYS.screen(Fields(read_json(folder / ADAPTER_CONFIG), folder / ADAPTER_CONFIG))
    stored = read_safetensors(folder / ADAPTER_WEIGHTS)
    tensors = {name.removeprefix("base_model.model."): tensor for name, tensor in stored.items()}
    updates = {}
    for module, is_embedding in dict.fromkeys(found.groups() for found in map(_FACTOR.fullmatch, tensors) if found):
        if is_embedding:
            updates[f"{module}.weight"] = _embedding(tensors, module, config)
        elif parameter := _experts_parameter(module, config):
            updates[parameter] = _experts(tensors, module, parameter, config)
        else:
            updates[f"{module}.weight"] = _linear(tensors, module, config)
    replacements = {name.replace(_WRAPPED, ""): tensor for name, tensor in tensors.items()}
    base = config.text("base_model_name_or_path", "")
    copies = bool(config.get("modules_to_save")) and not config.flag("ensure_weight_tying", False)
    copies = copies and any(map(_TABLE.search, config.texts("modules_to_save")))
    return Adapter(folder, updates, replacements, None, base, _spans_layers(config), copies)


def _linear(tensors: dict[str, StoredTensor], module: str, config: Fields) -> Factored:
    a, b = factors(tensors, f"{module}.lora_A.weight", f"{module}.lora_B.weight")
    magnitudes = tensors.pop(f"{module}.lora_magnitude_vector", None)
    return update(a, b, _scale(config, module, a), magnitudes and floats(magnitudes))


def _embedding(tensors: dict[str, StoredTensor], module: str, config: Fields) -> Factored:
    """Its factors multiply to [width, tokens]."""
    if magnitudes := tensors.get(f"{module}.lora_magnitude_vector"):
        raise ModelError(f"{magnitudes.where}: opwright does not support DoRA on an embedding")
    a, b = factors(tensors, f"{module}.lora_embedding_A", f"{module}.lora_embedding_B")
    return update(transposed(b), transposed(a), _scale(config, module, a))


def _experts_parameter(module: str, config: Fields) -> str | None:
    """PEFT wraps a module once for each of its `target_parameters`, and names none of them."""
    targets = config.texts("target_parameters") if "target_parameters" in config else []
    bare = module.replace(_WRAPPED, "")
    names = [f"{bare}.{parameter}" for parameter in reversed(_EXPERTS) if bare.endswith(".experts")]
    outermost_first = [name for name in names if any(f".{name}".endswith(f".{target}") for target in targets)]
    return next(iter(outermost_first[module.count(_WRAPPED) :]), None)


def _experts(tensors: dict[str, StoredTensor], module: str, parameter: str, config: Fields) -> Factored:
    """The factors are stored as [experts * rank, inputs] and [outputs, rank * experts]."""
    a, b = factors(tensors, f"{module}.lora_A.weight", f"{module}.lora_B.weight")
    rank = _rank(config, parameter)
    experts = a.shape[0] // rank
    if (a.shape[0], *b.shape[1:]) != (experts * rank,) * 2:
        raise ModelError(f"{b.where} has shape {b.shape}, which does not fit {a.shape} at the settings' rank of {rank}")
    a = changed(a, lambda data: data.reshape(experts, rank, -1), (experts, rank, a.shape[1]))
    b = changed(b, lambda data: data.reshape(-1, rank, experts).transpose(2, 0, 1), (experts, b.shape[0], rank))
    return update(a, b, _scale(config, parameter, a))


def _scale(config: Fields, module: str, a: Weight) -> float:
    rank = _rank(config, module)
    if a.shape[-2] != rank:
        raise ModelError(f"{a.where} has rank {a.shape[-2]}, but {ADAPTER_CONFIG} gives it {rank}")
    fields, key = _setting(config, "lora_alpha", "alpha_pattern", module)
    return fields.positive(key, 8) / (math.sqrt(rank) if config.flag("use_rslora", False) else rank)


def _rank(config: Fields, module: str) -> int:
    fields, key = _setting(config, "r", "rank_pattern", module)
    return fields.integer(key, 8)


def _setting(config: Fields, key: str, patterns_key: str, module: str) -> tuple[Fields, str]:
    """Where a module's own value is: under the first pattern that matches the end of its name, or else under `key`."""
    patterns = config.section(patterns_key)
    try:
        matching = [pattern for pattern in patterns.values if re.match(rf"(.*\.)?({pattern})$", module)]
    except re.error as error:
        config.refuse(patterns_key, f"keyed by regular expressions ({error})")
    return (patterns, matching[0]) if matching else (config, key)


def _spans_layers(config: Fields) -> bool:
    """Whether the targets are bare names, such as `q_proj`, with nothing that could pick among the layers."""
    if config.get("exclude_modules") or "layers_to_transform" in config or config.get("target_parameters"):
        return False
    targets = config.get("target_modules")
    return isinstance(targets, list) and not any("." in str(target) for target in targets)
