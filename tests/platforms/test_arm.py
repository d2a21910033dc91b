"""Arm under qemu-user. An aarch64 Python detects each core's features, and runs a sample with the real JIT.

The wider tests of templates compile here, for what it detected, and emulate only their kernels.
"""

import os
import re
import shutil
import subprocess
from functools import cache
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
import pytest
from emulated_arm import EMULATOR, LINKER, EmulatedArm
from vendor_tools import missing, program

import opwright as ow
from opwright.backends.cpu import jit, pool
from opwright.backends.cpu.host import Processor
from opwright.check.api import examine_all
from opwright.check.on_device import OnDevice
from opwright.check.selection import Selection
from opwright.ops.definition import OPERATORS
from opwright.ops.quantization import stored_blocks
from opwright.quant.formats import FORMATS, IMPORTED
from opwright.quant.samples import COMMON, exact_blocks

ROOT = Path(__file__).parents[2]
INSIDE = Path(__file__).with_name("inside_arm.py")


class Core(NamedTuple):
    #: Beyond those of every aarch64.
    features: set[str]
    #: Those that multiply bytes.
    instructions: set[str]


OLDEST, NEWEST = "cortex-a72", "max,pauth=off"
CORES = {
    OLDEST: Core(set(), set()),
    "neoverse-n1": Core({"lse", "fullfp16", "dotprod"}, {"sdot"}),
    NEWEST: Core({"lse", "fullfp16", "dotprod", "i8mm", "bf16"}, {"sdot", "smmla"}),
}


