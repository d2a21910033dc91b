"""The contract in `backends/device.py`: memory, binaries, and recorded programs."""

import threading
from functools import cache

import numpy as np
import pytest
from formulas import position, threads_of

from opwright import ir
from opwright.backends import limited
from opwright.backends.device import Header, Slot, Step
from opwright.errors import OutOfMemoryError
from opwright.ir.kernel import buffer, build_kernel, scalar

COUNT = 640


@cache
def step_maker(device):
    """Gives steps of `out[i] = 3 * source[i + shift] + add`, with the shift either 0 or -16."""
    threads, source, out = threads_of(device), buffer(0, ir.i32, align=4), buffer(1, ir.i32, writable=True, align=4)
    add, loaded = scalar(0, ir.i32), {}

    def kernel(shift):
        def body():
            out[position()] = 3 * source[position() + shift] + add

        name = f"affine{-shift}_{id(device)}"
        return build_kernel(name, body, [source, out], [add], threads, device.capabilities)

    kernels = {shift: kernel(shift) for shift in (0, -16)}
    binary = device.compile(list(kernels.values()))
    if not device.capabilities.is_cpu:
        device.load(binary)  # so that the next load has nothing but the bytes
    module = device.load(binary)
    for shift, each in kernels.items():
        loaded[shift] = (device.function(module, Header.of(each)), Header.of(each))
    return lambda source, out, add=0, shift=0: Step(*loaded[shift], COUNT // threads, (source, out), (add,), True)


def upload(device, numbers):
    memory = device.allocate(4 * len(numbers))
    device.write((memory, 0), np.array(numbers, np.int32).view(np.uint8))
    return memory


def download(device, memory, first=0, count=COUNT):
    numbers = np.zeros(count, np.int32)
    device.read((memory, 4 * first), numbers.view(np.uint8))
    return numbers


def test_reads_may_be_awaited_later_and_in_any_order(device):
    memory = upload(device, range(40))
    for _ in range(2):
        found = np.zeros((4, 10), np.int32)
        waits = [device.read_later((memory, 40 * at), row.view(np.uint8)) for at, row in enumerate(found)]
        for wait in reversed(waits[1:]):
            wait()
        assert found[1:].ravel().tolist() == list(range(10, 40))


def test_copies_at_any_offset_take_effect_at_once(device):
    memory, data = upload(device, [0] * 4), np.array([1, 2, 3], np.uint8)
    device.write((memory, 5), data)
    data[:] = 9
    got = np.zeros(5, np.uint8)
    device.read((memory, 4), got)
    assert got.tolist() == [0, 1, 2, 3, 0]
    device.free(memory)


def test_writes_of_any_size_behind_queued_work_keep_their_bytes(device):
    sizes = [*[7] * 20, *[60_001] * 150, *[700_001] * 15, 3_000_001, 5]
    wanted = np.random.default_rng(0).integers(256, size=sum(sizes), dtype=np.uint8)
    memory, scratch = device.allocate(wanted.size), upload(device, [0] * COUNT)
    device.record([step_maker(device)(Slot(0, 0), Slot(0, 0))] * 300, 1).run([(scratch, 0)])
    for size, end in zip(sizes, np.cumsum(sizes).tolist()):
        device.write((memory, end - size), data := wanted[end - size : end].copy())
        data[:] = 0
    device.read((memory, 0), found := np.empty_like(wanted))
    device.free(memory)
    assert np.array_equal(found, wanted)


def test_a_failed_allocation_leaves_the_device_working(device):
    with pytest.raises(OutOfMemoryError, match="cannot allocate"):
        device.allocate(1 << 60)
    assert download(device, upload(device, [7]), count=1) == [7]


def test_offsets_and_indices_may_be_negative(device):
    step, source, out = step_maker(device), upload(device, range(COUNT + 40)), upload(device, [0] * (2 * COUNT))
    steps = [step(Slot(0, -12), (out, 0), shift=-16), step((source, 68), Slot(1, -4), shift=-16)]
    device.record(steps, 2).run([(source, 80), (out, 4 * COUNT + 4)])
    np.testing.assert_array_equal(download(device, out, count=2 * COUNT), np.tile(3 * (np.arange(COUNT) + 1), 2))


@pytest.mark.parametrize("count", [1, 2, 301])
def test_steps_run_in_order_as_their_slots_move(device, count):
    step, scratch = step_maker(device), upload(device, [0] * (2 * COUNT))
    places = [Slot(0, 0), *((scratch, 4 * COUNT * (n % 2)) for n in range(count - 1)), Slot(1, 0)]
    program = device.record([step(places[n], places[n + 1], n) for n in range(count)], 2)
    out = upload(device, [0] * (6 * COUNT))
    expected = []
    for turn, first in enumerate((0, 0, 5, 5, 0, 1)):  # nothing waits between the runs
        numbers = np.arange(COUNT + 5, dtype=np.int32) * (turn + 1)
        source = upload(device, numbers)  # which may well get the address of the one just freed
        program.run([(source, 4 * first), (out, 4 * COUNT * turn)])
        device.free(source)
        expected.append(numbers[first : first + COUNT])
    del program
    expected = np.concatenate(expected)
    for n in range(count):
        expected = 3 * expected + n
    np.testing.assert_array_equal(download(device, out, count=6 * COUNT), expected)


@pytest.mark.parametrize("most", [4, 5, 9])
def test_a_folded_grid_runs_each_group_once(device, most):
    twin = limited(device, max_groups=most)
    memory = upload(device, range(2 * COUNT))
    program = twin.record([step_maker(device)(Slot(0, 0), Slot(0, 0), 1)], 1)
    for _ in range(2):
        program.run([(memory, 0)])
    expected = [*(9 * np.arange(COUNT) + 4), *range(COUNT, 2 * COUNT)]
    np.testing.assert_array_equal(download(device, memory, count=2 * COUNT), expected)


def test_threads_share_a_device(device):
    step, results = step_maker(device), {}

    def work(number):
        memory = upload(device, [number] * COUNT)
        program = device.record([step(Slot(0, 0), Slot(0, 0), number)] * 4, 1)
        for _ in range(10):
            program.run([(memory, 0)])
        results[number] = set(download(device, memory).tolist())

    workers = [threading.Thread(target=work, args=(number,)) for number in range(6)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert results == {n: {ir.i32.wrap(n * (3**41 - 1) // 2)} for n in range(6)}
