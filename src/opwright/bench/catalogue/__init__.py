"""Every operator at the sizes that models use. A new operator needs a line in one of these files."""

from collections.abc import Iterator
from dataclasses import replace

from opwright.bench.catalogue import central, detection, general, indexing, models, sequences, training, vision
from opwright.bench.catalogue.describing import Scale
from opwright.bench.workloads import Entry, Workload

#: A CPU's activations stay in its cache from one operator to the next, as in a model. A GPU's are far larger.
CPU, GPU = Scale(tokens=512, prompt=512, images=1), Scale(tokens=8192, prompt=2048, images=16, gpu=True)


def listed(scale: Scale) -> Iterator[tuple[str, Workload]]:
    """Each workload, with the name that asks for it."""
    for subject in (general, indexing, models, sequences, vision, detection, training):
        yield from ((workload.operator, workload) for workload in subject.workloads(scale))
    for workload in models.matvecs(scale):
        yield "matvec", workload


def _with_ceiling(workload: Workload, gpu: bool) -> Workload:
    """Drop a ceiling that does not apply: bandwidth for data that stays in a cache, or GEMM for another dtype."""
    if workload.flops:
        return workload if workload.dtype == (GPU if gpu else CPU).product_dtype else replace(workload, ceiling="")
    return workload if gpu or workload.rotates else replace(workload, ceiling="")


def _entries() -> dict[str, Entry]:
    found = {name: (list(entry.cpu), list(entry.gpu)) for name, entry in central.CENTRAL.items()}
    for scale in (CPU, GPU):
        for name, workload in listed(scale):
            # "copy" names the bandwidth ceiling, so the operator is asked for as "copies".
            found.setdefault("copies" if name == "copy" else name, ([], []))[scale.gpu].append(
                _with_ceiling(workload, scale.gpu)
            )
    return {name: Entry(*lists) for name, lists in found.items()}


OPERATORS = _entries()
