"""The attributes that convolutions and poolings share: strides, dilations and padding."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from opwright.errors import ModelError
from opwright.frontends.onnx.node import Node

_SAME = ("SAME_UPPER", "SAME_LOWER")


class Sliding(NamedTuple):
    stride: list[int]
    #: A pair (before, after) for each axis.
    padding: list[tuple[int, int]]
    dilation: list[int]


def spatial_rank(node: Node) -> int:
    """The axes of the first input after its batch and channels."""
    shape = node.shape(0)
    if not 3 <= len(shape) <= 5:
        raise ModelError(f"the input has shape {shape}, and must be [batch, channels] and one to three axes")
    return len(shape) - 2


def listed(node: Node, name: str, count: int, default: int) -> list[int]:
    """An attribute with `count` integers."""
    numbers: list[int] = node.get(name) or [default] * count
    if len(numbers) != count:
        raise ModelError(f"{name} is {numbers}, and must have {count} numbers")
    return numbers


def auto_pad(node: Node) -> str:
    mode: str = node.get("auto_pad") or "NOTSET"
    if mode not in ("NOTSET", "VALID", *_SAME):
        raise ModelError(f"auto_pad is {mode!r}, and must be NOTSET, VALID, SAME_UPPER or SAME_LOWER")
    return mode


def is_same(node: Node) -> bool:
    return auto_pad(node) in _SAME


def halves(node: Node, total: int) -> tuple[int, int]:
    """Padding for both ends. An odd element goes after for SAME_UPPER, and else before."""
    less = total // 2
    return (less, total - less) if auto_pad(node) == "SAME_UPPER" else (total - less, less)


def stated(node: Node, rank: int) -> Sliding:
    """As the attributes say, with no regard to SAME padding."""
    pads = [0] * (2 * rank) if auto_pad(node) == "VALID" else listed(node, "pads", 2 * rank, 0)
    pairs = list(zip(pads[:rank], pads[rank:]))
    return Sliding(listed(node, "strides", rank, 1), pairs, listed(node, "dilations", rank, 1))


def sliding(node: Node, kernel: Sequence[Any]) -> Sliding:
    """How a kernel slides over the first input. SAME padding gives `ceil(extent / stride)` outputs."""
    rank = spatial_rank(node)
    if len(kernel) != rank:
        raise ModelError(f"the kernel has shape {tuple(kernel)}, and the input has {rank} spatial axes")
    found = stated(node, rank)
    if not is_same(node) or min(found.stride) < 1:
        return found
    axes = zip(node.shape(0)[2:], kernel, found.stride, found.dilation)
    totals = (max((k - 1) * d - (0 if s == 1 else (n - 1) % s), 0) for n, k, s, d in axes)
    return found._replace(padding=[halves(node, total) for total in totals])
