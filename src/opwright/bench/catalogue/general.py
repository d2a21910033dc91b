"""The operators that NumPy has too, and the activations."""

from collections.abc import Iterator
from dataclasses import replace

from opwright.bench.catalogue.describing import Scale, distinct, size_of, timed
from opwright.bench.workloads import Workload
from opwright.ops.definition import case, data

_OF_ANY = (
    "abs", "ceil", "cos", "elu", "erf", "exp", "expm1", "floor", "hardsigmoid", "hardswish", "isfinite", "isinf",
    "isnan", "leaky_relu", "negative", "relu", "sigmoid", "sign", "silu", "sin", "softplus", "square", "tanh", "trunc",
)  # fmt: skip
_OF_POSITIVE = ("log", "log1p", "log2", "reciprocal", "rsqrt", "sqrt")
_OF_TWO = (
    "add", "subtract", "multiply", "divide", "equal", "not_equal", "less", "less_equal", "greater", "greater_equal",
    "maximum", "minimum", "fdim",
)  # fmt: skip
_VOCABULARY = 128256


def _elementwise(s: Scale) -> Iterator[Workload]:
    x, positive, whole = s.rows(), s.rows(within=(0.1, 10)), s.rows(dtype="int32")
    yield from (timed(name, case(x)) for name in _OF_ANY)
    yield from (timed(name, case(positive)) for name in _OF_POSITIVE)
    yield from (timed(name, case(x, x)) for name in _OF_TWO)
    yield from (timed(name, case(x, positive)) for name in ("floor_divide", "remainder"))
    yield from (timed(name, case(whole, whole)) for name in ("bitwise_and", "bitwise_or", "bitwise_xor"))
    yield timed("tan", case(s.rows(within=(-1.5, 1.5))))
    yield timed("invert", case(whole))
    yield timed("add", case(x, data(x.shape[-1])))
    yield timed("multiply", case(x, 0.125))
    yield timed("pow", case(positive, x))
    yield timed("fma", case(x, 0.5, 2.0))
    yield timed("where", case(s.rows(dtype="bool"), x, x))
    yield timed("clip", case(x, -1.0, 1.0))
    yield timed("round", case(x, ties="away"))
    yield timed("heaviside", case(x, 0.0))
    yield timed("xielu", case(x, 0.8, 0.8))
    yield from (timed(name, case(x, x)) for name in ("reglu", "swiglu", "swiglu_oai"))
    yield timed("swiglu", case(x, x, limit=2.0))
    for form, tolerance in (("none", 0), ("tanh", 1e-3), ("quick", 1e-3)):  # ggml has float16 tables for the last two
        yield timed("gelu", case(x, approximate=form), tolerance=tolerance)
        yield timed("geglu", case(x, x, approximate=form), tolerance=tolerance)


def _reductions(s: Scale) -> Iterator[Workload]:
    x, ranked = s.rows(), s.rows(values=distinct)
    yield from (timed(name, case(x, -1)) for name in ("sum", "mean", "max", "min", "var"))
    yield from (timed(name, case(x, -1)) for name in ("cumsum", "cumprod", "logcumsumexp"))
    yield timed("sum", case(s.rows(within=(0, 1))), split=())
    yield timed("sum", case(x, 0), split=())
    yield timed("count_equal", case(*[s.rows(dtype="int32", within=(0, 10))] * 2), split=())
    yield timed("prod", case(s.rows(within=(0.99, 1.01)), -1))
    yield from (timed(name, case(s.rows(dtype="bool"), -1)) for name in ("any", "all"))
    yield from (timed(name, case(ranked, -1)) for name in ("argmax", "argmin"))
    logits = data(1, s.width(_VOCABULARY), values=distinct)
    yield timed("argmax", case(logits, -1))
    yield timed("sort", case(logits))
    yield timed("argsort", case(logits, descending=True))
    yield timed("top_k", case(logits, 40))
    experts = data(s.tokens, 128, values=distinct)
    yield timed("argsort", case(experts, descending=True))
    yield timed("top_k", case(experts, 8))


def _movement(s: Scale) -> Iterator[Workload]:
    x = s.rows()
    maps = s.maps(128, 128, 128)
    yield from (timed(name, case(x.shape)) for name in ("zeros", "ones"))
    yield timed("full", case(x.shape, 1.5))
    yield timed("arange", case(0.0, float(min(x.shape[0] * x.shape[1], 1 << 24))))
    yield timed("linspace", case(0.0, 1.0, x.shape[0] * x.shape[1]))
    yield timed("copy", case(x))
    for dtype in ("float32", "float16"):
        turned = timed("copy", case(s.rows(dtype=dtype)), split=())
        yield replace(turned, detail=f"{turned.detail}, transposed", call=lambda function, x: function(x.T))
    yield timed("cast", case(x, "float16"), tolerance=1e-3)
    yield timed("cast", case(s.rows(dtype="float16"), "float32"))
    yield timed("concatenate", case([x, x], -1))
    yield timed("concatenate", case([maps, maps], 1))
    yield timed("stack", case([x, x], 1))
    yield timed("split", case(x, 4, -1), read=0)
    yield from (timed("pad", case(maps, ((0, 0), (0, 0), (1, 1), (1, 1)), mode)) for mode in ("constant", "wrap"))
    yield timed("interpolate", case(s.maps(128, 64, 64), (s.width(128), s.width(128))))
    yield timed("interpolate", case(s.maps(3, 1080, 1920), (s.width(384), s.width(384)), "bilinear", antialias=True))
    rows = s.rows(1024)
    cache = data(2 * s.tokens, rows.shape[1], dtype="float16", state=True)
    places = data(s.tokens, dtype="int32", values=distinct)
    # On a GPU, mode="raise" would synchronise with the host after each call.
    write = case(cache, rows, places, mode="drop" if s.gpu else "raise")
    yield timed("write_rows", write, split=(), read=size_of(data(*rows.shape, dtype="float32")) * 3 // 2)


def _arranging(s: Scale) -> Iterator[Workload]:
    x = s.rows()
    part = s.rows(1024)
    squares = data(s.tokens // 4, 128, 128)
    width = x.shape[1]
    yield timed("tile", case(part, (1, 4)))
    yield timed("repeat", case(data(s.tokens, s.width(8), 128), 4, 1))
    yield timed("roll", case(s.maps(64, 64, 512), (3, 3), (1, 2)))
    yield timed("roll", case(x, 3, -1))
    yield from (timed(name, case(squares)) for name in ("tril", "triu"))
    yield timed("diag_embed", case(data(s.tokens // 4, 128)))
    for accumulate in (False, True):
        yield timed("as_strided_scatter", case(x, part, (width, 1), part.shape[1], accumulate=accumulate), split=())
    # On a GPU, mode="raise" would synchronise with the host after each call.
    count = s.tokens // 2
    heads = s.width(32)
    cache = data(heads, 4 * count, 128, dtype="float16", state=True)
    places = data(heads, count, 1, dtype="int32", values=lambda rng, shape: 4 * distinct(rng, shape[:2]))
    write = case(cache, places, data(heads, count, 128), 1, "drop" if s.gpu else "raise")
    yield timed("put_along_axis", write, read=6 * heads * count * 128)
    take = case(data(*cache.shape), places, 1, "zero" if s.gpu else "raise")
    yield timed("take_along_axis", take, read=4 * heads * count * 128)


def workloads(scale: Scale) -> Iterator[Workload]:
    for subject in (_elementwise, _reductions, _movement, _arranging):
        yield from subject(scale)
