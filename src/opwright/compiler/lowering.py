"""Hands each fused kernel to its template, with its operands as sources."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

from opwright import ir
from opwright.compiler import constants, traffic
from opwright.compiler.fusion import Fused, fuse
from opwright.compiler.trace import Node, identity, signature
from opwright.errors import KernelError
from opwright.ir import Capabilities
from opwright.kernels.attention.dispatch import plan_attention
from opwright.kernels.attention.paging import paged
from opwright.kernels.attention.problem import Attention
from opwright.kernels.core import sources
from opwright.kernels.core.launch import Launch, Planner, Ref, Scratch
from opwright.kernels.core.map import plan_copy, plan_each
from opwright.kernels.core.merge import MOST_MERGED, can_merge, merge
from opwright.kernels.core.sources import Elementwise, Epilogue, Indexed, Quantized, Result, Rowwise, Source, Stored
from opwright.kernels.core.views import Shape, contiguous_strides
from opwright.kernels.matmul.dispatch import plan_matmuls
from opwright.kernels.matmul.experts_dispatch import plan_combined_experts, plan_expert_matmuls
from opwright.kernels.reduce.rows import plan_rows
from opwright.quant.formats import Format
from opwright.tensors.layout import packing_of
from opwright.tensors.storage import Storage
from opwright.tensors.tensor import Tensor


class _Planned(NamedTuple):
    launch: Launch
    #: The launch that it was copied from, with other buffers.
    pattern: Launch
    kernel: Fused
    #: Its index among the kernel's launches.
    number: int


class Lowered(NamedTuple):
    kernels: list[Fused]
    #: What computes the folded constants, once.
    folding: list[Launch]
    #: What each call runs.
    launches: list[Launch]


class _TooManyArguments(Exception):
    """These kernels need more arguments than the device takes."""

    def __init__(self, kernels: list[Fused]) -> None:
        self.kernels = kernels


def fuse_and_lower(nodes: Sequence[Node], outputs: set[Node], capabilities: Capabilities, fold: bool) -> Lowered:
    """Only planning tells how many arguments a kernel has. One with too many is cut in two, until all fit."""
    stored: set[Node] = set()
    if fold:
        nodes, stored = constants.constants_first(nodes, outputs)
    for number, node in enumerate(nodes):
        node.number = number
    while True:
        kernels = fuse(nodes, outputs, stored)
        try:
            planned = _planned(kernels, capabilities)
            break
        except _TooManyArguments as error:
            cuts = {node for kernel in error.kernels for node in kernel.cut()}
            if cuts <= stored:
                name = error.kernels[0].roots[0].operator
                limit = capabilities.max_arguments
                raise KernelError(
                    f"{name}: its operands need more than the device's {limit} kernel arguments"
                ) from None
            stored |= cuts
    once = constants.hoisted([each.launch for each in planned], outputs) if fold else set()
    folding = [each.launch for each in planned if each.launch in once]
    return Lowered(kernels, folding, _merged([each for each in planned if each.launch not in once], capabilities))


def launches_of(kernel: Fused, capabilities: Capabilities) -> list[Launch]:
    planner = Planner(capabilities, fast=kernel.roots[0].options.fast)
    _Lowering(kernel, planner).plan()
    for launch in planner.launches:
        if launch.arguments.passed > capabilities.max_arguments and not kernel.inlined:  # it cannot be cut
            launch.arguments.compile_sizes_in()
    traffic.discount(kernel, planner.launches)
    return planner.launches


def _planned(kernels: Sequence[Fused], capabilities: Capabilities) -> list[_Planned]:
    """A launch's buffers are nodes, the storage of captured tensors, and scratch.

    A network repeats a few kernels in every layer, so each distinct kernel is planned only once.
    """
    known: dict[object, tuple[list[Hashable], list[Launch]]] = {}
    planned = []
    for kernel in kernels:
        members = kernel.members
        structure, buffers = _structure(kernel, members)
        if structure not in known:
            known[structure] = (buffers, launches_of(kernel, capabilities))
        first, patterns = known[structure]
        renamed = dict(zip(first, buffers))
        operators = tuple(node.operator for at, node in enumerate(members) if _starts_operator(members, at))
        for number, pattern in enumerate(patterns):
            refs = [_renamed(ref, renamed) for ref in pattern.arguments.refs]
            planned.append(_Planned(pattern.rebound(refs, operators), pattern, kernel, number))
    if over_limit := [each.kernel for each in planned if each.launch.arguments.passed > capabilities.max_arguments]:
        raise _TooManyArguments(over_limit)
    return planned


def _structure(kernel: Fused, members: list[Node]) -> tuple[object, list[Hashable]]:
    """A key that is equal for kernels that differ only in their buffers, and this kernel's buffers in order."""
    numbers: dict[Hashable, int] = {node: at for at, node in enumerate(members)}

    def described(x: Any) -> object:
        if type(x) is not Tensor:
            return identity(x)
        base = x._base
        origin = base.layout if isinstance(base, Node) and base.kind == "input" else type(base)
        return numbers.setdefault(base, len(numbers)), origin, x._layout, x._offset

    nodes = [(signature(node), *map(described, node.operands)) for node in members]
    roots = [(numbers[root], numbers.get(kernel.epilogues.get(root))) for root in kernel.roots]
    return (*nodes, *roots, numbers.get(kernel.second_output)), list(numbers)


