"""Random convolutions: the layers of networks for images, video and sound."""

from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

from opwright.bench.pool import Operand
from opwright.bench.sweep.drawing import Draw, Drawn, describe, reference, with_float32_way
from opwright.bench.verify import decoded
from opwright.bench.workloads import Array, Box, Extents, Node

_CHANNELS = (32, 64, 96, 128, 192, 256, 320, 512, 640, 1024)
_SIDES = (7, 14, 28, 32, 56, 64, 112, 128, 256)


class _Layer(NamedTuple):
    channels: int
    outputs: int
    extents: Extents
    kernel: int
    stride: int = 1
    dilation: int = 1
    groups: int = 1

    @property
    def padding(self) -> int:
        return 0 if self.stride == self.kernel else self.dilation * (self.kernel - 1) // 2

    @property
    def reach(self) -> int:
        return self.dilation * (self.kernel - 1) + 1


def _layer(d: Draw) -> _Layer:
    kind = d.pick({"3x3": 7, "1x1": 4, "depthwise": 3, "stem": 2, "grouped": 1, "dilated": 1, "sound": 2, "video": 1})
    channels = d.extent(16, 1024, _CHANNELS)
    outputs = d.among((channels, d.extent(16, 1024, _CHANNELS)))
    height = d.extent(7, 256, _SIDES)
    image = (height, height if d.style == "round" else d.among((height, height * 4 // 3, height * 3 // 2)))
    stride = d.pick({1: 3, 2: 1})
    if kind == "depthwise":
        return _Layer(channels, channels, image, d.pick({3: 3, 5: 1, 7: 2}), stride, groups=channels)
    if kind == "stem":
        kernel, stride, outputs = d.pick({(7, 2, 64): 2, (3, 2, 32): 1, (3, 1, 64): 1, (4, 4, 96): 1, (16, 16, 768): 1})
        side = max(kernel, d.extent(160, 800, (224, 384, 512, 640)))
        return _Layer(3, d.shrunk(outputs), (side, side), kernel, stride)
    if kind == "grouped":
        groups = d.shrunk(d.among((4, 8, 32)))
        channels = groups * d.among((4, 8, 16, 32))
        return _Layer(channels, channels, image, 3, stride, groups=groups)
    if kind == "sound":
        return _Layer(channels, outputs, (d.extent(500, 32000, (1500, 3000, 16000)),), d.pick({3: 2, 7: 1}), stride)
    if kind == "video":
        return _Layer(channels, outputs, (d.count(4, 32), *image), 3)
    if kind == "dilated":
        return _Layer(channels, outputs, image, 3, dilation=d.pick({2: 1, 4: 1}))
    return _Layer(channels, outputs, image, 3, stride) if kind == "3x3" else _Layer(channels, outputs, image, 1)


def convolution(d: Draw) -> Drawn:
    dtype = d.dtype()
    layer = _layer(d)
    rank = len(layer.extents)
    batch = d.count(1, 256)
    order = (0, *range(2, rank + 2), 1) if d.chance(0.5) and rank > 1 else ()  # channels last
    weight = Operand(dtype, (layer.outputs, layer.channels // layer.groups, *[layer.kernel] * rank), order)
    operands = [Operand(dtype, (batch, layer.channels, *layer.extents), order), weight]
    operands += [Operand(dtype, (layer.outputs,))] if d.chance(0.5) else []
    extents = [(extent + 2 * layer.padding - layer.reach) // layer.stride + 1 for extent in layer.extents]
    settings = {"stride": layer.stride, "padding": layer.padding, "dilation": layer.dilation, "groups": layer.groups}
    options = {name: value for name, value in settings.items() if value != (name != "padding")}
    attributes = {
        "strides": [layer.stride] * rank,
        "pads": [layer.padding] * 2 * rank,
        "dilations": [layer.dilation] * rank,
        "group": layer.groups,
    }
    operator = f"conv{rank}d"
    drawn = describe(
        operator,
        operands,
        Operand(dtype, (batch, layer.outputs, *extents)),
        (1, 16 if layer.groups == 1 else 1, *[3] * (rank - 1), 40),
        partial(_expected, layer),
        options,
        flops=2 * batch * prod(extents) * prod(weight.shape),
        torch=lambda torch, *inputs: getattr(torch, operator)(*inputs, **options),
        onnx=[Node("Conv", [f"x{number}" for number in range(len(operands))], attributes)],
        constants=tuple(range(1, len(operands))),
    )
    return with_float32_way(d, drawn)


def _expected(layer: _Layer, box: Box, x: Array, weight: Array, bias: Any = None) -> Array:
    """The box's outputs all lie in one group. Only the patch of the input that they read is convolved."""
    item, outputs, *places = box
    first = outputs.start // (layer.outputs // layer.groups) * weight.shape[1]
    cuts = [item, slice(first, first + weight.shape[1])]
    pads = [(0, 0), (0, 0)]
    for place, extent in zip(places, layer.extents):
        start = place.start * layer.stride - layer.padding
        stop = (place.stop - 1) * layer.stride - layer.padding + layer.reach
        cuts.append(slice(max(start, 0), stop))
        pads.append((max(-start, 0), max(stop - extent, 0)))
    patch = np.pad(decoded(x[tuple(cuts)]), pads)
    bias = None if bias is None else decoded(bias[outputs])
    return np.asarray(reference("conv2d")(patch, decoded(weight[outputs]), bias, layer.stride, 0, layer.dilation))
