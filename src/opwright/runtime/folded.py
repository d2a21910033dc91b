"""Computes a plan's folded constants, or finds them where another plan already has.

A value is known by a digest of the launches and the constants that make it. So the plans of one function, which differ
in their inputs' shapes, hold one copy of each packed weight. It is freed with the last of them.
"""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from uuid import uuid4
from weakref import WeakValueDictionary

from opwright.backends.device import Device, Header, Region, Step
from opwright.compiler import arena
from opwright.compiler.constants import bytes_of
from opwright.kernels.core.formula import FOREIGN
from opwright.kernels.core.launch import Launch, Ref
from opwright.runtime.disk_cache import digest
from opwright.runtime.estimate import estimated_seconds
from opwright.runtime.kernel_cache import kernel_cache_of
from opwright.tensors.storage import Storage, allocator_of


class _Recipe(NamedTuple):
    digest: str
    #: The digest names these by their `id`, so they must live as long as it is used.
    constants: frozenset[Storage] = frozenset()


@dataclass(eq=False)
class Folded:
    storage: Storage
    recipe: _Recipe


_known: WeakValueDictionary[tuple[Device, str], Folded] = WeakValueDictionary()


def fold(device: Device, launches: Sequence[Launch], kept: Collection[Hashable]) -> dict[Hashable, Folded]:
    """The buffers `kept`, as these launches fill them."""
    recipes = _recipes(launches)
    found = {buffer: known for buffer in kept if (known := _known.get((device, recipes[buffer].digest)))}
    if missing := [buffer for buffer in kept if buffer not in found]:
        storage = {buffer: allocator_of(device).allocate(bytes_of(buffer)) for buffer in missing}
        _run(device, _needed_for(missing, launches), storage)
        for buffer in missing:
            found[buffer] = _known[device, recipes[buffer].digest] = Folded(storage[buffer], recipes[buffer])
    return found


def _recipes(launches: Sequence[Launch]) -> dict[Hashable, _Recipe]:
    recipes: dict[Hashable, _Recipe] = {}

    def recipe(buffer: Hashable) -> _Recipe:
        if isinstance(buffer, Storage):
            return _Recipe(f"constant {id(buffer)}", frozenset([buffer]))
        return recipes.get(buffer) or _Recipe(f"{bytes_of(buffer)} bytes")

    for launch in launches:
        refs = launch.arguments.refs
        parts = [recipe(ref.buffer) for ref in refs]
        # A user's formula may read globals that its key does not show, so what it makes is never shared.
        kernel = uuid4() if FOREIGN in launch.key else launch.key
        buffers = [(part.digest, ref.offset) for part, ref in zip(parts, refs)]
        name = digest(repr((kernel, launch.groups, launch.arguments.values, buffers)))
        constants = frozenset[Storage]().union(*(part.constants for part in parts))
        for at, (ref, array) in enumerate(zip(refs, launch.arguments.arrays)):
            if array.writable:
                recipes[ref.buffer] = _Recipe(f"{name} {at}", constants)
    return recipes


def _needed_for(buffers: Collection[Hashable], launches: Sequence[Launch]) -> list[Launch]:
    wanted = set(buffers)
    needed = []
    for launch in reversed(launches):
        arguments = launch.arguments
        if any(array.writable and ref.buffer in wanted for ref, array in zip(arguments.refs, arguments.arrays)):
            wanted.update(ref.buffer for ref in arguments.refs)
            needed.append(launch)
    return needed[::-1]


def _run(device: Device, launches: Sequence[Launch], results: dict[Hashable, Storage]) -> None:
    buffers = {ref.buffer for launch in launches for ref in launch.arguments.refs}
    sizes = {buffer: bytes_of(buffer) for buffer in buffers - results.keys() if not isinstance(buffer, Storage)}
    places, arena_sizes = arena.lay_out(launches, sizes, device.capabilities.max_allocation)
    arenas: dict[Hashable, Storage] = dict(enumerate(map(allocator_of(device).allocate, arena_sizes)))

    def region(ref: Ref) -> Region:
        if ref.buffer in places:
            number, start, _ = places[ref.buffer]
            return arenas[number].memory, start + ref.offset
        return (ref.buffer if isinstance(ref.buffer, Storage) else results[ref.buffer]).memory, ref.offset

    def step(launch: Launch, function: Any, header: Header) -> Step:
        buffers = tuple(map(region, launch.arguments.refs))
        seconds = estimated_seconds(device, launch, header, int)
        return Step(function, header, launch.groups, buffers, tuple(launch.arguments.values), True, seconds)

    cache = kernel_cache_of(device)
    steps = [step(launch, *loaded) for launch, loaded in zip(launches, cache.load(launches))]
    cache.record(steps, 0).run([])
