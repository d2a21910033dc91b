"""Operator fusion: decides which nodes share a kernel.

1. Matmuls of one input with quantised weights form one kernel, as Q, K and V do, or experts' gate and up.
2. A formula is computed inside the kernel that reads it, if only one does and would not compute it many times over.
3. An elementwise kernel that is the only reader of a matmul or a row formula becomes that one's epilogue.
4. Any other that a norm is the first to read, such as a residual add, becomes a second output of the norm's kernel.
5. A norm of a few tokens that only GEMVs read is computed again in each of their kernels, which saves its launch.
6. An activation between quantised matmuls of few rows is the first one's epilogue, where all cores share the work.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from opwright.compiler.trace import Node
from opwright.ir import bf16, f16, f32
from opwright.quant.formats import Format
from opwright.sizes import is_open, typical
from opwright.tensors.tensor import Tensor

#: The fusion budget, which bounds the time to build one kernel: its nodes, the copies of any one node's code, and the
#: matmuls that share an input.
_MOST_NODES = 24
_MOST_COPIES = 8
_MOST_SIBLINGS = 4
#: A norm is computed again in each reader for up to this many rows. A dense reader does so for each of its outputs.
_MOST_REPEATED_ROWS = 4
_MOST_DENSE_OUTPUTS = 512
#: Up to this many rows, a matmul's input is prepared by few cores, or by each of them again.
_MOST_DECODED_ROWS = 64


@dataclass(eq=False)
class Fused:
    """A fusion group, which one kernel template plans. It runs where its first root stands in the program."""

    #: One node, or several matmuls.
    roots: list[Node]
    #: Nodes that are computed where they are read.
    inlined: list[Node] = field(default_factory=list)
    #: For a root that has an epilogue, the epilogue's last node. That value is stored, and the root's is not.
    epilogues: dict[Node, Node] = field(default_factory=dict)
    #: An inlined node that is also stored, for other readers. Only a row formula's kernel has one.
    second_output: Node | None = None

    @property
    def position(self) -> int:
        return self.roots[0].number

    @property
    def members(self) -> list[Node]:
        return sorted((*self.roots, *self.inlined), key=lambda node: node.number)

    @property
    def results(self) -> list[Node]:
        """The roots, the ends of their epilogues, and any second output."""
        return [*self.roots, *self.epilogues.values(), *filter(None, [self.second_output])]

    def reads(self) -> Iterator[Tensor]:
        return (tensor for node in (*self.roots, *self.inlined) for _, tensor in node.tensors())

    def cut(self) -> set[Node]:
        """The nodes to write to memory so that this group splits in two, and no other group changes."""
        members = self.members
        middle = len(members) // 2
        read_later = {tensor._base for node in members[middle:] for _, tensor in node.tensors()}
        return {*self.results, *(node for node in members[:middle] if node in read_later)}


class _Use(NamedTuple):
    reader: Node
    position: int
    view: Tensor


class _Role(NamedTuple):
    """How a node's value is used in its kernel."""

    #: How many times its code is emitted.
    copies: int = 1
    #: Each element may be computed many times.
    repeated: bool = False
    #: It is read only at the root's own flat position, so an epilogue can take it from a register.
    aligned: bool = False
    #: It is read only at the same position of a matmul's input, which the kernel takes a whole row at a time.
    staged: bool = False


def fuse(nodes: Sequence[Node], outputs: set[Node], cuts: set[Node]) -> list[Fused]:
    """`cuts` are stored as outputs are, and never share a kernel with a reader."""
    return _Fuser(nodes, outputs | cuts).kernels(cuts)


def live(nodes: Sequence[Node], outputs: set[Node]) -> list[Node]:
    """The nodes that an output or an effect depends on."""
    needed: set[object] = set(outputs)
    for node in reversed(nodes):
        if node in needed or node.options.targets or node.kind == "check":
            needed.add(node)
            needed.update([tensor._base for _, tensor in node.tensors()])
    return [node for node in nodes if node in needed]


