"""What a layer keeps from one step to the next. Each layer declares one of these, and the cache provides it."""

from typing import NamedTuple

#: Tokens in a block of the paged cache.
BLOCK = 64
#: The most tokens that a sequence adds in one step.
CHUNK = 512
#: A row or slot that is out of range: reading it gives zeros, and a write to it is dropped.
NOWHERE = 2**31 - 1


class Paged(NamedTuple):
    """Rows for each token, such as keys and values: for each of `dims`, a state of [heads, rows, dim].

    With a `window`, a sequence gives back the blocks that have slid out of it.
    """

    heads: int
    dims: tuple[int, ...]
    window: int | None = None


class Recurrent(NamedTuple):
    """Memory of a fixed size for each sequence: for each of `shapes`, a float32 state of [slots, *shape]."""

    shapes: tuple[tuple[int, ...], ...]


class Shared(NamedTuple):
    """The state of an earlier layer, which this one only reads."""

    layer: int


StateKind = Paged | Recurrent | Shared
