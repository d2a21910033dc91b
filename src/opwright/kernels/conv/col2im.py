"""col2im, as a gather: each output adds up the patch elements that land on it, in a fixed order and with no atomics."""

from opwright import ir
from opwright.ir import Int, Value
from opwright.ir.types import arithmetic_type
from opwright.kernels.conv.window import Window
from opwright.kernels.core.launch import ceil_div
from opwright.kernels.core.sources import At, Source
from opwright.sizes import gcd


def sum_of_patches(at: At, patches: Source, window: Window) -> Value:
    """One element of [planes, size...], from patches of [planes, taps, patch positions...]."""
    total = ir.Variable(ir.cast(0, arithmetic_type(patches.dtype)), max(i.lanes for i in at))

    def walk(tap: Int, patch_at: At, inside: Value) -> None:
        axis = len(patch_at)
        if axis == len(window.kernel):
            total.value += ir.where(inside, patches.nearby((at[0], tap, *patch_at)), 0)
            return
        kernel, stride, dilation, before = (each[axis] for each in window[:4])
        # Tap k of patch p lands on p * stride + k * dilation. So the taps that land here are `period` apart, and a
        # modular inverse gives the first.
        period = stride // gcd(stride, dilation)
        position = at[1 + axis] + before
        last = patches.shape[2 + axis] - 1
        inverse = pow(dilation * period // stride, -1, period)
        first = ir.cast(ir.wide_product(position // (stride // period) % period, inverse) % period, ir.i32)
        for step in ir.loop(ceil_div(kernel, period)):
            k = first + step * period
            start = position - ir.wide_product(k, dilation)
            patch = ir.maximum(start, 0) // stride
            hits = (k < kernel) & (patch * stride == start) & (patch <= last)
            nearest = ir.cast(ir.minimum(patch, last), position.dtype)
            walk(tap * kernel + ir.minimum(k, kernel - 1), (*patch_at, ir.assume(nearest, 0)), inside & hits)

    walk(0, (), ir.value_of(True))
    return total.value


def depthwise_patch(at: At, x: Source, weight: Source) -> Value:
    """One element of a depthwise transposed convolution's patches. `weight` is [channels, taps]."""
    plane, tap, *position = at
    wide = ir.f64 if ir.f64 in (x.dtype, weight.dtype) else ir.f32
    return ir.cast(x[(plane, *position)], wide) * ir.cast(weight.nearby((plane % weight.shape[0], tap)), wide)
