"""Indexing by data, einsum, random numbers and the rarer math functions."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from opwright.check.peers.pytorch.general import dtype_named, of_tensors, unary
from opwright.check.subject import Difference

_OF_ONE = (
    "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh", "exp2", "log10", "erfc", "erfinv", "lgamma",
)  # fmt: skip
_OF_TWO = {
    **{name: getattr(torch, name) for name in ("atan2", "copysign", "fmod", "hypot", "logaddexp")},
    "left_shift": torch.bitwise_left_shift,
    "right_shift": torch.bitwise_right_shift,
    "trunc_divide": partial(torch.div, rounding_mode="trunc"),
}

FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: unary(getattr(torch, name)) for name in _OF_ONE},
    **{name: partial(of_tensors, function) for name, function in _OF_TWO.items()},
    "bitcast": lambda x, dtype: x.contiguous().view(dtype_named(dtype)),
}
DIFFERENCES: dict[str, Sequence[Difference]] = {}
