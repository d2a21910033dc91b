"""The block tables of a step's sequences, on the host and on the device."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

import opwright as ow
from opwright import Device, Tensor
from opwright.models.llm.feeds import Members
from opwright.models.llm.holding import blocks_of

_LEAST_WIDTH = 8


def widths_up_to(context: int) -> list[int]:
    """Powers of two, and then the blocks of a whole context."""
    most = blocks_of(context)
    return [1 << power for power in range(most.bit_length()) if _LEAST_WIDTH <= 1 << power < most] + [most]


def blocks_needed(members: Members) -> int:
    """By the longest sequence. All of a prompt counts, so that its steps share their plans."""
    contexts = [part.context for part in members if part]
    held = (len(table) for context in contexts for table in context.holding.tables.values())
    return max(blocks_of(max(len(context.tokens) for context in contexts)), max(held, default=0))


class BlockTables:
    """[windows, sequences, blocks]. Few rows change from one step to the next, and with none nothing is sent."""

    def __init__(self, windows: Sequence[int | None], sequences: int, width: int, device: Device) -> None:
        self.array: NDArray[np.int32] = np.zeros((len(windows), sequences, width), np.int32)
        self._known: list[dict[int | None, list[int]]] = [{} for _ in range(sequences)]
        self._device = device
        self._uploaded: Tensor | None = None

    def updated(self, members: Members) -> Tensor:
        for number, part in enumerate(members):
            tables = part.context.holding.tables if part else {}
            if tables != self._known[number]:
                self._uploaded = None
                self._known[number] = {0: []}  # which equals no tables, should the rest be interrupted
                self.array[:, number] = 0
                for row, table in zip(self.array[:, number], tables.values()):
                    row[: len(table)] = table
                self._known[number] = {window: table.copy() for window, table in tables.items()}
        if self._uploaded is None:
            self._uploaded = ow.tensor(self.array, device=self._device)
        return self._uploaded
