"""Arithmetic on run-time sizes, and their guards, against Python's own ints."""

import math
import operator
import pickle
import random

import numpy as np
import pytest

import opwright as ow
from opwright import sizes
from opwright.sizes import Scope

ARITHMETIC = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, sizes.least, sizes.most]
BRANCHING = [min, max, lambda a, b: a if a == b else abs(b), lambda a, b: a.bit_length() + (a <= b)]
BRANCHING += [lambda a, b: math.floor(a / 3 + 0.5) + (a / 7 > b), lambda a, b: len(range(a % 5)) + (b != 4)]


def program(seed, *numbers):
    rng = random.Random(seed)
    values = [*numbers, 2, 3, 16, -1]
    for _ in range(7):
        function = rng.choice(ARITHMETIC * 4 + BRANCHING)
        values.append(function(rng.choice(values), rng.choice(values)))
    return values


def test_a_random_program_is_right_wherever_its_guards_hold():
    rng = random.Random(0)
    served = refused = 0
    for seed in range(400):
        scope = Scope()
        try:
            traced = program(seed, *(scope.symbol(at, rng.randint(2, 12)) for at in range(2)))
        except ZeroDivisionError:
            continue
        for _ in range(12):
            numbers = (rng.randint(2, 12), rng.randint(2, 12))
            binding = scope.bind(numbers)
            if binding is None or any(binding.broken_guards(scope)):
                refused += 1
                continue
            served += 1
            assert list(map(binding, traced)) == program(seed, *numbers)
            for size in traced:
                assert binding(size) % (sizes.gcd(size) or 1) == 0
    assert served > 1500 and refused > 500


def test_equal_sizes_are_one_object():
    scope = Scope()
    batch, length = scope.symbol(0, 3), scope.symbol(1, 17)
    assert (length + 2 - 3) // 1 + 1 is length
    assert batch * length * 384 // (12 * batch) is 32 * length
    assert 8 * (batch + 1) * (length + 3) // (2 * length + 6) is 4 * batch + 4
    assert (length + 1) // 2 is (1 + length) // 2
    assert sizes.gcd(96 * length + 32, 64) == 32
    assert not sizes.same(length, 17)
    assert [size for size in scope.guarded if not size.low < 2 < size.high] == []


@pytest.mark.parametrize(
    "use",
    [int, float, range, hash, math.sqrt, np.zeros, pickle.dumps, ow.tensor, lambda n: n in {2, 3}, lambda n: "ab" * n],
)
def test_what_needs_a_plain_int_pins_it(use):
    scope = Scope()
    size = scope.symbol(0, 5)
    f"an error's text, such as {size} or {(size, 1)}, does not"
    assert not any(scope.bind([6]).broken_guards(scope))
    (lambda: use(size))()
    assert any(scope.bind([6]).broken_guards(scope))
