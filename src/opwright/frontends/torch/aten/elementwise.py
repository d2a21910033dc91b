"""Arithmetic, comparisons, math functions and activations."""

from collections.abc import Callable
from math import pi
from typing import Any

import opwright as ow
from opwright import Tensor
from opwright.frontends.torch.aten.table import cast, is_float, translates, wide

#: ATen's names of operators that take the same arguments as ours. After a colon comes our name, if it differs.
_SAME = """
    abs ceil floor trunc neg:negative isnan isinf logical_not logical_and logical_or logical_xor
    bitwise_not:invert bitwise_and bitwise_or bitwise_xor bitwise_left_shift:left_shift bitwise_right_shift:right_shift
    __lshift__:left_shift __rshift__:right_shift mul:multiply maximum minimum remainder fmod floor_divide
    relu silu hardsigmoid hardswish silu_backward:silu_back
"""
#: The same for those that compute in floats, whatever they are given.
_OF_FLOATS = """
    exp exp2 expm1 log log2 log10 log1p sqrt rsqrt reciprocal sin cos tan asin acos atan atan2 sinh cosh tanh asinh
    acosh atanh erf erfc erfinv lgamma sigmoid hypot copysign logaddexp
"""
_COMPARISONS = "eq:equal ne:not_equal lt:less le:less_equal gt:greater ge:greater_equal"
_RANGES = {f"{sign}int{bits}": (bits, not sign) for sign in ("", "u") for bits in (8, 16, 32, 64)}


def as_dtype(x: Any, dtype: str) -> Any:
    """An operand of a result of this dtype. A number that an integer dtype cannot hold wraps round, as in PyTorch."""
    if isinstance(x, Tensor):
        return x if x.ndim == 0 and dtype in ("float16", "bfloat16") and x.dtype == "float32" else cast(x, dtype)
    if type(x) is int and dtype in _RANGES:
        bits, signed = _RANGES[dtype]
        low = -(1 << bits - 1) if signed else 0
        return (x - low) % (1 << bits) + low
    return x


def _same(name: str) -> Callable[..., Tensor]:
    def translation(*operands: Any, dtype: str) -> Tensor:
        result: Tensor = getattr(ow, name)(*(operands if dtype == "bool" else [as_dtype(x, dtype) for x in operands]))
        return result

    return translation


def _beside(x: Tensor, other: Tensor) -> Tensor:
    """An integer without axes wraps round to the dtype of integers with axes, as a Python number does."""
    integers = x.dtype.name in _RANGES and other.dtype.name in _RANGES
    return cast(x, other.dtype) if integers and x.ndim == 0 and other.ndim else x


def _comparison(name: str) -> Callable[..., Tensor]:
    def translation(a: Tensor, b: Any) -> Tensor:
        if isinstance(b, Tensor):
            a, b = _beside(a, b), _beside(b, a)
        fits = type(b) is not int or a.dtype.name not in _RANGES or as_dtype(b, a.dtype.name) == b
        result: Tensor = getattr(ow, name)(a, b if fits else as_dtype(b, a.dtype.name))
        return result

    return translation


for _names, _make in ((_SAME, _same), (_OF_FLOATS, _same), (_COMPARISONS, _comparison)):
    for _name in _names.split():
        translates(_name.partition(":")[0])(_make(_name.rpartition(":")[2]))


def _scaled(x: Any, alpha: Any) -> Any:
    if isinstance(alpha, int | float) and alpha == 1:
        return x
    return (wide(x) if isinstance(x, Tensor) else x) * alpha


@translates("add")
def _add(a: Tensor, b: Any, alpha: Any = 1, *, dtype: str) -> Tensor:
    if dtype == "bool":
        return ow.logical_or(a, b if alpha else False)
    return ow.add(as_dtype(a, dtype), _scaled(as_dtype(b, dtype), alpha))


@translates("sub")
def _subtract(a: Any, b: Any, alpha: Any = 1, *, dtype: str) -> Tensor:
    return ow.subtract(as_dtype(a, dtype), _scaled(as_dtype(b, dtype), alpha))


@translates("rsub")
def _subtract_from(a: Tensor, b: Any, alpha: Any = 1, *, dtype: str) -> Tensor:
    return _subtract(b, a, alpha, dtype=dtype)


@translates("div true_divide")
def _divide(a: Tensor, b: Any, *, rounding_mode: str | None = None, dtype: str) -> Tensor:
    divide = {None: ow.divide, "floor": ow.floor_divide, "trunc": ow.trunc_divide}[rounding_mode]
    return divide(as_dtype(a, dtype), as_dtype(b, dtype))


