"""What `test_arm.py` runs in the aarch64 Python, with the real JIT. Its arguments name the functions to call."""

import ctypes
import sys

import llvmlite.binding as llvm
import numpy as np
from test_calling_convention import test_narrow_arguments_reach_a_callee_with_its_true_signature

import opwright as ow
from opwright.backends.cpu import jit
from opwright.backends.cpu.host import host_processor
from opwright.system.libraries import runtime_symbols


def as_on_macos():
    """Mach-O objects, with Apple's symbols and calling convention. LLVM links them on any system."""
    llvm.get_process_triple = lambda: "arm64-apple-darwin24.0.0"
    llvm.get_host_cpu_name = lambda: "apple-m2"
    # Only on macOS does LLVM drop a symbol's underscore before it searches the process.
    libm = ctypes.CDLL("libm.so.6")
    functions = {"exp": libm.exp, "bzero": libm.bzero, "memcpy": libm.memcpy, "memset": libm.memset}
    addresses = {name: ctypes.cast(function, ctypes.c_void_p).value for name, function in functions.items()}
    for name, address in {**addresses, **runtime_symbols()}.items():
        llvm.add_symbol(f"_{name}", address)
    assert jit.compile_object("", host_processor()).startswith(bytes.fromhex("cffaedfe"))


def native_calls():
    test_narrow_arguments_reach_a_callee_with_its_true_signature()


def threads():
    """A quantised linear of many tasks. Its weights and activations lose nothing to 8 bits."""
    rng = np.random.default_rng(0)
    x, w = (rng.integers(-127, 128, (rows, 256)).astype(np.float32) for rows in (5, 512))
    x[:, ::32] = w[:, ::32] = 127
    blocks = np.insert(w.astype(np.int8).view(np.uint8).reshape(-1, 32), [0, 0], np.float16([1]).view(np.uint8), axis=1)
    given = ow.tensor(x, device="cpu"), ow.from_blocks(blocks.reshape(512, -1), "q8_0", w.shape, "cpu")
    ow.backends.find_device("cpu")._threads[:] = 3, 3  # even if this machine has fewer cores
    for _ in range(10):
        np.testing.assert_array_equal(ow.linear(*given).numpy(), x @ w.T)


def constants_and_library_calls():
    x = np.linspace(-2, 2, 9)
    np.testing.assert_allclose(ow.exp(ow.tensor(x, "float64", "cpu")).numpy(), np.exp(x), rtol=1e-14)
    np.testing.assert_allclose(ow.sin(ow.tensor(x * 1e9, "float32", "cpu")).numpy(), np.sin(x * 1e9), atol=1e-6)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        globals()[name]()
