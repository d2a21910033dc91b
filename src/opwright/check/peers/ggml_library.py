"""Builds graphs and runs them on ggml's CPU back end, through its C interface."""

import ctypes
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from ctypes import c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from itertools import takewhile
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from opwright.check.on_host import BFloat16, Blocks
from opwright.check.peers.common import needs
from opwright.errors import ArgumentError, require
from opwright.ops.definition import Array
from opwright.quant.formats import FORMATS
from opwright.system.libraries import SUFFIX

Node = c_void_p
SINGLE = ("float32",)
HALF_TOO = (*SINGLE, "float16")
FLOATS = (*HALF_TOO, "bfloat16")
WEIGHTS = (*FLOATS, *FORMATS)

_PLAIN_TYPES = {"float32": 0, "float16": 1, "int32": 26, "int64": 27, "bfloat16": 30}
_CPU_DEVICE = 0
_WARNING_LEVELS = (3, 4)
#: Address space for a context. Only the pages that it uses are touched.
_CONTEXT_BYTES = 1 << 30
#: Room for a few tensors' descriptions, or for a thread pool's options.
_SMALL_BYTES = 1 << 14


class _Parameters(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool))


@ctypes.CFUNCTYPE(None, c_int, c_char_p, c_void_p)  # type: ignore[untyped-decorator]
def _log(level: int, text: bytes, _: object) -> None:
    """Drops ggml's log, which by default has a line for each tensor that it repacks."""
    if level in _WARNING_LEVELS:
        sys.stderr.write(text.decode(errors="replace"))


def dtype_of(array: Array | Blocks) -> str:
    needs(isinstance(array, np.ndarray | Blocks), "it takes tensors alone")
    if isinstance(array, Blocks):
        return array.dtype
    return "bfloat16" if isinstance(array, BFloat16) else array.dtype.name


def type_number(dtype: str) -> int:
    if dtype in FORMATS:
        from gguf import GGMLQuantizationType

        return int(GGMLQuantizationType[dtype.upper()])
    needs(dtype in _PLAIN_TYPES, f"it has no {dtype}")
    return _PLAIN_TYPES[dtype]


def four_axes(shape: Sequence[int]) -> tuple[int, ...]:
    return (prod(shape[:-3]), *(1, 1, 1, *shape)[-3:])


def extents(shape: Sequence[int]) -> list[c_int64]:
    """A shape as ggml takes it: four extents, with the innermost first."""
    return [c_int64(extent) for extent in four_axes(shape)[::-1]]


class Library:
    def __init__(self, path: Path) -> None:
        """`path` is libggml or libggml-cpu, or their folder."""
        found = [*sorted(path.glob("libggml.*")), *path.glob(f"ggml{SUFFIX}"), path / f"libggml{SUFFIX}"]
        file = found[0] if path.is_dir() else path
        require(file.is_file(), f"--against: there is no file {str(file)!r}")
        self.path = file.absolute()
        #: The rows of ggml's operator table that have been computed.
        self.rows: set[str] = set()
        self._pools: dict[int, c_void_p] = {}
        try:
            self._library = ctypes.CDLL(str(self.path))
            self.call("log_set", _log, None, returns=None)
            self.backend = self._cpu_backend()
            self.device = self.call("backend_get_device", self.backend)
            self.set_threads(1)
        except (OSError, NotImplementedError) as error:
            raise ArgumentError(f"--against: {str(file)!r} is not a usable libggml: {error}") from None

    def _cpu_backend(self) -> Any:
        if self.has("backend_cpu_init"):
            return self.call("backend_cpu_init")
        for folder in (self.path.parent, self.path.parent.parent / "bin"):  # a build may load its back ends late
            if not self.call("backend_dev_by_type", _CPU_DEVICE):
                self.call("backend_load_all_from_path", bytes(folder), returns=None)
        device = self.call("backend_dev_by_type", _CPU_DEVICE)
        needs(device, "it has no CPU back end")
        return self.call("backend_dev_init", device, None)

    def _extension(self, name: str, returns: Any, *takes: Any) -> Any:
        registry = self.call("backend_dev_backend_reg", self.device)
        address = self.call("backend_reg_get_proc_address", registry, f"ggml_{name}".encode())
        needs(address, f"it has no ggml_{name}")
        return ctypes.CFUNCTYPE(returns, *takes)(address.value)

    def set_threads(self, count: int) -> None:
        """Use a persistent thread pool, as llama.cpp does. Otherwise some builds start threads for each graph."""
        if count not in self._pools:
            options = ctypes.create_string_buffer(_SMALL_BYTES)
            self.call("threadpool_params_init", options, count, returns=None)
            self._pools[count] = self._extension("threadpool_new", c_void_p, c_void_p)(options)
        self._extension("backend_cpu_set_threadpool", None, c_void_p, c_void_p)(self.backend, self._pools[count])
        self._extension("backend_set_n_threads", None, c_void_p, c_int)(self.backend, count)

    def weight_buffer_types(self) -> Iterator[c_void_p]:
        """The buffer types in which ggml repacks weights for its fastest matmuls."""
        types = self._extension("backend_dev_get_extra_bufts", ctypes.POINTER(c_void_p), c_void_p)(self.device)
        return map(c_void_p, takewhile(bool, types or ()))

    @property
    def version(self) -> str:
        return f"ggml {self.call('version', returns=c_char_p).decode()}" if self.has("version") else "ggml"

    @property
    def recent(self) -> bool:
        """Whether it is version 1 or later. A few operators took other arguments before."""
        return self.has("version") and not self.version.startswith("ggml 0.")

    def has(self, name: str) -> bool:
        return hasattr(self._library, f"ggml_{name}")

    def decodes(self, dtype: str) -> bool:
        return hasattr(self._library, f"dequantize_row_{dtype.replace('_k', '_K')}")

    def call(self, name: str, *args: Any, returns: Any = c_void_p) -> Any:
        """A Python float is passed as a C float, and a Python int as a C int."""
        needs(self.has(name), f"it has no ggml_{name}")
        function = getattr(self._library, f"ggml_{name}")
        function.restype = returns
        result = function(*(c_float(x) if isinstance(x, float) else x for x in args))
        return c_void_p(result) if returns is c_void_p else result

    @contextmanager
    def graph(self) -> Iterator["Graph"]:
        with ExitStack() as owner:
            yield Graph(self, owner)


