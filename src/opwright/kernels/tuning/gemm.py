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

#: Tokens for the average expert from which sorting them by expert, for a grouped GEMM, beats one GEMV each.
EXPERT_SORT_MIN_TOKENS = 4
#: The fewest and the most rows in a tile of the grouped GEMM.
EXPERT_TILE_ROWS = ByFamily(cpu=(4, 64), gpu=(32, 128))
