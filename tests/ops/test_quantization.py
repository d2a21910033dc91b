"""What the operators' cases cannot say of the formats: that they agree with the `gguf` package, and how well they fit.

A software driver is slow to build a kernel, so the rarer formats run on the CPU, and elsewhere among the slow tests.
"""

import gguf
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opwright as ow
from opwright import ir, lang
from opwright.kernels.matmul import tile_loaders
from opwright.kernels.matmul.tile_loaders import CHUNK
from opwright.ops.quantization import stored_blocks
from opwright.quant.formats import FORMATS, UNIT
from opwright.quant.packing import Packing
from opwright.quant.samples import COMMON, exact_blocks, random_blocks

ROUNDED = ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0"]
#: The RMS errors of `ggml_quantize_chunk` on `weights()`.
SEARCHED = {"q4_k": 0.010595, "q5_k": 0.0053958, "q6_k": 0.0027213, "iq4_nl": 0.011379}
WRITTEN = [*ROUNDED, *SEARCHED]


def formats(names, everywhere=COMMON):
    """Run a test on each device for the formats in `everywhere`, and on the CPU for all."""

    def decorate(test):
        names_here = [name if name in everywhere else pytest.param(name, marks=pytest.mark.slow) for name in names]

        @pytest.mark.parametrize("name", [name for name in names if name not in everywhere])
        def on_the_cpu(name):
            test(ow.device("cpu"), name)

        globals()[f"{test.__name__}_on_the_cpu"] = on_the_cpu
        return pytest.mark.parametrize("name", names_here)(test)

    return decorate


def kind(name):
    return gguf.GGMLQuantizationType[name.upper()]


def blocks_of(x, name, device):
    return stored_blocks(ow.tensor(x, device=device), name).numpy().view(np.uint8).reshape(len(x), -1)


def weights(rows=24):
    return (np.random.default_rng(0).standard_t(5, (rows, 512)) * 0.1).astype(np.float32)


def test_every_format_of_gguf_is_known():
    assert {each.name.lower() for each in gguf.quants._type_traits} >= {*FORMATS, "bf16"}
    assert len(FORMATS) == 23
    assert all((form.block, form.bytes) == gguf.GGML_QUANT_SIZES[kind(name)] for name, form in FORMATS.items())


@formats(FORMATS, everywhere=())
def test_any_bytes_decode_to_the_bits_of_gguf(device, name):
    """There are enough for every point of a grid, and for factors that are infinite, subnormal and zero."""
    raw = np.random.default_rng(0).integers(0, 256, (3 * 701, FORMATS[name].bytes), np.uint8)
    raw[:256] = np.arange(256)[:, None]
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(raw, kind(name)).reshape(701, -1)
    got = ow.from_blocks(raw, name, expected.shape, device).numpy()
    same = (got.view("u4") == expected.view("u4")) | (np.isnan(got) & np.isnan(expected))
    if name == "mxfp4" and device.backend != "cpu":  # its two smallest scales are subnormal, and may be flushed
        same |= (got == 0) & (raw[:, 0] < 2).repeat(UNIT).reshape(got.shape)
    assert same.all()


@formats(FORMATS)
def test_extreme_codes_give_the_exact_sum(device, name):
    """Each row of weights repeats one byte, or is random. Blocks of 32 come in an odd number."""
    form, rng = FORMATS[name], np.random.default_rng(0)
    count = 3 if form.block < 256 else 1
    raw = np.repeat(np.arange(256, dtype=np.uint8), count * form.bytes).reshape(-1, form.bytes)
    raw = exact_blocks(form, np.vstack([raw, random_blocks(form, 45 * count, rng)]), rng)
    values = gguf.dequantize(raw, kind(name)).astype(np.float64).reshape(301, -1)
    w = ow.from_blocks(raw, name, values.shape, device)
    bits = np.bitwise_or.reduce(abs(values * 1024).astype(int), 1)
    last_place = (bits & -bits) / 1024
    for rows in (1, 40):
        x = np.resize([127.0, -127.0], rows)[:, None].repeat(values.shape[1], 1)
        expected = x @ values.T
        sizes = abs(x) @ abs(values.T)
        exact = sizes <= 2**24 * last_place  # beyond that, float32 has to round
        got = ow.linear(ow.tensor(x, "float32", device), w).numpy()
        assert exact.mean() > 0.5
        assert_array_equal(got[exact], expected[exact])
        assert (abs(got - expected) <= values.shape[1] * 2**-24 * sizes).all()


