"""Division whose last bit matters, as when it decides how a quantiser rounds a tie."""

from opwright.ir import Operand, Value, capabilities, cast, f32, where
from opwright.ir.math.arithmetic import divide
from opwright.ir.math.bits import isfinite
from opwright.ir.math.exact import fma


def rounded_quotient(a: Operand, b: Operand) -> Value:
    """`a / b` in float32, rounded to nearest. A GPU's own division may be 2.5 ULP off, and gets a Newton step."""
    a, b = cast(a, f32), cast(b, f32)
    if capabilities().is_cpu:
        return a / b
    first = divide(a, b)
    correction = divide(fma(-first, b, a), b)
    return where(isfinite(correction) & (correction != 0.0), first + correction, first)
