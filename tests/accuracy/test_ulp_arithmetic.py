"""The arithmetic of the accuracy sweep: errors, references, rounding and inputs."""

import mpmath
import numpy as np
import pytest

from opwright import backends, ir
from opwright.backends.builtin_math import builtins_of, opencl_limit
from opwright.check.ulp import inputs
from opwright.check.ulp.formats import FORMATS
from opwright.check.ulp.functions import FUNCTIONS
from opwright.check.ulp.judge import Judge

F32, F16, BF16 = FORMATS.values()


def judged(name, operands, result, form=F32, limit=None, **options):
    judge = Judge(FUNCTIONS[name], form, limit or opencl_limit(name, form.dtype), **options)
    found = judge.examine([np.array([float(x)]) for x in operands], [np.array([float(result)])])
    return float(found.errors.sum()), bool(found.wrong.any()), found.settled


@pytest.mark.parametrize(
    ("name", "operands", "result", "error", "wrong"),
    [
        ("sqrt", [4], 2, 0, False),
        ("sqrt", [4], 2 + 2**-22, 2, False),  # at a power of two, the unit is the gap below
        ("sqrt", [4], 2 + 2**-21, 4, True),
        ("sqrt", [9], 3 + 3 * 2**-22, 3, False),
        ("sqrt", [9], 3 - 4 * 2**-22, 4, True),
        ("sqrt", [-1], -np.nan, 0, False),
        ("sqrt", [-1], 0, np.inf, True),
        ("sqrt", [1], np.nan, np.inf, True),
        ("sqrt", [-0.0], 0.0, np.inf, True),
        ("sqrt", [np.inf], F32.largest, np.inf, True),
        ("log", [0], np.inf, np.inf, True),
        ("divide", [F32.largest, 1], np.inf, 1, False),  # which counts as 2^128
        ("divide", [F32.largest, 0.25], np.inf, 0, False),
        ("divide", [2**-140, 1], 2**-140 + 2**-148, 2, False),
        ("divide", [2**-140, 1], 0, 512, True),
        ("add", [1, 2**-24], 1 + 2**-23, 0.5, True),
        ("fmax", [0.0, -0.0], -0.0, 0, False),
        ("isnan", [np.nan], 0, 1, True),
    ],
)
def test_error_follows_its_definition(name, operands, result, error, wrong):
    assert judged(name, operands, result)[:2] == (error, wrong)


def test_half_units():
    assert judged("divide", [65504, 1], np.inf, F16)[:2] == (1, False)
    assert judged("sqrt", [9], 3 + 2**-8, F16)[:2] == (2, True)
    assert judged("sqrt", [9], 3 + 2**-6, BF16)[:2] == (1, False)


def test_the_sign_of_an_underflow_binds_only_our_own_functions():
    assert judged("pown", [-(2**31), -5], 0.0)[1]
    assert not judged("pown", [-(2**31), -5], 0.0, signed_underflow=False)[1]
    assert judged("pown", [-0.0, 5], 0.0, signed_underflow=False)[1]
    assert judged("multiply", [-(2**-100), 2**-100], 0.0, signed_underflow=False)[1]


def test_flushing_excuses_subnormals_and_nothing_else():
    assert not judged("multiply", [2**-126, 0.5], 0, flushes=True)[1]
    assert not judged("multiply", [2**-127, 4], 0, flushes=True)[1]
    assert not judged("log", [2**-130], -np.inf, flushes=True)[1]
    assert judged("log", [2**-130], -np.inf)[1]
    assert judged("log", [2**-130], 0, flushes=True)[1]
    assert judged("multiply", [2**-126, 1], 0, flushes=True)[1]
    assert judged("multiply", [2**-126, 0.5], 2**-128, flushes=True)[1]


def test_mpmath_settles_what_float64_cannot():
    x = 1.5 * 2**-40  # whose sine is x in float64, and truly a little less
    assert judged("sin", [x], x - 4 * 2**-63)[1:] == (False, 1)
    assert judged("sin", [x], x + 4 * 2**-63)[1:] == (True, 1)
    # Both of these are 1 in float64, but the unit above 1 is twice that below.
    assert judged("exp", [2**-60], 1 + 2**-22)[1:] == (False, 1)
    assert judged("exp", [-(2**-60)], 1 + 2**-22)[1:] == (True, 1)


@pytest.mark.parametrize("function", [f for f in FUNCTIONS.values() if f.precisely], ids=lambda f: f.name)
def test_references_agree_with_mpmath(function):
    *_, batch = inputs.plan(function, F32, False, 0).batches
    operands = [F32.decode(x[::1009]) for x in batch]
    with np.errstate(all="ignore"):
        references = np.array(function.reference(F32, operands))
    usable = np.isfinite(operands).all(axis=0) & np.all(operands, axis=0)
    usable &= ((np.abs(references) > 1e-50) & (np.abs(references) < 1e40)).all(axis=0)
    assert usable.sum() > 20
    with mpmath.workprec(300):
        for at in np.flatnonzero(usable):
            truth = function.precisely(mpmath.mp, *(mpmath.mpf(x[at]) for x in operands))
            np.testing.assert_allclose(references[:, at], np.array(truth, float), rtol=2.0**-45)


def test_rounding_agrees_with_numpy():
    random = np.random.default_rng(0)
    x = np.concatenate([random.normal(size=9999) * 2.0 ** random.integers(-30, 20, 9999), np.arange(65400, 65600)])
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(F16.round(x), x.astype(np.float16))


def test_exhaustive_plans_reach_every_pattern():
    (x,) = next(inputs.plan(FUNCTIONS["exp"], BF16, False, 0).batches)
    assert x.tolist() == list(range(1 << 16))
    for name, form in (("exp", F32), ("fdim", F16)):
        assert inputs.plan(FUNCTIONS[name], form, True, 0)[:2] == (1 << 32, True)
        last = next(
            inputs.every_pattern(len(FUNCTIONS[name].operands), form, range(2**32 - inputs.BATCH, 2**32, inputs.BATCH))
        )
        joined = last[0] if form is F32 else last[0].astype(np.uint32) << 16 | last[1]
        np.testing.assert_array_equal(joined, np.arange(2**32 - inputs.BATCH, 2**32))


def test_samples_follow_the_seed():
    first, again, other = (list(inputs.plan(FUNCTIONS["pow"], F32, False, seed).batches)[1] for seed in (1, 1, 2))
    assert np.array_equal(first, again) and not np.array_equal(first, other)


def test_vulkan_is_held_to_its_own_limits():
    if not backends.status("vulkan").devices:
        pytest.skip("no Vulkan device")
    builtins = builtins_of(backends.find_device("vulkan"))

    def wrong(name, x, result):
        return judged(name, [x], np.float32(result), limit=builtins.limit(name, ir.f32))[1]

    unit = F32.ulp(np.exp([10.0]))[0]
    assert not wrong("exp", 10, np.exp(10) + 22 * unit) and wrong("exp", 10, np.exp(10) + 24 * unit)
    assert not wrong("log", 1, 2**-21) and wrong("log", 1, 2**-20) and wrong("log", 2.5, np.log(2.5) + 2**-21)
    assert not wrong("sin", 3, np.sin(3) + 2**-12) and wrong("sin", 3, np.sin(3) + 2**-10) and not wrong("sin", 4, 0)
    assert not wrong("tanh", 1e-8, 0) and wrong("tanh", 1, 0.76) and not wrong("tanh", 100, np.nan)
