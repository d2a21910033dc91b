"""The values that only a CPU reads."""

# All kernels

#: The fewest elements in a task of the CPU's thread pool. Fewer would cost more to schedule than to compute.
CPU_TASK_ELEMENTS = 1 << 14
#: Large work is divided into about this many tasks for each core.
CPU_TASKS_PER_CORE = 16
#: The prefetch distance for stores, and for `Source.consecutive`. A CPU must read a cache line before it writes to it,
#: and prefetching makes a large fill a third quicker.
CPU_PREFETCH_BYTES = 2048
#: A result of this many bytes is written with non-temporal stores, which do not read its cache lines first.
CPU_UNCACHED_BYTES = 16 << 20
#: The prefetch distance for long reads, in bytes. A CPU's hardware prefetcher stops at the end of each page.
CPU_STREAM_PREFETCH_BYTES = 4096
#: The rows and columns of the result in a task of a transpose.
TRANSPOSE_CPU_TILE = (256, 64)

# Matmul on a CPU

#: Rows of `x` of up to this many bytes are one slice of K. Longer ones are taken in slices of half as many, and the
#: task then keeps the accumulators of its whole block in memory.
GEMM_CPU_UNSLICED_BYTES = 1536
#: The depths to try for a panel of `w`, and its most bytes. A deeper one stores its accumulators less often.
GEMM_CPU_DEPTHS = (96, 192)
GEMM_CPU_PANEL_BYTES = 24 << 10
#: The largest NC, in vectors, when K is sliced.
GEMM_CPU_MAX_NC_VECTORS = 16
#: The largest MC, in register tiles two vectors wide. A task's slice of `x` and its accumulators then fit the L2 cache.
GEMM_CPU_MAX_MC_TILES = 22
#: Fetching an element takes about as long as this many multiply-adds with it.
GEMM_CPU_FETCH_COST = 12
#: The relative speed of register tiles of (rows, vectors), with 16 vector registers and with 32.
GEMM_CPU_REGISTER_TILES = (
    {(6, 2): 1, (8, 1): 0.7},
    {(6, 4): 1, (8, 3): 0.94, (12, 2): 0.92, (12, 1): 0.7},
)
#: Up to this M the GEMM is bound by reading `w`, which is faster with a narrow panel: it has fewer rows to stream.
GEMM_CPU_NARROW_MAX_M = 36
#: How many rows ahead `x` is prefetched. A task reads too little of each row for the hardware prefetcher.
GEMM_CPU_PREFETCH_ROWS = 3
#: Up to this N the GEMM is bound by reading `x`, and prefetches that while it multiplies.
GEMM_CPU_PREFETCH_X_MAX_N = 128
#: With packed weights: the relative speed of a register tile by its panels, with 16 vector registers and with 32.
GEMM_PACKED_CPU_PANELS = ({1: 1}, {2: 1, 1: 0.85})
#: The most register tiles of rows in a task, and the most bytes and columns of its panels.
GEMM_PACKED_CPU_TASK_TILES = 16
GEMM_PACKED_CPU_TASK_BYTES = 96 << 10
GEMM_PACKED_CPU_MAX_NC = 256
#: Tasks to aim at for each core.
GEMM_PACKED_CPU_TASKS = 4
#: A convolution between row-major images of more pixels than this is direct, which needs no transposes.
CONV_PACKED_CPU_MAX_PIXELS = 1024
#: With AMX, sums of this many terms make up for the transposes.
CONV_PACKED_AMX_MIN_TERMS = 512
#: The skinny GEMM takes dot products up to this N, or this M with vectors of under 16 lanes and of 16.
GEMM_SKINNY_CPU_MAX_N = 24
GEMM_SKINNY_CPU_MAX_M = (18, 24)
#: K must then have this many vectors, to make up for the horizontal sums.
GEMM_SKINNY_CPU_MIN_VECTORS = 16
#: It takes AXPYs up to this M or N.
GEMM_SKINNY_CPU_MAX_AXPYS = 12
#: The most rows of its large operand in a task, for AXPYs and for dot products.
GEMM_SKINNY_CPU_TASK_ROWS = (1024, 128)
#: The most tokens that share each unpacked unit of weights.
QMATMUL_CPU_TILE_M = 64
#: The tiles of tokens, of which the least that holds them all is taken, and how many of a tile are multiplied at once.
#: Without `adds_byte_pairs`, and with it.
QMATMUL_CPU_TILES = (
    {16: 1, QMATMUL_CPU_TILE_M: 1},
    {2: 2, 4: 4, 6: 6, 8: 8, 12: 4, 16: 8, 20: 4, QMATMUL_CPU_TILE_M: 8},
)
#: The same with Arm's i8mm, which takes tokens in pairs.
QMATMUL_I8MM_TILES = {16: 2, QMATMUL_CPU_TILE_M: 4}
#: With more tokens, FP8 weights are dequantised as the float GEMM packs them.
QMATMUL_CPU_FP8_MAX_M = 64
#: The fewest activations in a task that quantises them.
QMATMUL_CPU_QUANTIZE_ELEMENTS = 1 << 11
#: The fewest bytes of weights in a task of a GEMV.
QMATMUL_CPU_MIN_TASK_BYTES = 1 << 15
#: The least distance between prefetch streams. Those much nearer than a page gain nothing.
QMATMUL_CPU_STREAM_BYTES = 3000

