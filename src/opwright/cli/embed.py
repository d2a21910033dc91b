"""Give the embeddings of texts, or the features of photos.

Each text's embedding is printed as a JSON array, on a line of its own. With --query each text's score is.
Each photo's last hidden state goes to NAME.npy, as [tokens, width]: the class token, then the patches by rows.
"""

import argparse
import json
import os
import re
import sys
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np

from opwright import models
from opwright.cli.display import complain
from opwright.cli.model_options import add_model_options, load_model
from opwright.cli.prompt import read_prompt
from opwright.errors import ArgumentError, ModelError, require
from opwright.models.formats.atomic import replacing
from opwright.models.kinds import kind_of
from opwright.models.media.opening import pillow

DEFAULT_MODEL = "facebook/dinov2-small"
DEFAULT_TEXT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
DEFAULT_RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
_DEFAULT_SIZE = 518
#: Stands for no --output, which "--output ." does not.
_HERE = Path()
_MOST_FILE_BYTES = 1 << 30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("inputs", nargs="+", metavar="INPUT", help="photos, or texts if --text is given or --model is a text encoder")
    add("--output", type=Path, default=_HERE, metavar="PATH", help="a folder, or for texts one .npy file")
    add = parser.add_argument_group("texts").add_argument
    add("--text", action="store_true", help=f"the inputs are texts (the default model is then {DEFAULT_TEXT_MODEL})")
    add("--lines", action="store_true", help="the inputs are files with a text on each line; - is standard input")
    add("--query", help=f"score each text against this (the default model is then {DEFAULT_RERANKER})")
    add("--prompt", help="goes before each text, or before the query")
    add("--prompt-name", metavar="NAME", help="one of the model's own prompts, such as query")
    add("--no-truncate", action="store_true", help="fail if a text is past the model's length limit")
    add = parser.add_argument_group("photos").add_argument
    add("--size", type=int, default=_DEFAULT_SIZE, help="the most pixels on the longer side (default: %(default)s)")
    add("--map", action="store_true", help="also write NAME.map.png, a picture of the patches' features")
    add_model_options(parser, models.VisionModel, DEFAULT_MODEL)


def run(args: argparse.Namespace) -> int:
    says_text = args.text or args.lines or args.query is not None
    if says_text and args.model == DEFAULT_MODEL:
        args.model = DEFAULT_TEXT_MODEL if args.query is None else DEFAULT_RERANKER
    if says_text or (args.model != DEFAULT_MODEL and _names_an_encoder(args)):
        return _run_texts(args)
    for option in ("prompt", "prompt_name", "no_truncate"):
        require(not getattr(args, option), f"--{option.replace('_', '-')} is for texts, and needs --text or --lines")
    return _run_photos(args)


def _names_an_encoder(args: argparse.Namespace) -> bool:
    try:
        return kind_of(args.model, None) is models.TextEncoder
    except ModelError:
        if any(map(os.path.isfile, args.inputs)):  # photos, whose own faults are named before the model's
            return False
        raise


def _run_texts(args: argparse.Namespace) -> int:
    require(not args.map and args.size == _DEFAULT_SIZE, "--map and --size are for photos, not for texts")
    texts = _texts(args)
    model = load_model(args, models.TextEncoder)
    require(args.query is not None or not model.is_reranker, f"{args.model} is a reranker, so it needs --query")
    require(args.query is None or model.is_reranker, f"--query needs a reranker, and {args.model} is not one")
    encode = model.embed if args.query is None else partial(model.rerank, args.query)
    rows = encode(texts, prompt=args.prompt, prompt_name=args.prompt_name, truncate=not args.no_truncate)
    if args.output is _HERE:
        for row in rows:
            print(json.dumps(row.astype(str).astype(float).tolist()))  # with no more digits than float32 has
        return 0
    is_file = args.output.suffix == ".npy"
    path = args.output if is_file else args.output / ("scores.npy" if model.is_reranker else "embeddings.npy")
    _write(path, lambda file: np.save(file, rows))
    print(f"{_shown(path)}: {rows.shape}")
    return 0


def _texts(args: argparse.Namespace) -> list[str]:
    require(not (args.text and args.lines), "--text is not allowed with --lines")
    if args.lines:
        files = (read_prompt(path, "text", _MOST_FILE_BYTES) for path in args.inputs)
        return [line for text in files for line in re.split(r"[\r\n]", text)]
    for text in args.inputs:
        is_file = not args.text and (text == "-" or os.path.isfile(text))
        require(not is_file, f"{text!r} is a file: give --lines for the texts in it, or --text for the name itself")
    return list(args.inputs)


def _run_photos(args: argparse.Namespace) -> int:
    """A photo that cannot be read is reported, and the rest are still done."""
    photos = list(dict.fromkeys(map(Path, args.inputs)))
    _check_names(photos, args.output, args.map)
    pillow()  # so that a missing extra is named before a model is downloaded
    model = load_model(args, models.VisionModel)
    require(args.size >= model.patch_size, f"--size must be at least {model.patch_size}, and is {args.size}")
    status = 0
    for photo in photos:
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", module=r"PIL\.")  # of odd metadata, or a large WebP or GIF
                embedding = model.embed(photo, args.size)
        except ArgumentError as error:
            may_be_text = not photo.suffix[1:].isalnum() and not os.path.lexists(photo)
            complain(ArgumentError(f"{error}. If it is a text, give --text") if may_be_text else error)
            status = 2
        else:
            _save(embedding, args.output / photo.stem, args.map)
    return status


def _check_names(photos: list[Path], folder: Path, with_map: bool) -> None:
    owners: dict[str, Path] = {}
    given = {os.path.realpath(photo) for photo in photos}
    for photo in photos:
        first = owners.setdefault(photo.stem, photo)
        require(
            first == photo, f"{first} and {photo} would both be written to {photo.stem}.npy; give each its own --output"
        )
        picture = folder / f"{photo.stem}.map.png"
        require(
            not with_map or os.path.realpath(picture) not in given,
            f"the map of {photo} would replace the photo {picture}",
        )


def _save(embedding: models.Embedding, name: Path, with_map: bool) -> None:
    _write(Path(f"{name}.npy"), lambda file: np.save(file, embedding.tokens))
    if with_map:
        _write(Path(f"{name}.map.png"), lambda file: embedding.picture().save(file, "PNG", compress_level=1))
    shown = _shown(Path(f"{name}.npy"))
    print(f"{shown}: {embedding.tokens.shape}, {embedding.grid[0]} x {embedding.grid[1]} patches", flush=True)


def _shown(path: Path) -> str:
    return os.fsencode(path).decode(sys.stdout.encoding or "utf-8", "backslashreplace")


def _write(path: Path, fill: Callable[[IO[bytes]], object]) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            fill(file)
    except OSError as error:
        raise ArgumentError(f"cannot write {path}: {error.strerror or error}") from error