def _as_tiles_decode(at, out, w):
    row, unit = at
    loaded = w.row(row).load(unit)
    for first in range(0, UNIT, CHUNK):
        out[row, ir.ramp(unit * UNIT + first, CHUNK)] = ir.bitcast(
            tile_loaders.dequantize(w.packing, loaded, first), ir.f16
        )


@ow.compile
def as_tiles_decode(w):
    return lang.each(_as_tiles_decode, (w.shape[0], w.shape[1] // UNIT), w, shape=w.shape, dtype="float16")


@formats(FORMATS, everywhere=())
def test_the_tensor_cores_are_given_the_dequantised_weights(device, name):
    """No software driver has tensor cores, so their dequantisation runs in a kernel of its own."""
    form, rng = FORMATS[name], np.random.default_rng(0)
    raw = exact_blocks(form, random_blocks(form, 3 * 701, rng), rng)
    expected = gguf.dequantize(raw, kind(name)).reshape(701, -1)
    assert_array_equal(as_tiles_decode(ow.from_blocks(raw, name, expected.shape, device)).numpy(), expected)


def test_the_sizes_on_a_device_are_those_in_the_manual():
    larger = {"q3_k": 4, "q4_k": 3, "q5_k": 2, "iq4_xs": 1, "tq1_0": 22, "iq1_s": 48, "iq1_m": 46}
    larger |= {"iq2_xxs": 61, "iq2_xs": 43, "iq2_s": 29, "iq3_xxs": 41, "iq3_s": 25}
    for name, form in FORMATS.items():
        ratio = Packing(form, 4096, 1).row_bytes / (4096 // form.block * form.bytes)
        assert round(100 * (ratio - 1)) == larger.get(name, 0), name


@formats(ROUNDED)
def test_blocks_equal_those_of_gguf(device, name):
    x = weights()
    x[0], x[1] = 0.0, -0.0
    x[2] = np.tile([1, -1, 0.5, 0.25], 128)  # the first of two extremes decides the sign
    x[3] = -x[2]
    x[4] = np.tile([127, 0.5, -2.5, 0.49999997], 128)  # ties round away from zero
    got, expected = blocks_of(x, name, device), gguf.quantize(x, kind(name))
    if device.backend in ("cpu", "cuda"):
        assert_array_equal(got, expected)
    else:  # their division may be off in the last place, which can move a code that is next to a tie
        assert_array_equal(got[:4], expected[:4])
        assert (got != expected)[5:].mean() < 1e-3


@formats(WRITTEN)
def test_the_stored_blocks_decode_to_the_tensor(device, name):
    x = weights()
    decoded = gguf.dequantize(blocks_of(x, name, device), kind(name))
    assert_array_equal(ow.quantize(ow.tensor(x, device=device), name).numpy(), decoded)


@formats(WRITTEN)
def test_almost_nothing_has_finite_scales_and_decodes_to_zero(device, name):
    sizes = np.array([0, 1e-44, 1e-38, 1e-30, 1e-20, 1e-11], np.float32)
    x = np.outer([*sizes, *-sizes], np.ones(256, np.float32))
    assert not ow.quantize(ow.tensor(x, device=device), name).numpy().any()


@formats(WRITTEN)
def test_a_nan_spoils_its_own_block_alone(device, name):
    x, block = weights(), FORMATS[name].block
    clean = ow.quantize(ow.tensor(x, device=device), name).numpy()
    x[1, 7] = clean[1, :block] = np.nan
    assert_array_equal(ow.quantize(ow.tensor(x, device=device), name).numpy(), clean)


@formats(SEARCHED)
def test_the_search_is_as_good_as_ggmls(device, name):
    x = weights()
    error = ow.quantize(ow.tensor(x, device=device), name).numpy() - x
    assert np.sqrt(np.mean(error**2)) < 1.02 * SEARCHED[name]
