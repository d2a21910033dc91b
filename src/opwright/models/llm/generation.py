"""What a generation is asked for, and what it gives."""

import math
import operator
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from opwright.errors import ArgumentTypeError, require
from opwright.models.llm.runner import Sampling


@dataclass
class Generation(Iterator[str]):
    """Yields text as it comes, and counts tokens and time."""

    prompt_tokens: int
    #: The tokens generated so far.
    tokens: list[int]
    #: The time until the first token.
    prompt_seconds: float = 0.0
    #: The time from the second token to the last. The second is left out, as it waits for the decode step to compile.
    decode_seconds: float = 0.0
    #: The tokens that `decode_seconds` covers.
    decoded_tokens: int = 0
    #: The prompt's tokens that a chat had in its cache already.
    cached_tokens: int = 0
    _pieces: Iterator[str] = field(default_factory=lambda: iter(()), repr=False)
    #: "stop" if the model ended the answer, "length" if `max_tokens` or the context did, and None until then.
    finish_reason: Literal["stop", "length"] | None = None

    def __next__(self) -> str:
        return next(self._pieces)


class Request(NamedTuple):
    max_tokens: int
    sampling: Sampling
    seed: int | None
    ignore_eos: bool

    @staticmethod
    def checked(
        max_tokens: int, temperature: float, top_k: int, top_p: float, seed: int | None, ignore_eos: bool
    ) -> "Request":
        sampling = _sampling(temperature, top_k, top_p)
        require(whole("max_tokens", max_tokens) >= 0, f"max_tokens must not be negative, and is {max_tokens}")
        require(seed is None or whole("seed", seed) >= 0, f"seed must not be negative, and is {seed}")
        return Request(max_tokens, sampling, seed, ignore_eos)


def whole(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise ArgumentTypeError(f"{name} must be an integer, not {value!r}") from None


def _sampling(temperature: float, top_k: int, top_p: float) -> Sampling:
    for name, value in (("temperature", temperature), ("top_p", top_p)):
        if not isinstance(value, int | float | np.integer | np.floating):
            raise ArgumentTypeError(f"{name} must be a number, not {value!r}")
    finite = abs(temperature) <= sys.float_info.max if isinstance(temperature, int) else math.isfinite(temperature)
    require(finite and temperature >= 0, f"temperature must be finite and not negative, and is {temperature}")
    require(whole("top_k", top_k) >= 0, f"top_k must not be negative, and is {top_k}")
    require(0 < top_p <= 1, f"top_p must be above 0 and at most 1, and is {top_p}")
    return Sampling(float(temperature), int(top_k), float(top_p)) if temperature else Sampling()
