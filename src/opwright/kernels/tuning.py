"""Measured thresholds and tile sizes. They choose between algorithms and size their work, for speed alone.

A value that differs by family of device is a `ByFamily`. One that a single family reads has CPU or GPU in its name, or
the kind of GPU kernel that reads it: WGMMA (Hopper), MMA (other tensor cores) or SIMT (no tensor cores).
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


# All kernels

#: From this many elements on, it pays to compile the inner extents in as constants.
FIXED_SIZES_MIN_ELEMENTS = 1 << 18
#: The fewest elements in a task of the CPU's thread pool. Fewer would cost more to schedule than to compute.
CPU_TASK_ELEMENTS = 1 << 14
#: Large work is divided into about this many tasks for each core.
CPU_TASKS_PER_CORE = 16
#: Threads in a workgroup of an elementwise kernel, and of the K-quants' encoder.
MAP_GPU_GROUP_SIZE = 256
QUANTIZE_GPU_GROUP_SIZE = 128
#: An elementwise kernel of up to this many workgroups for each SM may share a launch with its neighbours.
MAP_GPU_MERGED_GROUPS = 16
#: The least width of a strip of the GPU's transposing kernel, in threads and in bytes written.
TRANSPOSE_GPU_STRIP_THREADS = 4
TRANSPOSE_GPU_STRIP_BYTES = 32
#: The prefetch distance for stores, and for `Source.consecutive`. A CPU must read a cache line before it writes to it,
#: and prefetching makes a large fill a third quicker.
CPU_PREFETCH_BYTES = 2048
#: The prefetch distance for long reads, in bytes. A CPU's hardware prefetcher stops at the end of each page.
CPU_STREAM_PREFETCH_BYTES = 4096

# Matmul on a GPU

#: Up to this M, one quantised GEMV for each row of `x` beats any GEMM tile, though each reads all the weights.
QMATVEC_GPU_MAX_M = 8
#: Up to this M or N, a dense matmul runs as dot products.
GEMV_GPU_MAX_M = 4
#: One full workgroup on each SM quantises the activations the fewest times. It was the fastest on an H200.
QMATVEC_GPU_GROUP_SIZE = 1024
#: Units of weights that a thread prefetches for its next iteration. It takes twice as many if codes are under 4 bits.
QMATVEC_GPU_UNITS_IN_FLIGHT = 2
#: The factor by which K may grow when it is rounded up to a multiple of the lane group.
QMATVEC_GPU_MAX_PADDING = 1.15
#: Grouped order: workgroups go down this many tiles of M before they move along N. Those that run together then share
#: their operands in the L2 cache.
GEMM_GROUP_M = 16
#: Threads in a workgroup of the SIMT GEMM.
GEMM_SIMT_GROUP_SIZE = 256
#: (M, N, K, warps along M, warps along N) of the MMA GEMM, and its speed on a full H200 relative to the best. Those
#: with K = 32 are for 48 KiB of shared memory.
GEMM_MMA_SPEEDS = {
    (256, 64, 128, 4, 2): 1.0,
    (128, 128, 64, 2, 2): 0.9,
    (128, 128, 32, 2, 2): 0.8,
    (128, 64, 64, 2, 2): 0.72,
    (128, 64, 32, 2, 2): 0.6,
    (64, 64, 64, 2, 2): 0.45,
    (32, 64, 32, 1, 4): 0.25,
}
#: (M, N, K, stages, warpgroups, batches) of the wgmma GEMM, and the nanoseconds that an SM of an H100 takes for each 64
#: of K.
GEMM_WGMMA_TIMES = {
    (128, 192, 64, 5, 2, 4): 610,
    (128, 128, 64, 5, 2, 2): 420,
    (64, 128, 64, 4, 1, 4): 260,
    (64, 64, 64, 7, 1, 2): 215,
    (64, 32, 128, 6, 1, 2): 150,
}
#: (M, N, split-K, stages) of the dequantising wgmma GEMM, and the nanoseconds that an SM of an H100 takes for each 128
#: of K.
GEMM_WGMMA_DEQUANT_TIMES = {
    (256, 128, 1, 3): 1750,
    (128, 128, 1, 4): 1130,
    (64, 128, 1, 4): 870,
    (128, 64, 2, 3): 700,
    (64, 64, 2, 4): 500,
    (32, 64, 4, 4): 340,
}

# Matmul on a CPU

#: Rows of `x` of up to this many bytes are one slice of K. Longer ones are taken in slices of half as many, and the
#: task then keeps the accumulators of its whole block in memory.
GEMM_CPU_UNSLICED_BYTES = 1536
#: The largest NC, in vectors, when K is sliced.
GEMM_CPU_MAX_NC_VECTORS = 16
#: The largest MC, in register tiles two vectors wide. A task's slice of `x` and its accumulators then fit the L2 cache.
GEMM_CPU_MAX_MC_TILES = 22
#: Fetching an element takes about as long as this many multiply-adds with it.
GEMM_CPU_FETCH_COST = 12
#: Up to this M the GEMM is bound by reading `w`, which is faster with a narrow panel: it has fewer rows to stream.
GEMM_CPU_NARROW_MAX_M = 36
#: How many rows ahead `x` is prefetched. A task reads too little of each row for the hardware prefetcher.
GEMM_CPU_PREFETCH_ROWS = 3
#: Tokens that share each unpacked unit of weights.
QMATMUL_CPU_TILE_M = 64
#: The fewest bytes of weights in a task of a GEMV.
QMATMUL_CPU_MIN_TASK_BYTES = 1 << 15
#: The least distance between prefetch streams. Those much nearer than a page gain nothing.
QMATMUL_CPU_STREAM_BYTES = 3000

# FlashAttention

#: From this many queries on, a GPU uses its tensor cores whatever the length of the cache.
FLASH_GPU_PREFILL_MIN_QUERIES = 16
#: The most splits of split-KV. Each one adds to the time of the launch that combines them.
FLASH_MAX_SPLITS = 16
#: For each head dimension that the kernel serves, the keys in a block.
FLASH_WGMMA_BLOCK_KEYS = {64: 128, 128: 64}
#: Split-KV aims at this many workgroups for each SM. With two, the wgmmas of one overlap the softmax of the other.
FLASH_WGMMA_GROUPS_PER_SM = 1.5
#: For split-KV, the fewest keys in a split and the most splits.
FLASH_WGMMA_PREFILL_SPLITS = (512, FLASH_MAX_SPLITS)
FLASH_WGMMA_DECODE_SPLITS = (128, 2 * FLASH_MAX_SPLITS)
#: In decode most of a wgmma's 64 rows are idle. From this many rows and keys on it still beats the SIMT kernel, since
#: async copies keep more bytes in flight.
FLASH_WGMMA_DECODE_MIN_ROWS = 4
FLASH_WGMMA_DECODE_MIN_KEYS = 1024
#: Keys in a block. The first size that fits shared memory is used.
FLASH_MMA_BLOCK_KEYS = (64, 32)
#: The SIMT kernel's threads in a workgroup, and the workgroups for each SM at which split-KV aims.
FLASH_SIMT_GROUP_SIZE = 256
FLASH_SIMT_GROUPS_PER_SM = 4
#: The most heads that share a workgroup's loads of K and V, and the most columns that they may have in all.
FLASH_SIMT_MAX_HEADS = 4
FLASH_SIMT_MAX_COLUMNS = 512
#: Up to this many keys, the second launch of split-KV costs more than splitting saves.
FLASH_SIMT_UNSPLIT_KEYS = 512
#: In estimating how many workgroups a problem could use, a row counts as one for each this many keys.
FLASH_SIMT_KEYS_PER_GROUP = 128
#: Keys in a block of the prefill kernel.
FLASH_CPU_BLOCK_KEYS = 64
#: Tasks to aim at for each core. Causal ones differ in length, so it takes more of them to balance the load.
FLASH_CPU_PREFILL_TASKS = 6
FLASH_CPU_CAUSAL_TASKS = 12
FLASH_CPU_DECODE_TASKS = 2
#: The fewest keys in a split of split-KV.
FLASH_CPU_MIN_SPLIT_KEYS = 128
#: In decode, the most heads that share a task's loads of K and V.
FLASH_CPU_MAX_HEADS = 4
#: The most columns of Q and of the output, summed over a task's strips. They then fit the L2 cache.
FLASH_CPU_TASK_COLUMNS = 1024

# Reductions along rows

#: The longest row whose values a CPU thread keeps on its stack.
ROW_CPU_MAX_KEPT = 1 << 14
#: The most iterations over a row that are unrolled.
ROW_MAX_UNROLLED = 8
#: Vectors of a row that a GPU thread keeps in registers, if one workgroup can hold the whole row that way.
ROW_GPU_VECTORS = 4
#: Elements that a thread keeps of a longer row that is read twice. The rest is then likelier to stay in the L2 cache.
ROW_GPU_CACHED_ELEMENTS = 32
#: A broadcast operand of up to this many bytes stays cached between uses, while the other operands stream past it.
ROW_GPU_REUSE_BYTES = 1 << 20
#: The fewest and the most threads in a workgroup.
ROW_GPU_GROUP_SIZES = (128, 1024)
#: Rows of up to this many elements are not split. The second limit holds if there are fewer rows than compute units.
ROW_MAX_UNSPLIT = ByFamily(cpu=1 << 19, gpu=1 << 15)
ROW_MAX_UNSPLIT_FEW_ROWS = ByFamily(cpu=1 << 19, gpu=1 << 14)
#: The fewest elements in a split of a long row, and the most splits.
ROW_MIN_SPLIT = ByFamily(cpu=1 << 16, gpu=1 << 12)
ROW_MAX_SPLITS = 1024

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
#: The vectors of a row's tile that one GPU thread holds.
SCAN_GPU_VECTORS = 4
#: The size of a workgroup, and so the most threads that share a row.
SCAN_GPU_GROUP_SIZE = 256
#: A row of more tiles than this is split. The second limit holds if there are enough rows to fill the device.
SCAN_GPU_MAX_TILES = 4
SCAN_GPU_MAX_TILES_WHEN_FULL = 64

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
#: Threads in a workgroup of the bitonic sort and of the merge.
SORT_GPU_GROUP_SIZE = 256
#: The most binary searches that a thread of the merge interleaves.
SORT_GPU_SEARCHES_PER_THREAD = 8
#: The fewest neighbouring keys in a workgroup of the merge. Their searches of a run read mostly the same addresses.
SORT_GPU_MIN_MERGE_KEYS = 16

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

# Linear recurrences

#: The most elements of the state in one task, which then stay in the L1 cache.
RECURRENCE_CPU_STATE_ELEMENTS = 1 << 12
#: Tasks to aim at for each core.
RECURRENCE_CPU_TASKS = 4
#: How many tokens ahead terms are prefetched. A head's terms lie too far apart for the hardware prefetcher.
RECURRENCE_CPU_PREFETCH_TOKENS = 1
#: Threads in a workgroup.
RECURRENCE_GPU_GROUP_SIZE = 128
#: A lane group takes several columns, which share its loads, only while this many threads remain for each SM. Fewer
#: are enough when tokens are batched.
RECURRENCE_GPU_THREADS = 256
RECURRENCE_GPU_BATCHED_THREADS = 96
#: The most tokens in a batch, and the registers that their terms may take.
RECURRENCE_GPU_BATCH = 8
RECURRENCE_GPU_BATCH_REGISTERS = 176
#: How many batches ahead terms are prefetched into the L2 cache.
RECURRENCE_GPU_PREFETCH_BATCHES = 3

# Resizing

#: The widest strip of a CPU thread, whose window and tables then stay in the L1 cache.
RESIZE_CPU_STRIP = 1024
#: The most output rows in a CPU thread's band.
RESIZE_CPU_BAND = 64
#: Threads that keep one SM busy.
RESIZE_GPU_THREADS = 1024
#: Up to this many loads and permutes are faster than one gather.
RESIZE_CPU_MAX_PERMUTES = 5
#: A GPU thread's band is at most this many bytes of each output column, for each tap.
RESIZE_GPU_BAND_BYTES = 16
#: A workgroup of the antialiasing kernel: the most input columns that it holds in shared memory, and its most threads.
RESIZE_GPU_SHARED_COLUMNS = 2048
RESIZE_GPU_GROUP_SIZE = 256
