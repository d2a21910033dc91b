"""Drawing a token from logits."""

from math import inf
from typing import Any

import numpy as np

from opwright.errors import ArgumentTypeError
from opwright.kernels.sort.keys import LONGEST_ROW
from opwright.ops.definition import Accuracy, Array, Case, case, data, literal, op
from opwright.ops.helpers.rules import accept, integer, real, require
from opwright.schedules.sampling import draw, greedy
from opwright.tensors.tensor import Tensor

_LOGITS = ("float32", "float16", "bfloat16")


def _variates(seed: int, n: int) -> Any:
    def finalise(words: Array) -> Any:  # MurmurHash3's
        for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
            words = (words ^ words >> shift) * factor % 2**32
        return words

    words = finalise(
        (finalise(np.array([seed], np.uint64)) + np.arange(1, n + 1, dtype=np.uint64) * 0x9E3779B9) % 2**32
    )
    return -np.log1p(-(words // 2 + 0.5) / 2**31)


def _drawn(logits: Array, random: int, temperature: float, top_k: int, top_p: float, min_p: float) -> Any:
    row = np.where(np.isnan(logits), -inf, logits)
    order = np.argsort(-row, kind="stable")[: top_k if top_k > 0 else None]
    if temperature <= 0 or row.max() == -inf:
        return order[0]
    weights = 1.0 * (row[order] == inf) if row.max() == inf else np.exp((row[order] - row.max()) / temperature)
    kept = 1 + np.count_nonzero((np.cumsum(weights)[:-1] < top_p * weights.sum()) & (weights[1:] >= min(min_p, 1)))
    return order[np.argmax((weights / _variates(random, len(row))[order])[:kept])]


def _reference(
    logits: Array,
    random: Array,
    *,
    temperature: Any,
    top_k: Any = 0,
    top_p: Any = 1.0,
    min_p: Any = 0.0,
    shortlist: int = 0,
) -> Any:
    settings = np.broadcast_arrays(random, temperature, top_k, top_p, min_p)
    tokens = np.zeros(random.shape, np.int32)
    for at in np.ndindex(random.shape):
        tokens[at] = _drawn(logits[at], *(setting[at].item() for setting in settings))
    return tokens


def _case(*shape: int, **options: Any) -> Case:
    return case(data(*shape), data(*shape[:-1], dtype="uint32", within=(0, 2**32)), **options)


_ODD_ROWS = literal([[-inf, np.nan, -inf, -inf], [np.nan, -inf, 3, np.nan], [0, inf, 9, inf], [2, 2, 2, 2]] * 8)
_ROW_SETTINGS = {
    "temperature": literal([0, 0.5, 1, 2, 9, 9, 9, 9], "float32"),
    "top_p": literal([0.5, 1, 0.905, 0.305, 1, 0.607, 0, 1], "float32"),
    "min_p": literal([0, 0.1, 0, 0.5, 0, 0, 0, 0.9], "float32"),
}
_ROW_TOP_K = literal([0, 3, 0, 64, 65, 200, 90, 9999], "int32")


@op(
    reference=_reference,
    accuracy=Accuracy("the same token, unless two scores, or a sum and top_p, agree to within float32 rounding"),
    dtypes=_LOGITS,
    cases=[
        _case(9, 100, temperature=0),
        _case(9, 100, temperature=0.7),
        _case(3, 5, 100, temperature=1.5, top_p=0.305),  # no whole share of 100 equal logits, so no tie
        _case(9, 100, temperature=1.0, top_k=5, top_p=0.8),
        _case(9, 7, temperature=1.0, top_k=50, top_p=0),
        _case(1, temperature=1.0),
        _case(0, 5, temperature=1.0, top_k=2),
        _case(49152, temperature=0.8, top_k=40, top_p=0.95),
        _case(2, 70001, temperature=0.8, top_p=0.1).only("float32"),
        _case(3, 5000, temperature=2.0, top_k=300).only("float32"),
        _case(9, 100, temperature=2.0, min_p=0.4),
        _case(8, 300, **_ROW_SETTINGS).only("float32"),
        _case(8, 3001, **_ROW_SETTINGS, top_k=_ROW_TOP_K),
        _case(8, 3001, temperature=9.0, top_k=_ROW_TOP_K, shortlist=100).only("float32"),
        _case(8, 20, temperature=3.0, top_k=_ROW_TOP_K).only("float32"),
        *(
            case(_ODD_ROWS, literal(np.arange(32), "uint32"), temperature=1.0, **options).only("float32")
            for options in ({}, {"top_k": 3}, {"top_p": 0.5})
        ),
    ],
    rejects=[
        _case(2, 0, temperature=1.0),
        _case(2, 5, temperature=-1.0),
        _case(2, 5, temperature=np.nan),
        _case(2, 5, temperature=1.0, top_k=-1),
        _case(2, 5, temperature=1.0, top_p=1.5),
        _case(2, 5, temperature=1.0, min_p=-0.1),
        _case(2, 5, temperature=1.0, shortlist=-1),
        _case(2, 5, temperature=data(3, dtype="float32")),
        _case(2, 5, temperature=1.0, top_k=data(2, dtype="float32")).raises(ArgumentTypeError),
        case(data(2, 5), data(3, dtype="uint32"), temperature=1.0),
        case(data(2, 5), data(2, dtype="float32"), temperature=1.0).raises(ArgumentTypeError),
    ],
)
def sample(
    logits: Tensor,
    random: Tensor,
    *,
    temperature: Tensor | float,
    top_k: Tensor | int = 0,
    top_p: Tensor | float = 1.0,
    min_p: Tensor | float = 0.0,
    shortlist: int = 0,
) -> Tensor:
    """Draw an int32 position along the last axis, with the chances of `softmax(logits / temperature)`.

    `random` holds a uint32 for each row, which settles its draw. A counter serves as well as random bits.
    `top_k`, unless 0, keeps that many of the largest logits. Of those, `top_p` keeps the fewest largest whose chances
    add up to that share, and at least one. Of those, `min_p` keeps the ones with at least that share of the largest
    chance. A temperature of 0 picks the largest.

    Each setting may be a tensor with an element for each row: int32 for `top_k`, else float32. Its values are not
    checked, and one outside its range counts as the nearer end. Such a `top_k` is slow beyond 64, or beyond
    `shortlist` if that is more. `shortlist` changes no result.

    Of equal logits the earlier counts as larger. NaN counts as -inf, which is never drawn; a row with nothing else
    gives 0. Logits of +inf share all the chance.
    """
    accept("logits", logits, _LOGITS, rank=1)
    accept("random", random, ("uint32",))
    rows = logits.shape[:-1]
    n = logits.shape[-1]
    require(0 < n <= LONGEST_ROW, f"logits has shape {logits.shape}, and needs rows of 1 to {LONGEST_ROW} elements")
    random = _for_each_row("random", random, "uint32", rows)
    temperature = _temperature(temperature, rows)
    top_k = _top_k(top_k, rows)
    top_p = _share("top_p", top_p, rows)
    min_p = _share("min_p", min_p, rows)
    shortlist = integer("shortlist", shortlist)
    require(shortlist >= 0, f"shortlist must not be negative, not {shortlist}")
    x = logits.reshape(random.size, n)
    if _is(temperature, 0) or _is(top_k, 1) or _is(top_p, 0) or random.size == 0:
        return greedy(x).reshape(rows)
    shares = (None if _is(top_p, 1) else top_p, None if _is(min_p, 0) else min_p)
    return draw(x, random, temperature, top_k, *shares, shortlist).reshape(rows)


def _is(setting: Tensor | float, number: float) -> bool:
    return not isinstance(setting, Tensor) and setting == number


def _for_each_row(name: str, values: Tensor, dtype: str, rows: tuple[int, ...]) -> Tensor:
    accept(name, values, (dtype,))
    require(values.shape == rows, f"{name} has shape {values.shape}, and must have one element a row: {rows}")
    return values.reshape(-1)


def _temperature(value: Tensor | float, rows: tuple[int, ...]) -> Tensor | float:
    if isinstance(value, Tensor):
        return _for_each_row("temperature", value, "float32", rows)
    number = real("temperature", value)
    require(0 <= number < inf, f"temperature must be finite and not negative, not {number}")
    return number and min(max(number, 2.0**-126), 2.0**126)  # so that it is neither 0 nor infinite as a float32


def _top_k(value: Tensor | int, rows: tuple[int, ...]) -> Tensor | int:
    if isinstance(value, Tensor):
        return _for_each_row("top_k", value, "int32", rows)
    count = integer("top_k", value)
    require(count >= 0, f"top_k must not be negative, not {count}")
    return count


def _share(name: str, value: Tensor | float, rows: tuple[int, ...]) -> Tensor | float:
    if isinstance(value, Tensor):
        return _for_each_row(name, value, "float32", rows)
    number = real(name, value)
    require(0 <= number <= 1, f"{name} must lie in [0, 1], not {number}")
    return number
