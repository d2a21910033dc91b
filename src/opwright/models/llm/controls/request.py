"""What a generation is asked for. Every argument is checked here, before any work is done."""

import json
import math
import operator
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

import numpy as np

from opwright.errors import ArgumentError, ArgumentTypeError, OutOfRangeError, require
from opwright.models.llm.controls.schemas import is_mistaken
from opwright.models.llm.controls.tools import Toolbox
from opwright.models.tokenizers.chat import as_json

#: The most alternatives that `logprobs` can ask for.
MOST_LOGPROBS = 1024


class Sampling(NamedTuple):
    """How a sequence's tokens are chosen. The defaults take the likeliest."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = MappingProxyType({})
    logprobs: int | None = None

    @property
    def penalises(self) -> bool:
        return (self.repetition_penalty, self.presence_penalty, self.frequency_penalty) != (1, 0, 0)


class Shape(NamedTuple):
    """What the text of an answer must be like: the name of the argument that says so, and its value."""

    name: Literal["json_schema", "regex", "grammar"]
    value: Any

    def __str__(self) -> str:
        return f"{self.name} {self.value!r:.80}"


class Request(NamedTuple):
    max_tokens: int
    sampling: Sampling
    seed: int | None
    ignore_eos: bool
    stops: tuple[str, ...]
    shape: Shape | None
    toolbox: Toolbox

    @property
    def is_constrained(self) -> bool:
        return self.shape is not None or self.toolbox.required

    @staticmethod
    def checked(
        vocabulary: int,
        max_tokens: int,
        ignore_eos: bool = False,
        /,
        *,
        seed: int | None = None,
        stop: Any = None,
        json_schema: Any = None,
        regex: Any = None,
        grammar: Any = None,
        tools: Any = None,
        tool_choice: Any = None,
        **sampling: Any,
    ) -> "Request":
        """The arguments are those of `generate`. `vocabulary` is the number of tokens."""
        for name in sampling.keys() - Sampling._fields:
            raise ArgumentTypeError(f"there is no argument {name!r}")
        request = Request(
            _count("max_tokens", max_tokens),
            _sampling(Sampling(**sampling), vocabulary),
            None if seed is None else _count("seed", seed),
            ignore_eos,
            _stops(stop),
            _shape(Shape("json_schema", json_schema), Shape("regex", regex), Shape("grammar", grammar)),
            Toolbox.checked(tools, tool_choice),
        )
        require(
            not (ignore_eos and request.is_constrained),
            f"ignore_eos cannot go with {request.shape or 'a required call'}, which says where the answer ends",
        )
        return request


def whole(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise ArgumentTypeError(f"{name} must be an integer, not {value!r:.80}") from None


def _count(name: str, value: Any) -> int:
    require(whole(name, value) >= 0, f"{name} must not be negative, and is {value}")
    return int(value)


def _real(name: str, value: Any) -> float:
    if not isinstance(value, int | float | np.integer | np.floating):
        raise ArgumentTypeError(f"{name} must be a number, not {value!r:.80}")
    try:
        return float(value)
    except OverflowError:
        return math.inf if value > 0 else -math.inf


def _sampling(given: Sampling, vocabulary: int) -> Sampling:
    def number(name: str, low: float, high: float, wanted: str) -> float:
        value = _real(name, getattr(given, name))
        require(low <= value <= high, f"{name} must be {wanted}, and is {getattr(given, name)!s:.80}")
        return value

    asked = (0 if given.logprobs else None) if isinstance(given.logprobs, bool) else given.logprobs
    logprobs = None if asked is None else _count("logprobs", asked)
    most = min(MOST_LOGPROBS, vocabulary)
    require(logprobs is None or logprobs <= most, f"logprobs must be at most {most}, and is {logprobs}")
    return Sampling(
        number("temperature", 0, math.nextafter(math.inf, 0), "finite and not negative"),
        min(_count("top_k", given.top_k), vocabulary),
        number("top_p", math.ulp(0), 1, "above 0 and at most 1"),
        number("min_p", 0, 1, "from 0 to 1"),
        number("repetition_penalty", 1e-6, 1e6, "from 1e-6 to 1e6, where 1 changes nothing"),
        number("presence_penalty", -1e6, 1e6, "from -1e6 to 1e6"),
        number("frequency_penalty", -1e6, 1e6, "from -1e6 to 1e6"),
        _logit_bias(given.logit_bias, vocabulary),
        logprobs,
    )


def _logit_bias(given: Any, vocabulary: int) -> dict[int, float]:
    if given is not None and not isinstance(given, Mapping):
        raise ArgumentTypeError(f"logit_bias must be a dict from token ids to numbers, not {given!r:.80}")
    biases = {}
    for key, value in (given or {}).items():
        spelled = isinstance(key, str) and key.isdecimal() and len(key) < 20  # as in JSON, whose keys are strings
        token = int(key) if spelled else whole("a key of logit_bias", key)
        if not 0 <= token < vocabulary:
            raise OutOfRangeError(f"logit_bias has the token id {token}, outside the vocabulary of {vocabulary}")
        biases[token] = _real(f"logit_bias[{key!r}]", value)
        require(not math.isnan(biases[token]), f"logit_bias[{key!r}] must not be NaN")
    return biases


def _stops(given: Any) -> tuple[str, ...]:
    stops = () if given is None else (given,) if isinstance(given, str) else given
    if not isinstance(stops, list | tuple | set | frozenset) or not all(isinstance(stop, str) for stop in stops):
        raise ArgumentTypeError(f"stop must be a string or a list of strings, not {given!r:.80}")
    require(all(stops), f"stop must not have an empty string, and is {given!r:.80}")
    return tuple(stops)


def _shape(*options: Shape) -> Shape | None:
    given = [shape for shape in options if shape.value is not None]
    if not given:
        return None
    require(len(given) == 1, f"{' and '.join(shape.name for shape in given)} cannot be given together")
    shape = given[0]
    is_schema = shape.name == "json_schema"
    if not isinstance(shape.value, Mapping if is_schema else str):
        raise ArgumentTypeError(f"{shape.name} must be a {'dict' if is_schema else 'string'}, not {shape.value!r:.80}")
    if isinstance(shape.value, Mapping) and is_mistaken(shape.value):
        advice = "give the value of its 'schema'" if "schema" in shape.value else "it needs a keyword such as 'type'"
        raise ArgumentError(f"{shape} is not a JSON schema that limits anything: {advice}")
    text = as_json(shape.name, shape.value if isinstance(shape.value, str) else dict(shape.value))
    try:
        return Shape(shape.name, json.loads(text.encode(), parse_constant=int))  # a copy, with no NaN or infinity
    except ValueError as error:
        raise ArgumentError(f"{shape} has a number or a character that JSON cannot hold") from error
