"""What the threads of a workgroup do together: reductions, shared memory, shuffles and MMA."""

import itertools

import numpy as np
import pytest
from formulas import position, threads_of
from kernels_by_hand import run_kernel

from opwright import ir
from opwright.backends import limited

RANDOM = np.random.default_rng(0)


def subgroup_twins(device):
    """Intel's drivers can run kernels with wider subgroups than those that they prefer."""
    offered = device.dialect.subgroup_sizes if device.backend == "opencl" else ()
    own = device.capabilities.subgroup_size
    return [limited(device, subgroup_size=size) for size in (1, 8, 32) if size < own or own != size in offered]


@pytest.fixture
def gpu(device):
    if device.capabilities.is_cpu:
        pytest.skip("a group is one thread")
    return device


def test_reduce_lane_group_with_and_without_subgroups(gpu):
    threads = threads_of(gpu, 256)
    sizes = [size for size in (1, 2, 8, 32, 64, 256) if size <= threads]
    x = RANDOM.integers(-1000, 1000, 2 * threads, np.int32)

    def body(x, out):
        at = position()
        for turn in ir.loop(2):  # the shared arrays are used again
            for row, size in enumerate(sizes):
                mine = [ir.cast(x[at] + turn, ir.i64) << 32, ir.cast(x[at], ir.f32)]
                total, most = ir.reduce_lane_group(mine, lambda a, b: [a[0] + b[0], ir.maximum(a[1], b[1])], size)
                out[(turn * len(sizes) + row) * 2 * threads + at] = total + ir.cast(most, ir.i32)

    def wanted(turn, size):
        lane_groups = x.reshape(-1, size).astype(np.int64)
        return np.repeat(((lane_groups + turn).sum(1) << 32) + lane_groups.max(1), size)

    expected = np.array([wanted(turn, size) for turn in range(2) for size in sizes])
    for target in (gpu, *subgroup_twins(gpu)):
        (got,) = run_kernel(target, body, [x], [np.zeros_like(expected)], groups=2, group_size=threads)
        np.testing.assert_array_equal(got, expected, f"subgroups of {target.capabilities.subgroup_size}")


def test_the_largest_group_can_use_all_the_shared_memory(gpu):
    threads = gpu.capabilities.max_group_size
    rows = min(gpu.capabilities.shared_bytes, 256 << 10) // (16 * threads)

    def body(out):
        words, thread = ir.shared(ir.i32, 4 * rows * threads), ir.thread_id()
        for row in ir.loop(rows):
            words.store(4 * (row * threads + thread), ir.ramp(thread + row, 4))
        ir.barrier()
        out[thread] = ir.sum_over(rows, lambda row: words[4 * (row * threads + threads - 1 - thread) + 3])

    (got,) = run_kernel(gpu, body, [], [np.zeros(threads, np.int32)], group_size=threads)
    np.testing.assert_array_equal(got, (np.arange(threads)[::-1, None] + np.arange(rows) + 3).sum(1))


def test_shuffle_xor_of_every_type_and_mask(gpu):
    targets = [twin for twin in (gpu, *subgroup_twins(gpu)) if twin.capabilities.subgroup_size > 1]
    if not targets:
        pytest.skip("the device has no subgroups")
    dtypes, thread = (ir.i8, ir.u32, ir.i64, ir.f16, ir.f32), np.arange(128)
    for target in targets:
        size = target.capabilities.subgroup_size
        cases = list(itertools.product(dtypes, (1, size // 2, size - 1)))

        def body(out, cases=cases):
            for row, (dtype, mask) in enumerate(cases):
                out[row * 128 + ir.thread_id()] = ir.shuffle_xor(ir.cast(ir.thread_id(), dtype), mask)

        (got,) = run_kernel(target, body, [], [np.zeros((len(cases), 128), np.int32)], group_size=128)
        np.testing.assert_array_equal(got, [thread ^ mask for _, mask in cases])


@pytest.mark.parametrize("role", ["b", "b_transposed"])
def test_mma_multiplies(gpu, role):
    if gpu.capabilities.mma_shape is None:
        pytest.skip("the device has no tensor cores")
    (rows, columns, depth), threads = gpu.capabilities.mma_shape, gpu.capabilities.subgroup_size
    a, b = (RANDOM.integers(-8, 8, shape).astype("f2") for shape in ((rows, 2 * depth), (2 * depth, columns)))
    stored = np.ascontiguousarray(b.T if role == "b" else b)

    def copy(source, target, count):
        for at in ir.loop(ir.thread_id(), count, threads):
            target[at] = source[at]

    def body(left, right, out):
        first, second = ir.shared(ir.u32, a.size // 2), ir.shared(ir.u32, b.size // 2)
        copy(left.view(ir.u32), first, first.size)
        copy(right.view(ir.u32), second, second.size)
        ir.barrier()
        total, sums, stride = ir.MmaAccumulator(), ir.shared(ir.f32, rows * columns), stored.shape[1] // 2
        for k in ir.loop(2):
            start = k * (depth // 2 if role == "b" else depth * stride)
            total.mma(
                ir.load_fragment(first, k * (depth // 2), depth, "a"), ir.load_fragment(second, start, stride, role)
            )
        total.store(sums, 0, columns)
        ir.barrier()
        copy(sums, out, sums.size)

    (got,) = run_kernel(gpu, body, [a, stored], [np.zeros((rows, columns), "f4")], group_size=threads)
    np.testing.assert_array_equal(got, a.astype("f4") @ b.astype("f4"))
