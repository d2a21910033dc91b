"""What the adapters share."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opwright.check.subject import Difference
from opwright.ops.definition import Array


def needs(condition: object, what: str) -> None:
    if not condition:
        raise NotImplementedError(what)


def require_fit(function: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    """An option that the adapter does not know is one that the library lacks."""
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError as error:
        raise NotImplementedError(f"it has no such option: {error}") from None


def _hidden_rows(x: Array, axis: int = -1, *, scale: float = 1.0, mask: Array | None = None, **_: Any) -> Any:
    hidden = scale * x == -np.inf
    if mask is not None:
        repeats = [extent // max(own, 1) for extent, own in zip(x.shape, (1,) * (x.ndim - mask.ndim) + mask.shape)]
        hidden = hidden | np.tile(mask == -np.inf, repeats)
    return hidden.all(axis, keepdims=True)


HIDDEN_ROWS = Difference("a row that is all -inf gives NaN, where opwright gives zeros", _hidden_rows)


def _no_such_integer(x: Array, dtype: Any, *_: Any, **__: Any) -> Any:
    if x.dtype.kind != "f" or "int" not in str(dtype):
        return False
    return ~((x > np.iinfo(str(dtype)).min - 1.0) & (x < np.iinfo(str(dtype)).max + 1.0))


NO_SUCH_INTEGER = Difference(
    "a float that the integer cannot hold is undefined, where opwright saturates", _no_such_integer
)
HIDDEN_LOGITS = HIDDEN_ROWS._replace(where=lambda grad, logits, labels: _hidden_rows(logits))
HIDDEN_LABELS = Difference(
    "a logit of -inf gives NaN even under a label of 0, where opwright adds nothing",
    lambda logits, labels: np.any((logits == -np.inf) & (labels == 0)),
)
NAN_LOST = Difference("NaN gives a number, where opwright keeps it", lambda x, *_, **__: np.isnan(x))


def _has_ties(x: Array, axis: int | None) -> Any:
    ordered = np.sort(x, axis)
    along = 0 if axis is None else axis
    return (np.diff(ordered, axis=along) == 0).any(along, keepdims=True)


def ties(text: str) -> dict[str, list[Difference]]:
    return {
        "argsort": [Difference(text, lambda x, axis=-1, **_: _has_ties(x, axis))],
        "top_k": [Difference(text, lambda x, k, axis=-1: _has_ties(x, axis))],
    }


def each_axis(option: int | Sequence[int], count: int) -> tuple[int, ...]:
    needs(np.ndim(option) < 2, "it pads both ends alike")
    return (option,) * count if isinstance(option, int) else tuple(option)


def in_range(indices: Any, count: int, from_end: bool) -> Array:
    needs(isinstance(indices, np.ndarray), "its indices are a tensor")
    indices = np.where(indices < 0, indices.astype(np.int64) + count * from_end, indices)
    needs(np.all((indices >= 0) & (indices < count)), "its indices lie in [0, n)")
    return np.array(indices, np.int32)


def last_axis(x: Any, axis: Any) -> None:
    needs(x.ndim and axis in (-1, x.ndim - 1, (-1,), (x.ndim - 1,)), "it works along the last axis alone")
