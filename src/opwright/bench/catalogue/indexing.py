"""Indexing by data, einsum, random numbers and the rarer math functions."""

from collections.abc import Iterator
from math import prod

import numpy as np

from opwright.bench.catalogue.describing import Scale, distinct, timed
from opwright.bench.workloads import Workload
from opwright.ops.definition import case, data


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


def _scatters(s: Scale) -> Iterator[Workload]:
    x = s.rows(1024)
    tokens, width = x.shape
    rows = data(tokens, dtype="int32", within=(0, tokens))
    yield timed("index_reduce", case(x, rows, x, "sum"), split=())
    columns = s.rows(1024, dtype="int32", within=(0, width))
    yield from (timed("scatter_reduce", case(x, columns, x, reduce, 1)) for reduce in ("sum", "amax"))
    yield timed("scatter_reduce", case(x, s.rows(1024, dtype="int32", values=distinct), x, None, 1))
    side = min(tokens, width)
    pairs = data(tokens * 64, 2, dtype="int32", within=(0, side))
    yield timed("scatter_nd", case(x, pairs, data(tokens * 64), "sum"), split=())
    yield timed("gather_nd", case(x, pairs), split=(), read=12 * tokens * 64)


def _selections(s: Scale) -> Iterator[Workload]:
    x = s.rows(1024)
    count = prod(x.shape)
    yield from (
        timed(name, case(s.rows(1024, dtype="bool"), size=count // 2), split=()) for name in ("nonzero", "argwhere")
    )
    yield timed("compress", case(data(count, dtype="bool"), x, size=count // 2), split=())
    tokens = data(count // 4, dtype="int32", within=(0, 1000))
    yield timed("unique", case(tokens, return_inverse=True, return_counts=True, size=1000), split=())
    yield timed("bincount", case(tokens, size=1000), split=())
    edges = data(1000, values=lambda rng, shape: np.sort(rng.normal(size=shape)))
    yield timed("searchsorted", case(edges, x), split=(1,))


def _others(s: Scale) -> Iterator[Workload]:
    yield from (timed(name, case(s.rows().shape, 1)) for name in ("random_bits", "random_uniform", "random_normal"))
    heads = data(s.images, s.prompt, s.width(16), 64)
    yield timed("einsum", case("bqhd,bkhd->bhqk", heads, heads), flops=2 * prod(heads.shape) * s.prompt)
    yield timed("det", case(data(s.prompt * 64, 3, 3, special=False)))
    yield timed("slogdet", case(data(s.images, 96, 96, special=False)))


def workloads(scale: Scale) -> Iterator[Workload]:
    for subject in (_elementwise, _scatters, _selections, _others):
        yield from subject(scale)
