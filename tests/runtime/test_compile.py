"""Compiled functions: their arguments, states, threads and forks."""

import gc
import weakref
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opwright as ow
from opwright.errors import DeviceError, KernelError

RAMP = np.arange(37, dtype=np.float32)


def state(device="cpu"):
    return ow.State(ow.tensor(RAMP, device=device))


def test_nests_numpy_and_signatures():
    pair, traces = namedtuple("pair", "a b"), []

    @ow.compile
    def function(items, *, scale):
        traces.append(scale)
        return {"sum": pair(items["a"][0] + items["a"][1], "text"), "scaled": [items["b"] * scale]}

    for scale in (0.0, np.float32(0), -0.0, 2.0):
        out = function({"a": (RAMP, ow.tensor(RAMP)), "b": RAMP[::-1]}, scale=scale)
        np.testing.assert_array_equal(out["sum"].a, 2 * RAMP)
        assert out["scaled"][0].numpy().tobytes() == (RAMP[::-1] * scale).tobytes() and out["sum"].b == "text"
    assert len(traces) == 3


def test_methods():
    class Base:
        def __init__(self, w):
            self.w = ow.tensor(w)

        @ow.compile
        def forward(self, x):
            return x * self.w

    class Child(Base):
        def forward(self, x):
            return super().forward(x) + 1

    x, first, second = ow.tensor(2.0), Child(3.0), Base(5.0)
    assert [each.forward(x).item() for each in (first, second, first, second)] == [7, 10, 7, 10]
    assert len(second.forward._plans) == 1
    gone = weakref.ref(second)
    del second
    gc.collect()
    assert gone() is None and len(Base.forward._instance_plans) == 1


def test_traced_tensors_have_no_values():
    kept, memory = [], state()
    ow.compile(lambda x: kept.append(x + 1))(RAMP)
    calls = (kept[0].numpy, lambda: kept[0] + 1, ow.compile(lambda: kept[0] * 2), ow.compile(lambda: kept[0]))
    for call in (*calls, lambda: ow.compile(lambda x: x if x[0] > 0 else -x)(RAMP)):
        with pytest.raises(ow.Error, match="has no values"):
            call()
    with pytest.raises(ow.Error, match="state's values are not known"):
        ow.compile(lambda: memory.value[0].item())()


def test_a_formula_takes_the_loop_variable_of_its_turn():
    @ow.compile
    def function(x):
        for step in (1, 10, 100):
            x = ow.lang.elementwise(lambda value: value + step, x, dtype="float32")  # noqa: B023
        return x

    np.testing.assert_array_equal(function(RAMP), RAMP + 111)


def test_reads_and_writes_keep_their_order(device):
    captured = state(device)

    def step(s):
        before = s.value * 2
        s.assign(s.value[::-1])
        middle = s.value + before
        s.assign(s.value + 1)
        return before + 1, middle * 2, s

    for function in (lambda: ow.compile(step)(state(device)), ow.compile(lambda: step(captured))):
        expected = (2 * RAMP + 1, 2 * (RAMP[::-1] + 2 * RAMP), RAMP[::-1] + 1)
        np.testing.assert_array_equal(function(), expected)


def test_a_state_passed_twice(device):
    @ow.compile
    def swap(a, b):
        old = a.value + 0
        a.assign(b.value[::-1])
        return old + b.value

    same, a, b = (state(device) for _ in range(3))
    np.testing.assert_array_equal(swap(a, b), 2 * RAMP)
    np.testing.assert_array_equal(swap(same, same), RAMP + RAMP[::-1])
    assert len(swap._plans) == 1


def test_an_epilogue_does_not_move_a_read_before_a_write():
    @ow.compile
    def function(s, x):
        product = x @ x
        s.assign(5)
        return product + s.value[:2]

    assert function(state(), np.eye(2, dtype=np.float32)).numpy().tolist() == [[6, 5], [5, 6]]


def test_a_returned_state_is_a_view():
    memory = state()
    view = ow.compile(lambda s: s.value[3:5])(memory)
    memory.assign(-RAMP)
    assert view.numpy().tolist() == [-3, -4]


def test_a_run_time_length_needs_one_plan():
    function = ow.compile(lambda q, k, v, length: ow.attention(q, k, v, length=length))
    v = np.broadcast_to(RAMP[:, None], (1, 37, 8))
    for length in (1, 6, 37):
        out = function(np.zeros((1, 1, 8), np.float32), v, v, ow.tensor(length, "int32"))
        np.testing.assert_allclose(out, np.full((1, 1, 8), (length - 1) / 2), 1e-5)
    assert len(function._plans) == 1


def test_an_index_error_does_not_linger():
    function = ow.compile(lambda x, at: ow.gather(x, at) + 1)
    with pytest.raises(IndexError, match="gather: index 37"):
        function(RAMP, np.array([37]))
    assert function(RAMP, np.array([36])).item() == 37


