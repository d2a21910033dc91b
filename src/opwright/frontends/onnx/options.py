"""ONNX Runtime's options, and which device each of its execution providers stands for."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from enum import IntEnum
from typing import Any

import opwright as ow
from opwright.errors import ArgumentError, ArgumentTypeError, DeviceError, FallbackWarning, warn

_SUFFIX = "ExecutionProvider"
_PROVIDERS = {"cuda": "CUDA", "vulkan": "Vulkan", "sycl": "SYCL", "opencl": "OpenCL", "cpu": "CPU"}
_BACKENDS = {name: backend for backend, name in _PROVIDERS.items()} | {"Tensorrt": "cuda", "NvTensorRTRTX": "cuda"}
#: Each of these stands for the fastest GPU, whoever made it.
_ANY_GPU = ("CoreML", "Dml", "MIGraphX", "OpenVINO", "ROCM", "WebGpu")


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class SessionOptions:
    """It takes any of ONNX Runtime's settings. Two have an effect: see docs/onnx.md."""

    def __init__(self) -> None:
        self.intra_op_num_threads = 0
        self.inter_op_num_threads = 0
        self.graph_optimization_level = GraphOptimizationLevel.ORT_ENABLE_ALL
        self.execution_mode = ExecutionMode.ORT_SEQUENTIAL
        self.enable_cpu_mem_arena = True
        self.enable_mem_pattern = True
        self.enable_profiling = False
        self.log_severity_level = -1
        self._entries: dict[str, str] = {}

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        if key not in self._entries:
            raise ArgumentError(f"the session's options have no entry {key!r}")
        return self._entries[key]

    def add_free_dimension_override_by_name(self, name: str, extent: int) -> None:
        """No effect: a plan is made for the sizes that a run has."""


class RunOptions:
    """It takes any of ONNX Runtime's settings, and none has an effect."""

    def add_run_config_entry(self, key: str, value: str) -> None:
        pass


def set_default_logger_severity(level: int) -> None:
    """No effect: opwright keeps no log."""


def get_available_providers() -> list[str]:
    """Those of the GPUs here, the fastest first, and then the CPU's."""
    backends = {device.backend for device in ow.devices() if device.kind == "gpu"}
    return [name + _SUFFIX for backend, name in _PROVIDERS.items() if backend in backends or backend == "cpu"]


def get_device() -> str:
    """ "GPU" if the default device is one, else "CPU"."""
    return "GPU" if ow.device(None).kind == "gpu" else "CPU"


def providers_of(device: ow.Device) -> list[str]:
    return [_PROVIDERS[backend] + _SUFFIX for backend in dict.fromkeys([device.backend, "cpu"])]


def chosen_device(providers: Sequence[Any] | None, options: Sequence[Mapping[str, Any]] | None) -> ow.Device:
    """That of the first provider that has one here. Passing over any gives a warning."""
    if not providers:
        return ow.device(None)
    if isinstance(providers, str) or not isinstance(providers, Sequence):
        raise ArgumentTypeError(f"providers must be a list of names, not {providers!r}")
    if options and len(options) != len(providers):
        raise ArgumentError(f"provider_options has {len(options)} items, and providers has {len(providers)}")
    missing = []
    device = None
    for provider, settings in zip(providers, options or [{}] * len(providers)):
        match provider:
            case str(name):
                device = _device_of(name, settings)
            case (str(name), Mapping() as own):
                device = _device_of(name, own)
            case _:
                raise ArgumentTypeError(f"a provider must be a name, or a name and its options, not {provider!r}")
        if device:
            break
        missing.append(name)
    device = device or ow.device("cpu")
    if missing:
        warn(f"no device here is for {' or '.join(missing)}, so the model runs on {device}", FallbackWarning)
    return device


def _device_of(provider: str, settings: Mapping[str, Any]) -> ow.Device | None:
    name = provider.removesuffix(_SUFFIX)
    if name in _ANY_GPU:
        return next((device for device in (ow.device(None), *ow.devices()) if device.kind == "gpu"), None)
    if name in _BACKENDS:
        number = f":{settings['device_id']}" if "device_id" in settings and name != "CPU" else ""
        with suppress(DeviceError):
            return ow.device(_BACKENDS[name] + number)
    return None
