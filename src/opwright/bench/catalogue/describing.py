"""Turns a call, written as an operator's cases are, into a workload."""

from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

import numpy as np

from opwright.bench.workloads import Workload, noise
from opwright.check import values
from opwright.check.on_host import Blocks
from opwright.compiler.signature import leaves, rebuilt
from opwright.ir.types import DTYPES
from opwright.ops.definition import Case, Data, Random, data
from opwright.quant.formats import FORMATS

#: Random elements and blocks are drawn this many at a time and repeated. Both are primes, so rows do not repeat.
_DRAWN, _DRAWN_BLOCKS = 100_003, 1009
#: Tolerances for a matmul whose activations are rounded to 8 bits, and for one whose operands are rounded to 16.
EIGHT_BITS, SIXTEEN_BITS = 2e-2, 4e-3


class Scale(NamedTuple):
    """How much work a device is given."""

    #: The tokens of a batch, those of one sequence, and the images of a batch.
    tokens: int
    prompt: int
    images: int
    gpu: bool = False
    #: Widths are divided by this, so that tests are quick.
    divisor: int = 1

    def width(self, extent: int, least: int = 1) -> int:
        return max(extent // self.divisor // least, 1) * least

    def rows(self, width: int = 4096, **options: Any) -> Data:
        """A row of activations for each token."""
        return data(self.tokens, self.width(width), **options)

    def maps(self, channels: int, *extents: int, **options: Any) -> Data:
        """A batch of feature maps."""
        sizes = (extent if self.divisor == 1 else min(extent, 12) for extent in extents)
        return data(self.images, self.width(channels), *sizes, **options)

    @property
    def product_dtype(self) -> str:
        """The dtype of the fastest dense GEMM."""
        return "float16" if self.gpu else "float32"


def distinct(rng: Random, shape: tuple[int, ...]) -> Any:
    """Indices of which no two in one row are equal."""
    return (rng.permutation(shape[-1]) + rng.integers(shape[-1], size=(*shape[:-1], 1))) % shape[-1]


def timed(
    operator: str,
    call: Case,
    *,
    split: tuple[int, ...] | None = None,
    tolerance: float = 0.0,
    flops: int = 0,
    read: int | None = None,
    streams: bool = False,
) -> Workload:
    """A tensor without a dtype is float32.

    `split` has the numbers of the tensors whose first axis is that of the results, so that a few rows can be checked.
    By default they are those that begin as the first does. With none, all is checked. `read` is the bytes that are
    read, if that is not all of the tensors. `streams` is for weights, which no cache holds from one use to the next.
    """
    args, kwargs = rebuilt((call.args, call.kwargs), _typed)
    tensors = [item for item in leaves((args, kwargs)) if isinstance(item, Data)]
    if split is None:
        starts = [(len(each.shape), *each.shape[:1]) for each in tensors]
        split = tuple(number for number, start in enumerate(starts) if start == starts[0] and start[0] > 1)

    def apply(function: Any, *inputs: Any) -> Any:
        given = iter(inputs)
        positional, named = rebuilt((args, kwargs), lambda item: next(given) if isinstance(item, Data) else item)
        return function(*positional, **named)

    return Workload(
        operator,
        ", ".join([*map(_text, args), *(f"{name}={_text(value)}" for name, value in kwargs.items())]),
        next((str(each.dtype) for each in tensors if each.dtype in ("float32", "float16")), "float32"),
        lambda rng: tuple(_filled(each, rng) for each in tensors),
        apply,
        sampled_axes=int(bool(split)),
        part=lambda at, *inputs: tuple(_rows(x, at) if number in split else x for number, x in enumerate(inputs)),
        tolerance=tolerance,
        bytes_moved=0 if flops else sum(map(size_of, tensors)) if read is None else read,
        flops=flops,
        ceiling="matrix" if flops else "read" if streams else "copy",
        from_case=True,
        rotates=streams,
        states=tuple(number for number, each in enumerate(tensors) if each.state),
    )


def size_of(tensor: Data) -> int:
    form = FORMATS.get(str(tensor.dtype))
    return (
        prod(tensor.shape) // form.block * form.bytes
        if form
        else prod(tensor.shape) * DTYPES[str(tensor.dtype)].itemsize
    )


def _typed(item: Any) -> Any:
    return replace(item, dtype=item.dtype or "float32") if isinstance(item, Data) else item


def _text(item: Any) -> str:
    if isinstance(item, Data):
        shape = "x".join(map(str, item.shape)) or "scalar"
        return shape if item.dtype == "float32" else f"{item.dtype} {shape}"
    if isinstance(item, list | tuple):
        return f"({', '.join(map(_text, item))})"
    return f"{item:g}" if isinstance(item, float) else str(item)


def _rows(x: Any, at: Any) -> Any:
    return Blocks(x.stored[at], x.dtype, (len(at[0]), *x.shape[1:])) if isinstance(x, Blocks) else x[at]


def _filled(tensor: Data, rng: Random) -> Any:
    shape = tensor.shape
    dtype = str(tensor.dtype)
    if form := FORMATS.get(dtype):
        drawn = values.fill(data(_DRAWN_BLOCKS, form.block), dtype, "ordinary", rng)
        return Blocks(np.resize(drawn, (*shape[:-1], shape[-1] // form.block * form.bytes)), dtype, shape)
    if tensor.values is None and DTYPES[dtype].is_float:
        return noise(rng, shape, dtype)
    if tensor.values is None or tensor.within:
        return np.resize(values.fill(replace(tensor, shape=(min(_DRAWN, prod(shape)),)), dtype, "ordinary", rng), shape)
    return np.array(values.fill(tensor, dtype, "ordinary", rng), order="C")
