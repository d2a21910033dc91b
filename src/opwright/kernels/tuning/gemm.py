"""Dense GEMMs on a GPU, and the grouped GEMM of a mixture of experts."""

from opwright.kernels.tuning.family import ByFamily

# Matmul on a GPU

#: Up to this M or N, a dense matmul runs as dot products.
GEMV_GPU_MAX_M = 4
#: Grouped order: workgroups go down this many tiles of M before they move along N. Those that run together then share
#: their operands in the L2 cache.
GEMM_GROUP_M = 16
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

# Mixture of experts

#: Tokens for the average expert from which sorting them by expert, for a grouped GEMM, beats one GEMV each.
EXPERT_SORT_MIN_TOKENS = 4
#: The fewest and the most rows in a tile of the grouped GEMM.
EXPERT_TILE_ROWS = ByFamily(cpu=(4, 64), gpu=(32, 128))
