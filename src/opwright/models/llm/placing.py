"""Decides which device holds each weight of a language model."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

import numpy as np

import opwright as ow
from opwright import Device, Tensor
from opwright.errors import ArgumentTypeError, OutOfMemoryError, require
from opwright.models.llm.blocks.experts import is_expert
from opwright.models.llm.cache import state_bytes
from opwright.models.llm.checkpoint import Checkpoint
from opwright.models.llm.state import CHUNK

#: A device keeps room for the KV cache of this many tokens.
_CACHED_TOKENS = 4096
#: One thread copies from the page cache several times more slowly than a GPU takes the bytes.
_MOST_READERS = 8
#: Gives a named weight on a device.
Load = Callable[[str, Device], Tensor]


class Placement(NamedTuple):
    """What the caller asked for."""

    devices: tuple[Device, ...]
    #: Each device's share of the layers.
    split: tuple[float, ...]
    #: The layers, from the first, whose experts stay on the CPU. True is all.
    cpu_experts: int
    fallback: bool

    @staticmethod
    def checked(
        devices: Sequence[Device], split: Sequence[float] | None, cpu_experts: int, fallback: bool
    ) -> "Placement":
        require(0 < len(devices) == len(set(devices)), f"device must name different devices, not {list(devices)}")
        shares = [device.memory_bytes for device in devices] if split is None else split
        if not isinstance(shares, Sequence) or not all(isinstance(share, int | float) for share in shares):
            raise ArgumentTypeError(f"split must be a list of numbers, not {split!r}")
        valid = len(shares) == len(devices) and all(0 < share < np.inf for share in shares)
        require(valid, f"split is {split}, and must have a positive number for each of the {len(devices)} devices")
        if not isinstance(cpu_experts, int):
            raise ArgumentTypeError(f"cpu_experts must be True, False or a number of layers, not {cpu_experts!r}")
        require(cpu_experts >= 0, f"cpu_experts must not be negative, and is {cpu_experts}")
        return Placement(tuple(devices), tuple(shares), cpu_experts, fallback)


class _Unit(NamedTuple):
    """Weights that lie on one device, and the sizes of the buffers that running them needs there."""

    names: list[str]
    room: Sequence[int] = ()


class _Units(NamedTuple):
    layers: list[_Unit]
    #: Each layer's routed experts.
    experts: list[_Unit]
    #: The head, then any tables that only the input reads.
    ends: list[_Unit]
    #: The sizes of a step's buffers, which each device needs.
    activations: list[int]


def placed(
    checkpoint: Checkpoint, placement: Placement, load: Load, cache_itemsize: float
) -> tuple[dict[str, Tensor], list[str]]:
    """The weights, and why any are on the CPU that were not asked to be."""
    units = _units(checkpoint, cache_itemsize)
    has_experts = any(unit.names for unit in units.experts)
    require(has_experts or not placement.cpu_experts, f"cpu_experts is set, but {checkpoint.path} has no experts")
    on_cpu = len(units.layers) if placement.cpu_experts is True else placement.cpu_experts
    plan = _as_asked(units, placement, on_cpu)
    first = placement.devices[0]
    may_spread = placement.fallback and os.environ.get("OPWRIGHT_NO_FALLBACK", "") in ("", "0")
    may_spread &= any(device.name != "cpu" for device in placement.devices)
    sizes = {name: weight.nbytes for name, weight in checkpoint.weights.items()}
    as_stored = sum(sizes[name] for unit, device in plan if device is first for name in unit.names)
    if len(placement.devices) > 1 or (first.kind == "gpu" and as_stored < first.memory_bytes):
        with suppress(OutOfMemoryError):  # one at a time they need less memory, and may be spread
            return _side_by_side(plan, load, sizes, units.activations if may_spread else None), []
    if may_spread:
        return _Spread(placement.devices, load).filled(units, on_cpu)
    return {name: load(name, device) for unit, device in plan for name in unit.names}, []


def _units(checkpoint: Checkpoint, cache_itemsize: float) -> _Units:
    architecture = checkpoint.architecture
    tokens = min(architecture.context, _CACHED_TOKENS)
    layers = [_Unit([], state_bytes(layer.mixer.state, tokens, cache_itemsize)) for layer in architecture.layers]
    experts = [_Unit([]) for _ in layers]
    head, tables = _Unit([]), _Unit([])
    widest = architecture.width
    for name in checkpoint.weights:
        slot = checkpoint.slots[name]
        if name.startswith("layers."):
            (experts if is_expert(name) else layers)[int(name.split(".")[1])].names.append(name)
            widest = max(widest, int(np.prod(slot.shape[:-1]) * slot.used))
        else:
            (head if slot.used and (name != "embedding" or architecture.tied) else tables).names.append(name)
    head.names.sort(key=lambda name: name in ("embedding", "output"))  # a message names the last
    row = 4 * min(architecture.context, CHUNK)
    activations = [row * widest] * 3 + [row * architecture.width] * 6 + [4 * architecture.vocabulary] * 4
    return _Units(layers, experts, [unit for unit in (head, tables) if unit.names], activations)


def _as_asked(units: _Units, placement: Placement, on_cpu: int) -> list[tuple[_Unit, Device]]:
    """Each device takes a run of layers. The input is on the first, and the head on the last."""
    count = len(units.layers)
    edges = np.cumsum(placement.split) / sum(placement.split)
    homes = [placement.devices[np.searchsorted(edges, (layer + 0.5) / count)] for layer in range(count)]
    experts = [ow.device("cpu") if layer < on_cpu else home for layer, home in enumerate(homes)]
    return [*zip(units.layers, homes), *zip(units.experts, experts), *zip(units.ends, (homes[-1], homes[0]))]


def _placeholders(sizes: Sequence[int], device: Device) -> list[Tensor]:
    """A device does not say how much of its memory is free. So room is tried by allocating it while weights load."""
    return [ow.zeros(int(size) // 2, dtype="int16", device=device) for size in sizes]


def _side_by_side(
    plan: Sequence[tuple[_Unit, Device]], load: Load, sizes: dict[str, int], activations: Sequence[int] | None
) -> dict[str, Tensor]:
    """Load all the weights on several threads, the largest first. Given `activations`, make sure that there is room."""
    homes = {name: device for unit, device in plan for name in unit.names}
    names = sorted(homes, key=lambda name: -sizes[name])
    with ThreadPoolExecutor(min(_MOST_READERS, os.cpu_count() or 1)) as pool:
        weights = dict(zip(names, pool.map(lambda name: load(name, homes[name]), names)))
    for device in {device for unit, device in plan if unit.room} if activations else ():
        _placeholders([*(activations or ()), *(n for unit, home in plan if home is device for n in unit.room)], device)
    return {name: weights[name] for name in sizes}


class _Spread:
    """Fills the devices in turn, and leaves the rest on the CPU."""

    def __init__(self, devices: Sequence[Device], load: Load) -> None:
        self._devices = devices
        self._load = load
        self._cpu = ow.device("cpu")
        self._weights: dict[str, Tensor] = {}
        self._held: list[Tensor] = []
        #: Why the latest unit did not fit.
        self._cause = ""

    def filled(self, units: _Units, on_cpu: int) -> tuple[dict[str, Tensor], list[str]]:
        """What every token reads comes first: the layers without their experts, and the head."""
        usable = [device for device in self._devices if self._fits(_Unit([], units.activations), device)]
        reasons: list[str] = []
        homes: list[Device] = []
        left = usable
        for layer, unit in enumerate(units.layers):
            if not (home := self._put(unit, left)) and not reasons:
                reasons.append(f"layers {layer} to {len(units.layers) - 1} moved to cpu: {self._cause}")
            homes.append(home or self._cpu)
            left = left[left.index(home) :] if home else []
        head, *tables = units.ends
        if not self._put(head, usable[::-1]):
            reasons.append(f"{head.names[-1]} moved to cpu: {self._cause}")
        moved = 0
        for layer, (unit, home) in enumerate(zip(units.experts, homes)):
            moved += not self._put(unit, [self._cpu if layer < on_cpu else home])
        if moved:
            reasons.append(f"the experts of {moved} layers moved to cpu: {self._cause}")
        reasons += (f"{unit.names[0]} moved to cpu: {self._cause}" for unit in tables if not self._put(unit, usable))
        return self._weights, reasons

    def _put(self, unit: _Unit, candidates: Sequence[Device]) -> Device | None:
        """Load a unit on the first candidate with room for it, and return that. Failing all, it goes to the CPU."""
        home = next((device for device in candidates if self._fits(unit, device)), None)
        if home is None:
            self._weights |= {name: self._load(name, self._cpu) for name in unit.names}
        return home

    def _fits(self, unit: _Unit, device: Device) -> bool:
        """If it does not all fit, nothing is loaded."""
        try:
            spare = _placeholders(unit.room, device)
            self._weights |= {name: self._load(name, device) for name in unit.names}
        except OutOfMemoryError as error:
            self._cause = str(error).removeprefix("zeros: ")
            return False
        self._held += spare
        return True
