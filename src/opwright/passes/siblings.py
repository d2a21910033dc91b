"""Merges projections of one input, such as Q, K and V, into one GEMM with their constant weights side by side.

That fills a device better and saves launches, and costs a copy of the weights. So large weights stay apart, as do those
of a single row, which only streams them. Quantised weights share a launch with no copy (`compiler/fusion.py`).
"""

from functools import partial
from itertools import accumulate

from opwright.compiler.graph import Graph
from opwright.compiler.trace import Call
from opwright.ops.creation import full
from opwright.ops.joining import concatenate
from opwright.ops.products import linear
from opwright.passes.patterns import same
from opwright.passes.projections import PRODUCTS, Projection, projection_of
from opwright.tensors.tensor import Tensor

_MOST_SIBLINGS = 4
#: A weight of more bytes fills a device by itself.
_MOST_BYTES = 8 << 20
#: With more rows, to lose an epilogue costs more than a launch.
_MOST_ROWS_WITH_EPILOGUE = 512
#: Each sibling's columns start on a multiple of this many, so that its readers' vectors stay aligned.
_ALIGNMENT = 8


def run(graph: Graph) -> None:
    groups = [group for group in _groups(graph) if group[1:] and _pays(graph, group)]
    if not groups:
        return
    group_of = {call: group for group in groups for call in group}
    parts: dict[Call, Tensor] = {}

    def rule(call: Call) -> Tensor | None:
        if call in group_of and call not in parts:
            siblings = [found for each in group_of[call] if (found := projection_of(graph, each))]
            parts.update(zip(group_of[call], _merged(siblings), strict=True))
        return parts.get(call)

    graph.put_constants_first()
    graph.rewrite(rule, PRODUCTS)


def _groups(graph: Graph) -> list[list[Call]]:
    groups: list[list[Call]] = []
    #: The last group that each value began, for each precision mode and pair of dtypes, and the view that it reads.
    latest: dict[object, tuple[Tensor, list[Call]]] = {}
    for call in graph.calls:
        found = projection_of(graph, call)
        if found is None or found.x._layout.mutable or graph.origin(call.results) is not call:
            continue
        if found.w.nbytes > _MOST_BYTES or len(found.w) % _ALIGNMENT or graph.constants.holds(found.x):
            continue
        key = (found.x._base, call.fast, found.w.dtype)
        x, group = latest.get(key, (None, []))
        if not same(x, found.x) or len(group) == _MOST_SIBLINGS:
            group = []
            groups.append(group)
            latest[key] = (found.x, group)
        group.append(call)
    return groups


def _pays(graph: Graph, group: list[Call]) -> bool:
    result = group[0].results
    rows = result.size // result.shape[-1]
    readers = [reader for call in group for reader in graph.readers(call.results)]
    if rows == 1 or None in readers:
        return False
    has_epilogue = any(
        reader and reader.name != "copy" and reader.nodes[-1].kind == "elementwise" for reader in readers
    )
    if has_epilogue and rows > _MOST_ROWS_WITH_EPILOGUE:
        return False
    return graph.constants.may_copy(*(found.w for call in group if (found := projection_of(graph, call))))


def _merged(siblings: list[Projection]) -> list[Tensor]:
    x = siblings[0].x
    bias = None
    if given := [each.bias for each in siblings if each.bias is not None]:
        # Adding -0 changes nothing, not even the sign of a zero.
        nothing = partial(full, value=-0.0, dtype=given[0].dtype, device=x.device)
        bias = concatenate([nothing(len(each.w)) if each.bias is None else each.bias for each in siblings])
    result = linear(x, concatenate([each.w for each in siblings]), bias)
    ends = list(accumulate(len(each.w) for each in siblings))
    return [result[..., start:end] for start, end in zip([0, *ends], ends)]
