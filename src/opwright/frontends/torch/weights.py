"""Follows parameters and buffers, so that they may be constants, or stay on another device, until they change.

PyTorch's version counter misses writes through `.data`, and batch norm's to its statistics. Copy-on-write does not. A
storage that is marked so, and has no second owner, loses the mark at the first write and is not copied. Memory that
PyTorch did not allocate, such as a mapped file, cannot be marked: there the counter is helped by a sample of its bytes.
"""

import ctypes
import weakref
from collections.abc import Callable, Iterable, Sequence
from itertools import compress, count
from operator import attrgetter
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

import opwright as ow
from opwright.frontends.torch import memory

_T = TypeVar("_T")
_SAMPLES = 16
#: Weights that have changed are constants again after this many calls without a change. Each time it takes more.
_FIRST_PATIENCE = 16
_PATIENCE_GROWTH = 4
_is_marked = torch._C._is_cow_tensor
_offset = torch.Tensor.storage_offset
_version = attrgetter("_version")
_clock = count(1)


class _Watch:
    """What is known of one storage."""

    #: The latest `written` of any storage.
    latest = 0

    def __init__(self, x: torch.Tensor) -> None:
        #: The clock's reading when a write was last noticed.
        self.written = 0
        #: Its views as our tensors, as of that write.
        self.copies: dict[object, ow.Tensor] = {}
        self._start(x)

    def _start(self, x: torch.Tensor) -> None:
        self.can_mark = _mark(x)
        #: A storage that NumPy has seen is no longer resizable, and NumPy's writes leave the mark.
        self.is_sampled = not (self.can_mark and x.untyped_storage().resizable())
        self._address = memory.storage_address(x)
        self._seen: dict[object, _Sample] = {}

    def is_unchanged(self, x: torch.Tensor) -> bool:
        if self._address != memory.storage_address(x) or (self.can_mark and not _is_marked(x)):
            return False
        if not self.is_sampled:
            return True
        view = (x.storage_offset(), x.is_inference())
        if view not in self._seen:
            self._seen[view] = _Sample([x])
        return self._seen[view].matches([x])

    def update(self, x: torch.Tensor) -> "_Watch":
        if not self.is_unchanged(x):
            self.written = _Watch.latest = next(_clock)
            self.copies = {}
            self._start(x)
            self.is_unchanged(x)
        return self


_watches: weakref.WeakKeyDictionary[torch.UntypedStorage, _Watch] = weakref.WeakKeyDictionary()


def forget_weights() -> None:
    """Drop every copy, so that even a write that went unnoticed takes effect."""
    _watches.clear()


def _mark(x: torch.Tensor) -> bool:
    try:
        torch._lazy_clone(x.detach())
    except RuntimeError:
        return False
    return bool(_is_marked(x))


