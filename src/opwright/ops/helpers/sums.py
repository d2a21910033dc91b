"""The bound of an operator that adds a few weighted elements of its first argument into each result."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opwright.ops.definition import Accuracy, Array, float_limits


def weighted_sum(text: str, roundings: Callable[..., Any], magnitudes: Callable[..., Any]) -> Accuracy:
    """Both functions take the operator's arguments. `magnitudes` is its reference with the weights' absolute values."""

    def slack(eps: float, x: Array, *args: Any, **options: Any) -> Any:
        limits = float_limits(eps)
        count = roundings(x, *args, **options)
        sizes = magnitudes(np.abs(x), *args, **options)
        bound = count * (eps * sizes + float(limits.smallest_subnormal))
        return np.where(sizes * count < limits.max, bound, np.inf)

    return Accuracy(f"{text} eps of the sum of the terms' magnitudes, unless that overflows", slack=slack)
