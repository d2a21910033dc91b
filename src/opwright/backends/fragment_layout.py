"""Finds out whether a device lays its cooperative matrices over a warp as `mma.sync` does, by trying it.

Vulkan lets a shader read and write a matrix's elements, but does not say which elements a thread has.
"""

import numpy as np

from opwright import ir
from opwright.backends.device import Device, Header, Step
from opwright.errors import KernelError
from opwright.ir import Capabilities, DType, wgmma
from opwright.ir.kernel import buffer, build_kernel
from opwright.ir.mma import fragment_of

_SIDE = 16
_STRIDE = _SIDE // 2


def is_known(device: Device, capabilities: Capabilities) -> bool:
    """`capabilities` claims that it is. This checks both operands and an accumulator of each dtype against that."""
    dtypes = (ir.f16, ir.bf16) if capabilities.mma_bf16 else (ir.f16,)
    out = buffer(0, ir.f32, writable=True)

    def body() -> None:
        for number, dtype in enumerate(dtypes):
            _multiply_by_identity(out, number * _SIDE * _SIDE, dtype)

    kernel = build_kernel("fragment_layout", body, [out], [], 32, capabilities)
    found = np.zeros((len(dtypes), _SIDE * _SIDE), np.float32)
    memory = device.allocate(found.nbytes)
    try:
        header = Header.of(kernel)
        function = device.function(device.load(device.compile([kernel])), header)
        device.record([Step(function, header, 1, ((memory, 0),), (), True)], 0).run([])
        device.read((memory, 0), found.reshape(-1).view(np.uint8))
    except KernelError:
        return False
    finally:
        device.free(memory)
    return bool((found == 4.5 * np.arange(_SIDE * _SIDE)).all())


def _multiply_by_identity(out: ir.Array, first: int, dtype: DType) -> None:
    """Number the elements of A, B and the accumulator by where they should be. Each result is 4.5 times its number."""
    identity = ir.shared(ir.u32, _SIDE * _STRIDE)
    results = ir.shared(ir.f32, _SIDE * _SIDE)
    positions = [row * _SIDE + column for row, column in map(wgmma.pair_position, range(4))]
    numbers = [ir.cast(ir.ramp(position, 2), ir.f32) for position in positions]
    for position in positions:
        diagonal = ir.ramp(position % _SIDE, 2) == position // _SIDE
        identity[position // 2] = ir.bitcast(ir.cast(ir.where(diagonal, 1.0, 0.0), dtype), ir.u32)
    ir.barrier()
    total = ir.MmaAccumulator()
    total.assign(numbers)
    a = fragment_of(ir.pack([ir.bitcast(ir.cast(pair, dtype), ir.u32) for pair in numbers]), dtype)
    total.mma(a, ir.load_fragment(identity, 0, _STRIDE, "b", dtype))
    transposed = [ir.cast(ir.ramp(at % _SIDE, 2) * _SIDE + at // _SIDE, ir.f32) for at in positions]
    b = ir.pack([ir.bitcast(ir.cast(transposed[at], dtype), ir.u32) for at in (0, 2, 1, 3)])
    total.mma(ir.load_fragment(identity, 0, _STRIDE, "a", dtype), fragment_of(b, dtype, "b"))
    total.store(results, 0, _SIDE)
    ir.barrier()
    for position, pair in zip(positions, total.pairs()):
        out.store(first + position, results.load(position, 2) + pair * 0.5)
