"""A device's own math functions and what its API promises of them, for the accuracy sweep.

A back end describes them in an optional module `builtin_math`, whose `describe(device)` returns a `Builtins`.
"""

import itertools
import operator
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from opwright import ir
from opwright.backends.device import Device, Header
from opwright.ir import DType, Value
from opwright.ir.arithmetic import emit
from opwright.ir.kernel import buffer, build_kernel

Reals = NDArray[np.float64]
Rounding = Literal["nearest", "zero", "other"]
Formula = Callable[..., Value | tuple[Value, ...]]


class FloatMode(NamedTuple):
    """How arithmetic in one type behaves. In a claim, None promises nothing."""

    rounding: Rounding | None = None
    subnormals: Literal["kept", "flushed"] | None = None


class Limit(NamedTuple):
    """The error that is allowed. 0 ULP means correctly rounded."""

    ulps: float = 0
    #: Replaces `ulps`. From one ULP of the reference, the reference and the operands, it gives the absolute error
    #: allowed in each result: infinite or NaN where there is no promise.
    varying: Callable[..., Reals] | None = None
    #: `varying`, in words.
    text: str = ""
    #: Whether the promise covers infinities, NaNs and the sign of zero.
    special_values: bool = True

    def __str__(self) -> str:
        return self.text or f"{self.ulps:g}"


class Call(NamedTuple):
    """A function applied to every element of some buffers, `width` elements at a time. Truth is stored as int32."""

    name: str
    operands: tuple[DType, ...]
    results: tuple[DType, ...]
    width: int = 1


class Launch(NamedTuple):
    """A loaded kernel that takes a call's operands, then its results."""

    function: Any
    header: Header
    #: The elements that one group computes.
    block: int


#: OpenCL's full profile, as ULPs in float32 and in float16. The functions that are not listed are correctly rounded.
_OPENCL_ULPS = {
    "rsqrt": (2, 1),
    "cbrt log1p": (2, 2),
    "divide": (2.5, 1),
    "sqrt": (3, 1.5),
    "exp exp2 exp10 expm1 log log2 log10": (3, 2),
    "sin cos sincos sinpi cospi sinh cosh asin acos asinh acosh hypot": (4, 2),
    "tanh atan atanh asinpi acospi atanpi": (5, 2),
    "tan": (5, 2.5),
    "atan2 atan2pi tanpi": (6, 2),
    "erf erfc tgamma pow pown powr rootn": (16, 4),
}


def opencl_limit(name: str, dtype: DType) -> Limit:
    found = (ulps for names, ulps in _OPENCL_ULPS.items() if name in names.split())
    return Limit(next(found, (0, 0))[dtype.is_half])


#: The functions that are one instruction of the kernel language.
INSTRUCTIONS: dict[str, Formula] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "fma": lambda *operands: emit("fma", ir.f32, operands),
    "sqrt": ir.sqrt,
    "fabs": abs,
    "ceil": ir.ceil,
    "floor": ir.floor,
    "rint": ir.rint,
    "trunc": ir.trunc,
    "isequal": operator.eq,
    "isnotequal": operator.ne,
    "isgreater": operator.gt,
    "isgreaterequal": operator.ge,
    "isless": operator.lt,
    "islessequal": operator.le,
}
#: The functions of floats to a float that every C library has.
C_FUNCTIONS = frozenset({
    "acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cbrt", "copysign", "cos", "cosh", "erf", "erfc", "exp",
    "exp2", "expm1", "fdim", "fmax", "fmin", "fmod", "hypot", "log", "log10", "log1p", "log2", "logb", "nextafter",
    "pow", "remainder", "round", "sin", "sinh", "tan", "tanh", "tgamma",
})  # fmt: skip
#: Those, and the others of floats to a float that some API has.
FLOAT_FUNCTIONS = C_FUNCTIONS | {
    "acospi", "asinpi", "atan2pi", "atanpi", "cospi", "exp10", "maxmag", "minmag", "powr", "rsqrt", "sinpi", "tanpi",
}  # fmt: skip

_serials = itertools.count()


def build_calls(
    capabilities: ir.Capabilities, calls: Sequence[Call], formula: Callable[[Call], Formula]
) -> tuple[list[ir.Kernel], int]:
    """A kernel for each call, and the elements that one of their groups computes."""
    threads = min(64, capabilities.max_group_size)
    lanes = capabilities.vector_lanes
    block = 4096 if capabilities.is_cpu else threads

    def build(call: Call) -> ir.Kernel:
        count = len(call.operands)
        arrays = [buffer(at, dtype, writable=at >= count) for at, dtype in enumerate(call.operands + call.results)]

        def body() -> None:
            for step in ir.loop(0, block, threads * lanes):
                at = ir.assume(ir.group_id(), 0, (1 << 30) // block) * block + step + ir.thread_id() * lanes
                results = formula(call)(*(array.load(at, lanes) for array in arrays[:count]))
                for array, result in zip(arrays[count:], results if isinstance(results, tuple) else (results,)):
                    array.store(at, result)

        return build_kernel(f"ulp{next(_serials)}_{call.name}", body, arrays, [], threads, capabilities)

    return [build(call) for call in calls], block


def compile_calls(device: Device, calls: Sequence[Call], formula: Callable[[Call], Formula]) -> list[Launch]:
    """The kernels of `build_calls`, loaded from one binary."""
    kernels, block = build_calls(device.capabilities, calls, formula)
    module = device.load(device.compile(kernels))
    return [Launch(device.function(module, header), header, block) for header in map(Header.of, kernels)]


class Builtins:
    """What the kernel language reaches: its instructions, held to IEEE 754, and `natives`, which have no limit.

    Its float16 arithmetic is float32's, between the device's own conversions.
    """

    #: The vector widths that the API's functions come in.
    widths: tuple[int, ...] = (1,)
    #: The names that `ir.native` takes.
    natives: frozenset[str] = C_FUNCTIONS

    def __init__(self, device: Device) -> None:
        self.device = device

    def offers(self, name: str, dtype: DType) -> bool:
        if dtype is ir.f16:  # a fused result would be rounded twice
            return self.device.capabilities.native_half and name in INSTRUCTIONS and name != "fma"
        return dtype is ir.f32 and (name in INSTRUCTIONS or name in self.natives)

    def claim(self, dtype: DType) -> FloatMode:
        return FloatMode("nearest", "kept")

    def limit(self, name: str, dtype: DType) -> Limit | None:
        return Limit() if name in INSTRUCTIONS else None

    def formula(self, call: Call) -> Formula:
        return INSTRUCTIONS.get(call.name) or (lambda *operands: ir.native(call.name, *operands))

    def compile(self, calls: Sequence[Call]) -> list[Launch]:
        return compile_calls(self.device, calls, self.formula)


def builtins_of(device: Device) -> Builtins:
    name = f"{__package__}.{device.backend}.builtin_math"
    found: Builtins = import_module(name).describe(device) if find_spec(name) else Builtins(device)
    return found
