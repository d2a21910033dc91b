"""Someone who knows CUDA finds each kernel by searching for its algorithm's usual name."""

import ast
import re
from pathlib import Path

import pytest

import opwright

PACKAGE = Path(opwright.__file__).parent
ARCHITECTURE = Path(__file__).parents[1] / "docs" / "architecture.md"

#: For each file, the words that its opening docstring must have.
NAMES = {
    "attention/flash_wgmma.py": ["FlashAttention", "tensor core", "wgmma", "split-KV", "warpgroup"],
    "attention/flash_mma.py": ["FlashAttention", "tensor core", "MMA", "warp"],
    "attention/flash_mma_registers.py": ["FlashAttention", "MMA", "warp"],
    "attention/flash_simt.py": ["FlashAttention", "Flash-Decoding", "split-KV"],
    "attention/flash_cpu.py": ["FlashAttention", "split-KV"],
    "matmul/gemm_wgmma.py": ["wgmma GEMM", "tensor core", "TMA", "warpgroup"],
    "matmul/split_k.py": ["Split-K"],
    "matmul/gemm_wgmma_dequant.py": ["wgmma GEMM", "split-K", "dequantised"],
    "matmul/gemm_mma.py": ["GEMM", "Tensor core", "mma.sync", "warp"],
    "matmul/gemm_simt.py": ["GEMM"],
    "matmul/gemm_cpu.py": ["GEMM", "microkernel"],
    "matmul/qmatvec_gpu.py": ["GEMV", "dp4a"],
    "matmul/qmatmul_cpu.py": ["GEMV", "GEMM"],
    "reduce/rows.py": ["softmax", "split-K"],
    "reduce/scan_gpu.py": ["Prefix sum", "warp"],
    "sort/bitonic_gpu.py": ["bitonic sort"],
}


@pytest.mark.parametrize("file", NAMES)
def test_a_kernel_opens_with_the_names_of_its_algorithm(file):
    opening = " ".join(ast.get_docstring(ast.parse((PACKAGE / "kernels" / file).read_text("utf-8"))).split())
    assert [name for name in NAMES[file] if name not in opening] == []


def test_the_architecture_page_leads_to_these_files_and_to_none_that_is_gone():
    named = set(re.findall(r"`kernels/([\w/]+\.py)`", ARCHITECTURE.read_text("utf-8")))
    assert set(NAMES) <= named
    assert [file for file in named if not (PACKAGE / "kernels" / file).exists()] == []
