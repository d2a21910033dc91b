"""Reads a vector of keys from a quantised paged cache, for decode on a CPU.

The cache interleaves as many rows as a vector has lanes, so reading along one row would gather. Instead the words of
all those rows are loaded whole and transposed in registers, which leaves each row's codes side by side.
"""

from opwright import ir
from opwright.ir import Int, Value
from opwright.kernels.core.launch import ceil_div
from opwright.kernels.core.sources import LINE_BYTES, At, Quantized
from opwright.kernels.core.transpose import transpose
from opwright.quant.formats import UNIT
from opwright.quant.packing import Factors, dequantize


class UnpackedRows:
    """The codes and the factors of one set of interleaved rows, on the stack."""

    def __init__(self, pool: Quantized) -> None:
        self._pool = pool
        self._form = pool.packing.format
        self._lanes = pool.packing.interleave
        #: The units whose words fill whole squares.
        self._step = ceil_div(4 * self._lanes, UNIT)
        #: Codes in a row, with its padding.
        self._pitch = ceil_div(pool.packing.units, self._step) * self._step * UNIT
        self._codes = ir.private(ir.u8, self._lanes * self._pitch)
        self._factors = [ir.private(ir.f32, self._pitch // self._form.group * self._lanes) for _ in Factors._fields]
        self._has_minimum = False

    def take(self, first: At, following: At) -> None:
        """Unpack the set that starts at [KV head, slot] `first`, and prefetch the one that starts at `following`."""
        pool, lanes = self._pool, self._lanes
        packing = pool.packing
        for line in ir.loop(0, lanes * packing.row_bytes, LINE_BYTES):
            pool.buffer.prefetch(pool.number(following) * packing.row_bytes + line)
        rows = pool.row(ir.ramp(pool.number(first) // lanes * lanes, lanes))
        for start in ir.loop(0, packing.units, self._step):
            words = []
            for unit in (start + at for at in range(self._step)):
                loaded = rows.load(ir.minimum(unit, packing.units - 1))
                words += packing.codes(loaded)
                self._keep_factors(packing.factors(loaded), unit)
            for at in range(0, len(words), lanes):
                for row, vector in enumerate(transpose(words[at : at + lanes])):
                    self._codes.store(row * self._pitch + start * UNIT + 4 * at, ir.bitcast(vector, ir.u8))

    def _keep_factors(self, groups: list[Factors], unit: Value) -> None:
        self._has_minimum = groups[0].minimum is not None
        for number, factors in enumerate(groups):
            for array, factor in zip(self._factors, factors):
                if factor is not None:
                    array.store((unit * len(groups) + number) * self._lanes, factor)

    def vector(self, row: Value, column: Int) -> Value:
        """Of float32, from a row of the set that was last taken."""
        codes = self._codes.load(row * self._pitch + column, self._lanes)
        scale, minimum = (array[column // self._form.group * self._lanes + row] for array in self._factors)
        return dequantize(self._form, ir.cast(codes, ir.u32), Factors(scale, minimum if self._has_minimum else None))
