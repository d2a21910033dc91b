"""Small pieces of work whose right answers are known, by which kernels are both checked and timed.

An operand repeats a prime number of rows. So a large result has a cheap reference, and a wrong index still shows.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

import opwright as ow
from opwright.check.values import decode_blocks
from opwright.quant.formats import FORMATS
from opwright.quant.samples import exact_blocks, random_blocks

Array = NDArray[Any]
#: Puts an operand on a device.
Operand = Callable[[ow.Device], ow.Tensor]

_X_ROWS, _W_ROWS = 61, 127
#: The most that correct rounding to each dtype changes a number, as a part of it.
_ROUNDING = {"float32": 2.0**-24, "float16": 2.0**-11, "bfloat16": 2.0**-8}


@dataclass(frozen=True, eq=False)
class Probe:
    name: str
    function: Callable[..., ow.Tensor]
    operands: tuple[Operand, ...]
    is_right: Callable[[Array], bool]
    #: Its multiply-adds, or its bytes if it has none.
    work: int


def _is_near(found: Array, expected: Array, of_each: float, of_all: float = 0.0) -> bool:
    """Whether each error is within these parts of its element and of the root mean square. A NaN is not."""
    bound = of_each * np.abs(expected) + of_all * np.sqrt(np.mean(np.square(expected)))
    return bool((np.abs(found - expected) <= bound).all())


def _repeats(found: Array, expected: Array, of_each: float = 0.0, of_all: float = 0.0) -> bool:
    """As `_is_near`, for a result that repeats the expected rows. Blocks with the first one's bits are not judged."""
    first, *others = (found[at : at + len(expected)] for at in range(0, len(found), len(expected)))
    blocks = [first, *(block for block in others if block.tobytes() != first[: len(block)].tobytes())]
    return all(_is_near(block, expected[: len(block)].astype(np.float64), of_each, of_all) for block in blocks)


def _repeated(rows: Array, count: int) -> Array:
    return np.resize(rows, (count, rows.shape[1]))


def _dense(rows: Array, count: int, dtype: str) -> Operand:
    stored = rows.astype(np.float16 if dtype == "float16" else np.float32)
    return lambda device: ow.tensor(_repeated(stored, count), dtype, device)


def _product_check(x: Array, w: Array, of_each: float, of_all: float = 0.0) -> Callable[[Array], bool]:
    def is_right(found: Array) -> bool:
        expected = (x.astype(np.float64) @ w.T)[:, np.arange(found.shape[1]) % len(w)]
        return _repeats(found, expected, of_each, of_all)

    return is_right


@cache
def dense_matmul(dtype: str, m: int, n: int, k: int) -> Probe:
    """Whole numbers, whose sums are exact in float32."""
    rng = np.random.default_rng(0)
    x, w = rng.integers(-3, 9, (_X_ROWS, k)), rng.integers(-4, 9, (_W_ROWS, k))
    operands = (_dense(x, m, dtype), _dense(w, n, dtype))
    return Probe(f"{dtype} matmul", ow.linear, operands, _product_check(x, w, _ROUNDING[dtype]), m * n * k)


@cache
def _weights(n: int, k: int) -> tuple[Operand, Array]:
    form = FORMATS["q4_k"]
    rng = np.random.default_rng(0)
    blocks = exact_blocks(form, random_blocks(form, _W_ROWS * k // form.block, rng), rng).reshape(_W_ROWS, -1)
    return lambda device: ow.from_blocks(_repeated(blocks, n), form.name, (n, k), device), decode_blocks(blocks, form)


@cache
def quantized_matmul(m: int, n: int, k: int) -> Probe:
    """Each block of `x` reaches 127, so rounding it to 8 bits changes nothing. An f16 accumulator would overflow."""
    weights, w = _weights(n, k)
    x = np.random.default_rng(0).integers(-127, 128, (_X_ROWS, k))
    x[:, ::32], x[:, 16::32] = 127, -127
    name = f"q4_k matmul of {m} row{'s' * (m > 1)}"
    return Probe(name, ow.linear, (_dense(x, m, "float32"), weights), _product_check(x, w, 0, 2.0**-8), m * n * k)


def _softmax(logits: Array) -> Array:
    terms = np.exp(logits - logits.max(-1, keepdims=True))
    normalised: Array = terms / terms.sum(-1, keepdims=True)
    return normalised


@cache
def attention(heads: int, queries: int, keys: int, dim: int = 128) -> Probe:
    """Causal, in float16, with four heads to a KV head. A sample of the queries is checked."""
    rng = np.random.default_rng(0)
    q, k, v = (
        _repeated(rng.standard_normal((count, dim), np.float32).astype(np.float16), each * rows).reshape(
            each, rows, dim
        )
        for count, each, rows in ((251, heads, queries), (2039, heads // 4, keys), (2053, heads // 4, keys))
    )
    sample = np.unique(np.linspace(0, queries - 1, 37).astype(int))

    def is_right(found: Array) -> bool:
        grouped = q[:, sample].astype(np.float32).reshape(heads // 4, 4, -1, dim)
        logits = grouped @ k[:, None].astype(np.float32).mT / np.float32(dim**0.5)
        visible = np.arange(keys) <= sample[:, None] + keys - queries
        expected = _softmax(np.where(visible, logits, -np.inf)) @ v[:, None].astype(np.float32)
        return _is_near(found[:, sample], expected.reshape(heads, -1, dim), 2.0**-10, 2.0**-8)

    operands = tuple(partial(ow.tensor, each, None) for each in (q, k, v))
    work = heads * queries * (2 * keys - queries) * dim
    name = f"attention of {queries} quer{'ies' if queries > 1 else 'y'}"
    return Probe(name, partial(ow.attention, causal=True), operands, is_right, work)


@cache
def softmax(rows: int) -> Probe:
    x = np.random.default_rng(0).standard_normal((_X_ROWS, 1024), np.float32)

    def is_right(found: Array) -> bool:
        return _repeats(found, _softmax(x), 2.0**-16)

    return Probe("softmax", ow.softmax, (_dense(x, rows, "float32"),), is_right, 8 * rows * x.shape[1])


@cache
def conversions(rows: int) -> Probe:
    """From float16 and back, over its whole range, with ties and subnormals."""
    rng = np.random.default_rng(0)
    halves = rng.integers(0, 0x7800, (_X_ROWS, 1024)).astype(np.uint16).view(np.float16)
    factors = (rng.integers(-32, 33, halves.shape) / 16).astype(np.float32)

    def is_right(found: Array) -> bool:
        return _repeats(found, (halves * factors).astype(np.float16))

    operands = (_dense(halves, rows, "float16"), _dense(factors, rows, "float32"))
    return Probe("conversions", lambda h, x: (h * x).astype("float16"), operands, is_right, 8 * rows * 1024)
