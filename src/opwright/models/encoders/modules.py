"""What a folder of sentence-transformers says of the steps after the network: modules.json and the files beside it."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import opwright as ow
from opwright import Device, Tensor
from opwright.errors import ModelError
from opwright.models.encoders.activations import Activation, read_activation
from opwright.models.encoders.keys import MODULE_KEYS, POOLING_FLAGS
from opwright.models.formats.fields import Fields
from opwright.models.formats.hub import CONFIG
from opwright.models.formats.parameters import Linear, Norm, Parameters
from opwright.models.formats.safetensors import SINGLE
from opwright.models.formats.sources import parse_any_json, read_json, read_small_file

MODULES = "modules.json"
_FOLDER_NAME = re.compile(r"\w[\w .-]*")
#: The modules that have settings, and those that have weights too.
_CONFIGURED = ("Pooling", "LogitScore", "Dense", "LayerNorm")
_WEIGHTED = ("Dense", "LayerNorm")

Step = Activation | Linear | Norm


class Module(NamedTuple):
    kind: str
    folder: Path

    def files(self) -> list[str]:
        """Those that it needs, from the model's folder on."""
        names = [CONFIG] * (self.kind in _CONFIGURED) + [SINGLE] * (self.kind in _WEIGHTED)
        return [f"{self.folder.name}/{name}" for name in names]

    def settings(self) -> Fields:
        path = self.folder / CONFIG
        values = read_json(path) if self.kind in _CONFIGURED or path.exists() else {}
        return MODULE_KEYS[self.kind].screen(Fields(values, path))


@dataclass
class Head:
    """From the hidden states of a text's tokens to its embedding or its scores."""

    pooling: tuple[str, ...]
    width: int
    steps: list[Step] = field(default_factory=list)
    #: Whether the result is then scaled to length 1. That is not among the steps, since a caller may leave it out.
    normalizes: bool = False

    def __call__(self, pooled: Tensor) -> Tensor:
        for step in self.steps:
            pooled = step(pooled).astype("float32")
        return pooled


def read_modules(folder: Path) -> list[Module]:
    """Those after the transformer. There are none if the folder has no modules.json."""
    path = folder / MODULES
    if not path.exists():
        return []
    entries = parse_any_json(read_small_file(path), path)
    if not isinstance(entries, list) or not entries or not all(isinstance(entry, dict) for entry in entries):
        raise ModelError(f"{path} is damaged: its JSON is not a list of modules")
    first, *others = (Fields(entry, path) for entry in entries)
    if _kind(first) != "Transformer":
        first.refuse("type", "sentence-transformers' Transformer in the first module")
    if first.text("path", "") not in ("", "."):
        first.refuse("path", "empty for the Transformer")
    for entry in others:
        if _kind(entry) not in MODULE_KEYS:
            entry.refuse("type", f"one of sentence-transformers' {', '.join(MODULE_KEYS)}")
        if not _FOLDER_NAME.fullmatch(entry.text("path")):
            entry.refuse("path", "the name of a folder beside that file")
    return [Module(_kind(entry), folder / entry.text("path")) for entry in others]


def _kind(entry: Fields) -> str:
    package, _, name = entry.text("type").rpartition(".")
    return name if package.partition(".")[0] == "sentence_transformers" else ""


def pooling_modes(settings: Fields) -> tuple[str, ...]:
    if "pooling_mode" not in settings:
        return tuple(mode for flag, mode in POOLING_FLAGS.items() if settings.flag(flag, False)) or ("mean",)
    stated = settings.get("pooling_mode")
    modes = tuple(stated) if isinstance(stated, list) else (stated,)
    if not modes or not all(mode in POOLING_FLAGS.values() for mode in modes):
        settings.refuse("pooling_mode", f"one or more of {', '.join(POOLING_FLAGS.values())}")
    return modes


def extend(head: Head, module: Module, device: Device) -> None:
    """Add a module that works on the pooled vector."""
    if module.kind in ("Pooling", "LogitScore"):
        raise ModelError(f"{module.folder.parent / MODULES}: {module.kind} cannot come after the tokens are pooled")
    settings = module.settings()
    if module.kind in _WEIGHTED:
        if head.normalizes:
            head.steps.append(_unit_length)
        weights = Parameters(module.folder, "", device, "float32")
        if module.kind == "Dense":
            head.steps.append(_dense(settings, weights, head.width))
            head.width = settings.integer("out_features")
        else:
            head.steps.append(weights.norm("norm", head.width))
        weights.finish()
    if module.kind != "Dropout":
        head.normalizes = module.kind == "Normalize"


def _unit_length(x: Tensor) -> Tensor:
    return x / ow.maximum(ow.sqrt(ow.sum(x * x, axis=-1, keepdims=True)), 1e-12)


def _dense(settings: Fields, weights: Parameters, inputs: int) -> Step:
    if settings.integer("in_features") != inputs:
        settings.refuse("in_features", f"{inputs}, the width of the module before it")
    outputs = settings.integer("out_features")
    activation = read_activation(settings, "activation_function", "tanh")
    linear = weights.linear("linear", outputs, inputs, biased=settings.flag("bias", True))
    if not settings.flag("use_residual", False):
        return lambda x: activation(linear(x))
    residual = weights.linear("residual", outputs, inputs) if outputs != inputs else None
    return lambda x: activation(linear(x)) + (residual(x) if residual else x)
