"""Indexing by data, einsum, random numbers and the rarer math functions."""

from collections.abc import Iterator

from opwright.bench.catalogue.describing import Scale
from opwright.bench.workloads import Workload


def workloads(s: Scale) -> Iterator[Workload]:
    yield from ()
