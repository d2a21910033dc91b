"""Linear layers and convolutions on a CPU with constant weights, which are packed when constants are folded."""

from math import prod
from typing import Any

from opwright import ir
from opwright.compiler import primitives
from opwright.ir import amx
from opwright.kernels import tuning
from opwright.kernels.conv.planes_cpu import Grid
from opwright.kernels.conv.window import Window
from opwright.kernels.core.launch import Planner, ceil_div
from opwright.kernels.core.sources import At, Epilogue, Source, Stored
from opwright.kernels.core.views import Shape, clamped, merged_shape
from opwright.kernels.matmul import gemm_packed_amx_cpu, gemm_packed_cpu
from opwright.schedules.channels_last import channels_to_end, channels_to_front
from opwright.schedules.padding import zero_padded
from opwright.sizes import computed, is_open, typical
from opwright.tensors.tensor import Tensor

#: With fewer outputs the panels would be mostly padding, and with fewer terms there is nothing to save.
_LEAST_OUTPUTS = 16
_LEAST_TERMS = 8


def suits(x: Tensor, weight: Tensor) -> bool:
    """`weight` is [outputs, ...]."""
    if not x.device.capabilities.is_cpu or x.dtype is not ir.f32 or weight.dtype is not ir.f32:
        return False
    return weight.shape[0] >= _LEAST_OUTPUTS and prod(weight.shape[1:]) >= _LEAST_TERMS


def linear(x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
    rows = x if x._layout.strides[-1] == 1 else primitives.rearranged(x, fuses=True)
    rows = rows.reshape(*merged_shape(rows.shape[:-1], rows._layout.strides[:-1]), x.shape[-1])
    m = prod(x.shape[:-1])
    tiles = _suits_amx(w, x.shape[-1]) and (is_open(m) or m >= tuning.GEMM_PACKED_AMX_MIN_M)
    operands: Any = (
        (_plan_by_rows, rows, _panels(w, amx.K)) if tiles else (gemm_packed_cpu.plan, rows, _panels(w), rows.ndim - 1)
    )
    return _product(m, w.shape[0], bias, *operands).reshape(*x.shape[:-1], w.shape[0])


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, window: Window) -> Tensor:
    """With one group. The result has its channels last in memory."""
    shape = (x.shape[0], *window.output_size(x.shape[2:]), weight.shape[0])
    image = channels_to_end(x)
    w = channels_to_end(weight).reshape(weight.shape[0], -1)
    is_padded = any(window.before + window.after)
    if prod(window.kernel) == 1 and not is_padded:
        return channels_to_front(linear(image[(slice(None), *(slice(None, None, s) for s in window.stride))], w, bias))
    tiles = x.shape[1] % amx.K == 0 and _suits_amx(w, x.shape[1]) and _fills_tiles(image.shape, window)
    if x.shape[1] < x.device.capabilities.vector_lanes // 2 and (is_padded or image._layout.strides[-1] != 1):
        image = _thin_padded(image, window)
    elif is_padded and not tiles:
        image = zero_padded(image, [(0, 0), *zip(window.before, window.after), (0, 0)])
    elif image._layout.strides[-1] != 1:
        image = primitives.rearranged(image, fuses=True)
    if tiles:
        operands: Any = (_plan_window, image, _panels(w), *window[:3], *window.before, *window.after)
    else:
        patches, row_axes = _patches(image, shape[:-1], window)
        operands = (gemm_packed_cpu.plan, patches, _panels(w), row_axes)
    return channels_to_front(_product(prod(shape[:-1]), shape[-1], bias, *operands).reshape(shape))


