"""What one thread does besides arithmetic: accesses, lanes and control flow."""

import itertools

import numpy as np
from formulas import position, threads_of
from kernels_by_hand import run_kernel

from opwright import ir
from opwright.ir.kernel import scalar

RANDOM = np.random.default_rng(0)


def test_wide_accesses_of_every_size_and_alignment(targets):
    shapes = [(1, 1), (2, 2), (3, 4), (4, 1), (4, 4), (7, 2), (8, 8), (16, 4), (16, 16)]
    cases = list(itertools.product((ir.u8, ir.f16, ir.f32, ir.i64), shapes))
    source = RANDOM.integers(0, 0x7B, 2048, np.uint8)  # no NaN, whose payload a copy need not keep
    expected = np.zeros((len(cases), 1024), np.uint8)
    for row, (dtype, (lanes, multiple)) in zip(expected, cases):
        size = dtype.itemsize
        moved = source[5 * multiple * size :][: lanes * size].view(f"u{size}")[::-1]
        row[3 * multiple * size :][: lanes * size] = moved.copy().view(np.uint8)
    three = scalar(0, ir.i32, 0, 100)

    def body(source, out, three):
        for row, (dtype, (lanes, multiple)) in enumerate(cases):
            loaded = source.view(dtype).load((three + 2) * multiple, lanes)
            start = row * 1024 // dtype.itemsize + three * multiple
            out.view(dtype).store(start, ir.shuffle(loaded, reversed(range(lanes))))

    for target in targets:
        (got,) = run_kernel(target, body, [source], [np.zeros_like(expected)], scalars=[(three, 3)])
        assert [case for case, row, wanted in zip(cases, got, expected) if (row != wanted).any()] == []


def test_a_buffer_read_as_another_type_shows_earlier_stores(targets):
    def body(where, out):
        at = where[0]
        out[at] = 0
        out.view(ir.u16)[where[1]] = 7
        out[2] = out[at]
        out.view(ir.f32)[where[2]] = 2.0
        out[3] = out[at]

    for target in targets:
        (got,) = run_kernel(target, body, [np.array([1, 2, 1], np.int32)], [np.zeros(4, np.int32)])
        assert got.tolist() == [0, 0x40000000, 7, 0x40000000]


