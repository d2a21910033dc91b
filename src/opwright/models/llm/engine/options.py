"""How a model serves its generations, and the defaults for what the caller leaves open."""

from bisect import bisect
from collections import Counter
from typing import Any, NamedTuple

from opwright import Device
from opwright.errors import ArgumentTypeError, require
from opwright.models.llm.cache import Cache
from opwright.models.llm.controls.request import whole
from opwright.models.llm.network import Network
from opwright.models.llm.state import BLOCK

_MOST_STREAMS = 1024
#: Of the memory that the weights leave, the share that concurrent sequences may take by default.
_CACHE_SHARE = 0.5


class Options(NamedTuple):
    """As `ow.models.load` takes them."""

    max_streams: int | None = None
    cache_tokens: int | None = None
    prefix_cache: bool = True
    speculate: bool = False

    def checked(self) -> "Options":
        for name in ("prefix_cache", "speculate"):
            if not isinstance(value := getattr(self, name), bool):
                raise ArgumentTypeError(f"{name} must be True or False, not {value!r:.80}")
        streams = _count("max_streams", self.max_streams, 1, _MOST_STREAMS)
        return self._replace(
            max_streams=streams, cache_tokens=_count("cache_tokens", self.cache_tokens, BLOCK, 1 << 30)
        )


class Habits(NamedTuple):
    """What suits a kind of device."""

    max_streams: int
    #: A step that mixes prompts with decodes cuts the prompts into pieces of this many tokens. It pads the decodes to
    #: as many rows, and the pieces to one of these counts, so that a few plans serve any mix.
    piece: int
    piece_counts: tuple[int, ...]
    #: The most rows that verify drafts. Beyond them a step takes much longer than for one.
    verified_rows: int
    #: The tokens of cache that `warm_up` allocates for each stream, by default.
    warm_tokens: int
    #: The widths of block tables that `warm_up` compiles for, beside that of a whole context.
    warm_widths: tuple[int, ...]
    #: A run of decode steps is so much longer for each stream, so that the host's work on a round stays a small part.
    stream_seconds: float
    #: Whether the device works on while the host does other things.
    overlaps: bool
    #: Whether a round can be collected while the next one runs.
    chains: bool = False

    @staticmethod
    def of(device: Device) -> "Habits":
        return _GPU._replace(chains=device.reads_early) if device.kind == "gpu" else _CPU


_GPU = Habits(
    64,
    64,
    (1, 2, 3, 5, 7, 11, 15),
    verified_rows=16,
    warm_tokens=4096,
    warm_widths=(8, 64),
    stream_seconds=1e-4,
    overlaps=True,
)
_CPU = Habits(
    16, 16, (1, 2, 3, 5, 7), verified_rows=8, warm_tokens=1024, warm_widths=(), stream_seconds=3.5e-3, overlaps=False
)


def affordable_tokens(network: Network, cache: Cache, streams: int) -> int:
    """The default budget of the cache."""
    weights: Counter[Device] = Counter()
    for weight in network.weights.values():
        weights[weight.device] += weight.nbytes
    room = {device: _CACHE_SHARE * (device.memory_bytes - weights[device]) for device in set(network.devices)}
    sharing = [device for device in {*weights, *room} if device.kind in ("cpu", "integrated")]  # the host's memory
    if caching := [device for device in sharing if device in room]:
        left = max(device.memory_bytes for device in sharing) - sum(weights[device] for device in sharing)
        room |= {device: min(room[device], _CACHE_SHARE * left / len(caching)) for device in caching}

    def is_too_large(tokens: int) -> bool:
        return any(cache.bytes_for(tokens, streams, device) > size for device, size in room.items())

    sizes = range(BLOCK, streams * network.architecture.context + BLOCK, BLOCK)
    return sizes[max(bisect(sizes, False, key=is_too_large) - 1, 0)]


def _count(name: str, value: Any, least: int, most: int) -> int | None:
    if value is None:
        return None
    require(least <= whole(name, value) <= most, f"{name} must be from {least} to {most:,}, and is {value}")
    return int(value)
