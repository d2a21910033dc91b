"""Follows parameters and buffers, so that they may be constants, or stay on another device, until they change.

PyTorch's version counter misses writes through `.data`, and batch norm's to its statistics. Copy-on-write does not. A
storage that is marked so, and has no second owner, loses the mark at the first write and is not copied. Memory that
PyTorch did not allocate, such as a mapped file, cannot be marked: there the counter is helped by a sample of its bytes.
"""

import ctypes
import weakref
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any, Generic, TypeVar

import numpy as np
import torch

import opwright as ow
from opwright.frontends.torch import memory

_T = TypeVar("_T")
_SAMPLES = 32
#: Weights that have changed are constants again after this many calls without a change. Each time it takes more.
_FIRST_PATIENCE = 16
_PATIENCE_GROWTH = 4
_is_marked = torch._C._is_cow_tensor
_offset = torch.Tensor.storage_offset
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
        self.can_mark = _mark(x)
        self._address = memory.storage_address(x)
        self._seen: dict[int, object] = {}

    def is_unchanged(self, x: torch.Tensor) -> bool:
        if self.can_mark:
            return bool(_is_marked(x)) and self._address == memory.storage_address(x)
        now = _version_and_sample(x)
        return self._seen.setdefault(x.storage_offset(), now) == now

    def update(self, x: torch.Tensor) -> "_Watch":
        if not self.is_unchanged(x):
            self.written = _Watch.latest = next(_clock)
            self.copies = {}
            self.can_mark = _mark(x)
            self._address = memory.storage_address(x)
            self._seen = {}
            self.is_unchanged(x)
        return self


_watches: weakref.WeakKeyDictionary[torch.UntypedStorage, _Watch] = weakref.WeakKeyDictionary()


def _mark(x: torch.Tensor) -> bool:
    try:
        torch._lazy_clone(x.detach())
    except RuntimeError:
        return False
    return bool(_is_marked(x))


def _version_and_sample(x: torch.Tensor) -> object:
    version = 0 if x.is_inference() else x._version
    size = x.itemsize
    first = x.storage_offset()
    words = min(x.numel(), x.untyped_storage().nbytes() // size - first)
    if not x.is_cpu or not words:
        return version
    data = (ctypes.c_char * (words * size)).from_address(memory.storage_address(x) + first * size)
    return version, np.frombuffer(data, f"V{size}")[:: words // _SAMPLES | 1].tobytes()


def _watch(x: torch.Tensor) -> _Watch:
    storage = x.untyped_storage()
    if storage not in _watches:
        _watches[storage] = _Watch(x)
    return _watches[storage].update(x)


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
        self._unmarked: list[tuple[int, _Watch]] = []
        self._marked: list[int] = []
        self._checked = 0

    def freeze(self, weights: Sequence[torch.Tensor], build: Callable[[list[int]], _T]) -> None:
        """Those that have been written since the wait began, such as a cache, stay arguments."""
        watches = [_watch(x) for x in weights]
        self.constant = [at for at, watch in enumerate(watches) if watch.written == self.written[at]]
        self._marked = [at for at in self.constant if watches[at].can_mark]
        self._unmarked = [(at, watches[at]) for at in self.constant if not watches[at].can_mark]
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
        marked = weights if len(self._marked) == len(weights) else map(weights.__getitem__, self._marked)
        quiet = self._checked == _Watch.latest and all(map(_is_marked, marked))
        if quiet and all(watch.is_unchanged(weights[at]) for at, watch in self._unmarked):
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
        instances[key] = instance = _Instance(weights, self._patience, lambda _: instances.pop(key, None))
        self._patience = _FIRST_PATIENCE
        return instance
