"""Reads the weights of a safetensors folder by name, as layers on a device."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import opwright as ow
from opwright import Device, Tensor
from opwright.errors import ModelError, require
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
    """Matmuls run in `dtype`, and all else is float32. A model saved with a head has `prefix` before each name."""

    def __init__(self, folder: Path, prefix: str, device: Device, dtype: str) -> None:
        self.folder = folder
        self.device = device
        self.dtype = dtype
        stored = read_safetensors(folder)
        if twice := [name for name in stored if prefix + name in stored]:
            raise ModelError(f"{folder} has both {twice[0]!r} and {prefix + twice[0]!r}, which name the same tensor")
        #: The tensors that have not been read yet.
        self._left = {name.removeprefix(prefix): tensor for name, tensor in stored.items()}

    def __contains__(self, name: str) -> bool:
        return name in self._left

    def array(self, name: str, *shape: int) -> Array:
        if (stored := self._left.pop(name, None)) is None:
            raise ModelError(f"{self.folder} lacks tensor {name!r}")
        if stored.shape != shape:
            raise ModelError(
                f"{self.folder}: tensor {name!r} has shape {stored.shape}, but the settings call for {shape}"
            )
        if stored.dtype not in ("float32", "float16", "bfloat16"):
            raise ModelError(f"{self.folder}: tensor {name!r} has dtype {stored.dtype}, which is not supported there")
        data = stored.read()
        return (
            (data.astype(np.uint32) << 16).view(np.float32)
            if stored.dtype == "bfloat16"
            else data.astype("f4", copy=False)
        )

    def tensor(self, name: str, *shape: int) -> Tensor:
        return ow.tensor(self.array(name, *shape), device=self.device)

    def norm(self, name: str, width: int, eps: float = 1e-5) -> Norm:
        return Norm(self.tensor(f"{name}.weight", width), self.tensor(f"{name}.bias", width), eps)

    def linear(
        self, names: str | Sequence[str], outputs: int, inputs: int, *, narrow: bool = False, biased: bool = True
    ) -> Linear:
        """Several names make one layer, with their outputs side by side. A bias that is not stored is 0."""
        names = [names] if isinstance(names, str) else names
        weight = np.concatenate([self.array(f"{name}.weight", outputs, inputs) for name in names])
        biases = [
            self.array(f"{name}.bias", outputs) if biased and f"{name}.bias" in self else np.zeros(outputs, "f4")
            for name in names
        ]
        return self.layer(weight, np.concatenate(biases), narrow=narrow)

    def layer(self, weight: Array, bias: Array, *, narrow: bool = False) -> Linear:
        return Linear(self.matrix(weight, narrow=narrow), ow.tensor(bias, self.dtype, self.device))

    def matrix(self, values: Array, *, narrow: bool = False) -> Tensor:
        """With `narrow` it is kept as float16 if that changes no value, which halves the time to read it."""
        weight = ow.tensor(values, device=self.device)
        if self.dtype == "float32" and not (narrow and _fits_float16(values)):
            return weight
        return weight.astype("float16")

    def finish(self, unused: tuple[str, ...] = ()) -> None:
        """Refuse any stored tensor that was not read, unless its name starts with one of `unused`."""
        for name in self._left:
            if not name.startswith(unused):
                raise ModelError(f"{self.folder}: tensor {name!r} has no place in the model that config.json describes")


def product_dtype(dtype: Any) -> str:
    return "float32" if dtype is None else dtype_name(dtype, ("float32", "float16"))


def dtype_name(dtype: Any, allowed: Sequence[str]) -> str:
    name = str(getattr(dtype, "__name__", dtype))
    require(name in allowed, f"dtype must be {', '.join(allowed[:-1])} or {allowed[-1]}, not {dtype!r}")
    return name


def _fits_float16(values: Array) -> bool:
    pieces = np.array_split(values.reshape(-1), 1 + values.size // (1 << 16))  # each fits the CPU's cache
    with np.errstate(over="ignore"):
        return all(np.array_equal(piece, piece.astype(np.float16)) for piece in pieces)
