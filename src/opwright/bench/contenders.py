"""Sets a workload up in opwright and in each peer that is installed, on the same hardware and thread count."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from itertools import starmap
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import opwright as ow
from opwright.backends.device import Device
from opwright.bench import ggml
from opwright.bench.pool import Pooled, on_host
from opwright.bench.results import OURS, PEERS, Settings
from opwright.bench.timing import Clock, on_gpu, wall_clock
from opwright.bench.verify import decoded
from opwright.bench.workloads import Array, Workload
from opwright.check.on_host import BFloat16, Blocks
from opwright.check.peers.common import require_fit
from opwright.quant.formats import FORMATS
from opwright.system import libraries
from opwright.tensors.dtypes import plain_dtype
from opwright.tensors.mirror import read

Inputs = Sequence[tuple[Any, ...]]
#: ONNX operators that are newer than opset 18, which older releases of ONNX Runtime are given.
_OPSET_23 = {"Attention", "Gelu", "RMSNormalization"}


def _on_host(item: Any) -> Array:
    if isinstance(item, Blocks):
        return decoded(item).astype(np.float32)
    if not isinstance(item, ow.Tensor):
        return np.asarray(item)
    return np.asarray(ow.dequantize(item)) if str(item.dtype) in FORMATS else _downloaded(item)


def _downloaded(x: ow.Tensor) -> Array:
    """Reads all the memory that a view spans, since packing its elements on the device would compile a kernel."""
    dtype = plain_dtype(x.dtype)
    strides = [stride * dtype.itemsize for stride in x._layout.strides]
    if x._region is None or x.size == 0 or min(strides, default=0) < 0:
        return x.numpy()
    memory = read(x.device, x._region, x._layout.span()[1])
    kind = BFloat16 if dtype == "bfloat16" else np.ndarray
    return kind(x.shape, dtype.storage, memory, strides=strides)


def _uploaded(device: Device, array: Array) -> ow.Tensor:
    if isinstance(array, BFloat16):
        return ow.from_blocks(np.asarray(array).view(np.uint8), "bfloat16", array.shape, device)
    return ow.tensor(array, device=device)


class Contender(NamedTuple):
    #: One for each set of inputs. Each returns its result.
    calls: Sequence[Callable[[], Any]]
    clock: Clock = wall_clock
    to_host: Callable[[Any], Array] = _on_host


class Absent(Exception):
    """A peer is installed, but cannot run this on this device."""


def lineup(workload: Workload, device: Device, settings: Settings) -> dict[str, Callable[[Inputs], Contender]]:
    """For each contender, what sets it up."""
    found: dict[str, Callable[[Inputs], Contender]] = {}
    threads = settings.threads or 1
    wanted = (settings.only or PEERS) if settings.peers else ()
    if "torch" in wanted and find_spec("torch") and _torch_has(workload):
        found["torch"] = partial(_torch, workload, device, threads, False)
        for name, way in workload.torch_ways.items():
            found[f"torch, {name}"] = partial(_torch, replace(workload, torch=way), device, threads, False)
        # Compiled, a matmul calls the same library.
        if settings.torch_compile and workload.torch and workload.bytes_moved and not workload.flops:
            found["torch.compile"] = partial(_torch, workload, device, threads, True)
    if wanted and not on_gpu(device):
        _keep_freed_memory()
        if "onnxruntime" in wanted and workload.onnx and find_spec("onnxruntime"):
            found["onnxruntime"] = partial(_onnxruntime, workload, threads)
        if "ggml" in wanted and settings.libggml and ggml.has(workload):
            found["ggml"] = partial(_ggml, workload, settings.libggml, threads)
        if "numpy" in wanted and workload.numpy:
            found["numpy"] = partial(_numpy, workload, threads)
    return {OURS: partial(_opwright, workload, device), **found}


def numpy_threads_are_set() -> bool:
    return find_spec("threadpoolctl") is not None


@cache
def _keep_freed_memory() -> None:
    """PyTorch and NumPy allocate each result, and glibc would make them fault its pages in again on every call."""
    libraries.keep_freed_memory()


def _opwright(workload: Workload, device: Device, sets: Inputs) -> Contender:
    def placed(number: int, x: Any) -> Any:
        if isinstance(x, Pooled):
            return x.in_opwright(device, partial(_uploaded, device))
        tensor = ow.from_blocks(x.stored, x.dtype, x.shape, device) if isinstance(x, Blocks) else _uploaded(device, x)
        return ow.State(tensor) if number in workload.states else tensor

    function = getattr(ow, workload.operator)
    if not sets[0]:
        function = partial(function, device=device)
    return Contender([_bound(workload, function, starmap(placed, enumerate(inputs))) for inputs in sets], device.time)


def _bound(workload: Workload, function: Callable[..., Any], inputs: Iterable[Any]) -> Callable[[], Any]:
    """The call with its arguments bound, so that no setup is timed."""
    bound: Callable[[], Any] = workload.call(partial(partial, function), *inputs)
    return bound


def _ggml(workload: Workload, path: Path, threads: int, sets: Inputs) -> Contender:
    library = ggml.library_at(path)
    library.set_threads(threads)
    try:
        return Contender([ggml.built(library, workload, inputs) for inputs in sets])
    except NotImplementedError as error:
        raise Absent(str(error)) from None


def _torch_has(workload: Workload) -> bool:
    return workload.operator in _torch_adapters() if workload.from_case else workload.torch is not None


def _torch_adapters() -> dict[str, Callable[..., Any]]:
    from opwright.check.peers.pytorch import FUNCTIONS

    return FUNCTIONS


def _torch_call(workload: Workload, place: str, inputs: Sequence[Any]) -> Callable[[], Any]:
    adapter = _torch_adapters()[workload.operator]
    try:
        workload.call(partial(require_fit, adapter), *inputs)
        _bound(workload, adapter if inputs else partial(adapter, device=place), [x.clone() for x in inputs])()
    except (NotImplementedError, RuntimeError) as error:
        raise Absent(str(error).partition("\n")[0]) from None
    return _bound(workload, adapter if inputs else partial(adapter, device=place), inputs)


def _torch(workload: Workload, device: Device, threads: int, compiled: bool, sets: Inputs) -> Contender:
    if any(isinstance(x, Blocks) for x in sets[0]):
        raise Absent("it has no block formats")
    torch = import_module("torch")
    torch.set_num_threads(threads)
    place = _torch_device(torch, device)
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False  # matmuls have it off already
    upload = partial(_to_torch, torch, place)
    placed = ([x.in_torch(place, upload) if isinstance(x, Pooled) else upload(x) for x in inputs] for inputs in sets)
    if formula := workload.torch:
        if compiled:
            torch.compiler.reset()  # after a few shapes it would fall back to eager
            formula = torch.compile(formula, dynamic=False, fullgraph=True)
        calls: list[Callable[[], Any]] = [partial(formula, torch, *tensors) for tensors in placed]
    else:
        calls = [_torch_call(workload, place, tensors) for tensors in placed]
    clock = wall_clock if place == "cpu" else partial(_cuda_clock, torch, place)
    return Contender(calls, clock, partial(_from_torch, torch))


def _to_torch(torch: Any, place: str, array: Array) -> Any:
    """Always a copy, for the alignment that PyTorch's own tensors have."""
    tensor = torch.from_numpy(array)
    return (tensor.view(torch.bfloat16) if isinstance(array, BFloat16) else tensor).to(place, copy=True)


