"""Gathers and scatters by tensors of indices."""

import opwright as ow
from opwright.errors import require
from opwright.frontends.onnx.node import Node
from opwright.frontends.onnx.registry import translates

_REDUCTIONS = {"none": None, "add": "sum", "mul": "prod", "max": "amax", "min": "amin", "mean": "mean"}


def _reduction(node: Node) -> str | None:
    name = node.get("reduction", "none")
    require(name in _REDUCTIONS, f"reduction is {name!r}, and must be one of {', '.join(_REDUCTIONS)}")
    return _REDUCTIONS[name]


@translates("GatherElements", keeps_type=True)
def gather_elements(node: Node) -> ow.Tensor:
    """On other axes the indices may be shorter than the data, and do not broadcast."""
    x, indices = node.tensors()
    axis = node.axis(node.get("axis", 0), x.ndim)
    others = [each for each in range(x.ndim) if each != axis]
    fits = indices.ndim == x.ndim and all(indices.shape[each] <= x.shape[each] for each in others)
    require(fits, f"indices has the shape {indices.shape}, which must lie within {x.shape} on the other axes")
    used = tuple(slice(None) if each == axis else slice(extent) for each, extent in enumerate(indices.shape))
    return ow.take_along_axis(x[used], indices, axis)


@translates("GatherND", keeps_type=True)
def gather_nd(node: Node) -> ow.Tensor:
    return ow.gather_nd(node.tensor(0), node.tensor(1), node.get("batch_dims", 0))


@translates("ScatterElements", "Scatter", keeps_type=True)
def scatter_elements(node: Node) -> ow.Tensor:
    x, indices, updates = node.tensors()
    require(updates.shape == indices.shape, f"updates has the shape {updates.shape}, and indices {indices.shape}")
    return ow.scatter_reduce(x, indices, updates, _reduction(node), node.get("axis", 0))


@translates("ScatterND", keeps_type=True)
def scatter_nd(node: Node) -> ow.Tensor:
    x, indices, updates = node.tensors()
    return ow.scatter_nd(x, indices, updates, _reduction(node))
