"""Random graphs with random views: each operator agrees with its reference, and the fused graph with the unfused one.

A failure prints its graph. `pytest -m slow` runs many more seeds, larger tensors and every operator.
"""

from math import prod

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from random_graphs import WHOLE, Graph, Use

import opwright as ow
from opwright.check import values
from opwright.check.support import built_in
from opwright.check.trials import dtypes_of, formats_of
from opwright.compiler.signature import leaves, rebuilt
from opwright.ops.definition import OPERATORS, Data

#: Each makes one call: the operator, its arguments and its options.
RECIPES = []


def recipe(weight=1, smooth=False, sums=False):
    """`smooth` and `sums` are as in `Graph`."""
    return lambda function: RECIPES.extend([(function, smooth, sums)] * weight)


@recipe(3, smooth=True)
def arithmetic(g):
    x = g.pick()
    other = g.one_of(2, -0.5, 3) if g.chance(0.2) else g.beside(x)
    operator = g.one_of(ow.add, ow.subtract, ow.multiply, ow.maximum, ow.minimum)
    return operator, g.one_of((x, other), (other, x)), {}


@recipe(2, smooth=True)
def activation(g):
    return g.one_of(ow.tanh, ow.silu, ow.abs, ow.negative, ow.relu, ow.gelu, ow.copy), (g.pick(g.floats),), {}


@recipe(2)
def step_function(g):
    x = g.pick()
    if g.chance(0.5):
        return g.one_of(ow.less, ow.equal, ow.greater_equal, ow.count_equal), (x, g.beside(x, [g.dtype(x)])), {}
    return g.one_of(ow.isfinite, *(ow.floor, ow.round, ow.sign, ow.square) * (g.dtype(x) != "bool")), (x,), {}


@recipe()
def integer_arithmetic(g):
    x = g.pick(WHOLE)
    return g.one_of(ow.floor_divide, ow.remainder, ow.bitwise_xor, ow.bitwise_and), (x, g.beside(x, WHOLE)), {}


@recipe(2)
def conversion(g):
    return ow.cast, (g.pick(), g.one_of(*g.floats, *WHOLE)), {}


@recipe()
def selection(g):
    x = g.pick()
    return ow.where, (g.beside(x, ["bool"]), x, g.beside(x, [g.dtype(x)])), {}


@recipe(2, smooth=True, sums=True)
def reduction(g):
    x = g.pick(rank=1)
    axis = g.one_of(None, -1, g.axis(x), tuple(axis for axis in range(len(g.shape(x))) if g.chance(0.5)))
    return g.one_of(ow.sum, ow.sum, ow.mean, ow.max, ow.min), (x, axis), {"keepdims": g.chance(0.5)}


@recipe()
def ordering(g):
    x = g.pick(rank=1)
    if g.chance(0.2):
        return ow.top_k, (x, g.one_of(1, 2), g.axis(x)), {}
    return g.one_of(ow.argmax, ow.argmin, ow.any, ow.all, ow.sort, ow.argsort), (x, g.axis(x)), {}


@recipe(2, smooth=True, sums=True)
def along_rows(g):
    x = g.pick(g.floats, 1)
    if g.chance(0.5):
        return g.one_of(ow.softmax, ow.log_softmax, ow.cumsum), (x, g.one_of(-1, g.axis(x))), {}
    return g.one_of(ow.rms_norm, ow.layer_norm), (x, g.one_of(None, g.shaped(g.shape(x)[-1:], g.floats))), {"eps": 0.5}


@recipe(2, smooth=True, sums=True)
def product(g):
    x = g.pick(g.one_of(g.floats, g.floats, ["int32", "int8"]), 1)
    *batch, depth = g.shape(x)
    if g.chance(0.3):
        return ow.linear, (x, g.shaped((n := g.extent(), depth), g.floats), g.shaped((n,), g.floats)), {}
    return ow.matmul, (x, g.shaped((*batch[: -g.chance(0.5)], depth, g.extent()), [g.dtype(x)])), {}


@recipe(smooth=True, sums=True)
def quantised_product(g):
    depth, earlier = g.one_of(32, 96), [step[1][0] for step in g.steps if step[0] is ow.linear]
    x = earlier[-1] if earlier and g.chance(0.5) else g.shaped((g.one_of(1, 1, 3, 9), depth), g.floats)
    shape = (g.extent(), g.shape(x)[-1])
    if shape[1] % 32:
        return ow.copy, (x,), {}
    return ow.linear, (x, g.quantised(shape, g.one_of("q8_0", "q4_0"))), {}


@recipe(smooth=True, sums=True)
def attention(g):
    q = g.pick(g.floats, 3)
    heads, queries, dim = g.shape(q)[-3:]
    k, v = (g.shaped((g.one_of(1, heads), g.extents[0], width), g.floats) for width in (dim, g.extent()))
    mask = g.shaped((queries, g.extents[0]), ["bool"]) if g.chance(0.3) else None
    return ow.attention, (q, k, v), {"causal": g.chance(0.5), "mask": mask, "scale": 0.05}


@recipe(2, smooth=True)
def joining(g):
    x = g.pick(rank=1)
    axis, shape = g.axis(x), list(g.shape(x))
    if g.chance(0.4):
        return g.one_of((ow.stack, ([x, g.shaped(shape, [g.dtype(x)])], axis), {}), (ow.split, (x, [1, 3], axis), {}))
    shape[axis] = g.one_of(0, 1, 4, shape[axis])
    return ow.concatenate, ([x, g.shaped(shape, [g.dtype(x)]), x][: g.one_of(2, 3)], axis), {}


