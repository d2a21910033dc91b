"""The check that comes before timing."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opwright.bench.pool import on_host
from opwright.bench.results import WrongResult
from opwright.bench.workloads import Array, Box, Workload
from opwright.check import values
from opwright.check.on_host import BFloat16, Blocks
from opwright.compiler.signature import leaves
from opwright.ops.definition import OPERATORS
from opwright.quant.formats import FORMATS

_CHECKED_ROWS = 12
#: With fewer rows than this each is large, such as an image, and only the first and the last are checked.
_MANY_ROWS = 32
#: The relative error in norm that is allowed. The operators' own, tighter bounds are for `opwright check`.
TOLERANCES = {"float32": 1e-4, "float16": 4e-3, "bfloat16": 2e-2}
#: Rounding activations to 8 bits moves a model's logits by a few percent of their size. A wrong kernel gives about 1.
LOGITS_TOLERANCE = 0.15
_RANDOM_BOXES = 6


def decoded(item: Any) -> Array:
    """An input as a reference takes it: floats and quantised blocks become float64."""
    if isinstance(item, Blocks):
        return values.decode(item.stored, item.dtype)
    if isinstance(item, BFloat16):
        return values.decode(np.asarray(item), "bfloat16")
    array: Array = np.asarray(item)
    return array.astype(np.float64) if array.dtype.kind == "f" else array


class Check:
    """Compares the first, the last and some random rows of each result with the operator's float64 reference."""

    def __init__(self, workload: Workload, inputs: tuple[Any, ...]) -> None:
        self._workload = workload
        self._inputs = inputs
        self._expected: dict[tuple[int, ...], tuple[Any, list[Array]]] = {}

    def error_of(self, returned: Any, to_host: Callable[[Any], Array]) -> float:
        results = list(leaves(returned))
        leading = tuple(results[0].shape[: self._workload.sampled_axes])
        if leading not in self._expected:
            self._expected[leading] = self._reference(leading)
        at, expected = self._expected[leading]
        if len(results) != len(expected):
            raise WrongResult(f"it has {len(results)} results, not {len(expected)}")
        return max(self._error(_rows(result, at, to_host), wanted) for result, wanted in zip(results, expected))

    def _error(self, found: Array, expected: Array) -> float:
        workload = self._workload
        whole = expected.dtype.kind != "f"
        dtype = "bfloat16" if isinstance(found, BFloat16) else found.dtype.name
        typed = found.dtype != np.float64 if workload.from_case else dtype == workload.dtype
        if found.shape != expected.shape or not typed:
            raise WrongResult(f"the part of its result that is checked is {dtype} of shape {found.shape}")
        found = decoded(found).astype(np.float64)
        expected = expected.astype(np.float64)
        error = float(np.linalg.norm(found - expected) / (np.linalg.norm(expected) or 1))
        limit = 0 if workload.exact or whole else max(workload.tolerance, TOLERANCES.get(workload.dtype, 0))
        if not error <= limit:
            raise WrongResult(f"its relative error is {error:.3g}, above {limit}")
        return error

    def _reference(self, leading: tuple[int, ...]) -> tuple[Any, list[Array]]:
        workload = self._workload
        rows = math.prod(leading)
        at = None
        inputs = self._inputs
        if leading:
            others = np.random.default_rng(0).integers(rows, size=(_CHECKED_ROWS - 2) * (rows >= _MANY_ROWS))
            at = np.unravel_index(sorted({0, rows - 1, *others}), leading)
            inputs = workload.part(at, *inputs)
        expected = workload.call(OPERATORS[workload.operator].definition.reference, *map(decoded, inputs))
        return at, [np.asarray(each) for each in leaves(expected)]


class BoxCheck(Check):
    """Compares the first, the last and some random boxes of the result. The reference is computed in advance."""

    def __init__(self, workload: Workload, inputs: tuple[Any, ...]) -> None:
        super().__init__(workload, inputs)
        assert workload.expected
        extents = [min(wanted or whole, whole) for wanted, whole in zip(workload.box, workload.result_shape)]
        last = tuple(whole - extent for whole, extent in zip(workload.result_shape, extents))
        rng = np.random.default_rng(0)
        others = (tuple(int(rng.integers(most + 1)) for most in last) for _ in range(_RANDOM_BOXES))
        corners = sorted({(0,) * len(last), last, *others})
        self._boxes: list[Box] = [tuple(map(slice, corner, np.add(corner, extents).tolist())) for corner in corners]
        arrays = list(map(on_host, inputs))
        self._wanted = np.stack([workload.expected(box, *arrays) for box in self._boxes])

    def error_of(self, returned: Any, to_host: Callable[[Any], Array]) -> float:
        if tuple(returned.shape) != self._workload.result_shape:
            raise WrongResult(f"its result has shape {tuple(returned.shape)}")
        return self._error(_stacked([to_host(returned[box]) for box in self._boxes]), self._wanted)


def _stacked(parts: list[Array]) -> Array:
    return np.stack(parts).view(BFloat16 if isinstance(parts[0], BFloat16) else np.ndarray)


def _rows(result: Any, at: Any, to_host: Callable[[Any], Array]) -> Array:
    if str(getattr(result, "dtype", "")) in FORMATS:  # it has no views
        result = to_host(result)
        to_host = np.asarray
    if at is None:
        return to_host(result)
    return _stacked([to_host(result[tuple(map(int, index))]) for index in zip(*at)])


def require_likely(test: str, token: int, logits: Array) -> None:
    """A greedy choice must be the likeliest token, or as near to it as rounding could bring another."""
    if logits.max() - logits[token] > 4 * LOGITS_TOLERANCE * logits.std():
        raise WrongResult(f"{test} chose token {token}, and the likeliest is {logits.argmax()}")
