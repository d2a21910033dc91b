"""Embeddings that are added by id, and the sinusoidal embedding of a timestep."""

from functools import lru_cache
from math import inf, pi
from typing import Any

import numpy as np

from opwright import ir
from opwright.backends.device import Device
from opwright.compiler import primitives
from opwright.errors import ArgumentTypeError
from opwright.ir import DType, Value, math
from opwright.kernels.core.formula import touching
from opwright.kernels.core.sources import At, Source
from opwright.ops.definition import EXACT, FLOATS, NUMBERS, Accuracy, Array, case, data, literal, op
from opwright.ops.helpers.rules import Indices, accept, as_indices, integer, real, require
from opwright.ops.padding import pad
from opwright.schedules.indices import bounds_checked
from opwright.tensors.dtypes import promote
from opwright.tensors.host import from_host
from opwright.tensors.tensor import Tensor, broadcast_to


def _add_id_reference(x: Array, table: Array, ids: Array) -> Any:
    known = (ids >= 0) & (ids < len(table))
    return x + np.vstack([table, np.full(table.shape[1], -0.0)])[np.where(known, ids.astype(np.int64), -1)]


@touching(1)
def _added(at: At, x: Source, table: Source, ids: Source) -> Value:
    row, known = bounds_checked(ids[at[:-1]], table.shape[0], wraps=False)
    return x[at] + ir.where(known, table[row, at[-1]], -0.0)


@op(
    reference=_add_id_reference,
    accuracy=EXACT,
    ggml=("ADD_ID",),
    cases=[
        case(data(5, 2, 37), data(8, 37), data(5, 2, dtype="int32", within=(-1, 8))),
        case(data(2, 5, 16), data(3, 16), literal([2, -1, 2**32, -(2**63), 3], "int64")),
        case(data(2, 9), data(0, 9), literal([0, 1], "uint32")),
    ],
    rejects=[
        case(data(2, 4), data(3, 5), literal([0, 1], "int32")),
        case(data(2, 4), data(3, 4), literal([0, 1, 2], "int32")),
        case(data(2, 4), data(3, 4), literal([0, 1], "float32")).raises(ArgumentTypeError),
    ],
)
def add_id(x: Tensor, table: Tensor, ids: Indices) -> Tensor:
    """`x + table[ids]`: add to each row of `x` the row of a matrix that its id names, such as an expert's bias.

    `ids` is broadcast to `x.shape[:-1]`. One outside [0, len(table)), such as -1, adds nothing.
    """
    dtype = promote([accept("x", x, FLOATS, 1), accept("table", table, FLOATS)])
    require(table.shape[1:] == x.shape[-1:], f"table has shape {table.shape}, and must be [rows, {x.shape[-1]}]")
    ids = broadcast_to(as_indices("ids", ids, x), x.shape[:-1])
    if table.size == 0:
        return primitives.convert(x, dtype)
    return primitives.indexed(_added, x.shape, x, table, ids, dtype=dtype, once=[0])


@lru_cache(maxsize=64)
def _half_turns(count: int, period: float, dtype: DType, device: Device) -> Tensor:
    """The frequencies divided by pi, for `sinpi` and `cospi`."""
    return from_host([period ** (-j / count) / pi for j in range(count)], dtype, device)


def _wave(at: At, timesteps: Source, frequencies: Source) -> Value:
    step, is_sine, j = at
    angle = ir.cast(timesteps[step], frequencies.dtype) * frequencies[j]
    if is_sine.lanes > 1:  # a kernel that this is fused into may ask for cosines and sines in one vector
        return ir.where(is_sine == 1, math.sinpi(angle), math.cospi(angle))
    return ir.choose(is_sine == 1, lambda: math.sinpi(angle), lambda: math.cospi(angle))


def _angles(timesteps: Array, dim: int, max_period: float = 10000.0) -> Any:
    return timesteps[..., None] * np.exp(-np.log(max_period) * np.arange(dim // 2) / (dim // 2))


def _timestep_reference(timesteps: Array, dim: int, max_period: float = 10000.0) -> Any:
    angles = _angles(timesteps, dim, max_period)
    return np.concatenate([np.cos(angles), np.sin(angles), np.zeros((*timesteps.shape, dim % 2))], -1)


def _timestep_slack(eps: float, timesteps: Array, dim: int, max_period: float = 10000.0) -> Any:
    # The reference's own frequencies are off by up to log(max_period) units of float64.
    slack = 4 * eps + (3 * eps + 2.0**-49) * np.abs(_angles(timesteps, dim, max_period))
    return np.concatenate([slack, slack, np.zeros((*timesteps.shape, dim % 2))], -1)


@op(
    reference=_timestep_reference,
    accuracy=Accuracy("4 eps + (3 eps + 2^-49) |angle|", slack=_timestep_slack),
    dtypes=(*FLOATS, "int32"),
    ggml=("TIMESTEP_EMBEDDING",),
    cases=[
        case(data(3, within=(0, 1000)), 320),
        case(data(2, 2, within=(-9, 9)), 23, max_period=100),
        case(data(within=(0, 9)), 2),
    ],
    rejects=[case(data(2), 1), case(data(2), 8, 0.5), case(data(2), 8.0).raises(ArgumentTypeError)],
)
def timestep_embedding(timesteps: Tensor, dim: int, max_period: float = 10000.0) -> Tensor:
    """A new last axis of `dim`: with h = dim // 2, the h cosines of `timestep * max_period^(-j/h)`, then the sines.

    An odd `dim` ends with a zero. The result is float32, or float64 if the timesteps are.
    """
    dtype = ir.f64 if accept("timesteps", timesteps, NUMBERS) is ir.f64 else ir.f32
    dim = integer("dim", dim)
    period = real("max_period", max_period)
    require(2 <= dim <= 1 << 24, f"dim is {dim}, and must be from 2 to 2^24")
    require(1 <= period < inf, f"max_period is {period}, and must be finite and at least 1")
    count = timesteps.size
    half = dim // 2
    operands = (timesteps.reshape(count), _half_turns(half, period, dtype, timesteps.device))
    waves = primitives.indexed(_wave, (count, 2, half), *operands, dtype=dtype).reshape(count, 2 * half)
    return (pad(waves, ((0, 0), (0, 1))) if dim % 2 else waves).reshape(*timesteps.shape, dim)
