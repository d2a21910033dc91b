"""TMA's descriptors. They are kernel arguments, which the driver encodes and which hold their buffer's address."""

import ctypes

import numpy as np

from opwright.backends.cuda.driver import check, cu
from opwright.backends.device import MapHeader, Step

_BYTES = 128
_ALIGNMENT = 64
_BOX_BYTES = 128


class TensorMap:
    def __init__(self, header: MapHeader, step: Step) -> None:
        self.buffer, self._itemsize, self._box, self._pixels, *sizes = header
        self._extents, self._strides = ([x if x >= 0 else int(step.scalars[~x]) for x in each] for each in sizes)
        self._memory = np.zeros(_BYTES + _ALIGNMENT, np.uint8)
        self.pointer = -(-self._memory.ctypes.data // _ALIGNMENT) * _ALIGNMENT
        self._view = cu.CUtensorMap(_ptr=self.pointer)
        self._address = 0

    def point_at(self, address: int) -> None:
        if not self._address:
            encoded = self._encoded(address)
            ctypes.memmove(self.pointer, encoded.getPtr(), _BYTES)
        elif address != self._address:
            self._address = 0  # unknown, should this be interrupted
            check(cu.cuTensorMapReplaceAddress(self._view, address))
        self._address = address

    def _encoded(self, address: int) -> cu.CUtensorMap:
        axes = len(self._extents)
        width = _BOX_BYTES // self._itemsize
        if self._pixels:
            lower, upper, steps = self._pixels
            encode = cu.cuTensorMapEncodeIm2col
            box = [list(lower), list(upper), width, *self._box]
        else:
            steps = [1] * (axes - 2)
            encode = cu.cuTensorMapEncodeTiled
            box = [[cu.cuuint32_t(extent) for extent in (width, *self._box, *steps)[:axes]]]
        result = encode(
            getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * self._itemsize}"),
            axes,
            address,
            [cu.cuuint64_t(extent) for extent in self._extents],
            [cu.cuuint64_t(stride * self._itemsize) for stride in self._strides],
            *box,
            [cu.cuuint32_t(step) for step in (1, *steps, 1)],
            cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        return check(result)
