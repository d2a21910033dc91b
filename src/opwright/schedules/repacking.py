"""Weight repacking: quantised blocks, as a file holds them, become the planes that a device's kernels read."""

from math import prod

from opwright.compiler import primitives
from opwright.kernels.core.launch import ceil_div
from opwright.kernels.core.views import Shape
from opwright.kernels.quantize import blocks
from opwright.quant.formats import UNIT, Format
from opwright.runtime.compiled import Eager
from opwright.tensors.layout import packing_of
from opwright.tensors.tensor import Tensor


@Eager
def pack(stored: Tensor, form: Format, *grid: Tensor) -> Tensor:
    """A quantised tensor from its stored blocks, given as [rows..., blocks, items] of `form.item`, and any grid."""
    *outer, count, items = stored.shape
    shape = (*outer, count * form.block)
    rows = prod(outer)
    domain = (packing_of(form, shape, stored.device).padded_rows(rows), shape[-1] // UNIT)
    operands = (stored.reshape(rows, count, items), *grid)
    return primitives.each(blocks.pack_unit, domain, *operands, shape=shape, dtype=form)


def quantize_packed(rows: Tensor, form: Format, shape: Shape) -> Tensor:
    """Encode a matrix and repack it in one pass, for a format that needs no search for its scales."""
    packing = packing_of(form, shape, rows.device)
    domain = (ceil_div(len(rows), packing.interleave), packing.units)
    return primitives.each(
        blocks.quantize_unit, domain, rows, shape=shape, dtype=form, once=[0], work=packing.interleave * form.block
    )
