import dataclasses

import pytest

from opwright import ir
from opwright.errors import KernelError
from opwright.ir.kernel import buffer, build_kernel

GPU = ir.Capabilities(subgroup_size=8, shared_bytes=1024)


def build(body, group_size=32, **limits):
    x, out = buffer(0, ir.i32), buffer(1, ir.i32, writable=True)
    return build_kernel("sample", lambda: body(x, out), [x, out], [], group_size, dataclasses.replace(GPU, **limits))


def escapes_a_branch(x, out):
    with ir.when(x[0] > 0):
        inner = x[1]
    out[0] = inner


def escapes_a_loop(x, out):
    for counter in ir.loop(x[0]):
        out[counter] = 0
    out[0] = counter


def crosses_branches(x, out):
    with ir.when(x[0] > 0):
        inner = x[1]
    with ir.otherwise():
        out[0] = inner


def breaks_a_loop(x, out):
    rounds = ir.loop(x[0])
    out[next(rounds)] = 0
    out.data = rounds  # a traceback or a name can keep a loop from being closed


def leaves_a_loop_early(x, out):
    for counter in ir.loop(x[0]):
        out[counter] = 0
        break


def barrier_in_a_branch(x, out):
    with ir.when(x[ir.thread_id()] > 0):
        ir.barrier()


def barrier_in_a_loop(x, out):
    for _ in ir.loop(ir.thread_id(), 40):
        ir.barrier()


def barrier_after_a_late_set(x, out):
    flag = ir.Variable(0)
    for _ in ir.loop(4):
        with ir.when(flag.value == 0):
            ir.barrier()
        with ir.when(ir.thread_id() == 0):
            flag.value = 1


def fills_shared(*sizes):
    def body(x, out):
        for size in sizes:
            ir.shared(ir.i32, size)[0] = 1

    return body


def stray_otherwise(x, out):
    with ir.otherwise():
        out[0] = 1


REFUSED = [
    (escapes_a_branch, "outside the loop or branch"),
    (escapes_a_loop, "outside the loop or branch"),
    (crosses_branches, "outside the loop or branch"),
    (breaks_a_loop, "left with break"),
    (leaves_a_loop_early, "left with break"),
    (barrier_in_a_branch, "depends on the thread"),
    (barrier_in_a_loop, "depends on the thread"),
    (barrier_after_a_late_set, "depends on the thread"),
    (stray_otherwise, "straight after"),
    (fills_shared(257), "bytes of shared arrays"),
    (fills_shared(253, 1, 1, 1), "bytes of shared arrays"),  # each array is padded to 16 bytes
    (lambda x, out: out.store(0, x[0] // x[1]), "not provably positive"),
    (lambda x, out: out.store(0, x[0] % (x[1] & 7)), "not provably positive"),
    (lambda x, out: out.store(0, x[0] // 0), "not provably positive"),
    (lambda x, out: out.store(0, ir.cast(x[0], ir.f64) * 0.5), "no float64"),
    (lambda x, out: out.store(0, ir.shuffle_xor(x[0], 8)), "leaves the subgroup"),
    (lambda x, out: ir.MmaAccumulator().store(ir.shared(ir.f32, 256), 0, 16), "no MMA instruction"),
    (lambda x, out: x.store(0, 1), "not writable"),
    (lambda x, out: ir.table(ir.i32, [1]).store(0, 1), "not writable"),
    (lambda x, out: out.store(0, ir.private(ir.i32, 4)[4]), "outside a private array"),
    (lambda x, out: out.store(0, ir.shared(ir.i32, 4).load(1, 4)), "outside a shared array"),
    (lambda x, out: out.store(0, ir.table(ir.i32, [1, 2])[-1]), "outside a table array"),
    (lambda x, out: out.store(0, x[ir.cast(x[0], ir.f32)]), "must be an integer"),
    (lambda x, out: out.store(0, x.load(0, 2) + x.load(0, 4)), "do not combine"),
    (lambda x, out: out.store(0, (x[0] * 0.5) >> 1), "takes integers"),
    (lambda x, out: out.store(0, ir.bitcast(x[0], ir.i64)), "cannot bitcast"),
    (lambda x, out: out.store(0, "one"), "not a kernel value"),
    (lambda x, out: out.store(0, 1 if x[0] else 2), "not known while the kernel is built"),
    (lambda x, out: ir.when(x.load(0, 2) > 0), "scalar condition"),
    (lambda x, out: list(ir.loop(0, 9, x[0])), "provably positive"),
    (lambda x, out: ir.shared(ir.i32, 4).view(ir.f32), "only a buffer"),
]


@pytest.mark.parametrize(("body", "message"), REFUSED, ids=[message for _, message in REFUSED])
def test_a_broken_rule_is_named(body, message):
    with pytest.raises(KernelError, match=message):
        build(body)


def test_a_group_must_fit_the_device():
    with pytest.raises(KernelError, match="sample: a group of 256 exceeds the device's 128"):
        build(lambda x, out: out.store(0, 1), 256)


def test_the_language_works_only_inside_a_kernel():
    with pytest.raises(KernelError, match="only inside"):
        ir.group_id()


def test_kernels_at_the_limits_are_accepted():
    def body(x, out):
        fills_shared(252, 4)(x, out)
        for _ in ir.loop(x[ir.group_id()]):
            ir.barrier()
        out[0] = ir.shuffle_xor(x[0] // ir.maximum(x[1], 1), 7)

    assert [array.size for array in build(body, 128).arrays] == [252, 4]
