"""`ow.precision`, and how it reaches the kernels' planners."""

import asyncio
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opwright as ow
from opwright.check.selection import Selection, find_operators
from opwright.compiler import lowering
from opwright.compiler.precision import is_fast


@pytest.fixture
def planned(monkeypatch):
    """The mode in which each matmul is planned."""
    modes = []
    plan = lowering.plan_matmuls
    monkeypatch.setattr(
        lowering, "plan_matmuls", lambda planner, *rest: (modes.append(planner.fast), plan(planner, *rest))
    )
    return modes


def square(side):
    return ow.tensor(np.ones((side, side), np.float32), device="cpu")


def test_each_mode_has_a_plan_of_its_own(planned):
    function = ow.compile(lambda x: x @ x)
    for _ in range(2):
        function(square(5))
        with ow.precision("fast"):
            function(square(5))
    assert planned == [False, True]


def test_a_function_with_a_mode_keeps_it_even_when_it_is_inlined(planned):
    inner = ow.compile(lambda x: x @ x, precision="accurate")
    outer = ow.compile(precision="fast")(lambda x: inner(x) @ x)
    outer(square(5))
    with ow.precision("fast"):
        inner(square(5))
    assert planned == [False, True, False]


def test_a_block_inside_a_traced_function_covers_only_its_own_calls(planned):
    @ow.compile
    def function(x):
        with ow.precision("fast"):
            y = x @ x
        return y + x @ x

    function(square(5))
    assert planned == [True, False]


def test_an_operator_that_states_no_fast_bound_is_always_accurate(planned):
    with ow.precision("fast"):
        ow.compile(lambda x: ow.out_prod(x, x))(square(5))
    assert planned == [False]


def test_blocks_nest_and_an_error_ends_them():
    fast = ow.precision("fast")
    with pytest.raises(KeyError), fast:
        with ow.precision("accurate"):
            with fast:
                assert is_fast()
            assert not is_fast()
        assert is_fast()
        raise KeyError
    assert not is_fast()


def test_a_block_does_not_reach_other_threads_or_tasks():
    async def both():
        async def inside():
            with ow.precision("fast"):
                await asyncio.sleep(0)
                return is_fast()

        async def outside():
            return is_fast()

        return await asyncio.gather(inside(), outside())

    assert asyncio.run(both()) == [True, False]
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        with ow.precision("fast"):
            assert not pool.submit(is_fast).result()


def test_a_pickled_function_keeps_its_mode(planned):
    pickle.loads(pickle.dumps(ow.compile(ow.matmul, precision="fast")))(square(5), square(5))
    assert planned == [True]


@pytest.mark.parametrize("mode", ["tf32", "", True, ["fast"]])
def test_an_unknown_mode_is_refused(mode):
    for call in (ow.precision, lambda mode: ow.compile(abs, precision=mode)):
        with pytest.raises(ValueError, match="must be 'accurate' or 'fast'"):
            call(mode)


def test_check_runs_each_operator_that_has_a_fast_bound_in_both_modes():
    operators = {name: each for name, each in find_operators(()).items() if each.definition.accuracy.fast}
    assert {"matmul", "linear", "attention", "conv2d"} <= set(operators)
    assert {(trial.operator, trial.fast) for trial in Selection().trials(operators)} == {
        (name, fast) for name in operators for fast in (False, True)
    }


def test_the_fast_bound_is_enforced():
    """It allows a float32 operand to be rounded to the other's 16 bits, and no further."""
    case = r"/3/float16/contiguous/fast$"

    def rounded_to(dtype):
        return ow.compile(lambda x, w: ow.linear(x.astype(dtype).astype("float32"), w))

    assert ow.check.compare("linear", ow.compile(ow.linear), device="cpu", case=case)
    report = ow.check.compare("linear", rounded_to("bfloat16"), device="cpu", case=case)
    assert not report and "In the fast mode" in str(report)
