"""Maps, reductions, scans, sorts and the other kernels that use no tensor cores."""

from opwright.kernels.tuning.family import ByFamily

# All kernels

#: From this many elements on, it pays to compile the inner extents in as constants.
FIXED_SIZES_MIN_ELEMENTS = 1 << 18
#: Threads in a workgroup of an elementwise kernel, and of the K-quants' encoder.
MAP_GPU_GROUP_SIZE = 256
QUANTIZE_GPU_GROUP_SIZE = 128
#: The same where each thread computes a strip of results, which takes more registers.
MAP_GPU_STRIP_GROUP_SIZE = 128
#: An elementwise kernel of up to this many workgroups for each SM may share a launch with its neighbours.
MAP_GPU_MERGED_GROUPS = 16
#: The tiled transpose: the bytes of shared memory that each thread fills, and the most columns in a tile. The second is
#: for a result whose rows are not aligned for wide stores.
TRANSPOSE_GPU_TILE = (64, 64)
TRANSPOSE_GPU_RAGGED_TILE = (128, 256)
#: With rows of up to this many bytes, a warp of a plain map spans enough rows for its transposed loads to coalesce.
TRANSPOSE_GPU_NARROW_BYTES = 32

# Matmul on a GPU

#: (M, N, K, a thread's M, a thread's N) of the SIMT GEMM, and the nanoseconds that an SM of an H100 takes for each term
#: of a tile: with no other workgroup to run, and with many.
GEMM_SIMT_TIMES = {
    (64, 128, 16, 8, 8): (52, 45.5),
    (128, 64, 16, 8, 8): (54, 46.5),
    (64, 64, 16, 8, 4): (30, 24.5),
    (32, 64, 16, 4, 4): (20, 14.3),
    (32, 32, 16, 4, 4): (17, 7.8),
    (16, 64, 32, 4, 4): (18, 7.9),
    (64, 16, 32, 4, 4): (18, 7.9),
    (32, 32, 8, 4, 4): (24, 10),
}
#: A smaller product, in multiplications, keeps to blocks of 4 x 4, which compile several times faster.
GEMM_SIMT_LARGE_BLOCKS_MIN_TERMS = 1 << 27
#: On most cards a multiply-add of 64 bits takes as long as up to this many of 32.
GEMM_SIMT_WIDE_TERM_COST = 32
#: A tile's first loads and its stores take as long as this many terms.
GEMM_SIMT_START_TERMS = 32
#: The numbers of splits of K that are weighed, and the least time of the launch that combines them.
GEMM_SIMT_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 256)
GEMM_SIMT_COMBINE_NS = 2500
#: The dense GEMV of a K-major matrix: the rows that a lane group takes, and the wide loads that a thread makes of each
#: at a time. The second pair is for three or four vectors.
GEMV_GPU_BLOCKS = ((4, 2), (2, 4))
#: Of any other matrix: the threads that take neighbouring rows, the values of K that each loads at a time, and the
#: workgroups for each SM that split-K aims at.
GEMV_GPU_THREADS_ACROSS = 16
GEMV_GPU_LINES_ACROSS = 16
GEMV_GPU_GROUPS_PER_UNIT = 2
GEMV_GPU_MAX_SPLITS = 64
#: The fewest and the most threads in its workgroup.
GEMV_GPU_GROUP_SIZES = (128, 256)
#: A matrix with fewer rows for each SM, or with longer ones, goes to a kernel that splits K further.
GEMV_GPU_MIN_ROWS_PER_UNIT = 2
GEMV_GPU_MAX_K = 1 << 16

# Reductions along rows

#: The most iterations over a row that are unrolled.
ROW_MAX_UNROLLED = 8
#: Vectors of a row that a GPU thread keeps in registers, if one workgroup can hold the whole row that way.
ROW_GPU_VECTORS = 4
#: Where latency is all that counts, up to this many threads share a row with one vector each.
ROW_GPU_FEW_THREADS = 256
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

# Scan

#: Elements in a block of a scan down columns, where each lane or thread has a column of its own.
SCAN_COLUMN_BLOCK = 64
#: The vectors of a row's tile that one GPU thread holds.
SCAN_GPU_VECTORS = 4
#: The size of a workgroup, and so the most threads that share a row.
SCAN_GPU_GROUP_SIZE = 256
#: A row of more tiles than this is split. The second limit holds if there are enough rows to fill the device.
SCAN_GPU_MAX_TILES = 4
SCAN_GPU_MAX_TILES_WHEN_FULL = 64

# Convolution and pooling

