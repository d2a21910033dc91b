"""The CPU templates, compiled for aarch64 with and without the dot product and judged under qemu-user."""

import os
import shutil

import gguf
import numpy as np
import pytest
from emulated_arm import EMULATOR, LINKER, EmulatedArm

import opwright as ow
from opwright.backends.cpu import jit
from opwright.check.api import examine_all
from opwright.check.on_device import OnDevice
from opwright.check.selection import Selection
from opwright.ops.definition import OPERATORS
from opwright.ops.quantization import stored_blocks
from opwright.quant.samples import COMMON

CORES = {"cortex-a53": {"neon", "fp-armv8"}, "cortex-a76": {"neon", "fp-armv8", "dotprod"}}


@pytest.fixture(scope="module", params=CORES)
def arm(request, tmp_path_factory):
    if not (shutil.which(LINKER) and shutil.which(EMULATOR)):
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop("install qemu-user and binutils-aarch64-linux-gnu")
    folder = tmp_path_factory.mktemp(request.param)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPWRIGHT_CACHE", str(folder))  # so that every kernel is compiled, and its text can be read
        yield EmulatedArm(request.param, CORES[request.param], folder)
    shutil.rmtree(folder)


@pytest.mark.parametrize("name", [*COMMON, "iq4_nl"])
def test_quantised_products(arm, name):
    """Whole activations with 127 in every block lose nothing to 8 bits, which leaves only float32's rounding."""
    rng, before = np.random.default_rng(0), len(arm.texts)
    blocks = stored_blocks(ow.tensor(rng.standard_normal((21, 512)), "float32", "cpu"), name)
    blocks = blocks.numpy().view(np.uint8).reshape(21, -1)
    exact = gguf.dequantize(blocks, gguf.GGMLQuantizationType[name.upper()]).astype(np.float64)
    w = ow.from_blocks(blocks, name, exact.shape, arm)
    for tokens in (1, 7):
        x = rng.integers(-127, 128, (tokens, 512)).astype(np.float32)
        x[:, ::32] = 127
        error = abs(ow.linear(ow.tensor(x, device=arm), w).numpy() - x @ exact.T)
        assert (error <= 2e-6 * (abs(x) @ abs(exact.T))).all()
    code = "".join(jit.assembly(text, arm.processor) for text in arm.texts[before:])
    assert ("sdot" in code) == ("dotprod" in arm.processor.features)


@pytest.mark.parametrize("name", ["cast", "silu", "rms_norm", "argmax", "rope", "matmul", "attention"])
def test_operator(arm, name):
    if name in ("silu", "rope", "attention"):  # float64 takes their math from the C library, which is not linked
        arm = ow.backends.limited(arm, float64=False)
    report = examine_all(OnDevice(arm), {name: OPERATORS[name]}, Selection(share=0.05))
    assert report.passed, report
