"""What a run is asked for, and the rows that it gives."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

from opwright.errors import Error

OURS = "opwright"
#: The peers that run operators.
PEERS = ("ggml", "numpy", "onnxruntime", "torch")


@dataclass(frozen=True)
class Settings:
    rounds: int = 5
    #: How long a batch of calls takes. None is long enough for a steady clock rate.
    batch_seconds: float | None = None
    #: None is one for each usable core.
    threads: int | None = None
    ceilings: bool = True
    peers: bool = True
    #: If any are named, no other peer runs operators.
    only: tuple[str, ...] = ()
    torch_compile: bool = False
    libggml: Path | None = None
    #: None looks on PATH.
    llama_bench: Path | None = None
    #: Where the files of named shapes are kept. None is a temporary folder.
    folder: Path | None = None
    depths: tuple[int, ...] = (0,)
    profile: bool = False
    prefill_tokens: int = 512
    decode_tokens: int = 128
    #: For each, a model also decodes so many streams at once.
    streams: tuple[int, ...] = ()


class WrongResult(Exception):
    """A result failed the check that comes before timing."""


@dataclass
class KernelSum:
    """All the launches of one kind in a step."""

    template: str
    operators: tuple[str, ...]
    launches: int = 0
    seconds: float = 0.0
    bytes_moved: int = 0


@dataclass
class Row:
    """One piece of work, done by opwright and by each peer. The amounts and the times are those of one call."""

    name: str
    detail: str
    device: str
    #: The fewest bytes that it must move, or its FLOPs if it is compute-bound.
    bytes_moved: int = 0
    flops: int = 0
    tokens: int = 0
    #: The ceiling that limits it, and that ceiling's rate if it was measured.
    ceiling: str = ""
    ceiling_rate: float | None = None
    #: These three are keyed by contender. One that failed has no seconds.
    seconds: dict[str, list[float]] = field(default_factory=dict)
    relative_errors: dict[str, float] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    profile: list[KernelSum] = field(default_factory=list)
    #: In a sweep: its family, its number there, and the template of each kernel that opwright launches.
    family: str = ""
    number: int = 0
    kernels: list[str] = field(default_factory=list)

    def median(self, name: str) -> float:
        return median(self.seconds[name])

    def spread(self, name: str) -> float:
        """The slowest sample less the fastest, over the median."""
        return (max(self.seconds[name]) - min(self.seconds[name])) / self.median(name)

    def rate(self, name: str) -> float:
        """Operations a second, or else bytes a second."""
        return (self.flops or self.bytes_moved) / self.median(name)

    def share(self, name: str) -> float | None:
        return self.rate(name) / self.ceiling_rate if self.ceiling_rate else None

    def ratio(self, name: str) -> float | None:
        """How many times as fast as this peer opwright is."""
        return self.median(name) / self.median(OURS) if name != OURS and OURS in self.seconds else None

    def fastest_peer(self) -> str | None:
        return min((name for name in self.seconds if name != OURS), key=self.median, default=None)

    def lowest_ratio(self) -> float | None:
        peer = self.fastest_peer()
        return self.ratio(peer) if peer else None

    @contextmanager
    def guard(self, name: str) -> Iterator[None]:
        """Record a contender's failure, so that the others still get their figures."""
        try:
            yield
        except Exception as error:  # a peer can raise anything
            kind = "" if isinstance(error, Error | WrongResult) else f"{type(error).__name__}: "
            self.failures[name] = (kind + " ".join(str(error).split()))[:600]
            self.seconds.pop(name, None)

    def to_json(self) -> dict[str, Any]:
        fields = asdict(self)
        figures = (self.median, self.spread, self.rate, self.share, self.ratio)
        fields["timings"] = {
            name: {**{figure.__name__: figure(name) for figure in figures}, "seconds": seconds}
            for name, seconds in fields.pop("seconds").items()
        }
        return fields


@dataclass(frozen=True)
class Summary:
    """How many times as fast as one peer opwright is, over the rows that both ran on one device."""

    device: str
    peer: str
    rows: int
    geometric_mean: float
    lowest: float
    lowest_row: str


def summarized(rows: Iterable[Row]) -> list[Summary]:
    ratios: dict[tuple[str, str], list[tuple[float, str]]] = {}
    for row in rows:
        for peer in row.seconds:
            if ratio := row.ratio(peer):
                ratios.setdefault((row.device, peer), []).append((ratio, f"{row.name}: {row.detail}"))
    return [
        Summary(*key, len(found), geometric_mean(x for x, _ in found), *min(found)) for key, found in ratios.items()
    ]
