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


def _reference(logits: Array, random: Array, *, temperature: float, top_k: int = 0, top_p: float = 1.0) -> Any:
    tokens = np.zeros(random.shape, np.int32)
    for at in np.ndindex(random.shape):
        row = np.where(np.isnan(logits[at]), -inf, logits[at])
        order = np.argsort(-row, kind="stable")[: top_k or None]
        if temperature == 0 or row.max() == -inf:
            tokens[at] = order[0]
            continue
        weights = 1.0 * (row[order] == inf) if row.max() == inf else np.exp((row[order] - row.max()) / temperature)
        kept = 1 + np.count_nonzero(np.cumsum(weights)[:-1] < top_p * weights.sum())
        tokens[at] = order[np.argmax((weights / _variates(int(random[at]), len(row))[order])[:kept])]
    return tokens


def _case(*shape: int, **options: Any) -> Case:
    return case(data(*shape), data(*shape[:-1], dtype="uint32", within=(0, 2**32)), **options)


_ODD_ROWS = literal([[-inf, np.nan, -inf, -inf], [np.nan, -inf, 3, np.nan], [0, inf, 9, inf], [2, 2, 2, 2]] * 8)


@op(
    reference=_reference,
    accuracy=Accuracy("the same token, unless two scores, or a sum and top_p, agree to within float32 rounding"),
    dtypes=_LOGITS,
    cases=[
        _case(9, 100, temperature=0),
        _case(9, 100, temperature=0.7),
        _case(3, 5, 100, temperature=1.5, top_p=0.3),
        _case(9, 100, temperature=1.0, top_k=5, top_p=0.8),
        _case(9, 7, temperature=1.0, top_k=50, top_p=0),
        _case(1, temperature=1.0),
        _case(0, 5, temperature=1.0, top_k=2),
        _case(49152, temperature=0.8, top_k=40, top_p=0.95),
        _case(2, 70001, temperature=0.8, top_p=0.1).only("float32"),
        _case(3, 5000, temperature=2.0, top_k=300).only("float32"),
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
        case(data(2, 5), data(3, dtype="uint32"), temperature=1.0),
        case(data(2, 5), data(2, dtype="float32"), temperature=1.0).raises(ArgumentTypeError),
    ],
)
def sample(logits: Tensor, random: Tensor, *, temperature: float, top_k: int = 0, top_p: float = 1.0) -> Tensor:
    """Draw an int32 position along the last axis, with the chances of `softmax(logits / temperature)`.

    `random` holds a uint32 for each row, which settles its draw. A counter serves as well as random bits.
    `top_k`, unless 0, keeps that many of the largest logits. Of those, `top_p` keeps the fewest largest whose chances
    add up to that share, and at least one. A temperature of 0 picks the largest.

    Of equal logits the earlier counts as larger. NaN counts as -inf, which is never drawn; a row with nothing else
    gives 0. Logits of +inf share all the chance.
    """
    accept("logits", logits, _LOGITS, rank=1)
    accept("random", random, ("uint32",))
    temperature = real("temperature", temperature)
    top_k = integer("top_k", top_k)
    top_p = real("top_p", top_p)
    rows = logits.shape[:-1]
    n = logits.shape[-1]
    require(0 < n <= LONGEST_ROW, f"logits has shape {logits.shape}, and needs rows of 1 to {LONGEST_ROW} elements")
    require(random.shape == rows, f"random has shape {random.shape}, and must have one element a row: {rows}")
    require(0 <= temperature < inf, f"temperature must be finite and not negative, not {temperature}")
    require(top_k >= 0, f"top_k must not be negative, not {top_k}")
    require(0 <= top_p <= 1, f"top_p must lie in [0, 1], not {top_p}")
    x = logits.reshape(random.size, n)
    if temperature == 0 or top_k == 1 or top_p == 0 or random.size == 0:
        return greedy(x).reshape(rows)
    return draw(x, random.reshape(-1), temperature, min(top_k or n, n), top_p).reshape(rows)