translates("fmax")(lambda a, b: ow.where(ow.isnan(b) | (a > b), a, b))
translates("fmin")(lambda a, b: ow.where(ow.isnan(b) | (a < b), a, b))
translates("angle")(lambda x, *, dtype: ow.where(ow.isnan(x), x, cast(x < 0, dtype) * pi))


@translates("prims.fma")
def _fma(a: Any, b: Any, c: Any, *, dtype: str) -> Tensor:
    return ow.add(ow.multiply(as_dtype(a, dtype), as_dtype(b, dtype)), as_dtype(c, dtype))


@translates("pow")
def _pow(a: Any, b: Any, *, dtype: str) -> Tensor:
    a = as_dtype(a, dtype)
    if isinstance(b, int | float) and is_float(dtype):
        match b:  # PyTorch's own special cases, which differ from `pow` at -0 and -inf
            case 2:
                return ow.square(a)
            case 0.5:
                return ow.sqrt(a)
            case -0.5:
                return ow.rsqrt(a)
            case -1:
                return ow.reciprocal(a)
    return ow.pow(a, as_dtype(b, dtype))


@translates("round.default")
def _round(x: Tensor) -> Tensor:
    return ow.round(x)


@translates("round.decimals")
def _round_to(x: Tensor, *, decimals: int) -> Tensor:
    unit = 10.0 ** abs(decimals)
    return ow.round(wide(x) * unit) / unit if decimals >= 0 else ow.round(wide(x) / unit) * unit


@translates("sign")
def _sign(x: Tensor) -> Tensor:
    return x if x.dtype == "bool" else ow.where(ow.isnan(x), 0, ow.sign(x))


@translates("where.self")
def _where(condition: Tensor, a: Any, b: Any, *, dtype: str) -> Tensor:
    return ow.where(cast(condition, "bool"), as_dtype(a, dtype), as_dtype(b, dtype))


@translates("masked_fill")
def _masked_fill(x: Tensor, mask: Tensor, value: Any, *, dtype: str) -> Tensor:
    return ow.where(mask, cast(value, dtype) if isinstance(value, Tensor) else number(value, dtype), x)


def number(value: Any, dtype: str) -> Any:
    """A Python number of the kind of this dtype."""
    if (
        not isinstance(value, bool | int | float)
        or is_float(dtype)
        or (isinstance(value, int) and dtype == "int64" and type(value) is not bool)
    ):
        return value
    return bool(value) if dtype == "bool" else as_dtype(int(value), dtype)


@translates("clamp")
def _clamp(x: Tensor, min: Any = None, max: Any = None, *, dtype: str) -> Tensor:
    return ow.clip(cast(x, dtype), min, max)


@translates("hardtanh")
def _hardtanh(x: Tensor, min_val: float = -1, max_val: float = 1, *, dtype: str) -> Tensor:
    return ow.clip(x, number(min_val, dtype), number(max_val, dtype))


@translates("gelu")
def _gelu(x: Tensor, *, approximate: Any = "none") -> Tensor:
    return ow.gelu(x, approximate)


@translates("leaky_relu")
def _leaky_relu(x: Tensor, negative_slope: float = 0.01) -> Tensor:
    return ow.leaky_relu(x, negative_slope)


@translates("elu")
def _elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    if scale == 1 and input_scale == 1:
        return ow.elu(x, alpha)
    x = wide(x)
    return ow.where(x > 0, x, alpha * ow.expm1(x * input_scale)) * scale


@translates("softplus")
def _softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    if beta == 1 and threshold >= 20 and x.dtype != "float64":  # from there on the two are the same float
        return ow.softplus(x)
    scaled = wide(x) * beta
    return ow.where(scaled > threshold, x, ow.softplus(scaled) / beta)


@translates("_to_copy clone prims.convert_element_type prims.clone lift_fresh_copy alias detach lift_fresh contiguous")
@translates("conj_physical")
def _unchanged(x: Tensor, *_: object) -> Tensor:
    """Tensors never change, and where their elements lie is the compiler's choice."""
    return x


@translates("copy")
def _copy(x: Tensor, source: Any, *_: object, dtype: str, device: ow.Device) -> Tensor:
    if not isinstance(source, Tensor):
        return ow.full(x.shape, number(source, dtype), dtype=dtype, device=device)
    return ow.broadcast_to(cast(source, dtype).reshape(source.shape[max(source.ndim - x.ndim, 0) :]), x.shape)
