"""Random numbers that are a function of a seed, an offset and the position."""

from collections.abc import Callable, Sequence
from math import prod, sqrt
from statistics import NormalDist
from typing import Any

import numpy as np

from opwright import ir
from opwright.backends.device import Device
from opwright.compiler import primitives
from opwright.errors import ArgumentTypeError
from opwright.ir import DType, Value
from opwright.ir.math.special import erfinv_of_pair
from opwright.ir.types import arithmetic_type
from opwright.ops.definition import EXACT, FLOATS, INTEGERS, Accuracy, Array, case, data, literal, op
from opwright.ops.helpers.rules import extents, integer, real, require, tensor_of
from opwright.schedules.philox import draw
from opwright.tensors.dtypes import DTypeLike, plain_dtype
from opwright.tensors.tensor import Tensor

_SIGNIFICANT_BITS = {"bfloat16": 8, "float16": 11, "float32": 24, "float64": 53}
#: The bits that say how far out a normal variate lies, by the width of its dtype.
_TAIL_BITS = {4: 31, 8: 52}


def _word_operand(name: str, value: int | Tensor) -> Any:
    if isinstance(value, Tensor):
        tensor_of(name, value, INTEGERS)
        require(value.size == 1, f"{name} has shape {value.shape}, and must have one element")
        return value.reshape(())
    value = integer(name, value)
    require(-(2**63) <= value < 2**64, f"{name} is {value}, and must fit 64 bits")
    return primitives.number(value - 2**64 if value >= 2**63 else value, ir.i64)


def _dtype_among(dtype: DTypeLike, names: Sequence[str]) -> DType:
    dtype = plain_dtype(dtype)
    if dtype.name not in names:
        raise ArgumentTypeError(f"dtype is {dtype}, and must be one of {', '.join(names)}")
    return dtype


def _drawn(
    convert: Callable[..., Value], shape: Any, seed: Any, offset: Any, dtype: DType, device: Any, *numbers: float
) -> Tensor:
    shape = extents("shape", shape)
    words = (_word_operand("seed", seed), _word_operand("offset", offset))
    operands = (primitives.number(each, dtype) for each in numbers)
    return draw(convert, prod(shape), *words, *operands, dtype=dtype, device=device).reshape(shape)


