"""Int8 GEMMs, recurrent layers and Fourier transforms."""

#: A CPU's task packs rows of `x` up to this size, and up to this many register tiles.
GEMM_INT8_CPU_BLOCK_BYTES = 96 << 10
GEMM_INT8_CPU_MAX_TILES = 16
#: With few rows, the columns are shared among this many tasks a core. Each packs the rows again.
GEMM_INT8_CPU_TASKS_PER_CORE = 2
