"""Sharing memory with NumPy and PyTorch."""

import gc
import threading
import weakref
from contextlib import nullcontext
from importlib.util import find_spec

import numpy as np
import pytest

import opwright as ow
from opwright.backends.device import Header, Step
from opwright.backends.sharing import Sharing
from opwright.ir.types import DTYPES
from opwright.tensors.storage import allocator_of

GRID = np.arange(60, dtype=np.float32).reshape(3, 4, 5)
VIEWS = [
    lambda a: a,
    lambda a: a[1:, ::2, 1:],
    lambda a: a.transpose(2, 0, 1),
    lambda a: a[1, 2, 3, ...],
    lambda a: a[:, :0],
    lambda a: a[::-1, :, ::-2],
]


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.parametrize("view", VIEWS)
def test_views_come_from_numpy_with_no_copy(view):
    owner = GRID.copy()
    x = ow.from_dlpack(view(owner))
    owner += 1
    np.testing.assert_array_equal(x * 2, view(owner) * 2, strict=True)
    np.testing.assert_array_equal(ow.compile(lambda: x * 2)(), view(owner) * 2, strict=True)


@pytest.mark.parametrize("view", VIEWS)
def test_views_go_to_numpy(view):
    np.testing.assert_array_equal(np.from_dlpack(view(ow.tensor(GRID))), view(GRID), strict=True)


def test_what_goes_out_is_the_memory_itself_and_read_only_unless_copied():
    state = ow.State(ow.tensor(GRID))
    shared, own = np.from_dlpack(state.value[1:, ::2]), np.from_dlpack(state.value, copy=True)
    state.assign(GRID + 1)
    np.testing.assert_array_equal(shared, GRID[1:, ::2] + 1)
    np.testing.assert_array_equal(own, GRID)
    assert not shared.flags.writeable and own.flags.writeable


def test_a_state_that_comes_back_is_still_the_state():
    square = np.arange(1600, dtype=np.float32).reshape(40, 40)
    state = ow.State(ow.tensor(square, device="cpu"))
    state.assign(ow.from_dlpack(np.from_dlpack(state.value)).T)
    np.testing.assert_array_equal(state.value, square.T)


def test_an_array_that_is_read_only_and_broadcast():
    np.testing.assert_array_equal(ow.from_dlpack(np.broadcast_to(GRID[0, 0], (2, 5))), [GRID[0, 0]] * 2)


@pytest.mark.parametrize("name", DTYPES)
def test_every_dtype_both_ways_with_pytorch(torch, name):
    theirs = torch.tensor([[0, 1, 1], [1, 0, 1]]).to(getattr(torch, name)).T
    x = ow.from_dlpack(theirs)
    back = torch.from_dlpack(x)
    assert x.dtype == name and back.dtype == theirs.dtype
    assert (back.data_ptr(), back.stride()) == (theirs.data_ptr(), theirs.stride())
    assert np.from_dlpack(x).tolist() == theirs.tolist() if name != "bfloat16" else back.tolist() == theirs.tolist()


def test_pytorch_gets_a_reversed_view_and_an_old_capsule(torch):
    x = ow.tensor(GRID)
    np.testing.assert_array_equal(torch.from_dlpack(x[::-1]), GRID[::-1])
    np.testing.assert_array_equal(torch.from_dlpack(x.__dlpack__()), GRID)


def test_tensor_copies_what_numpy_cannot_read(torch):
    theirs = torch.tensor([1.5, -2.0], dtype=torch.bfloat16)
    x = ow.tensor(theirs)
    theirs += 1
    assert x.dtype == "bfloat16" and x.numpy().tolist() == [1.5, -2]
    for convert in (ow.tensor, ow.from_dlpack):
        with pytest.raises(ow.Error, match="detach"):
            convert(torch.ones(2, requires_grad=True))


def test_borrowed_memory_lives_as_long_as_its_last_view():
    owner = GRID.copy()
    alive, view = weakref.ref(owner), ow.from_dlpack(owner)[1]
    view + view
    del owner
    gc.collect()
    assert alive() is not None
    del view
    assert alive() is None


@pytest.mark.parametrize("take", [np.from_dlpack, ow.Tensor.__dlpack__])
def test_lent_memory_is_reused_only_after_the_borrower_is_gone(twin, take):
    x = ow.tensor(GRID, device=twin())
    free, borrower = allocator_of(x.device).free_lists[x._base.memory.size], take(x)
    del x
    assert not free
    del borrower
    assert len(free) == 1


