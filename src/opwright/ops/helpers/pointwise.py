"""What the operators that work element by element share: promotion, and their cases."""

from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, Protocol, TypeVar

from opwright import ir
from opwright.compiler import primitives
from opwright.errors import ArgumentTypeError
from opwright.ir import DType, Value
from opwright.ir.types import arithmetic_type
from opwright.ops.definition import FLOATS, PLAIN, Accuracy, Case, Operator, case, data, op
from opwright.ops.helpers.rules import result_type
from opwright.tensors.tensor import Tensor

_P = ParamSpec("_P")
_R = TypeVar("_R")
Formula = Callable[..., Value]


class Definer(Protocol):
    def __call__(self, function: Callable[_P, _R], /) -> Operator[_P, _R]: ...


def apply(formula: Formula, dtype: DType, *operands: Any, result: DType | None = None) -> Tensor:
    """An elementwise formula of tensors and numbers, which are first converted to `dtype`'s arithmetic type."""
    wide = arithmetic_type(dtype)

    def widened(*values: Value) -> Value:
        return formula(*(ir.cast(value, wide) for value in values))

    prepared = (x if isinstance(x, Tensor) else primitives.number(x, dtype) for x in operands)
    return primitives.elementwise(widened, *prepared, dtype=result or dtype)


def promoted(formula: Formula, dtypes: Sequence[str] = PLAIN, /, **operands: Any) -> Tensor:
    """The result has the promoted dtype of the operands."""
    return apply(formula, result_type(dtypes, **operands), *operands.values())


def floating(formula: Formula, /, **operands: Any) -> Tensor:
    """As `promoted`, but integers give float32."""
    dtype = result_type(PLAIN, **operands)
    return apply(formula, dtype if dtype.is_float else ir.f32, *operands.values())


def numeric(formula: Formula, /, **operands: Any) -> Tensor:
    """As `promoted`, but at least one operand must be other than bool."""
    dtype = result_type(PLAIN, **operands)
    if dtype is ir.boolean:
        raise ArgumentTypeError(f"{' and '.join(operands)}: bool is not accepted alone, only with an integer or float")
    return apply(formula, dtype, *operands.values())


def unary(
    reference: Callable[..., Any],
    accuracy: Accuracy,
    *ggml: str,
    dtypes: tuple[str, ...] = FLOATS,
    cases: Sequence[Case] = (),
    rejects: Sequence[Case] = (),
) -> Definer:
    """`op` for a function of one tensor. `cases` and `rejects` come on top of the usual ones."""
    usual = [case(data(3, 67)), case(data()), case(data(2, 0))]
    sweep = case(data(1021, within=(-30, 30))).only(*(dtype for dtype in dtypes if dtype in FLOATS))
    return op(
        reference=reference,
        accuracy=accuracy,
        dtypes=dtypes,
        ggml=ggml,
        cases=[*usual, *([sweep] if sweep.dtypes else []), *cases],
        rejects=[case("text").raises(ArgumentTypeError), *rejects],
    )


def binary(
    reference: Callable[..., Any],
    accuracy: Accuracy,
    *ggml: str,
    dtypes: tuple[str, ...] = FLOATS,
    cases: Sequence[Case] = (),
    rejects: Sequence[Case] = (),
) -> Definer:
    """As `unary`, for two operands that broadcast."""
    usual = [case(data(5, 203), data(5, 203)), case(data(2, 1, 9), data(3, 1)), case(data(0, 3), data(3))]
    numbers = tuple(dtype for dtype in dtypes if dtype != "bool")
    return op(
        reference=reference,
        accuracy=accuracy,
        dtypes=dtypes,
        ggml=ggml,
        cases=[*usual, case(data(19), 3).only(*numbers), case(2, data()).only(*numbers), *cases],
        rejects=[case(data(2, 3), data(2)), case(data(2), None).raises(ArgumentTypeError), *rejects],
    )
