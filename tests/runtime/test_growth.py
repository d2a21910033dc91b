"""Compiling takes work in proportion to a function's size, and no kernel passes its device's limits."""

import random
import sys
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest

import opwright as ow
from opwright import lang
from opwright.backends.device import ALIGNMENT
from opwright.compiler import arena
from opwright.ir.nodes import walk
from opwright.kernels.core.launch import Ref

GRID = np.arange(256, dtype=np.float32).reshape(8, 32)
#: A step of a chain, for NumPy or for opwright.
STEPS = {
    "pad": lambda xp, x, turn: xp.pad(x, 1)[2:, 2:],
    "roll": lambda xp, x, turn: xp.roll(x, 1, turn % 2),
    "reflect": lambda xp, x, turn: xp.pad(x, 2, "reflect")[1:-3, 3:-1] + 1,
    "concatenate": lambda xp, x, turn: xp.concatenate([x[:, 1:], xp.ones((8, 1), dtype="float32")], 1),
    "tile": lambda xp, x, turn: xp.tile(x, (1, 2))[:, 5:37],
}


def chain(xp, step, length):
    def function(x):
        for turn in range(length):
            x = STEPS[step](xp, x, turn)
        return x

    return function


@pytest.mark.parametrize("step", STEPS)
def test_the_code_of_a_chain_of_moves_grows_with_its_length(step):
    def instructions(length):
        launches = ow.compile(chain(ow, step, length))._launches(ow.tensor(GRID))
        return sum(1 for launch in launches for _ in walk(launch.build("kernel").body))

    assert instructions(12) < 3 * instructions(6) and instructions(48) < 5 * instructions(12)
    np.testing.assert_array_equal(ow.compile(chain(ow, step, 14))(GRID), chain(np, step, 14)(GRID))


def lines_run(function, *args):
    """A measure of work that does not depend on the machine."""
    count = 0

    def counter(frame, event, arg):
        nonlocal count
        count += 1
        return counter

    outer = sys.gettrace()
    sys.settrace(counter)
    try:
        function(*args)
    finally:
        sys.settrace(outer)
    return count


def _writes(x, state, n):
    for turn in range(n):
        state.assign(state.value + turn)


WIDE = {
    "outputs": lambda x, state, n: [x + turn for turn in range(n)],
    "concatenation": lambda x, state, n: ow.concatenate([ow.sum(x + turn)[None] for turn in range(n)]),
    "index checks": lambda x, state, n: [ow.gather(x, x.astype("int32") + turn % 2, 0) * turn for turn in range(n)],
    "writes": _writes,
}


@pytest.mark.parametrize("name", WIDE)
def test_a_wide_function_takes_work_in_proportion_to_its_width(name):
    function, given = ow.compile(WIDE[name]), (ow.zeros(4), ow.State(ow.zeros(4)))
    for n in (72, 432):
        ow.compile(WIDE[name])(*given, n)  # so that no kernel is built while the work is counted
    small, large = (lines_run(function, *given, n) for n in (72, 432))
    assert large < 6.5 * small


def test_so_do_the_passes_on_a_deep_network():
    w, filters = ow.ones((16, 16)), ow.ones((16, 16, 3, 3))

    def network(x, n):
        for _ in range(n):
            x = (ow.conv2d(ow.pad(x, ((0, 0), (0, 0), (1, 1), (1, 1))), filters) * w[0, :, None, None]).transpose(
                0, 2, 3, 1
            )
            y = ow.copy(x * ow.rsqrt(ow.mean(x * x, -1, keepdims=True)))
            q, k, v = (ow.copy(y @ each) + w[0] for each in (w, w.T, w[::-1]))
            y = ow.softmax(q @ k.transpose(0, 1, 3, 2)) @ v
            x = (x + y * ow.sigmoid(y)).transpose(0, 3, 1, 2)
        return x

    launches = ow.compile(network)._launches
    x = ow.zeros((1, 16, 4, 4))
    launches(x, 1)
    assert lines_run(launches, x, 24) < 6.2 * lines_run(launches, x, 4)


def _fallbacks(device, n):
    def function(x):
        for _ in range(n):
            x = (x.astype("float64") + 1).astype("float32") * 2
        return x

    return function


