"""The flags of every command that runs a model, and the loading that they ask for."""

from argparse import ArgumentParser, Namespace
from typing import Any, TypeVar

from opwright import models
from opwright.models.kinds import Model
from opwright.models.llm.recipes import LOAD_TYPES

_Kind = TypeVar("_Kind", bound=Model)


def shares(text: str) -> list[float]:
    return [float(share) for share in text.split(",")]


def layers(text: str) -> int:
    return text == "all" or int(text)


def add_model_options(parser: ArgumentParser, kind: type[Model], default: str) -> None:
    add = parser.add_argument_group("the model").add_argument
    is_language = kind is models.LanguageModel
    forms = "a GGUF file, " * is_language + "a safetensors folder or a hub id"
    add("--model", default=default, help=f"{forms} (default: %(default)s)")
    add(
        "--device",
        help="one, or several with commas between (default: the fastest)" if is_language else "default: the fastest",
    )
    if is_language:
        add("--adapter", help="a LoRA adapter: PEFT's folder, a GGUF file or a hub id")
        add("--split", type=shares, metavar="A,B", help="each device's share of the layers (default: by memory)")
        add(
            "--cpu-experts",
            type=layers,
            default=False,
            metavar="N",
            help="keep the experts of N layers, or all, on the CPU",
        )
        add("--mmproj", metavar="FILE", help="the vision tower of a GGUF model (default: the one beside it)")
        types = f"{', '.join(LOAD_TYPES)} or none (default: q8_0 for safetensors, none for GGUF)"
        add("--quantize", default="auto", metavar="TYPE", help=types)
        activations = (
            "of the activations, the KV cache and the matrices that stay floats (default: float32 activations)"
        )
        add("--dtype", choices=("float32", "float16", "bfloat16"), help=activations)
    else:
        add("--dtype", choices=("float32", "float16"), default="float32", help="of the products (default: %(default)s)")
    add("--threads", type=int, help="CPU threads (default: one for each usable core)")
    add("--no-fallback", action="store_true", help="fail if the device cannot hold it all, instead of using the CPU")


def load_model(args: Namespace, kind: type[_Kind]) -> _Kind:
    options: dict[str, Any] = {"threads": args.threads, "fallback": not args.no_fallback, "dtype": args.dtype}
    if kind is models.LanguageModel:
        options["quantize"] = None if args.quantize.lower() == "none" else args.quantize
        options |= {key: getattr(args, key) for key in ("split", "cpu_experts", "mmproj", "adapter")}
    return models.load(args.model, args.device and args.device.split(","), kind=kind, **options)