#: A direct convolution with up to this many taps is fully unrolled, and loads each input once. A CPU never does so.
CONV_UNROLLED_TAPS = ByFamily(cpu=0, gpu=81)
#: A GPU thread computes a strip of results that steps over at most this many rows of the input, and whose unrolled code
#: has at most this many multiplications.
CONV_STRIP_ROWS = 8
CONV_STRIP_UNROLLED_TERMS = 1024
#: With the channels last: a thread's channels, the most taps that are all unrolled, and the tallest filter.
CONV_NHWC_LANES = 4
CONV_NHWC_UNROLLED_TAPS = 9
CONV_NHWC_MAX_HEIGHT = 32
#: Any other loop over a window is unrolled along an axis of up to this many taps, and to four times as many in all.
WINDOW_UNROLLED_TAPS = 8
#: A causal convolution with up to this many taps is unrolled.
CAUSAL_CONV_UNROLLED_TAPS = 16
#: The tokens in one thread's strip of a causal convolution that keeps a state.
CAUSAL_CONV_STRIP_TOKENS = 8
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
#: One thread eliminates a matrix of up to this many rows. A larger one goes by panels.
LU_REGISTER_ROWS = 6
LU_PANEL_ROWS = 32

# Scatter

#: Among indices with up to this many pairs, comparing every pair finds duplicates faster than a sort does.
DUPLICATES_MAX_PAIRS = ByFamily(cpu=1 << 16, gpu=1 << 20)
#: So it does in lines of up to this many indices, however many lines there are.
DUPLICATES_SHORT_LINE = 64
#: A table with an entry for every position may take one part in this many of the largest allocation.
DUPLICATES_GPU_TABLE_SHARE = 64
#: Vectors of a wide row that one thread of a scatter-add sums. On a GPU, several hide the latency of its index loads.
SCATTER_ADD_VECTORS = ByFamily(cpu=1, gpu=4)
#: A GPU thread applies a line of a scatter in order if it is this short, or up to the longer limit with many lines.
SCATTER_GPU_SHORT_LINE = 16
SCATTER_GPU_LONGEST_LINE = 64
SCATTER_GPU_MANY_LINES = 4096
#: Lines up to this long are sorted one by one. One thread may then get all of a line.
SCATTER_GPU_LONGEST_SORTED_LINE = 4096
#: The columns that one task of a CPU's scatter takes.
SCATTER_CPU_COLUMNS = 1024

# Sorting and top-k

#: What one compute unit does in about the time of a few launches: keys sorted in blocks, and binary searches of a run.
SORT_GPU_KEYS_PER_UNIT = 1 << 12
SORT_GPU_SEARCHES_PER_UNIT = 1 << 13
#: With fewer keys than this, a launch of its own computes them, so that all small sorts share their compiled kernels.
SORT_GPU_MIN_FUSED_KEYS = 1 << 16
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
#: There a GPU's first launch takes half or twice as many, if that brings the partial results nearer to this number.
COLUMN_GPU_PARTIAL_RESULTS = 1 << 20
#: From that size on, a GPU thread loads this many rows at a time. The second is for loads of under four elements.
COLUMN_GPU_ROWS_IN_FLIGHT = (8, 16)
#: Fewer columns do not fill a CPU's shortest vector. Reducing each as a strided row is faster.
COLUMN_MIN_COLUMNS = ByFamily(cpu=4, gpu=1)

# Tiling a tensor, and its gradient

#: A last axis with fewer elements does not fill a vector, so it is repeated by a modulo and not by a broadcast.
TILE_MIN_BROADCAST_WIDTH = 16
#: One thread adds up at most this many tiles. More are first summed along an axis by a parallel reduction.
TILE_MAX_SERIAL_SUM = 16

# Linear recurrences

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
#: From this many tokens on, the delta rule's chunkwise form is the faster: on a CPU, and on tensor cores.
DELTA_RULE_CPU_MIN_TOKENS = 32
DELTA_RULE_MMA_MIN_TOKENS = 32
#: The most of the state that a CPU's task takes.
DELTA_RULE_CPU_STATE_ELEMENTS = 16384
#: Its warps in a workgroup, while each SM then has one workgroup at most and beyond that, by whether `cp.async` exists.
DELTA_RULE_MMA_WARPS = {True: (2, 4), False: (4, 8)}

# Resizing

#: Threads that keep one SM busy.
RESIZE_GPU_THREADS = 1024
#: A GPU thread's band is at most this many bytes of each output column, for each tap.
RESIZE_GPU_BAND_BYTES = 16
#: A workgroup of the antialiasing kernel: the most input columns that it holds in shared memory, and its most threads.
RESIZE_GPU_SHARED_COLUMNS = 2048
RESIZE_GPU_GROUP_SIZE = 256
#: Strided rows of this length or more are transposed before a formula that reduces them several times.
ROW_MIN_TRANSPOSED_WIDTH = 1024
