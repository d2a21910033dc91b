"""What is being checked: opwright on a device, or someone else's function on the host."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from opwright.check.calls import Call, Result


class About(NamedTuple):
    name: str
    description: str
    driver: str


class Difference(NamedTuple):
    """Where another library, by its own documents, defines an operator otherwise."""

    text: str
    #: Given the reference's arguments, which elements it concerns. It may give one bool for them all.
    where: Callable[..., Any]


class Subject(ABC):
    #: It does not promise to keep subnormal float32 numbers.
    may_flush = False

    @abstractmethod
    def about(self) -> About: ...

    def prepare(self, calls: Sequence[Call]) -> None:
        """These calls come next, so whatever they need can be compiled together."""
        return

    def variants(self, call: Call, resized: bool = False) -> frozenset[str]:
        """The variants of templates that a call runs. Raises `Refused` or `Unsupported`."""
        return frozenset()

    def traffic(self, call: Call) -> int:
        """The bytes that a call's kernels move, as a measure of its cost."""
        return 0

    def differences(self, call: Call) -> Sequence[Difference]:
        return ()

    @abstractmethod
    def run(self, call: Call, thorough: bool) -> Iterator[list[Result]]:
        """The results of the call, each time that it is made. They must all be the same. Raises `Fault`."""

    @abstractmethod
    def call(self, call: Call) -> None:
        """Make the call once, in the plainest way, and let any error through."""
