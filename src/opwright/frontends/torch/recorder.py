"""A short way to ATen for a graph that needs no gradient and changes no input.

AOTAutograd runs a graph twice under several tracers, which takes longer than all the rest of a first call. This runs
it once on fake tensors, below autograd, where operators such as `linear` and attention also arrive whole. For anything
unusual it gives up, and AOTAutograd does the work.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Graph, GraphModule, Node, Proxy
from torch.fx.node import map_aggregate
from torch.fx.proxy import GraphAppendingTracer
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from opwright.frontends.torch.aten.table import find
from opwright.frontends.torch.decompositions import decompositions

aten = torch.ops.aten
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_ENTER, _EXIT = torch.amp._enter_autocast, torch.amp._exit_autocast
#: The calls without a value that Dynamo's graph may hold. Others may have effects that only AOTAutograd knows.
_STATEMENTS = {"setitem", "_enter_autocast", "_exit_autocast", "_set_grad_enabled", "_log_api_usage_once", "_check"}
_STATEMENTS |= {"_assert_async", "_assert_tensor_metadata", "lazy_load_decompositions"}
_CHANGE_METADATA = {"requires_grad_", "as_strided_", "resize_", "set_", "squeeze_", "t_", "transpose_", "unsqueeze_"}
#: The functions of sizes that `_Arithmetic` can record, by their names in SymPy.
_RECORDED = {"Add", "Mul", "Pow", "FloorDiv", "CleanDiv", "Mod", "PythonMod", "Min", "Max", "PowByNatural"}
_RECORDED |= {"ToFloat", "IntTrueDiv", "FloatTrueDiv", "FloatPow", "OpaqueUnaryFn_sqrt"}


def record(module: GraphModule, inputs: Sequence[Any]) -> Graph | None:
    """The functional ATen graph, whose constants become attributes of `module`. None if it gives up."""
    fakes = [node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder")]
    mode = next((x.fake_mode for x in fakes if isinstance(x, FakeTensor)), None)
    if mode is None or not _is_plain(module, inputs):
        return None
    recorder = _Recorder(module, fakes)
    grad_mode = torch.is_grad_enabled()
    with torch.set_grad_enabled(grad_mode), mode, torch._C._AutoDispatchBelowAutograd():
        with (
            torch._dispatch.python.enable_python_dispatcher(),
            mode.shape_env.ignore_fresh_unbacked_symbols(),
            recorder,
        ):
            results = module.forward(*fakes)
        if torch.is_grad_enabled() != grad_mode:
            return None
    recorder.graph.output(recorder.arguments(tuple(results)))
    return None if recorder.gave_up else recorder.graph


def _is_plain(module: GraphModule, inputs: Sequence[Any]) -> bool:
    calls = [node for node in module.graph.nodes if node.op not in ("placeholder", "output")]
    targets = [node.target for node in calls]
    return (
        all(type(x) in (torch.Tensor, torch.nn.Parameter, torch.SymInt, int) for x in inputs)
        and targets.count(_ENTER) == targets.count(_EXIT)
        and all(map(_is_plain_call, calls))
    )


def _is_plain_call(node: Node) -> bool:
    if node.op not in ("call_function", "call_method") or isinstance(node.target, torch._ops.HigherOrderOperator):
        return False
    name: str = getattr(node.target, "__name__", node.target)
    value = node.meta.get("example_value")
    if value is None or "unbacked_bindings" in node.meta:
        return name.partition(".")[0] in _STATEMENTS
    if not isinstance(value, torch.Tensor):
        return name != "item"
    wrapped = type(value) is not FakeTensor or torch._C._functorch.is_functorch_wrapped_tensor(value)
    return (
        not wrapped and value.grad_fn is None and name not in _CHANGE_METADATA and not node.kwargs.get("requires_grad")
    )


@cache
def _functional(operator: Any) -> Any:
    """The operator that returns what this one writes to its first argument, if there is one."""
    name = operator.overloadpacket.__name__
    twin = getattr(getattr(aten, name[:-1], None), operator._overloadname, None) if name.endswith("_") else None
    if twin is None or operator.namespace != "aten" or torch.Tag.inplace_view in operator.tags:
        return None
    names = [[argument.name for argument in each._schema.arguments] for each in (operator, twin)]
    return twin if names[0] == names[1] else None


def _batch_norm(
    x: Any, weight: Any, bias: Any, mean: Any, var: Any, training: bool, momentum: float, eps: float
) -> Any:
    """PyTorch's own way to these passes through operators that write to their inputs without saying so."""
    if training:
        return aten._native_batch_norm_legit.no_stats(x, weight, bias, True, momentum, eps)[0]
    return aten._native_batch_norm_legit_no_training(x, weight, bias, mean, var, momentum, eps)[0]


def _memory(x: torch.Tensor) -> int:
    return int(x.untyped_storage()._cdata)


