"""Imports every public operator at once, for the checker and for type checkers. It must agree with `ops.FILES`."""

from opwright.ops.activations import (
    elu,
    geglu,
    gelu,
    hardsigmoid,
    hardswish,
    heaviside,
    leaky_relu,
    reglu,
    relu,
    sigmoid,
    silu,
    softplus,
    swiglu,
    swiglu_oai,
    xielu,
)
from opwright.ops.adaptive_pooling import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_avg_pool3d,
    adaptive_max_pool1d,
    adaptive_max_pool2d,
    adaptive_max_pool3d,
)
from opwright.ops.affine import dequantize_linear, dynamic_quantize_linear, quantize_linear
from opwright.ops.arithmetic import (
    abs,
    add,
    copysign,
    divide,
    fdim,
    floor_divide,
    fma,
    fmod,
    multiply,
    negative,
    pow,
    remainder,
    sign,
    square,
    subtract,
    trunc_divide,
)
from opwright.ops.arranging import expand_dims, flip, repeat, roll, squeeze, tile
from opwright.ops.attention import attention
from opwright.ops.casting import cast, copy, dequantize
from opwright.ops.channel_norms import batch_norm, batch_statistics, instance_norm
from opwright.ops.contraction import einsum, tensordot
from opwright.ops.convolution import conv1d, conv2d, conv3d
from opwright.ops.convolution_gradients import conv_input_back, conv_weight_back
from opwright.ops.counting import bincount, searchsorted, unique
from opwright.ops.creation import arange, full, full_like, linspace, ones, ones_like, zeros, zeros_like
from opwright.ops.deformable_convolution import deform_conv
from opwright.ops.determinants import det, slogdet
from opwright.ops.embeddings import add_id, timestep_embedding
from opwright.ops.experts import mul_mat_id
from opwright.ops.fourier import fft, ifft, irfft, rfft, stft
from opwright.ops.functions import (
    acos,
    acosh,
    asin,
    asinh,
    atan,
    atan2,
    atanh,
    ceil,
    cos,
    cosh,
    erf,
    erfc,
    erfinv,
    exp,
    exp2,
    expm1,
    floor,
    hypot,
    lgamma,
    log,
    log1p,
    log2,
    log10,
    logaddexp,
    reciprocal,
    round,
    rsqrt,
    sin,
    sinh,
    sqrt,
    tan,
    tanh,
    trunc,
)
from opwright.ops.gradients import (
    cross_entropy_loss,
    cross_entropy_loss_back,
    rms_norm_back,
    silu_back,
    softmax_back,
    tile_back,
)
from opwright.ops.grids import affine_grid, grid_sample, grid_sample_back
from opwright.ops.indexing import gather, write_rows
from opwright.ops.indexing_nd import gather_nd, scatter_nd
from opwright.ops.integer_products import conv_integer, matmul_integer
from opwright.ops.joining import concatenate, split, stack
from opwright.ops.linear_attention import gated_delta_net, gated_linear_attn, rwkv_wkv6, rwkv_wkv7
from opwright.ops.logic import (
    bitwise_and,
    bitwise_or,
    bitwise_xor,
    clip,
    equal,
    greater,
    greater_equal,
    invert,
    isfinite,
    isinf,
    isnan,
    left_shift,
    less,
    less_equal,
    logical_and,
    logical_not,
    logical_or,
    logical_xor,
    maximum,
    minimum,
    not_equal,
    right_shift,
    where,
)
from opwright.ops.matrices import diag, diag_embed, eye, out_prod, outer, tril, triu
from opwright.ops.minifloats import decode_float, encode_float
from opwright.ops.norms import group_norm, l2_norm, layer_norm, rms_norm
from opwright.ops.optimizers import opt_step_adamw, opt_step_sgd
from opwright.ops.padding import pad, pad_reflect_1d
from opwright.ops.patches import fold, unfold
from opwright.ops.pooling import (
    avg_pool1d,
    avg_pool2d,
    avg_pool3d,
    max_pool1d,
    max_pool2d,
    max_pool3d,
    max_pool_indices,
)
from opwright.ops.pooling_gradients import avg_pool_back, max_pool_back
from opwright.ops.products import linear, matmul
from opwright.ops.quantization import quantize
from opwright.ops.random_numbers import random_bits, random_normal, random_uniform
from opwright.ops.recurrent_layers import gru, lstm, rnn
from opwright.ops.reductions import all, any, argmax, argmin, max, mean, min, prod, sum
from opwright.ops.regions import roi_align, roi_pool
from opwright.ops.reinterpreting import bitcast
from opwright.ops.resampling import resample
from opwright.ops.resize import interpolate, interpolate_back
from opwright.ops.rope import rope
from opwright.ops.sampling import sample
from opwright.ops.scan import cumprod, cumsum, logcumsumexp
from opwright.ops.scatter import gather_back, put_along_axis, take_along_axis
from opwright.ops.scatter_reductions import index_reduce, scatter_reduce
from opwright.ops.selection import argwhere, compress, count_nonzero, nonzero
from opwright.ops.softmax import log_softmax, softmax
from opwright.ops.solving import solve_triangular
from opwright.ops.sorting import argsort, sort, top_k
from opwright.ops.state_spaces import ssm_conv, ssm_scan
from opwright.ops.statistics import count_equal, std, var
from opwright.ops.strided import as_strided_scatter
from opwright.ops.suppression import nms
from opwright.ops.transposed_convolution import conv_transpose1d, conv_transpose2d, conv_transpose3d

