"""The cache's states in any of its dtypes: making them, and moving their rows.

A q8_0 state has no views, so its rows move as floats, and are quantised again where they land. That loses nothing:
each block's largest code is 127, so the same scale and codes come back.
"""

from collections.abc import Sequence

import opwright as ow
from opwright import Device, State, Tensor
from opwright.errors import require
from opwright.models.formats.encodings import ENCODINGS, FLOATS
from opwright.models.llm.state import Paged, StateKind

CACHE_DTYPES = (*FLOATS, "q8_0")
#: Quantised rows move this many at a time, so that their floats take little room.
_PIECE = 8192


def check_cache_dtype(kinds: Sequence[StateKind], dtype: str) -> None:
    """Raise unless the rows of all paged states can be stored in this dtype."""
    require(dtype in CACHE_DTYPES, f"cache_dtype is {dtype!r}, and must be None or one of {', '.join(CACHE_DTYPES)}")
    block = ENCODINGS[dtype].block_size
    for dim in (dim for kind in kinds if isinstance(kind, Paged) for dim in kind.dims):
        needs = f"cache_dtype is {dtype!r}, which needs a head size that is a multiple of {block}"
        require(dim % block == 0, f"{needs}, and this model's is {dim}: use 'float16'")


def element_bytes(dtype: str) -> float:
    """With its share of a block's scale. A GPU also pads each quantised row to a multiple of 16 bytes."""
    return ENCODINGS[dtype].block_bytes / ENCODINGS[dtype].block_size


def is_quantized(x: State | Tensor) -> bool:
    return x.dtype.name not in FLOATS


def new_state(shape: tuple[int, ...], dtype: str, device: Device) -> State:
    """Of zeros."""
    if dtype in FLOATS:
        return State(ow.broadcast_to(ow.tensor(0, dtype, device), shape))
    return State(ow.quantize(ow.broadcast_to(ow.tensor(0, "float32", device), shape), dtype))


def keep_rows(new: State, old: State, count: int, axis: int) -> None:
    """Copy the first `count` along an axis."""
    if not is_quantized(old):
        places = ow.arange(count, dtype="int32", device=new.device)
        ow.write_rows(new, old.value[(*[slice(None)] * axis, slice(count))], places, axis=axis, mode="drop")
        return
    for start in range(0, count, _PIECE):
        places = ow.arange(start, min(start + _PIECE, count), dtype="int32", device=new.device)
        ow.write_rows(new, ow.gather(old.value, places, axis=axis, mode="zero"), places, axis=axis, mode="drop")


def copy_rows(state: State, sources: Tensor, places: Tensor) -> None:
    """Within a paged state. All rows are read before any is written, and a place that is out of range is dropped."""
    ow.write_rows(state, ow.gather(state.value, sources, axis=1, mode="zero"), places, axis=1, mode="drop")
