"""References and bounds for operators that sample an image at coordinates that come from data."""

from collections.abc import Callable, Iterator, Sequence
from itertools import product
from math import prod
from typing import Any

import numpy as np

from opwright.ops.definition import Array, float_limits

MOVED_TEXT = "each coordinate may be off by 8 eps of the magnitudes that it is computed from"


def _kernel(mode: str, d: Any, derived: bool) -> Any:
    """The weight of a tap that lies `d` before the point, or its derivative."""
    if mode == "bilinear":
        return np.where(d >= 0, -1.0, 1.0) if derived else 1 - abs(d)
    near, far = np.poly1d([1.25, -2.25, 0, 1]), np.poly1d([-0.75, 3.75, -6, 3])
    if derived:
        near, far = near.deriv(), far.deriv()
    return np.where(abs(d) < 1, near(abs(d)), far(abs(d))) * (np.sign(d) if derived else 1)


def reference_taps(
    coordinates: Sequence[Any], extents: Sequence[int], mode: str, padding: str, derived: int | None = None
) -> Iterator[tuple[Any, Any]]:
    """Each tap's flat position, or -1 for a zero, and its weight. `padding` is a mode of `np.pad`."""
    steps = {"nearest": [0], "bilinear": [0, 1], "bicubic": [-1, 0, 1, 2]}[mode]
    for tap in product(steps, repeat=len(extents)):
        flat, weight, outside = 0, np.ones(np.shape(coordinates[0])), np.False_
        for axis, (c, n, step) in enumerate(zip(coordinates, extents, tap)):
            k = (np.rint(c) if mode == "nearest" else np.floor(c)).astype(int) + step
            margin = int(np.abs(k).max(initial=0)) + 1
            place = np.pad(np.arange(1, n + 1), margin, padding)[k + margin] - 1  # type: ignore[call-overload]
            flat, outside = flat * n + place, outside | (place < 0)
            weight = weight * (derived is None if mode == "nearest" else _kernel(mode, c - k, axis == derived))
        yield np.where(outside, -1, flat), weight


def reference_terms(x: Array, taps: Iterator[tuple[Any, Any]]) -> Iterator[tuple[Any, Any]]:
    """What each tap reads of [batch, channels, ...] as [batch, channels, points], and its weight."""
    lines = np.pad(x.reshape(*x.shape[:2], prod(x.shape[2:])), [(0, 0), (0, 0), (0, 1)])
    return ((np.take_along_axis(lines, places[:, None], 2), weights[:, None]) for places, weights in taps)


def moved_slack(eps: float, result: Callable[[Sequence[float]], Any], rank: int, sizes: Any, roundings: Any) -> Any:
    """Roundings of terms whose magnitudes sum to `sizes`, and twice what moving the coordinates does to `result`.

    That takes each axis's relative shift. The result is unspecified if any of this is not finite.
    """
    limits = float_limits(eps)
    with np.errstate(all="ignore"):
        centre = result([0.0] * rank)
        changes = [abs(result(shifts) - centre) for shifts in product((-8 * eps, 8 * eps), repeat=rank)]
        bound = 2 * np.max(changes, 0) + roundings * (eps * sizes + float(limits.tiny))
        return np.where((sizes < limits.max / 4) & np.isfinite(bound), bound, np.inf)