def test_threads_raise_one_element_together(targets):
    x = RANDOM.integers(-(1 << 31), 1 << 20, 1024, np.int32)

    def body(x, out):
        out.store_max(position() % 4, x[position()])

    for target in targets:
        size, first = threads_of(target), np.int32([-(1 << 31), -5, 0, 1 << 30])
        wanted = np.maximum(first, x.reshape(-1, 4).max(0))
        (got,) = run_kernel(target, body, [x], [first], groups=len(x) // size, group_size=size)
        assert got.tolist() == wanted.tolist()


def test_moves_between_lanes(targets):
    for target in targets:
        lanes = max(4, target.capabilities.vector_lanes)
        x, picks = RANDOM.integers(-(1 << 31), 1 << 31, 64, np.int32), RANDOM.integers(0, lanes, lanes, np.int32)
        head, mix = x[:lanes], RANDOM.integers(0, 2 * lanes, lanes).tolist()
        wanted = [
            head[picks],
            x[3 * picks],
            x[: 2 * lanes : 2],
            x[mix],
            x.view(np.int8)[picks],
            head.byteswap(),
            head.view(np.int64).__rshift__(8).view(np.int32),
            np.concatenate([head[lanes // 2 :], head[: lanes // 2]]),
            np.full(lanes, head.sum(dtype=np.int32)),
            np.full(lanes, 1 + 4),
        ]

        def body(x, picks, out, lanes=lanes, mix=mix):
            vector, at, middle = x.load(0, lanes), picks.load(0, lanes), lanes // 2
            first = vector == ir.lane(vector, 0)
            results = [
                ir.permute(vector, at),
                x[3 * at],
                x[ir.ramp(0, lanes) * 2],
                ir.shuffle(vector, mix, x.load(lanes, lanes)),
                x.view(ir.i8)[at],
                ir.bitcast(ir.shuffle(ir.bitcast(vector, ir.u8), [n ^ 3 for n in range(4 * lanes)]), ir.i32),
                ir.bitcast(ir.bitcast(vector, ir.i64) >> 8, ir.i32),
                ir.concatenate([x.load(middle, middle), ir.pack([x[n] for n in range(middle)])]),
                ir.reduce_lanes(vector, lambda a, b: a + b),
                ir.any_lane(first) + 2 * ir.all_lanes(first) + 4 * ir.all_lanes(at >= 0) + 8 * ir.any_lane(at < 0),
            ]
            for row, result in enumerate(results):
                out[ir.ramp(row * lanes, lanes)] = result

        (got,) = run_kernel(target, body, [x, picks], [np.zeros((len(wanted), lanes), np.int32)])
        np.testing.assert_array_equal(got, wanted)


def test_tables_and_private_arrays(targets):
    tables = {
        ir.i8: [-128, 127, 0, -1],
        ir.u16: [65535, 1, 2, 3],
        ir.i32: [-(1 << 31), 5, 6, 7],
        ir.i64: [-(1 << 63), 1 << 40, -3, 0],
        ir.f32: [0.1, -np.inf, 3, 1e30],
        ir.boolean: [True, False, False, True],
    }
    at = np.arange(64)
    wanted = [np.array(items, dtype.name)[at & 3].astype("f4") for dtype, items in tables.items()]
    wanted += [(at + ((at * 5) & 7)) ** 2, np.array([5, 9])[at & 1], at + 3]

    def body(out):
        at = position()
        out.prefetch(at + (1 << 28))
        results = [ir.table(dtype, items)[at & 3] for dtype, items in tables.items()]
        squares, bytes_ = ir.private(ir.i32, 8), ir.private(ir.u8, 4)
        for k in ir.loop(8):
            squares[k] = (at + k) * (at + k)
        bytes_.store(0, ir.ramp(at, 4))
        run = ir.table(ir.i32, [2, 3, 4, 5, 6, 7, 8, 9]).load((at & 1) * 4, 4)
        for row, result in enumerate([*results, squares[(at * 5) & 7], ir.lane(run, 3), bytes_[3]]):
            out[row * 64 + at] = result

    for target in targets:
        threads = threads_of(target)
        (got,) = run_kernel(target, body, [], [np.zeros((9, 64), "f4")], groups=64 // threads, group_size=threads)
        np.testing.assert_array_equal(got, wanted)


def test_a_table_converts_its_numbers(targets):
    numbers = [1.5, -2.25, 2.0**-20, 1e40]
    tables = [ir.table(dtype, numbers) for dtype in (ir.f16, ir.bf16, ir.f32)]

    def body(out):
        for row, table in enumerate(tables):
            out[row * 64 + position()] = table[position() & 3]

    for target in targets:
        threads = threads_of(target)
        (got,) = run_kernel(target, body, [], [np.zeros((3, 64), "f4")], groups=64 // threads, group_size=threads)
        assert got.tolist() == [[*numbers[:3], np.inf] * 16] * 3


def test_loops_branches_variables_and_scalar_arguments(targets):
    numbers = {ir.i32: -5, ir.i64: -(1 << 40), ir.f32: 2.5, ir.u32: (1 << 32) - 1, ir.u64: 1 << 62}

    def python(n):
        steps, previous, current = 0, 0, 1
        for _ in range(n % 13):
            previous, current = current, previous + current
        for k in range(-3, n - 20, 3):
            steps += sum(range(k % 4)) if k % 2 else -1
        return [previous, steps, n * n if n % 3 else -n, sum(k * n for k in range(n % 5)), 3, n % 13 % 2]

    def body(out, *params):
        n = position()
        steps, previous, current, odd = ir.Variable(0), ir.Variable(0), ir.Variable(1), ir.Variable(False)
        for _ in ir.loop(n % 13, unroll=4):
            previous.value, current.value, odd.value = current.value, previous.value + current.value, ~odd.value
        for k in ir.loop(-3, n - 20, 3):
            with ir.when(k % 2 == 1):
                for j in ir.loop(k % 4):
                    steps.value += j
            with ir.otherwise():
                steps.value -= 1
        far = ir.Variable(0)
        for _ in ir.loop(params[1], params[1] + 3):
            far.value += 1
        chosen, total = ir.choose(n % 3 != 0, lambda: n * n, lambda: -n), ir.sum_over(n % 5, lambda k: k * n)
        results = [previous.value, steps.value, chosen, total, far.value, odd.value, *params]
        for column, result in enumerate(results):
            out[n * len(results) + column] = result

    scalars = [(scalar(slot, dtype), number) for slot, (dtype, number) in enumerate(numbers.items())]
    for target in targets:
        threads = threads_of(target)
        out = np.zeros((64, 11), np.int64)
        run_kernel(target, body, [], [out], groups=64 // threads, group_size=threads, scalars=scalars)
        assert out.tolist() == [[*python(n), *map(int, numbers.values())] for n in range(64)]
