"""What MoltenVK would compile: SPIRV-Cross's Metal source has no unoptimised helper, and the results are the same."""

import dataclasses
import re
import subprocess

import numpy as np
import pytest
from hot_kernels import EVERY, kernels_of
from kernels_by_hand import run_kernel
from vendor_tools import missing, program

from opwright import backends, ir
from opwright.backends.spirv.shader import Dialect, shader_module
from opwright.check import ulp

#: An M2. Debian's SPIRV-Cross predates the integer dot product.
APPLE = ir.Capabilities(
    compute_units=10,
    max_group_size=512,
    subgroup_size=32,
    shared_bytes=32 << 10,
    thread_registers=128,
    max_allocation=4 << 30,
    native_half=True,
    native_f16x2=True,
)
MOLTENVK = Dialect((16, 32), (16,), (16, 32), APPLE.subgroup_size, only_fma=True)


def metal(kernel, dialect):
    command = [program("spirv-cross", "spirv-cross"), "-", "--msl", "--msl-version", "30000"]
    code = shader_module(kernel, APPLE, dialect).binary()
    return subprocess.run(command, input=code, capture_output=True, check=True).stdout.decode()


def helpers(source):
    return set(re.findall(r"optnone|noinline|unimplemented|spvF(?:Add|Sub|Mul)", source))


@pytest.mark.parametrize("name", EVERY)
def test_no_helper_is_called(name):
    for kernel in kernels_of(name, APPLE):
        source = metal(kernel, MOLTENVK)
        assert f"kernel void {kernel.name}(" in source and not helpers(source)


def test_plain_exact_arithmetic_would_call_them():
    (kernel,) = kernels_of("softmax", APPLE)
    assert helpers(metal(kernel, dataclasses.replace(MOLTENVK, only_fma=False))) >= {"optnone", "spvFAdd", "spvFMul"}


@pytest.fixture
def vulkan():
    """A Vulkan device, and its twin that spells arithmetic as MoltenVK gets it."""
    device = next(iter(backends.status("vulkan").devices), None) or missing("Vulkan", "mesa-vulkan-drivers")
    twin = backends.limited(device)
    twin.dialect = dataclasses.replace(device.dialect, only_fma=True)
    twin.target = f"Vulkan {twin.dialect}"
    return device, twin


def test_moltenvk_gets_that_spelling(vulkan, monkeypatch):
    from opwright.backends.vulkan.driver import lib

    adapter = vulkan[0]._context._adapter
    for driver, wanted in ((lib.VK_DRIVER_ID_MOLTENVK, True), (lib.VK_DRIVER_ID_NVIDIA_PROPRIETARY, False)):
        monkeypatch.setattr(adapter.v12, "driverID", driver)
        assert adapter.dialect().only_fma is wanted


def test_that_spelling_gives_the_same_bits(vulkan):
    rng = np.random.default_rng(0)
    special = [0.0, -0.0, 1.0, -1.0, np.inf, -np.inf, np.nan, 3e38, -3e38, 2e-38]
    values = np.array([*special, *rng.normal(size=30) * 2.0 ** rng.integers(-12, 12, 30)], np.float32)
    a, b = (grid.ravel() for grid in np.meshgrid(values, values))

    def body(x, y, out):
        at = ir.group_id()
        a, b = x[at], y[at]
        for number, result in enumerate((a + b, a - b, a * b, (a + b) - a, a * b - a)):
            out[5 * at + number] = result

    results = [np.zeros(5 * a.size, np.float32) for _ in vulkan]
    for device, result in zip(vulkan, results):
        run_kernel(device, body, [a, b], [result], groups=a.size)
    np.testing.assert_array_equal(*(np.where(np.isnan(x), 1, x.view(np.uint32)) for x in results))


def test_the_math_functions_meet_their_limits_in_that_spelling(vulkan):
    report = ulp.sweep(["exp", "exp2", "log", "pow", "sin", "tanh", "erf"], ["float32"], vulkan[1])
    assert report.passed and report.count("passed") == 7
