"""Convolutions, and adding patches into an image."""

import opwright as ow
from opwright.errors import ModelError
from opwright.frontends.onnx.node import Node
from opwright.frontends.onnx.registry import translates
from opwright.frontends.onnx.windows import halves, is_same, listed, sliding, spatial_rank, stated


@translates("Conv")
def conv(node: Node) -> ow.Tensor:
    weight = node.tensor(1)
    convolve = (ow.conv1d, ow.conv2d, ow.conv3d)[spatial_rank(node) - 1]
    return convolve(node.tensor(0), weight, node.optional(2), *sliding(node, weight.shape[2:]), node.get("group", 1))


@translates("ConvTranspose")
def conv_transpose(node: Node) -> ow.Tensor:
    x = node.tensor(0)
    weight = node.tensor(1)
    rank = spatial_rank(node)
    stride, padding, dilation = stated(node, rank)
    extra = listed(node, "output_padding", rank, 0)
    wanted = node.get("output_shape", [])[-rank:]
    if wanted and len(wanted) < rank:
        raise ModelError(f"output_shape is {wanted}, and must have {rank} extents")
    if wanted or is_same(node):
        # How far the full result passes `stride` times the input, and then how far it passes what is wanted.
        excess = [(k - 1) * d + 1 + e - s for k, d, e, s in zip(weight.shape[2:], dilation, extra, stride)]
        if wanted:
            excess = [over + n * s - m for over, n, s, m in zip(excess, x.shape[2:], stride, wanted)]
        padding = [halves(node, max(over, 0)) for over in excess]
        extra = [e + max(-over, 0) for e, over in zip(extra, excess)]
    convolve = (ow.conv_transpose1d, ow.conv_transpose2d, ow.conv_transpose3d)[rank - 1]
    return convolve(x, weight, node.optional(2), stride, padding, extra, node.get("group", 1), dilation)


@translates("Col2Im")
def col2im(node: Node) -> ow.Tensor:
    size = node.ints(1)
    stride, padding, dilation = stated(node, len(size))
    return ow.fold(node.tensor(0), size, node.ints(2), dilation, padding, stride)
