"""One forward pass over a batch of sequences, as its layers see it.

Tokens are ragged: the rows of the residual stream are those of each group in turn. A group is several sequences that
are padded to one number of tokens, such as all those that decode, or one piece of a prompt.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np

import opwright as ow
from opwright import State, Tensor
from opwright.models.llm.state import BLOCK
from opwright.models.llm.storage import is_quantized

#: The integers of a sequence in a feed: those of `Group`, then the row that is wanted, and random bits.
SEQUENCE_FIELDS = 6


class Layout(NamedTuple):
    """The static part of a step. The rest is integers on the device: the feed, and a block table for each window.

    A feed has these for all rows, one after another: tokens, positions, a row of the cache for each window, then
    `is_long` and the three M-RoPE positions if the model has them. The integers of the sequences follow likewise.
    """

    #: The sequences and the tokens of each group.
    groups: tuple[tuple[int, int], ...]
    #: The sizes of window among the layers. None is full attention.
    windows: tuple[int | None, ...]
    has_long: bool = False
    has_sections: bool = False
    #: Whether the step is one image, whose tokens all see each other.
    bidirectional: bool = False

    @property
    def rows(self) -> int:
        return sum(sequences * tokens for sequences, tokens in self.groups)

    @property
    def row_fields(self) -> int:
        return 2 + len(self.windows) + self.has_long + 3 * self.has_sections

    @property
    def decodes(self) -> bool:
        return len(self.groups) == 1 and self.groups[0][1] == 1

    @property
    def narrowed(self) -> "Layout":
        """Of one token for each sequence."""
        return self._replace(groups=((sum(sequences for sequences, _ in self.groups), 1),), bidirectional=False)

    def split(self, feed: Tensor) -> tuple[Tensor, Tensor]:
        """A feed as [fields, rows] and [fields, sequences]."""
        edge = self.row_fields * self.rows
        return feed[:edge].reshape(self.row_fields, -1), feed[edge:].reshape(SEQUENCE_FIELDS, -1)


class Group(NamedTuple):
    """Each tensor has an element for each sequence."""

    rows: slice
    sequences: slice
    tokens: int
    #: The length that a sequence has after the step, with its padding.
    lengths: Tensor
    #: How many of its tokens are real. Padding comes after them.
    counts: Tensor
    #: Where its recurrent state lies before the step, and where it goes. Either may be out of range.
    read_slots: Tensor
    write_slots: Tensor

    def of(self, x: Tensor) -> Tensor:
        """The group's rows, as [sequences, tokens, ...]."""
        return x[self.rows].reshape(-1, self.tokens, *x.shape[1:])


class Step:
    def __init__(
        self, layout: Layout, feed: Tensor, tables: Tensor, dtype: str, narrows: bool, layer_input: Tensor | None
    ) -> None:
        """With `narrows`, the layer's output is only the last real row of each sequence."""
        rows, sequences = layout.split(feed)
        #: That of the activations.
        self.dtype = dtype
        self.positions = rows[1]
        self.groups = _groups(layout, sequences)
        #: See `Architecture.layer_inputs`.
        self.layer_input = layer_input
        self._layout = layout
        self._rows = rows
        self._tables = tables
        self._wanted = sequences[4] if narrows else None

    @property
    def is_long(self) -> Tensor:
        """For each row, whether its sequence takes LongRoPE's long factors."""
        return self._rows[2 + len(self._layout.windows)] != 0

    @property
    def section_positions(self) -> Tensor:
        """[3, rows]: time, height and width."""
        return self._rows[-3:]

    def narrowed(self, x: Tensor) -> Tensor:
        """In the step's dtype. A cast that changes nothing would still keep a norm out of the matmul that reads it."""
        return x if x.dtype == self.dtype else x.astype(self.dtype)

    def wanted(self, x: Tensor) -> Tensor:
        """The rows that anything after this layer's mixer needs."""
        return x if self._wanted is None else ow.gather(x, self._wanted, mode="zero")

    def write(self, states: Sequence[State], parts: Sequence[Tensor], window: int | None) -> list[Tensor]:
        """Put each of the [rows, heads, dim] in a paged state. Returns the states' values."""
        places = self._rows[2 + self._layout.windows.index(window)]
        return [
            ow.write_rows(state, part.transpose(1, 0, 2), places, axis=1, mode="drop")
            for state, part in zip(states, parts)
        ]

    def attend(self, q: Tensor, keys: Tensor, values: Tensor, window: int | None, **options: Any) -> Tensor:
        """Attention of [rows, heads, dim] over paged keys and values. `options` are those of `ow.attention`."""
        device = keys.device  # a shared state may lie on another one
        tables = self._tables[self._layout.windows.index(window)].to(device)
        parts = []
        for group in self.groups:
            table = tables[group.sequences]
            if self._layout.bidirectional:
                visible = self._within_an_image(group, window, table.shape[-1] * BLOCK)
            else:
                visible = {"causal": True, "window": window, "length": group.lengths}
            visible = {name: each.to(device) if isinstance(each, Tensor) else each for name, each in visible.items()}
            queries = group.of(q).to(device).transpose(0, 2, 1, 3)
            # In the accurate mode tensor cores would need a copy of a quantised cache, in bf16 parts.
            with ow.precision("fast") if is_quantized(keys) else nullcontext():
                mixed = ow.attention(queries, keys, values, block_table=table, block_size=BLOCK, **visible, **options)
            parts.append(mixed.transpose(0, 2, 1, 3).reshape(-1, q.shape[1], values.shape[-1]))
        return joined(parts).to(q.device)

    def _within_an_image(self, group: Group, window: int | None, capacity: int) -> dict[str, Any]:
        """A token sees the rest of the step's real tokens too. A window limits only how far back it sees."""
        start = group.lengths - group.tokens
        visible: dict[str, Any] = {"length": start + group.counts}
        if window:
            key = ow.arange(capacity, dtype="int32", device=start.device)
            visible["mask"] = key > self.positions.astype("int32")[:, None] - window
        return visible


def narrowed_inputs(
    layout: Layout, feed: Tensor, tables: Tensor, layer_inputs: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Those of `layout.narrowed`, for the wanted rows, once their keys and values are in the cache."""
    rows, sequences = layout.split(feed)
    wanted = sequences[4]
    sizes = [tokens for count, tokens in layout.groups for _ in range(count)]
    owners = ow.tensor(np.repeat(np.arange(len(sizes), dtype=np.int32), sizes), device=feed.device)
    rows = ow.gather(rows, wanted, axis=1, mode="zero")
    lengths = rows[1] + 1
    feed = ow.concatenate([rows.reshape(-1), lengths, sequences[1:].reshape(-1)])
    tables = ow.gather(tables, ow.gather(owners, wanted, mode="zero"), axis=1, mode="zero")
    if layer_inputs is not None:
        layer_inputs = ow.gather(layer_inputs, wanted.to(layer_inputs.device), mode="zero")
    return feed, tables, layer_inputs


def joined(parts: Sequence[Tensor]) -> Tensor:
    """The rows of all groups, given those of each."""
    return parts[0] if len(parts) == 1 else ow.concatenate(parts)


def _groups(layout: Layout, fields: Tensor) -> list[Group]:
    groups = []
    rows = members = slice(0, 0)
    for sequences, tokens in layout.groups:
        rows = slice(rows.stop, rows.stop + sequences * tokens)
        members = slice(members.stop, members.stop + sequences)
        groups.append(Group(rows, members, tokens, *(fields[number, members] for number in range(4))))
    return groups
