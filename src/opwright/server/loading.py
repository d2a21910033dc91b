"""Loads the models to serve, and compiles what their first requests would wait for."""

import inspect
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from opwright import Device
from opwright.errors import ArgumentTypeError, ModelError, require
from opwright.models import LanguageModel, SpeechModel, TextEncoder, VisionModel, load
from opwright.models.kinds import kind_of
from opwright.models.whisper.mel import RATE
from opwright.server.catalog import Model

#: The options of `load` that a kind takes. A language model takes all.
_OPTIONS: dict[type, tuple[str, ...]] = {
    TextEncoder: ("threads", "fallback", "dtype", "quantize"),
    SpeechModel: ("threads", "fallback", "dtype"),
}
#: The numbers of texts and of words that warm an encoder up. Its plans differ for one text, a few tokens and many.
_WARM_UP_BATCHES = ((1, 1), (1, 12), (1, 100), (4, 12), (32, 40))


def load_models(
    names: Sequence[str],
    device: Device | str | Sequence[Device | str] | None = None,
    *,
    context: int | None = None,
    warm_up: bool = True,
    **load_options: Any,
) -> dict[str, Model]:
    """The models by their names, for `create_app`.

    Each gets those options of `ow.models.load` that its kind takes, and of several devices any but a language model
    gets the first. Beside a language model an encoder is not quantised. `context` lowers `context_length`.
    """
    require(not isinstance(names, str), f"names must be a list, not the one string {names!r}")
    require(len(set(names)) == len(names), f"a model is named twice in {list(names)}")
    valid = context is None or (isinstance(context, int) and context > 1)
    require(valid, f"context must be an integer of at least 2, and is {context!r}")
    for option in load_options.keys() - (inspect.signature(load).parameters.keys() - {"kind"}):
        raise ArgumentTypeError(f"there is no option {option!r}")
    kinds = {os.fspath(name): _kind(name) for name in names}
    others = load_options | {"quantize": None} if LanguageModel in kinds.values() else load_options
    models = {
        name: _load(name, kind, device, load_options if kind is LanguageModel else others)
        for name, kind in kinds.items()
    }
    for model in models.values():
        if isinstance(model, LanguageModel) and context:
            model.context_length = min(model.context_length, context)
    if warm_up:
        # A KV cache may take the memory that is left, so language models come last.
        for model in sorted(models.values(), key=lambda model: isinstance(model, LanguageModel)):
            _warm_up(model)
    return models


def _kind(name: str) -> type[Any]:
    kind = kind_of(name, None)
    if kind is VisionModel:
        raise ModelError(f"{name} is a vision model, and only language models, text encoders and Whisper are served")
    return kind


def _load(name: str, kind: type[Any], device: Any, options: dict[str, Any]) -> Model:
    if kind is not LanguageModel:
        device = device[0] if isinstance(device, list | tuple) and device else device
        options = {key: value for key, value in options.items() if key in _OPTIONS[kind]}
        if options.get("dtype") == "bfloat16":  # only language models have it
            del options["dtype"]
    model: Model = load(name, device, kind=kind, **options)
    return model


def _warm_up(model: Model) -> None:
    if isinstance(model, LanguageModel):
        model.warm_up()
        model.generate([0], regex="a").close()  # it runs no step, and builds the index of tokens that grammars share
    elif isinstance(model, TextEncoder):
        for count, words in _WARM_UP_BATCHES:
            texts = ["the " * (words + number) for number in range(count)]
            model.rerank("the", texts) if model.is_reranker else model.embed(texts)
    else:
        # Whisper does not run on silence or a steady tone, so this one swells and fades.
        time = np.arange(2 * RATE, dtype=np.float32) / RATE
        sound = 0.5 * np.sin(2 * np.pi * 440 * time) * np.sin(3 * time) ** 8
        for timed in (False, True):
            list(model.segments(sound, timed=timed))