class Graph:
    """ggml aborts on what it does not support, so an adapter must rule that out first."""

    def __init__(self, library: Library, owner: ExitStack) -> None:
        self.library = library
        self._owner = owner
        self._context = self._new_context(_CONTEXT_BYTES, False)
        self._graphs: list[c_void_p] = []
        self._rows: set[str] = set()

    def _new_context(self, size: int, no_alloc: bool) -> Any:
        context = self.library.call("init", _Parameters(size, None, no_alloc))
        self._owner.callback(self.library.call, "free", context, returns=None)
        return context

    def _supports(self, node: Node) -> bool:
        return bool(self.library.call("backend_supports_op", self.library.backend, node, returns=c_bool))

    def node(self, name: str, *args: Any, row: str = "") -> Node:
        """`row` is for the rows of the table that ggml composes of other nodes."""
        node: Node = self.library.call(name, self._context, *args)
        needs(self._supports(node), f"no such {name}")
        self._rows.add(row or self.library.call("op_desc", node, returns=c_char_p).decode())
        return node

    def blank(self, shape: Sequence[int], dtype: str = "float32", context: c_void_p | None = None) -> Node:
        """An unwritten tensor. Axes before the last four are merged."""
        needs(all(shape), "the adapter passes no empty tensor")
        needs(dtype not in FORMATS or self.library.decodes(dtype), f"it has no {dtype}")
        number = type_number(dtype)
        tensor: Node = self.library.call("new_tensor_4d", context or self._context, number, *extents(shape))
        return tensor

    def input(self, array: Array | Blocks, dtypes: Sequence[str] = SINGLE, shape: Sequence[int] | None = None) -> Node:
        stored = _stored(array, dtypes)
        tensor = self.blank(array.shape if shape is None else shape, dtype_of(array))
        ctypes.memmove(self.library.call("get_data", tensor), stored.ctypes.data, stored.nbytes)
        return tensor

    def numbers(self, numbers: Any, dtype: str = "float32") -> Node:
        return self.input(np.array(numbers, dtype, order="C"), [dtype])

    def with_weights(self, weights: Array | Blocks, use: Callable[[Node], Node]) -> Node:
        """`use(weights)`, with the weights repacked where llama.cpp would repack them at load."""
        call = self.library.call
        stored = _stored(weights, WEIGHTS)
        for kind in self.library.weight_buffer_types():
            context = self._new_context(_SMALL_BYTES, True)
            tensor = self.blank(weights.shape, dtype_of(weights), context)
            buffer = call("backend_alloc_ctx_tensors_from_buft", context, kind)
            self._owner.callback(call, "backend_buffer_free", buffer, returns=None)
            try:
                node = use(tensor)
            except NotImplementedError:
                continue
            call("backend_tensor_set", tensor, c_void_p(stored.ctypes.data), c_size_t(0), c_size_t(stored.nbytes))
            return node
        return use(self.input(weights, WEIGHTS))

    def output(self, node: Node, shape: Sequence[int], dtype: str = "float32") -> Any:
        """Compute a node, and copy its elements out."""
        graph = self.library.call("new_graph", self._context)
        self.library.call("build_forward_expand", graph, node, returns=None)
        self._compute(graph)
        self._graphs.append(graph)
        self.library.rows |= self._rows
        return self.read(node, shape, dtype)

    def read(self, node: Node, shape: Sequence[int], dtype: str = "float32") -> Any:
        if form := FORMATS.get(dtype):
            result = np.empty((*shape[:-1], shape[-1] // form.block * form.bytes), np.uint8)
        else:
            result = np.empty(shape, "uint16" if dtype == "bfloat16" else dtype)
        if self.library.call("nbytes", node, returns=c_size_t) != result.nbytes:
            raise ValueError(f"its result does not have the size of {dtype}{list(shape)}")
        ctypes.memmove(result.ctypes.data, self.library.call("get_data", node), result.nbytes)
        return Blocks(result, dtype, tuple(shape)) if form else result.view(BFloat16) if dtype == "bfloat16" else result

    def replay(self) -> None:
        """Compute every output again, and do nothing else."""
        for graph in self._graphs:
            self._compute(graph)

    def _compute(self, graph: c_void_p) -> None:
        if status := self.library.call("backend_graph_compute", self.library.backend, graph, returns=c_int):
            raise ValueError(f"its graph ended with status {status}")


def _stored(array: Array | Blocks, dtypes: Sequence[str]) -> Array:
    needs(dtype_of(array) in dtypes, f"it takes no {dtype_of(array)} here")
    stored = array.stored if isinstance(array, Blocks) else array
    needs(stored.flags.c_contiguous and stored.size, "the adapter passes no view, and no empty tensor")
    return stored
