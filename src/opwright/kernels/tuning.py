"""Measured thresholds and tile sizes. They choose between algorithms and size their work, for speed alone.

A value that differs by family of device is a `ByFamily`. One that a single family reads has CPU or GPU in its name.
Hardware limits are not here: they come from the device's `Capabilities`.
"""

from typing import Generic, NamedTuple, TypeVar

from opwright.ir import Capabilities

_T = TypeVar("_T")


class ByFamily(NamedTuple, Generic[_T]):
    cpu: _T
    gpu: _T

    def on(self, capabilities: Capabilities) -> _T:
        return self.cpu if capabilities.is_cpu else self.gpu


# Mixture of experts

#: Tokens for the average expert from which sorting them by expert, for a grouped GEMM, beats one GEMV each.
EXPERT_SORT_MIN_TOKENS = 4
#: The fewest and the most rows in a tile of the grouped GEMM.
EXPERT_TILE_ROWS = ByFamily(cpu=(4, 64), gpu=(32, 128))

# Scan

#: Elements in a block of a scan down columns, where each lane or thread has a column of its own.
SCAN_COLUMN_BLOCK = 64
#: Elements in a block of a scan along rows.
SCAN_CPU_ROW_BLOCK = 2048