class _Sample:
    """Reads the version counters of some tensors, and a few of their elements, with no Python for each."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._counted = [not x.is_inference() for x in tensors]
        addresses = np.concatenate([np.empty(0, np.int64), *(_spread_over(x) for x in tensors if x.is_cpu)])
        self._first = int(addresses.min()) if addresses.size else 0
        self._offsets = addresses - self._first
        self._span = ctypes.c_uint8 * (int(self._offsets.max(initial=0)) + 1)
        self._seen = self._read(tensors)

    def _read(self, tensors: Iterable[torch.Tensor]) -> object:
        versions = [*map(_version, compress(tensors, self._counted))]
        if not self._first:
            return versions
        return versions, np.ctypeslib.as_array(self._span.from_address(self._first)).take(self._offsets).tobytes()

    def matches(self, tensors: Iterable[torch.Tensor]) -> bool:
        """They must lie where they did."""
        return self._read(tensors) == self._seen


def _spread_over(x: torch.Tensor) -> NDArray[np.int64]:
    """The address of each byte of a few elements."""
    size = x.itemsize
    count = min(x.numel(), x.untyped_storage().nbytes() // size - x.storage_offset())
    elements = np.arange(0, count, count // _SAMPLES | 1, dtype=np.int64)
    addresses: NDArray[np.int64] = memory.address(x) + elements[:, None] * size + np.arange(size)
    return addresses.reshape(-1)


def _watch(x: torch.Tensor) -> _Watch:
    storage = x.untyped_storage()
    if storage not in _watches:
        _watches[storage] = _Watch(x)
    return _watches[storage].update(x)


def is_followed(x: torch.Tensor) -> bool:
    """Whether it is all of a weight that a graph has used, as a forward graph saves it for the backward one."""
    storage = x.untyped_storage()
    return storage in _watches and x.nbytes == storage.nbytes()


def resident(device: ow.Device, x: torch.Tensor, constant: bool = False) -> ow.Tensor:
    """As `memory.on`, but a copy is made only if `x` has changed since the last.

    All graphs get the same constant for one weight, so they share what is folded from it.
    """
    if memory.device_of(x.device) is device and not constant:
        return memory.shared(x)
    copies = _watch(x).copies
    key = (device, x.dtype, x.shape, x.stride(), x.storage_offset())
    if key not in copies:
        copies[key] = memory.on(device, x, constant)
    return copies[key]


class _Instance(Generic[_T]):
    """One set of weights. It is forgotten when the memory of any of them is freed."""

    def __init__(self, weights: Sequence[torch.Tensor], patience: int, forget: Callable[[Any], object]) -> None:
        self._references = [weakref.ref(x.untyped_storage(), forget) for x in weights]
        self.patience = patience
        self.calls = 0
        self.written = [_watch(x).written for x in weights]
        #: What was built with them as constants, and the positions of those.
        self.built: _T | None = None
        self.constant: list[int] = []
        #: For each weight, whether it is a constant whose storage is marked, and whether one that is sampled.
        self._marked: list[bool] = []
        self._sampled: list[bool] = []
        self._sample = _Sample([])
        self._checked = 0

    def freeze(self, weights: Sequence[torch.Tensor], build: Callable[[list[int]], _T]) -> None:
        """Those that have been written since the wait began, such as a cache, stay arguments."""
        watches = [_watch(x) for x in weights]
        self.constant = [at for at, watch in enumerate(watches) if watch.written == self.written[at]]
        constant = set(self.constant)
        self._marked = [at in constant and watch.can_mark for at, watch in enumerate(watches)]
        self._sampled = [at in constant and watch.is_sampled for at, watch in enumerate(watches)]
        self._sample = _Sample([*compress(weights, self._sampled)])
        self._checked = _Watch.latest
        if 2 * len(self.constant) > len(weights):
            self.built = build(self.constant)
        else:
            self.wait(weights)

    def wait(self, weights: Sequence[torch.Tensor]) -> None:
        self.built = None
        self.calls = 0
        self.patience = max(self.patience, _FIRST_PATIENCE)
        self.written = [_watch(x).written for x in weights]

    def is_current(self, weights: Sequence[torch.Tensor]) -> bool:
        """This runs on every call, so the usual case has no Python for each weight."""
        quiet = self._checked == _Watch.latest and all(map(_is_marked, compress(weights, self._marked)))
        if quiet and self._sample.matches(compress(weights, self._sampled)):
            return True
        current = all(_watch(weights[at]).written == self.written[at] for at in self.constant)
        self._checked = _Watch.latest
        return current


class Freezer(Generic[_T]):
    """Decides when a graph's weights are constants. Dynamo gives one graph to all modules that run the same code.

    The first set of weights is frozen at once. Any other, and one that has changed, must first stay as it is for some
    calls. So a loop that both trains and evaluates soon stops making plans.
    """

    def __init__(self) -> None:
        self._instances: dict[object, _Instance[_T]] = {}
        self._patience = 0

    def frozen(self, weights: Sequence[torch.Tensor], build: Callable[[list[int]], _T]) -> _T | None:
        """What `build` made of the positions of the constant weights, or None if they must all be arguments."""
        key = (*map(memory.storage_address, weights), *map(_offset, weights))
        instance = self._instances.get(key) or self._add(key, weights)
        if instance.built is not None and not instance.is_current(weights):
            instance.patience *= _PATIENCE_GROWTH
            instance.wait(weights)
        if instance.built is None:
            instance.calls += 1
            if instance.calls > instance.patience:
                instance.freeze(weights, build)
        return instance.built

    def _add(self, key: object, weights: Sequence[torch.Tensor]) -> _Instance[_T]:
        instances = self._instances
        instances[key] = instance = _Instance[_T](weights, self._patience, lambda _: instances.pop(key, None))
        self._patience = _FIRST_PATIENCE
        return instance
