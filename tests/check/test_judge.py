"""What counts as a right element, and how a failure is shown."""

import numpy as np
import pytest

import opwright as ow
from opwright.check.calls import Call, Result
from opwright.check.judge import Expectation
from opwright.check.values import encode

NAN, INF, ULP = np.nan, np.inf, 2.0**-23
SLACK = ow.Accuracy("within 0.1", slack=lambda eps: 0.1)


def is_right(accuracy, expected, got, dtype, may_flush=False):
    operator = ow.op(reference=lambda: np.array([expected]), accuracy=accuracy, cases=[])(lambda: None)
    (verdict,) = Expectation(Call(operator, (), {}, accuracy)).judge([Result(encode([got], dtype), dtype)], may_flush)
    return not verdict.wrong.any()


@pytest.mark.parametrize(
    ("accuracy", "expected", "dtype", "right", "wrong"),
    [
        (ow.EXACT, 1 + 0.6 * ULP, "float32", [1 + ULP], [1, NAN]),
        (ow.EXACT, -0.0, "float32", [-0.0], [0.0]),
        (ow.EXACT, 65520.0, "float16", [INF], [65504]),
        (ow.EXACT, 1 + 2.0**-8, "bfloat16", [1], [1 + 2.0**-7]),
        (ow.ulps(2), 1.5, "float32", [1.5 + 2 * ULP, 1.5 - 2 * ULP], [1.5 + 3 * ULP, NAN, INF]),
        (ow.ulps(2), 1.0, "float32", [1 - ULP, 1 + ULP], [1 + 2 * ULP]),  # at a power of two, the gap below
        (ow.ulps(2), 1.5, "float64", [1.5 + 2.0**-51], [1.5 + 2.0**-50]),
        (ow.ulps(2), 1.5, "float16", [1.5], [1.5 + 2.0**-10]),  # they are float32's ULPs
        (ow.ulps(2), 1.5 + 2.0**-11, "float16", [1.5, 1.5 + 2.0**-10], [1.5 - 2.0**-10]),
        (ow.ulps(2), 0.0, "float32", [0.0], [-0.0]),
        (ow.ulps(2), NAN, "float32", [NAN, -NAN], [0, INF]),
        (ow.ulps(2), -INF, "float32", [-INF], [INF, NAN, -3.4028234e38]),
        (ow.ulps(2), 2.0**128 - 2.0**104, "float32", [INF], [-INF]),
        (ow.ulps(2), 1e39, "float32", [INF], [3.4028234e38]),
        (SLACK, 0.0, "float32", [-0.0, 0.09], [0.11, NAN]),
        (SLACK, INF, "float32", [INF], [3.4028234e38]),
        (SLACK, 7, "int32", [7], [8]),
        (ow.Accuracy("unspecified", slack=lambda eps: INF), 1.0, "float32", [NAN, 5], []),
        (ow.Accuracy("0 times infinity", slack=lambda eps: NAN), 1.0, "float32", [1], [1 + ULP]),
        (ow.EXACT, 2**62 + 1, "int64", [2**62 + 1], [2**62]),
        (ow.COPY, 0x7FC00000, "float32", [NAN], [-NAN]),
    ],
)
def test_an_element(accuracy, expected, dtype, right, wrong):
    assert [got for got in right + wrong if is_right(accuracy, expected, got, dtype)] == right


def judged_in_norm(allowances, errors, **options):
    accuracy = ow.Accuracy("within 1 each", slack=lambda eps, x: 1, norm=lambda eps, x: np.array(allowances))
    cases = [ow.case(ow.literal([0.0] * 4))]
    operator = ow.op(reference=np.copy, accuracy=accuracy, dtypes=("float32",), cases=cases)(ow.copy)
    (outcome,) = ow.check.compare(
        operator, lambda x: x + np.float32(errors)[: len(x)], case="/contiguous$", **options
    ).outcomes
    return outcome


def test_one_error_may_exceed_its_norm_wise_allowance_but_not_all_together():
    assert judged_in_norm(0.25, [0.4, 0, 0, 0]).share == pytest.approx(0.8)
    assert "the norm of the errors" in judged_in_norm(0.25, [0.3] * 4).message


def test_the_norm_leaves_out_infinite_allowances_and_differences():
    assert judged_in_norm([INF, 0.1, 0.1, 0.1], [0.9, 0, 0, 0]).status == "passed"
    assert judged_in_norm([INF, 0.1, 0.1, 0.1], [0, 0.9, 0, 0]).status == "failed"
    first = {"the first differs": lambda x: np.arange(len(x)) == 0}
    assert judged_in_norm(0.1, [0.9, 0, 0, 0], differences=first).status == "differs"
    assert judged_in_norm(0.1, [0.9, 0.9, 0, 0], differences=first).status == "failed"


def test_a_subnormal_may_be_zero_only_where_the_device_may_flush():
    assert is_right(ow.EXACT, 1e-40, 0, "float32", may_flush=True)
    assert not is_right(ow.EXACT, 1e-40, 0, "float32")
    assert not is_right(ow.EXACT, 2e-38, 0, "float32", may_flush=True)
    assert not is_right(ow.EXACT, 1e-7, 0, "float16", may_flush=True)


def test_a_failure_is_shrunk_to_the_element_at_fault():
    def add(a, b):
        return np.where(np.isneginf(a), 0, a + b)

    report = ow.check.compare("add", add, case="^add/0/float32/sliced$")
    (failure,) = report.failures
    assert failure.call.startswith("add(float32[1, 1] {-inf}, float32[1, 1] {")
    assert (failure.worst.position, failure.worst.got) == ((0, 0), "0.0")
    assert "replay: case=" in str(report)
    assert not report


def test_a_wrong_shape_and_an_exception_are_failures():
    def fault(function):
        return ow.check.compare("add", function, case="^add/0/float32/contiguous$").failures[0].message

    assert "returned shapes" in fault(lambda a, b: (a + b)[None])
    assert "ZeroDivisionError" in fault(lambda a, b: 1 // 0)
    assert "not an array" in fault(lambda a, b: None)


def test_a_difference_excuses_only_its_own_elements():
    known = {"it gives 0 for NaN": lambda a, b: np.isnan(a + b)}
    options = {"differences": known, "case": "^add/0/float32/contiguous$"}
    report = ow.check.compare("add", lambda a, b: np.where(np.isnan(a + b), 0, a + b), **options)
    assert [(outcome.status, outcome.message) for outcome in report.outcomes] == [("differs", "it gives 0 for NaN")]
    assert report.passed
    assert ow.check.compare("add", lambda a, b: np.nan_to_num(a + b), **options).failures


def test_a_function_that_supports_nothing_does_not_pass():
    def nothing(a, b):
        raise NotImplementedError

    report = ow.check.compare("add", nothing)
    assert report.count("unsupported") == len(report.outcomes) > 0
    assert not report.passed