def test_a_borrower_may_die_amid_an_exception_and_at_exit(python):
    out, err = python("""
        kept = np.from_dlpack(ow.ones(3)), ow.from_dlpack(np.ones(3)), ow.ones(3).__dlpack__()
        try:
            [np.from_dlpack(ow.ones(3)), ow.ones(3).__dlpack__(), ow.from_dlpack(np.ones(3)), 1 / 0]
        except ZeroDivisionError:
            print("caught")
    """).communicate()
    assert (out, err) == ("caught\n", "")


def test_each_device_gives_a_copy_to_the_host(device):
    x = ow.tensor(GRID, device=device)
    np.testing.assert_array_equal(np.from_dlpack(x[1:], device="cpu"), GRID[1:], strict=True)
    if device.sharing is None:
        with pytest.raises(BufferError, match=r"x\.to\('cpu'\)"):
            np.from_dlpack(x)


class Producer:
    """As a library from before DLPack 1.0 is."""

    def __init__(self, give, place=(1, 0)):
        self.give, self.place, self.streams = give, place, []

    def __dlpack__(self, stream=None):
        self.streams.append(stream)
        return self.give()

    def __dlpack_device__(self):
        return self.place


def test_an_old_producer():
    np.testing.assert_array_equal(ow.from_dlpack(Producer(GRID.T.__dlpack__)), GRID.T, strict=True)


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda: ow.from_dlpack([1]), TypeError, "list"),
        (lambda: ow.from_dlpack(np.ones(2, np.complex64)), BufferError, "code 5"),
        (lambda: ow.from_dlpack(np.ones(2, ">f4")), BufferError, "byte order"),
        (lambda: ow.from_dlpack(np.ones((1,) * 9)), BufferError, "9 axes"),
        (lambda: ow.from_dlpack(np.ones(9, np.uint8)[1:].view(np.float32)), BufferError, "ow.tensor"),
        (lambda: ow.from_dlpack(Producer(GRID.__dlpack__, (10, 0))), BufferError, "type is 10"),
        (lambda: ow.from_dlpack(Producer(object)), BufferError, "capsule"),
        (lambda: np.from_dlpack(ow.from_blocks(bytes(18), "q4_0", (1, 32))), BufferError, "dequantize"),
        (lambda: np.from_dlpack(ow.ones(3)[::-1], copy=False), BufferError, "reversed"),
        (lambda: ow.ones(3).__dlpack__(dl_device=(2, 0)), BufferError, r"\(2, 0\)"),
        (lambda: ow.ones(3).__dlpack__(stream=5), ValueError, "stream.*5"),
        (lambda: ow.compile(np.from_dlpack)(ow.ones(3)), ValueError, "compile"),
    ],
)
def test_refusals(call, kind, words):
    with pytest.raises(kind, match=words) as caught:
        call()
    assert isinstance(caught.value, ow.Error)


def test_a_device_with_a_queue_is_ordered_at_each_handover(twin, monkeypatch):
    """Host memory that passes for CUDA's."""
    events = []

    class Queued(Sharing):
        def stream(self):
            return 77

        def publish(self, stream):
            events.append(("publish", stream))

        def settle(self):
            events.append(("settle", len(free)))

    device = twin()
    device.backend, device.name, device.sharing = "cuda", "cuda:3", Queued()
    monkeypatch.setattr("opwright.interchange.dlpack.find_device", {"cuda:3": device}.__getitem__)
    x = ow.tensor(GRID, device=device)
    free, capsules = allocator_of(x.device).free_lists[x._base.memory.size], [x[1].__dlpack__(stream=9)]
    producer = Producer(capsules.pop, x.__dlpack_device__())
    back = ow.from_dlpack(producer)
    assert (producer.place, producer.streams, back.device) == ((2, 3), [77], device)
    np.testing.assert_array_equal(back, GRID[1])
    del x, back
    assert events == [("publish", 9), ("settle", 0), ("settle", 0)] and len(free) == 1


@pytest.mark.skipif(not find_spec("cuda"), reason="left out: the extra [cuda] is not installed")
@pytest.mark.parametrize(("stream", "handle"), [(None, 1), (1, 1), (2, 2), (0x7F00, 0x7F00), (-1, None)])
def test_the_driver_calls_that_order_two_streams(monkeypatch, stream, handle):
    from opwright.backends.cuda.sharing import CudaSharing, cu

    calls = []
    for name in ("cuEventCreate", "cuEventRecord", "cuStreamWaitEvent", "cuEventDestroy"):
        monkeypatch.setattr(cu, name, lambda *args, name=name: calls.append((name, *map(int, args))) or (0, 55))
    sharing = CudaSharing(nullcontext(cu.CUstream(99)))
    sharing.publish(stream)
    ordered = [("cuEventRecord", 55, 99), ("cuStreamWaitEvent", handle, 55, 0), ("cuEventDestroy", 55)]
    assert calls[1:] == (ordered if handle else []) and sharing.stream() == 99
    with pytest.raises(ValueError, match="not 0"):
        sharing.publish(0)


