"""Hopper's tensor memory accelerator (TMA), and what a pipeline of producer and consumer warps synchronises with.

They need `Capabilities.wgmma`. An index counts words of the shared array that the kernel's wgmmas read. An mbarrier
takes two words of it, and a tile has the layout that `wgmma.py` describes.
"""

from collections.abc import Sequence
from typing import NamedTuple

from opwright.ir import builder
from opwright.ir.arithmetic import cast, value_of
from opwright.ir.arrays import Array
from opwright.ir.nodes import Int, Kernel, Value, walk
from opwright.ir.types import i32

MAX_AXES = 5
#: The address of a tensor, and each of its strides but the innermost, is a multiple of this many bytes.
ALIGNMENT = 16


class PixelBox(NamedTuple):
    """For the im2col mode. Each field has a number for each axis between the first (channels) and the last (images).

    A box's rows are then pixels. They step along the second axis, from `lower` to below its extent plus `upper`, and
    carry into the next axis in the same way. Each is read at an offset, which comes after the copy's corner.
    """

    lower: tuple[int, ...]
    upper: tuple[int, ...]
    steps: tuple[int, ...]


class TensorMap(NamedTuple):
    """A strided view of a buffer, whose innermost axis comes first. Sizes are constants or the kernel's arguments.

    One copy moves a box of 128 bytes along the first axis by `rows` along the second. Whatever part of the box lies
    outside the extents, on either side, is loaded as zeros and is not stored.
    """

    array: Array
    extents: tuple[Int, ...]
    #: In elements, of each axis but the first.
    strides: tuple[Int, ...]
    rows: int
    pixels: PixelBox | None = None
    #: If above 1, the box has only this many rows along the second axis, and the rest along the third.
    folded: int = 1


def tensor_maps(kernel: Kernel) -> list[TensorMap]:
    """Those that the kernel uses. A launch passes them in this order, after the scalars."""
    maps = (value.attr[1] for value in walk(kernel.body) if value.op in ("tma_load", "tma_store"))
    return list({id(each): each for each in maps}.values())


def _integers(*numbers: Int) -> tuple[Value, ...]:
    return tuple(cast(value_of(number), i32) for number in numbers)


def load(tensor: TensorMap, corner: Sequence[Int], index: Int, mbarrier: Int) -> None:
    """Start to copy a box into shared memory. Its bytes count on the mbarrier."""
    builder.append("tma_load", args=_integers(index, mbarrier, *corner), attr=(tensor.array, tensor))


def store(tensor: TensorMap, corner: Sequence[Int], index: Int) -> None:
    """Start to copy a box out of shared memory. Those who wrote it must have called `fence` and passed a barrier."""
    builder.append("tma_store", args=_integers(index, *corner), attr=(tensor.array, tensor))


def wait_stores(pending: int) -> None:
    """Wait until at most `pending` of this thread's stores are still reading shared memory."""
    builder.append("tma_wait", attr=pending)


def fence() -> None:
    """Order this thread's plain accesses to shared memory before later ones by TMA or wgmma."""
    builder.append("tma_fence")


def init_mbarrier(mbarrier: Int, arrivals: int) -> None:
    """A phase ends once it has had this many arrivals, and all the bytes that they announced."""
    builder.append("mbarrier_init", args=_integers(mbarrier, arrivals))


def arrive(mbarrier: Int) -> None:
    builder.append("mbarrier_arrive", args=_integers(mbarrier))


def arrive_expecting(mbarrier: Int, nbytes: int) -> None:
    builder.append("mbarrier_expect", args=_integers(mbarrier, nbytes))


def arrive_after_copies(mbarrier: Int) -> None:
    """Arrive once this thread's `cp.async` copies so far have landed. It does not wait for them."""
    builder.append("mbarrier_copies", args=_integers(mbarrier))


def wait(mbarrier: Int, parity: Int) -> None:
    """Wait for the end of a phase of this parity. At the start, the phase before the first counts as ended."""
    builder.append("mbarrier_wait", args=_integers(mbarrier, parity))


def warp_barrier() -> None:
    builder.append("sync_warp")


def warpgroup_barrier() -> None:
    builder.append("sync_warpgroup")


def warp_uniform(x: Value) -> Value:
    """An integer that all the warp's threads have. Told so, the compiler keeps it in a uniform register."""
    return builder.narrow(builder.append("sync_uniform", i32, 1, (x,)), x.low, x.high, x.multiple)


def set_registers(count: int, more: bool) -> None:
    """`setmaxnreg`: a whole warpgroup gives up registers, or takes those that another gave up."""
    builder.append("sync_registers", attr=(count, more))