def arm_python(core, *arguments):
    program(EMULATOR, "qemu-user")
    if not (ROOT / ".venv/arm").exists():
        missing("the aarch64 Python", "scripts/setup-arm")
    command = [ROOT / "scripts/arm-python", *arguments]
    done = subprocess.run(command, env={**os.environ, "QEMU_CPU": core}, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@cache
def detected(core):
    code = "from opwright.backends.cpu.host import host_processor; *a, b = host_processor(); print(*a, *b)"
    triple, model, *features = arm_python(core, "-c", code).split()
    return Processor(triple, model, frozenset(features))


@pytest.mark.parametrize("core", CORES)
def test_the_system_tells_the_features(core):
    assert detected(core).features == {"neon", "fp-armv8", *CORES[core].features}


def test_features_that_the_system_hides_are_not_used():
    """A virtual machine may hide some that the model's name implies."""
    text = """define <4 x half> @f(<4 x ptr> %from, <4 x i1> %mask, <4 x half> %x) {
        %y = call <4 x half> @llvm.masked.gather.v4f16.v4p0(<4 x ptr> %from, i32 2, <4 x i1> %mask, <4 x half> %x)
        %sum = fadd <4 x half> %x, %y
        ret <4 x half> %sum
    }"""
    code = jit.assembly(text, detected(OLDEST)._replace(model="neoverse-v2"))
    assert "fcvtl" in code and not re.search(r"\bz\d", code)


def test_a_spinning_worker_eases_its_core():
    assert "\tisb" in jit.assembly(pool.native_source(detected(OLDEST)), detected(OLDEST))


@pytest.mark.long
def test_the_checker_passes_with_the_real_jit():
    cases = OPERATORS["linear"].definition.cases
    quantised = [n for n, case in enumerate(cases) if case.args[1].dtype == "q4_k"][:3]
    trials = [f"linear/{n}/float32" for n in quantised] + ["softmax/0/float64", "matmul_integer/0/uint8"]
    choice = ["--op", "linear,softmax,matmul_integer", "--case", f"({'|'.join(trials)})/contiguous$"]
    output = arm_python(NEWEST, "-m", "opwright", "check", "--device", "cpu", "--jobs", "0", *choice)
    assert f"\n{len(trials)} passed, 0 failed" in output


def test_threads_and_native_calls():
    arm_python("neoverse-n1", INSIDE, "native_calls", "threads")


def test_the_jit_with_the_objects_and_the_convention_of_macos():
    arm_python(NEWEST, INSIDE, "as_on_macos", "native_calls", "threads", "constants_and_library_calls")


def on(*cores):
    return pytest.mark.parametrize("arm", cores, indirect=True)


@pytest.fixture
def arm(request, tmp_path, monkeypatch):
    program(LINKER, "binutils-aarch64-linux-gnu")
    monkeypatch.setenv("OPWRIGHT_CACHE", str(tmp_path))  # so that every kernel is compiled, and its text can be read
    yield EmulatedArm(request.param, detected(request.param), tmp_path)
    shutil.rmtree(tmp_path)


def instructions(arm):
    return set(re.findall(r"aarch64\.neon\.(sdot|smmla)", "".join(arm.texts)))


@on(*CORES)
@pytest.mark.parametrize("name", [*COMMON, "iq4_nl"])
def test_quantised_products(arm, name):
    """Whole activations with 127 in every block lose nothing to 8 bits, which leaves only float32's rounding."""
    rng = np.random.default_rng(0)
    blocks = stored_blocks(ow.tensor(rng.standard_normal((21, 512)), "float32", "cpu"), name)
    blocks = blocks.numpy().view(np.uint8).reshape(21, -1)
    exact = gguf.dequantize(blocks, gguf.GGMLQuantizationType[name.upper()]).astype(np.float64)
    w = ow.from_blocks(blocks, name, exact.shape, arm)
    for tokens in (1, 7):
        x = rng.integers(-127, 128, (tokens, 512)).astype(np.float32)
        x[:, ::32] = 127
        error = abs(ow.linear(ow.tensor(x, device=arm), w).numpy() - x @ exact.T)
        assert (error <= 2e-6 * (abs(x) @ abs(exact.T))).all()
    assert instructions(arm) == CORES[arm.core].instructions


@on(NEWEST)
@pytest.mark.parametrize("tokens", [2, 21, 67])
def test_siblings_share_pairs_of_tokens(arm, tokens):
    """FP8 reads the paired activations too, though it has no integer product."""
    rng = np.random.default_rng(0)
    x = rng.integers(-2, 3, (tokens, 128)).astype(np.float32)
    x[:, ::32] = 127
    forms = [FORMATS["q4_1"], IMPORTED["fp8_128"]]
    blocks = [exact_blocks(f, rng.integers(0, 256, (9 * 128 // f.block, f.bytes), np.uint8), rng) for f in forms]
    function = ow.compile(lambda x, *weights: [ow.linear(x, w) for w in weights])
    ours, native = ([ow.from_blocks(b, f.name, (9, 128), d) for b, f in zip(blocks, forms)] for d in (arm, "cpu"))
    for found, w in zip(function(ow.tensor(x, device=arm), *ours), native):
        exact = w.astype("float32").numpy().astype("f8")
        assert (abs(found.numpy() - x @ exact.T) <= 2e-6 * (abs(x) @ abs(exact.T))).all()


@on(*CORES)
def test_integer_products(arm):
    """The shapes end in each height of register tile, and within a step of K and a vector of N."""
    rng = np.random.default_rng(0)
    for m, k, n in ((25, 301, 83), (27, 301, 83), (5, 13, 7)):
        a, b = rng.integers(256, size=(m, k), dtype=np.uint8), rng.integers(-128, 128, (k, n), np.int8)
        a[0], b[:, 0], a[1], b[:, 1] = 0, -128, 255, 127  # the largest sums
        found = ow.matmul_integer(ow.tensor(a, device=arm), ow.tensor(b, device=arm), 3, -5)
        np.testing.assert_array_equal(found.numpy(), (a - 3.0) @ (b + 5.0))
    assert instructions(arm) == set(sorted(CORES[arm.core].instructions)[-1:])


@on(NEWEST)
def test_the_inner_loop_is_short(arm):
    """It takes about 28 instructions for 256 multiply-adds, and would take 46 with `sdot`."""
    x, w = ow.tensor(np.ones((64, 256), "f4"), device=arm), ow.quantize(ow.ones((8, 256), device="cpu"), "q4_k")
    kernel = ow.compile(ow.linear)._launches(x, w.to(arm))[-1].build("kernel")
    blocks = re.split(r"\n\.LBB\w+:", jit.assembly(arm.source([kernel]), arm.processor))
    (loop,) = (block[: block.index("\tb.")] for block in blocks if "smmla" in block)
    assert loop.count("\n") / loop.count("smmla") * 8 < 32


@on(OLDEST, NEWEST)
@pytest.mark.parametrize("name", ["cast", "silu", "rms_norm", "argmax", "rope", "matmul", "attention"])
def test_operator(arm, name):
    if name in ("silu", "rope", "attention"):  # float64 takes their math from the C library, which is not linked
        arm = ow.backends.limited(arm, float64=False)
    report = examine_all(OnDevice(arm), {name: OPERATORS[name]}, Selection(share=0.05))
    assert report.passed, report
