"""Every elementwise instruction and dtype, against NumPy."""

import itertools
import operator
from functools import partial

import numpy as np
import pytest
from formulas import Case, check_cases
from random_integers import SAMPLES, Generator

from opwright import ir
from opwright.backends import limited
from opwright.ir import half
from opwright.ir.types import INTEGERS

COMPARISONS = (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne)


@pytest.fixture(autouse=True)
def _quiet_numpy():
    with np.errstate(all="ignore"):
        yield


def pairs(numbers, dtype):
    """All 256 pairs of 16 numbers."""
    numbers = np.array(numbers, dtype)
    return np.repeat(numbers, 16), np.tile(numbers, 16)


def integer_pairs(dtype):
    edges = [0, 1, 2, 3, 7, 31, 100, -1, -2, -7, dtype.min, dtype.min + 1, dtype.max, dtype.max // 2 + 1]
    return pairs([dtype.wrap(n) for n in (*edges, 0x9E3779B97F4A7C15, (1 << 24) + 1)], dtype.storage)


def both(op, *inputs):
    return Case(f"{op.__name__} {inputs[0].dtype}", op, inputs, op(*inputs))


def check_everywhere(targets, cases):
    for target in targets:
        check_cases(target, cases)
    if targets[0].capabilities.is_cpu:
        check_cases(targets[0], cases, lanes=1)


def test_integer_arithmetic_wraps_and_divides_as_numpy_does(targets):
    cases = []
    for dtype in (ir.i32, ir.u32, ir.i64, ir.u64):
        (a, b), top = integer_pairs(dtype), dtype.bits - 1
        plain = (operator.add, operator.sub, operator.mul, operator.and_, operator.or_, operator.xor, *COMPARISONS)
        cases += [both(op, a, b) for op in plain] + [both(op, a) for op in (operator.neg, operator.invert, abs)]
        for name, formula in {
            "floor division": lambda a, b, most: a // most(b, 1),
            "modulo": lambda a, b, most: a % most(b, 1),
            "division by constants": lambda a, b, most: a // 7 + a // 8 + a % 7 + a % 16,
            "shift left": lambda a, b, most, top=top: a << (b & top),
            "shift right": lambda a, b, most, top=top: a >> (b & top),
            "maximum": lambda a, b, most: most(a, b),
            "overflow is no licence": lambda a, b, most: (a + 1 > a) & (a * 2 // 2 == a),
            "with itself": lambda a, b, most: ((a < a) | (a != a)) ^ ((a <= a) & (a == a) & (a < b)),
        }.items():
            emit = lambda a, b, formula=formula: formula(a, b, ir.maximum)  # noqa: E731
            cases.append(Case(f"{name} {dtype}", emit, (a, b), formula(a, b, np.maximum)))
        cases.append(Case(f"minimum {dtype}", ir.minimum, (a, b), np.minimum(a, b)))
        cases.append(Case(f"lowest {dtype}", lambda a, d=dtype: a ^ d.min, (a,), a ^ dtype.min))
    for dtype in (ir.i8, ir.u8, ir.i16, ir.u16):
        a, b = integer_pairs(dtype)
        cases.append(Case(f"{dtype} computes as int32", lambda a, b: a * b - b, (a, b), a.astype("i4") * b - b))
        cases.append(Case(f"select {dtype}", lambda a, b: ir.where(a < b, a, 0), (a, b), np.where(a < b, a, 0)))
    flags = pairs([0, 1] * 8, bool)
    cases += [both(op, *flags) for op in (operator.and_, operator.or_, operator.xor, operator.eq)]
    cases.append(Case("select bool", lambda a, b: ir.where(a, ~b, b), flags, flags[0] ^ flags[1]))
    check_everywhere(targets, cases)


def float_types(device):
    return (ir.f32, ir.f64) if device.capabilities.float64 else (ir.f32,)


def test_casts(device, targets):
    cases, floats = [], float_types(device)
    for source in INTEGERS:
        x = np.sort(integer_pairs(source)[0])
        for target in (*INTEGERS, *floats, ir.boolean):
            cases.append(
                Case(f"{source} to {target}", lambda x, to=target: ir.cast(x, to), (x,), x.astype(target.name))
            )
    for source, target in itertools.product(floats, INTEGERS):
        inside = np.array([target.min, target.max], source.name) * source.storage.type(1 - 2**-20)
        x = np.resize(
            np.array([*inside, 0.0, -0.0, 0.99, 1.5, 2.5, 126.9, *[-1.9] * (target.min < 0)], source.name), 256
        )
        cases.append(Case(f"{source} to {target}", lambda x, to=target: ir.cast(x, to), (x,), x.astype(target.name)))
    wide = np.resize([1 + 2**-24, 1 + 3 * 2**-24, 1 + 2**-24 + 2**-50, 1e39, -0.0, np.nan, 0.1], 256)
    for source, target in itertools.product(floats, (*floats, ir.boolean)):
        x = wide.astype(source.name)
        cases.append(Case(f"{source} to {target}", lambda x, to=target: ir.cast(x, to), (x,), x.astype(target.name)))
    flags = np.arange(256) % 3 == 0
    for target in (ir.u8, ir.i64, ir.f16, *floats):
        cases.append(
            Case(f"bool to {target}", lambda x, to=target: ir.cast(x, to), (flags,), flags.astype(target.name))
        )
    check_everywhere(targets, cases)


def test_float_arithmetic(device, targets):
    cases = []
    for dtype in float_types(device):
        numbers = [0.0, -0.0, 0.5, -0.5, 1.5, 2.5, -2.5, 3, 0.1, -1e10, 8388607.5, 1e-9, 7e18, np.inf, -np.inf, np.nan]
        (a, b), epsilon = pairs(numbers, dtype.name), np.finfo(dtype.name).eps
        cases += [both(op, a, b) for op in (operator.add, operator.sub, operator.mul, *COMPARISONS)]
        cases += [both(operator.neg, a), both(abs, a)]
        # Vulkan and OpenCL promise no more of division and square roots. The others round them correctly.
        slack = 0 if device.backend in ("cpu", "cuda") else 3
        cases.append(Case(f"divide {dtype}", operator.truediv, (a, b), a / b, slack))
        cases.append(Case(f"sqrt {dtype}", ir.sqrt, (a,), np.sqrt(a), slack))
        cases += [
            Case(f"{f} {dtype}", getattr(ir, f), (a,), getattr(np, f)(a)) for f in ("floor", "ceil", "trunc", "rint")
        ]
        cases.append(Case(f"minimum {dtype}", ir.minimum, (a, b), np.where(a < b, a, b)))
        cases.append(Case(f"maximum {dtype}", ir.maximum, (a, b), np.where(a > b, a, b)))
        cases.append(Case(f"bits {dtype}", ir.bits_of, (a,), a.view(f"u{dtype.itemsize}")))
        for number in (np.inf, -np.inf, np.nan, -0.0, 0.1):
            expected = np.where(a > 0, a, dtype.storage.type(number))
            cases.append(Case(f"constant {number} {dtype}", lambda a, n=number: ir.where(a > 0, a, n), (a,), expected))
        x, y = pairs(1 + epsilon * np.arange(16), dtype.name)
        rounded = x * y
        cases.append(Case(f"no contraction {dtype}", lambda x, y, z: x * y - z, (x, y, rounded), rounded - rounded))
        small, other = pairs(np.arange(1, 17), dtype.name)
        cases.append(Case(f"mad {dtype}", lambda x, y: ir.mad(x, y, 0.5), (small, other), small * other + 0.5))
        if dtype is ir.f32:
            cases.append(Case("native", lambda x: ir.native("exp2", x), (small,), np.exp2(small), 64))
    check_everywhere(targets, cases)


def test_the_fma_instruction_rounds_once(targets):
    x, y = pairs(1 + 2**-23 * np.arange(16), "f4")
    exact = (x.astype("f8") * y - x * y).astype("f4")
    case = Case("fma", lambda *xyz: ir.arithmetic.emit("fma", ir.f32, xyz), (x, y, -(x * y)), exact)
    offered = [target for target in targets if target.capabilities.native_fma]
    if not offered:
        pytest.skip("the device has no such instruction")
    check_everywhere(offered, [case])


def half_cases():
    """Every pattern widened. Then every finite pattern's value narrowed, and the values about each midpoint."""
    patterns = np.arange(1 << 16, dtype=np.uint16)
    cases = []
    for dtype, values in (
        (ir.f16, patterns.view("f2").astype("f4")),
        (ir.bf16, (patterns.astype("u4") << 16).view("f4")),
    ):
        cases.append(Case(f"widen {dtype}", lambda x, d=dtype: ir.cast(ir.bitcast(x, d), ir.f32), (patterns,), values))
        finite, nan = np.isfinite(values), np.isnan(values)
        following = np.roll(values, -1).astype("f8")
        following = np.where(
            np.isinf(following), np.copysign(2.0 ** (16 if dtype is ir.f16 else 128), following), following
        )
        middle = np.where(finite, (values + following) / 2, values).astype("f4")
        below, above = ((middle.view("u4") + finite * np.int64(n)).astype("u4").view("f4") for n in (-1, 1))
        huge = np.where(finite, np.copysign(np.finfo("f4").max, values), values)
        infinity = (patterns & 0x8000) | (0x7C00 if dtype is ir.f16 else 0x7F80)

        def narrowed(x, toward_zero, dtype=dtype):
            bits = ir.bits_of(half.narrow(x, dtype, True) if toward_zero else ir.cast(x, dtype))
            is_nan = (bits & 0x7FFF) > (0x7C00 if dtype is ir.f16 else 0x7F80)
            return ir.where(is_nan, ir.cast(0xFFFF, ir.u16), bits)  # a NaN's payload is unspecified

        for x, nearest, truncated in (
            (values, patterns, patterns),
            (below, patterns, patterns),
            (middle, patterns + (finite & (patterns % 2 == 1)), patterns),
            (above, patterns + finite, patterns),
            (huge, infinity, infinity - finite),
        ):
            for toward_zero, expected in ((False, nearest), (True, truncated)):
                formula = lambda x, mode=toward_zero, f=narrowed: f(x, mode)  # noqa: E731
                name = f"narrow to {dtype}{' toward zero' * toward_zero}"
                cases.append(Case(name, formula, (x,), np.where(nan, 0xFFFF, expected).astype("u2")))
    return cases


def test_half_conversions_over_every_pattern(device, targets):
    cases = half_cases()
    check_everywhere(targets, cases)
    if device.capabilities.native_half:
        check_cases(limited(device, native_half=False), [case for case in cases if case.name.endswith(" float16")])


def dot_case(low, high, count):
    random = np.random.default_rng(high)
    codes, words = random.integers(low, high + 1, (count, 256, 4)), random.integers(-127, 128, (count, 256, 4))
    for at, (code, word) in enumerate(itertools.product((low, high), (-127, 127))):
        codes[:, at], words[:, at] = code, word
    total = random.integers(-1 << 20, 1 << 20, 256).astype("i4")
    packed = [x.astype("u1").view("i4").ravel() for x in (*codes, *words)]
    expected = (total + (codes * words).sum((0, 2))).astype("i4")

    def formula(total, *operands):
        return ir.dot(total, operands[:count], operands[count:], low, high)

    return Case(f"dot of {count} in {low}..{high}", formula, (total, *packed), expected)


def test_dot_is_exact_at_the_extreme_codes(device, targets):
    unsigned = [dot_case(0, 15, 9), dot_case(0, 63, 3), dot_case(0, 127, 2)]
    whole, signed = [dot_case(0, 255, 9)], [dot_case(-128, 127, 2), dot_case(-8, 7, 1)]
    for target in (*targets, *[limited(device, native_dot=False)] * device.capabilities.native_dot):
        has = target.capabilities
        one_sign = has.is_cpu and has.native_dot
        check_cases(target, unsigned + ((whole if has.unsigned_dot else signed) if one_sign else whole + signed))


def one_of_a_pair(table, which, *words):
    return ir.lookup_pair(table, *words)[which]


def test_bytes_are_looked_up_in_a_table(targets):
    random, cases = np.random.default_rng(0), []
    for size in (8, 16):
        table, positions = random.integers(0, 256, size, "u1"), random.integers(0, size, 1024, "u1")
        words, entries = positions.view("u4"), tuple(table.tolist())
        pair = (words, positions[::-1].copy().view("u4"))
        cases += [
            Case(f"lookup in {size}", partial(ir.lookup, entries), (words,), table[positions].view("u4")),
            *(
                Case(f"word {n} of a pair in {size}", partial(one_of_a_pair, entries, n), pair, expected.view("u4"))
                for n, expected in enumerate((table[positions], table[positions[::-1]]))
            ),
            Case(f"pick in {size}", partial(ir.pick, entries), (words & 0xFF,), table[words & 0xFF].astype("u4")),
        ]
    check_everywhere(targets, cases)


def test_random_integer_expressions_survive_the_compiler(targets):
    cases = []
    for seed in range(12):
        generator = Generator(seed, 1)
        columns = [np.resize(np.array(x, p.dtype.name), 256) for x, p in zip(generator.samples, generator.params)]
        for _ in range(4):
            expression = generator.expression(3)

            def formula(*columns, expression=expression, params=generator.params):
                return expression.build([ir.assume(x, p.low, p.high, p.multiple) for x, p in zip(columns, params)])

            expected = np.resize(expression.values.reshape(SAMPLES).astype(expression.dtype.name), 256)
            cases.append(Case(expression.text, formula, columns, expected))
    for target in targets:
        check_cases(target, cases, lanes=1)