# Matmul on AMX

#: Tiles of 1 KB in a panel of `w`, which stays in the L1 cache.
GEMM_AMX_PANEL_TILES = 32
#: The largest MC, NC and MC x NC. A task's accumulators and its slice of `x` then fit the L2 cache.
GEMM_AMX_MAX_MC = 256
GEMM_AMX_MAX_NC = 1024
GEMM_AMX_MAX_BLOCK = 1 << 17
#: To pack an element of a plane, or to fetch a packed one, takes about as long as this many multiply-adds with it.
GEMM_AMX_PACK_COST = 100
GEMM_AMX_FETCH_COST = 40
#: If this many tasks need the same rows of `x`, they are packed once by a launch of their own.
GEMM_AMX_MIN_SHARING_TASKS = 3
#: By the products of planes that a dense matmul takes: the least M, N and K at which AMX beats FMAs.
GEMM_AMX_MIN_SHAPES = {
    1: (12, 16, 16),
    2: (16, 32, 32),
    3: (24, 32, 32),
    4: (25, 32, 64),
    5: (48, 64, 128),
    6: (48, 64, 128),
}
#: The same for AVX-512's bf16 dot product, which does at most twice the work of an FMA.
GEMM_DOT_BF16_MIN_SHAPES = {1: (64, 64, 64)}
#: With packed float32 weights: the least M, and the least N and K, at which AMX beats FMAs.
GEMM_PACKED_AMX_MIN_M = 42
GEMM_PACKED_AMX_MIN_WEIGHT = (32, 64)
#: The most steps of 32 terms in a slice of K. The rounding of more would not keep the accuracy bound.
GEMM_PACKED_AMX_SLICE_STEPS = 8
#: The most rows and columns of a task, in 32s.
GEMM_PACKED_AMX_MAX_TASK = (8, 12)
#: In calls of the microkernel: to split a panel, to fetch 32 rows of `x`, and to start a task. By whether the task
#: splits those rows itself.
GEMM_PACKED_AMX_COSTS = ((0.8, 0.5, 1), (0.8, 1.2, 1))
#: If more tasks than this need the same rows of `x`, those are split once, by a launch of their own.
GEMM_PACKED_AMX_MAX_SPLITTING_TASKS = 2
#: The most positions of a convolution's padded grid for each pixel of the result.
CONV_PACKED_AMX_MAX_GROWTH = 1.7
#: The least M at which AMX beats int8 dot products.
GEMM_AMX_QUANTIZED_MIN_M = 32

# Direct convolution

