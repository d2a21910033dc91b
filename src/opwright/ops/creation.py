"""Tensors that are made from numbers alone."""

from collections.abc import Sequence
from math import ceil, inf, isfinite
from typing import Any

import numpy as np

from opwright import ir
from opwright.backends.device import Device
from opwright.compiler import primitives
from opwright.errors import ArgumentTypeError
from opwright.ir import DType, Value
from opwright.ir.types import arithmetic_type
from opwright.kernels.core import sources
from opwright.kernels.core.sources import At, Number, Source
from opwright.ops.definition import EXACT, FLOATS, PLAIN, Accuracy, case, op
from opwright.ops.helpers.rules import accept, extents, flag, integer, real, require
from opwright.runtime.compiled import Eager
from opwright.sizes import computed
from opwright.tensors.dtypes import DTypeLike, plain_dtype
from opwright.tensors.tensor import Tensor, broadcast_to


def filler(name: str, value: Any, dtype: DType) -> Number:
    """A Python number that elements of this dtype are to be set to."""
    if value.__class__ not in (bool, int, float):
        raise ArgumentTypeError(f"{name} must be a number, not {value!r}")
    if dtype.is_float and dtype is not ir.f64 and -(1 << 1023) < value < 1 << 1023:
        # It is rounded again on the way: a 16-bit float is passed as float32, and an int goes through float64.
        value = computed(_rounded_to_odd, value, 24 if dtype.is_half else 53)
    return primitives.number(bool(value) if dtype is ir.boolean else value, dtype)


def _rounded_to_odd(value: float, bits: int) -> float:
    """Round to odd: the last bit is sticky, so that a later, coarser rounding has no double-rounding error."""
    if value == 0:
        return value
    top, bottom = value.as_integer_ratio()
    lost = max(top.bit_length() - bits, 0)
    kept, rest = divmod(top, 1 << lost)
    return ((kept | bool(rest)) << lost) / bottom


def _filled(shape: Any, value: float, dtype: Any = None, device: Any = None) -> Any:
    return np.full(shape, value, np.float64 if dtype in FLOATS else dtype)


@op(
    reference=_filled,
    accuracy=EXACT,
    dtypes=("float32",),
    ggml=("FILL",),
    cases=[
        *(case((3, 21), 7, dtype=dtype) for dtype in PLAIN),
        *(case(5, value) for value in (-0.0, 0.1, -np.inf, True, -(2**62) - 1)),
        case((), 2**64 - 1, dtype="uint64"),
        case(3, 1 + 2**-11 + 2**-40, dtype="float16"),
        case((2, 0), 1.5),
        case((3, 40_009), 0.1),
    ],
    rejects=[case((2, -1), 0), case(2, 128, dtype="int8"), case(2, "one").raises(ArgumentTypeError)],
)
def full(
    shape: int | Sequence[int], value: float, *, dtype: DTypeLike | None = None, device: Device | str | None = None
) -> Tensor:
    """A tensor with one value everywhere. By default a float gives float32 and an int gives int64."""
    if dtype is None:
        dtype = value.__class__ if isinstance(value, int) else float
    dtype = plain_dtype(dtype)
    one = primitives.elementwise(sources.copy, filler("value", value, dtype), dtype=dtype, device=device)
    return primitives.convert(broadcast_to(one, extents("shape", shape)), dtype)


_SHAPES = [
    case((2, 19)),
    case((), dtype="int8"),
    case(0),
    case(5, dtype="bfloat16"),
    case(3, dtype="bool"),
    case(70_001),
]
_BAD_SHAPES = [case(-1), case((2.0,)).raises(ArgumentTypeError), case(32, dtype="q8_0").raises(ArgumentTypeError)]


@op(
    reference=lambda shape, **options: _filled(shape, 0.0, **options),
    accuracy=EXACT,
    dtypes=("float32",),
    cases=_SHAPES,
    rejects=_BAD_SHAPES,
)
def zeros(shape: int | Sequence[int], *, dtype: DTypeLike = "float32", device: Device | str | None = None) -> Tensor:
    """A tensor of zeros."""
    return full(shape, 0, dtype=dtype, device=device)


@op(
    reference=lambda shape, **options: _filled(shape, 1.0, **options),
    accuracy=EXACT,
    dtypes=("float32",),
    cases=_SHAPES,
    rejects=_BAD_SHAPES,
)
def ones(shape: int | Sequence[int], *, dtype: DTypeLike = "float32", device: Device | str | None = None) -> Tensor:
    """A tensor of ones."""
    return full(shape, 1, dtype=dtype, device=device)


@Eager
def full_like(x: Tensor, value: float, *, dtype: DTypeLike | None = None) -> Tensor:
    """`full`, with the shape and device of `x`, and by default its dtype."""
    own = accept("x", x)
    return full(x.shape, value, dtype=own if dtype is None else dtype, device=x.device)


@Eager
def zeros_like(x: Tensor, *, dtype: DTypeLike | None = None) -> Tensor:
    """`full_like` with zeros."""
    return full_like(x, 0, dtype=dtype)


@Eager
def ones_like(x: Tensor, *, dtype: DTypeLike | None = None) -> Tensor:
    """`full_like` with ones."""
    return full_like(x, 1, dtype=dtype)