__all__ = [
    "abs", "acos", "acosh", "adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d", "adaptive_max_pool1d",
    "adaptive_max_pool2d", "adaptive_max_pool3d", "add", "add_id", "affine_grid", "all", "any", "arange", "argmax",
    "argmin", "argsort", "argwhere", "as_strided_scatter", "asin", "asinh", "atan", "atan2", "atanh", "attention",
    "avg_pool1d", "avg_pool2d", "avg_pool3d", "avg_pool_back", "batch_norm", "batch_statistics", "bincount", "bitcast",
    "bitwise_and", "bitwise_or", "bitwise_xor", "cast", "ceil", "clip", "compress", "concatenate", "conv1d", "conv2d",
    "conv3d", "conv_input_back", "conv_integer", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d",
    "conv_weight_back", "copy", "copysign", "cos", "cosh", "count_equal", "count_nonzero", "cross_entropy_loss",
    "cross_entropy_loss_back", "cumprod", "cumsum", "decode_float", "deform_conv", "dequantize", "dequantize_linear",
    "det", "diag", "diag_embed", "divide", "dynamic_quantize_linear", "einsum", "elu", "encode_float", "equal", "erf",
    "erfc", "erfinv", "exp", "exp2", "expand_dims", "expm1", "eye", "fdim", "fft", "flip", "floor", "floor_divide",
    "fma", "fmod", "fold", "full", "full_like", "gated_delta_net", "gated_linear_attn", "gather", "gather_back",
    "gather_nd", "geglu", "gelu", "greater", "greater_equal", "grid_sample", "grid_sample_back", "group_norm", "gru",
    "hardsigmoid", "hardswish", "heaviside", "hypot", "ifft", "index_reduce", "instance_norm", "interpolate",
    "interpolate_back", "invert", "irfft", "isfinite", "isinf", "isnan", "l2_norm", "layer_norm", "leaky_relu",
    "left_shift", "less", "less_equal", "lgamma", "linear", "linspace", "log", "log10", "log1p", "log2", "log_softmax",
    "logaddexp", "logcumsumexp", "logical_and", "logical_not", "logical_or", "logical_xor", "lstm", "matmul",
    "matmul_integer", "max", "max_pool1d", "max_pool2d", "max_pool3d", "max_pool_back", "max_pool_indices", "maximum",
    "mean", "min", "minimum", "mul_mat_id", "multiply", "negative", "nms", "nonzero", "not_equal", "ones", "ones_like",
    "opt_step_adamw", "opt_step_sgd", "out_prod", "outer", "pad", "pad_reflect_1d", "pow", "prod", "put_along_axis",
    "quantize", "quantize_linear", "random_bits", "random_normal", "random_uniform", "reciprocal", "reglu", "relu",
    "remainder", "repeat", "resample", "rfft", "right_shift", "rms_norm", "rms_norm_back", "rnn", "roi_align",
    "roi_pool", "roll", "rope", "round", "rsqrt", "rwkv_wkv6", "rwkv_wkv7", "sample", "scatter_nd", "scatter_reduce",
    "searchsorted", "sigmoid", "sign", "silu", "silu_back", "sin", "sinh", "slogdet", "softmax", "softmax_back",
    "softplus", "solve_triangular", "sort", "split", "sqrt", "square", "squeeze", "ssm_conv", "ssm_scan", "stack",
    "std", "stft", "subtract", "sum", "swiglu", "swiglu_oai", "take_along_axis", "tan", "tanh", "tensordot", "tile",
    "tile_back", "timestep_embedding", "top_k", "tril", "triu", "trunc", "trunc_divide", "unfold", "unique", "var",
    "where", "write_rows", "xielu", "zeros", "zeros_like",
]  # fmt: skip
