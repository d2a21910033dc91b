"""Causal depthwise conv1d, as in Mamba: the choice between a decoding step, a tiled transpose and a plain map."""

from collections.abc import Callable, Sequence

from opwright.compiler import primitives
from opwright.ir import DType, Value
from opwright.ir.types import arithmetic_type
from opwright.kernels import tuning
from opwright.kernels.conv import causal, causal_stateful
from opwright.kernels.core.launch import ceil_div
from opwright.sizes import gcd
from opwright.tensors.tensor import Tensor


def causal_conv1d(x: Tensor, weight: Tensor, dtype: DType) -> Tensor:
    """[sequences, channels, taps - 1 + tokens] and [channels, taps] give [sequences, tokens, channels]."""
    sequences, channels, length = x.shape
    taps = weight.shape[1]
    tokens = length - taps + 1
    shape = (sequences, tokens, channels)
    capabilities = x.device.capabilities
    fixed = (taps if taps <= tuning.CAUSAL_CONV_UNROLLED_TAPS else None, arithmetic_type(dtype))
    if capabilities.is_cpu and length == taps in (2, 4, 8) and x._layout.contiguous and weight._layout.contiguous:
        flat = (x.reshape(sequences, channels * taps), weight.reshape(-1))
        return primitives.each(causal.single_token, shape, *flat, fixed, shape=shape, dtype=dtype, vectors=True)
    tile_tokens, widest = (capabilities.vector_lanes,) * 2 if capabilities.is_cpu else tuning.CAUSAL_CONV_GPU_TILE
    tile_channels = gcd(channels, widest)
    if tokens < tile_tokens or tile_channels == 1 or abs(x._layout.strides[1]) <= 1:
        return primitives.indexed(causal.result, shape, x, weight, fixed, dtype=dtype)
    across = channels // tile_channels
    if not capabilities.is_cpu:  # neighbouring threads then share cache lines of both the input and the output
        across = gcd(across, tuning.CAUSAL_CONV_GPU_THREADS_ACROSS)
    domain = (sequences, channels // (tile_channels * across), ceil_div(tokens, tile_tokens), across)
    operands = (x, weight, across, (tile_tokens, tile_channels, *fixed))
    work = tile_tokens * tile_channels
    return primitives.each(causal.result_tile, domain, *operands, shape=shape, dtype=dtype, work=work)


def causal_conv1d_in_slots(
    x: Tensor,
    weight: Tensor,
    pool: Tensor,
    slots: Sequence[Tensor],
    lengths: Tensor | None,
    activation: Callable[[Value], Value] | None,
    dtype: DType,
    accumulator: DType,
) -> Tensor:
    """`x` is [sequences, tokens, channels], and the inputs before it are in `pool`, which views a state."""
    sequences, tokens, channels = x.shape
    taps = weight.shape[1]
    capabilities = x.device.capabilities
    strip = 1 if tokens == 1 else max(tuning.CAUSAL_CONV_STRIP_TOKENS, taps - 1)
    lanes = gcd(channels, capabilities.vector_lanes if capabilities.is_cpu else 4)
    domain = (sequences, ceil_div(tokens, strip), channels // lanes)
    tiling = causal_stateful.Tiling(strip, lanes, taps, accumulator)
    operands = (pool, x, weight, *slots, lengths, activation, tuple(tiling))
    work = strip * lanes * taps
    return primitives.each(causal_stateful.strip, domain, *operands, shape=x.shape, dtype=dtype, work=work, targets=1)
