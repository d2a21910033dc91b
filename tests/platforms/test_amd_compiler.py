"""RADV builds every template for five generations of AMD GPU, and the hot kernels well."""

import dataclasses

import pytest
from hot_kernels import EVERY, HOT, every_variant, kernels_of

from opwright.ir.nodes import walk
from opwright.ir.scalarize import scalarize

try:
    from radv import FAMILIES, Compiler
except (ImportError, OSError):
    from vendor_tools import missing

    missing("Vulkan", "the extra [vulkan] and libvulkan1")

BEFORE_RDNA2 = ["polaris10", "vega10", "navi10"]


def spills(built):
    return {
        name: count for name in ("Spilled VGPRs", "Spilled SGPRs", "Scratch size") if (count := built.statistics[name])
    }


def multiply_adds(built):
    """Instructions that multiply and add float32 at once."""
    kinds = ("v_fma", "v_mad", "v_mac", "v_dual_fma")
    return sum(count for name, count in built.instructions.items() if name.startswith(kinds) and name.endswith("_f32"))


def mads(kernel, capabilities):
    """Without those of two constants, which take two instructions in any case: GCN has room for only one."""
    found = (value for value in walk(scalarize(kernel, capabilities).body) if value.op == "mad")
    return sum(sum(arg.op == "const" for arg in value.args) < 2 for value in found)


@pytest.mark.parametrize("name", EVERY)
def test_it_builds_with_multiply_adds_and_no_spills(name):
    for family in FAMILIES:
        compiler = Compiler(family)
        for kernel in kernels_of(name, compiler.capabilities):
            built = compiler.build(kernel)
            assert name not in HOT or not spills(built), family
            assert multiply_adds(built) >= 0.9 * mads(kernel, compiler.capabilities), family  # a few add only 0


@pytest.mark.parametrize("family", BEFORE_RDNA2)
def test_keeping_subnormals_would_split_every_mad(family):
    compiler = Compiler(family)
    (kernel,) = kernels_of("large matmul", compiler.capabilities)
    fused = compiler.build(kernel)
    split = compiler.build(kernel, dataclasses.replace(compiler.dialect, keeps_subnormals=(32,)))
    assert multiply_adds(split) == 0 and fused.instructions["v_mul_f32"] < multiply_adds(fused) / 50
    assert split.statistics["Latency"] > 1.3 * fused.statistics["Latency"]


def test_later_generations_keep_subnormals():
    assert [family for family in FAMILIES if 32 not in Compiler(family).dialect.keeps_subnormals] == BEFORE_RDNA2


@pytest.mark.parametrize(("family", "name"), [("vega10", "q4_k times 4 rows"), ("gfx1100", "large matmul")])
def test_hoppers_tilings_would_spill(family, name):
    compiler = Compiler(family)
    hopper = dataclasses.replace(compiler.capabilities, thread_registers=256, max_group_size=1024)
    assert any(spills(compiler.build(kernel)) for kernel in kernels_of(name, hopper))


@pytest.mark.long
@pytest.mark.parametrize("family", FAMILIES)
def test_every_variant_builds(family):
    compiler = Compiler(family)
    built = {name: compiler.build(kernel) for name, kernel in every_variant(compiler.capabilities)}
    assert len(built) > 100 and all(each.instructions["s_endpgm"] for each in built.values())
    assert not [name for name, each in built.items() if each.statistics["Scratch size"]]
