"""Each fault is planted in an implementation that passes without it, and the checker must find it."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import opwright as ow
from opwright import lang
from opwright.ops.definition import EXACT, Accuracy


def assert_caught(check, words="elements are wrong"):
    sound, faulty = check(False), check(True)
    assert sound.passed, sound
    assert any(words in failure.message for failure in faulty.failures), faulty
    return faulty


def test_an_aligned_ratio_that_divides_by_zero():
    def check(fault):
        def interpolate(x, size, mode="nearest", align_corners=False, antialias=False, scale_factor=None):
            size = np.atleast_1d(size)
            if mode != "bilinear" or not align_corners or scale_factor or len(size) > 2 or 0 in x.shape:
                raise NotImplementedError
            y = x.astype(np.float64)
            for axis, m in enumerate(size, -len(size)):
                n = y.shape[axis]
                ratio = np.float64(n - 1) / (m - 1 if fault else max(m - 1, 1))
                at = np.arange(m) * ratio
                low = np.nan_to_num(at).astype(int).clip(0, n - 1)
                t = (at - low).reshape(-1, *[1] * (-1 - axis))
                y = (1 - t) * y.take(low, axis) + t * y.take(np.minimum(low + 1, n - 1), axis)
            return y.astype(x.dtype)

        return ow.check.compare("interpolate", interpolate, case=r"float32/contiguous$")

    assert any(failure.worst.got == "nan" for failure in assert_caught(check).failures)


def test_a_mask_read_as_the_wrong_type():
    def check(fault):
        def softmax(x, axis=-1, *, mask=None, **options):
            if fault and mask is not None and mask.dtype == np.float16:
                mask = (mask.view(np.uint16).astype(np.uint32) << 16).view(np.float32)  # as bfloat16
            return ow.softmax(ow.tensor(x, device="cpu"), axis, mask=mask, **options).numpy()

        return ow.check.compare("softmax", softmax, case=r"float32/contiguous$")

    assert all("mask=float16" in failure.call for failure in assert_caught(check).failures)


def test_a_reflection_that_repeats_the_edge():
    def check(fault):
        def pad(x, left, right):
            return np.pad(x, [(0, 0)] * (x.ndim - 1) + [(left, right)], "symmetric" if fault else "reflect")

        return ow.check.compare(ow.pad_reflect_1d, pad)

    assert_caught(check)


def test_a_gather_that_mishandles_a_zero_stride():
    def check(fault):
        def gather(x, indices, axis=0, mode="raise"):
            if mode != "raise":
                raise NotImplementedError
            if fault and x.size and x.ndim > 1:  # it takes a stride of zero to mean "packed"
                x = as_strided(x, strides=[stride or x.itemsize * (n < 30) for stride, n in zip(x.strides, x.shape)])
            return np.take(x, indices.astype(np.int64), axis)

        return ow.check.compare(ow.gather, gather)

    assert all("broadcast" in failure.call for failure in assert_caught(check).failures)


def test_a_truncating_half_store(device):
    def check(fault):
        @ow.compile
        def add(a, b):
            return ow.cast(ow.cast(a, "float32") + b, "float16", rounding="zero" if fault else "nearest")

        return ow.check.compare(ow.add, add, device=device, case=r"/0/float16/contiguous$")

    assert assert_caught(check).failures[0].worst.ulps >= 0.5


def test_a_dropped_last_block(device):
    """Sums that must be exact show it, however loose the bound for rounded activations is."""

    def check(fault):
        @ow.compile
        def linear(x, w, bias=None):
            kept = x.shape[-1] - 32 * fault
            return ow.linear(lang.indexed(_first, x.shape, x, kept, dtype=x.dtype), w, bias)

        cases = ow.linear.definition.cases
        number = next(n for n, case in enumerate(cases) if case.accuracy and case.args[1].dtype == "q8_0")
        return ow.check.compare(ow.linear, linear, device=device, case=rf"/{number}/float32/contiguous$")

    assert_caught(check)


def _first(at, x, kept):
    return lang.where(at[-1] < kept, x[at], 0)


def copier(formula, size=37, dtype="float32", extra=0):
    """An operator that copies a vector with `formula(at, out, x)` at each of `size + extra` positions."""

    @ow.op(reference=lambda x: x, accuracy=EXACT, dtypes=(dtype,), cases=[ow.case(ow.data(size, special=False))])
    def planted(x):
        return lang.each(formula, (x.size + extra,), x, shape=x.shape, dtype=x.dtype)

    return planted


@pytest.mark.parametrize(("shift", "words"), [(0, "4 bytes past the end"), (1, "4 bytes before the start")])
def test_one_write_outside(device, shift, words):
    def check(fault):
        def copy(at, out, x):
            place = at[0] - shift * fault
            out[place] = x[lang.clamp(place, 0, x.shape[0] - 1)]

        return ow.check.run(copier(copy, extra=int(fault)), device=device, case="contiguous$")

    assert_caught(check, words)


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_one_unwritten_element(device, dtype):
    def check(fault):
        return ow.check.run(copier(_copy, dtype=dtype, extra=-fault), device=device, case="contiguous$")

    (failure,) = assert_caught(check).failures
    assert failure.message.startswith("1 of ")


def _copy(at, out, x):
    out[at] = x[at]


def test_an_unwritten_element_that_the_first_poison_happens_to_match(device):
    def check(fault):
        operator = copier(_copy, dtype="int8", extra=-fault)
        operator.definition = replace(operator.definition, cases=[ow.case(ow.literal([-1] * 5))])
        return ow.check.run(operator, device=device, case="contiguous$")

    assert_caught(check, "unwritten memory")


def test_a_read_of_scratch_that_nothing_wrote(device):
    def check(fault):
        @ow.op(reference=lambda x: x, accuracy=EXACT, dtypes=("int32",), cases=[ow.case(ow.data(9))])
        def planted(x):
            scratch = lang.each(_copy, (x.size - fault,), x * 0, shape=x.shape, dtype=x.dtype)
            return x + scratch

        return ow.check.run(planted, device=device, case="contiguous$")

    assert_caught(check)


def test_one_wrong_element_in_a_million(device):
    def check(fault):
        def copy(at, out, x):
            wrong = lang.cast(at[0] == 777_777, lang.u32) * int(fault)
            out[at] = lang.bitcast(lang.bitcast(x[at], lang.u32) ^ wrong, lang.f32)

        return ow.check.run(copier(copy, 1_000_000), device=device, case="contiguous$")

    (failure,) = assert_caught(check).failures
    assert failure.worst.position == (777_777,)
    assert failure.worst.ulps == 1


def test_a_changed_input():
    def check(fault):
        def add(a, b):
            if fault and isinstance(a, np.ndarray):
                a[...] = 0
            return a + b

        return ow.check.compare(ow.add, add, case="/0/int32/contiguous$")

    assert_caught(check, "changed input 0")


def test_a_result_that_changes_between_calls():
    def check(fault):
        calls = iter(range(1000))
        loose = Accuracy("within 1", slack=lambda eps, x: 1)
        operator = ow.op(reference=lambda x: x, accuracy=loose, cases=[ow.case(ow.data(4, special=False))])(ow.copy)
        return ow.check.compare(operator, lambda x: x + fault * next(calls) % 2 / 2, case="float32/contiguous$")

    assert_caught(check, "other bits")


def test_a_fusion_that_changes_the_result():
    """Both results are within the bound, so only the comparison of the two can show it."""

    def check(fault):
        @ow.op(reference=lambda x: x, accuracy=ow.ulps(4), cases=[ow.case(ow.data(40, special=False))])
        def planted(x):
            return x * (1 + 2**-23 * (fault and x._base.kind != "input"))

        return ow.check.run(planted, device="cpu", case="float32/contiguous/fused$")

    assert_caught(check, "fused and unfused results differ")


def test_arguments_that_should_be_refused():
    def check(fault):
        @ow.op(reference=np.copy, accuracy=EXACT, cases=[], rejects=[ow.case(ow.data(2, 2))])
        def planted(x):
            ow.require(fault or x.ndim == 1, "x must be a vector")
            return ow.copy(x)

        return ow.check.run(planted, device="cpu")

    assert_caught(check, "should raise ArgumentError")
