"""Convolution, pooling and patches. ggml lists each option innermost axis first."""

from collections.abc import Callable, Sequence
from ctypes import c_int64
from functools import partial
from math import prod
from typing import Any

import numpy as np

from opwright.check.peers.common import each_axis, needs
from opwright.check.peers.ggml_library import FLOATS, HALF_TOO, SINGLE, Graph, Node, dtype_of, type_number
from opwright.check.subject import Difference
from opwright.ops.definition import Array

_POOLS = {"max": 0, "avg": 1}


def _options(count: int, axes: int, stride: Any, padding: Any, dilation: Any) -> list[int]:
    """Strides, paddings and dilations for `axes` axes, of which the caller has the last `count`."""
    pairs = ((stride, 1), (padding, 0), (dilation, 1))
    return [x for option, idle in pairs for x in (*each_axis(option, count)[::-1], idle)[:axes]]


def _places(sizes: Sequence[int], kernel: Sequence[int], stride: Any, padding: Any, dilation: Any) -> tuple[int, ...]:
    options = (each_axis(option, len(sizes)) for option in (stride, padding, dilation))
    return tuple((n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in zip(sizes, kernel, *options))


def _biased(graph: Graph, node: Node, bias: Array | None, axes: int) -> Node:
    return node if bias is None else graph.node("add", node, graph.input(bias, shape=(bias.size, *[1] * axes)))


def _conv(
    count: int,
    graph: Graph,
    x: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    batch = x.shape[: -count - 1]
    outputs, channels, *kernel = weight.shape
    sizes = x.shape[-count:]
    if isinstance(padding, str):
        spans = [d * (k - 1) * (padding == "same") for k, d in zip(kernel, each_axis(dilation, count))]
        needs(not any(span % 2 for span in spans), "it pads both ends alike")
        padding = [span // 2 for span in spans]
    needs(groups == 1 or (count < 3 and channels == 1 and groups == outputs), "it has one group, or is depthwise")
    shape = (*batch, outputs, *_places(sizes, kernel, stride, padding, dilation))
    images = prod(batch)
    axes = 1 if count == 1 and groups > 1 and images == 1 else max(count, 2)
    lifted = (1,) * (axes - count)
    if axes == 1 and dtype_of(weight) == "float32":
        weight = weight.astype(np.float16)  # it would round them itself, and earlier versions take no others
    operands = [
        graph.input(weight, HALF_TOO if groups == 1 or axes == 1 else SINGLE, (outputs, channels, *lifted, *kernel)),
        graph.input(x, shape=(images, channels * groups, *lifted, *sizes)),
        *_options(count, axes, stride, padding, dilation),
    ]
    if axes == 1:
        node = graph.node("conv_1d_dw", *operands, row="CONV_1D_DW")
    elif axes == 2:
        node = graph.node("conv_2d_direct" if groups == 1 else "conv_2d_dw_direct", *operands)
    else:
        node = graph.node("conv_3d_direct", *operands, channels, images, outputs)
    return graph.output(_biased(graph, node, bias, axes), shape)


def _conv_transpose(
    count: int,
    graph: Graph,
    x: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Any:
    batch = x.shape[: -count - 1]
    step = each_axis(stride, count)[0]
    needs(prod(batch) == groups == 1 and set(each_axis(dilation, count)) == {1}, "it has no batch, groups or dilation")
    needs(set(each_axis(stride, count)) == {step}, "it has one stride for all axes")
    cuts = list(zip(each_axis(padding, count), each_axis(output_padding, count)))
    needs(all(more <= cut for cut, more in cuts), "it has no padding of the output")
    operands = graph.input(weight, HALF_TOO), graph.input(x), step
    node = (
        graph.node("conv_transpose_1d", *operands, 0, 1)
        if count == 1
        else graph.node("conv_transpose_2d_p0", *operands)
    )
    sizes = [(n - 1) * step + k for n, k in zip(x.shape[-count:], weight.shape[2:])]
    whole = graph.output(_biased(graph, node, bias, count), (*batch, weight.shape[1], *sizes))
    return whole[(..., *(slice(cut, n - cut + more) for n, (cut, more) in zip(sizes, cuts)))]


def _pool(kind: str, count: int, graph: Graph, x: Array, kernel_size: Any, stride: Any, padding: Any) -> Any:
    kernel = each_axis(kernel_size, count)
    stride = kernel_size if stride is None else stride
    *steps, _ = np.reshape(_options(count, count, stride, padding, 1), (3, count)).tolist()
    pads = steps[1] if count == 1 else map(float, steps[1])
    planes = graph.input(x, shape=(prod(x.shape[:-count]), *x.shape[-count:]))
    node = graph.node(f"pool_{count}d", planes, _POOLS[kind], *kernel[::-1], *steps[0], *pads)
    return graph.output(node, (*x.shape[:-count], *_places(x.shape[-count:], kernel, stride, padding, 1)))


def _max_pool(
    count: int,
    graph: Graph,
    x: Array,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> Any:
    needs(set(each_axis(dilation, count)) == {1} and not ceil_mode, "it has no dilation, and no ceil_mode")
    return _pool("max", count, graph, x, kernel_size, stride, padding)


def _avg_pool(
    count: int,
    graph: Graph,
    x: Array,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Any:
    needs(not ceil_mode, "it has no ceil_mode")
    needs(not np.any(padding) or count_include_pad == (count == 2), "it counts the padding over two axes, not over one")
    return _pool("avg", count, graph, x, kernel_size, stride, padding)


def _unfold(graph: Graph, x: Array, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1) -> Any:
    count = x.ndim - 2
    images, channels, *sizes = x.shape
    kernel = each_axis(kernel_size, count)
    single = type_number("float32")
    operands = graph.blank((channels, *kernel)), graph.input(x)
    if count == 3:
        node = graph.node("im2col_3d", *operands, c_int64(channels), *_options(3, 3, stride, padding, dilation), single)
    else:
        node = graph.node("im2col", *operands, *_options(count, 2, stride, padding, dilation), count == 2, single)
    places = prod(_places(sizes, kernel, stride, padding, dilation))
    return graph.output(node, (images, places, channels * prod(kernel))).swapaxes(1, 2)


def _fold(
    graph: Graph, x: Array, output_size: Any, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1
) -> Any:
    needs(len(each_axis(output_size, 1)) == len(x) == 1 and x.flags.c_contiguous, "it folds one signal, over one axis")
    length, taps, gap, cut, step = (each_axis(n, 1)[0] for n in (output_size, kernel_size, dilation, padding, stride))
    needs(gap == 1 and length == (x.shape[2] - 1) * step + taps - 2 * cut, "it has no dilation, and no idle end")
    node = graph.node("col2im_1d", graph.input(x[0].T.copy(), FLOATS), step, x.shape[1] // taps, cut)
    return graph.output(node, (1, x.shape[1] // taps, length), dtype_of(x))


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f"conv{count}d": partial(_conv, count) for count in (1, 2, 3)},
    **{f"conv_transpose{count}d": partial(_conv_transpose, count) for count in (1, 2)},
    **{f"max_pool{count}d": partial(_max_pool, count) for count in (1, 2)},
    **{f"avg_pool{count}d": partial(_avg_pool, count) for count in (1, 2)},
    "unfold": _unfold,
    "fold": _fold,
}
DIFFERENCES: dict[str, Sequence[Difference]] = {}
