"""Copies and prefetches one row of Q, K, V or the output on a CPU, whether or not it lies in a paged cache."""

from collections.abc import Iterator

from opwright import ir
from opwright.ir import Array, Value
from opwright.kernels.attention.paging import located
from opwright.kernels.core.launch import floor_power
from opwright.kernels.core.map import last_vector
from opwright.kernels.core.sources import LINE_BYTES, At, Source


def columns(width: int) -> Iterator[Value]:
    lanes = min(ir.capabilities().vector_lanes, floor_power(width))
    for column in ir.loop(0, width, lanes):
        yield ir.ramp(last_vector(column, width, lanes), lanes)


def copy_row(source: Source, at: At, array: Array, start: Value) -> None:
    source, at = located(source, at)
    for column in columns(source.shape[-1]):
        array[start + column] = source[(*at, column)]


def prefetch_row(source: Source, at: At, width: int = 0) -> None:
    width = width or source.shape[-1]
    source, at = located(source, at)
    for column in range(0, width, LINE_BYTES // source.dtype.itemsize):
        source.prefetch((*at, column))