@pytest.mark.parametrize(("method", "error"), [("compile", KernelError), ("record", DeviceError)])
def test_a_failing_device_leaves_others_working(twin, monkeypatch, tmp_path, method, error):
    def fail(*args):
        raise error("it broke")

    monkeypatch.setenv("OPWRIGHT_CACHE", str(tmp_path))
    broken = twin()
    setattr(broken, method, fail)
    x = ow.tensor(RAMP, device=broken)
    with pytest.raises(error, match="it broke"):
        x + x
    np.testing.assert_array_equal(x.to("cpu") + RAMP, 2 * RAMP)
    delattr(broken, method)
    np.testing.assert_array_equal(x + x, 2 * RAMP)


def test_eight_threads(device):
    shared = ow.compile(lambda x: (x @ x).T + x)

    def work(number):
        for turn in range(25):
            a = (np.arange(36, dtype=np.float32).reshape(6, 6) + number + turn) % 7
            x = ow.tensor(a, device=device)
            np.testing.assert_array_equal(shared(x) * float(turn), ((a @ a).T + a) * turn)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def test_a_child_that_is_forked_amid_work_works(python):
    process = python("""
        import os, signal, threading
        x, done = ow.ones((300, 300)), threading.Event()
        function = ow.compile(lambda x: x @ x + 1)
        function(x)
        def busy(turn=0):
            while not done.is_set():
                function(x)
                ow.compile(lambda x: ow.lang.elementwise(lambda v: v + turn, x, dtype="float32"))(x)
                turn += 1
        thread = threading.Thread(target=busy)
        thread.start()
        for _ in range(6):
            if (child := os.fork()) == 0:
                signal.alarm(60)
                os._exit(int(ow.max(function(x) - 1).item() != 300))
            print(os.waitpid(child, 0)[1], end="")
        done.set()
        thread.join()
    """)
    out, err = process.communicate(timeout=600)
    assert out == "000000", err


def test_a_child_that_is_forked_while_a_driver_loads(python):
    out, err = python("""
        import os, signal, threading
        x, loading, forked = ow.tensor([1.0]), threading.Event(), threading.Event()
        ow.backends._discover = lambda name: (loading.set(), forked.wait(), ow.backends.Status(()))[2]
        threading.Thread(target=ow.backends.status, args=["vulkan"]).start()
        loading.wait()
        if os.fork() == 0:
            signal.alarm(60)
            print((x + ow.tensor([2.0], device="cpu")).item(), ow.backends.status("vulkan").problem, flush=True)
            os._exit(0)
        forked.set()
        os.wait()
    """).communicate(timeout=600)
    assert out.startswith("3.0 this process was forked"), err


def test_tensors_pass_through_multiprocessing(python):
    out, err = python("""
        import multiprocessing
        x = ow.tensor(np.arange(64.0).reshape(2, 32), "float32")
        for method in ("fork", "spawn"):
            with multiprocessing.get_context(method).Pool(1) as pool:
                print(pool.apply(ow.sum, [x.T[1:]]).item(), pool.apply(ow.quantize, [x, "q8_0"]).dtype, end=" ")
                try:
                    pool.apply(ow.matmul, [x, x])
                except ow.Error:
                    print(True)
    """).communicate(timeout=600)
    assert out == "1984.0 q8_0 True\n" * 2, err


def test_a_forked_child_works_or_raises_on_each_device(python, device):
    script = """
        import os, signal
        x = ow.tensor([1.0])
        (x + x).item()
        if os.fork() == 0:
            signal.alarm(60)
            try:
                print((x * x + x).item(), flush=True)
            except ow.Error as error:
                print(error, flush=True)
            if x.device != "cpu":
                ow.devices()
            raise SystemExit  # and not os._exit, so that the drivers' own exit handlers run
        print(os.wait()[1], (x + x).item())
    """
    out, err = python(script, OPWRIGHT_DEVICE=device.name).communicate(timeout=600)
    child, parent = out.splitlines()
    assert parent == "0 2.0" and (child == "2.0" if device.backend == "cpu" else "fork" in child), err


def test_compiled_functions_pass_through_multiprocessing(python):
    script = """
        import multiprocessing

        @ow.compile
        def decorated(x):
            return x + 1

        def plain(x):
            return x + 2

        class Layer:
            def __init__(self):
                self.bias, self.held = ow.tensor(3), ow.compile(self.twice)

            @ow.compile
            def method(self, x):
                return x + self.bias

            def twice(self, x):
                return x + self.bias + self.bias

        functions, x = [decorated, ow.compile(plain), Layer().method, Layer().held], ow.tensor(10)
        with multiprocessing.get_context("fork").Pool(1) as pool:
            print([(each(x).item(), pool.map(each, [x])[0].item()) for each in functions])
    """
    assert python(script).communicate(timeout=60) == ("[(11, 11), (12, 12), (13, 13), (16, 16)]\n", "")
