"""Dense GEMMs on a GPU, and the grouped GEMM of a mixture of experts."""

from opwright.kernels.tuning.family import ByFamily

# Matmul on a GPU

#: Up to this M or N, a dense matmul runs as dot products.
GEMV_GPU_MAX_M = 4
#: With fewer multiply-adds, the copies that tensor cores may need take longer than the SIMT GEMM.
GEMM_TENSOR_CORES_MIN_TERMS = 1 << 16
#: The nanoseconds that an H100 takes over a multiply-add of the SIMT GEMM, one of bf16 parts, and storing a part.
GEMM_SIMT_TERM_NS = 4.8e-5
GEMM_PARTS_TERM_NS = 4e-6
GEMM_PARTS_SPLIT_NS = 1.4e-3
#: A copy of an operand with rows this long pads them to whole cache lines, which halves the requests for a tile.
GEMM_WHOLE_LINES_MIN_WIDTH = 256
#: Grouped order: workgroups go down this many rows of M before they move along N. Those that run together then share
#: their operands in the L2 cache.
GEMM_GROUP_ROWS = 2048
#: An operand whose pitch is no multiple of these bytes is copied, if the other operand has at least this many rows.
GEMM_WGMMA_REALIGN_MIN_READERS = {32: 768, 128: 3072}
#: The splits of K that are considered.
GEMM_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
#: The nanoseconds that an SM takes to store a result and to read back a partial one, and those of a combining launch.
GEMM_RESULT_NS = 0.04
GEMM_PARTIAL_RESULT_NS = 0.4
GEMM_COMBINE_NS = 2500
#: (M, N, K, warps along M, warps along N, stages) of the MMA GEMM, and the nanoseconds that an SM of an H100 takes for
#: each 64 of K. Those with K = 32 are for 48 KiB of shared memory.
GEMM_MMA_TIMES = {
    (256, 64, 128, 4, 2, 2): 800,
    (128, 128, 64, 2, 2, 2): 890,
    (128, 128, 32, 2, 2, 2): 1000,
    (128, 64, 64, 2, 2, 2): 555,
    (128, 64, 32, 2, 2, 2): 670,
    (64, 64, 64, 2, 2, 2): 445,
    (32, 64, 32, 1, 4, 2): 400,
}
#: The same with `cp.async`.
GEMM_MMA_ASYNC_TIMES = {
    (128, 128, 64, 2, 2, 3): 630,
    (128, 128, 64, 2, 4, 3): 780,
    (128, 64, 64, 2, 2, 3): 400,
    (64, 64, 64, 2, 2, 3): 245,
    (32, 64, 64, 1, 4, 4): 190,
}
#: (M, N, consumers, stages, staging buffers) of the wgmma GEMM, and the same time.
GEMM_WGMMA_TIMES = {
    (128, 256, 2, 4, 2): 675,
    (256, 128, 2, 4, 2): 700,
    (192, 192, 3, 4, 1): 735,
    (128, 192, 2, 4, 3): 515,
    (128, 128, 2, 6, 2): 425,
    (64, 256, 1, 5, 2): 365,
    (64, 192, 1, 6, 3): 325,
    (128, 64, 1, 8, 2): 320,
    (64, 128, 1, 8, 2): 250,
    (64, 64, 1, 12, 2): 210,
}

# Mixture of experts

#: The pairs of the average expert from which a grouped GEMM beats one GEMV each. With quantised weights that depends
#: on what multiplies them, and with dense ones on whether the GEMM gathers its rows or needs sorted copies.
EXPERT_QUANTIZED_MIN_PAIRS = {"simd": 0.5, "mma.sync": 1.75, "cooperative matrices": 3, "simt": 16}
EXPERT_DENSE_MIN_PAIRS = {"gathered": 0.75, "copied": 4}
#: The nanoseconds that a tile of the grouped GEMM takes to start, and to scatter each result.
EXPERT_TILE_START_NS = 1800
EXPERT_RESULT_NS = 0.4
#: More tilings of the dequantising GEMMs, whose workgroups are so small that several share an SM. They hide each
#: other's starts and ends, which pays when tiles are many and K is short. The times include those, and are an H200's.
EXPERT_WGMMA_TIMES = {(32, 128, 1, 4): 365, (64, 128, 1, 4): 415}
EXPERT_MMA_SYNC_TIMES = {
    (8, 64, 16, 1, 4): 130,
    (16, 128, 32, 1, 2): 330,
    (32, 128, 32, 1, 2): 445,
    (64, 128, 32, 1, 1): 680,
}
EXPERT_COOPERATIVE_TIMES = {(16, 64, 16, 1, 2): 190, (32, 64, 16, 1, 2): 275}
#: With fewer threads on an SM than this, those are no faster.
EXPERT_SHARING_THREADS = 768
#: The pairs for each thread of the sort, and its largest workgroup.
EXPERT_SORT_GPU_GROUP = (4, 512)
#: The fewest and the most rows in a tile of sorted copies.
EXPERT_TILE_ROWS = ByFamily(cpu=(4, 64), gpu=(32, 128))
#: Up to this many elements of `x` for each SM, its conversion to f16 is bound by latency.
GEMM_FEW_ELEMENTS = 8192
