"""Batches of texts of mixed lengths, with their tokens packed end to end."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

import opwright as ow
from opwright import Device, Tensor
from opwright.models.encoders.texts import Tokens
from opwright.models.formats.parameters import Array

#: Attention sees a batch padded to its longest text. A padded query costs as much as this many keys besides its text's.
_QUERY_KEYS = 32
#: A batch ends when the query-key pairs of its padding cost as much as starting another: its budget squared over this.
_PADDING_DIVISOR = 128


def batch_tokens(device: Device) -> int:
    """A CPU is fastest while a batch's activations stay in its cache. A GPU needs more to be full."""
    return 16384 if device.kind == "gpu" else 2048


def in_batches(run: Callable[..., Tensor], device: Device, most_tokens: int, texts: Sequence[Tokens]) -> Array:
    """A row for each text, in their order. `run` takes the tensors of a `Batch`.

    The host packs a batch while a GPU runs the one before.
    """
    groups = list(batches([len(text.ids) for text in texts], most_tokens))
    packed = (pack([texts[number] for number in group]) for group in groups)
    results = [run(*(ow.tensor(array, device=device) for array in arrays)) for arrays in packed]
    rows = np.empty((len(texts), results[0].shape[1]), np.float32)
    for group, result in zip(groups, results):
        rows[group] = result.numpy()
    return rows


def batches(lengths: Sequence[int], most_tokens: int) -> Iterator[list[int]]:
    """The numbers of the texts in each batch, from the longest text down. One that is past `most_tokens` goes alone."""
    batch: list[int] = []
    tokens = padding = 0
    for number in sorted(range(len(lengths)), key=lambda number: -lengths[number]):
        length = lengths[number]
        tokens += length
        padding += (lengths[batch[0]] - length) * (length + _QUERY_KEYS) if batch else 0
        if batch and (tokens > most_tokens or padding > most_tokens**2 // _PADDING_DIVISOR):
            yield batch
            batch = []
            tokens = length
            padding = 0
        batch.append(number)
    if batch:
        yield batch


def pack(texts: Sequence[Tokens]) -> tuple[Array, Array, Array]:
    """The arrays of a `Batch`."""
    lengths = np.array([len(text.ids) for text in texts], np.int32)
    is_token = np.arange(lengths.max()) < lengths[:, None]
    numbers, positions = np.nonzero(is_token)
    ids = np.fromiter(chain.from_iterable(text.ids for text in texts), np.int32, len(numbers))
    types = positions >= np.array([min(text.first_length, len(text.ids)) for text in texts])[numbers]
    tokens = np.empty((len(ids), 4), np.int32)
    tokens.T[:] = ids, types, positions, numbers * is_token.shape[1] + positions
    rows = np.full(is_token.shape, -1, np.int32)
    rows[is_token] = np.arange(len(ids))
    spans = np.array([(min(text.unpooled, len(text.ids) - 1), len(text.ids)) for text in texts], np.int32)
    return tokens, rows, spans


#: The sizes of those arrays that change from call to call, for `ow.compile`.
PACKED_SIZES = (("tokens", None), ("texts", "longest"), ("texts", None))


class Batch(NamedTuple):
    """Matmuls and norms take packed rows, [tokens, ...]. Attention and pooling take them as [texts, longest, ...]."""

    #: For each token: its id, its type, its position in its text, and its place in [texts * longest].
    tokens: Tensor
    #: The packed row at each place in [texts, longest], or -1 for padding.
    rows: Tensor
    #: For each text: the first position that is pooled, and its length.
    spans: Tensor

    @property
    def ids(self) -> Tensor:
        return self.tokens[:, 0]

    @property
    def types(self) -> Tensor:
        return self.tokens[:, 1]

    @property
    def positions(self) -> Tensor:
        return self.tokens[:, 2]

    @property
    def first_pooled(self) -> Tensor:
        return self.spans[:, 0]

    @property
    def lengths(self) -> Tensor:
        return self.spans[:, 1]

    def padded(self, x: Tensor) -> Tensor:
        """From [tokens, ...] to [texts, longest, ...], with zeros after each text."""
        return x[None] if self.rows.shape[0] == 1 else ow.gather(x, self.rows, mode="zero")

    def packed(self, x: Tensor) -> Tensor:
        """From [texts, longest, ...] to [tokens, ...]."""
        if self.rows.shape[0] == 1:
            return x[0]
        return ow.gather(x.reshape(-1, *x.shape[2:]), self.tokens[:, 3], mode="zero")

    def at(self, x: Tensor, positions: Tensor) -> Tensor:
        """From [tokens, ...] to [texts, ...]: the row at one position of each text."""
        return ow.gather(x, self.rows[:, 0] + positions, mode="zero")