def _range_reference(*bounds: float, dtype: Any = None, device: Any = None) -> Any:
    return np.arange(*bounds, dtype=np.float64 if dtype in FLOATS else dtype)


def _range_slack(eps: float, *bounds: float, **options: Any) -> Any:
    values = _range_reference(*bounds, **options)
    return 4 * eps * (np.abs(values[:1]) + np.abs(values - values[:1]))


def _stepped(at: At, start: Source, step: Source) -> Value:
    return start[()] + ir.cast(at[0], step.dtype) * step[()]


@op(
    reference=_range_reference,
    accuracy=Accuracy("4 eps of |start| + |i step|", slack=_range_slack),
    dtypes=("float32",),
    ggml=("ARANGE",),
    cases=[
        case(37),
        case(1),
        case(5, 5),
        case(5, 0),
        case(250, 3, -7, dtype="uint8"),
        case(-(2**40), 2**40, 2**37 + 1),
        case(100_003, dtype="int32"),
        case(-3, 40, dtype="float16"),
        case(-1.0, 2.05, 0.1),
        case(2.5, -3, -0.25, dtype="float64"),
    ],
    rejects=[
        case(0, 5, 0),
        case(np.inf),
        case(300, dtype="uint8"),
        case(0.5, 3, dtype="int32").raises(ArgumentTypeError),
        case(2, dtype="bool").raises(ArgumentTypeError),
    ],
)
def arange(
    start: float,
    stop: float | None = None,
    step: float = 1,
    *,
    dtype: DTypeLike | None = None,
    device: Device | str | None = None,
) -> Tensor:
    """`start, start + step, ...` up to but not including `stop`. By default ints give int64 and floats float32."""
    start, stop = (0, start) if stop is None else (start, stop)
    for name, number in (("start", start), ("stop", stop), ("step", step)):
        require(-inf < real(name, number) < inf, f"{name} must be finite, not {number}")
    require(step != 0, "step must not be 0")
    whole = all(isinstance(number, int) for number in (start, stop, step))
    dtype = plain_dtype((int if whole else float) if dtype is None else dtype)
    if not (dtype.is_float or (whole and dtype.is_integer)):
        raise ArgumentTypeError(
            f"dtype is {dtype}, and must be a float, or an integer if start, stop and step are ints"
        )
    steps = -((start - stop) // step) if whole else (stop - start) / step
    require(steps < 2**62, f"there are too many steps of {step} from {start} to {stop}")
    count = ceil(max(0, steps))
    wide = arithmetic_type(dtype)
    if dtype.is_integer:
        for end in (start, start + (count - 1) * step) if count else ():
            require(dtype.min <= end <= dtype.max, f"{end} is out of range for {dtype}")
        start, step = computed(wide.wrap, start), computed(wide.wrap, step)
    numbers = (primitives.number(number, wide) for number in (start, step))
    return primitives.indexed(_stepped, (count,), *numbers, dtype=dtype, device=device)


def _spaced(at: At, start: Source, stop: Source, step: Source, steps: Source) -> Value:
    """The first half counts up from `start` and the second down from `stop`, so that both ends are exact."""
    left = steps[()] - at[0]
    return ir.where(
        at[0] <= left,
        start[()] + ir.cast(at[0], step.dtype) * step[()],
        stop[()] - ir.cast(left, step.dtype) * step[()],
    )


@op(
    reference=lambda *args, dtype=None, device=None, **options: np.linspace(*args, **options),
    accuracy=Accuracy(
        "4 eps of |start| + |stop|", slack=lambda eps, start, stop, *args, **kwargs: 4 * eps * (abs(start) + abs(stop))
    ),
    dtypes=("float32",),
    cases=[
        case(-1, 2.3),
        case(5.0, 0.1, 37, endpoint=False, dtype="float64"),
        case(3, 4, 1, dtype="float16"),
        case(0, 1, 0, dtype="bfloat16"),
        case(-1, 2.3, 70_001),
    ],
    rejects=[
        case(0, 1, -1),
        case(0, np.inf),
        case(-3e38, 3e38, 2),
        case(0, 1e39, 3),
        case(0, 1, dtype="int32").raises(ArgumentTypeError),
    ],
)
def linspace(
    start: float,
    stop: float,
    num: int = 50,
    *,
    endpoint: bool = True,
    dtype: DTypeLike = "float32",
    device: Device | str | None = None,
) -> Tensor:
    """`num` evenly spaced floats from `start` to `stop`, or without `endpoint` to one step before it."""
    start = real("start", start)
    stop = real("stop", stop)
    num = integer("num", num)
    dtype = plain_dtype(dtype)
    require(0 <= num < 2**62, f"num is {num}, and must not be negative or reach 2^62")
    if not dtype.is_float:
        raise ArgumentTypeError(f"dtype is {dtype}, and must be a float")
    fits = all(isfinite(primitives.number(number, dtype).value) for number in (start, stop, stop - start))
    require(fits, f"start {start}, stop {stop} and their distance must be finite in {arithmetic_type(dtype)}")
    steps = max(num - flag("endpoint", endpoint), 1)
    numbers = [primitives.number(number, dtype) for number in (start, stop, (stop - start) / steps)]
    last = primitives.number(steps, ir.i32 if steps <= ir.i32.max else ir.i64)
    return primitives.indexed(_spaced, (num,), *numbers, last, dtype=dtype, device=device)