@recipe(2, smooth=True)
def moving(g):
    x = g.pick(rank=1)
    widths = [(g.one_of(0, 0, 1, 4), g.one_of(0, 0, 3)) for _ in g.shape(x)]
    return g.one_of(
        (ow.pad, (x, widths, g.one_of("constant", "edge", "reflect", "wrap")), {}),
        (ow.roll, (x, g.one_of(1, -3, 4), g.one_of(None, g.axis(x))), {}),
        (ow.tile, (x, g.one_of((2,), (2, 1))), {}),
        (ow.repeat, (x, 2, g.axis(x)), {}),
        (g.one_of(ow.tril, ow.triu), (x, g.one_of(0, 1, -2)), {}),
    )


@recipe()
def gathering(g):
    x = g.pick(rank=1)
    indices = g.shaped(g.one_of((), (g.extent(),), (2, 4)), ["int32", "int64", "uint32"])
    return ow.gather, (x, indices, g.axis(x), "zero"), {}


@recipe(2)
def writing(g):
    states = [number for number, x in enumerate(g.values) if isinstance(x, ow.State)]
    state = Use(g.one_of(*states)) if states and g.chance(0.8) else g.new((g.extent(), g.extent()), state=True)
    axis, shape = g.one_of(0, 1), list(g.shape(state))
    positions = g.rng.permutation(shape[axis] + 1)[: g.extent()]
    shape[axis] = len(positions)
    rows = g.shaped(shape, g.one_of(None, [g.dtype(state)]))
    return ow.write_rows, (Use(state.number, whole=True), rows, g.given(positions, "int32"), axis, "drop"), {}


def any_operator(g):
    """One of an operator's own cases, with values of the graph wherever the case leaves them open."""
    while True:
        operator = OPERATORS[g.one_of(*built_in())]
        case = g.one_of(*operator.definition.cases)
        tensors = [x for x in leaves(case[:2]) if isinstance(x, Data)]
        dtype, plain = g.one_of(*dtypes_of(operator, case)), not (case.accuracy or formats_of(case))
        known = g.device.capabilities.float64 or "float64" not in (dtype, *(x.dtype for x in tensors))
        if tensors and plain and known and all(prod(x.shape) < 1 << 15 and not x.state for x in tensors):
            break

    def filled(x):
        if not isinstance(x, Data):
            return x
        own = x.dtype or dtype
        if x.values is None:
            return g.shaped(x.shape, [own])
        return g.given(values.decode(values.fill(x, own, "ordinary", g.rng), own), own)

    return operator, *rebuilt(case[:2], filled)


def check(seed, device, steps=8, recipes=RECIPES, **options):
    g = Graph(seed, device, **options)
    while len(g.steps) < steps:
        make, g.smooth, sums = g.one_of(*recipes)
        g.add(*make(g), sums)
    g.check_fused()


@pytest.mark.parametrize("seed", range(12))
def test_on_the_cpu(seed):
    check(seed, ow.device("cpu"))


def test_on_each_device(device):
    check(100 + ow.devices().index(device), device, steps=4)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1000, 1200))
def test_many_seeds(device, seed):
    recipes = [*RECIPES, *[(any_operator, False, True)] * (seed % 2 * len(RECIPES))]
    check(seed, device, 12, recipes, most=1 << 19 if seed % 10 == 0 else 1 << 12)


def views_of(x):
    """A reader's vector then runs along each axis in turn, backwards, in steps, across rows and along none."""
    turned = [x.transpose(*(other for other in range(x.ndim) if other != axis), axis) for axis in range(x.ndim - 1)]
    flat = x.reshape(x.size)
    return [*turned, flat, flat[::-1], x[..., 1::2], ow.broadcast_to(flat[-1:], 8)] if x.size >= 8 else []


@pytest.mark.slow
@pytest.mark.parametrize("name", built_in())
def test_a_formula_may_be_read_through_any_view(name, device):
    operator, rng = OPERATORS[name], np.random.default_rng(0)
    for number, case in enumerate(operator.definition.cases):
        tensors, dtype = [x for x in leaves(case[:2]) if isinstance(x, Data)], dtypes_of(operator, case)[0]
        if any(x.state or prod(x.shape) > 1 << 15 for x in tensors):
            continue
        if formats_of(case) or "float64" in (dtype, *(x.dtype for x in tensors)) or not tensors:
            continue
        if not device.capabilities.float64 and any(x == "float64" for x in leaves(case[:2]) if isinstance(x, str)):
            continue

        def filled(x, dtype=dtype):
            own = isinstance(x, Data) and (x.dtype or dtype)
            return ow.tensor(values.decode(values.fill(x, own, "ordinary", rng), own), own, device) if own else x

        args, kwargs = rebuilt(case[:2], filled)

        def viewed(args=args, kwargs=kwargs):
            return views_of(next(iter(leaves(operator(*args, **kwargs)))))

        for at, wanted in enumerate(viewed()):
            reader = ow.compile(lambda at=at, viewed=viewed: ow.maximum(view := viewed()[at], view))
            if name in reader.explain().kernels[-1].operators:
                assert_allclose(reader().numpy(), wanted.numpy(), 1e-5, 1e-5, err_msg=f"case {number}, view {at}")


@pytest.mark.parametrize("call", [lambda x: ow.conv1d(x, x[0, :, None, :2], groups=8), lambda x: ow.fold(x, [7], 2)])
def test_a_reader_may_run_across_the_channels_of_a_window(call):
    x = ow.tensor(np.arange(48, dtype=np.float32).reshape(1, 8, 6))
    assert_array_equal(ow.compile(lambda x: -call(x).transpose(0, 2, 1))(x), -call(x).numpy().transpose(0, 2, 1))