#: The microkernel's output channels and vectors, with 16 vector registers and with 32.
#: A tile that needs every register, as 4 x 3 does of 16, is sometimes spilled.
CONV_CPU_REGISTER_TILES = (((6, 2), (5, 2), (4, 2), (2, 4), (1, 8)), ((8, 3), (6, 4), (4, 4), (2, 8), (1, 8)))
#: The sizes of tile to try, in results for each channel.
CONV_CPU_TILE_POSITIONS = (128, 256, 512, 1024, 2048)
#: Terms to aim at in a chunk of channels.
CONV_CPU_CHUNK_TERMS = 192
#: The most floats in a task's staged inputs and in its accumulators, which share the L2 cache.
CONV_CPU_STAGE_ELEMENTS = 1 << 15
CONV_CPU_ACCUMULATORS = 1 << 16
#: Tasks to aim at for each core, where there are groups to share out.
CONV_CPU_TASKS = 4
#: Cycles to fetch a weight, to stage an input, to start on a row of inputs or results, and to start a task.
CONV_CPU_WEIGHT_CYCLES = 0.7
CONV_CPU_STAGING_CYCLES = 0.7
CONV_CPU_ROW_CYCLES = 6
CONV_CPU_TASK_CYCLES = 1000
#: With a longer stride, or a 1 x 1 filter of this many channels, an implicit GEMM is faster.
CONV_CPU_MAX_STRIDE = 4
CONV_CPU_GEMM_CHANNELS = 64
#: So is one of 16-bit operands on AMX, with this many output channels in a group and terms in a sum.
CONV_AMX_MIN_EXTENT = 32
#: Up to this many taps for each input, a depthwise filter reads a channels-last image as it lies.
CONV_CPU_CHANNELS_LAST_TAPS = 9
#: The pixels in its register tile, with 16 vector registers and with 32. The first that divides the width is taken.
DEPTHWISE_CPU_TILE_PIXELS = ((7, 4), (8, 7))
#: The multiply-adds in a task.
DEPTHWISE_CPU_TASK_TERMS = 1 << 17

# FlashAttention

#: Keys in a block of the prefill kernel.
FLASH_CPU_BLOCK_KEYS = 64
FLASH_AMX_BLOCK_KEYS = 128
#: The same of the decode kernel.
FLASH_CPU_DECODE_BLOCK_KEYS = 64
#: The relative speed of the prefill kernel, by the vectors of rows in a strip.
FLASH_CPU_STRIP_SPEEDS = {3: 1, 2: 0.9, 1: 0.7}
#: The fewest rows of one KV head that make up for packing its K and V for AMX.
FLASH_AMX_MIN_ROWS = 32
#: Tasks to aim at for each core. Causal ones differ in length, so it takes more of them to balance the load.
FLASH_CPU_PREFILL_TASKS = 6
FLASH_CPU_CAUSAL_TASKS = 12
FLASH_CPU_DECODE_TASKS = 2
#: The fewest keys in a split of split-KV.
FLASH_CPU_MIN_SPLIT_KEYS = 128
#: From this many heads in a GQA group on, the prefill kernel decodes too.
FLASH_CPU_WIDE_GROUP = 16
#: In decode, the most heads that share a task's loads of K and V.
FLASH_CPU_MAX_HEADS = 4
#: The most columns of Q and of the output, summed over a task's strips. They then fit the L2 cache.
FLASH_CPU_TASK_COLUMNS = 1024

# Reductions along rows

#: The longest row whose values a CPU thread keeps on its stack.
ROW_CPU_MAX_KEPT = 1 << 14

# Scan

#: Elements in a block of a scan along rows.
SCAN_CPU_ROW_BLOCK = 2048

# Sorting and top-k

#: Up to this k, a selection sort, which reads the row once for each result, beats a merge sort.
TOP_K_CPU_MAX_SELECTED = 32

# Linear recurrences

#: The most elements of the state in one task, which then stay in the L1 cache.
RECURRENCE_CPU_STATE_ELEMENTS = 1 << 12
#: Tasks to aim at for each core.
RECURRENCE_CPU_TASKS = 4
#: How many tokens ahead terms are prefetched. A head's terms lie too far apart for the hardware prefetcher.
RECURRENCE_CPU_PREFETCH_TOKENS = 1

# Resizing

#: The widest strip of a CPU thread, whose window and tables then stay in the L1 cache.
RESIZE_CPU_STRIP = 1024
#: The most output rows in a CPU thread's band.
RESIZE_CPU_BAND = 64
#: Up to this many loads and permutes are faster than one gather.
RESIZE_CPU_MAX_PERMUTES = 5

# Pooling

#: The fewest channels of a channels-last image that is pooled as it lies.
POOL_CPU_MIN_CHANNELS_LAST = 16
