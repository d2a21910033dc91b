"""Reads a model's weights by name, as layers on a device."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import opwright as ow
from opwright import Device, Tensor
from opwright.errors import ModelError, require
from opwright.models.formats.derived import Weight, in_float32, loaded
from opwright.models.formats.encodings import ENCODINGS, FLOATS, has_whole_blocks
from opwright.models.formats.safetensors import read_safetensors

Array = NDArray[Any]


class Linear(NamedTuple):
    weight: Tensor
    bias: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        return ow.linear(x.astype(self.bias.dtype), self.weight, self.bias)


class Norm(NamedTuple):
    weight: Tensor
    bias: Tensor
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        return ow.layer_norm(x, self.weight, self.bias, self.eps)


class Parameters:
    """Matmuls run in `dtype`, and all else is float32. A model saved with a head has `prefix` before each name.

    `stored` stands in for the safetensors at `path`. Its quantised matrices stay so. Those of floats take the first
    block type in `quantize` that divides their rows, if any does.
    """

    def __init__(
        self,
        path: Path,
        prefix: str,
        device: Device,
        dtype: str,
        *,
        stored: Mapping[str, Weight] | None = None,
        quantize: Sequence[str] = (),
    ) -> None:
        self.path = path
        self.device = device
        self.dtype = dtype
        self.quantize = quantize
        stored = read_safetensors(path) if stored is None else stored
        if twice := [name for name in stored if prefix and prefix + name in stored]:
            raise ModelError(f"{path} has both {twice[0]!r} and {prefix + twice[0]!r}, which name the same tensor")
        #: The tensors that have not been read yet.
        self._left = {name.removeprefix(prefix): tensor for name, tensor in stored.items()}

    def __contains__(self, name: str) -> bool:
        return name in self._left

    def peek(self, name: str) -> Weight:
        if name not in self._left:
            raise ModelError(f"{self.path} lacks tensor {name!r}")
        return self._left[name]

    def _take(self, name: str, *shape: int) -> Weight:
        stored = self.peek(name)
        if stored.shape != shape:
            raise ModelError(
                f"{self.path}: tensor {name!r} has shape {stored.shape}, but the settings call for {shape}"
            )
        if stored.dtype not in FLOATS and not _is_quantized(stored):
            raise ModelError(f"{self.path}: tensor {name!r} has dtype {stored.dtype}, which is not supported there")
        return self._left.pop(name)

    def array(self, name: str, *shape: int) -> Array:
        stored = self._take(name, *shape)
        if _is_quantized(stored):
            return in_float32(stored).read()
        data = stored.read()
        return (
            (data.astype(np.uint32) << 16).view(np.float32)
            if stored.dtype == "bfloat16"
            else data.astype("f4", copy=False)
        )

    def table(self, name: str, rows: int, width: int) -> Tensor:
        """A matrix whose rows are looked up, in the type that it is stored in."""
        return loaded(self._take(name, rows, width), self.device)

    def tensor(self, name: str, *shape: int) -> Tensor:
        return ow.tensor(self.array(name, *shape), device=self.device)

    def norm(self, name: str, width: int, eps: float = 1e-5) -> Norm:
        return Norm(self.tensor(f"{name}.weight", width), self.tensor(f"{name}.bias", width), eps)

    def linear(
        self, names: str | Sequence[str], outputs: int, inputs: int, *, narrow: bool = False, biased: bool = True
    ) -> Linear:
        """Several names make one layer, with their outputs side by side. A bias that is not stored is 0."""
        names = [names] if isinstance(names, str) else names
        matrices = [f"{name}.weight" for name in names]
        first = self.peek(matrices[0])
        if _is_quantized(first) and all(self.peek(name).dtype == first.dtype for name in matrices):
            blocks = np.concatenate([self._take(name, outputs, inputs).read() for name in matrices])
            weight = ow.from_blocks(blocks.reshape(-1), first.dtype, (len(blocks), inputs), self.device)
        else:
            values = np.concatenate([self.array(name, outputs, inputs) for name in matrices])
            weight = self.matrix(values, narrow=narrow)
        biases = [
            self.array(f"{name}.bias", outputs) if biased and f"{name}.bias" in self else np.zeros(outputs, "f4")
            for name in names
        ]
        return Linear(weight, ow.tensor(np.concatenate(biases), self.dtype, self.device))

    def layer(self, weight: Array, bias: Array, *, narrow: bool = False) -> Linear:
        return Linear(self.matrix(weight, narrow=narrow), ow.tensor(bias, self.dtype, self.device))

    def matrix(self, values: Array, *, narrow: bool = False) -> Tensor:
        """With `narrow` it is kept as float16 if that changes no value, which halves the time to read it."""
        weight = ow.tensor(values, device=self.device)
        if block_type := next((each for each in self.quantize if has_whole_blocks(each, values.shape)), None):
            return ow.quantize(weight, block_type)
        if self.dtype != "float32":
            return weight.astype(self.dtype)
        return weight.astype("float16") if narrow and _fits_float16(values) else weight

    def finish(self, unused: tuple[str, ...] = ()) -> None:
        """Refuse any stored tensor that was not read, unless its name starts with one of `unused`."""
        for name in self._left:
            if not name.startswith(unused):
                raise ModelError(f"{self.path}: tensor {name!r} has no place in the model that its settings describe")


def product_dtype(dtype: Any) -> str:
    return "float32" if dtype is None else dtype_name(dtype, ("float32", "float16"))


def dtype_name(dtype: Any, allowed: Sequence[str]) -> str:
    name = str(getattr(dtype, "__name__", dtype))
    require(name in allowed, f"dtype must be {', '.join(allowed[:-1])} or {allowed[-1]}, not {dtype!r}")
    return name


def _is_quantized(stored: Weight) -> bool:
    return ENCODINGS[stored.dtype].block_size > 1


def _fits_float16(values: Array) -> bool:
    pieces = np.array_split(values.reshape(-1), 1 + values.size // (1 << 16))  # each fits the CPU's cache
    with np.errstate(over="ignore"):
        return all(np.array_equal(piece, piece.astype(np.float16)) for piece in pieces)