@pytest.mark.skipif(not find_spec("cuda"), reason="left out: the extra [cuda] is not installed")
def test_letting_go_never_waits_for_the_context_amid_a_capture(monkeypatch):
    """CUDA would refuse the wait and spoil the capture."""
    from opwright.backends.cuda.device import Context, CudaProgram, Part, cu

    calls, context = [], Context(0)
    other = threading.Thread(target=context.wait_for_all)

    def launch(*_):
        if other.ident is None:
            other.start()
            other.join(0.2)
            calls.append(f"collecting: {gc.isenabled()}")
        return (0,)

    for name in (
        *("cuDevicePrimaryCtxRetain", "cuCtxPushCurrent", "cuCtxPopCurrent", "cuCtxSynchronize"),
        *("cuStreamCreate", "cuStreamDestroy", "cuStreamBeginCapture", "cuStreamEndCapture"),
        *("cuGraphInstantiate", "cuGraphLaunch", "cuGraphExecDestroy", "cuGraphDestroy"),
    ):
        monkeypatch.setattr(cu, name, lambda *_, name=name: calls.append(name) or (0, 55))
    monkeypatch.setattr(cu, "cuLaunchKernel", launch)
    CudaProgram([Part(Step(0, Header("k", 0, "i", 32, 0), 1, (), (1,), True), 0, 1)] * 3, context, False).run([])
    other.join()
    assert calls.index("cuStreamEndCapture") < calls.index("cuCtxSynchronize")
    assert "collecting: False" in calls and gc.isenabled()


def test_on_cuda_the_thread_keeps_its_own_context():
    if not ow.backends.status("cuda")[0]:
        pytest.skip("left out: there is no CUDA device")
    from opwright.backends.cuda.driver import check, cu

    options = (None, 0) if cu.CUDA_VERSION >= 13000 else (0,)
    theirs = check(cu.cuCtxCreate(*options, check(cu.cuDeviceGet(0))))
    try:
        np.testing.assert_array_equal((ow.tensor(GRID, device="cuda:0") + 1).numpy(), GRID + 1)
        assert int(check(cu.cuCtxGetCurrent())) == int(theirs)
    finally:
        cu.cuCtxDestroy(theirs)


def test_on_cuda_pinned_memory_may_change_once_it_is_copied(torch):
    if not torch.cuda.is_available():
        pytest.skip("left out: PyTorch has no CUDA device")
    pinned, large = torch.zeros(1 << 20).pin_memory().numpy(), ow.zeros((8192, 8192), device="cuda:0")
    for turn in range(3):  # the first compiles, which is itself a wait
        pinned[:] = turn
        busy, copied = large @ large, ow.tensor(pinned, device="cuda:0")
        pinned[:] = -1
        assert (copied.numpy() == turn).all() and busy.size


@pytest.mark.parametrize("side_stream", [False, True])
def test_on_cuda_with_pytorch(torch, side_stream):
    """Each side has long work queued when it hands over or lets go, so that a missing wait shows."""
    if not torch.cuda.is_available():
        pytest.skip("left out: PyTorch has no CUDA device")
    size, cycles = 4096, 1 << 28
    identity = ow.tensor(np.eye(size, dtype=np.float32), device="cuda:0")
    with torch.cuda.stream(torch.cuda.Stream() if side_stream else None):
        for turn in range(1, 4):  # the first compiles, which is itself a wait
            theirs = torch.zeros(size, size, device="cuda:0")
            torch.cuda._sleep(cycles)
            theirs += turn
            x = ow.from_dlpack(theirs)
            assert x.device == "cuda:0" and x._region[0].address + x._region[1] == theirs.data_ptr()
            y = x @ identity @ identity @ identity + x
            back = torch.from_dlpack(y)
            assert back.data_ptr() == y._region[0].address
            at_once = back.clone()
            torch.cuda._sleep(cycles)
            late = back.clone()
            del y, back
            overwriting = [identity * 0 for _ in range(6)]
            assert (at_once == 2 * turn).all() and (late == 2 * turn).all() and overwriting
            assert (ow.from_dlpack(late[1:, 1:]) + 1).numpy().min() == 2 * turn + 1
