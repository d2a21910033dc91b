"""The inputs of an ONNX model from the command line: files, literal values, or random numbers."""

import json
import os
import re
import zipfile
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opwright.errors import ArgumentError, require

Feed = dict[str, NDArray[Any]]

_RANGE = re.compile(r"(-?[\d.]+):(-?[\d.]+)")
_NUMPY_NAMES = {"float": "float32", "double": "float64", "string": "object"}


def make_feed(inputs: Sequence[Any], given: Sequence[str], sizes: Sequence[str], seed: int) -> Feed:
    """An array for each of a session's `inputs`. `given` and `sizes` hold the words after --input and --size."""
    declared = {each.name: each for each in inputs}
    sources = _sources(given, list(declared))
    extents, shapes = _sizes(sizes, inputs)
    feed: Feed = {}
    for name, source in sources.items():
        if isinstance(source, list):
            source = _converted(name, source, _dtype(declared[name]))
        if isinstance(source, np.ndarray):
            feed[name] = source
            for dimension, extent in zip(declared[name].shape or () if name in declared else (), source.shape):
                if isinstance(dimension, str):
                    extents.setdefault(dimension, extent)
    rng = np.random.default_rng(seed)
    for name, each in declared.items():
        if name not in feed:
            shape = shapes.get(name, [d if isinstance(d, int) else extents.get(d, 1) for d in each.shape or ()])
            feed[name] = _filled(name, shape, _dtype(each), sources.get(name), rng)
    return feed


def _sources(given: Sequence[str], names: list[str]) -> dict[str, Any]:
    """For each input that is given: an array, a list, a number, or a range as a tuple."""
    sources: dict[str, Any] = {}
    unnamed = []
    for word in given:
        name, equals, text = word.partition("=")
        if equals and (name in names or not os.path.exists(word)):
            require(name in names, f"--input {word}: the model has no input {name!r}; it has {', '.join(names)}")
            sources[name] = _source(name, text)
        elif isinstance(loaded := _load(word), dict):
            sources |= loaded
        else:
            unnamed.append(loaded)
    free = [name for name in names if name not in sources]
    require(len(unnamed) <= len(free), f"--input: {len(unnamed)} files have no name, and {len(free)} inputs are left")
    return sources | dict(zip(free, unnamed))


def _source(name: str, text: str) -> Any:
    if text.endswith(".npy"):
        return _load(text)
    try:
        if found := _RANGE.fullmatch(text):
            value = tuple(map(json.loads, found.groups()))
            if value[0] < value[1]:
                return value
        elif isinstance(value := json.loads(text), list | int | float):
            return value
    except (ValueError, RecursionError):
        pass
    raise ArgumentError(f"--input {name}: {text!r:.60} is not a .npy file, a number, a list or a range LOW:HIGH")


def _load(path: str) -> Any:
    """A .npy file's array, or a .npz file's arrays by name."""
    try:
        with open(path, "rb") as file:
            loaded = np.load(file, allow_pickle=False)
            return loaded if isinstance(loaded, np.ndarray) else dict(loaded)
    except OSError as error:
        raise ArgumentError(f"--input: cannot read {path!r}: {error.strerror or error}") from None
    except (ValueError, EOFError, zipfile.BadZipFile):
        raise ArgumentError(f"--input: {path!r} is not a .npy or .npz file of plain arrays") from None


def _sizes(words: Sequence[str], inputs: Sequence[Any]) -> tuple[dict[str, int], dict[str, list[int]]]:
    """The extents of named dimensions, and the whole shapes of inputs."""
    dimensions = list(dict.fromkeys(d for each in inputs for d in each.shape or () if isinstance(d, str)))
    names = [each.name for each in inputs]
    extents, shapes = {}, {}
    for word in words:
        name, _, text = word.rpartition("=")
        require(
            name in dimensions or name in names,
            f"--size {word}: give NAME=N for a dimension ({', '.join(dimensions) or 'none has a name'})"
            f" or NAME=AxBxC for an input ({', '.join(names)})",
        )
        require(re.fullmatch(r"[0-9]{1,12}(x[0-9]{1,12})*", text), f"--size {word}: {text!r} is not like 8 or 1x3x64")
        if name in dimensions and "x" not in text:
            extents[name] = int(text)
        else:
            require(name in names, f"--size {word}: {name!r} is a dimension, and takes one number")
            shapes[name] = [int(extent) for extent in text.split("x")]
    return extents, shapes


def _dtype(declared: Any) -> np.dtype[Any]:
    found = re.fullmatch(r"tensor\((\w+)\)", declared.type)
    try:
        return np.dtype(_NUMPY_NAMES.get(found[1], found[1]) if found else declared.type)
    except TypeError:
        raise ArgumentError(f"input {declared.name!r} is a {declared.type}, which this command cannot make") from None


def _converted(name: str, values: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    try:
        array = np.array(values, dtype)
        if dtype.kind not in "iub" or np.array_equal(array, values):
            return array
    except (ValueError, TypeError, OverflowError):
        pass
    raise ArgumentError(f"--input {name}: {values!r:.60} does not fit {dtype}")


def _filled(name: str, shape: Sequence[int], dtype: np.dtype[Any], source: Any, rng: Any) -> NDArray[Any]:
    """By default floats are normal and masks are ones. Other integers are 0 or 1, which nearly any table can take."""
    require(dtype.kind != "O", f"input {name!r} holds strings: give a .npy file or a list, as in {name}='[\"text\"]'")
    if source is None and "mask" in name.lower():
        source = 1
    try:
        if isinstance(source, int | float):
            return np.full(shape, _converted(name, source, dtype))
        if dtype.kind in "iub":
            return np.asarray(rng.integers(*source or (0, 2), shape, dtype=dtype))
        return np.asarray(rng.uniform(*source, shape) if source else rng.standard_normal(shape)).astype(dtype)
    except ArgumentError:
        raise
    except ValueError as error:
        raise ArgumentError(f"cannot make input {name!r} of shape {tuple(shape)} and {dtype}: {error}") from None