def _thin_padded(image: Tensor, window: Window) -> Tensor:
    """A padded row-major copy of an image of few channels. Its vectors run along a row's pixels and channels."""
    batch, *size, channels = image.shape
    *outer, width = window.padded(tuple(size))

    def value(at: At, image: Source, fixed: tuple[int], *before: ir.Value) -> ir.Value:
        wanted = [i - n for i, n in zip((*at[1:-1], at[-1] // fixed[0]), before)]
        nearest, inside = clamped(wanted, image.shape[1:])
        return ir.where(inside, image[(at[0], *nearest, at[-1] % fixed[0])], 0.0)

    rows = primitives.indexed(
        value, (batch, *outer, width * channels), image, (channels,), *window.before, dtype=ir.f32
    )
    return rows.reshape(batch, *outer, width, channels)


def _suits_amx(w: Tensor, channels: int) -> bool:
    least_n, least_k = tuning.GEMM_PACKED_AMX_MIN_WEIGHT
    fits = w.device.capabilities.amx and channels % amx.SIDE == 0
    return fits and w.shape[0] >= least_n and w.shape[1] >= least_k


def _fills_tiles(shape: Shape, window: Window) -> bool:
    """Whether there are enough pixels for AMX, and the grid's positions are mostly outputs."""
    grid = Grid.of(shape, window)
    pixels = typical(shape[0] * prod(grid.outputs))
    enough = is_open(grid.rows) or pixels >= tuning.GEMM_PACKED_AMX_MIN_M
    return enough and typical(grid.rows) <= tuning.CONV_PACKED_AMX_MAX_GROWTH * pixels


def _patches(image: Tensor, pixels: Shape, window: Window) -> tuple[Tensor, int]:
    """A padded image as [rows..., runs..., run], with as few axes as it can have, and how many of them are rows."""
    batch, *steps, channel = image._layout.strides
    pixel_steps = (batch, *(step * stride for step, stride in zip(steps, window.stride)))
    term_steps = (*(step * dilation for step, dilation in zip(steps, window.dilation)), channel)
    terms = (*window.kernel, image.shape[-1])
    rows = merged_shape(pixels, pixel_steps)
    patches = image._view(((*pixels, *terms), (*pixel_steps, *term_steps), 0))
    patches = patches.reshape(*rows, *merged_shape(terms, term_steps))
    adjacent = patches._layout.strides[-1] == 1  # the taps of a single channel may not be
    return patches if adjacent else patches[..., None], len(rows)


def _panels(w: Tensor, step: int = 1) -> Tensor:
    """[N, K] as [panels, K, width], with N padded to whole strips and K to a multiple of `step`."""
    capabilities = w.device.capabilities
    n, k = w.shape
    nr = gemm_packed_cpu.strip_width(capabilities, n)
    width = gemm_packed_cpu.panel_width(capabilities)
    shape = (ceil_div(n, nr) * nr // width, ceil_div(k, step) * step, width)
    return primitives.indexed(_packed, shape, w, dtype=ir.f32, once=[0])


def _packed(at: At, w: Source) -> ir.Value:
    """The padding repeats the last output and the last term."""
    panel, k, column = at
    output = panel * gemm_packed_cpu.panel_width(ir.capabilities()) + column
    return w[ir.minimum(output, w.shape[0] - 1), ir.minimum(k, w.shape[1] - 1)]


def _product(m: int, n: int, bias: Tensor | None, plan: primitives.Function, *operands: object) -> Tensor:
    sums = primitives.matmul_template(plan, (m, n), *operands, dtype=ir.f32)
    return sums if bias is None else primitives.elementwise(lambda a, b: a + b, sums, bias, dtype=ir.f32)


def _plan_by_rows(planner: Planner, epilogue: Epilogue, x: Stored, panels: Stored) -> None:
    """With M open both kernels are planned, and each call runs one. So no number of rows needs another plan."""
    many = computed(_is_many, epilogue.target.shape[0])
    ones = (1,) * (x.ndim - 2)
    zeros = (0,) * (x.ndim - 2)
    gemm_packed_amx_cpu.plan(planner, epilogue, x, panels, Window(ones, ones, ones, zeros, zeros), many)
    if is_open(many):
        gemm_packed_cpu.plan(planner, epilogue, x, panels, x.ndim - 1, 1 - many)


def _is_many(m: int) -> int:
    return int(m >= tuning.GEMM_PACKED_AMX_MIN_M)


def _plan_window(
    planner: Planner,
    epilogue: Epilogue,
    x: Stored,
    panels: Stored,
    kernel: Shape,
    stride: Shape,
    dilation: Shape,
    *pads: int,
) -> None:
    window = Window(kernel, stride, dilation, pads[: len(kernel)], pads[len(kernel) :])
    gemm_packed_amx_cpu.plan(planner, epilogue, x, panels, window)
