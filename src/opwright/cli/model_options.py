"""The flags of every command that runs a model, and the loading that they ask for."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from typing import Any, TypeVar

from opwright import models
from opwright.models.kinds import Model
from opwright.models.llm.recipes import LOAD_TYPES

_Kind = TypeVar("_Kind", bound=Model)
#: Each is a flag and a keyword of `load`. They are passed on only if they are given.
_LANGUAGE_OPTIONS = ("split", "cpu_experts", "mmproj", "adapter", "cache_dtype", "speculate", "draft")


def shares(text: str) -> list[float]:
    return [float(share) for share in text.split(",")]


def layers(text: str) -> int:
    return text == "all" or int(text)


def add_model_options(parser: ArgumentParser, kind: type[Model], default: str, several: bool = False) -> None:
    """With `several`, `--model` gives a list, or None if it is left out."""
    add = parser.add_argument_group("the model").add_argument
    is_language = kind is models.LanguageModel
    forms = "a GGUF file, " * is_language + "a safetensors folder or a hub id"
    if several:
        add("--model", action="append", help=f"{forms}; repeat it for several (default: {default})")
    else:
        add("--model", default=default, help=f"{forms} (default: %(default)s)")
    add(
        "--device",
        help="one, or several with commas between (default: the fastest)" if is_language else "default: the fastest",
    )
    if is_language:
        _add_language_options(add)
    else:
        add("--dtype", choices=("float32", "float16"), default="float32", help="of the products (default: %(default)s)")
    add("--threads", type=int, help="CPU threads (default: one for each usable core)")
    add("--no-fallback", action="store_true", help="fail if the device cannot hold it all, instead of using the CPU")


def _add_language_options(add: Callable[..., object]) -> None:
    floats = ("float32", "float16", "bfloat16")
    add("--adapter", help="a LoRA adapter: PEFT's folder, a GGUF file or a hub id")
    add("--split", type=shares, metavar="A,B", help="each device's share of the layers (default: by memory)")
    add("--cpu-experts", type=layers, metavar="N", help="keep the experts of N layers, or all, on the CPU")
    add("--mmproj", metavar="FILE", help="the vision tower of a GGUF model (default: the one beside it)")
    types = f"{', '.join(LOAD_TYPES)} or none (default: q8_0 for safetensors, none for GGUF)"
    add("--quantize", default="auto", metavar="TYPE", help=types)
    activations = "of the activations, the KV cache and the matrices that stay floats (default: float32 activations)"
    add("--dtype", choices=floats, help=activations)
    add("--cache-dtype", choices=(*floats, "q8_0"), help="of the KV cache alone; q8_0 is about half of float16's size")
    add("--speculate", action="store_true", default=None, help="guess tokens ahead from n-grams of the text so far")
    add("--draft", metavar="MODEL", help="guess tokens ahead with this smaller model of the same vocabulary")


def devices(args: Namespace) -> list[str] | None:
    return args.device.split(",") if args.device else None


def load_options(args: Namespace, kind: type) -> dict[str, Any]:
    options: dict[str, Any] = {"threads": args.threads, "fallback": not args.no_fallback, "dtype": args.dtype}
    if kind is models.LanguageModel:
        options["quantize"] = None if args.quantize.lower() == "none" else args.quantize
        options |= {key: value for key in _LANGUAGE_OPTIONS if (value := getattr(args, key)) is not None}
    return options


def load_model(args: Namespace, kind: type[_Kind]) -> _Kind:
    return models.load(args.model, devices(args), kind=kind, **load_options(args, kind))
