"""Intel's GPU compiler builds every template, from OpenCL C and from SPIR-V. That takes `ocloc` and no GPU."""

import dataclasses
import subprocess

import pytest
from hot_kernels import EVERY, every_variant, kernels_of
from vendor_tools import program

from opwright import ir
from opwright.backends.device import symbol
from opwright.backends.spirv.kernel import kernel_module

#: Iris Xe (Gen12) and Arc A770, by `ocloc`'s names, and their subslices.
GPUS = {"tgllp": 6, "acm-g10": 32}
SUBGROUP = 16
HOTTEST = ["q4_k matvec", "q6_k matvec", "q4_k times 512 rows", "dense matvec of 1", "large matmul", "convolution"]
HOTTEST += ["decode attention", "prefill attention", "whole rows", "softmax"]


def capabilities_of(gpu):
    return ir.Capabilities(
        compute_units=GPUS[gpu],
        max_group_size=256,
        subgroup_size=SUBGROUP,
        shared_bytes=64 << 10,
        thread_registers=64,
        max_allocation=4 << 30,
        native_half=True,
        native_fma=True,
    )


def opencl_c(kernels, capabilities):
    from opwright.backends.opencl import dialect, printer

    features = {
        "shuffle_xor": dialect.Spelling("intel", dialect._INTEL_SHUFFLE_XOR, (8, 16, 32)),
        "half": dialect.Spelling("khr", dialect._KHR_HALF),
    }
    intel = dialect.Dialect(" -cl-fp32-correctly-rounded-divide-sqrt", dialect._PRAGMAS, features, fast_fma=True)
    return (intel.prelude + printer.print_program(kernels, capabilities, intel)).encode(), ["-options", intel.options]


def spirv(kernels, capabilities):
    options = ["-spirv_input", "-options", "-ze-fp32-correctly-rounded-divide-sqrt"]
    return kernel_module(kernels, capabilities, SUBGROUP).binary(), options


def ocloc(folder, gpu, code, options):
    """What it printed, and the binary if it made one."""
    (folder / "kernels").write_bytes(code)
    command = [program("ocloc", "intel-opencl-icd"), "compile", "-file", "kernels", "-device", gpu, *options]
    command += ["-output", "built", "-output_no_suffix"]
    (folder / "built").write_bytes(b"")
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    return result.stdout + result.stderr, b"" if result.returncode else (folder / "built").read_bytes()


def check_builds(folder, gpu, language, kernels):
    """Returns what it printed."""
    kernels = [dataclasses.replace(kernel, name=f"kernel{number}") for number, kernel in enumerate(kernels)]
    printed, binary = ocloc(folder, gpu, *language(kernels, capabilities_of(gpu)))
    assert all(symbol(kernel.name).encode() in binary for kernel in kernels), printed
    return printed


def kernels_for(gpu, names):
    return [kernel for name in names for kernel in kernels_of(name, capabilities_of(gpu))]


@pytest.mark.parametrize(("gpu", "language"), [("tgllp", opencl_c), ("acm-g10", spirv)])
def test_the_hottest_kernels_build_without_spills(tmp_path, gpu, language):
    assert "spilled" not in check_builds(tmp_path, gpu, language, kernels_for(gpu, HOTTEST))


def test_hoppers_tiling_would_spill(tmp_path):
    kernels = kernels_of("decode attention", dataclasses.replace(capabilities_of("acm-g10"), thread_registers=256))
    assert "spilled" in check_builds(tmp_path, "acm-g10", spirv, kernels)


@pytest.mark.slow
@pytest.mark.parametrize("gpu", GPUS)
def test_every_variant_builds(tmp_path, gpu):
    kernels = [*kernels_for(gpu, EVERY), *(kernel for _, kernel in every_variant(capabilities_of(gpu)))]
    print(f"{len(kernels)} kernels for {gpu}")
    for language in (opencl_c, spirv):
        for first in range(0, len(kernels), 32):
            check_builds(tmp_path, gpu, language, kernels[first : first + 32])
