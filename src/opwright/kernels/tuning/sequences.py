"""Int8 GEMMs, recurrent layers and Fourier transforms."""

from opwright.kernels.tuning.family import ByFamily

#: A CPU's task packs rows of `x` up to this size, and up to this many.
GEMM_INT8_CPU_BLOCK_BYTES = 96 << 10
GEMM_INT8_CPU_MAX_ROWS = 96
#: With few rows, the columns are shared among this many tasks a core. Each packs the rows again.
GEMM_INT8_CPU_TASKS_PER_CORE = 2
#: AMX takes a GEMM with at least these M, N and K, up to this K.
GEMM_INT8_AMX_MIN_SHAPE = (8, 16, 32)
GEMM_INT8_AMX_MAX_K = 16384
#: From this many terms and rows on, tensor cores beat `dp4a`, though the bytes must first become f16.
GEMM_INT8_TENSOR_CORES_MIN_TERMS = 1 << 31
GEMM_INT8_TENSOR_CORES_MIN_M = 256

#: A CPU's task keeps up to this much of its sequences' states and sums, and up to this many register tiles of them.
RNN_CPU_STATE_BYTES = 256 << 10
RNN_CPU_MAX_TILES = 8
RNN_GPU_GROUP_SIZE = 512
RNN_GPU_UNROLL = 4
#: With more sequences than compute units, this many share a workgroup, and so each load of the weights.
RNN_GPU_ROWS = 4
#: With more recurrent weights than this in a direction, each step is a launch, up to this many steps.
RNN_STEPWISE_BYTES = ByFamily(cpu=3 << 19, gpu=384 << 10)
RNN_STEPWISE_MAX_STEPS = 4096
RNN_GPU_STEP_GROUP_SIZE = 128
#: The most sequences that then share a load of the weights, and the threads that share a unit of few and of many.
RNN_GPU_STEP_ROWS = 8
RNN_GPU_STEP_SPLITS = (32, 16)

#: The longest transform that a CPU's task takes whole, in each of its lanes, and the longest of one pass among several.
FFT_CPU_LENGTH = 2048
FFT_CPU_PASS_LENGTH = 1024
#: A workgroup takes about this many elements, or one transform if that is longer, in at most this much shared memory.
FFT_GPU_ELEMENTS = 2048
FFT_GPU_SHARED_BYTES = 48 << 10
#: Of transforms whose elements lie apart, it takes at least this many neighbours: 32 bytes, a sector of the cache.
FFT_GPU_COLUMNS = 4
FFT_GPU_GROUP_SIZE = 256
