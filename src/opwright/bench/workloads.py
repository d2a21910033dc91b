"""The record of a workload, and the central workloads, which have a version written for each peer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from opwright.check import values
from opwright.check.on_host import BFloat16
from opwright.ir.types import DTYPES

Array = NDArray[Any]
Extents = tuple[int, ...]
Box = tuple[slice, ...]
#: A prime, so that no two rows of a tiled array line up.
_POOL_SIZE = 1_000_003


class Node(NamedTuple):
    """An ONNX operator. Its inputs are names ("x0", "x1"..., and "y0"... for the nodes before it) or constants.

    A large constant is given as a function that makes it.
    """

    kind: str
    inputs: Sequence[str | Array | Callable[[], Array]]
    attributes: dict[str, Any] | None = None


@dataclass(frozen=True)
class Workload:
    operator: str
    detail: str
    dtype: str
    inputs: Callable[[np.random.Generator], tuple[Any, ...]]
    #: `call(function, *inputs)` serves both the operator and its reference.
    call: Callable[..., Any] = lambda function, *inputs: function(*inputs)
    #: The check samples this many leading axes of the result. `part(at, *inputs)` gives the inputs of `result[at]`.
    sampled_axes: int = 1
    part: Callable[..., tuple[Array, ...]] = lambda at, first, *rest: (first[at], *rest)
    #: Or else it samples boxes with these extents, where 0 is a whole axis. `expected(box, *inputs)` is `result[box]`.
    box: Extents = ()
    result_shape: Extents = ()
    expected: Callable[..., Array] | None = None
    exact: bool = False
    #: The relative error that the check allows, where that is more than usual for the dtype.
    tolerance: float = 0.0
    bytes_moved: int = 0
    flops: int = 0
    ceiling: str = "copy"
    #: The peers that have it: `torch(module, *inputs)`, `numpy(*inputs)` and a graph.
    torch: Callable[..., Any] | None = None
    numpy: Callable[..., Any] | None = None
    onnx: Sequence[Node] = ()
    #: Other ways to write it in PyTorch, by name, of which any may be the fastest.
    torch_ways: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    #: The inputs that are weights. ONNX Runtime gets them as constants, which it may pack.
    constants: tuple[int, ...] = ()
    #: NumPy runs it on one thread, and its rows can be shared out: `numpy(*rows, out=rows)`.
    splits: bool = False
    #: PyTorch runs it through the checker's adapter, and the bytes of its results are still to be added.
    from_case: bool = False
    #: Calls take several sets of inputs in turn, so that none is in a cache.
    rotates: bool = True
    #: The inputs that are passed as a `State`.
    states: tuple[int, ...] = ()


@cache
def _pool(dtype: str) -> Array:
    normal = np.random.default_rng(0).standard_normal(_POOL_SIZE, np.float32)
    return normal > -1 if dtype == "bool" else values.encode(normal, dtype)


def noise(rng: np.random.Generator, shape: Extents, dtype: str) -> Array:
    """Normal numbers, tiled from a pool: drawing each would take longer than the benchmark."""
    tiled = np.resize(np.roll(_pool(dtype), rng.integers(_POOL_SIZE)), shape)
    return tiled.view(BFloat16) if dtype == "bfloat16" else tiled


def _noises(dtype: str, *shapes: Extents) -> Callable[[np.random.Generator], tuple[Array, ...]]:
    return lambda rng: tuple(noise(rng, shape, dtype) for shape in shapes)


def _bytes(dtype: str, *shapes: Extents) -> int:
    return DTYPES[dtype].itemsize * sum(map(prod, shapes))


def _text(shape: Extents) -> str:
    return "x".join(map(str, shape))


def interpolate(mode: str, dtype: str, shape: Extents, size: Extents) -> Workload:
    out = (*shape[:2], *size)
    options = {"mode": mode.removeprefix("bi"), "coordinate_transformation_mode": "align_corners"}
    return Workload(
        "interpolate",
        f"{mode}, aligned, {_text(shape)} to {_text(size)}",
        dtype,
        _noises(dtype, shape),
        lambda function, x: function(x, size, mode=mode, align_corners=True),
        sampled_axes=2,
        bytes_moved=_bytes(dtype, shape, out),
        torch=lambda torch, x: torch.nn.functional.interpolate(x, size, mode=mode, align_corners=True),
        onnx=[Node("Resize", ["x0", "", "", np.array(out)], options)],
    )


def softmax(dtype: str, shape: Extents) -> Workload:
    scale = 0.125
    return Workload(
        "softmax",
        f"{_text(shape)}, scale, float16 mask",
        dtype,
        lambda rng: (noise(rng, shape, dtype), noise(rng, shape[1:], "float16")),
        lambda function, x, mask: function(x, scale=scale, mask=mask),
        sampled_axes=2,
        part=lambda at, x, mask: (x[at], mask[at[1]]),
        bytes_moved=_bytes(dtype, shape, shape) + _bytes("float16", shape[1:]),
        torch=lambda torch, x, mask: torch.softmax(torch.add(mask, x, alpha=scale), -1),
        onnx=[
            Node("Mul", ["x0", np.array(scale, dtype)]),
            Node("CastLike", ["x1", "x0"]),
            Node("Add", ["y0", "y1"]),
            Node("Softmax", ["y2"]),
        ],
    )


def pad_reflect_1d(dtype: str, shape: Extents, pad: int) -> Workload:
    return Workload(
        "pad_reflect_1d",
        f"{_text(shape)} by {pad}",
        dtype,
        _noises(dtype, shape),
        lambda function, x: function(x, pad, pad),
        sampled_axes=2,
        exact=True,
        bytes_moved=_bytes(dtype, shape, (*shape[:-1], shape[-1] + 2 * pad)),
        torch=lambda torch, x: torch.nn.functional.pad(x, (pad, pad), mode="reflect"),
        numpy=lambda x: np.pad(x, [(0, 0), (0, 0), (pad, pad)], mode="reflect"),
        onnx=[Node("Pad", ["x0", np.array([0, 0, pad, 0, 0, pad])], {"mode": "reflect"})],
    )


def gather(dtype: str, shape: Extents, count: int, mode: str) -> Workload:
    return Workload(
        "gather",
        f"{count} rows of {_text(shape)}, mode {mode}",
        dtype,
        lambda rng: (noise(rng, shape, dtype), rng.permutation(shape[0])[:count].astype(np.int32)),
        lambda function, x, indices: function(x, indices, mode=mode),
        part=lambda at, x, indices: (x[indices[at]], np.arange(len(at[0]))),
        exact=True,
        bytes_moved=2 * _bytes(dtype, (count, *shape[1:])) + 4 * count,
        torch=lambda torch, x, indices: torch.index_select(x, 0, indices),
        numpy=lambda x, indices: np.take(x, indices, axis=0),
        onnx=[Node("Gather", ["x0", "x1"])],
    )


def matmul(dtype: str, size: int, ceiling: str = "matrix") -> Workload:
    return Workload(
        "matmul",
        _text((size,) * 3),
        dtype,
        _noises(dtype, (size, size), (size, size)),
        flops=2 * size**3,
        ceiling=ceiling,
        torch=lambda torch, a, b: a @ b,
        numpy=None if dtype == "bfloat16" else np.matmul,
        onnx=() if dtype == "bfloat16" else [Node("MatMul", ["x0", "x1"])],
    )


def overhead(dtype: str) -> Workload:
    return Workload(
        "add",
        "eager add of 4x16",
        dtype,
        _noises(dtype, (4, 16), (4, 16)),
        part=lambda at, a, b: (a[at], b[at]),
        ceiling="",
        torch=lambda torch, a, b: a + b,
        numpy=np.add,
    )


def copy(dtype: str, shape: Extents) -> Workload:
    return Workload(
        "copy",
        _text(shape),
        dtype,
        _noises(dtype, shape),
        exact=True,
        bytes_moved=_bytes(dtype, shape, shape),
        torch=lambda torch, x: x.clone(),
        numpy=lambda x, out: np.copyto(out, x),
        splits=True,
    )


def matvec(dtype: str, shape: Extents) -> Workload:
    return Workload(
        "linear",
        f"vector by {_text(shape)}",
        dtype,
        _noises(dtype, shape[1:], shape),
        part=lambda at, x, w: (x, w[at]),
        bytes_moved=_bytes(dtype, shape),
        ceiling="read",
        torch=lambda torch, x, w: torch.mv(w, x),
        numpy=lambda x, w: w @ x,
    )


def row_sums(dtype: str, shape: Extents) -> Workload:
    return replace(
        matvec(dtype, shape),
        operator="sum",
        detail=f"row sums of {_text(shape)}",
        inputs=_noises(dtype, shape),
        call=lambda function, x: function(x, axis=-1),
        part=lambda at, x: (x[at],),
        torch=lambda torch, x: x.sum(-1),
        numpy=None,
    )


class Entry(NamedTuple):
    cpu: Sequence[Workload]
    gpu: Sequence[Workload]