def _from_torch(torch: Any, tensor: Any) -> Array:
    tensor = tensor.cpu()
    array: Array = (
        tensor.view(torch.uint16).numpy().view(BFloat16) if tensor.dtype == torch.bfloat16 else tensor.numpy()
    )
    return array


def _torch_device(torch: Any, device: Device) -> str:
    if not on_gpu(device):
        return "cpu"
    count = torch.cuda.device_count()
    same = [f"cuda:{index}" for index in range(count) if torch.cuda.get_device_name(index) == device.description]
    if not same:
        raise Absent(f"it does not see {device.description}")
    return device.name if device.name in same else same[0]


def _cuda_clock(torch: Any, place: str, work: Callable[[], object]) -> float:
    with torch.cuda.device(place):
        start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        work()
        stop.record()
        stop.synchronize()
    return float(start.elapsed_time(stop)) / 1000


def _numpy(workload: Workload, threads: int, sets: Inputs) -> Contender:
    function = workload.numpy
    assert function
    if numpy_threads_are_set():
        import_module("threadpoolctl").threadpool_limits(threads, user_api="blas")
    if not workload.splits:
        return Contender([partial(function, *inputs) for inputs in sets])
    pool = ThreadPoolExecutor(threads)

    def shared_out(out: Array, shares: Sequence[tuple[Array, ...]]) -> Array:
        list(pool.map(lambda share: function(*share[1:], out=share[0]), shares))
        return out

    calls = []
    for inputs in sets:
        out = np.empty_like(inputs[0])
        calls.append(partial(shared_out, out, list(zip(*(np.array_split(each, threads) for each in (out, *inputs))))))
    return Contender(calls)


