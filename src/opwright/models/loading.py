"""Loads a model of any kind."""

import os
from collections.abc import Sequence
from typing import Any, TypeVar, overload

from numpy.typing import DTypeLike

import opwright as ow
from opwright import Device
from opwright.errors import ArgumentTypeError, require
from opwright.models.dinov2.model import VisionModel
from opwright.models.encoders.model import TextEncoder
from opwright.models.formats.parameters import dtype_name
from opwright.models.kinds import Model, kind_of
from opwright.models.llm.engine.options import Options
from opwright.models.llm.loading import load_language
from opwright.models.llm.model import LanguageModel
from opwright.models.llm.placing import Placement
from opwright.models.llm.recipes import LOAD_TYPES
from opwright.models.whisper.model import SpeechModel

_Kind = TypeVar("_Kind", bound=Model)


@overload
def load(
    path_or_hub_id: str | os.PathLike[str],
    device: Device | str | Sequence[Device | str] | None = None,
    quantize: str | None = None,
    threads: int | None = None,
    *,
    fallback: bool = True,
    dtype: DTypeLike | None = None,
    split: Sequence[float] | None = None,
    cpu_experts: int = False,
    mmproj: str | os.PathLike[str] | None = None,
    adapter: str | os.PathLike[str] | None = None,
    max_streams: int | None = None,
    cache_tokens: int | None = None,
    cache_dtype: str | None = None,
    prefix_cache: bool = True,
    speculate: bool = False,
    draft: str | os.PathLike[str] | None = None,
    kind: type[_Kind],
) -> _Kind: ...


@overload
def load(
    path_or_hub_id: str | os.PathLike[str],
    device: Device | str | Sequence[Device | str] | None = None,
    quantize: str | None = None,
    threads: int | None = None,
    *,
    fallback: bool = True,
    dtype: DTypeLike | None = None,
    split: Sequence[float] | None = None,
    cpu_experts: int = False,
    mmproj: str | os.PathLike[str] | None = None,
    adapter: str | os.PathLike[str] | None = None,
    max_streams: int | None = None,
    cache_tokens: int | None = None,
    cache_dtype: str | None = None,
    prefix_cache: bool = True,
    speculate: bool = False,
    draft: str | os.PathLike[str] | None = None,
    kind: None = None,
) -> Any: ...


def load(
    path_or_hub_id: str | os.PathLike[str],
    device: Device | str | Sequence[Device | str] | None = None,
    quantize: str | None = None,
    threads: int | None = None,
    *,
    fallback: bool = True,
    dtype: DTypeLike | None = None,
    split: Sequence[float] | None = None,
    cpu_experts: int = False,
    mmproj: str | os.PathLike[str] | None = None,
    adapter: str | os.PathLike[str] | None = None,
    max_streams: int | None = None,
    cache_tokens: int | None = None,
    cache_dtype: str | None = None,
    prefix_cache: bool = True,
    speculate: bool = False,
    draft: str | os.PathLike[str] | None = None,
    kind: type[Any] | None = None,
) -> Any:
    """Load a model from a GGUF file, a safetensors folder, a hub id or `repo:file.gguf`.

    `quantize` names a type for the matrices that are stored as floats, such as "q8_0", or a mix of types, such as
    "q4_k_m". None keeps everything as stored, and "auto" is q8_0 for safetensors and None for GGUF.
    `threads` sets the CPU's thread count, for the whole process.
    Layers that do not fit the device go to the CPU, with an `ow.FallbackWarning`. `fallback=False` raises instead.
    Given a list of devices, a language model's layers are shared among them as `split` says, or else by their memory.
    `cpu_experts` keeps the experts of so many layers on the CPU, or with True those of all.
    `mmproj` names the GGUF file of a vision tower, if that is not the one beside the model or in its repository.
    `adapter` is a LoRA adapter for a language model: PEFT's folder, a GGUF file, or either on the hub.

    A language model batches up to `max_streams` generations, whose KV cache holds `cache_tokens` in `cache_dtype`,
    which may be "q8_0". With `prefix_cache` a prompt skips the start that it shares with an earlier one. `speculate`
    guesses tokens from the text so far, and `draft` names a small model of the same vocabulary that guesses too.

    The result is a `LanguageModel`, a `TextEncoder`, a `VisionModel` or a `SpeechModel`. With one of these as `kind`,
    the others are refused before their weights are fetched. `dtype="float16"` halves the products of the last three.
    "float16" or "bfloat16" gives a language model activations, a KV cache and float matrices of that dtype.
    """
    if not isinstance(fallback, bool):
        raise ArgumentTypeError(f"fallback must be True or False, not {fallback!r}")
    quantize = quantize.lower() if isinstance(quantize, str) else quantize
    known = quantize in (None, "auto", *LOAD_TYPES)
    require(known, f"quantize must be one of {', '.join(LOAD_TYPES)}, auto or None, not {quantize!r}")
    names: Sequence[Any] = device if isinstance(device, list | tuple) else [device]
    placement = Placement.checked([ow.device(name) for name in names], split, cpu_experts, fallback)
    place = placement.devices[0]
    if threads is not None:
        ow.set_threads(threads)
    options = Options(max_streams, cache_tokens, prefix_cache, speculate).checked()
    found = kind_of(path_or_hub_id, kind)
    if found is not LanguageModel:
        require(len(names) == 1 and not cpu_experts, "only a language model takes several devices or cpu_experts")
        given = {"mmproj": mmproj, "adapter": adapter, "cache_dtype": cache_dtype, "draft": draft, **options._asdict()}
        for key, value in given.items():
            is_default = value == Options._field_defaults.get(key)
            require(is_default, f"{key} is {value!r}, but only a language model takes one")
    if found is TextEncoder:
        return TextEncoder(path_or_hub_id, place, dtype, fallback, None if quantize == "auto" else quantize)
    if found is VisionModel or found is SpeechModel:
        require(quantize in (None, "auto"), f"quantize is {quantize!r}, but only language models can be quantised")
        return found(path_or_hub_id, place, dtype, fallback)
    name = None if dtype is None else dtype_name(dtype, ("float32", "float16", "bfloat16"))
    options = options._replace(speculate=speculate or draft is not None)
    return load_language(path_or_hub_id, placement, quantize, name, mmproj, adapter, cache_dtype, options, draft)
