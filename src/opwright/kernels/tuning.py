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

# Convolution and pooling

#: With fewer output channels in a group, or fewer terms in a sum, an implicit GEMM would mostly multiply padding.
CONV_GEMM_MIN_OUTPUTS = 4
CONV_GEMM_MIN_TERMS = 16
#: A direct convolution takes sums of up to this many terms even if there are too few results to fill the device.
CONV_DIRECT_SHORT_SUM = 256
#: A direct convolution with up to this many taps is fully unrolled, and loads each input once. A CPU never does so.
CONV_UNROLLED_TAPS = ByFamily(cpu=0, gpu=81)
#: An unrolled filter that is at least this many strides tall gains more from register tiling than it loses by having
#: no fused epilogue. A thread then computes `CONV_TILE_ROWS` rows of results.
CONV_TILED_MIN_HEIGHT = 4
CONV_TILE_ROWS = 4
#: Any other loop over a window is unrolled along an axis of up to this many taps, and to four times as many in all.
WINDOW_UNROLLED_TAPS = 8
#: A causal convolution with up to this many taps is unrolled.
CAUSAL_CONV_UNROLLED_TAPS = 16
#: The tokens and channels in one thread's tile of a causal convolution. A CPU's tile is a vector wide both ways.
CAUSAL_CONV_GPU_TILE = (4, 4)
#: Consecutive threads that take neighbouring channels, before the next ones move along the tokens.
CAUSAL_CONV_GPU_THREADS_ACROSS = 4

# Triangular solve

#: The most rows that one thread solves by substitution, and how many of them it holds in registers at a time.
TRSM_MAX_ROWS = 128
TRSM_REGISTER_ROWS = 8
#: With this many right-hand sides for each compute unit, a GPU is full even if each thread takes a vector of them.
TRSM_GPU_VECTOR_COLUMNS = 512

# Scatter

#: Among indices with up to this many pairs, comparing every pair finds duplicates faster than a sort does.
DUPLICATES_MAX_PAIRS = ByFamily(cpu=1 << 16, gpu=1 << 20)
#: So it does in lines of up to this many indices, however many lines there are.
DUPLICATES_SHORT_LINE = 64
#: A table with an entry for every position may take one part in this many of the largest allocation.
DUPLICATES_GPU_TABLE_SHARE = 64
#: Vectors of a wide row that one thread of a scatter-add sums. On a GPU, several hide the latency of its index loads.
SCATTER_ADD_VECTORS = ByFamily(cpu=1, gpu=4)

# Sorting and top-k

#: What one compute unit does in about the time of a few launches: keys sorted in blocks, and binary searches of a run.
SORT_GPU_KEYS_PER_UNIT = 1 << 12
SORT_GPU_SEARCHES_PER_UNIT = 1 << 13
#: With fewer keys than this, a launch of its own computes them, so that all small sorts share their compiled kernels.
SORT_GPU_MIN_FUSED_KEYS = 1 << 16
#: Up to this k, a selection sort, which reads the row once for each result, beats a merge sort.
TOP_K_CPU_MAX_SELECTED = 32
#: A row is filtered by buckets before it is sorted if it is this many times longer than k, and at least this long.
TOP_K_FILTER_MIN_RATIO = 16
TOP_K_FILTER_MIN_LENGTH = 256
#: `sample` shortlists at least this many tokens, so that every `top_k` up to it runs the same kernels.
SAMPLE_MIN_SHORTLIST = 64

# Reductions down columns

#: Rows that one thread reduces in one launch. On a CPU each is a stream that the prefetcher must follow.
COLUMN_SPLIT_ROWS = 16
#: The same from `COLUMN_LARGE_SIZE` elements on, which fill a GPU even with fewer threads, and so in fewer launches.
COLUMN_SPLIT_ROWS_LARGE = ByFamily(cpu=16, gpu=64)
COLUMN_LARGE_SIZE = 1 << 22
#: Fewer columns do not fill a CPU's shortest vector. Reducing each as a strided row is faster.
COLUMN_MIN_COLUMNS = ByFamily(cpu=4, gpu=1)

# Tiling a tensor, and its gradient

#: A last axis with fewer elements does not fill a vector, so it is repeated by a modulo and not by a broadcast.
TILE_MIN_BROADCAST_WIDTH = 16
#: One thread adds up at most this many tiles. More are first summed along an axis by a parallel reduction.
TILE_MAX_SERIAL_SUM = 16
