"""Loads a language model: reads its weights, rounds them if asked, and puts them on its devices."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import numpy as np

import opwright as ow
from opwright import Device, Tensor
from opwright.errors import ArgumentError, ArgumentTypeError, ModelError, OutOfMemoryError, require, warn
from opwright.models.formats.derived import in_float32, loaded
from opwright.models.formats.encodings import FLOATS
from opwright.models.formats.hub import Name
from opwright.models.llm.adapting import open_adapted
from opwright.models.llm.checkpoint import Checkpoint
from opwright.models.llm.engine.options import Options
from opwright.models.llm.model import LanguageModel
from opwright.models.llm.network import Network
from opwright.models.llm.parts import in_parts
from opwright.models.llm.placing import Placement, placed
from opwright.models.llm.recipes import type_on_load
from opwright.models.llm.runner import Runner
from opwright.models.llm.state import Recurrent
from opwright.models.llm.storage import check_cache_dtype, element_bytes
from opwright.models.llm.vision.encoder import ImageEncoder
from opwright.models.llm.vision.files import TowerSource

_HALVES = ("float16", "bfloat16")


def load_language(
    path_or_hub_id: str | os.PathLike[str],
    placement: Placement,
    quantize: str | None,
    dtype: str | None,
    mmproj: str | os.PathLike[str] | None = None,
    adapter: Name | None = None,
    cache_dtype: str | None = None,
    options: Options | None = None,
    draft: Name | None = None,
) -> LanguageModel:
    agree = dtype not in _HALVES or quantize not in FLOATS or quantize == dtype
    require(agree, f"dtype is {dtype!r}, which converts the weights too, so quantize cannot be {quantize!r}")
    checkpoint = _opened(path_or_hub_id, adapter, placement.devices[0])
    tower = TowerSource(path_or_hub_id, checkpoint, mmproj)
    images = ImageEncoder(tower, placement.devices[0], dtype or "float32", placement.fallback)
    guesser = None if draft is None else _draft_checkpoint(draft, checkpoint)
    if options and options.speculate:
        _require_rewinds("speculate" if draft is None else "draft", checkpoint)
    network, cache_dtype = load_network(checkpoint, placement, quantize, dtype, cache_dtype)
    beside = placement._replace(devices=placement.devices[:1], split=(1,), cpu_experts=0)
    runner = Runner(*load_network(guesser, beside, quantize, dtype)) if guesser else None
    return LanguageModel(checkpoint, network, placement.devices[0], cache_dtype, images, options, runner)


def _draft_checkpoint(name: Name, target: Checkpoint) -> Checkpoint:
    draft = in_parts(open_adapted(name, None))
    _require_rewinds("draft", draft)
    ours, theirs = target.tokenizer, draft.tokenizer
    # Models of one family may differ in their control tokens, which only makes a guess of those wrong.
    shared = set(range(min(ours.size, theirs.size))) - ours.control_ids - theirs.control_ids
    for number in sorted(shared):
        if ours.piece(number) != theirs.piece(number):
            pieces = f"token {number} is {theirs.piece(number)!r} there, and {ours.piece(number)!r} in the model"
            raise ArgumentError(f"draft is {str(name)!r}, which has another vocabulary: {pieces}")
    return draft


def _require_rewinds(argument: str, checkpoint: Checkpoint) -> None:
    is_recurrent = any(isinstance(layer.mixer.state, Recurrent) for layer in checkpoint.architecture.layers)
    require(
        not is_recurrent, f"{argument} is given, but {checkpoint.path} has recurrent layers, which cannot undo a guess"
    )


def load_network(
    checkpoint: Checkpoint,
    placement: Placement,
    quantize: str | None,
    dtype: str | None,
    cache_dtype: str | None = None,
) -> tuple[Network, str]:
    """With the dtype that its KV cache should have, unless that is given."""
    if quantize == "auto":
        quantize = None if checkpoint.is_gguf else "q8_0"
    is_exact = quantize == "float32" or not (quantize or checkpoint.is_gguf)
    if cache_dtype is None:
        cache_dtype = dtype if dtype in _HALVES else "float32" if is_exact else "float16"
    check_cache_dtype([layer.mixer.state for layer in checkpoint.architecture.layers], cache_dtype)
    load = partial(_weight, checkpoint, quantize, dtype)
    weights, reasons = placed(checkpoint, placement, load, element_bytes(cache_dtype))
    overflows = dtype == "float16" and checkpoint.architecture.overflows_float16
    network = Network(checkpoint.architecture, weights, "float32" if overflows or not dtype else dtype)
    with suppress(OutOfMemoryError):  # those that are left apart work as well
        network.join_qkv()
    network.fallback = placement.fallback
    network.reasons = tuple(reasons)
    matrices = [x for name, x in weights.items() if name.startswith("layers.") and checkpoint.slots[name].is_matrix]
    if dtype in _HALVES or (dtype is None and checkpoint.is_gguf and all(x.dtype in _HALVES for x in matrices)):
        network.precision = "fast"
    if reasons:
        warn(f"load: {'; '.join(reasons)}", ow.FallbackWarning)
    return network, cache_dtype


def _opened(path_or_hub_id: str | os.PathLike[str], adapter: Name | None, device: Device) -> Checkpoint:
    """A GPU's first use takes a while in its driver. The header and the vocabulary are read meanwhile."""
    if device.kind != "gpu":
        return in_parts(open_adapted(path_or_hub_id, adapter))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(ow.synchronize, device)
        checkpoint = in_parts(open_adapted(path_or_hub_id, adapter))
        with suppress(ModelError):  # it is raised again if text is ever given
            _ = checkpoint.tokenizer
    return checkpoint


def _weight(checkpoint: Checkpoint, quantize: str | None, activations: str | None, name: str, device: Device) -> Tensor:
    """`quantize` is what the matrices that are stored as floats become. A float type applies to all of a folder's."""
    stored = checkpoint.weights[name]
    slot = checkpoint.slots[name]
    if quantize in FLOATS and stored.dtype not in FLOATS and slot.is_matrix and not checkpoint.is_gguf:
        stored = in_float32(stored)
    try:
        weight = loaded(stored, device)
    except (ArgumentError, ArgumentTypeError) as error:
        raise ModelError(f"the weight {name} cannot be loaded: {error}") from None
    if not slot.is_matrix or stored.dtype not in FLOATS:
        return weight
    dtype = (quantize and type_on_load(checkpoint.architecture, name, slot, quantize)) or stored.dtype
    if dtype in FLOATS and activations in _HALVES:
        dtype = activations
    if dtype == stored.dtype:
        return weight
    if dtype == "float16" and (largest := ow.max(abs(weight)).item()) > float(np.finfo(np.float16).max):
        raise ModelError(f"{stored.where} holds {largest}, which cannot be stored as float16")
    return weight.astype(dtype) if dtype in FLOATS else ow.quantize(weight, dtype)
