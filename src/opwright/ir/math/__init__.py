"""Math functions written in the kernel language, so that they meet OpenCL's accuracy limits on every device.

They take scalars and vectors, and have the names and special values of C and OpenCL. A half is computed as float32,
and the caller rounds the result. float64 goes to the device's own library. Sums, products and comparisons are the
language's operators.
"""

from opwright.ir import ceil, floor, rint, sqrt, trunc
from opwright.ir.math.arithmetic import divide, fdim, fmax, fmin, fract, maxmag, minmag, modf, round
from opwright.ir.math.bits import (
    copysign,
    fabs,
    frexp,
    ilogb,
    isfinite,
    isinf,
    isnan,
    isnormal,
    ldexp,
    logb,
    nextafter,
    signbit,
)
from opwright.ir.math.exact import fma, fmod, remainder, remquo
from opwright.ir.math.exponential import exp, exp2, exp10, exp_nonpositive, expm1
from opwright.ir.math.hyperbolic import acosh, asinh, atanh, cosh, sinh, tanh
from opwright.ir.math.inverse_trigonometric import acos, acospi, asin, asinpi, atan, atan2, atan2pi, atanpi
from opwright.ir.math.logarithm import log, log1p, log2, log10
from opwright.ir.math.power import cbrt, hypot, pow, pown, powr, rootn, rsqrt
from opwright.ir.math.special import erf, erfc, erfinv, lgamma, tgamma
from opwright.ir.math.trigonometric import cos, cospi, sin, sincos, sinpi, tan, tanpi

__all__ = [
    "acos",
    "acosh",
    "acospi",
    "asin",
    "asinh",
    "asinpi",
    "atan",
    "atan2",
    "atan2pi",
    "atanh",
    "atanpi",
    "cbrt",
    "ceil",
    "copysign",
    "cos",
    "cosh",
    "cospi",
    "divide",
    "erf",
    "erfc",
    "erfinv",
    "exp",
    "exp2",
    "exp10",
    "exp_nonpositive",
    "expm1",
    "fabs",
    "fdim",
    "floor",
    "fma",
    "fmax",
    "fmin",
    "fmod",
    "fract",
    "frexp",
    "hypot",
    "ilogb",
    "isfinite",
    "isinf",
    "isnan",
    "isnormal",
    "ldexp",
    "lgamma",
    "log",
    "log1p",
    "log2",
    "log10",
    "logb",
    "maxmag",
    "minmag",
    "modf",
    "nextafter",
    "pow",
    "pown",
    "powr",
    "remainder",
    "remquo",
    "rint",
    "rootn",
    "round",
    "rsqrt",
    "signbit",
    "sin",
    "sincos",
    "sinh",
    "sinpi",
    "sqrt",
    "tan",
    "tanh",
    "tanpi",
    "tgamma",
    "trunc",
]  # fmt: skip