def _onnxruntime(workload: Workload, threads: int, sets: Inputs) -> Contender:
    if not find_spec("onnx"):
        raise Absent("its graphs need the package onnx")
    runtime = import_module("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # what it cannot run is noted in the row
    sets = [tuple(np.ascontiguousarray(on_host(x)) for x in inputs) for inputs in sets]  # it has no strided tensors
    try:
        session = runtime.InferenceSession(_onnx_model(workload, sets[0]), options, providers=["CPUExecutionProvider"])
    except Exception as error:
        if _OPSET_23.isdisjoint(node.kind for node in workload.onnx):
            raise
        raise Absent(str(error).partition("\n")[0]) from None

    def bound(inputs: tuple[Array, ...]) -> Callable[[], Array]:
        """Its fastest way: no input is copied and no result allocated."""
        feed = {f"x{number}": array for number, array in enumerate(inputs) if number not in workload.constants}
        binding = session.io_binding()
        out: Array = np.full_like(session.run(None, feed)[0], np.nan)
        for name, array in feed.items():
            binding.bind_cpu_input(name, array)
        binding.bind_output(session.get_outputs()[0].name, "cpu", 0, out.dtype, out.shape, out.ctypes.data)

        def call() -> Array:
            session.run_with_iobinding(binding)
            return out

        return call

    return Contender([bound(inputs) for inputs in sets])


def _onnx_model(workload: Workload, inputs: tuple[Array, ...]) -> bytes:
    onnx = import_module("onnx")
    helper = onnx.helper
    nodes = []
    constants: list[Any] = []

    def named(operand: str | Array | Callable[[], Array]) -> str:
        if isinstance(operand, str):
            return operand
        constants.append(
            onnx.numpy_helper.from_array(operand() if callable(operand) else operand, f"c{len(constants)}")
        )
        return str(constants[-1].name)

    def value(name: str, dtype: Any, shape: tuple[int, ...] | None) -> Any:
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)

    for number, (kind, operands, attributes) in enumerate(workload.onnx):
        nodes.append(helper.make_node(kind, list(map(named, operands)), [f"y{number}"], **(attributes or {})))
    given = []
    for number, array in enumerate(inputs):
        if number in workload.constants:
            constants.append(onnx.numpy_helper.from_array(array, f"x{number}"))
        else:
            given.append(value(f"x{number}", array.dtype, array.shape))
    graph = helper.make_graph(nodes, "bench", given, [value(nodes[-1].output[0], workload.dtype, None)], constants)
    opset = 18 if _OPSET_23.isdisjoint(node.kind for node in workload.onnx) else 23
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)
    return bytes(model.SerializeToString())
