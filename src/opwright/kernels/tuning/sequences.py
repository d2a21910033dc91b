"""Int8 GEMMs, recurrent layers and Fourier transforms."""

#: A CPU's task packs rows of `x` up to this size, and up to this many register tiles.
GEMM_INT8_CPU_BLOCK_BYTES = 96 << 10
GEMM_INT8_CPU_MAX_TILES = 16
#: With few rows, the columns are shared among this many tasks a core. Each packs the rows again.
GEMM_INT8_CPU_TASKS_PER_CORE = 2

#: A CPU's task keeps up to this much of its sequences' states and sums, and up to this many register tiles of them.
RNN_CPU_STATE_BYTES = 256 << 10
RNN_CPU_MAX_TILES = 8
RNN_GPU_GROUP_SIZE = 512
RNN_GPU_UNROLL = 4
#: With more sequences than compute units, this many share a workgroup, and so each load of the weights.
RNN_GPU_ROWS = 4
