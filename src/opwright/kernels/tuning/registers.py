"""Shrinks tilings for a GPU whose threads have fewer registers than Hopper's, so that they do not spill."""

from opwright.ir import Capabilities

FULL_REGISTERS = 256
#: The most accumulators in a thread's block of the SIMT GEMM. A blocked sum holds two such blocks.
GEMM_SIMT_MAX_BLOCK = 64
#: The registers that a thread of the quantised GEMV needs to take several units at once, for one token and for more.
QMATVEC_GPU_SEVERAL_UNITS_REGISTERS = (128, 256)


def within_registers(capabilities: Capabilities, count: int) -> int:
    """How many of something a thread has room for, if it holds `count` of them on Hopper."""
    return max(1, count * capabilities.thread_registers // FULL_REGISTERS)
