"""ggml's CPU kernels as a peer, through the checker's adapters, with each graph built once."""

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import Any

from opwright.bench.workloads import Workload
from opwright.check.peers.common import require_fit
from opwright.check.peers.ggml import FUNCTIONS
from opwright.check.peers.ggml_library import Graph, Library

library_at: Callable[[Path], Library] = cache(Library)


def has(workload: Workload) -> bool:
    """It skips the overhead workload, which has no bytes or FLOPs: replaying a graph is not an eager call."""
    return workload.operator in FUNCTIONS and bool(workload.bytes_moved or workload.flops or workload.from_case)


def built(library: Library, workload: Workload, inputs: tuple[Any, ...]) -> Callable[[], Any]:
    """A function that recomputes the graph and returns the first run's result, so that no copy is timed."""
    owner = ExitStack()
    function = FUNCTIONS[workload.operator]
    graph = Graph(library, owner)
    weakref.finalize(graph, owner.close)
    workload.call(partial(require_fit, function, graph), *inputs)
    result = workload.call(partial(function, graph), *inputs)

    def replay() -> Any:
        graph.replay()
        return result

    return replay
