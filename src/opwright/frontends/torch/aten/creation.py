"""New tensors: constant, counting and random. What PyTorch leaves uninitialised is zero."""

from collections.abc import Callable, Sequence
from math import trunc
from typing import Any

import opwright as ow
from opwright import Device, Tensor
from opwright.frontends.torch.aten.elementwise import number
from opwright.frontends.torch.aten.table import Unsupported, cast, is_float, translates, wide

#: A call's seed, and the number of the stream that a node draws from.
Seed = tuple[Tensor, int]


@translates("full.default")
def _full(shape: Sequence[int], value: Any, *, dtype: str, device: Device) -> Tensor:
    if isinstance(value, Tensor):
        return ow.broadcast_to(cast(value, dtype), shape)
    return ow.full(tuple(shape), number(value, dtype), dtype=dtype, device=device)


def _filled(value: int, shape_at: int) -> Callable[..., Tensor]:
    def translation(*args: Any, dtype: str, device: Device) -> Tensor:
        shape = args[shape_at]
        return _full(shape.shape if isinstance(shape, Tensor) else shape, value, dtype=dtype, device=device)

    return translation


translates("zeros empty empty_strided empty_permuted zeros_like empty_like zero _efficientzerotensor")(_filled(0, 0))
translates("new_zeros new_empty new_empty_strided")(_filled(0, 1))
translates("ones ones_like")(_filled(1, 0))
translates("new_ones")(_filled(1, 1))
translates("full_like fill")(lambda x, value, *, dtype, device: _full(x.shape, value, dtype=dtype, device=device))
translates("new_full")(lambda _, shape, value, *, dtype, device: _full(shape, value, dtype=dtype, device=device))
translates("scalar_tensor")(lambda value, *, dtype, device: _full((), value, dtype=dtype, device=device))


@translates("arange")
def _arange(*bounds: Any, dtype: str, device: Device) -> Tensor:
    if not is_float(dtype) and any(isinstance(bound, float) for bound in bounds):
        if any(bound % 1 for bound in bounds):
            raise Unsupported("integers from fractions")
        bounds = tuple(map(trunc, bounds))
    return ow.arange(*bounds, dtype=dtype, device=device)


@translates("prims.iota")
def _iota(length: int, *, start: int, step: int, dtype: str, device: Device) -> Tensor:
    return ow.arange(start, start + length * step, step, dtype=dtype, device=device)


@translates("eye")
def _eye(rows: int, columns: int | None = None, *, dtype: str, device: Device) -> Tensor:
    return ow.eye(rows, columns, dtype=dtype, device=device)


def _drawn(dtype: Any) -> str:
    """The float in which random numbers for this dtype are drawn."""
    return "float64" if dtype == "float64" else "float32"


def _shape(like: Tensor | Sequence[int]) -> tuple[int, ...]:
    return like.shape if isinstance(like, Tensor) else tuple(like)


@translates("rand rand_like uniform")
def _uniform(like: Any, low: float = 0.0, high: float = 1.0, *, dtype: str, seed: Seed) -> Tensor:
    return ow.random_uniform(_shape(like), *seed, low=low, high=high, dtype=dtype)


@translates("randn randn_like normal_functional")
def _normal(like: Any, mean: float = 0.0, std: float = 1.0, *, dtype: str, seed: Seed) -> Tensor:
    return ow.random_normal(_shape(like), *seed, mean=mean, std=std, dtype=dtype)


@translates("normal")
def _normal_of(mean: Any, std: Any = 1.0, shape: Sequence[int] = (), *, dtype: str, seed: Seed) -> Tensor:
    whole = _shape(shape or (mean + std if isinstance(mean + std, Tensor) else ()))
    return ow.add(ow.random_normal(whole, *seed, dtype=_drawn(dtype)) * std, mean)


@translates("exponential")
def _exponential(x: Tensor, rate: float = 1.0, *, seed: Seed) -> Tensor:
    uniform = ow.random_uniform(x.shape, *seed, dtype=_drawn(x.dtype))
    return ow.maximum(-ow.log1p(-uniform), 2.0**-25) / rate  # never zero, since users divide by it


def _integers(shape: tuple[int, ...], bounds: Sequence[int], seed: Seed) -> Tensor:
    low, high = (0, *bounds)[-2:]
    return ow.cast(ow.random_bits(shape, *seed, dtype="uint64") % (high - low), "int64") + low


translates("randint")(lambda *args, seed: _integers(tuple(args[-1]), args[:-1], seed))
translates("randint_like.default randint_like.low_dtype")(lambda x, *bounds, seed: _integers(x.shape, bounds, seed))


@translates("randperm")
def _permutation(count: int, *, seed: Seed) -> Tensor:
    return ow.argsort(ow.random_bits((count,), *seed, dtype="uint64"))


@translates("bernoulli")
def _bernoulli(x: Tensor, chance: Any = None, *, seed: Seed) -> Tensor:
    return ow.random_uniform(x.shape, *seed, dtype=_drawn(x.dtype)) < (wide(x) if chance is None else chance)


@translates("native_dropout")
def _dropout(x: Tensor, p: float, train: bool | None, *, seed: Seed) -> tuple[Tensor, Any]:
    if train is False or p == 0 or not is_float(x.dtype):
        return x, lambda: ow.ones_like(x, dtype="bool")
    kept = ow.random_uniform(x.shape, *seed) >= p
    return x * kept * (1 / (1 - p) if p < 1 else 0.0), kept


@translates("multinomial")
def _multinomial(weights: Tensor, count: int, replacement: bool = False, *, seed: Seed) -> Tensor:
    """An exponential race, or with replacement one for each sample."""
    weights = wide(weights)
    if replacement:
        weights = ow.broadcast_to(weights[..., None, :], (*weights.shape[:-1], count, weights.shape[-1]))
    speeds = weights / _exponential(weights, seed=seed)
    return ow.argmax(speeds, -1) if replacement else ow.top_k(speeds, count)[1]