def _renamed(ref: Ref, renamed: dict[Hashable, Hashable]) -> Ref:
    if isinstance(ref.buffer, Scratch) and ref.buffer not in renamed:
        renamed[ref.buffer] = Scratch(ref.buffer.size)
    return Ref(renamed[ref.buffer], *ref[1:])


def _merged(planned: list[_Planned], capabilities: Capabilities) -> list[Launch]:
    """Horizontal fusion: consecutive small launches that are independent become one."""
    runs: list[list[_Planned]] = []
    for each in planned:
        last = runs[-1] if runs and can_merge(runs[-1][0].launch, each.launch) else []
        fits = sum(part.launch.arguments.passed + 1 for part in (*last, each)) <= capabilities.max_arguments
        if 0 < len(last) < MOST_MERGED and fits and not any(_conflict(each.launch, other.launch) for other in last):
            last.append(each)
        else:
            runs.append([each])
    known: dict[tuple[Launch, ...], Launch] = {}

    def joined(run: list[_Planned]) -> Launch:
        patterns = tuple(each.pattern for each in run)
        if patterns not in known:  # `merge` changes the launches that it is given, so they are planned afresh
            known[patterns] = merge([launches_of(each.kernel, capabilities)[each.number] for each in run])
        refs = [ref for each in run for ref in each.launch.arguments.refs]
        return known[patterns].rebound(refs, sum((each.launch.operators for each in run), ()))

    return [joined(run) if run[1:] else run[0].launch for run in runs]


def _conflict(*pair: Launch) -> bool:
    """Whether one of two launches may write a buffer that the other uses."""
    first, second = (zip(launch.arguments.refs, launch.arguments.arrays) for launch in pair)
    return any((a.writable or b.writable) and _may_share(x, y) for (x, a), (y, b) in product(first, second))


def _may_share(a: Ref, b: Ref) -> bool:
    """Whether two references may reach one buffer. A state that is an argument may be any state."""
    states = [ref.buffer for ref in (a, b) if not ref.constant and is_external(ref.buffer)]
    return a.buffer is b.buffer or (len(states) == 2 and any(isinstance(buffer, Node) for buffer in states))


def is_external(buffer: object) -> bool:
    return isinstance(buffer, Storage) or (isinstance(buffer, Node) and buffer.kind == "input")


def _starts_operator(members: list[Node], at: int) -> bool:
    """Whether `explain` lists this node's operator, which it does once for an operator of several nodes."""
    node, previous = members[at], members[at - 1]
    return at == 0 or node.operator != previous.operator or (node.kind == "matmul" and node.call != previous.call)


def _in_memory(node: Node | Tensor, ref: Ref, strides: Shape, writable: bool = False) -> Any:
    if isinstance(node.dtype, Format):
        return Quantized(ir.f32, node.shape, ref, packing_of(node.dtype, node.shape, node.device), writable)
    return Stored(node.dtype, node.shape, ref, strides, writable)


def _target(node: Node) -> Any:
    return _in_memory(node, Ref(node), contiguous_strides(node.shape), writable=True)


