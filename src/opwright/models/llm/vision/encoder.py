"""Turns images into embeddings, and remembers the latest."""

import threading
import weakref
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

from opwright import Device
from opwright.errors import ArgumentError, require
from opwright.models.formats.parameters import Parameters
from opwright.models.llm.vision.families import Family
from opwright.models.llm.vision.files import TowerFiles, TowerSource
from opwright.models.llm.vision.pictures import Picture
from opwright.models.llm.vision.tower import Layout, Run, Tower

#: The latest images' embeddings are kept up to this size, for callers who send a whole conversation each time.
_KEPT_BYTES = 128 << 20


@dataclass(frozen=True, eq=False)
class Encoded:
    """An image is not encoded again while anyone holds this."""

    family: Family
    key: bytes
    layout: Layout
    runs: list[Run]

    @property
    def nbytes(self) -> int:
        return sum(run.embeddings.nbytes for run in self.runs)


class ImageEncoder:
    """It reads nothing until the first image comes. Threads take turns."""

    def __init__(self, source: TowerSource, device: Device, dtype: str, fallback: bool) -> None:
        self._source = source
        self._device = device
        self._dtype = dtype
        self._fallback = fallback
        self._lock = threading.Lock()
        self._files: TowerFiles | None = None
        self._tower: Tower[Any] | None = None
        self._alive = weakref.WeakValueDictionary[bytes, Encoded]()
        self._latest = OrderedDict[bytes, Encoded]()

    def files(self, name: str) -> TowerFiles:
        """`name` is the image that needs the tower."""
        with self._lock:
            self._files = self._files or self._source.open()
        if not self._files:
            raise ArgumentError(f"{name} is an image, but the model takes only 'text' parts: {self._source.lack}")
        return self._files

    def encode(self, picture: Picture, room: int) -> Encoded:
        """An image of more than `room` tokens is refused before the tower runs."""
        files = self.files(picture.name)
        with self._lock:
            encoded = self._alive.get(picture.key) or self._encode(files, picture, room)
            _require_room(picture, encoded.layout, room)
            self._alive[picture.key] = self._latest[picture.key] = encoded
            self._latest.move_to_end(picture.key)
            while sum(each.nbytes for each in self._latest.values()) > _KEPT_BYTES:
                self._latest.popitem(last=False)
        return encoded

    def _encode(self, files: TowerFiles, picture: Picture, room: int) -> Encoded:
        levels, shape = picture.decoded()
        if self._tower is None:
            weights = Parameters(files.path, "", self._device, self._dtype, stored=files.tensors)
            tower = files.family(files.settings, weights, self._fallback)
            weights.finish()
            self._tower = tower
        layout = self._tower.layout(*shape, low_detail=picture.detail == "low")
        _require_room(picture, layout, room)
        return Encoded(files.family, picture.key, layout, self._tower.embed(levels, layout))


def _require_room(picture: Picture, layout: Layout, room: int) -> None:
    require(layout.tokens <= room, f"{picture.name} takes {layout.tokens} tokens, and the context has room for {room}")
