"""Strings and encoded images. No device holds strings or parses files, so that part is done on the host."""

import io
import re
from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import TensorProto

import opwright as ow
from opwright.errors import ArgumentError, MissingLibraryError, ModelError, how_to_install, require
from opwright.frontends.onnx.node import Node
from opwright.frontends.onnx.registry import translates
from opwright.frontends.onnx.values import Array


def _mapped(function: Callable[..., Any], dtype: Any, *arrays: Array) -> Array:
    return np.asarray(np.vectorize(function, otypes=[dtype])(*arrays), dtype)


@translates("StringConcat")
def concatenate(node: Node) -> Array:
    return _mapped(lambda a, b: a + b, object, node.array(0), node.array(1))


@translates("RegexFullMatch")
def full_match(node: Node) -> Array:
    """The pattern is read as Python's `re` reads it. As in RE2, classes such as digits are those of ASCII."""
    try:
        pattern = re.compile(node["pattern"], re.ASCII)
    except re.error as error:
        raise ModelError(f"pattern {node['pattern']!r} is not supported: {error}") from None
    return _mapped(lambda text: pattern.fullmatch(text) is not None, bool, node.array(0))


@translates("StringSplit")
def split(node: Node) -> tuple[Array, Array]:
    texts = node.array(0)
    rows = [text.split(node.get("delimiter") or None, node.get("maxsplit", -1)) for text in texts.flat]
    width = max(map(len, rows), default=0)
    parts = np.array([row + [""] * (width - len(row)) for row in rows], object)
    return parts.reshape(*texts.shape, width), np.array(list(map(len, rows)), np.int64).reshape(texts.shape)


@translates("StringNormalizer")
def normalize(node: Node) -> Array:
    texts = node.array(0)
    require(texts.shape[:-1] in ((), (1,)), f"the input has shape {texts.shape}, and must be one row")
    fold: Callable[[str], str] = str if node.get("is_case_sensitive", 0) else str.lower
    cases: dict[str, Callable[[str], str]] = {"NONE": str, "LOWER": str.lower, "UPPER": str.upper}
    stopwords = set(map(fold, node.get("stopwords", ())))
    kept = [cases[node.get("case_change_action", "NONE")](text) for text in texts.flat if fold(text) not in stopwords]
    return np.array(kept or [""], object).reshape(*texts.shape[:-1], -1)


@translates("TfIdfVectorizer")
def count_ngrams(node: Node) -> ow.Tensor:
    """Every window of tokens is compared with every n-gram of its length."""
    pool = node.get("pool_int64s") or node["pool_strings"]
    if node.type(0) == TensorProto.STRING:
        ids = {text: at for at, text in enumerate(pool)}
        pool = [ids[text] for text in pool]
        x = node.upload(_mapped(lambda text: ids.get(text, -1), np.int64, node.array(0)))
    else:
        x = node.tensor(0)
    rows = x[None] if x.ndim == 1 else x
    counts = []
    for n, items in enumerate(np.split(np.array(pool, np.int64), node["ngram_counts"][1:]), 1):
        grams = node.upload(items.reshape(-1, n))
        count = ow.zeros((rows.shape[0], len(grams)), device=node.device)
        wanted = node["min_gram_length"] <= n <= node["max_gram_length"]
        for step in range(1, 2 + (node["max_skip_count"] if n > 1 else 0)) if wanted else ():
            starts = rows.shape[1] - (n - 1) * step
            if starts <= 0:
                break
            windows = ow.stack([rows[:, at * step :][:, :starts] for at in range(n)], -1)
            count = count + ow.sum(ow.all(windows[:, :, None] == grams, -1), 1)
        counts.append(count)
    columns = np.array(node["ngram_indexes"])
    y = ow.gather_back(ow.concatenate(counts, 1), node.upload(columns), int(columns.max()) + 1, 1)
    y = ow.minimum(y, 1) if node["mode"] == "IDF" else y
    if node["mode"] != "TF" and node.get("weights"):
        y = y * node.upload(np.array(node["weights"], np.float32))
    return y[0] if x.ndim == 1 else y


@translates("ImageDecoder", eager=True)
def decode_image(node: Node) -> Array:
    """By Pillow, as [height, width, channels]."""
    try:
        from PIL import Image
    except ImportError as error:
        raise MissingLibraryError(f"{error}; {how_to_install('images')}") from error
    layout = node.get("pixel_format", "RGB")
    require(layout in ("RGB", "BGR", "Grayscale"), f"pixel_format {layout!r} is not known")
    formats = ("BMP", "JPEG", "JPEG2000", "PNG", "PPM", "TIFF", "WEBP")
    try:
        with Image.open(io.BytesIO(node.array(0).tobytes()), formats=formats) as image:
            pixels = np.atleast_3d(np.array(image.convert("L" if layout == "Grayscale" else "RGB")))
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ArgumentError(f"its input is not an image that can be decoded: {error}") from None
    return np.ascontiguousarray(pixels[..., ::-1]) if layout == "BGR" else pixels