class _Lowering:
    def __init__(self, kernel: Fused, planner: Planner) -> None:
        self.kernel = kernel
        self.planner = planner
        self.inlined = set(kernel.inlined)
        self.computed: dict[Node, Source] = {}

    def plan(self) -> None:
        root = self.kernel.roots[0]
        planner = self.planner
        if root.kind in ("each", "write", "check"):
            self.plan_stores(root)
        elif root.size == 0:
            return
        elif root.kind == "matmul" and root.formula is not None:
            root.formula.function(planner, self.epilogue(root), *self.operands(root))
        elif root.kind == "matmul":
            self.plan_matmuls(root)
        elif root.kind == "rows":
            plan_rows(planner, self.formula(root), self.epilogue(root), self.second_output(root.shape))
        elif root.kind == "attention":
            self.plan_attention(root)
        elif root.kind == "template":
            assert root.formula is not None
            root.formula.function(planner, _target(root), *self.operands(root))
        else:
            plan_copy(planner, _target(root), self.formula(root))

    def plan_matmuls(self, root: Node) -> None:
        matmuls = [(self.source(node.operands[1]), self.epilogue(node)) for node in self.kernel.roots]
        x, _, *routing = map(self.source, root.operands)
        if len(routing) == 2:
            plan_combined_experts(self.planner, x, routing[0], routing[1], *matmuls[0])
        elif routing:
            plan_expert_matmuls(self.planner, x, routing[0], matmuls)
        else:
            plan_matmuls(self.planner, x, matmuls)

    def plan_stores(self, node: Node) -> None:
        assert node.formula is not None
        operands = self.operands(node)
        if node.kind == "check":
            fault = Stored(ir.i64, (2,), Ref(node), (1,), writable=True)
            operands = (fault, *operands)
        elif node.kind == "each":
            operands = (_target(node), *operands)
        options = node.options
        scatters = node.kind != "each"
        plan_each(
            self.planner, node.formula, options.domain, operands, options.vectors, options.work, scatters=scatters
        )

    def plan_attention(self, node: Node) -> None:
        assert node.formula is not None
        q, k, v, length, sinks, window, table, block_size, *operands = self.operands(node)
        if table is not None:
            k, v = (paged(pool, table, block_size) for pool in (k, v))
        *batch, tokens, heads, width = contiguous_strides(node.shape)
        out = replace(_target(node), shape=(*q.shape[:-1], v.shape[-1]), strides=(*batch, heads, tokens, width))
        gqa_group = q.shape[-3] // k.shape[-3]
        causal = node.options.causal
        problem = Attention(q, k, v, out, causal, length, node.formula, tuple(operands), gqa_group, sinks, window)
        plan_attention(self.planner, problem)

    def epilogue(self, node: Node) -> Epilogue:
        last = self.kernel.epilogues.get(node)
        if last is None:
            return Epilogue.into(_target(node))
        assert isinstance(node.dtype, ir.DType)
        result = self.computed[node] = Result(node.dtype, node.shape)
        target = replace(_target(last), shape=node.shape, strides=contiguous_strides(node.shape))
        return Epilogue(result, sources.reshape(self.formula(last), node.shape), target)

    def second_output(self, shape: Shape) -> Epilogue | None:
        """A store that does not depend on the root's result."""
        node = self.kernel.second_output
        if node is None:
            return None
        target = replace(_target(node), shape=shape, strides=contiguous_strides(shape))
        return replace(Epilogue.into(target), source=sources.reshape(self.computed[node], shape))

    def operands(self, node: Node) -> tuple[Any, ...]:
        operands: list[Any] = [self.source(x) if type(x) is Tensor else x for x in node.operands]
        count = node.options.targets
        return (*(replace(target, writable=True) for target in operands[:count]), *operands[count:])

    def formula(self, node: Node) -> Source:
        assert node.formula is not None and isinstance(node.dtype, ir.DType)
        if node.kind == "rows":
            return Rowwise(node.dtype, node.shape, node.formula, self.operands(node), node.options.reductions)
        kind = Elementwise if node.kind == "elementwise" else Indexed
        return kind(node.dtype, node.shape, node.formula, self.operands(node))

    def source(self, tensor: Tensor) -> Source:
        base = tensor._base
        layout = tensor._layout
        if not isinstance(base, Node):
            return _in_memory(tensor, Ref(base, tensor._offset, 16, not layout.mutable), layout.strides)  # type: ignore[no-any-return]
        if base in self.inlined and base not in self.computed:
            self.computed[base] = self.formula(base)
        if base in self.computed:
            whole = self.computed[base]
            return sources.view(whole, tensor.shape, layout.strides, tensor._offset // whole.dtype.itemsize)
        is_input = base.kind == "input"
        align = base.layout.align if is_input else 16
        ref = Ref(base, tensor._offset, align, constant=is_input and not layout.mutable)
        return _in_memory(tensor, ref, layout.strides)  # type: ignore[no-any-return]
