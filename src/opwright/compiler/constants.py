"""Constant folding: finds the work that is the same on every call, so that it runs once, when the plan is made.

A constant is a tensor that the function closes over, other than a state or another library's memory. There are two
steps. Before fusion, the values that depend only on constants are cut off from their readers. After lowering, the
launches that read only constants are hoisted out of the plan. That also catches the packed, padded and transposed
copies of weights that a kernel template plans for itself.

A folded value holds memory for as long as the plan lives. So it is kept only if it is small, or little larger than the
constants that it is made from. Broadcasts, large masks and dequantised weights are not: they stay where they were.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from math import prod

from opwright.compiler.fusion import live
from opwright.compiler.trace import Node
from opwright.kernels.core.launch import Launch, Scratch
from opwright.quant.formats import Format
from opwright.sizes import typical
from opwright.tensors.storage import Storage
from opwright.tensors.tensor import Tensor

_SMALL_BYTES = 256 << 10
#: How much larger than its sources any other folded value may be. This leaves room for padding.
_MOST_GROWTH = 1.5
#: The copies of weights that passes make may take these bytes and this part of the weights, up to a part of the device.
_SPARE_BYTES = 192 << 20
_SPARE_PART = 0.4
_SPARE_DEVICE_PART = 1 / 16


def bytes_of(buffer: Hashable) -> int:
    """The size of a buffer that a plan allocates."""
    if isinstance(buffer, Node):
        return buffer.layout.span()[1]
    return buffer.size if isinstance(buffer, Scratch) else 0


class Constants:
    """Tells a pass which values will be folded, and keeps its copies of weights within a budget."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._source_bytes = _source_bytes(nodes, {})
        stored = {x._base: x for node in nodes for _, x in node.tensors() if _is_constant(x)}
        self._spare_bytes = _SPARE_BYTES + _SPARE_PART * sum(map(_distinct_bytes, stored.values()))
        self._copied_bytes = 0

    def __contains__(self, node: Node) -> bool:
        return node in self._source_bytes

    def extend(self, nodes: Sequence[Node]) -> None:
        _source_bytes(nodes, self._source_bytes)

    def holds(self, x: Tensor) -> bool:
        """Whether `x` is a constant that is not quantised, or is made from constants and small enough to keep."""
        if isinstance(x.dtype, Format):
            return False
        return _is_constant(x) or (
            x._base in self._source_bytes and _is_worth_keeping(x._base, self._source_bytes[x._base])
        )

    def may_copy(self, *weights: Tensor) -> bool:
        """Whether there is room for a rearranged copy of these, which is then counted.

        A copy of a folded value takes that one's place, and so costs nothing.
        """
        total = self._copied_bytes + sum(x.nbytes for x in weights if isinstance(x._base, Storage))
        if total > min(self._spare_bytes, _SPARE_DEVICE_PART * weights[0].device.memory_bytes):
            return False
        self._copied_bytes = total
        return True


def constants_first(nodes: Sequence[Node], outputs: set[Node]) -> tuple[list[Node], set[Node]]:
    """The nodes with those that fold moved to the front, and the folded values that the others read."""
    source_bytes = _source_bytes(nodes, {})
    if not source_bytes:
        return list(nodes), set()
    nodes = live(nodes, outputs)
    read: set[object] = set()
    every_call: set[Node] = set()
    for node in reversed(nodes):
        costly = node in read and not _is_worth_keeping(node, source_bytes.get(node, 0))
        if node not in source_bytes or node in outputs or costly:
            every_call.add(node)
            read.update(x._base for _, x in node.tensors())
    for node in nodes:
        if any(x._base in every_call for _, x in node.tensors()):
            every_call.add(node)
    folded = [node for node in nodes if node not in every_call]
    return folded + [node for node in nodes if node in every_call], {node for node in folded if node in read}


def _source_bytes(nodes: Sequence[Node], found: dict[object, int]) -> dict[object, int]:
    """Adds, for each node that depends only on constants, how many bytes of them go into it, up to its own size."""
    for node in nodes:
        tensors = [x for x in node.operands if type(x) is Tensor]
        if (
            node.kind != "check"
            and all(x._base in found or _is_constant(x) for x in tensors)
            and not node.has_open_sizes
        ):
            sources = {x._base: found[x._base] if x._base in found else _distinct_bytes(x) for x in tensors}
            found[node] = min(sum(sources.values()), bytes_of(node))
    return found


def _is_constant(x: Tensor) -> bool:
    return isinstance(x._base, Storage) and x._base.is_owned and not x._layout.mutable


def _distinct_bytes(x: Tensor) -> int:
    if isinstance(x.dtype, Format):
        return x.nbytes
    return prod(extent for extent, stride in zip(x.shape, x._layout.strides) if stride) * x.dtype.itemsize


def _is_worth_keeping(buffer: Hashable, source_bytes: int) -> bool:
    return typical(bytes_of(buffer)) <= max(_SMALL_BYTES, _MOST_GROWTH * source_bytes)


def hoisted(launches: Sequence[Launch], outputs: Collection[Node]) -> set[Launch]:
    """The launches that need to run only once. All that write one buffer are among them, or none is."""
    source_bytes: dict[Hashable, int] = {}
    once = {launch for launch in launches if _note_sources(launch, source_bytes, outputs)}
    pending = [launch for launch in launches if launch not in once]
    users: dict[Hashable, list[Launch]] = defaultdict(list)
    for launch in once:
        for ref in launch.arguments.refs:
            users[ref.buffer].append(launch)
    # A launch that stays takes others with it: all users of a buffer that it writes, or that is too large to keep.
    while pending and once:
        launch = pending.pop()
        for ref, array in zip(launch.arguments.refs, launch.arguments.arrays):
            if array.writable or not _is_worth_keeping(ref.buffer, source_bytes.get(ref.buffer, 0)):
                staying = once.intersection(users.pop(ref.buffer, ()))
                once -= staying
                pending += staying
    return once


def _note_sources(launch: Launch, source_bytes: dict[Hashable, int], outputs: Collection[Node]) -> bool:
    """Whether it makes temporaries from constants alone. If so, notes how many bytes of constants go into them."""
    arguments = launch.arguments
    if launch.has_open_sizes:
        return False
    written = []
    total = 0
    for ref, array, nbytes in zip(arguments.refs, arguments.arrays, arguments.nbytes):
        buffer = ref.buffer
        if array.writable and _is_temporary(buffer) and buffer not in outputs:
            written.append(buffer)
        elif isinstance(buffer, Storage) and buffer.is_owned and ref.constant:
            total += nbytes
        elif buffer in source_bytes:
            total += source_bytes[buffer]
        else:
            return False
    for buffer in written:
        source_bytes[buffer] = min(source_bytes.get(buffer, 0) + total, bytes_of(buffer))
    return True


def _is_temporary(buffer: Hashable) -> bool:
    return isinstance(buffer, Scratch) or (isinstance(buffer, Node) and buffer.kind not in ("input", "check"))
