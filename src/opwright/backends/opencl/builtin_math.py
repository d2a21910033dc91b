"""OpenCL C's built-in functions, at every vector width and in real half arithmetic."""

from collections.abc import Sequence

import numpy as np
import pyopencl as cl

from opwright.backends.builtin_math import Builtins, Call, FloatMode, Launch, Limit, Reals, opencl_limit
from opwright.backends.device import Header, symbol
from opwright.backends.opencl.device import OpenClDevice
from opwright.ir import DType, f16, f32, i32

_TYPES = {"float16": "half", "float32": "float", "int32": "int"}
_OPERATORS = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/"}


def _expression(call: Call, suffix: str) -> str:
    """The call on x0, x1..., which leaves any second result in r1."""
    if call.name in _OPERATORS:
        return f"x0 {_OPERATORS[call.name]} x1"
    arguments = [f"x{at}" for at in range(len(call.operands))] + ["&r1"] * (len(call.results) - 1)
    text = f"{call.name}({', '.join(arguments)})"
    is_test = call.results == (i32,) and call.name != "ilogb"
    return f"-convert_int{suffix}({text})" if is_test and suffix else text  # in a vector, true is -1


def _kernel(name: str, call: Call) -> str:
    suffix = str(call.width) if call.width > 1 else ""
    count = len(call.operands)
    types = [_TYPES[dtype.name] for dtype in call.operands + call.results]
    parameters = "".join(f"__global char* m{at}, long o{at}, " for at in range(len(types)))
    lines = [f"__global {kind}* b{at} = (__global {kind}*)(m{at} + o{at});" for at, kind in enumerate(types)]
    lines.append("size_t i = first_group * get_local_size(0) + get_global_id(0);")
    for at, kind in enumerate(types[:count]):
        lines.append(f"{kind}{suffix} x{at} = {f'vload{suffix}(i, b{at})' if suffix else f'b{at}[i]'};")
    lines += [f"{kind}{suffix} r{at};" for at, kind in enumerate(types[count:])]
    lines.append(f"r0 = {_expression(call, suffix)};")
    for at in range(len(call.results)):
        lines.append(f"vstore{suffix}(r{at}, i, b{count + at});" if suffix else f"b{count + at}[i] = r{at};")
    return "\n  ".join([f"__kernel void {symbol(name)}({parameters}int first_group) {{", *lines]) + "\n}"


def _ilogb_allowance(ulp: Reals, reference: Reals, x: Reals) -> Reals:
    return np.where((x == 0) | np.isnan(x), np.inf, 0.0)  # each driver picks its own result for these


def api_limit(name: str, dtype: DType) -> Limit:
    return Limit(0, _ilogb_allowance, "0") if name == "ilogb" else opencl_limit(name, dtype)


class OpenClBuiltins(Builtins):
    widths = (1, 2, 3, 4, 8, 16)
    options = "-cl-std=CL1.2"

    def __init__(self, device: OpenClDevice) -> None:
        super().__init__(device)
        self._driver = device._driver

    def _config(self, dtype: DType) -> int:
        handle = self._driver.device
        if dtype is f16 and "cl_khr_fp16" in handle.extensions.split():
            return int(handle.half_fp_config)
        return int(handle.single_fp_config) if dtype is f32 else 0

    def offers(self, name: str, dtype: DType) -> bool:
        return self._config(dtype) != 0

    def claim(self, dtype: DType) -> FloatMode:
        config = self._config(dtype)
        flags = cl.device_fp_config
        return FloatMode(
            "nearest" if config & flags.ROUND_TO_NEAREST else "zero", "kept" if config & flags.DENORM else None
        )

    def limit(self, name: str, dtype: DType) -> Limit | None:
        return api_limit(name, dtype) if self._driver.device.profile == "FULL_PROFILE" else None

    def source(self, calls: Sequence[Call]) -> str:
        pragma = "#pragma OPENCL EXTENSION cl_khr_fp16 : enable" if self._config(f16) else ""
        return "\n".join([pragma, *(_kernel(f"call{number}", call) for number, call in enumerate(calls))])

    def compile(self, calls: Sequence[Call]) -> list[Launch]:
        program = self._driver.build_source(self.source(calls), self.options)
        threads = min(64, self.device.capabilities.max_group_size)
        launches = []
        for number, call in enumerate(calls):
            header = Header(f"call{number}", len(call.operands + call.results), "", threads, 0)
            launches.append(Launch(self.device.function(program, header), header, threads * call.width))
        return launches


def describe(device: OpenClDevice) -> Builtins:
    return OpenClBuiltins(device)
