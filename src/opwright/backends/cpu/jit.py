"""Compiles LLVM text to object code, and links object code into this process."""

import threading
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from opwright.backends.cpu.host import Processor, host_processor
from opwright.errors import KernelError, require_memory
from opwright.system.libraries import runtime_symbols

#: LLVM's context is not safe to share between threads.
_lock = threading.RLock()
#: More than LLVM allocates for any unit of kernels, and for each character of its text.
_LLVM_BYTES = 16 << 20
_LLVM_BYTES_PER_CHARACTER = 64


def _machine(processor: Processor) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    features = ",".join([*map("+{}".format, sorted(processor.features)), *map("-{}".format, processor.absent)])
    target = llvm.Target.from_triple(processor.triple)
    return target.create_target_machine(cpu=processor.model, features=features, opt=2, jit=True)


_shared_machine = cache(_machine)


def _optimized(text: str, processor: Processor) -> Any:
    machine = _shared_machine(processor)
    try:
        module = llvm.parse_assembly(f'target datalayout = "{machine.target_data}"\n{text}')
        module.triple = machine.triple  # for Windows it asks for ELF objects, which are all that MCJIT links there
        module.verify()
    except RuntimeError as error:
        raise KernelError(f"LLVM rejects a kernel: {error}") from None
    # The kernels arrive vectorised and unrolled, so a few passes do all that the full pipeline would, much sooner.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module


def compile_object(text: str, processor: Processor) -> bytes:
    require_memory(_LLVM_BYTES + _LLVM_BYTES_PER_CHARACTER * len(text), "the compiler")
    with _lock, _optimized(text, processor) as module:
        return bytes(_shared_machine(processor).emit_object(module))


def assembly(text: str, processor: Processor) -> str:
    with _lock, _optimized(text, processor) as module:
        return str(_shared_machine(processor).emit_assembly(module))


@cache
def _engine() -> Any:
    for name, address in runtime_symbols().items():
        llvm.add_symbol(name, address)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(host_processor()))
    engine.detach = engine.close = engine._dispose = lambda: None  # workers may run its code until the process ends
    return engine


def link(binary: bytes) -> None:
    require_memory(_LLVM_BYTES, "the linker")
    with _lock:
        _engine().add_object_file(llvm.ObjectFileRef.from_data(binary))
        _engine().finalize_object()


def address_of(name: str) -> int:
    with _lock:
        address = int(_engine().get_function_address(name))
    if not address:
        raise KernelError(f"the object code lacks {name}")
    return address