class _Writes:
    """Where in the program each state is written. As in `may_alias`, a state that is an argument may be any state."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._to_any: list[int] = []
        self._to_arguments: list[int] = []
        self._to_storage: dict[object, list[int]] = defaultdict(list)
        for node in nodes:
            for target in node.targets:
                own = self._to_arguments if isinstance(target._base, Node) else self._to_storage[target._base]
                own.append(node.number)
                self._to_any.append(node.number)

    def between(self, tensors: Iterator[Tensor], after: int, until: int) -> bool:
        """Whether a state that these view may be written between two nodes, so that a read cannot move across."""
        return any(
            bisect_right(numbers, after) < bisect_right(numbers, until)
            for tensor in tensors
            if tensor._layout.mutable
            for numbers in self._aliasing(tensor._base)
        )

    def _aliasing(self, base: object) -> list[list[int]]:
        return [self._to_any] if isinstance(base, Node) else [self._to_arguments, self._to_storage[base]]


class _Fuser:
    def __init__(self, nodes: Sequence[Node], outputs: set[Node]) -> None:
        self.outputs = outputs
        self.uses: dict[Node, list[_Use]] = defaultdict(list)
        self.nodes = live(nodes, outputs)
        for node in reversed(self.nodes):
            for position, tensor in node.tensors():
                if isinstance(tensor._base, Node):
                    self.uses[tensor._base].append(_Use(node, position, tensor))
        self.writes = _Writes(self.nodes)
        self.group_of: dict[Node, Fused] = {}
        self.roles: dict[Node, _Role] = {}
        #: Nodes that are computed in several kernels. What they read is stored.
        self.repeated: set[Node] = set()

    def kernels(self, cuts: Collection[Node]) -> list[Fused]:
        self.group_matmuls()
        for node in reversed(self.nodes):
            if node not in self.group_of and not self.inline(node):
                self.group_of[node] = Fused([node])
            self.roles.setdefault(node, _Role(aligned=node.kind == "elementwise"))
        for node in self.nodes:
            if node.kind == "elementwise" and self.group_of[node].roots[0] is node:
                self.make_epilogue(self.group_of[node])
        for node in self.nodes:
            if node.kind == "elementwise" and self.group_of[node].roots[0] is node and node not in cuts:
                self.make_second_output(self.group_of[node])
        return sorted(set(self.group_of.values()), key=lambda kernel: kernel.position)

    def group_matmuls(self) -> None:
        groups: dict[object, Fused] = {}
        for node in self.nodes:
            if not _is_plain_matmul(node) or len(node.operands) > 3:  # a sum over experts has no siblings
                continue
            x, w, *expert_ids = node.operands
            # The group runs where its first matmul stood, so every weight must exist by then and nothing may change.
            precomputed = not isinstance(w._base, Node) or w._base.kind == "input"
            immutable = not any(each._layout.mutable for each in (x, w, *expert_ids))
            if isinstance(w.dtype, Format) and precomputed and immutable and node.size:
                shared = [(each._base, each._layout, each._offset) for each in (x, *expert_ids)]
                key = (*shared, w.shape[:-2] if expert_ids else (), node.options.fast)
                if key not in groups or len(groups[key].roots) == _MOST_SIBLINGS:
                    groups[key] = Fused([])
                groups[key].roots.append(node)
                self.group_of[node] = groups[key]

    def inline(self, node: Node) -> bool:
        """Fuse a producer into the kernel that reads it, if that is allowed and within the budget."""
        uses = self.uses[node]
        if node.kind not in ("elementwise", "indexed", "rows") or node in self.outputs or node.size == 0:
            return False
        if any(use.reader.options.reads_memory or use.reader in self.repeated for use in uses):
            return False
        kernel = self.group_of[uses[0].reader]
        if any(self.group_of[use.reader] is not kernel for use in uses):
            return self.repeat_norm(node, uses)
        if len(kernel.inlined) >= _MOST_NODES:
            return False
        role = self.role(node, [use for use in uses if use.reader not in kernel.roots[1:]])
        cheap = node.formula is not None and node.formula.cheap
        if role.copies > _MOST_COPIES or (role.repeated and not cheap):
            return False
        if (producer := self.narrowed_result(node)) and not (role.aligned and _is_last_result(producer, kernel)):
            return False
        if role.staged and not cheap and self.is_activation(node):
            return False
        if node.kind == "rows" and not (role.staged and node.shape == node.operands[0].shape):
            return False
        if self.writes.between((tensor for _, tensor in node.tensors()), node.number, kernel.position):
            return False
        kernel.inlined.append(node)
        self.group_of[node] = kernel
        self.roles[node] = role
        return True

    def repeat_norm(self, node: Node, uses: list[_Use]) -> bool:
        """Fuse a norm into each of the kernels that read it, as a mixture's router and experts do, if that pays."""
        if node.kind != "rows" or node.shape != node.operands[0].shape or any(map(is_open, node.shape)):
            return False
        if node.size > _MOST_REPEATED_ROWS * node.shape[-1] or any(x._layout.mutable for _, x in node.tensors()):
            return False
        if not all(_can_normalize(use, node) for use in uses):
            return False
        if not any(isinstance(use.reader.operands[1].dtype, Format) for use in uses):
            return False
        kernels = sorted({self.group_of[use.reader] for use in uses}, key=lambda kernel: kernel.position)
        for kernel in kernels:
            kernel.inlined.append(node)
        self.group_of[node] = kernels[0]
        self.repeated.add(node)
        return True

    def narrowed_result(self, node: Node) -> Node | None:
        """The f32 result that it rounds to 16 bits, as a cast or a bias does. As an epilogue it halves the stores."""
        if node.kind != "elementwise" or node.dtype not in (f16, bf16) or not node.tensors():
            return None
        x, *others = (tensor for _, tensor in node.tensors())
        producer = x._base
        if not isinstance(producer, Node) or producer.kind not in ("matmul", "rows") or producer in self.outputs:
            return None
        if any(isinstance(other._base, Node) and other._base.number > producer.number for other in others):
            return None
        return producer if producer.dtype is f32 and len(self.uses[producer]) == 1 and _is_whole(x, producer) else None

    def is_activation(self, node: Node) -> bool:
        """Whether it is a function of only the result of a quantised matmul of few rows, which nothing else reads."""
        if node.kind != "elementwise" or len(tensors := node.tensors()) != 1:
            return False
        x = tensors[0][1]
        producer = x._base
        if not (isinstance(producer, Node) and _is_plain_matmul(producer) and len(producer.operands) == 2):
            return False
        few = typical(node.size) <= _MOST_DECODED_ROWS * typical(node.shape[-1])
        alone = len(self.uses[producer]) == 1 and producer not in self.outputs and _is_whole(x, producer)
        return few and alone and isinstance(producer.operands[1].dtype, Format) and x.shape == node.shape

    def role(self, node: Node, uses: list[_Use]) -> _Role:
        copies = 0
        repeated = False
        aligned = True
        staged = True
        for reader, position, view in uses:
            outer = self.roles[reader]
            whole = _is_whole(view, node)
            direct = reader.kind == "elementwise"
            # An indexed formula may emit its read twice: as one vector load, and as a gather to fall back on.
            copies += outer.copies * (2 if reader.kind == "indexed" else 1)
            repeated |= outer.repeated or position not in reader.once or view.size > node.size
            aligned &= whole and direct and outer.aligned
            into_matmul = reader.kind == "matmul" and position == 0
            staged &= whole and view.shape == node.shape and (into_matmul or (direct and outer.staged))
        return _Role(copies, repeated, aligned, staged)

    def make_epilogue(self, kernel: Fused) -> None:
        """Move an elementwise kernel into the matmul or row kernel whose result it reads, if it can go there."""
        read = {base for tensor in kernel.reads() if isinstance(base := tensor._base, Node) and base in self.group_of}
        stored = sorted(
            (node for node in read if self.group_of[node] is not kernel), key=lambda n: self.group_of[n].position
        )
        if not stored:
            return
        # Only the last of its inputs' kernels can take it as an epilogue: by then all its other inputs are stored.
        anchor = stored[-1]
        root = kernel.roots[0]
        host = self.group_of[anchor]
        uses = self.uses[anchor]
        if anchor.kind not in ("matmul", "rows") or anchor not in host.roots or anchor in self.outputs:
            return
        if any(self.group_of[node] is host for node in stored[:-1]):
            return
        if any(self.group_of[use.reader] is not kernel for use in uses):
            return
        if not self.role(anchor, uses).aligned or self.writes.between(kernel.reads(), host.position, root.number):
            return
        if len(host.inlined) + len(kernel.inlined) < 2 * _MOST_NODES:
            host.epilogues[anchor] = root
            host.inlined += [root, *kernel.inlined]
            self.group_of.update(dict.fromkeys((root, *kernel.inlined), host))

    def make_second_output(self, kernel: Fused) -> None:
        """Move an elementwise kernel into its first reader, if that is a row formula with a result for each element."""
        node = kernel.roots[0]
        host = min((self.group_of[use.reader] for use in self.uses[node]), key=lambda x: x.position, default=kernel)
        root = host.roots[0]
        if root.kind != "rows" or host.second_output or len(host.inlined) + len(kernel.inlined) >= _MOST_NODES:
            return
        uses = [use for use in self.uses[node] if self.group_of[use.reader] is host]
        if root.size != node.size or root.shape != root.operands[0].shape or node.size == 0:
            return
        if not all(_is_whole(use.view, node) and not use.reader.options.reads_memory for use in uses):
            return
        role = self.role(node, uses)
        # A transposing map is better in a kernel of its own, and a gather would be made again in each pass over a row.
        plain = all(each.kind == "elementwise" for each in kernel.inlined) and all(map(_has_rows, kernel.reads()))
        cheap = plain and role.copies <= 2 and not role.repeated
        if cheap and not self.writes.between(kernel.reads(), node.number, host.position):
            host.second_output = node
            host.inlined += kernel.members
            self.group_of.update(dict.fromkeys(kernel.members, host))


