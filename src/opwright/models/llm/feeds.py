"""Arranges a batch of sequences into a step's groups, and writes the integers that `Layout` describes."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from opwright.models.llm.cache import CHUNK
from opwright.models.llm.context import Context
from opwright.models.llm.plans import MOST_AHEAD, Insert
from opwright.models.llm.state import NOWHERE
from opwright.models.llm.step import SEQUENCE_FIELDS, Layout

Integers = NDArray[np.uint32]

#: A sequence's tokens are padded to one of these counts, so that a few plans serve every prompt.
_BUCKETS = (1, 16, 32, *range(64, CHUNK + 1, 64))


class Part(NamedTuple):
    """The next tokens of a sequence that a step takes."""

    context: Context
    tokens: int


class Member(NamedTuple):
    """A sequence in a step. One that only pads its group has no part."""

    part: Part | None
    #: Its first row, and its rows with their padding.
    row: int
    size: int


def padded_batch(sequences: int) -> int:
    return 1 << (sequences - 1).bit_length()


def arranged(parts: Sequence[Part]) -> tuple[tuple[tuple[int, int], ...], list[Member]]:
    """The groups, and their members in order."""
    by_size: dict[int, list[Part | None]] = {}
    for part in parts:
        size = next((size for size in _BUCKETS if size >= part.tokens), part.tokens + -part.tokens % 64)
        by_size.setdefault(size, []).append(part)
    members: list[Member] = []
    row = 0
    for size, group in sorted(by_size.items()):
        group += [None] * (padded_batch(len(group)) - len(group))
        members += (Member(part, row + size * number, size) for number, part in enumerate(group))
        row += size * len(group)
    return tuple((len(by_size[size]), size) for size in sorted(by_size)), members


def step_feed(layout: Layout, members: Sequence[Member], parts: Sequence[Part], randoms: Sequence[int]) -> Integers:
    """The wanted rows and the random bits are in the order of `parts`, and so the step's output is."""
    rows = np.zeros((layout.row_fields, layout.rows), np.uint32)
    for part, row, size in members:
        _write_rows(rows[:, row : row + size], layout, part)
    last_rows = {part.context: row + part.tokens - 1 for part, row, _ in members if part}
    padding = [0] * (len(members) - len(parts))
    sequences = list(chain.from_iterable(zip(*[_sequence_fields(part, size) for part, _, size in members])))
    sequences += [last_rows[part.context] for part in parts] + padding
    sequences += [*(randoms or [0] * len(parts)), *padding]
    return np.concatenate([rows.ravel(), np.array(sequences, np.uint32)])


def decode_feeds(layout: Layout, contexts: Sequence[Context], randoms: Sequence[Sequence[int]]) -> Integers:
    """A feed for each step of a run, given its random bits. After the first, recurrent state is updated in place."""
    steps = len(randoms)
    feeds = np.zeros((MOST_AHEAD, layout.row_fields + SEQUENCE_FIELDS, layout.rows), np.uint32)
    for number in range(layout.rows):
        part = Part(contexts[number], 1) if number < len(contexts) else None
        _write_rows(feeds[:steps, : layout.row_fields, number].T, layout, part)
        length, count, read_slot, write_slot = _sequence_fields(part, 1)
        feeds[:steps, layout.row_fields :, number] = [
            (length + step, count, write_slot if step else read_slot, write_slot, number, bits[number] if part else 0)
            for step, bits in enumerate(randoms)
        ]
    return feeds.reshape(MOST_AHEAD, -1)


def inserts(members: Sequence[Member]) -> list[Insert]:
    """The parts of spans that lie in the step."""
    found = []
    for part, row in ((member.part, member.row) for member in members if member.part):
        for span in part.context.spans:
            start = max(span.start, part.context.cached)
            stop = min(span.stop, part.context.cached + part.tokens)
            if start < stop:
                found.append(
                    (row + start - part.context.cached, span.embeddings[start - span.start : stop - span.start])
                )
    return found


def _write_rows(fields: Integers, layout: Layout, part: Part | None) -> None:
    """Fill [fields, rows], which is zeros."""
    if part is None:
        fields[2 : 2 + len(layout.windows)] = NOWHERE
        return
    context = part.context
    start = context.cached
    size = fields.shape[1]
    fields[0, : part.tokens] = context.tokens[start : start + part.tokens]
    fields[1] = np.arange(start, start + size)
    for number, window in enumerate(layout.windows, 2):
        fields[number] = context.cache_rows(window, size)
    if layout.has_long:
        fields[2 + len(layout.windows)] = context.is_long
    if layout.has_sections:
        fields[-3:] = context.section_positions(size)


def _sequence_fields(part: Part | None, size: int) -> tuple[int, int, int, int]:
    if part is None:
        return 0, 0, NOWHERE, NOWHERE
    holding = part.context.holding
    return holding.length + size, part.tokens, holding.current.slot, holding.next_slot
