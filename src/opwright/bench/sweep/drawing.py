"""Random choices of options, extents and layouts, and what turns them into a workload."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from opwright.bench.pool import Operand
from opwright.bench.verify import decoded
from opwright.bench.workloads import Array, Box, Extents, Workload
from opwright.ir.types import DTYPES
from opwright.ops.definition import OPERATORS

_T = TypeVar("_T")
F32, F16, BF16 = "float32", "float16", "bfloat16"
#: The hidden sizes of well-known models.
WIDTHS = (384, 512, 768, 1024, 1280, 1536, 2048, 2560, 3072, 3584, 4096, 5120, 8192)


class Budget(NamedTuple):
    """A nominal device. A workload is kept if its time there, at the roofline, would lie within `seconds`."""

    gpu: bool
    seconds: tuple[float, float]
    flops_16_bit: float
    flops_32_bit: float
    bytes_per_second: float
    #: The most that a workload may read and write.
    most_bytes: int
    #: How often each dtype is drawn.
    dtypes: Mapping[str, int]
    #: Extents are divided by this, so that tests are quick.
    divisor: int = 1


GPU = Budget(True, (25e-6, 1.5e-3), 600e12, 50e12, 3e12, 768 << 20, {F16: 2, BF16: 2, F32: 1})
CPU = Budget(False, (1e-4, 3e-2), 200e9, 200e9, 20e9, 128 << 20, {F16: 1, BF16: 1, F32: 6})


class Drawn(NamedTuple):
    workload: Workload
    operands: tuple[Operand, ...]
    #: All that it reads and writes, each element once.
    traffic: int

    def seconds(self, budget: Budget) -> float:
        """Its time on the nominal device."""
        narrow = self.workload.dtype != F32
        computing = self.workload.flops / (budget.flops_16_bit if narrow else budget.flops_32_bit)
        return max(computing, self.traffic / budget.bytes_per_second)


class Draw:
    """Options and sizes have a generator each, so that sizes can be drawn again without favouring any option."""

    def __init__(self, options: np.random.Generator, sizes: np.random.Generator, budget: Budget, fast: bool) -> None:
        self._options = options
        self._sizes = sizes
        self.budget = budget
        self.fast = fast
        #: "round" extents are those of models, "aligned" ones are multiples of 8, and "odd" ones are any.
        self.style = self.pick({"round": 5, "aligned": 2, "odd": 3})

    def pick(self, weights: Mapping[_T, int]) -> _T:
        """An option, as often as its weight says."""
        tickets = [option for option, weight in weights.items() for _ in range(weight)]
        return tickets[self._options.integers(len(tickets))]

    def chance(self, probability: float) -> bool:
        return bool(self._options.random() < probability)

    def dtype(self) -> str:
        return self.pick(self.budget.dtypes)

    def among(self, sizes: Sequence[_T]) -> _T:
        return sizes[int(self._sizes.integers(len(sizes)))]

    def count(self, low: int, high: int) -> int:
        """Log-uniform, and a power of two in the round style."""
        exponent = self._sizes.uniform(math.log2(low), math.log2(high))
        return self.shrunk(round(2 ** (round(exponent) if self.style == "round" else exponent)))

    def extent(self, low: int, high: int, usual: Sequence[int] = ()) -> int:
        """As `count`, but a multiple of 8 in the aligned style, and one of the usual sizes in the round style."""
        if usual and self.style == "round":
            return self.shrunk(self.among(usual))
        count = self.count(low, high)
        return -(-count // 8) * 8 if self.style == "aligned" else count

    def width(self) -> int:
        return self.extent(256, 8192, WIDTHS)

    def shrunk(self, extent: int) -> int:
        return -(-extent // self.budget.divisor)

    def matrix(self, dtype: str, shape: Extents, transposed: float = 0.0, sliced: float = 0.0) -> Operand:
        """An operand whose last two axes are swapped in memory, or are part of wider rows, with these probabilities."""
        rank = len(shape)
        order = (*range(rank - 2), rank - 1, rank - 2) if self.chance(transposed) else ()
        margins = self.among(((1, 2), (3, 0), (0, 5)) if self.style == "odd" else ((64, 64), (0, 128), (8, 0)))
        return Operand(dtype, shape, order, margins if self.chance(sliced) else (0, 0))


def describe(
    operator: str,
    operands: Sequence[Operand],
    result: Operand,
    box: Extents,
    expected: Callable[..., Array] | str,
    options: Mapping[str, Any] | None = None,
    **fields: Any,
) -> Drawn:
    """A call of an operator. `fields` are those of its `Workload`.

    `expected` may name the axes as `einsum` does, such as "mk,kn->mn". The reference then gets, of each input, the part
    that lies in the box along the result's axes.
    """
    named = dict(options or {})
    call = fields.pop("call", lambda function, *inputs: function(*inputs, **named))
    traffic = fields.pop("traffic", sum(each.nbytes for each in (*operands, result)))
    workload = Workload(
        operator,
        ", ".join([*map(_text, operands), *(f"{name}={value}" for name, value in named.items())]),
        result.dtype,
        lambda rng: (),
        call,
        bytes_moved=traffic,
        ceiling="",
        box=box,
        result_shape=result.shape,
        expected=_by_axes(operator, call, expected) if isinstance(expected, str) else expected,
        **fields,
    )
    if any(each.dtype in (F16, BF16) for each in (*operands, result)):  # ONNX Runtime's CPU kernels are for float32
        workload = replace(workload, onnx=())
    return Drawn(workload, tuple(operands), traffic)


def reference(operator: str) -> Callable[..., Any]:
    return OPERATORS[operator].definition.reference


def _by_axes(operator: str, call: Callable[..., Any], axes: str) -> Callable[..., Array]:
    inputs, _, result = axes.partition("->")

    def expected(box: Box, *arrays: Array) -> Array:
        cuts = dict(zip(result, box))
        parts = [
            x[tuple(cuts.get(name, slice(None)) if extent > 1 else slice(None) for name, extent in zip(names, x.shape))]
            for names, x in zip(inputs.split(","), arrays)
        ]
        return np.asarray(call(reference(operator), *map(decoded, parts)))

    return expected


def with_float32_way(d: Draw, drawn: Drawn) -> Drawn:
    """Many CPUs have no 16-bit arithmetic, so there PyTorch is also timed with the inputs converted."""
    workload = drawn.workload
    formula = workload.torch
    if d.budget.gpu or workload.dtype == F32 or formula is None:
        return drawn

    def widened(torch: Any, *inputs: Any) -> Any:
        return formula(torch, *(x.float() if x.is_floating_point() else x for x in inputs)).to(inputs[0].dtype)

    return drawn._replace(workload=replace(workload, torch_ways={**workload.torch_ways, "float32": widened}))


def _text(operand: Operand) -> str:
    dtype = DTYPES[operand.dtype]
    name = operand.dtype.replace("float", "f") if dtype.is_float else operand.dtype
    order = f" order {''.join(map(str, operand.order))}" if operand.order else ""
    margins = " sliced {}+{}".format(*operand.margins) if any(operand.margins) else ""
    return f"{name} {'x'.join(map(str, operand.shape))}{order}{margins}"