def _is_plain_matmul(node: Node) -> bool:
    return node.kind == "matmul" and node.formula is None


def _can_normalize(use: _Use, norm: Node) -> bool:
    """Whether the reader is a matmul that takes the norm's rows as they are, and whose kernel can compute them."""
    reader, position, view = use
    if not (_is_plain_matmul(reader) and position == 0 and view.shape == norm.shape and _is_whole(view, norm)):
        return False
    w = reader.operands[1]
    return isinstance(w.dtype, Format) or (w.ndim == 2 and typical(w.shape[0]) <= _MOST_DENSE_OUTPUTS and _has_rows(w))


def _has_rows(x: Tensor) -> bool:
    """Whether its last axis is contiguous or broadcast."""
    return x.ndim == 0 or typical(x._layout.strides[-1]) in (0, 1)


def _is_last_result(result: Node, kernel: Fused) -> bool:
    """Whether the kernel reads no later matmul or row formula, and so may become the epilogue of this one."""
    bases = [tensor._base for tensor in kernel.reads()]
    pending = [base for base in bases if isinstance(base, Node) and base.number > result.number]
    return all(base.kind not in ("matmul", "rows") for base in pending)


def _is_whole(view: Tensor, node: Node) -> bool:
    return view._offset == 0 and view.size == node.size and view._layout.contiguous