def _placement(x: torch.Tensor) -> str:
    """As text, which adds no guard."""
    return str((x.stride(), x.storage_offset()))


class _Arithmetic(PythonReferenceAnalysis):  # type: ignore[misc]
    int_truediv = staticmethod(PythonReferenceAnalysis.truediv)


def _can_record(expression: Any) -> bool:
    return bool(
        expression.is_Atom or (type(expression).__name__ in _RECORDED and all(map(_can_record, expression.args)))
    )


class _Recorder(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, module: GraphModule, fakes: Sequence[Any]) -> None:
        super().__init__()
        self.graph = Graph()
        #: It runs on to the end even so, since the graph may have a context to leave.
        self.gave_up = False
        self._module = module
        #: By each tensor's `id`: itself, its node, and how often its memory had been written when that was made.
        self._known: dict[int, tuple[torch.Tensor, Node, int]] = {}
        self._writes: dict[int, int] = {}
        self._input_memory = {_memory(x) for x in fakes if isinstance(x, torch.Tensor)}
        self._symbols: dict[Any, Proxy] = {}
        self._tracer = GraphAppendingTracer(self.graph)
        for at, x in enumerate(fakes):
            self._bind(x, self.graph.placeholder(f"input{at}"))

    def __torch_dispatch__(self, operator: Any, _: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.gave_up or operator.namespace == "prim":
            return self._unrecorded(operator, args, kwargs)
        if find(operator) or find(operator, is_complex=True) or operator is aten._assert_async.msg:
            result = operator(*args, **kwargs)
            self._bind(result, self.graph.call_function(operator, self.arguments(args), self.arguments(kwargs)))
            return result
        with self:
            result = self._in_parts(operator, args, kwargs)
        if result is NotImplemented:
            result = self._unrecorded(operator, args, kwargs)
            self.gave_up |= not operator.__name__.startswith(("sym_", "is_"))
        return result

    def _unrecorded(self, operator: Any, args: Any, kwargs: Any) -> Any:
        if operator is aten.batch_norm.default and args[3] is not None:
            return torch.empty_like(args[0])
        return operator(*args, **kwargs)

    def _in_parts(self, operator: Any, args: Any, kwargs: Any) -> Any:
        if operator is aten.batch_norm.default:
            return NotImplemented if args[5] and args[3] is not None else _batch_norm(*args[:8])
        if operator._schema.is_mutable and isinstance(args[0], torch.Tensor) and (twin := _functional(operator)):
            return self._write(args[0], twin(*args, **kwargs))
        if not operator._schema.is_mutable and operator in decompositions():
            return decompositions()[operator](*args, **kwargs)
        return operator.decompose(*args, **kwargs)

    def _write(self, target: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        """From now on `target` stands for `value`. To read another view of its memory is to give up."""
        if target.dtype != value.dtype or _placement(target) != _placement(value):
            value = aten.copy(target, value)
        self.gave_up |= _memory(target) in self._input_memory or _placement(target) != _placement(value)
        if not self.gave_up:
            self._writes[_memory(target)] = count = self._writes.get(_memory(target), 0) + 1
            self._known[id(target)] = (target, self._node(value), count)
        return target

    def _bind(self, value: Any, node: Node) -> None:
        node.meta["val"] = value
        if isinstance(value, torch.Tensor):
            self._known[id(value)] = (value, node, self._writes.get(_memory(value), 0))
        elif isinstance(value, torch.SymInt):
            self._symbols[value.node.expr] = Proxy(node, self._tracer)
        elif isinstance(value, tuple | list):
            for at, item in enumerate(value):
                self._bind(item, Proxy(node, self._tracer)[at].node)

    def arguments(self, nest: Any) -> Any:
        return map_aggregate(nest, lambda x: self._node(x) if isinstance(x, (torch.Tensor, *_SYMBOLIC)) else x)

    def _node(self, x: Any) -> Any:
        if isinstance(x, _SYMBOLIC):
            return self._computed(x)
        if id(x) not in self._known:
            self._constant(x)
        _, node, writes = self._known[id(x)]
        self.gave_up |= writes != self._writes.get(_memory(x), 0)
        return node

    def _constant(self, x: torch.Tensor) -> None:
        """What `torch.tensor` made."""
        self.gave_up |= isinstance(x, FakeTensor)
        name = f"_constant{len(self._known)}"
        self._module.__dict__[name] = x
        self._bind(x, self.graph.create_node("get_attr", name))

    def _computed(self, number: Any) -> Any:
        expression = number.node.expr
        if expression not in self._symbols:
            if not (expression.free_symbols <= self._symbols.keys() and _can_record(expression)):
                self.gave_up = True
                return 0
            last = next(iter(reversed(self.graph.nodes)))
            self._symbols[expression] = sympy_interp(_Arithmetic, self._symbols, expression)
            while (last := last.next).op != "root":
                last.meta["val"] = number  # only its kind is read
        found = self._symbols[expression]
        return found.node if isinstance(found, Proxy) else found
