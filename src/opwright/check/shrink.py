"""Makes a failing call small, by cutting its tensors down while it still fails."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import TypeVar

from opwright.check.calls import Call, Operand

_T = TypeVar("_T")
#: Each attempt may compile a kernel.
_MOST_ATTEMPTS = 60
#: Axes that had one extent at first, as (operand, axis). They are cut together, since they probably must match.
_Group = list[tuple[int, int]]


def shrink(call: Call, finding: _T, fails: Callable[[Call], _T | None]) -> tuple[Call, _T]:
    groups = _groups(call)
    attempts = 0
    steps: list[Callable[[Call], Iterator[Call]]] = [_simpler]
    steps += [partial(_cuts, group=group) for group in groups]
    for step in steps:
        candidates = step(call)
        while attempts < _MOST_ATTEMPTS and (candidate := next(candidates, None)):
            attempts += 1
            if (found := fails(candidate)) is not None:
                call = candidate
                finding = found
                candidates = step(candidate)
    return call, finding


def _groups(call: Call) -> list[_Group]:
    by_extent: dict[int, _Group] = defaultdict(list)
    for number, operand in enumerate(call.operands):
        for axis, extent in enumerate(operand.data.shape):
            by_extent[extent].append((number, axis))
    blocks = {operand.data.shape[-1] for operand in call.operands if operand.quantized}
    return [by_extent[extent] for extent in sorted(by_extent, reverse=True) if extent > 1 and extent not in blocks]


def _simpler(call: Call) -> Iterator[Call]:
    if call.fused:
        yield replace(call, fused=False)
    if any(operand.layout != "contiguous" for operand in call.operands):
        yield call.changed(lambda operand: replace(operand, layout="contiguous", stored=operand.elements.copy()))


def _cuts(call: Call, group: _Group) -> Iterator[Call]:
    number, axis = group[0]
    extent = call.operands[number].data.shape[axis]
    half = -(-extent // 2)
    most = extent - max(1, extent // 4)
    for start, stop in dict.fromkeys([(0, half), (extent - half, extent), (0, most), (extent - most, extent)]):
        if 0 < stop - start < extent:
            yield _cut(call, group, start, stop)


def _cut(call: Call, group: _Group, start: int, stop: int) -> Call:
    numbers = iter(range(len(call.operands)))

    def cut(operand: Operand) -> Operand:
        number = next(numbers)
        shape = operand.data.shape
        inside = [(number, axis) in group for axis in range(len(shape))]
        stored = operand.elements[(*(slice(start, stop) if one else slice(None) for one in inside), ...)]
        shape = tuple(stop - start if one else extent for one, extent in zip(inside, shape))
        return replace(operand, data=replace(operand.data, shape=shape), stored=stored.copy())

    return call.changed(cut)
