"""Layout assignment: keeps images channels-last (NHWC) from one convolution to the next.

An implicit GEMM reads and writes that layout, so NCHW costs it a transposing copy in every layer. The calls between
convolutions work in either layout: elementwise operators, pooling, padding, concatenation and depthwise convolution.
Those that are connected form a *region*, which has one layout. It is channels-last if it has a convolution, and is both
fed and read in that layout: by GEMMs, or through a transpose, as by a layer norm or a linear layer over the channels.

Each call in such a region is replaced by its channels-last form, and the graph puts a row-major copy after that. The
next call looks through the copy. So the copy is dead unless an output, or an operator outside the region, needs it.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from opwright import sizes
from opwright.compiler.graph import Graph, record
from opwright.compiler.primitives import before_rearranging
from opwright.compiler.signature import rebuilt
from opwright.compiler.trace import Call, Node
from opwright.kernels.core.views import same_sizes
from opwright.ops import convolution
from opwright.ops.helpers import pools
from opwright.ops.joining import concatenate
from opwright.ops.padding import pad, widths_of
from opwright.passes.packing import packed_convolution, packs_convolution
from opwright.passes.patterns import CONVOLUTIONS, operands_of
from opwright.schedules.channels_last import channels_to_end, channels_to_front
from opwright.schedules.convolution import is_depthwise, is_gemm
from opwright.sizes import typical
from opwright.tensors.tensor import Tensor
from opwright.tensors.tracing import active

#: It has no other form: its result is channels-last as it is.
_INTEGER = "conv_integer"
_POOLS = {f"{kind}_pool{rank}d": rank for kind in ("max", "avg") for rank in (1, 2, 3)}
#: Operators outside any region that read along their last axis.
_ROW_READERS = ("layer_norm", "rms_norm", "softmax", "linear", "matmul", "concatenate", "copy")


def run(graph: Graph) -> None:
    chosen = _channels_last_calls(graph)
    packed = {call for call in graph.calls if _is_gemm(call) and packs_convolution(graph, call, call in chosen)}
    if chosen or packed:
        graph.rewrite(lambda call: _rewritten(call, call in chosen, call in packed))


def _channels_last_calls(graph: Graph) -> set[Call]:
    """The calls whose results should be channels-last."""
    gemms = {call for call in graph.calls if _is_gemm(call) or call.name == _INTEGER}
    neighbours: dict[Call, list[Call]] = {call: [] for call in graph.calls if call in gemms or _keeps_layout(call)}
    fed = gemms | {call for call in neighbours if any(map(_has_channels_last, _images(call)))}
    read: set[Call] = set()
    for call in graph.calls:
        for x in _images(call):
            producer = graph.producer(x)
            if producer is None or producer not in neighbours:
                continue
            if not same_sizes(x._layout.strides[1:], producer.results._layout.strides[1:]):
                read.update([producer] if _runs_along_channels(x, producer.results) else [])
            elif call in gemms or _is_mean(call):
                read.add(producer)
            elif call in neighbours:
                neighbours[call].append(producer)
                neighbours[producer].append(call)
    convolutions = {call for call in neighbours if call.name in (*CONVOLUTIONS, _INTEGER)}
    return _reached(fed, neighbours) & _reached(read, neighbours) & _reached(convolutions, neighbours)


def _images(call: Call) -> list[Tensor]:
    return [operands_of(call)[0]] if call.name in (*CONVOLUTIONS, _INTEGER) else call.inputs


def _has_channels_last(x: Tensor) -> bool:
    return x.ndim > 2 and typical(x._layout.strides[1]) == 1 and typical(x._layout.strides[-1]) > 1


def _runs_along_channels(view: Tensor, image: Tensor) -> bool:
    """Whether the last axis of a view is the image's channels."""
    along = view.ndim > 1 and sizes.same(view._layout.strides[-1], image._layout.strides[1])
    return along and sizes.same(view.shape[-1], image.shape[1])


def _reached(start: set[Call], neighbours: dict[Call, list[Call]]) -> set[Call]:
    found = set(start)
    pending = list(start)
    while pending:
        new = set(neighbours[pending.pop()]) - found
        found |= new
        pending += new
    return found


def _is_batched(call: Call) -> bool:
    """Whether a convolution or a pooling is of [batch, channels, ...], and computes something."""
    rank = CONVOLUTIONS.get(call.name) or _POOLS.get(call.name)
    return rank is not None and call.results.ndim == rank + 2 and all(x.size for x in call.inputs)


