"""Chooses the size of a subgroup. Kernels are built for one size, so it must be the one that they get."""

from typing import NamedTuple

_INTEL, _APPLE = 0x8086, 0x106B


class Offer(NamedTuple):
    """What a driver says of its subgroups."""

    vendor: int
    default: int
    least: int
    most: int
    #: Compute shaders have shuffles, and can ask that every subgroup be full.
    is_usable: bool
    #: A pipeline may name any size from `least` to `most`.
    takes_requests: bool

    @property
    def size(self) -> int:
        """1 if kernels must do without them.

        The templates are laid out for warps of 32, which RDNA has beside its default of 64. Intel's registers hold a
        thread's accumulators only in subgroups of 16, which its cooperative matrices are made for.
        """
        if not self.is_usable:
            return 1
        if self.takes_requests:
            return min(max(16 if self.vendor == _INTEL else 32, self.least), self.most)
        # MoltenVK gives a range and takes no request. Metal varies the size on Intel's GPUs, but never on Apple's.
        return self.default if self.least == self.most or self.vendor == _APPLE else 1

    @property
    def requested(self) -> int:
        """What a pipeline asks for, or 0."""
        return self.size if self.is_usable and self.takes_requests and self.least != self.most else 0
