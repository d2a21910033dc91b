"""Kernels that were planned for some sizes and run on others give what a plan for those very sizes gives."""

import random

import numpy as np
import pytest
from test_dynamic import RNG, agree, counted

import opwright as ow
from opwright.check.support import built_in
from opwright.compiler.signature import leaves, rebuilt
from opwright.ops.definition import OPERATORS, Data


def operands(case, dtype, extents, device):
    """A case's arguments, with other extents. An operand whose values are given keeps its own."""

    def made(item):
        if type(item) is not Data:
            return item
        shape = item.shape if item.values and not item.within else tuple(extents.get(n, n) for n in item.shape)
        values = item.values(RNG, shape) if item.values else RNG.uniform(-2, 4, shape)
        x = ow.tensor(np.asarray(values), item.dtype or dtype, device)
        return ow.State(x) if item.state else x

    def opened(item):
        return [opened(each) for each in item] if type(item) is list else item

    return rebuilt((opened(case.args), case.kwargs), made)


def try_other_sizes(name, device, most_cases):
    """Trace cases of an operator on open sizes, and call them with each size changed. Counts the calls on one plan."""
    operator = OPERATORS[name]
    rng = random.Random(name)
    reused = 0
    for case in rng.sample(operator.definition.cases, min(most_cases, len(operator.definition.cases))):
        dtypes = case.dtypes or operator.definition.dtypes
        given = [item for item in leaves((case.args, case.kwargs)) if type(item) is Data]
        plain = all((item.dtype or dtypes[0]) in ("float32", "int32", "int64", "bool") for item in given)
        if not given or not plain or any(item.state or np.prod(item.shape) > 1 << 18 for item in given):
            continue
        names = [[f"was {n}" for n in item.shape] for item in given]
        compiled, traces = counted(operator, dynamic=names)
        for extent in [None, *sorted({n for item in given for n in item.shape if n > 1})]:
            changed = {extent: extent and rng.choice([2, extent + 1, extent * 3 + 1, max(2, extent // 2 - 1)])}
            args, kwargs = operands(case, dtypes[0], changed, device)
            traces.clear()
            try:
                expected = operator(*args, **kwargs)
            except ow.Error as error:
                with pytest.raises(type(error)):
                    compiled(*args, **kwargs)
                continue
            agree(compiled(*args, **kwargs), expected)
            reused += not traces
    return reused


@pytest.mark.parametrize("name", ["attention", "concatenate", "conv1d", "cumsum", "matmul", "mean", "pad", "softmax"])
def test_common_operators_reuse_a_plan(name):
    assert try_other_sizes(name, "cpu", 6) > 0


@pytest.mark.slow
@pytest.mark.parametrize("name", built_in())
def test_every_operator_on_open_sizes(name, device):
    try_other_sizes(name, device, 8)


def channels_last(function):
    return lambda x, w: ow.relu(function(x.transpose(0, 3, 1, 2), w)).transpose(0, 2, 3, 1)


#: Functions with tilings, and their arguments' shapes. A letter is an open size.
TILED = {
    "linear": (lambda x, w: ow.gelu(ow.linear(x, w)), ("b", "m", 384), (520, 384)),
    "long sums": (ow.linear, ("m", 4096), (96, 4096)),
    "quantised": (lambda x, w: ow.linear(x.astype("float32"), ow.quantize(w, "q8_0")), ("m", 512), (256, 512)),
    "matmul": (ow.matmul, ("b", "m", "k"), ("b", "k", "n")),
    "transposed matmul": (lambda x, y: x.T @ y.T, ("k", "m"), ("n", "k")),
    "attention": (ow.attention, ("b", 4, "m", 64), ("b", 2, "n", 64), ("b", 2, "n", 64)),
    "causal": (lambda q, k: ow.attention(q, k, k, causal=True), (1, 3, "m", 128), (1, 3, "m", 128)),
    "masked": (lambda q, k, m: ow.attention(q, k, k, mask=m), (2, 2, "m", 32), (2, 2, "n", 32), (2, 1, 1, "n")),
    "decode": (lambda q, k: ow.attention(q, k, k), ("b", 8, 1, 64), ("b", 2, "n", 64)),
    "conv2d": (lambda x, w: ow.conv2d(x, w, padding=1, stride=2), ("b", 32, "h", "w"), (48, 32, 3, 3)),
    "NHWC conv2d": (channels_last(lambda x, w: ow.conv2d(x, w, padding=1)), ("b", "h", "w", 64), (64, 64, 3, 3)),
    "stem": (lambda x, w: ow.conv2d(x, w, padding=3, stride=2), ("b", 3, "h", "w"), (64, 3, 7, 7)),
    "depthwise": (lambda x, w: ow.conv2d(x, w, padding=1, groups=16), ("b", 16, "h", "w"), (16, 1, 3, 3)),
    "NHWC depthwise": (
        channels_last(lambda x, w: ow.conv2d(x, w, padding=1, groups=16)),
        ("b", "h", "w", 16),
        (16, 1, 3, 3),
    ),
    "conv1d": (lambda x, w: ow.conv1d(x, w, padding=6, dilation=3), ("b", 96, "m"), (96, 96, 5)),
    "upsampling": (lambda x, w: ow.conv_transpose1d(x, w, stride=4, padding=2), (1, 64, "m"), (64, 32, 8)),
    "resampling": (lambda x: ow.resample(x, scales=(300.0,), mode="linear"), (1, 9, "m")),
    "rows": (lambda x: (ow.softmax(x), ow.layer_norm(x), ow.cumsum(x, axis=-1), ow.max(x, axis=-1)), ("m", "n")),
    "columns": (lambda x: (ow.mean(x, axis=0), ow.cumsum(x, axis=0), ow.copy(x.T) + 1), ("m", "n")),
}
EXTENTS = {"b": (2, 3, 5), "h": (2, 7, 16, 33), "w": (2, 9, 24, 40)}
LENGTHS = (2, 3, 15, 16, 17, 63, 64, 65, 127, 200, 256, 301)


def try_tiled(name, device, dtype, calls):
    function, *shapes = TILED[name]
    rng = random.Random(name)
    names = [[n if isinstance(n, str) else None for n in shape] for shape in shapes]
    compiled, traces = counted(function, dynamic=names, precision="fast")
    sizes = {"b": 3, "h": 20, "w": 28, "m": 150, "n": 180, "k": 140}
    for _ in range(calls):
        values = [RNG.standard_normal([sizes.get(n, n) for n in shape], np.float32) for shape in shapes]
        args = [ow.tensor(each, dtype, device) for each in values]
        expected = function(*(x.to("cpu") for x in args))
        agree(compiled(*args), expected, 3e-4 if dtype == "float32" and name != "quantised" else 1e-2)
        sizes = {letter: rng.choice(EXTENTS.get(letter, LENGTHS)) for letter in sizes}
    assert len(traces) <= calls // 2


@pytest.mark.parametrize("name", ["linear", "masked", "NHWC conv2d", "upsampling", "rows"])
def test_a_tiling_is_right_at_sizes_that_it_was_not_chosen_for(name):
    try_tiled(name, "cpu", "float32", 6)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("name", TILED)
def test_every_tiling_on_open_sizes(name, dtype, device):
    try_tiled(name, device, dtype, 14)