def _is_mean(call: Call) -> bool:
    """Whether it is a mean, such as global average pooling, which reads any layout."""
    if call.name.startswith("adaptive_avg_pool"):
        return all(extent == 1 for extent in call.results.shape[-int(call.name[-2]) :])
    return call.name == "mean"


def _is_gemm(call: Call) -> bool:
    if call.name not in CONVOLUTIONS or not _is_batched(call):
        return False
    arguments = call.arguments
    return is_gemm(arguments["weight"], arguments["groups"], call.results.shape)


def _keeps_layout(call: Call) -> bool:
    """Whether it has a form that takes and gives channels-last images."""
    if type(call.results) is not Tensor or call.results.ndim < 3 or call.results.size == 0:
        return False
    if call.name in CONVOLUTIONS:
        arguments = call.arguments
        return _is_batched(call) and is_depthwise(arguments["x"], arguments["weight"])
    return _is_batched(call) or call.name in _MOVERS or _is_elementwise(call)


def _is_elementwise(call: Call) -> bool:
    last = call.nodes[-1]
    whole = call.results._base is last and call.results._layout is last.layout
    return whole and all(node.kind == "elementwise" for node in call.nodes)


def _rewritten(call: Call, chosen: bool, packed: bool) -> Tensor | None:
    reads_channels_last = any(before_rearranging(x) is not x or _has_channels_last(x) for x in _images(call))
    result: Tensor | None = None
    if packed:
        result = _again(call, packed_convolution)
    elif call.name in CONVOLUTIONS and (reads_channels_last or (chosen and _is_gemm(call))) and _is_batched(call):
        result = _again(call, partial(convolution.convolution, CONVOLUTIONS[call.name], channels_last=chosen))
    elif reads_channels_last and (_is_mean(call) or call.name == _INTEGER):
        result = _again(call, call.function)
    elif reads_channels_last and chosen and call.name in _POOLS:
        pool = pools.max_pool if call.name.startswith("max") else pools.avg_pool
        result = _again(call, partial(pool, _POOLS[call.name], channels_last=True))
    elif reads_channels_last and chosen and call.name in _MOVERS:
        result = channels_to_front(_MOVERS[call.name](**call.arguments))
    elif reads_channels_last and chosen and call.name not in CONVOLUTIONS:
        result = channels_to_front(record(call.nodes[-1].operator, _elementwise, call.nodes))
    elif call.name in _ROW_READERS and any(_in_rows(x) is not x for x in call.inputs):
        args, kwargs = rebuilt((call.args, call.kwargs), _in_rows)
        result = record(call.name, call.function, *args, **kwargs)
    return result


def _in_rows(x: Any) -> Any:
    """The same view of the channels-last image, if its rows are contiguous there."""
    source = before_rearranging(x) if type(x) is Tensor and x.ndim else x
    return source if source is not x and typical(source._layout.strides[-1]) == 1 else x


def _again(call: Call, function: Callable[..., Tensor]) -> Tensor:
    """Make the call with another function, on the channels-last image."""
    arguments = call.arguments
    result: Tensor = record(call.name, function, **arguments | {"x": before_rearranging(arguments["x"])})
    return result


def _permuted(x: Tensor) -> Tensor:
    return channels_to_end(before_rearranging(x))


def _elementwise(nodes: list[Node]) -> Tensor:
    """The last of these nodes, with the axes of its operands and its result in the order [batch, ..., channels]."""
    assert active.trace is not None
    shape = nodes[-1].shape
    done: dict[object, Tensor] = {}

    def permuted(x: Any) -> Any:
        if type(x) is not Tensor:
            return x
        return done[x._base] if x._base in done and x._layout.contiguous else _permuted(x)

    for node in (node for node in nodes if node.shape == shape):
        operands = tuple(map(permuted, node.operands))
        done[node] = active.trace.add(replace(node, shape=(shape[0], *shape[2:], shape[1]), operands=operands))
    return done[nodes[-1]]


def _concatenate(tensors: list[Tensor], axis: int) -> Tensor:
    rank = tensors[0].ndim
    return concatenate([_permuted(x) for x in tensors], [0, *range(2, rank), 1].index(axis % rank))


def _pad(x: Tensor, pad_width: Any, **options: Any) -> Tensor:
    batch, channels, *others = widths_of(pad_width, x.ndim)
    return pad(_permuted(x), [batch, *others, channels], **options)


#: Operators that only move elements. Each of these takes the operator's arguments, and gives [batch, ..., channels].
_MOVERS: dict[str, Callable[..., Tensor]] = {"concatenate": _concatenate, "pad": _pad}
