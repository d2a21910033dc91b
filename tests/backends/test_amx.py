"""The kernels that use AMX. On a processor without it, they run on a model of the instructions."""

from weakref import WeakKeyDictionary

import numpy as np
import pytest

import opwright as ow
from opwright import backends, ir
from opwright.backends.cpu import host, jit
from opwright.backends.cpu.printer import print_module
from opwright.check.api import examine_all
from opwright.check.on_device import OnDevice
from opwright.check.selection import Selection, find_operators
from opwright.ir import amx, builder
from opwright.ir.amx import SIDE, TILE_WORDS
from opwright.kernels import tuning

FLOATS = ("bfloat16", "float16", "float32")
AMX_FEATURES = {"avx", "avx2", "fma", "f16c", "avx512f", "avx512bw", "avx512vl", "amx-tile", "amx-bf16", "avx512bf16"}


def flushed(x):
    return ir.where(abs(x) < 2.0**-126, 0.0, x)


def halves(words):
    return [flushed(ir.bitcast(bits, ir.f32)) for bits in (words << 16, words & 0xFFFF0000)]


#: The tiles of each kernel that is being built.
REGISTERS = WeakKeyDictionary()


class ModelTile:
    def __init__(self, number):
        self.words = REGISTERS.setdefault(builder.current(), {}).setdefault(number, ir.private(ir.u32, TILE_WORDS))

    def zero(self):
        for row in ir.loop(SIDE):
            self.words.store(row * SIDE, ir.splat(0, SIDE))

    def load(self, array, start, stride=SIDE, *, reused=True):
        for row in ir.loop(SIDE):
            self.words.store(row * SIDE, ir.bits_of(array.load(start + row * stride, SIDE)))

    def store(self, array, start, stride=SIDE):
        for row in ir.loop(SIDE):
            array.store(start + row * stride, ir.bitcast(self.words.load(row * SIDE, SIDE), array.dtype))

    def add_product(self, a, b):
        for row in ir.loop(SIDE):
            total = ir.Variable(0.0, SIDE)
            for k in ir.loop(SIDE):
                for left, right in zip(halves(a.words[row * SIDE + k]), halves(b.words.load(k * SIDE, SIDE))):
                    total.value = flushed(ir.mad(left, right, total.value))
            before = ir.bitcast(self.words.load(row * SIDE, SIDE), ir.f32)
            self.words.store(row * SIDE, ir.bits_of(flushed(before + total.value)))


def model_dot(total, a, b):
    for left, right in zip(halves(a), halves(b)):
        total = flushed(ir.mad(left, right, total))
    return total


def with_amx(cpu, tiles=True):
    limits = {"vector_lanes": 16, "native_dot": False, "native_lookup": False, "prefers_one_stream": False}
    return backends.limited(cpu, amx=tiles, dot_bf16=True, **limits)


@pytest.fixture
def cpu(monkeypatch):
    """Every product that can takes AMX."""
    monkeypatch.setattr(tuning, "GEMM_AMX_MIN_SHAPES", dict.fromkeys(tuning.GEMM_AMX_MIN_SHAPES, (2, 16, 16)))
    monkeypatch.setattr(tuning, "GEMM_AMX_QUANTIZED_MIN_M", 2)
    device = backends.find_device("cpu")
    if device.capabilities.amx:
        return backends.limited(device)
    monkeypatch.setattr(amx, "Tile", ModelTile)
    return with_amx(device)


def product(cpu, x, w, dtypes, k_major=True):
    """`x @ w.T` on AMX, and in float64 from the operands as their dtypes hold them."""
    function = ow.compile(ow.matmul)
    x, w = (ow.tensor(each, dtype, cpu) for each, dtype in zip((x, w if k_major else w.T.copy()), dtypes))
    w = w.T if k_major else w
    assert function.explain(x, w).kernels[-1].template == "tile matmul"
    with np.errstate(all="ignore"):
        return function(x, w).numpy(), (x.numpy().astype("f8")[:, :, None] * w.numpy().astype("f8")).sum(1)


@pytest.mark.parametrize("k_major", [True, False])
@pytest.mark.parametrize("dtype", FLOATS)
def test_odd_extents_over_several_slices(cpu, monkeypatch, dtype, k_major):
    """One case packs `x` in each task, and the other before."""
    monkeypatch.setattr(tuning, "GEMM_AMX_MIN_SHARING_TASKS", 1 if k_major else 100)
    rng = np.random.default_rng(0)
    found, expected = product(cpu, *(rng.integers(-1, 2, (rows, 549)) for rows in (70, 83)), [dtype] * 2, k_major)
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(
    "dtypes", [*zip(FLOATS, FLOATS), ("float32", "bfloat16"), ("float16", "float32")], ids="-".join
)
def test_planes_hold_every_bit_of_subnormals_and_extremes(cpu, dtypes):
    """The weights pick one element each, and scale it exactly."""
    rng = np.random.default_rng(0)
    low, high, factor = (-24, 5, 2.0**10) if dtypes[0] == "float16" else (-149, 100, 2.0**26)
    x = rng.uniform(-2, 2, (40, 48)) * 2.0 ** np.linspace(low, high, 40).round()[:, None]
    np.testing.assert_array_equal(*product(cpu, x, np.eye(48) * factor, dtypes))
    np.testing.assert_array_equal(*product(cpu, np.eye(48) * factor, x, dtypes[::-1]))


