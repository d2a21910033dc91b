"""Write each photo's last hidden state to NAME.npy, as [tokens, width]: the class token, then the patches by rows."""

import argparse
import os
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import IO

import numpy as np

from opwright import models
from opwright.cli.display import complain
from opwright.cli.model_options import add_model_options, load_model
from opwright.errors import ArgumentError, require
from opwright.models.formats.atomic import replacing
from opwright.models.media.opening import pillow

DEFAULT_MODEL = "facebook/dinov2-small"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("photos", nargs="+", metavar="PHOTO", type=Path)
    add("--size", type=int, default=518, help="the most pixels on the longer side (default: %(default)s)")
    add("--map", action="store_true", help="also write NAME.map.png, a picture of the patches' features")
    add("--output", type=Path, default=Path(), metavar="FOLDER", help="where to write (default: the current folder)")
    add_model_options(parser, models.VisionModel, DEFAULT_MODEL)


def run(args: argparse.Namespace) -> int:
    """A photo that cannot be read is reported, and the rest are still done."""
    photos = list(dict.fromkeys(args.photos))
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
            complain(error)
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
    shown = os.fsencode(f"{name}.npy").decode(sys.stdout.encoding or "utf-8", "backslashreplace")
    print(f"{shown}: {embedding.tokens.shape}, {embedding.grid[0]} x {embedding.grid[1]} patches", flush=True)


def _write(path: Path, fill: Callable[[IO[bytes]], object]) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            fill(file)
    except OSError as error:
        raise ArgumentError(f"cannot write {path}: {error.strerror or error}") from error
