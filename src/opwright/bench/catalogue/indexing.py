"""Indexing by data, einsum, random numbers and the rarer math functions."""

from collections.abc import Iterator

from opwright.bench.catalogue.describing import Scale, timed
from opwright.bench.workloads import Workload
from opwright.ops.definition import case


def _elementwise(s: Scale) -> Iterator[Workload]:
    x = s.rows()
    above_one = s.rows(within=(1, 10))
    yield from (timed(name, case(x)) for name in ("atan", "sinh", "cosh", "asinh", "exp2", "erfc"))
    yield from (timed(name, case(s.rows(within=(-0.999, 0.999)))) for name in ("asin", "acos", "atanh", "erfinv"))
    yield from (timed(name, case(above_one)) for name in ("acosh", "log10", "lgamma"))
    yield from (timed(name, case(x, x)) for name in ("atan2", "copysign", "hypot", "logaddexp"))
    yield timed("fmod", case(x, above_one))
    whole = s.rows(dtype="int32")
    counts = s.rows(dtype="int32", within=(1, 20))
    yield from (timed(name, case(whole, counts)) for name in ("left_shift", "right_shift", "trunc_divide"))
    yield timed("bitcast", case(whole, "uint32"))


def workloads(scale: Scale) -> Iterator[Workload]:
    for subject in (_elementwise,):
        yield from subject(scale)