def _stream(shape: Any, seed: Any, offset: Any, wide: bool) -> Array:
    """The reference's words, as uint64. With `wide`, each holds two."""
    count = int(np.prod(shape))
    seed, offset = (int(np.asarray(each).item()) % 2**64 for each in (seed, offset))
    counter = np.zeros((4, count // 2 + 1), np.uint64)
    counter[0] = np.arange(counter.shape[1])
    counter[3], counter[2] = divmod(offset, 2**32)
    for turn in range(10):
        key = np.array([[(seed + turn * 0x9E3779B9) % 2**32], [((seed >> 32) + turn * 0xBB67AE85) % 2**32]], np.uint64)
        products = counter[[2, 0]] * np.array([[0xCD9E8D57], [0xD2511F53]], np.uint64)
        counter[0::2] = (products >> np.uint64(32)) ^ counter[1::2] ^ key
        counter[1::2] = products & np.uint64(2**32 - 1)
    words = counter.T.astype("<u4").ravel()
    return (words.view("<u8") if wide else words)[:count].astype(np.uint64).reshape(shape)


def _bits_reference(shape: Any, seed: Any, offset: Any = 0, *, dtype: str = "uint32", device: Any = None) -> Any:
    return _stream(shape, seed, offset, "64" in dtype).astype(dtype)


_SEED = data(dtype="int64", within=(2**40, 2**62))
_DRAWS = [case((5, 64), _SEED, 3), case(67, 2**64 - 1, literal([-2], "int32")), case(70_000, _SEED), case((0, 2), 1)]
_REJECTS = [
    case(3, 2**64),
    case(3, literal([1, 2], "int64")),
    case(3, 1.5).raises(ArgumentTypeError),
    case(3, 1, dtype="bool").raises(ArgumentTypeError),
]


@op(
    reference=_bits_reference,
    accuracy=EXACT,
    dtypes=("uint32",),
    cases=[*_DRAWS, case(21, 7, dtype="int64"), case((), 7, dtype="uint8")],
    rejects=_REJECTS,
)
def random_bits(
    shape: int | Sequence[int],
    seed: int | Tensor,
    offset: int | Tensor = 0,
    *,
    dtype: DTypeLike = "uint32",
    device: Device | str | None = None,
) -> Tensor:
    """Integers whose bits are all random, from Philox4x32-10. They are the same on every device.

    Each pair of `seed` and `offset` is a stream of its own, which fills the shape in row-major order. Both have 64
    bits, and may be tensors of one element: add 1 to such an offset, and a compiled function draws anew with no new
    plan. The result is then on that tensor's device.
    """
    return _drawn(lambda bits: bits, shape, seed, offset, _dtype_among(dtype, INTEGERS), device)


def _uniform_reference(
    shape: Any, seed: Any, offset: Any = 0, *, low: float = 0.0, high: float = 1.0, dtype: str = "float32", **_: Any
) -> Any:
    kept = _SIGNIFICANT_BITS[dtype]
    wide = dtype == "float64"
    return low + (high - low) * (_stream(shape, seed, offset, wide) // 2 ** ((64 if wide else 32) - kept) / 2**kept)


def _uniform_slack(eps: float, *args: Any, low: float = 0.0, high: float = 1.0, **_: Any) -> Any:
    return 0.0 if (low, high) == (0, 1) else 4 * eps * (abs(low) + abs(high))


@op(
    reference=_uniform_reference,
    accuracy=Accuracy("exact in [0, 1), else 4 eps of |low| + |high|", slack=_uniform_slack),
    dtypes=("float32",),
    cases=[*_DRAWS, *(case(40, 7, low=-2.0, high=0.1, dtype=dtype) for dtype in FLOATS[1:])],
    rejects=[*_REJECTS, case(3, 1, low=1.0, high=0.0)],
)
def random_uniform(
    shape: int | Sequence[int],
    seed: int | Tensor,
    offset: int | Tensor = 0,
    *,
    low: float = 0.0,
    high: float = 1.0,
    dtype: DTypeLike = "float32",
    device: Device | str | None = None,
) -> Tensor:
    """`low + (high - low) * u`, where u is uniform in [0, 1) and has as many bits as the dtype holds.

    The rest is as in `random_bits`. With other limits than 0 and 1, rounding may give `high` itself.
    """
    dtype = _dtype_among(dtype, FLOATS)
    require(real("low", low) <= real("high", high), f"low is {low}, and must not be above high, {high}")
    kept = _SIGNIFICANT_BITS[dtype.name]

    def convert(bits: Value, low: Value, span: Value) -> Value:
        return _leading(bits, kept, low.dtype) * 2.0**-kept * span + low

    return _drawn(convert, shape, seed, offset, dtype, device, low, high - low)


def _leading(bits: Value, count: int, dtype: DType) -> Value:
    """The first bits as a float, by way of a signed integer, which converts faster."""
    signed = ir.i64 if bits.dtype.itemsize == 8 else ir.i32
    return ir.cast(ir.cast(bits >> (bits.dtype.bits - count), signed), arithmetic_type(dtype))


def _normal(bits: Value, mean: Value, std: Value) -> Value:
    """By the inverse of the distribution function. The last bit is the sign."""
    count = _TAIL_BITS[bits.dtype.itemsize]
    # The chances of a variate further out and further in. Each has all its bits where it is small.
    beyond, within = ((_leading(each, count, mean.dtype) + 0.5) * 2.0**-count for each in (bits, ~bits))
    size = erfinv_of_pair(within, beyond) * (std * sqrt(2))
    return mean + ir.where((bits & 1) == 1, -size, size)


def _normal_reference(
    shape: Any, seed: Any, offset: Any = 0, *, mean: float = 0.0, std: float = 1.0, dtype: str = "float32", **_: Any
) -> Any:
    words = _stream(shape, seed, offset, dtype == "float64")
    tail = (words // 2**12 + 0.5) / 2**53 if dtype == "float64" else (words // 2 + 0.5) / 2**32
    return mean + std * np.vectorize(NormalDist().inv_cdf, [float])(tail) * np.where(words % 2, 1, -1)


@op(
    reference=_normal_reference,
    accuracy=Accuracy(
        "16 ULP, plus 32 eps of |mean|", 16, lambda eps, *args, mean=0.0, **options: 32 * eps * abs(mean)
    ),
    dtypes=("float32",),
    cases=[*_DRAWS, *(case(40, 7, mean=-2.0, std=0.1, dtype=dtype) for dtype in FLOATS[1:])],
    rejects=[*_REJECTS, case(3, 1, std=-1.0)],
)
def random_normal(
    shape: int | Sequence[int],
    seed: int | Tensor,
    offset: int | Tensor = 0,
    *,
    mean: float = 0.0,
    std: float = 1.0,
    dtype: DTypeLike = "float32",
    device: Device | str | None = None,
) -> Tensor:
    """Normal variates, which reach 6.3 deviations (8.3 in float64). Devices differ only by rounding.

    The rest is as in `random_bits`.
    """
    dtype = _dtype_among(dtype, FLOATS)
    require(real("std", std) >= 0, f"std is {std}, and must not be negative")
    return _drawn(_normal, shape, seed, offset, dtype, device, real("mean", mean), std)
