"""Quantised matmuls on a GPU."""

#: Up to this M the GEMV, which unpacks the weights once for 8 tokens, beats a GEMM that passes them through shared
#: memory. One that dequantises into registers wins much sooner, though it needs a launch to convert `x`.
QMATVEC_GPU_MAX_M = 16
QMATVEC_GPU_MAX_M_BESIDE_MMA_REGISTERS = 8
QMATVEC_GPU_MAX_M_BESIDE_MMA_SYNC = 2
#: By the tokens that share a unit of weights: the workgroup's size, the units that a thread prefetches for its next
#: iteration, and the workgroups on each SM. One full workgroup there quantises the activations the fewest times.
QMATVEC_GPU_TILES = {1: (1024, 2, 1), 2: (1024, 2, 1), 4: (1024, 2, 1), 8: (512, 4, 1)}
#: Every workgroup quantises all its tokens' activations. Above this many, a launch that does it once is faster. The
#: second number is for those that are the result of a formula, such as SwiGLU.
QMATVEC_GPU_MAX_FUSED_ACTIVATIONS = (32768, 8192)
#: The factor by which K may grow when it is rounded up to a multiple of the lane group.
QMATVEC_GPU_MAX_PADDING = 1.15
#: To start a workgroup takes about as long as to stream this many bytes of weights through it.
QMATVEC_GPU_START_BYTES = 40_000
#: (M, N, split-K, stages) of the dequantising wgmma GEMM, and the nanoseconds that an SM of an H100 takes for each 64
#: of K, with Q4_K weights from DRAM.
GEMM_WGMMA_DEQUANT_TIMES = {
    (256, 128, 1, 3): 860,
    (128, 128, 1, 4): 590,
    (64, 128, 2, 4): 385,
    (32, 128, 2, 4): 320,
    (128, 64, 2, 3): 320,
    (64, 64, 2, 4): 250,
    (32, 64, 4, 4): 185,
}
#: (M, N, a warp's N, split-K, depth of the loads of `x`) of the skinny GEMM with `mma.sync`, and the same time.
#: Those with an N of 48 or 64, (8, 128, ...) and (32, 128, 32, 2, 2) are interpolated from their neighbours.
QGEMM_MMA_SYNC_TIMES = {
    (8, 16, 16, 16, 4): 45,
    (8, 32, 32, 16, 4): 70,
    (8, 48, 16, 8, 2): 100,
    (8, 64, 32, 8, 4): 135,
    (8, 112, 16, 4, 2): 225,
    (8, 128, 32, 4, 4): 260,
    (16, 16, 16, 16, 4): 60,
    (16, 32, 32, 16, 2): 80,
    (16, 64, 32, 8, 2): 145,
    (16, 112, 16, 4, 2): 275,
    (16, 128, 32, 4, 2): 285,
    (32, 16, 16, 16, 2): 80,
    (32, 32, 32, 16, 1): 105,
    (32, 32, 32, 8, 2): 125,
    (32, 64, 32, 8, 1): 210,
    (32, 128, 32, 4, 1): 410,
    (32, 128, 32, 2, 2): 420,
    (64, 32, 32, 8, 1): 165,
    (64, 64, 32, 2, 1): 330,
    (64, 128, 32, 2, 1): 540,
}
#: Each wave of large tiles leaves the memory idle as it starts and ends. So where there would be a few waves, and K is
#: at least this, small tiles that all run at once are faster. They are for Hopper, and keyed by M.
QGEMM_SMALL_TILES_MIN_K = 4096
QGEMM_SMALL_TILES_MOST_WAVES = 3
QGEMM_MMA_SYNC_SMALL_TILES = {8: (8, 16, 16, 4, 2)}
GEMM_WGMMA_DEQUANT_SMALL_TILES = {32: (32, 64, 1, 4)}
#: From this K on, an `x` that is no norm has a scale for each slice of split-K, so that many SMs can convert one row.
QGEMM_MMA_SYNC_MIN_SLICED_K = 2048