def _reads_before_writes_to_other_states(device, n):
    read, written = ([ow.State(ow.zeros(4, device=device)) for _ in range(n)] for _ in range(2))

    def function(x):
        products = [state.value * x for state in read]
        for state in written:
            state.assign(x)
        return [product + 1 for product in products]

    return function


@pytest.mark.parametrize("make", [_fallbacks, _reads_before_writes_to_other_states])
def test_so_does_one_with_many_segments_or_states(twin, make, monkeypatch):
    monkeypatch.delenv("OPWRIGHT_NO_FALLBACK", raising=False)
    device = twin(float64=False)
    x = ow.zeros(4, device=device)
    ow.compile(make(device, 4))._launches(x)  # so that no module is imported while the work is counted
    small, large = (lines_run(ow.compile(make(device, n))._launches, x) for n in (24, 144))
    assert large < 6.2 * small


@pytest.mark.slow
def test_ten_thousand_parts_are_joined():
    joined = ow.compile(lambda x: ow.concatenate([x + turn for turn in range(10_000)]))(ow.zeros(1))
    np.testing.assert_array_equal(joined, np.arange(10_000))


@pytest.mark.parametrize("seed", range(20))
def test_the_arena_keeps_live_buffers_apart_and_barriers_stand_at_every_hazard(seed):
    rng, limit = random.Random(seed), 40 * ALIGNMENT
    sizes = {buffer: rng.randint(0, 9 * ALIGNMENT) for buffer in range(60)}
    uses = [{b: rng.random() < 0.4 for b in rng.sample(range(at // 2, at // 2 + 10), 2)} for at in range(100)]
    arguments = [
        SimpleNamespace(refs=list(map(Ref, use)), arrays=[SimpleNamespace(writable=x) for x in use.values()])
        for use in uses
    ]
    launches = [SimpleNamespace(arguments=each) for each in arguments]
    places, arenas = arena.lay_out(launches, sizes, limit)

    def overlap(a, b):
        a, b = places[a], places[b]
        return a.owner == b.owner and a.start < b.stop and b.start < a.stop

    assert all(sizes[b] <= stop - start and stop <= arenas[at] <= limit for b, (at, start, stop) in places.items())
    assert sum(arenas) < sum(sizes.values()) / 2
    since = []
    for at, (use, barrier) in enumerate(zip(uses, arena.barriers(launches, places.__getitem__))):
        alive = set().union(*uses[: at + 1]) & set().union(*uses[at:])
        assert not any(overlap(a, b) for a in alive for b in alive if a != b)
        hazard = any(overlap(a, b) and (use[a] or wrote) for a in use for b, wrote in since)
        assert barrier == (hazard or at == 0)
        since = [*([] if hazard else since), *use.items()]


def _many_operands():
    rng = np.random.default_rng(0)
    return [rng.integers(9, size=(2, 3, 2 + n, 5)).astype(np.float32) for n in range(48)]


CROWDED = {
    "concatenation": lambda xp, parts: xp.concatenate(parts, 2),
    "sum of views": lambda xp, parts: sum(part[:, ::-1, :2].transpose(1, 0, 3, 2) for part in parts),
    "independent maps": lambda xp, parts: xp.stack([a[:, :, :2] * b[:, :, -2:] for a, b in pairwise(parts)]),
}


@pytest.mark.parametrize("name", CROWDED)
def test_no_kernel_has_more_arguments_than_its_device_takes(device, twin, name):
    arrays = _many_operands()
    function = ow.compile(lambda parts: CROWDED[name](ow, parts))
    for place in (device, twin(device, max_arguments=40)):
        parts = [ow.tensor(array, device=place) for array in arrays]
        counts = [2 * len(x.arguments.refs) + len(x.arguments.values) + 1 for x in function._launches(parts)]
        assert max(counts) <= place.capabilities.max_arguments
        np.testing.assert_array_equal(function(parts), CROWDED[name](np, arrays))
    assert device.backend not in ("opencl", "sycl") or device.capabilities.max_arguments <= 255  # SPIR-V's limit


def test_one_formula_with_too_many_operands_is_refused(twin):
    parts = [ow.ones(4, device=place) for place in [twin(max_arguments=64)] for _ in range(40)]
    with pytest.raises(RuntimeError, match="more than the device's 64 kernel arguments"):
        ow.compile(lambda parts: lang.elementwise(lambda *x: sum(x), *parts, dtype="float32"))(parts)
