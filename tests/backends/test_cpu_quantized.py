"""Quantised matmuls on a CPU: each tile of tokens, and sums of byte products at the edge of 16 bits."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from test_quantized_rows import activations, assert_exact, weights

import opwright as ow
from opwright import backends
from opwright.backends.cpu import jit
from opwright.backends.cpu.device import CpuDevice
from opwright.backends.cpu.host import Processor
from opwright.quant.formats import FORMATS
from opwright.quant.samples import exact_blocks

AVX512 = {"ssse3", "avx", "avx2", "fma", "f16c", "avx512f", "avx512bw", "avx512vl"}


@pytest.fixture
def cpu():
    return backends.find_device("cpu")


@pytest.mark.parametrize("tokens", [2, 3, 5, 7, 8, 9, 13, 17, 21, 70])
def test_each_tile_of_tokens(cpu, tokens):
    assert_exact(cpu, tokens, 45, 96, "q5_0")


@pytest.mark.parametrize("tokens", [3, 19])
def test_the_tilings_of_avx512(cpu, tokens):
    assert_exact(
        backends.limited(cpu, vector_lanes=16, vector_registers=32, native_dot=False, amx=False), tokens, 45, 96
    )


@pytest.mark.parametrize("name", FORMATS)
def test_the_largest_products_of_each_format(cpu, name):
    """Each row of weights is one byte over and over, and each token is all 127, all -127 or both in turns."""
    form = FORMATS[name]
    raw = np.arange(256, dtype=np.uint8).repeat(256 // form.block * form.bytes).reshape(-1, form.bytes)
    w = ow.from_blocks(exact_blocks(form, raw, np.random.default_rng(0)), name, (256, 256), cpu)
    x = 127 * np.float32([[1, 1, 1, 1], [-1, -1, -1, -1], [1, 1, -1, -1]])[:, np.arange(256) % 4]
    exact = w.astype("float32").numpy().astype("f8")
    error = abs(ow.linear(ow.tensor(x, device=cpu), w).numpy() - x @ exact.T)
    assert (error <= 1e-6 * (abs(x) @ abs(exact.T))).all()


@pytest.mark.parametrize(
    "names", ["q5_0 q8_0", "q4_0 q5_0", "q4_k q6_k", "q6_k q2_k", "q3_k q6_k", "q4_0 q6_k", "q5_0 iq2_xs"]
)
@pytest.mark.parametrize("tokens", [1, 4])
def test_siblings_that_need_different_sums_of_the_activations(cpu, names, tokens):
    x = activations(tokens, 256)
    (a, ours_a), (b, ours_b) = (weights(cpu, name, 24, 256) for name in names.split())
    function = ow.compile(lambda x, a, b: (ow.linear(x, a), ow.linear(x, b)))
    first, second = function(ow.tensor(x, device=cpu), ours_a, ours_b)
    assert_array_equal(first.numpy(), x.astype("f8") @ a.T)
    assert_array_equal(second.numpy(), x.astype("f8") @ b.T)


@pytest.mark.parametrize("name", ["q5_0", "q8_0"])
@pytest.mark.parametrize(
    ("model", "more", "instruction"),
    [("skylake-avx512", [], "vpmaddubsw"), ("cascadelake", ["avx512vnni"], "vpdpbusd")],
)
def test_it_compiles_for_avx512(name, model, more, instruction):
    device = CpuDevice(Processor("x86_64-unknown-linux-gnu", model, frozenset({*AVX512, *more})))
    x = ow.tensor(activations(8, 64), device=device)
    w = ow.quantize(ow.tensor(activations(16, 64), device="cpu"), name).to(device)
    kernel = ow.compile(ow.linear)._launches(x, w)[-1].build("kernel")
    lines = jit.assembly(device.source([kernel]), device.processor).splitlines()
    assert any(instruction in line and "zmm" in line for line in lines)
