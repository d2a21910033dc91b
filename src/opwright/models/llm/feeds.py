"""Arranges a batch of sequences into a step's groups, and writes the integers that `Layout` describes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from opwright.models.llm.context import Context
from opwright.models.llm.plans import MOST_AHEAD, Insert
from opwright.models.llm.state import BLOCK, CHUNK, NOWHERE
from opwright.models.llm.step import SEQUENCE_FIELDS, Layout

Integers = NDArray[np.uint32]
#: The sequences and the tokens of each group.
Groups = tuple[tuple[int, int], ...]

#: A sequence's tokens are padded to one of these counts, so that a few plans serve every prompt.
BUCKETS = (1, 16, 32, *range(64, CHUNK + 1, 64))
#: What `_facts` gives for a sequence that only pads its group.
_PADDING = (0, 0, NOWHERE, NOWHERE, 0)


class Part(NamedTuple):
    """Some of a sequence's next tokens, which a step takes.

    Keys are cached before any are read, so a step may take several parts of a sequence that has no recurrent state.
    """

    context: Context
    tokens: int
    #: How many of the next tokens the step's other parts take before it.
    offset: int = 0


#: A step's sequences, group after group. None only pads its group.
Members = Sequence[Part | None]


def padded_batch(sequences: int) -> int:
    return 1 << (sequences - 1).bit_length()


def arranged(parts: Sequence[Part], groups: Groups | None = None) -> tuple[Groups, Members]:
    """By default each size of part has a group. Given two groups, the first takes the parts that decode."""
    by_size: dict[int, list[Part | None]] = {size: [] for _, size in groups or ()}
    for part in parts:
        if groups:
            size = 1 if part.tokens == 1 and not part.offset else groups[-1][1]
        else:
            size = next((size for size in BUCKETS if size >= part.tokens), part.tokens + -part.tokens % 64)
        by_size.setdefault(size, []).append(part)
    groups = groups or tuple((padded_batch(len(by_size[size])), size) for size in sorted(by_size))
    return groups, [each for count, size in groups for each in by_size[size] + [None] * (count - len(by_size[size]))]


def step_feed(
    layout: Layout, members: Members, tables: NDArray[np.int32], parts: Sequence[Part], randoms: Sequence[int]
) -> Integers:
    """The wanted rows and the random bits are in the order of `parts`, and so the step's output is."""
    facts = _facts(members)
    sizes = np.array([size for count, size in layout.groups for _ in range(count)])
    firsts = np.cumsum(sizes) - sizes
    owners = np.repeat(np.arange(len(members)), sizes)
    rows = _row_fields(layout, facts, tables, owners, np.arange(layout.rows) - firsts[owners])
    last_rows = {}
    for part, row, size in zip(members, firsts.tolist(), sizes.tolist()):
        if part:
            context, count, offset = part
            start = context.cached + offset
            rows[0, row : row + count] = context.tokens[start : start + count]
            last_rows[part] = row + count - 1
            if layout.has_sections and context.spans:
                rows[-3:, row : row + size] = context.section_positions(start, size)
    sequences = np.zeros((SEQUENCE_FIELDS, len(members)), np.uint32)
    sequences[:4] = facts[:4]
    sequences[0] = np.where(facts[1], facts[0] + sizes, 0)
    sequences[4, : len(parts)] = [last_rows[part] for part in parts]
    sequences[5, : len(randoms)] = randoms
    return np.concatenate([rows.ravel(), sequences.ravel()])


def decode_feeds(
    layout: Layout, members: Members, tables: NDArray[np.int32], tokens: Sequence[int], randoms: Integers
) -> Integers:
    """A feed for each step of a run, given its random bits. After the first, recurrent state is updated in place."""
    steps = len(randoms)
    facts = _facts(members)
    sequences = np.arange(layout.rows)
    feeds = np.zeros((MOST_AHEAD, layout.row_fields + SEQUENCE_FIELDS, layout.rows), np.uint32)
    rows, fields = np.split(feeds[:steps].transpose(1, 0, 2), [layout.row_fields])
    rows[:] = _row_fields(layout, facts, tables, sequences, np.arange(steps)[:, None])
    rows[0, 0, : len(tokens)] = tokens
    for number, part in enumerate(members) if layout.has_sections else ():
        if part and part.context.spans:
            rows[-3:, :, number] = part.context.section_positions(part.context.cached + part.offset, steps)
    fields[0] = (rows[1] + 1) * facts[1]
    fields[1:4] = facts[1:4, None]
    fields[2, 1:] = facts[3]
    fields[4] = sequences
    fields[5, :, : randoms.shape[1]] = randoms
    return feeds.reshape(MOST_AHEAD, -1)


def inserts(groups: Groups, members: Members) -> list[Insert]:
    """The parts of spans that lie in the step."""
    found = []
    row = 0
    for part, size in zip(members, (size for count, size in groups for _ in range(count))):
        for span in part.context.spans if part else ():
            assert part
            first = part.context.cached + part.offset
            start = max(span.start, first)
            stop = min(span.stop, first + part.tokens)
            if start < stop:
                found.append((row + start - first, span.embeddings[start - span.start : stop - span.start]))
        row += size
    return found


def _facts(members: Members) -> NDArray[np.int64]:
    """[5, members]: the first position, the real tokens, the slots to read and to write, and `is_long`."""

    def of(context: Context, tokens: int, offset: int) -> tuple[int, ...]:
        holding = context.holding
        return holding.length + offset, tokens, holding.current.slot, holding.next_slot, context.is_long

    return np.array([of(*part) if part else _PADDING for part in members], np.int64).T


def _row_fields(
    layout: Layout,
    facts: NDArray[np.int64],
    tables: NDArray[np.int32],
    owners: NDArray[np.intp],
    places: NDArray[np.intp],
) -> Integers:
    """[fields, rows...] but for the tokens, given each row's member and its place among that member's rows.

    Padding fills the rest of its sequence's block, so that attention finds no stale row there. The rest is dropped.
    """
    positions = facts[0, owners] + places
    fields = np.zeros((layout.row_fields, *positions.shape), np.uint32)
    fields[1] = positions
    entries, within = np.divmod(positions, BLOCK)
    blocks = tables[:, owners, np.minimum(entries, tables.shape[-1] - 1)]
    is_held = (blocks > 0) & (entries < tables.shape[-1])
    fields[2 : 2 + len(tables)] = np.where(is_held, blocks * BLOCK + within, NOWHERE)
    if layout.has_long:
        fields[2 + len(tables)] = facts[4, owners]
    if layout.has_sections:
        fields[-3:] = positions
    return fields
