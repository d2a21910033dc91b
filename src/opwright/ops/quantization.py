"""Quantisation."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import numpy as np

from opwright import ir
from opwright.compiler import primitives
from opwright.errors import ArgumentTypeError
from opwright.kernels.quantize.blocks import ENCODERS, ROUNDED, plan_encoding, require_whole
from opwright.ops.definition import Accuracy, Array, Random, case, data, literal, op
from opwright.ops.helpers.rules import accept
from opwright.quant.formats import Format
from opwright.quant.samples import COMMON
from opwright.runtime.compiled import Eager
from opwright.schedules.repacking import pack, quantize_packed
from opwright.tensors.dtypes import DTypeLike, any_dtype
from opwright.tensors.tensor import Tensor

_SOURCES = ("float32", "float16", "bfloat16")


def _as_rows(x: Tensor, dtype: DTypeLike) -> tuple[Tensor, Format]:
    if accept("x", x, (*_SOURCES, "float64")) is ir.f64:
        x = primitives.convert(x, ir.f32)
    form = any_dtype(dtype)
    if not isinstance(form, Format) or form.name not in ENCODERS:
        raise ArgumentTypeError(f"dtype is {form}, and must be one of {', '.join(ENCODERS)}")
    require_whole(form, x.shape)
    return x.reshape(prod(x.shape[:-1]), x.shape[-1]), form


@Eager
def stored_blocks(x: Tensor, dtype: DTypeLike) -> Tensor:
    """`x` quantised, as a GGUF file holds it: uint16 [rows..., blocks, words]."""
    rows, form = _as_rows(x, dtype)
    inner = (x.shape[-1] // form.block, form.bytes // 2)
    blocks = primitives.template(plan_encoding, (len(rows), *inner), rows, form, dtype=ir.u16, once=[0])
    return blocks.reshape(*x.shape[:-1], *inner)


def _f16_upper_bound(x: Array) -> Any:
    """The most that rounding to float16 can make of `x`."""
    return x * (1 + 2.0**-9) + 2.0**-24


def _single_scale_slack(x: Array, levels: int, clips: bool) -> tuple[Any, Any]:
    blocks = np.abs(x).reshape(-1, 32)
    step = blocks.max(-1, keepdims=True) / levels
    rounding = np.maximum(step / 2, blocks - (levels - 1) * step if clips else 0)
    return rounding + (blocks + step) * 2.0**-11 + levels * 2.0**-25, step


def _offset_slack(x: Array, top: int) -> tuple[Any, Any]:
    blocks = x.reshape(-1, 32)
    low = blocks.min(-1, keepdims=True)
    step = (blocks.max(-1, keepdims=True) - low) / top
    return step / 2 + (blocks - low + step + np.abs(low)) * 2.0**-11 + (top + 1) * 2.0**-25, np.maximum(step, abs(low))


def _iq4_nl_slack(x: Array) -> tuple[Any, Any]:
    blocks = np.abs(x).reshape(-1, 32)
    largest = blocks.max(-1, keepdims=True)
    return np.broadcast_to(largest * (0.125 + 2.0**-20) + 127 * 2.0**-25, blocks.shape), largest / 127


def _minimums_slack(x: Array, top: int) -> tuple[Any, Any]:
    groups = x.reshape(-1, 8, 32)
    offset = np.maximum(-groups.min(-1, keepdims=True), 0)
    dmin = _f16_upper_bound(offset.max(1, keepdims=True) / 63)
    step = (groups.max(-1, keepdims=True) + offset + dmin) / top
    d = _f16_upper_bound(step.max(1, keepdims=True) / 63)
    return np.broadcast_to(step + d, groups.shape), np.maximum(d, dmin)


def _q6_k_slack(x: Array) -> tuple[Any, Any]:
    groups = np.abs(x).reshape(-1, 16, 16)
    step = groups.max(-1, keepdims=True) / 31
    d = _f16_upper_bound(step.max(1, keepdims=True) / 127)
    return np.broadcast_to(step + d, groups.shape), d


#: The error that each element may have, and the largest f16 factor of its block.
_SLACKS: dict[str, Callable[[Array], tuple[Any, Any]]] = {
    "q4_0": partial(_single_scale_slack, levels=8, clips=True),
    "q4_1": partial(_offset_slack, top=15),
    "q5_0": partial(_single_scale_slack, levels=16, clips=True),
    "q5_1": partial(_offset_slack, top=31),
    "q8_0": partial(_single_scale_slack, levels=127, clips=False),
    "q4_k": partial(_minimums_slack, top=15),
    "q5_k": partial(_minimums_slack, top=31),
    "q6_k": _q6_k_slack,
    "iq4_nl": _iq4_nl_slack,
}


def _slack(eps: float, x: Array, dtype: str) -> Any:
    with np.errstate(invalid="ignore"):
        slack, factor = _SLACKS[dtype](x)
        return np.where(factor <= 65504, slack, np.inf).reshape(x.shape)


def _uneven(rng: Random, shape: tuple[int, ...]) -> Any:
    """Rows of very different sizes, with outliers, and some of one sign."""
    rows = (shape[0], 1)
    return (rng.standard_t(2, shape).clip(-99, 99) + rng.choice([0, 0, 9, -9], rows)) * 10 ** rng.uniform(-7, 2, rows)


@op(
    reference=lambda x, dtype: x,
    accuracy=Accuracy(
        "half a step between levels, plus the rounding of the f16 scale; a whole step in the K formats, and for the"
        " largest magnitudes of q4_0 and q5_0; in iq4_nl 1/8 of the block's largest magnitude",
        slack=_slack,
    ),
    dtypes=_SOURCES,
    ggml=("CPY",),
    cases=[
        *(case(data(2, 3, 512), name) for name in COMMON),
        *(case(data(37, 256, values=_uneven), name) for name in ENCODERS),
        *(
            case(literal(np.outer([0, 1e-30, 1e-20, 1e-11], np.ones(256))), name).judged(
                Accuracy("decodes to zero", slack=lambda eps, x, dtype: 1.001 * x)
            )
            for name in COMMON
        ),
        case(data(96), "q8_0"),
        case(data(0, 32), "q4_0"),
        case(data(3, 0), "q4_k"),
    ],
    rejects=[
        case(data(2, 33), "q8_0"),
        case(data(2, 32), "q4_k"),
        case(data(), "q8_0"),
        case(data(2, 256), "q2_k").raises(ArgumentTypeError),
        case(data(2, 32), "float16").raises(ArgumentTypeError),
        case(data(2, 32, dtype="int32"), "q8_0").raises(ArgumentTypeError),
    ],
)
def quantize(x: Tensor, dtype: DTypeLike) -> Tensor:
    """Round to a block format along the last axis.

    "q4_0", "q4_1", "q5_0", "q5_1" and "q8_0" give the same blocks as ggml on a device whose division is correctly
    rounded. "q4_k", "q5_k", "q6_k" and "iq4_nl" search for the scales with the least squared error. Other formats can
    only be read. A block that holds a NaN or an infinity, or whose scale overflows float16, decodes to unspecified
    values.
    """
    rows, form = _as_rows(x, dtype)
    if form.name not in ROUNDED:
        return pack(stored_blocks(x, form), form)
    return quantize_packed(rows, form, x.shape)