@pytest.mark.parametrize("dtype", FLOATS)
def test_infinities_and_nans_reach_only_their_own_sums(cpu, dtype):
    rng = np.random.default_rng(0)
    x, w = (rng.integers(-1, 2, (rows, 90)).astype("f4") for rows in (37, 41))
    x[3, 5], x[36, 89], w[40, 70], w[7, 0] = np.inf, np.nan, -np.inf, np.nan
    np.testing.assert_array_equal(*product(cpu, x, w, [dtype] * 2))


@pytest.mark.parametrize("name", ["q4_k", "q6_k", "q8_0", "iq4_nl"])
def test_quantised_siblings_with_a_fused_norm(cpu, name):
    rng = np.random.default_rng(0)
    x = ow.tensor(rng.normal(size=(2, 19, 512)) * 10.0 ** rng.integers(-9, 9, (2, 19, 1)), "float32", cpu)
    weights = [ow.quantize(ow.tensor(rng.normal(size=(n, 512)), "float32", cpu), name) for n in (48, 16)]
    function = ow.compile(lambda x, a, b: (ow.linear(normed := ow.rms_norm(x), a), ow.linear(normed, b)))
    assert function.explain(x, *weights).kernels[-1].template == "tile matmul"
    normed = ow.rms_norm(x).numpy().astype("f8")
    for found, w in zip(function(x, *weights), weights):
        w = ow.dequantize(w).numpy().astype("f8")
        assert (abs(found.numpy() - normed @ w.T) <= 2.0**-10 * abs(normed) @ abs(w.T)).all()


@pytest.mark.parametrize("name", ["linear", "mul_mat_id"])
def test_operator(cpu, name):
    report = examine_all(OnDevice(cpu), find_operators([name]), Selection(share=0.05))
    assert report.passed, report


@pytest.mark.parametrize("dtype, roundoff", [("bfloat16", 2.0**-8), ("float16", 2.0**-11)])
def test_fast_attention_with_odd_heads_a_window_and_a_stale_cache(cpu, dtype, roundoff):
    rng = np.random.default_rng(0)
    q, k, v = (rng.normal(size=shape) for shape in ((4, 45, 40), (2, 330, 40), (2, 330, 24)))
    k[:, 301:] = v[:, 301:] = np.nan
    given = [*(ow.tensor(x, dtype, cpu) for x in (q, k, v)), ow.tensor(np.int32(301), device=cpu)]
    function = ow.compile(lambda q, k, v, n: ow.attention(q, k, v, causal=True, window=150, length=n), precision="fast")
    assert "Split" in function._launches(*given)[0].key
    q, k, v = (np.repeat(x.numpy()[:, :301].astype("f8"), 4 // len(x), 0) for x in given[:3])
    age = 301 - 45 + np.arange(45)[:, None] - np.arange(301)
    p = np.exp(q @ k.transpose(0, 2, 1) / np.sqrt(40)) * ((age >= 0) & (age < 150))
    p /= p.sum(-1, keepdims=True)
    assert (abs(function(*given).numpy() - p @ v) <= roundoff * (p @ abs(v) + abs(p @ v))).all()


def test_the_dot_product_stands_in_for_tiles(cpu, monkeypatch):
    if not backends.find_device("cpu").capabilities.dot_bf16:
        monkeypatch.setattr(amx, "dot_bf16", model_dot)
    rng = np.random.default_rng(0)
    x, w = (rng.integers(-1, 2, (rows, 599)) for rows in (70, 83))
    np.testing.assert_array_equal(*product(with_amx(cpu, tiles=False), x * 2.0**-130, w * 2.0**9, ["bfloat16"] * 2))


@pytest.mark.parametrize("names", ["ldtilecfg tileloadd tdpbf16ps tilestored tilerelease", "vdpbf16ps"])
def test_the_instructions_compile_for_sapphire_rapids(names):
    processor = host.Processor("x86_64-unknown-linux-gnu", "sapphirerapids", frozenset(AMX_FEATURES))
    x = ow.tensor(np.zeros((256, 256)), "bfloat16", with_amx(backends.find_device("cpu"), "tile" in names))
    kernel = ow.compile(ow.linear)._launches(x, x)[-1].build("kernel")
    code = jit.assembly(print_module([kernel], processor), processor)
    assert all(name in code for name in names.split())


def test_a_refusal_turns_amx_off(monkeypatch):
    monkeypatch.setattr(host.llvm, "get_host_cpu_features", lambda: dict.fromkeys(AMX_FEATURES, True))
    for permitted in (True, False):
        monkeypatch.setattr(host.processors, "permit_amx", lambda permitted=permitted: permitted)
        assert host.host_processor().capabilities(1, 1).amx == permitted
