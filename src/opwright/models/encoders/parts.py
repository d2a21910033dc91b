"""What an encoder is made of, whichever files it came from."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from opwright import Device
from opwright.models.encoders.modules import Head
from opwright.models.encoders.texts import Framing, Tokens
from opwright.models.formats.parameters import Array

#: From a query, documents, a prompt and the length limit to the tokens of each pair.
Pairing = Callable[[str, list[str], str, int], list[Tokens]]
#: From the tokens of any number of texts to a row for each.
Run = Callable[[Sequence[Tokens]], Array]


class Options(NamedTuple):
    """Those of `load`."""

    device: Device
    dtype: str
    quantize: str | None
    fallback: bool


class Network(Protocol):
    @property
    def width(self) -> int: ...

    @property
    def vocabulary(self) -> int: ...

    @property
    def trained_length(self) -> int:
        """The length limit if no file states another."""

    @property
    def most_length(self) -> int | None:
        """The most tokens that have a position, if there is such a limit."""

    @property
    def is_quantized(self) -> bool: ...

    def with_head(self, head: Head) -> Run: ...


@dataclass(frozen=True)
class Parts:
    network: Network
    head: Head
    framing: Framing
    max_length: int
    #: Set for a reranker.
    pairing: Pairing | None = None
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    #: Only so many of an embedding's first elements are given.
    kept_width: int | None = None
