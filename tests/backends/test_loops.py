"""A long loop makes all its rounds, or the call says that the driver cut it short."""

import pytest

import opwright as ow
from opwright import lang


def _flat(at, x, count):
    total = lang.Variable(0.0)
    for _ in lang.loop(count):
        total.value = total.value + x[at]
    return total.value


def _nested(at, x, count):
    return lang.sum_over(count // 100, lambda _: lang.sum_over(100, lambda _: x[at]))


def _in_turn(at, x, count):
    return _flat(at, x, count // 2) + _flat(at, x, count // 2)


@pytest.mark.parametrize("formula", [_flat, _nested, _in_turn])
def test_a_hundred_thousand_rounds(device, formula):
    summed = ow.compile(lambda x, count: lang.indexed(formula, x.shape, x, count, dtype="float32"))
    x = ow.ones(3, device=device)
    try:
        assert summed(x, 100_000).numpy().tolist() == [100_000] * 3
    except ow.Error as error:
        assert isinstance(error, RuntimeError) and "65,535" in str(error) and "llvmpipe" in device.description
    assert summed(x, 30_000).numpy().tolist() == [30_000] * 3
