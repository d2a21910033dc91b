"""Loads a model of any kind."""

import os
from typing import Any, TypeVar, overload

from numpy.typing import DTypeLike

import opwright as ow
from opwright import Device
from opwright.errors import ArgumentTypeError, require
from opwright.models.dinov2.model import VisionModel
from opwright.models.formats.parameters import dtype_name
from opwright.models.kinds import Model, kind_of
from opwright.models.llm.placing import load_language
from opwright.models.llm.recipes import LOAD_TYPES
from opwright.models.whisper.model import SpeechModel

_Kind = TypeVar("_Kind", bound=Model)


@overload
def load(
    path_or_hub_id: str | os.PathLike[str],
    device: Device | str | None = None,
    quantize: str | None = None,
    threads: int | None = None,
    *,
    fallback: bool = True,
    dtype: DTypeLike | None = None,
    kind: type[_Kind],
) -> _Kind: ...


@overload
def load(
    path_or_hub_id: str | os.PathLike[str],
    device: Device | str | None = None,
    quantize: str | None = None,
    threads: int | None = None,
    *,
    fallback: bool = True,
    dtype: DTypeLike | None = None,
    kind: None = None,
) -> Any: ...


def load(
    path_or_hub_id: str | os.PathLike[str],
    device: Device | str | None = None,
    quantize: str | None = None,
    threads: int | None = None,
    *,
    fallback: bool = True,
    dtype: DTypeLike | None = None,
    kind: type[Any] | None = None,
) -> Any:
    """Load a model from a GGUF file, a safetensors folder, a hub id or `repo:file.gguf`.

    `quantize` names a type for the matrices that are stored as floats, such as "q8_0", or a mix of types, such as
    "q4_k_m". None keeps everything as stored, and "auto" is q8_0 for safetensors and None for GGUF.
    `threads` sets the CPU's thread count, for the whole process.
    Layers that do not fit the device go to the CPU, with an `ow.FallbackWarning`. `fallback=False` raises instead.

    The result is a `LanguageModel`, a `VisionModel` or a `SpeechModel`. With one of these as `kind`, the others are
    refused before their weights are fetched. `dtype="float16"` halves the products of a vision or speech model.
    "float16" or "bfloat16" gives a language model activations, a KV cache and float matrices of that dtype.
    """
    if not isinstance(fallback, bool):
        raise ArgumentTypeError(f"fallback must be True or False, not {fallback!r}")
    quantize = quantize.lower() if isinstance(quantize, str) else quantize
    known = quantize in (None, "auto", *LOAD_TYPES)
    require(known, f"quantize must be one of {', '.join(LOAD_TYPES)}, auto or None, not {quantize!r}")
    place = ow.device(device)
    if threads is not None:
        ow.set_threads(threads)
    found = kind_of(path_or_hub_id, kind)
    if found is VisionModel or found is SpeechModel:
        require(quantize in (None, "auto"), f"quantize is {quantize!r}, but only language models can be quantised")
        return found(path_or_hub_id, place, dtype, fallback)
    name = None if dtype is None else dtype_name(dtype, ("float32", "float16", "bfloat16"))
    return load_language(path_or_hub_id, place, quantize, name, fallback)
