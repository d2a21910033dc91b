"""A scatter by int32 atomics, for the reductions that no order changes: integer sums, and maxima and minima.

An extreme is the maximum of keys that order as the elements do, or the other way round.
"""

from opwright import ir
from opwright.compiler import primitives
from opwright.ir import DType, Value
from opwright.kernels.core.formula import Formula
from opwright.kernels.core.launch import Planner
from opwright.kernels.core.map import plan_copy, plan_each
from opwright.kernels.core.sources import At, Source, Stored
from opwright.schedules.indices import bounds_checked
from opwright.tensors.tensor import Tensor

_INFINITY = 0x7F800000


def is_order_free(reduction: str | None, dtype: DType) -> bool:
    return dtype.itemsize <= 4 and (reduction in ("amax", "amin") or (reduction == "sum" and not dtype.is_float))


def scatter_by_atomics(
    x: Tensor, indices: Tensor, values: Tensor, reduction: str, dtype: DType, wraps: bool, include_self: bool
) -> Tensor:
    """With the shapes of `scatter`."""
    start, updates = (primitives.elementwise(_key, each, reduction, dtype=ir.i32) for each in (x, values))
    operands = (start, indices, updates, reduction == "sum", wraps, include_self)
    keys = primitives.template(_plan, x.shape, *operands, dtype=ir.i32, once=[0, 2])
    return primitives.elementwise(_element, keys, reduction, dtype, dtype=dtype)


def _reordered(bits: Value, dtype: DType) -> Value:
    """Between the bits of a 32-bit element and an int32 that orders as it does, in either direction."""
    if dtype.is_float:
        return bits ^ ((bits >> 31) & ir.i32.max)
    return bits ^ ir.i32.min if dtype is ir.u32 else bits


def _key(x: Value, reduction: str) -> Value:
    """NaN wins both extremes."""
    if reduction == "sum":
        return ir.cast(x, ir.i32)
    bits = ir.bitcast(ir.cast(x, ir.f32), ir.i32) if x.dtype.is_float else ir.cast(x, ir.i32)
    key = _reordered(bits, x.dtype)
    key = ~key if reduction == "amin" else key
    return ir.where((bits & ir.i32.max) > _INFINITY, ir.i32.max, key) if x.dtype.is_float else key


def _element(key: Value, reduction: str, dtype: DType) -> Value:
    if reduction == "sum":
        return key
    bits = _reordered(~key if reduction == "amin" else key, dtype)
    return ir.bitcast(bits, ir.f32) if dtype.is_float else bits


def _plan(
    planner: Planner, out: Stored, x: Source, indices: Source, keys: Source, adds: bool, wraps: bool, include_self: bool
) -> None:
    plan_copy(planner, out, x)
    shared = (indices.shape[0] == 1, indices.shape[2] == 1)
    for clears in (False,) if include_self else (True, False):
        operands = (out, indices, keys, shared, adds, wraps, clears)
        plan_each(planner, Formula(_update), keys.shape, operands, vectors=False, scatters=True)


def _update(
    at: At, out: Stored, indices: Source, keys: Source, shared: tuple[bool, bool], adds: bool, wraps: bool, clears: bool
) -> None:
    outer, number, inner = at
    index = indices[0 if shared[0] else outer, number, 0 if shared[1] else inner]
    target, inside = bounds_checked(index, out.shape[1], wraps)
    with ir.when(inside):
        if clears:
            out[outer, target, inner] = 0 if adds else ir.i32.min
        else:
            (out.store_add if adds else out.store_max)((outer, target, inner), keys[at])
