"""SPIR-V's arithmetic and the GLSL.std.450 instructions, with the precision that Vulkan requires of them."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from opwright.backends.builtin_math import (
    FLOAT_FUNCTIONS,
    INSTRUCTIONS,
    Builtins,
    Call,
    FloatMode,
    Launch,
    Limit,
    Reals,
)
from opwright.backends.device import Header
from opwright.backends.spirv.builtin_math import compute_in_half, converting_kernel
from opwright.backends.spirv.codes import GLSL_FUNCTIONS
from opwright.backends.spirv.shader import shader_module
from opwright.backends.vulkan.device import VulkanDevice
from opwright.backends.vulkan.pipelines import Shader
from opwright.ir import DType, f16, f32


class Precision:
    """Vulkan's limits for one type. Most methods are a `Limit.varying`.

    A limit that is inherited from a formula is the errors of that formula's steps, carried through it.
    """

    def __init__(self, dtype: DType) -> None:
        single = dtype is f32
        info = np.finfo(np.float32 if single else np.float16)
        #: One ULP is at most this share of a normal number.
        self.unit = float(info.eps)
        self.normal = float(info.smallest_normal)
        self.largest = float(info.max)
        self.exp_ulps, self.log_bits, self.sin_bits, self.atan_ulps = (3, 21, 11, 4096) if single else (1, 7, 7, 5)

    def limits(self) -> dict[str, Limit]:
        inherited: dict[str, Callable[..., Reals]] = {
            "fma": self.fma, "sqrt": self.sqrt, "pow": self.pow, "tan": self.tan, "asin": self.asin, "acos": self.asin,
            "sinh": self.sinh, "cosh": self.sinh, "tanh": self.tanh,
            "asinh": self.asinh, "acosh": self.acosh, "atanh": self.atanh,
        }  # fmt: skip
        return {
            "divide": Limit(2.5, self.divide, "2.5"),
            "rsqrt": Limit(2, lambda ulp, y, x: np.where(x > 0, 2 * ulp, np.inf), "2"),
            "atan": Limit(self.atan_ulps),
            "atan2": Limit(self.atan_ulps, self.atan2, str(self.atan_ulps)),
            **dict.fromkeys(("exp", "exp2"), Limit(0, self.exp, f"{self.exp_ulps} + 2|x|")),
            **dict.fromkeys(("log", "log2"), Limit(0, self.log, f"3, or 2^-{self.log_bits} absolute near 1")),
            **dict.fromkeys(("sin", "cos"), Limit(0, self.sin, f"2^-{self.sin_bits} absolute to pi")),
            **{name: Limit(0, varying, "inherited") for name, varying in inherited.items()},
        }

    def _divides_by(self, divisor: Reals, error: Reals) -> Reals:
        return np.where((np.abs(divisor) >= self.normal) & (np.abs(divisor) <= 1 / self.normal), error, np.inf)

    def _quotient(self, y: Reals, above: Reals, divisor: Reals, below: Reals) -> Reals:
        """The error of a quotient y, from those above and below the line."""
        carried = (above + np.abs(y) * below) / np.maximum(np.abs(divisor) - below, 0)
        return self._divides_by(divisor, carried + 2.5 * self.unit * (np.abs(y) + carried))

    def _root(self, square: Reals, error: Reals) -> Reals:
        """The error of the square root of a number that has this error."""
        root = np.sqrt(square)
        return np.where(error < square, root - np.sqrt(square - error) + 4.5 * self.unit * root, np.inf)

    def _logarithm(self, x: Reals, error: Reals) -> Reals:
        """The error of the logarithm of a number that has this error."""
        y = np.log(x)
        return np.where(x <= self.largest, self.log(self.unit * np.abs(y), y, x) - np.log1p(-error / x), np.inf)

    def divide(self, ulp: Reals, y: Reals, a: Reals, b: Reals) -> Reals:
        return self._divides_by(b, 2.5 * ulp)

    def exp(self, ulp: Reals, y: Reals, x: Reals) -> Reals:
        error: Reals = (self.exp_ulps + 2 * np.abs(x)) * ulp
        return error

    def log(self, ulp: Reals, y: Reals, x: Reals) -> Reals:
        return np.select([x < self.normal, (x >= 0.5) & (x <= 2)], [np.inf, 2.0**-self.log_bits], 3 * ulp)

    def sin(self, ulp: Reals, y: Reals, x: Reals) -> Reals:
        return np.where(np.abs(x) <= np.pi, 2.0**-self.sin_bits, np.inf)

    def atan2(self, ulp: Reals, angle: Reals, y: Reals, x: Reals) -> Reals:
        return np.where(np.maximum(np.abs(x), np.abs(y)) < self.normal, np.inf, self.atan_ulps * ulp)

    def fma(self, ulp: Reals, y: Reals, a: Reals, b: Reals, c: Reals) -> Reals:
        product = np.abs(a * b)
        error = np.where(product < self.normal, product, self.unit * product)
        return np.where(product > self.largest, np.inf, error + ulp)

    def sqrt(self, ulp: Reals, y: Reals, x: Reals) -> Reals:
        return 2 * self.unit * y + 2.5 * ulp

    def pow(self, ulp: Reals, y: Reals, x: Reals, power: Reals) -> Reals:
        logarithm = np.log2(x)
        exponent = np.abs(power * logarithm)
        error = np.abs(power) * self.log(self.unit * np.abs(logarithm), logarithm, x) + self.unit * exponent
        highest = (y + self.exp(ulp, y, exponent + error)) * np.exp2(error)
        return np.where(highest > self.largest, np.inf, highest - y)

    def tan(self, ulp: Reals, y: Reals, x: Reals) -> Reals:
        return self._quotient(y, self.sin(ulp, y, x), np.cos(x), self.sin(ulp, y, x))

    def sinh(self, ulp: Reals, y: Reals, x: Reals) -> Reals:
        error = self.exp(self.unit * np.cosh(x), y, x) + ulp
        return np.where(np.exp(np.abs(x)) + 2 * error > self.largest, np.inf, error)

    def tanh(self, ulp: Reals, y: Reals, x: Reals) -> Reals:
        error = self.sinh(self.unit * np.cosh(x), y, x)
        return self._quotient(y, error, np.cosh(x), error)

    def asin(self, ulp: Reals, y: Reals, x: Reals) -> Reals:
        """Also acos: each is atan2 of x and sqrt(1 - x^2)."""
        return np.abs(x) * self._root(1 - x * x, np.full_like(x, self.unit)) + self.atan_ulps * ulp

    def _log_of_sum(self, x: Reals, square: Reals) -> Reals:
        total = x + np.sqrt(square)
        error = self._root(square, self.unit * (x * x + square)) + self.unit * total
        return np.where(square > self.largest, np.inf, self._logarithm(total, error))

    def asinh(self, ulp: Reals, y: Reals, x: Reals) -> Reals:
        return self._log_of_sum(x, x * x + 1)

    def acosh(self, ulp: Reals, y: Reals, x: Reals) -> Reals:
        return self._log_of_sum(x, x * x - 1)

    def atanh(self, ulp: Reals, y: Reals, x: Reals) -> Reals:
        ratio = (1 + x) / (1 - x)
        return self._logarithm(ratio, 4.5 * self.unit * ratio) / 2


class VulkanBuiltins(Builtins):
    natives = FLOAT_FUNCTIONS.intersection(GLSL_FUNCTIONS)
    device: VulkanDevice

    def offers(self, name: str, dtype: DType) -> bool:
        has_type = dtype is f32 or (dtype is f16 and self.device._context._adapter.has("shaderFloat16"))
        # Where NaNs are not promised, our comparisons are not the device's alone.
        compares_by_bits = name.startswith("is") and not {32, dtype.bits}.issubset(self.device.dialect.keeps_specials)
        return has_type and not compares_by_bits and (name in INSTRUCTIONS or name in self.natives)

    def claim(self, dtype: DType) -> FloatMode:
        dialect = self.device.dialect
        return FloatMode(
            "nearest" if dtype.bits in dialect.nearest_even else None,
            "kept" if dtype.bits in dialect.keeps_subnormals else None,
        )

    def limit(self, name: str, dtype: DType) -> Limit:
        is_core = name in ("add", "subtract", "multiply") or name.startswith("is")
        limit = Precision(dtype).limits().get(name, Limit())
        return limit._replace(special_values=is_core and dtype.bits in self.device.dialect.keeps_specials)

    def compile(self, calls: Sequence[Call]) -> list[Launch]:
        return [self._in_half(call) if call.operands[0] is f16 else Builtins.compile(self, [call])[0] for call in calls]

    def _in_half(self, call: Call) -> Launch:
        kernel, block = converting_kernel(self, call)
        dialect = replace(self.device.dialect, only_fma=False)  # whose constants are float32
        compute_in_half(module := shader_module(kernel, self.device.capabilities, dialect))
        header = Header.of(kernel)
        return Launch(self.device.function({kernel.name: Shader(module.binary(), False, False)}, header), header, block)


def describe(device: VulkanDevice) -> Builtins:
    return VulkanBuiltins(device)
